"""Controls made from an experiment's parameters, and the text that repeats the run that they describe."""

from __future__ import annotations

import shlex
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ipywidgets as widgets
import yaml

from ..device.allocators import ALLOCATORS
from ..device.devices import DeviceInfo, resolve
from ..experiments.definition import Experiment, Parameters
from ..experiments.methods import method_name
from ..model.errors import InputError
from ..model.schema import Kind, kind_of
from ..model.sizes import exact_size, split_list
from .controls import Line, Remark, labelled


def typed(parameters: Parameters) -> dict[str, str]:
    """Write each parameter as a person would type it."""
    texts = {}
    for name, value in parameters.model_dump().items():
        write: Any = exact_size if kind_of(type(parameters).model_fields[name]) is Kind.SIZE else str
        texts[name] = ", ".join(map(write, value if isinstance(value, list) else [value]))
    return texts


def own_code(parameters: Parameters) -> dict[str, Any]:
    """Find the user's own patterns, loops and allocators among the parameters, by name."""
    items = [item for _, value in parameters if isinstance(value, list) for item in value]
    return {method_name(item): item for item in items if callable(item) and item not in ALLOCATORS.values()}


@dataclass(frozen=True)
class Recipe:
    """One run of an experiment."""

    experiment: Experiment
    gpu: DeviceInfo
    parameters: Parameters

    @property
    def device(self) -> str:
        """Name the device, but never as `auto`, which may mean another where the text is pasted."""
        return self.gpu.spec if self.gpu.simulated else f"cuda:{self.gpu.ordinal}"

    @property
    def changes(self) -> dict[str, str]:
        """Give the parameters that differ from their defaults."""
        defaults = typed(self.experiment.parse({}))
        return {name: text for name, text in typed(self.parameters).items() if text != defaults[name]}

    def label(self) -> str:
        return ", ".join([self.device, *map(" ".join, self.changes.items())])

    def command(self, out: str) -> str:
        options = [word for name, text in self.changes.items() for word in ("-p", name, text)]
        return shlex.join(["gpumemlab", "run", self.experiment.name, "--device", self.device, *options, "--out", out])

    def sweep_file(self) -> str:
        # In a sweep file, empty text would mean the default.
        parameters: dict[str, Any] = {name: text or [] for name, text in self.changes.items()}
        runs = [{"experiment": self.experiment.name, "parameters": parameters}]
        return yaml.safe_dump({"devices": [self.device], "runs": runs}, allow_unicode=True).strip()


class Form(widgets.VBox):
    """`recipe` is the run that the controls describe, or None while one of them shows an error."""

    def __init__(self, experiment: Experiment, devices: list[str], start: Parameters, changed: Callable) -> None:
        self._experiment, self._changed = experiment, changed
        self._fields = experiment.parameters.model_fields
        self._own = own_code(start)
        self._wanted = start.model_dump().get("allocators", ())  # whether or not this device has them

        self.controls: dict[str, Any] = {"device": widgets.Dropdown(options=devices, **labelled("device"))}
        texts = typed(start)
        common_ones_last = sorted(self._fields, key=lambda name: name in Parameters.model_fields)
        for name in common_ones_last:
            if name == "allocators":
                self.controls[name] = widgets.SelectMultiple(rows=len(ALLOCATORS), **labelled(name))
            elif self._fields[name].annotation is bool:
                self.controls[name] = widgets.Checkbox(getattr(start, name), **labelled(name))
            else:
                self.controls[name] = widgets.Text(texts[name], **labelled(name))
        self.messages = {name: Remark() for name in self.controls}
        super().__init__(list(map(Line, self.controls.values(), self.messages.values())))
        self._offer_allocators(devices[0])
        self.recipe = self._read()
        for control in self.controls.values():
            control.observe(self._edited, "value")

    def _offer_allocators(self, device: str) -> None:
        if control := self.controls.get("allocators"):
            wanted = self._wanted  # which the next two lines would change, as if the user had
            control.options = [*resolve(device).allocators(), *(self._own.keys() & wanted)]
            control.value = [name for name in wanted if name in control.options]
            self._wanted = wanted

    def _edited(self, change: Any) -> None:
        if change.owner is self.controls["device"]:
            self._offer_allocators(change.new)
        elif change.owner is self.controls.get("allocators"):
            self._wanted = change.new
        self.recipe = self._read()
        self._changed()

    def _read(self) -> Recipe | None:
        gpu = resolve(self.controls["device"].value)
        self.messages["device"].say(gpu.note or f"{'simulated' if gpu.simulated else 'real'}: {gpu.name}")
        values = {}
        for name, field in self._fields.items():
            value = self.controls[name].value
            try:
                if isinstance(field.default, list):
                    items = split_list(value) if isinstance(value, str) else value
                    value = [self._own.get(item, item) for item in items]
                value = None if value == "" else value  # an empty box means the default
                self._experiment.parse({name: value})
                values[name] = value
                self.messages[name].say(self._hint(name))
            except InputError as error:
                self.messages[name].say(str(error).removeprefix(f"{self._experiment.name}: {name}: "), error=True)
        is_valid = len(values) == len(self._fields)
        return Recipe(self._experiment, gpu, self._experiment.parse(values)) if is_valid else None

    def _hint(self, name: str) -> str:
        if name != "allocators":
            return self._fields[name].description or ""
        if lacking := [each for each in self._wanted if each not in self.controls[name].options]:
            return f"This device has no {' or '.join(lacking)}, which is left out."
        return "none: all that are safe. Ctrl-click or ⌘-click adds or drops one"
