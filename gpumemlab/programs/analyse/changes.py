"""A training job's blocks as they would be after a change to its code.

Each change edits the table of blocks. Events are only sort keys here, so a block can be put between two of them.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy
from pandas import DataFrame, Series, concat

from ...model.trace import Trace
from .kinds import ACTIVATIONS, FORWARD, GRADIENTS, OPTIMIZER_TEMPORARIES, STATE, TEMPORARIES, WEIGHTS, backward_passes
from .sources import Source

CHECKPOINTING = "checkpointing"
ACCUMULATION = "gradient-accumulation"
FUSED = "fused-optimizer"

MOMENT = 0.25  # of the time between two events
FEW_ACTIVATIONS_SHARE = 0.02  # of the peak
AUTOCAST_SHARE = 0.6  # of the weights: if more have a copy of half their size in a forward pass, autocast made them
UNIT_OPERATIONS = 3  # a convolution, a norm and an activation make no layer
STATISTICS_SHARE = 0.01  # of a layer's mean block: a smaller one is a norm's statistics, and not the layer's output

Block = Any  # a row of the table, as a named tuple


def changed_traces(source: Source, chosen: Series) -> dict[str, Trace]:
    """The chosen blocks of the job under each change that it does not have yet."""
    if not source.kinds:
        return {}
    blocks = source.classified
    pass_starts = backward_passes(blocks)["first"].to_numpy()
    if not len(pass_starts) and not source.died_in_first_step:  # inference
        return {}

    blocks = _with_failures(blocks[chosen], source)
    blocks["cycle"] = pass_starts.searchsorted(blocks.born, "right")  # how many backward passes began before it
    next_pass_starts = numpy.append(pass_starts, source.end)[blocks.cycle]
    is_saved = (blocks.kind == ACTIVATIONS) & (blocks.died >= next_pass_starts)
    blocks["saved_bytes"] = blocks.bytes.where(is_saved, 0)  # for the backward pass

    edited = {}
    if not blocks.is_checkpointed.any():
        edited[CHECKPOINTING] = _checkpointed(blocks, source)
    step_of_pass = Series(source.steps.searchsorted(pass_starts))
    if step_of_pass.is_unique:  # no step has two backward passes
        edited[ACCUMULATION] = _accumulated(blocks)
    if blocks.is_unfused.any():
        edited[FUSED] = blocks[blocks.kind != OPTIMIZER_TEMPORARIES]
    return {name: as_trace(table, source.trace) for name, table in edited.items() if table is not None}


def _with_failures(blocks: DataFrame, source: Source) -> DataFrame:
    """A failed allocation becomes a short-lived block like the one before it."""
    blocks = blocks.assign(died=blocks.dropped.astype(float))
    # After a shortage, the first step with the optimizer's state stands for the rest of the step that the job died in.
    available = source.snapshot and source.snapshot.room_bytes
    if available and source.peak_bytes + source.trace.failures[-1].size > available:
        blocks.loc[blocks.kind == STATE, "born"] = -1
    tables = [blocks]
    for failure in source.trace.failures:
        previous = blocks[blocks.born < failure.event].tail(1)
        tables.append(previous.assign(bytes=failure.size, born=failure.event - MOMENT, died=failure.event - MOMENT))
    return concat(tables, ignore_index=True)


def _forward(blocks: DataFrame) -> DataFrame:
    return blocks[(blocks.phase == FORWARD) & blocks.recorded]


def _accumulated(blocks: DataFrame) -> DataFrame:
    """The second of two micro-batches: half of the activations, beside all the gradients of the first."""
    shrinks = blocks.kind.isin([ACTIVATIONS, TEMPORARIES]) & ~blocks.index.isin(_autocast_copies(blocks))
    blocks = blocks.assign(bytes=blocks.bytes.mask(shrinks, blocks.bytes // 2))

    gradients = blocks[blocks.kind == GRADIENTS]
    forward_starts = _forward(blocks).groupby("cycle").born.min() - MOMENT
    own_forward = (gradients.cycle - 1).map(forward_starts).fillna(gradients.born)
    next_forward = gradients.cycle.map(forward_starts).fillna(numpy.inf)
    forward_after_next = (gradients.cycle + 1).map(forward_starts).fillna(blocks.died.max())
    # A job that zeroes its gradients after the forward pass would have to do so before the first micro-batch.
    is_replaced = gradients.died < forward_after_next
    zeroed = gradients.died.mask(is_replaced, gradients.died.clip(upper=next_forward - MOMENT))

    sums = gradients.assign(born=own_forward, died=zeroed)
    addends = gradients.assign(died=gradients.born + MOMENT)
    return concat([blocks.drop(gradients.index), sums, addends])


def _autocast_copies(blocks: DataFrame) -> list[int]:
    """The numbers of the half-size copies of weights that autocast makes, which do not shrink with the batch."""
    forward = _forward(blocks)
    weights = blocks[blocks.kind == WEIGHTS]
    weights_of_twice_its_size = (2 * forward.bytes).map(weights.bytes.value_counts())
    earlier_of_its_size = forward.groupby(["cycle", "bytes"]).cumcount()
    copies = forward[earlier_of_its_size < weights_of_twice_its_size]
    copies_in_a_pass = copies.cycle.value_counts().max()
    return list(copies.index) if copies_in_a_pass > AUTOCAST_SHARE * len(weights) else []


def _checkpointed(blocks: DataFrame, source: Source) -> DataFrame | None:
    """Each layer keeps only its output, and makes the rest again when the backward pass reaches it.

    None where no layer is found, so that the saving cannot be told.
    """
    died = blocks.died.copy()
    recomputed = []
    for _, forward in _forward(blocks).groupby("cycle"):
        marked = _with_compiled_paths(forward) if blocks.is_compiled.any() else forward
        layers = list(_layers(list(marked.itertuples()), 0, forward.saved_bytes.sum() / 2))
        needed_at = 0.0
        for layer in reversed(layers):  # as the backward pass meets them
            output = _output(layer)
            dropped = [block for block in layer if block.saved_bytes and block is not output]
            frees_to_come = [block.died for block in dropped if block.died > needed_at]
            if frees_to_come:
                needed_at = min(frees_to_come) - MOMENT
            died[[block.Index for block in dropped]] = layer[-1].born + MOMENT
            recomputed += [block._replace(born=needed_at) for block in dropped]
            if output and dropped and layer is not layers[-1]:
                died[output.Index] = max(output.died, needed_at)

    if not recomputed:  # with no layer to be found, only a job with hardly any activations is known not to gain
        has_few = source.kinds[ACTIVATIONS] < FEW_ACTIVATIONS_SHARE * source.peak_bytes
        return blocks if has_few else None
    again = DataFrame(recomputed)
    was_reached = again.born < blocks.born.max()
    return concat([blocks.assign(died=died), again[was_reached]])


def _output(layer: list[Block]) -> Block | None:
    """The last block of some size that is not freed as soon as the layer ends."""
    smallest = STATISTICS_SHARE * numpy.mean([block.bytes for block in layer])
    lasting = [block for block in layer if block.died > layer[-1].born + 1 and block.bytes >= smallest]
    return lasting[-1] if lasting else None


def _with_compiled_paths(forward: DataFrame) -> DataFrame:
    """Compiled code calls no modules, so its layers are taken to start where the largest size that repeats does."""
    counts = forward.bytes[forward.saved_bytes > 0].value_counts()
    largest_repeated = counts.index[counts > 2].max()
    starts_a_layer = forward.bytes == largest_repeated
    forward = forward.assign(path=[(starts,) for starts in starts_a_layer])
    return forward[forward.born >= forward.born[starts_a_layer].min()]


def _layers(blocks: list[Block], depth: int, most_bytes: float) -> Iterator[list[Block]]:
    """Split a module's blocks into layers: the calls that repeat, or else its smallest composite modules."""

    def is_small(part: list[Block]) -> bool:
        return sum(block.saved_bytes for block in part) <= most_bytes

    def line_of(block: Block) -> tuple[Any, ...]:
        return block.path[depth : depth + 1]

    runs = [list(run) for _, run in groupby(blocks, line_of)]
    calls: list[list[Block]] = []
    for run in runs:
        if line_of(run[0]) == line_of(blocks[0]):
            calls.append([])
        calls[-1] += run
    is_composite = any(len(block.path) > depth + 1 for block in blocks)
    if len(calls) > 1 and (is_composite or not is_small(blocks)):
        for call in calls:
            inner = list(_layers(call, depth, most_bytes))
            if is_small(call) and not _any_repeats(inner):
                yield call
            else:  # a stage, with layers of its own
                yield from inner
    elif is_composite:
        inner = [layer for run in runs for layer in _layers(run, depth + 1, most_bytes)]
        if not inner and is_small(blocks):
            yield blocks
        yield from inner


def _any_repeats(layers: list[list[Block]]) -> bool:
    starts = [layer[0].path for layer in layers if len({block.path for block in layer}) > UNIT_OPERATIONS]
    return len(set(starts)) < len(starts)


def as_trace(blocks: DataFrame, original: Trace) -> Trace:
    """The trace of a table of blocks, with the original's calls of empty_cache in their places."""
    requests = list(zip(blocks.bytes, blocks.stream, blocks.pool, strict=True))
    times = numpy.concatenate([blocks.born, blocks.died.clip(lower=blocks.born)])  # allocations, then frees
    order = times.argsort(kind="stable")
    new_event = times[order].searchsorted
    trace = Trace(trims=new_event(original.trims).tolist(), placed=original.placed)
    trace.deleted_pools = {pool: new_event(event) for pool, event in original.deleted_pools.items()}
    for number in order.tolist():
        if number < len(requests):
            size, stream, pool = requests[number]
            trace.allocate(number, size, stream=stream, pool=pool)
        else:
            trace.free(number - len(requests))
    return trace
