"""The memory that is reserved beyond what is allocated, and the lines that are to blame."""

from __future__ import annotations

import numpy

from ...model.layout import Layout
from ...model.replay import Replay
from ...model.rules import Rules
from ...model.sizes import MiB, round_up
from ...plots.answer import Row
from .usage import Usage, totals

# One flat block is worth proposing if it saves this much, and this share of what its blocks cost.
SMALLEST_SAVING_BYTES, SMALLEST_SAVING_SHARE = MiB, 0.05


class Waste:
    """The waste after one event. `parts` add up to what is reserved."""

    def __init__(self, usage: Usage, played: Replay, layout: Layout, event: int, rules: Rules) -> None:
        moment = layout.after(event)
        sizes, taken = moment.blocks.sizes, numpy.asarray(played.block_bytes)[moment.numbers]
        rounded = numpy.minimum(round_up(sizes, rules.granule_bytes), taken)
        stranded = moment.stranded_by_block()
        self._has_lines, self._rules = usage.has_lines, rules
        self._blocks = usage.blocks.iloc[moment.numbers].assign(
            wasted=stranded, gaps=(sizes + stranded - taken).clip(0)
        )
        parts = {
            "requested": sizes.sum(),
            "rounding": (rounded - sizes).sum(),
            "page_tails": (taken - rounded).sum(),
            "stranded_gaps": (sizes + stranded - taken).sum(),
            "pool_cache": sum(played.used[event : event + 1]) - (sizes + stranded).sum(),
        }
        self.parts = {name: int(size) for name, size in parts.items()}

    def by_size(self) -> list[Row]:
        return [row for row in totals(self._blocks, "bytes", wasted_bytes="wasted") if row["wasted_bytes"]]

    def by_line(self) -> list[Row]:
        rows = totals(self._blocks, "line", wasted_bytes="wasted", held_bytes="bytes", pinned_bytes="gaps")
        return [row for row in rows if row["wasted_bytes"] and self._has_lines]

    def flat_savings(self) -> list[Row]:
        """What each line would save if it made its small blocks, or its large ones, as one. The largest comes first."""
        blocks, rules = self._blocks, self._rules
        groups = blocks.groupby(["line", blocks.bytes > rules.shared_max], as_index=False)
        table = groups.agg(blocks=("born", "size"), total=("bytes", "sum"), wasted=("wasted", "sum"))
        cost = table.total + table.wasted
        table["saved"] = cost - table.total.map(rules.segment)
        worthwhile = (
            self._has_lines
            & (table.blocks > 1)
            & (table.saved >= (SMALLEST_SAVING_SHARE * cost).clip(SMALLEST_SAVING_BYTES))
        )
        return table[worthwhile].sort_values("saved", ascending=False).to_dict("records")
