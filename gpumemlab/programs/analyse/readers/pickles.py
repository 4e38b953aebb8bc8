"""Pickles of plain data, read so that they can run no code."""

from __future__ import annotations

import pickle
from pathlib import Path
from typing import Any, NoReturn

from ....model.errors import InputError
from ....model.reading import check_unpacked_size, open_bytes, paused_collector
from ....model.sizes import GiB

MAX_PICKLE_BYTES = 8 * GiB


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


def load_pickle(path: Path) -> Any:
    check_unpacked_size(path, MAX_PICKLE_BYTES)
    with open_bytes(path, MAX_PICKLE_BYTES) as file, paused_collector():
        try:
            return _DataOnly(file).load()
        except MemoryError:
            problem = "it is damaged, or too large for this machine's RAM (record it with a lower max_entries)"
        except Exception as error:  # a damaged pickle can raise nearly anything
            problem = f"it is cut off, damaged, or not from torch.cuda.memory._dump_snapshot ({error!s:.200})"
    raise InputError(f"{path} is not a readable PyTorch snapshot: {problem}")
