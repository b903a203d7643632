"""`python:MODULE.Class` in a study: a classifier from a library, or from a module of the user's own."""

import importlib
import inspect
import json
import logging
import sys
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, get_args

import numpy as np
import sklearn

from libnbl.arrays import Array, Flags, Floats, Integers
from libnbl.errors import InputError, first_line, unknown_name
from libnbl.hashing import digest_file, digest_values
from libnbl.heads.external import SEED, ExternalHead
from libnbl.heads.head import Head
from libnbl.heads.scaling import Scaling
from libnbl.user_code import holds_libraries, importing_from, own_modules

_log = logging.getLogger(__name__)

PREFIX = "python:"
# The key of a head's table that names the folder in which its module is looked for first.
FOLDER_KEY = "module_folder"


class ImportedHead(Head):
    """Names a classifier, and builds it only when it is fitted, so that a worker is sent text and no pickled code.

    A value among the `parameters` may name another estimator, by its name or by a table with its `name`. `code` maps
    each module to the folder that holds it, or None for a library, and to its version or the digest of its source.
    """

    takes_tags = True
    cost = 10.0

    def __init__(
        self,
        name: str,
        parameters: Mapping[str, Any],
        folder: str,
        code: Mapping[str, tuple[str | None, str]],
        by_weights: bool = False,
    ) -> None:
        self.name = name
        self.parameters = parameters
        self.folder = folder
        self.code = code
        self.by_weights = by_weights

    @classmethod
    def named(cls, name: str, parameters: Mapping[str, Any]) -> "ImportedHead":
        """Import the class and check its parameters, which are those of the head's table in a study."""
        given = dict(parameters)
        folder, code = str(given.pop(FOLDER_KEY, "")), dict[str, tuple[str | None, str]]()
        try:
            json.dumps(given, sort_keys=True)
        except TypeError as error:
            raise InputError(f"the parameters of {name} must be numbers, text, lists or tables: {error}") from error
        _Builder(folder, code).head(name, given)
        return cls(name, given, folder, code)

    def _built(self) -> ExternalHead:
        head = _Builder(self.folder, dict(self.code)).head(self.name, self.parameters)
        return head.scored_as_saved() if self.by_weights else head

    def scored_as_saved(self) -> Head:
        return ImportedHead(self.name, self.parameters, self.folder, self.code, by_weights=True)

    def for_classes(self, classes: Sequence[Any]) -> Head:
        return self._built().for_classes(classes)

    def fit_rows(
        self, features: Floats, labels: Array, rows: Integers, *, pool: Any = None, lengths: Integers | None = None
    ) -> Head:
        return self._built().fit_rows(features, labels, rows)

    def fit_tag_rows(self, features: Floats, flags: Flags, rows: Integers) -> Head:
        return self._built().fit_tag_rows(features, flags, rows)

    @property
    def takes_class_weight(self) -> bool:
        return "classifier__class_weight" in self._built().get_params()

    def identity(self) -> dict[str, Any]:
        # Numbers stay as they are written: to a forest, max_features = 1 is not max_features = 1.0.
        versions = {module: version for module, (_, version) in self.code.items()}
        identity = {"class": self.name, "version": ExternalHead.version, "parameters": dict(self.parameters)}
        return identity | {"seed": SEED, "code": versions | {"sklearn": sklearn.__version__}}


@dataclass
class _Builder:
    """Builds estimators from their names. It adds each new module to `code`, and refuses one that differs from it."""

    folder: str
    code: dict[str, tuple[str | None, str]]

    def head(self, name: str, parameters: Mapping[str, Any]) -> ExternalHead:
        given, kind = dict(parameters), self._class(name)
        if not hasattr(kind, "predict"):
            raise InputError(f"{name} is not a classifier: it has no predict")
        scaling: Any = "none" if "scaling" in inspect.signature(kind).parameters else given.pop("scaling", "none")
        if scaling not in get_args(Scaling):
            raise unknown_name(f"scaling of {name}", str(scaling), get_args(Scaling))
        classifier = self._estimator(name, given)
        if isinstance(classifier, sklearn.base.RegressorMixin | sklearn.base.ClusterMixin | sklearn.base.OutlierMixin):
            raise InputError(f"{name} is not a classifier")
        return ExternalHead(classifier, None if scaling == "none" else scaling)

    def _estimator(self, name: str, parameters: Mapping[str, Any]) -> Any:
        kind = self._class(name)
        known = inspect.signature(kind).parameters
        if not any(each.kind is each.VAR_KEYWORD for each in known.values()):
            for key in sorted(parameters.keys() - known.keys()):
                raise unknown_name(f"parameter of {name}", key, [*known, "scaling"])
        values = {key: self._value(value) for key, value in parameters.items()}
        for key, value in values.items():  # TOML has no tuples.
            if isinstance(value, list) and key in known and isinstance(known[key].default, tuple):
                values[key] = tuple(value)
        try:
            estimator = kind(**values)
        except Exception as error:
            raise InputError(f"{name} cannot be built: {first_line(error)}") from error
        _check_values(name, estimator)
        return estimator

    def _value(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return type(value)(map(self._value, value))
        table = {"name": value} if isinstance(value, str) else value
        if isinstance(table, Mapping) and str(table.get("name")).startswith(PREFIX):
            return self._estimator(table["name"], {key: each for key, each in table.items() if key != "name"})
        return value

    def _class(self, name: str) -> Any:
        module_name, _, class_name = name.removeprefix(PREFIX).rpartition(".")
        if not all(part.isidentifier() for part in (*module_name.split("."), class_name)):
            raise InputError(f"{name} must have the form python:MODULE.Class, such as python:sklearn.svm.SVC")
        if module_name == "__main__":
            raise InputError(f"{name}: workers cannot import the main program; put the class in a module of its own")
        folder = self.code[module_name][0] if module_name in self.code else _own_folder(module_name, self.folder)
        try:
            module, version = _library(module_name) if folder is None else _own_module(module_name, Path(folder))
        except (Exception, SystemExit) as error:
            raise InputError(f"{name}: cannot import {module_name}: {first_line(error)}") from error
        if self.code.setdefault(module_name, (folder, version))[1] != version:
            raise InputError(f"{name}: {module_name} is another version here than where the study began")
        if not inspect.isclass(kind := getattr(module, class_name, None)):
            classes = (key for key, each in vars(module).items() if inspect.isclass(each))
            raise unknown_name(f"class in {module_name}", class_name, classes)
        if not hasattr(kind, "fit"):
            raise InputError(f"{name} is not an estimator: it has no fit")
        return kind


def _check_values(name: str, estimator: Any) -> None:
    """Refuse a wrong value before any work. scikit-learn checks values at the start of `fit`, before it reads data."""
    if isinstance(estimator, Head):
        estimator.check_parameters()
    elif type(estimator).__module__.startswith("sklearn."):
        with warnings.catch_warnings(record=True, action="always", category=FutureWarning) as caught:
            try:
                sklearn.clone(estimator).fit(np.empty((0, 1)), np.empty(0))
            except Exception as error:
                if type(error).__name__ == "InvalidParameterError":  # scikit-learn does not export it.
                    raise InputError(f"{name}: {first_line(error)}") from error
        for each in caught:
            if issubclass(each.category, FutureWarning):
                _warn_once(f"{name}: {each.message}")


@cache
def _warn_once(message: str) -> None:
    """Report a deprecation only the first time, since the classifier is built again for every fit."""
    _log.warning("%s", message)


def _own_folder(module: str, first: str) -> str | None:
    """Find the folder that has the module's source, unless the module is part of Python or is installed."""
    if module.partition(".")[0] in {"libnbl", *sys.stdlib_module_names}:
        return None
    for folder in map(Path, (first, *sys.path)):
        path = folder.joinpath(*module.split("."))
        if path.with_suffix(".py").is_file() or (path / "__init__.py").is_file():
            return None if holds_libraries(folder) else str(folder if folder == Path(first) else folder.absolute())
    return None


def _library(name: str) -> tuple[Any, str]:
    module = importlib.import_module(name)
    version = getattr(sys.modules[name.partition(".")[0]], "__version__", None)
    file = getattr(module, "__file__", None)
    return module, str(version or (file and digest_file(Path(file))))


# By name and folder: the module, and the digest of each of the user's files that it imported.
_OWN_MODULES: dict[tuple[str, Path], tuple[Any, dict[Path, str]]] = {}


def _own_module(name: str, folder: Path) -> tuple[Any, str]:
    """Import the module afresh whenever its files have changed, so that its digest is that of the code that runs."""
    folder = folder.absolute()
    module, digests = _OWN_MODULES.get((name, folder), (None, {}))
    if module is None or any(not file.exists() or digest_file(file) != digest for file, digest in digests.items()):
        importlib.invalidate_caches()
        with importing_from(folder):
            module = importlib.import_module(name)
            files = own_modules(folder).values()
        digests = {file: digest_file(file) for file in files}
        _OWN_MODULES[name, folder] = module, digests
    return module, digest_values(*digests.values())
