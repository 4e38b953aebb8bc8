import inspect
import random
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st
from measured import Slabs, measure, wrapping
from support import H100, script

import gpumemlab
from gpumemlab.device.backends.simulator import Simulator
from gpumemlab.experiments import NAMES, find
from gpumemlab.experiments.definition import Parameters
from gpumemlab.model.errors import InputError, RunError, Skipped
from gpumemlab.model.profile import Profile, Rules
from gpumemlab.model.pytorch import with_pytorch
from gpumemlab.model.sizes import GiB, KiB, MiB


def without_checks(allocators):
    return {name: rules.model_copy(update={"check": None}) for name, rules in allocators.items()}


@pytest.mark.parametrize("name", NAMES)
def test_a_public_function_follows_its_model(name):
    experiment, function = find(name), getattr(gpumemlab, name.replace("-", "_"))
    keywords = inspect.signature(function).parameters.values()
    defaults = {keyword.name: keyword.default for keyword in keywords if keyword.kind is keyword.KEYWORD_ONLY}
    assert defaults.pop("out") is None and function.__name__ == name.replace("-", "_")
    assert set(defaults) == set(experiment.parameters.model_fields)
    assert experiment.parse(defaults) == experiment.parse({})
    assert function.__doc__.startswith(experiment.question)
    assert all(f"`{keyword}`" in function.__doc__ for keyword in set(defaults) - {*Parameters.model_fields, "seed"})
    for keyword in defaults.keys() - {"label"}:  # each one reaches the model
        with pytest.raises(InputError, match=keyword):
            function("sim:h100", **{keyword: "nonsense"})
    with pytest.raises(InputError, match="did you mean 'timeout'"):
        function("sim:h100", timeuot=1)


def test_a_worker_loads_no_plotting_library():
    code = "import sys; from gpumemlab.experiments import NAMES, find; [find(name) for name in NAMES]; print(sorted({'matplotlib', 'pandas'} & set(sys.modules)))"
    assert script(code) == "[]\n"


def test_sizes_may_come_from_a_generator():
    result = gpumemlab.allocation_sweep("sim:h100", allocators="malloc", sizes=(n * MiB for n in (1, 3)))
    assert list(result.tables["sweep"].cost_bytes) == [MiB, 4 * MiB]


def test_counts_are_read_as_people_type_them():
    assert find("device-heap").parse({"threads": "262,144"}).threads == 262_144
    assert find("allocation-sweep").parse({"small_count": "1e3"}).small_count == 1000
    assert find("launch-cost").parse({"fft_lengths": "1,048,576"}).fft_lengths == [1_048_576]


def test_the_sweep_finds_every_h100_allocator():
    found = measure("allocation-sweep")
    assert found.findings["malloc"] == {"granule_bytes": 512, "page_bytes": 2 * MiB, "small_cost_bytes": 512}
    assert found.summary[0].count("512 B with malloc") == 1
    assert found.findings["async"]["page_bytes"] == 32 * MiB
    assert without_checks(found.profile["allocators"]) == without_checks(H100.allocators)
    costs = {row["size_bytes"]: row["cost_bytes"] for row in found.tables["sweep"] if row["allocator"] == "malloc"}
    assert (costs[400], costs[MiB + 1], costs[2 * MiB + 1]) == (512, 2 * MiB, 4 * MiB)


def test_expandable_segments_are_measured_beside_ordinary_ones():
    profile = H100.model_copy(
        update={"allocators": H100.allocators | {"torch-expandable": with_pytorch({})["torch-expandable"]}}
    )
    found = measure("allocation-sweep", profile, allocators="torch, torch-expandable", sizes="8 MiB")
    assert [row["cost_bytes"] for row in found.tables["sweep"]] == [10 * MiB, 8 * MiB] and found.calls == 2
    found = measure("fragmentation", profile, allocators="torch, torch-expandable", block_size="30 MiB")
    assert list(found.findings) == ["torch", "torch-expandable"] and found.calls == 3


def test_windows_charges_64_kib_for_a_small_managed_block():
    found = measure("allocation-sweep", "sim:rtx2070-windows", sizes=400, allocators="managed, async")
    assert found.tables["sweep"][0]["cost_bytes"] == found.findings["managed"]["granule_bytes"] == 65_536
    assert "no figures for async" in found.skipped["async"] and "async" not in found.findings


def test_the_small_request_is_priced_whatever_the_sizes():
    found = measure("allocation-sweep", "sim:rtx2070-windows", sizes="1 MiB")
    assert found.summary[0].endswith("costs 512 B with malloc; 64 KiB with managed.")
    assert {row["size_bytes"] for row in found.tables["sweep"]} == {MiB}


def costs_of(found, allocator):
    return {row["size_bytes"]: row["cost_bytes"] for row in found.rows("sweep") if row["allocator"] == allocator}


def test_an_allocator_of_your_own_is_swept_under_its_name(tmp_path):
    sizes = [1, 400, 600_000, 3 * MiB]
    result = gpumemlab.allocation_sweep("sim:h100", allocators=[Slabs, "malloc"], sizes=sizes, out=tmp_path)
    assert result.findings["slabs"] == {"granule_bytes": 16, "page_bytes": 2 * MiB, "small_cost_bytes": 400}
    costs = result.tables["sweep"].set_index(["allocator", "size_bytes"]).cost_bytes
    assert list(costs["slabs"]) == [16, 400, round(2 * MiB / 3), 4 * MiB] and costs["malloc", 400] == 512
    assert list(result.tables["flat"].many_bytes) == [4 * MiB, 6 * MiB]
    stored = gpumemlab.open_result(result.path)
    assert stored.record.parameters["allocators"] == ["slabs", "malloc"] and list(stored.record.profile.allocators) == [
        "malloc"
    ]
    assert "400 B with slabs" in stored.plot("waste").alt


@pytest.mark.parametrize("inner", ["malloc", "async", "cupy-pool", "torch"])
def test_a_class_that_only_forwards_costs_what_its_allocator_does(inner):
    found = measure(
        "allocation-sweep", allocators=[inner, wrapping(inner)], sizes="5000, 700 KiB, 3 MiB, 20 MiB, 40 MiB"
    )
    assert costs_of(found, "wrapper") == pytest.approx(costs_of(found, inner), rel=0.001)


def test_a_pool_that_starts_empty_and_doubles_is_measured_once_it_has_grown():
    class Doubling(gpumemlab.Allocator):
        total = left = 0

        def allocate(self, size):
            size = (size + 255) // 256 * 256
            if size > self.left:
                self.chunk = self.gpu.allocate(max(size, self.total))
                self.left, self.total = self.chunk.size, self.total + self.chunk.size
            self.left -= size
            return self.chunk.address + self.chunk.size - self.left - size

        def free(self, address):
            pass

    costs = costs_of(measure("allocation-sweep", allocators=Doubling, sizes="1, 700, 3 MiB"), "doubling")
    assert (costs[1], costs[3 * MiB]) == (256, 3 * MiB) and costs[700] == pytest.approx(768, rel=0.02)


def test_padding_in_your_allocator_is_counted():
    found = measure("allocation-sweep", allocators=wrapping("malloc", padding=256), sizes="400, 1 MiB")
    assert costs_of(found, "wrapper") == {400: KiB, MiB: 2 * MiB}


def test_an_allocator_of_your_own_fragments_under_its_name():
    result = gpumemlab.fragmentation("sim:h100", allocators=[Slabs, "malloc"])
    assert result.findings["slabs"] == result.findings["malloc"] | {"largest_block_bytes": 0}  # it reuses no hole
    assert len(result.tables["outcome"]) == 8 and result.plot().png()


def test_the_search_for_the_largest_block_does_not_use_up_a_flat_buffer():
    class Flat(gpumemlab.Allocator):
        def __init__(self):
            self.buffer, self.offset = self.gpu.allocate("256 MiB"), 0

        def allocate(self, size):
            if self.offset + size > self.buffer.size:
                raise gpumemlab.OutOfMemory(size)
            self.offset += size
            return self.buffer.address + self.offset - size

        def free(self, address):
            pass

    found = measure("fragmentation", allocators=Flat, patterns="every-other", arena="4 MiB")
    assert found.findings["flat"]["largest_block_bytes"] == 252 * MiB


def test_a_loop_that_allocates_nothing_has_no_descent():
    result = gpumemlab.decreasing_block("sim:h100", loops=lambda gpu, start: None)
    assert list(result.bundle().record.plots) == ["stranded"]


def test_no_strategy_is_best_where_nothing_fits():
    with pytest.raises(Skipped, match="one item"):
        measure("buffer-sizing", item_sizes="1 TiB")


def test_an_allocator_that_never_frees_is_named():
    found = measure("fragmentation", allocators=["malloc", wrapping("malloc", frees=False)])
    assert len(found.rows("outcome")) == 8 and not found.skipped
    assert any("wrapper" in sentence and "lost" in sentence for sentence in found.summary)


def test_the_error_of_your_allocator_is_raised_but_not_published(tmp_path):
    class Broken(gpumemlab.Allocator):
        def allocate(self, size):
            raise KeyError("a secret")

        def free(self, address):
            pass

    with pytest.raises(RunError, match="(?s)a secret.*in allocate"):
        gpumemlab.allocation_sweep("sim:h100", allocators=Broken, out=tmp_path)
    assert "secret" not in gpumemlab.open_result(*tmp_path.iterdir()).record.public_reason


def test_the_first_sentence_is_the_answer():
    assert "30,736,384 B" in measure("device-heap").summary[0]
    best = measure("buffer-sizing").summary[0]
    assert "plan" in best and "99.9%" in best and "add-up" not in best
    assert "84,462,796,800 B" in measure("decreasing-block").summary[0]
    assert measure("multi-gpu").summary[0].startswith("Cannot tell")
    assert measure("device-heap", threads=100, block_size=GiB, block_sizes=MiB).summary[0].startswith("Cannot tell")


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("allocation-sweep", {"allocators": "malloc", "sizes": "1 MiB, 4 MiB", "small_size": 512}),
        ("fragmentation", {"allocators": "malloc", "patterns": "whole-pages"}),
        ("multi-gpu", {"profile": "sim:gtx690-windows"}),
    ],
)
def test_no_advice_where_nothing_is_wrong(name, values):
    found = measure(name, **values)
    assert not found.advice and not found.code


def test_only_an_fft_with_a_large_workspace_should_be_padded():
    (advice,) = (sentence for sentence in measure("launch-cost").advice if "FFT" in sentence)
    assert "1,000,003" in advice


def test_a_simulated_gpu_has_no_nan():
    assert "nan" not in gpumemlab.multi_gpu("sim:gtx690-sli").show("devices").lower()


def test_the_classic_loop_strands_a_region():
    found = measure("decreasing-block", "sim:gtx690-windows")
    assert found.findings["largest_block_bytes"] == 1_341_915_136
    left = {(row["strategy"], row["start_bytes"]): row["stranded_bytes"] for row in found.tables["outcome"]}
    assert left["classic", 800 * MiB] > 10**9 and left["fill", 800 * MiB] < 2 * MiB


def test_the_text_and_both_plots_give_what_a_loop_leaves():
    result = gpumemlab.decreasing_block("sim:h100")
    for words in repr(result), result.plot("descent").alt, result.plot("stranded").alt:
        assert "up to 4.19 MiB" in words and "5.31" not in words


def test_a_loop_has_the_whole_handle():
    def largest_first(gpu, start):
        assert isinstance(gpu, gpumemlab.GPU)
        gpu.allocate(gpu.largest_block(), "cupy-pool")

    found = measure("decreasing-block", loops=[largest_first, "fill"], starts=GiB)
    assert [row["stranded_bytes"] for row in found.rows("outcome")] == [H100.withheld_bytes] * 2


def test_a_loop_of_your_own_reaches_the_worker():
    spared = 3 * GiB

    def gigabytes(gpu, start):
        blocks = []
        while gpu.free_memory() > GiB + 4 * MiB:
            blocks.append(gpu.allocate("1 GiB"))
        gpu.free(blocks[: spared // blocks[0].size])

    def until_refused(gpu, start):
        while True:
            gpu.allocate(start)

    result = gpumemlab.decreasing_block("sim:h100", starts="10 GiB", loops=[gigabytes, until_refused, "Fill"])
    outcome = result.tables["outcome"].set_index("strategy")
    assert outcome.allocated_bytes["gigabytes"] == 75 * GiB and outcome.allocated_bytes["until_refused"] == 70 * GiB
    assert outcome.stranded_bytes["gigabytes"] == H100.free_bytes - 75 * GiB
    assert result.record.parameters["loops"] == ["gigabytes", "until_refused", "fill"]
    assert "until_refused" in result.plot().alt


def test_a_bad_loop_gets_a_sentence():
    lock = threading.Lock()
    with pytest.raises(InputError, match="lock"):
        gpumemlab.decreasing_block("sim:h100", loops=lambda gpu, start: lock)
    with pytest.raises(InputError, match="same name"):
        measure("decreasing-block", loops=[lambda gpu, start: 1, lambda gpu, start: 2])
    with pytest.raises(RunError, match="ZeroDivisionError"):
        gpumemlab.decreasing_block("sim:h100", loops=lambda gpu, start: 1 / 0)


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
    found = measure("decreasing-block", profile, starts=[start], loops="fill")
    seen = found.whole_profile
    assert without_checks(seen.allocators) == profile.allocators
    assert (seen.withheld_bytes, seen.region_bytes) == (profile.withheld_bytes, profile.region_bytes)
    assert max(row["tries"] for row in found.tables["regions"]) <= 100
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
        def heap_allocate(self, count, size, in_order):
            return [1 + n * (size + 40) for n in range(min(count, (self.limit("heap") - MiB) // (size + 40)))]

    found = measure("device-heap", make=Plain, threads=100, block_size=MiB)
    assert found.findings["least_heap_bytes"] == 101 * MiB + 64 * KiB and not found.whole_profile.heap


def test_small_blocks_keep_their_pages_and_whole_pages_come_back():
    found = measure("fragmentation")
    assert found.findings["malloc"] == {
        "freed_bytes": 32 * MiB,
        "returned_bytes": 0,
        "stranded_bytes": 32 * MiB,
        "largest_block_bytes": 64 * KiB,
    }
    assert found.tables["exit"] == [{"held_bytes": 64 * MiB, "lost_bytes": 0}]
    whole = measure("fragmentation", block_size="2 MiB", allocators="malloc").findings["malloc"]
    assert whole["returned_bytes"] == whole["freed_bytes"] > 0
    assert "starts clean" in " ".join(found.summary)


def test_stranded_is_the_same_in_the_findings_the_text_and_the_page_map():
    result = gpumemlab.fragmentation("sim:h100", block_size="256 KiB", patterns="pinning", allocators="malloc")
    assert "16.93 MiB stranded" in repr(result) and "16.93 MiB" in result.plot("page-map").alt
    blocks = result.tables["blocks"]
    live = blocks[blocks.died == blocks.died.max()]
    pages = (live.offset_bytes // (2 * MiB)).nunique()
    assert result.findings["malloc"]["stranded_bytes"] == pages * 2 * MiB - live.size_bytes.sum()


@pytest.mark.parametrize("block_size", [400, "256 KiB", "1 MiB + 1 B", "3 MiB"])
def test_no_more_returns_than_was_freed(block_size):
    outcomes = measure("fragmentation", block_size=block_size, arena=100_000).tables["outcome"]
    assert len(outcomes) == 4 * len(H100.allocators)
    assert all(0 <= row["returned_bytes"] <= row["freed_bytes"] and row["stranded_bytes"] >= 0 for row in outcomes)


def test_a_pattern_of_your_own():
    def thirds(gpu):
        blocks = [gpu.allocate("1 MiB") for _ in range(6)]
        assert blocks[0].size == MiB  # as on the handle
        gpu.free(blocks[:3])

    found = measure("fragmentation", patterns=[thirds, "churn"], allocators="malloc")
    findings = found.findings["malloc"]
    assert [findings[f"{name}_bytes"] for name in ("freed", "returned", "stranded")] == [3 * MiB, 2 * MiB, MiB]
    assert [row["pattern"] for row in found.tables["outcome"]] == ["thirds", "churn"]


def for_ever(gpu):
    while True:
        gpu.allocate(1)


@pytest.mark.parametrize(
    ("pattern", "error", "message"),
    [
        (lambda gpu: None, InputError, "allocates nothing"),
        (lambda gpu: gpu.free([gpu.allocate(1)] * 2), InputError, "listed twice"),
        (lambda gpu: gpu.free(0), InputError, "the blocks that allocate gave"),
        (lambda gpu: gpu.allocate(0), InputError, "at least 1 byte"),
        (lambda gpu: gpu.allocate("1 TiB"), Skipped, "out of memory"),
        (for_ever, Skipped, "100,000 allocations"),
    ],
)
def test_a_bad_pattern_gets_a_sentence(pattern, error, message):
    with pytest.raises(error, match=message):
        measure("fragmentation", patterns=pattern, allocators="malloc")


def test_every_allocator_gets_the_same_random_pattern():
    def unseeded(gpu):
        gpu.free([gpu.allocate(random.randint(1, MiB)) for _ in range(9)][::2])

    assert len({row["freed_bytes"] for row in measure("fragmentation", patterns=unseeded).rows("outcome")}) == 1


def losing_a_page(size, request):
    class Leaky(Simulator):
        """Loses 2 MiB for good, at one of the requests that pass `size`."""

        requests = 0

        def before_taking(self, asked):
            self.requests += size(asked)
            if self.requests == request and size(asked):
                self._charge(2 * MiB)

    return Leaky


def test_damage_would_be_reported():
    found = measure("fragmentation", make=losing_a_page(lambda size: size == 64 * KiB, 500), allocators="malloc")
    assert found.rows("outcome")[0]["left_after_free_bytes"] == 2 * MiB and "2 MiB is still lost" in str(found.summary)


def test_options_are_kept_apart_from_what_every_process_pays():
    found = measure("launch-cost", stack="64 KiB")
    assert {row["part"]: row["size_bytes"] for row in found.tables["waterfall"]} == {
        "driver reserve": 503_316_480,
        "context": 552_402_944,
        "first kernel": 0,
        "withheld": 2_293_760,
        "unexplained": 0,
        "allocatable": 84_462_796_800,
    }
    assert (found.findings["stack_threads"], found.findings["every_process_bytes"]) == (270_336, 552_402_944)
    assert found.findings["allocatable_bytes"] == measure("decreasing-block").findings["largest_block_bytes"]
    options = {row["part"]: row["size_bytes"] for row in found.tables["options"]}
    assert options["FFT of 16 × 1,000,003"] == 518_400_000 and options["heap of 8 MiB"] == 10 * MiB
    assert options["stack of 64 KiB a thread"] == 63 * KiB * 270_336
    assert "would save 112 MiB" in " ".join(measure("launch-cost", stack=16, fft_lengths=[]).summary)
    assert measure("launch-cost").summary[0] == found.summary[0]


@pytest.mark.parametrize(
    ("name", "device", "values"),
    [
        ("launch-cost", "sim:rtx2070-windows", {}),
        ("device-heap", "sim:h100", {"threads": 100, "block_size": "1 GiB", "block_sizes": "1 MiB"}),
        ("allocation-sweep", "sim:gtx690-windows", {"sizes": "3 GiB"}),
        ("decreasing-block", "sim:h100", {"starts": 1, "loops": "classic"}),
    ],
)
def test_a_run_without_its_main_step_is_partial(name, device, values):
    result = getattr(gpumemlab, name.replace("-", "_"))(device, **values)
    assert result.status == "partial" and result.reason in repr(result) and result.record.skipped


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


def test_a_race_that_does_harm_says_so():
    assert "no damage" in " ".join(measure("buffer-sizing").summary)
    found = measure("buffer-sizing", make=losing_a_page(lambda size: size == H100.total_bytes // 12_300 * 4096, 1))
    assert "2,097,152 B" in " ".join(found.summary)
    assert {row["largest_block_lost_bytes"] for row in found.tables["race"]} == {2 * MiB}


def neighbour(seed, chance):
    draw = random.Random(seed)

    class Shared(Simulator):
        busy, held = "another process uses it", 0

        def free_memory(self, host=False):
            if draw.random() < chance:
                self.held = 0 if self.held else draw.choice([2 * MiB, 64 * MiB])
            return super().free_memory(host) - self.held

    return Shared


@pytest.mark.parametrize("chance", [0.001, 0.0002, 0.00002])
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
    assert answers


@pytest.mark.parametrize("chance", [0.5, 0.1])
def test_a_restless_neighbour_stops_the_measurement(chance):
    for seed in range(12):
        with pytest.raises(Skipped, match="disturbed"):
            measure("allocation-sweep", make=neighbour(seed, chance), allocators="malloc", sizes=400)


def test_a_page_that_the_context_left_half_full_misleads_nothing():
    def used(profile):
        gpumemlab.GPU(backend := Simulator(profile)).allocate(700_000)
        return backend

    values = {"allocators": "malloc", "sizes": "400, 1 MiB"}
    assert measure("allocation-sweep", make=used, **values).tables == measure("allocation-sweep", **values).tables
