"""The site's folder, which may hold the user's own files too.

Two files have plain names, and are replaced only where they bear our mark. Every other has a run's id or a digest in
its path, so it cannot be the user's by chance.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ...model.errors import InputError
from ...results.files import write_file
from ...results.keys import short_digest
from ...results.results import DROPPED, RECORD, is_our_page, is_site, read_record
from .public import NOTEBOOK

INDEX, STANDALONE = "index.html", "standalone.html"
_DERIVED = re.compile(
    r"gpus/[0-9a-f]{10}/(index\.html|profile\.json)"
    r"|curves/[0-9a-f]{10}/(index\.html|curve\.csv)"
    r"|plots/gpumemlab-[0-9a-f]{16}\.png"
)
_FORMAT_1_PLOTS = ("allocation-sweep.png", "fragmentation.png")


class SiteFolder:
    def __init__(self, out: str | Path) -> None:
        self.path = Path(out).expanduser().absolute()
        for name in INDEX, STANDALONE:
            if (self.path / name).exists() and not is_our_page(self.path / name):
                raise InputError(f"{out} has a file {name} that gpumemlab did not write: choose another folder")
        self._written: set[str] = set()
        # A site of format 1 gave its plots plain names. They are ours only if its front page shows them.
        old_front = (self.path / INDEX).read_bytes() if is_site(self.path) else b""
        self._old_plots = [name for name in _FORMAT_1_PLOTS if f'<img src="{name}"'.encode() in old_front]

    def write(self, name: str, content: bytes | str) -> None:
        """A file that is already right is left alone, so that a rebuilt site is cheap to upload."""
        self._written.add(name)
        content = content.encode() if isinstance(content, str) else content
        with suppress(OSError):
            if (self.path / name).read_bytes() == content:
                return
        write_file(self.path / name, content)

    def write_plot(self, png: bytes) -> str:
        name = f"plots/gpumemlab-{short_digest(png, 16)}.png"
        self.write(name, png)
        return name

    def drop(self, run_id: str) -> None:
        """Remove the run's copy, and leave the mark that keeps it out."""
        self.write(f"runs/{run_id}{DROPPED}", "Delete this file to let the run back in.\n")
        copy = self.path / "runs" / run_id
        if not is_site(copy):
            return
        names = [INDEX, NOTEBOOK, RECORD]
        with suppress(InputError):
            names += read_record(copy).file_names
        _remove(copy / name for name in names)

    def remove_stale(self) -> None:
        """The pages and plots of earlier builds that this one did not make again."""
        found = (path for part in ("gpus", "curves", "plots") for path in (self.path / part).rglob("*"))
        names = {path.relative_to(self.path).as_posix() for path in found}
        stale = [name for name in names - self._written if _DERIVED.fullmatch(name)]
        _remove(self.path / name for name in [*stale, *self._old_plots])


def _remove(files: Iterable[Path]) -> None:
    for path in files:
        path.unlink(missing_ok=True)
        with suppress(OSError):  # it still holds something
            path.parent.rmdir()
