"""Measure a GPU's allocation rules, and predict what will fit."""

import builtins
from importlib import import_module

__version__ = "0.1.0"

# Everything loads on first use, so that importing the package costs nothing.
_HOMES = {
    "model.errors": "InputError OutOfMemory RunError Skipped",
    "advice.explain": "explain",
    "advice.fit": "fit",
    "advice.release": "release",
    "api.accounting": "ledger",
    "api.costing": "cost record",
    "api.planning": "plan",
    "api.profiles": "profile",
    "api.result": "open_result",
    "api.explore": "explore page_map what_if_heap what_if_plan what_if_request",
    "api.magic": "load_ipython_extension",
    "store.results": "load_results",
    "store.compare": "compare",
    "batch.sweep": "sweep",
}
_NAMES = {name: home for home, names in _HOMES.items() for name in names.split()}


def __getattr__(name: str) -> object:
    if name in _NAMES:
        return getattr(import_module(f"{__name__}.{_NAMES[name]}"), name)
    if not name.startswith("_") and name in _experiments():
        return import_module(f"{__name__}.api.result").function_for(name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*_NAMES, *_experiments()])


def _experiments() -> list[str]:
    return [name.replace("-", "_") for name in import_module(f"{__name__}.experiments").NAMES]


if hasattr(builtins, "get_ipython") and (_shell := builtins.get_ipython()):
    import_module(f"{__name__}.api.magic").load_ipython_extension(_shell)
