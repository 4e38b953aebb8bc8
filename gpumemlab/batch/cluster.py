"""Jobs on a Dask cluster, whose parts listen beyond loopback only with TLS."""

from __future__ import annotations

import asyncio
import logging
import re
import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask
from distributed import Client, Scheduler, Security, Status, Worker, get_worker

from ..device.devices import DeviceInfo, require_cupy, visible_gpus
from ..model.errors import InputError, RunError
from ..results.results import Bundle
from .execute import execute
from .jobs import Job
from .notebooks import code_version
from .scheduling import Machine

CONNECT_SECONDS = 10
ADDRESS = re.compile(r"((?P<scheme>tcp|tls)://)?(?P<host>\[[\da-f:]+\]|[\w.-]+)(:(?P<port>\d{1,5}))?/?", re.IGNORECASE)
LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|\[::1\]", re.IGNORECASE)
Tls = tuple[str | None, str | None, str | None]  # the authority's certificate, ours, and our key
LOG = logging.getLogger("gpumemlab")  # for names and addresses, which must stay out of results
JOIN_SECONDS = 20  # for the first worker to come
ANSWER_SECONDS = 30  # without a limit, Dask waits for ever for a frozen peer
POLL_SECONDS = 2


@dataclass(frozen=True)
class Endpoint:
    address: str  # with its scheme and port
    security: Security
    on_loopback: bool


def endpoint(address: str, tls: Tls) -> Endpoint:
    parts = ADDRESS.fullmatch(address.strip())
    if not parts or int(parts["port"] or 0) > 65535:
        raise InputError(f"cannot read the address {address!r}: write it like tcp://127.0.0.1:8786 or tls://HOST:8786")
    scheme = (parts["scheme"] or ("tls" if any(tls) else "tcp")).lower()
    host, port = parts["host"], parts["port"] or 8786
    on_loopback = LOOPBACK.fullmatch(host) is not None
    if scheme == "tcp" and (any(tls) or not on_loopback):
        raise InputError(
            f"{address} needs TLS: use tls://{host}:{port} with --tls-ca, --tls-cert and --tls-key, or an SSH tunnel"
        )
    return Endpoint(f"{scheme}://{host}:{port}", _security(tls) if scheme == "tls" else Security(), on_loopback)


def _security(tls: Tls) -> Security:
    authority, certificate, key = tls
    files = {"tls_ca_file": authority}
    for role in "client", "worker", "scheduler":
        files |= {f"tls_{role}_cert": certificate, f"tls_{role}_key": key}
    security = Security(require_encryption=True, **{name: path for name, path in files.items() if path})
    if not security.tls_ca_file:  # Dask's own configuration may name the files too
        raise InputError("a tls:// address needs --tls-ca, --tls-cert and --tls-key")
    try:
        security.get_connection_args("client")
    except OSError as error:
        raise InputError(f"cannot use the TLS files {', '.join(filter(None, tls))}: {error}") from None
    return security


@contextmanager
def connect(address: str, tls: Tls) -> Iterator[Client]:
    scheduler = endpoint(address, tls)
    # Dask logs a traceback for each lost connection, and we report those ourselves.
    logging.getLogger("distributed").setLevel(logging.CRITICAL + 1)
    try:
        client = Client(scheduler.address, timeout=CONNECT_SECONDS, security=scheduler.security, set_as_default=False)
    except OSError as error:
        raise RunError(f"the scheduler at {scheduler.address} is unreachable: {error.__cause__ or error}") from None
    try:
        yield client
    finally:
        with suppress(TimeoutError):
            client.close(timeout=CONNECT_SECONDS)


def serve_scheduler(address: str, tls: Tls) -> None:
    own = endpoint(address, tls)
    _serve(partial(Scheduler, host=own.address, security=own.security), f"cannot listen at {own.address}")


def serve_workers(address: str, tls: Tls, port: int = 0) -> None:
    """Join a scheduler as one worker, with a thread for each GPU of this machine."""
    scheduler = endpoint(address, tls)
    gpus = visible_gpus()
    for gpu in gpus:
        require_cupy(gpu)
    # Dask would log each of the client's checks that the worker still answers.
    logging.getLogger("distributed.worker").addFilter(lambda record: "out-of-band" not in str(record.msg))
    worker = partial(
        Worker,
        scheduler.address,
        host="127.0.0.1" if scheduler.on_loopback else None,
        port=port,
        security=scheduler.security,
        death_timeout=3 * CONNECT_SECONDS,
        nthreads=len(gpus) or 1,
        memory_limit=0,
    )
    _serve(worker, f"cannot join the scheduler at {scheduler.address}")


def _serve(make_server: Callable[..., Any], failure: str) -> None:
    async def serve() -> None:
        # Dask serves HTTP even with its dashboard off, and on every interface unless it is told otherwise.
        async with make_server(dashboard=False, dashboard_address="127.0.0.1:0") as server:
            await server.finished()

    try:
        with dask.config.set({"distributed.diagnostics.nvml": False}):  # it fails where NVML withholds an answer
            asyncio.run(serve())
    except (OSError, RuntimeError) as error:
        raise RunError(f"{failure}: {error.__cause__ or error}") from None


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
