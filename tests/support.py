import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import nbformat
import psutil
import pytest

from gpumemlab.device.backends.simulator import Simulator
from gpumemlab.device.devices import DeviceInfo, resolve
from gpumemlab.device.handle import GPU

TESTS = Path(__file__).parent
DATA = TESTS / "data"
H100 = resolve("sim:h100").profile
COMMAND = [sys.executable, "-m", "gpumemlab"]
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
needs_browser = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")


def cli(*words, **options):
    done = subprocess.run([*COMMAND, *map(str, words)], capture_output=True, text=True, timeout=300, **options)
    done.json = json.loads(done.stdout) if "--json" in words and done.stdout else None
    return done


def start(*words, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.Popen([*COMMAND, *map(str, words)], text=True, **pipes)


MINE = (
    'device = "auto"\nsize = 400\nout = "results"',
    """import gpumemlab
import pandas

with gpumemlab.gpu(device) as gpu:
    before = gpu.free_memory()
    blocks = [gpu.allocate(size) for _ in range(10_000)]
    cost = before - gpu.free_memory()
gpu.save(out, findings={"cost_bytes": cost}, tables={"costs": pandas.DataFrame({"size": [size], "cost": [cost]})})""",
)


def write_notebook(path, parameters, *sources):
    cells = [nbformat.v4.new_code_cell(parameters, metadata={"tags": ["parameters"]})]
    cells += map(nbformat.v4.new_code_cell, sources)
    nbformat.write(nbformat.v4.new_notebook(cells=cells), path)
    return path


def stand_in(**state):
    """An environment in which CuPy and NVML are the stand-ins."""
    path = os.pathsep.join([str(TESTS / "stand_in"), str(TESTS), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": path, "STAND_IN": json.dumps(state)}
    return {name: value for name, value in environment.items() if name != "CUDA_VISIBLE_DEVICES"}


def script(code, **options):
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wait_for(condition, seconds=90):
    give_up = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < give_up, "gave up waiting"
        time.sleep(0.02)
    return value


def family(pid, word=""):
    found = []
    for child in psutil.Process(pid).children(recursive=True):
        with suppress(psutil.Error):
            if word in " ".join(child.cmdline()):
                found.append(child)
    return found


def all_gone(processes):
    def gone(process):
        with suppress(psutil.Error):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    return all(map(gone, processes))


class InProcess:
    """A Session without the worker, for tests that run many."""

    def __init__(self, profile, make=Simulator):
        self.device, self._make = DeviceInfo("sim:test", profile.name, profile=profile), make
        self.calls, self.busy, self.startup = 0, None, None

    def run(self, function, *arguments):
        backend = self._make(self.device.profile)
        self.calls, self.busy, self.startup = self.calls + 1, backend.busy, self.startup or backend.startup
        return function(GPU(backend), *arguments)

    def prepare(self, processes):
        pass

    def alone(self):
        return not self.busy

    def progress(self, share, text):
        pass
