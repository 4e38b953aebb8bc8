"""Page maps as pictures: time runs to the right, and pages go up."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy

from ..model.sizes import round_up
from .colours import LIVE, RETURNED, STRANDED, YELLOW
from .marks import add_legend, finish
from .page_map import WHOLE_SEGMENT, Array, Moment, PageMap, Spans

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

COLOURS = {"live": LIVE, "stranded": STRANDED, "cached": YELLOW, "not held": RETURNED}  # in their order within a page
MOMENTS, STRIP_ROWS = 48, 256
ROWS_TO_FILL = 4  # the fewest in which a page can be drawn partly full
GOLDEN_RATIO = 0.618  # its multiples spread evenly over 0 to 1


def measured_maps(blocks: DataFrame, outcome: DataFrame) -> dict[tuple[str, str], PageMap]:
    """From a fragmentation run's tables, by allocator and pattern. Results of format 1 lack `taken_bytes`."""
    groups = blocks.groupby(["allocator", "pattern"])
    maps = {}
    for row in outcome.to_dict("records"):
        key = row["allocator"], row["pattern"]
        own = groups.get_group(key)
        spans = Spans(*(own[name].to_numpy(numpy.int64) for name in ("offset_bytes", "size_bytes", "born", "died")))
        events = int(max(spans.born.max() + 1, spans.died.max()))
        taken = own["taken_bytes"].to_numpy(numpy.int64) if "taken_bytes" in own else numpy.zeros(len(own), int)
        page = row["page_bytes"]
        if row["caches"]:
            segments = _segments(spans, taken, page, events)
            maps[key] = PageMap(spans, segments, _unit(spans, segments, page), page, events)
        else:
            touched = spans.rounded_out(page)
            not_taken = round_up(taken, page) - taken  # where large blocks are rounded to less than a page
            maps[key] = PageMap(spans, replace(touched, sizes=touched.sizes - not_taken), page, page, events)
    return maps


def _segments(blocks: Spans, taken: Array, page: int, events: int) -> Spans:
    """What a pool took for each block that reached a new page: at least the block's pages. It keeps them all."""
    touched = blocks.rounded_out(page)
    held: set[int] = set()
    segments = []
    for start, end, born, taken_bytes in numpy.array([touched.starts, touched.ends, touched.born, taken]).T.tolist():
        new_page = next((address for address in range(start, end, page) if address not in held), None)
        if new_page is not None:
            size = max(end - new_page, taken_bytes)
            held.update(range(new_page, new_page + size, page))
            segments.append((new_page, size, born, events))
    return Spans(*numpy.array(segments).T)


def _unit(blocks: Spans, segments: Spans, page: int) -> int:
    """A pool that lets a block cross from one segment into the next maps large pages, and gives each back alone."""
    first_blocks = blocks[numpy.searchsorted(blocks.born, segments.born)]
    crosses = (first_blocks.starts < segments.starts).any()
    large_sizes = segments.sizes[segments.sizes > page]
    return int(numpy.gcd.reduce(large_sizes)) if crosses and len(large_sizes) else WHOLE_SEGMENT


def draw_maps(maps: Mapping[tuple[str, str], PageMap], ax: Axes, title: str) -> Axes:
    """A strip for each (row, column) name."""
    from matplotlib.colors import to_rgba_array
    from matplotlib.patches import Patch

    palette = to_rgba_array(list(COLOURS.values()))
    rows = list(dict.fromkeys(row for row, _ in maps))
    columns = list(dict.fromkeys(column for _, column in maps))
    drawn: set[int] = set()
    for (row, column), pages in maps.items():
        x, y = columns.index(column), rows.index(row)
        strip = _strip(pages)
        drawn.update(numpy.unique(strip).tolist())
        extent = x - 0.47, x + 0.47, y + 0.45, y - 0.45
        ax.imshow(palette[strip], origin="lower", extent=extent, aspect="auto", interpolation="nearest")
    ax.set(xlim=(-0.5, len(columns) - 0.5), ylim=(len(rows) - 0.5, -0.5))
    ax.set_xticks(range(len(columns)), columns)
    ax.set_yticks(range(len(rows)), rows)
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    key = [Patch(color=colour, label=name) for name, colour in COLOURS.items()]
    add_legend(ax, handles=[key[state] for state in sorted(drawn)])
    return finish(ax, title, "time runs to the right, and pages go up", grid="", legend=False)


def _strip(pages: PageMap) -> Array:
    """A column for each moment, as indices into COLOURS."""
    columns = []
    numbers = lanes = numpy.empty(0, int)
    for event in numpy.linspace(0, pages.events - 1, MOMENTS).astype(int).tolist():
        moment = pages.at(event)
        lanes = _lanes(moment.numbers, numbers, lanes)
        numbers = moment.numbers
        columns.append(_borders(moment, lanes) / pages.page_bytes)

    lane_count = max(column.shape[1] for column in columns) - 1  # without the empty one
    heights = (numpy.arange(STRIP_ROWS) + 0.5) * lane_count / STRIP_ROWS
    lane_of_row, within_page = heights.astype(int), heights % 1
    if lane_count > STRIP_ROWS // ROWS_TO_FILL:
        within_page = numpy.arange(STRIP_ROWS) * GOLDEN_RATIO % 1
    strip = numpy.empty((STRIP_ROWS, MOMENTS), int)
    for index, borders in enumerate(columns):
        borders_of_row = borders.take(lane_of_row, axis=1, mode="clip")
        strip[:, index] = (borders_of_row <= within_page).sum(axis=0)
    return strip


def _lanes(numbers: Array, earlier_numbers: Array, earlier_lanes: Array) -> Array:
    """A page keeps its lane while it is held, and a new one takes the lowest that is free."""
    kept = numpy.isin(numbers, earlier_numbers, assume_unique=True)
    lanes = numpy.empty(len(numbers), int)
    lanes[kept] = earlier_lanes[numpy.searchsorted(earlier_numbers, numbers[kept])]
    free = numpy.setdiff1d(numpy.arange(len(numbers)), lanes[kept], assume_unique=True)
    lanes[~kept] = free[: (~kept).sum()]
    return lanes


def _borders(moment: Moment, lanes: Array) -> Array:
    """For each lane, where its live, stranded and cached bytes end. One empty lane follows the last."""
    borders = numpy.zeros((3, lanes.max(initial=0) + 2))
    borders[:, lanes] = numpy.cumsum([moment.live_bytes, moment.stranded_bytes, moment.cached_bytes], axis=0)
    return borders
