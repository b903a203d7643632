"""Linear-probe learning curves: which backbone, which classifier, how many labels."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from libnbl.api import load, plan, run, suggest
    from libnbl.config.study import Study
    from libnbl.curves.learning_curve import learning_curve
    from libnbl.engine.plan import Plan
    from libnbl.errors import InputError
    from libnbl.heads import (
        CRF,
        HMM,
        Auto,
        KNearestNeighbours,
        LogisticRegression,
        LogisticRegressionCV,
        NaiveBayes,
        NamedAuto,
        NearestMean,
        SemiSupervised,
        ShrinkageLDA,
        ZeroShot,
    )
    from libnbl.results.probe import Probe
    from libnbl.results.results import Results

__version__ = "0.2.0"
__all__ = [
    "CRF",
    "HMM",
    "Auto",
    "InputError",
    "KNearestNeighbours",
    "LogisticRegression",
    "LogisticRegressionCV",
    "NaiveBayes",
    "NamedAuto",
    "NearestMean",
    "Plan",
    "Probe",
    "Results",
    "SemiSupervised",
    "ShrinkageLDA",
    "Study",
    "ZeroShot",
    "learning_curve",
    "load",
    "plan",
    "run",
    "suggest",
]
# Every other name is a head.
_MODULES = {
    **dict.fromkeys(("run", "plan", "load", "suggest"), "api"),
    "Study": "config.study",
    "Plan": "engine.plan",
    "Results": "results.results",
    "Probe": "results.probe",
    "InputError": "errors",
    "learning_curve": "curves.learning_curve",
}


def __getattr__(name: str) -> object:
    # On first use, because scikit-learn takes a second to import and `nbl --help` has no need of it.
    if name not in __all__:
        raise AttributeError(f"module 'libnbl' has no attribute {name!r}")
    return getattr(import_module(f"libnbl.{_MODULES.get(name, 'heads')}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
