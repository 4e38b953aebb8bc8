"""The profiles of this user's GPUs, by UUID and driver."""

from __future__ import annotations

import os
import re
import warnings
from pathlib import Path

from ..model.profile import Profile
from .files import write_file


def profile_path(uuid: str | None, driver: str | None) -> Path:
    home = Path(os.environ.get("GPUMEMLAB_HOME") or Path.home() / ".gpumemlab")
    return home / "profiles" / (re.sub(r"[^\w.-]", "_", f"{uuid}-{driver}") + ".json")


def stored_profile(uuid: str | None, driver: str | None) -> Profile | None:
    return Profile.load(path) if (path := profile_path(uuid, driver)).exists() else None


def keep_profile(profile: Profile, whole: bool = False) -> Profile:
    """Store a measured profile. Unless it is `whole`, it only adds what the stored one lacks."""
    if profile.origin != "measured":
        return profile
    if stored := stored_profile(profile.uuid, profile.driver):
        # The emptiest that the GPU has been seen is what a trace is held against.
        emptiest = {} if whole else {"free_bytes": max(stored.free_bytes, profile.free_bytes)}
        profile = Profile.merged([profile, stored] if whole else [stored, profile]).model_copy(update=emptiest)
    try:
        write_file(path := profile_path(profile.uuid, profile.driver), profile.to_json())
    except OSError as error:
        warnings.warn(f"cannot store {path} ({error.strerror}); set GPUMEMLAB_HOME to another folder", stacklevel=2)
    return profile
