"""The widgets. In a batch run, or with `static=True`, each gives its static twin instead."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from ..device.profiles import profile
from ..device.targets import SIMULATED, resolve, visible_gpus
from ..experiments import NAMES, find
from ..experiments.common.definition import Experiment, Parameters
from ..experiments.common.parameters import Amount
from ..experiments.common.result import Result
from ..experiments.plan.planning import Source, plan, read_demand
from ..model.errors import InputError, unknown
from ..model.schema import Kind, as_list, plain_name
from ..model.sizes import GiB, MiB
from ..plots import markup
from ..plots.rendering import Html
from . import what_if
from .scales import Scale

SIZE = Scale("size", 1, 128 * GiB, kind=Kind.SIZE, logarithmic=True)
COUNT = Scale("count", 1, 1 << 20, logarithmic=True)
THREADS = replace(COUNT, name="threads")
BLOCK_SIZE = replace(SIZE, name="block_size", most=64 * MiB)


def _live(static: bool | None) -> bool:
    """A front end that can draw widgets also offers input; papermill and nbconvert offer none."""
    if static is not None:
        return not static
    from IPython import get_ipython

    kernel = getattr(get_ipython(), "kernel", None)
    if kernel is None or "GPUMEMLAB_BATCH" in os.environ:
        return False
    request = kernel.get_parent().get("content", {})
    return bool(request.get("allow_stdin"))


def explore(
    experiment: str | None = None,
    device: str = "auto",
    out: str | Path | None = "results",
    static: bool | None = None,
    **values: Any,
) -> Any:
    """Controls for one experiment, or tabs for all of them. `values` are where the controls start."""
    chosen = [find(name) for name in NAMES] if experiment is None else [find(experiment)]
    starts = _starts(chosen, values)
    if not _live(static):
        return markup.paragraphs(["The explorer needs a live notebook: run `gpumemlab lab`."])
    import ipywidgets

    from .explorer import Explorer

    real = [f"cuda:{gpu.ordinal}" for gpu in visible_gpus()]
    devices = list(dict.fromkeys([device, "auto", *real, *SIMULATED]))
    explorers = [Explorer(each, devices, starts[each.name], out or "results") for each in chosen]
    if experiment is not None:
        return explorers[0]
    return ipywidgets.Tab(explorers, titles=NAMES).add_class("gpumemlab-tabs")


def _starts(experiments: list[Experiment], values: dict[str, Any]) -> dict[str, Parameters]:
    """A value goes to each experiment that has such a parameter."""
    known = {name: None for experiment in experiments for name in experiment.parameters.model_fields}
    for name in values:
        if plain_name(name) not in known:
            raise unknown("parameter", name, known)
    starts = {}
    for experiment in experiments:
        fields = experiment.parameters.model_fields
        own = {name: value for name, value in values.items() if plain_name(name) in fields}
        starts[experiment.name] = experiment.parse(own)
    return starts


def _sliders(view: Callable[..., Html], static: bool | None, *scales: Scale) -> Any:
    if not _live(static):
        return view(**{scale.name: scale.start for scale in scales})
    from .controls import WhatIf

    return WhatIf(view, scales)


def what_if_request(
    device: object = "auto", size: Amount = MiB + 1, count: Amount = 1000, static: bool | None = None
) -> Any:
    """Request size and count → true cost, by allocator, and whether it fits."""
    scales = SIZE.starting_at(size), COUNT.starting_at(count)
    return _sliders(partial(what_if.request_view, profile(device)), static, *scales)


def what_if_heap(
    device: object = "auto", threads: Amount = 8, block_size: Amount = 3_686_400, static: bool | None = None
) -> Any:
    """Threads and block size → the heap limit."""
    scales = THREADS.starting_at(threads), BLOCK_SIZE.starting_at(block_size)
    target = resolve(device)
    try:
        rules = profile(target, heap=True)
    except InputError as reason:
        return markup.paragraphs([f"This view {reason}. Try it on sim:h100."])
    return _sliders(partial(what_if.heap_view, rules), static, *scales)


def what_if_plan(
    source: Source, devices: Iterable[object] | str = ("auto",), static: bool | None = None, **options: Any
) -> Any:
    """A plan's n → each GPU filling up."""
    demand = read_demand(source, options)
    named = {resolve(device).spec: device for device in as_list(devices)}  # two names may mean one GPU
    if not named:
        raise InputError("devices: name at least one, such as auto or sim:h100")
    plans = [plan(demand, device) for device in named.values()]
    if not demand.grows:
        return what_if.plans_view(plans, 1)
    answers = [made.n for made in plans if made.n] or [1]
    past_the_largest = max(answers) + max(answers) // 10 + 1
    return _sliders(partial(what_if.plans_view, plans), static, Scale("n", min(answers), past_the_largest))


def page_map(source: Any, allocator: str | None = None, device: object = None, static: bool | None = None) -> Any:
    """Pages over time, and the blocks and source lines that pin them.

    `source` is a fragmentation result, a `cost` result, or anything that `cost` takes: a path, a snapshot, a
    recording, a Trace such as `gpu.trace`, a DataFrame or a list.
    """
    from .page_sources import of_result, of_trace

    if not isinstance(source, Result):
        sources = [of_trace(source, allocator, device)]
    elif source.record.experiment != "fragmentation":
        raise InputError(f"a result of {source.record.experiment} has no pages: give one of fragmentation, or a trace")
    elif "blocks" not in source.tables:
        return source.show("page-map")  # which says why there is none
    else:
        sources = of_result(source, allocator)

    if _live(static):
        from .page_slider import PageSlider

        return PageSlider(sources)
    from .page_still import StillMap

    return StillMap(sources)
