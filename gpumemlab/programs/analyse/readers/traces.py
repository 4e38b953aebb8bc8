"""Traces as CSV files, in our own columns or RMM's."""

from __future__ import annotations

import csv
import io
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cache, lru_cache
from pathlib import Path

from ....model.errors import InputError
from ....model.reading import decode, open_bytes, read_text
from ....model.sizes import GiB, KiB
from ....model.trace import Trace
from ....results.files import csv_bytes, write_file
from .pickles import is_pickle
from .snapshots import read_snapshots
from .trace_cells import ALLOC, FREE, OUR_COLUMNS, REFUSED, STEP, TRIM, find_header
from .trace_columns import add_plain_rows
from .trace_rows import RowReader

MAX_CSV_BYTES = 2 * GiB
HEAD_BYTES = 64 * KiB
STRETCH = 8192  # characters


@dataclass
class TraceFile:
    by_gpu: dict[int | str, Trace]
    may_be_cut: bool = False  # it ends in the middle of a line, where a cut would not show


def is_trace(path: Path) -> bool:
    """Whether a file holds allocations, as a snapshot or a CSV does, rather than a log of messages."""
    if is_pickle(path):
        return True
    with open_bytes(path, MAX_CSV_BYTES) as file:
        head = decode(file.read(HEAD_BYTES))
    return find_header(io.StringIO(head, newline=None)) is not None


def read_trace(path: str | Path, gpu: int | None = None) -> Trace:
    """The allocations and frees in a PyTorch snapshot or a CSV file: those of `gpu`, or of the fullest GPU."""
    path = Path(path).expanduser()
    by_gpu = {each.gpu: each.trace for each in read_snapshots(path)} if is_pickle(path) else read_traces(path).by_gpu
    if gpu is None:
        return max(by_gpu.values(), key=lambda trace: trace.peak_with(trace.sizes))
    if gpu not in by_gpu:
        raise InputError(f"{path} has nothing on GPU {gpu}, only on {', '.join(map(str, by_gpu))}")
    return by_gpu[gpu]


def read_traces(path: Path) -> TraceFile:
    return parse_traces(read_text(path, MAX_CSV_BYTES), str(path))


def parse_traces(text: str, name: str) -> TraceFile:
    lines = io.StringIO(text, newline=None)
    header = find_header(lines)
    if not header:
        raise InputError(f"{name} is no PyTorch snapshot, and has no header with the columns op, id and size")
    unfinished = not text.endswith(("\n", "\r"))
    try:
        reader = RowReader(header)
        last_row = _read_lines(lines, reader)
        may_be_cut = unfinished and reader.may_be_cut(last_row)
    except (InputError, csv.Error) as error:
        number = lines.getvalue().count("\n", 0, lines.tell() - 1) + 1
        hint = " (is the file cut off?)" if unfinished and not lines.read(1) else ""
        raise InputError(f"{name}, line {number}: {error}{hint}") from None
    by_gpu = {gpu: trace for gpu, trace in reader.by_gpu.items() if trace or trace.failures}
    if not by_gpu:
        raise InputError(f"{name} has no events after its header on line {header.line}")
    return TraceFile(by_gpu, may_be_cut)


def _read_lines(lines: io.StringIO, reader: RowReader) -> list[str]:
    """Each stretch by column if it can be, and else by row. Returns the last row that was read as one."""
    rows = csv.reader(lines, delimiter=reader.header.separator, skipinitialspace=True)
    row: list[str] = []
    while True:
        start = lines.tell()
        stretch = lines.read(STRETCH) + lines.readline()
        if not stretch:
            return row
        if not add_plain_rows(stretch, reader.header, reader.by_gpu):
            lines.seek(start)
            while lines.tell() < start + len(stretch):
                row = next(rows)
                reader.add(row)


def write_trace(path: Path, trace: Trace, **after_event: Iterable[object]) -> None:
    """Each keyword is a further column, with a value for each event."""
    labels = _labels_in_use([trace])
    lines = _event_lines(trace, labels)
    for values in after_event.values():
        lines = [f"{line},{_cell(value)}" for line, value in zip(lines, values, strict=True)]
    columns = [*OUR_COLUMNS, *labels, *after_event]
    write_file(path, "\n".join([_line(*columns), *_with_other_rows(lines, trace, columns), ""]))


def write_traces(path: Path, by_gpu: Mapping[int, Trace]) -> None:
    """One GPU after another."""
    labels = _labels_in_use(list(by_gpu.values()))
    columns = [*OUR_COLUMNS, *labels]
    parts = [_line(*columns, "gpu") + "\n"]
    for gpu, trace in by_gpu.items():
        lines = _with_other_rows(_event_lines(trace, labels), trace, columns)
        parts.append(f",{gpu}\n".join([*lines, ""]))
    write_file(path, "".join(parts))


def _block_columns(trace: Trace) -> dict[str, Sequence[object]]:
    return {
        "stream": trace.streams,
        "private_pool": trace.pools,
        "allocator": trace.allocators,
        "where": trace.where,
        "free": [None] * len(trace.ids),  # only a refusal has it
    }


def _between_events(trace: Trace) -> dict[int, list[dict[str, object]]]:
    """The rows that are no events, by how many events came before them."""
    rows: dict[int, list[dict[str, object]]] = defaultdict(list)
    for event in trace.steps:
        rows[event].append({"op": STEP})
    for event in trace.trims:
        rows[event].append({"op": TRIM})
    for refusal in trace.failures:
        rows[refusal.event].append({"op": REFUSED, "free": refusal.free_bytes, **asdict(refusal)})
    return rows


def _labels_in_use(traces: list[Trace]) -> list[str]:
    """The optional columns that say something."""
    in_use = set()
    for trace in traces:
        in_use |= {name for name, column in _block_columns(trace).items() if any(column)}
        for rows in _between_events(trace).values():
            in_use |= {name for row in rows for name in row if row[name]}
    return [name for name in _block_columns(Trace()) if name in in_use]


def _event_lines(trace: Trace, labels: list[str]) -> list[str]:
    """Many blocks share their size and labels, so each such ending is made into text once."""
    columns, ending = _block_columns(trace), cache(_line)
    blanks = "," * len(labels)
    ids, sizes = list(map(_cell, trace.ids)), trace.sizes
    endings = list(map(ending, sizes, *(columns[name] for name in labels)))
    return [
        f"{ALLOC},{ids[block]},{endings[block]}" if allocates else f"{FREE},{ids[block]},{sizes[block]}{blanks}"
        for allocates, block in trace.events()
    ]


def _with_other_rows(event_lines: list[str], trace: Trace, columns: list[str]) -> list[str]:
    lines, done = [], 0
    for event, rows in sorted(_between_events(trace).items()):
        lines += event_lines[done:event]
        lines += [_line(*map(row.get, columns)) for row in rows]
        done = event
    return lines + event_lines[done:]


def _line(*values: object) -> str:
    return ",".join(map(_cell, values))


def _cell(value: object) -> str:
    text = "" if value is None else str(value)
    return text if text.isalnum() or not text else _escaped(text)


@lru_cache(4096)
def _escaped(text: str) -> str:
    return csv_bytes([text], []).decode().removesuffix("\n")
