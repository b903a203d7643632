"""Cross-validation, groups, and what a fit may and may not see."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import cross_val_predict
from sklearn.naive_bayes import GaussianNB
from support import design_of, digit_files, digit_folder, plan_of, write

from libnbl import Auto
from libnbl.curves.evaluation import Evaluation
from libnbl.curves.metrics import unpack_correct
from libnbl.engine.executor import Allocation
from libnbl.engine.pipeline import assemble
from libnbl.errors import InputError
from libnbl.heads import HEADS
from libnbl.heads.external import ExternalHead


@given(counts=st.lists(st.integers(1, 40), min_size=2, max_size=6).filter(lambda counts: max(counts) > 4))
def test_folds_are_stratified_level_and_score_each_row_once(counts):
    codes = np.repeat(np.arange(len(counts)), counts)
    design = design_of(codes)
    tests = [split.test for split in design.folds(0)]
    assert sorted(np.concatenate(tests)) == [row for row in range(len(codes)) if counts[codes[row]] > 1]
    assert np.ptp([np.bincount(codes[rows], minlength=len(counts)) for rows in tests], axis=0).max() <= 1
    assert np.ptp(list(map(len, tests))) <= 1
    for trial in design.trials(design.sizes[-1], 0):
        assert not set(trial.train) & set(trial.test)


def test_a_repeat_is_scikit_learns_cross_validation_over_the_same_folds(digits):
    X, y = digits[0][:300], digits[1][:300]
    design = design_of(y)
    outcome, _ = Evaluation(design, X).score(ExternalHead(GaussianNB()), 240, 3)
    expected = cross_val_predict(GaussianNB(), X, y, cv=[(split.train, split.test) for split in design.folds(3)])
    np.testing.assert_array_equal(unpack_correct(outcome["correct"], 300), expected == y)
    assert set(design.folds(3)[0].test) != set(design.folds(4)[0].test)


def sides_of(data):
    return [(data.rows.take(split.train), data.rows.take(split.test)) for split in data.design.folds(1)]


@pytest.mark.parametrize("evaluation", ["holdout", "auto"])
@pytest.mark.parametrize("source", ["column", "named column", "pattern"])
def test_a_group_never_straddles_a_split(source, evaluation, tmp_path):
    patients, labels = np.random.default_rng(0).integers(25, size=90), np.arange(90) % 3
    if source == "pattern":
        for row, content in enumerate(digit_files(0, 0, 90)):
            write(tmp_path / "d" / str(labels[row]) / f"p{patients[row]}_{row}.png", content)
        name, settings = tmp_path / "d", [r"group_pattern=^p(\d+)_"]
    else:
        column = "Group" if source == "column" else "patient"
        pd.DataFrame({"x": np.linspace(0, 1, 90), "label": labels, column: patients}).to_csv(tmp_path / "d.csv")
        name, settings = f"features:{tmp_path}/d.csv", ["group_column=patient"] * (column == "patient")
    (data,) = plan_of(
        out=tmp_path / "out", datasets=[name], settings=[*settings, f"evaluation={evaluation}"]
    ).datasets.values()

    def patients_in(rows):
        return {
            patients[int(name.replace(".png", "").replace(":", "_").rpartition("_")[2])]
            for name in rows["name"].to_pylist()
        }

    assert len(data.design.folds(0)) == (5 if evaluation == "auto" else 1)
    assert data.source.columns in (None, ["x"])
    for train, test in sides_of(data):
        assert 9 <= len(test) <= 27
        assert not patients_in(train) & patients_in(test)


def test_a_group_pattern_must_match(tmp_path):
    with pytest.raises(InputError, match=r"does not match one/0\.png"):
        plan_of(out=tmp_path / "out", datasets=[digit_folder(tmp_path / "d", stop=2)], settings=["group_pattern=^p"])


@pytest.fixture
def weights(monkeypatch):
    """Every fitted head's weights, in order."""
    kept = []

    def recording(keep):
        def record(self, *found):
            arrays = (each for each in vars(keep(self, *found).scorer()).values() if isinstance(each, np.ndarray))
            kept.append(np.concatenate(list(arrays), axis=None))
            return self

        return record

    for kind in HEADS.values():
        monkeypatch.setattr(kind, "_keep", recording(kind._keep))
    return kept


def evaluation_of(tmp_path, evaluation="holdout", **parts):
    for name, (X, y) in parts.items():
        np.savez(tmp_path / f"{name}.npz", X=X, y=y)
    settings = ["heads=auto", f"evaluation={evaluation}", "seeds=1"]
    ((feature_set, _),) = plan_of(out=tmp_path / "out", datasets=[f"features:{tmp_path}"], settings=settings).agendas
    return assemble(feature_set.features, feature_set.data.design, True, True, Allocation())


@pytest.mark.parametrize("name", [name for name, kind in HEADS.items() if not kind.knows_classes])
def test_m_labels_means_m_labels(name, digits, weights, tmp_path):
    X, y, X_test, y_test = digits
    evaluation = evaluation_of(tmp_path, train=(X[:300], y[:300]), test=(X_test, y_test))
    ((subset, _),), codes = evaluation.design.trials(40, 0), evaluation.design.target.codes
    first, _ = evaluation.score(HEADS[name](), 40, 0)

    # The sampler keeps the true labels, so it draws the same subset.
    evaluation.design.target.codes = scrambled = np.random.default_rng(0).permutation(codes)
    scrambled[subset] = codes[subset]
    second, _ = Evaluation(evaluation.design, evaluation.features, with_pool=True).score(HEADS[name](), 40, 0)
    np.testing.assert_array_equal(weights[0], weights[-1])
    assert first["error"] < 0.5 < second["error"]


def test_the_pool_has_the_unlabelled_rows_and_no_copy_of_a_test_row(digits, tmp_path):
    X, y, X_test, y_test = digits
    train, unlabelled = np.vstack([X[:200], X_test[:7]]), np.vstack([X[200:300], X_test[7:20]])
    parts = {"train": (train, y[:207]), "test": (X_test, y_test), "unlabeled": (unlabelled, y[:113])}
    pool = evaluation_of(tmp_path, **parts).pool
    assert len(pool.coordinates) == 300
    np.testing.assert_allclose(pool.transform.centre, X[:300].mean(axis=0), atol=1e-5)


@pytest.mark.parametrize("unlabelled", [20, 400])
def test_a_folds_test_rows_do_not_reach_its_pool(unlabelled, digits, weights, tmp_path):
    X, y = digits[:2]
    evaluation = evaluation_of(
        tmp_path, "auto", train=(X[:100], y[:100]), unlabeled=(X[100:][:unlabelled], y[:unlabelled])
    )
    evaluation.score(Auto(), 30, 0)
    before = weights.copy()
    weights.clear()
    evaluation.features[evaluation.design.folds(0)[0].test] += 5
    evaluation._fold_pools.clear()
    evaluation.score(Auto(), 30, 0)
    np.testing.assert_array_equal(weights[0], before[0])
    assert not np.array_equal(weights[-1], before[-1])


def test_a_default_head_that_cannot_hold_so_many_classes_is_left_out_and_a_named_one_refused(tmp_path):
    np.savez(tmp_path / "many.npz", X=np.random.default_rng(0).normal(size=(16_000, 4)), y=np.arange(16_000) // 4)
    options = {"out": tmp_path / "out", "datasets": [f"features:{tmp_path}/many.npz"]}
    ((feature_set, _),) = plan_of(**options, settings=["seeds=1"]).agendas
    assert list(feature_set.heads) == ["nb", "auto"]
    assert "lr-cv is left out" in feature_set.data.notes[-1]
    with pytest.raises(InputError, match="takes at most"):
        plan_of(**options, settings=["seeds=1", "heads=lr-cv"])


def test_validation_rows_reach_only_the_saved_head(digits, tmp_path):
    X, y = digits[0][:330], digits[1][:330]
    np.savez(tmp_path / "t.npz", X=X, y=y, split=np.repeat(["train", "val", "test"], [30, 200, 100]))
    ((feature_set, _),) = plan_of(out=tmp_path / "out", datasets=[f"features:{tmp_path}/t.npz"]).agendas
    design, positions = feature_set.data.design, feature_set.data.rows["position"].to_numpy()
    assert max(positions[trial.train].max() for m in design.sizes for trial in design.trials(m, 0)) == 29
    assert (sorted(positions[design.validation]), len(design.labelled)) == (list(range(30, 230)), 330)


def test_features_that_were_exported_twice_stay_together_and_others_stay_apart(digits, tmp_path):
    X, y = digits[0][:150] + np.random.default_rng(0).normal(size=(150, 64)), digits[1][:150]
    np.savez(tmp_path / "t.npz", X=np.vstack([X, X[:100].astype(np.float16)]), y=np.r_[y, y[:100]])
    (data,) = plan_of(out=tmp_path / "out", datasets=[f"features:{tmp_path}/t.npz"]).datasets.values()
    originals = data.rows["position"].to_numpy() % 150
    assert len(set(zip(originals, data.design.units, strict=True))) == len(set(data.design.units)) == 150
