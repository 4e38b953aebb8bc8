"""A measurement as a record that can be stored."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..model.profile import Profile
from ..results.results import Provenance, Record
from .session import Session
from .targets import SIMULATED, Target


def new_record(experiment: str, target: Target, versions: Mapping[str, str], **fields: Any) -> Record:
    """`fields` are the record's others: at least its status."""
    basis = None
    if target.profile:
        basis = target.profile.source or f"a {target.profile.origin} profile"
    device = target.spec
    if target.profile and device not in SIMULATED:
        # Results get published, so a profile is known by its content and not by its folder.
        digest = hashlib.sha256(target.profile.to_json().encode()).hexdigest()[:6]
        device = f"sim:{Path(device.removeprefix('sim:')).name}#{digest}"
    provenance = Provenance(gpu=target.name, uuid=target.uuid, driver=target.driver, basis=basis, **versions)
    return Record(experiment=experiment, device=device, simulated=target.simulated, provenance=provenance, **fields)


def measured_profile(session: Session, fields: Mapping[str, Any]) -> Profile:
    """A profile of what a session's workers found, and nothing that they did not."""
    target, startup = session.target, session.startup
    assert startup
    return Profile(
        name=target.name,
        origin="simulated" if target.simulated else "measured",
        uuid=target.uuid,
        driver=target.driver,
        total_bytes=startup.total_bytes,
        free_bytes=startup.free_bytes,
        **fields,
    )
