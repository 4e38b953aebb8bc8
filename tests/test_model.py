import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import DATA, H100

from gpumemlab.devices.targets import resolve
from gpumemlab.model.errors import InputError, OutOfMemory
from gpumemlab.model.packing import pack
from gpumemlab.model.pool import UNLIMITED, Card, build_pool
from gpumemlab.model.replay import replay
from gpumemlab.model.sizes import MiB, exact_size, parse_size
from gpumemlab.store.traces import read_trace

RECORDINGS = sorted(path for path in (DATA / "traces").glob("*.csv") if path.stem != "rmm-log")


def rows(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: path.stem)
def test_replay_matches_a_real_gpu(path):
    allocator = next(name for name in H100.allocators if path.stem.startswith(name))
    real = [int(row["used"]) for row in rows(path)]
    ours = list(replay(read_trace(path), H100.allocators, allocator).used)
    if allocator in ("malloc", "async", "torch"):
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


sizes = st.one_of(st.integers(1, 5000), st.integers(1, 3 * MiB), st.integers(1, 40 * MiB))


@pytest.mark.parametrize("allocator", H100.allocators)
@given(runs=st.lists(st.tuples(sizes, st.integers(1, 40)), max_size=12), room=st.integers(1, 400), split=st.booleans())
def test_packing_is_the_pool_without_its_addresses(allocator, runs, room, split):
    allocators = H100.allocators
    regions = [room * 5 * MiB, room * 2 * MiB] if split and allocator != "async" else [room * 7 * MiB]
    pool, costs, fits = build_pool(allocators, allocator, card := Card(regions)), [], True
    try:
        for size, count in runs:
            before = card.used
            for _ in range(count):
                pool.allocate(size)
            costs.append(card.used - before)
    except OutOfMemory:
        fits = False
    packed = pack(allocators, allocator, regions, runs)
    assert (packed.fits, packed.costs[: len(costs)]) == (fits, costs)


@pytest.mark.parametrize(
    ("text", "size"),
    [("1.5 GiB", 3 << 29), ("6.2 GB", 6_200_000_000), ("4.1gb", 4_100_000_000), ("3,686,400", 3_686_400), (1e6, 10**6)],
)
def test_sizes_as_people_type_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize(
    "text", ["1,5 GiB", "1,500 MiB", "-1", "1.5", "", "big", "1e99", True, None, "9" * 5000, "8 G"]
)
def test_a_doubtful_size_is_refused(text):
    with pytest.raises(InputError):
        parse_size(text)


@given(st.integers(0, 1 << 40) | st.sampled_from([MiB, MiB + 1, 1025]))
def test_an_exact_size_loses_no_byte(size):
    assert sum(map(parse_size, exact_size(size).split(" + "))) == size


def test_only_a_measured_profile_is_called_exact():
    assert H100.origin == "measured" and H100.exact("malloc") and not H100.exact("cupy-pool")
    published = resolve("sim:gtx690-windows").profile
    assert not published.exact("malloc") and "not checked on hardware" in published.accuracy("malloc")
