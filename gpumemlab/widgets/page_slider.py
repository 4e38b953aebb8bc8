"""The page map of a live notebook."""

from __future__ import annotations

import ipywidgets as widgets

from ..plots import markup
from .controls import SliderBox, labelled, show
from .page_sources import PageSource
from .page_view import PageView
from .scales import Scale


class PageSlider(widgets.VBox):
    def __init__(self, sources: list[PageSource]) -> None:
        self._sources = sources
        names = [f"{source.allocator}, {source.subject}" for source in sources]
        self.choice = widgets.Dropdown(options=names, **labelled("pattern"))
        self.event = SliderBox(self._event_scale(), self._draw)
        self.page = SliderBox(self._page_scale(), self._draw_page)
        self.slider = self.event.slider
        self.face, self.pins, self.tables = widgets.HTML(), widgets.HTML(), widgets.HTML()
        self.choice.observe(self._choose, "value")
        # The page's control stays in view of the tiles, and above what changes its height.
        children = [self.event, self.page, self.face, self.pins, self.tables]
        super().__init__([self.choice, *children] if len(sources) > 1 else children)
        self._choose()

    @property
    def _source(self) -> PageSource:
        return self._sources[self.choice.index]

    def _event_scale(self) -> Scale:
        return Scale("event", self._source.first_event + 1, self._source.pages.events, bounded=True)

    def _page_scale(self, start: int = 0) -> Scale:
        return Scale("page", start, self._source.pages.count - 1, least=0, bounded=True)

    def _choose(self, change: object = None) -> None:
        self._view = PageView(self._source, self._source.first_event)
        self.event.reset(self._event_scale())
        self.page.reset(self._page_scale(self._view.worst_page))
        self._show()

    def _draw(self) -> None:
        self._view = PageView(self._source, self.event.value - 1)
        self._show()

    def _show(self) -> None:
        show(self.tables, self._view.tables())
        self._draw_page()

    def _draw_page(self) -> None:
        show(self.face, markup.joined(markup.paragraphs(self._view.sentences()), self._view.tiles(self.page.value)))
        show(self.pins, self._view.page(self.page.value))
