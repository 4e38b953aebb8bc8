"""`fit` on real training jobs: its time beside accelerate's finder, and whether its n lasts.

Needs an idle GPU on Linux, with PyTorch, transformers, timm and accelerate. A job takes under a minute.

python benchmarks/fitting.py [--near] [JOB]...

With --near, it also runs the sizes above n in new jobs, to show how near the largest one n is.
"""

import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor

# Each finder has a forked process, so that the imports are paid once and no kernel choices are shared.
# The imports must not start CUDA.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

import torch
from accelerate.utils import find_executable_batch_size
from training_jobs import JOBS

from gpumemlab import fit

ACCELERATE_START = 4096
STEPS = int(os.environ.get("STEPS", 20))  # after the search


def steps_run(step, n):
    """How many steps in a row succeed."""
    for done in range(STEPS):
        try:
            step(n)
        except torch.OutOfMemoryError:
            return done
    return STEPS


def with_fit(step):
    found = fit(step, quiet=True)
    print(found, flush=True)
    return found.n


def with_accelerate(step):
    @find_executable_batch_size(starting_batch_size=ACCELERATE_START)
    def find(n):
        step(n)
        return n

    return find()


def race(name, finder):
    """The finder's n and seconds."""
    JOBS[name]()(2)  # libraries load on nobody's clock
    step = JOBS[name]()
    began = time.perf_counter()
    n = finder(step)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - began
    print(f"{name}, {finder.__name__}: n = {n} in {seconds:.2f} s, then ran {steps_run(step, n)} of {STEPS} steps")
    return n, seconds


def check(name, n):
    print(f"{name}, in a new process: n = {n} ran {steps_run(JOBS[name](), n)} of {STEPS} steps")


def in_new_process(function, *arguments):
    sys.stdout.flush()
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(function, *arguments).result()


if __name__ == "__main__":
    print(in_new_process(torch.cuda.get_device_name))
    for job in [word for word in sys.argv[1:] if word != "--near"] or JOBS:
        found_n, fit_seconds = in_new_process(race, job, with_fit)
        _, other_seconds = in_new_process(race, job, with_accelerate)
        print(f"{job}: fit takes {fit_seconds / other_seconds:.2f} of accelerate's time")
        if "--near" in sys.argv:
            for percent in 0, 3, 5, 7, 10:
                in_new_process(check, job, found_n * (100 + percent) // 100)
