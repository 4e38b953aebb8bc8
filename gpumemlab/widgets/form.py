"""Controls made from an experiment's parameter model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from ..device.targets import Target, resolve
from ..experiments.common.definition import Experiment, Parameters
from ..model.errors import InputError
from ..model.sizes import split_list
from .controls import Line, Remark, labelled
from .recipe import Recipe, own_functions, typed

ALLOCATORS_FIELD = "allocators"  # the one parameter whose choices depend on the device


class Form(widgets.VBox):
    """`recipe` is the run that the controls describe, or None while one of them shows an error."""

    def __init__(
        self, experiment: Experiment, devices: list[str], start: Parameters, changed: Callable[[], None]
    ) -> None:
        self._experiment, self._changed = experiment, changed
        self._fields = experiment.parameters.model_fields
        self._functions = own_functions(start)
        self._lacking: list[str] = []  # the chosen allocators that the device does not have

        self.controls: dict[str, Any] = {"device": widgets.Dropdown(options=devices, **labelled("device"))}
        own_fields = [name for name in self._fields if name not in Parameters.model_fields]
        for name in [*own_fields, *Parameters.model_fields]:
            self.controls[name] = self._control(name, start)
        self.messages = {name: Remark() for name in self.controls}
        super().__init__([Line(self.controls[name], self.messages[name]) for name in self.controls])

        self._offer_allocators()
        self.recipe = self._read()
        self.controls["device"].observe(self._offer_allocators, "value")
        for control in self.controls.values():
            control.observe(self._edited, "value")

    def _control(self, name: str, start: Parameters) -> Any:
        value = getattr(start, name)
        if isinstance(value, bool):
            return widgets.Checkbox(value, **labelled(name))
        if name == ALLOCATORS_FIELD:
            return widgets.SelectMultiple(options=value, value=value, **labelled(name))
        return widgets.Text(typed(start, name), **labelled(name))

    def _offer_allocators(self, change: object = None) -> None:
        control = self.controls.get(ALLOCATORS_FIELD)
        if control is None:
            return
        offered, chosen = resolve(self.controls["device"].value).allocators(), control.value
        control.options = offered
        control.rows = max(2, len(offered))
        control.value = [name for name in chosen if name in offered]
        self._lacking = [name for name in chosen if name not in offered]

    def _edited(self, change: Any) -> None:
        if change.owner is self.controls.get(ALLOCATORS_FIELD):
            self._lacking = []
        self.recipe = self._read()
        self._changed()

    def _read(self) -> Recipe | None:
        target = resolve(self.controls["device"].value)
        self.messages["device"].say(_described(target))
        values, valid = {}, True
        for name in self._fields:
            try:
                values[name] = self._value(name)
                self.messages[name].say(self._hint(name))
            except InputError as error:
                valid = False
                self.messages[name].say(str(error).removeprefix(f"{self._experiment.name}: {name}: "), error=True)
        return Recipe(self._experiment, target, self._experiment.parse(values)) if valid else None

    def _value(self, name: str) -> Any:
        """None, the default, for an empty box that cannot mean anything else."""
        value = self.controls[name].value
        if isinstance(value, str) and isinstance(self._fields[name].default, list):
            value = [self._functions.get(item, item) for item in split_list(value)]
        try:
            self._experiment.parse({name: value})
        except InputError:
            if value:
                raise
            return None
        return value

    def _hint(self, name: str) -> str:
        if name != ALLOCATORS_FIELD:
            return self._fields[name].description or ""
        hint = "none: all that are safe. Ctrl-click or ⌘-click adds or drops one"
        return f"This device has no {' or '.join(self._lacking)}, which is left out." if self._lacking else hint


def _described(target: Target) -> str:
    return target.note or f"{'simulated' if target.simulated else 'real'}: {target.name}"
