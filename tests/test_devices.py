"""One contract for both devices, the worker's life, and the guards of the CUDA one."""

import os
import subprocess
import sys
import threading
import time

import pytest
from support import H100, all_gone, cli, family, posix, script, stand_in, wait_for

import gpumemlab
from gpumemlab.device import devices, lock
from gpumemlab.device.allocators import process_groups
from gpumemlab.device.devices import resolve
from gpumemlab.device.nvml import Identity, Usage
from gpumemlab.device.sharing import OwnProcesses
from gpumemlab.device.workers import Session
from gpumemlab.model.errors import Cancelled, OutOfMemory, RunError
from gpumemlab.model.sizes import GiB, MiB


def keeps_the_contract(gpu, allocator):
    with gpu.scope(allocator, checked=False) as scope:
        for stream in 0, 1:
            scope.allocate(1, stream=stream)  # the first use may cost memory of its own
    with gpu.scope(allocator) as scope:  # which checks that all memory comes back
        first, second = scope.allocate(40 * MiB), scope.allocate(40 * MiB, stream=1)
        assert abs(first.address - second.address) >= 40 * MiB and scope.used_memory() >= 80 * MiB
        scope.free_all()
        assert scope.used_memory() == 0
        try:
            scope.allocate(1 << 44)
        except OutOfMemory as failure:
            scope.allocate(MiB)
            return failure.requested_bytes


@pytest.mark.parametrize("device", ["sim:h100", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_every_allocator_keeps_the_contract(device):
    target = resolve(device)
    groups = process_groups(name for name in target.allocators() if name != "managed")
    for group in groups:
        with gpumemlab.gpu(device) as gpu:
            assert [gpu.run(keeps_the_contract, name).value for name in group] == [1 << 44] * len(group)


@pytest.mark.parametrize("device", ["sim:h100", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_the_heap_the_stack_and_an_fft_keep_the_contract(device):
    with gpumemlab.gpu(device) as gpu:
        assert gpu.set_limit("heap", 16 * MiB) == 16 * MiB
        blocks = gpu.malloc_in_kernel(MiB, threads=100)
        assert 8 < len({block.address for block in blocks}) == len(blocks) < 16
        assert not gpu.malloc_in_kernel(MiB)
        gpu.free(blocks)
        assert len(gpu.malloc_in_kernel(MiB, threads=100)) == len(blocks)
        with pytest.raises(RunError, match="set it first"):
            gpu.set_limit("heap", 32 * MiB)

        start = gpu.free_memory()
        assert gpu.set_limit("stack", 2048) == 2048 and (raised := gpu.free_memory()) < start
        assert 0 < gpu.plan_fft(1 << 20, 16, keep=True) <= raised - gpu.free_memory()


def crash(gpu):
    os._exit(7)


def hang(gpu):
    gpu.progress(0, "hanging")
    time.sleep(600)


@pytest.mark.parametrize(
    ("function", "timeout", "error", "message"),
    [(crash, 60, RunError, "exit code 7"), (hang, 3, RunError, "timed out"), (hang, 60, Cancelled, None)],
)
def test_no_worker_is_left(function, timeout, error, message):
    cancel, before = threading.Event(), family(os.getpid())
    with pytest.raises(error, match=message), Session(resolve("sim:h100"), timeout=timeout, cancel=cancel) as session:
        workers = [worker for worker in family(os.getpid()) if worker not in before]
        if error is Cancelled:
            threading.Timer(0.2, cancel.set).start()
        session.run(function)
    assert workers and all_gone(workers)


OPEN = """
import platform, pytest
from cupy.cuda import calls
from gpumemlab import GPU, OutOfMemory
from gpumemlab.device.backends.cuda import Cuda
from gpumemlab.device.devices import resolve
from gpumemlab.device.sharing import OwnProcesses
def open_gpu():
    return GPU(Cuda(resolve(), False, OwnProcesses()))
"""


def test_managed_memory_is_named_touched_and_kept_to_half():
    code = """
gpu = open_gpu()
free = gpu.free_memory()
assert "managed" not in resolve().safe_allocators()
block = gpu.allocate(free // 3, "managed")
assert calls == [("managed", free // 3), ("touch", free // 3)]
with pytest.raises(OutOfMemory):
    gpu.allocate(free // 4, "managed")
print(len(calls))
gpu.free(block)
gpu.allocate(free // 4, "managed")
"""
    assert script(OPEN + code, env=stand_in()) == "2\n"


def test_a_shared_gpu_keeps_three_quarters_free_without_a_reading_for_each_block():
    code = """
from cupy.cuda import runtime
from gpumemlab import Skipped
gpu, readings, read = open_gpu(), [], runtime.memGetInfo
runtime.memGetInfo = lambda: readings.append(1) or read()
for _ in range(10_000):
    gpu.allocate(400)
print(len(readings))
with pytest.raises(Skipped):
    while True:
        gpu.allocate("2 MiB + 1 B")
print(gpu.free_memory())
"""
    readings, free = map(int, script(OPEN + code, env=stand_in(processes=[4242])).split())
    assert readings < 200 and abs(free - H100.free_bytes * 3 // 4) <= 4 * MiB


def test_a_driver_that_spills_is_never_asked_for_more_than_is_free():
    code = """
platform.system = lambda: "Windows"
gpu = open_gpu()
with pytest.raises(OutOfMemory):
    gpu.allocate(gpu.free_memory() + 1)
print(calls)
"""
    assert script(OPEN + code, env=stand_in()) == "[]\n"


@pytest.mark.parametrize(
    ("state", "reason"),
    [
        ({"processes": [4242]}, "another process uses it"),
        ({"used": GiB}, "no listed owner"),
        ({"refuses": True}, "cannot be told"),
        ({"display": 1}, "drives a display"),
        ({"integrated": 1}, "shares the host's memory"),
    ],
)
def test_a_gpu_that_is_not_ours_alone_is_not_filled(state, reason):
    code = """
import gpumemlab
print(gpumemlab.decreasing_block().reason)
print(gpumemlab.allocation_sweep(allocators="malloc", sizes="1, 60 GiB").record.skipped)
print(gpumemlab.decreasing_block(allow_fill=True, starts="1 GiB").findings["largest_block_bytes"])
"""
    skipped, large, allowed = script(code, env=stand_in(**state)).splitlines()
    assert reason in skipped and "allow_fill" in skipped and reason in large
    assert "4242" not in skipped + large  # reasons get published
    assert int(allowed) == H100.free_bytes - H100.withheld_bytes


@pytest.mark.parametrize(
    ("listed", "contexts", "strangers"),
    [([7], 1, set()), ([7007], 1, set()), ([7007], 0, {7007}), ([7, 9], 1, {9}), ([7007, 9], 1, {7007, 9})],
)
def test_our_process_is_known_by_its_id_or_by_count(listed, contexts, strangers):
    usage = Usage(used_bytes=len(listed) * GiB, processes=dict.fromkeys(listed, GiB))
    ours, gpu = OwnProcesses(), devices.DeviceInfo("GPU-1", "GPU", ordinal=1)
    ours.add(7, gpu if contexts else resolve("sim:h100"))
    assert ours.strangers(gpu, usage) == strangers
    assert bool(ours.why_shared(gpu, usage)) == bool(strangers)


def test_under_host_ids_neither_the_notebook_nor_the_handle_is_a_stranger(tmp_path):
    code = """
import gpumemlab, pathlib, pynvml, pytest
from cupy.cuda import runtime
from gpumemlab.device import driver
runtime.setDevice(0)
driver.active_ordinals = lambda: [0]
print(gpumemlab.decreasing_block(starts="1 GiB").findings["largest_block_bytes"])
with gpumemlab.gpu() as gpu:
    gpu.rules()
    print(gpu.largest_block())
    pathlib.Path(pynvml.STATE["contexts"], "1").touch()
    with pytest.raises(gpumemlab.Skipped, match="has started"):
        gpu.largest_block()
"""
    largest = str(H100.free_bytes - H100.withheld_bytes)
    assert script(code, env=stand_in(contexts=str(tmp_path))).split() == [largest, largest]


def test_a_neighbour_that_arrives_while_a_person_thinks_is_not_crowded(tmp_path):
    code = """
import gpumemlab, pathlib, pynvml, pytest, time
with gpumemlab.gpu() as gpu:
    gpu.free(gpu.allocate("60 GiB"))
    pathlib.Path(pynvml.STATE["contexts"], "1").touch()
    time.sleep(0.6)
    with pytest.raises(gpumemlab.Skipped, match="allow_fill"):
        gpu.allocate("60 GiB")
    print(gpu.allocate("1 GiB").size)
"""
    assert int(script(code, env=stand_in(contexts=str(tmp_path)))) == GiB


def variables(gpu):
    return dict(os.environ)


def test_a_worker_inherits_no_allocator_setting(monkeypatch):
    settings = [
        "PYTORCH_CUDA_ALLOC_CONF",
        "PYTORCH_ALLOC_CONF",
        "PYTORCH_NO_CUDA_MEMORY_CACHING",
        "CUPY_GPU_MEMORY_LIMIT",
    ]
    for name in [*settings, "CUDA_MODULE_LOADING", "OTHER_VARIABLE"]:
        monkeypatch.setenv(name, "1")
    with Session(resolve("sim:h100")) as session:
        inherited = session.run(variables)
    assert not inherited.keys() & {*settings, "CUDA_MODULE_LOADING"}
    assert inherited["OTHER_VARIABLE"] == "1"


def test_allocators_whose_environments_differ_get_processes_of_their_own():
    groups = process_groups(["torch", "torch-expandable", "malloc"])
    assert groups == [["torch"], ["torch-expandable"], ["malloc"]]


def test_a_mig_slice_has_its_own_prefix(monkeypatch):
    cards = [Identity("GPU-aa", "A100", split=True), Identity("GPU-bb", "A100", split=False)]
    monkeypatch.setattr(devices.nvml, "identities", lambda: cards)
    monkeypatch.setattr(devices, "_ask_cuda", lambda has_gpus: (13000, [("GPU-cc", "A100"), ("GPU-bb", "A100")]))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-cc,GPU-bb")
    assert [(gpu.uuid, gpu.nvml_index) for gpu in devices.visible_gpus()] == [("MIG-cc", None), ("GPU-bb", 1)]
    assert resolve("mig-c").ordinal == 0


@pytest.mark.skipif(os.name != "posix" or os.getuid() != 0, reason="only root can be two users")
def test_a_second_user_can_take_the_lock():
    code = """
import fcntl, os, sys
fcntl.flock = fcntl.lockf  # as on NFS, where it needs a writable descriptor
from gpumemlab.device.devices import DeviceInfo
from gpumemlab.device.lock import lock_path, locked
gpu = DeviceInfo("GPU-users", "GPU", uuid=f"GPU-users-{os.getpid()}")
os.umask(0o077)
for user in 60001, 60002:
    os.seteuid(user)
    with locked(gpu, sys.exit):
        print(lock_path(gpu).stat().st_uid)
    os.seteuid(0)
lock_path(gpu).unlink()
"""
    assert script(code).split() == ["60001", "60001"]


@posix
def test_a_working_worker_does_not_outlive_a_killed_caller():
    code = """
import os, test_devices
from gpumemlab.device.workers import Session
from gpumemlab.device.devices import resolve
with Session(resolve("sim:h100"), progress=lambda share, text: print(text, flush=True)) as session:
    session.run(test_devices.hang)
"""
    with subprocess.Popen([sys.executable, "-c", code], env=stand_in(), stdout=subprocess.PIPE) as caller:
        assert caller.stdout.readline() == b"hanging\n"
        (worker,) = family(caller.pid)
        caller.kill()
    assert wait_for(lambda: all_gone([worker]), seconds=10)


def contexts(gpu):
    import pynvml

    return len(pynvml.nvmlDeviceGetComputeRunningProcesses(None))


def test_no_context_is_made_while_another_of_ours_exists(tmp_path):
    code = """
import test_devices
from concurrent.futures import ThreadPoolExecutor
from gpumemlab.device.workers import Session
from gpumemlab.device.devices import resolve

def measure(_):
    with Session(resolve(), processes=2) as session:
        return [session.run(test_devices.contexts) for _ in range(2)]

print(*ThreadPoolExecutor(2).map(measure, range(2)))
"""
    assert script(code, env=stand_in(uuid=f"GPU-one-{os.getpid()}", contexts=str(tmp_path))) == "[1, 1] [1, 1]\n"


@posix
def test_the_context_of_a_killed_run_is_waited_for(tmp_path):
    code = """
import gpumemlab, subprocess, sys, threading
holding = "import gpumemlab\\nwith gpumemlab.gpu(): print(flush=True); input()"
with subprocess.Popen([sys.executable, "-c", holding], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as caller:
    caller.stdout.readline()
    caller.kill()
context = pathlib.Path(pynvml.STATE["contexts"], "1")  # it outlasts the lock, as a real one does
for file in context.parent.iterdir():
    file.unlink()
context.touch()

def ending(gpu):
    reason = why_shared(gpu)
    threading.Timer(1, context.unlink, [True]).start()
    return reason

lock.why_shared = ending
with gpumemlab.gpu() as gpu:
    print(gpu.largest_block())
"""
    imports = (
        "import pathlib, pynvml; from gpumemlab.device import lock; from gpumemlab.device.sharing import why_shared"
    )
    printed = script(imports + code, env=stand_in(uuid=f"GPU-killed-{os.getpid()}", contexts=str(tmp_path)))
    assert int(printed) == H100.free_bytes - H100.withheld_bytes


@posix
def test_a_lock_that_links_to_another_file_is_refused(tmp_path, monkeypatch):
    (tmp_path / "data").write_text("precious")
    os.link(tmp_path / "data", tmp_path / "hard")
    os.symlink(tmp_path / "data", tmp_path / "soft")
    monkeypatch.setattr(lock, "lock_path", lambda gpu: tmp_path / gpu.uuid)
    for name in "hard", "soft":
        with pytest.raises(RunError, match="lock"), lock.locked(devices.DeviceInfo("", "", uuid=name), print):
            pass
    assert (tmp_path / "data").read_text() == "precious"


def test_two_runs_on_one_gpu_take_turns():
    code = """
import time
from concurrent.futures import ThreadPoolExecutor
from gpumemlab.device.workers import Session
from gpumemlab.device.devices import resolve

def turn(_):
    with Session(resolve()):
        start = time.monotonic()
        time.sleep(1.5)
        return start, time.monotonic()

first, second = sorted(ThreadPoolExecutor(2).map(turn, range(2)))
print(first[1] <= second[0])
"""
    assert script(code, env=stand_in(uuid=f"GPU-turns-{os.getpid()}")) == "True\n"


def test_auto_never_hides_a_gpu(tmp_path):
    missing = "import sys; sys.modules['cupy'] = None; from gpumemlab.cli import main; sys.stderr = sys.stdout; print(main(['run']))"
    message, code = script(missing, env=stand_in(cuda=12080), cwd=tmp_path).splitlines()
    assert "pip install" in message and "cupy-cuda12x" in message and code == "2"
    broken = cli("run", "multi-gpu", "--json", env=stand_in(broken=True), cwd=tmp_path)
    assert broken.returncode and not broken.json["simulated"]
    assert "cupy-cuda13x" in broken.json["experiments"]["multi-gpu"]["reason"]
