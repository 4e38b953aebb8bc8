import os
from pathlib import Path
from types import SimpleNamespace

from pynvml import STATE

from gpumemlab.device.backends.simulator import Simulator
from gpumemlab.device.devices import resolve
from gpumemlab.device.handle import GPU
from gpumemlab.model.errors import OutOfMemory

if STATE.get("broken"):
    raise TypeError("expected str, not NoneType")

_profile = resolve("sim:h100").profile
_allocators = _profile.allocators | {"managed": _profile.allocators["malloc"]}
_gpu = GPU(Simulator(_profile.model_copy(update={"allocators": _allocators})))
_blocks = {}
calls = []
LIMITS = {0: "stack", 2: "heap"}


class CUDARuntimeError(RuntimeError):
    status = 2


def _allocate(allocator):
    def allocate(size, *rest):
        calls.append((allocator, size))
        try:
            block = _gpu.allocate(size, allocator)
        except OutOfMemory:
            raise CUDARuntimeError("cudaErrorMemoryAllocation") from None
        _blocks[block.address] = block
        return block.address

    return allocate


def _free(address, *rest):
    _gpu.free(_blocks.pop(address))


def _make_context(ordinal):
    if "contexts" in STATE:
        Path(STATE["contexts"], str(os.getpid())).touch()


def _nothing(*arguments):
    return 0


class MemoryHook:
    active = []

    def __enter__(self):
        self.active.append(self)

    def __exit__(self, *exception):
        self.active.remove(self)


def Device(ordinal):
    threads = {"MultiProcessorCount": 132, "MaxThreadsPerMultiProcessor": 2048}
    return SimpleNamespace(attributes={"ManagedMemory": 1, "Integrated": STATE.get("integrated", 0), **threads})


memory = SimpleNamespace(OutOfMemoryError=MemoryError)
runtime = SimpleNamespace(
    CUDARuntimeError=CUDARuntimeError,
    cudaLimitStackSize=0,
    cudaLimitMallocHeapSize=2,
    malloc=_allocate("malloc"),
    mallocManaged=_allocate("managed"),
    free=_free,
    memset=lambda address, value, size: calls.append(("touch", size)),
    memGetInfo=lambda: (_gpu.free_memory(), _profile.total_bytes),
    driverGetVersion=lambda: 13000,
    setDevice=_make_context,
    deviceGetLimit=lambda limit: _gpu.limit(LIMITS[limit]),
    deviceSetLimit=lambda limit, size: _gpu.set_limit(LIMITS[limit], size),
    getDevice=_nothing,
    deviceSynchronize=_nothing,
)
