"""The profiles of this user's GPUs, by UUID and driver."""

from __future__ import annotations

import os
import re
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
        profile = Profile.merged([profile, stored] if whole else [stored, profile])
    write_file(profile_path(profile.uuid, profile.driver), profile.to_json())
    return profile
