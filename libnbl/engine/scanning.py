"""Hashes a large dataset on the cluster that the study will run on, while the study is being planned."""

import asyncio
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial

import pyarrow as pa

from libnbl.datasets.scanning import CLUSTER, Piece, scan_piece
from libnbl.engine.executor import Allocation, Executor, Task
from libnbl.engine.on_ray.driver import connect_in_child
from libnbl.engine.on_ray.executor import RayExecutor, host_is_connected
from libnbl.errors import InputError

_TASKS_PER_CORE = 4


@contextmanager
def scanning_on_cluster(address: str | None) -> Iterator[None]:
    """Within this block, large datasets are hashed on the cluster that is named or already connected, if any."""
    has_cluster = address != "local" and (address or host_is_connected())
    earlier = CLUSTER.set(partial(_on_cluster, address) if has_cluster else None)
    try:
        yield
    finally:
        CLUSTER.reset(earlier)


def _on_cluster(address: str | None, pieces: Sequence[Piece]) -> list[pa.Table | None]:
    connection = connect_in_child(address, 0) if address else closing(RayExecutor(0, is_local=False))
    with connection as executor:
        thread = ThreadPoolExecutor(1)  # A notebook's thread already has an event loop.
        try:
            return thread.submit(asyncio.run, _scan_all(executor, pieces)).result()
        finally:
            thread.shutdown(wait=False)


async def _scan_all(executor: Executor, pieces: Sequence[Piece]) -> list[pa.Table | None]:
    """Leave to the driver what a worker cannot read. It may be cached already, and if not, a later check names it."""

    async def scan(batch: Sequence[Piece]) -> Sequence[pa.Table | None]:
        try:
            return list(await executor.run(Task("hash_images", _scan_batch, (batch,))))
        except (OSError, InputError):
            return [None] * len(batch)

    if not (cores := (await executor.capacity()).cpus):
        return [None] * len(pieces)
    size = 1 + len(pieces) // (_TASKS_PER_CORE * cores)
    batches = await asyncio.gather(*(scan(pieces[start : start + size]) for start in range(0, len(pieces), size)))
    return [table for batch in batches for table in batch]


def _scan_batch(pieces: Sequence[Piece], _: Allocation) -> list[pa.Table]:
    return list(map(scan_piece, pieces))
