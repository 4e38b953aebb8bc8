"""The search for the largest n that fits."""

from __future__ import annotations

from collections.abc import Callable

from ..model.errors import InputError

MAX_N = 1 << 50


def largest_n(price: Callable[[int], tuple[int, bool]], room: int) -> int:
    """The last n for which `price(n)`, a cost and whether it fits, says yes; 0 if n = 1 does not fit.

    Costs are nearly linear, so a secant lands close; whenever it gains too little, the next step bisects.
    """
    low_cost, fits = price(1)
    if not fits:
        return 0
    low, high = 1, 2
    while True:
        high_cost, fits = price(high)
        if not fits:
            break
        if high >= MAX_N:
            raise InputError("the cost never grows with n")
        slope = (high_cost - low_cost) / (high - low)
        reach = int((room - high_cost) / slope * 1.01) + 1 if slope > 0 else MAX_N
        low, low_cost, high = high, high_cost, min(MAX_N, high + max(min(reach, 1023 * high), high // 16, 1))
    secant = True
    while (width := high - low) > 1:
        share = (room - low_cost) / (high_cost - low_cost) if secant and low_cost < room < high_cost else 0.5
        middle = min(high - 1, low + max(1, int(width * share)))
        cost, fits = price(middle)
        if fits:
            low, low_cost = middle, cost
        else:
            high, high_cost = middle, cost
        secant = high - low <= width // 2 or not secant
    return low
