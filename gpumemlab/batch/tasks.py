"""What runs on a Dask worker."""

from __future__ import annotations

import atexit
import threading
from functools import cache

from distributed import Status, get_worker
from distributed.utils import sync

from ..store.results import Bundle
from .execute import Job, execute
from .kernels import Kernel, Kernels
from .notebooks import code_version


@cache
def _kernels() -> Kernels:
    atexit.register(stop_kernels)
    return Kernels(ahead=True)


def stop_kernels() -> None:
    _kernels().stop()
    _kernels.cache_clear()


def run_job(job: Job, version: str) -> Bundle:
    worker = get_worker()
    key, done = worker.get_current_task(), threading.Event()
    if version != code_version():
        return job.failure(f"the worker {worker.name} has gpumemlab {code_version()}, not {version}")
    # Dask hands a lost worker's task to the next one without a word. The first start leaves a mark, so that it shows.
    if lost := sync(worker.loop, worker.scheduler.get_metadata, keys=["gpumemlab", key], default=None):
        return job.failure(f"the worker {lost} was lost during this run")
    sync(worker.loop, worker.scheduler.set_metadata, keys=["gpumemlab", key], value=str(worker.name))

    def watch(kernel: Kernel) -> None:
        """Dask cannot stop a running task, so end its kernel once nobody wants the answer."""
        while not done.wait(0.5):
            state = getattr(worker.state.tasks.get(key), "state", "cancelled")
            if state == "cancelled" or worker.status in (Status.closing, Status.closed):
                kernel.kill()

    try:
        return execute(
            job, _kernels(), lambda kernel: threading.Thread(target=watch, args=[kernel], daemon=True).start()
        )
    finally:
        done.set()
