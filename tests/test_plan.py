import pytest
from hypothesis import given
from hypothesis import strategies as st
from pretend import Process
from support import DATA, H100, cli

import gpumemlab
from gpumemlab import InputError
from gpumemlab.device.backends.simulator import Simulator
from gpumemlab.device.devices import resolve
from gpumemlab.device.handle import GPU
from gpumemlab.experiments.plan.allocate import allocates
from gpumemlab.experiments.plan.memory import Memory
from gpumemlab.experiments.plan.plan_file import Demand
from gpumemlab.experiments.plan.planning import solve
from gpumemlab.model.sizes import GiB, MiB

WORK = {"name": "work", "size_per_item": "4 KiB", "count": 3}


def plan(*buffers, device="sim:h100", **options):
    return gpumemlab.plan({"buffers": list(buffers)}, device, **options)


@pytest.mark.parametrize(("name", "n"), [("experts", 3835), ("data-and-work", 6_362_624)])
def test_the_answers_of_a_real_gpu(name, n):
    done = cli("plan", DATA / f"plans/{name}.yml", "--device", "sim:h100", "--verify", "--json")
    assert (done.returncode, done.json["n"], done.json["verified"]) == (0, n, True)
    assert done.json["proof"] == {"allocates": True, "next_allocates": False, "as_predicted": True}


def test_the_text_leads_with_the_verdict_and_then_has_the_proof():
    made = plan({"size_per_item": GiB}, reserve=0)
    assert "verified" not in made.to_dict()
    made.verify()
    verdict, proof = repr(made).splitlines()[:2]
    assert verdict.startswith("n = 78 fits") and "678 MiB" in verdict and proof.startswith("Verified on the simulator")


def test_gpu_memory_is_the_total_that_nvidia_smi_shows(tmp_path):
    (path := tmp_path / "plan.yml").write_text("reserve: 0\nbuffers: [{size_per_item: 2 MiB}]")
    done = cli("plan", path, "--gpu-memory", "24GiB", "--verify", "--json")
    overhead = H100.driver_reserve_bytes + H100.context_bytes + H100.withheld_bytes
    assert (done.returncode, done.json["overhead_bytes"], done.json["verified"]) == (0, overhead, True)
    assert done.json["n"] == (24 * GiB - overhead) // (2 * MiB)
    whole = H100.total_bytes + H100.driver_reserve_bytes
    assert plan(WORK, gpu_memory=whole).n == plan(WORK).n
    assert plan(WORK, gpu_memory="100 MiB").n == 0
    with pytest.raises(InputError, match="unit"):
        plan(WORK, gpu_memory="24564")


def test_millions_of_allocations_are_not_tried():
    with pytest.raises(InputError, match="164,442,112 separate allocations"):
        plan({"size": 400, "count_per_item": 1}).verify()


buffers = st.one_of(
    st.fixed_dictionaries({"size": st.integers(1, 50 * MiB), "count": st.integers(1, 5)}),
    st.fixed_dictionaries({"size_per_item": st.integers(1, MiB), "alignment": st.sampled_from([1, 4096, 4 * MiB])}),
    st.fixed_dictionaries({"size": st.integers(20 * MiB, 90 * MiB), "count_per_item": st.integers(1, 3)}),
)


@given(
    st.lists(buffers, max_size=5),
    st.sampled_from(
        [("sim:gtx690-windows", "malloc"), *(("sim:h100", name) for name in H100.allocators if name != "pinned")]
    ),
    st.sampled_from([1, 1, 7]),
)
def test_n_allocates_and_the_next_does_not(listed, place, step):
    made = plan(*listed, WORK, device=place[0], allocator=place[1], reserve=0, multiple_of=step)
    assert made.n % step == 0
    for n, fits in (made.shown_n, made.fits), (made.n + step, False):
        assert allocates(GPU(Simulator(made.profile)), made.allocator, {}, made.pricing.requests(n)) == fits


def test_the_heap_the_stack_and_the_reserve_count():
    made = plan(WORK, heap="32 MiB", stack="8 KiB", reserve=0)
    assert made.verify()["as_predicted"] and made.buffers[1]["cost_bytes"] == 7 * 1024 * 270_336
    assert 256 * MiB <= plan(WORK).left_bytes < 264 * MiB


def test_an_fft_workspace_that_grows_with_n():
    demand = Demand({"buffers": [WORK], "reserve": 0, "fft": [{"length": 1000, "batch_per_item": 2}]}, {})
    memory = Memory(resolve("sim:h100"), H100, demand.spec)
    pricing, n = solve(demand, memory, lambda length, batch: 8 * length * batch + 1000)
    assert n == pytest.approx(H100.free_bytes / (3 * 4096 + 16_000), rel=0.011)
    assert pricing.fits(n) and pricing.requests(n)[-1].size == 16_000 * n + 1000


def test_a_function_gives_what_the_file_does():
    made = gpumemlab.plan(
        lambda n: {"data": "6.2 GB", **{f"w{i}": 4096 * n for i in range(3)}, "index": 12.0 * n}, "sim:h100", reserve=0
    )
    assert made.n == 6_362_624 and list(made.table.name)[:2] == ["data", "w0"]


def test_a_flat_allocation_with_aligned_offsets():
    made = plan(
        {"name": "a", "size": 100, "host_copy": True},
        {"name": "b", "size": MiB + 1, "count_per_item": 1, "alignment": 4096},
    )
    assert made.flat["n"] > 1.9 * made.n and made.host_bytes == 100
    assert made.flat["offsets"][1] == {"name": "b", "offset_bytes": 4096, "stride_bytes": MiB + 4096}


def test_a_plan_without_n_says_whether_it_fits(tmp_path):
    assert (made := plan({"size": GiB})).fits and made.n is None
    (path := tmp_path / "plan.yml").write_text("Reserve: 0\nbuffers:\n- {Name: big, size: 100 GiB, size-per-item: 1}\n")
    done = cli("plan", path, "--device", "sim:h100", "--json")
    assert (done.returncode, done.json["n"]) == (1, 0)
    assert done.json["short_bytes"] == 100 * GiB + 2 * MiB - (H100.free_bytes - H100.withheld_bytes)


@given(st.lists(st.integers(1, 50 * MiB), max_size=4))
def test_on_a_gpu_with_regions_the_bytes_short_are_exact(sizes):
    made = gpumemlab.plan({"buffers": [{"size": size} for size in [*sizes, 1400 * MiB]]}, "sim:gtx690-windows")
    assert made.pricing.pack(1, made.short_bytes).fits and not made.pricing.pack(1, made.short_bytes - 1).fits


def test_no_region_holds_it():
    assert plan({"size": 1_341_915_136 + MiB}, device="sim:gtx690-windows", reserve=0).short_bytes == MiB


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ("sise: 4", "did you mean 'size'"),
        ("size: -4", "negative"),
        ("size: 2 ** 30", "cannot read"),
        ("size: __import__('os')", "cannot read"),
        ("size_per_item: 0", "never grows"),
        ("size_per_item: 4, count: 0", "never grows"),
        ("size: 4, count: -1", "count"),
        ("size: 4, alignment: 3", "power of two"),
        ("count: 2", "give a size"),
        ("size: 4, count: 1.000", "count"),
    ],
)
def test_an_error_names_the_buffer(tmp_path, fields, message):
    (path := tmp_path / "plan.yml").write_text(f"buffers:\n  - {{name: culprit, {fields}}}\n")
    with pytest.raises(InputError, match=f"culprit.*{message}"):
        gpumemlab.plan(path, "sim:h100")


@pytest.mark.parametrize(
    "text",
    ["", "[]", "a: 1\na: 2", "buffers: !!python/object/apply:os.getcwd []", "[" * 10_000, "buffers:\n\t- x", "a: *b"],
)
def test_a_bad_file_is_refused(tmp_path, text):
    (path := tmp_path / "plan.yml").write_text(text)
    with pytest.raises(InputError, match="plan.yml"):
        gpumemlab.plan(path, "sim:h100")


@pytest.mark.parametrize("call", [gpumemlab.plan, gpumemlab.what_if_plan])
@pytest.mark.parametrize(
    ("source", "message"),
    [
        (3, "a plan is a file's path"),
        ([100, 200], "a plan is a file's path"),
        (lambda n: None, "cannot read the size 'None'"),
        (lambda n: [], "there are none"),
        (lambda n: [float("inf")], "cannot read the size 'inf'"),
    ],
)
def test_what_is_no_plan_gets_a_sentence(call, source, message):
    with pytest.raises(InputError, match=message):
        call(source, "sim:h100")


def test_any_n_as_people_type_it():
    made = plan(WORK)
    assert made.at("1,000").to_dict() == made.at(1e3).to_dict() == made.at(1000).to_dict() != made.to_dict()
    with pytest.raises(InputError, match="0 or more"):
        made.at(-1)


def test_any_growth_with_n():
    assert gpumemlab.plan(lambda n: 2**n, "sim:h100").n == 36
    assert gpumemlab.plan(lambda n: [2 * MiB] * n, "sim:h100", gpu_memory="2 GiB", reserve=0).n == 519


def test_the_search_stays_near_the_answer_where_rounding_is_most_of_the_cost():
    made = gpumemlab.plan(lambda n: [400] * n, "sim:rtx2070-windows", allocator="managed", reserve=0)
    assert made.n == made.available_bytes // 65_536  # by their sizes alone, it would try 17 million buffers


def test_too_many_buffers_are_counted_before_they_are_read():
    with pytest.raises(InputError, match="at most 1,000,000"):
        gpumemlab.plan({"buffers": ["no buffer"] * 1_000_001}, "sim:h100")


def test_a_function_that_ignores_n_is_refused():
    with pytest.raises(InputError, match="'fixed'.*never grows"):
        gpumemlab.plan(lambda n: {"fixed": 4}, "sim:h100")


@pytest.mark.parametrize(("count", "expected"), [("1e3", 1000), ("262,144", 262_144), ("1_000", 1000)])
def test_a_count_as_people_type_it(tmp_path, count, expected):
    (path := tmp_path / "plan.yml").write_text(f"buffers:\n  - size: 4\n    count: {count}\n")
    assert gpumemlab.plan(path, "sim:h100").buffers[0]["count"] == expected


def test_any_n_has_exact_bytes_and_a_reason():
    made = plan({"size_per_item": GiB}, reserve="1 GiB")
    assert (made.n, made.at(78).short_bytes) == (77, 346 * MiB)
    assert "reserve of 1 GiB" in made.at(78).reason and "346 MiB" in made.bar(78)
    assert "regions" in plan({"size_per_item": MiB}, device="sim:gtx690-windows").at(1400).reason


def mebibytes(allocator, device="auto"):
    """A plan for one buffer of n MiB."""
    return plan({"size_per_item": MiB}, device=device, allocator=allocator, reserve=0)


@pytest.mark.parametrize(("allocator", "take"), [("torch", Process.tensor), ("cupy-pool", Process.array)])
def test_an_idle_cache_counts_for_its_own_pool_only(monkeypatch, allocator, take):
    process = Process(monkeypatch)
    take(process, 7 * GiB)
    assert mebibytes("malloc").n == 1024
    made = plan({"size": 2 * MiB}, {"size_per_item": MiB}, device="auto", allocator=allocator, reserve=0)
    assert made.n > 8170 and "7 GiB was given back" in made.notes[0]
    assert [take(process, 2 * MiB), take(process, made.n * MiB)]
    assert process.contexts == {1}


@pytest.mark.parametrize(("allocator", "take"), [("torch", Process.tensor), ("cupy-pool", Process.array)])
def test_a_gap_beside_an_array_counts(monkeypatch, allocator, take):
    process = Process(monkeypatch)
    take(process, 7 * GiB)
    pin = take(process, 2 * MiB)
    assert mebibytes(allocator).n * MiB == 7 * GiB - pin.size


def test_each_pool_has_its_own_limit(monkeypatch):
    process = Process(monkeypatch)
    process.fraction, process.gpu.cupy.limit = 0.5, GiB
    kept = process.array(24 * MiB)
    assert mebibytes("torch").n == 4096 and mebibytes("malloc").n == 8192 - 24
    made = mebibytes("cupy-pool")
    assert made.n * MiB == GiB - kept.size
    assert made.at(1001).short_bytes == MiB and "limit" in made.at(1001).reason


@pytest.mark.parametrize(
    ("allocator", "variable", "value", "n"),
    [
        ("cupy-pool", "CUPY_GPU_MEMORY_LIMIT", str(GiB), 1024),
        ("cupy-pool", "CUPY_GPU_MEMORY_LIMIT", "50%", 40_539),
        ("torch", "PYTORCH_ALLOC_CONF", "per_process_memory_fraction:0.5", 40_538),
        ("torch", "PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True", 80_540),
        ("torch", "CUPY_GPU_MEMORY_LIMIT", str(GiB), 80_550),
    ],
)
def test_the_environment_counts_before_a_pool_starts(monkeypatch, allocator, variable, value, n):
    monkeypatch.setenv(variable, value)
    assert mebibytes(allocator, "sim:h100").n == n


def test_a_limit_is_not_held_against_the_worker(monkeypatch):
    monkeypatch.setenv("CUPY_GPU_MEMORY_LIMIT", str(GiB))
    proof = mebibytes("cupy-pool", "sim:h100").verify()
    assert proof == {"allocates": True, "next_allocates": None, "as_predicted": True}


def test_a_started_pytorch_has_its_own_settings(monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "")
    Process(monkeypatch, size=7 * GiB).settings = "roundup_power2_divisions:2"
    assert mebibytes("torch").n == 6 * 1024


def test_settings_that_a_worker_cannot_take_are_not_verified(monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "roundup_power2_divisions:2")
    with pytest.raises(InputError, match="allocator settings"):
        mebibytes("torch", "sim:h100").verify()


@pytest.mark.parametrize(
    ("allocator", "variable"), [("torch", "PYTORCH_ALLOC_CONF"), ("cupy-pool", "CUPY_GPU_MEMORY_LIMIT")]
)
def test_a_bad_variable_is_named(monkeypatch, allocator, variable):
    monkeypatch.setenv(variable, "lots")
    with pytest.raises(InputError, match=variable):
        mebibytes(allocator, "sim:h100")


def test_without_a_context_the_plan_pays_for_one(monkeypatch):
    process = Process(monkeypatch)
    process.gpus[0].others[7] = 3 * GiB
    assert mebibytes("malloc", "cuda:0").n == 5 * 1024 and process.contexts == {1}
