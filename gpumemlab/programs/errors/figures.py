"""The state of the GPU, from the figures that a message prints and those that follow from them."""

from __future__ import annotations

from ...model.pytorch import TORCH
from ...model.sizes import MiB
from ..cause import TOLERANCE, Figures
from .failures import Failure

BOGUS_BYTES = 1 << 60  # WSL prints 2⁶⁴ B as a process's use, and pools print it for "no limit"
SMALLEST_CONTEXT_BYTES = 128 * MiB


def printed_sizes(failure: Failure) -> dict[str, int]:
    """An absurd request is evidence; any other absurd figure stands for "unknown" or "no limit"."""
    return {name: size for name, size in failure.figures.items() if name == "request" or 0 <= size < BOGUS_BYTES}


def figures_of(failure: Failure) -> Figures:
    sizes = failure.form.implied | printed_sizes(failure)
    total, free, used = sizes.get("total"), sizes.get("free"), sizes.get("used")
    if used is not None and total is not None:
        free = max(0, total - used)
    elif used is not None and free is not None:
        total = used + free

    allocated, reserved = sizes.get("allocated"), sizes.get("reserved")
    if allocated is not None and "cached" in sizes:
        reserved = allocated + sizes["cached"]

    process = sizes.get("own") or None  # a container may show 0
    pool = allocated if reserved is None else reserved
    if process is None and total is not None and free is not None and pool is not None:
        process = _own_among(failure.processes, total - free, pool)

    request = failure.request
    return Figures(
        request=request,
        segment=TORCH.segment(TORCH.rounded(request)) if request and failure.form.library == "torch" else None,
        total=total,
        free=free,
        allocated=allocated,
        reserved=reserved,
        limit=sizes.get("limit"),
        process=process,
        private_pools=sizes.get("graphs", 0),
    )


def _own_among(processes: list[int], used: int, pool: int) -> int | None:
    """In a container PyTorch does not know its own pid, and lists itself as "Process N"."""
    listed = [size for size in processes if 0 < size < BOGUS_BYTES]
    could_be_unlisted = used - sum(listed) >= pool + SMALLEST_CONTEXT_BYTES
    if not listed or could_be_unlisted:
        return None
    large_enough = [size for size in listed if size >= pool * (1 - TOLERANCE)]
    return min(large_enough, default=max(listed))
