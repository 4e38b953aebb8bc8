import gzip
import pickle
import subprocess
import sys

import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import DATA, H100, cli

import gpumemlab
from gpumemlab import InputError
from gpumemlab.model.sizes import GiB, MiB
from gpumemlab.model.trace import AccountRow, Trace, random_trace

JOBS = DATA / "jobs"
SNAPSHOT = gzip.decompress((DATA / "traces/resnet18-snapshot.pickle.gz").read_bytes())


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


@pytest.mark.parametrize("allocator", list(H100.allocators))
@given(seed=st.integers(0, 1000))
def test_the_parts_add_up_to_the_peak(allocator, seed):

    priced = cost(random_trace(seed, 150, 30 * MiB, GiB), allocator)
    assert sum(priced.parts.values()) == priced.peak_bytes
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
    assert roomy.fits and "cannot tell" in roomy.verdict()[0] and done.json["cause"] == "shortage"


def test_a_job_that_died_does_not_fit_until_it_is_given_room():
    died = gpumemlab.cost(JOBS / "prefetch-128-died.pickle.gz")
    room = died.source.snapshot.room_bytes
    assert not died.fits and died.least_bytes > room and not gpumemlab.cost(died, capacity=room).fits
    assert gpumemlab.cost(died, capacity=room, settings="expandable_segments:True").fits


def test_a_device_is_never_said_to_run_a_job_that_died():
    died = JOBS / "gpt-32-died.pickle.gz"
    done = cli("cost", died, "--device", "sim:h100")
    assert done.returncode == 1 and "cannot tell" in done.stdout.splitlines()[0]
    assert gpumemlab.cost(died, gpu_memory="24 GiB").fits is None
    within_budget = gpumemlab.cost(died, capacity="6 GiB")
    assert within_budget.fits and "cannot tell" in within_budget.verdict()[0]


def test_a_snapshot_with_no_history_claims_no_accuracy_and_names_an_old_releases_lines():
    request = {"addr": GiB, "real_size": 1000, "frames": [{"filename": "job.py", "line": 3, "name": "main"}]}
    blocks = [
        {"size": 1024, "state": "active_allocated", "history": [request]},
        {"size": 2 * MiB - 1024, "state": "inactive"},
    ]
    job = gpumemlab.cost([{"device": 0, "address": GiB, "total_size": 2 * MiB, "blocks": blocks}])
    assert job.lines == [{"where": "job.py:3", "blocks": 1, "held_bytes": 1000}]
    assert job.fits is None and "cannot be checked" in job.basis
    assert gpumemlab.explain(job).settings == []


def test_a_snapshot_needs_no_gpu_for_either_of_pytorchs_allocators():
    job = JOBS / "gpt-4-default.pickle.gz"
    named = gpumemlab.cost(job, "torch-expandable")
    assert named.least_bytes == gpumemlab.cost(job, settings="expandable_segments:True").least_bytes
    assert "simulator" not in repr(named)


def test_a_size_that_overflowed_is_no_demand():
    trace = Trace()
    trace.fail(2**64 - 8, "app.cu:3")
    priced = cost(trace)
    assert not priced.fits and priced.least_bytes == 0 and "wrong size" in priced._repr_html_()
    assert gpumemlab.explain(trace, device="sim:h100").cause == "bad-size"


def test_the_minimum_is_far_below_the_peak_of_a_cache_and_is_a_budget():
    job = gpumemlab.cost(JOBS / "decode-32-default.pickle.gz")
    assert job.peak_bytes == 7_073_693_696 and job.least_bytes == pytest.approx(657_819_982, rel=0.02)
    assert job.replayed_peak_bytes == job.recorded_peak_bytes and gpumemlab.cost(job, capacity=job.least_bytes).fits
    assert cli("cost", JOBS / "decode-32-default.pickle.gz", "--capacity", "600MiB").returncode == 1


def test_the_peak_and_its_lines_need_no_search(monkeypatch):
    monkeypatch.setattr("gpumemlab.programs.analyse.prediction.minimum_memory", None)
    job = gpumemlab.cost(JOBS / "gpt-32-default.pickle.gz")
    assert sum(line["held_bytes"] for line in job.lines) == 7_025_554_716 and job.peak_bytes == 7_625_244_672
    assert [line["where"] for line in job.lines[1:4]] == ["jobs.py:34", "jobs.py:19", "jobs.py:29"]


def test_a_message_is_explained_without_loading_pandas():
    code = "import sys, gpumemlab; gpumemlab.explain('CUDA error: out of memory'); print('pandas' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_a_growing_buffer_costs_only_its_largest_size():
    trace = Trace()
    for size in range(70, 91):
        trace.allocate("a", size * GiB)
        trace.free("a")
    priced = cost(trace, "torch")
    assert priced.least_bytes == priced.peak_bytes == 90 * GiB and not priced.fits


def test_a_file_that_may_be_cut_and_other_gpus_are_mentioned(write):
    priced = cost(write("op,gpu,id,size\nalloc,0,a,400\nalloc,0,b,400\nalloc,1,c,4096"))
    assert "cut short" in repr(priced) and [row["requested_peak_bytes"] for row in priced.gpus] == [800, 4096]
    assert priced.requested_peak_bytes == 4096


def small_blocks(allocator):
    trace = Trace()
    trace.allocate("forgotten", 5_000_000, "app.cu:7", "malloc")
    for name in range(100_000):
        trace.allocate(name, 400, "app.cu:12", allocator)
    for name in range(100_000):
        trace.free(name)
    return trace


def test_the_lines_that_waste_and_forget_are_named():
    priced = cost(small_blocks("malloc"))
    assert [(row["line"], row["saved"]) for row in priced.waste.flat_savings()] == [("app.cu:12", 10 * MiB)]
    assert priced.never_freed == [{"where": "app.cu:7", "blocks": 1, "held_bytes": 5_000_000}]
    assert "app.cu:12" in priced.advice()[0] and "app.cu:7" in repr(priced)


def test_each_block_follows_its_own_allocator_and_a_missing_one_is_assumed():
    trace = small_blocks("managed")
    assert cost(trace, device="sim:rtx2070-windows").peak_bytes == 100_000 * 65_536 + 6 * MiB
    assumed = cost(trace)
    assert assumed.peak_bytes == 56 * MiB and not assumed.exact and "no figures for managed" in repr(assumed)
    assert cost(trace, "malloc", "sim:rtx2070-windows").peak_bytes < 100 * MiB


def test_settings_are_refused_where_they_would_do_nothing():
    with pytest.raises(InputError, match="settings are PyTorch's"):
        gpumemlab.cost([400], device="sim:h100", settings="expandable_segments:True")


def test_a_saving_is_named_for_the_blocks_that_give_it():
    rows = [("alloc", n, 400, "main") for n in range(20_000)] + [("alloc", "large", 64 * MiB, "main")]
    rows += [("alloc", f"one{n}", 2 * MiB + 1, f"app.cu:{n}") for n in range(4)]
    rows += [("alloc", f"few{n}", 33 * MiB + 1, "app.cu:9") for n in range(5)]
    assert [(row["line"], row["blocks"], row["saved"]) for row in cost(rows).waste.flat_savings()] == [
        ("main", 20_000, 2 * MiB)
    ]


def test_an_answer_keeps_the_trace_as_it_was():
    trace = trace_of(MiB, free=[0])
    priced = cost(trace)
    trace.allocate("later", GiB)
    assert priced.least_bytes == 2 * MiB and list(priced.used) == [2 * MiB, 0]


def test_blocks_that_wait_for_their_stream_are_cache_on_a_tight_gpu():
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


def test_a_gpus_memory_must_also_hold_the_overhead():
    job = gpumemlab.cost(JOBS / "gpt-8-default.pickle.gz")
    assert GiB < job.overhead_bytes < 1.5 * GiB
    assert gpumemlab.cost(job, gpu_memory=job.least_bytes + job.overhead_bytes).fits
    assert gpumemlab.cost(job, gpu_memory=job.least_bytes).fits is False
    assert gpumemlab.cost(job, capacity=job.least_bytes).overhead_bytes == 0


def test_a_measured_account_replaces_the_estimated_overhead():
    trace = trace_of(2 * MiB)
    trace.account += [AccountRow("allocations", 2 * MiB, "app.cu:3"), AccountRow("stacks", 8 * GiB, "deep_kernel")]
    priced = gpumemlab.cost(trace, device="sim:h100", gpu_memory="8 GiB")
    assert priced.fits is False and priced.overhead_bytes > 8 * GiB and "deep_kernel" in repr(priced)
    assert priced.to_dict()["process_peak_bytes"] == sum(priced.account.values()) == 8 * GiB + 2 * MiB


@pytest.mark.parametrize(("total", "fits"), [("1 GiB", False), ("2 GiB", True)])
def test_an_account_with_no_allocations_is_judged(total, fits):
    trace = Trace(account=[AccountRow("graphs", GiB, "app.cu:3")])
    priced = gpumemlab.cost(trace, device="sim:h100", gpu_memory=total)
    assert priced.to_dict()["fits"] is fits and "app.cu:3" in priced._repr_html_()


def two_gpus(first, second):
    snapshot, other = (
        pickle.loads(gzip.decompress((JOBS / f"{name}.pickle.gz").read_bytes())) for name in (first, second)
    )
    for key in "segments", "external_annotations":
        snapshot[key] += [entry | {"device": 1} for entry in other[key]]
    return snapshot | {"device_traces": [snapshot["device_traces"][0], other["device_traces"][0]]}


def test_the_gpu_that_needs_most_decides_and_not_the_one_that_caches_most():
    snapshot = two_gpus("decode-32-default", "gpt-8-default")
    job = gpumemlab.cost(snapshot, capacity="1 GiB")
    assert job.fits is False and [(row["gpu"], row["fits"]) for row in job.gpus] == [(0, True), (1, False)]
    assert gpumemlab.cost(snapshot, capacity="1 GiB", gpu=0).fits
    with pytest.raises(InputError, match="0, 1"):
        gpumemlab.cost(snapshot, gpu=2)


def test_a_leak_on_the_smaller_gpu_decides():
    assert gpumemlab.explain(two_gpus("gpt-8-default", "leak-64-default")).cause == "leak"


def test_a_gpu_that_was_idle_casts_no_doubt():
    snapshot = two_gpus("gpt-8-default", "gpt-2-default")
    snapshot["device_traces"][1] = []
    assert gpumemlab.cost(snapshot, capacity="3 GiB").fits


def test_a_folder_gives_a_row_for_each_file_and_what_the_worst_has_beyond_them(tmp_path, write):
    for rank, batch in enumerate([4, 8, 4]):
        write((JOBS / f"gpt-{batch}-default.pickle.gz").read_bytes(), f"rank{rank}.pickle.gz")
    write("not a trace", "notes.txt")
    job = gpumemlab.cost(tmp_path)
    assert [row["file"] for row in job.gpus] == [f"rank{rank}.pickle.gz" for rank in range(3)]
    assert job.verdict()[0].startswith("rank1") and job.requested_peak_bytes == 2_214_778_140
    assert {row["kind"] for row in job.tables()[1].rows} == {"activations", "temporaries"}


@pytest.mark.parametrize(("name", "start"), [("a.png", b"\x89PNG"), ("a.SVG", b"<?xml"), ("a.html", b"<!doctype")])
def test_a_plot_has_the_format_of_its_ending(name, start, tmp_path):
    cost([("alloc", 1, 400, "$x^$.py:1")]).save_plot(tmp_path / name)
    assert (tmp_path / name).read_bytes().startswith(start)


def test_a_plot_with_an_unknown_ending_is_not_written(tmp_path):
    with pytest.raises(InputError, match="png"):
        cost([400]).save_plot(tmp_path / "a.txt")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("allocator", "fits"), [("virtual", True), ("slabs", None), ("rmm-pool", None)])
def test_an_allocator_with_no_model_cannot_tell(allocator, fits):
    trace = Trace()
    trace.allocate("a", 2 * MiB, allocator=allocator)
    assert cost(trace).fits is fits and cost(trace, "malloc").fits


@pytest.mark.parametrize(("row", "cause"), [("failure", "outside-pool"), ("partial", "unknown")])
def test_a_traced_process_that_failed_elsewhere_or_was_cut_short_fits_no_gpu(row, cause):
    trace = trace_of(2 * MiB)
    trace.account += [AccountRow("allocations", 2 * MiB, "app.cu:3"), AccountRow(row, 0, "Something happened.")]
    priced = gpumemlab.cost(trace, device="sim:h100", gpu_memory="24 GiB")
    assert (priced.fits, priced.passed, priced.cause) == (None, False, cause)
