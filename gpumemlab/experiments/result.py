"""Running an experiment from Python, and its result."""

from __future__ import annotations

import io
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..device.saving import measured_profile, new_record
from ..device.session import TimedOut
from ..device.targets import resolve
from ..model.errors import OutOfMemory, RunError, Skipped, unknown
from ..model.profile import Profile
from ..plots import markup
from ..plots.marks import HEIGHT, finish
from ..plots.rendering import Html
from ..results.files import table_csv, writable_folder
from ..results.results import Bundle, read_bundle
from . import NAMES, find
from .definition import Experiment, Measurement, Plot

if TYPE_CHECKING:
    from pandas import DataFrame

    from ..plots.style import Picture


def run(experiment: Experiment, device: object, out: str | Path | None = None, **values: Any) -> Result:
    """What an experiment's public function does: it saves under `out`, and raises RunError for a failure."""
    experiment.parse(values)  # before the folder is made
    folder = writable_folder(out) if out else None
    result = measure(experiment, device, values)
    if folder:
        result.save(folder)
    if result.status == "failed":
        raise RunError(result.reason)
    return result


def measure(experiment: Experiment, device: object, values: Mapping[str, Any], **options: Any) -> Result:
    """A failed or skipped measurement is a result too; only bad input and a cancel raise."""
    parameters = experiment.parse(values)
    target = resolve(device)
    session = experiment.session(target, parameters, **options)
    found, profile = Measurement(), None
    began = time.perf_counter()
    try:
        with session:
            began = time.perf_counter()  # the wait for a turn on the GPU does not count
            found = experiment.measure(session, parameters)
        profile = measured_profile(session, found.profile)
        status = "partial" if found.unanswered else "ok"
        reason = found.unanswered
    except Skipped as problem:
        status, reason = "skipped", str(problem)
    except TimedOut as problem:
        status, reason = "failed", f"{problem}; raise the timeout parameter"
    except (RunError, OutOfMemory) as problem:
        status, reason = "failed", str(problem)
    record = new_record(
        experiment.name,
        target,
        session.versions,
        question=experiment.question,
        parameters=parameters.model_dump(),
        seconds=round(time.perf_counter() - began, 3),
        status=status,
        reason=reason,
        findings=found.findings,
        summary=found.summary,
        advice=found.advice,
        code=found.code,
        skipped=found.skipped,
        tables={name: len(rows) for name, rows in found.tables.items()},
        profile=profile,
    )
    files = {f"{name}.csv": table_csv(rows, origin=record.origin) for name, rows in found.tables.items()}
    return Result(Bundle(record, files), target.note)


class Result:
    """One run of an experiment, or of a user's own notebook."""

    def __init__(self, bundle: Bundle, note: str = "", path: Path | None = None) -> None:
        self._bundle = bundle
        self._note = note
        self.path = path
        self.record = bundle.record
        self.status = self.record.status
        self.reason = self.record.reason
        self.simulated = self.record.simulated
        self.findings: dict[str, Any] = self.record.findings
        self.profile: Profile | None = self.record.profile

    @cached_property
    def tables(self) -> dict[str, DataFrame]:
        """Tidy, with sizes as integer bytes. A step that was skipped leaves no table."""
        return {name: self._bundle.table(name) for name in self.record.tables}

    @property
    def advice(self) -> Html:
        return markup.joined(markup.paragraphs(self.record.advice), markup.code(self.record.code))

    def plot(self, name: str | None = None) -> Picture:
        """A matplotlib figure of the named plot, or of all of them."""
        names = list(dict.fromkeys([*self._plots, *self.record.plots]))
        if name and name not in names:
            raise unknown("plot", name, names)
        chosen = [name] if name else names
        chosen = [each for each in chosen if self._can_draw(each) or each in self.record.plots]
        if not chosen:
            picture = self._picture(1, 1)
            finish(picture.axes[0], f"Nothing to plot: {self._why_missing}").set_axis_off()
            return picture

        picture = self._picture(len(chosen), max(map(self._height, chosen)))
        for ax, each in zip(picture.axes, chosen, strict=True):
            if self._can_draw(each):
                plot = self._plots[each]
                plot.draw(*(self.tables[table] for table in plot.tables), ax)
            else:  # a user's notebook drew it, and only the picture is left
                from PIL import Image

                ax.imshow(Image.open(io.BytesIO(self._bundle.files[f"{each}.png"])).convert("RGB"))
                finish(ax, self.record.plots[each], grid="").set_axis_off()
        return picture

    def bundle(self) -> Bundle:
        """The result with its plots, which are drawn once."""
        if not self.record.plots:
            pictures = {name: self.plot(name) for name in self._plots if self._can_draw(name)}
            alt_texts = {name: picture.alt for name, picture in pictures.items()}
            images = {f"{name}.png": picture.png() for name, picture in pictures.items()}
            self.record = self.record.model_copy(update={"plots": alt_texts})
            self._bundle = replace(self._bundle, record=self.record, files={**self._bundle.files, **images})
        return self._bundle

    def show(self, name: str) -> Html:
        """One plot or table for a notebook, or why there is none."""
        files = self.bundle().files
        if name in self.record.plots:
            return markup.image(files[f"{name}.png"], self.record.plots[name])
        if name in self.record.tables:
            return markup.table(self.tables[name].to_dict("records"))
        if self.status == "ok" and name not in self._plots:
            raise unknown("plot or table", name, self.record.plots | self.record.tables)
        return markup.paragraphs([f"Nothing to show: {self._why_missing}."])

    def save(self, out: str | Path) -> Path:
        """Into a new folder under `out`."""
        self.path = self.bundle().save(writable_folder(out))
        return self.path

    @property
    def _plots(self) -> Mapping[str, Plot]:
        return find(self.record.experiment).plots if self.record.experiment in NAMES else {}

    def _can_draw(self, name: str) -> bool:
        return name in self._plots and all(table in self.record.tables for table in self._plots[name].tables)

    def _height(self, name: str) -> float:
        if not self._can_draw(name):
            return HEIGHT
        plot = self._plots[name]
        return plot.height(self.tables[plot.tables[0]])

    def _picture(self, panels: int, height: float) -> Picture:
        from ..plots.style import Picture

        return Picture(f"{self.record.origin.capitalize()}: {self.record.provenance.gpu}", panels, height)

    @property
    def _why_missing(self) -> str:
        reasons = dict.fromkeys(self.record.skipped.values())
        return self.reason or "; ".join(reasons) or "this run has no figures for it"

    @property
    def _notes(self) -> list[str]:
        return [self._note] if self._note else []

    def _repr_html_(self) -> str:
        title, *lines = self.record.lines()
        return markup.paragraphs([*self._notes, *lines], title)._repr_html_()

    def __repr__(self) -> str:
        return "\n".join([*self._notes, *self.record.lines()])


def open_result(folder: str | Path) -> Result:
    """A saved result, of one of our experiments or of your own notebook."""
    path = Path(folder).expanduser()
    return Result(read_bundle(path), path=path)
