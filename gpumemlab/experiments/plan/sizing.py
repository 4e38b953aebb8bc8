"""The search for the largest n that fits."""

from __future__ import annotations

from collections.abc import Callable

from ...model.errors import InputError

MAX_N = 1 << 50
SECANT_STEPS = 12
MAX_GROWTH = 1024  # of n in one step, since a function may build a list that long
FLAT_STRIDE = 8  # where the cost did not move, the next step is this many times the last


class NeverGrows(InputError):
    """Every n fits."""


def largest_n(price: Callable[[int], tuple[int, bool]], room: int, start: int = 1) -> int:
    """An n for which `price(n)`, a cost and whether it fits, says yes while n + 1 says no; 0 if n = 1 does not fit.

    Costs are nearly linear and pricing can be slow, so this follows secants for a while before it bisects.
    """
    fitting, failing = 0, None
    n, last_n, last_cost, steps = max(1, start), 0, 0, 0
    while True:
        cost, fits = price(n)
        if fits:
            fitting = n
        else:
            failing = n
        if failing == fitting + 1:
            return fitting
        if fitting >= MAX_N:
            raise NeverGrows("the cost never grows with n")

        slope = (cost - last_cost) / (n - last_n)
        if slope > 0:
            guess = n + int((room - cost) // slope)
        else:
            stride = FLAT_STRIDE * abs(n - last_n)
            guess = n + stride if fits else n - stride
        last_n, last_cost, steps = n, cost, steps + 1

        if failing is None:
            least = fitting + 1 if steps < SECANT_STEPS else 2 * fitting
            n = min(max(guess, least), MAX_GROWTH * fitting, MAX_N)
        elif steps < SECANT_STEPS and fitting <= guess <= failing:
            n = max(fitting + 1, min(guess, failing - 1))
        else:
            n = (fitting + failing) // 2
