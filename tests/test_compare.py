"""`compare`, of two GPUs and of two fleets."""

import json
import random

import pytest
from made_results import save
from support import DATA, H100, cli

import gpumemlab
from gpumemlab import InputError, compare
from gpumemlab.device.backends.simulator import Simulator
from gpumemlab.device.handle import GPU
from gpumemlab.device.probes.rules import measure_rules
from gpumemlab.experiments import NAMES
from gpumemlab.model.profile import BUILT_IN, Profile
from gpumemlab.model.sizes import MiB
from gpumemlab.results.results import Bundle


def profile(path, **changes):
    """The H100's profile, with values changed by dotted name."""
    data = json.loads(H100.to_json())
    for name, value in changes.items():
        *parents, last = name.split(".")
        part = data
        for parent in parents:
            part = part[parent]
        part[last] = value
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(data))
    return path


def measured(out, device, names):
    """Only the records: plots would take most of the time."""
    for name in names:
        record = getattr(gpumemlab, name.replace("-", "_"))(device).record
        Bundle(record.model_copy(update={"tables": {}, "plots": {}}), {}).save(out)
    return out


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_built_in_profile_shows_no_drift_against_its_own_run(tmp_path, name):
    run = measured(tmp_path, f"sim:{name}", set(NAMES) - {"buffer-sizing", "fragmentation"})
    found = compare(BUILT_IN[name], run)
    assert found.passed and found.compared > 10, found


def test_the_trace_that_a_check_draws_makes_no_drift(tmp_path):
    errors = []
    for seed in range(100):
        random.seed(seed)
        rules = measure_rules(GPU(Simulator(H100)), "cupy-pool", {"malloc": H100.rules("malloc")})
        errors.append(rules.check.peak_error)
    name = "allocators.cupy-pool.check.peak_error"
    lowest = profile(tmp_path / "a.json", **{name: min(errors)})
    highest = profile(tmp_path / "b.json", **{name: max(errors)})
    assert max(errors) - min(errors) > 0.1 and compare(lowest, highest).passed


def test_a_built_in_profile_is_named_as_its_device_is():
    assert compare("sim:h100", DATA / "format-1").passed and compare("sim:h200", DATA / "format-1").drift


def test_mirroring_is_seen_between_a_profile_and_a_run(tmp_path):
    run = measured(tmp_path, "sim:gtx690-windows", ["multi-gpu"])
    assert compare(BUILT_IN["gtx690-sli"], run).differences == [{"name": "mirrored", "a": True, "b": False}]
    assert compare(run, BUILT_IN["gtx690-sli"]).differences == [{"name": "mirrored", "a": False, "b": True}]


@pytest.mark.parametrize(
    ("name", "value", "drift"),
    [
        ("context_bytes", H100.context_bytes + 16 * MiB, False),
        ("context_bytes", H100.context_bytes + 17 * MiB, True),
        ("allocators.malloc.check.peak_error", 0.4, True),
        ("allocators.cupy-pool.check.peak_error", 0.4, True),
        ("allocators.torch.check.peak_error", 0.06, True),
        ("allocators.torch.check.peak_error", -0.04, False),
        ("allocators.malloc.granule_bytes", 256, True),
        ("driver", "999", False),
    ],
)
def test_what_counts_as_drift(tmp_path, name, value, drift):
    found = compare(profile(tmp_path / "a.json"), profile(tmp_path / "b.json", **{name: value}))
    assert [row["name"] for row in found.differences] == ([name] if drift else [])
    assert found.passed != drift and "16 MiB" in found.tolerances[0]


def test_the_command_keeps_its_json(tmp_path):
    changed = profile(tmp_path / "b.json", driver="999", **{"allocators.malloc.granule_bytes": 256})
    done = cli("compare", BUILT_IN["h100"], changed, "--json")
    assert done.returncode == 1 and done.json["compared"] > 50
    assert done.json["differences"] == [{"name": "allocators.malloc.granule_bytes", "a": 512, "b": 256}]
    assert done.json["notes"] == [f"Not drift: driver is {H100.driver} in A and 999 in B."]


def test_fleets_are_paired_by_uuid_and_then_by_model(tmp_path):
    for number, uuid in enumerate(["GPU-1", "GPU-2", "GPU-old"]):
        save(tmp_path / "a", uuid=uuid, findings={"x": number})
    for uuid, x in ("GPU-new", 2), ("GPU-2", 0), ("GPU-1", 0):
        save(tmp_path / "b", uuid=uuid, driver="590", findings={"x": x})
    save(tmp_path / "b", gpu="GPU Z", uuid="GPU-z", findings={"x": 0})
    found = compare(tmp_path / "a", tmp_path / "b")
    assert found.differences == [{"gpu": "GPU A [GPU-2]", "name": "mine.x", "a": 1, "b": 0}]
    assert [(gpu["paired_by"], gpu["outcome"]) for gpu in found.to_dict()["gpus"]] == [
        ("UUID", "steady"),
        ("UUID", "drift"),
        ("model", "steady"),
    ]
    assert "Not compared: only B has GPU Z." in found.notes


def test_a_folder_of_profiles_is_held_against_one_reference(tmp_path):
    for number in range(4):
        changes = {"heap.step_bytes": 4096} if number == 2 else {}
        profile(tmp_path / "fleet" / f"host{number}" / "profile.json", uuid=f"GPU-{number}", **changes)
    (tmp_path / "fleet/notes.json").write_text("{}")
    for sides in (BUILT_IN["h100"], tmp_path / "fleet"), (tmp_path / "fleet", BUILT_IN["h100"]):
        found = compare(*sides)
        assert len(found.pairs) == 4 and [row["name"] for row in found.differences] == ["heap.step_bytes"]
        assert "host2" in found.differences[0]["gpu"]
    (tmp_path / "fleet/host1/profile.json").write_text('{"form')
    with pytest.raises(InputError, match="host1"):
        compare(BUILT_IN["h100"], tmp_path / "fleet")


BARE = Profile(name=H100.name, origin="measured", total_bytes=H100.total_bytes, free_bytes=H100.free_bytes)
GOOD = {"findings": {"x": 1}, "profile": BARE}


@pytest.mark.parametrize(
    ("side_a", "side_b"),
    [
        ([GOOD], [GOOD | {"experiment": "other"}]),
        ([GOOD | {"parameters": {"n": 1}}], [GOOD | {"parameters": {"n": 2}}]),
        ([GOOD], [{"status": "skipped"}]),
        ([{"status": "failed"}], [{"status": "failed"}]),
        ([GOOD | {"parameters": {"n": n}} for n in range(9)], [GOOD | {"parameters": {"n": 0}}]),
        ([GOOD | {"gpu": name} for name in "ABC"], [GOOD | {"gpu": name} for name in "AYZ"]),
        ([GOOD | {"gpu": name} for name in "AB"], [GOOD | {"gpu": name} for name in "YZ"]),
    ],
)
def test_little_in_common_does_not_pass(tmp_path, side_a, side_b):
    for side, runs in ("a", side_a), ("b", side_b):
        for fields in runs:
            save(tmp_path / side, **fields)
    found = compare(tmp_path / "a", tmp_path / "b")
    assert not found.passed and not found.drift and repr(found).startswith("Cannot tell")


def test_a_whole_profile_against_the_totals_alone_exits_1(tmp_path):
    (tmp_path / "bare.json").write_text(BARE.to_json())
    done = cli("compare", BUILT_IN["h100"], tmp_path / "bare.json")
    assert done.returncode == 1 and "No drift" not in done.stdout


def test_a_failure_is_drift_unless_a_good_run_stands_beside_it(tmp_path):
    save(tmp_path / "a", **GOOD)
    save(tmp_path / "b", status="failed", started="2999")
    assert compare(tmp_path / "a", tmp_path / "b").differences == [{"name": "mine.failed", "a": False, "b": True}]
    save(tmp_path / "b", **GOOD)
    assert compare(tmp_path / "a", tmp_path / "b").passed


def test_only_a_pools_ties_are_passed_over(tmp_path):
    for side, size in ("a", 1024), ("b", 2048):
        findings = {name: {"largest_block_bytes": size} for name in ("malloc", "torch")}
        save(tmp_path / side, "fragmentation", findings=findings, parameters={"patterns": ["every-other"]})
    names = [row["name"] for row in compare(tmp_path / "a", tmp_path / "b").differences]
    assert names == ["fragmentation.malloc.largest_block_bytes"]


def test_a_site_is_a_fleet():
    found = compare(DATA / "format-1-site", DATA / "format-1-site/index.html")
    assert found.passed and len(found.pairs) == 2


def test_a_profile_beside_a_result_completes_it():
    assert compare(DATA / "format-1/profile.json", DATA / "format-1").compared > 50


def test_a_finding_whose_meaning_changed_is_no_drift(tmp_path):
    new = measured(tmp_path, "sim:rtx2070-windows", ["launch-cost"])
    found = compare(DATA / "format-1-site/runs/5d6c5c8f0536e567", new)
    assert not found.drift and any("only A" in note and "allocatable_after_options" in note for note in found.notes)


@pytest.mark.parametrize(("free_moved", "block_moved", "drift"), [(0, 2 * MiB, True), (4 * MiB, 4 * MiB, False)])
def test_a_largest_block_that_is_a_page_short_is_drift(tmp_path, free_moved, block_moved, drift):
    for side, free, block in ("a", 0, 0), ("b", free_moved, block_moved):
        free, block = 84_465_090_560 - free, 84_462_796_800 - block
        findings = {"free_bytes": free, "largest_block_bytes": block, "withheld_bytes": free - block}
        measured_profile = BARE.model_copy(update={"free_bytes": free, "withheld_bytes": free - block})
        save(tmp_path / side, "decreasing-block", findings=findings, profile=measured_profile)
    found = compare(tmp_path / "a", tmp_path / "b")
    assert found.passed != drift
    assert ("decreasing-block.largest_block_bytes" in [row["name"] for row in found.differences]) == drift


def test_a_profile_that_is_a_page_short_is_drift(tmp_path):
    assert compare("sim:h100", profile(tmp_path / "b.json", withheld_bytes=H100.withheld_bytes + 2 * MiB)).drift


def test_new_gpus_of_the_same_model_are_each_paired_with_an_old_one(tmp_path):
    for side in "ab":
        for number in range(3):
            save(tmp_path / side, uuid=f"GPU-{side}{number}", findings={"x": 1})
    found = compare(tmp_path / "a", tmp_path / "b")
    assert found.passed and len({pair.a for pair in found.pairs}) == 3
