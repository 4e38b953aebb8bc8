"""The pipes between a caller and its worker process."""

from __future__ import annotations

import io
import marshal
import pickle
from types import CodeType
from typing import IO, Any

import cloudpickle

from ..model.errors import InputError
from .handle import Block

SIMPLE_TYPES = {int, str, type(None), Block}


class _Pickler(cloudpickle.Pickler):
    """Carries the functions and classes of a notebook too."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle would drop the file's name, which a traceback needs
            return marshal.loads, (marshal.dumps(value),)
        if not isinstance(value, type) and hasattr(value, "__cuda_array_interface__"):
            raise TypeError("an array on the GPU; copy it to the host first")  # it would make a context at the far end
        return super().reducer_override(value)


def send(pipe: IO[bytes], message: object, simple: bool = False) -> None:
    """The message is pickled twice, so that one which cannot be packed or loaded leaves the pipe in order.

    Plain pickle will do for a `simple` one, and makes a call on the handle a third quicker.
    """
    content = io.BytesIO()
    try:
        pickler = pickle.Pickler if simple else _Pickler
        pickler(content).dump(message)
    except Exception as error:
        raise InputError(
            f"something cannot go between the notebook and its worker process ({error}). A function must use the "
            "`gpu` that it is given, and take and return plain values"
        ) from None
    pickle.dump(content.getvalue(), pipe)
    pipe.flush()


def receive(pipe: IO[bytes]) -> Any:
    return pickle.loads(pickle.load(pipe))
