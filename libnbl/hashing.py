"""Content names: the first 128 bits of SHA-256, in hexadecimal."""

import hashlib
import json
from collections.abc import Iterable
from typing import Any, Literal, Protocol

_LENGTH = 32


class _Readable(Protocol):
    def open(self, mode: Literal["rb"]) -> Any: ...


def digest_bytes(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()[:_LENGTH]


def digest_file(path: _Readable) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:_LENGTH]


def digest_values(*values: object) -> str:
    """The name of anything that JSON can hold, whatever the order of its keys."""
    return digest_bytes(json.dumps(values, sort_keys=True).encode())


def digest_long_list(pieces: Iterable[list[str]], *before: object) -> str:
    """Give `digest_values(*before, items)` for a list of items that comes in pieces, none of them empty."""
    digest = hashlib.sha256(json.dumps([*before, []], sort_keys=True)[:-2].encode())
    for number, piece in enumerate(pieces):
        digest.update((", " * bool(number) + json.dumps(piece)[1:-1]).encode())
    digest.update(b"]]")
    return digest.hexdigest()[:_LENGTH]
