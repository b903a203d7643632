"""A dataset's rows as the engine holds them, before and after they are prepared for a study."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from libnbl.arrays import Array, Flags, Integers
from libnbl.config.keys import DatasetSpec
from libnbl.curves.design import Design
from libnbl.datasets import Dataset
from libnbl.datasets.dataset import as_lists, ranks
from libnbl.datasets.images import Rendering
from libnbl.engine.data.survey import Survey
from libnbl.engine.extraction import in_reading_order
from libnbl.engine.work import Work

HAS_LABEL = pc.field("label").is_valid()


@dataclass(frozen=True)
class DatasetRows:
    """Some rows of a surveyed dataset, which is all that extraction needs."""

    spec: DatasetSpec
    survey: Survey
    rows: pa.Table

    @property
    def source(self) -> Dataset:
        return self.survey.source

    @property
    def rendering(self) -> Rendering:
        return self.survey.rendering

    @cached_property
    def images(self) -> pa.Table:
        """A row for each distinct image, in the order in which they are stored. All backbones share it."""
        return in_reading_order(self.rows)

    def count_distinct(self, among: Flags | None = None) -> int:
        """Count the rows with different content, of all or of some."""
        return int(np.count_nonzero(np.bincount(self._id_numbers if among is None else self._id_numbers[among])))

    @cached_property
    def _id_numbers(self) -> Array:
        return ranks(self.rows["id"])


@dataclass(frozen=True)
class PreparedDataset(DatasetRows):
    """`rows` has a row for each row of the `design`, with its `role`. `notes` accounts for all that was left out.

    The rows of each role are in the order of their content, so nothing downstream depends on file names, on row order
    or on what the classes are called. The split `is_provisional` until the search for copies has finished.
    `withheld` says why no error may be stated, if that is known before any fit. `passed_over` is the share
    of the random picks that were given no label.
    """

    design: Design
    profile: str | None
    has_own_split: bool
    notes: list[str]
    is_provisional: bool = False
    withheld: str | None = None
    passed_over: float = 0.0

    @property
    def classes(self) -> list[str]:
        return list(map(str, self.design.target.classes))

    def kinds_of_work(self, usual: Sequence[type[Work]]) -> Sequence[type[Work]]:
        """List the kinds of work on each of its feature sets, given those that the study asks for."""
        return usual


def content_ids(ids: pa.Array | pa.ChunkedArray) -> Integers:
    """Give each id as two 64-bit words."""
    return np.frombuffer(b"".join(bytes.fromhex("".join(piece)) for piece in as_lists(ids)), "<u8").reshape(-1, 2)


def label_list(labels: pa.ChunkedArray) -> list[str]:
    """List labels with one Python object for each class, and not for each row."""
    encoded = labels.combine_chunks().dictionary_encode()
    return list(np.array(encoded.dictionary.to_pylist(), object)[encoded.indices.to_numpy()])
