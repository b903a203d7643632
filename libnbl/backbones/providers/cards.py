"""Keeps what a model library says of a listed model, since importing the library takes seconds."""

import json
import sys
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from typing import Any

from libnbl.downloads import download_folder
from libnbl.files import replacing
from libnbl.hashing import digest_values


def remembered(module: str, distribution: str, look_up: Callable[..., Any], *names: object) -> Any:
    """Return `look_up(*names)` as JSON values. It must depend only on those names and on the library's version.

    A library that is already imported is asked again, since that is free, and the user may have added to its list.
    None, for a name that it does not know, is not kept.
    """
    key = digest_values(version("libnbl"), distribution, version(distribution), look_up.__name__, names)
    path = download_folder() / "model-cards" / f"{key}.json"
    if module not in sys.modules:
        with suppress(OSError, ValueError):
            return json.loads(path.read_bytes())
    if (card := look_up(*names)) is None:
        return None
    text = json.dumps(card)
    with suppress(OSError):  # Without the file, the next run only asks again.
        if not path.exists() or path.read_bytes() != text.encode():
            with replacing(path) as partial:
                partial.write_text(text)
    return json.loads(text)
