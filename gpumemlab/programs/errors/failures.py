"""The failed allocations in a log, each with its figures."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from math import isclose

from .forms import BARE_HOST, FORMS, GENERAL, HARMLESS, UNSURE, VAGUE, Form
from .logs import Log
from .wording import NUMBER, UNIT, clue, pattern, read_size, sizes_in

REACH = 3000  # characters from an opening to its last detail
NEAR = 200  # characters between two parts of one message
LONGEST_LINE = 2000
MOST_REPEATS = 200  # of one wording; the last ones are read

_NEW_ERROR = re.compile(r"error:|traceback")
_MEMORY_WORD = re.compile(r"memory|buffer|vram|workspace|scratch|malloc")
_ASKED = r"(?:alloc(?:ate|ating|ation)?|request(?:ed|ing)?|need(?:s|ed)?|requir(?:es|ed)|size|wanted)"
_NOT_ASKED = r"(?:free|total|avail\w*|used|in use|limit|capacity|allocated|reserved|left|remaining|have|has|only|with)"
_SIZE = rf"(?<![\w.])({NUMBER} ?(?:{UNIT}|[kmg]|(?=-byte)))\b"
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
    failures: list[Failure] = []
    for mention in sorted(_mentions(log), key=lambda mention: mention.start):
        if not failures:
            failures.append(mention)
        elif _thrown_for(failures[-1], mention, log):
            continue
        elif _same_failure(failures[-1], mention, log):
            failures[-1] = _merged(failures[-1], mention)
        elif failures[-1].form is VAGUE and failures[-1].says_nothing:
            failures[-1] = mention  # the one before was a title, or the head of a traceback
        else:
            failures.append(mention)
    return failures


def _mentions(log: Log) -> Iterator[Failure]:
    """Each stretch of the text belongs to the first form that matches it."""
    taken = bytearray(len(log.text))  # 1 for each character that a form has matched
    for form in FORMS:
        for opening in form.openings:
            for mention in _matches(form, opening, log):
                if taken.find(1, mention.start, mention.end) >= 0:
                    continue
                taken[mention.start : mention.end] = b"\1" * (mention.end - mention.start)
                if form is not HARMLESS:
                    yield mention


def _matches(form: Form, opening: str, log: Log) -> Iterator[Failure]:
    if clue(opening) not in log.text:
        return
    begins_with_a_size = opening.startswith("{")
    for match in deque(pattern(opening).finditer(log.text), maxlen=MOST_REPEATS):
        if not begins_with_a_size and not log.starts_word(match.start()):
            continue
        if opening.isalpha() and log.has_space(match.start(), match.end()):  # "memory error" is no MemoryError
            continue
        if form.ends_line and not log.ends_line(match.end()):
            continue
        mention = Failure(form, match.start(), match.end(), sizes_in(match))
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
    start, stop = mention.end, mention.end + REACH
    for opening in mention.form.openings:
        if following := pattern(opening).search(log.text, start, stop):
            stop = following.start()
    for detail in mention.form.details:
        for match in pattern(detail).finditer(log.text, start, stop):
            sizes = sizes_in(match)
            mention.end = max(mention.end, match.end())
            if "process" not in sizes:
                mention.figures |= sizes
                break
            mention.processes.append(sizes["process"])


def _line_of(mention: Failure, log: Log) -> str:
    """With the next line, if this one breaks off before its size."""
    first, last = log.line_number(mention.start), log.line_number(mention.end - 1)
    ending = log.lines[last][-20:].rstrip()
    following = log.lines[last + 1].lstrip() if last + 1 < len(log.lines) else ""
    size_follows = re.search(rf"\b(?:{_ASKED}|to|of)$", ending)
    unit_follows = ending[-1:].isdigit() and re.match(rf"[\d.,]* ?(?:{UNIT})\b", following)
    if size_follows or unit_follows:
        last += 1
    return " ".join(line[-LONGEST_LINE:] for line in log.lines[first : last + 1])


def _request_in(line: str) -> dict[str, int]:
    for request in _REQUESTS:
        if match := re.search(request, line):
            return {"request": read_size(match[1])}
    return {}


def _thrown_for(first: Failure, second: Failure, log: Log) -> bool:
    """A library reports the GPU's failure, and then throws a plain bad_alloc, which is no second failure in RAM."""
    later_line = log.line_number(second.start) > log.line_number(first.end - 1)
    return second.form is BARE_HOST and later_line and _follows(first, second, REACH, log)


def _follows(first: Failure, second: Failure, most_between: int, log: Log) -> bool:
    return second.start - first.end < most_between and not _NEW_ERROR.search(log.text, first.end, second.start)


def _same_failure(first: Failure, second: Failure, log: Log) -> bool:
    """Whether the second mention only tells more of the first, or repeats it."""
    same_line = log.line_number(first.end - 1) == log.line_number(second.start)
    if same_line and (first.form in GENERAL or second.form in GENERAL):
        return True
    near = _follows(first, second, NEAR, log)
    if first.request is not None and second.request is not None:
        return isclose(first.request, second.request, rel_tol=0.01) and _one_only_repeats(first, second, near)
    if second.form.cause and second.form.cause != first.form.cause:
        return near and first.says_nothing
    if first.form.warning and not second.form.warning:
        return False
    if second.request is not None:  # the size follows the words of failure, as in NCCL's two lines
        return near and not first.form.cause
    return near or _related(first, second)


def _one_only_repeats(first: Failure, second: Failure, near: bool) -> bool:
    """Two mentions of one size are one failure, unless each brings further figures of its own."""
    if set(second.figures) == {"request"}:
        return near or _related(first, second)
    return near and set(first.figures) == {"request"}


def _related(first: Failure, second: Failure) -> bool:
    """Wrappers and summaries repeat an error in vague words, however many lines later."""
    return second.form in (VAGUE, UNSURE) or second.form.library == first.form.library


def _merged(first: Failure, second: Failure) -> Failure:
    """The more telling of the two, with the figures of both."""
    lesser, better = sorted((first, second), key=_worth)
    return Failure(better.form, first.start, second.end, lesser.figures | better.figures, better.processes)


def _worth(failure: Failure) -> tuple[bool, bool, int, int]:
    """A proven cause counts most, then a known library, then more figures, then the more exact form."""
    form = failure.form
    return bool(form.cause), form not in GENERAL, len(failure.figures), -FORMS.index(form)
