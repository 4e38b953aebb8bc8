"""What recorder.c says once about a process: its name, its GPUs, its stacks and what went wrong."""

from __future__ import annotations

import os
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from uuid import UUID

from ..analyse.readers.frames import Frame

CUPTI_IS_TAKEN = 39


@dataclass(frozen=True)
class Address:
    """A return address, as an offset in a program or shared library."""

    module: str
    offset: int


@dataclass
class Stack:
    native: dict[int, Address] = field(default_factory=dict)  # by depth, innermost first
    python: list[Frame] = field(default_factory=list)


@dataclass
class Notes:
    pid: int
    program: str = "a process"
    uuids: dict[int, str] = field(default_factory=dict)  # by the process's own ordinals
    stacks: dict[int, Stack] = field(default_factory=lambda: defaultdict(Stack))
    problem: str = ""


def read_notes(path: Path) -> Notes:
    _, _, pid = path.stem.partition("-")  # after the time
    notes = Notes(int(pid))
    whole_lines = os.fsdecode(path.read_bytes()).split("\n")[:-1]  # a kill may have cut the last
    for line in whole_lines:
        kind, _, text = line.partition(" ")
        if kind == "frame":
            stack, depth, offset, module = text.split(" ", 3)
            notes.stacks[int(stack)].native[int(depth)] = Address(module, int(offset))
        elif kind == "python":
            stack, _, places = text.partition(" ")
            notes.stacks[int(stack)].python = _python_frames(places)
        elif kind == "gpu":
            ordinal, digits = text.split()
            notes.uuids[int(ordinal)] = f"GPU-{UUID(digits)}"
        elif kind == "program":
            notes.program = text
        elif problem := _problem(kind, text):
            notes.problem = problem
    return notes


def _python_frames(places: str) -> list[Frame]:
    pairs = (place.rpartition(":") for place in places.split("\t"))
    return [{"filename": file, "line": int(line), "name": ""} for file, _, line in pairs if line.isdecimal()]


def _problem(kind: str, text: str) -> str:
    """Completes a sentence that starts with the program's name."""
    if kind == "unwritable":
        return "was traced only in part, because its events could not be written: is the disk full?"
    if kind == "limit":
        return f"was traced only up to the limit of {int(text):,} events."
    if kind == "unloadable":
        return f"was not traced, because CUPTI does not load ({text}): set GPUMEMLAB_CUPTI to another libcupti.so."
    if kind != "cupti" or text == "0":
        return ""
    if int(text) == CUPTI_IS_TAKEN:
        return "was not traced, because another profiler holds CUPTI, which takes one at a time: run it without that."
    return (
        f"was not traced, because CUPTI does not start (its error {text}): "
        "set GPUMEMLAB_CUPTI to a libcupti.so of the driver's CUDA version."
    )
