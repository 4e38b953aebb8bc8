"""Which figures of a GPU are compared, and how far each may move."""

from __future__ import annotations

import math
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from typing import Any

from ...device.allocators import ALLOCATORS
from ...model.profile import Profile
from ...model.sizes import MiB
from ...results.results import Record, flatten
from ..studies import Run, is_number

IDENTITY = ("name", "origin", "uuid", "driver")  # who was measured
PEERS: set[str] = {"devices", "mirrored"}  # a profile has them even where multi-gpu did not run
NOT_FIGURES = {*IDENTITY, "source", "format_version"}
# These follow chance: a random trace, the order of ties, or the clock.
BY_CHANCE = ("*.check.events", "*.check.max_error_bytes", "*.ties", "*.max_error*", "*seconds")
RANDOM_PATTERNS = ("churn", "pinning")


@dataclass(frozen=True)
class Tolerance:
    amount: float
    statement: str
    names: tuple[str, ...]  # as patterns


TOLERANCES = [  # the first that matches counts
    Tolerance(
        16 * MiB,
        "16 MiB for the context and for free memory",
        (
            "free_bytes",
            "context_bytes",
            "driver_reserve_bytes",
            "region_bytes",
            "heap.module_bytes",
            "launch.first_kernel_bytes",
            "decreasing-block.free_bytes",
            "decreasing-block.largest_block_bytes",
            "launch-cost.context_bytes",
            "launch-cost.allocatable_bytes",
            "launch-cost.every_process_bytes",
            "launch-cost.options_bytes",
        ),
    ),
    Tolerance(2 * MiB, "2 MiB for what is withheld", ("withheld_bytes", "decreasing-block.withheld_bytes")),
    # Each check draws a new trace, on which the order of this pool's ties can move the peak by several pages.
    Tolerance(0.35, "35 points for the error of cupy-pool's check", ("allocators.cupy-pool.check.peak_error",)),
    Tolerance(0.05, "5 points for a check's error", ("allocators.*.check.peak_error",)),
    Tolerance(0.01, "1 point for the share that a sizing strategy uses", ("buffer-sizing.*.share_used",)),
    Tolerance(2, "2 for its failed attempts", ("buffer-sizing.*.failed_attempts",)),
]


@cache
def tolerance_of(name: str) -> Tolerance | None:
    return next((tolerance for tolerance in TOLERANCES if _matches(name, tolerance.names)), None)


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def agree(a: Any, b: Any, amount: float) -> bool:
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(agree(x, y, amount) for x, y in zip(a, b, strict=True))
    if is_number(a) and is_number(b):
        return math.isclose(a, b, rel_tol=0, abs_tol=amount)
    return repr(a) == repr(b)  # so that NaN is NaN


def profile_figures(profile: Profile) -> dict[str, Any]:
    """All but PEERS. A default counts as a value, except where its part was not measured."""
    unmeasured = {"region_bytes"} if profile.withheld_bytes is None else set()
    parts = profile.model_dump(exclude=NOT_FIGURES | PEERS | unmeasured)
    figures = flatten({name: part for name, part in parts.items() if part is not None})
    unchecked = {name for name in figures if name.endswith((".check", ".stack_slack_bytes")) and figures[name] is None}
    return {name: value for name, value in figures.items() if name not in unchecked and not _by_chance(name)}


@cache
def _by_chance(name: str) -> bool:
    return _matches(name, BY_CHANCE)


def run_figures(run: Run) -> dict[str, Any]:
    findings = run.findings.items()
    return {name: value for name, value in findings if not _by_chance(name) and not _follows_ties(run.record, name)}


def _follows_ties(record: Record, finding: str) -> bool:
    """A library's pool breaks ties by address, which moves what is left in it after frees."""
    allocator, _, quantity = finding.partition(".")
    if record.experiment != "fragmentation" or allocator not in ALLOCATORS or not ALLOCATORS[allocator].pool:
        return False
    patterns = record.parameters.get("patterns") or [""]
    return quantity == "largest_block_bytes" or patterns[0] in RANDOM_PATTERNS
