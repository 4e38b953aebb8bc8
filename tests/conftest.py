import random
import signal

import pytest
from hypothesis import settings
from support import cli

from gpumemlab.device.devices import visible_gpus

# A shell's background job ignores Ctrl-C, and nohup a hang-up. So would the commands that the tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)
if hasattr(signal, "SIGHUP"):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not visible_gpus():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def own_home(tmp_path_factory, monkeypatch):
    """No test reads or writes the user's stored profiles."""
    monkeypatch.setenv("GPUMEMLAB_HOME", str(tmp_path_factory.mktemp("home")))


@pytest.fixture(autouse=True)
def seeded():
    """The check of an allocator's rules draws its trace from `random`."""
    random.seed(0)


@pytest.fixture
def write(tmp_path):
    def write(content, name="trace.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


@pytest.fixture(scope="session")
def full_run(tmp_path_factory):
    done = cli("run", "--device", "sim:h100", "--out", tmp_path_factory.mktemp("é full run {x}"), "--json")
    assert done.returncode == 0, done.stderr
    return done.json
