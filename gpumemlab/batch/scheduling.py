"""Many jobs, with a queue for each GPU. Both `run` and `sweep` come through here."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from itertools import count

from tqdm import tqdm

from ..device.devices import DeviceInfo, require_cupy, visible_gpus
from ..results.results import Bundle, grouped
from .execute import execute
from .jobs import Job

MOST_KERNELS = 8


class Machine:
    """This machine, as the place where jobs run. `cluster.Cluster` puts Dask's workers in its stead."""

    kernels = min(max(2, os.cpu_count() or 2), MOST_KERNELS)  # how many can work side by side

    def gpus(self) -> list[DeviceInfo]:
        return visible_gpus()

    def execute(self, job: Job, cancelled: Callable[[], bool]) -> Bundle:
        require_cupy(job.device)
        return execute(job, cancelled)


def run_jobs(jobs: list[Job], machine: Machine, store: Callable[[Job, Bundle], object]) -> bool:
    """Run the jobs and `store` each result as it arrives. Returns whether the user interrupted them."""
    stopping = threading.Event()
    storing = threading.Lock()
    numbers = count(1)

    def work(job: Job) -> None:
        if stopping.is_set():
            return
        bundle = machine.execute(job, stopping.is_set)
        record = bundle.record
        if record.has_findings or not stopping.is_set():
            with storing:
                store(job, bundle)
                outcome = f"{record.experiment} on {record.device}: {record.status}. {record.reason}".strip()
                bar.write(f"[{next(numbers)}/{len(jobs)}] {outcome}", sys.stderr)
                bar.update()

    queues = grouped(jobs, lambda job: job.device.uuid)  # the simulated devices have none, and so share a queue
    with tqdm(total=len(jobs), unit="run", leave=False, disable=None) as bar, ExitStack() as pools:
        try:
            futures = []
            for queue in queues.values():
                pool = pools.enter_context(ThreadPoolExecutor(machine.kernels if _may_overlap(queue) else 1))
                futures += [pool.submit(work, job) for job in queue]
            for future in as_completed(futures):
                future.result()
        except KeyboardInterrupt:
            return True
        finally:  # after a full disk too, the rest is stopped rather than lost one by one
            stopping.set()
    return False


def _may_overlap(queue: list[Job]) -> bool:
    """Tell whether the notebooks may start side by side, and leave it to the GPU's lock to give them turns.

    A user's notebook may make a context without the lock, and in a long queue the wait for the lock would time out.
    """
    built_in = {job.notebook.name for job in queue if not job.notebook.digest}
    return queue[0].device.simulated or len(built_in) == len(queue)
