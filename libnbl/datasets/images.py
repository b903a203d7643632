"""An image file's bytes, as the upright 8-bit RGB picture that a viewer shows."""

from io import BytesIO

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError
from pillow_heif import register_heif_opener

from libnbl.errors import first_line

DECODER_VERSION = 1
MAX_PIXELS = 250_000_000
# Pillow's other formats include EPS, which it opens by running Ghostscript.
_FORMATS = ("JPEG", "PNG", "PPM", "WEBP", "TIFF", "BMP", "GIF", "AVIF", "HEIF", "JPEG2000")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

register_heif_opener()
Image.MAX_IMAGE_PIXELS = None  # Its default refuses a 200-megapixel phone; `decode` applies our limit.


class UnreadableImage(Exception):
    """The bytes are not a whole image."""


def decode(content: bytes, least_side: int) -> Image.Image:
    """A large JPEG is decoded at reduced scale, never below `least_side` on either side."""
    if not content:
        raise UnreadableImage("the file is empty")
    try:
        image = Image.open(BytesIO(content), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise ValueError(f"{image.width} x {image.height} is past the limit of {MAX_PIXELS:,} pixels")
        image.draft("RGB", (least_side, least_side))
        image.load()
        # `ImageOps.exif_transpose` also rewrites the other tags, and fails on any that a camera mistyped.
        if (turn := _UPRIGHT.get(image.getexif().get(ExifTags.Base.Orientation, 1))) is not None:
            return _as_rgb(image.transpose(turn))
        return _as_rgb(image)
    except UnidentifiedImageError as error:
        raise UnreadableImage("not a known image format") from error
    except MemoryError:
        raise
    except Exception as error:  # Decoders raise every kind on damaged input.
        raise UnreadableImage(first_line(error)) from error


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image, dtype=np.float32)  # `convert` would clip these at 255.
        white = 1 if image.mode == "F" else 255 if image.mode == "I" and values.max() <= 255 else 65535
        if not 0 <= values.min() <= values.max() <= white:
            raise ValueError(f"pixel values lie outside 0 to {white}; save it with 8 or 16 bits")
        if white == 65535 and 0 < values.max() < 4096:
            raise ValueError("it uses 12 or fewer of its 16 bits, so white is unknown; rescale it")
        image = Image.fromarray(np.rint(values * (255 / white)).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")
