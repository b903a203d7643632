"""The text tower of an image-text model, which gives a class's name a vector among the images' features."""

import re
from collections.abc import Sequence
from typing import Any, Protocol, runtime_checkable

from libnbl.arrays import Floats

PROMPTS = ("a photo of a {}.", "a photo of the {}.", "an image of {}.")


class TextTower(Protocol):
    def identity(self) -> dict[str, Any]:
        """Return everything that decides the vectors, and nothing about where files lie."""

    def embed(self, phrases: Sequence[str]) -> Floats:
        """Return a vector for each phrase, whose product with a unit-length image feature is the model's own logit.

        It has the direction of the mean over the `PROMPTS`. If the tower cannot be loaded, this raises `InputError`.
        """


@runtime_checkable
class HasTextTower(Protocol):
    """A backbone that may have been trained together with a text tower."""

    def text_tower(self, output: str = "") -> TextTower | None:
        """Return the tower whose vectors can be compared with this output, if there is one."""


def in_words(label: str) -> str:
    """Tidy a label into the words that a text tower reads.

    >>> [in_words(label) for label in ("t_shirt", "03-PolarBear", "birds/sea.gull", "7")]
    ['t shirt', 'polar bear', 'birds sea gull', '7']
    """
    words = re.sub(r"^n?\d+[._-](?=[^\W\d])", "", label)  # A number in front only keeps folders in order.
    words = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])|[_/\\-]|\.(?!\d)", " ", words)
    return " ".join(words.lower().split()) or label
