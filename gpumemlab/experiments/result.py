"""Running an experiment from Python, and its result."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, wraps
from inspect import Parameter, Signature, signature
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..device.allocators import Allocator, allocator_class, process_groups
from ..device.devices import resolve
from ..device.saving import measured_profile, new_record
from ..device.workers import Session, TimedOut
from ..model.errors import OutOfMemory, RunError, Skipped, unknown
from ..plots import markup
from ..plots.marks import HEIGHT, finish
from ..plots.text import Table
from ..results.files import table_csv, writable_folder
from ..results.results import Bundle, read_bundle
from . import NAMES, find
from .definition import Experiment, Measurement

if TYPE_CHECKING:
    from pandas import DataFrame

    from ..plots.style import Picture


def public_function(experiment: Experiment) -> Callable[..., Result]:
    """Return the function that users call, with the experiment's parameters as keywords and `measure`'s help."""

    @wraps(experiment.measure)
    def run(device: object = "auto", *, out: str | Path | None = None, **values: Any) -> Result:
        values = dict(experiment.parse(values))  # first, so that bad input makes no folder
        if out:
            writable_folder(out)  # before the measurement, which would be lost
        result = measure(experiment, device, values)
        if out:
            result.save(out)
        if result.status == "failed":
            raise RunError(result.reason)
        return result

    device, out, _ = signature(run, follow_wrapped=False).parameters.values()
    fields = experiment.parameters.model_fields
    keywords = [Parameter(name, Parameter.KEYWORD_ONLY, default=field.default) for name, field in fields.items()]
    run.__signature__ = Signature([device, *keywords, out])  # type: ignore[attr-defined]
    run.__name__ = run.__qualname__ = experiment.name.replace("-", "_")
    return run


def measure(experiment: Experiment, device: object, values: Mapping[str, Any], **options: Any) -> Result:
    """Run an experiment. A failed or skipped measurement is a result too: only bad input and a cancel raise."""
    parameters = experiment.parse(values)
    gpu = resolve(device)
    allocators: list[type[Allocator]] = []
    if hasattr(parameters, "allocators"):
        allocators = parameters.allocators or list(map(allocator_class, gpu.safe_allocators()))
    session = Session(
        gpu,
        allow_fill=parameters.allow_fill,
        timeout=parameters.timeout,
        all_gpus=experiment.all_gpus,
        processes=experiment.processes + len(process_groups(allocators)),
        allocators=allocators,
        modules=[experiment.measure.__module__],
        **options,
    )

    found = Measurement()
    began = time.perf_counter()
    outcome: dict[str, Any]
    try:
        with session:
            began = time.perf_counter()  # the wait for the GPU does not count
            found = experiment.measure(session, parameters)
        status = "partial" if found.unanswered else "ok"
        outcome = {"status": status, "reason": found.unanswered, "profile": measured_profile(session, found.profile)}
    except Skipped as reason:
        outcome = {"status": "skipped", "reason": str(reason)}
    except TimedOut as error:
        outcome = {"status": "failed", "reason": f"{error}; raise the timeout parameter"}
    except (RunError, OutOfMemory) as error:  # its text may come from the user's code, so reports give only its type
        outcome = {"status": "failed", "reason": str(error), "error": type(error).__name__}

    record = new_record(
        experiment.name,
        gpu,
        session.versions,
        question=experiment.question,
        parameters=parameters.model_dump(),
        seconds=round(time.perf_counter() - began, 3),
        findings=found.findings,
        summary=found.summary,
        advice=found.advice,
        code=found.code,
        skipped=found.skipped,
        plots={plot.name: found.titles[plot.name] for plot in experiment.plots if plot.table in found.tables},
        tables={name: len(rows) for name, rows in found.tables.items()},
        **outcome,
    )
    files = {f"{name}.csv": table_csv(rows, origin=record.origin) for name, rows in found.tables.items()}
    return Result(Bundle(record, files), gpu.notes())


def open_result(folder: str | Path) -> Result:
    """Open a saved result, of one of our experiments or of your own notebook."""
    return Result(read_bundle(Path(folder).expanduser()))


class Result:
    """One run of an experiment, or of a user's own notebook."""

    def __init__(self, bundle: Bundle, notes: Sequence[str] = ()) -> None:
        self._bundle = bundle
        self.path = bundle.folder
        self.record = record = bundle.record
        self.status = record.status
        self.reason = record.reason
        self.simulated = record.simulated
        self.findings: dict[str, Any] = record.findings

        self._notes = notes
        skipped_because = "; ".join(dict.fromkeys(record.skipped.values()))
        self._why_missing = record.reason or skipped_because or "the run saved none"
        plots = find(record.experiment).plots if record.experiment in NAMES else []
        self._plots = {plot.name: plot for plot in plots}

    @cached_property
    def tables(self) -> dict[str, DataFrame]:
        """The tables, with sizes in bytes. A step that was skipped leaves no table."""
        return {name: self._bundle.table(name) for name in self.record.tables}

    @property
    def advice(self) -> markup.Html:
        """What to change in your code, with code to paste."""
        nothing = f"No advice: {self.reason}." if self.reason else "This run found nothing to change."
        sentences = self.record.advice or [nothing]
        return markup.joined(markup.paragraphs(sentences), markup.code(self.record.code))

    def plot(self, name: str | None = None) -> Picture:
        """Return a matplotlib figure of the named plot, or of all of them."""
        from matplotlib.image import imread

        from ..plots.style import Picture

        titles = self.record.plots
        if name and name not in titles | self._plots:
            raise unknown("plot", name, titles | self._plots)
        chosen = [each for each in titles if name in (None, each)]
        picture = Picture(f"{self.record.origin.capitalize()}: {self.record.provenance.gpu}", len(chosen) or 1)
        if not chosen:
            finish(picture.axes[0], f"Nothing to plot: {self._why_missing}").set_axis_off()
        for ax, each in zip(picture.axes, chosen, strict=False):
            if plot := self._plots.get(each):
                other_tables = [self.tables[table] for table in plot.other_tables]
                plot.draw(self.tables[plot.table], titles[each], ax, *other_tables)
            else:  # a user's notebook drew it, so only the stored picture is left
                ax.imshow(imread(BytesIO(self._bundle.files[f"{each}.png"])))
                finish(ax, titles[each], grid="").set_axis_off()
        if len(chosen) > 1:
            picture.set_figheight(len(chosen) * max(HEIGHT, picture.get_figheight()))
        return picture

    def bundle(self) -> Bundle:
        """Return the result with its plots, which are drawn once."""
        files = self._bundle.files
        images = {f"{name}.png": self.plot(name).png() for name in self.record.plots if f"{name}.png" not in files}
        self._bundle.files = {**files, **images}
        return self._bundle

    def show(self, name: str) -> markup.Html:
        """Show one plot or table in a notebook, or say why there is none."""
        if name in self.record.plots:
            return markup.image(self.bundle().files[f"{name}.png"], self.record.plots[name])
        if name in self.record.tables:
            return markup.table(Table(self.tables[name].to_dict("records"), exact=True))
        if self.status == "ok" and name not in self._plots:
            raise unknown("plot or table", name, self.record.plots | self.record.tables)
        return markup.paragraphs([f"Nothing to show: {self._why_missing}."])

    def save(self, out: str | Path) -> Path:
        """Save the result in a new folder under `out`, and return that folder."""
        self.path = self.bundle().save(writable_folder(out))
        return self.path

    def _repr_html_(self) -> str:
        title, *lines = self.record.lines()
        return markup.paragraphs([*self._notes, *lines], title)._repr_html_()

    def __repr__(self) -> str:
        return "\n".join([*self._notes, *self.record.lines()])
