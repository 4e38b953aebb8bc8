"""These tests need an idle NVIDIA GPU. What makes a context runs in a process of its own. None uses managed memory."""

import subprocess
import sys
from contextlib import contextmanager

import pytest

import gpumemlab
from gpumemlab.device import nvml
from gpumemlab.device.devices import resolve

NEIGHBOUR = """
import random, sys, time
from cupy.cuda import runtime
kept = runtime.malloc(1 << 30)
print(flush=True)
while True:
    time.sleep(float(sys.argv[1]))
    block = runtime.malloc(random.choice([2 << 20, 1 << 30, 8 << 30]))
    time.sleep(float(sys.argv[1]))
    runtime.free(block)
"""


@pytest.fixture(scope="session")
def shared_home(tmp_path_factory):
    return str(tmp_path_factory.mktemp("profiles"))


@pytest.fixture(autouse=True)
def profile(own_home, shared_home, monkeypatch):
    """The GPU's profile, measured once and stored. A test must leave no process on the GPU."""
    monkeypatch.setenv("GPUMEMLAB_HOME", shared_home)
    yield gpumemlab.profile(heap=True)
    assert not nvml.usage(resolve().spec).processes


@pytest.fixture
def neighbour():
    """`with neighbour(pause):` has another process hold 1 GiB, and take or free more every `pause` seconds."""

    @contextmanager
    def running(pause):
        with subprocess.Popen([sys.executable, "-c", NEIGHBOUR, str(pause)], stdout=subprocess.PIPE) as process:
            try:
                process.stdout.readline()
                yield
                assert process.poll() is None, "the neighbour was refused memory"
            finally:
                process.kill()

    return running
