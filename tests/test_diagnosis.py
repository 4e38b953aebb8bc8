from collections import deque
from itertools import count

import pytest
from support import DATA, cli

import gpumemlab
from gpumemlab.model.sizes import KiB, MiB
from gpumemlab.model.trace import Trace
from gpumemlab.programs.analyse.readers.pickles import load_pickle
from gpumemlab.programs.analyse.sources import Source, from_snapshot
from gpumemlab.programs.analyse.steps import inferred_steps

JOBS = DATA / "jobs"
CAUSES = {"gpt-32-died": "shortage", "prefetch-128-died": "fragmentation"}
LEAKS = {"leak": ("jobs.py:125", 512 * KiB), "hoarder": ("torch_jobs.py:69", 64 * KiB)}  # for each item of a batch


@pytest.mark.parametrize("path", sorted(JOBS.glob("*.pickle.gz")), ids=lambda path: path.name)
def test_each_real_job_gets_its_cause_and_only_the_planted_leak(path):
    found, name = gpumemlab.explain(path), path.name.removesuffix(".pickle.gz")
    job, batch, _ = name.split("-")
    leaks = [(leak.where, leak.bytes_per_step / int(batch)) for leak in found.leaks]
    assert (found.cause, leaks) == (("leak", [LEAKS[job]]) if job in LEAKS else (CAUSES.get(name, "none"), []))


def test_the_command_names_the_pins_and_the_line_to_paste():
    done = cli("explain", JOBS / "prefetch-128-died.pickle.gz", "--json")
    assert done.json["paste"] == "export PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
    assert done.json["settings"][0]["least_bytes"] < done.json["least_bytes"] and done.json["leaks"] == []
    assert any("pin: 432 MiB by jobs.py:101" in sentence for sentence in done.json["summary"])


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
    for fortieths in range(1, 41):
        trace = whole.trace.first(len(whole.trace) * fortieths // 40)
        stacks = whole.stacks[: max(0, len(trace.ids) - whole.snapshot.earlier)]
        assert Source(trace, snapshot=whole.snapshot, stacks=stacks).leaks == []


def test_a_real_leak_is_found_with_no_optimizer():
    assert [(leak.where, leak.bytes_per_step) for leak in without_optimizer("leak-64-died").leaks] == [
        ("jobs.py:125", 32 * MiB)
    ]


def test_the_layers_of_a_history_that_starts_inside_the_model_are_no_steps():
    snapshot = load_pickle(JOBS / "ragged-16-cut.pickle.gz")
    history = snapshot["device_traces"][0]
    for start in range(0, len(history), 70):
        assert from_snapshot(snapshot | {"device_traces": [history[start:]], "external_annotations": []}).leaks == []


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
def test_a_lines_work_area_and_growing_cache_are_no_part_of_its_leak(kept, leaks):
    trace = Trace()
    trace.allocate("work area", 32 * MiB, "job.py:2")
    for step in range(12):
        trace.allocate(("cache", step), (100 + step) * MiB, "job.py:2")
        if step >= 2:
            trace.free(("cache", step - 2))
        trace.allocate(step, kept, "job.py:2")
        trace.steps.append(len(trace))
    assert [(leak.held_bytes, leak.bytes_per_step) for leak in Source(trace).leaks] == leaks


def without_optimizer(name):
    return from_snapshot(load_pickle(JOBS / f"{name}.pickle.gz") | {"external_annotations": []})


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
    trace.refuse(64 * MiB, "net.cu:4", free_bytes=MiB)
    found = gpumemlab.explain(trace, device="sim:h100")
    assert (found.cause, found.leaks) == ("shortage", []) and "Still held at the refusal" in repr(found)


def test_a_refusal_with_room_on_the_card_is_blamed_on_a_limit():
    trace = Trace()
    trace.allocate("weights", 64 * MiB)
    trace.refuse(64 * MiB, free_bytes=1000 * MiB)
    assert "under a limit" in gpumemlab.explain(trace, device="sim:h100").sentences()[0]


def test_a_program_that_cleans_up_leaks_what_it_leaves():
    rows = [("alloc", n, MiB, "app.cu:9") for n in range(5)] + [("alloc", "a", 400, "app.cu:2"), ("free", "a")]
    found = gpumemlab.explain(rows, device="sim:h100")
    assert found.cause == "leak" and [(leak.where, leak.held_bytes) for leak in found.leaks] == [("app.cu:9", 5 * MiB)]


@pytest.mark.parametrize(("calls", "makes_input", "steps"), [(1, True, 0), (5, True, 5), (5, False, 5)])
def test_a_models_calls_are_steps_and_its_layers_are_not(calls, makes_input, steps):
    def stack(line, *functions):
        return [{"filename": "net.py", "line": line, "name": name} for name in functions]

    one_call = [stack(1, "main")] if makes_input else []
    one_call += [stack(2, "forward", "_call_impl")] + [stack(3 + n % 2, "forward", "_call_impl") for n in range(24)]
    stacks, trace = one_call * calls, Trace()
    for name, frames in enumerate(stacks):
        trace.allocate(name, MiB, f"net.py:{frames[0]['line']}")
    assert len(inferred_steps(Source(trace).usage, stacks)) == steps
