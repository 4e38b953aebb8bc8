"""What a plan may use: the GPU as it is now, under the limits and settings of the caller's pool."""

from __future__ import annotations

from dataclasses import dataclass, field

from ...device import driver, nvml
from ...device.allocators import ALLOCATORS
from ...device.base import free_at_start
from ...device.session import Session
from ...device.targets import Target
from ...model.profile import Profile
from ...model.pytorch import with_pytorch
from ...model.sizes import format_size
from ...programs.live.configured import configured_limit, torch_settings
from ...programs.live.pools import LibraryPool, pools_on


@dataclass
class Room:
    profile: Profile  # with the allocator's rules as the process's settings make them
    allocator: str
    free_bytes: int
    stack_limit: int | None = None  # None: the default
    pool_limit_bytes: int | None = None  # how much more the pool may take
    gaps: list[int] = field(default_factory=list)  # the pool's idle blocks in segments that it cannot give back
    notes: list[str] = field(default_factory=list)


def find_room(gpu: Target, profile: Profile, allocator: str) -> Room:
    room = Room(profile, allocator, profile.free_bytes)
    if gpu.note:
        room.notes.append(gpu.note)
    if profile.withheld_bytes is None:
        room.notes.append("This GPU was never filled to measure its last pages, so two are left out.")

    library = ALLOCATORS[allocator].pool
    if library == "torch":
        _follow_torch_settings(room)
    in_context = not gpu.simulated and gpu.ordinal in driver.active_ordinals()
    if library and not (in_context and _read_live_pool(room, library, gpu.ordinal)):
        _limit(room, configured_limit(library, gpu, profile.total_bytes), held_bytes=0)

    if gpu.simulated:
        return room
    if context := driver.own_context(gpu.ordinal):
        room.free_bytes, room.stack_limit = context["free"], context["stack"]
    else:
        room.free_bytes = _free_in_a_new_context(gpu, profile)
    return room


def _follow_torch_settings(room: Room) -> None:
    settings = torch_settings()
    if settings.text:
        room.profile = room.profile.model_copy(update={"allocators": with_pytorch(room.profile.allocators, settings)})
        room.notes.append(f"This process's allocator settings are counted: {settings.text}.")


def _read_live_pool(room: Room, library: str, ordinal: int) -> bool:
    """Whether the process has started that pool."""
    with pools_on(ordinal) as pools:
        for pool in pools:
            if pool.library == library:
                _count_the_cache(room, pool)
                _limit(room, pool.limit_bytes(), pool.held_bytes())
                return True
    return False


def _count_the_cache(room: Room, pool: LibraryPool) -> None:
    """The cache is emptied, not just counted: the first small buffer could pin a segment that a later one needs."""
    held = pool.held_bytes()
    pool.trim()
    if released := held - pool.held_bytes():
        room.notes.append(
            f"{pool.name}'s idle cache of {format_size(released)} was given back, and is counted as room."
        )
    room.gaps = pool.gaps()
    pinned = pool.held_bytes() - pool.live_bytes()
    if pinned > room.profile.free_bytes // 100:
        room.notes.append(
            f"Live arrays pin {format_size(pinned)} of {pool.name}'s cache. Buffers that fit in its gaps cost nothing, "
            f"and {format_size(sum(room.gaps))} of gaps is counted."
        )


def _limit(room: Room, limit_bytes: int | None, held_bytes: int) -> None:
    if limit_bytes is not None:
        room.pool_limit_bytes = max(0, limit_bytes - held_bytes)
        room.notes.append(f"This process limits the pool to {format_size(limit_bytes)}.")


def _free_in_a_new_context(gpu: Target, profile: Profile) -> int:
    free = nvml.usage(gpu.spec).free_bytes
    if free is not None and profile.context_bytes is not None:
        return max(0, free - profile.context_bytes)
    with Session(gpu) as session:
        return session.fresh(free_at_start)
