"""How a job's peak grows with n, judged from the peaks so far."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass
from typing import NamedTuple


class Point(NamedTuple):
    n: int
    peak_bytes: int


@dataclass(frozen=True)
class Curve:
    """A line through two points, or a parabola through three, in Newton's form."""

    last: Point
    before: Point
    slope: float
    bend: float

    @classmethod
    def through(cls, points: list[Point]) -> Curve:
        before, last = points[-2:]
        slope, bend = _slope(before, last), 0.0
        if len(points) == 3:
            first = points[0]
            # Bending down, it might never reach the room.
            bend = max(0.0, (slope - _slope(first, before)) / (last.n - first.n))
        return cls(last, before, slope, bend)

    def __call__(self, n: int) -> float:
        return self.last.peak_bytes + (n - self.last.n) * (self.slope + self.bend * (n - self.before.n))

    def reach(self, peak_bytes: float, most: int) -> int:
        """The largest n, from the last point's up to `most`, whose peak is at most this."""
        return self.last.n + bisect_right(range(self.last.n + 1, most + 1), peak_bytes, key=self)


def _slope(a: Point, b: Point) -> float:
    return (b.peak_bytes - a.peak_bytes) / (b.n - a.n)


def rising(points: list[Point]) -> list[Point]:
    """Without the points whose peak a later one does not exceed."""
    kept: list[Point] = []
    for point in points:
        kept = [earlier for earlier in kept if earlier.peak_bytes < point.peak_bytes] + [point]
    return kept


def trusted_curve(points: list[Point], error: float) -> Curve | None:
    """The line or parabola through the last points, if one of its kind predicted the last from those before it.

    `error` is how far off it may have been, as a share of the growth that it predicted.
    """
    *earlier, last = points
    misses = {}
    for count in 2, 3:
        if len(earlier) >= count:
            misses[count] = abs(Curve.through(earlier[-count:])(last.n) - last.peak_bytes)
    if not misses or min(misses.values()) >= error * (last.peak_bytes - earlier[-1].peak_bytes):
        return None
    count = min(misses, key=lambda count: misses[count])
    return Curve.through(points[-count:])
