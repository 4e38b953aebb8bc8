"""The page map: which blocks, from which lines, keep each page reserved after any event."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import ipywidgets as widgets
import numpy

from ..device.allocators import ALLOCATORS
from ..experiments.result import Result
from ..model.errors import InputError
from ..model.schema import known_name
from ..model.sizes import ceil_div, exact_size, format_size
from ..plots import markup
from ..plots.answer import Answer, Row, Table
from ..plots.markup import Html
from ..plots.pages import COLOURS, PageMap, draw_maps, levels, measured_maps
from ..plots.style import Picture
from ..plots.text import counted
from .controls import Scale, SliderBox, is_live, labelled, show

MOST_TILES = 640
MOST_LISTED = 8
MOST_BLOCKS = 200
UNCONFIRMED = (
    "The map cannot tell what this allocator would release: some of what it shows as cached may be stranded. "
    "The result's `outcome` table has the measured figures."
)


@dataclass
class PageSource:
    """A map, with what is known of its blocks."""

    pages: PageMap
    allocator: str
    subject: str  # a pattern's or a file's name
    origin: str  # whether it was measured, and on what
    first_event: int  # the one to show first
    ids: Sequence[Hashable] = ()
    where: Sequence[str] = ()
    lines_after: Callable[[int], list[Row]] = lambda event: []
    notes: Sequence[str] = ()


def sources_of(result: Result, allocator: str | None) -> list[PageSource]:
    """Make a source of each pattern with an allocator, or with every allocator if that one was not measured."""
    if "blocks" not in result.tables or result.record.experiment != "fragmentation":
        raise InputError(f"this result of {result.record.experiment} has no pages: give fragmentation's, or a trace")
    outcome = result.tables["outcome"]
    measured = set(outcome.allocator)
    if allocator and allocator not in measured:
        allocator = known_name("allocator", allocator, {*measured, *ALLOCATORS})
    if allocator in measured:
        outcome = outcome[outcome.allocator == allocator]
    maps = measured_maps(result.tables["blocks"], outcome)
    origin = f"{result.record.origin}: {result.record.provenance.gpu}"
    sources = []
    for (names, pages), row in zip(maps.items(), outcome.to_dict("records"), strict=True):
        last = pages.events - 1
        is_confirmed = pages.layout.after(last).stranded_bytes == row.get("stranded_bytes")
        sources.append(PageSource(pages, *names, origin, last, notes=[] if is_confirmed else [UNCONFIRMED]))
    return sources


def show_pages(sources: list[PageSource], static: bool | None) -> Any:
    return PageSlider(sources) if is_live(static) else StillMap(sources)


class PageView(Answer):
    """What a map says after one event."""

    def __init__(self, source: PageSource, event: int) -> None:
        self.source, self.event, self.pages = source, event, source.pages
        self.moment = moment = self.pages.layout.after(event)
        self.parts = {
            "allocated": moment.requested_bytes,
            "stranded": moment.stranded_bytes,
            "cached": moment.cached_bytes,
        }
        self.lines = source.lines_after(event)

    def verdict(self) -> list[str]:
        source = self.source
        sentences = [
            f"After event {self.event + 1:,} of {self.pages.events:,} in {source.subject}, {source.allocator} has "
            f"{format_size(sum(self.parts.values()))} reserved ({source.origin}). "
            f"{format_size(self.parts['stranded'])} is stranded: not allocated, yet it cannot be released."
        ]
        if self.lines:
            worst = self.lines[0]
            sentences.append(f"Blocks from {worst['line']} strand the most: {format_size(worst['stranded_bytes'])}.")
        return [*sentences, *source.notes]

    def tables(self) -> list[Table]:
        return [
            Table(self.lines, "Stranded memory, by line", most=MOST_LISTED),
            Table(self.worst_blocks(), "The blocks that strand the most, in the gaps beside them"),
        ]

    def worst_blocks(self) -> list[Row]:
        stranded = self.moment.stranded_by_block()
        worst = numpy.argsort(-stranded, kind="stable")[:MOST_LISTED]
        return [self._block_row(index) | {"stranded_bytes": int(stranded[index])} for index in worst if stranded[index]]

    def _block_row(self, index: int) -> Row:
        source, number, block = self.source, self.moment.numbers[index], self.moment.blocks[index]
        row = {
            "page": int(self.pages.numbers(block.starts)),
            "block": str(source.ids[number] if source.ids else number),
            "size_bytes": int(block.sizes),
            "from event": int(block.born) + 1,
            "freed at": int(block.died) + 1 if block.died < self.pages.events else None,
        }
        return row | {"line": source.where[number]} if source.where else row

    def page(self, number: int) -> Table:
        """List the blocks that keep one page reserved."""
        start, kept = self.pages.address(number), self.moment.kept
        end = start + self.pages.page_bytes
        allocated, with_stranded, reserved = levels(self.moment, start, end)[0].tolist()
        if not with_stranded:
            return Table([], note=f"Page {number:,} is {'cached' if reserved else 'not reserved'} after this event.")
        keeps_the_page = (kept.starts < end) & (kept.ends > start)
        rows = list(map(self._block_row, numpy.flatnonzero(keeps_the_page)))
        title = (
            f"Page {number:,} has {exact_size(allocated)} allocated and {exact_size(with_stranded - allocated)} "
            f"stranded. It is kept reserved by {counted(len(rows), 'block')}"
        )
        return Table(rows, title, exact=True, most=MOST_BLOCKS)

    def tiles(self, marked_page: int) -> Html:
        pages = self.pages
        step = ceil_div(pages.places, MOST_TILES)  # pages in a tile
        borders = pages.drawn_at(self.moment, numpy.arange(0, pages.places + step, step))
        shares = levels(self.moment, borders[:-1], borders[1:]) / (step * pages.page_bytes)
        tiles = list(zip(pairwise(pages.numbers(borders)), shares.tolist(), strict=True))
        return markup.render(
            "widgets/tiles", view=self, tiles=tiles, step=step, marked_page=marked_page, colours=COLOURS
        )


class StillMap(Picture):
    """A page map without a slider: a picture of all its events, and under it the tables for one."""

    def __init__(self, sources: list[PageSource]) -> None:
        first = sources[0]
        super().__init__(first.origin)
        self.view = PageView(first, first.first_event)
        stranded = format_size(self.view.parts["stranded"])
        title = f"With {first.allocator}, {first.subject} strands {stranded} after event {first.first_event + 1:,}"
        draw_maps({(source.allocator, source.subject): source.pages for source in sources}, self.axes[0], title)

    def _repr_html_(self) -> str:
        return markup.joined(self.html(), self.view.html())._repr_html_()

    def __repr__(self) -> str:
        return repr(self.view)


class PageSlider(widgets.VBox):
    def __init__(self, sources: list[PageSource]) -> None:
        super().__init__()
        options = [(f"{source.allocator}, {source.subject}", source) for source in sources]
        self.choice = widgets.Dropdown(options=options, **labelled("pattern"))
        self.choice.layout.display = "none" if len(sources) == 1 else None
        self.choice.observe(self._open, "index")
        self.face, self.tables = widgets.HTML(), widgets.HTML()
        self.blocks = widgets.HTML(layout={"max_height": "15em", "overflow": "auto"})
        self._open()

    def _open(self, change: object = None) -> None:
        _, self._source = self.choice.options[self.choice.index]
        pages, event = self._source.pages, self._source.first_event
        worst = PageView(self._source, event).worst_blocks()
        page = worst[0]["page"] if worst else 0
        self.event = SliderBox(Scale("event", range(1, pages.events + 1), bounded=True), event + 1, self._draw)
        self.page = SliderBox(Scale("page", range(pages.count), bounded=True), page, self._draw)
        self.slider = self.event.slider
        # The page's control stays in view of the tiles, and above what changes its height.
        self.children = [self.choice, self.event, self.page, self.face, self.blocks, self.tables]
        self._draw()

    def _draw(self) -> None:
        view = PageView(self._source, self.event.value - 1)
        show(self.face, markup.paragraphs(view.verdict()), view.tiles(self.page.value))
        show(self.blocks, markup.table(view.page(self.page.value)))
        show(self.tables, *map(markup.table, view.tables()))
