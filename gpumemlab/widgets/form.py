"""Controls made from an experiment's parameters, and the text that repeats the run that they describe."""

from __future__ import annotations

import shlex
from collections.abc import Callable
from typing import Any

import ipywidgets as widgets
import yaml

from ..device.allocators import ALLOCATORS
from ..device.devices import resolve
from ..experiments.definition import Experiment, Parameters
from ..experiments.methods import method_name
from ..model.errors import InputError
from ..model.schema import as_list, holds_sizes
from ..model.sizes import exact_size
from ..plots import markup
from .controls import Line, Remark, labelled


def typed(parameters: Parameters, only_changed: bool = False) -> dict[str, str]:
    """Write each parameter as a person would type it."""
    texts = {}
    for name, value in parameters.model_dump(exclude_defaults=only_changed).items():
        write: Any = exact_size if holds_sizes(type(parameters).model_fields[name]) else str
        texts[name] = ", ".join(map(write, value if isinstance(value, list) else [value]))
    return texts


def own_code(parameters: Parameters) -> dict[str, Any]:
    """Find the user's own patterns, loops and allocators among the parameters, by name."""
    items = [item for _, value in parameters if isinstance(value, list) for item in value]
    return {method_name(item): item for item in items if callable(item) and item not in ALLOCATORS.values()}


def label(device: str, parameters: Parameters) -> str:
    """Name a run by its device, and the parameters that differ from their defaults."""
    changes = typed(parameters, only_changed=True)
    return ", ".join([device, *map(" ".join, changes.items())])


def how_to_repeat(experiment: str, device: str, parameters: Parameters, out: str) -> str:
    """Show the command and the sweep file for a run."""
    if own := own_code(parameters):
        return f"No command repeats this run, as only this notebook has {', '.join(own)}."
    command = ["gpumemlab", "run", experiment, "--device", device, "--out", out]
    changes: dict[str, Any] = {}
    for name, text in typed(parameters, only_changed=True).items():
        command += ["-p", name, text]
        changes[name] = text or []  # in a sweep file, empty text would mean the default
    sweep = {"devices": [device], "runs": [{"experiment": experiment, "parameters": changes}]}
    sweep_file = yaml.safe_dump(sweep, allow_unicode=True)
    return markup.render("widgets/recipe", command=markup.code(shlex.join(command)), sweep_file=markup.code(sweep_file))


class Form(widgets.VBox):
    """`device` and `parameters` are what the controls say. `parameters` is None while one of them shows an error."""

    def __init__(self, experiment: Experiment, devices: list[str], given: dict[str, Any], changed: Callable) -> None:
        self._schema = experiment.parameters
        start = experiment.parse({name: given.get(name) for name in self._schema.model_fields})
        self._own = own_code(start)
        self.controls: dict[str, Any] = {"device": widgets.Dropdown(options=devices, **labelled("device"))}
        texts = typed(start)
        values = start.model_dump()
        common_ones_last = sorted(values, key=lambda name: name in Parameters.model_fields)
        for name in common_ones_last:
            value = values[name]
            look = labelled(name)
            if name == "allocators":
                self.controls[name] = widgets.SelectMultiple(options=value, value=value, rows=len(ALLOCATORS), **look)
            elif isinstance(value, bool):
                self.controls[name] = widgets.Checkbox(value, **look)
            else:
                self.controls[name] = widgets.Text(texts[name], **look)
        self.messages = {name: Remark() for name in self.controls}
        super().__init__(list(map(Line, self.controls.values(), self.messages.values())))
        self._choose_device()
        self._read()
        self.controls["device"].observe(self._choose_device, "value")
        for control in self.controls.values():
            control.observe(self._read, "value")
            control.observe(changed, "value")

    def _choose_device(self, change: object = None) -> None:
        """Offer the device's allocators. One that is chosen stays so, and a device that lacks it skips it."""
        gpu = resolve(self.controls["device"].value)
        # Never `auto`, which may mean another GPU where a command is pasted.
        self.device = gpu.spec if gpu.simulated else f"cuda:{gpu.ordinal}"
        self.messages["device"].say(gpu.note or f"{'simulated' if gpu.simulated else 'real'}: {gpu.name}")
        if control := self.controls.get("allocators"):
            chosen = control.value
            own = self._own.keys() & control.options
            control.options = list(dict.fromkeys([*gpu.allocators(), *own, *chosen]))
            control.value = chosen

    def _read(self, change: object = None) -> None:
        fields = self._schema.model_fields
        values = {}
        for name, field in fields.items():
            value = self.controls[name].value
            message = self.messages[name]
            try:
                if isinstance(field.default, list):
                    value = [self._own.get(item, item) for item in as_list(value)]
                elif value == "":
                    value = field.default
                self._schema.parse({name: value})
                values[name] = value
                message.say(field.description)
            except InputError as error:
                message.say(str(error).removeprefix(f"{name}: "), error=True)
        self.parameters = self._schema.parse(values) if len(values) == len(fields) else None
