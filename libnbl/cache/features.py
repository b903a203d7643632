"""Features: the shards in the cache, and handles through which a dataset's rows are read."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from copy import copy
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO, Self, get_args

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from libnbl.arrays import Array, Floats, Integers
from libnbl.backbones import Precision
from libnbl.cache.shelf import Damaged, Shelf, is_remote
from libnbl.cache.versions import EXTRACTION_VERSION, SHARD_VERSION
from libnbl.datasets.images import DECODER_VERSION, READER_VERSIONS
from libnbl.datasets.matrix import Matrix, gathered, is_small
from libnbl.datasets.stored_matrices import RowMajor, read_rows
from libnbl.hashing import digest_values

_NAME = pa.dictionary(pa.int32(), pa.string())
_LOCATION = pa.schema(
    {"id": pa.string(), "shard": _NAME, "position": pa.int32(), "seconds": pa.float64(), "device": pa.string()}
)


@dataclass(frozen=True)
class FeatureStore:
    """All that one output of one backbone has computed, for any dataset, by the id of each image's pixels."""

    cache: Shelf
    key: str

    @classmethod
    def of(cls, identity: Mapping[str, Any], cache: Shelf) -> "FeatureStore":
        return cls(cache, digest_values(identity, EXTRACTION_VERSION, DECODER_VERSION, SHARD_VERSION))

    def shelf(self, name: str) -> Shelf:
        return self.cache / "features" / self.key / name

    def add(self, precision: Precision, ids: Sequence[str], features: Floats, seconds: float, device: str) -> None:
        """Store a shard, with the seconds that each of its images took on the device."""
        column = pa.FixedSizeListArray.from_arrays(features.reshape(-1), features.shape[1])
        timing = {"seconds": pa.repeat(seconds, len(ids)), "device": pa.repeat(device, len(ids))}
        table = pa.table({"id": ids, "features": column, **timing, "checksum": _checksums(features)})
        self.shelf(precision).add(digest_values(ids), table)

    def locate(self, precision: Precision, ids: pa.ChunkedArray) -> pa.Table:
        """Give a row for each id: the `shard` that holds it, its `position` there and its timing, or else nulls."""
        listings = [
            table.append_column("shard", pa.repeat(name, len(table)).dictionary_encode()).append_column(
                "position", [np.arange(len(table), dtype=np.int32)]
            )
            for name, table in self.shelf(precision).tables(["id", "seconds", "device"])
        ]
        stored = pa.concat_tables([_LOCATION.empty_table(), *listings], promote_options="default")
        return stored.take(pc.index_in(ids, stored["id"]))

    def record_precision(self, precision: Precision, checked_ids: Sequence[str]) -> None:
        table = pa.table({"id": checked_ids, "precision": [precision] * len(checked_ids)})
        self.shelf("auto").add(digest_values(checked_ids), table)

    def checked_precision(self, ids: pa.ChunkedArray) -> Precision | None:
        """Give the precision that `auto` chose, if these images include most of those that it was checked on."""
        for _, record in self.shelf("auto").tables():
            if 2 * pc.sum(pc.is_in(record["id"], ids)).as_py() > len(record):
                precision: Precision = record["precision"][0].as_py()
                return precision
        return None

    def likeliest_precision(self, ids: pa.ChunkedArray) -> Precision | None:
        """Of float32 and the precisions that `auto` has chosen, give the one that has most of these images, if any."""
        safe = {"float32", *(row["precision"] for row in self.shelf("auto").rows())}
        counts = {
            name: len(self.locate(name, ids)["shard"].drop_null()) for name in get_args(Precision) if name in safe
        }
        best: Precision = max(counts, key=counts.__getitem__)
        return best if counts[best] else None


class Features(ABC):
    """One vector for each row of a dataset. `key` names all that decided them, besides the rows' own content."""

    key: str
    # Where each row is stored. It takes 4 or 8 bytes a row, and the rest of a handle is small.
    _locations: Array

    @property
    @abstractmethod
    def width(self) -> int:
        """The number of features, which is 0 until some are stored."""

    @abstractmethod
    def missing(self) -> Integers:
        """List the rows whose features are yet to be computed."""

    @abstractmethod
    def blocks(self, rows: Integers) -> Iterator[tuple[Integers, Floats]]:
        """Read these rows a few at a time, in any order. Yields their places among `rows`, and their features."""

    def take(self, rows: Integers) -> Floats:
        """Read these rows into one matrix. Little else is read, so a few rows are cheap."""
        return gathered(self.blocks(rows), (len(rows), self.width))

    def select(self, rows: Integers) -> Self:
        """Give a handle to only these rows, numbered from 0, for a task that needs no others."""
        selected = copy(self)
        selected._locations = self._locations[rows]
        return selected

    def for_workers(self, cache: Shelf, name: str, *, is_local: bool) -> AbstractContextManager["Features"]:
        """Give a handle that can be sent to workers and read there. `is_local` says that they see this machine's disks.

        If that takes a copy of the features, it stays in the cache under `name` until the block ends.
        """
        return nullcontext(self)


class ReadyFeatures(Features):
    """Features that the user brought. `positions` has each row's place in `matrix`."""

    key = "none"

    def __init__(self, matrix: Matrix, positions: Integers) -> None:
        self.matrix, self._locations = matrix, positions.astype(np.int32)

    @property
    def width(self) -> int:
        return self.matrix.shape[1]

    def missing(self) -> Integers:
        return np.arange(0)

    def blocks(self, rows: Integers) -> Iterator[tuple[Integers, Floats]]:
        return self.matrix.blocks(self._locations[rows])

    @contextmanager
    def for_workers(self, cache: Shelf, name: str, *, is_local: bool) -> Iterator[Features]:
        if is_small(self.matrix.shape) or (is_local and self.matrix.is_seekable):
            yield self
            return
        shelf, rows = cache / "scratch", np.arange(len(self._locations))

        def write(file: BinaryIO) -> None:
            for places, block in self.blocks(rows):
                for place, row in zip(places.tolist(), block, strict=True):
                    file.seek(place * row.nbytes)
                    file.write(row.data)

        with shelf.temporary(name, ".float32", write):
            shape, opener = (len(rows), self.width), partial(shelf.open, name, ".float32")
            yield ReadyFeatures(RowMajor(opener, shape, is_remote=is_remote(cache.root)), rows)


class CachedFeatures(Features):
    """The features of the images `ids`, as the store held them when this was made.

    `variant` is anything else that decided them, such as the intensity range of deep images.
    """

    def __init__(self, store: FeatureStore, precision: Precision, ids: pa.ChunkedArray, *variant: object) -> None:
        self.store, self.precision = store, precision
        self.key = digest_values(store.key, precision, *variant)
        located = store.locate(precision, ids)
        shards = located["shard"].combine_chunks()
        self._shards: list[str] = shards.dictionary.to_pylist()
        self._locations = np.column_stack([shards.indices.fill_null(-1), located["position"].fill_null(0)])
        self._cost, self._width = _cost(located), 0

    @property
    def width(self) -> int:
        if not self._width and (number := self._locations[:, 0].max(initial=-1)) >= 0:
            with suppress(Damaged):
                table = self.store.shelf(self.precision).read(self._shards[number], ["features"])
                self._width = table["features"].type.list_size
        return self._width

    def missing(self) -> Integers:
        return np.flatnonzero(self._locations[:, 0] < 0)

    def blocks(self, rows: Integers) -> Iterator[tuple[Integers, Floats]]:
        shelf, (numbers, positions) = self.store.shelf(self.precision), self._locations[rows].T
        if len(rows) and (numbers.min() < 0 or not self.width):
            raise Damaged(f"a shard in {shelf} is missing or damaged")
        order = np.lexsort((positions, numbers))
        for places in filter(len, np.split(order, np.flatnonzero(np.diff(numbers[order])) + 1)):
            yield places, _read_shard(shelf, self._shards[numbers[places[0]]], positions[places])

    def cost(self) -> dict[str, Any] | None:
        """Give the mean time that one worker took for these very images, on the device that extracted most of them."""
        return self._cost


def _cost(located: pa.Table) -> dict[str, Any] | None:
    if not len(devices := located["device"].drop_null()):
        return None
    device = max(pc.value_counts(devices).to_pylist(), key=lambda entry: entry["counts"])["values"]
    seconds = pc.mean(located["seconds"].filter(pc.equal(located["device"], device))).as_py()
    return {"seconds_per_image": seconds, "device": device}


def _checksums(features: Floats) -> Integers:
    return np.asarray(np.ascontiguousarray(features, "<f4").view("<u4").sum(axis=1, dtype=np.uint32))


def _read_shard(shelf: Shelf, name: str, positions: Integers) -> Floats:
    """Read some sorted rows of a shard, from the values that end its column of features.

    If they do not match their checksums, or it has none, the shard is read whole. That tells whether it is damaged.
    """
    with suppress(pa.ArrowException, OSError, EOFError, KeyError), shelf.open(name) as stream:
        file = pq.ParquetFile(stream)
        checksums = file.read(["checksum"], use_threads=False)["checksum"].to_numpy()
        chunk = file.metadata.row_group(0).column(file.schema_arrow.names.index("features"))
        size = 4 * file.schema_arrow.field("features").type.list_size
        offset = chunk.data_page_offset + chunk.total_compressed_size - size * len(checksums)
        features = read_rows(stream, offset, size, positions, is_remote=is_remote(shelf.root)).view("<f4")
        if np.array_equal(_checksums(features), checksums[positions]):
            return features
    column = shelf.read(name, ["features"])["features"]
    return np.asarray(pc.list_flatten(column).to_numpy().reshape(len(column), -1)[positions])


def record_unreadable(cache: Shelf, causes: Mapping[str, str]) -> None:
    table = pa.table({"id": list(causes), "cause": list(causes.values())})
    _unreadable_shelf(cache).add(digest_values(list(causes)), table)


def known_unreadable(cache: Shelf) -> dict[str, str]:
    """Give the cause, by id, for each image that could not be decoded."""
    return {row["id"]: row["cause"] for row in _unreadable_shelf(cache).rows()}


def _unreadable_shelf(cache: Shelf) -> Shelf:
    # A newer library may read what this one cannot.
    return cache / "unreadable" / digest_values(DECODER_VERSION, READER_VERSIONS)
