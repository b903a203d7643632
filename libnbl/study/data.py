"""A dataset made ready for a study: split, put in a fixed order, and given its subsets."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from libnbl.arrays import Array, Integers
from libnbl.curves.classes import number_classes
from libnbl.curves.subsets import Sampler
from libnbl.datasets import Dataset
from libnbl.datasets.split import split_by_class
from libnbl.errors import InputError, some
from libnbl.hashing import digest_bytes, digest_values
from libnbl.study.config import DatasetSpec, Study

_MOST_NAMES_LISTED = 200


@dataclass(frozen=True)
class StudyData:
    """`rows` has the training rows and then the test rows, each in the order of their content.

    So nothing downstream depends on file names, on row order or on what the classes are called.
    """

    spec: DatasetSpec
    source: Dataset
    rows: pa.Table
    sampler: Sampler
    test_codes: Integers
    sizes: list[int]
    seeds: int
    profile: str | None
    own_split: bool
    notes: list[str]

    @property
    def train_count(self) -> int:
        return len(self.sampler.codes)

    @cached_property
    def _fingerprints(self) -> Array:
        """Per row, its content's digest and its label's."""
        of_class = np.array([digest_values(name) for name in self.sampler.classes], "S16")
        codes = np.concatenate([self.sampler.codes, self.test_codes])
        return np.column_stack([_id_words(self.rows), of_class[codes].view(np.uint64).reshape(-1, 2)])

    def _digest_of(self, rows: Integers | slice) -> str:
        return digest_bytes(self._fingerprints[rows].tobytes())

    @cached_property
    def subset_digests(self) -> dict[tuple[int, int], str]:
        """By size and seed."""
        return {
            (m, seed): self._digest_of(self.sampler.subset(m, seed)) for seed in range(self.seeds) for m in self.sizes
        }

    @cached_property
    def train_digest(self) -> str:
        return self._digest_of(slice(self.train_count))

    @cached_property
    def test_digest(self) -> str:
        return self._digest_of(slice(self.train_count, None))

    @property
    def digest(self) -> str:
        return digest_values(self.train_digest, self.test_digest)


def prepare(
    spec: DatasetSpec, source: Dataset, study: Study, earlier_sides: Mapping[str, bool], unreadable: Mapping[str, str]
) -> StudyData:
    try:
        return _prepare(spec, source, study, earlier_sides, unreadable)
    except InputError as error:
        raise InputError(f"{spec.label}: {error}") from error


def _prepare(
    spec: DatasetSpec, source: Dataset, study: Study, earlier_sides: Mapping[str, bool], unreadable: Mapping[str, str]
) -> StudyData:
    notes = list(source.notes)
    rows = source.rows.filter(source.rows["label"].is_valid())
    if unlabelled := len(source.rows) - len(rows):
        notes.append(f"Rows with no label, which are not used: {unlabelled:,}.")
    own_split = not pc.any(rows["test"]).as_py()
    if own_split:
        sides = split_by_class(rows["id"].to_pylist(), rows["label"].to_pylist(), earlier_sides)
        rows = rows.drop_columns("test").append_column("test", pa.array(sides, pa.bool_()))
        share = sum(sides) / max(1, len(sides))
        notes.append(f"No split was given, so a seeded, stratified {share:.0%} is held out for testing.")
    # After the split, so that it is the same before and after these are found.
    rows = _without_unreadable(rows, unreadable, study.skip_unreadable, notes)
    rows = rows.sort_by([("test", "ascending"), ("id", "ascending"), ("label", "ascending")])
    train, test = rows.filter(pc.invert(rows["test"])), rows.filter(rows["test"])
    if shared := pc.sum(pc.is_in(test["id"], train["id"])).as_py():
        notes.append(f"Test rows that are identical to a training row, which flatters the error: {shared:,}.")

    classes, train_codes, test_codes = number_classes(train["label"].to_pylist(), test["label"].to_pylist())
    if untested := [repr(classes[code]) for code in np.setdiff1d(train_codes, test_codes)]:
        notes.append(f"Classes with no test rows: {some(untested)}.")
    sizes = spec.sizes or study.sizes
    shots = None if sizes else study.shots
    sampler = Sampler(train_codes, _row_keys(train), classes, study.sampling, equal_classes=bool(shots))
    profile = study.profile_for(len(classes))
    if profile and not (sizes or shots):
        grid = sampler.cut_to_fit(profile.sizes, study.seeds)
    else:
        grid = sampler.grid(sizes, shots, study.seeds)
    return StudyData(
        spec, source, rows, sampler, test_codes, grid, study.seeds, profile.name if profile else None, own_split, notes
    )


def _without_unreadable(rows: pa.Table, causes: Mapping[str, str], skip: bool, notes: list[str]) -> pa.Table:
    is_unreadable = pc.is_in(rows["id"], pa.array(causes, pa.string()))
    found = [f"{row['name']} ({causes[row['id']]})" for row in rows.filter(is_unreadable).to_pylist()]
    if found and not skip:
        raise InputError(
            f"{len(found):,} images cannot be read; replace them, or pass --set skip_unreadable=true "
            f"(all that is computed is kept): {some(found, _MOST_NAMES_LISTED)}"
        )
    if found:
        notes.append(f"Unreadable images skipped: {len(found):,}: {some(found, _MOST_NAMES_LISTED)}.")
    return rows.filter(pc.invert(is_unreadable))


def _id_words(rows: pa.Table) -> Array:
    return np.frombuffer(bytes.fromhex("".join(rows["id"].to_pylist())), "<u8").reshape(-1, 2)


def _row_keys(sorted_rows: pa.Table) -> Array:
    """Copies of one image get different keys, or they would always be drawn together."""
    keys = _id_words(sorted_rows)[:, 0]
    _, first, copy_of = np.unique(keys, return_index=True, return_inverse=True)
    return keys + (np.arange(len(keys)) - first[copy_of]).astype(np.uint64)
