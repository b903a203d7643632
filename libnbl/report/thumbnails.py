"""Small copies of the pictures that the page shows, kept so that it can be redrawn after the images have moved."""

import base64
import json
import logging
from collections.abc import Collection, Iterable
from io import BytesIO

import pyarrow as pa
import pyarrow.compute as pc

from libnbl.datasets.images import Rendering, UnreadableImage, decode
from libnbl.engine.data.dataset import PreparedDataset
from libnbl.errors import InputError
from libnbl.results.folder import OutputFolder

THUMBNAILS = "thumbnails.json"
_SIDE, _QUALITY = 160, 80
_log = logging.getLogger(__name__)


def read_thumbnails(folder: OutputFolder) -> dict[str, str]:
    """Give the folder's thumbnails, as JPEG files in Base64, by the `pixels_id` of `rows.parquet`."""
    return dict(json.loads((folder.path / THUMBNAILS).read_bytes())) if folder.is_ours(THUMBNAILS) else {}


def update_thumbnails(folder: OutputFolder, wanted: Collection[str], datasets: Iterable[PreparedDataset]) -> None:
    """Keep the wanted thumbnails and no others. Only the images that have none yet are read."""
    earlier = read_thumbnails(folder)
    found = {name: earlier[name] for name in wanted if name in earlier}
    for data in datasets:
        if not (read_images := data.source.read_images):
            continue
        for part in filter(None, (data.source.rows, data.source.validation_rows)):
            rows = part.filter(pc.is_in(part["pixels_id"], pa.array({*wanted} - found.keys(), pa.string())))
            if not len(rows):
                continue
            rows = rows.take(pc.index_in(rows["pixels_id"].unique(), rows["pixels_id"]))
            try:
                for name, content in zip(rows["pixels_id"].to_pylist(), read_images(rows), strict=True):
                    if thumbnail := _thumbnail(content, data.rendering):
                        found[name] = thumbnail
            except (OSError, InputError):  # The images moved during the study. The page still has their names.
                _log.debug("Could not read the images of %s for the report", data.spec.label, exc_info=True)
    if not found:
        folder.remove([THUMBNAILS])
    elif found != earlier:
        folder.write_text(THUMBNAILS, json.dumps(found, sort_keys=True))


def _thumbnail(content: bytes, rendering: Rendering) -> str | None:
    try:
        image = decode(content, _SIDE, rendering)
    except UnreadableImage:
        return None
    image.thumbnail((_SIDE, _SIDE))
    image.info.clear()  # Pillow would copy a comment.
    # A tiny image is shown enlarged, and so would be its compression.
    image.save(file := BytesIO(), "JPEG", quality=_QUALITY if max(image.size) > _SIDE / 2 else 95, optimize=True)
    return base64.b64encode(file.getvalue()).decode()
