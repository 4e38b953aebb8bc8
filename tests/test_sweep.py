"""Sweeps, on a real scheduler and worker processes."""

import json
import os
import shutil
import signal
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import psutil
import pytest
from support import MINE, all_gone, cli, family, posix, stand_in, start, wait_for, write_notebook

import gpumemlab
from gpumemlab import InputError
from gpumemlab.batch import sweep_file
from gpumemlab.batch.jobs import Job
from gpumemlab.batch.notebooks import NOTEBOOKS, PACKAGE, open_notebook
from gpumemlab.batch.scheduling import Machine, run_jobs
from gpumemlab.device.devices import DeviceInfo
from gpumemlab.experiments import NAMES
from gpumemlab.results.results import read_all

QUICK = "runs: [{experiment: multi-gpu, axes: {size: [10 MB, 20 MB]}}]\n"
# About a minute of measuring, after one quick run.
SLOW = "runs: [{experiment: multi-gpu}, {experiment: allocation-sweep, parameters: {small_count: 1000000}}]\n"


@pytest.fixture
def launch(tmp_path):
    started = []

    def launch(*words, **options):
        with (tmp_path / f"{words[0]}-{len(started)}.log").open("w") as log:
            started.append(start(*words, **{"cwd": tmp_path, "stderr": log} | options))
        return started[-1]

    yield launch
    for process in started:
        process.kill()
        process.wait()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def scheduler(launch):
    address = f"tcp://127.0.0.1:{free_port()}"
    (process := launch("scheduler", address)).address = address
    wait_for(lambda: listeners(process))
    return process


def listeners(process):
    found = []
    for member in psutil.Process(process.pid), *family(process.pid):
        with suppress(psutil.Error):
            found += [c.laddr.ip for c in member.net_connections() if c.status == psutil.CONN_LISTEN]
    return found


def records(tmp_path):
    return [bundle.record for bundle in read_all([tmp_path], [])]


def counts(answer):
    return [answer[name] for name in ("ok", "failed", "skipped", "reused")]


def test_a_local_sweep_opens_no_port_and_resumes(tmp_path, launch):
    (path := tmp_path / "sweep.yml").write_text("devices: [sim:h100, sim:gtx690-sli]\n" + QUICK)
    assert len(cli("sweep", path, "--dry-run", "--json", cwd=tmp_path).json["runs"]) == 4 and not records(tmp_path)
    sweep = launch("sweep", path, "--json")
    wait_for(lambda: family(sweep.pid, "ipykernel_launcher"))
    assert not listeners(sweep)
    assert counts(json.loads(sweep.communicate()[0])) == [4, 0, 0, 0]
    path.write_text(path.read_text().replace("20 MB", "30 MB"))
    assert counts(cli("sweep", path, "--json", cwd=tmp_path).json) == [2, 0, 0, 2]


def test_a_changed_module_makes_new_runs_and_so_does_rerun(tmp_path):
    saves = "import gpumemlab, helper\nwith gpumemlab.gpu(device) as gpu:\n    gpu.save(out, findings={'n': helper.N})"
    write_notebook(tmp_path / "mine.ipynb", MINE[0], saves)
    (tmp_path / "sweep.yml").write_text("devices: sim:h100\nruns: [{experiment: mine.ipynb}]")
    for value, options, reused in (1, {}, 0), (1, {}, 1), (22, {}, 0), (22, {"rerun": True}, 0):
        (tmp_path / "helper.py").write_text(f"N = {value}")
        assert gpumemlab.sweep(tmp_path / "sweep.yml", out=tmp_path / "results", **options).reused == reused
    assert sorted(record.findings["n"] for record in records(tmp_path)) == [1, 22, 22]


def test_each_repeat_has_its_own_seed_and_more_repeats_reuse_the_first(tmp_path):
    saves = "import gpumemlab\nwith gpumemlab.gpu(device) as gpu:\n    gpu.save(out, findings={'drawn': seed})"
    path = write_notebook(tmp_path / "mine.ipynb", MINE[0] + "\nseed = 7", saves)
    for repeats, reused in (1, 0), (3, 1):
        runs = [{"experiment": str(path), "repeats": repeats}]
        assert gpumemlab.sweep({"devices": "sim:h100", "runs": runs}, out=tmp_path).reused == reused
    assert {record.repeat: record.findings["drawn"] for record in records(tmp_path)} == {0: 7, 1: 8, 2: 9}
    assert all(record.settings == {"size": 400, "seed": 7} for record in records(tmp_path))


def test_a_notebook_without_a_seed_is_repeated_as_it_is():
    grid = sweep_file.Grid({"devices": "sim:h100", "runs": [{"experiment": "multi-gpu", "repeats": "3"}]})
    assert [(job.repeat, job.given) for job in grid.jobs()] == [(0, {}), (1, {}), (2, {})]


@pytest.mark.parametrize(("names", "most"), [(["a.ipynb", "b.ipynb"], 1), (["multi-gpu"] * 2, 1), (NAMES[:2], 2)])
def test_only_different_built_in_experiments_start_side_by_side_on_a_gpu(tmp_path, names, most):
    class Counting(Machine):
        running, seen = set(), []

        def execute(self, job, cancelled):
            self.running.add(id(job))
            time.sleep(0.3)
            self.seen.append(len(self.running))
            self.running.remove(id(job))
            return job.without_result("", "ok")

    for name in "ab":
        write_notebook(tmp_path / f"{name}.ipynb", *MINE)
    jobs = [Job(open_notebook(name, tmp_path), DeviceInfo("GPU-1", "real", uuid="GPU-1"), {}) for name in names]
    run_jobs(jobs, Counting(), lambda job, bundle: None)
    assert max(Counting.seen) == most


def test_a_users_notebook_travels_over_tls(tmp_path, launch):
    key_pair = "req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=gpumemlab -keyout key.pem -out cert.pem"
    subprocess.run(["openssl", *key_pair.split()], cwd=tmp_path, check=True, capture_output=True)
    tls = "--tls-ca", "cert.pem", "--tls-cert", "cert.pem", "--tls-key", "key.pem"
    address = f"tls://127.0.0.1:{free_port()}"
    wait_for(partial(listeners, launch("scheduler", address, *tls)))
    (home := tmp_path / "client").mkdir()
    write_notebook(home / "mine.ipynb", *MINE)
    (home / "sweep.yml").write_text("devices: sim:h100\nruns: [{experiment: mine.ipynb, axes: {size: [400, 1 KiB]}}]")
    client = launch("sweep", "client/sweep.yml", "--scheduler", address, *tls, "--json")
    wait_for(lambda: "Receive client" in (tmp_path / "scheduler-0.log").read_text())
    shutil.rmtree(home)  # so the worker cannot have read it from there
    launch("worker", address, *tls)
    assert counts(json.loads(client.communicate(timeout=120)[0])) == [2, 0, 0, 0]
    costs = {record.parameters["size"]: record.findings["cost_bytes"] for record in records(tmp_path)}
    assert costs == {400: 6 << 20, 1024: 10 << 20}


def test_each_gpus_runs_stay_on_its_worker(tmp_path, launch, scheduler):
    (tmp_path / "sweep.yml").write_text("devices: all\n" + QUICK)
    workers = [launch("worker", scheduler.address, env=stand_in(uuid=f"GPU-{name}")) for name in "ab"]
    wait_for(lambda: (tmp_path / "scheduler-0.log").read_text().count("Register worker") == 2)
    done = cli("sweep", "sweep.yml", "--scheduler", scheduler.address, "--json", cwd=tmp_path)
    assert counts(done.json) == [4, 0, 0, 0], done.stderr
    assert sorted(record.provenance.uuid for record in records(tmp_path)) == ["GPU-a", "GPU-a", "GPU-b", "GPU-b"]
    assert {ip for process in (scheduler, *workers) for ip in listeners(process)} == {"127.0.0.1"}


@pytest.mark.parametrize("victim", ["worker", "scheduler", "client"])
def test_a_death_loses_no_result_and_leaves_no_kernel(tmp_path, launch, scheduler, victim):
    (tmp_path / "sweep.yml").write_text("devices: sim:h100\n" + SLOW)
    worker = launch("worker", scheduler.address)
    client = launch("sweep", "sweep.yml", "--scheduler", scheduler.address, "--json")
    wait_for(lambda: list(tmp_path.glob("results/multi-gpu-*")))
    measuring = wait_for(lambda: family(worker.pid, "device.worker"))
    {"worker": worker, "scheduler": scheduler, "client": client}[victim].kill()
    output = client.communicate(timeout=90)[0]
    wait_for(lambda: all_gone(measuring), 15)
    reasons = {record.status: record.reason for record in records(tmp_path)}
    assert "ok" in reasons
    if victim != "client":
        assert (client.returncode, counts(json.loads(output))) == (1, [1, 1, 0, 0]) and victim in reasons["failed"]
        assert "127.0.0.1" not in reasons["failed"]


def test_a_lost_run_is_not_silently_moved_to_another_worker(tmp_path, launch, scheduler):
    (tmp_path / "sweep.yml").write_text("devices: sim:h100\n" + SLOW.replace("{experiment: multi-gpu}, ", ""))
    workers = [launch("worker", scheduler.address) for _ in range(2)]
    wait_for(lambda: (tmp_path / "scheduler-0.log").read_text().count("Register worker") == 2)
    client = launch("sweep", "sweep.yml", "--scheduler", scheduler.address)
    wait_for(lambda: [worker for worker in workers if family(worker.pid, "device.worker")])[0].kill()
    assert client.wait(60) == 1 and [record.status for record in records(tmp_path)] == ["failed"]


def test_a_client_of_your_own_runs_the_sweep_and_stays_open(tmp_path, launch, scheduler):
    from distributed import Client

    launch("worker", scheduler.address)
    with Client(scheduler.address) as client:
        done = gpumemlab.sweep({"devices": "sim:h100", "runs": [{"experiment": "multi-gpu"}]}, client, tmp_path)
        assert done.ok == 1 and client.submit(sum, [1, 2]).result() == 3


@posix
def test_a_frozen_worker_fails_its_run(tmp_path, launch, scheduler, monkeypatch):
    monkeypatch.setattr("gpumemlab.batch.cluster.ANSWER_SECONDS", 5)
    (tmp_path / "sweep.yml").write_text("devices: sim:h100\n" + SLOW.replace("{experiment: multi-gpu}, ", ""))
    worker = launch("worker", scheduler.address)
    with ThreadPoolExecutor() as pool:
        done = pool.submit(gpumemlab.sweep, tmp_path / "sweep.yml", out=tmp_path, scheduler=scheduler.address)
        wait_for(lambda: family(worker.pid, "device.worker"))
        worker.send_signal(signal.SIGSTOP)
        assert done.result(60).failed == 1


@posix
def test_an_interrupted_sweep_keeps_what_is_done_and_reports_it(tmp_path, launch):
    (tmp_path / "sweep.yml").write_text("devices: sim:h100\n" + SLOW)
    sweep = launch("sweep", "sweep.yml", "--json")
    wait_for(lambda: list(tmp_path.glob("results/multi-gpu-*")))
    children = family(sweep.pid)
    sweep.send_signal(signal.SIGINT)
    answer = json.loads(sweep.communicate(timeout=60)[0])
    assert (sweep.returncode, [run["status"] for run in answer["runs"]]) == (130, ["ok", "to run"])
    assert len(records(tmp_path)) == 1 and wait_for(lambda: all_gone(children), 10)


def test_a_worker_of_another_version_is_refused_by_name(tmp_path, launch, scheduler):
    for folder in PACKAGE, NOTEBOOKS:
        shutil.copytree(folder, tmp_path / "old" / folder.name)
    (init := tmp_path / "old/gpumemlab/__init__.py").write_text(init.read_text() + '__version__ = "0.0.1"\n')
    (tmp_path / "sweep.yml").write_text("devices: sim:h100\n" + QUICK)
    launch("worker", scheduler.address, cwd=tmp_path / "old")
    done = cli("sweep", "sweep.yml", "--scheduler", scheduler.address, cwd=tmp_path)
    assert done.returncode == 2 and "tcp://127.0.0.1:" in done.stderr and "0.0.1+" in done.stderr


def test_an_unreachable_scheduler(tmp_path):
    (tmp_path / "sweep.yml").write_text(QUICK)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        done = cli("sweep", "sweep.yml", "--scheduler", f"127.0.0.1:{closed.getsockname()[1]}", cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1) and "unreachable" in done.stderr


@pytest.mark.parametrize(
    "address", ["0.0.0.0:8786", "tcp://192.0.2.1:8786", "tcp://127.0.0.1.invalid", "tls://192.0.2.1"]
)
def test_any_other_address_needs_tls(address):
    from gpumemlab.batch.cluster import endpoint

    with pytest.raises(InputError, match="tls-ca"):
        endpoint(address, (None, None, None))


def test_what_makes_a_new_run(monkeypatch):
    def keys(driver="1", **parameters):
        grid = sweep_file.Grid({"devices": "all", "runs": [{"experiment": "multi-gpu", "parameters": parameters}]})
        return [job.key for job in grid.jobs(lambda: [DeviceInfo("GPU-1", "real", uuid="GPU-1", driver=driver)])]

    first = keys()
    assert first == keys(size="64 MB") and first != keys(size="65 MB") and first != keys(driver="2")
    monkeypatch.setattr(sweep_file, "code_version", lambda: "other")
    assert first != keys()


@pytest.mark.parametrize(
    ("run", "message"),
    [
        ("{experiment: device-heap, axes: {block_size: [1 KiB, lots]}}", "cannot read the size 'lots'"),
        ("{experiment: device-heap, repeats: 0}", "repeats"),
        ("{experiment: device-heap, repeats: 1000000}", "over the limit"),
        ("{experiment: device-heap, parameters: {threads: 1}, axes: {threads: [2]}}", "given twice"),
        ("{experiment: device-heap, axis: {}}", "did you mean 'axes'"),
        ("{experiment: device-heap, axes: {threads: []}}", "threads: give at least 1"),
        (f"{{experiment: device-heap, axes: {{threads: &a {list(range(1, 400))}, block_size: *a}}}}", "over the limit"),
    ],
)
def test_every_run_is_checked_before_any_starts(tmp_path, run, message):
    (tmp_path / "sweep.yml").write_text(f"runs: [{{experiment: multi-gpu}}, {run}]")
    done = cli("sweep", "sweep.yml", cwd=tmp_path)
    assert done.returncode == 2 and message in done.stderr and os.listdir(tmp_path) == ["sweep.yml"]
