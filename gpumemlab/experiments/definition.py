"""What an experiment is made of: parameters, a measurement and plots.

Worker processes import the experiments' modules, so none of them imports pandas or matplotlib when it loads.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from pydantic import Field

from ..device.workers import TIMEOUT_SECONDS, Session
from ..model.errors import OutOfMemory, Skipped
from ..model.schema import Schema
from ..plots.marks import HEIGHT
from ..plots.text import Row
from .methods import method_name as method_name

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

Runs = Mapping[str, "DataFrame"]  # the same table from several runs, by their labels


class Parameters(Schema):
    """The parameters that every experiment has. A subclass is the one place for an experiment's own defaults."""

    allow_fill: bool = Field(default=False, description="fill the GPU even if it is shared or drives a display")
    timeout: float = Field(default=TIMEOUT_SECONDS, gt=0, le=86400, description="seconds for the measurement")
    label: str = Field(default="", max_length=200, description="your own note, shown in reports")


@dataclass
class Measurement:
    """What an experiment found. It travels to each worker process and back."""

    tables: dict[str, list[Row]] = field(default_factory=dict)
    findings: dict[str, Any] = field(default_factory=dict)
    summary: list[str] = field(default_factory=list)  # the first sentence is the whole answer
    advice: list[str] = field(default_factory=list)
    code: str = ""  # CUDA C++ that compiles as it stands
    skipped: dict[str, str] = field(default_factory=dict)  # the reason, by step
    unanswered: str = ""  # the part of the question that the skipped steps leave open
    profile: dict[str, Any] = field(default_factory=dict)  # the fields of a Profile that were measured

    def add(self, table: str, **row: Any) -> None:
        self.tables.setdefault(table, []).append(row)

    def rows(self, table: str, **matching: Any) -> list[Row]:
        """Return the rows of a table that have the given values."""
        return [row for row in self.tables.get(table, []) if matching.items() <= row.items()]

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        """Run a part that may be skipped while the rest goes on."""
        try:
            yield
        except (Skipped, OutOfMemory) as reason:
            self.skipped[name] = str(reason)

    def require_findings(self) -> None:
        """Skip the whole experiment if every step of it was skipped."""
        if not self.findings:
            raise Skipped("; ".join(dict.fromkeys(self.skipped.values())))


@contextmanager
def skippable() -> Iterator[None]:
    """Let a notebook go on, after one sentence, when a step is unsafe on this GPU or runs out of memory."""
    try:
        yield
    except (Skipped, OutOfMemory) as reason:
        print(f"Skipped: {reason}.")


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
    plots: Mapping[str, Plot]
    overlay: Overlay
    processes: int = 1  # the worker processes to start ahead, besides one for each group of allocators
    all_gpus: bool = False

    def parse(self, values: Mapping[str, Any]) -> Parameters:
        """Check the values of parameters. None means the default."""
        given = {name: value for name, value in values.items() if value is not None}
        return self.parameters.parse(given, self.name)
