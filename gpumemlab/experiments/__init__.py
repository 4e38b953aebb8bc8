"""The built-in experiments. Each is a module that defines `EXPERIMENT`, and a notebook of the same name."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

from ..model.schema import known_name

if TYPE_CHECKING:
    from .definition import Experiment

# In the order of a report.
NAMES = [
    "allocation-sweep",
    "decreasing-block",
    "device-heap",
    "fragmentation",
    "launch-cost",
    "multi-gpu",
    "buffer-sizing",
]


def find(name: str) -> Experiment:
    module = known_name("experiment", name, NAMES).replace("-", "_")
    return import_module(f"{__name__}.{module}").EXPERIMENT
