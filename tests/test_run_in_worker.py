"""gpu.run, streams, and the user's own allocators."""

import os
import sys
import time
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import H100, script, stand_in

import gpumemlab
from gpumemlab import Allocator, InputError, OutOfMemory, RunError, Skipped
from gpumemlab.device.backends.simulator import Simulator
from gpumemlab.device.handle import GPU
from gpumemlab.device.probes.rules import measure_rules
from gpumemlab.model.sizes import GiB, MiB


@pytest.fixture(scope="module")
def shared():
    with gpumemlab.gpu("sim:h200") as handle:
        yield handle


@pytest.fixture
def gpu(shared):
    yield shared
    shared.free_all()


def make_slabs():
    """Defined in a function, so that it travels by value as a notebook's class does."""

    class Slabs(Allocator):
        slabs = []
        used = 4 * MiB

        def allocate(self, size):
            if self.used + size > 4 * MiB:
                self.slabs.append(self.gpu.allocate(max(size, 4 * MiB)))
                self.used = 0
            self.used += size
            return self.slabs[-1].address + self.used - size

        def free(self, address):
            pass

    return Slabs


def test_run_gives_the_value_and_the_memory_but_no_simulated_time(gpu, capsys):
    Pair = namedtuple("Pair", "first last")

    def experiment(gpu, size, count):
        print("allocating")
        blocks = [gpu.allocate(size) for _ in range(count)]
        return Pair(blocks[0], blocks[-1])

    run = gpu.run(experiment, 400, count=10_000)
    assert (run.used_bytes, run.seconds) == (6 * MiB, None)
    assert isinstance(run.value, Pair) and capsys.readouterr().out == "allocating\n"
    gpu.free(run.value)
    assert len(gpu.blocks) == 9998


def test_the_whole_handle_works_in_the_worker(gpu):
    def experiment(gpu):
        inner = gpu.run(lambda gpu: gpu.allocate(GiB))
        return type(gpu) is gpumemlab.GPU, inner.used_bytes, gpu.rules("async").page_bytes, gpu.least_heap(16)

    assert gpu.run(experiment).value == (True, GiB, 32 * MiB, 4 * MiB)


def test_an_error_has_the_users_traceback_and_leaves_the_blocks(gpu):
    def divide(count):
        return 1 / count

    block = gpu.allocate(400)
    with pytest.raises(RunError, match=r"(?s)ZeroDivisionError.*in divide\s+return 1 / count") as caught:
        gpu.run(lambda gpu: divide(0))
    assert "handle.py" not in str(caught.value)
    with pytest.raises(OutOfMemory):
        gpu.run(lambda gpu: gpu.allocate("1 TiB"))
    with pytest.raises(RunError, match="SystemExit"):
        gpu.run(lambda gpu: sys.exit(0))
    gpu.free(block)


def test_what_cannot_travel_is_named_and_harms_nothing(gpu):
    class OnTheGpu:
        __cuda_array_interface__ = {}

    for function, message in [
        (lambda inner: gpu.allocate(1), "that it is given"),
        (lambda gpu: (n for n in "ab"), "generator"),
        (lambda gpu: [OnTheGpu()], "copy it to the host"),
        (lambda gpu: gpumemlab.gpu("sim:h100"), "cannot open another"),
    ]:
        with pytest.raises(InputError, match=message):
            gpu.run(function)
    assert gpu.used_memory() == 0


def test_the_simulator_skips_real_gpu_code_in_one_sentence(gpu):
    with pytest.raises(Skipped, match="torch") as caught:
        gpu.run(lambda gpu: __import__("torch"))
    assert "\n" not in str(caught.value)
    code = """
import cupy, gpumemlab
with gpumemlab.gpu("sim:h100") as gpu:
    with gpumemlab.skippable():
        gpu.run(lambda gpu: cupy.RawKernel("", ""))
    print(gpu.allocate(1).size)
"""
    skipped, size = script(code, env=stand_in()).splitlines()
    assert "cupy" in skipped and size == "1"


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda gpu: os.abort(), r"(?s)exit code.*test_run_in_worker.py"), (lambda gpu: time.sleep(60), "timed out")],
)
def test_after_a_crash_or_a_timeout_a_new_block_works(function, message):
    with gpumemlab.gpu("sim:h100", timeout=5) as gpu:
        with pytest.raises(RunError, match=message):
            gpu.run(function)
        with pytest.raises(RunError, match="again"):
            gpu.allocate(1)
    with gpumemlab.gpu("sim:h100") as gpu:
        assert gpu.free_memory() == H100.free_bytes


def test_threads_share_a_handle(gpu):
    with ThreadPoolExecutor(8) as threads:
        blocks = list(threads.map(gpu.allocate, range(1, 401)))
    assert [block.size for block in blocks] == list(range(1, 401))
    assert len({block.address for block in blocks}) == 400


def test_a_cache_keeps_streams_apart():
    gpu = GPU(Simulator(H100))
    gpu.free(gpu.allocate(GiB, "torch", stream=1))
    gpu.free(gpu.allocate(GiB, "torch", stream=1))
    assert gpu.used_memory() == GiB
    gpu.allocate(GiB, "torch", stream=2)
    assert gpu.used_memory() == 2 * GiB and list(gpu.trace.streams) == [1, 1, 2]
    for stream in -1, "fast", 0.5:
        with pytest.raises(InputError, match="stream"):
            gpu.allocate(1, stream=stream)


def test_an_own_allocator_keeps_its_state_from_call_to_call():
    Slabs = make_slabs()
    with gpumemlab.gpu("sim:h100") as gpu:
        blocks = [gpu.allocate(400, Slabs) for _ in range(3)]
        assert [block.address - blocks[0].address for block in blocks] == [0, 400, 800]
        assert gpu.used_memory() == 4 * MiB and blocks[0].allocator == "slabs"
        with pytest.raises(OutOfMemory):
            gpu.allocate("1 TiB", Slabs)
        with pytest.raises(Skipped, match="no model"):
            gpu.rules(Slabs)
    assert list(gpu.trace.sizes) == [400] * 3


def test_an_own_allocator_is_measured_but_enters_no_profile():
    gpu, known = GPU(Simulator(H100)), {}
    Slabs = make_slabs()
    rules = measure_rules(gpu, Slabs, known)
    assert (rules.granule_bytes, rules.page_bytes, rules.caches, known) == (1, 4 * MiB, True, {})
    assert gpu.largest_block(Slabs) == H100.free_bytes - H100.withheld_bytes
    assert gpu.used_memory() == 0
    with pytest.raises(InputError, match="two allocators"):
        gpu.allocate(1, make_slabs())


def test_the_granularity_of_a_pool_that_starts_empty_and_doubles():
    class Doubling(Allocator):
        size, left = 128, 0

        def allocate(self, size):
            if not self.left:
                self.left = self.size = 2 * self.size
                self.slab = self.gpu.allocate(self.size)
            self.left -= 256
            return self.slab.address + self.left

        def free(self, address):
            pass

    gpu = GPU(Simulator(H100))
    gpu.allocate(1)  # some contexts start with a page that is part empty
    assert measure_rules(gpu, Doubling, {}).granule_bytes == 256


def test_a_wrong_allocator_is_explained():
    class Malloc(Allocator):
        pass

    for allocator, message in [(Malloc, "another `name`"), (make_slabs()(), "subclass")]:
        with pytest.raises(InputError, match=message):
            GPU(Simulator(H100)).allocate(1, allocator)


@pytest.mark.parametrize("allocator", ["rmm-pool", "async-retained"])
def test_an_allocator_without_a_model_is_neither_simulated_nor_predicted(allocator):
    with pytest.raises(Skipped, match="no model"):
        GPU(Simulator(H100)).allocate(1, allocator)
    with pytest.raises(InputError, match="no model"):
        gpumemlab.profile("sim:h100", allocator)
