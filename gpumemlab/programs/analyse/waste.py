"""What is wasted beside the allocated blocks, and the lines behind it."""

from __future__ import annotations

import numpy
from pandas import DataFrame

from ...model.layout import Layout
from ...model.replay import Replay
from ...model.rules import Rules
from ...model.sizes import MiB, round_up
from ...plots.answer import Row
from .sources import Source, totals

# One flat block is worth proposing if it saves this much, and this share of what its blocks cost.
SMALLEST_SAVING_BYTES = MiB
SMALLEST_SAVING_SHARE = 0.05


class Waste:
    """The waste after one event. `parts` add up to what is reserved."""

    def __init__(self, source: Source, played: Replay, layout: Layout, event: int, rules: Rules) -> None:
        moment = layout.after(event)
        sizes = moment.blocks.sizes
        taken = numpy.take(played.block_bytes, moment.numbers)
        rounded = numpy.minimum(round_up(sizes, rules.granule_bytes), taken)
        stranded = moment.stranded_by_block()
        gaps = sizes + stranded - taken

        by_block = {
            "requested": sizes,
            "rounding": rounded - sizes,
            "page_tails": taken - rounded,
            "stranded_gaps": gaps,
        }
        self.parts = DataFrame(by_block).sum().to_dict()
        reserved = played.used[event] if played.used else 0
        self.parts["pool_cache"] = reserved - sum(self.parts.values())

        self._blocks = source.blocks.iloc[moment.numbers].assign(wasted_bytes=stranded, pinned_bytes=gaps.clip(0))
        self._has_lines = source.has_lines
        self._rules = rules

    def by_size(self) -> list[Row]:
        return [row for row in totals(self._blocks, "bytes", "wasted_bytes") if row["wasted_bytes"]]

    def by_line(self) -> list[Row]:
        rows = totals(self._blocks, "line", "wasted_bytes", "held_bytes", "pinned_bytes")
        return [row for row in rows if row["wasted_bytes"] and self._has_lines]

    def flat_savings(self) -> list[Row]:
        """What each line would save if it made its small blocks, or its large ones, as one. The largest comes first."""
        groups = self._blocks.groupby(["line", self._blocks.bytes > self._rules.shared_max], as_index=False)
        table = groups.agg(blocks=("born", "size"), total=("bytes", "sum"), wasted=("wasted_bytes", "sum"))
        cost = table.total + table.wasted
        table["saved"] = cost - table.total.map(self._rules.segment)
        saves_enough = (table.saved >= SMALLEST_SAVING_BYTES) & (table.saved >= SMALLEST_SAVING_SHARE * cost)
        worthwhile = self._has_lines & (table.blocks > 1) & saves_enough
        return table[worthwhile].sort_values("saved", ascending=False).to_dict("records")
