"""Reading and hashing every image of a dataset, in pieces, on this machine's cores or on a cluster."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar

import pyarrow as pa

from libnbl.datasets.images import fingerprint

# Gives the bytes of some images. It can be pickled.
Piece = Callable[[], Iterable[bytes]]
# If set, it scans pieces on a cluster, and gives None for each that it could not.
CLUSTER: ContextVar[Callable[[Sequence[Piece]], list[pa.Table | None]] | None] = ContextVar("cluster", default=None)
READING_THREADS = min(32, max(8, os.cpu_count() or 1))
_SECONDS_WORTH_A_CLUSTER = 20
_SCHEMA = pa.schema({"id": pa.string(), "plain": pa.bool_()})


def scan_piece(piece: Piece) -> pa.Table:
    found = list(map(fingerprint, piece()))
    return pa.table([[digest for digest, _ in found], [plain for _, plain in found]], schema=_SCHEMA)


def scan(pieces: Sequence[Piece], seconds: float) -> tuple[pa.Array, pa.Array]:
    """Return each image's digest, and whether it is plain. `seconds` is roughly what that takes on one core."""
    cluster = CLUSTER.get()
    done = cluster(pieces) if cluster and seconds >= _SECONDS_WORTH_A_CLUSTER else [None] * len(pieces)
    with ThreadPoolExecutor(READING_THREADS) as threads:
        tables = threads.map(lambda piece, table: scan_piece(piece) if table is None else table, pieces, done)
        scanned = pa.concat_tables([_SCHEMA.empty_table(), *tables])
    return scanned["id"].combine_chunks(), scanned["plain"].combine_chunks()
