"""The answer of `compare`."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ...plots.answer import Answer, Row
from ...plots.text import cell, counted
from .cards import Card, read_cards
from .figures import TOLERANCES
from .pairs import Difference, Pair, pair_up

WORST_FIRST = ["drift", "cannot tell", "steady"]


@dataclass(frozen=True, repr=False)
class Comparison(Answer):
    pairs: list[Pair]
    side_a: list[Card]
    side_b: list[Card]
    passed_over: list[str]

    @property
    def drift(self) -> bool:
        return any(pair.differences for pair in self.pairs)

    @property
    def conclusive(self) -> bool:
        """Most GPUs of each side have a partner, and enough of every pair was compared."""
        mostly_paired = all(2 * len(self._unpaired(side)) < len(side) for side in (self.side_a, self.side_b))
        return mostly_paired and all(pair.enough for pair in self.pairs)

    @property
    def passed(self) -> bool:
        return self.conclusive and not self.drift

    @property
    def compared(self) -> int:
        return sum(pair.compared for pair in self.pairs)

    @property
    def differences(self) -> list[Row]:
        """`name`, `a` and `b`; in a fleet, `gpu` too."""
        rows = []
        for pair in self.pairs:
            gpu = {"gpu": self._name(pair)} if self._is_fleet else {}
            rows += [gpu | asdict(difference) for difference in pair.differences]
        return rows

    @property
    def notes(self) -> list[str]:
        """What is not drift: identity, and what could not be compared."""
        pairs_by_note = defaultdict(list)
        for pair in self.pairs:
            for note in pair.notes:
                pairs_by_note[note].append(pair)
        lines = [self._placed(note, pairs) for note, pairs in pairs_by_note.items()]
        lines += [f"Not compared: only A has {card.name}." for card in self._unpaired(self.side_a)]
        lines += [f"Not compared: only B has {card.name}." for card in self._unpaired(self.side_b)]
        return lines + self.passed_over

    @property
    def tolerances(self) -> list[str]:
        used = {tolerance for pair in self.pairs for tolerance in pair.tolerances}
        return [tolerance.statement for tolerance in TOLERANCES if tolerance in used]

    @property
    def _is_fleet(self) -> bool:
        return len(self.side_a) > 1 or len(self.side_b) > 1

    def _name(self, pair: Pair) -> str:
        """Its name in the fleet, where the other side is one reference."""
        return pair.b.name if len(self.side_b) > 1 else pair.a.name

    def _placed(self, note: str, pairs: list[Pair]) -> str:
        if not self._is_fleet:
            return note
        where = self._name(pairs[0]) if len(pairs) == 1 else counted(len(pairs), "GPU")
        return f"On {where}: {note}"

    def _unpaired(self, side: list[Card]) -> list[Card]:
        paired = {card for pair in self.pairs for card in (pair.a, pair.b)}
        return [card for card in side if card not in paired]

    def _verdict(self) -> str:
        figures = counted(self.compared, "figure")
        if self.drift:
            drifted = sum(bool(pair.differences) for pair in self.pairs)
            where = f", on {drifted} of {counted(len(self.pairs), 'GPU')}" if self._is_fleet else ""
            return f"Drift in {len(self.differences):,} of {figures}{where}."
        if not self.conclusive:
            return (
                f"Cannot tell: too little could be compared ({figures}). "
                "Run the same experiments, with the same parameters, on the same GPUs or models."
            )
        where = f", on {counted(len(self.pairs), 'GPU')}" if self._is_fleet else ""
        left_out = len(self._unpaired(self.side_a)) + len(self._unpaired(self.side_b))
        rest = f" {counted(left_out, 'GPU')} had no partner." if left_out else ""
        return f"No drift in {figures}{where}.{rest}"

    def sentences(self) -> list[str]:
        lines = [self._verdict()]
        for pair in sorted(self.pairs, key=lambda pair: WORST_FIRST.index(_outcome(pair))):
            if self._is_fleet:
                lines.append(_heading(pair))
            lines += [f"  {_moved(difference)}" for difference in pair.differences]
        lines += self.notes
        if self.tolerances:
            lines.append(f"Tolerance: {'; '.join(self.tolerances)}. Every other figure must be equal.")
        return lines

    def to_dict(self) -> dict[str, Any]:
        shown = ("differences", "notes", "compared", "drift", "passed", "tolerances")
        gpus = [_row(pair) for pair in self.pairs]
        return {name: getattr(self, name) for name in shown} | {"gpus": gpus, "summary": self.sentences()}


def _row(pair: Pair) -> Row:
    names = {"a": pair.a.name, "b": pair.b.name}
    return names | {"paired_by": pair.paired_by, "compared": pair.compared, "outcome": _outcome(pair)}


def _outcome(pair: Pair) -> str:
    if pair.differences:
        return "drift"
    return "steady" if pair.enough else "cannot tell"


def _heading(pair: Pair) -> str:
    names = pair.b.name if pair.a.name == pair.b.name else f"{pair.a.name} → {pair.b.name}"
    return f"{names}, paired by {pair.paired_by}: {_outcome(pair)} ({counted(pair.compared, 'figure')} compared)"


def _moved(difference: Difference) -> str:
    name = difference.name
    if name.endswith(".peak_error"):
        return f"{name}: {difference.a:.1%} → {difference.b:.1%}"
    before, after = cell(name, difference.a, True), cell(name, difference.b, True)
    if before == after:  # they differ beyond the digits that are usually shown
        before, after = repr(difference.a), repr(difference.b)
    return f"{name}: {before or 'none'} → {after or 'none'}"


def compare(a: str | Path, b: str | Path) -> Comparison:
    """What moved between two profiles, results, or folders of many GPUs. `passed` is the verdict."""
    passed_over: list[str] = []
    side_a, side_b = read_cards(a, passed_over), read_cards(b, passed_over)
    return Comparison(pair_up(side_a, side_b), side_a, side_b, passed_over)
