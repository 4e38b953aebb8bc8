"""The shape of an experiment."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING, Any

from ..device.allocators import modules_for, process_groups
from ..device.session import Session
from ..device.targets import Target
from ..model.errors import OutOfMemory, Skipped
from ..plots.marks import HEIGHT
from .common.parameters import Parameters as Parameters
from .common.parameters import method_name as method_name

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

Row = dict[str, Any]
Runs = Mapping[str, "DataFrame"]  # the same table from several runs, by their labels


@dataclass
class Measurement:
    """Plain rows, so that a worker never imports pandas."""

    tables: dict[str, list[Row]] = field(default_factory=dict)
    findings: dict[str, Any] = field(default_factory=dict)
    summary: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    code: str = ""  # CUDA C++ that compiles as it stands
    skipped: dict[str, str] = field(default_factory=dict)  # the reason, by step
    unanswered: str = ""  # the part of the experiment's question that the skipped steps leave open
    profile: dict[str, Any] = field(default_factory=dict)  # the fields of a Profile that were measured

    def add(self, table: str, **row: Any) -> None:
        self.tables.setdefault(table, []).append(row)

    def rows(self, table: str, **matching: Any) -> list[Row]:
        """A table's rows that have the given values."""
        return [row for row in self.tables.get(table, []) if matching.items() <= row.items()]

    def include(self, other: Measurement) -> None:
        """Add what another process measured."""
        for table, rows in other.tables.items():
            self.tables.setdefault(table, []).extend(rows)
        self.findings |= other.findings
        self.skipped |= other.skipped

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        """A part that may be skipped while the rest goes on."""
        try:
            yield
        except (Skipped, OutOfMemory) as problem:
            self.skip(name, problem)

    def skip(self, step: str, problem: Skipped | OutOfMemory) -> None:
        self.skipped[step] = f"it does not fit ({problem})" if isinstance(problem, OutOfMemory) else str(problem)

    def require_findings(self) -> None:
        if not self.findings:
            raise Skipped("; ".join(dict.fromkeys(self.skipped.values())))


@dataclass(frozen=True)
class Plot:
    """One picture of a run."""

    draw: Callable[..., Axes]  # takes the tables, then the Axes
    tables: list[str]
    height: Callable[[DataFrame], float] = lambda first_table: HEIGHT


@dataclass(frozen=True)
class Overlay:
    """One picture of several runs."""

    draw: Callable[[Runs, Axes], Axes]
    table: str


@dataclass(frozen=True)
class Experiment:
    name: str
    question: str
    parameters: type[Parameters]
    measure: Callable[[Session, Any], Measurement]
    plots: Mapping[str, Plot] = field(default_factory=dict)
    overlay: Overlay | None = None
    processes: int = 1  # how many fresh ones it usually needs
    all_gpus: bool = False

    def parse(self, values: Mapping[str, Any]) -> Parameters:
        """None means the default, as it does in a notebook's parameters cell."""
        given = {name: value for name, value in values.items() if value is not None}
        return self.parameters.parse(given, self.name)

    def session(self, target: Target, parameters: Parameters, **options: Any) -> Session:
        """Its workers start together, and import what they need before the GPU is taken."""
        groups = allocator_groups(target, parameters.allocators) if hasattr(parameters, "allocators") else []
        return Session(
            target,
            allow_fill=parameters.allow_fill,
            timeout=parameters.timeout,
            all_gpus=self.all_gpus,
            processes=max(self.processes, len(groups)),
            preload=[self.measure.__module__, *modules_for(chain(*groups))],
            **options,
        )


def allocator_groups(target: Target, chosen: list[str]) -> list[list[str]]:
    """The allocators to measure, a group for each process."""
    return process_groups(chosen or target.safe_allocators())
