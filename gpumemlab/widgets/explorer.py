"""An experiment behind controls. It measures in a thread, so the notebook stays free."""

from __future__ import annotations

import threading
from pathlib import Path

import ipywidgets as widgets

from ..experiments.common.definition import Experiment, Parameters
from ..experiments.common.overlay import MAX_RUNS, overlay
from ..experiments.common.result import measure
from ..model.errors import Cancelled, InputError
from ..plots import markup
from ..plots.rendering import Html, render
from ..results.files import writable_folder
from ..results.results import Bundle
from .controls import Line, Remark, show
from .form import Form
from .recipe import Recipe, own_functions


class Explorer(widgets.VBox):
    def __init__(self, experiment: Experiment, devices: list[str], start: Parameters, out: str | Path) -> None:
        self._experiment, self._out = experiment, out
        self._cancelled = threading.Event()
        self._busy = False
        self._folders: list[Path] = []  # of the first so many runs, which are saved
        self.thread: threading.Thread | None = None
        self.runs: dict[str, Bundle] = {}

        self.form = Form(experiment, devices, start, self._enable_buttons)
        self.run = _button("Run", "play", "primary")
        self.cancel = _button("Cancel", "stop")
        self.save = _button("Save", "save")
        self.run.on_click(self._start)
        self.cancel.on_click(lambda button: self._cancelled.set())
        self.save.on_click(self._save)
        self.progress = widgets.FloatProgress(max=1, layout={"width": "8em"})
        self.status = Remark()
        self.saved = widgets.HTML()
        self.result = widgets.HTML()
        self.recipe = widgets.HTML()  # of the result, whatever the form says by now

        heading = widgets.HTML(render("widgets/heading", text=experiment.question))
        buttons = Line(self.run, self.cancel, self.save, self.progress, self.status)
        super().__init__([heading, self.form, buttons, self.saved, self.recipe, self.result])
        self._enable_buttons()

    def _enable_buttons(self) -> None:
        self.run.disabled = self._busy or self.form.recipe is None
        self.cancel.disabled = not self._busy
        self.save.disabled = len(self._folders) == len(self.runs)

    def _report(self, share: float, text: str, error: bool = False) -> None:
        self.progress.value = share
        self.status.say(text, error)

    def _start(self, button: object) -> None:
        if self._busy or self.form.recipe is None:
            return
        self._busy = True
        self._cancelled.clear()
        self._report(0, "starting")
        self._enable_buttons()
        self.thread = threading.Thread(target=self._work, args=[self.form.recipe], daemon=True)
        self.thread.start()

    def _work(self, recipe: Recipe) -> None:
        try:
            values = dict(recipe.parameters)
            result = measure(self._experiment, recipe.target, values, progress=self._report, cancel=self._cancelled)
            self._report(1, "drawing")
            bundle = result.bundle()
            self.runs[f"{len(self.runs) + 1}: {recipe.label()}"] = bundle
            show(self.result, self._findings(bundle))
            show(self.recipe, self._how_to_repeat(recipe))
            self._report(1, "done" if result.status == "ok" else result.status, error=result.status == "failed")
        except Cancelled:
            self._report(0, "cancelled")
        except Exception as error:  # a thread's traceback would show nowhere
            self._report(0, f"failed: {error}", error=True)
        finally:
            self._busy = False
            self._enable_buttons()

    def _findings(self, bundle: Bundle) -> Html:
        record = bundle.record
        title, *lines = record.lines()
        pictures = [markup.image(bundle.files[f"{name}.png"], alt) for name, alt in record.plots.items()]
        advice = markup.paragraphs(record.advice), markup.code(record.code)
        return markup.joined(markup.paragraphs(lines, title), self._overlaid(), *pictures, *advice)

    def _overlaid(self) -> Html:
        recent = list(self.runs.items())[-MAX_RUNS:]
        picture = overlay(self._experiment.name, recent) if len(recent) > 1 else None
        return markup.image(picture.png(), f"Runs overlaid. {picture.alt}") if picture else Html()

    def _how_to_repeat(self, recipe: Recipe) -> Html:
        functions = own_functions(recipe.parameters)
        if functions:
            return markup.paragraphs(
                [f"No command repeats this run, as only this notebook has {', '.join(functions)}."]
            )
        command, sweep_file = markup.code(recipe.command(self._out)), markup.code(recipe.sweep_file())
        return render("widgets/recipe", command=command, sweep_file=sweep_file)

    def _save(self, button: object) -> None:
        problems = []
        try:
            for bundle in list(self.runs.values())[len(self._folders) :]:
                folder = bundle.save(writable_folder(self._out))
                self._folders.append(Path(self._out, folder.name))
        except (OSError, InputError) as error:
            problems.append(f"Run {len(self._folders) + 1} is not saved: {error}")
        saved = [f"Run {number} is saved as {folder}" for number, folder in enumerate(self._folders, 1)]
        show(self.saved, markup.paragraphs(saved + problems))
        self._enable_buttons()


def _button(name: str, icon: str, style: str = "") -> widgets.Button:
    return widgets.Button(description=name, icon=icon, button_style=style, layout={"width": "7.5em"})
