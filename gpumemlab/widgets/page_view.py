"""What a page map says after one event: the tiles, and the lines and blocks that pin them."""

from __future__ import annotations

from dataclasses import dataclass

import numpy

from ..model.sizes import ceil_div, exact_size, format_size
from ..plots import markup
from ..plots.answer import Answer, Row
from ..plots.page_map import Array, Moment
from ..plots.pages import COLOURS
from ..plots.rendering import Html, render
from ..plots.text import counted
from .page_sources import PageSource

MOST_TILES = 640
MOST_SPARSE = 4  # pages that are drawn, for each that is held at the peak
MOST_LISTED = 8
MOST_NAMED = 2
MOST_BLOCKS = 200


@dataclass(frozen=True)
class Tile:
    """One page, or several side by side."""

    first: int
    last: int
    capacity_bytes: int
    live_bytes: int
    stranded_bytes: int
    cached_bytes: int


@dataclass(frozen=True)
class Stretch:
    """A page with live bytes, or the pages of one gap, by their places in a Moment."""

    first: int
    last: int
    stranded_bytes: int


class PageView(Answer):
    def __init__(self, source: PageSource, event: int) -> None:
        self.source, self.event = source, event
        self.moment = moment = source.pages.at(event)
        self.parts = {
            "live": int(moment.live_bytes.sum()),
            "stranded": int(moment.stranded_bytes.sum()),
            "cached": int(moment.cached_bytes.sum()),
        }
        self.lines = source.lines_after(event)
        self._worst = _worst_stretches(moment)

    def sentences(self) -> list[str]:
        source, stranded = self.source, self.parts["stranded"]
        lines = [
            f"After event {self.event + 1:,} of {source.pages.events:,}, {source.allocator} holds "
            f"{format_size(sum(self.parts.values()))}, of which {format_size(stranded)} is stranded ({source.origin})."
        ]
        if self.lines:
            worst = self.lines[0]
            lines.append(
                f"The line that pins most is {worst['pinned by line']}: {format_size(worst['stranded_bytes'])}."
            )
        if source.pages.pages_in_one > 1:
            lines.append(f"At this size, each page of the map stands for {source.pages.pages_in_one:,} real ones.")
        return lines + source.notes

    @property
    def worst_page(self) -> int:
        """The number of the first page that is listed."""
        return int(self.moment.numbers[self._worst[0].first]) if self._worst else 0

    def tiles(self, marked_page: int) -> Html:
        pages = self.source.pages
        return render(
            "widgets/tiles",
            marked_page=marked_page,
            tiles=self._tiles(),
            every_page=self._draws_every_page,
            some_not_held=len(self.moment.numbers) < pages.count,
            held=counted(len(self.moment.numbers), "page"),
            page_bytes=pages.page_bytes,
            parts=self.parts,
            colours=COLOURS,
        )

    @property
    def _draws_every_page(self) -> bool:
        """Then a page keeps its place too. But where addresses are never reused, the held pages would be specks."""
        pages = self.source.pages
        return pages.count <= max(MOST_TILES, MOST_SPARSE * pages.most_held)

    def _tiles(self) -> list[Tile]:
        moment, pages = self.moment, self.source.pages
        numbers = moment.numbers
        amounts = numpy.array([moment.live_bytes, moment.stranded_bytes, moment.cached_bytes])
        if self._draws_every_page:
            numbers, held_amounts = numpy.arange(pages.count), amounts
            amounts = numpy.zeros((3, pages.count), numpy.int64)
            amounts[:, moment.numbers] = held_amounts
        if not len(numbers):
            return []
        starts = numpy.arange(0, len(numbers), ceil_div(len(numbers), MOST_TILES))
        ends = numpy.append(starts[1:], len(numbers))
        sums = numpy.add.reduceat(amounts, starts, axis=1)
        columns = numpy.array([numbers[starts], numbers[ends - 1], (ends - starts) * pages.page_bytes, *sums])
        return [Tile(*values) for values in columns.T.tolist()]

    def listings(self) -> list[list[Row]]:
        return [self.lines[:MOST_LISTED], list(map(self._stretch_row, self._worst))]

    def tables(self) -> Html:
        """The listings, each under a line that says how much of the whole it is."""
        lines, pages = self.listings()
        pieces = []
        if lines:
            pieces += [_caption(len(lines), len(self.lines), "line"), markup.table(lines)]
        if pages:
            listed = sum(stretch.last - stretch.first + 1 for stretch in self._worst)
            total = int(numpy.count_nonzero(self.moment.stranded_bytes))
            pieces += [_caption(listed, total, "page"), markup.table(pages)]
        return markup.joined(*pieces)

    def _stretch_row(self, stretch: Stretch) -> Row:
        first, last = self.moment.numbers[[stretch.first, stretch.last]]
        return {
            "page": f"{first:,}" if first == last else f"{first:,} to {last:,}",
            "stranded_bytes": stretch.stranded_bytes,
            "pinned by block": self._named(self.moment.pinning(stretch.first)),
        }

    def _named(self, blocks: Array) -> str:
        rows = map(self._block_row, blocks[:MOST_NAMED].tolist())
        text = ", ".join(f"{row.get('where') or row['block']} ({format_size(row['size_bytes'])})" for row in rows)
        if len(blocks) > MOST_NAMED:
            text += f" and {len(blocks) - MOST_NAMED:,} more"
        return text

    def _block_row(self, block: int) -> Row:
        source, blocks = self.source, self.source.pages.blocks
        row = {
            "block": str(source.ids[block] if source.ids else block),
            "size_bytes": int(blocks.sizes[block]),
            "from event": int(blocks.born[block]) + 1,
            "freed at": int(blocks.died[block]) + 1 if blocks.died[block] < source.pages.events else None,
        }
        if source.where:
            row["where"] = source.where[block]
        return row

    def page(self, number: int) -> Html:
        """What pins one page."""
        moment = self.moment
        index = int(numpy.searchsorted(moment.numbers, number))
        if number not in moment.numbers[index : index + 1]:
            return markup.paragraphs([f"Page {number:,} is not held after this event."])
        blocks = moment.pinning(index)
        if not len(blocks):
            return markup.paragraphs([f"No block pins page {number:,}: it is in the pool's cache."])
        live, stranded = int(moment.live_bytes[index]), int(moment.stranded_bytes[index])
        sentence = (
            f"Page {number:,} has {exact_size(live)} live and {exact_size(stranded)} stranded. "
            f"It is pinned by {counted(len(blocks), 'block')}"
        )
        sentence += ":" if live else " elsewhere in its segment:"
        rows = list(map(self._block_row, blocks.tolist()))
        return render("widgets/pins", sentence=sentence, table=markup.table(rows, MOST_BLOCKS))


def _worst_stretches(moment: Moment) -> list[Stretch]:
    if not moment.stranded_bytes.any():
        return []
    in_a_gap = (moment.live_bytes == 0) & (moment.stranded_bytes > 0)
    continues_a_gap = in_a_gap & numpy.append(False, in_a_gap[:-1])
    continues_a_gap &= ~numpy.isin(numpy.arange(len(in_a_gap)), moment.first_pinned)  # another segment starts there
    firsts = numpy.flatnonzero(~continues_a_gap)
    lasts = numpy.append(firsts[1:], len(in_a_gap)) - 1
    stranded = numpy.add.reduceat(moment.stranded_bytes, firsts)
    worst = numpy.argsort(-stranded, kind="stable")[:MOST_LISTED]
    return [Stretch(int(firsts[n]), int(lasts[n]), int(stranded[n])) for n in worst if stranded[n]]


def _caption(listed: int, total: int, noun: str) -> Html:
    if listed == total:
        return markup.paragraphs([], f"Stranded memory, by {noun}")
    return markup.paragraphs([], f"The {listed:,} of {counted(total, noun)} with most stranded memory")
