"""`gpumemlab run` and the notebooks, as commands."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import H100, all_gone, cli, family, posix, stand_in, start, wait_for

import gpumemlab
from gpumemlab.batch.notebooks import NOTEBOOKS
from gpumemlab.experiments import NAMES
from gpumemlab.model.profile import Profile
from gpumemlab.results.profiles import keep_profile, stored_profile


def test_the_main_job(full_run):
    assert full_run["simulated"] and {
        name: e["status"] for name, e in full_run["experiments"].items()
    } == dict.fromkeys(NAMES, "ok")
    assert full_run["experiments"]["decreasing-block"]["findings"]["largest_block_bytes"] == 84_465_090_560 - 2_293_760
    page = Path(full_run["report"]).read_text(encoding="utf-8")
    assert (
        page.index("<h2>Findings") < page.index("data:image/png") < page.index("<h2>Provenance") and "simulator" in page
    )
    executed = list(Path(full_run["folder"]).glob("*/notebook.ipynb"))
    assert len(executed) == len(NAMES) and not any(
        "widget-view" in path.read_text(encoding="utf-8") for path in executed
    )


def test_every_picture_of_a_published_notebook_has_its_text(full_run):
    pages = [path.read_text(encoding="utf-8") for path in Path(full_run["folder"]).glob("*/notebook.html")]
    assert len(pages) == len(NAMES)
    assert all("<img" in page and "No description has been provided" not in page for page in pages)


def test_the_profile_stands_in_for_its_gpu(full_run):
    profile = Profile.load(Path(full_run["profile"]))
    assert profile.origin == "simulated" and not profile.exact("malloc")
    assert not gpumemlab.compare(full_run["profile"], NOTEBOOKS.parent / "gpumemlab/model/profiles/h100.json").drift
    assert gpumemlab.device_heap(f"sim:{full_run['profile']}").findings["least_heap_bytes"] == 30_736_384


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("allocation-sweep", ["-p", "sizes", "[400,1GiB]", "-p", "allow_fill", "false", "-p", "out", "plain"]),
        ("device-heap", ["-p", "out", "plain"]),
        ("start", []),
        ("your-program", []),
    ],
)
def test_plain_papermill(tmp_path, name, options):
    words = [NOTEBOOKS / f"{name}.ipynb", "out.ipynb", "-p", "device", "sim:rtx2070-windows", *options]
    done = subprocess.run([sys.executable, "-m", "papermill", *words], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "widget-view" not in (tmp_path / "out.ipynb").read_text(encoding="utf-8")
    if options:
        (run,) = gpumemlab.load_results(tmp_path / "plain")["runs"].to_dict("records")
        assert run["status"] == "skipped" if name == "device-heap" else run["findings.managed.granule_bytes"] == 65_536


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run device-heep", "did you mean 'device-heap'"),
        ("run -p thraeds 8", "did you mean 'threads'"),
        ("run -p sizes 1,-2", "negative"),
        ("run -p allocators maloc", "did you mean 'malloc'"),
        ("run --device sim:h10", "did you mean 'sim:h100'"),
        ("run --device cuda:99", "does not name one GPU"),
        ("run --device sim:file", "is not a profile"),
        ("run --out file/inside", "cannot write"),
        ("cost missing.csv", "cannot read"),
        ("plan .", "cannot read"),
        ("explain missing", "cannot read"),
        ("report .", "no readable result"),
        ("compare file file", "is not a profile"),
        ("rnu", "Did you mean 'run'"),
        ("run -p sizes 3,686,400", "one value or several"),
        ("run -p device sim:h100", "use --device"),
        ("run missing.ipynb", "cannot read"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(tmp_path, words, message):
    (tmp_path / "file").write_text("text")
    done = cli(*words.split(), cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and message in done.stderr
    assert os.listdir(tmp_path) == ["file"]


SLOW = "run", "allocation-sweep", "multi-gpu", "--device", "sim:h100", "-p", "small_count", "1000000", "--json"


def test_a_timeout_fails_one_experiment_and_keeps_the_other(tmp_path):
    done = cli(*SLOW, "-p", "timeout", "5", "-p", "small_size", "600", cwd=tmp_path)
    assert done.returncode == 1 and [e["status"] for e in done.json["experiments"].values()] == ["failed", "ok"]
    assert "timed out" in Path(done.json["report"]).read_text(encoding="utf-8")


@posix
@pytest.mark.parametrize("how", ["interrupt", "kill the kernels", "kill the command"])
def test_nothing_is_left_running_and_finished_results_stay(tmp_path, how):
    command = start(*SLOW, cwd=tmp_path)
    wait_for(lambda: list(tmp_path.glob("results/*/multi-gpu-*")) and family(command.pid, "device.worker"))
    children = family(command.pid)
    if how == "kill the kernels":
        for kernel in family(command.pid, "ipykernel_launcher"):
            kernel.kill()
    else:
        command.send_signal(signal.SIGINT if how == "interrupt" else signal.SIGKILL)
    output, errors = command.communicate(timeout=60)
    wait_for(lambda: all_gone(children), 10)
    assert command.returncode and "Traceback" not in errors
    if how != "kill the command":
        assert [e["status"] for e in json.loads(output)["experiments"].values()] == ["failed", "ok"]


def test_a_real_gpus_profile_is_stored_by_uuid_and_driver(tmp_path):
    done = cli("run", "decreasing-block", "--json", env=stand_in(), cwd=tmp_path)
    assert not done.json["simulated"] and stored_profile("GPU-stand-in", "580.1").withheld_bytes == H100.withheld_bytes
    assert not stored_profile("GPU-stand-in", "590.1")


def test_a_partial_run_never_replaces_a_stored_profile():
    whole = H100.model_copy(update={"origin": "measured", "uuid": "GPU-1", "driver": "1"})
    keep_profile(whole, whole=True)
    part = whole.model_copy(update={"heap": None, "allocators": {}, "withheld_bytes": 1})
    assert keep_profile(part) == stored_profile("GPU-1", "1") == whole


def test_a_file_in_the_current_folder_hides_no_library_from_our_notebooks(tmp_path):
    (tmp_path / "matplotlib.py").write_text("raise ImportError")
    command = [sys.executable, "-P", "-m", "gpumemlab", "run", "multi-gpu", "--device", "sim:h100"]
    assert subprocess.run(command, cwd=tmp_path, capture_output=True).returncode == 0


def test_the_lab_never_overwrites_a_notebook(tmp_path):
    from gpumemlab.batch.lab import copy_notebooks  # it needs JupyterLab, which a headless GPU machine may lack

    (tmp_path / "start.ipynb").write_text("mine")
    copy_notebooks(tmp_path)
    assert (tmp_path / "start.ipynb").read_text() == "mine" and (tmp_path / "your-program.ipynb").exists()


def test_a_full_disk_leaves_no_half_result(tmp_path, monkeypatch):
    result, write = gpumemlab.multi_gpu("sim:h100"), Path.write_bytes

    def full(path, content):
        if path.name == "result.json":
            raise OSError(28, "No space left on device")
        return write(path, content)

    monkeypatch.setattr(Path, "write_bytes", full)
    with pytest.raises(OSError, match="No space"):
        result.save(tmp_path)
    assert not os.listdir(tmp_path)
