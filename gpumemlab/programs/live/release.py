"""A notebook's GPU memory back without a restart, and the variables that hold the rest."""

from __future__ import annotations

import gc
import sys
import types
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from ...device import driver
from ...device.devices import visible_gpus
from ...device.pools import each_pool, reserved_bytes, started_torch, trim_pools
from ...device.sharing import why_shared
from ...model.sizes import format_size
from ...plots.answer import Answer, Table

MAX_OBJECTS = 100_000  # searched under each variable
LAST_OUTPUTS = "__", "___"  # IPython's
# Through code and through the shell, every variable would reach every array.
SKIPPED_TYPES = type, types.ModuleType, types.FunctionType, types.MethodType
SHELL_MODULES = "IPython", "ipykernel", "ipywidgets"


@dataclass(repr=False)
class Released(Answer):
    steps: dict[str, int]  # the bytes that each gave back to the driver
    holders: dict[str, int]  # the variables that hold the rest

    @property
    def released_bytes(self) -> int:
        return sum(self.steps.values())

    def verdict(self) -> list[str]:
        if not self.steps:
            return ["This process has no CUDA context, so it holds no GPU memory."]
        return [f"Released {format_size(self.released_bytes)}."]

    def tables(self) -> list[Table]:
        return [
            Table([{"from": name, "released_bytes": size} for name, size in self.steps.items()]),
            Table([{"still held by": name, "size_bytes": size} for name, size in self.holders.items()]),
        ]

    def advice(self) -> list[str]:
        return ["Delete the variables that you can spare, and release again."] if self.holders else []

    def to_dict(self) -> dict[str, Any]:
        return {"released_bytes": self.released_bytes} | asdict(self)


def release(variables: Mapping[str, Any] | None = None) -> Released:
    """Give back what pools, garbage, the last traceback and FFT plans hold, and name the variables that hold the rest.

    It acts on every GPU where this process has a context. No variable is deleted. `variables` are the caller's by
    default.
    """
    ordinals = driver.active_ordinals()
    if not ordinals:
        return Released({}, {})
    # Only the driver sees what lies outside the pools, such as cuFFT's tables; but it sees other processes too.
    gauges = {gpu: reserved_bytes if why_shared(visible_gpus()[gpu]) else _used_bytes for gpu in ordinals}
    steps: Counter[str] = Counter()
    for name, (step, library) in STEPS.items():
        before = {gpu: gauge(gpu) for gpu, gauge in gauges.items()}
        step()
        for gpu, gauge in gauges.items():
            trim_pools(gpu, library)
            steps[name] += before[gpu] - gauge(gpu)
    if variables is None:
        caller = sys._getframe(1)
        variables = {**caller.f_globals, **caller.f_locals}
    return Released(dict(steps), _holders(variables))


def _used_bytes(ordinal: int) -> int:
    context = driver.own_context(ordinal)
    return context["total"] - context["free"] if context else 0


def forget_tracebacks() -> None:
    """The last error's frames keep all their arrays alive."""
    for name in "last_exc", "last_type", "last_value", "last_traceback":
        vars(sys).pop(name, None)
    ipython = sys.modules.get("IPython")
    if shell := ipython and ipython.get_ipython():
        shell.InteractiveTB.tb = shell.last_execution_result = None
    gc.collect()


def _drop_fft_plans() -> None:
    for ordinal in driver.active_ordinals():
        for pool in each_pool(ordinal):
            pool.drop_fft_plans()


# Each step lets go of something, and then one library's pool is emptied, or all are.
STEPS: dict[str, tuple[Callable[[], object], str | None]] = {
    "CuPy pool": (lambda: None, "cupy"),
    "PyTorch pool": (lambda: None, "torch"),
    "garbage": (gc.collect, None),
    "stored tracebacks": (forget_tracebacks, None),
    "FFT plans": (_drop_fft_plans, None),
}


def _holders(variables: Mapping[str, Any]) -> dict[str, int]:
    """Bytes by variable, largest first. Those that reach one block are named together, as it goes with the last."""
    names: dict[tuple[int, int], list[str]] = defaultdict(list)
    for name, value in list(variables.items()):
        if not name.startswith("__") or name in LAST_OUTPUTS:
            for block in _blocks_under(value, variables):
                names[block].append(name)
    held: Counter[str] = Counter()
    for (_, size), holders in names.items():
        held[", ".join(holders)] += size
    return {holders: size for holders, size in held.most_common() if size}


def _blocks_under(root: Any, namespace: object) -> set[tuple[int, int]]:
    """The address and size of each block of GPU memory that an object leads to."""
    cupy = sys.modules.get("cupy")
    torch = started_torch()
    blocks = set()
    seen = {id(namespace)}
    queue = deque([root])
    while queue and len(seen) < MAX_OBJECTS:
        value = queue.popleft()
        kind = type(value)  # isinstance would run a proxy's own code
        if id(value) in seen or issubclass(kind, (*SKIPPED_TYPES, str, int, float)):
            continue
        seen.add(id(value))
        if cupy and issubclass(kind, cupy.ndarray):
            blocks.add((value.data.mem.ptr, value.data.mem.size))
        elif torch and issubclass(kind, torch.Tensor):
            if value.is_cuda and value.layout == torch.strided:
                storage = value.untyped_storage()
                blocks.add((storage.data_ptr(), storage.nbytes()))
            if value.is_leaf:
                queue.append(value.grad)
        elif not str(kind.__module__).startswith(SHELL_MODULES):
            queue.extend(gc.get_referents(value))
    return blocks
