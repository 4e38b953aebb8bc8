"""PyTorch memory snapshots: what was asked for, what PyTorch did with it, and under which settings."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from ....model.errors import InputError
from ....model.pytorch import OCTAVES, VARIABLE, Settings, with_pytorch
from ....model.reading import paused_collector
from ....model.replay import Replay, replay
from ....model.rules import Rules
from ....model.sizes import MAX_BYTES, MiB
from ....model.trace import AccountRow
from .histories import Entry, History, by_address

ACCOUNT_KEY = "gpumemlab_account"  # what `trace` adds to a snapshot: the measured account of each GPU
TIE_EVENTS = 3000  # how much of a history is replayed to tell which tie rule made it


class Snapshot(History):
    """One GPU of a snapshot."""

    def __init__(self, data: Mapping[str, Any], gpu: int, entries: list[Entry]) -> None:
        segments = [segment for segment in data["segments"] if segment.get("device", 0) == gpu]
        segments.sort(key=by_address)
        expandable = any(segment.get("is_expandable") for segment in segments) or any(
            entry["action"] == "segment_map" for entry in entries
        )
        step_ends = [
            note["time_us"]
            for note in data.get("external_annotations") or []
            if note.get("stage") == "END" and note["name"].startswith("Optimizer.step")
            if note.get("device", gpu) == gpu
        ]
        self.gpu = gpu
        self._stated_settings = _settings(data.get("allocator_settings") or {}, expandable)
        super().__init__(segments, entries, with_pytorch({}, self._stated_settings)["torch"], step_ends)
        for cause, size, where in data.get(ACCOUNT_KEY, {}).get(gpu, []):
            self.trace.account.append(AccountRow(str(cause), int(size), str(where)))

    @property
    def has_history(self) -> bool:
        return len(self.trace) > self.earlier or bool(self.trace.failures)

    @property
    def starts_mid_run(self) -> bool:
        """A few bytes from before the history only show that CUDA was started first."""
        return sum(self.trace.sizes[: self.earlier]) >= MiB

    @cached_property
    def settings(self) -> Settings:
        """A snapshot does not name its release of PyTorch, so the tie rule is told from the blocks that it reused."""
        stated = self._stated_settings
        if self.first_segments or stated.expandable_segments:
            return stated
        trace = self.trace
        events = min([TIE_EVENTS, *trace.trims, *self.forced_trims])
        start = replace(trace, blocks=trace.blocks[:events], allocates=trace.allocates[:events], failures=[])
        blocks = sum(start.allocates)

        def explains(settings: Settings) -> bool:
            played = replay(start, with_pytorch({}, settings), "torch")
            return _reuse(played.addresses[:blocks]) == _reuse(self.recorded.addresses[:blocks])

        newer = replace(stated, ties_by_age=True)
        return newer if explains(newer) and not explains(stated) else stated

    def replayed(self, allocators: Mapping[str, Rules]) -> Replay:
        """The replay under the conditions of the recording, to hold against `recorded`."""
        as_run = replace(self.trace, failures=[], trims=self.trace.trims + self.forced_trims)
        return replay(as_run, with_pytorch(allocators, self.settings), "torch", first_segments=self.first_segments)


@paused_collector()
def parse_snapshots(data: Any, source: str = "this") -> list[Snapshot]:
    """One for each GPU that has anything, from `torch.cuda.memory._snapshot()` or `torch.cuda.memory_snapshot()`."""
    if isinstance(data, list):
        data = {"segments": data}
    try:
        entries = dict(enumerate(data.get("device_traces") or []))
        gpus = {*entries, *data.get(ACCOUNT_KEY, {}), *(segment.get("device", 0) for segment in data["segments"])}
        every = [Snapshot(data, gpu, entries.get(gpu, [])) for gpu in sorted(gpus)]
        found = [each for each in every if not each.trace.is_empty or each.first_segments]
        if not found:
            raise InputError("it holds no allocations (backend:cudaMallocAsync records none)")
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        detail = str(error)
        if not isinstance(error, InputError):
            detail = f"it is not laid out as torch.cuda.memory._snapshot() is ({type(error).__name__}: {error})"
        raise InputError(f"{source} is not a usable PyTorch snapshot: {detail:.200}") from None
    return found


def _reuse(addresses: Sequence[int]) -> list[int]:
    """For each block, the first block that had its address: a placement that is free of the addresses themselves."""
    first: dict[int, int] = {}
    return [first.setdefault(address, block) for block, address in enumerate(addresses)]


def _settings(stated: Mapping[str, Any], expandable: bool) -> Settings:
    """The separate fields say what was in force. The text is only what was last set, but it has the rarer settings."""
    text = stated.get(VARIABLE) or stated.get("PYTORCH_ALLOC_CONF") or ""
    try:
        settings = Settings.parse(text)
    except InputError:  # PyTorch took it, so it is from a release that we do not know
        settings = Settings(others=(text,))
    if "max_split_size" in stated:
        split = stated["max_split_size"]
        settings = replace(settings, max_split_size_mb=split // MiB if 0 < split < MAX_BYTES else None)
    if stated.get("roundup_power2_divisions"):
        divisions = tuple(map(int, stated["roundup_power2_divisions"].values()))[:OCTAVES]
        settings = replace(settings, roundup_power2_divisions=divisions if max(divisions) > 1 else ())
    return replace(settings, backend="native", expandable_segments=expandable)
