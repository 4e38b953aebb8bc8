"""The exceptions that every layer shares."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import get_close_matches


class Explained(Exception):
    """An error whose message says it all, so that a notebook shows it without a traceback."""

    def _render_traceback_(self) -> list[str]:
        return [f"{type(self).__name__}: {self}", *getattr(self, "__notes__", [])]


class InputError(Explained, ValueError):
    """A value, file or device that the user must correct. Commands exit 2."""


class RunError(Explained, RuntimeError):
    """A measurement that started and did not finish. Commands exit 1."""


class Skipped(Explained):
    """A step that is unsafe or impossible on this device; the message is the reason."""


class Disturbed(Skipped):
    """Free memory moved for a reason other than the measurement."""


class Cancelled(Exception):
    """The user stopped a measurement."""


class OutOfMemory(Explained, MemoryError):
    """A failed allocation."""

    def __init__(self, requested_bytes: int = 0) -> None:
        super().__init__(requested_bytes)
        self.requested_bytes = requested_bytes

    def __str__(self) -> str:
        return f"out of memory allocating {self.requested_bytes:,} B" if self.requested_bytes else "out of memory"


def unknown(kind: str, name: object, known: Iterable[str]) -> InputError:
    """The error for a misspelt name, with the nearest right one."""
    choices = list(known)
    close = get_close_matches(str(name).lower(), choices, n=1)
    hint = f"did you mean '{close[0]}'?" if close else f"choose from {', '.join(choices)}"
    return InputError(f"unknown {kind} {name!r}: {hint}")
