"""A progress bar on standard error, so that standard output stays clean."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console

from ..results.results import Record


@contextmanager
def progress_bar(total: int) -> Iterator[Callable[[Record], None]]:
    """Gives the function to call with each finished run. A log file gets a line for each instead of the bar."""
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    counts = Counter[str]()
    live = console.is_terminal or console.is_jupyter
    columns = (
        progress.SpinnerColumn(),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.description}"),
        progress.TimeRemainingColumn(),
    )
    with progress.Progress(
        *columns, console=console, transient=True, disable=not live, speed_estimate_period=3600
    ) as bar:
        task = bar.add_task("starting", total=total)

        def finished(record: Record) -> None:
            counts[record.status] += 1
            bar.update(task, advance=1, description=", ".join(f"{count} {name}" for name, count in counts.items()))
            left = bar.tasks[0].time_remaining
            if not live or record.status == "failed":
                outcome = f"failed: {record.reason}" if record.status == "failed" else record.status
                note = f" (about {left:.0f} s left)" if left else ""
                console.print(f"[{counts.total()}/{total}] {record.experiment} on {record.device}: {outcome}{note}")

        yield finished
