"""Pickles of plain data, read so that they can run no code."""

from __future__ import annotations

import pickle
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import psutil

from ....model.errors import InputError
from ....model.reading import open_bytes, paused_collector, unpacked_size
from ....model.sizes import GiB, MiB

MAX_PICKLE_BYTES = 8 * GiB

# How much RAM loading may take. Real snapshots take 4 to 8 bytes for each of the pickle's.
RAM_FOR_ANY_PICKLE = 512 * MiB
RAM_FOR_EACH_BYTE = 32

_one_cap_at_a_time = threading.Lock()


class _DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks to load {module}.{name}, and a snapshot holds only data")


def is_pickle(path: Path) -> bool:
    if path.name.lower().removesuffix(".gz").endswith((".pickle", ".pkl")):
        return True
    if not path.is_file():  # a pipe can be read only once
        return False
    with open_bytes(path, MAX_PICKLE_BYTES) as file:
        return file.read(1) == pickle.PROTO


@contextmanager
def _growth_capped(size: int) -> Iterator[None]:
    """Make it a MemoryError for this process to grow by more than `size`. Only Linux has such a limit.

    The unpickler believes the lengths and indices that it reads, so one damaged byte can make it fill many gigabytes.
    """
    if sys.platform != "linux":
        yield
        return
    process = psutil.Process()
    with _one_cap_at_a_time:
        soft, hard = process.rlimit(psutil.RLIMIT_DATA)
        cap = process.memory_info().data + size
        process.rlimit(psutil.RLIMIT_DATA, (cap if soft == psutil.RLIM_INFINITY else min(cap, soft), hard))
        try:
            yield
        finally:
            process.rlimit(psutil.RLIMIT_DATA, (soft, hard))


def load_pickle(path: Path) -> Any:
    ram_bytes = RAM_FOR_ANY_PICKLE + RAM_FOR_EACH_BYTE * unpacked_size(path, MAX_PICKLE_BYTES)
    with open_bytes(path, MAX_PICKLE_BYTES) as file, paused_collector(), _growth_capped(ram_bytes):
        try:
            return _DataOnly(file).load()
        except MemoryError:
            problem = "it is damaged, or too large for this machine's RAM (record it with a lower max_entries)"
        except Exception as error:  # a damaged pickle can raise nearly anything
            problem = f"it is cut off, damaged, or not from torch.cuda.memory._dump_snapshot ({error!s:.200})"
    raise InputError(f"{path} is not a readable PyTorch snapshot: {problem}")
