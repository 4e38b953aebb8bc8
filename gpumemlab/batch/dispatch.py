"""Jobs on any Dask cluster. A GPU is a Dask resource, which pins its runs and lets one through at a time."""

from __future__ import annotations

import secrets
import time
from collections import Counter
from collections.abc import Generator
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from distributed import Client, Future

from ..devices.targets import Target
from ..model.errors import InputError, RunError
from ..store.results import Bundle
from .execute import Job
from .notebooks import code_version
from .tasks import run_job

SIMULATOR = "gpumemlab-simulator"
ASK_SECONDS = 15
JOIN_SECONDS = 20  # for the first worker to come
GONE_SECONDS = 10  # for a lost worker to come back
SILENT_SECONDS = 30


def _workers(client: Client) -> dict[str, dict[str, Any]]:
    try:
        return client.sync(client.scheduler.identity, n_workers=-1, callback_timeout=ASK_SECONDS)["workers"]
    except Exception as error:  # a closed client fails in many ways
        raise RunError(f"the scheduler is unreachable ({type(error).__name__})") from None


def enlist(client: Client, needs_gpus: bool, claim: bool = True) -> list[Target]:
    """The cluster's GPUs. With `claim`, each that no worker has as a resource yet is given to one that sees it."""

    # Nested functions travel by value, so a worker with another gpumemlab, or none, can still answer.
    def describe(version: str, gpus: bool) -> tuple[str, list[Any]]:
        from gpumemlab.batch.notebooks import code_version
        from gpumemlab.devices.targets import visible_gpus

        return code_version(), visible_gpus() if gpus and code_version() == version else []

    async def offer(resources: dict[str, list[str]], dask_worker: Any) -> None:
        await dask_worker.set_resources(**dict.fromkeys(resources[dask_worker.address], 1))

    give_up = time.monotonic() + JOIN_SECONDS
    while not (workers := _workers(client)):
        if time.monotonic() > give_up:
            raise RunError(
                f"no worker joined the scheduler in {JOIN_SECONDS} s: start one with gpumemlab worker ADDRESS"
            )
        time.sleep(0.2)
    try:
        ask = {"workers": list(workers), "on_error": "return", "callback_timeout": 4 * ASK_SECONDS}
        answers = client.sync(client._run, describe, code_version(), needs_gpus, **ask)
    except (OSError, TimeoutError):
        raise RunError("a worker did not answer when asked for its GPUs: restart it") from None
    gpus: dict[str, tuple[Target, list[str]]] = {}
    for address, answer in answers.items():
        if isinstance(answer, BaseException) or answer[0] != code_version():
            has = (
                f"cannot run gpumemlab ({answer})"
                if isinstance(answer, BaseException)
                else f"has gpumemlab {answer[0]}"
            )
            raise InputError(
                f"the worker {workers[address]['name']} is refused: it {has}, and this is {code_version()}"
            )
        for gpu in answer[1]:
            gpus.setdefault(gpu.spec, (gpu, []))[1].append(address)
    if claim:
        offers, load = {address: [SIMULATOR] for address in workers}, Counter[str]()
        for spec, (_, seers) in gpus.items():
            if not any(spec in workers[address]["resources"] for address in seers):
                offers[owner := min(seers, key=load.__getitem__)].append(spec)
                load[owner] += 1
        client.run(offer, offers, workers=list(workers))
    return [gpu for gpu, _ in gpus.values()]


def _resource(job: Job) -> str:
    return SIMULATOR if job.target.simulated else job.target.spec


def dispatch(client: Client, jobs: list[Job]) -> Generator[Bundle, None, None]:
    """Each job's result as it arrives. A job that can no longer finish gives a failed one."""
    arrived: SimpleQueue[Future] = SimpleQueue()
    pending: dict[Future, Job] = {}
    watch = _Watch(client)
    try:
        for place, job in enumerate(jobs):
            key = f"{job.experiment}-{secrets.token_hex(12)}"
            future = client.submit(
                run_job, job, code_version(), key=key, resources={_resource(job): 1}, priority=-place
            )
            pending[future] = job
            future.add_done_callback(arrived.put)
        while pending:
            with suppress(Empty):
                if (future := arrived.get(timeout=1)) in pending:
                    yield _collect(future, pending.pop(future))
            if arrived.empty():
                lost = watch.lost({_resource(job) for job in pending.values()})
                for future in [future for future, job in pending.items() if _resource(job) in lost]:
                    job = pending.pop(future)
                    future.release()
                    yield job.failure(lost[_resource(job)])
    finally:
        for future in pending:
            future.release()


def _collect(future: Future, job: Job) -> Bundle:
    try:
        return future.client.sync(future._result, callback_timeout=4 * ASK_SECONDS)
    except BaseException as error:  # Dask's cancellation is no Exception
        if isinstance(error, KeyboardInterrupt):
            raise
        return job.failure(f"{type(error).__name__}: {' '.join(str(error).split())[:300]}")
    finally:
        future.release()


class _Watch:
    """Dask would wait for ever for a resource that has gone."""

    def __init__(self, client: Client) -> None:
        self._client, self._asked = client, time.monotonic()
        self._beats: dict[str, tuple[float, float]] = {}  # by worker: its last heartbeat, and when we first saw that
        self._offered: dict[str, tuple[float, str]] = {}  # by resource: when it was last on offer, and by whom

    def lost(self, resources: set[str]) -> dict[str, str]:
        """Those that nothing serves any more, with the reason."""
        if (now := time.monotonic()) - self._asked < 1:
            return {}
        self._asked = now
        try:
            workers = _workers(self._client)
        except RunError as error:
            return dict.fromkeys(resources, str(error))
        for address, worker in workers.items():
            if self._beats.get(address, (None,))[0] != worker["last_seen"]:
                self._beats[address] = worker["last_seen"], now
            if now - self._beats[address][1] < SILENT_SECONDS:
                self._offered |= dict.fromkeys(worker["resources"], (now, f"the worker {worker['name']}"))
        offered = {resource: self._offered.setdefault(resource, (now, "its worker")) for resource in resources}
        return {
            name: f"{who} was lost, and no other can take this run"
            for name, (at, who) in offered.items()
            if now - at > GONE_SECONDS
        }
