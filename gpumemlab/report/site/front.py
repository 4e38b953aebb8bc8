"""What the front page says of each experiment: a few sentences, a plot, and the GPUs side by side."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...experiments import find
from ...results.keys import grouped
from ...results.results import Bundle, read_bundle
from ..gpus import joint_name
from ..studies import Run, Study, finding_name, finding_text

if TYPE_CHECKING:
    from ...plots.style import Picture

LEADING = ("allocation-sweep", "fragmentation")  # the page opens with these, and their plots
PLOTTED_ALLOCATORS = ("malloc", "managed")
MOST_LESSONS = 4
MOST_FINDINGS_IN_A_LINE = 4


@dataclass(frozen=True)
class Agreeing:
    """Runs on GPUs of one origin, with the same parameters, that found the same."""

    runs: list[Run]

    @property
    def run(self) -> Run:
        return self.runs[0]

    @property
    def name(self) -> str:
        return joint_name([run.gpu for run in self.runs])


@dataclass(frozen=True)
class Row:
    part: str  # of nested findings: an allocator or a strategy
    values: dict[str, Any]  # by column


@dataclass(frozen=True)
class Lesson:
    sentence: str
    groups: list[Agreeing]  # where it holds


class Overview:
    """One experiment across all GPUs, measured ones first."""

    def __init__(self, study: Study) -> None:
        self.study = study
        self.leads = study.ours and study.name in LEADING
        self._good = [run for run in study.headline.values() if run.record.has_findings]
        self.without_findings = [run for run in study.headline.values() if not run.record.has_findings]
        self.one_setting = len({run.setting for run in self._good}) == 1
        self.groups = _agreeing(self._good, _as_shown)
        by_verdict = sorted(grouped(self._good, _verdict).values(), key=_prominence)
        self.lessons = [Lesson(_verdict(runs[0]), _agreeing(runs, _verdict)) for runs in by_verdict[:MOST_LESSONS]]
        self.untold = sum(len(runs) for runs in by_verdict[MOST_LESSONS:])

    @cached_property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name.rpartition(".")[2] for run in self._good for name in run.findings))

    @cached_property
    def nested(self) -> bool:
        return any("." in name for run in self._good for name in run.findings)

    def rows(self, run: Run) -> list[Row]:
        """Nested findings get a row for each part, so that a GPU that lacks one leaves no blank cells."""
        parts: dict[str, dict[str, Any]] = {}
        for name, value in run.findings.items():
            part, _, column = name.rpartition(".")
            parts.setdefault(part, {})[column] = value
        return [Row(part, values) for part, values in parts.items()] or [Row("", {})]

    def is_odd(self, row: Row, column: str) -> bool:
        """Whether most GPUs that have this figure agree on another."""
        name = f"{row.part}.{column}" if row.part else column
        texts = Counter(finding_text(name, run.findings[name]) for run in self._good if name in run.findings)
        if not texts or not self.one_setting:
            return False
        usual, count = texts.most_common(1)[0]
        return 2 * count > texts.total() and finding_text(name, row.values[column]) != usual

    def plot(self, copies: Path) -> Picture | None:
        """GPUs whose tables agree share a line."""
        from ...experiments.common.overlay import overlay

        bundles = {run: read_bundle(copies / run.record.id) for run in self._good}
        runs = []
        for group in _agreeing(self._good, lambda run: _plotted_rows(bundles[run])):
            label = group.name
            if not self.one_setting:
                label += f", {self.study.described(group.run.record.parameters, self.study.axes)}"
            runs.append((label, bundles[group.run]))
        return overlay(self.study.name, runs, PLOTTED_ALLOCATORS) or overlay(self.study.name, runs)


def _agreeing(runs: list[Run], outcome: Callable[[Run], str]) -> list[Agreeing]:
    groups = grouped(runs, lambda run: (run.gpu.origin, run.setting, run.record.status, outcome(run)))
    return [Agreeing(members) for members in sorted(groups.values(), key=_prominence)]


def _prominence(runs: list[Run]) -> tuple[bool, int]:
    """Measured before simulated, then many GPUs before few."""
    return runs[0].gpu.simulated, -len(runs)


def _plotted_rows(bundle: Bundle) -> str:
    plot = find(bundle.record.experiment).overlay
    if not plot or plot.table not in bundle.record.tables:
        return ""
    table = bundle.table(plot.table)
    plotted = table[table.allocator.isin(PLOTTED_ALLOCATORS)]
    return (plotted if len(plotted) else table).to_csv(index=False)


def _as_shown(run: Run) -> str:
    return repr([(name, finding_text(name, value)) for name, value in run.findings.items()])


def _verdict(run: Run) -> str:
    """An experiment's first sentence is its verdict. A user's notebook may have only figures."""
    if run.record.summary:
        return run.record.summary[0]
    return findings_line(run) or "It saved no findings."


def findings_line(run: Run) -> str:
    first = list(run.findings.items())[:MOST_FINDINGS_IN_A_LINE]
    words = [f"{finding_name(name)} {finding_text(name, value)}" for name, value in first]
    if len(run.findings) > len(first):
        words.append(f"{len(run.findings) - len(first)} more")
    return " · ".join(words)
