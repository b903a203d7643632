"""Tables whose labels or columns could be read in more than one way."""

import uuid
import zipfile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import write

from libnbl.datasets import limits, open_dataset, spreadsheet
from libnbl.datasets.options import ReadOptions
from libnbl.datasets.unlabelled import named_features
from libnbl.errors import InputError

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(60, 3)).round(4).astype(np.float32)
Y = np.arange(60) % 3
FRAME = pd.DataFrame(X, columns=["a", "b", "c"]).assign(label=Y)


def opened(path, **keys):
    return open_dataset(f"features:{path}", ReadOptions(**keys))


@pytest.fixture
def read(tmp_path):
    def save_and_open(frame, **keys):
        frame.to_csv(tmp_path / "t.csv", index=False)
        return opened(tmp_path / "t.csv", **keys)

    return save_and_open


def labelled(*labels):
    return FRAME.assign(label=[labels[row % len(labels)] for row in range(60)])


def said(dataset):
    return " ".join(dataset.notes)


@pytest.mark.parametrize(
    ("given", "keys", "classes"),
    [
        (["10", "10,000", "5"], {}, ["10", "10,000", "5"]),
        (["10", "10.000", "5"], {}, ["10", "10.000", "5"]),
        (["1", "1.0", "2,0", "3.000000e+00"], {}, ["1", "1", "2", "3"]),
        ([-1, 0, 1], {}, [None, "0", "1"]),
        ([-1.0, 0.0, 1.0], {"label_column": "label"}, [None, "0", "1"]),
        ([-1, "cat", "dog"], {}, [None, "cat", "dog"]),
        ([-1, 0, 1], {"literal_labels": True}, ["-1", "0", "1"]),
        ([-1, 1], {}, ["-1", "1"]),
        ([-2, -1, 0, 1], {}, ["-2", "-1", "0", "1"]),
        (["No Label", "cat", "dog"], {}, [None, "cat", "dog"]),
        (["cat", "cat", "Cat", "dog"], {}, ["cat", "cat", "cat", "dog"]),
        (["cat", "Cat"], {"literal_labels": True}, ["cat", "Cat"]),
        (["big cat", "big cat", "Big_cat.", "\uff42ig  cat\0", "dog"], {}, [*["big cat"] * 4, "dog"]),
        (["a", "A"], {}, ["a", "A"]),
        (["0.5", "1.1", "1.10"], {"label_column": "label"}, ["0.5", "1.1", "1.10"]),
        (["cat", "dog", "cat;dog"], {"tag_separator": ""}, ["cat", "dog", "cat;dog"]),
        (["tench, Tinca tinca", "red car", "red bus"], {}, ["tench, Tinca tinca", "red car", "red bus"]),
        (["good", "poor", "average"], {}, ["good", "poor", "average"]),
        (["1.0", "2.0", "skip"], {"ignore_labels": "skip"}, ["1", "2"]),
        (["1.0", "2.0", "9.0"], {"ignore_labels": [9]}, ["1", "2"]),
    ],
)
def test_labels_become_the_classes_that_were_meant(given, keys, classes, read):
    dataset = read(labelled(*given), **keys)
    assert dataset.rows["label"].to_pylist() == classes * (60 // len(given))
    if None in classes or len(classes) < len(given):
        assert ": 20 (" in said(dataset)


@pytest.mark.parametrize(
    ("frame", "keys", "message"),
    [
        (FRAME.assign(label=X[:, 0]), {}, "column label, holds 60 different numbers"),
        (FRAME.assign(label=X[:, 0]), {"label_column": "label"}, "different numbers"),
        (FRAME.assign(label=np.arange(60) ** 2), {}, "different numbers"),
        (FRAME.assign(label=[f"${price}.50" for price in range(60)]), {}, "different numbers"),
        (labelled(0.5, 1.5), {}, "fractional numbers.*label_column"),
        (labelled("cat|dog", "dog|bird"), {}, "tags"),
        (labelled("cat", "dog", "cat, dog"), {}, "tags"),
        (labelled("cat", "dog", "cat dog"), {}, "tags"),
        (labelled("['cat']", "['cat', 'dog']"), {}, "tags"),
        (FRAME, {"ignore_labels": ["7"]}, "unknown label in ignore_labels"),
        (FRAME, {"label_column": "lable"}, "did you mean label"),
        (FRAME, {"ignore_columns": ["z"]}, "column in ignore_columns 'z'"),
        (FRAME, {"ignore_columns": ["a"], "feature_columns": ["a"]}, "both"),
        (FRAME, {"feature_columns": ["a", "label"]}, "names the label column"),
        (FRAME, {"class_level": "leaf"}, "class_level does not apply"),
        (FRAME.assign(split=Y), {}, "must say train, val or test"),
        (FRAME.assign(patient_id=np.arange(60) // 4, rater_id=np.arange(60) % 7), {}, "all repeat"),
        (FRAME[["a", "label"]].assign(x=[f"{n}.JPG" for n in range(60)]), {}, "is a label table"),
        (pd.DataFrame({"image": list("abcdef") * 10, "kind": Y}), {}, "is a label table"),
        (pd.concat([FRAME, pd.DataFrame([X.sum(0)], columns=list("abc")).assign(name="Total")]), {}, "summary"),
    ],
)
def test_what_cannot_be_honoured_is_refused(frame, keys, message, read):
    with pytest.raises(InputError, match=message):
        read(frame, **keys)


def test_ids_that_name_the_images_beside_a_table_make_it_a_label_table(read, tmp_path):
    frame = pd.DataFrame({"id": np.arange(60), "label": Y, "severity": np.arange(60) % 5})
    assert read(frame).columns == ["severity"]
    for number in range(60):
        write(tmp_path / "leaf" / f"{number}.jpg", b"")
    with pytest.raises(InputError, match="is a label table"):
        read(frame)
    assert read(frame, feature_columns="severity").columns == ["severity"]


def test_row_order_decides_no_column_and_keys_override_every_guess(read):
    frame = FRAME.assign(price=np.arange(60) ** 2, NO=X[:, 0] + 1, NO2=X[:, 1] + 1, n=np.arange(60), label_idx=7 - Y)
    for rows in (frame, frame.sample(frac=1, random_state=0)):
        dataset = read(rows)
        assert dataset.columns == ["a", "b", "c", "price", "NO", "NO2"]
        assert "'n' (a row counter), 'label_idx' (recodes the label)" in said(dataset)
    assert read(frame, feature_columns=["n", "label_idx"]).columns == ["n", "label_idx"]
    assert read(frame, ignore_columns=["price", "NO"]).columns == ["a", "b", "c", "NO2"]
    assert read(FRAME.rename(columns={"label": "cls"}), label_column="CLS").columns == ["a", "b", "c"]


def test_a_copy_of_the_label_is_no_feature_in_any_form(read, tmp_path):
    partly = FRAME.assign(is_first=Y == 0, code=Y * 1.5, dead=0.0).astype({"label": float})
    partly.loc[:9, ["label", "code"]] = np.nan
    assert read(partly).columns == ["a", "b", "c", "dead"]
    assert read(FRAME.assign(label=np.arange(60))).columns == ["a", "b", "c"]
    np.savez(tmp_path / "t.npz", X=np.column_stack([X, Y]), y=Y)
    np.testing.assert_array_equal(opened(tmp_path / "t.npz").features, np.column_stack([X, 0 * Y]))
    np.testing.assert_array_equal(
        opened(tmp_path / "t.npz", feature_columns="X").features.take(np.arange(len(Y)))[:, 3], Y
    )


def test_a_repeating_id_is_the_group_unless_told_otherwise(read):
    frame = FRAME.assign(class_id=Y, visit_id=np.arange(60) // 2, patient=np.arange(60) // 6, id=np.arange(60))

    def groups(**keys):
        return len(read(frame, **keys).rows["group"].drop_null().unique())

    assert "'patient' repeats" in said(read(frame))
    assert [groups(), groups(group_column="visit_id"), groups(ignore_columns=["patient", "visit_id"])] == [10, 30, 0]


def test_a_split_column_holds_beside_other_files_and_validation_rows_are_kept(tmp_path):
    FRAME.assign(side=["train", "dev", "Test.", "extra"] * 15).to_csv(tmp_path / "train.csv", index=False)
    FRAME[["c", "b", "a"]][:5].to_csv(tmp_path / "unlabeled.csv", index=False)
    FRAME.to_csv(tmp_path / "train_aug.csv", index=False)
    assert "--set split_column=side" in said(opened(tmp_path))
    dataset = opened(tmp_path, split_column="side")
    assert dataset.rows["test"].to_pylist() == [False] * 20 + [True] * 15
    assert dataset.validation_rows.schema == dataset.rows.schema
    np.testing.assert_array_equal(dataset.features.take(dataset.validation_rows["position"].to_numpy()), X[1::4])
    np.testing.assert_array_equal(dataset.features.take(dataset.rows["position"][15:20].to_numpy()), X[:5])
    assert "'extra' with 15 rows" in said(dataset)
    assert "train_aug.csv" in said(dataset)


def test_a_class_called_average_may_end_a_file_that_has_it_once(tmp_path):
    labelled("good", "poor", "average").to_csv(tmp_path / "train.csv", index=False)
    labelled("good", "poor", "average")[:3].to_csv(tmp_path / "test.csv", index=False)
    assert opened(tmp_path).rows["label"][-1].as_py() == "average"


def test_an_archive_of_objects_says_how_to_save_it_and_arrays_can_be_named(tmp_path):
    np.savez(path := tmp_path / "t.npz", X=X, y=Y.astype(object), coarse=Y % 2)
    with pytest.raises(InputError, match=r"np\.asarray\(y, dtype=str\)"):
        opened(path)
    assert opened(path, label_column="coarse").rows["label"].to_pylist() == list(map(str, Y % 2))
    np.testing.assert_array_equal(named_features(path, None)[1].features, X)


def test_new_rows_are_matched_by_name_and_skip_the_checks_on_labels(tmp_path):
    new = FRAME[["c", "a", "b"]].assign(label=X[:, 0], width=1.5, name=[*map(str, range(59)), "Total"])
    new.to_csv(tmp_path / "new.csv", index=False)
    names, table = named_features(tmp_path / "new.csv", ["a", "b", "c"])
    np.testing.assert_array_equal(table.features, X)
    assert (names[-1].as_py(), "'width'" in table.notes[0]) == ("Total", True)
    with pytest.raises(InputError, match="lacks the training file's columns z"):
        named_features(tmp_path / "new.csv", ["z", "a"])


def test_labels_and_ids_of_any_arrow_type(tmp_path):
    ids = pa.array([uuid.UUID(int=row // 2).bytes for row in range(60)], pa.uuid())
    for labels in (Y.astype(np.float16), pa.array(map(str, Y), pa.string_view()), pa.array(Y).dictionary_encode()):
        pq.write_table(pa.table({"a": X[:, 0], "label": labels, "id": ids}), tmp_path / "t.parquet")
        rows = opened(tmp_path / "t.parquet").rows
        assert (rows["label"].to_pylist(), len(rows["group"].unique())) == (list(map(str, Y)), 30)


def test_a_list_column_of_any_name_can_be_the_features(tmp_path):
    pq.write_table(pa.table({"embedding": X.tolist(), "width": X[:, 0], "label": Y}), path := tmp_path / "t.parquet")
    np.testing.assert_array_equal(opened(path, feature_columns="embedding").features, X)
    np.testing.assert_array_equal(named_features(path, None, ("embedding",))[1].features, X)
    assert opened(path, ignore_columns="embedding").columns == ["width"]


@pytest.mark.parametrize(
    ("shape", "message"),
    [((10**9, 2), "rows; the limit"), ((2, 10**9), "features; the limit"), ((10**7, 60_000), "GB")],
)
def test_a_declared_shape_is_refused_before_it_is_loaded(shape, message, tmp_path):
    with zipfile.ZipFile(tmp_path / "t.npz", "w") as archive, archive.open("X.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f8", "fortran_order": False, "shape": shape})
    with pytest.raises(InputError, match=message):
        opened(tmp_path / "t.npz")


def test_other_limits_are_named(tmp_path):
    pq.write_table(pa.table({"features": [[0.0] * (limits.MAX_FEATURES + 1)], "label": [0]}), tmp_path / "t.parquet")
    np.savez(tmp_path / "t.npz", X=np.ones((25_001, 1)), y=np.arange(25_001))
    (tmp_path / "wide.csv").write_text("label" + ",x" * 100_000)
    (tmp_path / "long.csv").write_text("label,x\na," + "1" * (spreadsheet.MAX_LINE_BYTES + (2 << 20)))
    for name, limit in {
        "t.parquet": "features",
        "t.npz": "classes",
        "wide.csv": "features",
        "long.csv": "bytes",
    }.items():
        with pytest.raises(InputError, match=f"limit .*{limit}"):
            opened(tmp_path / name)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text.replace(",fine\n", ',"blurry\n', 1), r"runs over 59 more rows|cannot read"),
        (lambda text: text.replace(",fine\n", ',"blurry\n', 2), r"starts with 'blurry' runs over 1 more rows"),
        (lambda text: "0.1,0.2,0.3,1,fine\n" + text, "line 1 looks like a row, but the header is on line 2"),
    ],
)
def test_rows_are_not_lost_to_a_stray_quote_or_a_sorted_header(spoil, message, tmp_path):
    text = FRAME.assign(comment="fine").to_csv(index=False)
    with pytest.raises(InputError, match=message):
        opened(write(tmp_path / "t.csv", spoil(text).encode()))
    text = text.replace(",fine\n", ',"two lines,\nand, indeed, commas"\n', 1)
    assert len(opened(write(tmp_path / "t.csv", text.encode())).rows) == 60


def test_a_column_that_float32_would_flatten_is_named(read):
    with pytest.raises(InputError, match="column time varies too little"):
        read(FRAME.assign(time=1.7e9 + 30 * RANDOM.random(60)))
