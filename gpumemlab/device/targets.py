"""The old names of devices.py."""

from .devices import SIMULATED, pick_gpu, require_cupy, resolve, visible_gpus  # noqa: F401
from .devices import DeviceInfo as Target  # noqa: F401
from .devices import cupy_error  # noqa: F401
