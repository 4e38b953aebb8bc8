"""The experiments: every module here defines one `EXPERIMENT`."""

from __future__ import annotations

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from ..model.names import dashed, known_name

if TYPE_CHECKING:
    from .definition import Experiment

_FIRST = ["allocation-sweep", "decreasing-block", "device-heap", "fragmentation", "launch-cost", "multi-gpu"]
_MODULES = {dashed(path.stem) for path in Path(__file__).parent.glob("[a-z]*.py")} - {"definition", "overlay", "result"}
NAMES = [*_FIRST, *sorted(_MODULES - set(_FIRST))]  # in the order of a report


def find(name: str) -> Experiment:
    clean = known_name("experiment", name, NAMES)
    return import_module(f"{__name__}.{clean.replace('-', '_')}").EXPERIMENT
