"""Jobs on a Dask cluster, whose parts listen beyond loopback only with TLS."""

from __future__ import annotations

import asyncio
import logging
import re
import secrets
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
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
ADDRESS = re.compile(r"(?:(?P<scheme>tcp|tls)://)?(?P<host>\[[\da-f:]+\]|[\w.-]+)(?::(?P<port>\d{1,5}))?/?")
LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|\[::1\]")
Tls = tuple[str | None, str | None, str | None]  # the authority's certificate, ours, and our key
JOIN_SECONDS = 20  # for the first worker to come
ANSWER_SECONDS = 30  # without a limit, Dask waits for ever for a frozen peer
POLL_SECONDS = 0.5


def endpoint(address: str, tls: Tls) -> tuple[str, Security]:
    """Give the address with its scheme and port, and its security. Only loopback may go without TLS."""
    parts = ADDRESS.fullmatch(address.strip().lower())
    if not parts or int(parts["port"] or 0) > 65535:
        raise InputError(f"cannot read the address {address!r}: write it like tcp://127.0.0.1:8786 or tls://HOST:8786")
    scheme, host, port = parts.groups()
    place = f"{host}:{port or 8786}"
    if all(tls) and scheme != "tcp":
        return f"tls://{place}", _security(*tls)
    if any(tls) or scheme == "tls" or not LOOPBACK.fullmatch(host):
        raise InputError(
            f"{address} needs TLS: use tls://{place} with --tls-ca, --tls-cert and --tls-key, or an SSH tunnel"
        )
    return f"tcp://{place}", Security()


def _security(authority: str | None, certificate: str | None, key: str | None) -> Security:
    security = Security(
        require_encryption=True,
        tls_ca_file=authority,
        tls_client_cert=certificate,
        tls_client_key=key,
        tls_worker_cert=certificate,
        tls_worker_key=key,
        tls_scheduler_cert=certificate,
        tls_scheduler_key=key,
    )
    try:
        security.get_connection_args("client")
    except OSError as error:
        raise InputError(f"cannot use the TLS files {authority}, {certificate} and {key}: {error}") from None
    return security


@contextmanager
def connect(address: str, tls: Tls) -> Iterator[Client]:
    address, security = endpoint(address, tls)
    # Dask logs a traceback for each lost connection, and we report those ourselves.
    logging.getLogger("distributed").setLevel(logging.CRITICAL + 1)
    try:
        client = Client(address, timeout=CONNECT_SECONDS, security=security, set_as_default=False)
    except OSError as error:
        raise RunError(f"the scheduler at {address} is unreachable: {error.__cause__ or error}") from None
    try:
        yield client
    finally:
        with suppress(TimeoutError):
            client.close(timeout=CONNECT_SECONDS)


def serve_scheduler(address: str, tls: Tls) -> None:
    address, security = endpoint(address, tls)
    asyncio.run(_serve(Scheduler, f"cannot listen at {address}", host=address, security=security))


def serve_workers(address: str, tls: Tls, port: int) -> None:
    """Join a scheduler as one worker, with a thread for each GPU of this machine."""
    address, security = endpoint(address, tls)
    gpus = visible_gpus()
    for gpu in gpus:
        require_cupy(gpu)
    asyncio.run(
        _serve(
            Worker,
            f"cannot join the scheduler at {address}",
            scheduler_ip=address,
            host=None if all(tls) else "127.0.0.1",  # None is the interface that leads to the scheduler
            port=port,
            security=security,
            death_timeout=ANSWER_SECONDS,
            nthreads=len(gpus) or 1,
            memory_limit=0,
        )
    )


async def _serve(server_class: type, failure: str, **options: Any) -> None:
    dask.config.set({"distributed.diagnostics.nvml": False})  # it fails where NVML withholds an answer
    try:
        # Dask serves HTTP even with its dashboard off, and on every interface unless it is told otherwise.
        async with server_class(dashboard=False, dashboard_address="127.0.0.1:0", **options) as server:
            await server.finished()
    except (OSError, RuntimeError) as error:
        raise RunError(f"{failure}: {error.__cause__ or error}") from None


class Cluster(Machine):
    """Each job is tied to one worker, because Dask would silently give a lost worker's task to another."""

    def __init__(self, client: Client) -> None:
        try:
            client.wait_for_workers(1, timeout=JOIN_SECONDS)
        except TimeoutError:
            raise RunError(f"no worker joined in {JOIN_SECONDS} s: start one with gpumemlab worker") from None
        self._client = client
        self._gpus = _gpus_by_worker(client)  # without the workers that were lost since
        self._busy: list[str] = []  # the worker of each running job
        self.kernels = sum(client.nthreads().values())

    def gpus(self) -> list[DeviceInfo]:
        return list({gpu.spec: gpu for gpus in self._gpus.values() for gpu in gpus}.values())

    def execute(self, job: Job, cancelled: Callable[[], bool]) -> Bundle:
        workers = self._gpus.copy()  # another job's thread may drop one
        able = [worker for worker, gpus in workers.items() if job.device.simulated or job.device in gpus]
        if able:
            worker = min(able, key=self._busy.count)
            self._busy.append(worker)
            try:
                return _execute_on(self._client, worker, job, cancelled)
            except Exception as error:  # a closing client fails in many ways
                print(f"no result came from the worker {worker}: {error!r}", file=sys.stderr)
                self._gpus.pop(worker, None)
            finally:
                self._busy.remove(worker)
        return job.without_result(
            "its worker was lost" if self._client.status == "running" else "the scheduler was lost"
        )


def _execute_on(client: Client, worker: str, job: Job, cancelled: Callable[[], bool]) -> Bundle:
    key = secrets.token_hex()
    future = client.submit(partial(_execute_here, job, key), key=key, workers=[worker])
    try:
        while not future.done():
            if cancelled():
                return job.without_result("interrupted")
            if worker not in client.nthreads(callback_timeout=ANSWER_SECONDS):
                raise RunError("it has left the cluster")
            # A worker that is frozen gives no answer.
            client.sync(
                client.scheduler.broadcast, msg={"op": "identity"}, workers=[worker], callback_timeout=ANSWER_SECONDS
            )
            time.sleep(POLL_SECONDS)
        if error := future.exception(ANSWER_SECONDS):
            return job.without_result(f"its worker failed: {error}", error=type(error).__name__)
        return future.result(ANSWER_SECONDS)
    finally:
        future.release()


def _execute_here(job: Job, key: str) -> Bundle:
    """Run a job on this worker. Dask cannot stop a running task, so it ends itself once nobody wants its result."""
    worker = get_worker()
    task = worker.state.tasks[key]
    return execute(job, lambda: task.state != "executing" or worker.status in (Status.closing, Status.closed))


def _gpus_by_worker(client: Client) -> dict[str, list[DeviceInfo]]:
    ours = code_version()

    # A nested function travels by value, so a worker with another gpumemlab, or with none, can still answer.
    def look() -> list[Any]:
        from gpumemlab.batch.notebooks import code_version

        if code_version() != ours:
            raise ImportError(f"it has gpumemlab {code_version()}")
        from gpumemlab.device.devices import visible_gpus

        return visible_gpus()

    try:
        answers = client.run(look, on_error="return", callback_timeout=2 * ANSWER_SECONDS)
    except OSError:
        raise RunError("a worker did not answer when asked for its GPUs: restart it") from None
    for worker, answer in answers.items():
        if isinstance(answer, BaseException):
            raise InputError(f"the worker {worker} cannot run gpumemlab {ours}: {answer}")
    return answers
