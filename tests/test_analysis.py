import numpy as np
import pyarrow as pa
import pytest
from scipy.stats import binomtest, linregress, ttest_rel

from libnbl.analysis.intervals import Errors, Scoring
from libnbl.analysis.ranking import rank_backbones
from libnbl.papers.growth import growths
from libnbl.papers.regimes import compare

SIZES = [20, 50, 100, 200, 500, 1000, 2000, 5000]
FALLING = np.array([0.5, 0.38, 0.28, 0.22, 0.18, 0.15, 0.13, 0.12])


def simulated_curve(random, errors, difficulty, seeds=5):
    """Rows differ in difficulty, partly by head, and subsets in luck, which lasts as they grow."""
    own = np.where(random.random(len(difficulty)) < 0.3, random.random(len(difficulty)), difficulty)
    lasting = random.normal(size=(seeds, 1))
    curve = {}
    for m, error in zip(SIZES, errors, strict=True):
        luck = (lasting + random.normal(size=(seeds, 1))) * 0.08 / np.sqrt(m)
        drawn = np.where(random.random((seeds, len(own))) < 0.3, random.random((seeds, len(own))), own)
        curve[m] = Errors.of(drawn < error + luck)
    return curve


def simulated_verdicts(lead, trials):
    random = np.random.default_rng(0)
    for _ in range(trials):
        difficulty = random.random(1000)
        yield compare(simulated_curve(random, FALLING, difficulty), simulated_curve(random, FALLING + lead, difficulty))


def test_with_equal_seeds_the_interval_is_wilsons():
    mistakes = np.tile(np.arange(2000) < 300, (5, 1))
    ours, exact = Errors.of(mistakes).rate(), binomtest(300, 2000).proportion_ci(method="wilson")
    assert (ours.low, ours.high) == pytest.approx((exact.low, exact.high), abs=1e-4)
    assert Errors.of(np.zeros((5, 100), bool)).rate().high == pytest.approx(
        binomtest(0, 100).proportion_ci(method="wilson").high
    )


def test_rows_that_agree_within_their_groups_count_as_one_in_a_tie():
    first, second = np.random.default_rng(0).random((2, 1, 20)) < [[[0.2]], [[0.4]]]
    scoring = Scoring(np.arange(500) // 25)
    ours = (Errors.of(first.repeat(25, 1), scoring) - Errors.of(second.repeat(25, 1), scoring)).difference()
    expected = ttest_rel(first[0].astype(float), second[0].astype(float)).confidence_interval()
    assert (ours.low, ours.high) == pytest.approx(tuple(expected))


@pytest.mark.parametrize("units", [[0, 1, 2], [0] * 50, [0, 1] * 50])
def test_a_few_units_prove_no_lead(units):
    right, wrong = (Errors.of(np.full((3, len(units)), each), Scoring(np.array(units))) for each in (False, True))
    assert (wrong - right).difference().sign == (right - wrong).difference().sign == 0
    assert right.rate().high > 0.5


def test_groups_with_independent_mistakes_cost_little_width():
    mistakes = np.random.default_rng(0).random((1, 2000)) < 0.2
    grouped, plain = Errors.of(mistakes, Scoring(np.arange(2000) // 20)).rate(), Errors.of(mistakes).rate()
    assert 0.99 < (grouped.high - grouped.low) / (plain.high - plain.low) < 1.2


@pytest.mark.parametrize("m", [20, 5000])
def test_intervals_cover_the_true_error(m):
    random = np.random.default_rng(1)
    rates = [simulated_curve(random, FALLING, random.random(300))[m].rate() for _ in range(300)]
    truth = FALLING[SIZES.index(m)]
    assert 0.92 <= np.mean([rate.low <= truth <= rate.high for rate in rates]) <= 0.995


@pytest.mark.parametrize(
    "lead", [0, np.array([0, 0, 0, 0, -2, -4, -5, -6]) / 100, np.array([6, 5, 4, 2, 0, 0, 0, 0]) / 100]
)
def test_a_tie_is_rarely_called_a_crossover(lead):
    verdicts = [case.two_regimes for case in simulated_verdicts(lead, 200)]
    assert verdicts.count("yes") <= 0.05 * 200
    assert verdicts.count("unclear") > 0.1 * 200  # The means alone would be fooled this often.


def test_equal_heads_rarely_get_a_faster_one():
    assert sum(case.faster is not None for case in simulated_verdicts(0, 200)) <= 0.06 * 200


def test_a_real_crossover_is_found_and_bracketed():
    cases = list(simulated_verdicts(np.array([10, 8, 5, 2, -2, -5, -6, -7]) / 100, 50))
    crossed = [case.crossover for case in cases if case.two_regimes == "yes"]
    assert len(crossed) >= 45
    assert all(each.low <= 316 <= each.high for each in crossed)
    assert np.median([each.value for each in crossed]) == pytest.approx(316, rel=0.2)
    assert {case.faster for case in cases} == {"nb"}


def test_backbones_are_ranked_across_datasets_with_ties_marked():
    random = np.random.default_rng(2)
    difficulty = random.random(1000)

    def backbones(**offsets):
        return {name: {"lr": simulated_curve(random, FALLING + offset, difficulty)} for name, offset in offsets.items()}

    ranks, by_dataset = rank_backbones({"x": backbones(c=0.2, a=0, b=0.1), "y": backbones(a=0, b=0.003, c=0.1)})
    assert (ranks["c"], next(iter(ranks))) == (3, "a")
    assert not by_dataset["x"]["b"].ties_first
    assert by_dataset["y"]["a"].ties_first or by_dataset["y"]["b"].ties_first
    # A backbone that a shortlist dropped on two datasets must not come first by winning the third.
    curves = {"x": backbones(a=0, b=0.1), "y": backbones(a=0, b=0.1), "z": backbones(c=0, a=0.1)}
    assert rank_backbones(curves)[0] == pytest.approx({"a": 4 / 3, "b": 7 / 3, "c": 7 / 3})


def test_growth_is_a_regression_in_logs_without_unfinished_dimensions():
    n = np.repeat([100, 200, 400, 800], 3)
    m = np.rint(2 * n**1.2 * np.random.default_rng(0).lognormal(0, 0.1, 12)).astype(int)
    table = pa.table(
        {
            "classes": [2] * 12,
            "head": ["lr"] * 12,
            "dimension": n,
            "m_converged": [*m[:11].tolist(), None],
            "failure": pa.nulls(12),
        }
    )
    growth, expected = growths(table)[2]["lr"], linregress(np.log(n[:9]), np.log(m[:9]))
    assert growth.unfinished == [800]
    assert growth.exponent.value == pytest.approx(expected.slope)
    assert growth.exponent.high - growth.exponent.value == pytest.approx(2.3646 * expected.stderr, rel=1e-3)
