"""What the widgets share: their look, a slider with a box, and a view that redraws as those move."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import ipywidgets as widgets

from ..model.errors import InputError
from ..plots.rendering import Html, render
from .scales import Scale


def labelled(name: str) -> dict[str, Any]:
    """The keywords that give a control its label and width."""
    layout = {"width": "28em", "max_width": "98%", "flex": "0 0 auto"}
    return {"description": name.replace("_", " "), "layout": layout, "style": {"description_width": "7em"}}


def show(widget: widgets.HTML, content: Html) -> None:
    widget.value = render("output", body=content)


class Remark(widgets.HTML):
    """A hint or an error beside a control. In a narrow window it moves under it."""

    def __init__(self) -> None:
        super().__init__(layout={"flex": "1 1 18em", "margin": "0 .5em"})

    def say(self, text: str, error: bool = False) -> None:
        show(self, render("widgets/remark", text=text, error=error))


class Line(widgets.Box):
    """Side by side, as far as there is room."""

    def __init__(self, *children: widgets.Widget) -> None:
        layout = {"flex_flow": "row wrap", "align_items": "center", "margin": "0 0 .5em"}
        super().__init__(children, layout=layout)


class SliderBox(Line):
    """A slider, and a box for an exact value."""

    def __init__(self, scale: Scale, changed: Callable[[], None]) -> None:
        self._changed = changed
        self._updating = False  # the slider and the box are being set from here, and not by the user
        self.slider = widgets.IntSlider(readout=False, **labelled(scale.name))
        self.box = widgets.Text(continuous_update=False, tooltip=scale.name, layout={"width": "11em"})
        self.error = Remark()
        super().__init__(self.slider, self.box, self.error)
        self.reset(scale)
        self.slider.observe(self._slid, "value")
        self.box.observe(self._typed, "value")

    def reset(self, scale: Scale) -> None:
        self._scale = scale
        self._set(scale.start)

    def _slid(self, change: Any) -> None:
        if not self._updating:
            self._set(self._scale.value(change.new))
            self._changed()

    def _typed(self, change: Any) -> None:
        if self._updating:
            return
        try:
            value = self._scale.read(change.new)
        except InputError as error:
            self.error.say(str(error), error=True)
        else:
            self._set(value)
            self._changed()

    def _set(self, value: int) -> None:
        scale, self.value = self._scale, value
        self._updating = True
        self.slider.max = scale.position(max(scale.most, scale.start))
        self.slider.min = scale.position(scale.least)
        self.slider.value = scale.position(value)
        self.box.value = scale.text(value)
        self.error.say("")
        self._updating = False


class WhatIf(widgets.VBox):
    """`view` takes each amount by its name."""

    def __init__(self, view: Callable[..., Html], scales: Iterable[Scale]) -> None:
        self._view = view
        self.face = widgets.HTML()
        self.amounts = {scale.name: SliderBox(scale, self._draw) for scale in scales}
        super().__init__([*self.amounts.values(), self.face])
        self._draw()

    def _draw(self) -> None:
        try:
            content = self._view(**{name: amount.value for name, amount in self.amounts.items()})
        except Exception as error:  # a plan may be the user's function, and a callback's traceback shows nowhere
            content = render("widgets/remark", text=f"No prediction: {error}", error=True)
        show(self.face, content)
