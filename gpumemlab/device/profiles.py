"""The profile that a prediction uses."""

from __future__ import annotations

from ..model.errors import InputError, Skipped
from ..model.profile import Profile
from ..results.profiles import keep_profile, stored_profile
from .allocators import allocator_name
from .sharing import why_shared
from .targets import Target, resolve


def profile(device: object = "auto", allocator: str = "malloc", heap: bool = False) -> Profile:
    """A simulated device's profile, or a real GPU's stored one. What that lacks is measured first, and stored."""
    target, allocator = resolve(device), allocator_name(allocator)
    try:
        found = target.profile or _for_gpu(target, allocator, heap)
        found.rules(allocator)
        if heap:
            found.heap_rules()
    except Skipped as reason:
        raise InputError(f"cannot predict: {reason}") from None
    return found


def _for_gpu(gpu: Target, allocator: str, heap: bool) -> Profile:
    stored = stored_profile(gpu.uuid, gpu.driver)
    lacks_heap = heap and not (stored and stored.heap)
    if stored and stored.launch and allocator in stored.allocators and not lacks_heap:
        was_filled = stored.withheld_bytes is not None
        if was_filled or why_shared(gpu):  # a GPU that was too busy to be filled is measured again once it is not
            return stored
    from .steps.quick import quick_profile

    return keep_profile(quick_profile(gpu, allocator, lacks_heap))
