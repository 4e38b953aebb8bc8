"""The `gpu` handle: a GPU to try things on by hand."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar, cast

from pydantic import PositiveFloat

from ..model.errors import InputError, OutOfMemory, Skipped, unknown
from ..model.rules import Rules
from ..model.schema import Schema
from ..model.sizes import parse_count
from ..model.trace import Trace
from . import by_hand
from .allocators import ALLOCATORS, allocator_name
from .base import Limit
from .blocks import Block, blocks_to_free, positive_size
from .session import TIMEOUT_SECONDS, Session
from .steps import heap_limit
from .steps.heap_limit import MAX_THREADS
from .targets import Target, resolve

T = TypeVar("T")
HEAP = "heap"  # the allocator of a block that a kernel took
PATIENCE_SECONDS = 15  # a longer wait for the GPU is explained


class _Options(Schema):
    allow_fill: bool
    timeout: PositiveFloat


class GPU:
    """What `gpumemlab.gpu` gives. A size is a number of bytes, or text such as "1.5 GiB"."""

    def __init__(self, target: Target, allow_fill: bool, timeout: float) -> None:
        self.name, self.simulated = target.name, target.simulated
        self.origin = "simulated" if target.simulated else "measured"
        self.allocators = target.allocators()
        self.trace = Trace(device=target.spec)
        self._target = target
        self._session = Session(
            target, allow_fill=allow_fill, timeout=timeout, preload=[by_hand.__name__], progress=self._explain_wait
        )
        self._live: dict[Block, int | None] = {}  # with each one's id in the trace
        self._used_allocators: set[str] = set()
        self._peers: set[int] = set()
        self._is_open = False
        self._began = self._ended = 0.0
        self._explain_at = float("inf")

    def __enter__(self) -> Self:
        if self._began:
            raise InputError("a handle opens once: write `with gpumemlab.gpu() as gpu:` again for a fresh one")
        self._explain_at = time.perf_counter() + PATIENCE_SECONDS
        self._session.__enter__()
        self._is_open, self._began, self._explain_at = True, time.perf_counter(), float("inf")
        try:
            self.total_bytes = self._call(by_hand.total_bytes)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._is_open, self._ended = False, time.perf_counter()
        self._session.__exit__()

    def __repr__(self) -> str:
        return f"<{self.name} ({self.origin}), {'open' if self._is_open else 'not open'}>"

    def allocate(self, size: float | str, allocator: str = "malloc") -> Block:
        """Raises OutOfMemory where the allocator refuses."""
        size, allocator = positive_size(size), allocator_name(allocator)
        try:
            block = Block(self._call(by_hand.allocate, allocator, size), size, allocator)
        except OutOfMemory:
            self.trace.refuse(size, allocator=allocator)
            raise
        self._used_allocators.add(allocator)
        number = len(self.trace.ids)
        self._live[block] = number
        self.trace.allocate(number, size, allocator=allocator)
        return block

    def free(self, blocks: Block | Iterable[Block]) -> None:
        """One block, or several."""
        self._require_open()
        chosen = blocks_to_free(blocks, self._live)
        outside = [(block.allocator, block.address) for block in chosen if block.allocator != HEAP]
        in_heap = [block.address for block in chosen if block.allocator == HEAP]
        self._call(by_hand.free, outside, in_heap)
        for block in chosen:
            number = self._live.pop(block)
            if number is not None:
                self.trace.free(number)

    def free_memory(self, allocator: str = "malloc", *, on: int | str | None = None) -> int:
        """The free bytes that the driver reports: the host's for `pinned`. `on` is one of `ordinals`."""
        allocator = allocator_name(allocator)
        gpu = self._target if on is None else self._sibling(on)
        if gpu.ordinal == self._target.ordinal:
            return self._call(by_hand.free_memory, allocator)
        self._require_open()
        if gpu.ordinal not in self._peers:
            self._session.take_turn(gpu)
            self._peers.add(gpu.ordinal)
        return self._call(by_hand.free_memory_on, gpu, allocator)

    @property
    def ordinals(self) -> list[int]:
        """The N of cuda:N for each GPU of the machine, this one first."""
        own = self._target.ordinal
        return [own, *(gpu.ordinal for gpu in self._target.siblings() if gpu.ordinal != own)]

    def trim(self) -> None:
        """Make the pools give back what they have cached."""
        self._call(by_hand.trim, self._used_allocators)
        self.trace.trims.append(len(self.trace))

    def require_fill(self) -> None:
        """Raise Skipped where filling the GPU could harm someone: ask before a loop that would."""
        self._call(by_hand.require_fill)

    def limit(self, name: str) -> int:
        """The "heap" limit, or the "stack" limit of each thread."""
        return self._call(by_hand.limit, _limit_name(name))

    def set_limit(self, name: str, size: float | str) -> int:
        """Returns the limit as the driver rounded it. The first malloc in a kernel freezes the heap's."""
        return self._call(by_hand.set_limit, _limit_name(name), positive_size(size))

    def launch(self) -> None:
        """Run an empty kernel."""
        self._call(by_hand.launch)

    def malloc_in_kernel(self, size: float | str, threads: int | str = 1) -> list[Block]:
        """Each thread calls malloc once. Returns the blocks of those that got one."""
        size = positive_size(size)
        blocks = [Block(address, size, HEAP) for address in self._call(by_hand.malloc, _threads(threads), size)]
        self._live |= dict.fromkeys(blocks)
        return blocks

    def largest_block(self, allocator: str = "malloc") -> int:
        """The largest request that would succeed now, to the byte. It trims the pools first."""
        allocator = allocator_name(allocator)
        if not ALLOCATORS[allocator].may_fill:
            raise Skipped(f"taking all the {allocator} memory there is could stall the machine")
        self.trim()
        return self._call(by_hand.largest_block, allocator)

    def rules(self, allocator: str = "malloc") -> Rules:
        """The allocator's granule, page and other rules, measured in a process of their own."""
        allocator = allocator_name(allocator)
        self._start_step()
        return self._session.fresh(by_hand.rules, allocator)

    def least_heap(self, size: float | str, threads: int | str = 1) -> int:
        """The least heap limit at which each thread gets its block, tried in processes of their own."""
        size, threads = positive_size(size), _threads(threads)
        self._start_step()
        self._session.prepare(heap_limit.PROCESSES)
        survey = heap_limit.measure_heap(self._session, threads, size)
        if not survey.least:
            raise Skipped(survey.skipped["least limit"])
        return survey.least.limit

    def save(
        self,
        out: str | Path = "results",
        *,
        findings: Mapping[str, Any] | None = None,
        tables: Mapping[str, Any] | None = None,
        summary: str | Iterable[str] = (),
        figures: Mapping[str, Any] | None = None,
        parameters: Mapping[str, Any] | None = None,
        name: str | None = None,
    ) -> Path:
        """Store a result in a new folder under `out`, inside the block or after it.

        `tables` are DataFrames or lists of rows, and `figures` are matplotlib figures or axes, each by name.
        `name` is the experiment's, and defaults to the notebook's.
        """
        from .own_result import OwnResult

        if not self._began:
            self._require_open()
        seconds = (self._ended or time.perf_counter()) - self._began
        result = OwnResult(name, findings, tables, summary, figures, parameters)
        return result.save(out, self._target, self._session.versions, seconds)

    def _call(self, function: Callable[..., T], *arguments: Any) -> T:
        self._start_step()
        return self._session.kept(function, *arguments)

    def _start_step(self) -> None:
        """Each step has its own deadline, so a person may think between two for as long as they like."""
        self._require_open()
        self._session.restart_clock()

    def _require_open(self) -> None:
        if self._is_open:
            return
        if self._ended:
            raise InputError("this handle's `with` block has ended and its memory is freed: move the call into it")
        raise InputError("the handle is not open: write `with gpumemlab.gpu() as gpu:` and use it in that block")

    def _sibling(self, ordinal: int | str) -> Target:
        gpus = {f"cuda:{gpu.ordinal}": gpu for gpu in self._target.siblings()}
        name = "cuda:" + str(ordinal).strip().lower().removeprefix("cuda:")
        if name not in gpus:
            raise InputError(f"there is no GPU {ordinal!r}: choose from {', '.join(gpus)}")
        return gpus[name]

    def _explain_wait(self, share: float, text: str) -> None:
        if time.perf_counter() > self._explain_at:
            print(f"gpumemlab is {text}, such as another notebook's open `with` block.", file=sys.stderr)
            self._explain_at = float("inf")


def gpu(device: object = "auto", *, allow_fill: bool = False, timeout: float = TIMEOUT_SECONDS) -> GPU:
    """A GPU in a fresh worker process, for a `with` block whose end frees everything.

    allow_fill: fill the GPU even if it is shared or drives a display
    timeout: seconds for each call
    """
    options = _Options.parse({"allow_fill": allow_fill, "timeout": timeout})
    return GPU(resolve(device), options.allow_fill, options.timeout)


def _threads(value: object) -> int:
    count = parse_count(value)
    if not 1 <= count <= MAX_THREADS:
        raise InputError(f"threads must be from 1 to {MAX_THREADS:,}, not {count:,}")
    return count


def _limit_name(name: object) -> Limit:
    clean = str(name).strip().lower()
    if clean not in ("heap", "stack"):
        raise unknown("limit", name, ["heap", "stack"])
    return cast(Limit, clean)
