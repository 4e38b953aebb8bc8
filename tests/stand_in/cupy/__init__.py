"""A stand-in for the part of CuPy that allocates, over the simulator."""

from types import SimpleNamespace

from . import cuda  # noqa: F401

__version__ = "0"


def get_default_memory_pool():
    return SimpleNamespace(free_all_blocks=lambda: None, used_bytes=lambda: 0, free_bytes=lambda: 0)


def RawKernel(code, name):
    return lambda grid, block, arguments: None
