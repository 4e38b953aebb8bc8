"""One GPU on both sides of a comparison: which figures are compared, how far each may move, and which did."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from ..model.sizes import MiB
from ..plots.text import Row, counted
from ..results.results import flatten
from .gpus import Gpu, grouped
from .studies import Run, is_number, studies_of

IDENTITY = ("name", "origin", "uuid", "driver")  # these say who was measured
PEERS = {"devices", "mirrored"}  # a profile has them even where multi-gpu did not run
BASICS = {"total_bytes", "free_bytes", *PEERS}  # any profile has these, however little was measured
PLENTY = 20  # so many figures in common are enough, however many more one side has
MOST_NAMED = 4

# These follow a random trace, the order of ties, or the clock.
BY_CHANCE = ("*.check.events", "*.ties", "*.max_error*", "*seconds", "*seconds.*")
# A library's pool breaks ties by address, which moves what is left in it after frees.
POOLS = ("*-pool.*", "torch*")
RANDOM_PATTERNS = ("churn", "pinning")

LARGEST_BLOCK = ("decreasing-block.largest_block_bytes", "launch-cost.allocatable_bytes")
OVERHEADS = (
    "free_bytes",
    "context_bytes",
    "driver_reserve_bytes",
    "region_bytes",
    "heap.module_bytes",
    "launch.first_kernel_bytes",
    "decreasing-block.free_bytes",
    "launch-cost.context_bytes",
    "launch-cost.every_process_bytes",
    "launch-cost.options_bytes",
)


@dataclass(frozen=True)
class Tolerance:
    amount: float
    statement: str
    names: tuple[str, ...]  # as patterns


TOLERANCES = [  # the first that matches counts
    Tolerance(16 * MiB, "16 MiB for the context and for free memory", OVERHEADS),
    Tolerance(MiB // 2, "512 KiB for the largest block, beyond the move in free memory", LARGEST_BLOCK),
    Tolerance(MiB // 2, "the same for what is withheld", ("withheld_bytes", "decreasing-block.withheld_bytes")),
    # Each check draws a new trace, on which the order of this pool's ties can move the peak by several pages.
    Tolerance(0.35, "35 points for the error of cupy-pool's check", ("allocators.cupy-pool.check.peak_error",)),
    Tolerance(0.05, "5 points for a check's error", ("allocators.*.check.peak_error",)),
    Tolerance(0.01, "1 point for the share that a sizing strategy uses", ("buffer-sizing.*.share_used",)),
    Tolerance(2, "2 for its failed attempts", ("buffer-sizing.*.failed_attempts",)),
]


class Pair:
    """What moved between GPU `a` of one side and GPU `b` of the other."""

    def __init__(self, a: Gpu, b: Gpu, paired_by: str) -> None:
        self.a, self.b, self.paired_by = a, b, paired_by
        self.differences: list[Row] = []
        self.tolerances: set[Tolerance] = set()
        self.notes: list[str] = []  # what is not drift: identity, and what could not be compared
        self.compared: list[str] = []
        self._only: dict[str, list[str]] = {"A": [], "B": []}
        self._ran_on_both: list[bool] = []  # for each run that both sides made, whether both have findings
        self._free_moved = abs(a.profile.free_bytes - b.profile.free_bytes) if a.profile and b.profile else 0

        self._compare(_profile_figures(a), _profile_figures(b))
        for name in IDENTITY:
            in_a, in_b = getattr(a.profile, name, None), getattr(b.profile, name, None)
            if in_a and in_b and in_a != in_b and (name, paired_by) != ("uuid", "model"):
                self.notes.append(f"Not drift: {name} is {in_a} in A and {in_b} in B.")
        if a.records and b.records:  # a profile has no findings to compare
            for study in studies_of([a, b]):
                for runs in grouped(study.best, lambda run: run.along(run.study.axes)).values():
                    self._compare_runs(runs)
        for side, names in self._only.items():
            if names:
                self.notes.append(
                    f"Not compared: {counted(len(names), 'figure')} that only {side} has: {_brief(names)}."
                )

    @property
    def outcome(self) -> str:
        """Finding no drift means something only if most of the smaller side was compared, and most runs went well."""
        if self.differences:
            return "drift"
        telling = len(set(self.compared) - BASICS)
        fewer, more = sorted(map(len, self._only.values()))
        mostly_ran = 2 * sum(self._ran_on_both) >= len(self._ran_on_both)
        return "steady" if mostly_ran and telling >= max(1, fewer, min(more, PLENTY)) else "cannot tell"

    def _compare_runs(self, runs: list[Run]) -> None:
        """Compare the runs of one experiment and setting, of which each side has one at most."""
        study = runs[0].study
        setting = runs[0].described(study.axes)
        name = f"{study.name}[{setting}]" if setting else study.name
        figures = {run.gpu: _run_figures(run) for run in runs}
        self._compare(figures.get(self.a, {}), figures.get(self.b, {}), f"{name}.", f"{study.name}.")
        if len(runs) == 1:
            return
        a, b = (run.record for run in runs)
        self._ran_on_both.append(a.has_findings and b.has_findings)
        if (a.status == "failed") != (b.status == "failed"):
            self._compare({"failed": a.status == "failed"}, {"failed": b.status == "failed"}, f"{name}.")
        elif not self._ran_on_both[-1]:
            self.notes.append(f"Cannot tell: {name} is {a.status} in A and {b.status} in B.")

    def _compare(self, a: Row, b: Row, prefix: str = "", plain_prefix: str = "") -> None:
        """Compare figures, and name them under `prefix`. Tolerances go by `plain_prefix`, which names no setting."""
        self._only["A"] += [prefix + name for name in a if name not in b]
        self._only["B"] += [prefix + name for name in b if name not in a]
        for name in [name for name in a if name in b]:
            self.compared.append(prefix + name)
            if not _agree(a[name], b[name], self._allowed(plain_prefix + name)):
                self.differences.append({"name": prefix + name, "a": a[name], "b": b[name]})

    def _allowed(self, name: str) -> float:
        """How far a figure may move."""
        tolerance = next((each for each in TOLERANCES if _matches(name, each.names)), None)
        if not tolerance:
            return 0
        self.tolerances.add(tolerance)
        return tolerance.amount + (self._free_moved if tolerance.names is LARGEST_BLOCK else 0)


@cache
def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _agree(a: Any, b: Any, allowed: float) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(_agree(x, y, allowed) for x, y in zip(a, b, strict=True))
    if is_number(a) and is_number(b):
        return math.isclose(a, b, rel_tol=0, abs_tol=allowed)
    return repr(a) == repr(b)  # so that NaN is NaN


def _profile_figures(gpu: Gpu) -> Row:
    """The figures of a GPU's profile. A default counts as a value, except where its part was not measured."""
    if not gpu.profile:
        return {}
    left_out = {*IDENTITY, "source", "format_version"}
    if gpu.profile.withheld_bytes is None:
        left_out.add("region_bytes")
    if gpu.records and not any(record.experiment == "multi-gpu" and record.has_findings for record in gpu.records):
        left_out |= PEERS
    figures = flatten(gpu.profile.model_dump(exclude=left_out))
    return {
        name: value for name, value in figures.items() if _was_measured(name, value) and not _matches(name, BY_CHANCE)
    }


def _was_measured(name: str, value: Any) -> bool:
    """Inside an allocator's rules, None is a value: the allocator has no such rule."""
    return value is not None or (name.startswith("allocators.") and not name.endswith(".check"))


def _run_figures(run: Run) -> Row:
    by_chance = BY_CHANCE
    if run.study.name == "fragmentation":
        first_pattern = (run.record.parameters.get("patterns") or [""])[0]
        by_chance += (
            POOLS if first_pattern in RANDOM_PATTERNS else tuple(f"{pool}largest_block_bytes" for pool in POOLS)
        )
    return {name: value for name, value in run.findings.items() if not _matches(name, by_chance)}


def _brief(names: list[str]) -> str:
    """Name a few figures, or else the experiments and the sections of the profile that they are in."""
    if len(names) <= MOST_NAMED:
        return ", ".join(names)
    return "in " + ", ".join(dict.fromkeys(re.split(r"[.\[]", name)[0] for name in names))
