"""Plans on a real GPU."""

import os
import random
from importlib.util import find_spec

import pytest
from support import script

import gpumemlab
from gpumemlab.model.sizes import MiB

pytestmark = pytest.mark.gpu
needs_torch = pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch")
START = "import cupy, gpumemlab, pytest\nfrom cupy.cuda import runtime\nMiB, GiB = 1 << 20, 1 << 30\n"


@pytest.mark.parametrize("seed", range(5))
def test_a_random_plan_is_exact(seed):
    draw = random.Random(seed)
    buffers = [{"size": int(2 ** draw.uniform(8, 31)), "count": draw.randint(1, 4)} for _ in range(draw.randint(0, 4))]
    if seed % 3 == 0:
        buffers += [{"size": draw.randint(10**5, 10**8), "count_per_item": 1}, {"size": 10**8, "count_per_item": 1}]
    else:
        buffers += [{"size_per_item": draw.randint(1, 9000), "count": draw.randint(1, 3)} for _ in range(3)]
    draw.shuffle(buffers)
    options = [
        {},
        {"heap": draw.randint(MiB, 99 * MiB)},
        {"stack": draw.randint(2000, 9000)},
        {"allocator": "async"},
        {"allocator": "cupy-pool"},
    ]
    made = gpumemlab.plan({"buffers": buffers, "reserve": 0} | options[seed % 5])
    assert made.verify() == {"allocates": True, "next_allocates": False, "as_predicted": True}


def test_a_plan_counts_an_fft_work_area():
    made = gpumemlab.plan(lambda n: [800_024 * n], fft=[{"length": 100_003, "batch": 1000}], reserve=0)
    assert made.buffers[-1]["size_bytes"] > 800_024 * 1000
    assert made.verify()["as_predicted"]


def test_kernels_load_and_run_in_the_default_reserve():
    code = """
with gpumemlab.plan({"buffers": [{"name": "a", "size": 8}]}).allocate() as buffers:  # before any context
    kept = buffers["a"]
    kept.fill(3)
assert int(kept.sum()) == 24

small = cupy.cuda.Memory(3000 * MiB)  # the plan must see what this context already holds
a, b = {"name": "a", "size_per_item": 4096, "alignment": "4 MiB"}, {"name": "b", "size_per_item": 8, "count": 2}
plan = gpumemlab.plan({"buffers": [a, b]})
before = runtime.memGetInfo()[0]
with plan.allocate() as buffers:
    assert buffers["a"].data.ptr % (4 * MiB) == 0 and len(buffers["b"]) == 2 and runtime.memGetInfo()[0] < 270 * MiB
    buffers["a"].fill(1)
    x = cupy.random.random((512, 512))
    answers = (x @ x).sum(), cupy.sort(x).max(), abs(cupy.fft.fft(x)).mean(), buffers["b"][0][:1000].cumsum()[-1]
    assert min(map(float, answers[:3])) > 0
    print(runtime.memGetInfo()[0] // MiB, "MiB left")
assert runtime.memGetInfo()[0] > before - 256 * MiB

crowd = cupy.cuda.Memory(1000 * MiB)
before = runtime.memGetInfo()[0]
with pytest.raises(gpumemlab.OutOfMemory), plan.allocate():
    pass
assert runtime.memGetInfo()[0] >= before
"""
    print(script(START + code))


@needs_torch
def test_a_plan_has_its_pools_cache_within_its_pools_limit():
    code = """
import torch

def take(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")

def plan(allocator):
    return gpumemlab.plan(lambda n: [MiB * n], allocator=allocator, reserve=0)

def assert_largest(n, allocate):
    allocate(n * MiB)
    with pytest.raises((MemoryError, torch.OutOfMemoryError)):
        allocate((n + 1) * MiB)

free, total = torch.cuda.mem_get_info()
take(free * 7 // 8)
made = plan("torch")
print(made)
assert made.n * MiB > 0.99 * free and "max_split_size_mb:1000000" in repr(made)
with made.allocate() as buffers:
    assert buffers["buffer 1"].size == made.n * MiB

torch.cuda.empty_cache()
take(free * 7 // 8)
pin = take(2 * MiB)
made = plan("torch")
assert made.n * MiB == pytest.approx(free * 7 // 8, rel=0.001)
assert_largest(made.n, take)
del pin

torch.cuda.set_per_process_memory_fraction(0.1)
made = plan("torch")
assert made.n * MiB == pytest.approx(total / 10, rel=0.001)
assert_largest(made.n, take)

cupy.get_default_memory_pool().set_limit(size=GiB)
live = cupy.empty(24 * MiB, "u1")
assert plan("cupy-pool").n == 1000
assert_largest(1000, cupy.cuda.alloc)
"""
    print(script(START + code, env=os.environ | {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:1000000"}))
