"""Dask's scheduler, workers and clients, set up so that nothing listens beyond loopback without TLS."""

from __future__ import annotations

import asyncio
import ipaddress
import logging
import re
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dask
from distributed import Client, LocalCluster, Scheduler, Security, Worker

from ..device.targets import require_cupy, visible_gpus
from ..model.errors import InputError, RunError
from . import tasks

CONNECT_SECONDS = 10
ADDRESS = re.compile(r"((?P<scheme>tcp|tls)://)?(?P<host>\[[\da-f:]+\]|[\w.-]+)(:(?P<port>\d{1,5}))?/?", re.IGNORECASE)
# Dask serves HTTP even with its dashboard off, and on every interface unless it is told otherwise.
ANY_LOOPBACK_PORT = "127.0.0.1:0"
PRIVATE_HTTP: dict[str, Any] = {"dashboard_address": ANY_LOOPBACK_PORT, "dashboard": False}
NO_GPU_MONITOR = {"distributed.diagnostics.nvml": False}  # Dask's own fails where NVML refuses an answer
Tls = tuple[str | None, str | None, str | None]  # the authority's certificate, ours, and our key


@dataclass(frozen=True)
class Endpoint:
    address: str  # with its scheme and port
    security: Security
    on_loopback: bool


def _endpoint(address: str, tls: Tls) -> Endpoint:
    parts = ADDRESS.fullmatch(address.strip())
    if not parts:
        raise InputError(f"cannot read the address {address!r}: write it like tcp://127.0.0.1:8786 or tls://HOST:8786")
    usual_scheme = "tls" if any(tls) else "tcp"
    scheme = (parts["scheme"] or usual_scheme).lower()
    host, port = parts["host"], int(parts["port"] or 8786)
    try:
        local = ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        local = host.lower() == "localhost"
    if port > 65535:
        raise InputError(f"the port in {address!r} is over 65535")
    if scheme == "tcp" and (not local or any(tls)):
        raise InputError(
            f"{address} needs TLS: use tls://{host}:{port} with --tls-ca, --tls-cert and --tls-key, or an SSH tunnel"
        )
    return Endpoint(f"{scheme}://{host}:{port}", _security(address, scheme, tls), local)


def _security(address: str, scheme: str, tls: Tls) -> Security:
    authority, certificate, key = tls
    for path in filter(None, tls):
        if not Path(path).is_file():
            raise InputError(f"there is no TLS file {path}")
    files = {"tls_ca_file": authority}
    for role in "client", "worker", "scheduler":
        files |= {f"tls_{role}_cert": certificate, f"tls_{role}_key": key}
    security = Security(require_encryption=scheme == "tls", **{name: path for name, path in files.items() if path})
    if scheme == "tls":
        if not security.tls_ca_file:
            raise InputError(f"{address} needs --tls-ca, --tls-cert and --tls-key")
        try:
            security.get_connection_args("client")
        except OSError as error:
            raise InputError(f"cannot use the TLS files: {error}") from None
    return security


@contextmanager
def _quiet() -> Iterator[None]:
    """Dask logs a traceback for each lost connection, and we report those ourselves."""
    logger = logging.getLogger("distributed")
    level = logger.level
    logger.setLevel(logging.CRITICAL + 1)
    try:
        yield
    finally:
        logger.setLevel(level)


@contextmanager
def connect(address: str, tls: Tls) -> Iterator[Client]:
    scheduler = _endpoint(address, tls)
    with _quiet():
        try:
            client = Client(
                scheduler.address, timeout=CONNECT_SECONDS, security=scheduler.security, set_as_default=False
            )
        except OSError as error:
            cause = error.__cause__ or error
            raise RunError(f"the scheduler at {scheduler.address} is unreachable: {cause}") from None
        try:
            yield client
        finally:
            with suppress(TimeoutError):
                client.close(timeout=CONNECT_SECONDS)


@contextmanager
def local(workers: int) -> Iterator[Client]:
    """The workers are threads of this process: the work itself is done in kernels, which are processes."""
    with (
        _quiet(),
        dask.config.set(NO_GPU_MONITOR),
        LocalCluster(
            n_workers=workers,
            threads_per_worker=1,
            processes=False,
            protocol="tcp://",
            host="127.0.0.1",
            memory_limit=0,
            silence_logs=False,
            dashboard_address=None,
            worker_dashboard_address=ANY_LOOPBACK_PORT,
            scheduler_kwargs=PRIVATE_HTTP,
        ) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        try:
            yield client
        finally:
            tasks.stop_kernels()


def serve_scheduler(address: str, tls: Tls) -> None:
    own = _endpoint(address, tls)

    async def serve() -> None:
        async with Scheduler(host=own.address, security=own.security, **PRIVATE_HTTP) as scheduler:
            await scheduler.finished()

    with dask.config.set(NO_GPU_MONITOR):
        asyncio.run(serve())


def serve_workers(address: str, tls: Tls, port: int = 0) -> None:
    """One worker for each GPU, on ports from `port` up; with no GPU, one for simulated runs."""
    scheduler = _endpoint(address, tls)
    gpus = visible_gpus()
    for gpu in gpus:
        require_cupy(gpu)

    async def serve() -> None:
        async with AsyncExitStack() as stack:
            workers = []
            offers = [{gpu.spec: 1} for gpu in gpus] or [{}]
            for number, resources in enumerate(offers):
                worker = Worker(
                    scheduler.address,
                    host="127.0.0.1" if scheduler.on_loopback else None,
                    port=port + number if port else 0,
                    resources=resources,
                    security=scheduler.security,
                    death_timeout=3 * CONNECT_SECONDS,
                    nthreads=1,
                    memory_limit=0,
                    **PRIVATE_HTTP,
                )
                try:
                    workers.append(await stack.enter_async_context(worker))
                except (OSError, RuntimeError) as error:
                    cause = error.__cause__ or error
                    raise RunError(f"cannot join the scheduler at {scheduler.address}: {cause}") from None
            stack.callback(tasks.stop_kernels)
            await asyncio.gather(*(worker.finished() for worker in workers))

    with dask.config.set(NO_GPU_MONITOR):
        asyncio.run(serve())
