"""What an experiment is made of: parameters, a measurement and plots.

Worker processes import the experiments' modules, so none of them imports pandas or matplotlib when it loads.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic import BaseModel, Field

from ..device.handle import GPU
from ..device.workers import TIMEOUT_SECONDS, Session
from ..model.errors import OutOfMemory, Skipped
from ..model.schema import Schema
from ..plots.text import Row

if TYPE_CHECKING:
    from matplotlib.axes import Axes

T = TypeVar("T")


class Parameters(Schema):
    """The parameters that every experiment has. A subclass is the one place for an experiment's own defaults."""

    allow_fill: bool = Field(default=False, description="fill the GPU even if it is shared or drives a display")
    timeout: float = Field(default=TIMEOUT_SECONDS, gt=0, le=86400, description="seconds for the measurement")
    label: str = Field(default="", max_length=200, description="your own note, shown in reports")


class Measurement(BaseModel):
    """What an experiment found. It travels to each worker process and back."""

    tables: dict[str, list[Row]] = {}
    findings: dict[str, Any] = {}
    summary: list[str] = []  # the first sentence is the whole answer
    titles: dict[str, str] = {}  # by plot; needed for each whose table has rows
    advice: list[str] = []
    code: str = ""  # CUDA C++ that compiles as it stands
    skipped: dict[str, str] = {}  # the reason, by step
    unanswered: str = ""  # the part of the question that the skipped steps leave open
    profile: dict[str, Any] = {"allocators": {}}  # the fields of a Profile that were measured

    def add(self, table: str, **row: Any) -> Row:
        self.tables.setdefault(table, []).append(row)
        return row

    def say(self, sentence: str, *plots: str) -> None:
        """Add a sentence to the summary, and make it the title of those of the plots that have none."""
        self.summary.append(f"{sentence}.")
        self.titles = dict.fromkeys(plots, sentence) | self.titles

    def rows(self, table: str) -> list[Row]:
        """Return the rows of a table, which has none if its steps were skipped."""
        return self.tables.get(table, [])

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


def with_progress(gpu: GPU, items: Collection[T], doing: str) -> Iterator[T]:
    """Give the items in turn, and tell whoever waits for the measurement how far it is."""
    for done, item in enumerate(items):
        gpu.progress(done / len(items), doing)
        yield item


@contextmanager
def skippable() -> Iterator[None]:
    """Let a notebook go on, after one sentence, when a step is unsafe on this GPU or runs out of memory."""
    try:
        yield
    except (Skipped, OutOfMemory) as reason:
        print(f"Skipped: {reason}.")


@dataclass(frozen=True)
class Plot:
    """A picture of one table. `draw` takes the table, the title and the Axes, and may set the figure's height."""

    name: str
    table: str
    draw: Callable[..., Axes]
    other_tables: tuple[str, ...] = ()  # given to `draw` last


@dataclass(frozen=True)
class Experiment:
    name: str
    parameters: type[Parameters]
    measure: Callable[[Session, Any], Measurement]
    plots: list[Plot]
    overlay: Plot  # draws the rows of several runs together, which their `origin` column tells apart
    processes: int = 1  # the worker processes to start ahead, besides one for each group of allocators
    all_gpus: bool = False

    @property
    def question(self) -> str:
        """The first line of `measure`'s docstring."""
        return str(self.measure.__doc__).splitlines()[0]

    def parse(self, values: Mapping[str, Any]) -> Parameters:
        """Check the values of parameters. None means the default."""
        given = {name: value for name, value in values.items() if value is not None}
        return self.parameters.parse(given, self.name)
