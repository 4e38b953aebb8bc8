"""One GPU on both sides of a comparison: which figures are compared, how far each may move, and which did."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import cache
from textwrap import shorten
from typing import Any

from ..model.sizes import KiB, MiB
from ..plots.text import Row
from ..results.results import flatten
from .gpus import Gpu
from .studies import Run, is_number, studies_of

PEERS = {"devices", "mirrored"}  # a profile has them even where multi-gpu did not run
BASICS = {"total_bytes", "free_bytes", *PEERS}  # any profile has these, however little was measured
PLENTY = 20  # so many figures in common are enough, however many more one side has

# These follow a random trace, the order of ties or the clock, or read as 0 in a profile that did not measure them.
NOT_COMPARED = ("heap.reserved_slots", "*.check.events", "*.ties", "*.max_error*", "*seconds", "*seconds.*")
# A library's pool breaks ties by address. That moves its largest gap, and after random frees all that is left in it.
POOLS = ("*-pool.*", "torch*")
POOLS_GAPS = ("*-pool.largest_block_bytes", "torch*.largest_block_bytes")
RANDOM_PATTERNS = ("churn", "pinning")

LARGEST_BLOCK = ("decreasing-block.largest_block_bytes", "launch-cost.allocatable_bytes", "*withheld_bytes")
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

# By its statement, each tolerance and the patterns of the names that it is for. The first that matches counts.
TOLERANCES = {
    "16 MiB for the context and for free memory": (16 * MiB, OVERHEADS),
    "for the largest block, 512 KiB more than free memory moved": (512 * KiB, LARGEST_BLOCK),
    # Each check draws a new trace, and this pool breaks ties by chance. In 6,000 pairs of simulated checks with ties
    # in random order, 15% differed by over 5 points, and one pair by over 35.
    "35 points for the error of cupy-pool's check": (0.35, ("allocators.cupy-pool.check.peak_error",)),
    "5 points for a check's error": (0.05, ("allocators.*.check.peak_error",)),
    "1 point for the share that a sizing strategy uses": (0.01, ("buffer-sizing.*.share_used",)),
    "2 for its failed attempts": (2, ("buffer-sizing.*.failed_attempts",)),
}


class Pair:
    """What moved between GPU `a` of one side and GPU `b` of the other.

    Where nothing moved, the outcome is still "cannot tell" if any of these is true:
    - The sides share under half of the figures of the smaller side. The BASICS do not count.
    - They share fewer than PLENTY, and also under half of the figures of the larger side.
    - Most of the runs that both sides made have no findings.
    """

    def __init__(self, a: Gpu, b: Gpu, paired_by: str) -> None:
        self.a = a
        self.b = b
        studies = studies_of([a, b]) if a.records and b.records else []  # a profile has no findings to compare
        runs = [run for study in studies for run in study.best]
        on_both = {label for label, sides in Counter(map(_label, runs)).items() if sides > 1}
        blank = on_both & {_label(run) for run in runs if not run.good_repeats}  # on either side
        in_a = _figures(a, runs, blank)
        in_b = _figures(b, runs, blank)

        compared = [name for name in in_a if name in in_b]
        free_moved = abs(a.profile.free_bytes - b.profile.free_bytes) if a.profile and b.profile else 0
        self.differences: list[Row] = [
            {"name": name, "a": in_a[name], "b": in_b[name]}
            for name in compared
            if not _agree(in_a[name], in_b[name], _allowed(name, free_moved))
        ]

        only_a = in_a.keys() - in_b.keys()
        only_b = in_b.keys() - in_a.keys()
        telling = len(set(compared) - BASICS) - len(blank)
        fewer_left, more_left = sorted([len(only_a), len(only_b)])
        covers_smaller_side = telling >= max(1, fewer_left)
        covers_larger_side = telling >= min(more_left, PLENTY)
        mostly_ran = 2 * len(blank) <= len(on_both)
        if self.differences:
            outcome = "drift"
        else:
            outcome = "steady" if covers_smaller_side and covers_larger_side and mostly_ran else "cannot tell"
        self.row: Row = {
            "a": a.name,
            "b": b.name,
            "paired_by": paired_by,
            "compared": len(compared),
            "outcome": outcome,
        }

        self.notes = list(_identity_notes(a, b))
        self.notes += [f"Not compared: {label}, which failed or was skipped." for label in sorted(blank)]
        for side, names in ("A", only_a), ("B", only_b):
            if names:
                self.notes.append(f"Not compared, as only {side} has: {shorten(', '.join(sorted(names)), width=120)}")


def _identity_notes(a: Gpu, b: Gpu) -> Iterator[str]:
    for name in "name", "origin", "driver":
        of_a = getattr(a.profile, name, None)
        of_b = getattr(b.profile, name, None)
        if of_a and of_b and of_a != of_b:
            yield f"Not drift: {name} is {of_a} in A and {of_b} in B."


def _label(run: Run) -> str:
    setting = run.described(run.study.axes)
    return f"{run.study.name}[{setting}]" if setting else run.study.name


def _figures(gpu: Gpu, runs: list[Run], blank: set[str]) -> Row:
    """All of a GPU's figures that can be compared. Of a `blank` run, there is only whether it failed."""
    figures = _profile_figures(gpu)
    for run in runs:
        if run.gpu is gpu:
            label = _label(run)
            findings = {"failed": run.record.status == "failed"} if label in blank else _without_ties(run)
            figures |= flatten({label: findings})
    return {name: value for name, value in figures.items() if not _matches(name, NOT_COMPARED)}


def _profile_figures(gpu: Gpu) -> Row:
    """A default counts as a value, except where its part was not measured."""
    if not gpu.profile:
        return {}
    left_out = {"name", "origin", "uuid", "driver", "source", "format_version"}
    if gpu.profile.withheld_bytes is None:
        left_out.add("region_bytes")
    if gpu.records and not any(record.experiment == "multi-gpu" and record.has_findings for record in gpu.records):
        left_out |= PEERS
    figures = flatten(gpu.profile.model_dump(exclude=left_out)).items()
    # Among an allocator's sizes, None is a value: the allocator has no such rule.
    return {name: value for name, value in figures if value is not None or fnmatchcase(name, "allocators.*_bytes")}


def _without_ties(run: Run) -> Row:
    if run.study.name != "fragmentation":
        return run.findings
    by_ties = POOLS if run.values.get("patterns", "").startswith(RANDOM_PATTERNS) else POOLS_GAPS
    return {name: value for name, value in run.findings.items() if not _matches(name, by_ties)}


@cache
def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _allowed(name: str, free_moved: int) -> float:
    """How far a figure may move."""
    without_setting = re.sub(r"\[.*\]", "", name)
    for amount, names in TOLERANCES.values():
        if _matches(without_setting, names):
            return amount + free_moved if names is LARGEST_BLOCK else amount
    return 0


def _agree(a: Any, b: Any, allowed: float) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(_agree(x, y, allowed) for x, y in zip(a, b, strict=True))
    if is_number(a) and is_number(b):
        return math.isclose(a, b, rel_tol=0, abs_tol=allowed)
    return repr(a) == repr(b)  # so that NaN is NaN
