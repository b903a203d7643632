"""Linear-probe learning curves: which backbone, which classifier, how many labels."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from libnbl.curves.learning_curve import learning_curve
    from libnbl.heads.logistic import LogisticRegression
    from libnbl.heads.naive_bayes import NaiveBayes

__all__ = ["LogisticRegression", "NaiveBayes", "learning_curve"]

_HOMES = {
    "LogisticRegression": "libnbl.heads.logistic",
    "NaiveBayes": "libnbl.heads.naive_bayes",
    "learning_curve": "libnbl.curves.learning_curve",
}


def __getattr__(name: str) -> object:
    # On first use, because scikit-learn takes a second to import and `nbl --help` has no need of it.
    if name not in _HOMES:
        raise AttributeError(f"module 'libnbl' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
