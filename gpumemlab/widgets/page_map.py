"""The page map: which blocks, from which lines, keep each page reserved after any event."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import ipywidgets as widgets
import numpy
from pandas import DataFrame

from ..device.allocators import ALLOCATORS
from ..experiments.result import Result
from ..model.errors import InputError
from ..model.schema import known_name
from ..model.sizes import format_size
from ..plots import markup
from ..plots.answer import Answer, Row, Table
from ..plots.markup import Html
from ..plots.pages import COLOURS, PageMap, draw_maps, measured_maps, parts
from ..plots.style import Picture
from ..plots.text import counted
from .controls import Scale, Sliders, is_live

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
    notes: list[str]
    labels: dict[str, list[str]]  # further columns of `blocks`
    lines_after: Callable[[int], list[Row]] = lambda event: []

    @cached_property
    def blocks(self) -> DataFrame:
        """A row for each block. Events are counted from 1."""
        blocks = self.pages.layout.blocks
        columns = {
            "page": self.pages.numbers(blocks.starts),
            "size_bytes": blocks.sizes,
            "from event": blocks.born + 1,
            "freed at": numpy.where(blocks.died < self.pages.events, blocks.died + 1, numpy.nan),
        }
        return DataFrame(self.labels | columns)


def sources_of(result: Result, allocator: str | None) -> list[PageSource]:
    """Make a source of each pattern with an allocator, or with every allocator if that one was not measured."""
    record = result.record
    tables = result.tables
    if record.experiment != "fragmentation" or "blocks" not in tables:
        raise InputError(f"this result of {record.experiment} has no pages: give fragmentation's, or a trace")
    outcome = tables["outcome"]
    measured = set(outcome.allocator)
    if allocator and allocator not in measured:
        allocator = known_name("allocator", allocator, {*measured, *ALLOCATORS})
    if allocator in measured:
        outcome = outcome[outcome.allocator == allocator]
    maps = measured_maps(tables["blocks"], outcome)
    origin = f"{record.origin}: {record.provenance.gpu}"
    sources = []
    for (names, pages), stranded in zip(maps.items(), outcome.stranded_bytes.astype(float), strict=True):
        last = pages.events - 1
        is_confirmed = parts(pages.layout.after(last))["stranded"] == stranded
        sources.append(PageSource(pages, *names, origin, last, [] if is_confirmed else [UNCONFIRMED], {}))
    return sources


def show_pages(sources: list[PageSource], static: bool | None) -> Any:
    if not is_live(static):
        return StillMap(sources)
    if len(sources) == 1:
        return page_sliders(sources[0])
    titles = [f"{source.allocator}, {source.subject}" for source in sources]
    return widgets.Accordion(list(map(page_sliders, sources)), titles=titles, selected_index=0)


class PageView(Answer):
    """What a map says after one event."""

    def __init__(self, source: PageSource, event: int) -> None:
        self.source = source
        self.event = event
        self.moment = moment = source.pages.layout.after(event)
        self.parts = parts(moment)
        self.blocks = source.blocks.iloc[moment.numbers].assign(stranded_bytes=moment.stranded_by_block())

    def verdict(self) -> list[str]:
        source = self.source
        return [
            f"After event {self.event + 1:,} of {source.pages.events:,} in {source.subject}, {source.allocator} has "
            f"{format_size(sum(self.parts.values()))} reserved ({source.origin}). "
            f"{format_size(self.parts['stranded'])} is stranded: not allocated, yet it cannot be released.",
            *source.notes,
        ]

    def tables(self) -> list[Table]:
        worst_blocks = self.blocks.nlargest(MOST_LISTED, "stranded_bytes").query("stranded_bytes > 0")
        return [
            Table(self.source.lines_after(self.event), "Stranded memory, by line", most=MOST_LISTED),
            Table(worst_blocks.to_dict("records"), "The blocks that strand the most, in the gaps beside them"),
        ]

    def page(self, number: int) -> Table:
        """List the blocks that keep one page reserved."""
        numbers = self.source.pages.numbers
        kept = self.moment.kept
        keeps_the_page = (numbers(kept.starts) <= number) & (number <= numbers(kept.ends - 1))
        rows = self.blocks[keeps_the_page].to_dict("records")
        if not rows:
            return Table([], note=f"No block keeps page {number:,} reserved after this event.")
        return Table(
            rows, f"Page {number:,} is kept reserved by {counted(len(rows), 'block')}", exact=True, most=MOST_BLOCKS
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


def page_sliders(source: PageSource) -> Sliders:
    """Open at the source's first event."""
    pages = source.pages

    def draw(event: int, page: int) -> Html:
        view = PageView(source, event - 1)
        return markup.joined(
            markup.paragraphs(view.verdict()),
            markup.render(
                "widgets/tiles",
                pages=pages,
                tiles=pages.tiles(view.moment, MOST_TILES),
                parts=view.parts,
                marked_page=page,
                colours=COLOURS,
            ),
            markup.render("widgets/scrolling", body=markup.table(view.page(page))),
            *map(markup.table, view.tables()),
        )

    event = Scale("event", range(1, pages.events + 1), source.first_event + 1, highest=pages.events)
    page = Scale("page", range(pages.count), 0, highest=pages.count - 1)
    return Sliders(draw, [event, page])
