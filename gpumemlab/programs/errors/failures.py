"""The failed allocations in a log, each with its figures."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import isclose
from operator import attrgetter

from ...model.pytorch import TORCH
from ...model.sizes import MiB
from ..cause import TOLERANCE, Figures
from .forms import BARE_HOST, FORMS, GENERAL, HARMLESS, UNSURE, VAGUE, Form
from .logs import Log
from .wording import NUMBER, UNIT, clue, pattern, read_size, sizes_in

REACH = 3000  # characters from an opening to its last detail
NEAR = 200  # characters between two parts of one message
LONGEST_LINE = 2000
SMALLEST_CONTEXT_BYTES = 128 * MiB
MOST_REPEATS = 200  # of one wording; the last ones are read

_NEW_ERROR = re.compile(r"error:|traceback")
_MEMORY_WORD = re.compile(r"memory|buffer|vram|workspace|scratch|malloc")
_ASKED = r"(?:alloc(?:ate|ating|ation)?|request(?:ed|ing)?|need(?:s|ed)?|requir(?:es|ed)|size|wanted)"
_NOT_ASKED = r"(?:free|total|avail\w*|used|in use|limit|capacity|allocated|reserved|left|remaining|have|has|only|with)"
_SIZE = rf"(?<![\w.])({NUMBER} ?(?:{UNIT}|[kmg]|(?=-byte)))\b"
# Two lines, of which the first ends before a size, or inside one.
_BREAKS_OFF = re.compile(rf"\b(?:{_ASKED}|to|of)\s*\n|\d\s*\n\s*[\d.,]* ?(?:{UNIT})\b")
# Tried in order on the line of a message whose form is unknown.
_REQUESTS = (
    # "allocate a buffer of 3 GiB"
    rf"{_ASKED}\W*?(?:(?:of|for|was|is|a|an|additional|memory|buffer|size)\W+?){{0,4}}{_SIZE}",
    # "3 GiB requested"
    rf"{_SIZE}\W*(?:were |was )?(?:requested|needed|required)",
    # "size=3000000", with no unit
    r"(?:malloc\(|\bsize(?: of)?[ :=]+|bytes ?[:=] ?|\brequested[ :=]+)(\d{4,20})(?![\w.]\w)",
    # "allocate the scratch space, 3 GiB", where no word says that it is another figure
    rf"{_ASKED}(?:(?!{_NOT_ASKED}).){{0,60}}?{_SIZE}(?!\W?{_NOT_ASKED})",
)


@dataclass
class Failure:
    form: Form
    start: int
    end: int
    figures: dict[str, int]
    processes: list[int] = field(default_factory=list)  # what each "Process N" holds

    @property
    def request(self) -> int | None:
        return self.figures.get("request")

    @property
    def says_nothing(self) -> bool:
        return not self.figures and not self.form.cause


def find_failures(text: str) -> list[Failure]:
    """In order. The lines that tell of one failure count once."""
    log = Log(text)
    mentions = sorted(_mentions(log), key=attrgetter("start"))
    failures = mentions[:1]
    for mention in mentions[1:]:
        last = failures[-1]
        same_line = log.line_number(last.end - 1) == log.line_number(mention.start)
        # A library reports the GPU's failure, and then throws a plain bad_alloc, which is no second failure in RAM.
        if mention.form is BARE_HOST and not same_line and _follows(last, mention, REACH, log):
            continue
        if _same_failure(last, mention, same_line, _follows(last, mention, NEAR, log)):
            failures[-1] = _merged(last, mention)
        elif last.form is VAGUE and last.says_nothing:
            failures[-1] = mention  # the one before was a title, or the head of a traceback
        else:
            failures.append(mention)
    return failures


def _mentions(log: Log) -> Iterator[Failure]:
    """Each stretch of the text belongs to the first form that matches it."""
    taken: set[int] = set()  # the positions that a form has matched
    for form in FORMS:
        for opening in form.openings:
            for mention in _matches(form, opening, log):
                stretch = range(mention.start, mention.end)
                if taken.isdisjoint(stretch):
                    taken.update(stretch)
                    if form is not HARMLESS:
                        yield mention


def _matches(form: Form, opening: str, log: Log) -> Iterator[Failure]:
    if clue(opening) not in log.text:
        return
    for match in deque(pattern(opening).finditer(log.text), maxlen=MOST_REPEATS):
        start, end = match.span()
        if not log.starts_word(start):
            continue
        if opening.isalpha() and log.has_space(start, end):  # "memory error" is no MemoryError
            continue
        if form.ends_line and not log.ends_line(end):
            continue
        mention = Failure(form, start, end, sizes_in(match))
        if form.details:
            _read_details(mention, log)
        if form in GENERAL:
            line = _line_of(mention, log)
            mention.figures = _request_in(line)
            if form is UNSURE and not mention.figures and not _MEMORY_WORD.search(line):
                continue
        yield mention


def _read_details(mention: Failure, log: Log) -> None:
    """They stop at the next message of the form, so that a cut one does not borrow its figures."""
    start = mention.end
    stop = mention.end + REACH
    for opening in mention.form.openings:
        if following := pattern(opening).search(log.text, start, stop):
            stop = following.start()
    for detail in mention.form.details:
        for match in pattern(detail).finditer(log.text, start, stop):
            mention.end = max(mention.end, match.end())
            if "{process}" not in detail:  # the only one that a message may have several of
                mention.figures |= sizes_in(match)
                break
            mention.processes += sizes_in(match).values()


def _line_of(mention: Failure, log: Log) -> str:
    """With the next line, if this one breaks off before its size."""
    first = log.line_number(mention.start)
    last = log.line_number(mention.end - 1)
    line = " ".join(log.lines[first : last + 1])[-LONGEST_LINE:]
    following = log.lines[last + 1][:LONGEST_LINE]
    return f"{line} {following}" if _BREAKS_OFF.search(f"{line}\n{following}") else line


def _request_in(line: str) -> dict[str, int]:
    for request in _REQUESTS:
        if match := re.search(request, line):
            return {"request": read_size(match[1])}
    return {}


def _follows(first: Failure, second: Failure, most_between: int, log: Log) -> bool:
    return second.start - first.end < most_between and not _NEW_ERROR.search(log.text, first.end, second.start)


def _same_failure(first: Failure, second: Failure, same_line: bool, near: bool) -> bool:
    """Whether the second mention only tells more of the first, or repeats it."""
    if same_line and (first.form in GENERAL or second.form in GENERAL):
        return True
    # Wrappers and summaries repeat an error in vague words, however many lines later.
    could_repeat = near or second.form in (VAGUE, UNSURE) or second.form.library == first.form.library
    if first.request is not None and second.request is not None:
        # Two mentions of one size are one failure, unless each brings further figures of its own.
        is_repeated = could_repeat and len(second.figures) == 1
        is_completed = near and len(first.figures) == 1
        return (is_repeated or is_completed) and isclose(first.request, second.request, rel_tol=0.01)
    if second.form.cause and second.form.cause != first.form.cause:
        return near and first.says_nothing
    if first.form.warning and not second.form.warning:
        return False
    if second.request is not None:  # the size follows the words of failure, as in NCCL's two lines
        return near and not first.form.cause
    return could_repeat


def _merged(first: Failure, second: Failure) -> Failure:
    """The more telling of the two, with the figures of both."""
    lesser, better = sorted((first, second), key=_worth)
    return Failure(better.form, first.start, second.end, lesser.figures | better.figures, better.processes)


def _worth(failure: Failure) -> tuple[bool, bool, int, int]:
    """A proven cause counts most, then a known library, then more figures, then the more exact form."""
    form = failure.form
    return bool(form.cause), form not in GENERAL, len(failure.figures), -FORMS.index(form)


def figures_of(failure: Failure) -> Figures:
    """The state of the GPU, from the figures that a message prints and those that follow from them."""
    return _completed(failure, **failure.form.implied | failure.figures)


def _completed(
    failure: Failure,
    request: int | None = None,
    total: int | None = None,
    free: int | None = None,
    used: int | None = None,
    allocated: int | None = None,
    cached: int | None = None,
    reserved: int | None = None,
    limit: int | None = None,
    own: int = 0,  # which a container may also show
    graphs: int = 0,
    **others: int,
) -> Figures:
    """`forms.py` says what each figure is."""
    if used is not None and total is not None:
        free = max(0, total - used)
    elif used is not None and free is not None:
        total = used + free
    if allocated is not None and cached is not None:
        reserved = allocated + cached
    if not own and total and free is not None and allocated is not None:
        own = _own_among(failure.processes, total - free, reserved or allocated)
    segment = TORCH.segment(TORCH.rounded(request)) if request and failure.form.library == "torch" else None
    return Figures(request, segment, total, free, allocated, reserved, limit, process=own, private_pools=graphs)


def _own_among(processes: list[int], used: int, pool: int) -> int:
    """In a container PyTorch does not know its own pid, and lists itself as "Process N". It is 0 if none can be it."""
    could_be_unlisted = used - sum(processes) >= pool + SMALLEST_CONTEXT_BYTES
    if could_be_unlisted or not processes:
        return 0
    large_enough = [size for size in processes if size >= pool * (1 - TOLERANCE)]
    return min(large_enough, default=max(processes))
