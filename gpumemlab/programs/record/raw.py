"""The folder in which the recorder writes, with a pair of files for each process."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from .events import Events
from .notes import Notes, read_notes

NOTES_FILES = "[0-9]*-[0-9]*.notes"  # the time and the process id


@dataclass
class Process:
    events: Events
    notes: Notes
    still_runs: bool

    @property
    def name(self) -> str:
        return f"{self.notes.program} (process {self.notes.pid})"

    def allocated_bytes(self) -> int:
        return sum(sum(trace.sizes) for trace in self.events.by_gpu.values())


class RawFolder:
    """It is read while the program runs, so that little is left to do at its end."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.events: dict[Path, Events] = {}

    def read_some(self) -> bool:
        self._find_processes()
        return any(events.read_finished_chunk() for events in self.events.values())

    def read_all(self) -> list[Process]:
        self._find_processes()
        processes = []
        for notes, events in sorted(self.events.items()):
            still_runs = events.still_written()
            events.read_rest()
            processes.append(Process(events, read_notes(notes), still_runs))
        return processes

    def remove(self) -> None:
        """Only what was read: a process may have started since, and the user may have put files here."""
        with suppress(OSError):
            for notes, events in self.events.items():
                notes.unlink()
                events.path.unlink()
            self.path.rmdir()

    def _find_processes(self) -> None:
        for notes in self.path.glob(NOTES_FILES):
            if notes not in self.events and notes.with_suffix(".events").exists():
                self.events[notes] = Events(notes.with_suffix(".events"))
