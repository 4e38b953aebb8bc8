"""`trace` on real programs with planted faults."""

import csv
import re
import shutil
import subprocess
import sys
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import pynvml
import pytest
from support import DATA, cli

import gpumemlab
from gpumemlab.device.devices import resolve

pytestmark = pytest.mark.gpu
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
MiB = 1 << 20
PROGRAMS = DATA / "programs"
PLANTED = {
    found[1]: f"faults.cu:{number}"
    for number, line in enumerate((PROGRAMS / "faults.cu").read_text().splitlines(), 1)
    if (found := re.search(r"// planted: (\w+)", line))
}


def cufft():
    """The wheel's, which has no name for -l to find, or else the toolkit's."""
    for packages in sys.path:
        for library in Path(packages).glob("nvidia/*/lib/libcufft.so.*"):
            return f"-Xlinker={library},-rpath,{library.parent}"
    return "-lcufft"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """nvcc links the CUDA runtime statically."""
    folder = tmp_path_factory.mktemp("programs")
    recipes = {"peak": ["peak.cu"], "faults": ["faults.cu", "-g", cufft()], "bare": ["faults.cu", cufft()]}
    recipes["hidden"] = ["hidden-memory.cu", "-g"]

    def build(name):
        subprocess.run(["nvcc", "-O2", "-arch=native", *recipes[name], "-o", folder / name], cwd=PROGRAMS, check=True)

    with ThreadPoolExecutor() as threads:
        list(threads.map(build, recipes))
    return folder


def allocations(path):
    with open(path, newline="") as file:
        return [row for row in csv.DictReader(file) if row["op"] == "alloc"]


@needs_nvcc
def test_the_predicted_peak_is_the_programs_own_drop_in_free_memory(built, tmp_path, capfd):
    analysis = gpumemlab.trace([built / "peak"], out=tmp_path / "peak.csv").analysis
    assert not analysis.simulated
    assert analysis.peak_bytes == int(capfd.readouterr().out)


@needs_nvcc
def test_every_planted_fault_is_named_at_its_line(built, tmp_path):
    done = cli("trace", "--out", tmp_path / "faults.csv", "--", built / "faults")
    assert (done.returncode, done.stdout) == (3, "done\n")
    assert f"{PLANTED['small']} makes 20,000 blocks" in done.stderr
    assert set(PLANTED.values()) <= {row["where"] for row in allocations(tmp_path / "faults.csv")} | {
        PLANTED["refused"]
    }

    found = gpumemlab.cost(tmp_path / "faults.csv", device="sim:h100").to_dict()
    leaks = {PLANTED[name] for name in ("table", "pitched", "async", "plan")}
    assert {row["where"] for row in found["never_freed"]} == leaks
    assert [(row["where"], row["size_bytes"]) for row in found["refused"]] == [(PLANTED["refused"], 1 << 40)]
    for line in *leaks, PLANTED["refused"]:
        assert line in done.stderr


@needs_nvcc
def test_without_debug_information_the_function_is_named(built, tmp_path):
    [path] = gpumemlab.trace([built / "bare"], out=tmp_path / "bare.csv").files
    assert {row["where"] for row in allocations(path)} <= {"main", "make_table"}


def traced_together(commands, folder):
    """Runs them at once, so that each has neighbours. For each: `trace`'s run, its files, and NVML's peak by pid."""
    peaks, finished = Counter(), threading.Event()

    def poll():
        pynvml.nvmlInit()
        gpu = pynvml.nvmlDeviceGetHandleByUUID(resolve().spec)
        while not finished.wait(0.002):
            for process in pynvml.nvmlDeviceGetComputeRunningProcesses(gpu):
                peaks[process.pid] = max(peaks[process.pid], process.usedGpuMemory or 0)

    def run(name):
        (folder / name).mkdir()
        done = cli("trace", *commands[name], cwd=folder / name)
        done.files = sorted((folder / name).glob("trace-*"))
        print(f"==== {name}\n{done.stdout}{done.stderr}")
        return done

    with ThreadPoolExecutor(len(commands) + 1) as threads:
        threads.submit(poll)
        try:
            runs = dict(zip(commands, threads.map(run, commands), strict=True))
        finally:
            finished.set()
    for done in runs.values():
        done.true_peak = max(peaks[int(pid)] for pid in re.findall(r"\(process (\d+)\)", done.stderr))
    return runs


def checked_account(name, done):
    found = gpumemlab.cost(done.files, device="sim:h100" if done.files[0].suffix == ".csv" else None)
    print(name, done.true_peak / MiB, found.process_peak_bytes / MiB, {k: v / MiB for k, v in found.account.items()})
    assert abs(found.process_peak_bytes - done.true_peak) <= max(16 * MiB, 0.01 * done.true_peak), name
    assert abs(found.account.get("unexplained", 0)) < 0.02 * done.true_peak, name
    assert not found.leaks, name
    return found


@needs_nvcc
def test_memory_that_no_allocation_shows_is_billed_to_its_cause(built, tmp_path):
    expected = {
        "stack": ("stacks", 1024 * MiB, "deep"),
        "late": ("stacks", 1024 * MiB, "deep"),
        "heap": ("heap", 2048 * MiB, "inner"),
        "default-heap": ("heap", 8 * MiB, "inner"),
        "globals": ("modules", 256 * MiB, "touch"),
        "texture": ("arrays", 1024 * MiB, "hidden-memory.cu"),
        "graph": ("graphs", 1024 * MiB, "hidden-memory.cu"),
        "reset": ("allocations", 1024 * MiB, "hidden-memory.cu"),
        "threads": ("allocations", 28 * MiB, "hidden-memory.cu"),
    }
    if gpumemlab.profile().total_bytes < 40 << 30:
        del expected["stack"], expected["late"]
    commands = {name: [built / "hidden", name] for name in expected} | {"thrust": [built / "faults"]}
    runs = traced_together(commands, tmp_path)
    accounts = {name: checked_account(name, done) for name, done in runs.items()}
    for name, (cause, least_bytes, place) in expected.items():
        rows = [row for row in accounts[name].trace.account if row.cause == cause]
        assert accounts[name].account[cause] >= least_bytes, name
        assert place in max(rows, key=lambda row: row.size).where, name
    assert not accounts["graph"].trace.sizes


def library(case, *options):
    return [*options, "--", sys.executable, PROGRAMS / "libraries.py", case]


def test_python_libraries_are_accounted_for(tmp_path):
    needs = {"cufft": "cupy", "cusolver": "cupy", "numba": "numba", "jax": "jax", "own_context": "ctypes"}
    runs = traced_together({name: library(name) for name in needs if find_spec(needs[name])}, tmp_path)
    for name, done in runs.items():
        found = checked_account(name, done)
        assert done.returncode == 0
        assert found.lines[0]["where"].startswith("libraries.py:"), name
        assert ("pool" in found.account) == (found.allocator == "cupy-pool") == (needs[name] == "cupy"), name


@pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch")
def test_pytorch_jobs_are_recorded_inside_and_outside_their_pool(tmp_path):
    commands = {name: library(name) for name in ("with_history", "graphs", "profiled")}
    commands["endless"] = library("endless", "--steps", 4)
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    commands["ranks"] = ["--", sys.executable, *torchrun, PROGRAMS / "libraries.py", "ranks"]
    runs = traced_together(commands, tmp_path)
    assert {name: done.returncode for name, done in runs.items()} == dict.fromkeys(commands, 0) | {"ranks": 1}
    found = {name: checked_account(name, runs[name]) for name in ("with_history", "graphs", "endless")}
    for name, answer in found.items():
        assert abs(answer.account["pool"] - answer.recorded_peak_bytes) <= 0.01 * answer.recorded_peak_bytes, name

    own = gpumemlab.cost(tmp_path / "with_history" / "own.pickle")
    assert len(found["endless"].trace.steps) == 4
    for answer in found["endless"], found["with_history"]:
        assert (answer.peak_bytes, answer.least_bytes, answer.kinds) == (own.peak_bytes, own.least_bytes, own.kinds)
    assert [path.suffix for path in runs["ranks"].files] == [".pickle"] * 2
    assert sorted(len(gpumemlab.read_trace(path).failures) for path in runs["ranks"].files) == [0, 1]
    assert gpumemlab.cost(runs["profiled"].files).kinds
