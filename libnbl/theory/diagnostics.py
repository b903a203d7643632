"""The constants in the assumptions of Zheng et al. 2023 (section 4.1), measured on a training set."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from libnbl.arrays import Floats, Integers
from libnbl.blocks.rows import Matrix, Range, each_class, each_row, mapped, total
from libnbl.heads.naive_bayes import PAPER_VARIANCE_FLOOR, NaiveBayes
from libnbl.heads.scaling import scaled
from libnbl.heads.scorers import Scorer

DIAGNOSTICS_VERSION = 1
MAX_CLASSES = 2000  # alpha takes K^3 time.
_MOST_TRIPLES_KEPT = 200_000


@dataclass(frozen=True)
class Diagnostics:
    """The quantities in the assumptions of Zheng et al. 2023, for n features.

    Below, D(x) is the naive Bayes log-likelihood of class k1 less that of class k2.

    rho0: the least pooled variance, or the least class share if that is smaller.
    beta: the least |mean of D over class k| / n, over all k and k1 != k2.
    alpha: the greatest (variance of D over class k) / n.

    `variances` has one entry per feature. `betas` and `alphas` have one per triple, or are a seeded sample.
    """

    rho0: float
    beta: float
    alpha: float
    variances: Floats
    betas: Floats
    alphas: Floats


def score_moments(scores: Floats) -> tuple[Floats, Floats]:
    """Give each column's mean, and the variance of each difference of two columns, from their covariance."""
    means = scores.mean(axis=0)
    centred = (scores - means) / np.sqrt(len(scores))
    spread = centred.T @ centred
    own = spread.diagonal().copy()
    spread *= -2
    spread += own
    spread += own[:, None]
    return means, spread


def diagnose(features: Matrix, codes: Integers) -> Diagnostics | None:
    """Compute the diagnostics on min-max scaled features. The memory grows with the square of the class count.

    Constant features, which no head uses, do not count. The result is None if every feature is constant.
    """
    found = total(features, Range.of_columns)
    if not (width := np.count_nonzero(found.high > found.low)):
        return None
    inputs = scaled(mapped(features, partial(np.compress, found.high > found.low, axis=1)), "min-max")[0]
    head = NaiveBayes(variance_floor=PAPER_VARIANCE_FLOOR).fit(inputs, codes)
    class_count, random = len(head.classes_), np.random.default_rng(0)
    pairs = np.column_stack(np.triu_indices(class_count, 1))
    size = min(len(pairs), _MOST_TRIPLES_KEPT // class_count)
    kept = np.array([pairs[random.choice(len(pairs), size, replace=False)] for _ in range(class_count)])
    measure = partial(_of_one_class, head.scorer(), np.log(head.class_prior_), kept)
    least, greatest, betas, alphas = zip(
        *each_class(inputs, measure, np.searchsorted(head.classes_, codes)), strict=True
    )
    return Diagnostics(
        rho0=float(min(head.variances_.min(), head.class_prior_.min())),
        beta=float(min(least) / width),
        alpha=float(max(greatest) / width),
        variances=head.variances_,
        betas=np.concatenate(betas) / width,
        alphas=np.concatenate(alphas) / width,
    )


def _of_one_class(
    scorer: Scorer, log_priors: Floats, kept: Integers, rows: Matrix, codes: Integers
) -> tuple[float, float, Floats, Floats]:
    """Return the least |mean| and the greatest variance of D over these rows, and both for the class's `kept` pairs."""
    means, spread = score_moments(each_row(rows, lambda block: scorer.scores(block.astype(np.float64))) - log_priors)
    first, second = kept[codes[0]].T
    least, greatest = float(np.diff(np.sort(means)).min()), float(spread.max())
    return least, greatest, np.abs(means[first] - means[second]), spread[first, second]
