"""A trace played through an allocator's rules."""

from __future__ import annotations

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from .errors import InputError, OutOfMemory
from .pool import UNLIMITED, DeviceMemory, Pool, build_pool
from .pool.segments import Segment
from .pool.spans import Lane, Span
from .pytorch import with_pytorch
from .rules import Rules
from .settings import Settings
from .trace import FailedAllocation, Trace, integers

HOST_ALLOCATOR = "pinned"
FIRST_STRIDE = 0.02
PRECISION = 0.002  # of the least memory


@dataclass(repr=False)
class Replay:
    used: array[int] = field(default_factory=integers)  # for each event: the drop in free memory
    addresses: array[int] = field(default_factory=integers)  # for each block
    block_bytes: array[int] = field(default_factory=integers)  # for each block: the bytes that no other block can have
    segments: array[int] = field(default_factory=integers)  # (event, address, size or 0 on release) triples
    failure: FailedAllocation | None = None  # the first request that did not fit
    rules: dict[str, Rules] = field(default_factory=dict)  # of the GPU's allocators, as the trace names them
    malloc: Rules | None = None  # where a pool draws on it
    peak_between_events: int = 0  # with a request that was refused in the recording

    @property
    def peak_bytes(self) -> int:
        return max(max(self.used, default=0), self.peak_between_events)

    def log_segment(self, address: int, size: int) -> None:
        self.segments.extend((len(self.used), address, size))


def replay(
    trace: Trace,
    allocators: Mapping[str, Rules],
    name: str,
    regions: list[int] | None = None,
    settings: Settings | None = None,
    layout: Sequence[Segment] | None = None,
) -> Replay:
    """`name` is the allocator of the blocks that name none, and `layout` what it holds before the first event.

    After a refusal the card grows by what is missing, so the peak says about how much the trace would need.
    """
    player = _Player(_Script(trace, allocators, name, settings), regions or [UNLIMITED], stretches=True)
    player.restore(layout or ())
    player.play()
    script, played = player.script, player.played
    for key in {key for key, _, _ in script.lanes if not script.on_host(key)}:
        played.rules[key] = script.allocators[key or name]
        if played.rules[key].draws_on_malloc:
            played.malloc = script.allocators["malloc"]
    return played


def runs_in(
    capacity: int, trace: Trace, allocators: Mapping[str, Rules], name: str, settings: Settings | None = None
) -> bool:
    return _Player(_Script(trace, allocators, name, settings), [capacity]).play()


def minimum_memory(trace: Trace, allocators: Mapping[str, Rules], name: str, settings: Settings | None = None) -> int:
    """The size of a card on which the trace runs, within 0.2% of one on which it does not.

    A cache takes what it can get, and gives it back when the card is full. So its peak on an empty card can be
    many times this, and only replays on smaller cards tell.
    """
    script = _Script(trace, allocators, name, settings)
    roomy = _Player(script, [UNLIMITED])
    roomy.play()
    runs = roomy.played.peak_bytes
    if not any(pool.caches for pool in roomy.pools.values()):
        return runs
    fails = script.lower_bound() - 1
    stride = max(1, int(fails * FIRST_STRIDE))  # the answer is usually far nearer to `fails` than to `runs`
    while runs - fails > max(1, runs * PRECISION):
        player = _Player(script, [min(fails + stride, (runs + fails) // 2)])
        # Each replay stands for every size of card that would have given the same answers to its requests.
        if player.play():
            runs = player.played.peak_bytes
        else:
            fails = player.card.least_refused - 1
            stride *= 3
    return runs


@dataclass(frozen=True)
class _Trim:
    event: int


@dataclass(frozen=True)
class _LetGo:
    event: int
    block: int


class _Script:
    """What every replay of one trace with one set of rules has in common."""

    def __init__(self, trace: Trace, allocators: Mapping[str, Rules], name: str, settings: Settings | None) -> None:
        if sum(trace.sizes) >= UNLIMITED // 4:
            raise InputError("the sizes in the trace add up to over the limit of 512 PiB")
        self.trace = trace
        self.allocators = with_pytorch(allocators, settings) if settings else allocators
        self.name = name
        let_go = [_LetGo(event, block) for block, event in trace.free_requested.items()]
        between: list[_LetGo | _Trim | FailedAllocation] = [*let_go, *map(_Trim, trace.trims), *trace.failures]
        self.between_events = sorted(between, key=lambda happening: happening.event)

        self.lanes: dict[tuple[str, int, int], int] = {}  # numbered, by allocator, stream and private pool
        if any(trace.allocators) or any(trace.streams) or any(trace.pools):
            keys = zip(trace.allocators, trace.streams, trace.pools, strict=True)
            self.lane_of_block = [self.lanes.setdefault(key, len(self.lanes)) for key in keys]
        else:
            self.lanes["", 0, 0] = 0
            self.lane_of_block = [0] * len(trace.sizes)

    def on_host(self, allocator: str) -> bool:
        """Pinned blocks take nothing from the GPU, unless they are all that is asked about."""
        return allocator == HOST_ALLOCATOR and self.name != HOST_ALLOCATOR

    def lower_bound(self) -> int:
        """The most that is requested at once on the GPU, by blocks that a full card cannot take back early."""
        trace = self.trace
        blocks = zip(trace.sizes, trace.allocators, strict=True)
        sizes = [0 if allocator and self.on_host(allocator) else size for size, allocator in blocks]
        for block in trace.free_requested:
            sizes[block] = 0
        return trace.peak_with(sizes)


class _Player:
    def __init__(self, script: _Script, regions: list[int], stretches: bool = False) -> None:
        self.script = script
        self.stretches = stretches
        self.card = DeviceMemory(regions, script.trace.placed)
        self.played = Replay()
        self.pools: dict[str, Pool] = {}
        self._lanes = [self._pool(name).lane(stream, pool) for name, stream, pool in script.lanes]
        self._blocks: list[Span | None] = []  # by number; None once freed, and for a request of no bytes
        self._let_go: list[int] = []

    def restore(self, layout: Sequence[Segment]) -> None:
        """The blocks in `layout` are the trace's first."""
        if not layout:
            return
        self.card.stretch(sum(segment.size for segment in layout))
        for _, block in sorted(self._pool("").restore(layout).items()):
            self._blocks.append(block)
            self.played.addresses.append(block.start)
            self.played.block_bytes.append(block.size)
            self.played.used.append(self.card.used)

    def play(self) -> bool:
        """Whether it reached the end: unless the card stretches, it stops at the first refusal."""
        try:
            for happening in self.script.between_events:
                self._play_until(happening.event)
                if isinstance(happening, FailedAllocation):
                    self._try_again(happening)
                elif isinstance(happening, _LetGo):
                    self._let_go.append(happening.block)
                else:
                    for pool in self.pools.values():
                        pool.trim()
            self._play_until(len(self.script.trace))
        except OutOfMemory:
            return False
        return True

    def _play_until(self, end: int) -> None:
        trace, lane_of_block = self.script.trace, self.script.lane_of_block
        sizes, lanes, blocks, card = trace.sizes, self._lanes, self._blocks, self.card
        used, addresses, held = self.played.used, self.played.addresses, self.played.block_bytes
        allocated = len(blocks)
        for number in trace.blocks[len(used) : end]:
            if number < allocated:  # its second mention, so a free
                block = blocks[number]
                if block is not None:
                    blocks[number] = None
                    block.shelf.pool.give(block)
            else:
                allocated += 1
                size = sizes[number]
                lane = lanes[lane_of_block[number]]
                try:
                    block = lane.pool.take(size, lane) if size else None
                except OutOfMemory as error:
                    block = self._overrun(error, trace.request(number, len(used)), lane)
                blocks.append(block)
                addresses.append(0 if block is None else block.start)
                held.append(0 if block is None else block.size)
            used.append(card.used)

    def _try_again(self, request: FailedAllocation) -> None:
        """A request that failed in the recording still needs its room; for how long, nobody knows."""
        if not request.size:
            return
        lane = self._pool(request.allocator).lane(request.stream)
        try:
            block = lane.pool.take(request.size, lane)
        except OutOfMemory as error:
            block = self._overrun(error, request, lane)
        self.played.peak_between_events = max(self.played.peak_between_events, self.card.used)
        lane.pool.give(block)

    def _overrun(self, error: OutOfMemory, request: FailedAllocation, lane: Lane) -> Span:
        """What happens when a pool has found no room."""
        if self._wait_for_streams():
            try:
                return lane.pool.take(request.size, lane)
            except OutOfMemory as again:
                error = again
        if not self.stretches:
            raise error
        self.played.failure = self.played.failure or request
        self.card.stretch(error.requested_bytes)
        return lane.pool.take(request.size, lane)

    def _wait_for_streams(self) -> bool:
        """Free the blocks that were let go; says whether there were any."""
        freed = False
        for number in self._let_go:
            block = self._blocks[number]
            if block is not None:
                self._blocks[number] = None
                block.shelf.pool.give(block)
                freed = True
        self._let_go.clear()
        return freed

    def _pool(self, name: str) -> Pool:
        name = name or self.script.name
        if name in self.pools:
            return self.pools[name]
        if name not in self.script.allocators:
            raise InputError(f"the trace has blocks from {name!r:.60}, for which the profile has no figures")
        if self.script.on_host(name):
            pool = build_pool(self.script.allocators, name, DeviceMemory([UNLIMITED]))
        else:
            pool = build_pool(self.script.allocators, name, self.card)
            pool.segments.watcher = self.played.log_segment
        self.pools[name] = pool
        return pool


# OLD NAMES: these go once nothing uses them.
least_memory = minimum_memory
Replay.held = property(lambda self: self.block_bytes)
Replay.refused = property(lambda self: self.failure)
