"""Traces as CSV files, in our own columns or RMM's, however a spreadsheet saved them."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import repeat
from pathlib import Path
from typing import Any

from ....model.errors import InputError
from ....model.reading import decode, find_header, open_bytes, paused_collector, read_table, read_text
from ....model.schema import dashed
from ....model.sizes import GiB, KiB, parse_size, without_thousands
from ....model.trace import MAX_EVENTS, AccountRow, Trace
from ....results.files import csv_bytes, write_file
from .pickles import is_pickle
from .snapshots import read_snapshots

MAX_CSV_BYTES = 2 * GiB
MAX_LINES = MAX_EVENTS + 1_000_000  # with the rows that are no events
PLAIN_DIGITS = 15  # a size of up to this many is below the limit, and needs no parsing
HEAD_BYTES = 64 * KiB

REQUIRED = "op", "id", "size"
COLUMNS = *REQUIRED, "stream", "private_pool", "allocator", "where", "free", "gpu"
RMM_COLUMNS = {"action": "op", "pointer": "id"}

ALLOC, FREE, REFUSED = "alloc", "free", "refused"
TRIM, STEP, POOL_DELETED, ACCOUNT = "trim", "step", "pool_deleted", "account"
RMM_OPS = {"allocate": ALLOC, "allocate failure": REFUSED}

_NULL_POINTER = re.compile(r"(0x)?0+|\(nil\)|null(ptr)?", re.IGNORECASE)
_UNIT_IN_NAME = re.compile(r"[ _]*[(\[]?\b(bytes|b)[)\]]?$|_bytes$")
_SCIENTIFIC = re.compile(r"\d[.,](?P<decimals>\d+)e\+?(?P<power>\d\d?)", re.IGNORECASE)
_ZERO_DECIMALS = re.compile(r"[.,]00?$")

# A block's line, allocator, stream and private pool; the free bytes; the GPU.
_OtherCells = tuple[str, str, int, int, str, int | str]


@dataclass
class TraceFile:
    by_gpu: dict[int | str, Trace]
    may_be_cut: bool = False  # it ends in the middle of a line, where a cut would not show


def is_trace(path: Path) -> bool:
    """Whether a file holds allocations, as a snapshot or a CSV does, rather than a log of messages."""
    if is_pickle(path):
        return True
    with open_bytes(path, MAX_CSV_BYTES) as file:
        return find_header(decode(file.read(HEAD_BYTES)), _is_header) is not None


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


def parse_traces(text: str, source: str) -> TraceFile:
    header = find_header(text, _is_header)
    if not header:
        raise InputError(f"{source} is no PyTorch snapshot, and has no header with the columns op, id and size")
    if text.count("\n") > MAX_LINES:
        raise InputError(f"{source} is over the limit of {MAX_EVENTS:,} events")
    line, separator, names = header
    names = _our_names(names)
    for name in COLUMNS:
        if names.count(name) > 1:
            raise InputError(f"{source}, line {line}: the column {name} is there twice")
    table = read_table(text, source, line, separator, names)
    ops, ids, sizes, *others = (table[name].tolist() if name in names else repeat("") for name in COLUMNS)
    reader = _RowReader(separator)
    last_line = text[max(text.rfind("\n"), text.rfind("\r")) + 1 :]  # empty, unless the final newline is missing
    try:
        op, name, size = reader.read(
            zip(map(_op, ops), map(str.strip, ids), sizes, map(_other_cells, *others), strict=False)
        )
        last_columns = names[last_line.count(separator) :]
        may_be_cut = bool(last_line) and reader.may_be_cut(op, name, size, last_columns)
    except InputError as error:
        line += reader.rows_read
        hint = " (is the file cut off?)" if last_line and reader.rows_read == len(table) else ""
        raise InputError(f"{source}, line {line}: {error}{hint}") from None
    by_gpu = {gpu: trace for gpu, trace in reader.by_gpu.items() if not trace.is_empty}
    if not by_gpu:
        raise InputError(f"{source} has no events below its header")
    return TraceFile(by_gpu, may_be_cut)


def _our_names(names: list[str]) -> list[str]:
    names = [_UNIT_IN_NAME.sub("", name) for name in names]
    return names if "op" in names else [RMM_COLUMNS.get(name, name) for name in names]


def _is_header(names: list[str]) -> bool:
    return set(REQUIRED) <= set(_our_names(names))


class _RowReader:
    def __init__(self, separator: str) -> None:
        self.by_gpu: dict[int | str, Trace] = defaultdict(Trace)
        self.rows_read = 0
        self._decimal_marks = "." if separator == "," else ".,"

    @paused_collector()
    def read(self, rows: Iterable[tuple[str, str, str, _OtherCells]]) -> tuple[str, str, str]:
        """Returns the op, id and size of the last row."""
        op = name = size = ""
        for op, name, size, (where, allocator, stream, private_pool, free, gpu) in rows:
            self.rows_read += 1
            trace = self.by_gpu[gpu]
            if not name and op in (ALLOC, FREE):
                raise InputError("the id is missing")
            if op == ALLOC:
                count = int(size) if size.isdecimal() and len(size) <= PLAIN_DIGITS else self._size(size)
                if count or not _NULL_POINTER.fullmatch(name):  # a request for no bytes gets the null pointer
                    trace.allocate(name, count, where, allocator, stream, private_pool)
            elif op == FREE:
                if "-" in size:
                    raise InputError(f"size {size!r:.40} is negative")
                if name in trace.unfreed:
                    trace.free(name)
                elif not _NULL_POINTER.fullmatch(name):  # a block may be freed while another GPU is current
                    next((other for other in self.by_gpu.values() if name in other.unfreed), trace).free(name)
            elif op == REFUSED:
                count = int(size) if re.fullmatch("[0-9]{1,20}", size) else self._size(size)  # any size_t can fail
                trace.fail(count, where, allocator, stream, self._size(free) if free else None)
            elif op == TRIM:
                trace.trims.append(len(trace))
            elif op == STEP:
                trace.steps.append(len(trace))
            elif op == POOL_DELETED:
                trace.deleted_pools[private_pool] = len(trace)
            elif op == ACCOUNT:
                sign = -1 if "-" in size else 1
                trace.account.append(AccountRow(name, sign * self._size(size.replace("-", "")), where))
            elif (op or name or size) and op not in ("op", "action"):  # not an empty row, nor the header again
                raise InputError(f"the op is {op!r:.40}: write alloc, free or refused")
        return op, name, size

    def may_be_cut(self, op: str, name: str, size: str, last_columns: list[str]) -> bool:
        """For the last row of a file with no final newline. `last_columns` start with the one in which it ends."""
        if op != FREE:
            return last_columns[:1] == ["size"] or any(last_columns[1:])
        # A free needs no size, but a wrong one gives the cut away.
        for trace in filter(None, self.by_gpu.values()):
            block = trace.blocks[-1]
            if size and trace.ids[block] == name and self._size(size) not in (0, trace.sizes[block]):
                raise InputError(f"id {name!r:.60} was allocated with {trace.sizes[block]:,} B, not {size}")
        return False

    def _size(self, cell: str) -> int:
        text = cell.strip().removeprefix("'")
        if not text:
            raise InputError("the size is missing")
        if scientific := _SCIENTIFIC.fullmatch(text):
            if len(scientific["decimals"]) < int(scientific["power"]):
                raise InputError(f"the size {text} has lost digits: format the column as whole numbers and save again")
            return parse_size(text.replace(",", "."))
        if re.fullmatch(rf"[1-9]\d{{0,2}}[{self._decimal_marks}]000", text):
            raise InputError(f"the size {text} could be {text[:-4]} or {text[:-4]}000: save sizes without separators")
        return parse_size(without_thousands(_ZERO_DECIMALS.sub("", text)))


@lru_cache(1024)
def _op(cell: str) -> str:
    op = cell.strip().lower()
    return RMM_OPS.get(op, op)


@lru_cache(65_536)  # which also lets the blocks of a line share one string
def _other_cells(stream: str, private_pool: str, allocator: str, where: str, free: str, gpu: str) -> _OtherCells:
    numbered = re.fullmatch(r"(?:cuda:)?(\d{1,9})(?:[.,]0+)?", gpu.strip().lower() or "0")
    gpu_key = int(numbered[1]) if numbered else gpu.strip()
    return where.strip(), dashed(allocator), _handle(stream), _handle(private_pool), free.strip(), gpu_key


def _handle(cell: str) -> int:
    """A stream or pool, given as a number, a pointer or a name. Only its identity matters."""
    text = _ZERO_DECIMALS.sub("", cell.strip().lower())
    if text in ("", "default") or _NULL_POINTER.fullmatch(text):
        return 0
    if re.fullmatch(r"[1-9][0-9]{0,19}|0x[0-9a-f]{1,16}", text):
        return int(text, 0)
    return int.from_bytes(text.encode())


def write_trace(path: Path, trace: Trace, **after_event: Iterable[object]) -> None:
    """Each keyword is a further column, with a value for each event."""
    write_traces(path, {None: trace}, **after_event)


def write_traces(path: Path, by_gpu: Mapping[Any, Trace], **after_event: Iterable[object]) -> None:
    """One GPU after another, with only those optional columns that say something."""
    in_use = {*REQUIRED} if None in by_gpu else {*REQUIRED, "gpu"}
    for trace in by_gpu.values():
        in_use |= {name for name, column in _labels(trace).items() if any(column)}
        in_use |= {name for _, row in _other_rows(trace) for name in row if row[name]}
    columns = [name for name in COLUMNS if name in in_use]
    parts = [_line(*columns, *after_event)]
    for gpu, trace in by_gpu.items():
        lines = _event_lines(trace, columns, gpu)
        for values in after_event.values():
            lines = [f"{line},{_cell(value)}" for line, value in zip(lines, values, strict=True)]
        done = 0
        for event, row in sorted(_other_rows(trace), key=lambda placed: placed[0]):
            row["gpu"] = gpu
            parts += lines[done:event]
            parts.append(_line(*map(row.get, [*columns, *after_event])))
            done = event
        parts += lines[done:]
    write_file(path, "\n".join([*parts, ""]))


def _labels(trace: Trace) -> dict[str, Sequence[object]]:
    return {"stream": trace.streams, "private_pool": trace.pools, "allocator": trace.allocators, "where": trace.where}


def _event_lines(trace: Trace, columns: list[str], gpu: int | None) -> list[str]:
    """Many blocks share their size and labels, so each such ending is made into text once."""
    values = {"size": trace.sizes, **_labels(trace), "gpu": repeat(gpu)}
    endings = list(map(cache(_line), *(values.get(name, repeat(None)) for name in columns[2:])))
    blanks = _line("", *(gpu if name == "gpu" else "" for name in columns[3:]))  # a free has no labels
    ids, sizes = list(map(_cell, trace.ids)), trace.sizes
    return [
        f"{ALLOC},{ids[block]},{endings[block]}" if allocates else f"{FREE},{ids[block]},{sizes[block]}{blanks}"
        for allocates, block in trace.events()
    ]


def _other_rows(trace: Trace) -> Iterator[tuple[int, dict[str, object]]]:
    """The rows that are no events, each with how many events came before it."""
    for cause, size, where in trace.account:
        yield 0, {"op": ACCOUNT, "id": cause, "size": size, "where": where}
    for event in trace.steps:
        yield event, {"op": STEP}
    for pool, event in trace.deleted_pools.items():
        yield event, {"op": POOL_DELETED, "private_pool": pool}
    for event in trace.trims:
        yield event, {"op": TRIM}
    for failure in trace.failures:
        yield failure.event, {"op": REFUSED, "free": failure.free_bytes, **vars(failure)}


def _line(*values: object) -> str:
    return ",".join(map(_cell, values))


def _cell(value: object) -> str:
    text = "" if value is None else str(value)
    return text if text.isalnum() or not text else _escaped(value)


@lru_cache(4096)
def _escaped(value: object) -> str:
    return csv_bytes(["x"], [[value]]).decode().removeprefix("x\n").removesuffix("\n")
