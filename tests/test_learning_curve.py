import numpy as np
import pandas as pd
import pytest
from sklearn import linear_model, metrics
from sklearn.base import clone
from sklearn.linear_model import RidgeClassifier
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from support import calibration_error

from libnbl import LogisticRegression, NaiveBayes, SemiSupervised, learning_curve
from libnbl.errors import InputError


class Spy(GaussianNB):
    seen = None

    def fit(self, X, y):
        Spy.seen.append(X.copy())
        return super().fit(X, y)


@pytest.mark.parametrize(
    ("head", "scaler"),
    [
        (LogisticRegression(0.2, tol=1e-12), MinMaxScaler()),
        (LogisticRegression(0.2, tol=1e-12, scaling="standard"), StandardScaler()),
        (NaiveBayes(variance_floor=0.05), MinMaxScaler()),
        (NaiveBayes(variance_floor=0.5, scaling="standard"), StandardScaler()),
        (NaiveBayes(variance_floor=2, scaling="none"), "passthrough"),
        (NaiveBayes(), MinMaxScaler()),
        (NaiveBayes("bernoulli", threshold=0.47), MinMaxScaler()),
    ],
    ids=repr,
)
def test_a_row_is_what_a_scikit_learn_pipeline_scores(head, scaler, digits):
    X, y, X_test, y_test = digits
    X, y, X_test = X[:150] * 3 + 7, y[:150], X_test * 3 + 7
    (row,) = learning_curve({"head": head}, X, y, X_test, y_test, sizes=[150], seeds=1).to_pylist()
    pipeline = make_pipeline(scaler, clone(head)).fit(X, y)
    predicted, probabilities = pipeline.predict(X_test), pipeline.predict_proba(X_test)
    assert row["error"] == pytest.approx(1 - metrics.accuracy_score(y_test, predicted))
    assert row["balanced_error"] == pytest.approx(1 - metrics.balanced_accuracy_score(y_test, predicted))
    assert row["top5_error"] == pytest.approx(
        1 - metrics.top_k_accuracy_score(y_test, pipeline.decision_function(X_test), k=5)
    )
    assert row["log_loss"] == pytest.approx(metrics.log_loss(y_test, probabilities), rel=1e-4)
    assert (row["converged"], row["failure"]) == (True, None)


def test_calibration_error_of_a_worked_case():
    # Two rows at 0.9, one of them right, and one right row at 0.65.
    found = calibration_error(np.array([[0.9, 0.1], [0.9, 0.1], [0.35, 0.65]]), np.array([0, 1, 1]))
    assert found == pytest.approx((2 * 0.4 + 0.35) / 3)


def test_heads_see_the_same_unscaled_rows_whatever_the_grid_or_the_test_set(digits):
    X, y, X_test, y_test = digits
    Spy.seen = []
    learning_curve({"a": Spy(), "b": Spy()}, X, y, X_test, y_test, sizes=[30], seeds=2)
    learning_curve({"c": Spy()}, X, y, X_test[:9] * 99, y_test[:9], sizes=[15, 30], seeds=1)
    a0, b0, a1, _, _, c0 = Spy.seen
    assert np.array_equal(a0, b0)
    assert np.array_equal(a0, c0)
    assert not np.array_equal(a0, a1)
    assert a0.max() == 16


def test_text_labels_and_gaps_give_the_same_curve(digits):
    X, y, X_test, y_test = digits
    names = np.array(list("zyxwvutsrq"))
    curves = [
        learning_curve({"nb": NaiveBayes()}, X, rename(y), X_test, rename(y_test), sizes=[25, 200], seeds=2)["error"]
        for rename in (np.asarray, names.take, lambda labels: labels**2 * 10)
    ]
    assert curves[0] == curves[1] == curves[2]


def test_two_imbalanced_classes_with_the_default_grid(digits):
    X, y, X_test, y_test = digits
    rows = np.flatnonzero((y != 0) | (np.arange(len(y)) < 100))
    table = learning_curve({"nb": NaiveBayes(), "lr": LogisticRegression()}, X[rows], y[rows] == 0, X_test, y_test == 0)
    assert (min(table["m"].to_pylist()), max(table["m"].to_pylist())) == (2, len(rows))
    assert table["top5_error"].null_count == table["failure"].null_count == len(table)
    assert np.isfinite([table[name].to_numpy() for name in ("error", "balanced_error", "log_loss", "ece")]).all()


def test_foreign_failing_and_unconverged_heads_are_all_recorded(digits):
    heads = {"ridge": RidgeClassifier(), "broken": RidgeClassifier(alpha=-1), "hasty": LogisticRegression(max_iter=1)}
    ridge, broken, hasty = learning_curve(heads, *digits, shots=[10], seeds=1).to_pylist()
    assert (ridge["m"], ridge["log_loss"]) == (100, None)
    assert ridge["error"] < 0.4
    assert broken["error"] is None
    assert "alpha" in broken["failure"]
    assert (hasty["converged"], hasty["iterations"]) == (False, 1)


def test_an_unknown_test_class_is_named(digits):
    X, y, X_test, y_test = digits
    with pytest.raises(InputError, match="no training rows: 9"):
        learning_curve({"nb": NaiveBayes()}, X[y < 9], y[y < 9], X_test, y_test)


@pytest.mark.parametrize("classes", [2, 10])
def test_macro_f1_and_auroc_are_scikit_learns_in_blocks_of_any_size(classes, digits, monkeypatch):
    X, y, X_test, y_test = digits
    y, y_test = y[:150] % classes, y_test % classes
    monkeypatch.setattr("libnbl.curves.targets.rows_per_block", lambda *_: 50)
    head = linear_model.LogisticRegression(alpha=1000)
    (row,) = learning_curve({"peer": head}, X[:150], y, X_test, y_test, sizes=[150], seeds=1).to_pylist()
    head.fit(X[:150], y)
    probabilities = head.predict_proba(X_test)
    assert row["macro_f1"] == pytest.approx(metrics.f1_score(y_test, head.predict(X_test), average="macro"))
    expected = metrics.roc_auc_score(y_test, probabilities[:, 1] if classes == 2 else probabilities, multi_class="ovr")
    assert row["auroc"] == pytest.approx(expected)


def test_data_frames_are_matched_by_column_name(digits):
    X, X_test = (pd.DataFrame(rows).add_prefix("x") for rows in digits[::2])

    def errors(test, unlabelled):
        heads = {"semi": SemiSupervised()}
        return learning_curve(
            heads, X[:99], digits[1][:99], test, digits[3], sizes=[30], seeds=1, unlabelled=unlabelled
        )

    assert errors(X_test.iloc[:, ::-1], X[99:300].iloc[:, ::-1])["log_loss"] == errors(X_test, X[99:300])["log_loss"]
    with pytest.raises(InputError, match="X_test cannot be matched to those of X: other, x3"):
        errors(X_test.rename(columns={"x3": "other"}), None)


def test_minus_one_marks_the_pool(digits):
    X, y, X_test, y_test = digits
    options = {"sizes": [30], "seeds": 1}
    marked = np.where(np.arange(300) < 99, y[:300], -1)
    found = learning_curve({"semi": SemiSupervised()}, X[:300], marked, X_test, y_test, **options)
    expected = learning_curve(
        {"semi": SemiSupervised()}, X[:99], y[:99], X_test, y_test, unlabelled=X[99:300], **options
    )
    assert found["log_loss"] == expected["log_loss"]
