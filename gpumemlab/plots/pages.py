"""Memory page by page: the replay's accounting (`model.layout`) sorted into pages, and drawn over time."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy
from matplotlib.colors import to_rgba_array
from matplotlib.patches import Patch

from ..model.layout import WHOLE_SEGMENT, Array, Layout, Moment, Ranges
from ..model.sizes import ceil_div
from .colours import ALLOCATED, RETURNED, STRANDED, YELLOW
from .marks import add_legend, finish

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

# In their order within a page.
COLOURS = {"allocated": ALLOCATED, "stranded": STRANDED, "cached": YELLOW, "not reserved": RETURNED}
MOST_SPARSE = 4  # pages that are drawn, for each that is reserved at the peak
MOMENTS, STRIP_ROWS = 48, 256
HALF_WIDTH, HALF_HEIGHT = 0.47, 0.45  # of a strip, in a cell of 1 by 1
ROWS_TO_FILL = 4  # the fewest in which a page can be drawn partly full
GOLDEN_RATIO = 0.618  # its multiples spread evenly over 0 to 1


class _Coverage:
    """The bytes that some ranges cover, counted from the lowest address. The ranges are in order, and may overlap."""

    def __init__(self, ranges: Ranges) -> None:
        # For each range: the highest address reached so far, and the bytes covered up to there.
        self._ends = numpy.maximum.accumulate(numpy.append(-1, ranges.ends))
        new_bytes = numpy.minimum(ranges.sizes, numpy.diff(self._ends))
        self._totals = numpy.append(0, new_bytes.cumsum())
        self.total = int(self._totals[-1])

    def below(self, addresses: Array) -> Array:
        """Count the covered bytes below each address."""
        index = numpy.searchsorted(self._ends[:-1], addresses)
        up_to_the_end = (self._ends[index] - addresses).clip(0)
        return numpy.maximum(self._totals[index] - up_to_the_end, self._totals[index - 1])

    def address(self, counts: Array) -> Array:
        """Find the addresses that have so many covered bytes below them. Past the total, they go on from the end."""
        index = numpy.searchsorted(self._totals[:-1], counts, "right")
        return self._ends[index] - (self._totals[index] - counts)


class PageMap:
    """A layout in pages. Each page that is ever reserved has one number, in address order."""

    def __init__(self, layout: Layout, page_bytes: int, events: int, peak_bytes: int = 0) -> None:
        self.layout, self.page_bytes, self.events = layout, page_bytes, events
        by_address = layout.segments[layout.segments.starts.argsort()]
        self._ever_reserved = _Coverage(by_address.rounded_out(page_bytes))
        self.count = self._ever_reserved.total // page_bytes
        # Where addresses are never reused, the reserved pages would be specks among the rest, so only they are drawn.
        self.is_sparse = 0 < MOST_SPARSE * peak_bytes < self._ever_reserved.total
        self.places = ceil_div(peak_bytes, page_bytes) if self.is_sparse else self.count  # in a picture

    def numbers(self, addresses: Array) -> Array:
        return self._ever_reserved.below(addresses) // self.page_bytes

    def address(self, number: int) -> int:
        return self._ever_reserved.address(number * self.page_bytes)

    def drawn_at(self, moment: Moment, places: Array) -> Array:
        """Find the address of the page that a picture shows at each place."""
        drawn = _Coverage(moment.segments.rounded_out(self.page_bytes)) if self.is_sparse else self._ever_reserved
        return drawn.address(places * self.page_bytes)


def levels(moment: Moment, starts: Array, ends: Array) -> Array:
    """Count three things between each two addresses: the allocated bytes, those with the stranded, and the reserved."""
    coverages = map(_Coverage, [moment.blocks, moment.kept, moment.segments])
    return numpy.column_stack([coverage.below(ends) - coverage.below(starts) for coverage in coverages])


def measured_maps(blocks: DataFrame, outcome: DataFrame) -> dict[tuple[str, str], PageMap]:
    """Make a map for each allocator and pattern of a fragmentation run, from the addresses that it measured."""
    groups = blocks.assign(taken_bytes=blocks.get("taken_bytes", 0)).groupby(["allocator", "pattern"])
    maps = {}
    for row in outcome.itertuples():
        key, page = (row.allocator, row.pattern), row.page_bytes
        columns = ["offset_bytes", "size_bytes", "born", "died", "taken_bytes"]
        *placed, taken = groups.get_group(key)[columns].to_numpy(numpy.int64).T
        ranges = Ranges(*placed)
        events = int(max(ranges.born.max() + 1, ranges.died.max()))
        touched = ranges.rounded_out(page)
        if row.caches:
            segments = _pool_segments(touched, taken, page, events)
            layout = Layout(ranges, segments, _unit(ranges, segments, page))
        else:
            not_taken = -taken % page  # some drivers round a large block to less than a page
            segments = replace(touched, sizes=touched.sizes - not_taken)
            layout = Layout(ranges, segments, numpy.where(not_taken, WHOLE_SEGMENT, page))
        maps[key] = PageMap(layout, page, events)
    return maps


def _pool_segments(touched: Ranges, taken: Array, page: int, events: int) -> Ranges:
    """Find what a pool took, and then kept, for each block that reached a new page: at least that block's pages."""
    reserved: set[int] = set()
    segments = []
    for start, end, born, taken_bytes in zip(touched.starts, touched.ends, touched.born, taken, strict=True):
        new_pages = [address for address in range(start, end, page) if address not in reserved]
        if new_pages:
            size = max(end - new_pages[0], taken_bytes)
            reserved.update(range(new_pages[0], new_pages[0] + size, page))
            segments.append((new_pages[0], size, born, events))
    return Ranges(*numpy.array(segments).T)


def _unit(blocks: Ranges, segments: Ranges, page: int) -> int:
    """A pool that lets a block cross from one segment into the next maps large pages, and gives each back alone."""
    first_blocks = blocks[numpy.searchsorted(blocks.born, segments.born)]
    crosses = (first_blocks.starts < segments.starts).any()
    large_page = numpy.gcd.reduce(segments.sizes[segments.sizes > page])
    return int(large_page) if crosses and large_page else WHOLE_SEGMENT


def draw_maps(maps: Mapping[tuple[str, str], PageMap], ax: Axes, title: str) -> Axes:
    """Draw a strip for each (row, column) name. Time runs to the right, and pages go up."""
    palette = to_rgba_array(list(COLOURS.values()))
    rows, columns = (list(dict.fromkeys(names)) for names in zip(*maps, strict=True))
    for (row, column), pages in maps.items():
        x, y = columns.index(column), rows.index(row)
        extent = x - HALF_WIDTH, x + HALF_WIDTH, y + HALF_HEIGHT, y - HALF_HEIGHT
        ax.imshow(palette[_strip(pages)], origin="lower", extent=extent, aspect="auto", interpolation="nearest")
    ax.set(xlim=(-0.5, len(columns) - 0.5), ylim=(len(rows) - 0.5, -0.5))
    ax.set_xticks(range(len(columns)), columns)
    ax.set_yticks(range(len(rows)), rows)
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    add_legend(ax, handles=[Patch(color=colour, label=name) for name, colour in COLOURS.items()])
    return finish(ax, title, "time runs to the right, and pages go up", grid="", legend=False)


def _strip(pages: PageMap) -> Array:
    """Make a column of indices into COLOURS for each of some evenly spaced events.

    Each row of pixels stands for one byte of one page, and takes the colour of that byte.
    """
    rows = numpy.arange(STRIP_ROWS)
    places, within_page = numpy.divmod((rows + 0.5) * pages.places / STRIP_ROWS, 1)
    if pages.places > STRIP_ROWS // ROWS_TO_FILL:
        within_page = rows * GOLDEN_RATIO % 1
    columns = []
    for moment in map(pages.layout.after, numpy.linspace(0, pages.events - 1, MOMENTS, dtype=int)):
        starts = pages.drawn_at(moment, places.astype(int))
        columns.append(levels(moment, starts, starts + pages.page_bytes))
    first_reserved = numpy.any(columns, axis=2).argmax(axis=0)  # addresses come in any order, so pages go up by age
    colours = numpy.sum(columns <= within_page[:, None] * pages.page_bytes, axis=2)
    return colours.T[first_reserved.argsort(kind="stable")]
