"""Memory page by page: the replay's accounting (`model.layout`) sorted into pages, and drawn over time."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy
from matplotlib.colors import to_rgba_array
from matplotlib.patches import Patch

from ..model.layout import WHOLE_SEGMENT, Array, Layout, Moment, Ranges
from .colours import ALLOCATED, RETURNED, STRANDED, YELLOW
from .marks import add_legend, finish

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame

# In their order within a page.
COLOURS = {"allocated": ALLOCATED, "stranded": STRANDED, "cached": YELLOW, "not reserved": RETURNED}
MOST_PAGES = 1 << 20  # at once; past that, a page of the map stands for several real ones
MOST_SPARSE = 4  # pages that are drawn, for each that is reserved at the peak
MOMENTS, STRIP_ROWS = 48, 256
ROWS_TO_FILL = 4  # the fewest in which a page can be drawn partly full
GOLDEN_RATIO = 0.618  # its multiples spread evenly over 0 to 1


class _Coverage:
    """The bytes that some ranges cover, counted from the lowest address. The ranges are in order, and may overlap."""

    def __init__(self, ranges: Ranges) -> None:
        self._ends = numpy.maximum.accumulate(numpy.append(-1, ranges.ends))
        self._totals = numpy.append(0, numpy.minimum(ranges.sizes, numpy.diff(self._ends)).cumsum())
        self.total = int(self._totals[-1])

    def below(self, addresses: Array) -> Array:
        """Count the covered bytes below each address."""
        index = numpy.searchsorted(self._ends[:-1], addresses)
        return numpy.maximum(self._totals[index] - (self._ends[index] - addresses).clip(0), self._totals[index - 1])

    def every(self, step: int) -> Array:
        """Find the address of one covered byte in every `step`."""
        counts = numpy.arange(0, self.total, step)
        index = numpy.searchsorted(self._totals, counts, "right")
        return self._ends[index] - (self._totals[index] - counts)


class PageMap:
    """A layout in pages. Each page that is ever reserved has one number, in address order."""

    def __init__(self, layout: Layout, page_bytes: int, events: int) -> None:
        self.layout, self.events = layout, events
        segments = layout.segments[numpy.argsort(layout.segments.starts)]
        changes = numpy.bincount(segments.born, segments.sizes, events + 1)
        changes -= numpy.bincount(segments.died, segments.sizes, events + 1)
        peak_bytes = min(changes.cumsum().max(), segments.total_bytes())
        while peak_bytes > MOST_PAGES * page_bytes:
            page_bytes *= 2
        self.page_bytes = page_bytes
        self._ever_reserved = _Coverage(segments.rounded_out(page_bytes))
        self.count = self._ever_reserved.total // page_bytes
        # Where addresses are never reused, the reserved pages would be specks among all the others.
        self.draws_every_page = self.count * page_bytes <= MOST_SPARSE * max(peak_bytes, page_bytes)

    def after(self, event: int) -> tuple[Moment, Array, Array, Array]:
        """Give the moment, and for each reserved page its number, its address and its bytes of each colour."""
        moment = self.layout.after(event)
        addresses = _Coverage(moment.segments.rounded_out(self.page_bytes)).every(self.page_bytes)
        allocated, kept, reserved = (
            coverage.below(addresses + self.page_bytes) - coverage.below(addresses)
            for coverage in map(_Coverage, [moment.blocks, moment.kept, moment.segments])
        )
        kept = numpy.minimum(kept, reserved)
        numbers = self._ever_reserved.below(addresses) // self.page_bytes
        return moment, numbers, addresses, numpy.column_stack([allocated, kept - allocated, reserved - kept])

    def to_draw(self, numbers: Array, amounts: Array) -> tuple[Array, Array]:
        """Add the pages that are not reserved, if they are drawn, so that each page keeps its place."""
        if not self.draws_every_page:
            return numbers, amounts
        every_page = numpy.zeros((self.count, 3), int)
        every_page[numbers] = amounts
        return numpy.arange(self.count), every_page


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
        else:  # some drivers round a large block to less than a page
            layout = Layout(ranges, replace(touched, sizes=touched.sizes - (-taken % page)), page)
        maps[key] = PageMap(layout, page, events)
    return maps


def _pool_segments(touched: Ranges, taken: Array, page: int, events: int) -> Ranges:
    """Find what a pool took, and then kept, for each block that reached a new page: at least that block's pages."""
    reserved: set[int] = set()
    segments = []
    for start, end, born, taken_bytes in zip(touched.starts, touched.ends, touched.born, taken, strict=True):
        if new_pages := [address for address in range(start, end, page) if address not in reserved]:
            size = max(end - new_pages[0], taken_bytes)
            reserved.update(range(new_pages[0], new_pages[0] + size, page))
            segments.append((new_pages[0], size, born, events))
    return Ranges(*numpy.array(segments).T)


def _unit(blocks: Ranges, segments: Ranges, page: int) -> int:
    """A pool that lets a block cross from one segment into the next maps large pages, and gives each back alone."""
    crosses = (blocks.starts[numpy.searchsorted(blocks.born, segments.born)] < segments.starts).any()
    large_page = numpy.gcd.reduce(segments.sizes[segments.sizes > page])
    return int(large_page) if crosses and large_page else WHOLE_SEGMENT


def draw_maps(maps: Mapping[tuple[str, str], PageMap], ax: Axes, title: str) -> Axes:
    """Draw a strip for each (row, column) name. Time runs to the right, and pages go up."""
    palette = to_rgba_array(list(COLOURS.values()))
    rows, columns = (list(dict.fromkeys(names)) for names in zip(*maps, strict=True))
    for (row, column), pages in maps.items():
        x, y = columns.index(column), rows.index(row)
        extent = x - 0.47, x + 0.47, y + 0.45, y - 0.45
        ax.imshow(palette[_strip(pages)], origin="lower", extent=extent, aspect="auto", interpolation="nearest")
    ax.set(xlim=(-0.5, len(columns) - 0.5), ylim=(len(rows) - 0.5, -0.5))
    ax.set_xticks(range(len(columns)), columns)
    ax.set_yticks(range(len(rows)), rows)
    ax.tick_params(length=0)
    ax.spines[:].set_visible(False)
    add_legend(ax, handles=[Patch(color=colour, label=name) for name, colour in COLOURS.items()])
    return finish(ax, title, "time runs to the right, and pages go up", grid="", legend=False)


def _strip(pages: PageMap) -> Array:
    """Make a column of indices into COLOURS for each of some evenly spaced events."""
    borders = []  # for each page, where each of its colours ends
    for event in numpy.linspace(0, pages.events - 1, MOMENTS, dtype=int):
        _, numbers, _, amounts = pages.after(event)
        borders.append(pages.to_draw(numbers, amounts)[1].cumsum(axis=1) / pages.page_bytes)
    count, rows = max(map(len, borders)), numpy.arange(STRIP_ROWS)
    page_of_row, within_page = numpy.divmod((rows + 0.5) * count / STRIP_ROWS, 1)
    if count > STRIP_ROWS // ROWS_TO_FILL:
        within_page = rows * GOLDEN_RATIO % 1
    padded = (numpy.pad(each, [(0, count + 1 - len(each)), (0, 0)]) for each in borders)
    drawn = numpy.array([each[page_of_row.astype(int)] for each in padded])
    first_reserved = drawn.any(axis=2).argmax(axis=0)  # addresses come in any order, so the pages go up by age
    return (drawn <= within_page[:, None]).sum(axis=2).T[first_reserved.argsort(kind="stable")]
