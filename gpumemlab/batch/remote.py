"""Dask's workers as the place where jobs run."""

from __future__ import annotations

import logging
import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from distributed import Client, Status, get_worker

from ..device.devices import DeviceInfo
from ..model.errors import InputError, RunError
from ..results.results import Bundle
from .execute import execute
from .jobs import Job
from .notebooks import code_version
from .scheduling import Machine

LOG = logging.getLogger("gpumemlab")  # for names and addresses, which must stay out of results
JOIN_SECONDS = 20  # for the first worker to come
ANSWER_SECONDS = 30  # without a limit, Dask waits for ever for a frozen peer
POLL_SECONDS = 2


class Cluster(Machine):
    """Each job is tied to one worker, because Dask would silently give a lost worker's task to another."""

    def __init__(self, client: Client, needs_gpus: bool) -> None:
        self._client = client
        try:
            client.wait_for_workers(1, timeout=JOIN_SECONDS)
        except TimeoutError:
            raise RunError(f"no worker joined in {JOIN_SECONDS} s: start one with gpumemlab worker") from None
        self._gpus = _gpus_by_worker(client, needs_gpus)  # without the workers that were lost since
        self._running = Counter[str]()  # jobs, by worker
        self._lock = threading.Lock()
        self._loss = ""  # why the last worker was given up
        self.kernels = sum(client.nthreads().values())

    def gpus(self) -> list[DeviceInfo]:
        return list({gpu.spec: gpu for gpus in self._gpus.values() for gpu in gpus}.values())

    def execute(self, job: Job, cancelled: Callable[[], bool]) -> Bundle:
        with self._lock:
            able = [worker for worker, gpus in self._gpus.items() if _can_run(job, gpus)]
            if not able:
                return job.without_result(self._loss)
            worker = min(able, key=self._running.__getitem__)
            self._running[worker] += 1
        try:
            return self._execute_on(worker, job, cancelled)
        except Exception as error:  # a closing client fails in many ways
            LOG.warning("no result came from the worker %s: %r", worker, error)
            with self._lock:
                self._gpus.pop(worker, None)
                self._loss = "its worker was lost" if self._client.status == "running" else "the scheduler was lost"
                return job.without_result(self._loss)
        finally:
            with self._lock:
                self._running[worker] -= 1

    def _execute_on(self, worker: str, job: Job, cancelled: Callable[[], bool]) -> Bundle:
        client, key = self._client, f"{job.notebook.name}-{secrets.token_hex(12)}"
        future = client.submit(partial(_execute_here, job, key), key=key, workers=[worker])
        done = threading.Event()
        future.add_done_callback(lambda future: done.set())
        try:
            while not done.wait(POLL_SECONDS):
                if cancelled():
                    return job.without_result("interrupted")
                if worker not in client.nthreads(callback_timeout=ANSWER_SECONDS):
                    raise RunError("it has left the cluster")
                client.run(time.monotonic, workers=[worker], callback_timeout=ANSWER_SECONDS)  # is it frozen?
            if error := future.exception(ANSWER_SECONDS):
                return job.without_result(f"its worker failed: {error}", error=type(error).__name__)
            return future.result(ANSWER_SECONDS)
        finally:
            future.release()


def _can_run(job: Job, gpus: list[DeviceInfo]) -> bool:
    return job.device.simulated or any(gpu.spec == job.device.spec for gpu in gpus)


def _execute_here(job: Job, key: str) -> Bundle:
    """Run a job on this worker. Dask cannot stop a running task, so it ends itself once nobody wants its result."""
    worker = get_worker()
    task = worker.state.tasks[key]
    return execute(job, lambda: task.state != "executing" or worker.status in (Status.closing, Status.closed))


def _gpus_by_worker(client: Client, needs_gpus: bool) -> dict[str, list[DeviceInfo]]:
    ours = code_version()

    # A nested function travels by value, so a worker with another gpumemlab, or with none, can still answer.
    def look() -> list[Any]:
        from gpumemlab.batch.notebooks import code_version

        if code_version() != ours:
            raise ImportError(f"it has gpumemlab {code_version()}")
        from gpumemlab.device.devices import visible_gpus

        return visible_gpus() if needs_gpus else []

    try:
        answers = client.run(look, on_error="return", callback_timeout=2 * ANSWER_SECONDS)
    except OSError:
        raise RunError("a worker did not answer when asked for its GPUs: restart it") from None
    for worker, answer in answers.items():
        if isinstance(answer, BaseException):
            raise InputError(f"the worker {worker} cannot run gpumemlab {ours}: {answer}")
    return answers
