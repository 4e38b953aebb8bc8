"""A job is one run of one notebook on one device."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from ..device.devices import DeviceInfo, require_cupy, resolve
from ..device.saving import new_record
from ..model.errors import InputError
from ..results.results import Bundle
from .notebooks import Notebook, default_device, open_notebook, unknown_parameter


@dataclass(frozen=True)
class Job:
    notebook: Notebook
    device: DeviceInfo
    given: dict[str, Any]  # the parameters that replace the notebook's own
    key: str = ""  # what a sweep knows it by
    repeat: int = 0

    @property
    def parameters(self) -> dict[str, Any]:
        return self.notebook.defaults | self.given

    def without_result(self, reason: str, status: str = "failed", **fields: Any) -> Bundle:
        """Record that the job gave nothing. A reason without an `error` is published, so it names no machine."""
        record = new_record(
            self.notebook.name,
            self.device,
            {},
            question=self.notebook.question,
            notebook=self.notebook.digest,
            parameters=self.parameters,
            status=status,
            reason=reason,
            key=self.key,
            repeat=self.repeat,
            **fields,
        )
        return Bundle(record, {})


def jobs_on_one_device(names: Iterable[str], device_name: object, pairs: list[tuple[str, Any]]) -> list[Job]:
    """Make a job of each notebook. A parameter goes to each notebook that has it."""
    notebooks: dict[str, Notebook] = {}
    for notebook in map(open_notebook, names):
        if notebooks.setdefault(notebook.name, notebook) != notebook:
            raise InputError(f"two of the notebooks are both called {notebook.name}: rename one, or run them apart")
    chosen = notebooks.values()
    for key, _ in pairs:
        if not any(notebook.parameter(key) for notebook in chosen):
            raise unknown_parameter(key, {name: None for notebook in chosen for name in notebook.defaults})
    device = resolve(default_device(chosen) if device_name is None else device_name)
    require_cupy(device)
    return [
        Job(notebook, device, notebook.parse((key, value) for key, value in pairs if notebook.parameter(key)))
        for notebook in chosen
    ]
