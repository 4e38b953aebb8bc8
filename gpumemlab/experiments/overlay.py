"""Several runs of one experiment in one plot."""

from __future__ import annotations

import textwrap
from collections.abc import Collection, Sequence

import pandas

from ..plots.colours import SERIES
from ..plots.marks import bars_height
from ..plots.style import Picture
from ..results.results import Bundle
from . import find

MAX_RUNS = len(SERIES)
LABEL_COLUMNS = 80
LEGEND_COLUMNS = 28


def overlay(experiment: str, runs: Sequence[tuple[str, Bundle]], allocators: Collection[str] = ()) -> Picture | None:
    """Draw the first MAX_RUNS of the labelled runs, under the first one's finding. Return None if they have no rows."""
    plot = find(experiment).overlay
    tables: dict[str, pandas.DataFrame] = {}
    title = ""
    for number, (label, bundle) in enumerate(runs[:MAX_RUNS], 1):
        if plot.name not in bundle.record.plots:
            continue
        table = bundle.table(plot.table)
        if allocators:
            table = table[table.allocator.isin(allocators)]
        name = f"{label[:LABEL_COLUMNS].strip()} ({bundle.record.origin})"
        if name in tables:
            name += f", run {number}"
        if len(table):
            tables[name] = table.assign(origin=textwrap.fill(name, LEGEND_COLUMNS))
            title = title or f"{name}: {bundle.record.plots[plot.name]}"
    if not tables:
        return None

    picture = Picture(f"The first {MAX_RUNS} of {len(runs)} runs" if len(runs) > MAX_RUNS else "")
    _, legend = plot.draw(pandas.concat(tables.values()), title, picture.axes[0]).get_legend_handles_labels()
    legend_lines = len("\n".join(legend).splitlines())
    picture.set_figheight(max(picture.get_figheight(), bars_height(legend_lines)))
    return picture
