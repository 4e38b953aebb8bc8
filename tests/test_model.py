import csv
import json
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import DATA, H100

from gpumemlab.device.devices import resolve
from gpumemlab.model.errors import InputError, OutOfMemory
from gpumemlab.model.layout import layout_of
from gpumemlab.model.memory import UNLIMITED, DeviceMemory
from gpumemlab.model.packing import pack
from gpumemlab.model.pool import build_pool
from gpumemlab.model.profile import Profile
from gpumemlab.model.pytorch import Settings, with_pytorch
from gpumemlab.model.replay import minimum_memory, replay, runs_in
from gpumemlab.model.search import largest
from gpumemlab.model.sizes import GiB, MiB
from gpumemlab.model.trace import Trace, random_trace
from gpumemlab.programs.analyse.sources import read_trace

ALL = with_pytorch(H100.allocators)
RECORDINGS = sorted(path for path in (DATA / "traces").glob("*.csv") if path.stem != "rmm-log")


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: path.stem)
def test_replay_matches_a_real_gpu(path):
    allocator = max((name for name in ALL if path.stem.startswith(name)), key=len)
    real = [int(row["used"]) for row in rows(path)]
    ours = list(replay(read_trace(path), ALL, allocator).used)
    if allocator != "cupy-pool":
        assert ours == real
    else:
        assert max(ours) == pytest.approx(max(real), rel=0.05)


def test_equal_blocks_cost_what_they_did_on_a_real_gpu():
    recorded = [row for row in rows(DATA / "sweep.csv") if row["allocator"] in H100.allocators]
    assert recorded
    for row in recorded:
        run = int(row["size"]), int(row["count"])
        assert pack(H100.allocators, row["allocator"], [UNLIMITED], [run]).costs == [int(row["used"])], row


def test_heap_capacity_matches_a_real_gpu():
    for row in rows(DATA / "heap.csv"):
        assert H100.heap.capacity(int(row["heap_bytes"]), int(row["block_bytes"])) == pytest.approx(
            int(row["blocks"]), rel=1e-4
        ), row


def reserved_bytes(pool):
    return pool.memory.used if pool.rules.kind == "range" else pool.segments.total_bytes


sizes = st.one_of(st.integers(1, 5000), st.integers(1, 3 * MiB), st.integers(1, 40 * MiB))


TUNED = ["max_split_size_mb:21", "roundup_power2_divisions:4", "expandable_segments:True,large_segment_size_mb:12"]
VARIANTS = [*((name, "") for name in ALL), *(("torch", text) for text in TUNED)]


@pytest.mark.parametrize(("allocator", "settings"), VARIANTS)
@given(runs=st.lists(st.tuples(sizes, st.integers(1, 40)), max_size=12), room=st.integers(1, 400), split=st.booleans())
def test_packing_is_the_pool_without_its_addresses(allocator, settings, runs, room, split):
    allocators = with_pytorch(ALL, Settings.parse(settings))
    regions = [room * 5 * MiB, room * 2 * MiB] if split else [room * 7 * MiB]
    memory = DeviceMemory(regions)
    pool, costs, fits = build_pool(allocators, allocator, memory), [], True
    try:
        for size, count in runs:
            before = memory.used
            for _ in range(count):
                pool.allocate(size)
            costs.append(memory.used - before)
    except OutOfMemory:
        fits = False
    packed = pack(allocators, allocator, regions, runs)
    assert (packed.fits, packed.costs[: len(costs)]) == (fits, costs)
    if fits:
        assert packed.pool_bytes == reserved_bytes(pool)


def test_only_a_measured_profile_is_called_exact():
    assert H100.origin == "measured" and H100.exact("malloc") and not H100.exact("cupy-pool")
    published = resolve("sim:gtx690-windows").profile
    assert not published.exact("malloc") and "not checked on hardware" in published.accuracy("malloc")


def test_a_profile_cannot_have_more_free_than_it_has():
    with pytest.raises(InputError, match="free_bytes .* cannot exceed total_bytes"):
        Profile.parse(H100.stated() | {"free_bytes": H100.total_bytes + 1})


def test_a_stated_finding_replaces_an_older_one_and_silence_does_not():
    bare = {"name": "memory", "origin": "measured", "total_bytes": GiB, "free_bytes": GiB}
    old = Profile.parse(bare | {"mirrored": True, "region_bytes": [GiB // 2, GiB // 2]})
    cleared = Profile.parse(bare | {"mirrored": False, "region_bytes": []})
    merged = Profile.merged([Profile.parse(json.loads(cleared.to_json())), old])
    assert (merged.mirrored, merged.region_bytes) == (False, [])
    assert Profile.merged([Profile.parse(bare), old]) == old


def test_gaps_that_a_pool_starts_with_cost_nothing():
    assert pack(ALL, "torch", [0], [(30 * MiB, 2)], gaps=[64 * MiB]).fits
    assert pack(ALL, "torch", [GiB], [(30 * MiB, 2)], gaps=[50 * MiB]).costs == [30 * MiB]


@pytest.mark.parametrize(("allocator", "settings"), VARIANTS)
def test_under_pressure_no_blocks_overlap_and_all_memory_comes_back(allocator, settings):
    memory = DeviceMemory([300 * MiB])
    pool = build_pool(with_pytorch(ALL, Settings.parse(settings)), allocator, memory)
    trace, live, failures = random_trace(3, 3000, 450, 1600), {}, 0
    trace.sizes = [200_000 * size for size in trace.sizes]  # up to 86 MiB, and none so small that it would always fit
    for allocates, block in trace.events():
        if allocates:
            try:
                live[block] = pool.allocate(trace.sizes[block], stream=block % 2)
            except OutOfMemory:
                failures += 1
        elif block in live:
            pool.free(live.pop(block))
        extents = sorted((address, address + trace.sizes[number]) for number, address in live.items())
        assert all(end <= start for (_, end), (start, _) in pairwise(extents))
        assert sum(end - start for start, end in extents) <= reserved_bytes(pool) <= memory.used <= 300 * MiB
    for address in live.values():
        pool.free(address)
    pool.trim()
    assert failures and (memory.used, reserved_bytes(pool), memory.free) == (0, 0, [300 * MiB])


def one_after_another(*sizes, **columns):
    """Each block is freed before the next; a column has a value for each."""
    trace = Trace()
    for number, size in enumerate(sizes):
        trace.allocate(number, size, **{name: values[number] for name, values in columns.items()})
        trace.free(number)
    return trace


@pytest.mark.parametrize("allocator", ["torch", "torch-expandable", "cupy-pool"])
def test_a_cache_is_still_trimmed_after_the_first_failure(allocator):
    trace = one_after_another(*(size * GiB for size in range(70, 91)))
    played = replay(trace, ALL, allocator, H100.regions())
    assert played.failure.size == 79 * GiB
    assert played.peak_bytes == minimum_memory(trace, ALL, allocator) == 90 * GiB


def test_streams_and_private_pools_do_not_share_a_cache_and_only_a_stream_gives_it_back():
    streams = one_after_another(GiB, GiB, stream=[0, 7])
    assert (replay(streams, ALL, "torch").peak_bytes, minimum_memory(streams, ALL, "torch")) == (2 * GiB, GiB)
    assert minimum_memory(one_after_another(GiB, GiB, pool=[1, 0]), ALL, "torch") == 2 * GiB


def test_emptying_the_cache_lowers_the_peak():
    trace = one_after_another(GiB, 2 * GiB)
    assert replay(trace, ALL, "torch").peak_bytes == 3 * GiB
    trace.trims.append(2)
    assert replay(trace, ALL, "torch").peak_bytes == 2 * GiB


def test_a_full_gpu_waits_for_a_block_that_another_stream_still_uses():
    trace = Trace()
    trace.allocate("input", GiB)
    trace.free_requested[0] = len(trace)
    trace.allocate("next input", GiB)
    trace.free("input")
    assert (replay(trace, ALL, "torch").peak_bytes, minimum_memory(trace, ALL, "torch")) == (2 * GiB, GiB)


def test_a_failed_request_counts():
    trace = Trace()
    trace.allocate("kept", GiB)
    trace.fail(2 * GiB, "job.py:3")
    assert minimum_memory(trace, ALL, "malloc") == 3 * GiB
    assert runs_in(3 * GiB, trace, ALL, "malloc") and not runs_in(3 * GiB - 1, trace, ALL, "malloc")
    assert replay(trace, ALL, "malloc", [2 * GiB]).failure.where == "job.py:3"


def test_allocators_share_one_gpu_and_pinned_memory_is_not_on_it():
    trace = Trace()
    for name in "", "malloc", "async", "virtual", "pinned":
        trace.allocate(name, 400, allocator=name)
    assert list(replay(trace, ALL, "malloc").used) == [2 * MiB, 2 * MiB, 34 * MiB, 36 * MiB, 36 * MiB]


def test_the_segments_of_two_allocators_are_never_taken_for_one():
    trace = Trace()
    trace.allocate("large", 32 * MiB, allocator="malloc")
    trace.allocate("small", 400, allocator="torch-expandable")
    trace.free("large")
    moment = layout_of(trace, replay(trace, ALL, "malloc")).after(2)
    assert moment.segments.sizes.tolist() == [2 * MiB]


@pytest.mark.parametrize(
    ("settings", "sizes", "peak"),
    [
        ("", [200, 100], 200),
        ("max_split_size_mb:128", [200, 100], 300),
        ("max_split_size_mb:128", [200, 182], 200),
        ("max_split_size_mb:128", [200, 180], 380),
        ("max_split_size_mb:128,max_non_split_rounding_mb:40", [200, 180], 200),
        ("roundup_power2_divisions:4", [130], 160),
        ("roundup_power2_divisions:[64:1,128:2,>:8]", [130], 192),
        ("roundup_power2_divisions:[64:1,128:2,>:8]", [260], 288),
        ("expandable_segments:True", [90, 130], 140),
        ("expandable_segments:True,max_split_size_mb:40", [90, 30], 100),
        ("large_segment_size_mb:64", [3], 64),
        ("backend:cudaMallocAsync", [90, 130], 176),
    ],
)
def test_settings_on_a_profile_that_has_no_pytorch(settings, sizes, peak):
    trace = one_after_another(*(size * MiB for size in sizes))
    only_malloc = {"malloc": ALL["malloc"]}
    played = replay(trace, with_pytorch(only_malloc, Settings.parse(settings)), "torch")
    assert played.peak_bytes == pytest.approx(peak * MiB, abs=8)


@pytest.mark.parametrize(("by_age", "reused"), [(False, 1), (True, 0)])
def test_newer_releases_reuse_the_oldest_of_equal_segments(by_age, reused):
    trace = Trace()
    for name in "ab":
        trace.allocate(name, 64 * MiB)
    for name in "ab":
        trace.free(name)
    trace.allocate("c", 64 * MiB)
    addresses = replay(trace, with_pytorch({}, Settings(ties_by_age=by_age)), "torch").addresses
    assert addresses[2] == addresses[reused]


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ("", ""),
        ("backend:native,expandable_segments:False,roundup_power2_divisions:1", ""),
        ("backend:hipMallocAsync", "backend:cudaMallocAsync"),
        ("expandable_segments_reserve_by_class:[a:0.5,b:4G]", "expandable_segments_reserve_by_class:[a:0.5,b:4G]"),
        ("a_setting_of_2030:7,expandable_segments:True", "expandable_segments:True,a_setting_of_2030:7"),
        (" Expandable_Segments : true, ", "expandable_segments:True"),
        ('export PYTORCH_CUDA_ALLOC_CONF="max_split_size_mb:128"', "max_split_size_mb:128"),
        (
            "garbage_collection_threshold:0.6,max_split_size_mb:64",
            "max_split_size_mb:64,garbage_collection_threshold:0.6",
        ),
    ],
)
def test_settings_as_people_type_them(typed, clean):
    assert Settings.parse(typed).text == clean


def test_divisions_by_octave_survive_being_printed():
    settings = Settings.parse("roundup_power2_divisions:[4:2,16:4,>:8]")
    assert settings.roundup_power2_divisions[:7] == (2, 2, 2, 0, 4, 8, 8)
    assert Settings.parse(settings.text) == settings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("expandable_segment:True", "did you mean 'expandable_segments'"),
        ("max_split_size:128", "did you mean 'max_split_size_mb'"),
        ("expandable_segments=True", "write it like"),
        ("expandable_segments:yes", "True or False"),
        ("max_split_size_mb:8", "at least 20"),
        ("max_split_size_mb:128MB", "whole number"),
        ("roundup_power2_divisions:3", "powers of two"),
    ],
)
def test_a_setting_that_pytorch_would_reject_is_an_error(text, message):
    with pytest.raises(InputError, match=message):
        Settings.parse(text)


@given(answer=st.integers(0, 3000), guess=st.integers(0, 5000), limit=st.integers(0, 4000), step=st.integers(1, 9))
def test_the_search_finds_the_largest_multiple_and_tries_none_twice(answer, guess, limit, step):
    tried = []
    found = largest(lambda n: tried.append(n) or n <= answer, guess, limit, step)
    assert found == min(answer, limit) // step * step
    assert len(set(tried)) == len(tried) <= 26 and all(0 < n <= limit and n % step == 0 for n in tried)


def test_a_right_guess_costs_two_tries_and_a_rough_search_few():
    tried = []
    assert largest(lambda n: tried.append(n) or n <= 10**9, guess=10**9) == 10**9 and len(tried) == 2
    tried.clear()
    assert 990 <= largest(lambda n: tried.append(n) or n <= 1000, guess=950, precision=0.01) <= 1000
    assert len(tried) <= 7
    assert largest(lambda n: True, limit=1000, precision=0.01) == 1000


@pytest.mark.parametrize("allocator", ALL)
def test_stranded_bytes_are_what_a_trim_does_not_give_back(allocator):
    trace = random_trace(5, 1500, 40 * MiB, GiB)
    played = replay(trace, ALL, allocator)
    moment = layout_of(trace, played).after(len(trace) - 1)
    requested, stranded = moment.blocks.sizes.sum(), moment.stranded_by_block()
    assert requested == sum(trace.sizes[block] for block in trace.unfreed.values())
    assert stranded.min() >= 0

    reserved = end_so_far = 0
    for start, end in zip(moment.segments.starts, moment.segments.ends, strict=True):  # which may overlap
        reserved += max(0, end - max(start, end_so_far))
        end_so_far = max(end, end_so_far)
    assert reserved == played.used[-1]

    trace.trims.append(len(trace))
    trace.allocate("nothing", 0)
    assert replay(trace, ALL, allocator).used[-1] == requested + stranded.sum()
