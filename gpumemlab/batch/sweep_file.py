"""A sweep file, expanded into jobs."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from ..device.devices import DeviceInfo, pick_gpu, resolve
from ..model.errors import InputError
from ..model.reading import read_yaml
from ..model.schema import Count, Listed, Schema
from ..results.files import short_digest
from .jobs import Job
from .notebooks import Notebook, code_version, default_device, open_notebook

MAX_RUNS = 100_000
KEY_LENGTH = 24


class Entry(Schema):
    experiment: str
    parameters: dict[str, Any] = {}
    axes: dict[str, Annotated[list[Any], Field(min_length=1), Listed]] = {}
    repeats: Count = Field(default=1, ge=1)

    def count(self) -> int:
        return self.repeats * math.prod(map(len, self.axes.values()))

    def runs(self, notebook: Notebook) -> Iterator[tuple[dict[str, Any], int]]:
        """Give the parameters of each run, and its repeat. A repeat adds its number to the seed."""
        for repeat, *point in itertools.product(range(self.repeats), *self.axes.values()):
            given = notebook.parse([*self.parameters.items(), *zip(self.axes, point, strict=True)])
            if self.repeats > 1 and "seed" in notebook.defaults:
                seed = (notebook.defaults | given)["seed"]
                given["seed"] = repeat + (seed if isinstance(seed, int) else 0)
            yield given, repeat


class SweepFile(Schema):
    devices: Annotated[list[str], Listed] | None = Field(default=None, min_length=1)
    runs: list[Entry] = Field(min_length=1)


class Grid:
    """The runs of a sweep. Their parameters are all checked before any worker is asked for its GPUs."""

    def __init__(self, source: str | Path | Mapping[str, Any]) -> None:
        if isinstance(source, Mapping):
            home, file = Path(), SweepFile.parse(source)
        else:
            path = Path(source).expanduser()
            home, file = path.parent, SweepFile.parse(read_yaml(path), str(source))
        notebooks = {name: open_notebook(name, home) for name in dict.fromkeys(run.experiment for run in file.runs)}
        devices = file.devices or [default_device(notebooks.values())]
        count = len(devices) * sum(entry.count() for entry in file.runs)
        if count > MAX_RUNS:
            raise InputError(f"the sweep has {count:,} runs, over the limit of {MAX_RUNS:,}")
        self._runs = [
            (notebooks[entry.experiment], given, repeat)
            for entry in file.runs
            for given, repeat in entry.runs(notebooks[entry.experiment])
        ]
        self._devices = [_simulated(name, home) if name.lower().startswith("sim:") else name for name in devices]
        self.needs_gpus = any(isinstance(device, str) for device in self._devices)

    def jobs(self, gpus: list[DeviceInfo]) -> list[Job]:
        """Make a job of each run on each device. A run that is listed twice is done once."""
        devices = [device for named in self._devices for device in _meant(named, gpus)]
        identities = [short_digest(device.profile or (device.uuid, device.driver), KEY_LENGTH) for device in devices]
        jobs = {}
        for notebook, given, repeat in self._runs:
            settings = notebook.defaults | given
            settings.pop("timeout", None)  # a longer one changes no finding, so it only retries what failed
            inputs = code_version(), notebook.name, notebook.digest, settings, _file_stamps(notebook, settings), repeat
            for device, identity in zip(devices, identities, strict=True):
                key = short_digest((inputs, identity), KEY_LENGTH)
                jobs[key] = Job(notebook, device, given, key, repeat)
        return list(jobs.values())


def _simulated(name: str, home: Path) -> DeviceInfo:
    beside = home / name[len("sim:") :]
    return resolve(f"sim:{beside}" if os.path.isfile(beside) else name)


def _meant(device: DeviceInfo | str, gpus: list[DeviceInfo]) -> list[DeviceInfo]:
    if isinstance(device, DeviceInfo):
        return [device]
    if device.lower() != "all":
        return [pick_gpu(device, gpus)]
    if not gpus:
        raise InputError("devices: all finds no GPU on any worker; name a simulated device such as sim:h100")
    return gpus


def _file_stamps(notebook: Notebook, settings: Mapping[str, Any]) -> list[float]:
    """Note when each file that a parameter names was changed, so that a new input makes a new run."""
    paths = [os.path.join(notebook.folder or "", os.path.expanduser(str(value))) for value in settings.values()]
    return [os.path.getmtime(path) for path in paths if os.path.isfile(path)]
