"""The page map of a batch run."""

from __future__ import annotations

from ..model.sizes import format_size
from ..plots import markup
from ..plots.pages import draw_maps
from ..plots.style import Picture
from .page_sources import PageSource
from .page_view import PageView


class StillMap(Picture):
    """A page map without a slider: a picture of all its events, and under it what pins the pages after one."""

    def __init__(self, sources: list[PageSource]) -> None:
        super().__init__(sources[0].origin)
        first = sources[0]
        self.view = PageView(first, first.first_event)
        stranded = format_size(self.view.parts["stranded"])
        title = f"With {first.allocator}, {first.subject} strands {stranded} after event {first.first_event + 1:,}"
        maps = {(source.allocator, source.subject): source.pages for source in sources}
        draw_maps(maps, self.axes[0], title)

    def _repr_html_(self) -> str:
        words = markup.paragraphs(self.view.sentences())
        return markup.joined(markup.image(self.png(), self.alt), words, self.view.tables())._repr_html_()

    def __repr__(self) -> str:
        return repr(self.view)
