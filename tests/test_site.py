"""The site, load_results and compare."""

import json
import shutil
from pathlib import Path

import pytest
from support import CHROMIUM, DATA, H100, cli, needs_browser

import gpumemlab
from gpumemlab import InputError
from gpumemlab.batch.site import build_site, scrub
from gpumemlab.model.profile import Profile

TRICKY = "<script>alert(1)</script> $x_{$ =1+1"


@pytest.fixture(scope="module")
def results(tmp_path_factory, full_run):
    folder = tmp_path_factory.mktemp("results")
    shutil.copytree(full_run["folder"], folder / "copied")
    (custom := folder / "secret-folder/profile.json").parent.mkdir()
    custom.write_text(H100.model_copy(update={"name": TRICKY}).to_json())
    for device in "sim:rtx2070-windows", "sim:gtx690-sli", f"sim:{custom}":
        gpumemlab.allocation_sweep(device, out=folder, label=TRICKY)
    gpumemlab.device_heap("sim:gtx690-sli", out=folder)
    failed = gpumemlab.multi_gpu(f"sim:{custom}", out=folder).path / "result.json"
    reason = "cannot open /home/ada lovelace/work/x.py or C:\\Users\\grace\\y.py"
    failed.write_text(json.dumps(json.loads(failed.read_text()) | {"status": "failed", "reason": reason}))
    return folder


def test_a_site_is_fit_to_publish(results, tmp_path):
    site = build_site([results], tmp_path)
    front = site.index.read_text(encoding="utf-8")
    assert site.runs == 12 and "<mark>1 MiB</mark>" in front and "<mark>2 MiB</mark>" not in front
    assert all(f'"tag {word}"' in front for word in ("failed", "skipped", "simulated")) and "measured<" not in front
    for path in tmp_path.rglob("*.*"):
        text = path.read_text(encoding="utf-8", errors="ignore")
        assert not any(word in text for word in ("lovelace", "grace", "secret-folder", str(results))), path
        assert path.suffix != ".html" or "<script" not in text


def test_scrubbing_spares_what_is_no_path():
    texts = ["</script>", "a/b/c", "https://example.org/a/b", "// CUDA C++", "1 / 2"]
    assert scrub([*texts, "in /home/ada", "sim:/home/ada/p.json"]) == [*texts, "in …", "sim:…/p.json"]


@needs_browser
def test_a_site_loads_only_itself_and_fits_a_phone(results, tmp_path):
    from playwright.sync_api import sync_playwright

    site, asked = build_site([results], tmp_path / "any prefix"), []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM).new_page(viewport={"width": 375, "height": 700})
        page.on("request", lambda request: asked.append(request.url))
        for path in site.index.parent.rglob("*.html"):
            page.goto(path.as_uri())
            assert page.evaluate("document.documentElement.scrollWidth") <= 375, path
            assert page.evaluate("[...document.images].every(image => image.naturalWidth && image.alt)")
            for link in page.evaluate("[...document.links].map(link => link.getAttribute('href'))"):
                assert (path.parent / link).is_file(), link
    assert all(url.startswith((site.index.parent.as_uri(), "data:")) for url in asked)


@pytest.mark.parametrize("file", ["result.json", "sweep.csv", "waste.png"])
def test_a_damaged_result_is_named_and_the_rest_build(results, tmp_path, file):
    shutil.copytree(results, tmp_path, dirs_exist_ok=True)
    (victim := next(tmp_path.glob(f"allocation-sweep-*/{file}"))).write_bytes(victim.read_bytes()[:300])
    done = cli("report", tmp_path, "--json")
    assert done.json["runs"] == 11 and victim.parent.name in done.stderr
    with pytest.warns(UserWarning, match=victim.parent.name):
        assert len(gpumemlab.load_results(tmp_path)["runs"]) == 11


def test_a_site_grows_and_rebuilds_from_itself(results, tmp_path):
    build_site([results / "copied"], tmp_path)
    written = {path: path.stat().st_mtime_ns for path in tmp_path.glob("runs/*/*")}
    assert build_site([results], tmp_path).runs == build_site([tmp_path], tmp_path).runs == 12
    assert written and all(path.stat().st_mtime_ns == when for path, when in written.items())


def test_someone_elses_page_is_not_overwritten(results, tmp_path, monkeypatch):
    (tmp_path / "index.html").write_text("mine")
    for home in "HOME", "USERPROFILE":
        monkeypatch.setenv(home, str(tmp_path))
    for out in tmp_path, "~":
        with pytest.raises(InputError, match="did not write"):
            build_site([results], out)


def test_tables_load_tidy_with_text_as_text(results):
    tables = gpumemlab.load_results(results)
    sweep = tables["allocation-sweep.sweep"]
    assert sweep.run.nunique() == 4 and sweep.simulated.all() and sweep.cost_bytes.dtype.kind == "i"
    assert tables["fragmentation.outcome"].largest_block_bytes.dtype == "Int64"


def test_compare(full_run, tmp_path):
    again = cli(
        "run", "fragmentation", "decreasing-block", "--device", "sim:h100", "--out", tmp_path / "again", "--json"
    )
    same = cli("compare", full_run["folder"], again.json["folder"], "--json")
    assert (same.returncode, same.json["differences"]) == (0, []) and same.json["compared"] > 20
    profile = json.loads(Path(full_run["profile"]).read_text())
    profile["driver"], profile["allocators"]["malloc"]["granule_bytes"] = "999", 256
    (changed := tmp_path / "changed.json").write_text(json.dumps(profile))
    drift = cli("compare", full_run["profile"], changed, "--json")
    assert (drift.returncode, drift.json["differences"]) == (
        1,
        [{"name": "allocators.malloc.granule_bytes", "a": 512, "b": 256}],
    )


def test_format_1_opens_whole(tmp_path):
    """These files were stored by the first release. Never regenerate them."""
    result = gpumemlab.open_result(DATA / "format-1/result")
    stored = json.loads((DATA / "format-1/result/result.json").read_text(encoding="utf-8"))
    assert json.loads(result.record.to_json()).items() >= stored.items() and result.plot().png()
    assert result.findings["least_heap_bytes"] == 30_736_384 and len(result.tables["limits"]) == 3
    profile = Profile.load(path := DATA / "format-1/profile.json")
    assert json.loads(profile.to_json()) == json.loads(path.read_text())
    assert gpumemlab.plan(DATA / "plans/experts.yml", f"sim:{path}").n == 3835
    assert build_site([DATA / "format-1"], tmp_path).runs == 1


def test_a_newer_format_is_refused(tmp_path):
    (path := tmp_path / "profile.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="version 99"):
        Profile.load(path)
