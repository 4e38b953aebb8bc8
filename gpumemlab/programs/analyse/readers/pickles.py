"""Pickles of plain data, read so that they can run no code and take no more memory than their size warrants.

The opcodes get one pass before Python's unpickler sees them, for two reasons. It fills a table as long as the largest
memo index, so five damaged bytes can cost gigabytes. And a snapshot repeats a few stacks in every entry: building each
stack once, and sharing it, saves most of the time and memory.
"""

from __future__ import annotations

import io
import pickle
import pickletools
import re
import struct
from collections import defaultdict
from pathlib import Path
from typing import Any, NoReturn

from ....model.errors import InputError
from ....model.reading import open_bytes, read_bytes
from ....model.sizes import GiB
from .frames import SharedStack

MAX_PICKLE_BYTES = 8 * GiB

_NEW_LIST = pickle.EMPTY_LIST + pickle.MEMOIZE
_COUNTED_BYTES = b"|".join(rb"\x%02x.{%d}" % (count, count) for count in range(256))

# A run of common opcodes, and the stack after it. At any other opcode it skips to the end, and pickletools reads that.
_RUN_AND_STACK = re.compile(
    rb"""
    ((?:
        h. | j.{4}                    # fetch from the memo
        | [\x94}(euasN\x88\x89]++     # no argument
        | K. | M.. | J.{4}            # integers
        | [\x8a\x8c](?:%b)            # a long integer or a string, after its length
        | \](?!\x94\()                # a list of no or one item
        | q. | r..\x00\x00            # store in the memo, at a small index
    )*+)
    (?:
        (\]\x94\( (?:h.|j....){2,999}+ e)  # a list of items from the memo; one of 1,000 may go on in another batch
        | .*
    )
    """
    % _COUNTED_BYTES,
    re.DOTALL | re.VERBOSE,
)


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks to load {module}.{name}, and a snapshot holds only data")


class _Replacements(dict[bytes, bytes]):
    """For the opcodes that build a stack, those that fetch the one shared list for it."""

    def __missing__(self, building: bytes) -> bytes:
        fetching = pickle.BININT + struct.pack("<i", len(self)) + pickle.BINPERSID + pickle.MEMOIZE
        self[building] = fetching if building else b""
        return self[building]

    def filling(self) -> bytes:
        """The opcodes that put the items into each, for when the memo has them all."""
        return b"".join(self[stack] + stack.removeprefix(_NEW_LIST) + pickle.POP for stack in self if stack)


def is_pickle(path: Path) -> bool:
    if path.name.lower().removesuffix(".gz").endswith((".pickle", ".pkl")):
        return True
    if not path.is_file():  # a pipe can be read only once
        return False
    with open_bytes(path, MAX_PICKLE_BYTES) as file:
        return file.read(1) == pickle.PROTO


def load_pickle(path: Path) -> Any:
    """Equal stacks come back as one list, so nothing in the result may be changed."""
    try:
        opcodes = _prepared(read_bytes(path, MAX_PICKLE_BYTES))
        unpickler = _DataOnly(io.BufferedReader(io.BytesIO(opcodes)))
        unpickler.persistent_load = defaultdict(SharedStack).__getitem__  # type: ignore[method-assign]
        return unpickler.load()
    except InputError:
        raise
    except MemoryError:
        raise InputError(f"{path} does not fit in this machine's RAM: record it with a lower max_entries") from None
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise InputError(f"{path} is not a readable PyTorch snapshot: {error!s:.200}") from None


def _prepared(content: bytes) -> bytes:
    """The same pickle, checked, with its stacks shared."""
    file, prepared, shared = io.BytesIO(content), io.BytesIO(), _Replacements()
    other_opcodes = pickletools.genops(file)
    while True:
        runs, stacks = zip(*_RUN_AND_STACK.findall(content, file.tell()), strict=True)
        prepared.write(b"".join(map(bytes.__add__, runs, map(shared.__getitem__, stacks))))
        start = file.seek(sum(map(len, runs + stacks)), io.SEEK_CUR)
        try:
            opcode, argument, _ = next(other_opcodes)
        except ValueError:
            raise pickle.UnpicklingError(f"it is cut off or damaged at byte {start:,}") from None
        if opcode.name.endswith("PUT") and int(argument or 0) > len(content):
            raise pickle.UnpicklingError(f"it is damaged at byte {start:,}")
        if opcode.name == "STOP":
            prepared.write(shared.filling() + pickle.STOP)
            return prepared.getvalue()
        if opcode.name != "FRAME":  # which states a length that no longer holds, and is optional
            prepared.write(content[start : file.tell()])
