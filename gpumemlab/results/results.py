"""A result on disk: a folder with result.json, a CSV for each table and a PNG for each plot."""

from __future__ import annotations

import json
import math
import os
import platform
import re
import secrets
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, TypeVar

from pydantic import ConfigDict, Field, field_serializer

from .. import __version__
from ..model.errors import InputError
from ..model.profile import Profile, read_versioned
from ..model.reading import open_bytes
from ..model.schema import Schema
from ..model.sizes import MiB
from .files import PARTIAL, new_name, write_folder
from .resaved import as_written

if TYPE_CHECKING:
    import pandas

FORMAT_VERSION = 3
RECORD = "result.json"
SITE_MARK = b'<meta name="generator" content="gpumemlab'
DROPPED = ".dropped"  # a site's runs/ID.dropped keeps that run out
MAX_FILE_BYTES = 256 * MiB
REWORDED_AFTER_FORMAT_1 = {  # patterns in result.json
    '"allocatable_bytes":': '"allocatable_after_options_bytes":',  # which only launch-cost had
    "is allocatable before the first array": "is left after the stack, heap and FFT options that the run measured",
    r" \(process id [\d, ]+\)": "",  # of the other programs on a GPU
}
Word = Annotated[str, Field(pattern=r"^\w[\w-]{0,63}$")]  # safe as a file name
Item = TypeVar("Item")
Key = TypeVar("Key")


def as_word(text: object) -> str:
    """Make a `Word`, which may be empty, of any name: `Mon Idée` gives `mon-idee`, and `实验` stays as it is."""
    without_accents = re.sub(r"(?<=[a-z])[\u0300-\u036f]+", "", unicodedata.normalize("NFKD", str(text).lower()))
    return re.sub(r"\W+", "-", unicodedata.normalize("NFC", without_accents)).strip("-_")[:64]


class Provenance(Schema):
    gpu: str
    uuid: str | None = None
    driver: str | None = None
    cuda: str | None = None
    cupy: str | None = None
    basis: str | None = None  # what a simulated device's profile rests on
    os: str = Field(default_factory=lambda: f"{platform.system()} {platform.machine()}")
    python: str = Field(default_factory=platform.python_version)
    gpumemlab: str = __version__


class Record(Schema):
    model_config = ConfigDict(ser_json_inf_nan="constants")

    format_version: int = FORMAT_VERSION
    id: Word = Field(default_factory=lambda: secrets.token_hex(8))
    experiment: Word
    question: str = ""
    device: str
    simulated: bool
    status: Literal["ok", "partial", "skipped", "failed"]  # partial: it has findings, but its main step was skipped
    reason: str = ""
    error: str = ""  # the type of the exception whose private text is in `reason`
    cell: int | None = None  # the code cell that raised it, counted from 1
    parameters: dict[str, Any] = {}
    findings: dict[str, Any] = {}
    summary: list[str] = []
    advice: list[str] = []
    code: str = ""
    skipped: dict[str, str] = {}  # steps that were left out, with the reasons
    tables: dict[Word, int] = {}  # how many rows each has
    plots: dict[Word, str] = {}  # each one's alt text
    profile: Profile | None = None
    provenance: Provenance
    started: str = Field(default_factory=lambda: datetime.now(UTC).isoformat(timespec="milliseconds"))
    seconds: float = 0
    key: str = ""  # what a sweep knows this run by
    notebook: str = ""  # a digest of the source of a user's notebook
    repeat: int = 0  # which of a sweep's repeats it is, counted from 0

    @property
    def origin(self) -> str:
        return "simulated" if self.simulated else "measured"

    @property
    def has_findings(self) -> bool:
        """Tell whether its findings count. Whatever a failed run left behind is not to be trusted."""
        return self.status in ("ok", "partial")

    @property
    def public_reason(self) -> str:
        """Give the reason without an exception's text, which may hold anything that the program knew."""
        if self.error and self.cell:
            return f"{self.error} in cell {self.cell}"
        return self.error or self.reason

    @property
    def settings(self) -> dict[str, Any]:
        """Give the parameters that all repeats of this run share: each repeat adds its number to the seed."""
        seed = self.parameters.get("seed")
        return self.parameters | ({"seed": seed - self.repeat} if isinstance(seed, int) else {})

    @property
    def file_names(self) -> list[str]:
        return [*(f"{name}.csv" for name in self.tables), *(f"{name}.png" for name in self.plots)]

    def to_json(self) -> bytes:
        return self.model_dump_json(indent=1).encode() + b"\n"

    @field_serializer("profile", when_used="unless-none")
    def _as_in_its_own_file(self, profile: Profile) -> Any:
        return json.loads(profile.to_json())

    def lines(self) -> list[str]:
        """Write a heading that says whether it was measured, then the summary and the skipped steps."""
        lines = [f"{self.experiment} on {self.provenance.gpu} ({self.origin})"]
        if self.status != "ok":
            lines.append(f"{self.status.capitalize()}: {self.reason.rstrip('.')}.")
        lines += self.summary
        for reason, steps in grouped(self.skipped, self.skipped.get).items():
            lines.append(f"Skipped {'; '.join(steps)}: {reason}.")
        return lines


@dataclass
class Bundle:
    """A whole result in memory."""

    record: Record
    files: dict[str, bytes]
    folder: Path | None = None  # where it was read from
    notebook_is_private: bool = False  # whether the notebook's page in that folder must not be published
    empty_columns: dict[str, list[str]] = field(default_factory=dict)  # by table: those that its format did not have

    def save(self, parent: Path) -> Path:
        return write_folder(parent / new_name(self.record.experiment), {**self.files, RECORD: self.record.to_json()})

    def table(self, name: str) -> pandas.DataFrame:
        import pandas

        table = pandas.read_csv(BytesIO(self.files[f"{name}.csv"]), keep_default_na=False, na_values=[""])
        table = with_whole_numbers(table)
        for column in self.empty_columns.get(name, ()):
            table[column] = math.nan
        return table


def with_whole_numbers(table: pandas.DataFrame) -> pandas.DataFrame:
    """Keep sizes as integers: pandas reads a column as fractions as soon as it has a gap."""
    sizes = table.select_dtypes("float").filter(regex="_(bytes|index)$")
    return table.astype({name: "Int64" for name in sizes if (table[name].dropna() % 1 == 0).all()})


def read_stored(path: Path) -> bytes:
    """Read one file of a result. Those are not compressed, so one pass is enough to hold them to the limit."""
    with open_bytes(path, MAX_FILE_BYTES) as file:
        return file.read(path.stat().st_size)


def read_record(folder: Path) -> Record:
    path = folder / RECORD
    return Record.parse(read_versioned(path, "a result", MAX_FILE_BYTES, FORMAT_VERSION), str(path))


def read_bundle(folder: Path) -> Bundle:
    """Read a whole result. A file that is missing or cut off is an InputError."""
    record = read_record(folder)
    files = {}
    for path in map(folder.joinpath, record.file_names):
        content = read_stored(path)
        if path.suffix == ".csv":
            content = as_written(content, record.tables[path.stem], path)
        elif b"IEND" not in content[-12:]:
            raise InputError(f"{path} is not a whole picture")
        files[path.name] = content
    return _migrated(Bundle(record, files, folder))


def _migrated(bundle: Bundle) -> Bundle:
    """Give a result of an earlier format today's meanings. It keeps its `format_version`."""
    record = bundle.record
    if record.format_version == 1:
        text = record.model_dump_json()
        for old, new in REWORDED_AFTER_FORMAT_1.items():
            text = re.sub(old, new, text)
        bundle.record = Record.model_validate_json(text)
        bundle.notebook_is_private = True  # it has local folders
        if record.experiment == "fragmentation":
            bundle.empty_columns = {"blocks": ["taken_bytes"], "outcome": ["stranded_bytes", "live_bytes"]}
    if record.format_version <= 2 and record.status == "failed":  # its text may name a folder, a worker or a secret
        exception = re.match(r"\w+(?=: )", record.reason)
        bundle.record = bundle.record.model_copy(update={"error": exception[0] if exception else "an error"})
        bundle.notebook_is_private = True
    return bundle


def is_our_page(path: Path) -> bool:
    try:
        with path.open("rb") as page:
            return SITE_MARK in page.read(400)
    except OSError:
        return False


def is_site(folder: Path) -> bool:
    return is_our_page(folder / "index.html")


def site_copies(site: Path) -> list[Path]:
    """List the results that a site has copied. Whatever else lies under its `runs` is the user's."""
    return [folder for folder in sorted(site.glob("runs/*")) if is_site(folder)] if is_site(site) else []


def dropped_runs(folders: Iterable[str | Path]) -> set[str]:
    """Find the ids that were dropped from these sites, or from these folders' own reports."""
    patterns = f"runs/*{DROPPED}", f"report/runs/*{DROPPED}"
    return {mark.stem for folder in folders for pattern in patterns for mark in Path(folder).expanduser().glob(pattern)}


def result_folders(root: str | Path) -> Iterator[Path]:
    """Find every result under a folder. A site's copies count only where that site is the folder, and come last."""
    root = Path(root).expanduser()
    if not root.is_dir():
        raise InputError(f"{root} is not a folder of results")
    copies: set[Path] = set()
    for path, folders, files in os.walk(root):
        parent = Path(path)
        if RECORD in files:
            yield parent
        copies.update(site_copies(parent))
        folders[:] = sorted(name for name in folders if not name.startswith(PARTIAL) and parent / name not in copies)
    yield from site_copies(root)


def read_all(roots: Iterable[str | Path], damaged: list[str], without: Iterable[str] = ()) -> Iterator[Bundle]:
    """Read each result once, however often it was copied, but not the ids in `without`.

    What cannot be read is named in `damaged`.
    """
    seen = set(without)
    folders = [folder for root in roots for folder in result_folders(root)]  # listed before a site adds any copy
    for folder in folders:
        if folder.name in seen:  # a site names its copies by their ids
            continue
        try:
            bundle = read_bundle(folder)
        except InputError as error:
            damaged.append(str(error))
            continue
        if bundle.record.id not in seen:
            seen.add(bundle.record.id)
            yield bundle


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """Group items by a key, in the order in which each key first comes."""
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def flatten(findings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Put nested findings under dotted names."""
    flat: dict[str, Any] = {}
    for name, value in findings.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat
