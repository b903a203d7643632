"""Linear-probe learning curves: which backbone, which classifier, how many labels."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from libnbl.curves.learning_curve import learning_curve
    from libnbl.heads import (
        CRF,
        HMM,
        Auto,
        LogisticRegression,
        LogisticRegressionCV,
        NaiveBayes,
        NearestMean,
        SemiSupervised,
        ShrinkageLDA,
    )

__all__ = [
    "CRF",
    "HMM",
    "Auto",
    "LogisticRegression",
    "LogisticRegressionCV",
    "NaiveBayes",
    "NearestMean",
    "SemiSupervised",
    "ShrinkageLDA",
    "learning_curve",
]


def __getattr__(name: str) -> object:
    # On first use, because scikit-learn takes a second to import and `nbl --help` has no need of it.
    if name not in __all__:
        raise AttributeError(f"module 'libnbl' has no attribute {name!r}")
    return getattr(import_module("libnbl.curves.learning_curve" if name == "learning_curve" else "libnbl.heads"), name)
