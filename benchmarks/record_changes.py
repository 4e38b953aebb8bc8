"""Record the jobs of `changed_jobs.py` on a GPU: unchanged, and with each change that `explain` ranks.

    python benchmarks/record_changes.py FOLDER [JOB ...]

It writes JOB-CHANGE.pickle.gz and truth.csv, which `changes.py` reads. Each job has a process of its own.
"""

import argparse
import functools
import gc
import gzip
import os
import pickle
import subprocess
import sys
from pathlib import Path

JOBS = "unet", "lora", "compiled", "inference", "bert", "vit", "llama"
JOBS += "unrolled", "resnet50", "convnext", "encoder", "t5", "qwen", "compiled_encoder", "mobilenet", "swin"
CHANGES = "checkpoint", "accumulate", "fused", "none"  # `none` is last, as MemTracker leaves tensors behind
HEADER = "snapshot,job,change,batch,requested_peak,reserved_peak,weights,all_gradients,optimizer_state"
HEADER += ",memtracker_activation\n"


def size_of(tensors):
    return sum(tensor.nbytes for tensor in tensors if tensor.is_cuda)


def prepared(name, change):
    """The job, its optimizer, and a function that runs one step."""
    import changed_jobs
    import torch
    from torch.utils.checkpoint import checkpoint

    job = getattr(changed_jobs, name)()
    if change == "checkpoint":
        for layer in job.layers:
            layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)
    model = torch.compile(job.model, dynamic=False) if job.compiles else job.model
    trained = [parameter for parameter in job.model.parameters() if parameter.requires_grad]
    optimizer = job.optimizer(trained, **({"fused": True} if change == "fused" else {}))
    micro_batches = 2 if change == "accumulate" else 1

    def step():
        for _ in range(micro_batches):
            with torch.autocast("cuda", torch.bfloat16, job.autocast), torch.set_grad_enabled(job.trains):
                loss = job.loss(model, job.batch // micro_batches)
            if job.trains:
                loss.backward()
        if job.clips:
            torch.nn.utils.clip_grad_norm_(trained, 1.0)
        if job.trains:
            optimizer.step()
            optimizer.zero_grad()

    return job, optimizer, step


def tracked_activations(job, optimizer, step):
    """By PyTorch's own MemTracker, which fails on frozen layers and compiled models."""
    import torch
    from torch.distributed._tools.mem_tracker import MemTracker

    tracker = MemTracker()
    tracker.track_external(job.model, optimizer)
    try:
        with tracker:
            step()
    except (RuntimeError, NotImplementedError, SystemError):
        return ""
    peak = tracker.get_tracker_snapshot("peak")[torch.device("cuda:0")]
    return next(size for kind, size in peak.items() if getattr(kind, "value", kind) == "Activation")


def record(folder, name, change):
    import torch

    gc.collect()
    torch.compiler.reset()
    torch._C._cuda_clearCublasWorkspaces()  # nothing public frees them
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.memory._record_memory_history(stacks="python", clear_history=True)
    job, optimizer, step = prepared(name, change)
    # In PyTorch 2.11, stopping a recomputation early while the history is recorded can raise a SystemError.
    with torch.utils.checkpoint.set_checkpoint_early_stop(False):
        for _ in range(job.steps):
            step()
    (folder / f"{name}-{change}.pickle.gz").write_bytes(gzip.compress(pickle.dumps(torch.cuda.memory._snapshot()), 5))
    torch.cuda.memory._record_memory_history(None)

    stats = torch.cuda.memory_stats()
    peaks = stats["requested_bytes.all.peak"], stats["reserved_bytes.all.peak"]
    weights = size_of([*job.model.parameters(), *job.model.buffers()])
    gradients = size_of(optimizer.param_groups[0]["params"]) if job.trains else 0
    state = size_of(value for values in optimizer.state.values() for value in values.values() if torch.is_tensor(value))
    activations = tracked_activations(job, optimizer, step) if change == "none" and not job.compiles else ""
    row = f"{name}-{change}", name, change, job.batch, *peaks, weights, gradients, state, activations
    with (folder / "truth.csv").open("a") as truth:
        print(*row, sep=",", file=truth)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("jobs", nargs="*", default=JOBS)
    parser.add_argument("--changes", nargs="+", choices=CHANGES, default=CHANGES)
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        for change in options.changes:
            record(options.folder, options.jobs[0], change)
        return

    options.folder.mkdir(parents=True, exist_ok=True)
    if not (options.folder / "truth.csv").exists():
        (options.folder / "truth.csv").write_text(HEADER)
    environment = os.environ | {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    workers = [
        subprocess.Popen(
            [sys.executable, __file__, options.folder, job, "--worker", "--changes", *options.changes], env=environment
        )
        for job in options.jobs
    ]
    for worker in workers:
        worker.wait()


if __name__ == "__main__":
    main()
