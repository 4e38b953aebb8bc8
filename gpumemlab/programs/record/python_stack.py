"""Runs inside a traced Python program, where recorder.c is given this text."""

import sys


def stack_of(thread: int) -> bytes:
    """A waiting thread's frames, innermost first, as `file:line` with tabs between."""
    frame = sys._current_frames().get(thread)
    places = []
    while frame:
        places.append(f"{frame.f_code.co_filename}:{frame.f_lineno or 0}")
        frame = frame.f_back
    return "\t".join(places).encode(errors="replace")
