"""PyTorch's own rules, which are constants of its source and so the same on every GPU."""

from __future__ import annotations

from collections.abc import Mapping

from .rules import Rules
from .settings import ASYNC_BACKEND, LARGE_SEGMENT_MB, VARIABLE, Settings  # noqa: F401
from .sizes import MiB

GRANULE, PAGE = 512, 2 * MiB

TORCH = Rules(
    kind="cache",
    granule_bytes=GRANULE,
    page_bytes=PAGE,
    shared_max_bytes=MiB,
    medium_max_bytes=10 * MiB - GRANULE,
    medium_page_bytes=LARGE_SEGMENT_MB * MiB,
    ties="address",
)
TORCH_EXPANDABLE = TORCH.model_copy(update={"kind": "expandable"})

# The driver's side, on Linux since Pascal. They stand in only where a profile has no figures.
_USUAL = {
    "malloc": Rules(granule_bytes=GRANULE, page_bytes=PAGE),
    "async": Rules(kind="range", granule_bytes=GRANULE, page_bytes=32 * MiB),
    "virtual": Rules(granule_bytes=PAGE, page_bytes=PAGE),
    "torch": TORCH,
}

# PyTorch tells the driver's pool to keep freed pages, and how the driver reuses them is not documented.
# Real jobs needed about a tenth more than their blocks touch.
_AS_BACKEND = {"allowance_percent": 10, "check": None}


def with_pytorch(allocators: Mapping[str, Rules], settings: Settings | None = None) -> dict[str, Rules]:
    """The same allocators, with all that PyTorch can use filled in, and `torch` following the settings."""
    filled = _USUAL | dict(allocators)
    filled.setdefault("torch-expandable", filled["torch"].model_copy(update={"kind": "expandable", "check": None}))
    if settings is None:
        return filled
    if settings.backend == ASYNC_BACKEND:
        return filled | {"torch": filled["async"].model_copy(update=_AS_BACKEND)}
    expandable = _tuned(filled["torch-expandable"], settings)
    chosen = expandable if settings.expandable_segments else _tuned(filled["torch"], settings)
    return filled | {"torch": chosen, "torch-expandable": expandable}


def _tuned(rules: Rules, settings: Settings) -> Rules:
    changes: dict[str, object] = {}
    if settings.large_segment_size_mb:
        changes["medium_page_bytes"] = changes["oversize_slack_bytes"] = settings.large_segment_size_mb * MiB
    if settings.max_split_size_mb:
        changes["max_split_bytes"] = settings.max_split_size_mb * MiB
    if settings.max_non_split_rounding_mb:
        changes["oversize_slack_bytes"] = settings.max_non_split_rounding_mb * MiB
    if settings.roundup_power2_divisions:
        changes["divisions"] = settings.roundup_power2_divisions
    if settings.ties_by_age:
        changes["ties"] = "segment age"
    return rules.model_copy(update=changes | {"check": None}) if changes else rules
