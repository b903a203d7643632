"""The work that fits a head on every label, for use on new data, and predicts each label without it."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass

import pyarrow as pa

from libnbl.cache.versions import FITTING_VERSION
from libnbl.curves.design import Design
from libnbl.curves.evaluation import Evaluation
from libnbl.curves.fitting import Outcome
from libnbl.curves.selection_bias import selection_bias
from libnbl.curves.tag_prediction import cross_predict
from libnbl.engine.feature_set import FeatureSet
from libnbl.engine.fits import fit_cost, scoring_seconds
from libnbl.engine.work import Cost, Work
from libnbl.hashing import digest_values
from libnbl.heads.head import Head, NotSavable
from libnbl.results.saved_head import pack_table, pack_weights

# Raise it when the same fits would give other held-out predictions, or other conclusions from them.
_VERSION = 5


@dataclass(frozen=True)
class FinalFit(Work):
    """One head, fitted on every label and cross-validated.

    The outcome has the head's `weights`, its held-out `rows`, JSON `about` it, and any `bias` in the labels.

    If the head cannot be stored as plain numbers, `unsavable` says why, in place of the weights.
    """

    head: Head
    is_test_given: bool

    name = "final_fit"
    schema = pa.schema(
        dict.fromkeys(("weights", "rows"), pa.large_binary())
        | dict.fromkeys(("about", "bias", "unsavable"), pa.large_string())
    )

    @classmethod
    def for_features(cls, feature_set: FeatureSet) -> Iterator[Work]:
        design = feature_set.data.design
        is_given = not design.is_cross_validated and not feature_set.data.has_own_split
        shelf = feature_set.shelf("heads", design.digest_of_all, design.digest, is_given, FITTING_VERSION, _VERSION)
        for label, head in feature_set.heads.items():
            cell = feature_set.names | {"head": label}
            yield cls(digest_values(feature_set.identity(head)), shelf, cell, head, is_given)

    def cost(self, design: Design, width: int) -> Cost:
        one = fit_cost(self.head, len(design.labelled), width, len(design.target.classes), 0, design.row_count)
        # Every row is then compared with the prototypes and predicted, which takes about as long as scoring it twice.
        scoring = scoring_seconds(2 * len(design.labelled), width, len(design.target.classes))
        seconds = design.labelled_fold_count * one.seconds + scoring
        return one.times(design.labelled_fold_count)._replace(seconds=seconds)

    def run(self, evaluation: Evaluation) -> Outcome:
        fitted, head = evaluation.fit_on(self.head, evaluation.design.labelled), self.head
        try:
            saved: Outcome = {"weights": pack_weights(fitted.scorer(), evaluation.familiarity.overall)}
            head = head.scored_as_saved()  # The calibration must suit the scores of the saved head.
        except NotSavable as reason:
            saved = {"unsavable": str(reason)}
        held_out = cross_predict(evaluation, head)
        target, found = held_out.target, held_out.rows._asdict()
        rows = {"predicted": target.labels_for(found.pop("predicted"), list(map(str, target.classes)))}
        rows |= {name: pa.array(values, from_pandas=True) for name, values in found.items()}
        acceptance = held_out.acceptance(is_test_given=self.is_test_given)
        about = {"calibration": asdict(held_out.calibration), "acceptance": asdict(acceptance)}
        bias = selection_bias(held_out, is_test_given=self.is_test_given)
        return saved | {"rows": pack_table(pa.table(rows)), "about": json.dumps(about), "bias": bias}
