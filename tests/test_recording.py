import csv
import os
import sys

import pytest
from support import TESTS, script

from gpumemlab.model.sizes import MiB

# A folder of this name marks its code as a library's, so that allocations are blamed on the caller.
LIBRARY = TESTS / "stand_in_pools/site-packages"
SHELL = """
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
shell.run_cell("%load_ext gpumemlab")
"""


def with_cupy(code):
    path = os.pathsep.join([str(LIBRARY), os.environ.get("PYTHONPATH", "")])
    return script("import cupy, gpumemlab" + code, env=os.environ | {"PYTHONPATH": path}).splitlines()


def test_the_magic_finds_the_lines_at_the_peak_and_feeds_cost():
    code = """
before = cupy.empty(99)
shell.user_ns.update(cupy=cupy, before=before)
del before
shell.run_cell('''%%gpumem kept
del before
small = cupy.empty(400)
cupy.empty(3000000);
''').raise_error()
kept = shell.user_ns["kept"]
assert not cupy.thread.hooks and "<img" in kept._repr_html_()
print(kept.lines[0]["where"][-2:], kept.lines[0]["source"], kept.peak_bytes, gpumemlab.cost(kept, "malloc", "sim:h100").peak_bytes)
"""
    assert with_cupy(SHELL + code)[-1] == f":4 cupy.empty(3000000); 3000400 {6 * MiB}"


def test_gpus_are_kept_apart():
    code = """
with gpumemlab.record(quiet=True) as recording:
    a = cupy.empty(1000)
    assert "once its `with` block has ended" in recording._repr_html_()
    cupy.state.gpu = 1
    b = cupy.empty(3000)
print(recording.peak_bytes, *recording.traces, len(gpumemlab.cost(recording, device="sim:h100").gpus), sep="|")
"""
    assert with_cupy(code) == ["3000|CuPy on cuda:1|CuPy on cuda:0|2"]


def test_an_allocator_without_hooks_is_seen_and_put_back_after_an_error(tmp_path):
    code = f"""
own = cupy.cuda.MemoryAsyncPool().malloc
cupy.cuda.set_allocator(own)
try:
    with gpumemlab.record(quiet=True) as recording:
        cupy.empty(1000)
        kept = cupy.empty(700)
        cupy.empty(1 << 40)
except MemoryError:
    recording.save({str(tmp_path / "saved.csv")!r})
assert cupy.cuda.get_allocator() is own and recording.peak_bytes == 1000
"""
    with_cupy(code)
    columns = "op", "id", "size", "allocator", "where", "free", "gpu"
    with open(tmp_path / "saved.csv") as file:
        rows = [",".join(row[name] for name in columns) for row in csv.DictReader(file)]
    assert rows == [
        "alloc,0x100000,1000,async,<string>:6,,0",
        "free,0x100000,1000,,,,0",
        "alloc,0x200000,700,async,<string>:7,,0",
        "refused,,1099511627776,async,<string>:8,5,0",
    ]


def test_a_managed_array_keeps_its_methods():
    code = """
cupy.cuda.set_allocator(cupy.cuda.malloc_managed)
with gpumemlab.record(quiet=True) as recording:
    print(cupy.empty(1000).mem.prefetch())
print(*recording.trace.allocators, len(recording.trace.unfreed))
"""
    assert with_cupy(code) == ["prefetched 1000", "managed 0"]


def test_a_long_history_stays_small_and_keeps_what_is_still_allocated():
    code = """
from gpumemlab.programs.record import recording as module
module.MOST_EVENTS = 100
with gpumemlab.record(quiet=True) as recording:
    kept = cupy.empty(1000)
    for _ in range(5000):
        cupy.empty(24)
print(len(recording.trace) < 110, recording.peak_bytes, "last part" in repr(recording))
"""
    assert with_cupy(code) == ["True 1024 True"]


def test_a_history_that_lost_its_start_cannot_tell_the_peak(tmp_path):
    code = f"""
from gpumemlab.programs.record import recording as module
module.MOST_EVENTS = 100
with gpumemlab.record(quiet=True) as recording:
    cupy.empty(1_000_000)
    for _ in range(5000):
        cupy.empty(24)
recording.save({str(tmp_path / "saved.csv")!r})
print(recording.verdict()[0].startswith("Cannot tell"))
for source in recording, {str(tmp_path / "saved.csv")!r}:
    answer = gpumemlab.cost(source, device="sim:h100")
    print(answer.verdict()[0].startswith("Cannot tell"), answer.fits)
"""
    assert with_cupy(code) == ["True", "True None", "True None"]


@pytest.mark.parametrize(
    ("own_entries", "tensors", "is_whole"),
    [(0, 20, True), (0, 200, False), (50, 10, True), (50, 20, False), (900, 200, True)],
)
def test_a_pytorch_history_that_wrapped_cannot_tell_the_peak(own_entries, tensors, is_whole):
    code = f"""
import torch, gpumemlab
from types import SimpleNamespace
from gpumemlab.programs.record import recording as module
module.MOST_EVENTS = 100
torch.pool = SimpleNamespace(cuInit=lambda flags: 0, take=lambda size: 0)
if {own_entries}:
    torch.cuda.memory._record_memory_history(max_entries={own_entries})
    torch.empty(512)
with gpumemlab.record(quiet=True) as recording:
    torch.empty(20 << 20)
    for _ in range({tensors}):
        torch.empty(512)
print(recording.verdict()[0])
print(recording.plot().axes[0].get_title("left"))
"""
    library = TESTS / "stand_in_pools/torch_only/site-packages"
    said = script(
        code, env=os.environ | {"PYTHONPATH": os.pathsep.join([str(library), *sys.path]), "STAND_IN_POOL": ""}
    )
    assert said.count("20 MiB" if is_whole else "Cannot tell") == 2


def test_an_allocator_that_hides_its_blocks_is_mentioned():
    code = """
with gpumemlab.record():
    cupy.cuda.set_allocator(cupy.cuda.MemoryAsyncPool().malloc)
    cupy.empty(1000)
"""
    assert "allocator was changed" in with_cupy(code)[-1]


def test_the_magic_without_a_library_says_one_sentence():
    said = script(
        SHELL
        + "import sys; sys.modules.update(cupy=None, torch=None); sys.stderr = sys.stdout; shell.run_cell('%%gpumem\\nx = 1')"
    )
    assert len(said.splitlines()) == 1 and "neither CuPy nor PyTorch" in said
