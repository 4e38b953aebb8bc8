"""Record the jobs of `torch_jobs.py` on a GPU, and find the minimum memory in which each really runs.

    python benchmarks/record_jobs.py FOLDER [JOB ...]              under a pool limit, several jobs at once
    python benchmarks/record_jobs.py FOLDER [JOB ...] --full-card  with the rest of the GPU taken, one at a time

It writes snapshots and truth.csv, which `accuracy.py` reads. Run it on a GPU that nobody else is using.
"""

import argparse
import contextlib
import gc
import gzip
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

BATCHES = {
    "compiled": 48,
    "checkpointed": 64,
    "vit": 96,
    "varied": 48,
    "autoencoder": 96,
    "hoarder": 512,
    "overlapped": 96,
    "bert": 72,
    "convnext": 84,
    "recurrent": 192,
}
SETTINGS = {
    "default": "",
    "expandable": "expandable_segments:True",
    "split128": "max_split_size_mb:128",
    "round4": "roundup_power2_divisions:4",
    "async": "backend:cudaMallocAsync",
}
HEADER = "snapshot,job,batch,settings,requested_peak,reserved_peak,fails_at,runs_at,held_by\n"
PRECISION = 0.003


def start_afresh():
    import torch

    gc.collect()
    torch._C._cuda_clearCublasWorkspaces()  # nothing public frees them
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.manual_seed(0)


@contextlib.contextmanager
def pool_limit(size):
    import torch

    torch.cuda.set_per_process_memory_fraction(size / torch.cuda.mem_get_info()[1])
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)


@contextlib.contextmanager
def full_card(size):
    from cupy.cuda import runtime

    ballast = runtime.malloc(runtime.memGetInfo()[0] - size)
    yield
    runtime.free(ballast)


def runs_in(size, job, batch, hold):
    start_afresh()
    with hold(size):
        try:
            job(batch)
        except RuntimeError as error:
            if not any(word in str(error).lower() for word in ("memory", "alloc", "unable to find an engine")):
                raise
            return False
    return True


def bisect(job, batch, hold, fails_at, runs_at):
    while runs_at - fails_at > PRECISION * runs_at:
        middle = (fails_at + runs_at) // 2
        if runs_in(middle, job, batch, hold):
            runs_at = middle
        else:
            fails_at = middle
    return fails_at, runs_at


def record(job, batch, path):
    """The requested and reserved peaks; the snapshot goes to `path`, if there is one."""
    import torch

    start_afresh()
    if path:
        torch.cuda.memory._record_memory_history(stacks="python", clear_history=True)
    job(batch)
    if path:
        path.write_bytes(gzip.compress(pickle.dumps(torch.cuda.memory._snapshot())))
        torch.cuda.memory._record_memory_history(None)
    stats = torch.cuda.memory_stats()
    return stats["requested_bytes.all.peak"] or stats["allocated_bytes.all.peak"], stats["reserved_bytes.all.peak"]


def measure(folder, name, setting, hold):
    """One job under the settings that this process started with."""
    import torch_jobs

    job, full_batch = getattr(torch_jobs, name), BATCHES[name]
    keeps_snapshot = setting in ("default", "expandable") and hold is pool_limit
    batches = [full_batch]
    if keeps_snapshot and setting == "default":
        batches += [full_batch // 12, full_batch // 6]
    for batch in batches:
        if name == "compiled":
            job(batch)  # compiling happens once, so it cannot be part of what is bisected
        label = f"{name}-{batch}-{setting}" if hold is pool_limit else f"{name}-{batch}-{setting}-full"
        requested, reserved = record(job, batch, folder / f"{label}.pickle.gz" if keeps_snapshot else None)
        fails_at = runs_at = ""
        if batch == full_batch:
            fails_at, runs_at = bisect(job, batch, hold, requested // 8, int(1.1 * reserved))
        row = f"{label},{name},{batch},{SETTINGS[setting]},{requested},{reserved},{fails_at},{runs_at},{hold.__name__}"
        print(row, flush=True)
        with (folder / "truth.csv").open("a") as truth:
            truth.write(row + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("jobs", nargs="*", default=list(BATCHES))
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--full-card", action="store_true")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        measure(options.folder, options.jobs[0], options.settings[0], full_card if options.full_card else pool_limit)
        return

    def in_own_process(job, setting):
        command = [sys.executable, __file__, options.folder, job, "--worker", "--settings", setting]
        if options.full_card:
            command.append("--full-card")
        environment = {"PYTORCH_CUDA_ALLOC_CONF": SETTINGS[setting], "TORCHINDUCTOR_COMPILE_THREADS": "1"}
        subprocess.run(command, env=os.environ | environment | {"OMP_NUM_THREADS": "1"}, check=False)

    options.folder.mkdir(parents=True, exist_ok=True)
    if not (options.folder / "truth.csv").exists():
        (options.folder / "truth.csv").write_text(HEADER)
    with ThreadPoolExecutor(1 if options.full_card else 14) as workers:
        for job in options.jobs:
            for setting in options.settings:
                # cudaMallocAsync tests a pool limit against its blocks alone, which says nothing of a full GPU.
                if options.full_card or setting != "async":
                    workers.submit(in_own_process, job, setting)


if __name__ == "__main__":
    main()
