"""The experiments: every module here defines one `EXPERIMENT`."""

from __future__ import annotations

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from ..model.errors import unknown

if TYPE_CHECKING:
    from .common.definition import Experiment

_STORY = ["allocation-sweep", "decreasing-block", "device-heap", "fragmentation", "launch-cost", "multi-gpu"]
_FOUND = {path.stem.replace("_", "-") for path in Path(__file__).parent.glob("[a-z]*.py")}
NAMES = [*_STORY, *sorted(_FOUND - set(_STORY))]


def find(name: str) -> Experiment:
    if (clean := str(name).strip().lower().replace("_", "-")) not in NAMES:
        raise unknown("experiment", name, NAMES)
    return import_module(f"{__name__}.{clean.replace('-', '_')}").EXPERIMENT
