from importlib.util import find_spec

import pytest
from support import script

pytestmark = pytest.mark.gpu

CUPY = """
import cupy, gpumemlab
MiB = 1 << 20

def job():
    kept = cupy.empty(30 * MiB, "u1")
    cupy.empty(50 * MiB, "u1")
    return kept

def check(allocator, cost_bytes):
    before = cupy.cuda.get_allocator()
    with gpumemlab.record() as recording:
        job()
    assert cupy.cuda.get_allocator() == before and not recording.trace.unfreed
    assert set(recording.trace.allocators) == {allocator} and recording.peak_bytes == 80 * MiB
    assert [(line["where"], line["allocated_bytes"]) for line in recording.lines] == [("<string>:7", 50 * MiB), ("<string>:6", 30 * MiB)]
    assert gpumemlab.cost(recording, device="sim:h100").peak_bytes == cost_bytes

    with gpumemlab.record() as recording:
        assert float(abs(cupy.fft.rfft(cupy.ones((8, 1000)))).sum()) > 7999
        try:
            cupy.empty(1 << 40, "u1")
        except (MemoryError, cupy.cuda.runtime.CUDARuntimeError):
            pass
    assert [failure.size for failure in recording.trace.failures] == [1 << 40]
    assert gpumemlab.explain(recording, device="sim:h100").cause == "bad-size" and not gpumemlab.cost(recording, device="sim:h100").fits

check("cupy-pool", 80 * MiB)
with cupy.cuda.using_allocator(cupy.cuda.MemoryAsyncPool().malloc):
    check("async", 96 * MiB)
cupy.cuda.set_allocator(cupy.cuda.MemoryAsyncPool().malloc)
check("async", 96 * MiB)
cupy.cuda.set_allocator(None)
check("malloc", 80 * MiB)
"""

TORCH = """
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()

def run(cell):
    shell.run_cell(cell).raise_error()

run('''
import torch, gpumemlab
from gpumemlab.device.driver import active_ordinals
with gpumemlab.record(quiet=True) as before_any_cuda:
    contexts = active_ordinals()
    torch.empty(1000, device="cuda")
assert before_any_cuda.peak_bytes == 4000 and contexts == []
MiB = 1 << 20
model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(6))).cuda()
optimizer, kept = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9), []
def train(steps, leak):
    for _ in range(steps):
        out = model(torch.randn(2048, 1024, device="cuda"))
        if leak:
            kept.append(out.detach().clone())
        out.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
''')
run("%%gpumem sound\\ntrain(5, leak=False)")
run('''
assert sound.peak_bytes == torch.cuda.memory_stats()["requested_bytes.all.peak"]
assert gpumemlab.cost(sound).peak_bytes == torch.cuda.max_memory_reserved()
assert gpumemlab.explain(sound).cause == "none" and len(sound.sources[0].steps) == 5
assert any("out = model(" in line["source"] for line in sound.lines)
''')
run("%%gpumem leaky\\ntrain(6, leak=True)")
run('''
found = gpumemlab.explain(leaky)
print(found)
assert [(leak.bytes_per_step, leak.steps) for leak in found.leaks] == [(8 * MiB, 6)]

with gpumemlab.record(quiet=True) as inference, torch.no_grad():
    for _ in range(7):
        kept.append(model(torch.randn(1024, 1024, device="cuda")))
assert [leak.bytes_per_step for leak in gpumemlab.explain(inference).leaks] == [4 * MiB]

torch.cuda.memory._record_memory_history(stacks="python")
torch.empty(123, device="cuda")
with gpumemlab.record(quiet=True) as inner:
    try:
        torch.empty(200 << 30, dtype=torch.uint8, device="cuda")
    except torch.OutOfMemoryError:
        pass
torch.empty(321, device="cuda")
sizes = [entry["size"] for entry in torch.cuda.memory._snapshot()["device_traces"][0] if entry["action"] == "alloc"]
assert sizes == [123 * 4, 321 * 4], "the user's own history goes on"
assert 123 * 4 not in inner.trace.sizes and [failure.size for failure in inner.trace.failures] == [200 << 30]
assert not any(each.verdict()[0].startswith("Cannot tell") for each in (before_any_cuda, sound, leaky, inference, inner))

torch.cuda.memory._record_memory_history(None)
torch.cuda.memory._record_memory_history(stacks="python", max_entries=100)
torch.empty(123, device="cuda")
with gpumemlab.record(quiet=True) as wrapped:
    train(3, leak=False)
assert wrapped.verdict()[0].startswith("Cannot tell")
''')
"""


def test_record_sees_each_of_cupys_allocators():
    print(script(CUPY))


@pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch")
def test_the_magic_sees_pytorch_and_finds_only_the_planted_leak():
    print(script(TORCH))
