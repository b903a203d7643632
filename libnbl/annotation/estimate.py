"""How good a classifier the labels so far give: a small study of the head `auto`, in this process."""

import threading
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow.compute as pc

from libnbl.analysis.advice import error_of_choice
from libnbl.analysis.forecast import Forecast, forecast
from libnbl.analysis.intervals import Errors, Estimate, Scoring
from libnbl.annotation.collection import Answers, Collection
from libnbl.annotation.features import Sample
from libnbl.config.keys import HeadSpec
from libnbl.config.study import Study
from libnbl.curves.cross_prediction import CrossPrediction
from libnbl.curves.evaluation import Evaluation
from libnbl.curves.metrics import unpack_correct
from libnbl.curves.selection_bias import selection_bias
from libnbl.datasets.extra_labels import picks_by_row, with_entries
from libnbl.datasets.picks import PASSED_OVER
from libnbl.engine.data.dataset import PreparedDataset
from libnbl.engine.data.picking import LEAST_RANDOM_ROWS, WITHHELD
from libnbl.engine.data.preparation import prepare
from libnbl.errors import InputError
from libnbl.heads.names import ClassVectors

_HEAD = "auto"
# Enough unlabelled rows for most of their benefit, and few enough that the fits end before the next batch does.
_POOL_ROWS = 1500
_SHARES_OF_LABELS = (4, 2, 1)
# A gain of one point from twice the labels.
_WORTHWHILE_GAIN = 0.01


@dataclass(frozen=True)
class Standing:
    """The `error` that this many `labels` give, from the `scored` rows, or else why it is `withheld`.

    `doubled` is the forecast for twice the labels. `is_helping` says whether they would gain a point, and is None
    if that cannot be told. `suspects` has, by row, a label that may be wrong and the likelier one, worst first.
    """

    labels: int = 0
    withheld: str | None = None
    scored: int = 0
    error: Estimate | None = None
    doubled: Estimate | None = None
    is_helping: bool | None = None
    suspects: dict[int, tuple[str, str]] = field(default_factory=dict)


def assess_labels(
    collection: Collection, sample: Sample, answers: Answers, names: ClassVectors | None, stop: threading.Event
) -> Standing | None:
    """Estimate the error as a study would, from the rows picked at random. Returns None once `stop` is set."""
    count = len(answers.labels)
    try:
        data = _prepared(collection, sample, answers)
    except InputError as error:
        return Standing(count, str(error))
    if data is None or data.withheld:
        return Standing(count, data.withheld if data else None)
    design, rows = data.design, data.rows["row"].to_numpy()
    evaluation = Evaluation(design, sample.matrix[sample.places[rows]], with_pool=True)
    head = collection.study.make_head(HeadSpec(name=_HEAD))
    if names and names.keys() >= set(data.classes):
        head = head.with_names({label: names[label] for label in data.classes})

    scoring, curve = Scoring(design.units[design.scored], is_cross_validated=design.is_cross_validated), {}
    for m in sorted({design.sizes[-1] // share for share in _SHARES_OF_LABELS}):
        if stop.is_set():
            return None
        if m >= len(data.classes):
            is_right = unpack_correct(evaluation.score(head, m, 0)[0]["correct"], len(design.scored))
            curve[m] = Errors.of(~is_right[None], scoring)
    held_out = CrossPrediction(evaluation, head)
    found = held_out.rows
    suspects = {
        int(rows[place]): (data.classes[design.target.codes[place]], data.classes[found.predicted[place]])
        for place in np.argsort(found.label_probability)
        if found.suspect[place]
    }
    if bias := selection_bias(held_out, is_test_given=not design.is_cross_validated and not data.has_own_split):
        return Standing(count, WITHHELD[bias], suspects=suspects)

    # A random row that cannot be held out is its class's only one, so it counts as a mistake.
    unscored = 1 - len(design.scored) / design.is_random[design.train].sum() if design.is_cross_validated else 0
    m = max(curve)
    estimate = error_of_choice({"": {_HEAD: curve}}, m, len(design.labelled) / m, float(unscored), data.passed_over)
    standing = Standing(count, None, len(design.scored), estimate, suspects=suspects)
    if not isinstance(ahead := forecast(curve, len(data.classes), estimate), Forecast):
        return standing
    least, most = np.quantile(np.minimum(ahead.gains * ahead.decays, ahead.levels), (0.2, 0.8))
    # A few rows often get the same answers at every size. That is no reason to stop, unless they could show the gain.
    is_flat = most < _WORTHWHILE_GAIN and len(design.scored) * _WORTHWHILE_GAIN >= 1
    is_helping = True if least >= _WORTHWHILE_GAIN else False if is_flat else None
    return replace(standing, doubled=ahead.error_at(2), is_helping=is_helping)


def _prepared(collection: Collection, sample: Sample, answers: Answers) -> PreparedDataset | None:
    """Split the labelled rows that have features, with some unlabelled ones. Returns None if they are too few."""
    source, numbers = collection.data.source, np.arange(len(collection.data.rows))
    picked = picks_by_row(answers.entries, collection.own_labels)
    rows = with_entries(source, list(map(answers.labels.get, numbers.tolist())), picked).rows
    is_used = rows["label"].is_valid().to_numpy() & (sample.places >= 0)
    at_random = np.count_nonzero(is_used & pc.equal(rows["picked"], "random").to_numpy())
    if at_random < LEAST_RANDOM_ROWS or len(set(answers.labels.values())) < 2:
        return None
    drawn = sample.rows[sample.is_drawn]
    is_used |= pc.equal(rows["picked"], PASSED_OVER).to_numpy() & (sample.places >= 0)
    is_used[drawn[~is_used[drawn]][:_POOL_ROWS]] = True
    source = replace(source, rows=rows.append_column("row", [numbers]).filter(is_used), validation_rows=None)
    study = Study(heads=[_HEAD], seeds=1, datasets=[collection.spec], backbones=collection.study.backbones)
    return prepare(collection.spec, replace(collection.data.survey, source=source), study, {}, {})
