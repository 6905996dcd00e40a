"""The beta distribution, from SciPy.

SciPy is imported on first use, which takes about half a second. Async code must call these functions in a thread.
"""

from importlib import import_module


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
