"""Whether low precision is safe for a network on some images."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np

from libnbl.arrays import Array, Floats, Tensor
from libnbl.backbones.backbone import Precision
from libnbl.backbones.encoder import Encoder

LEAST_COSINE = 0.999
# A large shared mean makes any two feature vectors look parallel; a head sees what is left without it.
LEAST_CENTRED_COSINE = 0.99
# Rounding does most harm early, so under `mixed` this share of the layers stays in float32.
MIXED_SHARE = 0.2


def lowest_cosine(first: Floats, second: Floats) -> float:
    """Return the least cosine between matching rows.

    It is NaN if a row is zero or not finite, and NaN passes no comparison.
    """
    with np.errstate(all="ignore"):
        norms = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
        return float(np.min(np.vecdot(first, second) / norms))


def agrees(exact: Floats, rounded: Floats) -> bool:
    """Tell whether low-precision features are close enough to the float32 ones to stand in for them."""
    mean = exact.mean(axis=0)
    return (
        lowest_cosine(exact, rounded) >= LEAST_COSINE
        and lowest_cosine(exact - mean, rounded - mean) >= LEAST_CENTRED_COSINE
    )


def every_output_agrees(exact: Floats, rounded: Floats, widths: Sequence[int]) -> bool:
    """Judge each output alone, since their scales differ. They lie side by side, with these widths."""
    edges = np.cumsum(widths)[:-1]
    return all(map(agrees, np.hsplit(exact, edges), np.hsplit(rounded, edges)))


def first_that_agrees(encoder: Encoder, pixels: Array, candidates: Iterable[Precision]) -> Precision:
    """Return the first candidate in which every output agrees with float32 on these images, or else float32."""
    exact = None
    for precision in candidates:
        exact = encoder(pixels, "float32") if exact is None else exact
        with suppress(RuntimeError):  # A network may use an operation that this precision lacks.
            if every_output_agrees(exact, encoder(pixels, precision), encoder.widths):
                return precision
    return "float32"


def native_precision(encoder: Encoder, precision: Precision) -> Precision:
    """Return the precision to compute in, for features that are stored under this one.

    Low precision is only a faster way to the float32 features, so a device that would emulate it takes float32.
    """
    return precision if precision in encoder.fast_precisions() else "float32"


def encode_finite(encoder: Encoder, pixels: Tensor, precision: Precision) -> Floats:
    """Encode images, and compute again in float32 any whose features overflow in low precision."""
    features = encoder(pixels, precision)
    overflowed = ~np.isfinite(features).all(axis=1)
    if precision != "float32" and overflowed.any():
        features[overflowed] = encoder(pixels[overflowed], "float32")
    return features
