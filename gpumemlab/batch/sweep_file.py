"""A sweep file, expanded into jobs."""

from __future__ import annotations

import hashlib
import itertools
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from ..devices.targets import Target, pick_gpu, resolve
from ..experiments import find
from ..experiments.common.definition import Parameters
from ..model.errors import InputError
from ..model.schema import Listed, Schema, as_list
from ..store.yaml_files import read_yaml
from .execute import Job
from .notebooks import code_version

MAX_RUNS = 100_000


class Entry(Schema):
    experiment: str
    parameters: dict[str, Any] = {}
    axes: dict[str, Any] = {}


class SweepFile(Schema):
    devices: Annotated[list[str], Listed] = Field(default=["auto"], min_length=1)
    runs: list[Entry] = Field(min_length=1)


class Grid:
    """Every run's parameters are checked here, before any worker is asked for its GPUs."""

    def __init__(self, source: str | Path | Mapping[str, Any]) -> None:
        self._home = Path() if isinstance(source, Mapping) else Path(source).expanduser().parent
        data, name = (
            (source, "") if isinstance(source, Mapping) else (read_yaml(Path(source).expanduser()), str(source))
        )
        file = SweepFile.parse(data, name)
        axes = [{key: as_list(values) for key, values in entry.axes.items()} for entry in file.runs]
        _check_count(len(file.devices) * sum(math.prod(map(len, own.values())) for own in axes))
        self._runs: list[tuple[str, Parameters]] = []
        for entry, own in zip(file.runs, axes, strict=True):
            experiment = find(entry.experiment)
            for key, values in own.items():
                if not values or key in entry.parameters:
                    problem = "is among the parameters too" if values else "has no values"
                    raise InputError(f"{experiment.name}: the axis {key} {problem}")
            for point in itertools.product(*own.values()):
                self._runs.append(
                    (experiment.name, experiment.parse(entry.parameters | dict(zip(own, point, strict=True))))
                )
        self._devices = [self._simulated(name) if name.lower().startswith("sim:") else name for name in file.devices]
        self.needs_gpus = any(isinstance(device, str) for device in self._devices)

    def _simulated(self, name: str) -> Target:
        beside = self._home / name[4:]
        return resolve(f"sim:{beside}" if os.path.isfile(beside) else name)

    def jobs(self, gpus: list[Target]) -> list[Job]:
        """Devices take turns in the order, and a run that is listed twice is done once."""
        targets: list[Target] = []
        for device in self._devices:
            if isinstance(device, Target):
                targets.append(device)
            elif device.lower() == "all":
                if not gpus:
                    raise InputError(
                        "devices: all finds no GPU on any worker; name a simulated device such as sim:h100"
                    )
                targets += gpus
            else:
                targets.append(pick_gpu(device, gpus))
        _check_count(len(targets) * len(self._runs))
        identities = [
            target.profile.to_json() if target.profile else (target.uuid, target.driver) for target in targets
        ]
        jobs = {}
        for experiment, parameters in self._runs:
            # A longer timeout changes no finding, so it only retries what failed.
            settings = parameters.model_dump_json(exclude={"timeout"})
            for target, identity in zip(targets, identities, strict=True):
                key = hashlib.sha256(repr((code_version(), experiment, settings, identity)).encode()).hexdigest()[:24]
                jobs[key] = Job(experiment, target, parameters, key)
        return list(jobs.values())


def _check_count(runs: int) -> None:
    if runs > MAX_RUNS:
        raise InputError(f"the sweep has {runs:,} runs, over the limit of {MAX_RUNS:,}")
