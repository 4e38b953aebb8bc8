"""`ledger` and `release` in a pretend process; gpu/test_live_tools.py has them on a GPU."""

import gc
import sys
from types import SimpleNamespace

import nbformat
import pytest
from nbclient import NotebookClient
from pretend import RESERVE, Process
from support import H100

import gpumemlab
from gpumemlab.device import nvml
from gpumemlab.model.sizes import GiB, MiB


@pytest.fixture
def process(monkeypatch):
    made = Process(monkeypatch)
    yield made
    assert 0 not in made.contexts, "a context was made on the GPU that the process does not use"


def test_the_ledger_finds_each_planted_amount(process):
    process.gpu.others[7] = GiB
    process.gpu.plans.append(process.array(128 * MiB))
    kept = [process.array(200 * MiB), process.tensor(400 * MiB)]
    process.array(300 * MiB)
    process.tensor(500 * MiB)
    process.gpu.card.take(600 * MiB)
    assert gpumemlab.ledger().parts == {
        "driver reserve": RESERVE,
        "other processes": GiB,
        "this context": H100.context_bytes - 264 * MiB,
        "stack": 264 * MiB,
        "heap": 0,
        "CuPy live": kept[0].size,
        "CuPy cached": 300 * MiB,
        "cuFFT plans": 128 * MiB,
        "PyTorch live": kept[1].size,
        "PyTorch cached": 500 * MiB,
        "unexplained": 600 * MiB,
        "free": 7 * GiB - 2128 * MiB + H100.withheld_bytes,
    }


def test_the_ledger_of_a_gpu_without_a_context(process):
    process.gpus[0].others[7] = 3 * GiB
    found = gpumemlab.ledger("cuda:0")
    assert (found.parts["other processes"], found.parts["unexplained"]) == (3 * GiB, 0)
    assert "no CUDA context" in repr(found)


def test_what_the_driver_will_not_tell_is_unexplained(process, monkeypatch):
    process.gpu.others[7] = 3 * GiB
    monkeypatch.setattr(nvml, "usage", lambda uuid: nvml.Usage())
    found = gpumemlab.ledger()
    assert found.parts["unexplained"] == 3 * GiB and "does not say" in found.notes[0]
    assert "no memory figures" in repr(gpumemlab.ledger("cuda:0"))


def test_a_pluggable_allocator_is_asked_nothing(process):
    process.backend = "pluggable"
    kept = process.tensor(400 * MiB)
    assert gpumemlab.ledger().parts["unexplained"] == kept.size
    assert gpumemlab.release({"kept": kept}).holders == {"kept": kept.size}


def test_a_simulated_ledger_says_so():
    found = gpumemlab.ledger("sim:h100")
    assert "(simulated)" in found._repr_html_() and found.to_dict()["parts"]["free"] == H100.free_bytes


@pytest.mark.parametrize("others", [{}, {7: GiB}], ids=["alone", "shared"])
def test_release_says_what_each_step_gave(process, others):
    process.gpu.others = others
    process.gpu.plans.append(process.array(128 * MiB))
    sys.last_value = ValueError(process.array(700 * MiB))
    cycle = [process.array(800 * MiB)]
    cycle.append(cycle)
    kept = process.tensor(400 * MiB)
    process.array(300 * MiB)
    process.tensor(500 * MiB)
    gc.collect()  # makes the cycle old, so that no collection finds it before release does
    del cycle
    released = gpumemlab.release({"kept": kept})
    sizes = {name: size // MiB for name, size in released.steps.items()}
    assert sizes == {"CuPy pool": 300, "PyTorch pool": 500, "garbage": 800, "stored tracebacks": 700, "FFT plans": 128}
    assert "2.37 GiB" in released.verdict()[0] and "400 MiB" in repr(released) and released.advice()


def test_a_plan_of_cupy_14_3_holds_only_tables_outside_the_pool(process):
    class Plan:
        size = 0

        def __del__(self):
            process.gpu.card.give(40 * MiB, 0)

    process.gpu.card.take(40 * MiB)
    process.gpu.plans.append(Plan())
    assert gpumemlab.ledger().parts["cuFFT plans"] == 0
    assert gpumemlab.release({}).steps["FFT plans"] == 40 * MiB


def test_holders_are_found_through_containers_and_named_together(process):
    first = second = process.array(MiB)
    model = SimpleNamespace(layers=[{"w": process.tensor(4 * MiB)}])
    model.layers[0]["w"].grad = process.tensor(4 * MiB)
    holders = gpumemlab.release({"a": first, "view": second, "model": model, "n": 3}).holders
    assert list(holders.items()) == [("model", 8 * MiB), ("a, view", MiB)]


def test_the_variables_are_the_callers_by_default(monkeypatch):
    mine = Process(monkeypatch).array(MiB)
    assert gpumemlab.release().holders == {"mine": mine.size}


def test_a_notebooks_last_error_lets_go_of_its_arrays():
    setup = """
import gc, weakref
from gpumemlab.programs.live.release import forget_tracebacks

class Array: pass

def fails():
    global seen
    big = Array()
    seen = weakref.ref(big)
    1 / 0
"""
    check = "gc.collect()\nheld = bool(seen())\nforget_tracebacks()\nheld, bool(seen())"
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, [setup, "fails()", check])))
    NotebookClient(notebook, allow_errors=True).execute()
    assert notebook.cells[-1].outputs[0].data["text/plain"] == "(True, False)"
