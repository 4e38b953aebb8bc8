"""PyTorch's allocator: its rules, which are constants of its source, and the settings that change them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from typing import Any

from .errors import InputError, unknown
from .rules import Rules
from .sizes import MiB

VARIABLE = "PYTORCH_CUDA_ALLOC_CONF"
ASYNC_BACKEND = "cudaMallocAsync"
OCTAVES = 16  # of roundup_power2_divisions: one for each power of two from 1 MiB
LARGE_SEGMENT_MB = 20
GRANULARITY = 512
PAGE = 2 * MiB

TORCH = Rules(
    kind="cache",
    granule_bytes=GRANULARITY,
    page_bytes=PAGE,
    shared_max_bytes=MiB,
    medium_max_bytes=10 * MiB - GRANULARITY,
    medium_page_bytes=LARGE_SEGMENT_MB * MiB,
    ties="address",
)

# The driver's side, on Linux since Pascal. They stand in only where a profile has no figures.
_USUAL = {
    "malloc": Rules(granule_bytes=GRANULARITY, page_bytes=PAGE),
    "async": Rules(kind="range", granule_bytes=GRANULARITY, page_bytes=32 * MiB),
    "virtual": Rules(granule_bytes=PAGE, page_bytes=PAGE),
    "torch": TORCH,
}

# PyTorch tells the driver's pool to keep freed pages, and how the driver reuses them is not documented.
# Real jobs needed about a tenth more than their blocks touch.
_AS_BACKEND = {"allowance_percent": 10, "check": None}

_CHOICES: dict[str, dict[str, Any]] = {
    "backend": {"native": "native", ASYNC_BACKEND: ASYNC_BACKEND, "hipMallocAsync": ASYNC_BACKEND},
    "expandable_segments": {"True": True, "False": False},
}
_SIZES_IN_MB = ("max_split_size_mb", "max_non_split_rounding_mb", "large_segment_size_mb")
_REPLAYED = (*_CHOICES, *_SIZES_IN_MB, "roundup_power2_divisions")
_AROUND_THE_VALUE = re.compile(r"^.*ALLOC_CONF\s*=|[\s'\"]")  # an assignment, spaces and quotation marks
_ITEM = re.compile(r"(?:\[[^][]*\]|[^,])+")  # up to a comma that is outside brackets


@dataclass(frozen=True)
class Settings:
    """What PYTORCH_CUDA_ALLOC_CONF says, under PyTorch's names. `Settings()` is its defaults."""

    backend: str = "native"
    expandable_segments: bool = False
    max_split_size_mb: int | None = None
    max_non_split_rounding_mb: int | None = None
    large_segment_size_mb: int | None = None
    roundup_power2_divisions: tuple[int, ...] = ()  # for each octave
    others: tuple[str, ...] = field(default=(), compare=False)  # `name:value` for those that change no prediction
    ties_by_age: bool = False  # not a setting: releases after 2.11 take the oldest of equal segments

    @classmethod
    def parse(cls, text: str) -> Settings:
        """Takes the variable's value, or the whole line that sets it."""
        values: dict[str, Any] = {}
        others = []
        for item in _ITEM.findall(_AROUND_THE_VALUE.sub("", text.strip())):
            name, colon, word = item.partition(":")
            name = name.lower()
            if not colon:
                raise InputError(f"cannot read the setting {item!r:.60}: write it like expandable_segments:True")
            if name in _REPLAYED:
                values[name] = _value(name, word)
            elif _is_misspelt(name):
                raise unknown("allocator setting", name, _REPLAYED)
            else:
                others.append(f"{name}:{word}")
        large_segment = values.get("large_segment_size_mb", LARGE_SEGMENT_MB)
        for name, minimum in zip(_SIZES_IN_MB, (large_segment, large_segment, 11), strict=True):
            if values.get(name, minimum) < minimum:
                raise InputError(f"{name} must be at least {minimum}, not {values[name]}")
        return cls(**values, others=tuple(others))

    def changed_to(self, text: str) -> Settings:
        """Other settings for the same release of PyTorch."""
        return replace(Settings.parse(text), ties_by_age=self.ties_by_age)

    @property
    def text(self) -> str:
        """The variable's value, which is empty for the defaults."""
        values = vars(self) | {"roundup_power2_divisions": _divisions_text(self.roundup_power2_divisions)}
        items = [f"{name}:{values[name]}" for name in _REPLAYED if values[name] and values[name] != "native"]
        return ",".join([*items, *self.others])

    @property
    def name(self) -> str:
        return self.text or "default"

    @property
    def notes(self) -> list[str]:
        """What a prediction under these settings leaves out."""
        notes = []
        if self.backend == ASYNC_BACKEND:
            notes.append(
                f"The figures for {ASYNC_BACKEND} are rough: they add a tenth for the driver's own cache, "
                "and leave out streams and CUDA graphs."
            )
        if self.others:
            notes.append(f"The prediction takes no account of {', '.join(self.others)}.")
        return notes

    def applied_to(self, rules: Rules) -> Rules:
        large_segment = (self.large_segment_size_mb or 0) * MiB
        wanted = {
            "medium_page_bytes": large_segment,
            "max_split_bytes": (self.max_split_size_mb or 0) * MiB,
            "oversize_slack_bytes": (self.max_non_split_rounding_mb or 0) * MiB or large_segment,
            "divisions": self.roundup_power2_divisions,
            "ties": self.ties_by_age and "segment age",
        }
        changes = {name: value for name, value in wanted.items() if value}
        return rules.model_copy(update=changes | {"check": None}) if changes else rules


def with_pytorch(allocators: Mapping[str, Rules], settings: Settings = Settings()) -> dict[str, Rules]:
    """The same allocators, with all that PyTorch can use filled in, and `torch` following the settings."""
    filled = {**_USUAL, **allocators}
    filled.setdefault("torch-expandable", filled["torch"].model_copy(update={"kind": "expandable", "check": None}))
    if settings.backend == ASYNC_BACKEND:
        return filled | {"torch": filled["async"].model_copy(update=_AS_BACKEND)}
    expandable = settings.applied_to(filled["torch-expandable"])
    chosen = expandable if settings.expandable_segments else settings.applied_to(filled["torch"])
    return filled | {"torch": chosen, "torch-expandable": expandable}


def _is_misspelt(name: str) -> bool:
    """PyTorch keeps adding settings, so only a name that is cut short or a slip away from one of ours is an error."""
    is_cut_short = any(known.startswith(name) for known in _REPLAYED)
    return is_cut_short or bool(get_close_matches(name, _REPLAYED, cutoff=0.9))


def _value(name: str, word: str) -> object:
    if name in _SIZES_IN_MB:
        return _number(name, word)
    if name not in _CHOICES:
        divisions = _divisions(word)
        return tuple(divisions) if max(divisions) > 1 else ()
    for choice, value in _CHOICES[name].items():
        if word.lower() == choice.lower():
            return value
    raise InputError(f"{name} must be {' or '.join(_CHOICES[name])}, not {word!r:.60}")


def _number(name: str, word: str) -> int:
    if not re.fullmatch(r"[0-9]{1,15}", word):
        raise InputError(f"{name} takes a whole number, not {word!r:.60}")
    return int(word)


def _power_of_two(word: str) -> int:
    number = _number("roundup_power2_divisions", word)
    if number.bit_count() > 1:
        raise InputError(f"roundup_power2_divisions takes powers of two, not {number}")
    return number


def _divisions(word: str) -> list[int]:
    """Reads `4`, or `[256:1,512:2,>:4]`, whose first entry also covers the sizes below it."""
    divisions = [0] * OCTAVES
    uncovered = 0  # the first octave above those that are named so far
    for entry in word.strip("[]").split(","):
        size, _, count = entry.rpartition(":")
        if size in (">", ""):
            octaves = range(uncovered, OCTAVES)
        else:
            octave = min(max(_power_of_two(size).bit_length(), 1), OCTAVES) - 1
            octaves = range(octave if uncovered else 0, octave + 1)
            uncovered = octave + 1
        for octave in octaves:
            divisions[octave] = _power_of_two(count)
    return divisions


def _divisions_text(divisions: tuple[int, ...]) -> str:
    if len(set(divisions)) <= 1:
        return "".join(map(str, divisions[:1]))
    return "[" + ",".join(f"{1 << octave}:{count}" for octave, count in enumerate(divisions)) + "]"
