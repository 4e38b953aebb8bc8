"""cost, snapshots, plan, explain and start-up. Needs no GPU.

python benchmarks/predicting.py [cost | snapshots | plan | start_up]...
"""

import gzip
import pickle
import random
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import gpumemlab
from gpumemlab.model.sizes import GiB, MiB
from gpumemlab.model.trace import Trace, random_trace
from gpumemlab.programs.analyse.readers.traces import write_trace

DEVICE = "sim:h100"
JOBS = Path(__file__).parents[1] / "tests/data/jobs"
ERROR = "CUDA out of memory. Tried to allocate 2.00 GiB (GPU 0; 8.00 GiB total capacity; 6.00 GiB already allocated; "
ERROR += "1.00 GiB free; 6.50 GiB reserved in total by PyTorch)\n"


def seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def command(*words):
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True)
    if done.returncode not in (0, 1) or "Traceback" in done.stderr:  # 1 is a verdict, such as "does not fit"
        sys.exit(done.stderr)
    return time.perf_counter() - start


def gaps_trace(events):
    """A tenth as many open gaps as events, of many sizes, and churn among them."""
    draw, trace, gaps = random.Random(1), Trace(), events // 10
    for name in range(2 * gaps):
        trace.allocate(name, draw.randint(1, 60_000))
    for name in range(0, 2 * gaps, 2):
        trace.free(name)
    for turn in range((events - 3 * gaps) // 2):
        trace.allocate(f"churn{turn}", draw.randint(1, 60_000))
        if turn >= 100:
            trace.free(f"churn{turn - 100}")
    return trace


def cost(folder):
    for kind, make in {"random": lambda n: random_trace(1, n, 64 * MiB, 8 * GiB), "100,000 gaps": gaps_trace}.items():
        path, times = folder / "trace.csv", []
        for events in 100_000, 1_000_000:
            write_trace(path, make(events))
            times.append(median(command("-m", "gpumemlab", "cost", path, "--device", DEVICE) for _ in range(3)))
        print(f"cost, {kind}: a million events in {times[1]:.2f} s, {times[1] / times[0]:.1f}× the time of 100,000")
    if sys.platform == "linux":
        import resource

        print(f"cost's peak memory: {resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss // 1024} MiB")


def long_snapshot(job, entries=300_000):
    """A recorded history, run again and again. Each entry has a list of frames of its own, as PyTorch's have."""
    snapshot = pickle.loads(gzip.decompress((JOBS / f"{job}.pickle.gz").read_bytes()))
    snapshot.pop("external_annotations", None)  # they mark steps by times, which repeat here
    history = snapshot["device_traces"][0]
    events = [entry for entry in history if entry["action"] in ("alloc", "free_requested", "free_completed")]
    last_at = {entry["addr"]: entry for entry in events}
    live = [entry for entry in last_at.values() if entry["action"] == "alloc"]
    again = [entry | {"action": "free_completed"} for entry in live] + events
    history[:] = [entry for entry in history if entry["action"] != "oom"]
    while len(history) < entries:
        history += [entry | {"frames": list(entry["frames"])} for entry in again]
    return snapshot


def snapshots(folder):
    path = folder / "snapshot.pickle"
    peak_and_lines = f"import gpumemlab; job = gpumemlab.cost({str(path)!r}); print(job.peak_bytes, job.lines)"
    for frames, job in {"Python frames": "ragged-16-default", "C++ and Python frames": "leak-64-died"}.items():
        path.write_bytes(pickle.dumps(long_snapshot(job)))
        for name, words in {
            "a plain unpickle": ["-c", f"import pickle; snapshot = pickle.load(open({str(path)!r}, 'rb'))"],
            "the peak and its lines": ["-c", peak_and_lines],
            "cost": ["-m", "gpumemlab", "cost", path],
            "explain": ["-m", "gpumemlab", "explain", path],
        }.items():
            print(f"300,000 entries with {frames}, {name}: {median(command(*words) for _ in range(3)):.2f} s")


def plan(folder):
    draw = random.Random(2)
    each = [draw.randint(1, 3000) for _ in range(100_000)]
    counted = {"buffers": [{"name": "tiles", "size_per_item": 700, "count": len(each)}]}
    lines = (f"  - {{name: b{number}, size_per_item: {size}}}\n" for number, size in enumerate(each))
    listed = folder / "listed.yml"
    listed.write_text("buffers:\n" + "".join(lines))
    for kind, source in {
        "counted": counted,
        "from a function": lambda n: [n * s for s in each],
        "listed in a file": listed,
    }.items():
        print(f"plan, 100,000 buffers {kind}: {seconds(lambda source=source: gpumemlab.plan(source, DEVICE)):.2f} s")
    listed.write_text("buffers:\n" + "  - {size: 4}\n" * 1_000_001)
    start = time.perf_counter()
    with suppress(gpumemlab.InputError):
        gpumemlab.plan(listed, DEVICE)
    print(f"plan, a file of 1,000,001 buffers is rejected in {time.perf_counter() - start:.2f} s")


def start_up(folder):
    (folder / "error.txt").write_text(ERROR)
    (folder / "long.txt").write_text("step 1: loss 0.25, memory allocated 3 GiB\n" * 2_500_000 + ERROR)
    (folder / "plan.yml").write_text("buffers: [{name: work, size_per_item: 4 KiB, count: 3}]")
    for name, words in {
        "import": ["-c", "import gpumemlab"],
        "--help": ["-m", "gpumemlab", "--help"],
        "explain": ["-m", "gpumemlab", "explain", folder / "error.txt"],
        "explain, 100 MiB log": ["-m", "gpumemlab", "explain", folder / "long.txt"],
        "plan": ["-m", "gpumemlab", "plan", folder / "plan.yml"],
    }.items():
        print(f"{name}: {median(command(*words) for _ in range(3)):.2f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for part in cost, snapshots, plan, start_up:
            if part.__name__ in sys.argv or len(sys.argv) == 1:
                part(Path(scratch))
