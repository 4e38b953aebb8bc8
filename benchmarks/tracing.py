"""What `gpumemlab trace` costs: in a PyTorch training step, and in a C++ program against compute-sanitizer.

python benchmarks/tracing.py        needs a GPU, nvcc and PyTorch
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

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
    "100,000 blocks, no kernel": ["100000", "0"],
}
# For each batch size that it reads, it prints the median time of seven steps.
JOB = """
import statistics, sys, time, torch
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
    print(statistics.median(step(tokens) for _ in range(7)), flush=True)
"""
BATCHES = {"a step that keeps the GPU busy": 128, "a step that waits for Python": 2}


def training(folder: str, repeats: int) -> None:
    """The jobs take turns, so that a drift in the machine's speed slows them all."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    command = [sys.executable, "-c", JOB]
    commands = command, [*TRACE, *command], [*command, "with its own history"]
    jobs = [subprocess.Popen(each, cwd=folder, text=True, **pipes) for each in commands]

    def step_seconds(job: subprocess.Popen, batch: int) -> float:
        print(batch, file=job.stdin, flush=True)
        return float(job.stdout.readline())

    for name, batch in BATCHES.items():
        turns = [[step_seconds(job, batch) for job in jobs] for _ in range(repeats)]
        alone, traced, recorded = map(statistics.median, zip(*turns, strict=True))
        added = f"trace adds {traced / alone - 1:.1%}, PyTorch's own history {recorded / alone - 1:.1%}"
        print(f"{name}: {alone * 1e3:.1f} ms alone; {added}", flush=True)
    for job in jobs:
        job.stdin.close()
    for job in jobs:
        job.wait()


def seconds(command: list[str], folder: str) -> float:
    start = time.perf_counter()
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    return time.perf_counter() - start


def whole_programs(folder: str, repeats: int, workloads: int) -> None:
    """The time of `trace` includes its answer."""
    tools = [], TRACE, ["compute-sanitizer", "--leak-check=full"]
    Path(folder, "app.cu").write_text(PROGRAM)
    subprocess.run(["nvcc", "-O2", "-g", "-arch=native", "app.cu", "-o", "app"], cwd=folder, check=True)
    first = seconds([*TRACE, "./app", "1", "0"], folder)
    print(f"The first trace, which may build the recorder and measure the GPU: {first:.2f} s", flush=True)
    for name, words in list(WORKLOADS.items())[:workloads]:
        turns = [[seconds([*prefix, "./app", *words], folder) for prefix in tools] for _ in range(repeats)]
        alone, traced, sanitized = map(statistics.median, zip(*turns, strict=True))
        ours, theirs = traced - alone, sanitized - alone
        added = f"trace adds {ours:.2f} s, compute-sanitizer {theirs:.2f} s ({ours / theirs:.0%})"
        print(f"{name}: {alone:.2f} s alone; {added}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--workloads", type=int, default=len(WORKLOADS), help="how many of the C++ ones to run")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        training(folder, options.repeats)
        whole_programs(folder, options.repeats, options.workloads)


if __name__ == "__main__":
    main()
