"""`run` and `sweep` beside papermill and nbconvert by hand, on the simulator.

Both sides run as many notebooks at once, export them with the same template, and build the same report.

python benchmarks/notebooks.py [--runs N] [--repeats N] [--only run|sweep]
"""

import argparse
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

from gpumemlab.batch.notebooks import NOTEBOOKS
from gpumemlab.batch.scheduling import Machine
from gpumemlab.experiments import NAMES


def call(*words):
    done = subprocess.run([sys.executable, "-m", *map(str, words)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)


def by_hand(out, runs):
    """`runs` are a notebook's name and its further papermill options."""

    def execute(number):
        name, *options = runs[number]
        executed = out / f"{number}.ipynb"
        setup = "-p", "device", "sim:h100", "-p", "out", out / "results"
        call("papermill", NOTEBOOKS / f"{name}.ipynb", executed, *setup, *options)
        call("nbconvert", "--to", "html", "--template", "basic", executed)

    with ThreadPoolExecutor(Machine.kernels) as pool:
        list(pool.map(execute, range(len(runs))))
    call("gpumemlab", "report", out / "results")


def our_run(out):
    call("gpumemlab", "run", "--device", "sim:h100", "--out", out)


def their_run(out):
    by_hand(out, [[name] for name in NAMES])


def our_sweep(sizes, out):
    (out / "sweep.yml").write_text(
        f"devices: sim:h100\nruns: [{{experiment: device-heap, axes: {{block_size: {sizes}}}}}]"
    )
    call("gpumemlab", "sweep", out / "sweep.yml", "--out", out)


def their_sweep(sizes, out):
    by_hand(out, [["device-heap", "-p", "block_size", size] for size in sizes])


def seconds(work):
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        work(Path(folder))
        return time.perf_counter() - start


def race(label, our_work, their_work, repeats):
    pairs = [(seconds(our_work), seconds(their_work)) for _ in range(repeats)]
    ours, theirs = (median(side) for side in zip(*pairs, strict=True))
    ratio = median(slow / fast for fast, slow in pairs)
    print(f"{label}: {ours:.1f} s against {theirs:.1f} s by hand, {ratio:.1f}× (medians of {repeats})", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10, help="in the sweep")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=["run", "sweep"])
    options = parser.parse_args()
    if options.only != "sweep":
        race(f"run, {len(NAMES)} experiments", our_run, their_run, options.repeats)
    if options.only != "run":
        sizes = [f"{6 * number}KiB" for number in range(1, options.runs + 1)]
        race(
            f"sweep, {len(sizes)} runs on one device",
            partial(our_sweep, sizes),
            partial(their_sweep, sizes),
            options.repeats,
        )


if __name__ == "__main__":
    main()
