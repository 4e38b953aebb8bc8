"""The measurements beside their baselines, timed inside one worker. Needs an idle GPU.

python benchmarks/measuring.py
"""

import os
import tempfile
import time
from bisect import bisect_left

from gpumemlab.device.session import Session
from gpumemlab.device.steps import heap as heap_probing
from gpumemlab.device.steps import heap_limit
from gpumemlab.device.steps.filling import take_largest
from gpumemlab.device.steps.holding import Holding
from gpumemlab.device.steps.rules import find_rules

import gpumemlab
from gpumemlab.device.targets import resolve
from gpumemlab.experiments import allocation_sweep
from gpumemlab.model.sizes import GiB, MiB, ceil_div


def timed(function):
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def sweep(device):
    """The baseline calls CuPy's runtime directly, so that it pays for none of our layers."""
    from cupy.cuda import runtime

    def brute(size):
        count, start = min(100_000, 30 * GiB // size), runtime.memGetInfo()[0]
        blocks = [runtime.malloc(size) for _ in range(count)]
        used = start - runtime.memGetInfo()[0]
        for block in blocks:
            runtime.free(block)
        return count, used

    def ours():
        rules = find_rules(device, "malloc")
        return [allocation_sweep.price(device, "malloc", rules, size) for size in allocation_sweep.SIZES]

    rows, fast = timed(ours)
    totals, slow = timed(lambda: list(map(brute, allocation_sweep.SIZES)))
    same = all(
        ceil_div(count, row["blocks_per_step"]) * row["step_bytes"] == used
        for row, (count, used) in zip(rows, totals, strict=True)
    )
    return f"{len(rows)}-size sweep: {fast:.3f} s against {slow:.1f} s, {slow / fast:.0f}×; same answers: {same}"


def largest(device):
    def ours():
        with Holding(device) as held:
            return take_largest(held, find_rules(device, "malloc"))

    found, fast = timed(ours)
    size, slow = timed(lambda: bisect_left(range(1, device.free_memory() + 1), True, key=Holding(device).refuses))
    return (
        f"largest block: {fast:.3f} s in {found.tries} tries against {slow:.2f} s by bisection, {slow / fast:.1f}×; "
        f"same answer: {size == found.size}"
    )


def longest_kernel(device, limit):
    device.set_limit("heap", limit)
    for size in 16, 1024:
        heap_probing.capacity(device, size, limit)
    return f"longest kernel while filling a {limit // MiB} MiB heap: {device.heap_kernels.longest_seconds:.3f} s"


def by_hand(device):
    start = time.perf_counter()
    with gpumemlab.gpu(device) as gpu:
        opening, before = time.perf_counter() - start, gpu.free_memory()
        _, seconds = timed(lambda: [gpu.allocate(400) for _ in range(100_000)])
        cost = before - gpu.free_memory()
    return f"the handle opens in {opening:.2f} s; 100,000 × 400 B take {seconds:.2f} s and cost {cost:,} B"


def main():
    import measuring  # a worker finds functions by module name, and this one's is __main__

    gpu = resolve("cuda:0")
    print(gpu.name, gpu.driver)
    print(by_hand(gpu))
    with Session(gpu, timeout=300) as session:
        print(session.fresh(measuring.sweep))
        print(session.fresh(measuring.largest))
        for limit in 8 * MiB, 32 * MiB:
            print(session.fresh(measuring.longest_kernel, limit))
    for threads, size in (8, 3_686_400), (262_144, 16), (3000, 20_000), (4, MiB):
        with Session(gpu, processes=heap_limit.PROCESSES) as session:
            least = heap_limit.measure_heap(session, threads, size).least.limit
        print(f"least heap for {threads} × {size} B: {least:,} B in {session.calls} processes")
    with tempfile.TemporaryDirectory() as os.environ["GPUMEMLAB_HOME"]:
        print(f"the profile that plan and cost need: {timed(lambda: gpumemlab.profile(gpu))[1]:.2f} s")


if __name__ == "__main__":
    main()
