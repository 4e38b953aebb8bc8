"""The profiles of this user's GPUs, by UUID and driver."""

from __future__ import annotations

import re
import warnings
from pathlib import Path
from typing import Any

from ..model.errors import InputError
from ..model.profile import Profile
from .files import home_folder, write_file


def profile_path(uuid: str | None, driver: str | None) -> Path:
    return home_folder() / "profiles" / (re.sub(r"[^\w.-]", "_", f"{uuid}-{driver}") + ".json")


def stored_profile(uuid: str | None, driver: str | None) -> Profile | None:
    """Read a GPU's profile. A damaged file counts as none, since all that it held can be measured again."""
    try:
        return Profile.load(profile_path(uuid, driver))
    except InputError:
        return None


def keep_profile(profile: Profile, whole: bool = False) -> Profile:
    """Store a measured profile. A `whole` one replaces the stored one, and a part is added to it."""
    if profile.origin != "measured":
        return profile
    if stored := stored_profile(profile.uuid, profile.driver):
        profile = _replacing(stored, profile) if whole else _adding(stored, profile)
    path = profile_path(profile.uuid, profile.driver)
    try:
        write_file(path, profile.to_json())
    except OSError as error:
        warnings.warn(f"cannot store {path} ({error.strerror}); set GPUMEMLAB_HOME to another folder", stacklevel=2)
    return profile


def _replacing(stored: Profile, whole: Profile) -> Profile:
    """Keep of the stored profile only what a full run leaves out: the allocators and FFTs asked for by name."""
    by_name = {
        "allocators": stored.allocators | whole.allocators,
        "fft_work_bytes": stored.fft_work_bytes | whole.fft_work_bytes,
    }
    return whole.model_copy(update=by_name)


def _adding(stored: Profile, part: Profile) -> Profile:
    # Predictions are for the GPU at the emptiest that it has been seen.
    newer: dict[str, Any] = {"free_bytes": max(stored.free_bytes, part.free_bytes)}
    if part.devices > 1:  # it has just compared the GPUs, perhaps after the fix for mirroring
        newer |= {"devices": part.devices, "mirrored": part.mirrored}
    return Profile.merged([stored, part]).model_copy(update=newer)
