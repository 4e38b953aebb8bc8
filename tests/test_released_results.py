"""What version 0.2.0 stored: three runs of its published site, a profile, and a sweep."""

import shutil

import pytest
from made_results import save
from support import DATA, cli

import gpumemlab
from gpumemlab.device.devices import DeviceInfo
from gpumemlab.results.profiles import profile_path
from gpumemlab.results.results import read_all


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(DATA / "format-2", tmp_path / "stored")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_each_published_run_opens_whole_and_the_site_is_rebuilt(stored):
    results = {each.record.experiment: each for each in map(gpumemlab.open_result, stored.glob("site/runs/*"))}
    assert results["device-heap"].findings["least_heap_bytes"] == 4_194_304
    assert results["multi-gpu"].record.provenance.gpu == "NVIDIA H100 80GB HBM3"
    for result in results.values():
        assert {name: len(table) for name, table in result.tables.items()} == result.record.tables
        assert not result.simulated and result.plot().png()
    done = cli("report", stored / "site", "--json")
    assert (done.json["runs"], done.json["damaged"]) == (3, [])


def test_a_finding_whose_meaning_changed_has_another_name(stored):
    runs = gpumemlab.load_results(stored / "site")["runs"].set_index("experiment")
    assert runs.at["launch-cost", "findings.allocatable_after_options_bytes"] == 146_756_599_808
    assert "findings.allocatable_bytes" not in runs


def test_its_profile_serves_without_measuring(stored):
    uuid, driver = "GPU-f8ce2e01-84d7-7f72-a2f8-2a051faa3088", "580.178.04"
    profile_path(uuid, driver).parent.mkdir()
    shutil.copy(stored / "profile.json", profile_path(uuid, driver))
    served = gpumemlab.profile(DeviceInfo(uuid, "a GPU that is not there", uuid=uuid, driver=driver), heap=True)
    assert served.origin == "measured" and served.rules("malloc").page_bytes == 2 << 20
    assert gpumemlab.cost([(1 << 20) + 1], device=f"sim:{stored / 'profile.json'}").peak_bytes == 2 << 20


def test_its_sweep_can_be_added_to(stored):
    folder = stored / "sweep"
    before = contents(folder)
    runs = [{"experiment": str(folder / "mine.ipynb"), "axes": {"size": ["2 KiB"]}}]
    assert gpumemlab.sweep({"devices": "sim:h100", "runs": runs}, out=folder).ok == 1
    assert before.items() <= contents(folder).items()

    (curve,) = gpumemlab.curves(folder).values()
    points = curve.table.dropna(subset="cost_bytes")
    assert dict(zip(points["size"], points["cost_bytes"], strict=True)) == {
        400: 6 << 20,
        1024: 10 << 20,
        2048: 20 << 20,
    }

    (failed,) = (bundle.record for bundle in read_all([folder], []) if bundle.record.status == "failed")
    assert "token-hunter2" in failed.reason and failed.public_reason == "AssertionError"
    assert not [path for path, content in contents(folder / "report").items() if b"token-hunter2" in content]


def test_a_column_that_format_1_did_not_measure_is_empty(tmp_path):
    save(tmp_path, "fragmentation", format_version=1, tables={"blocks": [{"size_bytes": 512}]})
    assert gpumemlab.load_results(tmp_path)["fragmentation.blocks"].taken_bytes.isna().all()
