"""Classifiers with scikit-learn's interface. Adding one is a file here and a line in `HEADS`."""

from collections.abc import Mapping
from typing import Any

from libnbl.errors import unknown_name
from libnbl.heads.auto import Auto
from libnbl.heads.crf import CRF
from libnbl.heads.discriminant import ShrinkageLDA
from libnbl.heads.head import Head
from libnbl.heads.hmm import HMM
from libnbl.heads.imported import PREFIX, ImportedHead
from libnbl.heads.logistic import LogisticRegression
from libnbl.heads.logistic_cv import LogisticRegressionCV
from libnbl.heads.naive_bayes import NaiveBayes
from libnbl.heads.named_auto import NamedAuto
from libnbl.heads.names import ZeroShot
from libnbl.heads.nearest_mean import NearestMean
from libnbl.heads.neighbours import KNearestNeighbours
from libnbl.heads.semi import SemiSupervised

__all__ = [
    "CRF",
    "HMM",
    "Auto",
    "KNearestNeighbours",
    "LogisticRegression",
    "LogisticRegressionCV",
    "NaiveBayes",
    "NamedAuto",
    "NearestMean",
    "SemiSupervised",
    "ShrinkageLDA",
    "ZeroShot",
    "make_head",
]

HEADS: dict[str, type[Head]] = {
    "nb": NaiveBayes,
    "lr": LogisticRegression,
    "lr-cv": LogisticRegressionCV,
    "ncm": NearestMean,
    "lda": ShrinkageLDA,
    "semi": SemiSupervised,
    "auto": Auto,
    "zero-shot": ZeroShot,
    "knn": KNearestNeighbours,
    "hmm": HMM,
    "crf": CRF,
}


def make_head(name: str, parameters: Mapping[str, Any]) -> Head:
    """Return the head that a study names, with its parameters checked."""
    if name.startswith(PREFIX):
        return ImportedHead.named(name, parameters)
    if name not in HEADS:
        raise unknown_name("head", name, [*HEADS, f"{PREFIX}MODULE.Class"])
    head = HEADS[name]()
    for key in parameters.keys() - head.get_params().keys():
        raise unknown_name(f"parameter of {name}", key, head.get_params())
    head.set_params(**parameters).check_parameters()
    return head
