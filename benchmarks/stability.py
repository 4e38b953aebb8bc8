"""Whole runs in a row: their time, largest block and drift from the first, and the memory they leave.

python benchmarks/stability.py [DIR] [RUNS]        needs an idle GPU
"""

import json
import subprocess
import sys
import time

import gpumemlab
from gpumemlab.device import nvml
from gpumemlab.device.devices import resolve


def main(out="results", runs=10):
    gpu, folders = resolve("cuda:0"), []
    command = [sys.executable, "-m", "gpumemlab", "run", "--json", "--out", out]
    for number in range(1, int(runs) + 1):
        before, start = nvml.usage(gpu.spec).used_bytes, time.perf_counter()
        done = subprocess.run(command, capture_output=True)
        seconds, left = time.perf_counter() - start, nvml.usage(gpu.spec).used_bytes - before
        run = json.loads(done.stdout)
        folders.append(run["folder"])
        largest = run["experiments"]["decreasing-block"]["findings"]["largest_block_bytes"]
        comparison = gpumemlab.compare(folders[0], folders[-1])
        print(f"run {number}: exit {done.returncode}, {seconds:.1f} s, largest block {largest:,} B, {left} B left.")
        print(*comparison.verdict(), *comparison.differences, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
