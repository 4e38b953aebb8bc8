"""A log made searchable: without colours, escapes, prefixes and wraps."""

from __future__ import annotations

import re
from bisect import bisect_right
from itertools import accumulate
from typing import Any

from .wording import DROPPED, UNIT

_PREFIXES = (
    r"\[(?!Upstream|[^\]\n]{0,80} memory)[^\]\n]{0,80}\]:?",  # [rank0]:, but not a message in brackets
    r"\([^()\n]{0,60}pid=[^()\n]{0,60}\)",  # (Worker pid=12)
    r"\d{2,4}[-/]\d\d[-/]\d\d[T ]?|\d\d-\d\d(?= )",  # a date
    r"\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:?\d\d)?:?",  # a time
    r"[A-Z][a-z]{2} {1,2}\d\d? \d\d:\d\d:\d\d \S{1,60} \S{1,60}:",  # syslog
    r"(?:INFO|WARN|WARNING|ERROR|DEBUG|CRITICAL|FATAL)\b(?::[\w.]{1,60}:|:)?",
    r"std(?:out|err)\b(?: [FP]\b)?",  # Kubernetes
    r"[IWEF]\d{4} [\d:. ]{1,50}|[\w./-]{1,120}:\d{1,6}\]|[IWEF](?= )",  # glog and pytest
    r"[\w.-]{1,60}[ \t]{1,20}\|",  # Docker Compose
    r"\d{1,4}:(?= )",  # srun
    r"- [\w.]{1,60} -(?= )|-(?= )",  # Python's logging
    r"[>|#]",  # quotations and comments
)
# Applied in order: a pattern, and what takes its place.
_CLEANING: Any = (
    (r"\\{1,8}u(00[0-9a-fA-F]{2}|2502)", lambda escape: chr(int(escape[1], 16))),
    (r'(?m)^\{"log": ?"|(?:\\r)?(?:\\n)?","stream":"std\w+","time":"[^"\n]*"\}$', ""),  # Docker's JSON lines
    (r"\\{1,8}[nr]|\r\n?|<br ?/?>", "\n"),
    (r"(?:\x1b|\\{1,8}(?:x1b|033|e)|#033|\^\[|␛|�)\[[0-9;]{0,20}[mK]|\[[0-9;]{1,20}m", ""),  # colours
    (r"\\{1,8}t|&nbsp;|│", " "),
    (rf"\\{{0,8}}[{DROPPED}]|\*\*", ""),
    (rf"(?m)^(?:[ \t]*(?:{'|'.join(_PREFIXES)})){{1,12}}", ""),
    (r"\d[\d.]{0,20} ?[KMGT](?:i?B)? \((\d+ ?(?:B|bytes))\)", r"\1"),  # of "1.5G (1610612736 bytes)", the exact one
    # Two numbers must not run together, unless the second is the end of a size that was wrapped.
    (r"(\d[.,]?)[ \t]+(?=\d)", r"\1; "),
    (rf"(?im)(\d[.,]?)[ \t]*\n(?=\s*\d)(?![ \t]*[\d.,]+ ?(?:(?:{UNIT})\b|$))", "\\1;\n"),
)


class Log:
    """`text` is the log in lower case and without white space; positions are in it."""

    def __init__(self, text: str) -> None:
        for pattern, replacement in _CLEANING:
            text = re.sub(pattern, replacement, text)
        self.lines = [line for line in text.lower().splitlines() if line.strip()]
        self.lines.append("")  # so that each has a next
        words = " ".join(self.lines).split()
        self.text = "".join(words)
        self._word_ends = set(accumulate(map(len, words)))
        self._line_ends = list(accumulate(sum(map(len, line.split())) for line in self.lines))

    def starts_word(self, position: int) -> bool:
        return position in self._word_ends or not self.text[position - 1 : position].isalpha()

    def has_space(self, start: int, end: int) -> bool:
        """Whether the stretch is several words on one line."""
        one_line = self.line_number(start) == self.line_number(end - 1)
        return one_line and not self._word_ends.isdisjoint(range(start + 1, end))

    def line_number(self, position: int) -> int:
        return bisect_right(self._line_ends, position)

    def ends_line(self, position: int) -> bool:
        """Whether only punctuation follows on the line."""
        line_end = self._line_ends[self.line_number(position - 1)]
        return not self.text[position:line_end].strip(".,;)}]")
