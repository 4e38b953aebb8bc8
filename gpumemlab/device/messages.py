"""What goes through the pipes between a caller and its worker process.

The caller sends a function with its arguments. The worker replies with the value or a `Failure`, and may make a
`Request` first.
"""

from __future__ import annotations

import marshal
import pickle
from io import BytesIO
from traceback import format_list
from types import CodeType
from typing import IO, Any, NamedTuple

import cloudpickle

from ..model.errors import InputError, RunError, Skipped
from .handle import GPU


class Request(NamedTuple):
    """A worker asks for one of `Session.services`."""

    service: str
    arguments: tuple[Any, ...]


class Failure(NamedTuple):
    error: Exception
    frames: list[Any]  # those of its traceback that are the user's
    context_works: bool

    def error_with_traceback(self) -> Exception:
        """The caller formats the frames, because only it has the source of a notebook's cells."""
        if self.frames and not isinstance(self.error, Skipped):
            text = "In the worker process:\n" + "".join(format_list(self.frames)).rstrip()
            if type(self.error) is RunError:
                return RunError(f"{self.error}\n{text}")
            self.error.add_note(text)
        return self.error


class _Pickler(cloudpickle.Pickler):
    """Carries the functions and classes of a notebook too."""

    def reducer_override(self, value: Any) -> Any:
        if getattr(value, "__module__", None) == GPU.__module__:  # plain pickle is quicker for a call on the handle
            return NotImplemented
        if isinstance(value, CodeType):  # cloudpickle would drop the file's name, which a traceback needs
            return marshal.loads, (marshal.dumps(value),)
        if not isinstance(value, type) and hasattr(value, "__cuda_array_interface__"):
            raise TypeError("an array on the GPU; copy it to the host first")  # it would make a context at the far end
        return super().reducer_override(value)


def send(pipe: IO[bytes], message: object) -> None:
    """The message is pickled twice, so that one which cannot be packed or loaded leaves the pipe in order."""
    content = BytesIO()
    try:
        _Pickler(content).dump(message)
    except Exception as error:
        raise InputError(
            f"something cannot go between the notebook and its worker process ({error}). A function must use the "
            "`gpu` that it is given, and take and return plain values"
        ) from None
    pickle.dump(content.getvalue(), pipe)
    pipe.flush()


def receive(pipe: IO[bytes]) -> Any:
    return pickle.loads(pickle.load(pipe))
