"""Which GPU of one side is held against which of the other, and what moved between them."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Any

from ...plots.text import counted
from ...results.keys import grouped
from ...results.results import Record
from ..gpus import Gpu
from ..studies import Run, Study, studies_of
from .cards import Card
from .figures import IDENTITY, PEERS, Tolerance, agree, profile_figures, run_figures, tolerance_of

BASICS = {"total_bytes", "free_bytes", *PEERS}  # any profile has these, however little was measured
MOST_NAMED = 4
PLENTY = 20  # figures that are enough, however many more the larger side has


@dataclass(frozen=True)
class Difference:
    name: str
    a: Any
    b: Any


class Pair:
    """One GPU on both sides."""

    def __init__(self, a: Card, b: Card, paired_by: str) -> None:
        self.a, self.b, self.paired_by = a, b, paired_by
        self.differences: list[Difference] = []
        self.tolerances: set[Tolerance] = set()
        self.notes: list[str] = []  # not drift: identity, and what could not be compared
        self.compared = 0
        self._telling = 0  # how many of the compared figures are not BASICS
        self._only: dict[str, list[str]] = {"A": [], "B": []}
        self._runs = self._blank_runs = 0
        self._compare_profiles()
        if a.records and b.records:  # a profile has no findings to be held against
            self._compare_runs()
        for side, names in self._only.items():
            if names:
                figures = counted(len(names), "figure")
                self.notes.append(f"Not compared: {figures} that only {side} has: {_parts(names)}.")

    @property
    def enough(self) -> bool:
        """Whether so much was compared that finding no drift means something."""
        left_of_smaller, left_of_larger = sorted(len(names) for names in self._only.values())
        covers_smaller_side = self._telling >= left_of_smaller  # so at least half of it was compared
        covers_larger_side = self._telling >= min(left_of_larger, PLENTY)
        mostly_ran = 2 * self._blank_runs <= self._runs
        return self._telling > 0 and covers_smaller_side and covers_larger_side and mostly_ran

    def _compare_profiles(self) -> None:
        self._compare_figures(_rules(self.a), _rules(self.b))
        if self.a.profile and self.b.profile:
            for name in IDENTITY:
                if name == "uuid" and self.paired_by == "model":
                    continue
                in_a, in_b = getattr(self.a.profile, name), getattr(self.b.profile, name)
                if in_a and in_b and in_a != in_b:
                    self.notes.append(f"Not drift: {name} is {in_a} in A and {in_b} in B.")

    def _compare_runs(self) -> None:
        side_a, side_b = Gpu("A", self.a.records, "A"), Gpu("B", self.b.records, "B")
        for study in studies_of([side_a, side_b]):
            for runs in grouped(study.best, lambda run: run.setting).values():
                by_side = {run.gpu: run for run in runs}
                self._compare_setting(study, _setting_name(runs[0]), by_side.get(side_a), by_side.get(side_b))

    def _compare_setting(self, study: Study, name: str, a: Run | None, b: Run | None) -> None:
        in_a = run_figures(a) if a else {}
        in_b = run_figures(b) if b else {}
        self._compare_figures(in_a, in_b, prefix=f"{name}.", plain_prefix=f"{study.name}.")
        if a and b:
            self._compare_outcomes(name, a.record, b.record)

    def _compare_outcomes(self, name: str, a: Record, b: Record) -> None:
        self._runs += 1
        if a.has_findings and b.has_findings:
            return
        self._blank_runs += 1
        a_failed, b_failed = a.status == "failed", b.status == "failed"
        if a_failed != b_failed:
            self.compared += 1
            self.differences.append(Difference(f"{name}.failed", a_failed, b_failed))
        else:
            self.notes.append(f"Cannot tell: {name} is {a.status} in A and {b.status} in B.")

    def _compare_figures(self, a: dict[str, Any], b: dict[str, Any], prefix: str = "", plain_prefix: str = "") -> None:
        """A figure is shown under `prefix`. Its tolerance goes by `plain_prefix`, which names no setting."""
        self._only["A"] += [prefix + name for name in a if name not in b]
        self._only["B"] += [prefix + name for name in b if name not in a]
        for name in [name for name in a if name in b]:
            self.compared += 1
            if prefix + name not in BASICS:
                self._telling += 1
            tolerance = tolerance_of(plain_prefix + name)
            if tolerance:
                self.tolerances.add(tolerance)
            if not agree(a[name], b[name], tolerance.amount if tolerance else 0):
                self.differences.append(Difference(prefix + name, a[name], b[name]))


def _rules(card: Card) -> dict[str, Any]:
    """Its profile's figures. Of runs, PEERS count only where multi-gpu measured them."""
    if not card.profile:
        return {}
    figures = profile_figures(card.profile)
    if not card.records:
        return figures | card.profile.model_dump(include=PEERS)
    for record in card.records:
        if record.experiment == "multi-gpu" and record.has_findings and record.profile:
            return figures | record.profile.model_dump(include=PEERS)
    return figures


def _setting_name(run: Run) -> str:
    setting = run.study.described(run.record.parameters, run.study.axes)
    return f"{run.study.name}[{setting}]" if setting else run.study.name


def _parts(names: list[str]) -> str:
    """A few figures by name, and many by the experiment or the profile's section that they are in."""
    if len(names) <= MOST_NAMED:
        return ", ".join(names)
    return "in " + ", ".join(dict.fromkeys(re.split(r"[.\[]", name)[0] for name in names))


def pair_up(side_a: list[Card], side_b: list[Card]) -> list[Pair]:
    """By UUID, or else by model. One GPU on each side is a pair whatever it is."""
    if len(side_a) == len(side_b) == 1:
        return [Pair(side_a[0], side_b[0], "being the only one")]
    pairs = []
    spare = list(side_a)
    strangers = []
    for b in side_b:
        same = [a for a in spare if a.uuid and a.uuid == b.uuid]
        if same:
            pair = _closest(same, b, "UUID")
            pairs.append(pair)
            spare.remove(pair.a)
        else:
            strangers.append(b)
    for b in strangers:  # once those of its model are used up, one of them serves again as the reference
        same = [a for a in spare if a.model == b.model] or [a for a in side_a if a.model == b.model]
        if same:
            pair = _closest(same, b, "model")
            pairs.append(pair)
            spare = [a for a in spare if a is not pair.a]
    reference = side_b[0]
    if len(side_b) == 1 and not reference.records:  # a lone profile stands for every GPU of its model
        pairs += [Pair(a, reference, "model") for a in spare if a.model == reference.model]
    return pairs


def _closest(candidates: list[Card], b: Card, paired_by: str) -> Pair:
    """One of the same name, or else the one that differs least, so that the order of a folder makes no drift."""
    namesakes = [a for a in candidates if a.name == b.name]
    pairs = []
    for a in namesakes or candidates:
        pair = Pair(a, b, paired_by)
        if not pair.differences:
            return pair
        pairs.append(pair)
    return min(pairs, key=lambda pair: len(pair.differences))
