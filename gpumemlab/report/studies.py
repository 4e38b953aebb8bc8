"""The runs of one experiment: which parameters vary among them, and which runs speak for each setting."""

from __future__ import annotations

import json
import math
import re
import statistics
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from textwrap import shorten
from typing import Any, TypeGuard

from ..experiments import NAMES, find
from ..model.schema import Kind, kind_of
from ..plots.colours import ALLOCATOR_COLOURS
from ..plots.text import cell, heading, is_size
from ..results.files import short_digest
from ..results.results import Record, flatten
from .gpus import Gpu, grouped

NO_EFFECT = {"label", "timeout", "allow_fill", "device", "out"}  # parameters that change no finding
BEST_FIRST = ["ok", "partial", "skipped", "failed"]
UNITS = ("_bytes", "share", "seconds")
FINDINGS_COLUMNS = 160
PLAIN_NAMES = {
    "granule_bytes": "granularity",
    "least_heap_bytes": "minimum heap",
    "failed_at_default": "failures at the default heap",
    "card_bytes": "total memory",
}


@dataclass(eq=False)
class Run:
    """One run of an experiment on a GPU, or several repeats of it."""

    study: Study
    gpu: Gpu
    repeats: list[Record]  # the one that went best is first

    @property
    def record(self) -> Record:
        return self.repeats[0]

    @cached_property
    def values(self) -> dict[str, str]:
        """The value of each parameter that has an effect, as JSON, which any value can be grouped by."""
        given = self.record.settings.items()
        return {name: json.dumps(value, sort_keys=True) for name, value in given if name not in NO_EFFECT}

    @cached_property
    def setting(self) -> tuple[str | None, ...]:
        """Its value on each of the study's axes."""
        return tuple(map(self.values.get, self.study.axes))

    @cached_property
    def samples(self) -> dict[str, list[Any]]:
        """Each finding, under its dotted name, with the values that the repeats gave."""
        samples: dict[str, list[Any]] = {}
        for record in self.repeats:
            for name, value in flatten(record.findings).items():
                if record.has_findings and value is not None:
                    samples.setdefault(name, []).append(value)
        return samples

    @cached_property
    def findings(self) -> dict[str, Any]:
        return {name: _median(values) for name, values in self.samples.items()}

    @cached_property
    def bands(self) -> dict[str, tuple[float, float]]:
        """The lowest and highest value of each numeric finding."""
        numeric = (name for name, value in self.findings.items() if is_number(value))
        return {name: (min(self.samples[name]), max(self.samples[name])) for name in numeric}

    @property
    def good_repeats(self) -> int:
        return sum(record.has_findings for record in self.repeats)

    @cached_property
    def conditions(self) -> str:
        """The parameters that its findings are for, in words."""
        return self.described(self.values)

    def described(self, names: Iterable[str]) -> str:
        """Put parameters into words: `threads 8 · block size 1 KiB`."""
        given = self.record.settings
        told = [name for name in names if name in given and not self.study.goes_unsaid(name, given[name])]
        return " · ".join(f"{heading(name)} {self.study.shown(name, given[name])}" for name in told)

    @property
    def findings_line(self) -> str:
        words = (f"{finding_name(name)} {cell(name, value)}" for name, value in self.findings.items())
        return shorten(" · ".join(words), FINDINGS_COLUMNS, placeholder=" …")

    @property
    def verdict(self) -> str:
        """The first sentence of its summary. That is one run's, so it does not speak for repeats."""
        if self.good_repeats > 1:
            return f"Medians of {self.good_repeats} repeats: {self.findings_line}"
        return next(iter(self.record.summary), self.findings_line or "No findings were saved.")


def _median(values: list[Any]) -> Any:
    if not all(map(is_number, values)):
        return values[0] if values.count(values[0]) == len(values) else "varies"
    median = statistics.median(values)
    return type(values[0])(median) if median % 1 == 0 else median


class Study:
    """The runs of one of our experiments, or of one version of a user's notebook."""

    def __init__(self, runs: list[tuple[Gpu, Record]]) -> None:
        records = [record for _, record in runs]
        self.name, self.notebook = records[0].experiment, records[0].notebook
        self.key = short_digest((self.name, self.notebook))  # the name of its folder in a site
        self.ours = self.name in NAMES and not self.notebook
        self.question = next((record.question for record in records if record.question), self.name)
        self.runs = [Run(self, gpu, [record]) for gpu, record in runs]  # by GPU, then newest first
        self._fields = find(self.name).parameters.model_fields if self.ours else {}

    @cached_property
    def axes(self) -> list[str]:
        """The parameters that differ among its runs."""
        pairs = dict.fromkeys(pair for run in self.runs for pair in run.values.items())
        return [name for name, values in Counter(name for name, _ in pairs).items() if values > 1]

    @cached_property
    def best(self) -> list[Run]:
        """For each GPU and setting, the newest run that went best, with its repeats. A failure never hides a figure."""
        best = []
        for alike in grouped(self.runs, lambda run: (run.gpu, run.setting)).values():
            best_first = sorted((run.record for run in alike), key=lambda record: BEST_FIRST.index(record.status))
            repeats = [tries[0] for tries in grouped(best_first, lambda record: record.repeat).values()]
            best.append(Run(self, alike[0].gpu, repeats))
        return best

    @cached_property
    def headline(self) -> dict[Gpu, Run]:
        """The run that gives each GPU's answer: a good one, at the setting that most GPUs share, and the newest.

        One point of a sweep is not the answer, so a GPU that was only swept has none.
        """
        gpus_at = Counter(run.setting for run in self.best if run.record.has_findings)
        run_alone = {(run.gpu, run.setting) for run in self.runs if not run.record.key}
        headline = {}
        for gpu, runs in grouped(self.best, lambda run: run.gpu).items():
            eligible = [run for run in runs if len(runs) == 1 or (gpu, run.setting) in run_alone]
            if eligible:
                headline[gpu] = max(eligible, key=lambda run: (run.record.has_findings, gpus_at[run.setting]))
        return headline

    @cached_property
    def quantities(self) -> dict[str, str]:
        """What each finding measures: `waste`, whether it is nested as `malloc.waste` or as `waste.malloc`."""
        names = {name: name.rpartition(".") for run in self.best for name in run.findings}
        nests_allocators = {outer for outer, _, inner in names.values() if outer and inner in ALLOCATOR_COLOURS}
        return {
            name: outer if outer in nests_allocators or outer.endswith(UNITS) else inner
            for name, (outer, _, inner) in names.items()
        }

    def shown(self, parameter: str, value: Any) -> str:
        """A parameter's value, with no digit lost."""
        if isinstance(value, list):
            return ", ".join(self.shown(parameter, item) for item in value) or "default"
        if isinstance(value, float):
            return str(value)
        field = self._fields.get(parameter)
        in_bytes = kind_of(field) is Kind.SIZE if field else is_size(parameter)
        return cell("size_bytes" if in_bytes else "", value, exact=True)

    def goes_unsaid(self, parameter: str, value: Any) -> bool:
        """Whether the value is empty, or is one of our long lists at its default."""
        field = self._fields.get(parameter)
        return value in ("", None) or bool(field and isinstance(value, list) and value == field.default)


def studies_of(gpus: list[Gpu]) -> list[Study]:
    """List our experiments in the order of the manual, then users' notebooks."""
    runs = ((gpu, record) for gpu in gpus for record in gpu.records)
    studies = [Study(own) for own in grouped(runs, lambda run: (run[1].experiment, run[1].notebook)).values()]
    studies.sort(key=lambda study: max(run.record.started for run in study.runs), reverse=True)
    studies.sort(key=lambda study: (NAMES.index(study.name) if study.ours else len(NAMES), study.name))
    for _, *others in grouped(studies, lambda study: study.name).values():
        for study in others:  # the plain name goes to our experiment, or else to the version that ran last
            study.name += f" (version {study.notebook[:6] or 'unknown'})"
    return studies


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def part_of(finding: str, quantity: str) -> str | None:
    """What a finding measures the quantity of, such as an allocator. None if it measures something else."""
    if finding == quantity:
        return ""
    part = finding.removeprefix(f"{quantity}.").removesuffix(f".{quantity}")
    return None if part == finding else part


def finding_name(name: str) -> str:
    words = ": ".join(PLAIN_NAMES.get(part) or heading(part) for part in name.split("."))
    return re.sub(r"\bseconds$", "time", words)
