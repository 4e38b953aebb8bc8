"""A stand-in for the part of CuPy that allocates, over the simulator."""

from . import cuda  # noqa: F401

__version__ = "0"


def RawKernel(code, name):
    return lambda grid, block, arguments: None
