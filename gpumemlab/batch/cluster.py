"""Dask's scheduler, worker and client, set up so that nothing listens beyond loopback without TLS."""

from __future__ import annotations

import asyncio
import ipaddress
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import dask
from distributed import Client, Scheduler, Security, Worker

from ..device.devices import require_cupy, visible_gpus
from ..model.errors import InputError, RunError

CONNECT_SECONDS = 10
ADDRESS = re.compile(r"((?P<scheme>tcp|tls)://)?(?P<host>\[[\da-f:]+\]|[\w.-]+)(:(?P<port>\d{1,5}))?/?", re.IGNORECASE)
Tls = tuple[str | None, str | None, str | None]  # the authority's certificate, ours, and our key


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
    try:
        on_loopback = ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        on_loopback = host.lower() == "localhost"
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
