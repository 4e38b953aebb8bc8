"""How long each widget takes to open and to follow its slider, on usual inputs and on far larger ones.

CPU time in the kernel, without the browser's. Run: python benchmarks/widgets.py
"""

import random
import statistics
import time
from functools import partial
from importlib.resources import files

import gpumemlab
from gpumemlab.model.sizes import GiB, MiB
from gpumemlab.model.trace import Trace, random_trace

DEVICE = "sim:h100"
GPUS = [DEVICE, "sim:rtx2070-windows", "sim:gtx690-windows"]
STEPS = 9


def timed(work):
    began = time.process_time()
    made = work()
    return made, time.process_time() - began


def report(name, make, sliders=lambda view: [amount.slider for amount in view.amounts]):
    view, opening = timed(partial(make, static=False))
    line = f"{name}: opens in {opening:.2f} s"
    moves = [(slider, slider.max * step // (STEPS + 1)) for slider in sliders(view) for step in range(1, STEPS + 1)]
    steps = [1000 * timed(partial(slider.set_trait, "value", position))[1] for slider, position in moves]
    if steps:
        line += f"; a step takes {statistics.median(steps):.0f} ms, {max(steps):.0f} ms at worst"
    print(line, flush=True)


def event_slider(view):
    sliders = view.children[0] if hasattr(view, "titles") else view
    return [sliders.amounts[0].slider]


def page_map(name, source):
    """A trace is priced first: that time is `cost`'s."""
    if not isinstance(source, gpumemlab.Result):
        source = gpumemlab.cost(source, device=DEVICE if isinstance(source, Trace) else None)
        name += f" (after {timed(lambda: source.peak_bytes)[1]:.2f} s of replay)"
    report(f"page map, {name}", partial(gpumemlab.page_map, source), event_slider)
    print(f"  as a still picture: {timed(lambda: gpumemlab.page_map(source, static=True).png())[1]:.2f} s", flush=True)


def with_lines(events):
    trace = random_trace(1, events, 16 * MiB, 20 * GiB)
    trace.where = [f"train.py:{block % 50}" for block in range(len(trace.where))]
    return trace


def never_freed(events):
    trace = Trace()
    for block in range(events):
        trace.allocate(block, 400)
    return trace


def listed_plan(buffers):
    draw = random.Random(2)
    each = [draw.randint(1, 3000) for _ in range(buffers)]
    return lambda n: [n * size for size in each]


def main():
    # Importing the libraries counts once, here.
    report("the first widget of a kernel", partial(gpumemlab.what_if_request, DEVICE), lambda view: [])
    gpumemlab.page_map([400], device=DEVICE, static=True).png()

    report("what-if request", partial(gpumemlab.what_if_request, DEVICE))
    report("what-if heap", partial(gpumemlab.what_if_heap, DEVICE))
    for buffers in 3, 10_000, 100_000:
        report(
            f"what-if plan, {buffers:,} buffers, 3 GPUs", partial(gpumemlab.what_if_plan, listed_plan(buffers), GPUS)
        )
    report("one explorer", partial(gpumemlab.explore, "fragmentation", DEVICE), lambda view: [])
    report("all explorers", partial(gpumemlab.explore, None, DEVICE), lambda view: [])

    for arena in "64 MiB", "640 MiB":
        page_map(f"fragmentation of {arena}", gpumemlab.fragmentation(DEVICE, allocators="malloc", arena=arena))
    page_map("a GPT snapshot", files("gpumemlab") / "samples" / "gpt-batch-8.pickle.gz")
    for events in 100_000, 1_000_000:
        page_map(f"{events:,} random events with lines", with_lines(events))
    page_map("1,000,000 allocated blocks", never_freed(1_000_000))


if __name__ == "__main__":
    main()
