"""One job through papermill, in a fresh kernel of this interpreter, to a result."""

from __future__ import annotations

import logging
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path, PureWindowsPath
from subprocess import DEVNULL
from tempfile import TemporaryDirectory
from typing import Any

import papermill
import psutil
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import KernelManager
from nbclient.exceptions import CellTimeoutError

from ..device.devices import SIMULATED, DeviceInfo
from ..device.lock import WAIT_SECONDS
from ..device.workers import child_environment
from ..results.files import write_file
from ..results.results import Bundle, read_bundle, result_folders
from .jobs import Job

EXECUTED = "notebook.ipynb"
GRACE_SECONDS = 30  # for a cell's plots, beyond its measurement
CELL_SECONDS = 3600  # for a notebook with no `timeout` parameter
MAX_SOCKET_PATH = 90
POLL_SECONDS = 0.1
WORST_FIRST = ["failed", "partial", "ok", "skipped"]
ENDING = re.compile(r"(\.csv|\.png)?$")  # of the name of a result's file, before which a suffix goes

Problem = dict[str, Any]  # the fields of a record that say what went wrong; empty if nothing did


def execute(job: Job, cancelled: Callable[[], bool]) -> Bundle:
    """Run the notebook in a fresh kernel. Whatever goes wrong in it gives a failed result, not an exception."""
    with TemporaryDirectory(prefix="gpumemlab-", ignore_cleanup_errors=True) as name:
        scratch = Path(name).resolve()
        # Our notebooks run where no file of the user's can hide a library.
        with _fresh_kernel(job.notebook.folder or scratch, scratch, cancelled) as kernel:
            problem = _run_notebook(job, kernel, scratch)
        saved = list(map(read_bundle, result_folders(scratch / "out")))
        executed = {path.name: path.read_bytes() for path in scratch.glob(EXECUTED)}  # none if the kernel died
    result = _result(job, saved, problem)
    result.files |= executed
    return result


@contextmanager
def _fresh_kernel(folder: str | Path, scratch: Path, cancelled: Callable[[], bool]) -> Iterator[KernelManager]:
    """Start a kernel in `folder`. It is killed, with its children, at the end or as soon as it is `cancelled`."""
    kernel: Any = KernelManager(
        kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),  # an installed kernel may be of another environment
        client_class="jupyter_client.asynchronous.AsyncKernelClient",
    )
    kernel.client = cache(kernel.client)  # one for papermill, which leaves it open, and for us to close
    if sys.platform != "win32" and len(bytes(scratch)) < MAX_SOCKET_PATH:
        kernel.transport = "ipc"  # so that it opens no port
        kernel.ip = str(scratch / "ipc")
    settings = {
        "IPYTHONDIR": str(scratch),  # keeps the user's start-up files out of a measurement
        "OPENBLAS_NUM_THREADS": "1",
        "MPLBACKEND": "module://matplotlib_inline.backend_inline",
    }
    kernel.start_kernel(
        cwd=folder if os.path.isdir(folder) else None,  # another machine may lack the folder
        env=child_environment() | settings,
        extra_arguments=["--HistoryManager.enabled=False"],
        stdout=DEVNULL,
        stderr=DEVNULL,
    )
    process = psutil.Process(kernel.provisioner.pid)
    finished = threading.Event()
    guard = threading.Thread(target=_kill_when, args=[process, finished, cancelled])
    guard.start()
    try:
        yield kernel
    finally:
        finished.set()
        guard.join()
        kernel.provisioner.process.wait()  # so that a CUDA context of its own is gone before the next run
        kernel.client().stop_channels()
        kernel.cleanup_resources()


def _kill_when(kernel: psutil.Process, finished: threading.Event, cancelled: Callable[[], bool]) -> None:
    while not (finished.wait(POLL_SECONDS) or cancelled()):
        pass
    with suppress(psutil.Error):
        for process in [kernel, *kernel.children(recursive=True)]:
            with suppress(psutil.Error):
                process.kill()


def _run_notebook(job: Job, kernel: KernelManager, scratch: Path) -> Problem:
    for name in "papermill", "traitlets":
        logging.getLogger(name).setLevel(logging.CRITICAL)
    out = scratch / "out"
    out.mkdir()
    values = {"device": _device_name(job.device, scratch), "out": str(out)} | job.given
    seconds = _cell_seconds(job)
    try:
        papermill.execute_notebook(
            job.notebook.with_values(values),
            scratch / EXECUTED,
            values,
            request_save_on_cell_execute=False,
            autosave_cell_every=0,
            progress_bar=False,
            execution_timeout=seconds,
            km=kernel,
        )
    except papermill.PapermillExecutionError as error:
        if error.ename == "Skipped":
            return {"reason": error.evalue, "status": "skipped"}
        cell = job.notebook.cell_number(error.cell_index, error.exec_count)
        return {"reason": f"{error.ename}: {error.evalue}", "error": error.ename, "cell": cell}
    except CellTimeoutError:
        return {"reason": f"the notebook's kernel hung: a cell gave no answer in {seconds} s"}
    except RuntimeError as error:
        return {"reason": f"the notebook's kernel died or did not start ({error})"}
    return {}


def _device_name(device: DeviceInfo, scratch: Path) -> str:
    """Name the device for the kernel. A profile is copied, because its own file may be on another machine."""
    if not device.profile or device.spec in SIMULATED:
        return device.spec
    copy = scratch / "profile" / PureWindowsPath(device.spec).name  # which takes either slash
    write_file(copy, device.profile.to_json())
    return f"sim:{copy}"


def _cell_seconds(job: Job) -> int:
    timeout = job.parameters.get("timeout")
    seconds = timeout + GRACE_SECONDS if isinstance(timeout, int | float) else CELL_SECONDS
    return int(seconds + (0 if job.device.simulated else WAIT_SECONDS))


def _result(job: Job, saved: list[Bundle], problem: Problem) -> Bundle:
    """Make one result of all that the notebook saved. To papermill, one that saved nothing is a success too."""
    if not saved:
        problem = problem or {"reason": "the notebook saved no result: it must call gpu.save(out)"}
        return job.without_result(**problem)
    blank = job.without_result("").record
    # Those from the job's device come first.
    bundle, *others = sorted(saved, key=lambda each: (each.record.device != blank.device, each.record.started))
    if bundle.record.device != blank.device:
        reason = f"the notebook measured {bundle.record.device}, not {blank.device}: pass `device` to gpumemlab.gpu()"
        return job.without_result(reason)

    for number, other in enumerate(others, start=2):
        bundle = _joined(bundle, other, f"-{number}")
    record = bundle.record
    changes = blank.model_dump(include={"experiment", "question", "notebook", "key", "repeat"})
    changes["parameters"] = blank.parameters | record.parameters
    if problem and record.status != "failed":
        changes |= problem | {"status": "partial" if problem.get("status") == "skipped" else "failed"}
    return Bundle(record.model_copy(update=changes), bundle.files)


def _joined(first: Bundle, second: Bundle, suffix: str) -> Bundle:
    """Join two saves of one notebook. A name that is already taken gets the suffix."""

    def both(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> dict[str, Any]:
        joined = dict(earlier)
        for name, value in later.items():
            joined[ENDING.sub(rf"{suffix}\1", name, count=1) if name in earlier else name] = value
        return joined

    a = first.record
    b = second.record
    worst = min(a, b, key=lambda record: WORST_FIRST.index(record.status))
    changes = worst.model_dump(include={"status", "reason", "error"})
    changes |= {name: both(getattr(a, name), getattr(b, name)) for name in ("findings", "skipped", "tables", "plots")}
    # The parameters of one save do not hold for the other.
    changes |= {"simulated": a.simulated or b.simulated, "summary": a.summary + b.summary, "parameters": {}}
    return Bundle(a.model_copy(update=changes), both(first.files, second.files))
