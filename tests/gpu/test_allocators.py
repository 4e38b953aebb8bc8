"""Predictions against the real allocators, and measurements beside a neighbour."""

from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from statistics import median

import pytest

import gpumemlab
from gpumemlab.device.devices import resolve
from gpumemlab.device.probes.rules import measure_rules
from gpumemlab.device.workers import Session
from gpumemlab.model.replay import replay
from gpumemlab.model.sizes import GiB, MiB
from gpumemlab.model.trace import random_trace

pytestmark = pytest.mark.gpu
needs_torch = pytest.mark.skipif(not find_spec("torch"), reason="needs PyTorch")
TRACES = [random_trace(seed, 4000, size, 4 * GiB) for seed, size in enumerate([MiB, 8 * MiB, 64 * MiB, 64 * MiB])]


def play(gpu, allocator, repeats):
    known, recordings = {}, []
    measure_rules(gpu, allocator, known)
    for trace in TRACES:
        runs = []
        for _ in range(repeats):
            with gpu.scope(allocator) as scope:
                runs.append(scope.play(trace)[1])
        recordings.append(runs)
    return known, recordings


def predicted_and_real(allocator, repeats=1):
    """For each trace, the memory in use after each event: by the rules just measured, and in each real run."""
    with Session(resolve(), allocators=[allocator]) as session:
        known, recordings = session.run(play, allocator, repeats)
    return [(list(replay(trace, known, allocator).used), runs) for trace, runs in zip(TRACES, recordings, strict=True)]


@pytest.mark.parametrize(
    "allocator",
    ["malloc", "async", pytest.param("torch", marks=needs_torch), pytest.param("torch-expandable", marks=needs_torch)],
)
def test_new_traces_are_predicted_exactly_after_every_event(allocator):
    errors = [
        max(abs(ours - real) for ours, real in zip(predicted, runs[0], strict=True))
        for predicted, runs in predicted_and_real(allocator)
    ]
    assert errors == [0, 0, 0, 0]


def test_the_peak_of_cupys_pool_is_predicted_within_a_few_percent():
    for predicted, runs in predicted_and_real("cupy-pool", repeats=5):  # its ties follow object addresses
        peak = median(map(max, runs))
        print(f"{max(predicted) / peak - 1:+.2%}")
        assert max(predicted) == pytest.approx(peak, rel=0.05, abs=2 * MiB)


def first_look(gpu):
    return gpu.startup.free_bytes, gpu.startup.context_bytes, gpu.startup.other_bytes, gpu.largest_block()


def test_each_worker_finds_the_gpu_as_the_first_did(profile):
    def visit(_):
        with Session(resolve(), processes=2) as session:
            return [session.run(first_look) for _ in range(2)]

    with ThreadPoolExecutor(2) as pool:
        found = [each for visits in pool.map(visit, range(2)) for each in visits]
    largest = profile.free_bytes - profile.withheld_bytes
    assert found == 4 * [(profile.free_bytes, profile.context_bytes, 0, largest)]


def refill(gpu):
    counts = set()
    for size in 5 * [128, 400]:
        counts.add((size, len(gpu.malloc_in_kernel(size, threads=10**6))))
        gpu.free_all()
    return counts


def test_the_heap_holds_the_same_every_time(profile):
    with Session(resolve()) as session:
        counts = session.run(refill)
    assert counts == {(size, profile.heap.capacity(profile.heap.default_bytes, size)) for size in (128, 400)}


def small_runs(profile):
    """Rows of a result, one of its figures (None where it has none), and the true figure."""
    sweep = gpumemlab.allocation_sweep(allocators="malloc", sizes=400, small_count=100)
    fragmentation = gpumemlab.fragmentation(allocators="malloc", patterns="every-other", arena="8 MiB")
    rules = profile.allocators["malloc"]
    return [
        (sweep, sweep.findings.get("malloc", {}).get("granule_bytes"), rules.granule_bytes),
        (sweep, sweep.findings.get("malloc", {}).get("page_bytes"), rules.page_bytes),
        (fragmentation, fragmentation.findings.get("malloc", {}).get("returned_bytes"), 0),
    ]


def test_beside_a_quiet_neighbour_every_figure_is_right_and_nothing_is_filled(profile, neighbour):
    with neighbour(600):
        with gpumemlab.gpu() as gpu:
            for filling in gpu.largest_block, lambda: gpu.allocate(gpu.free_memory() // 2):
                with pytest.raises(gpumemlab.Skipped, match="allow_fill"):
                    filling()
        figures = small_runs(profile)
    assert [found for _, found, _ in figures] == [true for _, _, true in figures]


def test_a_busy_neighbour_is_unharmed_and_a_figure_is_right_or_called_disturbed(profile, neighbour):
    with neighbour(0.0002):
        figures = small_runs(profile)
    for result, found, true in figures:
        print(result.record.experiment, found)
        if found is None:
            assert "disturbed" in " ".join([result.reason, *result.record.skipped.values()])
        else:
            assert found == true
