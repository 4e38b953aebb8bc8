"""One side of a comparison: the GPUs in a profile, a result or a folder of many."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from ...device.targets import SIMULATED
from ...model.errors import InputError
from ...model.profile import BUILT_IN, Profile
from ...model.reading import read_bytes
from ...model.sizes import MiB
from ...results.results import RECORD, Record, dropped_runs, is_site, read_all
from ..gpus import group_by_gpu


@dataclass(eq=False)
class Card:
    """All that one side knows of one GPU."""

    name: str
    model: str
    uuid: str | None
    driver: str | None
    profile: Profile | None
    records: list[Record] = field(default_factory=list)  # newest first; none where it is a profile's file

    @classmethod
    def of_profile(cls, profile: Profile, name: str) -> Card:
        return cls(name, profile.name, profile.uuid, profile.driver, profile)


def read_cards(source: str | Path, notes: list[str]) -> list[Card]:
    path = Path(source).expanduser()
    if str(source).lower() in SIMULATED:
        path = BUILT_IN[str(source).lower().removeprefix("sim:")]
    if path.name in (RECORD, "index.html") and path.is_file():
        path = path.parent
    if not path.is_dir():
        profile = Profile.load(path)
        return [Card.of_profile(profile, profile.name)]
    cards = _measured(path, notes)
    _add_profiles(path, cards)
    if not cards:
        raise InputError(f"there is no result or profile under {source}")
    return cards


def _measured(folder: Path, notes: list[str]) -> list[Card]:
    damaged: list[str] = []
    records = [bundle.record for bundle in read_all([folder], damaged, without=dropped_runs([folder]))]
    if damaged:
        raise InputError(f"cannot compare a damaged result: {damaged[0]}")
    cards = []
    for gpu in group_by_gpu(records):
        about = gpu.records[0].provenance
        cards.append(Card(gpu.name, gpu.model, about.uuid, about.driver, gpu.profile, gpu.records))
    newest = {card.uuid: card for card in sorted(cards, key=lambda card: card.records[0].started)}
    outdated = [card for card in cards if card.uuid and card is not newest[card.uuid]]
    notes += [f"Passed over: {card.name}, as {folder} has newer runs of it under another driver." for card in outdated]
    return [card for card in cards if card not in outdated]


def _add_profiles(folder: Path, cards: list[Card]) -> None:
    """A profile that lies under the folder is one more GPU, unless there are runs of that GPU: those it completes."""
    by_uuid = {card.uuid: card for card in cards if card.uuid}
    simulated_models = {card.model for card in cards if not card.uuid}
    for path in sorted(folder.rglob("*.json")):
        in_a_site = path.name == "profile.json" and is_site(path.parent) and path.parent != folder
        if path.name == RECORD or in_a_site or not _looks_like_a_profile(path):
            continue
        profile = Profile.load(path)
        card = by_uuid.get(profile.uuid or "")
        if card and card.profile and card.driver == profile.driver:
            card.profile = Profile.merged([card.profile, profile])
        elif not card and profile.name not in simulated_models:
            cards.append(Card.of_profile(profile, f"{profile.name} [{path.relative_to(folder).as_posix()}]"))


def _looks_like_a_profile(path: Path) -> bool:
    """A damaged profile must be refused, and the user's other JSON files passed over."""
    if path.name == "profile.json":
        return True
    return path.is_file() and path.stat().st_size <= MiB and b'"format_version"' in read_bytes(path, MiB)
