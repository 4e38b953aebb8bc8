"""What the widgets share: their look, and a view behind sliders."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import ipywidgets as widgets
from IPython import get_ipython

from ..model.errors import InputError
from ..model.sizes import MAX_BYTES, exact_size, parse_count, parse_size
from ..plots import markup
from ..plots.markup import Html


def is_live(static: bool | None) -> bool:
    """Tell whether to make a widget. A front end that can draw one also offers input; papermill offers none."""
    if static is not None:
        return not static
    kernel = getattr(get_ipython(), "kernel", None)
    return bool(kernel and kernel.get_parent().get("content", {}).get("allow_stdin"))


def labelled(name: str) -> dict[str, Any]:
    """Give the keywords for a control's label and width."""
    layout = {"width": "28em", "max_width": "98%", "flex": "0 0 auto"}
    return {"description": name.replace("_", " "), "layout": layout, "style": {"description_width": "7em"}}


def show(widget: widgets.HTML, *pieces: str) -> None:
    widget.value = markup.joined(*pieces)._repr_html_()


class Remark(widgets.HTML):
    """A hint or an error beside a control. In a narrow window it moves under it."""

    def __init__(self) -> None:
        super().__init__(layout={"flex": "1 1 18em", "margin": "0 .5em"})

    def say(self, text: str | None, error: bool = False) -> None:
        show(self, markup.render("widgets/remark", text=text, error=error))


class Line(widgets.Box):
    """Controls side by side, as far as the window is wide enough."""

    def __init__(self, *children: widgets.Widget) -> None:
        super().__init__(children, layout={"flex_flow": "row wrap", "align_items": "center", "margin": "0 0 .5em"})


@dataclass
class Scale:
    """A number that the reader can change."""

    name: str
    stops: Sequence[int]  # the slider's values, in rising order
    start: Any  # a number, or text as people type it
    is_size: bool = False
    highest: int = MAX_BYTES  # that may be typed

    def __post_init__(self) -> None:
        self.start = self.read(self.start)

    def read(self, typed: object) -> int:
        value = parse_size(typed) if self.is_size else parse_count(typed)
        lowest = self.stops[0]
        if not lowest <= value <= self.highest:
            raise InputError(f"{self.name} must be at least {lowest:,} and at most {self.highest:,}, not {value:,}")
        return value


class SliderBox(Line):
    """A slider, and a box for an exact value. Each follows the other."""

    def __init__(self, scale: Scale, changed: Callable[[], None]) -> None:
        self._scale = scale
        self._changed = changed
        self.slider = widgets.IntSlider(max=len(scale.stops) - 1, readout=False, **labelled(scale.name))
        self.box = widgets.Text(continuous_update=False, tooltip=scale.name, layout={"width": "11em"})
        self.error = Remark()
        super().__init__(self.slider, self.box, self.error)
        self._set(scale.start)
        self.slider.observe(self._slid, "value")
        self.box.observe(self._typed, "value")

    def _set(self, value: int) -> None:
        self.value = value
        self._position = bisect_right(self._scale.stops, value) - 1
        self.slider.value = self._position
        self.box.value = exact_size(value) if self._scale.is_size else f"{value:,}"

    def _slid(self, change: Any) -> None:
        if change.new != self._position:  # the user moved it, rather than the box
            self.box.value = str(self._scale.stops[change.new])

    def _typed(self, change: Any) -> None:
        try:
            value = self._scale.read(change.new)
        except InputError as error:
            return self.error.say(str(error), error=True)
        self.error.say("")
        if value != self.value:
            self._set(value)
            self._changed()


class Sliders(widgets.VBox):
    """A view of some numbers, which is drawn again whenever one of them changes."""

    def __init__(self, view: Callable[..., Html], scales: list[Scale]) -> None:
        self._view = view
        self.face = widgets.HTML()
        self.amounts = [SliderBox(scale, self._draw) for scale in scales]
        super().__init__([*self.amounts, self.face])
        self._draw()

    def _draw(self) -> None:
        try:
            show(self.face, self._view(*(amount.value for amount in self.amounts)))
        except Exception as error:  # a plan may be the user's function, and a callback's traceback shows nowhere
            show(self.face, f"Nothing to show: {error}")
