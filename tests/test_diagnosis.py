from collections import deque
from copy import copy
from itertools import count, islice

import pytest
from support import DATA, cli

import gpumemlab
from gpumemlab.model.sizes import GiB, KiB, MiB
from gpumemlab.model.trace import Trace, random_trace
from gpumemlab.programs.analyse.readers.pickles import load_pickle
from gpumemlab.programs.analyse.sources import Source, from_snapshot

JOBS = DATA / "jobs"
CAUSES = {"gpt-32-died": "shortage", "prefetch-128-died": "fragmentation"}
LEAKS = {"leak": ("jobs.py:125", 512 * KiB), "hoarder": ("torch_jobs.py:69", 64 * KiB)}  # for each item of a batch


@pytest.mark.parametrize("path", sorted(JOBS.glob("*.pickle.gz")), ids=lambda path: path.name)
def test_each_real_job_gets_its_cause_and_only_the_planted_leak(path):
    found, name = gpumemlab.explain(path), path.name.removesuffix(".pickle.gz")
    job, batch, _ = name.split("-")
    leaks = [(leak.where, leak.bytes_per_step / int(batch)) for leak in found.leaks]
    assert (found.cause, leaks) == (("leak", [LEAKS[job]]) if job in LEAKS else (CAUSES.get(name, "none"), []))


def test_the_command_names_the_fragmenting_line_and_the_line_to_paste():
    done = cli("explain", JOBS / "prefetch-128-died.pickle.gz", "--json")
    assert done.json["paste"] == "export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
    assert done.json["settings"][0]["least_bytes"] < done.json["least_bytes"] and done.json["leaks"] == []
    assert (done.json["worst_lines"][0]["where"], done.json["worst_lines"][0]["pinned_bytes"]) == (
        "jobs.py:101",
        432 * MiB,
    )


@pytest.mark.parametrize(("capacity", "cause"), [("6 GB", "shortage"), ("6.5 GB", "fragmentation"), ("8 GB", "none")])
def test_a_capacity_gets_the_cause_that_it_would_meet(capacity, cause):
    assert gpumemlab.explain(JOBS / "ragged-16-default.pickle.gz", capacity=capacity).cause == cause


@pytest.mark.parametrize(
    "name",
    [
        "gpt-32-default",
        "prefetch-128-died",
        "ragged-16-cut",
        "streams-128-default",
        "decode-32-default",
        "vit-8-default",
        "varied-4-default",
    ],
)
def test_no_leak_is_invented_wherever_a_job_with_no_optimizer_dies(name):
    whole = without_optimizer(name)
    for twelfths in range(1, 13):
        trace = start_of(whole.trace, len(whole.trace) * twelfths // 12)
        trace.fail(MiB)
        snapshot = copy(whole.snapshot)
        snapshot.stack_of = snapshot.stack_of[: len(trace.ids)]
        assert Source(trace, snapshot=snapshot).leaks == []


def test_a_real_leak_is_found_with_no_optimizer():
    assert [(leak.where, leak.bytes_per_step) for leak in without_optimizer("leak-64-died").leaks] == [
        ("jobs.py:125", 32 * MiB)
    ]


def test_the_layers_of_a_history_that_starts_inside_the_model_are_no_steps():
    snapshot = load_pickle(JOBS / "ragged-16-cut.pickle.gz")
    history = snapshot["device_traces"][0]
    for start in range(0, len(history), 170):
        assert from_snapshot(snapshot | {"device_traces": [history[start:]], "external_annotations": []})[0].leaks == []


def test_a_leak_after_the_optimizer_shows_in_three_steps():
    trace = Trace()
    for step in range(3):
        trace.allocate("input", MiB, "job.py:1")
        trace.free("input")
        trace.steps.append(len(trace))
        trace.allocate(step, MiB, "job.py:3")
    assert [(leak.where, leak.held_bytes, leak.bytes_per_step) for leak in Source(trace).leaks] == [
        ("job.py:3", 3 * MiB, MiB)
    ]


@pytest.mark.parametrize(("kept", "leaks"), [(MiB, [(12 * MiB, MiB)]), (4, [])], ids=["leak", "losses"])
def test_a_lines_workspace_and_growing_cache_are_no_part_of_its_leak(kept, leaks):
    trace = Trace()
    trace.allocate("workspace", 32 * MiB, "job.py:2")
    for step in range(12):
        trace.allocate(("cache", step), (100 + step) * MiB, "job.py:2")
        if step >= 2:
            trace.free(("cache", step - 2))
        trace.allocate(step, kept, "job.py:2")
        trace.steps.append(len(trace))
    assert [(leak.held_bytes, leak.bytes_per_step) for leak in Source(trace).leaks] == leaks


def start_of(whole, events):
    trace = Trace(free_requested={block: event for block, event in whole.free_requested.items() if event <= events})
    for allocates, block in islice(whole.events(), events):
        if allocates:
            trace.allocate(block, whole.sizes[block], whole.where[block], "", whole.streams[block], whole.pools[block])
        else:
            trace.free(block)
    return trace


def without_optimizer(name):
    return from_snapshot(load_pickle(JOBS / f"{name}.pickle.gz") | {"external_annotations": []})[0]


def job(keep, marked, steps=24):
    """A loop whose line 3 hands a new block to `keep`, which returns those to free."""
    trace, names = Trace(), count()
    for _ in range(6):
        trace.allocate(next(names), 8 * MiB, "job.py:1")
    for step in range(steps):
        trace.allocate("input", MiB, "job.py:2")
        name = next(names)
        trace.allocate(name, 2 * MiB + step, "job.py:3")
        trace.free("input")
        for dropped in keep(step, name):
            trace.free(dropped)
        if marked:
            trace.steps.append(len(trace))
    return Source(trace)


def bounded_queue():
    queue = deque()

    def keep(step, name):
        queue.append(name)
        return [queue.popleft()] if len(queue) > 5 else []

    return keep


def list_emptied_every_ten():
    kept = []

    def keep(step, name):
        dropped = kept[:] if len(kept) == 10 else []
        kept[: len(dropped)] = []
        kept.append(name)
        return dropped

    return keep


@pytest.mark.parametrize("marked", [True, False])
@pytest.mark.parametrize(
    ("make", "mib_per_step"),
    [
        (lambda: lambda step, name: [], 2),
        (lambda: lambda step, name: [name] if step % 4 else [], 0.5),
        (lambda: lambda step, name: [name] if step < 15 else [], 2),
        (lambda: lambda step, name: [name], None),
        (lambda: lambda step, name: [name] if step > 3 else [], None),
        (bounded_queue, None),
        (list_emptied_every_ten, None),
    ],
    ids=["always", "every fourth", "late", "never", "warm-up", "queue", "emptied"],
)
def test_a_leak_is_a_line_that_goes_on_keeping_more(make, mib_per_step, marked):
    found = [(leak.where, round(leak.bytes_per_step / MiB, 2)) for leak in job(make(), marked).leaks]
    assert found == ([("job.py:3", mib_per_step)] if mib_per_step else [])


def test_setting_up_until_refused_is_a_shortage():
    trace = Trace()
    for layer in range(20):
        trace.allocate(("weights", layer), 64 * MiB, "net.cu:4")
        trace.allocate(("biases", layer), 2 * MiB, "net.cu:5")
    trace.fail(64 * MiB, "net.cu:4", free_bytes=MiB)
    found = gpumemlab.explain(trace, device="sim:h100")
    assert (found.cause, found.leaks) == ("shortage", []) and len(found.never_freed) == 2


def test_a_failure_with_much_free_memory_is_no_shortage():
    trace = Trace()
    trace.allocate("weights", 64 * MiB)
    trace.fail(64 * MiB, free_bytes=8 * GiB)
    assert gpumemlab.explain(trace, device="sim:h100").cause == "refused-with-room"


def test_what_is_left_at_exit_is_not_freed_and_no_leak():
    rows = [("alloc", n, MiB, "app.cu:9") for n in range(5)] + [("alloc", "a", 400, "app.cu:2"), ("free", "a")]
    found = gpumemlab.explain(rows, device="sim:h100")
    assert found.cause == "none" and found.never_freed == [{"where": "app.cu:9", "blocks": 5, "held_bytes": 5 * MiB}]


@pytest.mark.parametrize("name", ["no-leak-numba.csv", "no-leak-torch.csv"])
def test_a_traced_library_has_no_leak(name):
    found = gpumemlab.explain(DATA / "doubtful" / name, device="sim:h100")
    assert (found.cause, found.leaks, found.fits) == ("none", [], True) and found.never_freed


@pytest.mark.parametrize(("size", "cause"), [(40 * MiB, "leak"), (GiB, "shortage"), (1024 * GiB, "bad-size")])
def test_a_leak_is_the_cause_only_if_it_would_have_covered_the_shortfall(size, cause):
    leaking = job(lambda step, name: [], marked=True).trace
    leaking.fail(size, free_bytes=MiB)
    found = gpumemlab.explain(leaking, device="sim:h100")
    assert found.leaks and found.cause == cause


def test_a_leaking_job_fits_no_budget_and_says_for_how_long():
    path = JOBS / "leak-64-default.pickle.gz"
    done = cli("cost", path, "--gpu-memory", "24GiB", "--json")
    steps = (24 * GiB - done.json["overhead_bytes"] - done.json["least_bytes"]) // (32 * MiB)
    assert (done.returncode, done.json["fits"]) == (1, False) and f" {steps} more steps" in done.json["summary"][0]
    assert gpumemlab.cost(path).passed


def test_three_steps_show_a_leak_without_annotations():
    snapshot = load_pickle(JOBS / "leak-64-default.pickle.gz")
    third_end = [note["time_us"] for note in snapshot["external_annotations"] if "zero_grad" in note["name"]][5]
    history = [entry for entry in snapshot["device_traces"][0] if entry["time_us"] <= third_end]
    (source,) = from_snapshot({"segments": [], "device_traces": [history]})
    assert len(source.steps) == 3 and [(leak.where, leak.bytes_per_step) for leak in source.leaks] == [
        ("jobs.py:125", 32 * MiB)
    ]


@pytest.mark.parametrize("name", ["died-no-history", "one-entry"])
def test_a_snapshot_with_too_little_history_cannot_tell(name):
    path = DATA / "doubtful" / f"{name}.pickle.gz"
    done = cli("cost", path, "--capacity", "20GiB", "--json")
    assert (done.returncode, done.json["fits"], done.json["cause"]) == (1, None, "unknown")
    assert "cannot tell" in done.json["summary"][0] and gpumemlab.cost(path).passed


def test_a_replay_far_from_the_recorded_peak_cannot_tell():
    snapshot = load_pickle(JOBS / "gpt-4-default.pickle.gz")
    snapshot["device_traces"][0].append({"action": "segment_alloc", "addr": 1 << 50, "size": GiB, "stream": 0})
    snapshot["device_traces"][0].append({"action": "alloc", "addr": 1 << 50, "size": 512, "stream": 0})
    snapshot["segments"].append({"device": 0, "address": 1 << 50, "total_size": GiB, "blocks": []})
    found = gpumemlab.cost(snapshot, gpu_memory="24 GiB")
    assert found.fits is None and not found.passed and "cannot tell" in found.verdict()[0]


def test_a_wrapped_history_says_so_in_its_headline():
    found = gpumemlab.cost(JOBS / "ragged-16-cut.pickle.gz", gpu_memory="24 GiB")
    assert found.fits and "recorded part" in found.verdict()[0]


@pytest.mark.parametrize(("calls", "makes_input", "steps"), [(1, True, 0), (5, True, 5), (5, False, 5)])
def test_a_models_calls_are_steps_and_its_layers_are_not(calls, makes_input, steps):
    """Each layer keeps one block until the call ends, and frees another."""

    def entry(action, address, line=1, functions=("forward", "_call_impl")):
        frames = [{"filename": "net.py", "line": line, "name": name} for name in functions]
        return {"action": action, "addr": (address + 1) * MiB, "size": MiB, "frames": frames}

    call = [entry("alloc", 50, 1, ["main"])] * makes_input + [entry("alloc", 51, 2)]
    for layer in range(12):
        call += [entry("alloc", layer, 3), entry("alloc", 52, 4), entry("free_completed", 52)]
    call += [entry("free_completed", address) for address in [*range(12), 51] + [50] * makes_input]
    (source,) = from_snapshot({"segments": [], "device_traces": [call * calls]})
    assert len(source.steps) == steps and not source.leaks


def test_the_layers_of_a_few_calls_for_inference_are_no_steps():
    snapshot = load_pickle(DATA / "training/inference-none.pickle.gz")
    history = snapshot["device_traces"][0]
    assert len(from_snapshot(snapshot)[0].steps) == 6
    for start in range(2800, len(history), 200):
        assert from_snapshot(snapshot | {"device_traces": [history[start:]]})[0].leaks == []


def test_a_guessed_loop_whose_blocks_are_all_freed_in_the_end_is_no_leak():
    trace = job(lambda step, name: [], marked=False).trace
    for name in list(trace.unfreed):
        trace.free(name)
    assert Source(trace).leaks == []


def test_an_earlier_cells_optimizer_hides_no_leak_in_inference():
    def entry(action, address, line):
        frames = [{"filename": "job.py", "line": line, "name": "main"}]
        return {"action": action, "addr": address * MiB, "size": MiB, "frames": frames}

    frames = [{"filename": "site-packages/torch/optim/sgd.py", "line": 9, "name": "step"}]
    momentum = {"size": MiB, "state": "active_allocated", "frames": frames}
    segment = {"device": 0, "address": 100 * MiB, "total_size": MiB, "blocks": [momentum]}
    history = []
    for step in range(7):
        history += [entry("alloc", 1, 1), entry("alloc", 2 + step, 2), entry("free_completed", 1, 1)]
    (source,) = from_snapshot({"segments": [segment], "device_traces": [history]})
    assert [(leak.where, leak.bytes_per_step) for leak in source.leaks] == [("job.py:2", MiB)]


def test_an_optimizers_frames_give_the_steps_of_a_job_with_no_module():
    def entry(action, address, filename):
        frames = [{"filename": filename, "line": 7, "name": "step"}]
        return {"action": action, "addr": address * MiB, "size": MiB, "frames": frames}

    adam = "site-packages/torch/optim/adam.py"
    history = []
    for step in range(3):
        history += [entry("alloc", 2 + step, "job.py"), entry("alloc", 1, adam), entry("free_completed", 1, adam)]
    found = gpumemlab.explain({"segments": [], "device_traces": [history]})
    assert [(leak.where, leak.steps) for leak in found.leaks] == [("job.py:7", 3)]


@pytest.mark.parametrize("seed", range(8))
def test_a_random_trace_has_no_steps(seed):
    assert len(Source(random_trace(seed, 10_000, 4000, GiB)).steps) == 0
