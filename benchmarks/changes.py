"""Check `explain`'s kinds and predicted savings against jobs that were also recorded with each change.

    python benchmarks/changes.py FOLDER ...

Each folder has JOB-CHANGE.pickle.gz and truth.csv, as `record_changes.py` writes them.
"""

import sys
from pathlib import Path

import pandas

import gpumemlab

CHANGES = {"checkpoint": "checkpointing", "accumulate": "gradient-accumulation", "fused": "fused-optimizer"}
TRUE_SIZES = {"weights": "weights", "optimizer_state": "optimizer_state", "activations": "memtracker_activation"}


def check(folder, job, truth):
    """The error of each kind in percent, and each saving in points, predicted and real."""
    answer = gpumemlab.explain(folder / f"{job}-none.pickle.gz")
    unchanged = truth.loc["none"]
    row = {"job": job}
    for kind, column in TRUE_SIZES.items():
        if unchanged[column] > unchanged.requested_peak / 1000:
            row[kind] = f"{answer.kinds[kind] / unchanged[column] - 1:+.1%}"
    peaks = {row["name"]: row["requested_peak_bytes"] for row in answer.changes}
    for change, name in CHANGES.items():
        predicted = f"{1 - peaks[name] / unchanged.requested_peak:.1%}" if name in peaks else "-"
        real = f"{1 - truth.requested_peak[change] / unchanged.requested_peak:.1%}" if change in truth.index else "-"
        row[change] = f"{predicted} / {real}"
    return row


def main():
    rows = [
        check(folder, job, truth.set_index("change"))
        for folder in map(Path, sys.argv[1:])
        for job, truth in pandas.read_csv(folder / "truth.csv").groupby("job")
    ]
    print("Each kind's error, and each change's saving of allocated memory: predicted / real")
    print(pandas.DataFrame(rows, columns=["job", *TRUE_SIZES, *CHANGES]).fillna("").to_string(index=False))


if __name__ == "__main__":
    main()
