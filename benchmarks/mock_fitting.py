"""`fit` against 200 mock limits on n, log-uniform from 32 to 4,096. Needs no GPU.

python benchmarks/mock_fitting.py
"""

import random
from contextlib import nullcontext
from statistics import fmean
from typing import NamedTuple

import gpumemlab
from gpumemlab.programs.fit.fit import Candidates, fit_job

MiB = 1 << 20
SHAPES = {
    "linear": lambda n: 300 * MiB + 5 * MiB * n,
    "quadratic": lambda n: 300 * MiB + MiB * n + 40_000 * n * n,
    "stepwise": lambda n: 300 * MiB + (n + 19) // 20 * 100 * MiB,
    "cubic": lambda n: 300 * MiB + 1000 * n**3,
    "unseen": lambda n: 300 * MiB + 5 * MiB * n,
}


class MockGpu:
    """The job and its meter. Like a real GPU, it reports a little more room than can be had."""

    optimizer_steps = 0

    def __init__(self, shape, limit, slack):
        self.need, self.seen, self.peak_bytes = SHAPES[shape], shape != "unseen", 0
        self.limit = self.need(limit) + slack * (self.need(limit + 1) - self.need(limit))
        self.room_bytes = int(self.limit * 1.0005)
        self.best = next(n for n in range(limit, limit + 100) if self.need(n + 1) > self.limit)

    def job(self, n):
        self.peak_bytes = self.need(n) if self.seen else 0
        if self.need(n) > self.limit:
            raise gpumemlab.OutOfMemory(self.need(n))

    def fit(self, job, **candidates):
        return fit_job(job, self, Candidates(**candidates), quiet=True)

    def measuring(self):
        return nullcontext()

    def layout(self):
        return "always the same" if self.seen else None

    def live_bytes(self):
        return 0

    def notes(self):
        return []

    def begin(self):
        pass

    def require_fill(self):
        pass

    def give_back(self):
        pass


class Score(NamedTuple):
    tries: float
    runs: float
    refusals: float
    unused: float  # the share of the best n


def score(shape, seed=0):
    draw, scores = random.Random(seed), []
    for _ in range(200):
        gpu = MockGpu(shape, round(32 * 128 ** draw.random()), draw.random())
        found = gpu.fit(gpu.job)
        assert found.n <= gpu.best
        runs = sum(tried.runs for tried in found.tries)
        refusals = sum(not tried.fits for tried in found.tries)
        scores.append(Score(len(found.tries), runs, refusals, 1 - found.n / gpu.best))
    return Score(*map(fmean, zip(*scores, strict=True)))


if __name__ == "__main__":
    for name in SHAPES:
        print("{:10} {:5.1f} tries {:5.1f} runs {:5.2f} out of memory {:7.2%} unused".format(name, *score(name)))
