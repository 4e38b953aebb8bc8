"""The runs of one experiment: which parameters vary among them, and which run speaks for each setting."""

from __future__ import annotations

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeGuard

from ..experiments import NAMES, find
from ..model.schema import Kind, kind_of
from ..model.sizes import exact_size, format_size
from ..plots.text import cell, heading
from ..results.keys import grouped, short_digest
from ..results.results import Record, flatten
from .gpus import Gpu

NO_EFFECT = {"label", "timeout", "allow_fill", "device", "out"}  # parameters that change no finding
# Findings that meant something else in format 1, and so must not be set against today's.
REDEFINED = {"launch-cost": {"allocatable_bytes": "allocatable_after_options_bytes"}}
BEST_FIRST = ["ok", "partial", "skipped", "failed"]
Setting = tuple[str, ...]  # the value of each axis, as JSON


@dataclass(eq=False)
class Run:
    record: Record
    gpu: Gpu
    study: Study

    @cached_property
    def findings(self) -> dict[str, Any]:
        """Those that have a value, under dotted names."""
        flat = flatten(self.record.findings) if self.record.has_findings else {}
        renamed = REDEFINED.get(self.record.experiment, {}) if self.record.format_version == 1 else {}
        return {renamed.get(name, name): value for name, value in flat.items() if value is not None}

    @cached_property
    def setting(self) -> Setting:
        return tuple(json.dumps(self.record.parameters.get(name), sort_keys=True) for name in self.study.axes)

    @cached_property
    def conditions(self) -> str:
        """The parameters that its findings are for, in words."""
        return self.study.described(self.record.parameters, self.study.values)


class Study:
    """One of our experiments, or one version of a user's notebook."""

    def __init__(self, experiment: str, notebook: str) -> None:
        self.name = experiment  # with a detail, where two have the same
        self.key = short_digest((experiment, notebook))
        self.notebook = notebook
        self.ours = experiment in NAMES and not notebook
        self.runs: list[Run] = []  # by GPU, then newest first
        self._fields = find(experiment).parameters.model_fields if self.ours else {}

    @property
    def question(self) -> str:
        return next((run.record.question for run in self.runs if run.record.question), self.name)

    @cached_property
    def values(self) -> dict[str, set[str]]:
        """For each parameter that has an effect, the values that runs gave it, as JSON."""
        values = defaultdict(set)
        for run in self.runs:
            for name, value in run.record.parameters.items():
                if name not in NO_EFFECT:
                    values[name].add(json.dumps(value, sort_keys=True))
        return dict(values)

    @cached_property
    def axes(self) -> list[str]:
        return [name for name, values in self.values.items() if len(values) > 1]

    @property
    def fixed(self) -> str:
        """The parameters that every run shares, in words."""
        return self.described(self.runs[0].record.parameters, [name for name in self.values if name not in self.axes])

    @cached_property
    def best(self) -> list[Run]:
        """For each GPU and setting, the newest run that went best. So a failure never hides a figure."""
        repeats = grouped(self.runs, lambda run: (run.gpu, run.setting))
        return [min(runs, key=_rank) for runs in repeats.values()]

    @cached_property
    def headline(self) -> dict[Gpu, Run]:
        """One run for each GPU: a good one, at the setting that most GPUs share, and nearest to the defaults."""
        good = [run for run in self.best if run.record.has_findings]
        gpus_at = Counter(run.setting for run in good)
        newest_at = {run.setting: run.record.started for run in sorted(good, key=lambda run: run.record.started)}

        def merit(run: Run) -> tuple[int, int, int, str]:
            given = run.record.parameters
            at_default = sum(given.get(name) == self._fields[name].default for name in self._fields.keys() - NO_EFFECT)
            return -_rank(run), gpus_at[run.setting], at_default, newest_at.get(run.setting, "")

        return {gpu: max(runs, key=merit) for gpu, runs in self.by_gpu.items()}

    @cached_property
    def by_gpu(self) -> dict[Gpu, list[Run]]:
        return grouped(self.runs, lambda run: run.gpu)

    def _is_size(self, parameter: str) -> bool:
        if parameter in self._fields:
            return kind_of(self._fields[parameter]) is Kind.SIZE
        return parameter.endswith("_bytes")

    def shown(self, parameter: str, value: Any) -> str:
        """A parameter's value, with no digit lost."""
        if isinstance(value, list):
            return ", ".join(self.shown(parameter, item) for item in value) or "default"
        if type(value) is int and self._is_size(parameter):
            return exact_size(value)
        return str(value) if isinstance(value, float) else cell("", value)

    def described(self, parameters: Mapping[str, Any], names: Iterable[str]) -> str:
        """`threads 8 · block size 1 KiB`. Our lists are long, and go unsaid while they are at their defaults."""
        given = [name for name in names if name in parameters and not self._is_default_list(name, parameters[name])]
        return " · ".join(f"{heading(name)} {self.shown(name, parameters[name])}" for name in given)

    def _is_default_list(self, parameter: str, value: Any) -> bool:
        return isinstance(value, list) and parameter in self._fields and value == self._fields[parameter].default


def _rank(run: Run) -> int:
    return BEST_FIRST.index(run.record.status)


def studies_of(gpus: list[Gpu]) -> list[Study]:
    """Ours in the order of the manual, then users' notebooks."""
    found: dict[tuple[str, str], Study] = {}
    for gpu in gpus:
        for record in gpu.records:
            identity = record.experiment, record.notebook
            if identity not in found:
                found[identity] = Study(*identity)
            study = found[identity]
            study.runs.append(Run(record, gpu, study))
    studies = sorted(found.values(), key=lambda study: max(run.record.started for run in study.runs), reverse=True)
    studies.sort(key=lambda study: (NAMES.index(study.name) if study.ours else len(NAMES), study.name))
    taken = set()
    for study in studies:  # the plain name goes to our experiment, or else to the version that ran last
        if study.name in taken:
            study.name += f" (version {study.notebook[:6] or 'unknown'})"
        taken.add(study.name)
    return studies


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def finding_name(name: str) -> str:
    return heading(name).replace(".", ": ")


def finding_text(name: str, value: Any) -> str:
    """As people read it: 78.66 GiB."""
    if name.endswith("_bytes") and is_number(value):
        return format_size(value)
    return cell(name, value, exact=True)
