"""A sweep file, expanded into jobs."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from ..device.targets import Target, pick_gpu, resolve
from ..model.errors import InputError
from ..model.schema import Listed, Schema
from ..model.yaml_files import read_yaml
from ..results.keys import short_digest
from .jobs import Job
from .notebooks import Notebook, code_version, default_device, open_notebook

MAX_RUNS = 100_000
KEY_LENGTH = 24


class Entry(Schema):
    experiment: str
    parameters: dict[str, Any] = {}
    axes: dict[str, Annotated[list[Any], Listed]] = {}

    @model_validator(mode="after")
    def _usable_axes(self) -> Self:
        for name, values in self.axes.items():
            if not values:
                raise InputError(f"the axis {name} has no values")
            if name in self.parameters:
                raise InputError(f"the axis {name} is among the parameters too")
        return self

    def count(self) -> int:
        return math.prod(len(values) for values in self.axes.values())

    def points(self) -> Iterator[dict[str, Any]]:
        """The parameters of each run."""
        for point in itertools.product(*self.axes.values()):
            yield self.parameters | dict(zip(self.axes, point, strict=True))


class SweepFile(Schema):
    devices: Annotated[list[str], Listed] | None = Field(default=None, min_length=1)
    runs: list[Entry] = Field(min_length=1)


class Grid:
    """Every run's parameters are checked here, before any worker is asked for its GPUs."""

    def __init__(self, source: str | Path | Mapping[str, Any]) -> None:
        if isinstance(source, Mapping):
            self._home, file = Path(), SweepFile.parse(source)
        else:
            path = Path(source).expanduser()
            self._home, file = path.parent, SweepFile.parse(read_yaml(path), str(source))
        names = dict.fromkeys(entry.experiment for entry in file.runs)
        notebooks = {name: open_notebook(name, self._home) for name in names}
        devices = file.devices or [default_device(notebooks.values())]
        _check_count(len(devices) * sum(entry.count() for entry in file.runs))
        self._runs: list[tuple[Notebook, dict[str, Any]]] = []
        for entry in file.runs:
            notebook = notebooks[entry.experiment]
            self._runs += [(notebook, notebook.parse(values)) for values in entry.points()]
        self._devices = [self._simulated(name) if name.lower().startswith("sim:") else name for name in devices]
        self.needs_gpus = any(isinstance(device, str) for device in self._devices)

    def _simulated(self, name: str) -> Target:
        beside = self._home / name[len("sim:") :]
        return resolve(f"sim:{beside}" if os.path.isfile(beside) else name)

    def jobs(self, gpus: list[Target]) -> list[Job]:
        """Devices take turns in the order, and a run that is listed twice is done once."""
        targets = [target for device in self._devices for target in _targets(device, gpus)]
        _check_count(len(targets) * len(self._runs))
        identities = [_identity(target) for target in targets]
        jobs = {}
        for notebook, given in self._runs:
            settings = notebook.defaults | given
            settings.pop("timeout", None)  # a longer one changes no finding, so it only retries what failed
            for target, identity in zip(targets, identities, strict=True):
                key = short_digest((code_version(), notebook.name, notebook.digest, settings, identity), KEY_LENGTH)
                jobs[key] = Job(notebook, target, given, key)
        return list(jobs.values())


def _targets(device: Target | str, gpus: list[Target]) -> list[Target]:
    if isinstance(device, Target):
        return [device]
    if device.lower() != "all":
        return [pick_gpu(device, gpus)]
    if not gpus:
        raise InputError("devices: all finds no GPU on any worker; name a simulated device such as sim:h100")
    return gpus


def _identity(target: Target) -> str:
    return short_digest(target.profile.to_json() if target.profile else (target.uuid, target.driver), KEY_LENGTH)


def _check_count(runs: int) -> None:
    if runs > MAX_RUNS:
        raise InputError(f"the sweep has {runs:,} runs, over the limit of {MAX_RUNS:,}")
