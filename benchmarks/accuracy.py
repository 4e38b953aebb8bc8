"""Hold the replay against real PyTorch jobs, predicting each row from the job's default snapshot alone. Needs no GPU.

    python benchmarks/accuracy.py [FOLDER]

FOLDER is as `record_jobs.py` writes it; the default is tests/data/jobs. docs/model.md sums up the tables of
memory and settings, and docs/sizing.md that of batch sizes.
"""

import csv
import sys
from functools import cache
from pathlib import Path

import gpumemlab
from gpumemlab.model.pytorch import Settings, with_pytorch
from gpumemlab.model.replay import minimum_memory, replay
from gpumemlab.model.sizes import format_size
from gpumemlab.programs.analyse.readers.pickles import load_pickle
from gpumemlab.programs.analyse.readers.snapshots import parse_snapshots

FOLDER = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent.parent / "tests" / "data" / "jobs"
TRUTH = list(csv.DictReader((FOLDER / "truth.csv").read_text().splitlines()))
BISECTED = [row for row in TRUTH if row["runs_at"]]


def default_path(job, batch):
    return FOLDER / f"{job}-{batch}-default.pickle.gz"


@cache
def default_snapshot(job, batch):
    return parse_snapshots(load_pickle(default_path(job, batch)))[0]


def off(predicted, true, target):
    error = predicted / int(true) - 1
    return f"{error:+z.2%}" if abs(error) <= target else f"**{error:+.2%}**"


def table(header, rows):
    for row in header, ["---"] * len(header), *rows:
        print(f"| {' | '.join(map(str, row))} |")
    print()


def memory(row):
    snapshot = default_snapshot(row["job"], row["batch"])
    settings = snapshot.settings.changed_to(row["settings"])
    allocators = with_pytorch({}, settings)
    main_setting = settings in (Settings(), Settings(expandable_segments=True))
    peak_target, minimum_target = (0.01, 0.02) if main_setting else (0.1, 0.1)
    peak = replay(snapshot.trace, allocators, "torch").peak_bytes
    cells = [f"{row['job']} {row['batch']}", settings.name, format_size(int(row["reserved_peak"]))]
    cells.append(off(peak, row["reserved_peak"], peak_target))
    if not row["runs_at"]:
        return [*cells, "", ""]
    minimum = minimum_memory(snapshot.trace, allocators, "torch")
    held_by = " (full GPU)" if row.get("held_by") == "full_card" else ""
    return [*cells, format_size(int(row["runs_at"])) + held_by, off(minimum, row["runs_at"], minimum_target)]


def ranking(job, batch):
    """Among the settings that were tried on the GPU."""
    true = {row["settings"]: int(row["runs_at"]) for row in BISECTED if row["job"] == job}
    rows = gpumemlab.cost(default_path(job, batch)).to_dict()["settings"]
    best = next(row for row in rows if row["text"] in true)
    name = best["name"] if best is rows[0] else f"{best['name']} (behind {rows[0]['name']}, not tried)"
    return [job, len(true), name, off(true[best["text"]], min(true.values()), 0.02)]


def batch(row):
    small = sorted({int(other["batch"]) for other in TRUTH if other["job"] == row["job"]} - {int(row["batch"])})[-2:]
    if len(small) < 2 or row["settings"] not in ("", "expandable_segments:True") or row.get("held_by") == "full_card":
        return None
    snapshots = {size: default_path(row["job"], size) for size in small}
    n = gpumemlab.fit(from_=snapshots, capacity=row["runs_at"], settings=row["settings"]).n
    error = n / int(row["batch"]) - 1
    shown = f"{error:+z.2%}" if -0.06 <= error <= 0 else f"**{error:+.2%}**"  # the aim is never to be above
    return [row["job"], row["settings"] or "default", f"{small[0]}, {small[1]}", row["batch"], n, shown]


if __name__ == "__main__":
    rows = sorted(TRUTH, key=lambda row: (row["job"], int(row["batch"]), row["settings"]))
    shown = [row for row in rows if row["runs_at"] or row["job"] in ("graphs", "leak")]  # not the small batches
    table(["Job and batch", "Settings", "Reserved peak", "Error", "Minimum memory", "Error"], map(memory, shown))
    jobs = sorted({(row["job"], row["batch"]) for row in BISECTED if row["settings"]})
    table(["Job", "Settings tried", "Ranked best", "Above the true best"], (ranking(*job) for job in jobs))
    batches = filter(None, (batch(row) for row in rows if row["runs_at"]))
    table(["Job", "Settings", "From batches", "True", "Predicted", "Error"], batches)
