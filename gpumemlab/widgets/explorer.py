"""An experiment behind controls. It measures in a thread, so the notebook stays free."""

from __future__ import annotations

import threading
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from ..device.devices import SIMULATED, visible_gpus
from ..experiments import NAMES, find
from ..experiments.definition import Experiment, Parameters
from ..experiments.overlay import MAX_RUNS, overlay
from ..experiments.result import Result, measure
from ..model.errors import Cancelled, InputError, unknown
from ..model.schema import plain_name
from ..plots import markup
from .controls import Line, Remark, is_live, show
from .form import Form, how_to_repeat, label


def explore(
    experiment: str | None = None,
    device: str = "auto",
    out: str | Path | None = "results",
    static: bool | None = None,
    **values: Any,
) -> Any:
    """Show controls for one experiment, or tabs for all. Each of `values` starts the controls of that name."""
    chosen = list(map(find, [experiment] if experiment else NAMES))
    known = {name: None for each in chosen for name in each.parameters.model_fields}
    values = {plain_name(name): value for name, value in values.items()}
    for name in values:
        if name not in known:
            raise unknown("parameter", name, known)
    if not is_live(static):
        return markup.paragraphs(["The explorer needs a live notebook: run `gpumemlab lab`."])
    devices = list(dict.fromkeys([device, "auto", *(f"cuda:{gpu.ordinal}" for gpu in visible_gpus()), *SIMULATED]))
    explorers = [Explorer(each, devices, values, str(out or "results")) for each in chosen]
    return explorers[0] if experiment else widgets.Tab(explorers, titles=NAMES).add_class("gpumemlab-tabs")


class Explorer(widgets.VBox):
    def __init__(self, experiment: Experiment, devices: list[str], values: dict[str, Any], out: str) -> None:
        self._experiment = experiment
        self._out = out
        self._cancelled = threading.Event()
        self._busy = False
        self.runs: dict[str, Result] = {}  # by their labels

        self.form = Form(experiment, devices, values, self._enable_buttons)
        self.run = widgets.Button(description="Run", icon="play", button_style="primary")
        self.cancel = widgets.Button(description="Cancel", icon="stop")
        self.save = widgets.Button(description="Save", icon="save")
        self.run.on_click(self._start)
        self.cancel.on_click(lambda button: self._cancelled.set())
        self.save.on_click(self._save)
        self.progress = widgets.FloatProgress(max=1, layout={"width": "8em"})
        self.status = Remark()
        self.saved = widgets.HTML()
        self.result = widgets.HTML()

        heading = widgets.HTML(markup.render("widgets/heading", text=experiment.question))
        buttons = Line(self.run, self.cancel, self.save, self.progress, self.status)
        super().__init__([heading, self.form, buttons, self.saved, self.result])
        self._enable_buttons()

    def _enable_buttons(self, change: object = None) -> None:
        self.run.disabled = self._busy or self.form.parameters is None
        self.cancel.disabled = not self._busy
        self.save.disabled = all(result.path for result in self.runs.values())

    def _report(self, share: float, text: str, error: bool = False) -> None:
        self.progress.value = share
        self.status.say(text, error)

    def _start(self, button: widgets.Button) -> None:
        if button.disabled:  # a second click may come before the browser knows
            return
        self._busy = True
        self._cancelled.clear()
        self._report(0, "starting")
        self._enable_buttons()
        self.thread = threading.Thread(target=self._work, args=[self.form.device, self.form.parameters], daemon=True)
        self.thread.start()

    def _work(self, device: str, parameters: Parameters) -> None:
        try:
            result = measure(self._experiment, device, dict(parameters), progress=self._report, cancel=self._cancelled)
            plots = list(map(result.show, result.record.plots))
            self.runs[f"{len(self.runs) + 1}: {label(device, parameters)}"] = result
            recipe = how_to_repeat(self._experiment.name, device, parameters, self._out)
            show(self.result, recipe, markup.Html(result._repr_html_()), self._overlaid(), *plots, result.advice)
            self._report(1, "done" if result.status == "ok" else result.status, error=result.status == "failed")
        except Cancelled:
            self._report(0, "cancelled")
        except Exception as error:  # a thread's traceback would show nowhere
            self._report(0, f"failed: {error}", error=True)
        finally:
            self._busy = False
            self._enable_buttons()

    def _overlaid(self) -> str:
        recent = [(name, result.bundle()) for name, result in self.runs.items()][-MAX_RUNS:]
        picture = overlay(self._experiment.name, recent) if len(recent) > 1 else None
        return picture.html() if picture else ""

    def _save(self, button: widgets.Button) -> None:
        lines = []
        for number, result in enumerate(list(self.runs.values()), 1):
            try:
                lines.append(f"Run {number} is saved as {result.path or result.save(self._out)}")
            except (OSError, InputError) as error:
                lines.append(f"Run {number} is not saved: {error}")
        show(self.saved, markup.paragraphs(lines))
        self._enable_buttons()
