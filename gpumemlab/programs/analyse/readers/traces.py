"""Traces as CSV files, in our own columns or RMM's, however a spreadsheet saved them."""

from __future__ import annotations

import csv
import io
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import islice, repeat
from operator import itemgetter
from pathlib import Path
from typing import Any

from ....model.errors import InputError
from ....model.reading import decode, find_header, open_bytes, paused_collector
from ....model.schema import dashed
from ....model.sizes import GiB, KiB, parse_size, without_thousands
from ....model.trace import MAX_EVENTS, AccountRow, Trace
from ....results.files import inert, write_file
from .pickles import is_pickle

MAX_CSV_BYTES = 2 * GiB
MAX_LINES = MAX_EVENTS + 1_000_000  # with the rows that are no events
PLAIN_DIGITS = 15  # a size of up to this many is below the limit, and needs no parsing
SIZE_T_DIGITS = 20  # any size_t can be asked for, and fail
HEAD_BYTES = 64 * KiB

REQUIRED = "op", "id", "size"
OPTIONAL = "stream", "private_pool", "allocator", "where", "free", "gpu"
COLUMNS = REQUIRED + OPTIONAL
RMM_COLUMNS = {"action": "op", "pointer": "id"}

RMM_OPS = {"allocate": "alloc", "allocate failure": "refused"}

_NULL_POINTER = re.compile(r"(0x)?0+|\(nil\)|null(ptr)?", re.IGNORECASE)
_UNIT_IN_NAME = re.compile(r"[ _]*[(\[]?\b(bytes|b)[)\]]?$|_bytes$")
_SCIENTIFIC = re.compile(r"\d[.,](?P<decimals>\d+)e\+?(?P<power>\d\d?)", re.IGNORECASE)
_ZERO_DECIMALS = re.compile(r"[.,]00?$")
_POINT_OR_THOUSAND = re.compile(r"[1-9]\d{0,2}(?P<mark>[.,])000")
_GPU_NUMBER = re.compile(r"(?:cuda:)?(\d{1,9})(?:[.,]0+)?", re.IGNORECASE)
_COMMENT = re.compile(r"#(?<=[\r\n]#)[^\r\n]*")  # at the start of a line
_SPACES_AFTER_QUOTE = re.compile(r'" +(?=[,;\t|\r\n]|$)')  # which a strict csv.reader does not allow

_OPEN_QUOTE = "a quotation mark is never closed, or is closed in the middle of a value"

_NO_LABEL = (None,) * 4  # a free has no stream, private pool, allocator or line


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


def parse_traces(text: str, source: str) -> TraceFile:
    header = find_header(text, _is_header)
    if not header:
        raise InputError(f"{source} is no PyTorch snapshot, and has no header with the columns op, id and size")
    if text.count("\n") > MAX_LINES:
        raise InputError(f"{source} is over the limit of {MAX_EVENTS:,} events")
    line, separator, names = header
    without_comments = _COMMENT.sub("", text)
    lines = io.StringIO(_SPACES_AFTER_QUOTE.sub('"', without_comments), newline=None)
    rows = csv.reader(islice(lines, line, None), delimiter=separator, skipinitialspace=True, strict=True)
    ends_mid_line = not text.endswith(("\n", "\r"))
    try:
        return _read_rows(rows, _our_names(names), separator, ends_mid_line)
    except (InputError, csv.Error) as error:
        problem = _OPEN_QUOTE if isinstance(error, csv.Error) else error
        hint = " (is the file cut off?)" if ends_mid_line and not lines.read(1) else ""
        raise InputError(f"{source}, line {line + rows.line_num}: {problem}{hint}") from None


def _our_names(names: list[str]) -> list[str]:
    names = [_UNIT_IN_NAME.sub("", name) for name in names]
    return names if "op" in names else [RMM_COLUMNS.get(name, name) for name in names]


def _is_header(names: list[str]) -> bool:
    return set(REQUIRED) <= set(_our_names(names))


@paused_collector()
def _read_rows(rows: Iterable[list[str]], names: list[str], separator: str, ends_mid_line: bool) -> TraceFile:
    for column in COLUMNS:
        if names.count(column) > 1:
            raise InputError(f"the column {column} is there twice")
    # Every row gets empty cells at its end. The first past the header's stands for each column that the file lacks.
    beyond = len(names)
    padding = [""] * (beyond + 1)
    op_at, id_at, size_at, *optional_at = (names.index(column) if column in names else beyond for column in COLUMNS)
    label_cells = itemgetter(op_at, *optional_at)

    by_gpu: dict[int | str, Trace] = defaultdict(Trace)
    for row in rows:
        cells = row + padding
        if cells[beyond]:
            raise InputError("more values than columns: is there a separator in a number?")
        op, stream, private_pool, allocator, where, free, gpu = _labels_from(*label_cells(cells))
        name = cells[id_at].strip()
        size = cells[size_at]
        trace = by_gpu[gpu]
        if not name and op in ("alloc", "free"):
            raise InputError("the id is missing")
        match op:
            case "alloc":
                count = _size(size, separator)
                if count or not _NULL_POINTER.fullmatch(name):  # a request for no bytes gets the null pointer
                    trace.allocate(name, count, where, allocator, stream, private_pool)
            case "free":
                if "-" in size:
                    raise InputError(f"size {size!r:.40} is negative")
                if name not in trace.unfreed:  # a block may be freed while another GPU is current
                    if _NULL_POINTER.fullmatch(name):
                        continue
                    trace = next((other for other in by_gpu.values() if name in other.unfreed), trace)
                trace.free(name)
            case "refused":
                free_bytes = _size(free, separator) if free else None
                trace.fail(_size(size, separator, SIZE_T_DIGITS), where, allocator, stream, free_bytes)
            case "trim":
                trace.trims.append(len(trace))
            case "step":
                trace.steps.append(len(trace))
            case "pool_deleted":
                trace.deleted_pools[private_pool] = len(trace)
            case "account":
                sign = -1 if "-" in size else 1
                trace.account.append(AccountRow(name, sign * _size(size.replace("-", ""), separator), where))
            case "op" | "action":  # the header again
                pass
            case _ if op or name or size:  # not an empty row
                raise InputError(f"the op is {op!r:.40}: write alloc, free or refused")

    file = TraceFile({gpu: trace for gpu, trace in by_gpu.items() if not trace.is_empty})
    if not file.by_gpu:
        raise InputError("there are no events below the header")
    if ends_mid_line:  # the loop's variables still describe the last row
        if op != "free":  # it ends in its size, or before its last column
            file.may_be_cut = len(row) == size_at + 1 or any(names[len(row) :])
        elif size and not _NULL_POINTER.fullmatch(name):  # a free needs no size, but a wrong one gives a cut away
            allocated = trace.sizes[trace.blocks[-1]]
            if _size(size, separator) not in (0, allocated):
                raise InputError(f"id {name!r:.60} was allocated with {allocated:,} B, not {size}")
    return file


def _size(cell: str, separator: str, plain_digits: int = PLAIN_DIGITS) -> int:
    if cell.isdecimal() and len(cell) <= plain_digits:
        return int(cell)
    text = cell.strip().removeprefix("'")
    if not text:
        raise InputError("the size is missing")
    if scientific := _SCIENTIFIC.fullmatch(text):
        if len(scientific["decimals"]) < int(scientific["power"]):
            raise InputError(f"the size {text} has lost digits: format the column as whole numbers and save again")
        return parse_size(text.replace(",", "."))
    doubtful = _POINT_OR_THOUSAND.fullmatch(text)
    if doubtful and doubtful["mark"] != separator:  # where commas separate, they are no decimal marks
        raise InputError(f"the size {text} could be {text[:-4]} or {text[:-4]}000: save sizes without separators")
    return parse_size(without_thousands(_ZERO_DECIMALS.sub("", text)))


@lru_cache(65_536)  # which also lets the blocks of a line share one string
def _labels_from(*cells: str) -> tuple[str, int, int, str, str, str, int | str]:
    """The op; a block's stream, private pool, allocator and line; the free bytes; the GPU."""
    op, stream, private_pool, allocator, where, free, gpu = map(str.strip, cells)
    op = op.lower()
    numbered = _GPU_NUMBER.fullmatch(gpu or "0")
    gpu_key = int(numbered[1]) if numbered else gpu
    return RMM_OPS.get(op, op), _handle(stream), _handle(private_pool), dashed(allocator), where, free, gpu_key


def _handle(cell: str) -> int:
    """A stream or pool, given as a number, a pointer or a name. Only its identity matters."""
    text = _ZERO_DECIMALS.sub("", cell.lower())
    if text in ("", "default") or _NULL_POINTER.fullmatch(text):
        return 0
    if re.fullmatch(r"[1-9][0-9]{0,19}|0x[0-9a-f]{1,16}", text):
        return int(text, 0)
    return int.from_bytes(text.encode())


def write_trace(path: Path, trace: Trace, **after_event: Iterable[object]) -> None:
    """Each keyword is a further column, with a value for each event. These values are written as they are."""
    write_traces(path, {"": trace}, **after_event)


@paused_collector()
def write_traces(path: Path, by_gpu: Mapping[Any, Trace], **after_event: Iterable[object]) -> None:
    """One GPU after another, with only those optional columns that say something."""
    header = [*COLUMNS, *after_event]
    rows: list[Sequence[object]] = []
    for gpu, trace in by_gpu.items():
        events = _event_rows(trace, str(gpu), *after_event.values())
        done = 0
        for event, row in sorted(_other_rows(trace), key=itemgetter(0)):
            row["gpu"] = str(gpu)
            rows += islice(events, event - done)
            rows.append([inert(row.get(name)) for name in header])
            done = event
        rows += events
    in_use = [at for at, name in enumerate(header) if name not in OPTIONAL or any(map(itemgetter(at), rows))]
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(itemgetter(*in_use), [header, *rows]))
    write_file(path, text.getvalue())


def _event_rows(trace: Trace, gpu: str, *after_event: Iterable[object]) -> Iterator[Sequence[object]]:
    """Only the cells that can hold a user's text are made inert: a call for each cell would double the time."""
    ids = list(map(inert, trace.ids))
    allocators = map(cache(inert), trace.allocators)
    lines = map(cache(inert), trace.where)
    allocations = zip(repeat("alloc"), ids, trace.sizes, trace.streams, trace.pools, allocators, lines)
    further_cells = zip(repeat(None), repeat(gpu), *after_event)
    for allocates, block in trace.events():
        row = next(allocations) if allocates else ("free", ids[block], trace.sizes[block], *_NO_LABEL)
        yield row + next(further_cells)


def _other_rows(trace: Trace) -> Iterator[tuple[int, dict[str, object]]]:
    """The rows that are no events, each with how many events came before it."""
    for cause, size, where in trace.account:
        yield 0, {"op": "account", "id": cause, "size": size, "where": where}
    for event in trace.steps:
        yield event, {"op": "step"}
    for pool, event in trace.deleted_pools.items():
        yield event, {"op": "pool_deleted", "private_pool": pool}
    for event in trace.trims:
        yield event, {"op": "trim"}
    for failure in trace.failures:
        yield failure.event, {"op": "refused", "free": failure.free_bytes, **vars(failure)}
