"""The rows of a trace's CSV, turned into events."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Any

from ....model.errors import InputError
from ....model.trace import Trace
from .trace_cells import (
    ALLOC,
    FREE,
    LABELS,
    NULL_POINTER,
    OPS,
    OUR_COLUMNS,
    REFUSED,
    RMM_COLUMNS,
    STEP,
    TRIM,
    Header,
    read_gpu,
    read_size,
)


class RowReader:
    def __init__(self, header: Header) -> None:
        self.header = header
        self.by_gpu: dict[int | str, Trace] = defaultdict(Trace)
        self._op_at, self._id_at, self._size_at = map(header.names.index, OUR_COLUMNS)
        # A column that the file lacks is read from an empty cell that is added to the end of each row.
        places = {name: header.place(name) for name in (*OUR_COLUMNS, *LABELS, "gpu", "free")}
        self._at = {name: -1 if place is None else place for name, place in places.items()}

    def add(self, row: list[str]) -> None:
        cells = self._tidied(row)
        if not cells:
            return
        trace = self.by_gpu[read_gpu(cells[self._at["gpu"]])]
        op, name = OPS[cells[self._op_at]], cells[self._id_at].strip()
        if op == TRIM:
            trace.trims.append(len(trace))
        elif op == STEP:
            trace.steps.append(len(trace))
        elif op == REFUSED:
            self._refuse(trace, cells)
        elif not name:
            raise InputError("the id is missing")
        elif op == ALLOC:
            size = self._size(cells[self._size_at])
            if size or not NULL_POINTER.fullmatch(name):  # a request for no bytes gets the null pointer
                trace.allocate(name, size, *self._labels(cells))
        elif name in trace.unfreed or not NULL_POINTER.fullmatch(name):
            self._free(trace, name, cells[self._size_at])

    def _tidied(self, row: list[str]) -> list[str]:
        """With a cell for each column and a known op; empty for a blank row, a comment or a repeated header."""
        width = len(self.header.names)
        if len(row) == width and row[self._op_at] in OPS:
            return [*row, ""]
        if not "".join(row).strip() or row[0].startswith("#"):
            return []
        if "".join(row[width:]).strip():
            raise InputError(f"{len(row)} values for {width} columns: is there a separator in a number?")
        cells = row + [""] * (width - len(row))
        op = cells[self._op_at] = cells[self._op_at].strip().lower()
        if op in (OUR_COLUMNS[0], RMM_COLUMNS[0]):
            return []
        if not op:
            raise InputError("the op is missing")
        if op not in OPS:
            raise InputError(f"the op is {op!r:.40}, not alloc, free or refused")
        return [*cells, ""]

    def _labels(self, cells: list[str]) -> list[Any]:
        return [read(cells[self._at[name]]) for name, read in LABELS.items()]

    def _size(self, cell: str) -> int:
        return read_size(cell, self.header.separator)

    def _refuse(self, trace: Trace, cells: list[str]) -> None:
        text, free = cells[self._size_at].strip(), cells[self._at["free"]].strip()
        size = int(text) if re.fullmatch("[0-9]{1,20}", text) else self._size(text)  # any size_t can be refused
        where, allocator, stream, _ = self._labels(cells)
        trace.fail(size, where, allocator, stream, self._size(free) if free else None)

    def _free(self, trace: Trace, name: str, size: str) -> None:
        if size.lstrip().startswith("-"):
            raise InputError(f"size {size!r:.40} is negative")
        if name not in trace.unfreed:  # a block may be freed while another GPU is current
            trace = next((other for other in self.by_gpu.values() if name in other.unfreed), trace)
        trace.free(name)

    def may_be_cut(self, last_row: list[str]) -> bool:
        """For a file with no final newline. Refuses a row that is plainly cut."""
        cells = self._tidied(last_row)
        if not cells:
            return False
        if OPS[cells[self._op_at]] != FREE:
            lacks_cells = any(self.header.names[len(last_row) :])
            return lacks_cells or len(last_row) - 1 == self._size_at
        # A free needs no size, but a wrong one gives the cut away.
        name, text = cells[self._id_at].strip(), cells[self._size_at].strip()
        for trace in self.by_gpu.values():
            if text and trace and trace.ids[trace.blocks[-1]] == name:
                size = trace.sizes[trace.blocks[-1]]
                if self._size(text) not in (0, size):
                    raise InputError(f"id {name!r:.60} was allocated with {size:,} B, not {text}")
        return False
