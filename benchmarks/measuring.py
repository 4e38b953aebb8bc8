"""The measurements beside their baselines, timed inside one worker. Needs an idle GPU.

python benchmarks/measuring.py [BLOCKS]

BLOCKS is how many the sweep's baseline allocates of each size (10,000 by default), up to 30 GiB.
The times on both sides of a ratio are medians of three.
"""

import os
import sys
import tempfile
import time
from bisect import bisect_left
from statistics import median

import gpumemlab
from gpumemlab.device.allocators import Malloc
from gpumemlab.device.devices import resolve
from gpumemlab.device.probes.heap import PROCESSES, measure_heap
from gpumemlab.device.probes.largest import take_largest
from gpumemlab.device.probes.rules import find_rules
from gpumemlab.device.workers import Session
from gpumemlab.experiments.allocation_sweep import SIZES, price
from gpumemlab.model.sizes import GiB, MiB, ceil_div


def timed(function):
    start = time.perf_counter()
    return function(), time.perf_counter() - start


def timed_thrice(function):
    values, seconds = zip(*(timed(function) for _ in range(3)), strict=True)
    return values[-1], median(seconds)


def sweep(gpu, most_blocks):
    """The baseline calls CuPy's runtime directly, so that it pays for none of our layers."""
    from cupy.cuda import runtime

    def allocate_many(size):
        count, start = min(most_blocks, 30 * GiB // size), runtime.memGetInfo()[0]
        blocks = [runtime.malloc(size) for _ in range(count)]
        used = start - runtime.memGetInfo()[0]
        for block in blocks:
            runtime.free(block)
        return count, used

    def ours():
        rules = find_rules(gpu, Malloc)
        return [price(gpu, Malloc, rules, size) for size in SIZES]

    rows, fast = timed_thrice(ours)
    totals, slow = timed_thrice(lambda: list(map(allocate_many, SIZES)))
    same = all(
        ceil_div(count, row["blocks_per_step"]) * row["step_bytes"] == used
        for row, (count, used) in zip(rows, totals, strict=True)
    )
    return f"{len(rows)}-size sweep: {fast:.3f} s against {slow:.1f} s, {slow / fast:.0f}×; same answers: {same}"


def largest(gpu):
    def ours():
        with gpu.scope() as scope:
            return take_largest(scope)

    found, fast = timed_thrice(ours)
    sizes = range(1, gpu.free_memory() + 1)
    size, slow = timed_thrice(lambda: bisect_left(sizes, True, key=lambda size: not gpu.fits(size)))
    return (
        f"largest block: {fast:.3f} s in {found.tries} tries against {slow:.2f} s by bisection, {slow / fast:.1f}×; "
        f"same answer: {size == found.size}"
    )


def longest_kernel(gpu, limit):
    from gpumemlab.device.backends import heap_kernels

    launch, seconds = heap_kernels.launch, []

    def timed_launch(*arguments):
        seconds.append(launch(*arguments))
        return seconds[-1]

    heap_kernels.launch = timed_launch
    gpu.set_limit("heap", limit)
    for size in 16, 1024:
        gpu.free(gpu.malloc_in_kernel(size, limit // size))
    return f"longest kernel while filling a {limit // MiB} MiB heap: {max(seconds):.3f} s"


def many_blocks(gpu):
    for _ in range(100_000):
        gpu.allocate(400)


def many_blocks_in_cupy(gpu):
    from cupy.cuda import runtime

    for _ in range(100_000):
        runtime.malloc(400)


def through_the_handle(device):
    def in_a_fresh_process(function):
        with gpumemlab.gpu(device) as gpu:
            return gpu.run(function).seconds

    _, opening = timed(lambda: in_a_fresh_process(bool))
    pairs = [(in_a_fresh_process(many_blocks), in_a_fresh_process(many_blocks_in_cupy)) for _ in range(3)]
    ours, plain = map(median, zip(*pairs, strict=True))
    return (
        f"opening and closing a handle: {opening:.2f} s\n"
        f"100,000 × 400 B: {ours:.2f} s in gpu.run against {plain:.2f} s in plain CuPy, {ours / plain:.2f}×"
    )


def main(most_blocks=10_000):
    device = resolve("cuda:0")
    print(device.name, device.driver)
    print(through_the_handle(device), flush=True)
    with Session(device, timeout=300) as session:
        print(session.run(sweep, int(most_blocks)), flush=True)
        print(session.run(largest), flush=True)
        for limit in 8 * MiB, 32 * MiB:
            print(session.run(longest_kernel, limit), flush=True)
    for threads, size in (8, 3_686_400), (262_144, 16), (3000, 20_000), (4, MiB):
        with Session(device, processes=PROCESSES) as session:
            survey = measure_heap(session, threads, size)
        print(
            f"minimum heap for {threads} × {size} B: {survey.least.limit:,} B, with {len(survey.trials)} limits tried"
        )
    with tempfile.TemporaryDirectory() as os.environ["GPUMEMLAB_HOME"]:
        print(f"the profile that plan and cost need: {timed(lambda: gpumemlab.profile(device))[1]:.2f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
