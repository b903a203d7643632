"""The Parquet files under a folder, sorted into the parts of a split."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from operator import attrgetter
from pathlib import PurePath
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from libnbl.datasets.dataset import Part, counted, one_per_part, part_named_in
from libnbl.datasets.listing import is_hidden, valid_utf8
from libnbl.errors import InputError, some
from libnbl.files import FORMAT_KEY, is_output_folder
from libnbl.locations import Location, is_dir

# What tells one shard from the next, as the Hub, Spark, Arrow and people write it.
_SHARD_NUMBER = re.compile(
    r"[-_. ]?(\d+[-_]of[-_]\d+.*|part-\d+-.*|[0-9a-f]{32}.*|((part|shard|chunk|batch)[-_. ]?)?(?<![-_. ]v)(?<!\d)\d+)$",
    re.IGNORECASE,
)


def find_shards(root: Any) -> tuple[dict[Location, Part], tuple[str, ...]]:
    """Map each file that is used to its part, and write notes on the rest."""
    sets: dict[str, list[Location]] = defaultdict(list)
    others = []
    for path in _walk(root):
        if path.suffix.lower() == ".parquet" and not path.is_dir() and not _is_our_output(path):
            sets[_set_name(path.relative_to(root))].append(path)
        else:
            others.append(valid_utf8(str(path.relative_to(root))))
    if not sets:
        raise InputError(f"{root} holds no .parquet files")
    named = {name: part for name in sets if (part := part_named_in(name.rpartition("/")[2]))}
    if not named and len(sets) > 1:
        raise InputError(
            f"{root}: {some(list(sets))} may be versions of one dataset, and are not pooled unasked; "
            "give the path of one, or put them all in a folder called train"
        )
    parts: dict[str, Part] = one_per_part(named, root) if named else dict.fromkeys(sets, "train")
    if "train" not in parts.values():
        raise InputError(f"{root} has no training file among {some(list(sets))}; name it train-*.parquet")
    unused = [valid_utf8(str(file.relative_to(root))) for name in sets if name not in parts for file in sets[name]]
    notes = counted("Parquet files outside the training, validation and test parts, which are not used", unused)
    notes += counted("Other files, hidden folders and output folders of libnbl, which are not used", others)
    for name, part in parts.items():
        files = [valid_utf8(str(file.relative_to(root))) for file in sets[name]]
        totals = {int(total) for file in files for total in re.findall(r"\d-of-(\d+)", file)}
        if len(totals) > 1 and len({file.parent for file in sets[name]}) == 1:
            raise InputError(f"{root}: the shards {some(files)} come from more than one export; keep one set")
        if len(files) < max(totals, default=0):
            notes += (f"The {part} part has only {len(files):,} of its {max(totals):,} shards.",)
        if len(files) > 1 and not all("-of-" in file for file in files):
            notes += counted(f"Files read together as the {part} part", files)
    return {file: part for name, part in parts.items() for file in sets[name]}, notes


def _walk(folder: Location, above: frozenset[Location] = frozenset()) -> Iterator[Location]:
    """Yield every file, and each folder that is passed over although it may hold data."""
    above |= {folder.resolve()}
    inside: list[Location] = [*folder.iterdir()]
    for path in sorted(inside, key=attrgetter("name")):
        if is_hidden(path.name):
            if path.is_dir() and any(not is_hidden(file.name) for file in path.glob("**/*.parquet")):
                yield path
        elif is_dir(path) and path.resolve() not in above and not is_output_folder(path):
            yield from _walk(path, above)
        else:
            yield path


def _set_name(file: PurePath) -> str:
    """Return what the shards of one set share: their path up to the last step that names a part, less any number."""
    steps = [*file.parts[:-1], _SHARD_NUMBER.sub("", file.stem)]
    if depths := [depth for depth, step in enumerate(steps) if part_named_in(step)]:
        return "/".join(steps[: depths[-1] + 1])
    return "/".join(step for step in steps if step and "=" not in step)  # A partition is named KEY=VALUE.


def _is_our_output(file: Location) -> bool:
    with suppress(pa.ArrowException, OSError), file.open("rb") as stream:  # Reading it says what is wrong with it.
        return FORMAT_KEY in (pq.read_schema(stream).metadata or {})
    return False
