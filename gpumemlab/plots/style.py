"""A figure without pyplot, in the project's style."""

from __future__ import annotations

import io

from matplotlib.backend_bases import RendererBase
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.text import Text
from PIL import Image

from .marks import DPI, HEIGHT, alt_text
from .markup import Html, image

WIDTH = 8
SOURCE_COLUMNS = 110


class Picture(Figure):
    """A figure that shows itself in a notebook and says where its figures come from."""

    def __init__(self, source: str, panels: int = 1, height: float = HEIGHT, shared: bool = False) -> None:
        super().__init__((WIDTH, height * panels), DPI, layout="constrained")
        self.subplots(panels, sharex=shared, sharey=shared)
        self.supxlabel(source[:SOURCE_COLUMNS], x=0.99, ha="right", fontsize=8, color="#666666")
        for ax in self.axes:
            ax.spines[["top", "right"]].set_visible(False)
            ax.tick_params(labelsize=9)
            ax.set_axisbelow(True)

    @property
    def alt(self) -> str:
        return alt_text(self)

    def draw(self, renderer: RendererBase) -> None:
        for text in self.findobj(Text):
            text.set_parse_math(False)  # a $ in a GPU's name or a label is just a $
        super().draw(renderer)

    def png(self) -> bytes:
        """The picture as a PNG with a palette, which is a third of the size of one without."""
        canvas = FigureCanvasAgg(self)
        canvas.draw()
        pixels = Image.frombuffer("RGBA", canvas.get_width_height(), canvas.buffer_rgba()).convert("RGB")
        png = io.BytesIO()
        pixels.quantize(128, Image.Quantize.MAXCOVERAGE).save(png, "png")
        return png.getvalue()

    def html(self) -> Html:
        """The picture as an image with its alt text."""
        return image(self.png(), self.alt)

    def _repr_png_(self) -> tuple[bytes, dict[str, str]]:
        return self.png(), {"alt": self.alt}
