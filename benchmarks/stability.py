"""Twenty whole runs in a row: their time, their drift from the first, and the memory they leave. Needs an idle GPU.

python benchmarks/stability.py [DIR]
"""

import json
import subprocess
import sys
import time

import gpumemlab
from gpumemlab.device import nvml
from gpumemlab.device.devices import resolve

if __name__ == "__main__":
    gpu, folders = resolve("cuda:0"), []
    command = [sys.executable, "-m", "gpumemlab", "run", "--json", "--out", (sys.argv[1:] or ["results"])[0]]
    for number in range(1, 21):
        before, start = nvml.usage(gpu.spec).used_bytes, time.perf_counter()
        done = subprocess.run(command, capture_output=True)
        seconds, left = time.perf_counter() - start, nvml.usage(gpu.spec).used_bytes - before
        folders.append(json.loads(done.stdout)["folder"])
        verdict = gpumemlab.compare(folders[0], folders[-1])
        print(f"run {number}: exit {done.returncode}, {seconds:.1f} s, {left} B left behind. {verdict}", flush=True)
