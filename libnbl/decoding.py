"""Images decoded in threads, a little ahead of the network that takes them."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import islice

import numpy as np
from PIL import Image

from libnbl.arrays import Array
from libnbl.backbones.preprocessing import Preprocessing
from libnbl.datasets.images import Rendering, UnreadableImage, decode

# A JPEG decoded at reduced scale keeps this many pixels for each one that the resize needs.
_DECODING_MARGIN = 2
_AS_STORED = Rendering()


def in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], threads: int, ahead: int
) -> Iterator[Result]:
    """Yield the function's result for each item, in order, with at most `ahead` more of them under way."""
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


@contextmanager
def prefetched[Item](items: Generator[Item, None, None], ahead: int) -> Iterator[Iterator[Item]]:
    """Run a generator in a thread, `ahead` items in advance. It starts at once, before any item is asked for."""
    with closing(items), ThreadPoolExecutor(1) as thread:
        pending = deque(thread.submit(next, items, None) for _ in range(ahead))

        def ready() -> Iterator[Item]:
            while (item := pending.popleft().result()) is not None:
                pending.append(thread.submit(next, items, None))
                yield item

        yield ready()


def decoded_batches(
    images: Iterable[tuple[str, bytes]],
    preprocessing: Preprocessing,
    size: int,
    threads: int,
    unreadable: dict[str, str],
    *,
    keep_small: bool,
    rendering: Rendering = _AS_STORED,
) -> Iterator[tuple[list[str], Array]]:
    """Yield the names and pixels of each batch. An image that cannot be read is left out.

    Its cause is put in `unreadable`. With `keep_small`, a batch of small images that all have one shape is not resized.
    """

    def prepare(named: tuple[str, bytes]) -> tuple[str, Array | str]:
        name, content = named
        try:
            image = decode(content, _DECODING_MARGIN * preprocessing.resized_side, rendering)
        except UnreadableImage as error:
            return name, str(error)
        is_kept = keep_small and preprocessing.only_enlarges(image)
        return name, np.asarray(image) if is_kept else preprocessing.pixels(image)

    def enlarged(pixels: Array) -> Array:
        return pixels if len(pixels) == preprocessing.size else preprocessing.pixels(Image.fromarray(pixels))

    def decoded() -> Iterator[tuple[str, Array]]:
        for name, result in in_threads(prepare, images, threads, max(size, 2 * threads)):
            if isinstance(result, str):
                unreadable[name] = result
            else:
                yield name, result

    ready = decoded()
    while batch := dict(islice(ready, size)):
        is_mixed = len({pixels.shape for pixels in batch.values()}) > 1
        same_size = in_threads(enlarged, batch.values(), threads, size) if is_mixed else batch.values()
        yield list(batch), np.stack(list(same_size))
