"""The beta distribution. SciPy has it, but would add a second to the start of every command."""

import math
from functools import lru_cache
from statistics import NormalDist

_TINY = 1e-300
_NEARLY_NORMAL = 1e5
# Past this, `lgamma` has too few digits left for the differences that are taken of it.
_LARGEST_SHAPE = 1e8


def beta_cdf(x: float, a: float, b: float) -> float:
    if x <= 0 or x >= 1:
        return float(x >= 1)
    front = _density(x, a, b) * x * (1 - x)
    if x < (a + 1) / (a + b + 2):
        return front * _continued_fraction(x, a, b) / a
    return 1 - front * _continued_fraction(1 - x, b, a) / b


@lru_cache(maxsize=4096)
def beta_quantile(share: float, a: float, b: float) -> float:
    if a > b:
        return 1 - beta_quantile(1 - share, b, a)
    mean, z = a / (a + b), NormalDist().inv_cdf(share)
    skew = 2 * (b - a) / (a + b + 2) * math.sqrt((a + b + 1) / b / a)
    x = mean + math.sqrt(mean) * math.sqrt((1 - mean) / (a + b + 1)) * (z + skew * (z * z - 1) / 6)
    if a > _NEARLY_NORMAL:
        return x
    if b > _LARGEST_SHAPE:
        # By now it is a gamma distribution, in which `b` only sets the scale.
        return beta_quantile(share, a, _LARGEST_SHAPE) * (a + _LARGEST_SHAPE) / (a + b)
    low, high, x = 0.0, 1.0, x if 0 < x < 1 else mean
    for _ in range(200):
        excess, slope = beta_cdf(x, a, b) - share, _density(x, a, b)
        low, high = (low, x) if excess > 0 else (x, high)
        step = excess / slope if slope else math.inf
        if min(abs(step), high - low) <= 1e-11 * x:
            break
        x = x - step if low < x - step < high else (low + high) / 2
    return x


def _density(x: float, a: float, b: float) -> float:
    scale = math.lgamma(a + b) - math.lgamma(a) - math.lgamma(b)
    return math.exp(min(scale + (a - 1) * math.log(x) + (b - 1) * math.log1p(-x), 700))


def _continued_fraction(x: float, a: float, b: float) -> float:
    """Of the incomplete beta function, by Lentz's method."""
    value, c, d = 1.0, 1.0, 0.0
    for index in range(1, 100_000):
        m = index // 2
        above = -(a + m) * (a + b + m) if index % 2 else m * (b - m)
        term = above * x / ((a + index - 1) * (a + index))
        d = 1 / (1 + term * d or _TINY)
        c = 1 + term / c or _TINY
        value *= c * d
        if index % 2 and abs(c * d - 1) < 1e-14:
            break
    return 1 / value
