"""Whether an exception means that memory ran out."""

from __future__ import annotations

from traceback import walk_tb

from .excerpts import excerpt
from .failures import find_failures


def is_out_of_memory(error: BaseException) -> bool:
    """True if the error, or one that led to it, is a failed allocation of GPU or host memory."""
    chain = [error]
    for current in chain:  # which grows on the way
        failures = find_failures(excerpt(f"{type(current).__name__}: {current}"))
        if isinstance(current, MemoryError) or any(failure.form.out_of_memory for failure in failures):
            return True
        chain += [origin for origin in _origins(current) if origin not in chain]
    return False


def _origins(error: BaseException) -> list[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        return list(error.exceptions)
    if error.__cause__ is not None:
        return [error.__cause__]
    context = error.__context__
    if context is None or context.__traceback__ is None or error.__suppress_context__:
        return []
    # A caller that is still handling an old error makes it the context of every new one.
    caught_inside = any(frame is context.__traceback__.tb_frame for frame, _ in walk_tb(error.__traceback__))
    return [context] if caught_inside else []
