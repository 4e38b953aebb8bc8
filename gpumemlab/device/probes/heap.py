"""The device heap: its rules, from the addresses that malloc gives in a kernel, and the minimum limit for a launch.

The first malloc freezes the limit, so each trial of one takes a fresh process.
"""

from __future__ import annotations

from bisect import insort
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import groupby, pairwise

from ...model.errors import OutOfMemory, Skipped
from ...model.heap import HeapRules
from ...model.search import largest
from ...model.sizes import format_size
from ..handle import GPU, MAX_THREADS
from ..workers import Session

PROCESSES = 4  # the survey, the guess, its neighbour, and one for the heap's overhead
RUN_BLOCKS = 200  # enough to cross several chunks


@dataclass(frozen=True, order=True)
class Trial:
    limit: int
    failed: int  # threads
    cost: int | None  # None beside another process: a cost that is paid once cannot be read twice
    module_bytes: int


@dataclass
class HeapSurvey:
    default: Trial
    minimum_bytes: int
    step_bytes: int
    trials: list[Trial]  # by limit, the default's among them
    capacities: dict[int, int]  # how many blocks of each size the default heap holds
    skipped: dict[str, str] = field(default_factory=dict)
    rules: HeapRules | None = None
    least: Trial | None = None


def measure_heap(session: Session, threads: int, size: int, block_sizes: Iterable[int] = (16, 4096)) -> HeapSurvey:
    """Find the heap's rules, and the minimum limit at which `threads` threads each get `size` bytes."""
    session.prepare(PROCESSES)
    survey = session.run(_survey, threads, size, sorted({*block_sizes, size}))
    try:
        survey.least = _minimum_limit(session, survey, threads, size)
    except (Skipped, OutOfMemory) as reason:
        survey.skipped["least limit"] = str(reason)
    if survey.default.cost is None:
        survey.skipped["heap cost"] = f"{session.busy or 'another process uses the GPU'}, which would falsify it"
        survey.rules = None
    elif survey.rules:
        survey.rules = _with_overhead(session, survey.rules, survey.trials)
    return survey


def least_heap(session: Session, size: int, threads: int) -> int:
    survey = measure_heap(session, threads, size)
    if not survey.least:
        raise Skipped(survey.skipped["least limit"])
    return survey.least.limit


def first_use(gpu: GPU) -> tuple[int, int]:
    """Return what loading a module that calls malloc costs, and then what its first malloc costs."""
    module = gpu.run(GPU.launch, calls_malloc=True)
    return module.used_bytes, gpu.run(_addresses, 1, 1, in_order=True).used_bytes


def _addresses(gpu: GPU, size: int, count: int, in_order: bool = False) -> list[int]:
    """Return where up to `count` blocks lie in the empty heap."""
    blocks = gpu.malloc_in_kernel(size, min(count, MAX_THREADS), in_order)
    gpu.free(blocks)
    return sorted(block.address for block in blocks)


def _trial(gpu: GPU, threads: int, size: int, limit: int) -> Trial:
    limit = gpu.set_limit("heap", limit)
    module, cost = first_use(gpu)
    failed = threads - len(gpu.malloc_in_kernel(size, threads))
    return Trial(limit, failed, cost if gpu.alone() else None, module)


def _survey(gpu: GPU, threads: int, size: int, block_sizes: list[int]) -> HeapSurvey:
    limit = gpu.limit("heap")
    minimum = gpu.set_limit("heap", 1)
    step = gpu.set_limit("heap", minimum + 1) - minimum
    default = _trial(gpu, threads, size, limit)
    gpu.free_all()
    capacities = {}
    for done, block in enumerate(block_sizes):
        gpu.progress(done / len(block_sizes) / 2, f"filling the heap with blocks of {format_size(block)}")
        capacities[block] = len(_addresses(gpu, block, limit // block + 1))
    survey = HeapSurvey(default, minimum, step, [default], capacities)
    try:
        survey.rules = _checked(_find_rules(gpu, survey), capacities)
    except Skipped as reason:
        survey.skipped["heap rules"] = str(reason)
    return survey


def _find_rules(gpu: GPU, survey: HeapSurvey) -> HeapRules:
    """Read the sizes of slots, chunks and headers from the distances between blocks."""

    def strides(size: int, count: int = 4) -> list[int]:
        return [after - before for before, after in pairwise(_addresses(gpu, size, count, in_order=True))] or [0]

    smallest_strides = strides(1, RUN_BLOCKS)
    slot = min(smallest_strides)
    slots = 1 + max(len(list(run)) for stride, run in groupby(smallest_strides) if stride == slot)
    chunk = min(strides(slot * slots + 1))
    if not slot or not 2 <= slots < RUN_BLOCKS or chunk < slot * slots:
        raise Skipped("this heap is not made of chunks of equal slots, so the profile cannot describe it")
    payload = largest(lambda size: min(strides(size)) <= slot, guess=slot, limit=slot)
    return HeapRules(
        default_bytes=survey.default.limit,
        minimum_bytes=survey.minimum_bytes,
        step_bytes=survey.step_bytes,
        module_bytes=max(0, survey.default.module_bytes),
        slot_bytes=slot,
        slots_per_chunk=slots,
        chunk_header_bytes=chunk - slot * slots,
        block_header_bytes=slot - payload,
    )


def _checked(rules: HeapRules, capacities: dict[int, int]) -> HeapRules:
    """Return the rules with the slots that the heap keeps for itself, and their worst miss on the capacities."""
    limit = rules.default_bytes
    smallest = min(capacities)
    missing = rules.capacity(limit, smallest) - capacities[smallest]
    if rules.stride(smallest) == rules.slot_bytes and 0 < missing < rules.slots_per_chunk:
        rules = rules.model_copy(update={"reserved_slots": missing})
    misses = [abs(rules.capacity(limit, size) - blocks) / max(blocks, 1) for size, blocks in capacities.items()]
    return rules.model_copy(update={"max_error": round(max(misses), 6)})


def _minimum_limit(session: Session, survey: HeapSurvey, threads: int, size: int) -> Trial:
    """Search for the largest limit that fails. With a right guess, that takes two trials."""

    def is_too_small(limit: int) -> bool:
        if limit < survey.minimum_bytes:
            return True
        trial = survey.default
        if limit != trial.limit:
            session.progress(1 - 1 / (len(survey.trials) + 1), f"trying a heap of {format_size(limit)}")
            trial = session.run(_trial, threads, size, limit)
            insort(survey.trials, trial)
        return trial.failed > 0

    guess = survey.rules.minimum_limit(threads, size) if survey.rules else survey.default.limit
    too_small = largest(is_too_small, guess, step=survey.step_bytes)
    return next(trial for trial in survey.trials if trial.limit > too_small)


def _with_overhead(session: Session, rules: HeapRules, trials: list[Trial]) -> HeapRules:
    """A heap costs its limit and an overhead, in whole pages: keep the largest overhead that fits every trial.

    A limit one step short of whole pages, as the default is, bounds it best.
    """
    if len(trials) < PROCESSES:
        trials = [*trials, session.run(_trial, 1, 1, rules.default_bytes - rules.step_bytes)]
    spare = [trial.cost - trial.limit for trial in trials if trial.cost is not None]
    return rules.model_copy(update={"overhead_bytes": max(0, min(spare))})
