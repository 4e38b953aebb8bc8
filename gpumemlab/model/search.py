"""The one search for where a test stops passing."""

from __future__ import annotations

from collections.abc import Callable

from .sizes import MAX_BYTES


def largest(
    passes: Callable[[int], bool], guess: int = 1, limit: int = MAX_BYTES, step: int = 1, precision: float = 0
) -> int:
    """The largest multiple of `step`, up to `limit`, that passes the test; 0 if none does.

    The search moves away from `guess` in doubling strides and then bisects, so a right guess costs two tries.
    It never tries 0, or any n twice. Even where the test is not monotonic, the result passed and the next one failed.
    With a `precision`, such as 0.01, the first stride is that share of `guess`, and it stops that near a failure.
    """
    last = limit // step
    good = 0
    bad = last + 1
    n = max(1, min(guess, limit) // step)
    stride = max(1, int(precision * n))
    near_enough = 1.0
    while bad - good > near_enough:
        if passes(n * step):
            good = n
            n = min(n + stride, last)
        else:
            near_enough = max(1, precision * n)
            bad = n
            n -= stride
        stride *= 2
        if not good < n < bad:
            n = (good + bad) // 2
    return good * step
