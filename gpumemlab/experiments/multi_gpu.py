"""Whether an allocation on one GPU takes memory from another."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING

from pydantic import Field

from ..device.handle import GPU
from ..device.sharing import retry_if_disturbed
from ..device.workers import Session
from ..model.schema import PositiveSize
from ..model.sizes import format_size
from ..plots.colours import INK
from ..plots.marks import finish
from ..plots.text import Row
from .definition import Experiment, Measurement, Parameters, Plot
from .overlay import bars_overlay
from .result import public_function

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pandas import DataFrame


class MultiParameters(Parameters):
    size: PositiveSize = Field(default=64_000_000, ge=4_000_000, description="allocated on each GPU in turn")


def drops(gpus: dict[int, GPU], size: int) -> list[Row]:
    """Allocate a block on each GPU in turn, and read free memory on all of them."""
    rows = []
    for allocated_on, gpu in gpus.items():
        before = {ordinal: other.free_memory() for ordinal, other in gpus.items()}
        with gpu.scope() as scope:
            scope.allocate(size)
            for seen_on, other in gpus.items():
                drop = before[seen_on] - other.free_memory()
                rows.append({"allocated_on": allocated_on, "seen_on": seen_on, "drop_bytes": drop})
    return rows


def _measure(gpu: GPU, size: int) -> Measurement:
    found, gpus = Measurement(), {}
    for device in gpu.device.siblings():
        ordinal = device.ordinal
        uuid = device.uuid or "simulated"
        found.add("devices", cuda_ordinal=ordinal, nvml_index=device.nvml_index, uuid=uuid, name=device.name)
        with found.step(f"cuda:{ordinal}"):
            gpus[ordinal] = gpu.peer(ordinal)
        if device.nvml_index not in (None, ordinal):
            found.advice = ["Name a GPU by its UUID: CUDA and nvidia-smi number the GPUs here differently."]
    # If any of the GPUs is shared, the whole matrix must repeat.
    shared = next((other for other in gpus.values() if not other.alone()), gpu)
    found.tables["matrix"] = retry_if_disturbed(shared, partial(drops, gpus, size))
    return found


def _mirrored(matrix: list[Row]) -> list[Row]:
    """Return the rows in which another GPU lost over half as much as the one that allocated."""
    own = {row["seen_on"]: row["drop_bytes"] for row in matrix if row["seen_on"] == row["allocated_on"]}
    others = [row for row in matrix if row["seen_on"] != row["allocated_on"]]
    return [row for row in others if row["drop_bytes"] > own[row["allocated_on"]] / 2]


def _verdict(matrix: list[Row]) -> str:
    if len(matrix) == 1:
        return "Cannot tell whether GPUs share memory, as only one could be measured"
    for row in _mirrored(matrix):
        return (
            f"The GPUs are mirrored: a block on cuda:{row['allocated_on']} also took "
            f"{format_size(row['drop_bytes'])} from cuda:{row['seen_on']}"
        )
    return "The GPUs are independent: a block takes memory only from its own GPU"


def measure(session: Session, parameters: MultiParameters) -> Measurement:
    found = session.run(_measure, parameters.size)
    count, matrix = len(found.rows("devices")), found.rows("matrix")
    mirrored = bool(_mirrored(matrix))
    found.findings = {"independent": not mirrored if len(matrix) > 1 else None, "devices": count}
    found.summary = [f"{_verdict(matrix)}."]
    found.profile = {"devices": count}
    if mirrored or not found.skipped:
        found.profile["mirrored"] = mirrored
    else:
        found.unanswered = f"only {count - len(found.skipped)} of the {count} GPUs could be measured"
    if mirrored:
        found.advice.append("Choose “Disable multi-GPU mode” (SLI) in the NVIDIA control panel, then run this again.")
    return found


def matrix(table: DataFrame, ax: Axes) -> Axes:
    grid = table.pivot(index="allocated_on", columns="seen_on", values="drop_bytes").to_numpy()
    largest = max(1, grid.max())
    ax.imshow(grid, cmap="Blues", vmin=0, vmax=1.3 * largest, aspect="auto")
    for row, values in enumerate(grid):
        for column, drop in enumerate(values):
            colour = "white" if drop > largest / 2 else INK
            ax.text(column, row, format_size(drop), ha="center", va="center", color=colour, fontsize=9)
    names = [f"cuda:{ordinal}" for ordinal in table.seen_on.unique()]
    ax.set_xticks(range(len(names)), names)
    ax.set_yticks(range(len(names)), names)
    return finish(ax, _verdict(table.to_dict("records")), "drop in free memory on", "allocated on", grid="")


def _largest_drops(table: DataFrame) -> dict[str, float]:
    where = (table.allocated_on == table.seen_on).map({False: "another GPU", True: "its own GPU"})
    return dict(table.drop_bytes.groupby(where).max())


EXPERIMENT = Experiment(
    "multi-gpu",
    "Is each GPU's memory its own?",
    MultiParameters,
    measure,
    plots={"matrix": Plot(matrix, ["matrix"], lambda table: 1.8 + 0.55 * table.seen_on.nunique())},
    overlay=bars_overlay("matrix", _largest_drops, "A block takes {span} from {first}", "drop in free memory"),
    all_gpus=True,
)
multi_gpu = public_function(EXPERIMENT)
