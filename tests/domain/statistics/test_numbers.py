"""Every formula against SciPy, and the intervals against the truth."""

import math
import subprocess
import sys
from fractions import Fraction
from itertools import combinations, product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from tests.domain.statistics import simulation
from trialyard.domain.statistics.intervals import Scale, Sums, beta_cdf, beta_quantile, bounds, interval, pass_rates
from trialyard.domain.statistics.paired import difference, sign_flip

UNIT = Scale.of([])
ANY_REWARD = st.floats(allow_nan=False, allow_infinity=False) | st.sampled_from([0.0, 1.0, sys.float_info.max])


def sums_of(tasks):
    return sum((Sums.of_task(len(task), sum(map(Fraction, task))) for task in tasks), Sums())


def ends(found):
    return found.low, found.high


def test_the_beta_distribution_is_scipys():
    shapes = (0.3, 1, 2.5, 40, 3000, 9e4, 2e5, 1e7, 1e11)
    for a, b in product(shapes, shapes):
        spread = stats.beta.std(a, b)
        for share in (0.025, 0.975):
            assert beta_quantile(share, a, b) == pytest.approx(stats.beta.ppf(share, a, b), abs=spread * 2e-3), (a, b)
    for a, b, x in product(shapes[:6], shapes[:6], (0, 0.01, 0.5, 0.9, 1)):
        assert beta_cdf(x, a, b) == pytest.approx(stats.beta.cdf(x, a, b), rel=1e-7)


@pytest.mark.parametrize(("a", "b"), [(1, 1), (3, 40), (40, 3), (200, 300)])
def test_the_beta_distribution_is_a_binomial_tail(a, b):
    def tail(x):
        return sum(math.comb(a + b - 1, k) * x**k * (1 - x) ** (a + b - 1 - k) for k in range(a, a + b))

    assert beta_cdf(0.4, a, b) == pytest.approx(tail(0.4))
    assert tail(beta_quantile(0.025, a, b)) == pytest.approx(0.025)


@pytest.mark.parametrize("b", [1e6, 1e7, 1e9, 1e15, 1e100])
def test_a_quantile_is_right_where_scipys_inverse_is_not(b):
    assert beta_cdf(beta_quantile(0.025, 1000, b), 1000, b) == pytest.approx(0.025, abs=1e-4)


def test_no_command_loads_scipy_as_it_starts():
    modules = "trialyard.cli.main, trialyard.cli.commands.run, trialyard.cli.daemon, trialyard.api.server"
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'scipy' not in sys.modules"], check=True)


@pytest.mark.parametrize(("passed", "tasks"), [(0, 1), (0, 20), (1, 20), (20, 20), (80, 90), (500, 1000)])
@pytest.mark.parametrize("rollouts", [1, 7])
def test_tasks_that_always_pass_or_always_fail_get_clopper_and_pearsons_interval(passed, tasks, rollouts):
    found = interval(sums_of([[task < passed] * rollouts for task in range(tasks)]), UNIT)
    assert ends(found) == pytest.approx(tuple(stats.binomtest(passed, tasks).proportion_ci()), abs=1e-9)


def test_partial_rewards_get_the_quantiles_of_a_dirichlet_weighted_mean():
    rewards = np.random.default_rng(1).beta(2, 1, 30)
    weights = stats.dirichlet.rvs([1] * 31, 40_000, random_state=1)
    wanted = [np.quantile(weights @ [*rewards, end], share) for end, share in ((0, 0.025), (1, 0.975))]
    assert ends(interval(sums_of([[each] for each in rewards]), UNIT)) == pytest.approx(wanted, abs=0.005)


def test_with_many_tasks_the_interval_is_the_cluster_robust_one():
    random = np.random.default_rng(2)
    tasks = [random.normal(random.normal(3, 2), 1, random.integers(1, 6)).round(2) for _ in range(3000)]
    rewards = np.concatenate(tasks)
    error = math.hypot(*((task - rewards.mean()).sum() for task in tasks)) / len(rewards)
    found = interval(sums_of(tasks), Scale.of(rewards))
    assert ends(found) == pytest.approx(stats.t.interval(0.95, 2999, rewards.mean(), error), abs=error / 8)


@pytest.mark.parametrize("kind", simulation.KINDS)
def test_the_interval_holds_its_coverage_without_being_useless(kind):
    for tasks, rate in ((20, 0.02), (20, 0.9), (100, 0.5)):
        covered, width, _ = simulation.one_run(kind, tasks, rate, runs=200)
        # Three standard errors under 95%.
        assert covered >= 0.905
    assert width < 0.3


def test_the_simulation_catches_an_interval_that_does_not_hold():
    assert simulation.one_run("20 rollouts, correlation 0.9", 20, 0.02, runs=100)[2] < 0.7


@pytest.mark.parametrize(("rollouts", "loss"), [(1, 0), (5, 0), (5, 0.05), (1, 0.3)])
def test_the_paired_interval_holds_its_coverage(rollouts, loss):
    covered, alarms = simulation.two_runs(rollouts, 20, 0.9, loss, runs=200)
    assert covered >= 0.905
    assert loss or alarms <= 0.095


@given(st.lists(st.lists(ANY_REWARD, min_size=1, max_size=3), min_size=1, max_size=4))
@settings(max_examples=150)
def test_any_finite_rewards_give_finite_figures_around_their_mean(tasks):
    sums, scale = sums_of(tasks), Scale.of(reward for task in tasks for reward in task)
    for found in (interval(sums, scale), bounds(sums, sums.n + 1, scale)):
        assert -math.inf < found.low <= sums.mean <= found.high < math.inf
        assert found.low < found.high


def test_pass_rates_are_those_of_drawing_rollouts():
    tasks = {(5, 0): 2, (5, 2): 1, (6, 5): 3, (7, 7): 1, (0, 0): 4}
    rollouts = [[at < c for at in range(n)] for (n, c), number in tasks.items() if n for _ in range(number)]
    for found, counts in zip(pass_rates(tasks), (any, all), strict=True):
        wanted = {k: np.mean([np.mean([*map(counts, combinations(r, k))]) for r in rollouts]) for k in range(1, 6)}
        assert found == pytest.approx(wanted)
    any_of, all_of = pass_rates({(5000, 4990): 1})
    assert (len(any_of), all_of[1000]) == (19, pytest.approx(stats.hypergeom.pmf(1000, 5000, 4990, 1000)))


@pytest.mark.parametrize(("up", "down"), [(8, 0), (1, 0), (3, 3), (5, 14), (25_300, 24_700)])
def test_with_passes_and_failures_the_test_is_mcnemars(up, down):
    wanted = stats.binomtest(up, up + down).pvalue
    assert sign_flip([1] * up + [-1] * down + [0] * 9) == (pytest.approx(wanted, rel=1e-7), "exact")


def permutation_p(differences, resamples):
    how = {"permutation_type": "samples", "n_resamples": resamples, "random_state": 1}
    return stats.permutation_test([differences], np.mean, **how).pvalue


@pytest.mark.parametrize("seed", range(4))
def test_the_sign_flip_test_is_scipys(seed):
    random = np.random.default_rng(seed)
    steps = random.integers(-3, 6, 11) * 3 + random.integers(0, 2, 11) * 5
    assert sign_flip(list(steps / 15)) == (pytest.approx(permutation_p(steps, np.inf)), "exact")
    smooth = random.normal(0.5, 1, 11)
    assert sign_flip(list(smooth)) == (pytest.approx(permutation_p(smooth, np.inf), abs=1e-3), "rounded")


@pytest.mark.parametrize(("count", "test"), [(300, "rounded"), (301, "normal")])
def test_many_continuous_differences_get_nearly_the_exact_p(count, test):
    differences = np.random.default_rng(3).normal(0.06, 1, count)
    assert sign_flip(list(differences)) == (pytest.approx(permutation_p(differences, 5000), abs=0.025), test)


def test_a_hundred_thousand_pairs_get_the_paired_t_test():
    a, b = np.random.default_rng(4).random((2, 100_000))
    found, wanted = difference(list(zip(a.tolist(), b.tolist(), strict=True)), UNIT), stats.ttest_rel(b, a)
    assert found.p_value == pytest.approx(wanted.pvalue, abs=1e-4)
    assert ends(found.interval) == pytest.approx(tuple(wanted.confidence_interval()), abs=3e-5)


def test_the_rounding_of_floats_is_no_difference():
    found = difference([(0.1 + 0.2, 0.3)] * 50, UNIT)
    assert (found.mean, found.p_value, found.interval.low < 0 < found.interval.high) == (0, 1, True)


_PAIRS = [st.tuples(each, each) for each in (st.sampled_from([0.0, 1.0]), st.floats(0, 1), ANY_REWARD)]


@given(st.one_of(st.lists(pair, min_size=1, max_size=8) for pair in _PAIRS), st.integers(1, 8))
@settings(max_examples=150)
def test_the_interval_and_the_test_agree_and_swapping_sides_mirrors_them(pairs, repeats):
    pairs, scale = pairs * repeats, Scale.of(reward for pair in pairs for reward in pair)
    found, mirrored = difference(pairs, scale), difference([pair[::-1] for pair in pairs], scale)
    low, high = ends(found.interval)
    assert -math.inf < low <= found.mean <= high < math.inf
    assert (low <= 0 <= high) == (found.p_value >= 0.05) or abs(found.mean) < 1e-300
    assert (mirrored.mean, mirrored.p_value, ends(mirrored.interval)) == (-found.mean, found.p_value, (-high, -low))
