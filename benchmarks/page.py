"""Time `explain --html` against the category page of Meta's Mosaic, on one snapshot.

    python benchmarks/page.py SNAPSHOT MOSAIC_PYTHON

`record_changes.py FOLDER long --changes none` records a snapshot of about 300,000 entries. MOSAIC_PYTHON is an
interpreter that can import Mosaic (github.com/facebookresearch/mosaic). Each time is the median CPU time of 3 runs.
"""

import gzip
import os
import pickle
import statistics
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory


def cpu_seconds(command):
    before = os.times()
    subprocess.run(command, check=True, capture_output=True)
    after = os.times()
    return after.children_user + after.children_system - before.children_user - before.children_system


def main():
    source, mosaic_python = sys.argv[1:]
    content = gzip.decompress(Path(source).read_bytes()) if source.endswith(".gz") else Path(source).read_bytes()
    print(f"{sum(map(len, pickle.loads(content)['device_traces'])):,} entries")
    with TemporaryDirectory() as folder:
        snapshot, page = Path(folder, "job.pickle"), Path(folder, "page.html")
        snapshot.write_bytes(content)
        mosaic = [mosaic_python, "-m", "mosaic.cmd.get_memory_profile", "--profile", "categories"]
        commands = {
            "gpumemlab": [sys.executable, "-m", "gpumemlab", "explain", snapshot, "--html", page],
            "Mosaic": [*mosaic, "--snapshot", snapshot, "--out-path", page],
        }
        seconds = {}
        for name, command in commands.items():
            seconds[name] = statistics.median(cpu_seconds(command) for _ in range(3))
            print(f"{name}: {seconds[name]:.1f} s, {page.stat().st_size / 1e6:.2f} MB")
    print(f"ratio: {seconds['gpumemlab'] / seconds['Mosaic']:.2f}")


if __name__ == "__main__":
    main()
