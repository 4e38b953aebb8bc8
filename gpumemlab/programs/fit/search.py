"""The search for the largest n that lasts. Here n counts in units of `multiple_of`.

Probes are short tries that find where the job's peak meets the room. From there, long tries go down to the first n
that lasts. They go down in small steps, since near the limit a smaller n may fail where a larger one lasts.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, repeat
from math import isqrt
from typing import Protocol

from .growth import Curve, Point, rising, trusted_curve

OPENING = 8, 24  # the second and third probes, as multiples of the first
FAR = 64  # a curve is followed for at most this many times the growth seen so far
NEARLY_FULL = 0.75
SMALL_STEPS = 8  # down, before they start to double
# How well a curve must have predicted the last peak, to be followed to the limit or only for one more step.
ERROR_FOR_A_LEAP, ERROR_FOR_A_STEP = 0.005, 0.02


@dataclass(frozen=True)
class Pace:
    aim: float  # the share of the room that the first estimate fills
    step: float  # sizes closer than this share are not told apart
    leap: int  # the most that n is multiplied by from one probe to the next


PLAIN = Pace(aim=0.996, step=0.01, leap=4096)  # what the aim leaves absorbs the rounding to pages
# An optimizer's state fragments the cache, so the very top does not last. At small n, the optimizer's own peak hides
# how the batch grows.
TRAINING = Pace(aim=0.98, step=0.025, leap=8)


class Trials(Protocol):
    room_bytes: int | None

    @property
    def trains(self) -> bool:
        """Whether the job steps an optimizer."""

    def probe(self, n: int) -> int | None:
        """The job's peak: 0 where that cannot be seen, and None if it ran out of memory."""

    def confirm(self, n: int) -> int | None:
        """As `probe`, for as many runs in a row as it takes to show that n lasts."""


class Search:
    def __init__(self, trials: Trials, most: int) -> None:
        self._trials, self._most = trials, most
        self._ran: list[Point] = []  # in rising order of n
        self._refused = most + 1  # the least n that a probe failed at

    def largest(self, start: int) -> int:
        """0 if not even n = 1 lasts."""
        if not self._halve_until_it_runs(start):
            return 0
        lasting = 0
        while True:
            n = self._probe_for_the_limit()
            if n == lasting:
                return n
            peak = self._trials.confirm(n)
            if peak is None:
                return self._descend(n, lasting)
            lasting = n
            if n > self._last.n:  # it may prove further from the limit than the curve said
                self._ran.append(Point(n, peak))

    @property
    def _last(self) -> Point:
        return self._ran[-1]

    @property
    def _pace(self) -> Pace:
        return TRAINING if self._trials.trains else PLAIN

    @property
    def _bracketed(self) -> bool:
        return self._refused <= self._most

    def _step_up(self) -> int:
        return self._last.n + max(1, int(self._pace.step * self._last.n))

    def _filled(self, share: float, room: int) -> float:
        """The peak that takes this share of what the first probe left."""
        base = self._ran[0].peak_bytes
        return base + share * (room - base)

    def _probe(self, n: int) -> None:
        peak = self._trials.probe(n)
        if peak is None:
            self._refused = n
        else:
            self._ran.append(Point(n, peak))

    def _halve_until_it_runs(self, n: int) -> bool:
        while n and not self._ran:
            self._probe(n)
            n //= 2
        return bool(self._ran)

    def _probe_for_the_limit(self) -> int:
        """The n to confirm: one that a curve can be trusted for, or else the largest that ran."""
        while not self._at_the_limit():
            if estimate := self._estimate():
                return estimate
            n = max(self._last.n + 1, self._next_probe())
            self._probe(min(n, self._most))
        return self._last.n

    def _at_the_limit(self) -> bool:
        if self._last.n == self._most:
            return True
        if self._bracketed:
            return self._refused <= self._step_up()
        curve, room = trusted_curve(self._ran, ERROR_FOR_A_STEP), self._trials.room_bytes
        return curve is not None and room is not None and curve(self._step_up()) > room

    def _estimate(self) -> int | None:
        curve, room = trusted_curve(self._ran, ERROR_FOR_A_LEAP), self._trials.room_bytes
        if not curve or not room or self._bracketed or self._last.peak_bytes < self._filled(1 / FAR, room):
            return None
        return max(self._last.n + 1, curve.reach(self._filled(self._pace.aim, room), self._most))

    def _next_probe(self) -> int:
        if self._bracketed:
            return self._split_the_bracket()
        room = self._trials.room_bytes
        if not room or len(rising(self._ran)) < 2:
            return self._grow_blindly()
        peak, aim = self._last.peak_bytes, self._filled(self._pace.aim, room)
        if peak <= self._ran[-2].peak_bytes and peak > NEARLY_FULL * room:  # on a plateau a curve would only creep
            return self._grow_blindly()
        if len(self._ran) <= len(OPENING):
            return min(self._grow_blindly(), self._follow_the_curve(aim))
        if peak < self._filled(1 / FAR, room):
            return self._follow_the_curve(self._filled(1 / 8, room))
        if peak < self._filled(1 / 3, room):  # one more cheap point, at twice the growth, may show a curve to trust
            return self._follow_the_curve(2 * peak - self._ran[0].peak_bytes)
        return max(self._follow_the_curve(aim), self._step_up())

    def _split_the_bracket(self) -> int:
        low, high = self._last.n, self._refused
        return (low + high) // 2 if high <= 4 * low else isqrt(low * high)

    def _grow_blindly(self) -> int:
        room = self._trials.room_bytes
        if len(self._ran) <= len(OPENING):
            return OPENING[len(self._ran) - 1] * self._ran[0].n
        if room and self._last.peak_bytes > NEARLY_FULL * room:
            return self._last.n * 9 // 8
        return 4 * self._last.n

    def _follow_the_curve(self, peak_bytes: float) -> int:
        most = min(self._most, self._pace.leap * self._last.n)
        return Curve.through(rising(self._ran)[-3:]).reach(peak_bytes, most)

    def _descend(self, failing: int, lasting: int) -> int:
        """The first n below `failing` that lasts; `lasting` is one that is known to, or 0."""
        for share in _steps_down(self._pace.step):
            n = failing - max(1, int(share * failing))
            if n <= lasting:
                break
            if self._trials.confirm(n) is not None:
                lasting = n
                break
            failing = n
        return self._climb_back(lasting, failing)

    def _climb_back(self, lasting: int, failing: int) -> int:
        """Bisect what a long step down passed over."""
        while failing - lasting > max(1, self._pace.step * failing):
            n = (lasting + failing) // 2
            if self._trials.confirm(n) is None:
                failing = n
            else:
                lasting = n
        return lasting


def _steps_down(step: float) -> Iterator[float]:
    """Past the band that a cache's fragments explain, the steps double."""
    yield from repeat(step, SMALL_STEPS)
    for doublings in count(1):
        yield step * 2**doublings
