"""Memory page by page: the replay's accounting (`model.layout`) sorted into pages, and drawn over time."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy
from matplotlib.colors import to_rgba_array

from ..model.layout import WHOLE_SEGMENT, Array, Layout, Moment, Ranges
from ..model.sizes import ceil_div
from .colours import ALLOCATED, PALE, STRANDED, YELLOW
from .marks import finish

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

# In their order within a page.
COLOURS = {"allocated": ALLOCATED, "stranded": STRANDED, "cached": YELLOW, "not reserved": PALE}
MOST_SPARSE = 4  # pages that are drawn, for each that is reserved at the peak
STRIP_EVENTS = 48
STRIP_TILES = 64
HEIGHTS = numpy.linspace(0.02, 0.98, 25)  # within a tile of a strip, one for each row of pixels
HALF_SIDE = 0.46  # of a strip, in a cell of 1 by 1


class Coverage:
    """The bytes that some ranges cover, counted from the lowest address. The ranges are in order, and may overlap."""

    def __init__(self, ranges: Ranges) -> None:
        self._starts = ranges.starts
        # For the first 0, 1, 2... ranges: the highest address that they reach, and the bytes that they cover.
        self._ends = numpy.maximum.accumulate(numpy.append(-1, ranges.ends))
        new_bytes = numpy.minimum(ranges.sizes, numpy.diff(self._ends))
        self._totals = numpy.append(0, new_bytes.cumsum())
        self.total = int(self._totals[-1])

    def below(self, addresses: Array) -> Array:
        """Count the covered bytes below each address."""
        begun = numpy.searchsorted(self._starts, addresses)
        return self._totals[begun] - (self._ends[begun] - addresses).clip(0)

    def address(self, counts: Array) -> Array:
        """Find the addresses that have so many covered bytes below them. Past the total, they go on from the end."""
        index = numpy.searchsorted(self._totals[:-1], counts, "right")
        return self._ends[index] - (self._totals[index] - counts)


class PageMap:
    """A layout in pages. Each page that is ever reserved has one number, in address order."""

    def __init__(self, layout: Layout, page_bytes: int, events: int, peak_bytes: int = 0) -> None:
        self.layout = layout
        self.page_bytes = page_bytes
        self.events = events
        by_address = layout.segments[layout.segments.starts.argsort()]
        self._ever_reserved = Coverage(by_address.rounded_out(page_bytes))
        self.count = self._ever_reserved.total // page_bytes
        # Where addresses are never reused, the reserved pages would be specks among the rest, so only they are drawn.
        self.is_sparse = 0 < MOST_SPARSE * peak_bytes < self._ever_reserved.total
        self.places = ceil_div(peak_bytes, page_bytes) if self.is_sparse else self.count  # in a picture

    def numbers(self, addresses: Array) -> Array:
        return self._ever_reserved.below(addresses) // self.page_bytes

    def tiles(self, moment: Moment, most: int) -> Tiles:
        """Divide the pages that are drawn among at most so many tiles."""
        step = ceil_div(self.places, most)
        drawn = Coverage(moment.segments.rounded_out(self.page_bytes)) if self.is_sparse else self._ever_reserved
        borders = drawn.address(numpy.arange(0, self.places + step, step) * self.page_bytes)
        levels = numpy.diff([coverage.below(borders) for coverage in coverages(moment)])
        return Tiles(step, self.numbers(borders), levels.T / (step * self.page_bytes))


class Tiles(NamedTuple):
    step: int  # the pages in each
    borders: Array  # the number of each one's first page, and last that of the page after them all
    levels: Array  # for each, the share that each of `coverages` fills


def coverages(moment: Moment) -> list[Coverage]:
    """Give what is allocated, that with what is stranded, and all that is reserved."""
    return list(map(Coverage, [moment.blocks, moment.kept, moment.segments]))


def parts(moment: Moment) -> dict[str, int]:
    """Divide the reserved bytes."""
    allocated, kept, reserved = (coverage.total for coverage in coverages(moment))
    return {"allocated": allocated, "stranded": kept - allocated, "cached": reserved - kept}


def measured_maps(blocks: DataFrame, outcome: DataFrame) -> dict[tuple[str, str], PageMap]:
    """Make a map for each allocator and pattern of a fragmentation run, from the addresses that it measured."""
    groups = blocks.fillna(0).groupby(["allocator", "pattern"])  # what was not measured adds nothing
    maps = {}
    for row in outcome.to_dict("records"):
        key = (row["allocator"], row["pattern"])
        page = row["page_bytes"]
        columns = ["offset_bytes", "size_bytes", "born", "died", "taken_bytes"]
        *placed, taken = groups.get_group(key)[columns].to_numpy(numpy.int64).T
        ranges = Ranges(*placed)
        events = int(ranges.died.max())  # a block that is never freed dies after the last event
        if row["live_bytes"] == 0:  # so the last event is the last free
            events += 1
        touched = ranges.rounded_out(page)
        if row["caches"]:
            segments = _pool_segments(touched, taken, page, events)
            units = _unit(ranges, segments, page)
        else:
            not_taken = -taken % page  # some drivers round a large block to less than a page
            segments = replace(touched, sizes=touched.sizes - not_taken)
            units = numpy.where(not_taken, WHOLE_SEGMENT, page)
        maps[key] = PageMap(Layout(ranges, segments, units), page, events)
    return maps


def _pool_segments(touched: Ranges, taken: Array, page: int, events: int) -> Ranges:
    """Find what a pool took, and then kept, for each block that reached a new page: at least that block's pages."""
    reserved: set[int] = set()
    segments = []
    for start, end, born, taken_bytes in zip(touched.starts, touched.ends, touched.born, taken, strict=True):
        if new_pages := set(range(start, end, page)) - reserved:
            first = min(new_pages)
            size = max(end - first, taken_bytes)
            reserved.update(range(first, first + size, page))
            segments.append((first, size, born, events))
    return Ranges(*numpy.array(segments).T)


def _unit(blocks: Ranges, segments: Ranges, page: int) -> Array:
    """A pool that lets a block cross from one segment into the next maps large pages, and gives each back alone."""
    first_blocks = blocks[numpy.searchsorted(blocks.born, segments.born)]
    crosses = (first_blocks.starts < segments.starts).any()
    large_page = numpy.gcd.reduce(segments.sizes[segments.sizes > page])
    return large_page if crosses and large_page else WHOLE_SEGMENT


def draw_maps(maps: Mapping[tuple[str, str], PageMap], ax: Axes, title: str) -> Axes:
    """Draw a strip for each (row, column) name. Time runs to the right, and pages go up."""
    palette = to_rgba_array(list(COLOURS.values()))
    rows, columns = (list(dict.fromkeys(names)) for names in zip(*maps, strict=True))
    for (row, column), pages in maps.items():
        x = columns.index(column)
        y = rows.index(row)
        ax.imshow(
            palette[_strip(pages)],
            extent=(x - HALF_SIDE, x + HALF_SIDE, y - HALF_SIDE, y + HALF_SIDE),
            aspect="auto",
            interpolation="nearest",
        )
    ax.autoscale()
    ax.invert_yaxis()
    ax.set_xticks(range(len(columns)), columns)
    ax.set_yticks(range(len(rows)), rows)
    ax.set_frame_on(False)
    for name, colour in COLOURS.items():
        ax.fill([], color=colour, label=name)  # for the legend
    return finish(ax, title, "time runs to the right, and pages go up", grid="")


def _strip(pages: PageMap) -> Array:
    """Make a column of indices into COLOURS for each of some evenly spaced events. A tile fills from its bottom."""
    events = numpy.linspace(0, pages.events - 1, STRIP_EVENTS, dtype=int)
    levels = numpy.array([pages.tiles(pages.layout.after(event), STRIP_TILES).levels for event in events])
    first_reserved = levels.any(axis=2).argmax(axis=0)
    by_age = levels[:, first_reserved.argsort(kind="stable")]  # as addresses come in any order
    colours = numpy.sum(by_age[..., None] < HEIGHTS, axis=2)  # the levels that lie below each row of pixels
    return colours.reshape(STRIP_EVENTS, -1).T
