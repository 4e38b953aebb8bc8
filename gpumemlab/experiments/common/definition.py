"""The shape of an experiment."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import AfterValidator, Field

from ...devices.session import TIMEOUT_SECONDS, Session
from ...devices.targets import Target
from ...model.errors import Disturbed, OutOfMemory, Skipped
from ...model.profile import Profile
from ...model.schema import AllocatorName, Listed, Schema

Row = dict[str, Any]
Distinct = AfterValidator(lambda values: list(dict.fromkeys(values)))
Allocators = Annotated[list[AllocatorName], Listed, Distinct]
ALLOCATORS_HELP = "empty: those that the device has and that are safe"


class Parameters(Schema):
    """What every experiment takes."""

    allow_fill: bool = Field(default=False, description="fill the GPU even if it is shared or drives a display")
    timeout: float = Field(default=TIMEOUT_SECONDS, gt=0, le=86400, description="seconds for the measurement")
    label: str = Field(default="", max_length=200, description="your own note, shown in reports")


@dataclass
class Measurement:
    """Plain rows, so that a worker never imports pandas."""

    tables: dict[str, list[Row]] = field(default_factory=dict)
    findings: dict[str, Any] = field(default_factory=dict)
    summary: list[str] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    code: str = ""
    skipped: dict[str, str] = field(default_factory=dict)
    profile: dict[str, Any] = field(default_factory=dict)  # the fields of a Profile that were measured

    def add(self, table: str, **row: Any) -> None:
        self.tables.setdefault(table, []).append(row)

    @contextmanager
    def step(self, name: str, repeated: bool = False) -> Iterator[None]:
        """A part that may be skipped while the rest goes on. In a `repeated` whole, a disturbance is the whole's."""
        try:
            yield
        except Skipped as reason:
            if repeated and isinstance(reason, Disturbed):
                raise
            self.skipped[name] = str(reason)
        except OutOfMemory as refusal:
            self.skipped[name] = f"it does not fit ({refusal})"

    def require_findings(self) -> None:
        if not self.findings:
            raise Skipped("; ".join(dict.fromkeys(self.skipped.values())))


@dataclass(frozen=True)
class Experiment:
    name: str
    question: str
    parameters: type[Parameters]
    measure: Callable[[Session, Any], Measurement]
    processes: int = 1  # how many fresh ones it usually needs
    all_gpus: bool = False

    def parse(self, values: Mapping[str, Any]) -> Parameters:
        """None means the default, as it does in a notebook's parameters cell."""
        return self.parameters.parse({k: v for k, v in values.items() if v is not None}, self.name)

    def session(self, target: Target, parameters: Parameters, **options: Any) -> Session:
        allocators = getattr(parameters, "allocators", None)
        with_torch = allocators is not None and (not allocators or "torch" in allocators)
        return Session(
            target,
            allow_fill=parameters.allow_fill,
            timeout=parameters.timeout,
            all_gpus=self.all_gpus,
            processes=self.processes,
            preload=[self.measure.__module__, *(["torch"] if with_torch else [])],
            **options,
        )


def measured_profile(session: Session, fields: Mapping[str, Any]) -> Profile:
    """A profile of what a session's workers found, and nothing that they did not."""
    target, startup = session.target, session.startup
    assert startup
    return Profile(
        name=target.name,
        origin="simulated" if target.simulated else "measured",
        uuid=target.uuid,
        driver=target.driver,
        total_bytes=startup.total_bytes,
        free_bytes=startup.free_bytes,
        **fields,
    )
