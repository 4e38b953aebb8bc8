"""Snapshots of real jobs, and what is predicted from them."""

import csv
import gzip
import pickle
from functools import cache

import pytest
from support import DATA

from gpumemlab.model.errors import InputError
from gpumemlab.model.pytorch import Settings, with_pytorch
from gpumemlab.model.replay import minimum_memory, replay
from gpumemlab.model.sizes import GiB, MiB
from gpumemlab.programs.analyse.readers.pickles import load_pickle
from gpumemlab.programs.analyse.readers.snapshots import ACCOUNT_KEY, parse_snapshots
from gpumemlab.programs.analyse.sources import from_snapshot

JOBS = DATA / "jobs"
TRUTH = list(csv.DictReader((JOBS / "truth.csv").read_text().splitlines()))
BISECTED = [row for row in TRUTH if row["runs_at"]]
EXPANDABLE = "expandable_segments:True"


def path(name):
    return JOBS / f"{name}.pickle.gz"


@cache
def job(name):
    return parse_snapshots(load_pickle(path(name)))[0]


def parse_snapshot(data):
    (snapshot,) = parse_snapshots(data)
    return snapshot


def minimum(trace, settings):
    return minimum_memory(trace, with_pytorch({}, settings), "torch")


def entry(action, address, size, **more):
    return {"action": action, "addr": address, "size": size, "stream": 0} | more


def segment(address, size, device=0):
    block = {"size": size, "requested_size": size, "state": "active_allocated"}
    return {"device": device, "address": address, "total_size": size, "stream": 0, "blocks": [block]}


def stack(line):
    return [{"filename": "job.py", "line": line, "name": "main"}]


@pytest.mark.parametrize("name", sorted(file.name.removesuffix(".pickle.gz") for file in JOBS.glob("*.pickle.gz")))
def test_the_replay_reserves_what_pytorch_did(name):
    snapshot = job(name)
    assert not snapshot.settings.ties_by_age
    played, recorded = snapshot.replayed({}), snapshot.recorded
    # After a release, the driver's addresses and so the order of ties are no longer known.
    known = min([len(snapshot.trace), *snapshot.trace.trims, *snapshot.forced_trims])
    assert played.used[:known] == recorded.used[:known]
    assert played.peak_bytes == pytest.approx(recorded.peak_bytes, rel=0.01)


def test_a_snapshot_gives_its_settings_and_its_peak():
    recorded = [row for row in TRUTH if path(row["snapshot"]).exists()]
    assert recorded
    for row in recorded:
        snapshot = job(row["snapshot"])
        assert (snapshot.settings.text, snapshot.recorded.peak_bytes) == (row["settings"], int(row["reserved_peak"]))


@pytest.mark.parametrize("row", BISECTED, ids=lambda row: row["snapshot"])
def test_the_minimum_memory_under_any_setting_follows_from_the_default_snapshot(row):
    trace = job(f"{row['job']}-{row['batch']}-default").trace
    tolerance = {"": 0.02, EXPANDABLE: 0.02, "backend:cudaMallocAsync": 0.12}.get(row["settings"], 0.1)
    least = minimum(trace, Settings.parse(row["settings"]))
    above = 0.12 if row["job"] == "autoencoder" else tolerance  # on a full GPU, its cuDNN workspaces shrink
    assert -tolerance <= least / int(row["runs_at"]) - 1 <= above


@pytest.mark.parametrize("name", ["ragged-16-default", "ragged-16-expandable", "streams-128-expandable"])
def test_a_history_that_starts_mid_run_starts_from_the_pool_as_it_was(name):
    data = pickle.loads(gzip.decompress(path(name).read_bytes()))
    del data["device_traces"][0][: len(data["device_traces"][0]) // 2]
    cut = parse_snapshot(data)
    events = len(cut.trace) - cut.earlier
    assert cut.first_segments and cut.starts_mid_run
    assert cut.replayed({}).used[-events:] == cut.recorded.used[-events:] == job(name).recorded.used[-events:]


@pytest.mark.parametrize("skipped", ["segment_free", "segment_alloc", "free_requested", "free_completed"])
def test_a_history_that_leaves_an_action_out_needs_the_same_memory(skipped):
    data = pickle.loads(gzip.decompress(path("vit-96-default").read_bytes()))
    data["device_traces"][0] = [entry for entry in data["device_traces"][0] if entry["action"] != skipped]
    least, whole = (
        minimum(snapshot.trace, snapshot.settings) for snapshot in (parse_snapshot(data), job("vit-96-default"))
    )
    assert least == pytest.approx(whole, rel=0.02)


def test_a_job_that_died_does_not_fit_the_room_that_it_had():
    for name in "gpt-32-died", "leak-64-died", "prefetch-128-died":
        snapshot = job(name)
        assert snapshot.trace.died
        played = replay(snapshot.trace, with_pytorch({}, snapshot.settings), "torch", [snapshot.room_bytes])
        assert played.failure == snapshot.trace.failures[-1]


def test_streams_pools_trims_and_steps_are_read():
    graphs = job("graphs-128-default").trace
    assert (len(set(graphs.pools)), len(graphs.trims)) == (4, 3)
    assert len(set(job("streams-128-default").trace.streams)) == 4
    assert len(job("ragged-16-default").trace.steps) == 10
    prefetch = job("prefetch-128-died")
    assert prefetch.forced_trims and not prefetch.trace.trims


def test_a_failure_alone_is_a_history_and_gives_the_memory_that_the_job_had():
    data = {"segments": [segment(GiB, 2 * MiB)], "device_traces": [[]]}
    assert not parse_snapshot(data).has_history
    data["device_traces"][0].append({"action": "oom", "size": GiB, "device_free": MiB})
    assert (parse_snapshot(data).has_history, parse_snapshot(data).room_bytes) == (True, 3 * MiB)


def test_a_workspace_that_was_asked_for_again_smaller_is_not_a_need():
    history = [
        {"action": "oom", "size": 60 * GiB, "device_free": GiB, "frames": stack(1)},
        entry("segment_alloc", GiB, 20 * MiB, frames=stack(1)),
        entry("alloc", GiB, 20 * MiB, frames=stack(1)),
    ]
    [source] = from_snapshot({"segments": [segment(GiB, 20 * MiB)], "device_traces": [history]})
    assert not source.trace.failures and "left out" in source.notes[0]


@pytest.mark.parametrize(("reused", "by_age"), [(GiB, False), (2 * GiB, True)])
def test_the_tie_rule_is_told_from_the_history(reused, by_age):
    history = [entry(action, at, 64 * MiB) for at in (2 * GiB, GiB) for action in ("segment_alloc", "alloc")]
    history += [entry("free_completed", at, 64 * MiB) for at in (2 * GiB, GiB)] + [entry("alloc", reused, 64 * MiB)]
    settings = parse_snapshot({"segments": [], "device_traces": [history]}).settings
    assert settings.ties_by_age == settings.changed_to(EXPANDABLE).ties_by_age == by_age


@pytest.mark.parametrize(
    "data",
    [
        None,
        {},
        [],
        {"segments": [{"address": "x"}]},
        {"segments": [], "device_traces": [[entry("alloc", 1, -5)]]},
        {"segments": [], "device_traces": [[entry("alloc", 1, 1.5)]]},
        {"segments": [], "device_traces": [[entry("alloc", 1, 5), entry("alloc", 1, 5)]]},
    ],
)
def test_what_is_no_snapshot_is_an_error(data):
    with pytest.raises(InputError, match="PyTorch snapshot"):
        parse_snapshot(data)


def test_expandable_segments_get_a_job_past_the_failure_that_fragmentation_caused():
    snapshot = job("prefetch-128-died")
    default, expandable = (minimum(snapshot.trace, Settings.parse(text)) for text in ("", EXPANDABLE))
    assert expandable <= snapshot.room_bytes < default


def test_every_gpu_is_read_with_its_own_account():
    data = load_pickle(path("gpt-2-default"))
    data["segments"].append(segment(100 * GiB, 70 * GiB, device=2))
    data["device_traces"] += [[], [], []]
    data[ACCOUNT_KEY] = {2: [["context", 500 * MiB, ""]], 5: [["graphs", GiB, "a.cu:3"]]}
    first, second, third = parse_snapshots(data)
    assert [(each.gpu, each.has_history) for each in (first, second, third)] == [(0, True), (2, False), (5, False)]
    assert (first.trace.account, second.trace.account) == ([], [("context", 500 * MiB, "")])
    assert second.recorded.peak_bytes == 70 * GiB


def test_equal_stacks_are_one():
    history = [entry("alloc", n * GiB, MiB, frames=stack(n % 2)) for n in range(4)]
    (snapshot,) = parse_snapshots({"segments": [], "device_traces": [history]})
    assert (snapshot.stacks, snapshot.stack_of) == ([stack(0), stack(1)], [0, 1, 0, 1])


def test_a_private_pool_is_known_by_its_entries_and_goes_back_once_it_is_deleted():
    def used_once(address, size, pool):
        return [entry(action, address, size, pool_id=pool) for action in ("segment_alloc", "alloc", "free_completed")]

    history = used_once(GiB, GiB, (0, 0)) + used_once(4 * GiB, GiB, (0, 1))
    history += [entry("segment_free", 4 * GiB, GiB, pool_id=(0, 1)), entry("segment_free", GiB, GiB, pool_id=(0, 0))]
    history += used_once(8 * GiB, 3 * GiB // 2, (0, 0))
    (snapshot,) = parse_snapshots({"segments": [], "device_traces": [history]})
    assert snapshot.replayed({}).used == snapshot.recorded.used
    assert snapshot.recorded.peak_bytes == minimum(snapshot.trace, snapshot.settings) == 2 * GiB


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_cut_snapshot_is_named(tmp_path, pack):
    content = pack(gzip.decompress(path("gpt-2-default").read_bytes()))
    (tmp_path / "cut.pickle").write_bytes(content[: len(content) // 2])
    with pytest.raises(InputError, match="cut.pickle.*(truncated|cut off|ended before)"):
        load_pickle(tmp_path / "cut.pickle")
