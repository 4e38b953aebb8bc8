"""`fit` on real training jobs: its time beside accelerate's finder, and whether its n lasts.

Needs an idle GPU on Linux, with PyTorch, transformers, timm and accelerate. A job takes about 20 s a round.
"""

import argparse
import gc
import multiprocessing
import os
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from statistics import median

# Each finder has a forked process, so that the imports are paid once and no kernel choices are shared.
# The imports must not start CUDA.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

import torch
from accelerate.utils import find_executable_batch_size
from training_jobs import JOBS

from gpumemlab import fit

ACCELERATE_START = 4096


def steps_run(step, n, steps):
    """How many steps in a row succeed."""
    for done in range(steps):
        try:
            step(n)
        except torch.OutOfMemoryError:
            return done
    return steps


def with_fit(step):
    found = fit(step, quiet=True)
    print("  tries as (n, runs):", [(tried.n, tried.runs) for tried in found.tries])
    return found.n


def with_accelerate(step):
    @find_executable_batch_size(starting_batch_size=ACCELERATE_START)
    def find(n):
        step(n)
        return n

    return find()


def race(name, finder, steps):
    """The finder's n and seconds."""
    # On nobody's clock: the libraries load, and the fork copies the parent's pages as its objects are first touched.
    JOBS[name]()(2)
    gc.get_referents(*gc.get_objects())
    step = JOBS[name]()
    began = time.perf_counter()
    n = finder(step)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - began
    lasted = steps_run(step, n, steps)
    print(f"  {finder.__name__}: n = {n} in {seconds:.2f} s, then ran {lasted} of {steps} steps")
    return n, seconds


def check(name, n, steps):
    print(f"  in a new process, n = {n} ran {steps_run(JOBS[name](), n, steps)} of {steps} steps")


def in_new_process(function, *arguments):
    sys.stdout.flush()
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(function, *arguments).result()


def compare(job, rounds, steps, near):
    print(job)
    ours, theirs = [], []
    for done in range(rounds):
        steps_after = 0 if done else steps
        n, seconds = in_new_process(race, job, with_fit, steps_after)
        ours.append(seconds)
        _, seconds = in_new_process(race, job, with_accelerate, steps_after)
        theirs.append(seconds)
    print(f"{job}: fit {median(ours):.1f} s, accelerate {median(theirs):.1f} s: {median(ours) / median(theirs):.2f}")
    if near:
        for percent in 0, 3, 5, 7, 10:
            in_new_process(check, job, n * (100 + percent) // 100, steps)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=list(JOBS))
    parser.add_argument("--rounds", type=int, default=3, help="the times are medians of this many")
    parser.add_argument("--steps", type=int, default=20, help="to run at each finder's n, in the first round")
    parser.add_argument("--near", action="store_true", help="also run the sizes above n, in new processes")
    options = parser.parse_args()
    print(in_new_process(torch.cuda.get_device_name))
    for job in options.jobs:
        compare(job, options.rounds, options.steps, options.near)
