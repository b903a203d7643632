"""A sitting at the labelling page: batches, answers and the estimate, while extraction goes on behind them."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from io import BytesIO
from itertools import islice
from typing import NamedTuple, Self

from libnbl.annotation.collection import Answers, Collection
from libnbl.annotation.estimate import Standing, assess_labels
from libnbl.annotation.features import FIRST_IMAGES, Extractor, Sample
from libnbl.datasets.extra_labels import class_names, picks_by_row
from libnbl.datasets.images import UnreadableImage, decode
from libnbl.datasets.picks import Entry
from libnbl.engine.data.picking import LEAST_RANDOM_ROWS
from libnbl.engine.extraction import checked_contents
from libnbl.errors import InputError, first_line

BATCH_ROWS, _SUSPECTS_PER_BATCH = 24, 4
# The estimate waits this long, so that it does not slow the pictures of a new batch.
_SECONDS_FOR_PICTURES = 0.5
_SECONDS_BETWEEN_LOOKS = 1.0
_log = logging.getLogger(__name__)


class Answer(NamedTuple):
    """A row's label, and its status: labelled, skipped, or checked for a suspect label. Either may be empty."""

    label: str
    status: str


@dataclass(frozen=True)
class Question:
    """An image to label. If it `is_suspect`, its `answer` has a label already, and `guess` is the likelier one."""

    row: int
    name: str
    answer: Answer
    guess: str | None
    is_suspect: bool = False


@dataclass(frozen=True)
class Status:
    """What the page shows beside the batch. `classes` has each name with its count, in the order of their keys."""

    classes: list[tuple[str, int]]
    labelled: int
    skipped: int
    skipped_at_random: int
    random_needed: int
    images: int
    images_to_extract: int
    is_estimating: bool
    restored: int
    problem: str | None


class Session:
    """Entering it starts the extraction and the estimates, each in a thread. Its methods may be called from any."""

    def __init__(self, collection: Collection, extractor: Extractor) -> None:
        self.collection, self.extractor, self.standing = collection, extractor, Standing()
        self._sample: Sample | None = None
        self._problem: str | None = None
        self._guesses: dict[int, str | None] = {}
        self._is_extracting, self._is_estimating, self._drawing = True, False, threading.Lock()
        self._stop, self._assess = threading.Event(), threading.Event()
        self._threads = [
            threading.Thread(target=self._guarded, args=[each]) for each in (self._extract, self._estimate)
        ]
        self._set_classes(lambda classes: [*collection.classes, *classes])

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._assess.set()
        with suppress(InputError, OSError):
            self.collection.answers()  # A stale copy may have been saved since the page was closed.
        for thread in self._threads:
            thread.join()

    def batch(self) -> list[Question] | None:
        """Give the images that wait for an answer, choosing more if there are none. None means "not yet".

        A batch stays until each of its images is labelled or skipped, so that no random pick is quietly dropped.
        """
        with self._drawing:
            is_extracting, sample = self._is_extracting, self._sample
            if not sample:
                return None
            answers = self.collection.answers()
            if not answers.waiting:
                chosen = sample.choose(answers, self.extractor.names, BATCH_ROWS, self.collection.asked_elsewhere)
                rows = chosen.rows.tolist()
                with self.collection.file.locked():
                    if not self.collection.answers().waiting:  # Another process may have been quicker.
                        self.collection.ask(rows, chosen.is_random.tolist())
                guesses = [None] * len(rows) if chosen.guesses is None else chosen.guesses.tolist()
                self._guesses, answers = dict(zip(rows, guesses, strict=True)), self.collection.answers()
            rows = answers.waiting[:BATCH_ROWS]
            if not rows and is_extracting:
                return None
            if any(row not in self._guesses for row in rows):
                self._guesses = dict.fromkeys(rows) | sample.guesses(answers, self.extractor.names, rows)
            self._assess.set()
            names = self.collection.data.rows["name"]
            suspects = [
                Question(row, names[row].as_py(), answer, likelier, is_suspect=True)
                for row, (label, likelier) in self.standing.suspects.items()
                if (answer := _answer(answers, row)).label == label and answer.status != "checked"
            ]
            return suspects[: _SUSPECTS_PER_BATCH if rows else BATCH_ROWS] + [
                Question(row, names[row].as_py(), _answer(answers, row), self._guesses[row]) for row in rows
            ]

    def answers(self, rows: Sequence[int]) -> dict[int, Answer]:
        answers = self.collection.answers()
        return {row: _answer(answers, row) for row in rows}

    def save(self, changes: Sequence[tuple[int, Answer, Answer]]) -> list[int]:
        """Change each row from the first answer to the second, in one write. A new label adds its class.

        Returns the rows that no longer have the first answer. They are left alone, since the user has not seen the
        one that another tab or a spreadsheet gave them.
        """
        collection, paths = self.collection, self.collection.file.names.paths
        with collection.file.locked():
            for name in sorted({new.label for _, _, new in changes} - {"", *self._classes()}):
                self.add_class(name)
            answers = collection.answers()
            seen, picked = collection.file.entries, collection.file.history.picked
            stale = [row for row, old, new in changes if _answer(answers, row) not in (old, new)]
            wanted = {
                paths[row]: Entry(*new, answers.entries.get(row, Entry()).picked or picked.get(paths[row], ""))
                for row, _, new in changes
                if row not in stale
            }
            collection.file.update(
                lambda now: {path: wanted[path] for path in wanted if now.get(path) == seen.get(path)}
            )
        return stale

    def add_class(self, name: str) -> None:
        self._set_classes(lambda classes: self.collection.checked_classes([name], classes))

    def remove_class(self, name: str) -> None:
        """Forget a class, unless some image has it."""
        self._set_classes(lambda classes: [each for each in classes if each != name])

    def status(self) -> Status:
        answers, classes = self.collection.answers(), self._classes()
        counts, picked = Counter(answers.labels.values()), self.collection.data.rows["picked"]
        skipped = [entry.picked for entry in answers.entries.values() if entry.is_skipped]
        in_table = picks_by_row(answers.entries, self.collection.own_labels)
        how = (in_table.get(row) or picked[row].as_py() for row in answers.labels)
        return Status(
            classes=[(name, counts[name]) for name in classes],
            labelled=len(answers.labels),
            skipped=len(skipped),
            skipped_at_random=skipped.count("random"),
            random_needed=LEAST_RANDOM_ROWS - len(list(islice(filter("random".__eq__, how), LEAST_RANDOM_ROWS))),
            images=self.extractor.total,
            images_to_extract=self.extractor.left,
            is_estimating=self._is_estimating,
            restored=self.collection.file.restored,
            problem=self._problem,
        )

    def picture(self, row: int, side: int) -> bytes | None:
        """Draw a row's image as the network sees its colours, as a JPEG file. None means that it cannot be read."""
        data = self.collection.data
        assert data.source.read_images, "a session has images"
        try:
            ((_, content),) = checked_contents(data.rows.slice(row, 1), data.source.read_images)
            image = decode(content, side, data.rendering)
        except (OSError, InputError, UnreadableImage):
            return None
        image.thumbnail((side, side))
        image.info.clear()
        image.save(file := BytesIO(), "JPEG", quality=92)
        return file.getvalue()

    def _classes(self) -> list[str]:
        """List the classes in the order of their keys. A class that only the labels name joins the end for good."""
        with self.collection.file.locked():
            labels, history = self.collection.answers().labels.values(), self.collection.file.history
            if new := sorted(set(labels) - set(history.classes)):
                history.add(classes=history.classes + new)
            return history.classes

    def _set_classes(self, change: Callable[[list[str]], list[str]]) -> None:
        """Change the list of classes. Names that a study would merge are spelt as most of the labels spell them."""

        def merged(classes: list[str]) -> list[str]:
            names = class_names([*classes, *labels], self.collection.spec, "the list of classes")
            return list(dict.fromkeys(filter(None, names[: len(classes)])))

        with self.collection.file.locked():
            labels = self.collection.answers().labels.values()
            if (classes := merged(change(merged(self._classes())))) != self._classes():
                self.collection.file.history.add(classes=classes)

    def _extract(self) -> None:
        """Extract in a random order, and renew the sample each time that it can double.

        New class names are read in this thread too, between shards and afterwards, so that no batch waits for them.
        """

        def read_names() -> None:
            with suppress(InputError, OSError):  # The page shows what is wrong with the table.
                extractor.read_names(self._classes())

        def renew(least: int) -> None:
            with suppress(InputError):  # The table may be unreadable just now.
                wanted[:] = self.collection.answers().asked
            self._sample = extractor.sample(wanted, least) or self._sample

        extractor, wanted = self.extractor, self.collection.answers().asked
        try:
            read_names()
            if extractor.left:
                renew(FIRST_IMAGES)
            with closing(extractor.extract(wanted)) as shards:
                for _ in shards:
                    if self._stop.is_set():
                        return
                    read_names()
                    least = 2 * int(self._sample.is_drawn.sum()) if self._sample else FIRST_IMAGES
                    if extractor.left and extractor.total - extractor.left >= least:
                        renew(least)
            renew(0)
        finally:
            self._is_extracting = False
        while not self._stop.wait(_SECONDS_BETWEEN_LOOKS):
            read_names()

    def _estimate(self) -> None:
        assessed: tuple[Sample | None, dict[int, str]] = None, {}
        while self._assess.wait() and not self._stop.wait(_SECONDS_FOR_PICTURES):
            self._assess.clear()
            try:
                sample, answers = self._sample, self.collection.answers()
            except (InputError, OSError):  # The page shows what is wrong with the table.
                continue
            if sample and assessed != (sample, answers.labels):
                self._is_estimating = True
                found = assess_labels(self.collection, sample, answers, self.extractor.names, self._stop)
                self.standing = found or self.standing
                assessed, self._is_estimating = (sample, answers.labels), False

    def _guarded(self, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:  # Labelling can go on with what there is, and the page shows the cause.
            _log.error("%s", first_line(error), exc_info=not isinstance(error, InputError | OSError))
            self._problem = first_line(error)


def _answer(answers: Answers, row: int) -> Answer:
    return Answer(answers.labels.get(row, ""), answers.entries.get(row, Entry()).status)
