"""How often the intervals hold the truth: `python -m tests.domain.statistics.simulation [RUNS]`."""

import sys
from fractions import Fraction
from itertools import product

import numpy as np
from scipy import stats

from trialyard.domain.statistics.intervals import Scale, Sums, interval
from trialyard.domain.statistics.paired import difference

UNIT = Scale.of([])
TASKS = (20, 50, 100)
RATES = (0.02, 0.1, 0.3, 0.5, 0.9, 0.98)


def chances(random, rate, correlation, shape):
    """Each task's own pass rate, such that two rollouts of one task have this correlation."""
    size = 1 / correlation - 1
    return random.beta(rate * size, (1 - rate) * size, shape)


def passes(rollouts, correlation):
    def draw(random, rate, shape):
        n = np.full(shape, rollouts) if rollouts else random.choice([1, 2, 3, 5, 30], shape)
        return n, random.binomial(n, chances(random, rate, correlation, shape))

    return draw


def partial(random, rate, shape):
    """The share of 16 tests that pass, in each of 3 rollouts."""
    return np.full(shape, 3), random.binomial(48, chances(random, rate, 0.3, shape)) / 16


def beyond(random, rate, shape):
    """Skewed, and without an upper limit."""
    return np.full(shape, 1), random.exponential(rate * 50, shape).round(3)


KINDS = {
    "1 rollout": (passes(1, 0.5), 1),
    "5 rollouts, correlation 0.1": (passes(5, 0.1), 1),
    "5 rollouts, correlation 0.5": (passes(5, 0.5), 1),
    "20 rollouts, correlation 0.9": (passes(20, 0.9), 1),
    "1 to 30 rollouts, correlation 0.7": (passes(None, 0.7), 1),
    "Partial rewards": (partial, 1),
    "Exponential rewards": (beyond, 50),
}


def one_run(kind, tasks, rate, runs):
    """The coverage and mean width of our interval, and the coverage of a cluster-robust t interval."""
    draw, factor = KINDS[kind]
    n, s = draw(np.random.default_rng([tasks, int(rate * 100)]), rate, (runs, tasks))
    found = []
    for ns, ss in zip(n, s, strict=True):
        exact = [Fraction(float(each)) for each in (ss.sum(), ns @ ss, ss @ ss)]
        found.append(interval(Sums(int(ns.sum()), int(ns @ ns), *exact), Scale.of([float((ss / ns).max())])))
    truth, mean = rate * factor, s.sum(1) / n.sum(1)
    error = np.sqrt(((s - n * mean[:, None]) ** 2).sum(1) * tasks / (tasks - 1)) / n.sum(1)
    return (
        np.mean([each.low <= truth <= each.high for each in found]),
        np.mean([each.high - each.low for each in found]) / factor,
        np.mean(abs(mean - truth) <= stats.t.ppf(0.975, tasks - 1) * error),
    )


def two_runs(rollouts, tasks, rate, loss, runs):
    """B fails outright on a share `loss` of tasks. The coverage, and how often p is under 0.05."""
    random = np.random.default_rng([rollouts, tasks, int(rate * 100), int(loss * 100)])
    own = chances(random, rate, 0.5, (runs, tasks))
    a, b = (random.binomial(rollouts, p) / rollouts for p in (own, own * (random.random(own.shape) >= loss)))
    found = [difference(list(zip(*sides, strict=True)), UNIT) for sides in zip(a.tolist(), b.tolist(), strict=True)]
    covered = np.mean([each.interval.low <= -rate * loss <= each.interval.high for each in found])
    return covered, np.mean([each.p_value < 0.05 for each in found])


def main(runs):
    print("| Rewards | Lowest coverage | Mean coverage | Width at 0.5: 20, 100 tasks | Lowest coverage of t |")
    for kind in KINDS:
        cells = {cell: one_run(kind, *cell, runs) for cell in product(TASKS, RATES)}
        ours, _, theirs = zip(*cells.values(), strict=True)
        widths = f"{cells[20, 0.5][1]:.2f}, {cells[100, 0.5][1]:.2f}"
        print(f"| {kind} | {min(ours):.1%} | {np.mean(ours):.1%} | {widths} | {min(theirs):.1%} |", flush=True)
    print("\n| Rollouts | Lowest coverage | Most false alarms |")
    for rollouts in (1, 5):
        grid = product(TASKS, (0.1, 0.5, 0.9), (0, 0.05, 0.3))
        cells = {cell: two_runs(rollouts, *cell, runs) for cell in grid}
        alarms = max(alarms for (_, _, loss), (_, alarms) in cells.items() if not loss)
        print(f"| {rollouts} | {min(covered for covered, _ in cells.values()):.1%} | {alarms:.1%} |", flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 2000)
