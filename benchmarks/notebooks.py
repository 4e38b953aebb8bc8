"""`run`, `sweep` and `report` beside papermill and nbconvert by hand, on the simulator.

python benchmarks/notebooks.py
"""

import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from gpumemlab.batch.notebooks import NOTEBOOKS
from gpumemlab.experiments import NAMES
from gpumemlab.store.results import read_all

SIZES = [f"{size}KiB" for size in range(3, 63, 3)]


def seconds(*commands):
    start = time.perf_counter()
    for command in commands:
        subprocess.run([sys.executable, "-m", *map(str, command)], check=True, capture_output=True)
    return time.perf_counter() - start


def by_hand(name, out, *options):
    executed = out / "executed.ipynb"
    yield (
        "papermill",
        NOTEBOOKS / f"{name}.ipynb",
        executed,
        "-p",
        "device",
        "sim:h100",
        "-p",
        "out",
        out / "hand",
        *options,
    )
    yield "nbconvert", "--to", "html", executed


def main(out):
    ours = seconds(["gpumemlab", "run", "--device", "sim:h100", "--out", out / "run"])
    theirs = seconds(*(command for name in NAMES for command in by_hand(name, out)))
    print(f"run, {len(NAMES)} experiments: {ours:.1f} s against {theirs:.1f} s by hand, {theirs / ours:.1f}×")

    (out / "sweep.yml").write_text(
        f"devices: sim:h100\nruns: [{{experiment: device-heap, axes: {{block_size: {SIZES}}}}}]"
    )
    ours = 60 * len(SIZES) / seconds(["gpumemlab", "sweep", out / "sweep.yml", "--out", out / "sweep"])
    loop = (command for size in SIZES for command in by_hand("device-heap", out, "-p", "block_size", size))
    theirs = 60 * len(SIZES) / seconds(*loop)
    print(f"sweep, one worker: {ours:.1f} runs a minute against {theirs:.1f} by hand, {ours / theirs:.1f}×")

    bundles = list(read_all([out / "run"], []))
    report = ["gpumemlab", "report", out / "many", "--out", out / "site"]
    for label, numbers in ("site of 1,000 runs", range(1000)), ("one run added", [1000]):
        for number in numbers:
            bundle = bundles[number % len(bundles)]
            copy = bundle.record.model_copy(update={"id": f"copy{number}", "device": f"sim:gpu{number % 10}"})
            replace(bundle, record=copy).save(out / "many")
        print(f"{label}: {seconds(report):.1f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
