"""`gpumemlab compare`: what moved between two runs, profiles or fleets."""

from __future__ import annotations

from pathlib import Path

from ..model.errors import InputError
from ..model.profile import BUILT_IN, Profile
from ..model.reading import read_bytes
from ..model.sizes import MiB
from ..plots.answer import Answer, Row, Table
from ..plots.text import counted, unrounded
from ..results.results import RECORD, dropped_runs, is_site, read_all
from .gpus import Gpu, group_by_gpu
from .pairs import TOLERANCES, Pair

MOST_ROWS = 200


def compare(a: str | Path, b: str | Path) -> Comparison:
    """Say what moved between two profiles, results, or folders of many GPUs. `passed` is the verdict."""
    return Comparison(_read_side(a), _read_side(b))


class Comparison(Answer):
    tolerances = tuple(TOLERANCES)
    json_keys = "differences", "notes", "compared", "drift", "passed", "tolerances", "gpus", "summary"

    def __init__(self, side_a: list[Gpu], side_b: list[Gpu]) -> None:
        self.pairs = _pair_up(side_a, side_b)
        self._is_fleet = len(side_a) + len(side_b) > 2
        self.differences: list[Row] = []
        for pair in self.pairs:
            # A pair goes by its name in the fleet, where the other side is one reference.
            gpu = {"gpu": (pair.b if len(side_b) > 1 else pair.a).name} if self._is_fleet else {}
            self.differences += [gpu | row for row in pair.differences]
        self.gpus = [pair.row for pair in self.pairs]
        self.compared = sum(row["compared"] for row in self.gpus)
        self.drift = bool(self.differences)
        self.passed = all(row["outcome"] == "steady" for row in self.gpus)

        self.notes = list(dict.fromkeys(note for pair in self.pairs for note in pair.notes))
        paired = {gpu for pair in self.pairs for gpu in (pair.a, pair.b)}
        for side, gpus in ("A", side_a), ("B", side_b):
            unpaired = [f"Not compared: only {side} has {gpu.name}." for gpu in gpus if gpu not in paired]
            self.notes += unpaired
            self.passed &= 2 * len(unpaired) < len(gpus)

    def verdict(self) -> list[str]:
        figures = counted(self.compared, "figure")
        if self._is_fleet:
            figures += f" of {counted(len(self.pairs), 'GPU')}"
        if self.drift:
            return [f"Drift in {len(self.differences):,} of {figures}."]
        if self.passed:
            return [f"No drift in {figures}."]
        return [
            f"Cannot tell: too little could be compared ({figures}).",
            "Run the same experiments, with the same parameters, on the same GPUs or models.",
        ]

    def tables(self) -> list[Table]:
        moved = [row | {side: unrounded(row["name"], row[side]) for side in ("a", "b")} for row in self.differences]
        gpus = self.gpus if self._is_fleet else []
        return [Table(moved, "What moved", most=MOST_ROWS), Table(gpus, "GPUs", most=MOST_ROWS)]

    def caveats(self) -> list[str]:
        return [*self.notes, "Figures that vary from run to run have a tolerance, which --json gives."]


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
            taken = [pair.a for pair in pairs]
            pairs.append(Pair(min(same_model, key=taken.count), b, "model"))
    return pairs


def _read_side(source: str | Path) -> list[Gpu]:
    """Read the GPUs of a profile, a result, a site, or a folder of many results and profiles."""
    built_in = {f"sim:{name}": path for name, path in BUILT_IN.items()}
    path = built_in.get(str(source).lower(), Path(source).expanduser())
    if path.name in (RECORD, "index.html"):
        path = path.parent
    if not path.is_dir():
        return [_gpu_of(path)]

    damaged: list[str] = []
    gpus = group_by_gpu(bundle.record for bundle in read_all([path], damaged, dropped_runs([path])))
    if damaged:
        raise InputError(f"cannot compare a damaged result: {damaged[0]}")
    # A GPU that ran under several drivers counts under the last.
    latest = {gpu.uuid or gpu: gpu for gpu in sorted(gpus, key=lambda gpu: gpu.records[0].started)}.values()
    gpus = [gpu for gpu in gpus if gpu in latest]
    with_runs = {gpu.uuid or gpu.model: gpu for gpu in gpus}
    for file in filter(_is_profile, sorted(path.rglob("*.json"))):
        stored = _gpu_of(file, file.relative_to(path).as_posix())
        same = with_runs.get(stored.uuid or "") or with_runs.get(stored.model)
        if not same:
            gpus.append(stored)
        elif same.uuid and same.driver == stored.driver:  # the profile completes what the runs measured
            same.profile = Profile.merged(filter(None, [same.profile, stored.profile]))
    if not gpus:
        raise InputError(f"there is no result or profile under {source}")
    return gpus


def _gpu_of(file: Path, detail: str = "") -> Gpu:
    profile = Profile.load(file)
    return Gpu(profile.name, profile.uuid, profile.driver, profile, [], detail)


def _is_profile(file: Path) -> bool:
    """A damaged profile must be reported, and the user's other JSON files passed over."""
    if file.name == RECORD or is_site(file.parent):  # a site makes its profiles from its runs
        return False
    if file.name == "profile.json":
        return True
    return file.is_file() and file.stat().st_size <= MiB and b'"format_version"' in read_bytes(file, MiB)
