"""Many results as DataFrames."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from .results import Bundle, dropped_runs, flatten, read_all

if TYPE_CHECKING:
    from pandas import DataFrame

DETAILS = {"experiment", "status", "reason", "started", "repeat", "parameters", "findings"}


def readable_results(folders: Sequence[str | Path]) -> Iterator[Bundle]:
    """Read all results but the dropped ones. A damaged result is named in a warning."""
    damaged: list[str] = []
    yield from read_all(folders, damaged, without=dropped_runs(folders))
    for problem in damaged:
        warnings.warn(f"left out a damaged result: {problem}", stacklevel=3)


def load_results(*folders: str | Path) -> dict[str, DataFrame]:
    """Load a DataFrame for each table, named `EXPERIMENT.TABLE`, and `runs` with each run's parameters and findings.

    The `run` column joins them. A damaged result is named in a warning and left out.
    """
    import pandas

    runs = []
    parts = defaultdict(list)
    for bundle in readable_results(folders):
        record = bundle.record
        about = {"run": record.id, "device": record.device, "gpu": record.provenance.gpu, "simulated": record.simulated}
        try:
            tables = {name: bundle.table(name).assign(**about) for name in record.tables}
        except ValueError as error:
            warnings.warn(f"left out a damaged result: a table in {bundle.folder}: {error}", stacklevel=2)
            continue
        runs.append(about | {"driver": record.provenance.driver} | flatten(record.model_dump(include=DETAILS)))
        for name, table in tables.items():
            parts[f"{record.experiment}.{name}"].append(table)
    frames = {name: pandas.concat(tables, ignore_index=True) for name, tables in parts.items()}
    return {"runs": pandas.DataFrame(runs)} | frames
