"""What a context, a first kernel and the stack cost."""

from __future__ import annotations

from typing import Any

from ...model.profile import LaunchRules
from ...model.sizes import KiB
from ..handle import GPU

STACK_RISE = 4 * KiB  # times any real thread count it is whole pages, so rounding hides nothing
SLACK_STEPS = 16  # on an H100, the rounding repeats after this many


def measure_launch(gpu: GPU) -> LaunchRules:
    """Measure the first kernel and the stack, and leave the stack limit at its default."""
    default = gpu.limit("stack")
    first_kernel = gpu.run(GPU.launch).used_bytes
    loaded = gpu.free_memory()

    def cost(rise: int) -> int:
        gpu.set_limit("stack", default + rise)
        return loaded - gpu.free_memory()

    step = gpu.set_limit("stack", default + 1) - default
    threads = max(0, round(cost(STACK_RISE) / STACK_RISE))
    slack = 0  # the default's last page is partly empty, so a rise can cost less than it reserves
    for steps in range(1, SLACK_STEPS + 1):
        rise = steps * step
        slack = max(slack, rise * threads - cost(rise))
    gpu.set_limit("stack", default)
    return LaunchRules(
        stack_threads=threads,
        default_stack_bytes=default,
        stack_step_bytes=step,
        stack_slack_bytes=slack,
        first_kernel_bytes=max(0, first_kernel),
    )


def context_fields(gpu: GPU) -> dict[str, Any]:
    """Only a GPU's first context pays the whole price, so a later one's is not kept."""
    startup = gpu.startup
    first = gpu.alone() and not startup.other_bytes
    return {
        "context_bytes": startup.context_bytes if first else None,
        "driver_reserve_bytes": startup.driver_reserve_bytes,
    }
