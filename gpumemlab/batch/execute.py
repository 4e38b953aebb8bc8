"""One notebook, through papermill, to a result."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..device.targets import SIMULATED
from ..device.turns import TURN_SECONDS
from ..results.results import Bundle, read_bundle, result_folders
from .jobs import Job
from .kernels import Kernel, Kernels
from .publishing import LocalPlaces, notebook_html

GRACE_SECONDS = 30  # for a cell's plots, beyond its measurement
CELL_SECONDS = 3600  # for a notebook with no `timeout` parameter
NOT_SAVED = "the notebook saved no result: it must call gpu.save(out, findings=...)"
WORST_FIRST = ["failed", "partial", "ok", "skipped"]


@dataclass(frozen=True)
class Problem:
    reason: str
    status: str = "failed"


def execute(job: Job, kernels: Kernels, started: Callable[[Kernel], object] = lambda kernel: None) -> Bundle:
    """Never raises for what goes wrong in the notebook: that is a failed result."""
    kernel = kernels.take(job.notebook.folder)
    try:
        started(kernel)
        problem = _run_notebook(job, kernel)
        # The saved result is the judge: after a dead kernel, papermill marks every cell as completed.
        saved = [read_bundle(folder) for folder in result_folders(kernel.folder / "out")]
        executed = kernel.folder / "notebook.ipynb"
        notebook = executed.read_bytes() if executed.exists() else None
    finally:
        kernels.give_back(kernel)
    places = LocalPlaces(kernel.folder, job)
    bundle = _outcome(job, saved, problem)
    record = bundle.record.model_copy(update={"reason": places.cut_from_error(bundle.record.reason)})
    files = dict(bundle.files)
    if notebook:
        files["notebook.ipynb"] = notebook
        files["notebook.html"] = notebook_html(notebook, job.notebook, record, places)
    return Bundle(record, files)


def _outcome(job: Job, saved: list[Bundle], problem: Problem | None) -> Bundle:
    if not saved:
        problem = problem or Problem(NOT_SAVED)
        return job.without_result(problem.reason, problem.status)
    bundle, *others = sorted(saved, key=lambda bundle: bundle.record.started)
    for number, other in enumerate(others, start=2):
        bundle = _joined(bundle, other, f"-{number}")
    record, notebook = bundle.record, job.notebook
    changes = {
        "experiment": notebook.name,
        "question": record.question or notebook.question,
        "notebook": notebook.digest,
        "parameters": job.parameters | record.parameters,
        "key": job.key,
    }
    if problem and record.status != "failed":
        changes |= {"status": "partial" if problem.status == "skipped" else "failed", "reason": problem.reason}
    return Bundle(record.model_copy(update=changes), bundle.files)


def _joined(first: Bundle, second: Bundle, suffix: str) -> Bundle:
    """A notebook may save more than once. A name that is taken gets the suffix."""

    def both(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
        renamed = {name + suffix if name in earlier else name: value for name, value in later.items()}
        return {**earlier, **renamed}

    files = dict(first.files)
    for name, content in second.files.items():
        free_name = Path(name).stem + suffix + Path(name).suffix if name in files else name
        files[free_name] = content
    a, b = first.record, second.record
    worst = min(a, b, key=lambda record: WORST_FIRST.index(record.status))
    changes = {
        "status": worst.status,
        "reason": worst.reason,
        "simulated": a.simulated or b.simulated,
        "parameters": {},  # those of one save do not hold for the other
        "summary": a.summary + b.summary,
        "findings": both(a.findings, b.findings),
        "skipped": both(a.skipped, b.skipped),
        "tables": both(a.tables, b.tables),
        "plots": both(a.plots, b.plots),
    }
    return Bundle(a.model_copy(update=changes), files)


def _run_notebook(job: Job, kernel: Kernel) -> Problem | None:
    import nbformat
    import papermill
    from nbclient.exceptions import CellTimeoutError, DeadKernelError

    for name in "papermill", "traitlets":
        logging.getLogger(name).setLevel(logging.CRITICAL)
    out = kernel.folder / "out"
    out.mkdir()
    cells = [nbformat.from_dict(cell | {"id": f"cell-{number}"}) for number, cell in enumerate(job.notebook.cells)]
    kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
    seconds = _cell_seconds(job)
    try:
        papermill.execute_notebook(
            nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernelspec}),
            kernel.folder / "notebook.ipynb",
            {"device": _device(job, kernel.folder), "out": str(out)} | job.given,
            request_save_on_cell_execute=False,
            autosave_cell_every=0,
            progress_bar=False,
            execution_timeout=seconds,
            km=kernel,
        )
    except papermill.PapermillExecutionError as error:
        if error.ename == "Skipped":
            return Problem(error.evalue, "skipped")
        return Problem(f"{error.ename}: {error.evalue}")
    except CellTimeoutError:
        return Problem(f"the notebook's kernel hung: a cell gave no answer in {seconds} s")
    except (DeadKernelError, RuntimeError) as error:
        return Problem(f"the notebook's kernel died or did not start ({error})")
    return None


def _device(job: Job, scratch: Path) -> str:
    """The name under which the kernel finds the device. A profile's own file may be on another machine."""
    target = job.target
    if not target.profile or target.spec in SIMULATED:
        return target.spec
    copy = scratch / "profile" / Path(target.spec.removeprefix("sim:").replace("\\", "/")).name
    copy.parent.mkdir()
    copy.write_text(target.profile.to_json(), encoding="utf-8")
    return f"sim:{copy}"


def _cell_seconds(job: Job) -> int:
    timeout = job.parameters.get("timeout")
    seconds = timeout + GRACE_SECONDS if isinstance(timeout, int | float) else CELL_SECONDS
    waiting = 0 if job.target.simulated else TURN_SECONDS
    return int(seconds + waiting)
