import os
import signal
import subprocess
import sys
import threading
import time

import nbformat
import numpy
import pandas
import pytest
from matplotlib.figure import Figure
from support import H100, all_gone, family, posix, script, stand_in

import gpumemlab
from gpumemlab import InputError, OutOfMemory, RunError, Skipped
from gpumemlab.model.sizes import GiB, KiB, MiB


@pytest.fixture
def gpu():
    with gpumemlab.gpu("sim:h100") as handle:
        yield handle


@pytest.fixture(scope="module")
def closed():
    with gpumemlab.gpu("sim:h100") as handle:
        pass
    return handle


def test_blocks_cost_memory_and_the_trace_costs_the_same(gpu):
    before = gpu.free_memory()
    blocks = [gpu.allocate(size) for size in [400, numpy.int64(400), 4e2, "2 MiB + 1 B", "3,686,400"]]
    cached = gpu.allocate("3 MiB", "Torch")
    assert [block.size for block in blocks] == [400, 400, 400, 2 * MiB + 1, 3_686_400]
    assert before - gpu.free_memory() == 30 * MiB
    gpu.free(blocks[3:])
    gpu.free(cached)
    assert before - gpu.free_memory() == 22 * MiB
    gpu.trim()
    assert before - gpu.free_memory() == 2 * MiB
    assert gpumemlab.cost(gpu.trace, device="sim:h100").peak_bytes == 30 * MiB


def test_a_refusal_is_raised_and_traced(gpu):
    with pytest.raises(OutOfMemory):
        gpu.allocate(gpu.free_memory())
    assert [refusal.size for refusal in gpu.trace.failures] == [H100.free_bytes]
    assert gpu.allocate(1).size == 1


def test_a_bad_free_frees_nothing(gpu):
    stale = gpu.allocate(MiB)
    gpu.free(stale)
    kept = gpu.allocate(MiB)
    before = gpu.free_memory()
    for blocks, message in [([kept, stale], "already freed"), ([kept, kept], "twice"), (kept.address, "takes the")]:
        with pytest.raises(InputError, match=message):
            gpu.free(blocks)
    assert gpu.free_memory() == before and len(gpu.trace) == 3


def test_bad_values_are_named(gpu):
    for call, message in [
        (lambda: gpu.allocate(0), "at least 1 byte"),
        (lambda: gpu.allocate(1, "asinc"), "did you mean 'async'"),
        (lambda: gpu.limit("hep"), "did you mean 'heap'"),
        (lambda: gpu.malloc_in_kernel(16, threads=0), "threads must be"),
        (lambda: gpu.free_memory(on=1), "cuda:0"),
        (lambda: gpumemlab.gpu("sim:h100", allow_fill="perhaps"), "allow_fill"),
        (lambda: gpumemlab.gpu("sim:h100", timeout=0), "timeout"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


def test_the_heap_and_the_stack(gpu):
    least = gpu.least_heap("3,686,400", threads=8)
    assert gpu.set_limit("heap", least - 1) == least == 30_736_384
    blocks = gpu.malloc_in_kernel(3_686_400, threads=9)
    assert len(blocks) == 8
    gpu.free(blocks[0])
    assert len(gpu.malloc_in_kernel(3_686_400, threads=9)) == 1
    before = gpu.free_memory()
    gpu.set_limit("stack", "2 KiB")
    assert before - gpu.free_memory() == KiB * H100.launch.stack_threads


def test_the_probes_leave_the_blocks_as_they_are(gpu):
    gpu.allocate(GiB)
    gpu.allocate(400)
    before = gpu.free_memory()
    assert gpu.rules("async").page_bytes == 32 * MiB
    assert gpu.largest_block() == before - H100.withheld_bytes
    for allocator in "async", "cupy-pool", "torch":
        largest = gpu.largest_block(allocator)
        with pytest.raises(OutOfMemory):
            gpu.allocate(largest + 1, allocator)
        gpu.free(gpu.allocate(largest, allocator))
    gpu.trim()
    assert gpu.free_memory() == before
    with pytest.raises(Skipped):
        gpu.largest_block("pinned")


def test_a_trace_is_priced_on_the_handles_device():
    with gpumemlab.gpu("sim:rtx2070-windows") as gpu:
        for _ in range(100):
            gpu.allocate(400, "managed")
    assert gpumemlab.cost(gpu.trace).peak_bytes == 100 * 64 * KiB


def test_a_mirrored_gpu_is_seen():
    with gpumemlab.gpu("sim:gtx690-sli") as gpu:
        before = [gpu.free_memory(on=ordinal) for ordinal in gpu.ordinals]
        gpu.allocate("400 MiB")
        assert [before[0] - gpu.free_memory(), before[1] - gpu.free_memory(on="cuda:1")] == [400 * MiB, 400 * MiB]


def test_without_with_nothing_starts(closed):
    before = family(os.getpid())
    with pytest.raises(InputError, match="write `with gpumemlab.gpu"):
        gpumemlab.gpu("sim:h100").allocate(1)
    assert family(os.getpid()) == before
    with pytest.raises(InputError, match="has ended"):
        closed.free_memory()


def test_nesting_is_refused_at_once_and_harms_nothing():
    code = """
import gpumemlab, pytest
with gpumemlab.gpu() as gpu:
    for inner in gpumemlab.gpu().__enter__, gpumemlab.decreasing_block:
        with pytest.raises(gpumemlab.InputError, match="out of that block"):
            inner()
    gpu.allocate(1)
print(gpumemlab.multi_gpu().status)
"""
    assert script(code, env=stand_in(uuid=f"GPU-nested-{os.getpid()}")) == "ok\n"


def test_a_prediction_inside_the_block_measures_the_profile_as_if_the_gpu_were_empty():
    code = """
import gpumemlab
with gpumemlab.gpu() as gpu:
    gpu.allocate("1 GiB")
    print(gpumemlab.profile().free_bytes)
print(gpumemlab.profile().withheld_bytes)
"""
    assert script(code, env=stand_in()).split() == [str(H100.free_bytes), str(H100.withheld_bytes)]


def test_thinking_does_not_time_out():
    with gpumemlab.gpu("sim:h100", timeout=3) as gpu:
        time.sleep(3.1)
        assert gpu.free_memory() == H100.free_bytes


@posix
def test_an_interrupt_ends_the_worker_and_no_later_call_gets_its_answer():
    before = family(os.getpid())
    with gpumemlab.gpu("sim:h100") as gpu:
        (worker,) = [process for process in family(os.getpid()) if process not in before]
        worker.suspend()
        threading.Timer(0.2, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            gpu.allocate(1)
        for _ in range(2):
            with pytest.raises(RunError, match="did not finish"):
                gpu.free_memory()
    assert all_gone([worker])


def test_save_stores_an_ordinary_result(closed, tmp_path):
    costs = pandas.DataFrame({"size": [1, 1, 2], "cost_bytes": [512, 512, 1024], "note": ["=1+1", None, "a\nb"]})
    axes = Figure().subplots()
    axes.set_title("Costs rise")
    path = closed.save(
        tmp_path,
        name="My Test",
        findings={"cost": numpy.int64(3), "by": {"a": numpy.array([1.5]), "b": numpy.nan, "c": numpy.True_}},
        tables={"All costs": costs, "means": costs.groupby("size").cost_bytes.mean(), "none": costs[:0]},
        summary="One sentence.",
        figures={"curve": axes},
    )
    result = gpumemlab.open_result(path)
    assert result.findings == {"cost": 3, "by": {"a": [1.5], "b": None, "c": True}}
    assert (result.record.experiment, result.simulated, result.record.summary) == ("my-test", True, ["One sentence."])
    assert result.record.plots == {"curve": "Costs rise"} and not axes.figure.texts
    tables = gpumemlab.load_results(tmp_path)
    assert tables["my-test.all-costs"].cost_bytes.tolist() == [512, 512, 1024]
    assert tables["my-test.all-costs"].note[0] == "'=1+1"
    assert tables["my-test.means"]["size"].tolist() == [1, 2]
    assert "cost_bytes" in tables["my-test.none"]


def test_save_keeps_an_integer_index_that_holds_data(closed, tmp_path):
    tables = {"costs": pandas.Series({400: 512, 1_048_577: 2 * MiB}, name="cost"), "rows": [{"cost": 1}]}
    saved = gpumemlab.open_result(closed.save(tmp_path, tables=tables)).tables
    assert saved["costs"][["index", "cost"]].values.tolist() == [[400, 512], [1_048_577, 2 * MiB]]
    assert "index" not in saved["rows"]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"findings": {"x": object()}}, "findings: x"),
        ({"tables": pandas.DataFrame({"a": [1]})}, "go by name"),
        ({"tables": {"t": 3}}, "tables: t cannot be stored"),
        ({"tables": {"a b": [], "A-B": []}}, "name of its own"),
        ({"figures": {"f": "f.png"}}, "not a matplotlib"),
    ],
)
def test_what_cannot_be_saved_is_named_and_nothing_is_written(closed, tmp_path, values, message):
    with pytest.raises(InputError, match=message):
        closed.save(tmp_path, **values)
    assert not list(tmp_path.iterdir())


def test_under_plain_papermill_a_result_is_named_after_its_notebook(tmp_path):
    cell = nbformat.v4.new_code_cell("import gpumemlab\nwith gpumemlab.gpu('sim:h100') as gpu: gpu.save('out')")
    kernel = {"name": "python3", "language": "python", "display_name": "Python 3"}
    nbformat.write(nbformat.v4.new_notebook(cells=[cell], metadata={"kernelspec": kernel}), tmp_path / "mine.ipynb")
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    command = [sys.executable, "-m", "papermill", "mine.ipynb", "done.ipynb"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PATH": path}, check=True, capture_output=True)
    assert gpumemlab.load_results(tmp_path / "out")["runs"].experiment.tolist() == ["mine"]
