"""The state of the GPU, from the figures that a message prints and those that follow from them."""

from __future__ import annotations

from ...model.pytorch import TORCH
from ...model.sizes import MiB
from ..cause import TOLERANCE, Figures
from .failures import Failure

SMALLEST_CONTEXT_BYTES = 128 * MiB


def figures_of(failure: Failure) -> Figures:
    return _completed(failure, **failure.form.implied | failure.figures)


def _completed(
    failure: Failure,
    request: int | None = None,
    total: int | None = None,
    free: int | None = None,
    used: int | None = None,
    allocated: int | None = None,
    cached: int | None = None,
    reserved: int | None = None,
    limit: int | None = None,
    own: int = 0,  # which a container may also show
    graphs: int = 0,
    **others: int,
) -> Figures:
    """`forms.py` says what each figure is."""
    if used is not None and total is not None:
        free = max(0, total - used)
    elif used is not None and free is not None:
        total = used + free
    if allocated is not None and cached is not None:
        reserved = allocated + cached
    if not own and total and free is not None and allocated is not None:
        own = _own_among(failure.processes, total - free, reserved or allocated)
    segment = TORCH.segment(TORCH.rounded(request)) if request and failure.form.library == "torch" else None
    return Figures(request, segment, total, free, allocated, reserved, limit, process=own, private_pools=graphs)


def _own_among(processes: list[int], used: int, pool: int) -> int:
    """In a container PyTorch does not know its own pid, and lists itself as "Process N". It is 0 if none can be it."""
    could_be_unlisted = used - sum(processes) >= pool + SMALLEST_CONTEXT_BYTES
    if could_be_unlisted or not processes:
        return 0
    large_enough = [size for size in processes if size >= pool * (1 - TOLERANCE)]
    return min(large_enough, default=max(processes))
