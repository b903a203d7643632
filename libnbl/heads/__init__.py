"""Linear classifiers with scikit-learn's interface. Adding one is a file here and a line in `HEADS`."""

from collections.abc import Mapping
from typing import Any

from libnbl.errors import unknown_name
from libnbl.heads.linear import LinearHead
from libnbl.heads.logistic import LogisticRegression
from libnbl.heads.naive_bayes import NaiveBayes

HEADS: dict[str, type[LinearHead]] = {"nb": NaiveBayes, "lr": LogisticRegression}


def make_head(name: str, parameters: Mapping[str, Any]) -> LinearHead:
    """The head that a study names, with its parameters checked."""
    if name not in HEADS:
        raise unknown_name("head", name, HEADS)
    head = HEADS[name]()
    for key in parameters.keys() - head.get_params().keys():
        raise unknown_name(f"parameter of {name}", key, head.get_params())
    head.set_params(**parameters).check_parameters()
    return head
