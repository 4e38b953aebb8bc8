"""What `gpumemlab trace` costs: in a PyTorch training step, and in a C++ program against compute-sanitizer.

python benchmarks/tracing.py        needs a GPU, nvcc and PyTorch; takes up to a minute

The sides take turns, so that a drift in the machine's speed slows them all. Each figure is the median of the turns.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

TRACE = [sys.executable, "-m", "gpumemlab", "trace", "--"]
PROGRAM = r"""
#include <cstdlib>
#include <vector>

__global__ void smooth(float* values, int count) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < count) values[i] = values[i] * 0.5f + 1;
}

int main(int, char** words) {
  std::vector<void*> blocks(std::atoi(words[1]));
  for (void*& block : blocks) cudaMalloc(&block, 400);
  const int count = 1 << 24;
  for (int step = 0; step < std::atoi(words[2]); step++) {
    float* work;
    cudaMalloc(&work, count * sizeof(float));
    for (int pass = 0; pass < 10; pass++) smooth<<<count / 256, 256>>>(work, count);
    cudaFree(work);
  }
  for (void* block : blocks) cudaFree(block);
}
"""
WORKLOADS = {
    "1,000 blocks, 500 kernels": ["1000", "50"],
    "10,000 blocks, 5,000 kernels": ["10000", "500"],
}
# For each batch size that it reads, it prints the median time of five steps.
JOB = """
import os, statistics, sys, time, torch
if sys.argv[1:]:
    torch.cuda.memory._record_memory_history(stacks="python", max_entries=500_000)
model = torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(512, 8, batch_first=True), 12).cuda()
optimizer = torch.optim.AdamW(model.parameters())
def step(tokens):
    start = time.perf_counter()
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(tokens).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    loss.item()
    return time.perf_counter() - start
for batch in sys.stdin:
    tokens = torch.randn(int(batch), 256, 512, device="cuda")
    print(statistics.median(step(tokens) for _ in range(5)), flush=True)
os._exit(0)  # the steps are timed, so no history need be saved
"""
BATCHES = {"a step that keeps the GPU busy": 128, "a step that waits for Python": 2}
TIMED_OUT = 124, -9  # how `timeout` ends when it has stopped or killed its command


def start_jobs(folder: str) -> list[subprocess.Popen]:
    """The job alone, with PyTorch's own history, and traced."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    command = [sys.executable, "-c", JOB]
    commands = command, [*command, "with its own history"], [*TRACE, *command]
    return [subprocess.Popen(each, cwd=folder, text=True, **pipes) for each in commands]


def step_seconds(job: subprocess.Popen, batch: int) -> float:
    print(batch, file=job.stdin, flush=True)
    return float(job.stdout.readline())


def training(jobs: list[subprocess.Popen], repeats: int) -> None:
    for name, batch in BATCHES.items():
        turns = [[step_seconds(job, batch) for job in jobs] for _ in range(repeats)]
        step = median(alone for alone, _, _ in turns)
        history = median(recorded / alone - 1 for alone, recorded, _ in turns)
        ours = median(traced / alone - 1 for alone, _, traced in turns)
        print(f"{name}: {step * 1e3:.1f} ms alone; trace adds {ours:.1%}, PyTorch's own history {history:.1%}")
    # The traced job ends last, as the first trace on a GPU measures its rules and needs it idle.
    for job in jobs:
        job.communicate()


def seconds(command: list[str], folder: str) -> float:
    start = time.perf_counter()
    done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    if done.returncode not in (0, *TIMED_OUT):
        sys.exit(f"{command} failed:\n{done.stdout}{done.stderr}")
    return time.perf_counter() - start


def whole_programs(folder: str, repeats: int, limit: float) -> None:
    """The time of `trace` includes its answer."""
    sanitizer = ["timeout", "--kill-after=5", str(limit), "compute-sanitizer", "--leak-check=full"]
    for name, words in WORKLOADS.items():
        turns = [[seconds([*tool, "./app", *words], folder) for tool in ([], TRACE, sanitizer)] for _ in range(repeats)]
        plain = median(alone for alone, _, _ in turns)
        ours = median(traced - alone for alone, traced, _ in turns)
        theirs = median(min(sanitized, limit) - alone for alone, _, sanitized in turns)
        ratio = median((traced - alone) / (min(sanitized, limit) - alone) for alone, traced, sanitized in turns)
        print(f"{name}: {plain:.2f} s alone; trace adds {ours:.2f} s, compute-sanitizer {theirs:.2f} s ({ratio:.0%})")
        if any(sanitized >= limit for _, _, sanitized in turns):
            print(f"  compute-sanitizer was stopped after {limit:g} s, so the share is an upper bound")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--limit", type=float, default=5, help="seconds after which compute-sanitizer is stopped")
    options = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as folder:
        jobs = start_jobs(folder)  # they import PyTorch while nvcc runs
        Path(folder, "app.cu").write_text(PROGRAM)
        subprocess.run(["nvcc", "-O2", "-g", "-arch=native", "app.cu", "-o", "app"], cwd=folder, check=True)
        training(jobs, options.repeats)
        whole_programs(folder, options.repeats, options.limit)


if __name__ == "__main__":
    main()
