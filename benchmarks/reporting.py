"""Sites of 1,000 runs, curves and notebooks included: from the command to the report, then again with one run added.

python benchmarks/reporting.py
"""

import itertools
import random
import resource
import secrets
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gpumemlab
from gpumemlab.experiments import NAMES
from gpumemlab.results.results import Bundle

# As large as an executed notebook's page: 20 kB of markup to scrub, and 130 kB of pictures.
NOTEBOOK = (
    b'<span class="n">size</span> = a / b\n' * 550 + b'<img src="data:image/png;base64,' + b"iV/B" * 32_500 + b'">'
)
AXES = {
    "allocation-sweep": ("small_size", "small_count"),
    "device-heap": ("block_size", "threads"),
    "fragmentation": ("block_size", "seed"),
    "launch-cost": ("stack", "fft_batch"),
}


def varied(findings, chance):
    """No two GPUs, settings or allocators agree, so that nothing is drawn once for several."""
    if isinstance(findings, dict):
        return {name: varied(value, chance) for name, value in findings.items()}
    return findings + chance.randrange(1 << 20) if type(findings) is int else findings


def save(model, out, gpu, chance, **parameters):
    """A copy of a simulated result that stands for another GPU and setting."""
    record = model.record
    changes = {
        "id": secrets.token_hex(8),
        "device": f"sim:gpu{gpu}.json",
        "parameters": record.parameters | parameters,
        "findings": varied(record.findings, chance),
    }
    Bundle(record.model_copy(update=changes), {**model.files, "notebook.html": NOTEBOOK}).save(out)


def sweep(models, out, names, gpus, values):
    chance = random.Random(0)
    for name, gpu, first, second in itertools.product(names, range(gpus), range(values), range(values)):
        save(models[name], out, gpu, chance, **dict(zip(AXES[name], (1024 << first, second + 1), strict=True)))


def fleet(models, out):
    chance = random.Random(0)
    for number, name in zip(range(1000), itertools.cycle(NAMES)):
        save(models[name], out, number // len(NAMES) % 20, chance)


def timed_report(folder):
    before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    subprocess.run([sys.executable, "-m", "gpumemlab", "report", folder], check=True, stdout=subprocess.DEVNULL)
    seconds, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    return f"{seconds:.1f} s ({after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime:.1f} s of CPU)"


if __name__ == "__main__":
    models = {name: getattr(gpumemlab, name.replace("-", "_"))("sim:h100").bundle() for name in NAMES}
    cases = {
        "device-heap, 10 × 10 on 10 GPUs": lambda out: sweep(models, out, ["device-heap"], 10, 10),
        "four experiments, 5 × 5 on 10 GPUs": lambda out: sweep(models, out, AXES, 10, 5),
        "all seven, repeated on 20 GPUs": lambda out: fleet(models, out),
    }
    for title, make in cases.items():
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            make(folder)
            first = timed_report(folder)
            save(models["device-heap"], folder, 0, random.Random(1))
            plots = sum(page.read_bytes().count(b"<img") for page in folder.glob("report/curves/*/index.html"))
            print(f"{title}: {first}, with {plots} plots; one run added: {timed_report(folder)}", flush=True)
