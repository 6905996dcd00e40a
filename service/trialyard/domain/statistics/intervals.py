"""Bounds, intervals and pass@k. Sums are exact fractions, so that no finite reward can overflow or cancel out.

SciPy is imported on first use, which takes about half a second, so async code must compute intervals in a thread.
"""

import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from importlib import import_module
from math import comb, fsum
from typing import Self

from trialyard.domain.statistics.metrics import Bounds, Interval

LEVEL = 0.95
ALPHA = 0.05
_KS = (1, 2, 3, 4, 5, 8, 10, 15, 16, 20, 25, 32, 50, 64, 100, 128, 256, 512, 1000)
# Under this the quantile is below 1e-32, and `a` is only what rounding left of a 0.
_SMALLEST_SHAPE = 0.05
_LARGEST = Fraction(sys.float_info.max)


def finite(number: Fraction) -> float:
    """Convert to a float, clamping what would overflow."""
    return float(max(-_LARGEST, min(number, _LARGEST)))


@dataclass(frozen=True)
class Scale:
    """The range of rewards: what a failure and a pass are worth."""

    low: Fraction
    high: Fraction

    @classmethod
    def of(cls, rewards: Iterable[float | None]) -> Self:
        """Return the range from 0 to 1, widened to cover the rewards."""
        seen = [0, 1, *(reward for reward in rewards if reward is not None)]
        return cls(Fraction(min(seen)), Fraction(max(seen)))


@dataclass(frozen=True)
class Sums:
    """Sums over tasks of n, n², s, n·s and s², where a task has `n` graded samples whose rewards add up to `s`."""

    n: int = 0
    nn: int = 0
    s: Fraction = Fraction()
    ns: Fraction = Fraction()
    ss: Fraction = Fraction()

    @classmethod
    def of_task(cls, n: int, s: Fraction) -> Self:
        return cls(n, n * n, s, n * s, s * s)

    def __add__(self, other: "Sums") -> "Sums":
        return Sums(self.n + other.n, self.nn + other.nn, self.s + other.s, self.ns + other.ns, self.ss + other.ss)

    @property
    def mean(self) -> float | None:
        return finite(self.s / self.n) if self.n else None


def bounds(sums: Sums, samples: int, scale: Scale) -> Bounds | None:
    """Return what the mean would be if every sample without a reward had failed, and if every one had passed."""
    if not samples:
        return None
    low, high = (finite((sums.s + (samples - sums.n) * end) / samples) for end in (scale.low, scale.high))
    return Bounds(low=low, high=high)


def interval(sums: Sums, scale: Scale) -> Interval | None:
    """Return the mean's 95% interval, clustered by task. For one 0-or-1 reward a task, it is Clopper-Pearson's."""
    if not sums.n:
        return None
    low, high = _limit(sums, scale.low, scale.high), _limit(sums, scale.high, scale.low)
    return Interval(low=low, high=high, level=LEVEL, method="clustered-beta")


def _limit(sums: Sums, near: Fraction, far: Fraction) -> float:
    """Return the limit on the side of `near`: a quantile of the beta distribution with the clustered mean and variance.

    One pseudo-task that scores `near` is added. A variance from the tasks alone is far too small whenever a
    rare kind of task happens not to be among them.
    """
    weight = Fraction(sums.nn, sums.n)
    n, nn = sums.n + weight, sums.nn + weight**2
    mean = (sums.s + weight * near) / n
    squares = sums.ss - 2 * mean * sums.ns + mean**2 * sums.nn + (weight * (near - mean)) ** 2
    fraction, variance = (mean - near) / (far - near), squares / (n * n + nn) / (far - near) ** 2
    if not 0 < fraction < 1 or variance <= 0:
        return finite(near)
    size = fraction * (1 - fraction) / variance - 1
    a, b = fraction * size, (1 - fraction) * size
    if a < _SMALLEST_SHAPE:
        return finite(near)
    # A float could not hold a larger `b`, and it only sets the scale by then.
    capped_b = min(b, Fraction(10**100))
    quantile = Fraction(beta_quantile(ALPHA / 2, float(a), float(capped_b))) * (a + capped_b) / (a + b)
    return finite(near + quantile * (far - near))


def pass_rates(tasks: Mapping[tuple[int, int], int]) -> tuple[dict[int, float], dict[int, float]]:
    """Return pass@k and pass^k. `tasks` counts the tasks that have each pair of (graded, correct) samples."""
    graded = {counts: number for counts, number in tasks.items() if counts[0]}
    fewest, total = min((n for n, _ in graded), default=0), sum(graded.values())
    ks = [k for k in sorted({*_KS, fewest}) if 0 < k <= min(fewest, _KS[-1])]
    any_of, all_of = {}, {}
    for k in ks:
        ways = {n: comb(n, k) for n, _ in graded}
        any_of[k] = fsum(number * (ways[n] - comb(n - c, k)) / ways[n] for (n, c), number in graded.items()) / total
        all_of[k] = fsum(number * comb(c, k) / ways[n] for (n, c), number in graded.items()) / total
    return any_of, all_of


def preload() -> None:
    """Import SciPy now, so that the first interval does not have to wait for it."""
    import_module("scipy.special")


def beta_cdf(x: float, a: float, b: float) -> float:
    from scipy.special import betainc

    return float(betainc(a, b, x))


def beta_quantile(probability: float, a: float, b: float) -> float:
    from scipy.special import betaincinv, gammaincinv

    if a > b:
        return 1 - beta_quantile(1 - probability, b, a)
    if b > max(1e7, 1e4 * a):
        # Here the distribution is a scaled gamma one, and `betaincinv` can be far off, as it is for a = 1000.
        return float(gammaincinv(a, probability)) / (a + b)
    return float(betaincinv(a, b, probability))
