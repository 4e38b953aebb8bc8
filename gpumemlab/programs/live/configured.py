"""How this process's pools are configured, also before their first use."""

from __future__ import annotations

import os
import sys

from ...device.targets import Target
from ...model.errors import InputError
from ...model.settings import VARIABLE, Settings
from .pools import started_torch

NEWER_VARIABLE = "PYTORCH_ALLOC_CONF"
CUPY_VARIABLE = "CUPY_GPU_MEMORY_LIMIT"


def torch_settings() -> Settings:
    """A PyTorch that has started no longer reads the environment, so it is asked."""
    if torch := started_torch():
        backend = torch.cuda.get_allocator_backend()
        if backend != "native":
            return Settings(backend=backend)
        return Settings.parse(torch.cuda.memory._snapshot().get("allocator_settings", {}).get(VARIABLE, ""))
    variable = VARIABLE if VARIABLE in os.environ else NEWER_VARIABLE
    try:
        return Settings.parse(os.environ.get(variable, ""))
    except InputError as error:
        raise InputError(f"{variable}: {error}") from None


def configured_limit(library: str, gpu: Target, total_bytes: int) -> int | None:
    """The limit that a pool will have once this process uses it on the GPU."""
    variable, read_limit = _LIMITS[library]
    try:
        return read_limit(gpu, total_bytes)
    except (ValueError, OverflowError) as error:
        raise InputError(f"cannot read the limit in {variable}: {error}") from None


def _torch_limit(gpu: Target, total_bytes: int) -> int | None:
    for setting in torch_settings().others:
        name, _, value = setting.partition(":")
        if name == "per_process_memory_fraction":
            return int(float(value) * total_bytes)
    return None


def _cupy_limit(gpu: Target, total_bytes: int) -> int | None:
    text, cupy = os.environ.get(CUPY_VARIABLE) or "0", sys.modules.get("cupy")
    if text.endswith("%"):  # CuPy would make a context to work this out
        return int(float(text.removesuffix("%")) / 100 * total_bytes) or None
    if cupy and not gpu.simulated and cupy.cuda.runtime.getDevice() == gpu.ordinal:
        return cupy.get_default_memory_pool().get_limit() or None
    return int(text) or None


_LIMITS = {"torch": (VARIABLE, _torch_limit), "cupy": (CUPY_VARIABLE, _cupy_limit)}
