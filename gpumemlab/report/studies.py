"""The runs of one experiment: which parameters vary among them, and which runs speak for each setting."""

from __future__ import annotations

import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import cache, cached_property
from textwrap import shorten
from typing import Any, TypeGuard

from ..experiments import NAMES, find
from ..model.schema import holds_sizes
from ..plots.text import cell, heading, unrounded
from ..results.files import short_digest
from ..results.results import Record, flatten, grouped
from .gpus import Gpu

NO_EFFECT = {"label", "timeout", "allow_fill", "device", "out"}  # parameters that change no finding
BEST_FIRST = ["ok", "partial", "skipped", "failed"]
PLAIN_NAMES = {
    "granule_bytes": "granularity",
    "least_heap_bytes": "minimum heap",
    "failed_at_default": "failures at the default heap",
    "card_bytes": "total memory",
}


class Run:
    """One run of an experiment on a GPU, or several repeats of it, of which the first went best."""

    def __init__(self, study: Study, gpu: Gpu, repeats: list[Record]) -> None:
        self.study = study
        self.gpu = gpu
        self.repeats = repeats
        self.record = repeats[0]
        self.good_repeats = sum(record.has_findings for record in repeats)

        # The parameters that have an effect, as text, by which values of any type can be grouped.
        given = self.record.settings.items()
        self.values = {name: study.shown(name, value) for name, value in given if name not in NO_EFFECT}
        self.conditions = self.described(self.values)

        samples = defaultdict(list)
        for record in repeats:
            for name, value in flatten(record.findings).items():
                if record.has_findings and value is not None:
                    samples[name].append(value)
        self.findings: dict[str, Any] = {}  # under dotted names
        self.bands: dict[str, tuple[float, float]] = {}  # the lowest and highest value of those that are numbers
        for name, values in samples.items():
            if all(map(is_number, values)):
                median = statistics.median(values)
                self.findings[name] = type(values[0])(median) if median % 1 == 0 else median
                self.bands[name] = min(values), max(values)
            else:
                self.findings[name] = values[0] if values.count(values[0]) == len(values) else "varies"

    @cached_property
    def setting(self) -> tuple[str, ...]:
        """Its value on each of the study's axes."""
        return tuple(self.values.get(name, "") for name in self.study.axes)

    def described(self, names: Iterable[str]) -> str:
        """Put parameters into words: `threads 8 · block size 1 KiB`."""
        told = [name for name in names if self.record.parameters.get(name) not in (None, "", [])]
        return " · ".join(f"{heading(name)} {self.values[name]}" for name in told)

    @cached_property
    def findings_line(self) -> str:
        words = (f"{finding_name(name)} {cell(name, value)}" for name, value in self.findings.items())
        return shorten(" · ".join(words), width=160, placeholder=" …")

    @property
    def verdict(self) -> str:
        """The first sentence of its summary. That is one run's, so it does not speak for repeats."""
        if self.good_repeats > 1:
            return f"Medians of {self.good_repeats} repeats: {self.findings_line}"
        return next(iter(self.record.summary), self.findings_line or "No findings were saved.")


class Study:
    """The runs of one of our experiments, or of one version of a user's notebook."""

    def __init__(self, name: str, notebook: str, runs: list[tuple[Gpu, Record]]) -> None:
        self.name = name
        self.notebook = notebook
        self.key = short_digest((name, notebook))  # the name of its folder in a site
        self.ours = name in NAMES and not notebook
        self.question = next((record.question for _, record in runs if record.question), name)

        fields = find(name).parameters.model_fields if self.ours else {}
        self._sizes = {name for name, field in fields.items() if holds_sizes(field)}
        self.runs = [Run(self, gpu, [record]) for gpu, record in runs]  # by GPU, then newest first

        # The axes are the parameters that differ among its runs.
        pairs = dict.fromkeys(pair for run in self.runs for pair in run.values.items())
        self.axes = [name for name, values in Counter(name for name, _ in pairs).items() if values > 1]

        # For each GPU and setting, the newest run that went best, with its repeats. So a failure hides no figure.
        self.best = []
        for (gpu, _), alike in grouped(self.runs, lambda run: (run.gpu, run.setting)).items():
            best_first = sorted((run.record for run in alike), key=lambda record: BEST_FIRST.index(record.status))
            repeats = [tries[0] for tries in grouped(best_first, lambda record: record.repeat).values()]
            self.best.append(Run(self, gpu, repeats))

    @cached_property
    def headline(self) -> dict[Gpu, Run]:
        """The run that gives each GPU's answer: a good one, at the setting that most GPUs share, and the newest.

        One point of a sweep is not the answer, so a GPU that was only swept has none.
        """
        gpus_at = Counter(run.setting for run in self.best if run.good_repeats)
        run_alone = {(run.gpu, run.setting) for run in self.runs if not run.record.key}
        headline = {}
        for gpu, runs in grouped(self.best, lambda run: run.gpu).items():
            eligible = [run for run in runs if len(runs) == 1 or (gpu, run.setting) in run_alone]
            if eligible:
                headline[gpu] = max(eligible, key=lambda run: (run.record.has_findings, gpus_at[run.setting]))
        return headline

    def shown(self, parameter: str, value: Any) -> str:
        """A parameter's value, with no digit lost."""
        unit = "size_bytes" if parameter in self._sizes else parameter
        items = value if isinstance(value, list) else [value]
        return ", ".join(unrounded(unit, item) for item in items) if items else "default"


def studies_of(gpus: list[Gpu]) -> list[Study]:
    """List our experiments in the order of the manual, then users' notebooks."""
    runs = ((gpu, record) for gpu in gpus for record in gpu.records)
    by_study = grouped(runs, lambda run: (run[1].experiment, run[1].notebook))
    studies = [Study(*identity, own) for identity, own in by_study.items()]
    studies.sort(key=lambda study: max(run.record.started for run in study.runs), reverse=True)
    studies.sort(key=lambda study: (NAMES.index(study.name) if study.ours else len(NAMES), study.name))
    for _, *others in grouped(studies, lambda study: study.name).values():
        for study in others:  # the plain name goes to our experiment, or else to the version that ran last
            study.name += f" (version {study.notebook[:6] or 'unknown'})"
    return studies


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


@cache
def finding_name(name: str) -> str:
    words = ": ".join(PLAIN_NAMES.get(part) or heading(part) for part in name.split("."))
    return re.sub(r"\bseconds$", "time", words)
