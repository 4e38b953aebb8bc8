"""One run of an experiment, as text that repeats it."""

from __future__ import annotations

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from ..device.targets import Target
from ..experiments.common.definition import Experiment, Parameters
from ..experiments.common.parameters import method_name
from ..model.schema import Kind, kind_of
from ..model.sizes import exact_size

DEFAULT_OUT = "results"


def typed(parameters: Parameters, name: str) -> str:
    """A parameter as a person would type it."""
    value, kind = getattr(parameters, name), kind_of(type(parameters).model_fields[name])
    items = value if isinstance(value, list) else [value]
    return ", ".join(_typed_item(item, kind) for item in items)


def _typed_item(item: Any, kind: Kind | None) -> str:
    if kind is Kind.SIZE:
        return exact_size(item)
    if callable(item):
        return method_name(item)
    if isinstance(item, bool):
        return str(item).lower()
    if isinstance(item, float):
        return str(item).removesuffix(".0")
    return str(item)


def own_functions(parameters: Parameters) -> dict[str, Any]:
    """The user's patterns and loops, by name."""
    lists = [value for _, value in parameters if isinstance(value, list)]
    return {method_name(item): item for items in lists for item in items if callable(item)}


@dataclass(frozen=True)
class Recipe:
    experiment: Experiment
    target: Target
    parameters: Parameters

    @property
    def device(self) -> str:
        """Never `auto`, which may mean another device where the text is pasted."""
        return self.target.spec if self.target.simulated else f"cuda:{self.target.ordinal}"

    @property
    def changes(self) -> dict[str, str]:
        """The parameters that differ from their defaults."""
        defaults = self.experiment.parse({})
        names = [name for name, value in self.parameters if value != getattr(defaults, name)]
        return {name: typed(self.parameters, name) for name in names}

    def label(self) -> str:
        return ", ".join([self.device, *(f"{name} {text}" for name, text in self.changes.items())])

    def command(self, out: str | Path = DEFAULT_OUT) -> str:
        words = ["gpumemlab", "run", self.experiment.name, "--device", self.device]
        for name, text in self.changes.items():
            words += ["-p", name, text]
        if str(out) != DEFAULT_OUT:
            words += ["--out", str(out)]
        return shlex.join(words)

    def sweep_file(self) -> str:
        run: dict[str, Any] = {"experiment": self.experiment.name}
        if self.changes:
            # In a sweep file, empty text would mean the default.
            run["parameters"] = {name: text or [] for name, text in self.changes.items()}
        return yaml.safe_dump({"devices": [self.device], "runs": [run]}, sort_keys=False, allow_unicode=True).strip()
