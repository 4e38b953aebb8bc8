"""Jobs on any Dask cluster. A GPU is a Dask resource, which pins its runs and lets one through at a time."""

from __future__ import annotations

import concurrent.futures
import logging
import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from distributed import Client, Future

from ..device.targets import Target
from ..model.errors import InputError, RunError
from ..results.results import Bundle
from .jobs import Job
from .notebooks import code_version
from .tasks import KernelStopper, run_job

T = TypeVar("T")
Workers = dict[str, dict[str, Any]]  # what the scheduler knows of each, by address
LOG = logging.getLogger("gpumemlab")  # for names and addresses, which must stay out of results

SIMULATOR = "gpumemlab-simulator"
ASK_SECONDS = 15  # for the scheduler's answer
ANSWER_SECONDS = 60  # for a worker's
JOIN_SECONDS = 20  # for the first worker to come
GONE_SECONDS = 10  # for a lost worker to come back
SILENT_SECONDS = 30


def _within(seconds: float, call: Callable[[], T]) -> T:
    """Dask's blocking calls wait for ever for a frozen peer; this raises TimeoutError."""
    answer: concurrent.futures.Future[T] = concurrent.futures.Future()

    def ask() -> None:
        try:
            answer.set_result(call())
        except BaseException as error:  # Dask's cancellation is no Exception
            answer.set_exception(error if isinstance(error, Exception) else RunError(type(error).__name__))

    threading.Thread(target=ask, daemon=True).start()
    return answer.result(seconds)


def _workers(client: Client) -> Workers:
    with suppress(Exception):  # a closing client fails in many ways
        if client.status == "running":
            return _within(ASK_SECONDS, lambda: client.scheduler_info(n_workers=-1))["workers"]
    raise RunError("the scheduler is unreachable")


def enlist(client: Client, needs_gpus: bool, claim: bool = True) -> list[Target]:
    """The cluster's GPUs. With `claim`, the workers are made ready for runs."""
    give_up = time.monotonic() + JOIN_SECONDS
    while not (workers := _workers(client)):
        if time.monotonic() > give_up:
            raise RunError(f"no worker joined the scheduler in {JOIN_SECONDS} s: start one with gpumemlab worker")
        time.sleep(0.2)
    seen = _gpus_by_worker(client, workers, needs_gpus)
    if claim:
        _claim(client, workers, seen)
    each_once = {gpu.spec: gpu for gpus in seen.values() for gpu in gpus}
    return list(each_once.values())


def _gpus_by_worker(client: Client, workers: Workers, needs_gpus: bool) -> dict[str, list[Target]]:
    ours = code_version()

    # A nested function travels by value, so a worker with another gpumemlab, or none, can still answer.
    def describe() -> tuple[str, list[Any]]:
        from gpumemlab.batch.notebooks import code_version
        from gpumemlab.device.targets import visible_gpus

        if needs_gpus and code_version() == ours:
            return ours, visible_gpus()
        return code_version(), []

    try:
        answers = _within(ANSWER_SECONDS, lambda: client.run(describe, workers=list(workers), on_error="return"))
    except OSError:
        raise RunError("a worker did not answer when asked for its GPUs: restart it") from None
    seen = {}
    for address, answer in answers.items():
        refused = f"the worker {workers[address]['name']} is refused"
        if isinstance(answer, BaseException):
            raise InputError(f"{refused}: it cannot run gpumemlab ({answer}), and this is {ours}")
        version, seen[address] = answer
        if version != ours:
            raise InputError(f"{refused}: it has gpumemlab {version}, and this is {ours}")
    return seen


def _claim(client: Client, workers: Workers, seen: dict[str, list[Target]]) -> None:
    """Each GPU that no worker has as a resource yet goes to the least loaded one that sees it."""
    workers_by_gpu: dict[str, list[str]] = {}
    for address, gpus in seen.items():
        for gpu in gpus:
            workers_by_gpu.setdefault(gpu.spec, []).append(address)
    offers = {address: [SIMULATOR] for address in workers}
    load = Counter[str]()
    for spec, addresses in workers_by_gpu.items():
        if not any(spec in workers[address]["resources"] for address in addresses):
            owner = min(addresses, key=lambda address: load[address])
            offers[owner].append(spec)
            load[owner] += 1

    async def offer(dask_worker: Any) -> None:
        await dask_worker.set_resources(**dict.fromkeys(offers[dask_worker.address], 1))

    client.run(offer, workers=list(workers))
    client.register_plugin(KernelStopper())


def _resource(job: Job) -> str:
    return SIMULATOR if job.target.simulated else job.target.spec


def dispatch(client: Client, jobs: list[Job]) -> Generator[Bundle, None, None]:
    """Each job's result as it arrives. A job that can no longer finish gives a failed one."""
    arrived: SimpleQueue[Future] = SimpleQueue()
    pending: dict[Future, Job] = {}
    watch = _Watch(client)
    try:
        for place, job in enumerate(jobs):
            key = f"{job.notebook.name}-{secrets.token_hex(12)}"
            options = {"key": key, "resources": {_resource(job): 1}, "priority": -place}
            future = client.submit(partial(run_job, job, code_version(), key), **options)
            pending[future] = job
            future.add_done_callback(arrived.put)
        while pending:
            with suppress(Empty):
                future = arrived.get(timeout=1)
                if future in pending:
                    yield _collect(future, pending.pop(future))
            if arrived.empty():
                lost = watch.lost({_resource(job) for job in pending.values()})
                for future in [future for future, job in pending.items() if _resource(job) in lost]:
                    job = pending.pop(future)
                    future.release()
                    yield job.without_result(lost[_resource(job)])
    finally:
        for future in pending:
            future.release()


def _collect(future: Future, job: Job) -> Bundle:
    try:
        return _within(ANSWER_SECONDS, future.result)
    except Exception as error:
        LOG.warning("%s: %s", type(error).__name__, " ".join(str(error).split())[:300])
        return job.without_result(f"no result came back from its worker or scheduler ({type(error).__name__})")
    finally:
        future.release()


@dataclass
class _Heartbeat:
    stamp: float  # on the scheduler's clock
    noticed: float  # on ours


class _Watch:
    """Dask would wait for ever for a resource that has gone."""

    def __init__(self, client: Client) -> None:
        self._client, self._asked = client, time.monotonic()
        self._beats: dict[str, _Heartbeat] = {}  # by worker
        self._last_offered: dict[str, float] = {}  # by resource
        self._last_owner: dict[str, str] = {}

    def lost(self, resources: set[str]) -> dict[str, str]:
        """Those that nothing serves any more, with the reason."""
        now = time.monotonic()
        if now - self._asked < 1:
            return {}
        self._asked = now
        try:
            self._note_offers(_workers(self._client), now)
        except RunError as error:
            return dict.fromkeys(resources, str(error))
        gone = [name for name in resources if now - self._last_offered.setdefault(name, now) > GONE_SECONDS]
        for owner in {self._last_owner[name] for name in gone if name in self._last_owner}:
            LOG.warning("the worker %s was lost", owner)
        return dict.fromkeys(gone, "its worker was lost, and no other can take this run")

    def _note_offers(self, workers: Workers, now: float) -> None:
        for address, worker in workers.items():
            if address not in self._beats or self._beats[address].stamp != worker["last_seen"]:
                self._beats[address] = _Heartbeat(worker["last_seen"], now)
            if now - self._beats[address].noticed < SILENT_SECONDS:
                for resource in worker["resources"]:
                    self._last_offered[resource] = now
                    self._last_owner[resource] = worker["name"]
