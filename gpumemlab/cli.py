"""The command line: one function per command, which imports only what it needs and returns the exit code."""

import json
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import gpumemlab

from .experiments import NAMES
from .model.errors import InputError, OutOfMemory, RunError, Skipped
from .plots.answer import Answer

FINE, FAILED, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130

Json = Annotated[bool, Option("--json", help="print only JSON")]
Device = Annotated[str | None, Option(metavar="D", help="auto (the default), cuda:N, a UUID, sim:NAME or sim:PATH")]
Capacity = Annotated[str | None, Option(metavar="SIZE", help="the memory for the allocator's pool alone")]
GpuMemory = Annotated[str | None, Option(metavar="SIZE", help="the GPU's total memory, as nvidia-smi shows it")]
Gpu = Annotated[int | None, Option(metavar="N", help="judge only this GPU of a recording")]
Settings = Annotated[str | None, Option(metavar="TEXT", help="PYTORCH_CUDA_ALLOC_CONF; by default a snapshot's own")]
Results = Annotated[str, Option(metavar="DIR", help="the folder for results")]
TlsCa = Annotated[str | None, Option(metavar="PEM", help="the authority's certificate")]
TlsCert = Annotated[str | None, Option(metavar="PEM", help="our certificate")]
TlsKey = Annotated[str | None, Option(metavar="PEM", help="our key")]

app = typer.Typer(add_completion=False, rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]})


def _answer(answer: Answer, as_json: bool, passed: object = True, interrupted: bool = False) -> int:
    """Print an answer, and return the exit code."""
    print(json.dumps(answer.to_dict(), default=_plain) if as_json else answer, flush=True)
    if interrupted:
        return INTERRUPTED
    return FINE if passed else FAILED


def _plain(value: Any) -> Any:
    """For JSON: a path, or one of NumPy's numbers."""
    return str(value) if isinstance(value, Path) else value.item()


@app.callback(invoke_without_command=True)
def _no_command(context: typer.Context, version: Annotated[bool, Option("--version")] = False) -> None:
    """Why is CUDA out of memory when memory is free, and what will fit?"""
    if version or not context.invoked_subcommand:
        print(gpumemlab.__version__ if version else context.get_help())
        raise typer.Exit


@app.command()
def run(
    experiments: Annotated[
        list[str] | None,
        Argument(
            metavar="EXPERIMENT",
            help=f"allocator-comparison, a notebook's path, or by default all of: {', '.join(NAMES)}",
        ),
    ] = None,
    parameters: Annotated[
        list[tuple[str, str]] | None, Option("-p", "--parameter", metavar="NAME VALUE", help="set a parameter")
    ] = None,
    device: Device = None,
    out: Results = "results",
    as_json: Json = False,
) -> int:
    """Run experiments as notebooks, and write the report."""
    from .report import running

    done = running.run(experiments or NAMES, device, parameters or [], out)
    if done.target.note and as_json:
        print(done.target.note, file=sys.stderr)
    return _answer(done, as_json, not done.failed, done.interrupted)


@app.command(context_settings={"ignore_unknown_options": True})
def lab(
    words: Annotated[list[str] | None, Argument(metavar="DIR", help="default: gpumemlab-notebooks")] = None,
    port: Annotated[int | None, Option(metavar="N", help="Jupyter's port")] = None,
) -> None:
    """Copy the missing notebooks to a folder and open JupyterLab. Any --name=value goes to Jupyter."""
    from .batch.lab import open_lab

    open_lab(words or [], port)


@app.command()
def devices(as_json: Json = False) -> None:
    """List GPUs and simulated profiles."""
    from .device.listing import DeviceList

    _answer(DeviceList(), as_json)


@app.command()
def cost(
    files: Annotated[list[Path], Argument(metavar="FILE", help="PyTorch snapshots, traces, RMM's logs, or a folder")],
    allocator: Annotated[str | None, Option(metavar="A", help="by default the trace's own, or malloc")] = None,
    settings: Settings = None,
    gpu_memory: GpuMemory = None,
    capacity: Capacity = None,
    gpu: Gpu = None,
    device: Device = None,
    timeline: Annotated[Path | None, Option(metavar="OUT.csv", help="write a row for each event")] = None,
    plot: Annotated[Path | None, Option(metavar="OUT.png", help="draw the timeline; also .svg, .pdf or .html")] = None,
    as_json: Json = False,
) -> int:
    """The minimum memory in which a recorded job runs. Exits 1 if it does not fit."""
    from .results.files import require_output

    for path in filter(None, [timeline, plot]):
        for file in files:
            require_output(path, source=file)
    priced = gpumemlab.cost(
        files, allocator, device, settings=settings, gpu_memory=gpu_memory, capacity=capacity, gpu=gpu
    )
    if timeline:
        priced.save_timeline(timeline)
    if plot:
        priced.save_plot(plot)
    return _answer(priced, as_json, priced.passed)


@app.command()
def explain(
    files: Annotated[
        list[Path] | None, Argument(metavar="FILE", help="an error or log (- is stdin), or snapshots and traces")
    ] = None,
    settings: Settings = None,
    gpu_memory: GpuMemory = None,
    capacity: Capacity = None,
    gpu: Gpu = None,
    device: Device = None,
    html: Annotated[Path | None, Option(metavar="PAGE", help="also write a recording's answer as one page")] = None,
    as_json: Json = False,
) -> int:
    """Name the cause of an out-of-memory error and its fix, or say what a recorded job's memory is made of."""
    source: Any = files
    if not files or files == [Path("-")]:
        source = sys.stdin.buffer
        if source.isatty():
            print("Paste the error, then press Ctrl-D (on Windows, Ctrl-Z and Enter).", file=sys.stderr)
    elif len(files) == 1:  # which may be a log
        source = files[0]
    answer: Any = gpumemlab.explain(
        source, settings=settings, gpu_memory=gpu_memory, capacity=capacity, gpu=gpu, device=device, html=html
    )
    cannot_tell = (gpu_memory or capacity) and answer.fits is None  # only a recording takes a budget
    return _answer(answer, as_json, not cannot_tell)


@app.command()
def fit(
    snapshots: Annotated[
        list[tuple[str, str]], Option("--from", metavar="N SNAPSHOT", help="a batch size and its snapshot; give two")
    ],
    gpu_memory: GpuMemory = None,
    capacity: Capacity = None,
    settings: Settings = None,
    multiple_of: Annotated[int, Option(metavar="N", help="consider only multiples of this")] = 1,
    device: Device = None,
    as_json: Json = False,
) -> int:
    """The largest batch size that fits, from PyTorch snapshots of smaller ones."""
    found = gpumemlab.fit(
        from_=snapshots,
        device=device,
        gpu_memory=gpu_memory,
        capacity=capacity,
        settings=settings,
        multiple_of=multiple_of,
    )
    return _answer(found, as_json, found.n)


@app.command(context_settings={"allow_interspersed_args": False})
def trace(
    command: Annotated[list[str], Argument(metavar="COMMAND", help="the program and its arguments, after --")],
    out: Annotated[Path | None, Option(metavar="FILE", help="the trace: a .csv, or for PyTorch a .pickle")] = None,
    steps: Annotated[int | None, Option(metavar="N", help="end the job after N optimizer steps")] = None,
) -> int:
    """Run a CUDA program unchanged, and account for all of its GPU memory."""
    traced = gpumemlab.trace(command, out, steps)
    print(traced, file=sys.stderr)  # standard output is the program's
    return traced.exit_code


@app.command()
def plan(
    file: Annotated[str, Argument(metavar="PLAN.yml")],
    device: Device = "auto",
    gpu_memory: GpuMemory = None,
    verify: Annotated[bool, Option("--verify", help="allocate it in a worker process")] = False,
    allow_fill: Annotated[bool, Option("--allow-fill", help="verify even on a shared or display GPU")] = False,
    as_json: Json = False,
) -> int:
    """The largest n whose buffers fit. Exits 1 if none does."""
    made = gpumemlab.plan(file, device, gpu_memory)
    as_predicted = made.verify(allow_fill)["as_predicted"] if verify else True
    return _answer(made, as_json, made.fits and as_predicted)


@app.command()
def sweep(
    file: Annotated[str, Argument(metavar="SWEEP.yml")],
    out: Results = "results",
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="default: this machine alone")] = None,
    rerun: Annotated[bool, Option("--rerun", help="also repeat the runs that are done")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="only list the runs")] = False,
    tls_ca: TlsCa = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
    as_json: Json = False,
) -> int:
    """Run a grid of experiments, here or on Dask. It resumes."""
    done = gpumemlab.sweep(
        file, out=out, scheduler=scheduler, tls=(tls_ca, tls_cert, tls_key), dry_run=dry_run, rerun=rerun
    )
    return _answer(done, as_json, not done.failed, done.interrupted)


@app.command()
def scheduler(
    address: Annotated[str, Argument(metavar="ADDRESS")] = "127.0.0.1:8786",
    tls_ca: TlsCa = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
) -> None:
    """Start Dask's scheduler, on loopback unless it has TLS."""
    from .batch.cluster import serve_scheduler

    serve_scheduler(address, (tls_ca, tls_cert, tls_key))


@app.command()
def worker(
    address: Annotated[str, Argument(metavar="ADDRESS", help="the scheduler's")],
    port: Annotated[int, Option(metavar="N", help="the worker's own port, for a tunnel or firewall")] = 0,
    tls_ca: TlsCa = None,
    tls_cert: TlsCert = None,
    tls_key: TlsKey = None,
) -> None:
    """Join a Dask scheduler with this machine's GPUs."""
    from .batch.cluster import serve_workers

    serve_workers(address, (tls_ca, tls_cert, tls_key), port)


@app.command()
def report(
    folders: Annotated[list[str], Argument(metavar="DIR")],
    out: Annotated[str | None, Option(metavar="DIR", help="default: report, in the first DIR")] = None,
    drop: Annotated[list[str] | None, Option(metavar="RUN", help="leave this run out, now and later")] = None,
    as_json: Json = False,
) -> None:
    """Build the HTML site from results."""
    from .report.site import build_site

    site = build_site(folders, out, drop=drop or [])
    for problem in site.damaged:
        print(f"gpumemlab: left out a damaged result: {problem}", file=sys.stderr)
    _answer(site, as_json)


@app.command()
def compare(
    a: Annotated[str, Argument(metavar="A")], b: Annotated[str, Argument(metavar="B")], as_json: Json = False
) -> int:
    """What differs between two runs, profiles or fleets (exits 1 on drift), or what grew between two recordings."""
    found = gpumemlab.compare(a, b)
    return _answer(found, as_json, found.passed)


def main(argv: list[str] | None = None) -> int:
    """Run a command. Typer gives the exit codes for an interrupt and for a closed pipe."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up as Ctrl-C does
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="replace")
    try:
        return typer.main.get_command(app)(argv, "gpumemlab", standalone_mode=False, windows_expand_args=False) or FINE
    except typer.TyperException as error:
        problem = f"{error.format_message()} (see gpumemlab --help)"
        code = BAD_INPUT
    except InputError as error:
        problem = str(error)
        code = BAD_INPUT
    except (RunError, Skipped, OutOfMemory, OSError) as error:
        problem = str(error)
        code = FAILED
    print("gpumemlab:", *problem.splitlines(), file=sys.stderr)
    return code
