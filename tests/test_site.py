"""The site, and reading stored results."""

import json
import re
import shutil
from html import unescape
from urllib.parse import quote

import pytest
from made_results import grid, save
from support import CHROMIUM, DATA, H100, cli, needs_browser

import gpumemlab
from gpumemlab import InputError
from gpumemlab.model.profile import Profile
from gpumemlab.plots.markup import render
from gpumemlab.report.site import build_site
from gpumemlab.results.results import Provenance, Record

TRICKY = "<script>alert(1)</script> $x_{$ =1+1"
MINE = Record(experiment="mine", device="sim:a", simulated=True, status="ok", provenance=Provenance(gpu="GPU A"))
NOTEBOOK = {"notebook.html": render("site/notebook", record=MINE, body="executed").encode()}
ROWS = [{"size_bytes": 149_557_477_376, "share": 0.25, "name": "a, b"}, {"size_bytes": 1024, "share": 1.5, "name": "c"}]


def words(page):
    """What a reader sees."""
    body = page.read_text(encoding="utf-8").partition("<body>")[2]
    return " ".join(unescape(re.sub("<[^>]*>", " ", body)).split())


def files(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_whole(site):
    """Every link and picture is there, and every page and plot is linked."""
    linked = {site / "index.html"}
    for page in site.rglob("*.html"):
        for target in re.findall(r'(?:href|src)="(?!data:)([^"]*)"', page.read_text(encoding="utf-8")):
            assert (page.parent / target).is_file(), (page, target)
            linked.add((page.parent / target).resolve())
    assert {*site.rglob("*.html"), *site.rglob("*.png")} <= linked


def assert_nowhere(site, *secrets):
    for name, content in files(site).items():
        assert not [secret for secret in secrets if str(secret).encode() in content], name


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("results")
    custom = folder / "secret-folder/profile.json"
    custom.parent.mkdir()
    custom.write_text(H100.model_copy(update={"name": TRICKY}).to_json())
    for device in "sim:rtx2070-windows", "sim:gtx690-sli", f"sim:{custom}":
        gpumemlab.allocation_sweep(device, out=folder, label=TRICKY, allocators="malloc")
    gpumemlab.fragmentation("sim:gtx690-sli", out=folder)
    gpumemlab.device_heap("sim:gtx690-sli", out=folder)
    grid(folder, gpus=["GPU A", TRICKY], files=NOTEBOOK)
    save(folder, gpu="Z, the measured one", uuid="GPU-1", parameters={"size": "1 KiB", "count": 1}, findings={"x": 1})
    return folder


@pytest.fixture(scope="module")
def site(results, tmp_path_factory):
    return build_site([results], tmp_path_factory.mktemp("any prefix"))


def test_the_front_page_opens_with_sentences_and_two_plots(site):
    front = site.report.read_text(encoding="utf-8")
    opening = front[: front.index("<h2>Sweep")]
    assert opening.count("<img") >= 2 and "<table" not in opening and re.search("400 B[^<]*512 B", opening)
    assert "<mark>1 MiB</mark>" in front and "<mark>2 MiB</mark>" not in front
    assert words(site.report).partition(" GPUs Z, the measured one measured")[1]


def test_a_site_is_fit_to_publish(results, site):
    assert (site.runs, site.curves, site.damaged) == (24, ["mine"], [])
    assert_whole(site.report.parent)
    assert_nowhere(site.report.parent, "secret-folder", results)
    assert not any(b"<script" in content for name, content in files(site.report.parent).items() if ".html" in name)


def test_one_file_can_be_mailed(site, results, tmp_path):
    single = build_site([*results.glob("fragmentation-*")], tmp_path)
    for mailed, pictures in (site, 4), (single, 2):
        page = mailed.standalone.read_text(encoding="utf-8")
        assert not re.search(r'(href|src)="(?!data:)', page) and page.count("data:image/png") >= pictures
        assert f"One file to mail: {mailed.standalone}" in repr(mailed)
    assert_whole(tmp_path)
    assert "data:image/png" in single.report.read_text(encoding="utf-8")


def test_the_site_has_the_curve_that_python_gives(site, results):
    import pandas

    curve = gpumemlab.curves(results)["mine"]
    (table,) = site.report.parent.glob("curves/*/curve.csv")
    assert list(pandas.read_csv(table).cost_bytes.dropna()) == list(curve.table.cost_bytes.dropna())
    assert curve.plot().html() in site.report.read_text(encoding="utf-8")
    assert "size 64 KiB · count 10 · seed 7 cost 640 KiB" in words(site.report)


@needs_browser
def test_a_site_loads_only_itself_fits_a_phone_and_follows_dark_mode(site):
    from playwright.sync_api import sync_playwright

    folder, asked = site.report.parent, []
    one_run = next(folder.glob("runs/*/sweep.csv")).with_name("index.html")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=CHROMIUM)
        page = browser.new_page(viewport={"width": 390, "height": 700}, color_scheme="dark")
        page.on("request", lambda request: asked.append(request.url))
        for path in *folder.glob("*.html"), one_run, *folder.glob("gpus/*/*.html"), *folder.glob("curves/*/*.html"):
            page.goto(path.as_uri())
            assert page.evaluate("document.documentElement.scrollWidth") <= 390, path
            assert page.evaluate("[...document.images].every(image => image.naturalWidth && image.alt)")
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(22, 24, 27)"
        header = page.locator("thead th").first
        before = header.bounding_box()
        assert page.evaluate("box => (box.scrollTo(99, 99), box.scrollTop)", page.query_selector(".scroll")) == 99
        assert header.bounding_box() == before
    assert all(url.startswith((folder.as_uri(), "data:")) for url in asked)


def test_a_run_links_its_notebook_also_in_a_site_made_from_a_site(tmp_path):
    run = save(tmp_path / "results", files=NOTEBOOK | {"notebook.ipynb": b"{}"})
    build_site([tmp_path / "results"], tmp_path / "one")
    build_site([tmp_path / "one"], tmp_path / "two")
    copy = files(tmp_path / "two/runs" / run.id)
    assert (
        copy.keys() == {"index.html", "result.json", "notebook.html"} and b'href="notebook.html"' in copy["index.html"]
    )


def test_failed_runs_hide_no_good_one(tmp_path):
    save(tmp_path, findings={"cost_bytes": 1024}, summary=["It costs 1 KiB."], parameters={"n": 1})
    for n in 1, 2:
        save(tmp_path, status="failed", reason="timed out", parameters={"n": n}, started="2999")
    site = build_site([tmp_path]).report.parent
    (gpu_page,) = site.glob("gpus/*/index.html")
    assert "failed: 2 It costs 1 KiB." in words(gpu_page)


def test_new_profiles_of_one_file_name_are_two_gpus(tmp_path):
    for folder, context in ("a", 1), ("b", 2):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "profile.json").write_text(H100.model_copy(update={"context_bytes": context}).to_json())
        gpumemlab.multi_gpu(f"sim:{tmp_path / folder}", out=tmp_path / "results")
    assert len(list(build_site([tmp_path / "results"]).report.parent.glob("gpus/*"))) == 2


def test_only_a_whole_profile_is_offered_as_a_stand_in(tmp_path):
    save(tmp_path, profile=H100.model_copy(update={"heap": None}))
    assert "partial profile , with no figures for the device heap" in words(build_site([tmp_path]).report)
    assert "stands in" not in words(tmp_path / "report/index.html")
    save(tmp_path, profile=H100, started="2000")
    assert "stands in" in words(build_site([tmp_path]).report)


@pytest.mark.parametrize("fields", [{"status": "partial", "reason": "busy"}, {"skipped": {"filling": "busy"}}])
def test_a_run_with_a_skipped_step_is_not_a_plain_ok(tmp_path, fields):
    save(tmp_path, findings={"x": 1}, **fields)
    site = build_site([tmp_path]).report.parent
    assert_nowhere(site, 'class="tag ok"')
    assert "x 1" in words(site / "index.html")


def test_no_path_or_worker_is_published_and_labels_stay_whole(tmp_path):
    results, label = tmp_path / "results", "before / after update / run 2"
    for reason in r"OSError: /home/ada lovelace/x.py or C:\Users\grace\y.py", "no /home/ada lovelace/x.py":
        save(results, status="failed", reason=reason, format_version=1, files={"notebook.html": b"/tmp/kernel-x/out"})
    for reason in "KeyError: '/home/lovelace/x'", "timed out", "died on tcp://node17:1", "1 / 2 of a/b failed":
        save(results, status="failed", reason=reason)
    for folder in "/home/lovelace/data.csv", r"C:\Users\grace\data.csv", "/home/lovelace":
        save(results, parameters={"label": label, "data": folder}, findings={"x": 1})
    (results / "hopper").mkdir()
    (results / "hopper/result.json").write_text("{")
    site = build_site([results], tmp_path / "site")
    assert_nowhere(tmp_path / "site", "lovelace", "grace", "node17", "kernel-x", "hopper")
    assert all(
        text in words(site.report) for text in (label, "timed out", "1 / 2 of a/b", "OSError", "data.csv", "damaged: 1")
    )
    assert "hopper" in site.damaged[0]


def test_a_neighbours_process_id_is_not_published(tmp_path):
    save(
        tmp_path, status="skipped", reason="another process uses it (process id 424242, 7); try later", format_version=1
    )
    site = build_site([tmp_path]).report.parent
    published = "".join(path.read_text(encoding="utf-8") for path in site.glob("runs/*/*"))
    assert "another process uses it; try later" in published and "424242" not in published


def test_a_dropped_run_stays_dropped_and_leaves_nothing(tmp_path):
    site = tmp_path / "report"
    save(tmp_path, parameters={"n": 1}, findings={"x": 1})
    build_site([tmp_path])
    before = files(site)
    odd = save(
        tmp_path, gpu="Odd", parameters={"n": 2}, findings={"x": 2}, tables={"t": ROWS}, files=NOTEBOOK, profile=H100
    )
    assert build_site([tmp_path]).curves == ["mine"]
    done = cli("report", tmp_path, "--drop", odd.id[:8], "--json")
    assert (done.json["runs"], done.json["dropped"]) == (1, [odd.id])
    assert build_site([tmp_path]).runs == build_site([site]).runs == build_site([site], tmp_path / "other").runs == 1
    assert len(gpumemlab.load_results(tmp_path)["runs"]) == 1
    (site / f"runs/{odd.id}.dropped").unlink()
    assert files(site) == before
    assert len(list(tmp_path.glob("mine-*/result.json"))) == build_site([tmp_path]).runs == 2


def test_a_run_is_dropped_by_its_folder_and_a_wrong_name_changes_nothing(tmp_path):
    save(tmp_path)
    (folder,) = tmp_path.iterdir()
    with pytest.raises(InputError, match="names 0 runs"):
        build_site([tmp_path], drop=["nothing"])
    assert not (tmp_path / "report").exists()
    assert build_site([tmp_path], drop=[str(folder)]).runs == 0
    assert_whole(tmp_path / "report")


def test_a_site_grows_and_rebuilds_from_itself(tmp_path):
    site = tmp_path / "site"
    first = save(tmp_path / "first", tables={"t": ROWS})
    save(tmp_path / "second")
    build_site([tmp_path / "first"], site)
    written = files(site / "runs" / first.id)
    assert build_site([tmp_path / "second"], site).runs == build_site([site]).runs == 2
    assert len(written) == 3 and files(site / "runs" / first.id) == written


def test_none_of_the_users_files_is_changed(results, tmp_path):
    names = "fragmentation.png allocation-sweep.png plots/a.png gpus/a/profile.json curves/curve.csv runs/a/index.html"
    for name in names.split():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("mine")
    own = files(tmp_path)
    (result,) = results.glob("fragmentation-*")
    build_site([result], tmp_path)
    (copy,) = tmp_path.glob("runs/*/result.json")
    copy.with_name("notes.txt").write_text("mine")
    build_site([tmp_path], drop=[copy.parent.name])
    assert files(tmp_path).items() >= own.items() and files(copy.parent) == {"notes.txt": b"mine"}


@pytest.mark.parametrize("name", ["index.html", "standalone.html"])
def test_someone_elses_page_is_not_overwritten(results, tmp_path, monkeypatch, name):
    (tmp_path / name).write_text("mine")
    for home in "HOME", "USERPROFILE":
        monkeypatch.setenv(home, str(tmp_path))
    for out in tmp_path, "~":
        with pytest.raises(InputError, match="did not write"):
            build_site([results], out)
    assert files(tmp_path) == {name: b"mine"}


@pytest.mark.parametrize("inner", ["a", "a/runs"])
def test_a_site_among_the_results_hides_none_of_them(tmp_path, inner):
    for folder in inner, "b":
        save(tmp_path / folder)
    build_site([tmp_path / "a"], tmp_path / "a")
    assert build_site([tmp_path]).runs == len(gpumemlab.load_results(tmp_path)["runs"]) == 2


@pytest.mark.parametrize("file", ["result.json", "sweep.csv", "staircase.png"])
def test_a_damaged_result_is_named_and_the_rest_build(results, tmp_path, file):
    shutil.copytree(next(results.glob("allocation-sweep-*")), tmp_path / "victim")
    save(tmp_path)
    victim = tmp_path / "victim" / file
    victim.write_bytes(victim.read_bytes()[:300])
    site = build_site([tmp_path])
    assert site.runs == 1 and str(victim) in site.damaged[0]
    with pytest.warns(UserWarning, match="victim"):
        assert len(gpumemlab.load_results(tmp_path)["runs"]) == 1


def test_a_table_without_a_column_is_named_and_the_site_builds(results, tmp_path):
    shutil.copytree(next(results.glob("allocation-sweep-*")), tmp_path / "victim")
    save(tmp_path)
    table = tmp_path / "victim/sweep.csv"
    table.write_text(table.read_text().replace("cost_bytes", "price"))
    assert "cannot be plotted" in build_site([tmp_path]).damaged[0]


RESAVED = [
    b"size_bytes;share;name;origin\r\n149557477376;0,25;a, b;simulated\r\n1024;1,5;c;simulated\r\n",
    b'\xef\xbb\xbfsize_bytes,share,name,origin\n149557477376,0.25,"a, b",simulated\n1024,1.5,c,simulated',
    b'size_bytes,share,name,origin\n"149,557,477,376",0.25,"a, b",simulated\n"1,024",1.5,c,simulated\n',
    b"sep=;\nMy table;;;\nSize_Bytes;Share;Name;Origin;\n149.557.477.376;0,25;a, b;simulated;\n;;;\n1.024;1,5;c;simulated;\n",
    "size_bytes\tshare\tname\torigin\n149557477376\t0.25\ta, b\tsimulated\n1024\t1.5\tc\tsimulated\n".encode("utf-16"),
]


@pytest.mark.parametrize("content", RESAVED)
def test_a_table_resaved_by_a_spreadsheet_reads_as_before(tmp_path, content):
    save(tmp_path, tables={"t": ROWS})
    (table,) = tmp_path.glob("*/t.csv")
    clean = table.read_bytes()
    table.write_bytes(content)
    (published,) = build_site([tmp_path]).report.parent.glob("runs/*/t.csv")
    assert published.read_bytes() == clean and table.read_bytes() == content


def test_a_fraction_is_not_taken_for_thousands(tmp_path):
    save(tmp_path, tables={"t": [{"mean_bytes": 512.125, "share": 1.125, "n": 1_048_576}]})
    (table,) = tmp_path.glob("*/t.csv")
    table.write_text(table.read_text().replace("1048576", '"1,048,576"'))
    assert list(gpumemlab.load_results(tmp_path)["mine.t"].iloc[0, :3]) == [512.125, 1.125, 1_048_576]


def test_digits_that_a_spreadsheet_lost_are_not_believed(tmp_path):
    save(tmp_path, tables={"t": ROWS})
    (table,) = tmp_path.glob("*/t.csv")
    table.write_text(table.read_text().replace("149557477376", "1.49557E+11"))
    with pytest.raises(InputError, match="lost digits"):
        build_site([tmp_path])


def test_tables_load_tidy(results):
    tables = gpumemlab.load_results(results)
    sweep = tables["allocation-sweep.sweep"]
    assert sweep.run.nunique() == 3 and sweep.simulated.all() and sweep.cost_bytes.dtype.kind == "i"
    assert set(tables["runs"]["parameters.label"].dropna()) == {TRICKY, ""}


def test_a_column_of_sizes_with_a_gap_stays_whole_numbers(tmp_path):
    save(tmp_path, tables={"t": [{"a_bytes": 1, "mean_bytes": 1.5}, {"a_bytes": None, "mean_bytes": 2}]})
    table = gpumemlab.load_results(tmp_path)["mine.t"]
    assert table.a_bytes.dtype == "Int64" and list(table.mean_bytes) == [1.5, 2]


def test_format_1_opens_whole(tmp_path):
    """These files were stored by the first release. Never regenerate them."""
    result = gpumemlab.open_result(DATA / "format-1/result")
    stored = json.loads((DATA / "format-1/result/result.json").read_text(encoding="utf-8"))
    assert json.loads(result.record.to_json()).items() >= stored.items() and result.plot().png()
    assert result.findings["least_heap_bytes"] == 30_736_384 and len(result.tables["limits"]) == 3
    path = DATA / "format-1/profile.json"
    assert json.loads(Profile.load(path).to_json()) == json.loads(path.read_text())
    assert gpumemlab.plan(DATA / "plans/experts.yml", f"sim:{path}").n == 3835
    assert build_site([DATA / "format-1"], tmp_path).runs == 1


def test_a_format_1_site_is_rebuilt_and_added_to(tmp_path):
    """So were these."""
    site = shutil.copytree(DATA / "format-1-site", tmp_path / "site")
    old = files(site)
    rebuilt = build_site([site])
    assert (rebuilt.runs, rebuilt.damaged) == (4, []) and "29.31 MiB" in words(rebuilt.report)
    for name, content in old.items():
        if name.endswith("result.json") and b"launch-cost" not in content:  # of which a finding has a new name
            assert json.loads((site / name).read_bytes()).items() >= json.loads(content).items()
    gpumemlab.device_heap("sim:h200", out=tmp_path / "new", threads=4)
    grown = build_site([tmp_path / "new"], site)
    assert (grown.runs, grown.curves) == (5, ["device-heap"])
    (site / "allocation-sweep.png").unlink()  # it has a plain name, and so may be the user's
    assert_whole(site)


def test_a_newer_format_is_refused(tmp_path):
    path = tmp_path / "profile.json"
    path.write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="version 99"):
        Profile.load(path)


def test_one_run_of_a_sweep_is_not_its_finding(tmp_path):
    for gpu in "AB":
        for n in 1, 2:
            save(tmp_path, gpu=gpu, parameters={"n": n}, findings={"x": n}, summary=[f"Only at {n}."], key=f"{gpu}{n}")
        site = build_site([tmp_path])
        assert "x rises with n" in words(site.report) and "Only at" not in words(site.report) + words(site.standalone)


def test_repeats_are_told_by_their_median(tmp_path):
    for gpu in "AB":
        for repeat, x in enumerate([71, 99, 83]):
            save(tmp_path, gpu=gpu, findings={"x": x}, summary=[f"Only {x}."], repeat=repeat, key=f"{gpu}{repeat}")
        page = words(build_site([tmp_path]).standalone)
        assert "83 71 to 99" in page and "Only" not in page


def test_dropping_a_run_keeps_the_other_plots(results, tmp_path):
    for result in results.glob("*/result.json"):
        if json.loads(result.read_bytes())["device"] == "sim:gtx690-sli":
            shutil.copytree(result.parent, tmp_path / result.parent.name)
    plots = build_site([tmp_path]).report.read_text().count("<img")
    (dropped,) = tmp_path.glob("fragmentation-*")
    left = build_site([tmp_path], drop=[str(dropped)]).report.read_text().count("<img")
    assert left == plots - len(list(dropped.glob("*.png"))) > 0


def test_a_run_of_another_version_says_so(tmp_path):
    shutil.copytree(DATA / "format-1-site", tmp_path / "site")
    page = words(build_site([tmp_path / "site"]).report)
    assert "gpumemlab 0.1.0" in page and "allocatable after options" in page


def test_a_name_in_any_script_is_linked(tmp_path):
    save(tmp_path, "实验", tables={"表": ROWS})
    (page,) = build_site([tmp_path]).report.parent.glob("runs/*/index.html")
    assert f'href="{quote("表")}.csv"' in page.read_text(encoding="utf-8")
