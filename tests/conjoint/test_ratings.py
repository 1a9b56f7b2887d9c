import itertools

import numpy as np
import pytest
from scipy import stats

from jaxcond import InputError, conjoint
from jaxcond.conjoint._differences import Differences

SUMS = np.add.outer([0, 0.6, 1.1, 2], [0, 0.5, 1.2, 1.7])
UNCANCELLED = np.array([[0, 1, 14], [5, 9, 15], [10, 19, 20]])


def rated(means, subjects, spread, seed=0):
    rng = np.random.default_rng(seed)
    noise = spread * rng.normal(size=(subjects, *np.shape(means)))
    return means + noise + 5 * rng.normal(size=(subjects, 1, 1))


def test_differences_are_those_of_paired_t_tests():
    ratings = rated(SUMS, 15, 1).reshape(15, -1)[:, :5]
    ratings[np.random.default_rng(1).random(ratings.shape) < 0.2] = np.nan
    differences = Differences.of(ratings, 0)
    for a, b in itertools.permutations(range(5), 2):
        test = stats.ttest_rel(
            ratings[:, b], ratings[:, a], nan_policy="omit", alternative="greater"
        )
        low = differences.rise[a, b] - differences.margins(0.01)[a, b]
        assert low == pytest.approx(test.confidence_interval(1 - 0.01 / 10).low)


@pytest.mark.parametrize("link", [np.exp, np.tanh, lambda sums: np.maximum(sums, 1)])
def test_precise_additive_ratings_hold(link):
    report = conjoint.check_ratings(rated(link(SUMS), 60, 0.02))
    assert report.verdict == "holds" and report.error <= report.details.cell_bound <= 0.05
    sums = np.add.outer(report.details.row_scale, report.details.column_scale)
    assert stats.spearmanr(sums.ravel(), link(SUMS).ravel()).statistic > 0.95


@pytest.mark.parametrize("subjects", [2, 4, 12])
def test_ties_and_few_repeats_neither_break_nor_hold(subjects):
    rng = np.random.default_rng(subjects)
    tables = rng.integers(0, 2, (25, subjects, 2, 2))
    assert {conjoint.check_ratings(table).verdict for table in tables} == {"undecided"}


def test_ratings_that_agree_by_chance_are_not_exact():
    for table in ([[1, 2], [2, 1]], [[1, 2], [3, 4]], [[1, 1], [1, 1]]):
        assert conjoint.check_ratings([table] * 3).verdict == "undecided"


def test_noise_that_breaks_the_exact_check_does_not_break_this_one():
    ratings = rated(SUMS, 20, 1)
    exact = conjoint.check(ratings.mean(0))
    assert exact.verdict == "breaks" and "check_ratings" in exact.conditions["additive"].message
    assert conjoint.check_ratings(ratings).verdict == "undecided"


def test_a_crossover_breaks_with_missing_ratings():
    ratings = rated([[0, 2, 3], [2, 0, 4]], 30, 1)
    ratings[np.random.default_rng(1).random(ratings.shape) < 0.2] = np.nan
    report = conjoint.check_ratings(ratings, rows="ab", columns="xyz")
    assert (report.verdict, report.failed[0]) == ("breaks", "independence")
    assert "(a, x) < (b, x)" in report.conditions["independence"].message


def test_a_crossover_between_separate_groups_breaks():
    ratings = np.full((4, 25, 4), np.nan)
    ratings[range(4), :, range(4)] = np.random.default_rng(0).normal([0, 2, 2, 0], 1, (25, 4)).T
    assert conjoint.check_ratings(ratings.reshape(100, 2, 2)).verdict == "breaks"


@pytest.mark.parametrize(
    ("means", "cause"),
    [(UNCANCELLED, "double_cancellation"), (conjoint.examples.beyond_cancellation(), "additive")],
)
def test_independence_is_not_enough(means, cause):
    report = conjoint.check_ratings(rated(means, 30, 0.2))
    assert (report.verdict, report.failed[0]) == ("breaks", cause)
    assert all(means[lower] < means[higher] for lower, higher, _ in report.details.certificate)


def test_the_error_is_half_the_least_reversal():
    report = conjoint.check_ratings([[[0, 4], [10, 8]]] * 2)
    assert report.error == pytest.approx(1 / 10)


def test_a_strong_factor_or_a_single_rating_hides_no_crossover():
    assert conjoint.check_ratings(rated([[0, 1], [1001, 1000]], 6, 1)).verdict == "undecided"
    ratings = rated(SUMS, 60, 0.02)
    ratings[1:, 1, 2] = np.nan
    report = conjoint.check_ratings(ratings)
    assert report.verdict == "undecided" and "(1, 2) has only one" in report.reason


@pytest.mark.parametrize(
    ("ratings", "message"),
    [
        (SUMS, "conjoint.check"),
        (SUMS[None], "at least two"),
        (np.full((2, 2, 2), np.inf), r"ratings\[0, 0, 0\]"),
        (np.full((2, 2, 2), np.nan), "missing"),
        (np.zeros((2, 40, 40)), "limit"),
    ],
)
def test_bad_ratings(ratings, message):
    with pytest.raises(InputError, match=message):
        conjoint.check_ratings(ratings)
