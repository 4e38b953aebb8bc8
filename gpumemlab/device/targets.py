"""The old names of devices.py."""

from .devices import (  # noqa: F401
    SIMULATED,
    cupy_error,
    pick_gpu,
    require_cupy,
    resolve,
    visible_gpus,
)
from .devices import DeviceInfo as Target  # noqa: F401
