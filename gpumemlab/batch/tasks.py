"""What runs on a Dask worker."""

from __future__ import annotations

import atexit
from functools import cache, partial
from typing import Any

from distributed import Worker, WorkerPlugin, get_client, get_worker

from ..results.results import Bundle
from .execute import execute
from .jobs import Job
from .kernels import Kernel, Kernels
from .notebooks import code_version

_running: dict[Any, tuple[Worker, Kernel]] = {}  # by the task's key


@cache
def _kernels() -> Kernels:
    atexit.register(stop_kernels)
    return Kernels(ahead=True)


def stop_kernels() -> None:
    _kernels().stop()
    _kernels.cache_clear()


class KernelStopper(WorkerPlugin):
    """Dask cannot stop a running task, so this ends its kernel once nobody wants the answer."""

    name = "gpumemlab"
    idempotent = True

    def transition(self, key: Any, start: Any, finish: Any, **details: Any) -> None:
        if finish in ("released", "cancelled") and key in _running:
            _, kernel = _running[key]
            kernel.kill()

    def teardown(self, worker: Worker) -> None:
        for owner, kernel in list(_running.values()):
            if owner is worker:
                kernel.kill()


def run_job(job: Job, version: str, key: str) -> Bundle:
    if version != code_version():
        return job.without_result(f"its worker has gpumemlab {code_version()}, not {version}")
    # Dask hands a lost worker's task to the next one without a word. The first start leaves a mark, so that it shows.
    client, mark = get_client(), ["gpumemlab", key]
    if client.get_metadata(mark, default=False):
        return job.without_result("its worker was lost during this run")
    client.set_metadata(mark, True)
    try:
        return execute(job, _kernels(), started=partial(_note_kernel, key))
    finally:
        _running.pop(key, None)


def _note_kernel(key: str, kernel: Kernel) -> None:
    _running[key] = get_worker(), kernel
