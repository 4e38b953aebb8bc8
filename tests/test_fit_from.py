"""`fit --from`, held against jobs whose minimum memory was found on a real GPU."""

import csv

import pytest
from support import DATA, H100, cli

import gpumemlab
from gpumemlab import InputError
from gpumemlab.model.sizes import GiB, MiB
from gpumemlab.programs.analyse.readers.pickles import load_pickle

TRUTH = list(csv.DictReader((DATA / "jobs/truth.csv").read_text().splitlines()))


def path(name):
    return DATA / f"jobs/{name}.pickle.gz"


def small_batches(job):
    batches = sorted(int(row["batch"]) for row in TRUTH if row["job"] == job and not row["runs_at"])
    return {batch: path(f"{job}-{batch}-default") for batch in batches[-2:]}


DEFAULTS = [row for row in TRUTH if row["runs_at"] and not row["settings"] and small_batches(row["job"])]
HARDEST = ["varied-48-round4", "varied-48-async-full", "hoarder-512-expandable-full", "compiled-48-split128"]
GPT = small_batches("gpt")


@pytest.mark.parametrize("truth", DEFAULTS, ids=lambda row: row["job"])
def test_the_batch_is_just_under_the_one_that_really_ran(truth):
    found = gpumemlab.fit(from_=small_batches(truth["job"]), capacity=truth["runs_at"])
    shortfall = 0.065 if truth["job"] == "hoarder" else 0.06  # one 20 MiB segment is 3% of its batch
    assert (1 - shortfall) * int(truth["batch"]) <= found.n <= int(truth["batch"])
    assert found.batches[-1]["least_bytes"] <= found.capacity_bytes and 0.03 <= found.margin < 0.06
    assert ("leaks" in found.headline) == (truth["job"] == "hoarder")


@pytest.mark.parametrize("name", HARDEST)
def test_under_other_settings_it_is_never_above_it(name):
    truth = next(row for row in TRUTH if row["snapshot"] == name)
    found = gpumemlab.fit(from_=small_batches(truth["job"]), capacity=truth["runs_at"], settings=truth["settings"])
    assert 0.8 * int(truth["batch"]) <= found.n <= int(truth["batch"])


def cut(name, start=0.0, end=1.0):
    data = load_pickle(path(name))
    history = data["device_traces"][0]
    return data | {"device_traces": [history[int(start * len(history)) : int(end * len(history))]]}


@pytest.mark.parametrize(
    ("job", "starts"), [("checkpointed", (0.45, 0.45)), ("resnet", (0.5, 0)), ("resnet", (0, 0.5))]
)
def test_a_history_that_starts_mid_run_widens_the_margin(job, starts):
    truth = next(row for row in DEFAULTS if row["job"] == job)
    batches = zip(small_batches(job), starts, strict=True)
    found = gpumemlab.fit(
        from_={n: cut(f"{job}-{n}-default", start) for n, start in batches}, capacity=truth["runs_at"]
    )
    assert 0.82 * int(truth["batch"]) <= found.n <= int(truth["batch"]) and "mid-run" in repr(found)


def test_one_step_cannot_tell():
    found = gpumemlab.fit(from_={n: cut(f"gpt-{n}-default", 0.8) for n in (4, 8)}, gpu_memory="24 GiB")
    assert found.n is None and repr(found).startswith("Cannot tell")


def test_gpu_memory_leaves_the_pool_what_the_overhead_does_not_take():
    done = cli("fit", "--from", 4, GPT[4], "--from", 8, GPT[8], "--gpu-memory", "24GiB", "--json")
    assert done.returncode == 0 and done.json["capacity_bytes"] + done.json["overhead_bytes"] == 24 * GiB
    assert done.json["overhead_bytes"] == pytest.approx(1247 * MiB, abs=4 * MiB)  # as measured around a real job
    assert done.json["n"] == gpumemlab.fit(from_=GPT, capacity=done.json["capacity_bytes"]).n
    assert [row["batch"] for row in done.json["batches"]] == [4, 8, done.json["n"]]


def test_a_device_gives_its_own_total():
    found = gpumemlab.fit(from_=GPT, device="sim:h100", multiple_of=64)
    assert found.capacity_bytes + found.overhead_bytes == H100.total_bytes + H100.driver_reserve_bytes
    assert found.n == 320 and found.simulated


def test_the_command_fails_when_no_batch_fits():
    done = cli("fit", "--from", 4, GPT[4], "--from", 8, GPT[8], "--gpu-memory", "1GiB", "--json")
    assert (done.returncode, done.json["n"]) == (1, 0)


@pytest.mark.parametrize(
    ("snapshots", "message"),
    [
        ({4: "resnet-4-default", 8: "gpt-8-default"}, "not the same job"),
        ({8: "gpt-8-default", 16: "ragged-16-default"}, "not the same job"),
        ({4: "resnet-2-default", 8: "resnet-8-default"}, "not the same job"),
        ({8: "gpt-4-default", 4: "gpt-8-default"}, "not the same job"),
        ({4: "gpt-4-default", 8: "gpt-4-default"}, "nothing grows"),
        ({8: "gpt-8-default", 32: "gpt-32-died"}, "ran out of memory"),
        ({8: "gpt-8-default"}, "two different batch sizes"),
    ],
)
def test_snapshots_that_cannot_give_a_batch_size(snapshots, message):
    with pytest.raises(InputError, match=message):
        gpumemlab.fit(from_={batch: path(name) for batch, name in snapshots.items()}, capacity="24 GiB")


def test_only_one_budget():
    with pytest.raises(InputError, match="either"):
        gpumemlab.fit(from_=GPT, capacity="24 GiB", gpu_memory="24 GiB")


def history(sizes, weights=6, steps=3):
    """Weights, and steps that each allocate and free blocks of `sizes(step)`."""

    def entry(action, place, size, line):
        frames = [{"filename": "job.py", "line": line, "name": "main"}]
        return {"action": action, "addr": place * GiB, "size": size, "stream": 0, "frames": frames}

    entries = [entry("alloc", place, 7 * MiB, 1) for place in range(weights)]
    for step in range(steps):
        for action in "alloc", "free_completed":
            entries += [entry(action, 1000 + place, size, 2) for place, size in enumerate(sizes(step))]
    return entries


def snapshot(*histories):
    return {"segments": [], "device_traces": list(histories)}


def ragged(batch, **options):
    return history(lambda step: [batch * (101 + 2 * step) * 1024] * 6, **options)


def test_more_steps_are_the_same_job_and_more_layers_are_not():
    assert gpumemlab.fit(from_={4: snapshot(ragged(4)), 8: snapshot(ragged(8, steps=6))}, capacity="1 GiB").n > 100
    with pytest.raises(InputError, match="42 MiB in one and 84 MiB"):
        gpumemlab.fit(from_={4: snapshot(ragged(4)), 8: snapshot(ragged(8, weights=12))}, capacity="1 GiB")


def test_the_worst_gpu_decides():
    snapshots = {n: snapshot(ragged(n), history(lambda step, n=n: [n * 100_000] * 2, weights=140)) for n in (4, 8)}
    alone = {n: snapshot(ragged(n)) for n in (4, 8)}
    assert gpumemlab.fit(from_=snapshots, capacity="1.5 GiB").n < gpumemlab.fit(from_=alone, capacity="1.5 GiB").n / 2


def test_a_contrastive_loss_grows_with_the_square_of_the_batch():
    snapshots = {n: snapshot(history(lambda step, n=n: [n * 50_000, n * 50_000, 4 * n * n, 4 * n * n])) for n in (4, 8)}
    n = gpumemlab.fit(from_=snapshots, capacity="8 GiB").n
    assert 7.4 * GiB < 100_000 * n + 8 * n * n < 8 * GiB
