"""`gpumemlab compare`: what moved between two runs, profiles or fleets."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import Any

from ..model.errors import InputError
from ..model.profile import BUILT_IN, Profile
from ..model.reading import read_bytes
from ..model.sizes import MiB
from ..plots.answer import Answer, Row, Table
from ..plots.text import cell, counted
from ..results.results import RECORD, dropped_runs, is_site, read_all
from .gpus import Gpu, group_by_gpu, grouped
from .pairs import TOLERANCES, Pair

WORST_FIRST = ["drift", "cannot tell", "steady"]
MOST_ROWS = 200


def compare(a: str | Path, b: str | Path) -> Comparison:
    """Say what moved between two profiles, results, or folders of many GPUs. `passed` is the verdict."""
    notes: list[str] = []
    return Comparison(_read_side(a, notes), _read_side(b, notes), notes)


class Comparison(Answer):
    def __init__(self, side_a: list[Gpu], side_b: list[Gpu], notes: list[str]) -> None:
        self.pairs = _pair_up(side_a, side_b)
        self._is_fleet = len(side_a) > 1 or len(side_b) > 1
        # A pair goes by its name in the fleet, where the other side is one reference.
        self._names = {pair: (pair.b if len(side_b) > 1 else pair.a).name for pair in self.pairs}
        self.compared = sum(len(pair.compared) for pair in self.pairs)
        self.differences = [
            {"gpu": self._names[pair], **row} if self._is_fleet else row
            for pair in self.pairs
            for row in pair.differences
        ]
        self.drift = bool(self.differences)
        self.passed = all(pair.outcome == "steady" for pair in self.pairs)
        self.tolerances = [each.statement for each in TOLERANCES if any(each in pair.tolerances for pair in self.pairs)]

        self.notes = self._notes_of_pairs()  # what is not drift: identity, and what could not be compared
        paired = {gpu for pair in self.pairs for gpu in (pair.a, pair.b)}
        self._unpaired = len(side_a) + len(side_b) - len(paired)
        for side, gpus in ("A", side_a), ("B", side_b):
            unpaired = [gpu for gpu in gpus if gpu not in paired]
            self.notes += [f"Not compared: only {side} has {gpu.name}." for gpu in unpaired]
            self.passed &= 2 * len(unpaired) < len(gpus)
        self.notes += notes

    def _notes_of_pairs(self) -> list[str]:
        named = ((note, self._names[pair]) for pair in self.pairs for note in pair.notes)
        notes = []
        for note, own in grouped(named, lambda each: each[0]).items():
            where = own[0][1] if len(own) == 1 else counted(len(own), "GPU")
            notes.append(f"On {where}: {note}" if self._is_fleet else note)
        return notes

    def verdict(self) -> list[str]:
        figures, gpus = counted(self.compared, "figure"), counted(len(self.pairs), "GPU")
        if self.drift:
            drifted = sum(pair.outcome == "drift" for pair in self.pairs)
            where = f", on {drifted} of {gpus}" if self._is_fleet else ""
            return [f"Drift in {len(self.differences):,} of {figures}{where}."]
        if not self.passed:
            return [
                f"Cannot tell: too little could be compared ({figures}).",
                "Run the same experiments, with the same parameters, on the same GPUs or models.",
            ]
        where = f", on {gpus}" if self._is_fleet else ""
        rest = f" {counted(self._unpaired, 'GPU')} had no partner." if self._unpaired else ""
        return [f"No drift in {figures}{where}.{rest}"]

    def tables(self) -> list[Table]:
        gpus = sorted(self._gpus(), key=lambda row: WORST_FIRST.index(row["outcome"])) if self._is_fleet else []
        return [Table([*map(_readable, self.differences)], "What moved", most=MOST_ROWS), Table(gpus, "GPUs")]

    def caveats(self) -> list[str]:
        if not self.tolerances:
            return self.notes
        return [*self.notes, f"Tolerance: {'; '.join(self.tolerances)}. Every other figure must be equal."]

    def _gpus(self) -> list[Row]:
        return [
            {
                "a": pair.a.name,
                "b": pair.b.name,
                "paired_by": pair.paired_by,
                "compared": len(pair.compared),
                "outcome": pair.outcome,
            }
            for pair in self.pairs
        ]

    def to_dict(self) -> dict[str, Any]:
        shown = ("differences", "notes", "compared", "drift", "passed", "tolerances")
        return {name: getattr(self, name) for name in shown} | {"gpus": self._gpus(), "summary": self.sentences()}


def _readable(difference: Row) -> Row:
    """Give both figures and the change in their unit, with all their digits where they would look the same."""
    name, a, b = difference["name"], difference["a"], difference["b"]
    unit = "share" if name.endswith(".peak_error") else name
    texts = {"a": cell(unit, a, exact=True), "b": cell(unit, b, exact=True)}
    if texts["a"] == texts["b"]:
        texts = {"a": repr(a), "b": repr(b)}
    change = f"{'+' if b > a else ''}{cell(unit, b - a)}" if type(a) is type(b) is int else ""
    return difference | texts | {"change": change}


def _pair_up(side_a: list[Gpu], side_b: list[Gpu]) -> list[Pair]:
    """Pair GPUs by UUID, or else by model. One GPU on each side is a pair whatever it is."""
    if len(side_a) == len(side_b) == 1:
        return [Pair(side_a[0], side_b[0], "being the only one")]
    if len(side_b) == 1 and not side_b[0].records:  # a lone profile stands for every GPU of its model
        return [Pair(a, side_b[0], "model") for a in side_a if a.model == side_b[0].model]
    by_uuid = {a.uuid: a for a in side_a if a.uuid}
    pairs = [Pair(by_uuid[b.uuid], b, "UUID") for b in side_b if b.uuid in by_uuid]
    for b in side_b:
        same_model = [a for a in side_a if a.model == b.model]
        if same_model and b.uuid not in by_uuid:
            uses = Counter(pair.a for pair in pairs)
            pairs.append(Pair(min(same_model, key=lambda a: (uses[a], a.name != b.name)), b, "model"))
    return pairs


def _read_side(source: str | Path, notes: list[str]) -> list[Gpu]:
    """Read the GPUs of a profile, a result, a site, or a folder of any of these."""
    built_in = {f"sim:{name}": path for name, path in BUILT_IN.items()}
    path = built_in.get(str(source).lower(), Path(source).expanduser())
    if path.name in (RECORD, "index.html") and path.is_file():
        path = path.parent
    if not path.is_dir():
        return [_gpu_of(Profile.load(path))]

    damaged: list[str] = []
    gpus = group_by_gpu(bundle.record for bundle in read_all([path], damaged, without=dropped_runs([path])))
    if damaged:
        raise InputError(f"cannot compare a damaged result: {damaged[0]}")
    newest = {gpu.uuid: gpu for gpu in sorted(gpus, key=lambda gpu: gpu.records[0].started)}
    for gpu in [gpu for gpu in gpus if gpu.uuid and gpu is not newest[gpu.uuid]]:
        notes.append(f"Passed over: {gpu.name}, as {path} has newer runs of it under another driver.")
        gpus.remove(gpu)
    gpus += _profiles_under(path, gpus)
    if not gpus:
        raise InputError(f"there is no result or profile under {source}")
    return gpus


def _gpu_of(profile: Profile, detail: str = "") -> Gpu:
    return Gpu(profile.name, profile.uuid, profile.driver, profile, [], detail)


def _profiles_under(folder: Path, with_runs: list[Gpu]) -> list[Gpu]:
    """Each profile is one more GPU, unless there are runs of that GPU: then it completes what they measured."""
    known = {gpu.uuid or gpu.model: gpu for gpu in with_runs}
    others = []
    for path in filter(_is_profile, sorted(folder.rglob("*.json"))):
        if is_site(path.parent) and path.parent != folder:  # a site makes its profiles from its runs
            continue
        profile = Profile.load(path)
        gpu = known.get(profile.uuid or "") or known.get(profile.name)
        if not gpu:
            others.append(_gpu_of(profile, path.relative_to(folder).as_posix()))
        elif gpu.uuid and gpu.profile and gpu.driver == profile.driver:
            gpu.profile = Profile.merged([gpu.profile, profile])
    return others


def _is_profile(path: Path) -> bool:
    """A damaged profile must be reported, and the user's other JSON files passed over."""
    if path.name in ("profile.json", RECORD):
        return path.name != RECORD
    return path.is_file() and path.stat().st_size <= MiB and b'"format_version"' in read_bytes(path, MiB)
