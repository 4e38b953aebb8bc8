import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import H100, measure

from gpumemlab.devices.simulator import Simulator
from gpumemlab.model.errors import Skipped
from gpumemlab.model.profile import Profile, Rules
from gpumemlab.model.sizes import GiB, KiB, MiB


def without_checks(allocators):
    return {name: rules.model_copy(update={"check": None}) for name, rules in allocators.items()}


def test_the_sweep_finds_every_h100_allocator():
    found = measure("allocation-sweep")
    assert found.findings["malloc"] == {"granule_bytes": 512, "page_bytes": 2 * MiB}
    assert found.findings["async"]["page_bytes"] == 32 * MiB
    assert without_checks(found.profile["allocators"]) == without_checks(H100.allocators)
    costs = {row["size_bytes"]: row["cost_bytes"] for row in found.tables["sweep"] if row["allocator"] == "malloc"}
    assert (costs[400], costs[MiB + 1], costs[2 * MiB + 1]) == (512, 2 * MiB, 4 * MiB)


def test_windows_charges_64_kib_for_a_small_managed_block():
    found = measure("allocation-sweep", "sim:rtx2070-windows", sizes=400, allocators="managed, async")
    assert found.tables["sweep"][0]["cost_bytes"] == found.findings["managed"]["granule_bytes"] == 65_536
    assert "no figures for async" in found.skipped["async"] and "async" not in found.findings


def test_the_classic_loop_strands_a_region():
    found = measure("decreasing-block", "sim:gtx690-windows")
    assert found.findings["largest_block_bytes"] == 1_341_915_136
    left = {(row["strategy"], row["start_bytes"]): row["stranded_bytes"] for row in found.tables["outcome"]}
    assert left["classic", 800 * MiB] > 10**9 and left["fill", 800 * MiB] < 2 * MiB


@st.composite
def profiles(draw):
    page = 1 << draw(st.integers(16, 23))
    granule = 1 << draw(st.integers(4, min(17, page.bit_length() - 1)))
    regions = sorted((page * n for n in draw(st.lists(st.integers(100, 40_000), min_size=1, max_size=3))), reverse=True)
    withheld = draw(st.integers(0, 9 * page))
    rules = Rules(granule_bytes=granule, page_bytes=page)
    free = sum(regions) + withheld
    return Profile(
        name="drawn", origin="simulated", total_bytes=free + GiB, free_bytes=free, withheld_bytes=withheld,
        region_bytes=regions if len(regions) > 1 else [], allocators={"malloc": rules},
    )  # fmt: skip


@given(profiles(), st.integers(1, 4 * GiB))
def test_the_experiments_recover_rules_that_they_never_see(profile, start):
    found = measure("decreasing-block", profile, starts=[start])
    seen = found.whole_profile
    assert without_checks(seen.allocators) == profile.allocators
    assert (seen.withheld_bytes, seen.region_bytes) == (profile.withheld_bytes, profile.region_bytes)
    assert max(row["tries"] for row in found.tables["regions"]) <= 45
    filled = found.tables["outcome"][-1]
    assert filled["strategy"] == "fill" and filled["allocated_bytes"] == profile.free_bytes - profile.withheld_bytes


@pytest.mark.parametrize(
    ("threads", "size", "failed", "least"),
    [(8, 3_686_400, 6, 30_736_384), (262_144, 16, 171_474, 24_313_856), (8, KiB, 0, 4 * MiB), (4, MiB, 0, 4_915_200)],
)
def test_the_least_heap_is_proved(threads, size, failed, least):
    found = measure("device-heap", threads=threads, block_size=size)
    assert found.findings == {"failed_at_default": failed, "least_heap_bytes": least} and found.calls <= 4
    tried = {row["heap_bytes"]: row["failed_threads"] for row in found.tables["limits"]}
    assert tried[least] == 0 and (least == 4 * MiB or tried[least - 64 * KiB]) and str(least) in found.code
    assert found.profile["heap"] == H100.heap


def test_a_heap_of_another_shape_is_searched():
    class Plain(Simulator):
        def heap_allocate(self, count, size, in_order=False):
            return [1 + n * (size + 40) for n in range(min(count, (self.limit("heap") - MiB) // (size + 40)))]

    found = measure("device-heap", make=Plain, threads=100, block_size=MiB)
    assert found.findings["least_heap_bytes"] == 101 * MiB + 64 * KiB and "heap" not in found.profile


def test_small_blocks_pin_their_pages_and_whole_pages_come_back():
    found = measure("fragmentation")
    assert found.findings["malloc"] == {"freed_bytes": 32 * MiB, "returned_bytes": 0, "largest_block_bytes": 64 * KiB}
    whole = measure("fragmentation", block_size="2 MiB", allocators="malloc").findings["malloc"]
    assert whole["returned_bytes"] == whole["freed_bytes"] > 0
    assert "starts clean" in " ".join(found.summary)


class Leaky(Simulator):
    """Loses a page for good, once."""

    leaked = False

    def allocate(self, allocator, size):
        if size == 64 * KiB and len(self._pool(allocator).blocks) > 500 and not self.leaked:
            self.leaked = self._card.take(2 * MiB) == 0
        return super().allocate(allocator, size)


def test_damage_would_be_reported():
    assert "leaves damage" in " ".join(measure("fragmentation", make=Leaky, allocators="malloc").summary)


def test_the_waterfall_adds_up():
    found = measure("launch-cost", stack="64 KiB")
    parts = {row["part"]: row["size_bytes"] for row in found.tables["waterfall"]}
    assert sum(parts.values()) == H100.total_bytes + H100.driver_reserve_bytes
    assert (found.findings["stack_threads"], found.findings["context_bytes"]) == (270_336, H100.context_bytes)
    assert parts["FFT of 16 × 1,000,003"] == 518_400_000 and 0 <= parts["unexplained"] < 4 * MiB


@pytest.mark.parametrize(
    ("device", "independent"), [("sim:gtx690-sli", False), ("sim:gtx690-windows", True), ("sim:h100", None)]
)
def test_mirroring(device, independent):
    found = measure("multi-gpu", device)
    assert found.findings["independent"] is independent
    assert ("Disable multi-GPU mode" in " ".join(found.advice)) == (independent is False)


def test_planning_wins_the_race():
    findings = measure("buffer-sizing").findings
    assert findings["plan"]["failed_attempts"] == 0 and findings["plan"]["share_used"] > 0.999
    assert findings["add-up"]["share_used"] < findings["halve"]["share_used"] < findings["shrink"]["share_used"] < 0.999


def neighbour(seed, chance):
    draw = random.Random(seed)

    class Shared(Simulator):
        busy, held = "another process uses it", 0

        def free_memory(self, allocator="malloc"):
            if draw.random() < chance:
                self.held = 0 if self.held else draw.choice([2 * MiB, 64 * MiB])
            return super().free_memory(allocator) - self.held

    return Shared


@pytest.mark.parametrize("chance", [0.5, 0.02, 0.002, 0.0002, 0.00002])
def test_a_neighbour_never_causes_a_wrong_figure(chance):
    values = {"allocators": "malloc", "sizes": "400, 5000, 1 MiB, 3 MiB", "small_count": 100}
    truth, answers = measure("allocation-sweep", **values), 0
    for seed in range(12):
        try:
            found = measure("allocation-sweep", make=neighbour(seed, chance), **values)
        except Skipped as reason:
            assert "disturbed" in str(reason)
            continue
        answers += 1
        assert found.findings == truth.findings
        assert all(rows == truth.tables[name] for name, rows in found.tables.items())
    assert answers or chance > 0.0002


def test_a_page_that_the_context_left_half_full_misleads_nothing():
    def used(profile):
        (device := Simulator(profile)).allocate("malloc", 700_000)
        return device

    values = {"allocators": "malloc", "sizes": "400, 1 MiB"}
    assert measure("allocation-sweep", make=used, **values).tables == measure("allocation-sweep", **values).tables
