"""The bodies of the tasks that work on a whole feature set: assembling it, fitting heads, diagnosing it."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from threadpoolctl import threadpool_limits

from libnbl.arrays import Floats, Integers
from libnbl.backbones import Precision
from libnbl.curves.fitting import METRIC_SCHEMA, Outcome, Sample, fit_and_score
from libnbl.curves.subsets import Sampler
from libnbl.hashing import digest_values
from libnbl.heads.linear import LinearHead
from libnbl.study.feature_store import FeatureStore
from libnbl.study.store import Shelf
from libnbl.theory.diagnostics import diagnose

FIT_SCHEMA = pa.schema([pa.field("key", pa.string()), *METRIC_SCHEMA, pa.field("correct", pa.binary())])
_DISTRIBUTIONS = ("variances", "betas", "alphas")
DIAGNOSTICS_SCHEMA = pa.schema(
    {
        **dict.fromkeys(("rho0", "beta", "alpha"), pa.float64()),
        "varying_features": pa.int64(),
        **dict.fromkeys(_DISTRIBUTIONS, pa.list_(pa.float64())),
    }
)
_QUANTILES = 1000


@dataclass(frozen=True)
class Fit:
    key: str
    head: LinearHead
    m: int
    seed: int


@dataclass(frozen=True)
class Shared:
    """What all of a feature set's tasks read; a node holds one copy."""

    sample: Sample
    sampler: Sampler

    @classmethod
    def of(cls, features: Floats, sampler: Sampler, test_codes: Integers) -> "Shared":
        """`features` has the training rows and then the test rows."""
        train, test = np.split(features, [len(sampler.codes)])
        return cls(Sample(train, sampler.codes, test, test_codes), sampler)


def assemble(
    store: FeatureStore,
    precision: Precision,
    ids: pa.ChunkedArray,
    sampler: Sampler,
    test_codes: Integers,
    *,
    threads: int,
) -> Shared:
    return Shared.of(store.assemble(precision, ids), sampler, test_codes)


def run_fits(shared: Shared, fits: Sequence[Fit], shelf: Shelf, *, threads: int) -> dict[str, Outcome]:
    """A failure is returned but not stored, so that the next run tries again."""
    with threadpool_limits(threads):
        outcomes = {
            fit.key: fit_and_score(fit.head, shared.sample, shared.sampler.subset(fit.m, fit.seed)) for fit in fits
        }
    if finished := [{"key": key, **outcome} for key, outcome in outcomes.items() if "failure" not in outcome]:
        shelf.add(digest_values([row["key"] for row in finished]), pa.Table.from_pylist(finished, FIT_SCHEMA))
    return outcomes


def run_diagnostics(shared: Shared, shelf: Shelf, *, threads: int) -> Outcome:
    with threadpool_limits(threads):
        found = diagnose(shared.sample.train, shared.sample.train_codes)
    row: Outcome = {}
    if found:
        row = {"rho0": found.rho0, "beta": found.beta, "alpha": found.alpha, "varying_features": len(found.variances)}
        for name in _DISTRIBUTIONS:
            values = np.sort(getattr(found, name))
            row[name] = values[
                np.linspace(0, len(values) - 1, min(len(values), _QUANTILES)).round().astype(int)
            ].tolist()
    shelf.add("diagnostics", pa.Table.from_pylist([row], DIAGNOSTICS_SCHEMA))
    return row
