"""Whether an allocation on one GPU takes memory from another."""

from __future__ import annotations

from pydantic import Field

from ..device.handle import GPU
from ..device.sharing import retry_if_disturbed
from ..device.workers import Session
from ..model.schema import PositiveSize
from ..plots.text import Row
from .definition import Experiment, Measurement, Parameters
from .result import public_function
from .rows import bar_plot, worded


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
    found = Measurement()
    gpus = {}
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
    found.tables["matrix"] = retry_if_disturbed(shared, drops, gpus, size)
    return found


def measure(session: Session, parameters: MultiParameters) -> Measurement:
    """Is each GPU's memory its own?

    This allocates `size` on each GPU of the machine in turn, and reads free memory on all of them.
    """
    found = session.run(_measure, parameters.size)
    count = len(found.rows("devices"))
    matrix = found.rows("matrix")
    others = [row for row in matrix if row["seen_on"] != row["allocated_on"]]
    mirrors = [row for row in others if row["drop_bytes"] > parameters.size / 2]
    found.findings = {"independent": not mirrors if others else None, "devices": count}
    found.profile = {"devices": count}
    if mirrors or not found.skipped:
        found.profile["mirrored"] = bool(mirrors)
    else:
        found.unanswered = "not every GPU could be measured"

    if mirrors:
        answer = worded(
            "The GPUs are mirrored: a block on cuda:{allocated_on} also took memory from cuda:{seen_on}", mirrors[0]
        )
        found.advice.append("Choose “Disable multi-GPU mode” (SLI) in the NVIDIA control panel, then run this again.")
    elif others:
        answer = "The GPUs are independent: a block takes memory only from its own GPU"
    else:
        answer = "Cannot tell whether GPUs share memory, as only one could be measured"
    found.say(answer, "matrix")
    return found


MATRIX = bar_plot(
    "matrix", "matrix", "drop in free memory", "a block on cuda:{allocated_on}", drop_bytes="on cuda:{seen_on}"
)
EXPERIMENT = Experiment("multi-gpu", MultiParameters, measure, [MATRIX], overlay=MATRIX, all_gpus=True)
multi_gpu = public_function(EXPERIMENT)
