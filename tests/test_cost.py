import gzip
import pickle

import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import DATA, H100, cli

import gpumemlab
from gpumemlab import InputError
from gpumemlab.model.sizes import GiB, MiB
from gpumemlab.model.trace import Trace, random_trace

JOBS = DATA / "jobs"
SNAPSHOT = gzip.decompress((DATA / "traces/resnet18-snapshot.pickle.gz").read_bytes())


@pytest.fixture
def write(tmp_path):
    def write(content, name="trace.csv"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return write


def cost(trace, allocator=None, device="sim:h100"):
    return gpumemlab.cost(trace, allocator, device)


def trace_of(*sizes, free=()):
    trace = Trace()
    for name, size in enumerate(sizes):
        trace.allocate(name, size)
    for name in free:
        trace.free(name)
    return trace


def test_each_part_is_where_it_belongs():
    assert cost(trace_of(2 * MiB + 1)).parts == {
        "requested": 2 * MiB + 1, "rounding": 511, "page_tails": 2 * MiB - 512, "stranded_gaps": 0, "pool_cache": 0,
    }  # fmt: skip
    halves = cost(trace_of(MiB + 512, MiB + 512, 100))
    assert halves.parts["stranded_gaps"] == 2 * MiB - 1536 and halves.worst_sizes[0]["size_bytes"] == MiB + 512
    cached = trace_of(4 * MiB, free=[0])
    cached.allocate("larger", 6 * MiB)
    assert cost(cached, "cupy-pool").parts["pool_cache"] == 4 * MiB
    pinned_page = trace_of(1024, 1024, free=[0])
    pinned_page.allocate("larger", 6 * MiB)
    assert cost(pinned_page, "cupy-pool").parts["pool_cache"] == 0


@pytest.mark.parametrize("allocator", [name for name in H100.allocators if name != "cupy-pool"])
@given(seed=st.integers(0, 1000))
def test_the_blocks_are_blamed_for_just_the_stranded_gaps(allocator, seed):
    """The part is what is left of the peak; the blame comes from addresses. CuPy also strands gaps in malloc's pages."""
    priced = cost(random_trace(seed, 150, 30 * MiB, GiB), allocator)
    assert priced.waste.gaps.sum() == pytest.approx(priced.parts["stranded_gaps"], abs=2)
    assert min(priced.parts.values()) >= 0


def test_the_first_refusal_is_named():
    priced = cost(trace_of(GiB, 0, 700_000_000, 800_000_000), device="sim:gtx690-windows")
    assert priced.first_refused == {"event": 4, "id": 3, "size_bytes": 800_000_000} and "does not fit" in repr(priced)
    assert "<img" in priced._repr_html_()


def test_the_command_writes_a_timeline_whose_text_stays_text(write, tmp_path):
    trace = write("op,id,size\nalloc,=1+1,400\nfree,=1+1,\n")
    done = cli("cost", trace, "--device", "sim:h100", "--timeline", tmp_path / "t.csv", "--json")
    assert (done.json["peak_bytes"], done.json["requested_peak_bytes"]) == (2 * MiB, 400)
    assert (tmp_path / "t.csv").read_text().splitlines()[1:] == [
        f"alloc,'=1+1,400,400,{2 * MiB},predicted",
        "free,'=1+1,400,0,0,predicted",
    ]
    assert cli("cost", trace, "--timeline", trace).returncode == 2 and "used" not in trace.read_text()


def test_an_rmm_log():
    assert cost(DATA / "traces/rmm-log.csv").peak_bytes == 608_174_080


def test_a_snapshot_is_recorded_unless_something_else_is_named(write):
    path = write(SNAPSHOT, "snapshot")
    recorded = gpumemlab.cost(path)
    assert (recorded.peak_bytes, recorded.requested_peak_bytes) == (2_814_377_984, 1_676_732_695)
    assert recorded.origin == "recorded"
    assert cost(path, "malloc").peak_bytes < recorded.peak_bytes and cost(path).origin == "predicted"
    assert list(cost(path).used) == list(recorded.used)


@pytest.mark.parametrize("kept", [0, 100, 1500])
def test_a_snapshot_whose_history_starts_mid_run(write, kept):
    snapshot = pickle.loads(SNAPSHOT)
    whole = gpumemlab.cost(write(SNAPSHOT, "whole.pickle"))
    history = snapshot["device_traces"][0]
    del history[: len(history) - kept]
    priced = gpumemlab.cost(write(pickle.dumps(snapshot), "cut.pickle"))
    assert (priced.requested[-1], priced.used[-1]) == (whole.requested[-1], whole.used[-1])
    assert min(priced.parts.values()) >= 0


@pytest.mark.parametrize("content", [SNAPSHOT[:5000], pickle.dumps(3), pickle.dumps({"segments": [{}]})], ids=range(3))
def test_a_damaged_snapshot_is_named(write, content):
    with pytest.raises(InputError, match="bad.pickle is not a"):
        gpumemlab.cost(write(content, "bad.pickle"))


ROWS = [("alloc", "a", 3 * MiB), ("alloc", "b", 400), ("free", "a", None), ("alloc", "c", "1 MiB")]
TABLE = pandas.DataFrame([*ROWS[:3], ("alloc", "c", MiB)], columns=["Op", "id", "size"])


@pytest.mark.parametrize("trace", [ROWS, TABLE, TABLE.to_dict("records"), [3 * MiB, 400], TABLE[["size"]][:2]])
def test_a_table_or_a_list_is_a_trace(trace):
    priced = cost(trace)
    assert (priced.requested_peak_bytes, priced.least_bytes) == (3 * MiB + 400, 6 * MiB)


@pytest.mark.parametrize(("trace", "message"), [([], "no events"), (3, "cannot read a trace"), ([-1], "negative")])
def test_what_is_no_trace_gets_a_sentence(trace, message):
    with pytest.raises(InputError, match=message):
        cost(trace)


def test_a_refused_request_counts(write):
    log = write("Action,Pointer,Size\nallocate,0x10,50000000000\nallocate failure,0x0,45000000000\n")
    done = cli("cost", log, "--device", "sim:h100", "--json")
    assert done.returncode == 1 and [request["size_bytes"] for request in done.json["refused"]] == [45_000_000_000]
    assert 95e9 < done.json["least_bytes"] < 95e9 + 4 * MiB
    roomy = gpumemlab.cost(log, device="sim:h100", capacity="100 GB")
    assert roomy.fits and "It fits" not in repr(roomy) and "may need more" in repr(roomy)


def test_a_job_that_died_does_not_fit_until_it_is_given_room():
    died = gpumemlab.cost(JOBS / "prefetch-128-died.pickle.gz")
    room = died.source.snapshot.room_bytes
    assert not died.fits and died.least_bytes > room and not gpumemlab.cost(died, capacity=room).fits
    assert gpumemlab.cost(died, capacity=room, settings="expandable_segments:True").fits


def test_a_device_is_never_said_to_run_a_job_that_died():
    died = JOBS / "gpt-32-died.pickle.gz"
    done = cli("cost", died, "--device", "sim:h100")
    assert done.returncode == 1 and "may need more" in done.stdout and "fits" not in done.stdout
    within_budget = gpumemlab.cost(died, capacity="6 GiB")
    assert within_budget.fits and within_budget.verdict.endswith("whether the rest has room is unknown.")


def test_a_snapshot_with_no_history_claims_no_accuracy_and_names_an_old_releases_lines():
    request = {"addr": GiB, "real_size": 1000, "frames": [{"filename": "job.py", "line": 3, "name": "main"}]}
    blocks = [
        {"size": 1024, "state": "active_allocated", "history": [request]},
        {"size": 2 * MiB - 1024, "state": "inactive"},
    ]
    job = gpumemlab.cost([{"device": 0, "address": GiB, "total_size": 2 * MiB, "blocks": blocks}])
    assert job.lines == [{"where": "job.py:3", "blocks": 1, "held_bytes": 1000}]
    assert job.verdict.startswith("It needs at least 2 MiB") and "cannot be checked" in job.basis
    assert gpumemlab.explain(job).settings == []


def test_a_snapshot_needs_no_gpu_for_either_of_pytorchs_allocators():
    job = JOBS / "gpt-4-default.pickle.gz"
    named = gpumemlab.cost(job, "torch-expandable")
    assert named.least_bytes == gpumemlab.cost(job, settings="expandable_segments:True").least_bytes
    assert "simulator" not in repr(named)


def test_a_size_that_overflowed_is_no_demand():
    trace = Trace()
    trace.refuse(2**64 - 8, "app.cu:3")
    priced = cost(trace)
    assert not priced.fits and priced.least_bytes == 0 and "overflowed" in priced._repr_html_()
    assert gpumemlab.explain(trace, device="sim:h100").cause == "bad-size"


def test_the_least_memory_leads_and_is_a_budget():
    job = gpumemlab.cost(JOBS / "decode-32-default.pickle.gz")
    assert job.peak_bytes == 7_073_693_696 and job.least_bytes == pytest.approx(657_819_982, rel=0.02)
    assert f"{job.least_bytes:,} B" in job.sentences()[0] and "beside the recorded 6.59 GiB" in job.basis
    assert "only just fits" in gpumemlab.cost(job, capacity=job.least_bytes).verdict
    assert cli("cost", JOBS / "decode-32-default.pickle.gz", "--capacity", "600MiB").returncode == 1


def test_the_peak_and_its_lines_need_no_search(monkeypatch):
    monkeypatch.setattr("gpumemlab.programs.analyse.answer.least_memory", None)
    job = gpumemlab.cost(JOBS / "gpt-32-default.pickle.gz")
    assert sum(line["held_bytes"] for line in job.lines) == 7_025_554_716 and job.peak_bytes == 7_625_244_672
    assert [line["where"] for line in job.lines[1:4]] == ["jobs.py:34", "jobs.py:19", "jobs.py:29"]


def test_a_growing_buffer_costs_only_its_largest_size():
    trace = Trace()
    for size in range(70, 91):
        trace.allocate("a", size * GiB)
        trace.free("a")
    priced = cost(trace, "torch")
    assert priced.least_bytes == priced.peak_bytes == 90 * GiB and not priced.fits


def test_a_file_that_may_be_cut_and_other_gpus_are_mentioned(write):
    text = repr(cost(write("op,gpu,id,size\nalloc,0,a,400\nalloc,0,b,400\nalloc,1,c,4096")))
    assert "cut short" in text and "This is cuda:1 alone. It leaves out cuda:0 (800 B" in text


def small_blocks(allocator):
    trace = Trace()
    trace.allocate("forgotten", 5_000_000, "app.cu:7", "malloc")
    for name in range(100_000):
        trace.allocate(name, 400, "app.cu:12", allocator)
    for name in range(100_000):
        trace.free(name)
    return trace


def test_the_lines_that_waste_and_forget_are_named():
    text = repr(cost(small_blocks("malloc")))
    assert "app.cu:12 makes 100,000 blocks of 400 B; one flat block saves 10 MiB." in text
    assert "Never freed: 4.77 MiB in 1 block from app.cu:7." in text


def test_each_block_follows_its_own_allocator_and_a_missing_one_is_assumed():
    trace = small_blocks("managed")
    assert cost(trace, device="sim:rtx2070-windows").peak_bytes == 100_000 * 65_536 + 6 * MiB
    assumed = cost(trace)
    assert assumed.peak_bytes == 56 * MiB and not assumed.exact and "no figures for managed" in repr(assumed)
    assert cost(trace, "malloc", "sim:rtx2070-windows").peak_bytes < 100 * MiB


def test_settings_are_refused_where_they_would_do_nothing():
    with pytest.raises(InputError, match="settings are PyTorch's"):
        gpumemlab.cost([400], device="sim:h100", settings="expandable_segments:True")


def test_a_work_area_at_the_peak_is_owned_up_to():
    assert "work area" in repr(gpumemlab.cost(JOBS / "autoencoder-96-default.pickle.gz"))
    assert "work area" not in repr(gpumemlab.cost(JOBS / "gpt-32-default.pickle.gz"))


def test_a_saving_is_named_for_the_blocks_that_give_it():
    rows = [("alloc", n, 400, "main") for n in range(20_000)] + [("alloc", "large", 64 * MiB, "main")]
    rows += [("alloc", f"one{n}", 2 * MiB + 1, f"app.cu:{n}") for n in range(4)]
    rows += [("alloc", f"few{n}", 33 * MiB + 1, "app.cu:9") for n in range(5)]
    savings = [sentence for sentence in cost(rows).sentences() if "flat block" in sentence]
    assert savings == ["main makes 20,000 blocks of 400 B; one flat block saves 2 MiB."]


def test_an_answer_keeps_the_trace_as_it_was():
    trace = trace_of(MiB, free=[0])
    priced = cost(trace)
    trace.allocate("later", GiB)
    assert priced.least_bytes == 2 * MiB and list(priced.used) == [2 * MiB, 0]


def test_blocks_that_wait_for_their_stream_are_cache_on_a_tight_card():
    job = gpumemlab.cost(JOBS / "overlapped-96-default.pickle.gz")
    tight = gpumemlab.cost(job, capacity=job.least_bytes)
    assert tight.peak_bytes < job.requested_peak_bytes and min(tight.parts.values()) >= 0


def test_a_snapshot_without_stacks_blames_no_backward_pass():
    snapshot = pickle.loads(SNAPSHOT)
    for entry in snapshot["device_traces"][0]:
        entry["frames"] = []
    priced = gpumemlab.cost(snapshot)
    assert priced.lines == [] and "has no stacks" in repr(priced)


def test_a_trace_is_priced_on_the_device_that_made_it():
    trace = trace_of(2 * GiB)
    trace.device = "sim:gtx690-windows"
    assert not gpumemlab.cost(trace).fits and cost(trace, device="sim:h100").fits
