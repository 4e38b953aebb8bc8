"""A training job's kinds and ranked changes, against jobs that were recorded on an H100 with each change."""

import re
from functools import cache

import pandas
import pytest
from support import DATA, cli

import gpumemlab
from gpumemlab.programs.analyse.readers.pickles import load_pickle

TRAINING, JOBS = DATA / "training", DATA / "jobs"
TRUTH = pandas.read_csv(TRAINING / "truth.csv", index_col="snapshot")
TRAINED = sorted(set(TRUTH.job[TRUTH.change == "fused"]) | {"resnet"})
CHANGES = {"checkpointing": "checkpoint", "gradient-accumulation": "accumulate", "fused-optimizer": "fused"}


@cache
def explained(name):
    return gpumemlab.explain(TRAINING / f"{name}.pickle.gz")


@pytest.mark.parametrize("job", TRAINED)
def test_the_kinds_match_the_tensors(job):
    kinds, truth = explained(f"{job}-none").kinds, TRUTH.loc[f"{job}-none"]
    assert sum(kinds.values()) == truth.requested_peak
    assert kinds["weights"] == pytest.approx(truth.weights, rel=0.01)
    assert kinds["optimizer_state"] == pytest.approx(truth.optimizer_state, rel=0.01)
    if truth.memtracker_activation > 0:
        assert kinds["activations"] == pytest.approx(truth.memtracker_activation, rel=0.02)


@pytest.mark.parametrize("job", TRAINED)
def test_each_change_saves_what_it_really_did(job):
    peak, changes = TRUTH.requested_peak[f"{job}-none"], explained(f"{job}-none").changes
    real = {name: TRUTH.requested_peak.get(f"{job}-{change}") for name, change in CHANGES.items()}
    assert {row["name"] for row in changes} == set(CHANGES)
    for row in changes:
        points = 10 if row["name"] == "checkpointing" else 3
        assert real[row["name"]] is None or abs(row["requested_peak_bytes"] - real[row["name"]]) <= peak * points / 100
    assert real[changes[0]["name"]] <= 1.02 * min(filter(None, real.values()))


@pytest.mark.parametrize(
    ("name", "has"),
    [
        ("wide-fused", "fused-optimizer"),
        ("wide-accumulate", "gradient-accumulation"),
        ("adapters-checkpoint", "checkpointing"),
    ],
)
def test_no_change_is_offered_that_the_job_has(name, has):
    assert {row["name"] for row in explained(name).changes} == set(CHANGES) - {has}


def test_only_the_fused_optimizer_helps_a_wide_model():
    found = explained("wide-none")
    assert found.kinds["gradients"] == found.kinds["optimizer_temporaries"] == TRUTH.weights["wide-none"]
    assert ["fused=True" in row["write"] for row in found.tables()[-1].rows] == [True]
    assert "checkpointing" in found.tables()[-1].note


def test_the_largest_parts_are_named_by_their_line():
    assert "training.py:24" in explained("attention-none").tables()[1].rows[0]["from"]
    assert "cross_entropy" in explained("gpt-none").tables()[1].rows[0]["from"]
    assert "vocabulary" in repr(explained("gpt-none")) and "vocabulary" not in repr(explained("attention-none"))


def test_inference_has_no_gradients_state_or_changes():
    found = gpumemlab.explain(JOBS / "decode-32-default.pickle.gz")
    assert found.kinds["gradients"] == found.kinds["optimizer_state"] == 0 and found.changes == []
    assert "inference" in repr(found)


@pytest.mark.parametrize("job", ["gpt", "wide"])
def test_the_kinds_need_no_annotations(job):
    snapshot = load_pickle(TRAINING / f"{job}-none.pickle.gz") | {"external_annotations": []}
    assert gpumemlab.explain(snapshot).kinds == pytest.approx(explained(f"{job}-none").kinds, rel=0.001, abs=1000)


def test_weights_and_state_from_before_the_history_are_told_by_their_sizes():
    kinds = gpumemlab.explain(JOBS / "ragged-16-cut.pickle.gz").kinds
    whole = gpumemlab.explain(JOBS / "ragged-16-default.pickle.gz").kinds
    assert kinds == pytest.approx(whole, rel=0.01, abs=10_000)


def test_a_job_that_died_is_told_what_gets_it_past_or_that_it_is_too_short():
    past = {
        row["change"]: row["gets past the failure"]
        for row in gpumemlab.explain(JOBS / "prefetch-128-died.pickle.gz").tables()[-1].rows
    }
    assert past["expandable_segments:True"] and past["activation checkpointing"]
    first_step = repr(gpumemlab.explain(JOBS / "gpt-32-died.pickle.gz"))
    assert "too short" in first_step and "gets past" not in first_step


def test_compare_says_what_grew():
    done = cli("compare", TRAINING / "wide-fused.pickle.gz", TRAINING / "wide-none.pickle.gz", "--json")
    weights = TRUTH.weights["wide-none"]
    assert done.returncode == 0 and done.json["kinds"]["optimizer_temporaries"] == {
        "a": 0,
        "b": weights,
        "change": weights,
    }
    growth = TRUTH.requested_peak["wide-none"] - TRUTH.requested_peak["wide-fused"]
    assert sum(row["change"] for row in done.json["lines"]) == growth


def test_compare_does_not_mix_a_recording_with_a_profile():
    assert cli("compare", TRAINING / "wide-none.pickle.gz", "sim:h100").returncode == 2


def test_the_page_opens_offline_and_has_no_folder_in_it(tmp_path):
    snapshot = load_pickle(TRAINING / "attention-none.pickle.gz")
    for entry in snapshot["device_traces"][0]:
        for frame in entry.get("frames", []):
            if frame["filename"].endswith("training.py"):
                frame["filename"] = "/home/someone/secret/<b>training.py"
    gpumemlab.explain(snapshot, html=tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "<details" in page and "&lt;b&gt;training.py:24" in page and "data:image/png" in page
    assert not re.search(r"secret|site-packages|https?:|<script", page)


def test_the_page_never_replaces_a_recording(tmp_path):
    (tmp_path / "job.csv").write_text("op,id,size\nalloc,a,400\n")
    assert cli("explain", tmp_path / "job.csv", "--html", tmp_path / "job.csv").returncode == 2
    assert (tmp_path / "job.csv").read_text().startswith("op")


def test_a_long_history_is_ranked_on_the_steps_around_its_peak(monkeypatch):
    whole = gpumemlab.explain(JOBS / "ragged-16-default.pickle.gz").ranking
    monkeypatch.setattr("gpumemlab.programs.analyse.ranking.NEAR_EVENTS", 1000)
    near = gpumemlab.explain(JOBS / "ragged-16-default.pickle.gz").ranking
    assert "around the peak" in near.notes[0] and not whole.notes
    assert {row["requested_peak_bytes"] for row in near.changes} == {
        row["requested_peak_bytes"] for row in whole.changes
    }


@pytest.mark.parametrize(
    ("name", "models"),
    [("warm3", 1), ("lightning", 1), ("ema_data_scaler", 2)],
    ids=[
        "recorded after a warm-up",
        "in the optimizer's closure",
        "with an average of the weights and data on the GPU",
    ],
)
def test_the_kinds_hold_however_a_job_is_written(name, models):
    weights = 75_583_488  # of each model, by its tensors
    found = explained(name)
    assert found.kinds["weights"] == pytest.approx(models * weights, rel=0.01)
    assert found.kinds["optimizer_state"] == pytest.approx(2 * weights, rel=0.01)
    assert not found.leaks and all(row["requested_peak_bytes"] <= found.requested_peak_bytes for row in found.changes)
