"""`record`: a trace of the caller's CuPy and PyTorch allocations, with the source line of each."""

from __future__ import annotations

import linecache
import pickle
import sys
from contextlib import ExitStack
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from ...model.errors import InputError
from ...model.sizes import format_size
from ...model.trace import Trace
from ...plots import markup
from ...plots.answer import Answer, Row
from ...plots.rendering import Html
from ...plots.text import counted
from ...results.files import write_file
from ..analyse.plots import plot_lines
from ..analyse.readers.traces import write_trace
from ..analyse.sources import Source, Watched, fullest
from ..analyse.wording import at_line

if TYPE_CHECKING:
    from ...plots.style import Picture

LIBRARIES = {"cupy": "CuPy", "torch": "PyTorch"}  # each has a module NAME_watch beside this one


class Recording(Answer):
    """What was allocated from `with` to its end. Of several GPUs or libraries, it details the fullest."""

    def __init__(self, quiet: bool = False) -> None:
        self.quiet = quiet
        self._watched = Watched()
        self._watches = ExitStack()
        self._libraries: list[str] = []
        self._source: Source | None = None

    def __enter__(self) -> Self:
        # Importing either takes seconds, so one that the process has not loaded is left alone if the other is.
        loaded = [name for name in LIBRARIES if sys.modules.get(name)]
        self._libraries = loaded or [name for name in LIBRARIES if find_spec(name)]
        if not self._libraries:
            raise InputError(
                "there is nothing to record with: neither CuPy nor PyTorch is installed. "
                "For any other CUDA program, use gpumemlab trace"
            )
        self._watched, self._source = Watched(), None
        with ExitStack() as watches:
            for name in self._libraries:
                watches.enter_context(import_module(f".{name}_watch", __package__).watch(self._watched))
            self._watches = watches.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._watches.close()
        for name, library in LIBRARIES.items():
            if name not in self._libraries and sys.modules.get(name):
                self._watched.notes.append(
                    f"{library} was imported while recording: import it first to see its blocks."
                )
        self._source = fullest(self._watched.sources) if self._watched.sources else Source(Trace())
        self._source.notes += self._watched.notes
        if not self.quiet:
            _show(self)

    @property
    def source(self) -> Source:
        if self._source is None:
            raise InputError("a recording can be read once its `with` block has ended")
        return self._source

    @property
    def trace(self) -> Trace:
        return self.source.trace

    @property
    def traces(self) -> dict[str, Trace]:
        """One for each library and GPU, under a name such as `CuPy on cuda:1`."""
        return {name: source.trace for name, source in self._watched.sources.items()}

    @property
    def peak_bytes(self) -> int:
        return self.source.usage.peak_bytes

    @property
    def lines(self) -> list[Row]:
        """The source lines whose blocks make up the peak, largest first."""
        usage = self.source.usage
        rows = usage.lines_after(usage.peak_event)
        return [{"where": row["where"], "source": self._code(row["where"])} | row for row in rows]

    def _code(self, where: str) -> str:
        frame = self._watched.frames.get(where)
        return linecache.getline(frame["filename"], frame["line"]).strip()[:100] if frame else ""

    def save(self, path: str | Path) -> None:
        """For `gpumemlab cost`: as a CSV or, for PyTorch and a name that ends in .pickle, as a snapshot."""
        path = Path(path).expanduser()
        if path.suffix.lower() not in (".pickle", ".pkl"):
            allocators = [name or self.source.allocator for name in self.trace.allocators]
            refused = [replace(each, allocator=each.allocator or self.source.allocator) for each in self.trace.refused]
            write_trace(path, replace(self.trace, allocators=allocators, refused=refused))
        elif self._watched.snapshot:
            write_file(path, pickle.dumps(self._watched.snapshot))
        else:
            raise InputError(f"cannot save {path}: only PyTorch makes snapshots, so name a .csv file")

    def sentences(self) -> list[str]:
        if self._source is None:
            return ["Nothing to show yet: a recording can be read once its `with` block has ended."]
        trace = self.trace
        if not trace and not trace.refused:
            watched = " or ".join(LIBRARIES[name] for name in self._libraries)
            return [f"Recorded no allocation by {watched} on a GPU.", *self.source.notes]
        earlier = self.source.snapshot.earlier if self.source.snapshot else 0
        made = counted(len(trace.ids) - earlier, "allocation")
        sentences = [f"Recorded {made}, with {format_size(self.peak_bytes)} live at the peak."]
        if trace.refused:
            last = trace.refused[-1]
            sentences.append(f"A request for {format_size(last.size)}{at_line(last.where)} was refused.")
        return [*sentences, *self.source.notes, "gpumemlab.cost and gpumemlab.explain take this recording."]

    def plot(self) -> Picture:
        title = f"The code holds {format_size(self.peak_bytes)} at its peak"
        return plot_lines(self.source.usage, title, "Recorded")

    def figure(self) -> Html:
        if not self._source or not self.trace:
            return Html()
        picture = self.plot()
        return markup.image(picture.png(), picture.alt)

    def listings(self) -> list[list[Row]]:
        return [self.lines] if self._source else []

    def to_dict(self) -> dict[str, Any]:
        return {"peak_bytes": self.peak_bytes, "lines": self.lines, "notes": self.source.notes}


def record(quiet: bool = False) -> Recording:
    """`with record() as recording:` traces CuPy's and PyTorch's allocations, and shows them unless `quiet`."""
    return Recording(quiet)


def _show(recording: Recording) -> None:
    ipython = sys.modules.get("IPython")
    if ipython and ipython.get_ipython():
        ipython.display.display(recording)
    else:
        print(recording)
