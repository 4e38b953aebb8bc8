"""The pipes between a caller and its worker process."""

from __future__ import annotations

import io
import pickle
from typing import IO, Any

import cloudpickle

from ..model.errors import InputError


class _Pickler(cloudpickle.Pickler):
    """Carries the functions and classes of a notebook too."""

    def reducer_override(self, value: Any) -> Any:
        if hasattr(type(value), "__cuda_array_interface__") and hasattr(value, "__cuda_array_interface__"):
            raise TypeError("an array on the GPU; copy it to the host first")  # it would make a context at the far end
        return super().reducer_override(value)


def pack(message: object) -> bytes:
    content = io.BytesIO()
    try:
        _Pickler(content).dump(message)
    except Exception as error:
        raise InputError(
            f"something cannot go between the notebook and its worker process ({error}). A function must use the "
            "`gpu` that it is given, and take and return plain values"
        ) from None
    return content.getvalue()


def write(pipe: IO[bytes], content: bytes) -> None:
    """The bytes are pickled once more, so that a message which cannot be loaded leaves the pipe in order."""
    pickle.dump(content, pipe)
    pipe.flush()


def read(pipe: IO[bytes]) -> bytes:
    return pickle.load(pipe)
