"""A sweep file, expanded into jobs."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from ..device.devices import DeviceInfo, pick_gpu, resolve, visible_gpus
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
    repeats: Annotated[Count, Field(ge=1)] = 1

    def count(self) -> int:
        return self.repeats * math.prod(map(len, self.axes.values()))

    def runs(self, notebook: Notebook) -> Iterator[tuple[Notebook, dict[str, Any], int]]:
        """Give the notebook of each run, its parameters and its repeat. A repeat adds its number to the seed."""
        for repeat, *point in itertools.product(range(self.repeats), *self.axes.values()):
            given = notebook.parse([*self.parameters.items(), *zip(self.axes, point, strict=True)])
            if self.repeats > 1 and "seed" in notebook.defaults:
                seed = (notebook.defaults | given)["seed"]
                given["seed"] = repeat + (seed if isinstance(seed, int) else 0)
            yield notebook, given, repeat


class SweepFile(Schema):
    devices: Annotated[list[str], Field(min_length=1), Listed] | None = None
    runs: Annotated[list[Entry], Field(min_length=1)]


class Grid:
    """The runs of a sweep. Their parameters are all checked before any worker is asked for its GPUs."""

    def __init__(self, source: str | Path | Mapping[str, Any]) -> None:
        if isinstance(source, Mapping):
            self._home = Path()
            file = SweepFile.parse(source)
        else:
            path = Path(source).expanduser()
            self._home = path.parent
            file = SweepFile.parse(read_yaml(path), str(source))
        count = len(file.devices or ["the default"]) * sum(map(Entry.count, file.runs))
        if count > MAX_RUNS:
            raise InputError(f"the sweep has {count:,} runs, over the limit of {MAX_RUNS:,}")
        open_once = cache(open_notebook)
        self._runs = [run for entry in file.runs for run in entry.runs(open_once(entry.experiment, self._home))]
        self._devices = file.devices or [default_device(notebook for notebook, *_ in self._runs)]

    def jobs(self, find_gpus: Callable[[], list[DeviceInfo]] = visible_gpus) -> list[Job]:
        """Make a job of each run on each device. A run that is listed twice is done once."""
        devices = {}  # by all that a result depends on
        for name in self._devices:
            for device in _devices_meant(name, self._home, find_gpus):
                devices[short_digest(device.profile or (device.uuid, device.driver))] = device
        jobs = {}
        for notebook, given, repeat in self._runs:
            settings = notebook.defaults | given
            settings.pop("timeout", None)  # a longer one changes no finding, so it only retries what failed
            inputs = code_version(), notebook.name, notebook.digest, settings, _file_stamps(notebook, settings), repeat
            for identity, device in devices.items():
                key = short_digest((inputs, identity), KEY_LENGTH)
                jobs[key] = Job(notebook, device, given, key, repeat)
        return list(jobs.values())


def _devices_meant(name: str, home: Path, find_gpus: Callable[[], list[DeviceInfo]]) -> list[DeviceInfo]:
    if name.lower().startswith("sim:"):
        beside = home / name[len("sim:") :]
        return [resolve(f"sim:{beside}" if os.path.isfile(beside) else name)]
    gpus = find_gpus()
    if name.lower() != "all":
        return [pick_gpu(name, gpus)]
    if not gpus:
        raise InputError("devices: all finds no GPU on any worker; name a simulated device such as sim:h100")
    return gpus


def _file_stamps(notebook: Notebook, settings: Mapping[str, Any]) -> list[float]:
    """Note when each file that a parameter names was changed, so that a new input makes a new run."""
    paths = [os.path.join(notebook.folder, os.path.expanduser(str(value))) for value in settings.values()]
    return [os.path.getmtime(path) for path in paths if os.path.isfile(path)]
