"""`ledger`, `release` and `fit` on a real GPU."""

from importlib.util import find_spec

import pytest
from support import script

pytestmark = pytest.mark.gpu
needs_torch = pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch")
START = "import gc, cupy, gpumemlab, pytest\nfrom cupy.cuda import runtime\nMiB, GiB = 1 << 20, 1 << 30\n"


@needs_torch
def test_the_ledger_finds_what_was_planted_and_release_gets_it_back(neighbour):
    code = """
import sys, torch, cupyx.scipy.fft
from gpumemlab.device import driver

def tensor_of(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")

assert gpumemlab.ledger().parts["other processes"] > GiB and not driver.active_ordinals()
cupy.fft.fft(cupy.ones((2, 1 << 20), "complex64"))
tensor_of(1)
gpumemlab.release()
first = gpumemlab.ledger()

runtime.deviceSetLimit(runtime.cudaLimitMallocHeapSize, 100 * MiB)
assert gpumemlab.ledger().parts["heap"] == 0
kernel = cupy.RawKernel('extern "C" __global__ void k(int n) { void* volatile p = malloc(n); free(p); }', "k")
kernel((1,), (1,), (cupy.int32(8),))
runtime.deviceSetLimit(runtime.cudaLimitStackSize, 4096)
signal = cupy.ones((16, 1 << 20), "complex64")
cupyx.scipy.fft.fft(signal)  # unlike cupy.fft, it keeps its work area in CuPy 14.3 too
del signal
cupy.get_default_memory_pool().free_all_blocks()
live, tensor, raw = cupy.empty(200 * MiB, "u1"), tensor_of(400 * MiB), runtime.malloc(600 * MiB)
cupy.empty(300 * MiB, "u1")
tensor_of(500 * MiB)

now = gpumemlab.ledger()
print(now)
planted = {"heap": 100, "stack": 3072 * driver.own_context(0)["threads"] / MiB, "cuFFT plans": 128, "unexplained": 600}
planted |= {"CuPy live": 200, "CuPy cached": 300, "PyTorch live": 400, "PyTorch cached": 500}
assert {name: (now.parts[name] - first.parts[name]) / MiB for name in planted} == pytest.approx(planted, abs=4)
assert now.parts["other processes"] == pytest.approx(GiB + gpumemlab.profile().context_bytes, abs=16 * MiB)

def fails():
    big = cupy.empty(700 * MiB, "u1")
    raise ValueError(big.size)

try:
    fails()
except ValueError as error:
    sys.last_value = error
cycle = [cupy.empty(800 * MiB, "u1")]
cycle.append(cycle)
gc.collect()  # makes it old, so that no collection finds it before release does
del cycle
released = gpumemlab.release()
print(released)
expected = {"CuPy pool": 300, "PyTorch pool": 500, "garbage": 800, "stored tracebacks": 700, "FFT plans": 128}
assert {name: size // MiB for name, size in released.steps.items()} == expected
assert released.holders == {"tensor": 400 * MiB, "live": 200 * MiB}
with pytest.raises(gpumemlab.Skipped, match="another process"):
    gpumemlab.fit(lambda n: cupy.empty(n))
"""
    with neighbour(600):
        print(script(START + code))


def test_fit_fills_the_gpu_with_a_cupy_job_and_gives_it_back():
    code = """
free = runtime.memGetInfo()[0]
found = gpumemlab.fit(lambda n: [cupy.empty((n, 1000, 1000), "f4"), cupy.empty((n, n))])
print(found)
assert 4e6 * found.n + 8 * found.n**2 > 0.985 * free and len(found.tries) <= 12
assert runtime.memGetInfo()[0] >= free

raw = [cupy.cuda.Memory(100 * MiB)]
raw.append(raw)
gc.collect()
del raw
assert gpumemlab.release().steps["garbage"] == 100 * MiB  # outside the pool
"""
    print(script(START + code))


@needs_torch
def test_fits_n_lasts_here_and_in_a_new_process_within_pytorchs_limit():
    job = """
import torch
torch.cuda.set_per_process_memory_fraction(4 * GiB / torch.cuda.mem_get_info()[1])
cupy.get_default_memory_pool().set_limit(size=GiB)  # not this job's pool
layers = [torch.nn.Linear(1024, 1024) for _ in range(8)]
model = torch.nn.Sequential(*layers, torch.nn.Linear(1024, 30_000)).cuda()
optimizer = torch.optim.AdamW(model.parameters())

def step(n):
    optimizer.zero_grad()
    labels = torch.zeros(n, dtype=torch.long, device="cuda")
    torch.nn.functional.cross_entropy(model(torch.randn(n, 1024, device="cuda")), labels).backward()
    optimizer.step()
"""
    search = """
found = gpumemlab.fit(step)
assert not optimizer.state and found.room_bytes == pytest.approx(4 * GiB, rel=0.001)
assert 2.5 * GiB < max(tried.peak_bytes or 0 for tried in found.tries) <= 4 * GiB
n = found.n
print(found, n)
"""
    train = "for _ in range(20):\n    step(n)\n"
    said = script(START + job + search + train)
    print(said)
    script(f"{START}{job}n = {said.split()[-1]}\n{train}")


@needs_torch
@pytest.mark.parametrize("settings", ["", "expandable_segments:True", "backend:cudaMallocAsync"])
def test_fit_replays_pytorchs_history_and_turns_it_off_again(monkeypatch, settings):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", settings)
    code = """
import contextlib, torch, gpumemlab
from gpumemlab.programs.fit.forecast import start_history, will_settle

model = torch.nn.Sequential(*[torch.nn.Linear(1024, 1024) for _ in range(8)]).cuda()
optimizer = torch.optim.AdamW(model.parameters())

def step(n):
    optimizer.zero_grad()
    model(torch.randn(n, 1024, device="cuda")).mean().backward()
    optimizer.step()

assert gpumemlab.fit(step, most=50_000).n == 50_000
step(50_000)
with contextlib.ExitStack() as clean_up:
    history = start_history(clean_up)
    assert bool(history) == (torch.cuda.get_allocator_backend() == "native")
    if history:
        step(50_000)
        step(50_000)
        reserved = torch.cuda.memory_reserved()
        assert will_settle(history, 0, reserved) and not will_settle(history, 0, reserved - 1)
assert not history or not torch._C._cuda_isHistoryEnabled()
"""
    script(code)


@needs_torch
def test_a_resumed_job_that_really_runs_out_of_memory_goes_on_bit_for_bit():
    code = """
import torch
torch.cuda.set_per_process_memory_fraction(2 * GiB / torch.cuda.mem_get_info()[1])

allocated = []

def trained(with_fit):
    gc.collect()
    torch.manual_seed(0)
    cupy.random.seed(0)
    layers = torch.nn.Linear(4096, 4096), torch.nn.BatchNorm1d(4096), torch.nn.Dropout(), torch.nn.Linear(4096, 9000)
    model = torch.nn.Sequential(*layers).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler, scaler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), torch.amp.GradScaler()

    def step(n):
        optimizer.zero_grad()
        allocated.append(torch.cuda.memory_stats()["requested_bytes.all.current"])
        with torch.autocast("cuda"):
            loss = model(torch.randn(n + 1, 4096, device="cuda") + float(cupy.random.random())).logsumexp(1).mean()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        torch.empty(n * MiB // 4, dtype=torch.uint8, device="cuda")  # fails between unscale_ and step
        scaler.step(optimizer)
        scaler.update()
        scheduler.step()

    for _ in range(3):
        step(8)
    if with_fit:
        print(gpumemlab.fit(step, start=100_000, allow_fill=True))
    for _ in range(3):
        step(8)
    return [value.cpu() for value in model.state_dict().values()], (scaler.state_dict(), scheduler.state_dict())

expected, found = trained(False), trained(True)
assert all(map(torch.equal, found[0], expected[0])) and found[1] == expected[1]
assert max(allocated) < max(allocated[:6]) + MiB  # no copy, and no dropped gradient, stayed on the GPU
"""
    print(script(START + code))


@needs_torch
@pytest.mark.skipif(not find_spec("rmm"), reason="needs RMM")
def test_the_tools_work_under_a_pluggable_allocator():
    code = """
import rmm, torch
from rmm.allocators.torch import rmm_torch_allocator
rmm.reinitialize(pool_allocator=True, initial_pool_size=GiB, maximum_pool_size=GiB)
torch.cuda.memory.change_current_allocator(rmm_torch_allocator)
kept = torch.empty(24 * MiB, dtype=torch.uint8, device="cuda")
assert "PyTorch live" not in gpumemlab.ledger().parts
assert gpumemlab.release().holders == {"kept": 24 * MiB}
found = gpumemlab.fit(lambda n: torch.empty(n * MiB, dtype=torch.uint8, device="cuda"), allow_fill=True)
assert 990 <= found.n <= 1000, found
"""
    script(START + code)
