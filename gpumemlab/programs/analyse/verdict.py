"""The sentences that say what a trace needs, whether it fits, and how far to trust that."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...model.sizes import format_size
from .wording import at_line, joined

if TYPE_CHECKING:
    from .answer import Cost

MOST_REFUSALS = 10
CLOSE_SHARE = 0.02
LARGEST_WORK_AREA_SHARE = 0.9  # of the peak, which also has the inputs and outputs


def need(cost: Cost) -> str:
    setting = f" ({cost.settings.text})" if cost.settings and cost.settings.text else ""
    least = f"{format_size(cost.least_bytes)} ({cost.least_bytes:,} B) with {joined(cost.allocators)}{setting}"
    snapshot = cost.source.snapshot
    if cost.source.trace.died:
        if not cost.trace.refused:
            return f"It needs {least} up to its last request, which no GPU can grant."
        return f"It needs {least} to get past the request at which it died, and may need more after that."
    if cost.trace.refused:
        return f"It needs {least}, counting the refused requests that it survived."
    if snapshot and not snapshot.has_history:
        return f"It needs at least {least}."
    return f"It needs {least}."


def context(cost: Cost) -> str:
    return (
        f"A card must have {format_size(cost.least_bytes + cost.context_bytes)}: the driver and a bare context take "
        f"{format_size(cost.context_bytes)} on {cost.card.profile.name}, and libraries' kernels take more."
    )


def fit(cost: Cost) -> list[str]:
    """Nothing where no room was asked about, or where the sentences on its refusals say it all."""
    recorded, room = cost.source.trace, cost.room_bytes
    if room is None:
        return []
    if cost.first_misfit:
        return [f"It does not fit in {format_size(room)}: {_first_refused(cost)}. {_why(cost, room)}"]
    spare = max(room - cost.least_bytes, 0)
    if recorded.died and cost.asked_about_room and cost.trace.refused:
        return [f"That much leaves {format_size(spare)} of {format_size(room)}; whether the rest has room is unknown."]
    if not cost.fits:
        return []
    fits = "only just fits" if spare < CLOSE_SHARE * room else "fits"
    return [f"It {fits} in {format_size(room)}, with {format_size(spare)} left."]


def _first_refused(cost: Cost) -> str:
    first, request = cost.first_refused, cost.first_misfit
    assert first and request
    name = "" if first["id"] is None or request.where else f", id {first['id']}"
    return f"{format_size(request.size)}{at_line(request.where)} is refused (event {first['event']:,}{name})"


def _why(cost: Cost, room: int) -> str:
    if cost.least_bytes > room:
        return f"It is {format_size(cost.least_bytes - room)} short."
    if len(cost.regions or ()) > 1:
        return "There is enough in all, but no block can span this card's regions."
    return "Near its least memory, a pool fails at some sizes and not at others."


def refusals(cost: Cost) -> list[str]:
    """Of those in the recording, the last at each line."""
    last_at = {refused.request.where: refused for refused in cost.refused}
    sentences = [refused.sentence() for refused in list(last_at.values())[-MOST_REFUSALS:]]
    if len(sentences) < len(cost.refused):
        sentences.append(f"In all, {len(cost.refused):,} requests were refused.")
    return sentences


def peak(cost: Cost) -> str:
    asked = cost.requested_peak_bytes
    sentence = f"It asks for up to {format_size(asked)}, and the {cost.origin} peak is {format_size(cost.peak_bytes)}"
    if cost.peak_bytes > (1 + CLOSE_SHARE) * cost.least_bytes:
        return f"{sentence}, as a pool keeps its cache while there is room."
    return f"{sentence}."


def work_area(cost: Cost) -> list[str]:
    """A library that cannot have its work area picks a leaner algorithm, which no replay can foresee."""
    usage = cost.source.usage
    if not cost.source.snapshot or not cost.trace:
        return []
    block = usage.blocks[usage.peak_event]
    size, next_event = int(usage.sizes[block]), usage.peak_event + 1
    freed_at_once = next_event < len(cost.trace) and usage.blocks[next_event] == block
    if not freed_at_once or not CLOSE_SHARE < size / max(usage.peak_bytes, 1) < LARGEST_WORK_AREA_SHARE:
        return []
    return [
        f"The peak includes {format_size(size)}{at_line(cost.trace.where[block])} that is freed at once. "
        "If that is a work area of cuDNN's, the job may run in up to that much less."
    ]


def basis(cost: Cost) -> str:
    recorded, profile = cost.recorded_peak_bytes, cost.card.profile
    snapshot = cost.source.snapshot
    if snapshot and not snapshot.has_history:
        return "With no history, the model cannot be checked against this job."
    if recorded and cost.unnamed == cost.source.allocator:
        replayed = cost.replayed_peak_bytes or 0
        error = "to the byte" if replayed == recorded else f"{replayed / recorded - 1:+.2%}"
        return (
            f"Replayed as it ran, the model peaks at {format_size(replayed)}, "
            f"beside the recorded {format_size(recorded)} ({error})."
        )
    checks = [profile.accuracy(name) for name in cost.allocators if name in profile.allocators]
    if not checks:
        return "Predicted from assumed rules; not checked on hardware."
    first, *others = dict.fromkeys(checks)
    opening = first.rpartition(": ")[0] + ": "  # which names the profile, and is said once
    clauses = [first, *(other.removeprefix(opening) for other in others)]
    return "; ".join(clause.removesuffix(".") for clause in clauses) + "."
