"""A training job's blocks as they would be after a change to its code.

Each change edits the table of blocks. Events are only sort keys here, so a block can be put between two of them.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import Any

import numpy
from pandas import DataFrame, Series, concat

from ...model.trace import Trace
from .kinds import ACTIVATIONS, FORWARD, GRADIENTS, OPTIMIZER_TEMPORARIES, STATE, TEMPORARIES, WEIGHTS, backward_passes
from .sources import Source

CHECKPOINTING, ACCUMULATION, FUSED = "checkpointing", "gradient-accumulation", "fused-optimizer"

FEW_ACTIVATIONS_SHARE = 0.02  # of the peak
AUTOCAST_SHARE = 0.6  # of the weights: if more have a copy of half their size in a forward pass, autocast made them
UNIT_OPERATIONS = 3  # a convolution, a norm and an activation make no layer
STATISTICS_SHARE = 0.01  # of a layer's mean block: a smaller one is a norm's statistics, and not the layer's output


def changed_traces(source: Source, chosen: Series) -> dict[str, Trace]:
    """The chosen blocks of the job under each change that it does not have yet."""
    blocks = source.classified
    if blocks is None:
        return {}
    passes = backward_passes(blocks[blocks.recorded])["first"].to_numpy()
    if not len(passes) and (len(source.steps) or not source.trace.died):  # inference
        return {}
    blocks = _with_failures(blocks[chosen], source)
    blocks["cycle"] = passes.searchsorted(blocks.born, "right")
    blocks["saved"] = blocks.died >= numpy.append(passes, source.end)[blocks.cycle]
    blocks["path"] = blocks.stack_number.map(dict(enumerate(stack.modules() for stack in source.stacks)))

    edited = {}
    if not source.calls(r"/utils/checkpoint\.py"):
        share = source.at_peak.bytes[source.at_peak.kind == ACTIVATIONS].sum() / source.usage.peak_bytes
        edited[CHECKPOINTING] = _checkpointed(blocks, source.calls(r"/_inductor/"), share)
    if not Series(source.steps.searchsorted(passes)).duplicated().any():  # no step has two backward passes
        edited[ACCUMULATION] = _accumulated(blocks)
    if source.calls(r":_(multi|single)_tensor_(adam|sgd|adagrad)"):
        edited[FUSED] = blocks[blocks.kind != OPTIMIZER_TEMPORARIES]
    return {name: as_trace(table, source.trace) for name, table in edited.items() if table is not None}


def _with_failures(blocks: DataFrame, source: Source) -> DataFrame:
    """A failed allocation becomes a short-lived block like the one before it."""
    blocks = blocks.assign(born=blocks.born.astype(float), died=blocks.dropped.astype(float))
    # After a shortage, the first step with the optimizer's state stands for the rest of the step that the job died in.
    room = source.snapshot and source.snapshot.room_bytes
    if room and source.usage.peak_bytes + source.trace.failures[-1].size > room:
        blocks.loc[blocks.kind == STATE, "born"] = -1
    failed = [
        blocks[blocks.born < failure.event].tail(1).assign(bytes=failure.size, born=before, died=before + 0.1)
        for failure in source.trace.failures
        for before in [failure.event - 0.3]
    ]
    return concat([blocks, *failed], ignore_index=True)


def _accumulated(blocks: DataFrame) -> DataFrame:
    """The second of two micro-batches: half of the activations, beside all the gradients of the first."""
    forward = blocks[(blocks.phase == FORWARD) & blocks.recorded]
    starts = forward.born.groupby(forward.cycle).min() - 0.5
    halved = blocks.kind.isin([ACTIVATIONS, TEMPORARIES]) & ~blocks.index.isin(_cast_weights(blocks, forward))
    blocks = blocks.assign(bytes=blocks.bytes.mask(halved, blocks.bytes // 2))

    gradients = blocks[blocks.kind == GRADIENTS]
    added = gradients.assign(died=gradients.born + 0.5)
    next_start = gradients.cycle.map(starts).fillna(numpy.inf)
    is_replaced = gradients.died < (gradients.cycle + 1).map(starts).fillna(blocks.died.max())
    kept = gradients.assign(
        born=(gradients.cycle - 1).map(starts).fillna(gradients.born),
        died=gradients.died.mask(is_replaced, gradients.died.clip(upper=next_start - 0.1)),
    )
    return concat([blocks.drop(gradients.index), kept, added])


def _cast_weights(blocks: DataFrame, forward: DataFrame) -> Any:
    """The numbers of the copies of weights that autocast makes, which do not shrink with the batch."""
    weights = blocks.bytes[blocks.kind == WEIGHTS].value_counts()
    copies = forward[forward.groupby(["cycle", "bytes"]).cumcount() < (2 * forward.bytes).map(weights)]
    return copies.index if copies.cycle.value_counts().max() > AUTOCAST_SHARE * weights.sum() else []


def _checkpointed(blocks: DataFrame, compiled: bool, activations_share: float) -> DataFrame | None:
    """Each layer keeps only its output, and makes the rest again when the backward pass reaches it."""
    died, again = blocks.died.copy(), []
    for _, forward in blocks[(blocks.phase == FORWARD) & blocks.recorded].groupby("cycle"):
        forward = forward.assign(saved=forward.bytes * (forward.saved & (forward.kind == ACTIVATIONS)))
        rows = list((_by_largest_size(forward) if compiled else forward).itertuples())
        layers = list(_layers(rows, 0, forward.saved.sum() / 2))
        needed_at = 0.0
        for layer in reversed(layers):
            end = layer[-1].born + 0.5
            smallest = STATISTICS_SHARE * numpy.mean([block.bytes for block in layer])
            output = [block for block in layer if block.died > end + 1 and block.bytes >= smallest][-1:]
            dropped = [block for block in layer if block.saved and block not in output]
            needed_at = min((block.died - 0.5 for block in dropped if block.died > needed_at), default=needed_at)
            died[[block.Index for block in dropped]] = end
            again += [block._replace(born=needed_at) for block in dropped]
            if output and dropped and layer is not layers[-1]:
                died[output[0].Index] = max(output[0].died, needed_at)
    if not again:  # with no layer to be found, only a job with hardly any activations is known not to gain
        return blocks if activations_share < FEW_ACTIVATIONS_SHARE else None
    recomputed = DataFrame(again)
    return concat([blocks.assign(died=died), recomputed[recomputed.born < blocks.born.max()]])


def _by_largest_size(forward: DataFrame) -> DataFrame:
    """Compiled code calls no modules, so its layers are taken to start where the largest size that repeats does."""
    counts = forward.bytes[forward.saved > 0].value_counts()
    is_start = forward.bytes == counts.index[counts > 2].max()
    return forward.assign(path=list(zip(is_start)))[is_start.cummax()]


def _layers(blocks: list[Any], depth: int, most_bytes: float) -> Iterator[list[Any]]:
    """Split a module's blocks into layers: the calls that repeat, or else its smallest composite modules."""

    def is_small(part: list[Any]) -> bool:
        return sum(block.saved for block in part) <= most_bytes

    runs = [(line, list(run)) for line, run in groupby(blocks, lambda block: block.path[depth : depth + 1])]
    repeats = [number for number, (line, _) in enumerate(runs) if line == runs[0][0]]
    is_composite = any(len(block.path) > depth + 1 for block in blocks)
    if len(repeats) > 1 and (is_composite or not is_small(blocks)):
        for start, end in pairwise([*repeats, len(runs)]):
            call = [block for _, run in runs[start:end] for block in run]
            inner = list(_layers(call, depth, most_bytes))
            starts = [layer[0].path for layer in inner if len({block.path for block in layer}) > UNIT_OPERATIONS]
            is_a_stage = len(set(starts)) < len(starts)  # which repeats layers of its own
            yield from [call] if is_small(call) and not is_a_stage else inner
    elif is_composite:
        inner = [layer for _, run in runs for layer in _layers(run, depth + 1, most_bytes)]
        yield from [blocks] if not inner and is_small(blocks) else inner


def as_trace(blocks: DataFrame, original: Trace) -> Trace:
    rows = list(zip(blocks.bytes, blocks.stream, blocks.pool, strict=True))
    times = numpy.concatenate([blocks.born, blocks.died.clip(blocks.born)])
    order = times.argsort(kind="stable")
    trace = Trace(trims=times[order].searchsorted(original.trims).tolist(), placed=original.placed)
    trace.deleted_pools = {pool: times[order].searchsorted(event) for pool, event in original.deleted_pools.items()}
    for number in order.tolist():
        if number < len(rows):
            size, stream, pool = rows[number]
            trace.allocate(number, size, stream=stream, pool=pool)
        else:
            trace.free(number - len(rows))
    return trace
