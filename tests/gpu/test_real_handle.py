import subprocess
import sys
import threading

import pytest

import gpumemlab
from gpumemlab.device.devices import resolve
from gpumemlab.device.workers import Session
from gpumemlab.model.sizes import round_up

pytestmark = pytest.mark.gpu


def test_small_blocks_cost_what_is_predicted_and_the_probes_agree_with_the_profile(profile):
    rules = profile.allocators["malloc"]
    with gpumemlab.gpu() as gpu:
        cost = gpu.run(lambda gpu: len([gpu.allocate(400) for _ in range(100_000)])).used_bytes
        assert gpu.rules().page_bytes == rules.page_bytes
        largest = gpu.largest_block()
        with pytest.raises(gpumemlab.OutOfMemory):
            gpu.allocate(largest + 1)
    assert cost == round_up(100_000 * round_up(400, rules.granule_bytes), rules.page_bytes)
    assert largest == profile.free_bytes - profile.withheld_bytes - cost


def test_a_first_prediction_works_inside_the_block(profile, monkeypatch, tmp_path):
    monkeypatch.setenv("GPUMEMLAB_HOME", str(tmp_path))
    with gpumemlab.gpu() as gpu:
        before = gpu.free_memory()
        for size in "1 MiB + 1 B", "2 MiB + 1 B", 400, "1 GiB":
            gpu.allocate(size)
        assert gpumemlab.cost(gpu.trace).peak_bytes == before - gpu.free_memory()
        assert gpumemlab.profile().free_bytes == profile.free_bytes


def test_the_least_heap_serves_every_thread_and_the_default_does_not():
    with gpumemlab.gpu() as gpu:
        default, least = gpu.limit("heap"), gpu.least_heap(3_686_400, threads=8)
        assert gpu.set_limit("heap", least) == least > default
        assert len(gpu.malloc_in_kernel(3_686_400, threads=8)) == 8
        assert not gpu.malloc_in_kernel(3_686_400)


def write_at(gpu, index):
    import cupy

    block = gpu.allocate(4)
    source = 'extern "C" __global__ void write(int* data, long long index) { data[index] = 7; }'
    cupy.RawKernel(source, "write")((1,), (1,), (cupy.uint64(block.address), cupy.int64(index)))
    return block.size


def test_a_kernel_is_timed_and_its_crash_leaves_the_gpu_as_it_was(profile):
    with gpumemlab.gpu() as gpu:
        run = gpu.run(write_at, 0)
        assert run.value == 4 and run.seconds > 0 and run.used_bytes > 0
        with pytest.raises(gpumemlab.InputError, match="copy it to the host"):
            gpu.run(lambda gpu: __import__("cupy").zeros(3))
        with pytest.raises(gpumemlab.RunError, match="IllegalAddress"):
            gpu.run(write_at, 1 << 40)
        with pytest.raises(gpumemlab.RunError, match="again"):
            gpu.free_memory()
    with gpumemlab.gpu() as gpu:
        assert gpu.largest_block() == profile.free_bytes - profile.withheld_bytes


def test_the_run_after_a_killed_one_finds_the_true_largest_block(profile):
    code = "import gpumemlab\nwith gpumemlab.gpu() as gpu: gpu.allocate('1 GiB'); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as killed:
        killed.stdout.readline()
        threading.Timer(1.5, killed.kill).start()
        with gpumemlab.gpu() as gpu:
            assert gpu.largest_block() == profile.free_bytes - profile.withheld_bytes


def test_a_context_just_after_one_that_freed_the_whole_gpu_has_the_true_largest_block(profile):
    def measure_then_fill_and_free(gpu):
        largest = gpu.largest_block()
        gpu.free([gpu.allocate(1 << 30) for _ in range(largest >> 30)])
        return largest

    with Session(resolve(), processes=6) as session:
        found = [session.run(measure_then_fill_and_free) for _ in range(6)]
    assert found == [profile.free_bytes - profile.withheld_bytes] * 6


def test_only_the_retained_pool_keeps_its_memory_at_a_sync():
    def allocate_and_free(gpu, allocator):
        gpu.free(gpu.allocate("1 GiB", allocator))

    with gpumemlab.gpu() as gpu:
        kept = [gpu.run(allocate_and_free, name).used_bytes for name in ("async", "async-retained")]
        gpu.trim()
        assert (kept, gpu.used_memory()) == ([0, 1 << 30], 0)
