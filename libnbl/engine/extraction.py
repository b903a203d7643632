"""The bodies of the extraction tasks. They run the same on any worker, and know nothing of Ray."""

import threading
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np
import pyarrow as pa

from libnbl.arrays import Array, Tensor
from libnbl.backbones import Backbone, Precision
from libnbl.backbones.encoder import Encoder
from libnbl.backbones.precision import encode_finite, every_output_agrees, first_that_agrees, native_precision
from libnbl.cache.features import CachedFeatures, FeatureStore, record_unreadable
from libnbl.cache.shelf import Damaged
from libnbl.datasets.dataset import ImageReader, has_own_files, ranks
from libnbl.datasets.images import Rendering
from libnbl.decoding import decoded_batches, in_threads, prefetched
from libnbl.engine.executor import Allocation
from libnbl.errors import InputError
from libnbl.hashing import digest_bytes

_BATCHES_AHEAD = 2
_RECHECKED_IMAGES = 16
_READERS_PER_CORE = 4  # A shared disk keeps a reader waiting for about 2 ms a file.
_FILES_PER_READ = 4  # Handing work to a thread costs as much as reading a small file.
# A GPU's process has two shards at once. One holds the device, while the other is decoded or written. They take the
# decoders in turn too, or the next shard would take cores from the batches that the device is waiting for.
_DEVICE, _DECODERS = threading.Lock(), threading.Lock()
# The network that this process loaded last.
_loaded: dict[tuple[Backbone, FeatureStore, int, bool], Encoder] = {}


@dataclass(frozen=True)
class Shard:
    """Some of a dataset's rows, the backbone to pass them through, and a store for each of its outputs.

    `convert` is as in `Backbone.load`. `computes_in` is the precision that has passed the check on the converted
    network, if that has been checked. It may differ from the precision under which the features are stored.
    """

    rows: pa.Table
    read_images: ImageReader
    rendering: Rendering
    label: str
    backbone: Backbone
    stores: tuple[FeatureStore, ...]
    convert: bool = False
    computes_in: Precision | None = None


@dataclass(frozen=True)
class NetworkCheck:
    """What trying a network on a few images showed. The times are only for planning.

    `decoder_cores` is how many cores it takes to keep one worker's network busy.
    """

    precision: Precision
    seconds_per_image: float
    width: int
    device: str
    note: str
    decoder_cores: float


def check_network(shard: Shard, precision: Precision | None, is_settled: bool, allocation: Allocation) -> NetworkCheck:
    """Show that the network works, and time it. If the precision is not settled, choose it, trying this one first."""
    encoder = _encoder(shard, allocation)
    started, cpu_before, unreadable = time.perf_counter(), time.process_time(), dict[str, str]()
    batch = next(shard_batches(shard, len(shard.rows), allocation, unreadable, keep_small=encoder.enlarges), None)
    decoding = (time.perf_counter() - started) / len(shard.rows)
    decoding_cpu = (time.process_time() - cpu_before) / len(shard.rows)
    if batch is None:
        name, cause = shard.rows["name"][0], unreadable[shard.rows["pixels_id"][0].as_py()]
        raise InputError(f"none of the {len(shard.rows)} images tried can be read, {name} for one ({cause})")
    ids, pixels = batch
    if len(pixels) > 3 and (pixels == pixels[0, 0, 0]).all():
        raise InputError(
            f"the {len(pixels)} images tried all come out as one blank colour, {shard.rows['name'][0]} for one; "
            "transparent pixels are shown as white, and `bands` chooses other planes, such as 4 for the transparency"
        )
    if precision is None or not is_settled:
        precision = _choose_precision(shard, encoder, ids, pixels, precision)
        for store in shard.stores:
            store.record_precision(precision, ids)
    pixels, native = pixels[: encoder.batch_size], native_precision(encoder, shard.computes_in or precision)
    encoder(pixels, native)  # The first call lays out the weights.
    started = time.perf_counter()
    features = encode_finite(encoder, pixels, native)
    encoding = (time.perf_counter() - started) / len(pixels)
    if (features == features[0]).all() and (pixels != pixels[0]).any():
        raise InputError(f"{shard.label} gives every image the same features")
    # On a CPU the two share a core; on a GPU they overlap.
    seconds = decoding + encoding if encoder.device_name == "cpu" else max(decoding, encoding)
    cores = min(allocation.cpus, decoding_cpu / max(encoding, 1e-9))
    return NetworkCheck(
        precision, seconds, features.shape[1], f"{encoder.device_name}, {encoder.runtime}", encoder.note, cores
    )


def recheck(shard: Shard, precision: Precision, is_auto: bool, allocation: Allocation) -> tuple[Precision, str]:
    """Return the precision for a converted network to compute in, and the encoder's note.

    The precision that `auto` settled may have passed the check only in torch, which rounds differently.
    """
    encoder = _encoder(shard, allocation)
    if is_auto and encoder.device_name == "cpu" and native_precision(encoder, precision) != "float32":
        for _, pixels in islice(shard_batches(shard, _RECHECKED_IMAGES, allocation, {}, keep_small=False), 1):
            precision = first_that_agrees(encoder, pixels, dict.fromkeys([precision, *encoder.fast_precisions()]))
    return precision, encoder.note


def _choose_precision(
    shard: Shard, encoder: Encoder, ids: list[str], pixels: Array, cached: Precision | None
) -> Precision:
    """Prefer the precision that the cache has. If this device would emulate it, its stored features are judged."""
    if cached and native_precision(encoder, cached) == cached:
        return first_that_agrees(encoder, pixels, [cached, *encoder.fast_precisions()])
    if cached:
        stored = [CachedFeatures(store, cached, pa.chunked_array([ids])) for store in shard.stores]
        rows = np.setdiff1d(np.arange(len(ids)), np.concatenate([each.missing() for each in stored]))
        with suppress(Damaged):
            if 2 * len(rows) >= len(ids) and every_output_agrees(
                encoder(pixels[rows], "float32"), np.hstack([each.take(rows) for each in stored]), encoder.widths
            ):
                return cached
    return first_that_agrees(encoder, pixels, encoder.fast_precisions())


def warm_up(shard: Shard, allocation: Allocation) -> None:
    """Load the network on a worker that would otherwise wait for the checks."""
    _encoder(shard, allocation)


def extract(shard: Shard, precision: Precision, allocation: Allocation) -> None:
    """Store the features of the shard's images, and record those images that cannot be read."""
    encoder = _encoder(shard, allocation)
    native, unreadable = native_precision(encoder, shard.computes_in or precision), dict[str, str]()
    assert (native == "int8") == (precision == "int8"), "only a quantised network gives int8 features"
    turn = ExitStack()

    def batches() -> Generator[tuple[list[str], Tensor], None, None]:
        for ids, pixels in shard_batches(
            shard, encoder.batch_size, allocation, unreadable, keep_small=encoder.enlarges
        ):
            yield ids, encoder.stage(pixels)
        turn.close()

    done: list[str] = []
    # One array per shard: a list of small ones between the network's large buffers fragments the heap.
    features = np.empty((0, 0), np.float32)
    turn.enter_context(_DECODERS)
    with turn, prefetched(batches(), _BATCHES_AHEAD) as staged, _DEVICE:
        started = time.perf_counter()
        for ids, pixels in staged:
            batch = encode_finite(encoder, pixels, native)
            if not np.isfinite(batch).all():
                raise InputError(f"{shard.label} gives NaN or infinite features, even in float32")
            if not done:
                features = np.empty((len(shard.rows), batch.shape[1]), np.float32)
            features[len(done) : len(done) + len(ids)] = batch
            done += ids
        seconds = time.perf_counter() - started
    if unreadable:
        record_unreadable(shard.stores[0].cache, unreadable)
    if done:
        workers = allocation.cpus if encoder.device_name == "cpu" else 1
        seconds = seconds * workers / len(done)
        outputs = np.split(features[: len(done)], np.cumsum(encoder.widths)[:-1], axis=1)
        for store, output in zip(shard.stores, outputs, strict=True):
            store.add(precision, done, output, seconds, encoder.device_name)


def checked_contents(rows: pa.Table, read_images: ImageReader, threads: int = 0) -> Iterator[tuple[str, bytes]]:
    """Yield each row's `pixels_id` and the bytes of its image, refusing a file that has changed.

    With `threads`, they do the hashing, and also the reading if each image is a file of its own.
    """

    def check(item: tuple[pa.Table, list[bytes]]) -> list[tuple[str, bytes]]:
        few, contents = item
        contents = contents or list(read_images(few))
        for place, (content, name) in enumerate(zip(contents, few["id"].to_pylist(), strict=True)):
            if digest_bytes(content) != name:
                raise InputError(f"{few['name'][place]} changed while the study ran; run it again")
        return list(zip(few["pixels_id"].to_pylist(), contents, strict=True))

    stream = iter(()) if has_own_files(rows) else read_images(rows)
    starts = range(0, len(rows), _FILES_PER_READ)
    items = ((rows.slice(start, _FILES_PER_READ), list(islice(stream, _FILES_PER_READ))) for start in starts)
    return chain.from_iterable(in_threads(check, items, threads, threads) if threads else map(check, items))


def in_reading_order(rows: pa.Table) -> pa.Table:
    """Return one row for each distinct image, in the order in which they are stored."""
    first = np.unique(ranks(rows["id"]), return_index=True)[1]
    files = rows["file"].combine_chunks().dictionary_encode() if "file" in rows.column_names else None
    keys = [rows["position"].to_numpy()[first]] if "position" in rows.column_names else []
    keys += [] if files is None else [ranks(files.dictionary)[files.indices.to_numpy()[first]]]
    return take_rows(rows, first[np.lexsort(keys)] if keys else first)


def take_rows(rows: pa.Table, places: Array) -> pa.Table:
    """Take some rows. If `pixels_id` only repeats `id`, the two share their memory."""
    if not rows["pixels_id"].equals(rows["id"]):
        return rows.take(places)
    taken = rows.drop_columns("pixels_id").take(places)
    return taken.add_column(rows.column_names.index("pixels_id"), "pixels_id", taken["id"])


def unload() -> None:
    """Free the network that this process holds."""
    _loaded.clear()


def _encoder(shard: Shard, allocation: Allocation) -> Encoder:
    """Load the network, unless it is the one that this process loaded last."""
    store = shard.stores[0]
    key = (shard.backbone, store, allocation.gpus, shard.convert)
    # A converted network also serves the last few images, but only in a precision that was checked on it.
    converted = _loaded.get((*key[:3], True)) if shard.computes_in else None
    if not (encoder := converted or _loaded.get(key)):
        with _DEVICE:  # Loading changes torch's settings and random numbers for a while.
            if key not in _loaded:
                unload()
                backbone = shard.backbone.on_this_node()
                if FeatureStore.of(backbone.identity(backbone.outputs[0]), store.cache) != store:
                    raise InputError(
                        f"{backbone.weights} differs from the weights that the study began with; run it again"
                    )
                _loaded[key] = backbone.load(on_gpu=bool(allocation.gpus), convert=shard.convert)
            encoder = _loaded[key]
    encoder.use_threads(allocation.cpus)
    return encoder


def shard_batches(
    shard: Shard, size: int, allocation: Allocation, unreadable: dict[str, str], *, keep_small: bool
) -> Iterator[tuple[list[str], Array]]:
    """Yield the ids and pixels of each batch of a shard's images, as `decoded_batches` does."""
    return decoded_batches(
        checked_contents(shard.rows, shard.read_images, _READERS_PER_CORE * allocation.cpus * allocation.gpus),
        shard.backbone.preprocessing,
        size,
        allocation.cpus,
        unreadable,
        keep_small=keep_small,
        rendering=shard.rendering,
    )
