"""The command line. A command imports only what it needs."""

from __future__ import annotations

import argparse
import json
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from . import __version__, commands
from .experiments import NAMES
from .model.errors import InputError, OutOfMemory, RunError, Skipped, unknown


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        if action.choices and value not in action.choices:
            raise unknown("command", value, action.choices)


def _parser() -> _Parser:
    parser = _Parser(prog="gpumemlab", description="Why is CUDA out of memory when memory is free, and what will fit?")
    parser.add_argument("--version", action="version", version=__version__)
    chooser = parser.add_subparsers(dest="command", metavar="COMMAND")

    def command(name: str, summary: str, *shared: str) -> Callable[..., Any]:
        add = chooser.add_parser(name, help=summary, description=summary).add_argument
        if "device" in shared:
            add("--device", metavar="D", help="auto (the default), cuda:N, a UUID, sim:NAME or sim:PATH")
        if "tls" in shared:
            for option, what in ("ca", "the authority's certificate"), ("cert", "our certificate"), ("key", "our key"):
                add(f"--tls-{option}", metavar="PEM", help=what)
        if "json" in shared:
            add("--json", action="store_true", help="print only JSON")
        return add

    add = command("run", "run experiments as notebooks, and write the report", "device", "json")
    add("experiments", nargs="*", metavar="EXPERIMENT", help=f"by default all: {', '.join(NAMES)}")
    add("-p", "--parameter", nargs=2, action="append", default=[], metavar=("NAME", "VALUE"), help="set a parameter")
    add("--out", metavar="DIR", default="results", help="each run gets a new folder here (default: results)")
    add = command("lab", "copy the missing notebooks to a folder and open JupyterLab; other options go to Jupyter")
    add("folder", nargs="?", metavar="DIR", default="gpumemlab-notebooks", help="default: gpumemlab-notebooks")
    add("--port", help="Jupyter's port; write its other options as --name=value")
    command("devices", "list GPUs and simulated profiles", "json")
    add = command("cost", "what a trace costs", "device", "json")
    add("trace", metavar="TRACE", help="a CSV with op, id and size; RMM's log; or a PyTorch snapshot")
    add("--allocator", metavar="A", help="malloc (the default), async, cupy-pool, torch, pinned or managed")
    add("--timeline", metavar="OUT.csv", help="write a row for each event")
    add("--plot", metavar="OUT.png", help="draw the timeline")
    add = command("plan", "the largest n that fits", "device", "json")
    add("plan", metavar="PLAN.yml")
    add("--verify", action="store_true", help="allocate it in a worker process")
    add("--allow-fill", action="store_true", help="verify even on a GPU that is shared or drives a display")
    add = command("explain", "name the cause of an out-of-memory error", "json")
    add("file", nargs="?", metavar="FILE", default="-", help="a message or a log (default: standard input)")
    add = command("sweep", "run a grid of experiments on Dask; resumes", "tls", "json")
    add("sweep", metavar="SWEEP.yml")
    add("--scheduler", metavar="ADDRESS", help="default: a local cluster")
    add("--out", metavar="DIR", default="results", help="default: results")
    add("--dry-run", action="store_true", help="only list the runs")
    add = command("scheduler", "start Dask's scheduler, on loopback unless it has TLS", "tls")
    add("address", nargs="?", metavar="ADDRESS", default="127.0.0.1:8786", help="default: 127.0.0.1:8786")
    add = command("worker", "start one Dask worker per GPU of this machine", "tls")
    add("address", metavar="ADDRESS", help="the scheduler's")
    add("--port", type=int, default=0, help="the first worker's own port, for a tunnel or firewall")
    add = command("report", "build the HTML site from results", "json")
    add("folders", nargs="+", metavar="DIR")
    add("--out", metavar="DIR", help="default: report, in the first DIR")
    add = command("compare", "what differs between two runs or profiles; exits 1 on drift", "json")
    add("a", metavar="A")
    add("b", metavar="B")
    return parser


def _run(argv: list[str] | None) -> int:
    arguments, rest = (parser := _parser()).parse_known_args(argv)
    if arguments.command == "run":  # an experiment may follow an option
        arguments.experiments += [word for word in rest if not word.startswith("-")]
        rest = [word for word in rest if word.startswith("-")]
    if rest and arguments.command != "lab":
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if not arguments.command:
        parser.print_help()
        return 0
    arguments.rest = rest
    answer = getattr(commands, arguments.command)(arguments)
    if getattr(arguments, "json", False):
        print(json.dumps(answer.data(), default=lambda value: str(value) if isinstance(value, Path) else int(value)))
    elif text := answer.text():
        print(text)
    sys.stdout.flush()
    return answer.code


def main(argv: list[str] | None = None) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up as Ctrl-C does
    for stream in sys.stdout, sys.stderr:
        getattr(stream, "reconfigure", dict)(errors="replace")
    try:
        return _run(argv)
    except KeyboardInterrupt:
        problem, code = "interrupted", commands.INTERRUPTED
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except InputError as error:
        problem, code = str(error), 2
    except (RunError, Skipped, OutOfMemory, OSError) as error:
        problem, code = str(error), 1
    print(f"gpumemlab: {' '.join(problem.splitlines())}", file=sys.stderr)
    return code
