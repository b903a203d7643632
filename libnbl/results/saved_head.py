"""A head fitted on all labels, as a one-row Parquet table that holds numbers and JSON, and no code."""

import json
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from libnbl.arrays import Array, Flags, Floats, Integers
from libnbl.cache.shelf import Damaged, Shelf
from libnbl.curves.acceptance import Acceptance
from libnbl.curves.confidence import Calibration, TagCalibration
from libnbl.curves.familiarity import Familiarity
from libnbl.curves.targets import TARGETS
from libnbl.datasets.columns import name_order
from libnbl.errors import InputError
from libnbl.heads.head import NotSavable
from libnbl.heads.scorers import SCORERS, Scorer
from libnbl.locations import Location

_MOST_BYTES = 2_000_000_000  # Of one value in a Parquet file.
# The column of each field of a `Familiarity`. A scorer's columns have its fields' own names.
_FAMILIARITY = {
    "prototypes": "prototypes",
    "limit": "prototype_limit",
    "centre": "prototype_centre",
    "spread": "prototype_spread",
}


def pack_table(table: pa.Table) -> bytes:
    pq.write_table(table, packed := pa.BufferOutputStream(), use_dictionary=False, compression="none")
    return bytes(packed.getvalue())


def unpack_table(packed: bytes) -> pa.Table:
    return pq.read_table(pa.BufferReader(packed))


def pack_weights(scorer: Scorer, familiarity: Familiarity | None = None) -> bytes:
    """Give all that a fitted head needs to predict, as the bytes of a one-row Parquet file."""
    return pack_table(_flattened(scorer, familiarity))


def head_table(packed: bytes, about: dict[str, Any]) -> pa.Table:
    """Build a saved head's table, which takes features in the order of the training file's columns."""
    weights = unpack_table(packed)
    if columns := about.get("columns"):
        (scorer, familiarity), places = _unflattened(weights), np.argsort(name_order(columns))
        if familiarity:
            arrays: dict[str, Any] = {
                name: each[..., places] for name, each in vars(familiarity).items() if np.ndim(each)
            }
            familiarity = replace(familiarity, **arrays)
        weights = _flattened(scorer.with_features_at(places), familiarity)
    return weights.append_column("about", pa.array([json.dumps(about)]))


def _flattened(scorer: Scorer, familiarity: Familiarity | None) -> pa.Table:
    values = {"kind": scorer.kind, **vars(scorer)}
    if familiarity:
        values |= {column: getattr(familiarity, name) for name, column in _FAMILIARITY.items()}
    columns = {}
    for name, value in values.items():
        if not isinstance(value, np.ndarray):
            columns[name] = pa.array([value], pa.list_(pa.float64()) if value is None else None)
        elif value.nbytes <= _MOST_BYTES:
            columns[name] = pa.ListArray.from_arrays([0, value.size], value.ravel())
        else:
            raise NotSavable(f"it would pass the limit of {_MOST_BYTES / 1e9:g} GB")
    return pa.table(columns)


def _unflattened(table: pa.Table) -> tuple[Scorer, Familiarity | None]:
    def value(name: str) -> Any:
        cell = table[name][0] if name in table.column_names else pa.NA
        return cell.values.to_numpy() if cell.is_valid and isinstance(cell, pa.ListScalar) else cell.as_py()

    # Format 1 named no kind, and had these two.
    name = value("kind") or ("linear" if value("start") is None else "chain")
    if name not in SCORERS:
        raise InputError(f"this version of libnbl cannot use a head of the kind {name!r}; upgrade it")
    scorer = SCORERS[name].unflattened({field.name: value(field.name) for field in fields(SCORERS[name])})
    found = {name: value(column) for name, column in _FAMILIARITY.items()}
    if found["prototypes"] is None:
        return scorer, None
    return scorer, Familiarity(**found | {"prototypes": found["prototypes"].reshape(-1, scorer.width)})


@dataclass(frozen=True)
class SavedHead:
    """`about` has the `classes`, the feature `columns`, and the `backbone` with its identity and precision.

    The `calibration`, `acceptance` and `familiarity` come from held-out rows. A head of format 1 has none of them.
    """

    scorer: Scorer
    about: dict[str, Any]
    calibration: Calibration | TagCalibration | None
    acceptance: Acceptance | None
    familiarity: Familiarity | None

    @classmethod
    def load(cls, path: Location) -> "SavedHead":
        try:
            table = Shelf(str(path.parent.absolute()), read_only=True).read(path.stem)
        except Damaged as error:
            raise InputError(f"{error}; run the study again to rewrite it") from error
        (scorer, familiarity), about = _unflattened(table), json.loads(table["about"][0].as_py())
        about.setdefault("target", "classes")
        calibration = TARGETS[about["target"]].calibration(**about["calibration"]) if "calibration" in about else None
        acceptance = Acceptance(**about["acceptance"]) if "acceptance" in about else None
        return cls(scorer, about, calibration, acceptance, familiarity)

    def predict(self, features: Floats, first_row: int = 0, lengths: Integers | None = None) -> tuple[Array, Floats]:
        """Give each row's class, and its calibrated probabilities. A chain head takes sequences of these `lengths`.

        The class is the head's own choice. With class weights, or in a chain, that need not be the likeliest.
        For tags, there is a flag and a probability for each.
        """
        if features.ndim != 2 or features.shape[1] != self.scorer.width:
            raise InputError(
                f"the head takes rows of {self.scorer.width} features, not an array of shape {features.shape}"
            )
        if len(gaps := np.argwhere(~np.isfinite(features))):
            raise InputError(f"row {first_row + gaps[0, 0]}, feature {gaps[0, 1]} is NaN or infinite")
        codes, scores = self.scorer.predict(features, lengths)
        if self.calibration:
            return codes, self.calibration.probabilities(scores)
        return codes, np.exp(self.scorer.log_probabilities(scores))

    def is_close_call(self, features: Floats) -> Flags:
        """Mark the rows whose label could change if the features were rounded.

        Those are the rows whose best two scores are within the calibration's scale, the gap that makes one class
        e times as likely as another.
        """
        assert self.calibration is not None
        scores = self.scorer.scores(features)
        if isinstance(self.calibration, TagCalibration):
            return np.asarray((np.abs(scores) < self.calibration.scales).any(axis=1))
        second, best = np.partition(scores, -2, axis=1)[:, -2:].T
        return np.asarray(best - second < self.calibration.scale)
