"""What each command does."""

from __future__ import annotations

import os
import sys
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from .model.errors import InputError

INTERRUPTED = 130


class Answer(NamedTuple):
    """Only the form that is asked for is made."""

    text: Callable[[], str] = str
    data: Callable[[], Any] = dict
    code: int = 0


def run(arguments: Namespace) -> Answer:
    from .batch import runner
    from .batch.progress import progress_bar

    jobs = runner.jobs_for(
        arguments.experiments, "auto" if arguments.device is None else arguments.device, arguments.parameter
    )
    target = jobs[0].target
    with progress_bar(len(jobs)) as finished:
        done = runner.run(jobs, arguments.out, finished)
    if target.note and arguments.json:
        print(target.note, file=sys.stderr)

    def text() -> str:
        blocks = [
            "\n  ".join([*record.lines(), *(f"  {line}" for line in record.code.splitlines() if line)])
            for record in done.records
        ]
        paths = [f"Profile: {done.profile}"] * bool(done.profile) + [f"Report:  {done.report}"]
        return "\n\n".join([*filter(None, [target.note]), *blocks, "\n".join(paths)])

    shown = {"status", "reason", "findings", "skipped", "summary", "seconds"}
    data: dict[str, Any] = {
        "report": done.report,
        "profile": done.profile,
        "folder": done.folder,
        "simulated": target.simulated,
    }
    data |= {"device": target.spec, "experiments": {r.experiment: r.model_dump(include=shown) for r in done.records}}
    failed = any(record.status == "failed" for record in done.records)
    return Answer(text, lambda: data, INTERRUPTED if done.interrupted else int(failed))


def lab(arguments: Namespace) -> Answer:
    from .batch.notebooks import open_lab

    open_lab(arguments.folder, [f"--port={arguments.port}"] * bool(arguments.port) + arguments.rest)
    return Answer()


def devices(arguments: Namespace) -> Answer:
    from .devices import nvml
    from .devices.targets import SIMULATED, resolve, visible_gpus
    from .model.text import text_table

    gpus = [
        {"device": f"cuda:{g.ordinal}", "name": g.name, "nvml_index": g.nvml_index, "uuid": g.uuid, "driver": g.driver}
        | {"free_bytes": nvml.usage(g.spec).free_bytes}
        for g in visible_gpus()
    ]
    profiles = [
        {
            "device": name,
            "name": p.name,
            "figures": p.origin,
            "total_bytes": p.total_bytes,
            "allocators": ", ".join(p.allocators),
        }
        for name in SIMULATED
        if (p := resolve(name).profile)
    ]
    found = text_table(gpus) or "No NVIDIA GPU was found, so auto is sim:h100."
    return Answer(
        lambda: f"{found}\n\nSimulated:\n{text_table(profiles)}", lambda: {"gpus": gpus, "simulated": profiles}
    )


def cost(arguments: Namespace) -> Answer:
    from .api.costing import cost
    from .store.files import writable_folder, write_file

    for path in map(Path, filter(None, [arguments.timeline, arguments.plot])):
        if path.is_dir() or (path.exists() and os.path.exists(arguments.trace) and path.samefile(arguments.trace)):
            raise InputError(f"cannot write to {path}: it is {'a folder' if path.is_dir() else 'the trace itself'}")
        writable_folder(path.parent)
    priced = cost(arguments.trace, arguments.allocator, arguments.device)
    if arguments.timeline:
        priced.save_timeline(arguments.timeline)
    if arguments.plot:
        write_file(Path(arguments.plot), priced.plot().png())
    return Answer(priced.__repr__, priced.to_dict)


def plan(arguments: Namespace) -> Answer:
    from .api.planning import plan

    made = plan(arguments.plan, "auto" if arguments.device is None else arguments.device)
    if not arguments.verify:
        return Answer(made.__repr__, made.to_dict, int(not made.fits))
    proof = made.verify(arguments.allow_fill)
    outcome = f"the plan {'allocates' if proof['allocates'] else 'does not allocate'}"
    if proof["next_allocates"] is not None:
        outcome += f", and the next n {'allocates too' if proof['next_allocates'] else 'does not'}"
    where = "the simulator" if made.target.simulated else "the GPU"
    line = f"{'Verified' if proof['as_predicted'] else 'NOT as predicted'} on {where}: {outcome}."
    good = made.fits and proof["as_predicted"]
    return Answer(
        lambda: f"{made!r}\n\n{line}",
        lambda: made.to_dict() | {"verified": proof["as_predicted"], "proof": proof},
        int(not good),
    )


def explain(arguments: Namespace) -> Answer:
    from .advice.explain import MAX_LOG_BYTES, explain
    from .model.reading import read_bytes

    if arguments.file != "-":
        log = read_bytes(Path(arguments.file), MAX_LOG_BYTES)
    else:
        if sys.stdin.isatty():
            print("Paste the error, then press Ctrl-D (on Windows, Ctrl-Z and Enter).", file=sys.stderr)
        log = sys.stdin.buffer.read(MAX_LOG_BYTES + 1)
    found = explain(log.decode(errors="replace"))
    return Answer(found.__repr__, found.to_dict)


def _tls(arguments: Namespace) -> tuple[str | None, str | None, str | None]:
    return arguments.tls_ca, arguments.tls_cert, arguments.tls_key


def sweep(arguments: Namespace) -> Answer:
    from .batch.sweep import sweep

    done = sweep(
        arguments.sweep,
        out=arguments.out,
        scheduler=arguments.scheduler,
        tls=_tls(arguments),
        dry_run=arguments.dry_run,
    )
    return Answer(done.__repr__, lambda: vars(done), INTERRUPTED if done.interrupted else int(bool(done.failed)))


def scheduler(arguments: Namespace) -> Answer:
    from .batch.cluster import serve_scheduler

    serve_scheduler(arguments.address, _tls(arguments))
    return Answer()


def worker(arguments: Namespace) -> Answer:
    from .batch.cluster import serve_workers

    serve_workers(arguments.address, _tls(arguments), arguments.port)
    return Answer()


def report(arguments: Namespace) -> Answer:
    from .batch.site import build_site
    from .store.results import is_site

    first = Path(arguments.folders[0])
    site = build_site(arguments.folders, arguments.out or (first if is_site(first) else first / "report"))
    for problem in site.damaged:
        print(f"gpumemlab: left out a damaged result: {problem}", file=sys.stderr)
    data = {"report": site.index, "runs": site.runs, "damaged": site.damaged}
    return Answer(lambda: f"Report of {site.runs:,} runs: {site.index}", lambda: data)


def compare(arguments: Namespace) -> Answer:
    from .store.compare import compare

    found = compare(arguments.a, arguments.b)
    return Answer(found.__repr__, lambda: vars(found), int(found.drift))
