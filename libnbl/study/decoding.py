"""Images decoded in threads, a little ahead of the network that takes them."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice

import numpy as np

from libnbl.arrays import Array
from libnbl.backbones.preprocessing import Preprocessing
from libnbl.datasets.images import UnreadableImage, decode

# A JPEG decoded at reduced scale keeps this many pixels for each one that the resize needs.
_DECODING_MARGIN = 2


def decoded_batches(
    images: Iterable[tuple[str, bytes]],
    preprocessing: Preprocessing,
    size: int,
    threads: int,
    unreadable: dict[str, str],
) -> Iterator[tuple[list[str], Array]]:
    """Names and pixels. An image that cannot be read is left out, and its cause put in `unreadable`."""

    def prepare(content: bytes) -> Array:
        return preprocessing.pixels(decode(content, _DECODING_MARGIN * preprocessing.resized_side))

    def decoded() -> Iterator[tuple[str, Array]]:
        waiting = iter(images)
        pending: deque[tuple[str, Future[Array]]] = deque()
        while True:
            for name, content in islice(waiting, size + 1 - len(pending)):
                pending.append((name, decoders.submit(prepare, content)))
            if not pending:
                return
            name, pixels = pending.popleft()
            try:
                yield name, pixels.result()
            except UnreadableImage as error:
                unreadable[name] = str(error)

    with ThreadPoolExecutor(threads) as decoders:
        ready = decoded()
        while batch := dict(islice(ready, size)):
            yield list(batch), np.stack(list(batch.values()))
