"""The features of a dataset that is being labelled. They may be used while the rest are still being extracted."""

from collections.abc import Generator, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from libnbl.annotation.collection import Answers, Collection
from libnbl.arrays import Flags, Floats, Integers
from libnbl.backbones import resolve_backbone
from libnbl.cache.features import Features, known_unreadable
from libnbl.cache.shelf import Shelf
from libnbl.config.placement import resolve_placement
from libnbl.curves.active import Batch, Chooser
from libnbl.datasets.dataset import counted
from libnbl.engine import extraction as bodies
from libnbl.engine.class_names import class_vectors
from libnbl.engine.data.dataset import DatasetRows, content_ids
from libnbl.engine.executor import Allocation, InProcess
from libnbl.engine.progress import Progress
from libnbl.engine.reuse import labelling_cache, reusing
from libnbl.engine.sources import Extraction, ready_output
from libnbl.errors import InputError
from libnbl.heads.names import ClassVectors
from libnbl.machine import usable_cores

# Labelling starts with this many images.
FIRST_IMAGES = 256
# A shard is the most that a kill can lose, and the longest that Ctrl-C waits.
_SECONDS_PER_SHARD, _LEAST_IMAGES, _MOST_IMAGES = 4.0, 16, 4096


class Sample:
    """The features of some of a collection's images, and the chooser that works on them.

    `rows` has one row of the collection for each distinct image, and `matrix` its features. `is_drawn` marks those
    that are a random sample of the collection, or all of it. The others are here only for their labels.
    """

    def __init__(self, collection: Collection, rows: Integers, matrix: Floats, is_drawn: Flags) -> None:
        self.rows, self.matrix, self.is_drawn = rows, matrix, is_drawn
        table = collection.data.rows
        ids = table["id"].take(rows).combine_chunks()
        # For each row of the collection, its place here or -1. Identical files share a place.
        self.places: Integers = pc.index_in(table["id"], ids).fill_null(-1).to_numpy()
        self._is_test = table["test"].to_numpy()
        self._chooser = Chooser(matrix, keys=content_ids(ids)[:, 0])  # The keys that a study has.

    def choose(self, answers: Answers, names: ClassVectors | None, count: int, also_asked: Sequence[int] = ()) -> Batch:
        """Choose up to `count` rows that have not been asked for. Test rows are neither chosen nor learned from."""
        is_open = self.is_drawn.copy()
        taken = self.places[np.array([*answers.asked, *also_asked, *np.flatnonzero(self._is_test)], np.intp)]
        is_open[taken[taken >= 0]] = False
        batch = self._among(answers, names, is_open, count)
        return batch._replace(rows=self.rows[batch.rows])

    def guesses(self, answers: Answers, names: ClassVectors | None, rows: Sequence[int]) -> dict[int, str]:
        """Guess the labels of those of these rows that have features, if there is anything to guess from."""
        places = set(self.places[list(rows)].tolist()) - {-1}
        batch = self._among(answers, names, np.isin(np.arange(len(self.rows)), list(places)), len(places))
        found = {} if batch.guesses is None else dict(zip(batch.rows.tolist(), batch.guesses.tolist(), strict=True))
        return {row: found[self.places[row]] for row in rows if self.places[row] in found}

    def _among(self, answers: Answers, names: ClassVectors | None, is_open: Flags, count: int) -> Batch:
        if not is_open.any():
            return Batch(np.arange(0), is_open[:0], None, None)
        known = {
            int(self.places[row]): label
            for row, label in answers.labels.items()
            if self.places[row] >= 0 and not self._is_test[row]
        }
        return self._chooser.next_batch(
            list(known), list(known.values()), count, excluded=np.flatnonzero(~is_open), class_vectors=names
        )


class Extractor:
    """Runs the study's first backbone over a collection, with the code and the cache keys of a study.

    `left` counts the distinct images that are yet to be extracted, of `total`. `names` has the vectors of the class
    names that were last read, if the backbone has a text tower.
    """

    def __init__(self, collection: Collection, progress: Progress) -> None:
        self.collection, rows, study = collection, collection.data.rows, collection.study
        # The order of the digests is as good as random, and the same every time.
        self._order: Integers = np.unique(rows["id"].to_numpy().astype("S"), return_index=True)[1]
        self._data = DatasetRows(collection.spec, collection.data.survey, rows.take(self._order))
        self.total, self.left = len(self._order), 0
        self.extraction: Extraction | None = None
        self.names: ClassVectors | None = None
        self._progress, self._classes_read, self._reads_names = progress, set[str](), True
        if not self._data.source.read_images:
            return
        name = self._data.survey.settled(study.backbones[0].preprocessing or study.preprocessing)
        spec = study.backbones[0].model_copy(update={"preprocessing": name})
        if (backbone := resolve_backbone(spec, name)).needs_download:
            progress.say(f"Downloading the weights of {spec.label}")
            backbone = backbone.fetched()
        backbone.check()
        if not (cache := collection.cache):
            labelling_cache().mkdir(0o700, parents=True, exist_ok=True)
        self._cache = Shelf(resolve_placement(study.name, cache=cache or str(labelling_cache())).cache)
        # int8 is judged by the heads' error, which takes labels.
        build = partial(
            Extraction, self._data, spec, name, backbone, "auto" if study.precision == "int8" else study.precision
        )
        self.extraction = reusing(build, self._cache, Path(resolve_placement(study.name).cache))
        self.left = len(self._missing())

    @property
    def notes(self) -> tuple[str, ...]:
        names = self._data.rows["name"].filter(self._is_unreadable()).to_pylist()
        advice = "A study needs them removed, or --set skip_unreadable=true."
        return counted("Images that cannot be read, and are never asked for", names, advice)

    def read_names(self, classes: Iterable[str]) -> None:
        """Pass the names through the backbone's text tower, unless they are those that it read last."""
        if not self.extraction or not self._reads_names or (wanted := set(classes)) == self._classes_read:
            return
        backbone, words = self.extraction.backbone, self.collection.spec.class_names
        try:
            self.names = class_vectors(backbone, sorted(wanted), self._cache, words, backbone.outputs[0]) or None
        except InputError as error:
            self.names, self._reads_names = None, False
            self._progress.say(f"{self.extraction.spec.label} does without class names, because {error}.")
        self._classes_read = wanted

    def extract(self, first: Sequence[int] | None = None) -> Generator[int, None, None]:
        """Extract what is missing, and yield the number of images in each shard once it is stored.

        With `first`, someone is labelling meanwhile, so one core is left to them. The order is then random, but those
        rows come with the first few hundred. Otherwise the images are read as they are stored, which is faster.
        """
        if not (extraction := self.extraction) or not self.left:
            return
        is_network = extraction.backbone.is_network
        cores = usable_cores() if first is None else max(1, usable_cores() - 1)
        allocation = Allocation(cores, InProcess(on_gpu=is_network).current_capacity().gpus)
        try:
            # Every shard is run as this one is, so that the network is not loaded again as the images run out.
            shard = extraction.sample()
            found = bodies.check_network(shard, extraction.precision, extraction.is_settled, allocation)
            if shard.convert and extraction.is_settled:
                computes_in, _ = bodies.recheck(shard, found.precision, extraction.is_auto, allocation)
                shard = replace(shard, computes_in=computes_in)
            extraction.precision = found.precision
            extraction.read_cache(self._data)
            missing = self._data.rows.take(places := self._missing())
            size = int(np.clip(_SECONDS_PER_SHARD / found.seconds_per_image, _LEAST_IMAGES, _MOST_IMAGES))
            parts, self.left = [bodies.in_reading_order(missing)], len(missing)
            if first is not None:
                is_early = (places < FIRST_IMAGES) | np.isin(self._order[places], first)
                parts = [missing.filter(is_early), missing.filter(~is_early)]
            for rows in (part[start : start + size] for part in parts for start in range(0, len(part), size)):
                bodies.extract(replace(shard, rows=bodies.in_reading_order(rows)), found.precision, allocation)
                self.left -= len(rows)
                yield len(rows)
        finally:
            bodies.unload()

    def sample(self, wanted: Sequence[int] = (), least: int = 0) -> Sample | None:
        """Read the features of the images before the first missing one, and of any `wanted` rows that have them.

        Whatever else the cache holds may be just one subfolder, and picks from that would not be random. Returns None
        if those first images are fewer than `least`, and are not all.
        """
        if self.extraction:
            self.extraction.read_cache(self._data)
        if (drawn := int(self._missing().min(initial=self.total))) < min(least, self.total):
            return None
        is_used = (np.arange(self.total) < drawn) | np.isin(self._order, wanted)
        is_used[self._features().missing()] = False
        if not len(places := np.flatnonzero(is_used)):
            raise InputError(f"none of the images of {self.collection.spec.label} can be read")
        return Sample(self.collection, self._order[places], self._features().take(places), places < drawn)

    def _features(self) -> Features:
        return self.extraction.features[0] if self.extraction else ready_output(self._data)[1]

    def _is_unreadable(self) -> Flags:
        ids = pa.array(known_unreadable(self._cache) if self.extraction else (), pa.string())
        return np.asarray(pc.is_in(self._data.rows["pixels_id"], ids).to_numpy())

    def _missing(self) -> Integers:
        missing = self._features().missing()
        return missing[~self._is_unreadable()[missing]]
