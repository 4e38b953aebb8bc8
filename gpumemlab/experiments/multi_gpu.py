"""Whether an allocation on one GPU takes memory from another."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Unpack

from pydantic import Field

from ..device.base import Device
from ..device.session import Session
from ..device.steps.holding import Holding, steady
from ..device.targets import Target
from ..model.schema import PositiveSize
from ..model.sizes import format_size
from ..plots.colours import INK
from ..plots.marks import finish
from .common.parameters import Amount, Common, Parameters
from .definition import Experiment, Measurement, Overlay, Plot, Row, Runs
from .overlay import size_bars
from .result import Result, run

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame


class MultiParameters(Parameters):
    size: PositiveSize = Field(default=64_000_000, ge=4_000_000, description="allocated on each GPU in turn")


def multi_gpu(device: object = "auto", *, size: Amount = 64_000_000, **common: Unpack[Common]) -> Result:
    """Is each GPU's memory its own?

    Allocates `size` on each GPU of the machine in turn, and reads free memory on all of them.
    """
    return run(EXPERIMENT, device, size=size, **common)


# The measurement


def _drops(devices: dict[int, Device], size: int) -> list[Row]:
    rows = []
    for allocated_on, device in devices.items():
        before = {ordinal: other.free_memory() for ordinal, other in devices.items()}
        with Holding(device) as held:
            held.take(size)
            for seen_on, other in devices.items():
                drop = before[seen_on] - other.free_memory()
                rows.append({"allocated_on": allocated_on, "seen_on": seen_on, "drop_bytes": drop})
    return rows


def _measure(device: Device, size: int, own: int, gpus: list[Target]) -> Measurement:
    found = Measurement()
    devices: dict[int, Device] = {}
    for gpu in gpus:
        found.add("devices", cuda_ordinal=gpu.ordinal, nvml_index=gpu.nvml_index, uuid=gpu.uuid, name=gpu.name)
        with found.step(f"cuda:{gpu.ordinal}"):
            devices[gpu.ordinal] = device if gpu.ordinal == own else device.peer(gpu)
    # If any of the GPUs is shared, the whole matrix must repeat.
    least_quiet = next((other for other in devices.values() if not other.alone()), device)
    found.tables["matrix"] = steady(least_quiet, partial(_drops, devices, size))
    return found


def _mirrors(matrix: list[Row]) -> list[Row]:
    """The rows in which another GPU lost over half of what the allocating one did."""
    own = {row["seen_on"]: row["drop_bytes"] for row in matrix if row["seen_on"] == row["allocated_on"]}
    others = [row for row in matrix if row["seen_on"] != row["allocated_on"]]
    return [row for row in others if row["drop_bytes"] > own[row["allocated_on"]] / 2]


def measure(session: Session, parameters: MultiParameters) -> Measurement:
    gpus = session.target.siblings()
    found = session.fresh(_measure, parameters.size, session.target.ordinal, gpus)
    measured = len(gpus) - len(found.skipped)
    mirrors = _mirrors(found.rows("matrix"))
    found.findings = {"independent": not mirrors if measured > 1 else None, "devices": len(gpus)}
    found.profile = {"devices": len(gpus)}
    if mirrors or not found.skipped:
        found.profile["mirrored"] = bool(mirrors)
    else:
        found.unanswered = f"only {measured} of the {len(gpus)} GPUs could be measured"
    if mirrors:
        mirror = mirrors[0]
        found.summary.append(
            f"The GPUs are mirrored: {format_size(parameters.size)} allocated on cuda:{mirror['allocated_on']} "
            f"also took {format_size(mirror['drop_bytes'])} from cuda:{mirror['seen_on']}."
        )
        found.advice.append("Choose “Disable multi-GPU mode” (SLI) in the NVIDIA control panel, then run this again.")
    elif measured > 1:
        found.summary.append(f"The {measured} GPUs are independent: an allocation lowers only its own GPU's memory.")
    else:
        found.summary.append("Cannot tell: only one GPU could be measured.")
    found.advice.append("Name a GPU by its UUID: CUDA's ordinals follow CUDA_VISIBLE_DEVICES, and nvidia-smi's do not.")
    return found


# The plots


def matrix(table: DataFrame, ax: Axes) -> Axes:
    drops = table.pivot(index="allocated_on", columns="seen_on", values="drop_bytes")
    largest = max(1, table.drop_bytes.max())
    names, places = [f"cuda:{ordinal}" for ordinal in drops.index], range(len(drops))
    edges = [place - 0.5 for place in range(len(drops) + 1)]
    ax.pcolormesh(edges, edges, drops.to_numpy(), cmap="Blues", vmin=0, vmax=1.3 * largest, edgecolors="white")
    for row, values in enumerate(drops.to_numpy()):
        for column, drop in enumerate(values):
            colour = "white" if drop > largest / 2 else INK
            ax.text(column, row, format_size(drop), ha="center", va="center", color=colour, fontsize=9)
    ax.set_xticks(places, names)
    ax.set_yticks(places, names)
    ax.invert_yaxis()
    if len(names) == 1:
        title = "With one GPU, mirroring cannot be told"
    elif _mirrors(table.to_dict("records")):
        title = "An allocation on one GPU takes memory from another"
    else:
        title = "Each GPU's memory is its own"
    return finish(ax, title, "drop in free memory on", "allocated on", grid="")


def own_and_others(runs: Runs, ax: Axes) -> Axes:
    series = {}
    for label, table in runs.items():
        where = (table.allocated_on == table.seen_on).map({True: "on the same GPU", False: "on another GPU"})
        series[label] = dict(table.drop_bytes.groupby(where, sort=False).max())
    mirrored = sum(bool(_mirrors(table.to_dict("records"))) for table in runs.values())
    return size_bars(ax, series, f"Mirroring shows in {mirrored} of {len(runs)} runs", "drop in free memory")


EXPERIMENT = Experiment(
    "multi-gpu",
    "Is each GPU's memory its own?",
    MultiParameters,
    measure,
    plots={"matrix": Plot(matrix, ["matrix"], lambda table: 1.8 + 0.55 * table.seen_on.nunique())},
    overlay=Overlay(own_and_others, "matrix"),
    all_gpus=True,
)
