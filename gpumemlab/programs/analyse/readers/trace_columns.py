"""A stretch of plain allocations and frees, read by column. That is several times as fast as by row."""

from __future__ import annotations

import re
from collections.abc import Mapping
from itertools import compress
from typing import Any

from ....model.sizes import MAX_BYTES
from ....model.trace import MAX_EVENTS, Trace
from .trace_cells import ALLOC, FREE, LABELS, OPS, Header, read_gpu

_ALLOCATES = {name: op == ALLOC for name, op in OPS.items() if op in (ALLOC, FREE)}


def add_plain_rows(text: str, header: Header, by_gpu: Mapping[int | str, Trace]) -> bool:
    """Adds all the lines, or else none: whatever is unusual or wrong is left to the row reader."""
    columns = _columns(text, header)
    if not columns or not re.fullmatch("[0-9 ]*", "".join(columns["size"])):
        return False
    try:
        allocates = list(map(_ALLOCATES.__getitem__, columns["op"]))
        sizes = list(map(int, compress(columns["size"], allocates)))
        (gpu,) = set(map(read_gpu, set(columns.get("gpu", ["0"]))))
    except (KeyError, ValueError):
        return False
    trace = by_gpu[gpu]
    if min(sizes, default=1) == 0 or max(sizes, default=1) > MAX_BYTES or len(trace) + len(allocates) > MAX_EVENTS:
        return False
    names = list(map(str.strip, columns["id"]))
    blocks = _numbered(trace, allocates, names)
    if blocks is None:
        return False

    trace.blocks.fromlist(blocks)
    trace.allocates.extend(allocates)
    trace.ids.extend(compress(names, allocates))
    trace.sizes.fromlist(sizes)
    _add_labels(trace, columns, allocates)
    return True


def _add_labels(trace: Trace, columns: dict[str, list[str]], allocates: list[bool]) -> None:
    destinations: list[list[Any]] = [trace.where, trace.allocators, trace.streams, trace.pools]
    for (name, read), destination in zip(LABELS.items(), destinations, strict=True):
        if name in columns:
            destination.extend(map(read, compress(columns[name], allocates)))
        else:
            destination.extend([read("")] * allocates.count(True))


def _columns(text: str, header: Header) -> dict[str, list[str]]:
    """Empty unless the lines are whole and unquoted. One with too few or too many cells moves the ops out of place."""
    width = len(header.names)
    *cells, after_last_line = text.replace("\n", header.separator).split(header.separator)
    if '"' in text or after_last_line or len(cells) != width * text.count("\n"):
        return {}
    return {name: cells[place::width] for place, name in enumerate(header.names)}


def _numbered(trace: Trace, allocates: list[bool], names: list[str]) -> list[int] | None:
    """Each event's block. If an id is missing, taken or unknown, the trace is left as it was."""
    live, blocks, next_block = trace.unfreed, [], len(trace.ids)
    for is_allocation, name in zip(allocates, names, strict=True):
        if not name or (name in live) == is_allocation:
            break
        if is_allocation:
            live[name] = next_block
            blocks.append(next_block)
            next_block += 1
        else:
            blocks.append(live.pop(name))
    else:
        return blocks
    for event in reversed(range(len(blocks))):
        if allocates[event]:
            del live[names[event]]
        else:
            live[names[event]] = blocks[event]
    return None
