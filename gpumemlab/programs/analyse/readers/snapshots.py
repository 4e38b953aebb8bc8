"""PyTorch memory snapshots: what was asked for, what PyTorch did with it, and under which settings."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ....model.errors import InputError
from ....model.pool.segments import Segment
from ....model.pytorch import with_pytorch
from ....model.replay import Replay, replay
from ....model.rules import Rules
from ....model.settings import OCTAVES, Settings
from ....model.sizes import MiB, format_size
from ....model.trace import Trace
from .frames import Frame
from .histories import History
from .pickles import load_pickle

TIE_EVENTS = 3000  # how much of a history is replayed to tell which tie rule made it


@dataclass(repr=False)
class Snapshot:
    trace: Trace
    recorded: Replay
    stated_settings: Settings
    gpu: int = 0
    earlier: int = 0  # how many of the trace's first blocks were allocated before the history starts
    layout: list[Segment] = field(default_factory=list)  # the pool at that moment
    forced_trims: list[int] = field(default_factory=list)  # events at which a full card made PyTorch release cache
    room_bytes: int | None = None  # the pool and the free memory together, at the last refusal
    notes: list[str] = field(default_factory=list)  # what it cannot show
    stacks: list[Sequence[Frame]] = field(default_factory=list)  # the distinct ones, innermost frame first
    stack_of: list[int] = field(default_factory=list)  # for each block, its place in `stacks`

    @property
    def has_history(self) -> bool:
        return len(self.trace) > self.earlier or bool(self.trace.failures)

    @property
    def earlier_bytes(self) -> int:
        return sum(self.trace.sizes[: self.earlier])

    @property
    def starts_mid_run(self) -> bool:
        """A few bytes from before the history only show that CUDA was started first."""
        return self.earlier_bytes >= MiB

    @cached_property
    def settings(self) -> Settings:
        """A snapshot does not name its release of PyTorch, so the tie rule is told from the blocks that it reused."""
        newer = replace(self.stated_settings, ties_by_age=True)
        if self.layout or newer.expandable_segments:
            return self.stated_settings
        start = self.trace.first(min([TIE_EVENTS, *self.trace.trims, *self.forced_trims]))
        reuse = _reuse(self.recorded, len(start.sizes))

        def explains(settings: Settings) -> bool:
            return _reuse(replay(start, {}, "torch", settings=settings), len(start.sizes)) == reuse

        return newer if explains(newer) and not explains(self.stated_settings) else self.stated_settings

    def replayed(self, allocators: Mapping[str, Rules] | None = None) -> Replay:
        """The model under the conditions of the recording, to hold against `recorded`."""
        as_run = replace(self.trace, failures=[], trims=sorted(self.trace.trims + self.forced_trims))
        return replay(as_run, allocators or {}, "torch", settings=self.settings, layout=self.layout)

    def __repr__(self) -> str:
        return f"<Snapshot of {len(self.trace):,} events on cuda:{self.gpu}>"


def _reuse(played: Replay, blocks: int) -> list[int]:
    """For each block, the first block that had its address: a placement that is free of the addresses themselves."""
    first: dict[int, int] = {}
    return [first.setdefault(address, block) for block, address in enumerate(played.addresses[:blocks])]


def parse_snapshots(data: Any, source: str = "this") -> list[Snapshot]:
    """One for each GPU that has anything."""
    first = parse_snapshot(data, None, source)
    if not first.notes or "covers" not in first.notes[0]:
        return [first]
    data = {"segments": data} if isinstance(data, list) else data
    gpus = {segment.get("device", 0) for segment in data["segments"]}
    gpus |= {gpu for gpu, entries in enumerate(data.get("device_traces") or []) if entries}
    return [parse_snapshot(data, gpu, source) for gpu in sorted(gpus)]


def read_snapshots(path: Path) -> list[Snapshot]:
    return parse_snapshots(load_pickle(path), str(path))


def read_snapshot(path: Path, gpu: int | None = None) -> Snapshot:
    return parse_snapshot(load_pickle(path), gpu, str(path))


def parse_snapshot(data: Any, gpu: int | None = None, source: str = "this") -> Snapshot:
    """From what `torch.cuda.memory._snapshot()` or `torch.cuda.memory_snapshot()` returns.

    Without `gpu`, it is the one that refused a request, or else the one with the highest peak.
    """
    try:
        return _parse({"segments": data} if isinstance(data, list) else data, gpu)
    except InputError as error:
        raise InputError(f"{source} is not a usable PyTorch snapshot: {error}") from None
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        detail = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        raise InputError(f"{source} is not a readable PyTorch snapshot: {detail:.200}") from None


def _parse(data: Mapping[str, Any], gpu: int | None) -> Snapshot:
    entries = dict(enumerate(data.get("device_traces") or []))
    gpus = {segment.get("device", 0) for segment in data["segments"]} | {n for n in entries if entries[n]}
    if not gpus:
        raise InputError("it holds no segments and no history (backend:cudaMallocAsync records neither)")
    if gpu is not None and gpu not in gpus:
        raise InputError(f"it has nothing on cuda:{gpu}, only on {', '.join(f'cuda:{n}' for n in sorted(gpus))}")
    found = [_one_gpu(data, n, entries.get(n, [])) for n in (sorted(gpus) if gpu is None else [gpu])]
    chosen = found[0]
    if len(found) > 1:
        chosen = max(found, key=lambda snapshot: (bool(snapshot.trace.failures), snapshot.recorded.peak_bytes))
        reason = "refused a request" if chosen.trace.failures else "has the highest peak"
        chosen.notes.insert(0, f"The snapshot covers {len(found)} GPUs; this is cuda:{chosen.gpu}, which {reason}.")
    if not chosen.trace and not chosen.trace.failures and not chosen.layout:
        raise InputError("it holds no allocations")
    return chosen


def _one_gpu(data: Mapping[str, Any], gpu: int, entries: list[dict[str, Any]]) -> Snapshot:
    segments = [segment for segment in data["segments"] if segment.get("device", 0) == gpu]
    history = History(segments, entries)
    settings = _settings(data.get("allocator_settings") or {}, history.expandable)
    rules = with_pytorch({}, settings)["torch"]
    history.read(rules)
    history.trace.steps = _steps(data.get("external_annotations") or [], gpu, history)
    snapshot = Snapshot(
        history.trace,
        history.recorded,
        settings,
        gpu,
        history.earlier,
        history.layout,
        history.forced_trims,
        history.room_bytes,
    )
    numbers: dict[tuple[int, ...], int] = {}
    for stack in history.stacks:
        snapshot.stack_of.append(numbers.setdefault(tuple(map(id, stack)), len(numbers)))
        if len(numbers) > len(snapshot.stacks):
            snapshot.stacks.append(stack)
    snapshot.notes = _notes(snapshot, history)
    return snapshot


def _settings(stated: Mapping[str, Any], expandable: bool) -> Settings:
    """The separate fields say what was in force. The text is only what was last set, but it has the rarer settings."""
    text = stated.get("PYTORCH_CUDA_ALLOC_CONF") or stated.get("PYTORCH_ALLOC_CONF") or ""
    settings = Settings()
    for item in Settings.items(text):
        try:
            settings = Settings.parse(f"{settings.text},{item}")
        except InputError:  # PyTorch took it, so it is from a release that we do not know
            settings = replace(settings, others=(*settings.others, item))
    if "max_split_size" in stated:
        split = stated["max_split_size"]
        settings = replace(settings, max_split_size_mb=split // MiB if 0 < split < 1 << 60 else None)
    if stated.get("roundup_power2_divisions"):
        divisions = tuple(int(count) for count in stated["roundup_power2_divisions"].values())[:OCTAVES]
        settings = replace(settings, roundup_power2_divisions=divisions if max(divisions) > 1 else ())
    return replace(settings, backend="native", expandable_segments=expandable)


def _steps(annotations: list[dict[str, Any]], gpu: int, history: History) -> list[int]:
    """The events at which optimizer steps ended."""
    ends = [
        note["time_us"]
        for note in annotations
        if note.get("stage") == "END" and note["name"].startswith("Optimizer.step") and note.get("device", gpu) == gpu
    ]
    if not ends or not history.events or "time_us" not in history.events[0]:
        return []
    placed = (bisect_right(history.events, end, key=lambda entry: entry["time_us"]) for end in sorted(ends))
    return [history.earlier + event for event in placed if event]


def _notes(snapshot: Snapshot, history: History) -> list[str]:
    notes = []
    if not snapshot.has_history:
        notes.append(
            "The snapshot has no history, so it shows one moment and the job's peak may be far higher: "
            "call torch.cuda.memory._record_memory_history() before the job starts."
        )
    elif snapshot.starts_mid_run:
        notes.append(
            f"The history starts mid-run, with {format_size(snapshot.earlier_bytes)} in use: "
            "what came before may have needed more."
        )
    if history.retried:
        notes.append(
            f"Refused requests that the same call at once replaced with smaller ones ({history.retried:,}), "
            "as cuDNN does with work areas, are left out."
        )
    if snapshot.forced_trims and not snapshot.trace.died:
        notes.append("The card was full while this was recorded, which held the recorded peak down.")
    return notes
