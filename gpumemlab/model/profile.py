"""A GPU's allocation rules, as measured or published."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, NoReturn, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from .errors import InputError, Skipped
from .heap import HeapRules
from .reading import read_bytes
from .rules import Rules
from .schema import Schema
from .sizes import MiB, round_up

FORMAT_VERSION = 1
_FINDINGS = {"mirrored", "region_bytes"}  # their defaults are findings too, where a part states them
BUILT_IN = {path.stem: path for path in sorted((Path(__file__).parent / "profiles").glob("*.json"))}


class LaunchRules(Schema):
    """What kernels take from free memory, beside any allocation."""

    stack_threads: NonNegativeInt
    default_stack_bytes: NonNegativeInt
    stack_step_bytes: PositiveInt
    stack_slack_bytes: NonNegativeInt | None = None  # unused at the default, in all
    first_kernel_bytes: NonNegativeInt = 0


class Profile(Schema):
    format_version: int = FORMAT_VERSION
    name: str
    origin: Literal["measured", "published", "simulated"]
    source: str = ""
    uuid: str | None = None
    driver: str | None = None
    total_bytes: PositiveInt
    free_bytes: NonNegativeInt
    context_bytes: int | None = None
    driver_reserve_bytes: int | None = None
    withheld_bytes: NonNegativeInt | None = None
    region_bytes: list[PositiveInt] = []  # only where no block spans all free memory
    devices: PositiveInt = Field(default=1, le=64)
    mirrored: bool = False
    allocators: dict[str, Rules] = {}
    heap: HeapRules | None = None
    launch: LaunchRules | None = None
    fft_work_bytes: dict[str, int] = {}  # by 'length x batch', for complex64

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if max(self.free_bytes, sum(self.region_bytes)) > self.total_bytes:
            raise InputError(f"free_bytes and region_bytes cannot exceed total_bytes ({self.total_bytes:,})")
        return self

    @classmethod
    def load(cls, path: Path) -> Profile:
        return cls.parse(read_versioned(path, "a profile", MiB, FORMAT_VERSION), str(path))

    @classmethod
    def merged(cls, parts: Iterable[Profile]) -> Profile:
        """One profile from several experiments' parts; where two measured the same thing, the first counts."""
        data: dict[str, Any] = {}
        for part in parts:
            for key, value in part.stated().items():
                if key in ("allocators", "fft_work_bytes"):
                    data[key] = value | data.get(key, {})
                else:
                    data.setdefault(key, value)
        return cls.parse(data)

    def stated(self) -> dict[str, Any]:
        """What this profile says, without what it leaves open."""
        return self.model_dump(exclude_defaults=True) | self.model_dump(include=_FINDINGS & self.model_fields_set)

    def to_json(self) -> str:
        return json.dumps({"format_version": FORMAT_VERSION} | self.stated(), indent=2) + "\n"

    def rules(self, allocator: str) -> Rules:
        return self.allocators.get(allocator) or self._lacks(allocator)

    def heap_rules(self) -> HeapRules:
        return self.heap or self._lacks("the device heap")

    def launch_rules(self) -> LaunchRules:
        return self.launch or self._lacks("the stack and launch costs")

    def _lacks(self, what: str) -> NoReturn:
        raise Skipped(f"the profile of {self.name} has no figures for {what}")

    def regions(self, free_bytes: int | None = None) -> list[int]:
        """Allocatable bytes per region. Memory in use comes off the first, as the worst case."""
        withheld = self.withheld_bytes
        if withheld is None:  # the GPU could not be filled to find out, so stay clear of the end
            withheld = 2 * self.allocators["malloc"].page_bytes if "malloc" in self.allocators else 0
        left = max(0, (self.free_bytes if free_bytes is None else free_bytes) - withheld)
        later: list[int] = []
        for region in reversed(self.region_bytes[1:]):
            later.insert(0, min(region, left))
            left -= later[0]
        return [left, *later]

    def stack_cost(self, limit: int) -> int:
        """What a stack limit costs beyond the default one. Where the slack was not measured, it may be a page high."""
        launch = self.launch_rules()
        growth = (round_up(limit, launch.stack_step_bytes) - launch.default_stack_bytes) * launch.stack_threads
        return round_up(growth - (launch.stack_slack_bytes or 0), self.rules("malloc").page_bytes)

    def heap_cost(self, limit: int) -> int:
        heap = self.heap_rules()
        return round_up(heap.limit(limit) + heap.overhead_bytes, self.rules("malloc").page_bytes)

    def exact(self, allocator: str) -> bool:
        """Whether the rules matched real hardware after every event of their check."""
        rules = self.rules(allocator)
        # A cache breaks ties by addresses that no trace gives, so a perfect check is luck.
        if self.origin != "measured" or rules.caches or not rules.check:
            return False
        return rules.check.max_error_bytes == 0

    def accuracy(self, allocator: str) -> str:
        """A sentence on how far a prediction for this allocator can be trusted."""
        check = self.rules(allocator).check
        if self.origin != "measured" or not check:
            return f"Predicted from {self.origin} figures for {self.name}; not checked on hardware."
        outcome = "exact after every event" if self.exact(allocator) else f"{check.peak_error:+.2%} off at the peak"
        return f"Predicted from the profile of {self.name}: {outcome} of a random {allocator} trace."


def fft_key(length: int, batch: int) -> str:
    return f"{length} x {batch}"


def read_versioned(path: Path, what: str, limit: int, newest: int) -> dict[str, Any]:
    """A JSON file that gpumemlab wrote, in a format up to `newest`."""
    content = read_bytes(path, limit)
    try:
        data = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not {what}, as it is not JSON: {error}") from None
    version = data.get("format_version") if isinstance(data, dict) else None
    if version is None:
        raise InputError(f"{path} was not written by gpumemlab: it has no format_version")
    if version not in range(1, newest + 1):
        raise InputError(f"{path} has format version {version}, and this gpumemlab reads up to {newest}: upgrade it")
    return data
