"""`fit` against 200 mock limits on n, log-uniform from 32 to 4,096. Needs no GPU.

python benchmarks/mock_fitting.py
"""

import random
from contextlib import nullcontext
from statistics import fmean

import gpumemlab

MiB = 1 << 20
SHAPES = {
    "linear": lambda n: 300 * MiB + 5 * MiB * n,
    "quadratic": lambda n: 300 * MiB + MiB * n + 40_000 * n * n,
    "stepwise": lambda n: 300 * MiB + -(-n // 20) * 100 * MiB,
    "cubic": lambda n: 300 * MiB + 1000 * n**3,
    "unseen": lambda n: 300 * MiB + 5 * MiB * n,
}


class MockGpu:
    """The job and its meter. Like a real GPU, it reports a little more room than can be had."""

    def __init__(self, shape, limit, slack):
        self.need, self.seen, self.peak = SHAPES[shape], shape != "unseen", 0
        self.limit = self.need(limit) + slack * (self.need(limit + 1) - self.need(limit))
        self.best = next(n for n in range(limit, limit + 100) if self.need(n + 1) > self.limit)

    def job(self, n):
        self.peak = self.need(n) * self.seen
        if self.need(n) > self.limit:
            raise gpumemlab.OutOfMemory(self.need(n))

    def room(self):
        return int(self.limit * 1.0005)

    def measuring(self):
        return nullcontext()


def score(shape, seed=0):
    """The mean tries, out-of-memory errors and share of n left unused."""
    draw, rows = random.Random(seed), []
    for _ in range(200):
        gpu = MockGpu(shape, round(32 * 128 ** draw.random()), draw.random())
        found = gpumemlab.fit(gpu.job, meter=gpu, quiet=True)
        assert found.n <= gpu.best
        rows.append((len(found.tries), sum(not tried.fits for tried in found.tries), 1 - found.n / gpu.best))
    return tuple(map(fmean, zip(*rows, strict=True)))


if __name__ == "__main__":
    for name in SHAPES:
        print("{:10} {:5.1f} tries {:5.2f} out of memory {:7.2%} unused".format(name, *score(name)))
