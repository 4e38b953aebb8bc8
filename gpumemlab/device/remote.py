"""The handle as a notebook holds it: each call is made on the `GPU` in a worker process."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from functools import partial, wraps
from inspect import isfunction
from pathlib import Path
from threading import RLock
from time import perf_counter
from typing import Any, NoReturn, Self

from pydantic import PositiveFloat

from ..model.errors import InputError, RunError
from ..model.schema import Schema
from ..model.trace import Trace
from .devices import resolve
from .handle import GPU, Block
from .probes.heap import least_heap
from .probes.rules import measure_rules
from .saving import save_own_result
from .workers import TIMEOUT_SECONDS, Session, TimedOut


class _Options(Schema):
    allow_fill: bool
    timeout: PositiveFloat


def gpu(device: object = "auto", *, allow_fill: bool = False, timeout: float = TIMEOUT_SECONDS) -> RemoteGPU:
    """Open a GPU in a fresh worker process, for a `with` block whose end frees everything.

    allow_fill: fill the GPU even if it is shared or drives a display
    timeout: seconds for each call
    """
    options = _Options.parse({"allow_fill": allow_fill, "timeout": timeout})
    return RemoteGPU(Session(resolve(device), options.allow_fill, options.timeout))


class RemoteGPU(GPU):
    """What `gpumemlab.gpu` gives."""

    _began = _ended = 0.0
    _last_trace: Trace | None = None

    def __init__(self, session: Session) -> None:
        self._describe(session.device)
        self._session = session
        self._one_call_at_a_time = RLock()
        session.services.update(rules=partial(session.run, measure_rules), least_heap=partial(least_heap, session))

    def __enter__(self) -> Self:
        if self._began:
            raise InputError("a handle opens once: write `with gpumemlab.gpu() as gpu:` again for a fresh one")
        with ExitStack() as stack:
            session = stack.enter_context(self._session)
            self._worker = session.open_worker()
            self._still_open = stack.pop_all()
        self.total_bytes = session.startup.total_bytes  # type: ignore[union-attr]
        self._began = perf_counter()
        return self

    def __exit__(self, *exception: object) -> None:
        with self._still_open:
            with suppress(RunError):
                self._last_trace = self.trace
            self._ended = perf_counter()

    @wraps(GPU.run)
    def run(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        with self._one_call_at_a_time:
            self._require_open()
            try:
                return self._call(GPU.run, function, *arguments, **keywords)
            finally:
                print(self._session.take_output(), end="")

    def free(self, blocks: Block | Iterable[Block]) -> None:
        """Free one block or several. All are checked before any is freed."""
        self._call(GPU.free, list(blocks) if isinstance(blocks, Iterable) else blocks)

    @property
    def blocks(self) -> list[Block]:
        """The blocks that are allocated now."""
        return self._call(getattr, "blocks")

    @property
    def trace(self) -> Trace:
        """The allocations, frees, failed allocations and trims so far."""
        return self._call(getattr, "trace") if self._last_trace is None else self._last_trace

    def _only_in_worker(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise InputError("scope, stream and peer work in the worker process: use them in a function for gpu.run")

    scope = stream = peer = _only_in_worker

    def save(
        self,
        out: str | Path = "results",
        *,
        findings: Mapping[str, Any] | None = None,
        tables: Mapping[str, Any] | None = None,
        summary: str | Iterable[str] = (),
        figures: Mapping[str, Any] | None = None,
        parameters: Mapping[str, Any] | None = None,
        name: str | None = None,
    ) -> Path:
        """Store a result in a new folder under `out`, inside the block or after it.

        `tables` are DataFrames or lists of rows, and `figures` are matplotlib figures or axes, each by name.
        `name` is the experiment's, and defaults to the notebook's.
        """
        if not self._began:
            self._require_open()
        seconds = (self._ended or perf_counter()) - self._began
        return save_own_result(out, self._session, seconds, name, findings, tables, summary, figures, parameters)

    def _call(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        with self._one_call_at_a_time:
            self._require_open()
            self._session.restart_clock()  # a person may think between two calls for as long as they like
            try:
                return self._session.call(self._worker, function, *arguments, **keywords)
            except TimedOut as error:
                raise TimedOut(f"{error}: allow more with gpumemlab.gpu(timeout=...)") from None

    def _require_open(self) -> None:
        if not self._began:
            raise InputError("the handle is not open: write `with gpumemlab.gpu() as gpu:` and use it in that block")
        if self._ended:
            raise InputError("this handle's `with` block has ended and its memory is freed: move the call into it")
        if not self._worker.alive:
            raise RunError("an earlier call did not finish, so its blocks are gone: run the `with` block again")


def _in_worker(method: Any) -> Any:
    @wraps(method)
    def call(self: RemoteGPU, /, *arguments: Any, **keywords: Any) -> Any:
        return self._call(method, *arguments, **keywords)

    return call


# Each public method that is not written above is the same call in the worker.
for _name, _method in vars(GPU).items():
    if isfunction(_method) and not _name.startswith("_") and _name not in vars(RemoteGPU):
        setattr(RemoteGPU, _name, _in_worker(_method))
