"""The search for the largest n that lasts.

Short tries show how the job's peak grows, and long ones begin where that line fills the memory. Each new size can cost
seconds while cuDNN builds kernels for it, so the search tries few.
"""

from __future__ import annotations

from functools import cache, partial

from ...model.search import largest
from ...model.sizes import round_up
from .trials import Trials

SHORT_RUNS = 2  # the second run has the optimizer's state from its start
MAX_GROWTH = 512  # of n, from one short try to the next
REACH = 16  # a line is trusted up to this many times the largest n that ran
NEGLIGIBLE = 0.04  # a share of the last peak
# The share of the memory that the first long try aims for, and how near a failing n the search stops.
# An optimizer's state fragments the cache, so for training the very top does not last and the limit is blurred.
AIM = 0.996
PRECISION = 0.01
TRAINING_AIM = 0.97
TRAINING_PRECISION = 0.025


def largest_lasting(trials: Trials, n: int, most: int, step: int) -> int:
    """Starting at n, find a multiple of `step`, or 0 if not even that lasts. `most` is a multiple of it too."""
    lasts = cache(trials.passes)
    runs_briefly = partial(lasts, runs=SHORT_RUNS)
    while True:
        n = min(round_up(n, step), most)
        ran = largest(runs_briefly, guess=n, limit=n, step=step, precision=0.5)  # halves n until it runs
        guess, is_trusted = _fills_memory(trials)
        if ran < n:
            guess = min(guess, n)
        if is_trusted or not guess or ran < n or ran == most:
            break
        # A try at a third of the limit is quick, and unlikely to fail.
        n = max(2 * n, min(guess // 3, MAX_GROWTH * n))
    if not ran:
        return 0

    n = max(ran, min(guess, most) // step * step)
    precision = TRAINING_PRECISION if trials.trains else PRECISION
    if not guess:  # with no peak to read, no try ends early: so only the last ones are long
        n = most = largest(runs_briefly, n, most, step, precision)
    elif lasts(n):
        next_guess, _ = _fills_memory(trials)
        if next_guess <= n * (1 + precision):
            return n
    else:
        # Fragmentation can cost a job anything from a hundredth to a quarter of the memory. The limit lies between n
        # and the size at which the request that failed would fit.
        share = trials.available_bytes / max(trials.wanted_bytes, trials.available_bytes, 1)
        most = n - step
        n = int(n * (1 + share) / 2)
    return largest(lasts, n, most, step, precision)


def _fills_memory(trials: Trials) -> tuple[int, bool]:
    """The n at which the peak nearly fills the memory, and whether that can be trusted; 0 where no peak is seen."""
    resting = trials.resting_bytes
    # How far each try's peak stood above what is allocated between runs.
    rises = [
        (tried.n, tried.peak_bytes - resting)
        for tried in trials.tries
        if tried.peak_bytes and tried.peak_bytes > resting
    ]
    if not rises:
        return 0, False
    _, first_rise = rises[0]
    n, rise = rises[-1]

    # At small n the optimizer's own peak hides the batch's. So the line starts at an earlier try only if that stood
    # well above the first, and otherwise at no rise for n = 0.
    start_n = start_rise = 0
    for earlier_n, earlier_rise in rises:
        if earlier_n < n and 2 * first_rise < earlier_rise < rise:
            start_n = earlier_n
            start_rise = earlier_rise
    bytes_per_item = (rise - start_rise) / (n - start_n)
    full_n = n + (trials.available_bytes - resting - rise) / bytes_per_item

    has_good_start = start_n > 0 or first_rise < NEGLIGIBLE * rise
    aim = TRAINING_AIM if trials.trains else AIM
    return max(1, int(aim * full_n)), has_good_start and full_n < REACH * n
