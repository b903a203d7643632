import json
import shutil
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import digit_files, digit_folder, plan_of, require, split_by_class, write

from libnbl.cache.shelf import Shelf
from libnbl.datasets import builtin, open_dataset
from libnbl.datasets.images import decode
from libnbl.datasets.parquet import images_in
from libnbl.engine.data.splits import record_sides
from libnbl.errors import InputError
from libnbl.hashing import digest_bytes
from libnbl.results.folder import OutputFolder


def prepared(name, tmp_path, **options):
    (data,) = plan_of(out=tmp_path / "out", datasets=[name], **options).datasets.values()
    return data


def sides(data):
    return dict(zip(data.rows["id"].to_pylist(), data.rows["role"].to_pylist(), strict=True))


def test_clutter_is_ignored_and_odd_names_are_read(tmp_path):
    root = digit_folder(tmp_path / "my photos", ["cafe\u0301 noir", "train", "c"], stop=5)
    (extra,), (another,) = digit_files(0, 50, 51), digit_files(0, 51, 52)
    write(root / "c" / "deep" / "er" / "IMG 1.PNG", extra)
    write(root / "unlabeled" / "x.png", another)
    for clutter in (
        ".DS_Store",
        "c/._0.png",
        "c/Thumbs.db",
        "c/notes.txt",
        ".ipynb_checkpoints/0.png",
        "__MACOSX/c/0.png",
    ):
        write(root / clutter, b"junk")
    write(root / "runs" / "first" / "study.json", json.dumps({"format": 1, "study": {}, "feature_sets": []}).encode())
    write(root / "runs" / "first" / "figures" / "curve.png", extra)
    (root / "c" / "loop").symlink_to(root)
    data = prepared(root, tmp_path, settings=["heads=nb"])
    assert Counter(data.rows["label"].to_pylist()) == {"caf\u00e9 noir": 5, "train": 5, "c": 6}
    assert "no label, which only semi and auto use, and only for classes: 1" in " ".join(data.notes)


@pytest.mark.parametrize(("train", "test"), [("train", "test"), ("Train", "VAL"), ("training_set", "segTest")])
def test_a_given_split_is_kept_and_its_classes_are_matched_by_name(train, test, tmp_path):
    digit_folder(tmp_path / "d" / train, ["a", "b", "c"], stop=6)
    digit_folder(tmp_path / "d" / test, ["a", "b", "c"], start=5, stop=9)
    shutil.rmtree(tmp_path / "d" / test / "a")
    data = prepared(tmp_path / "d", tmp_path)
    assert len(data.design.train) == 18
    assert Counter(data.design.sampler.classes[code] for code in data.design.target.codes[data.design.scored]) == {
        "b": 4,
        "c": 4,
    }
    assert "identical to a training row, which flatters the error: 2" in " ".join(data.notes)

    digit_folder(tmp_path / "d" / test, ["stranger"], start=20, stop=21)
    with pytest.raises(InputError, match="no training rows: 'stranger'"):
        prepared(tmp_path / "d", tmp_path)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["freight train/old/1.png", "test tube/new/1.png", "cup/1.png"], {"freight train", "test tube", "cup"}),
        (["train/a/1.png", "train/b/1.png", "unlabeled/1.png"], {"a", "b", None}),
        (["a/1.png", "a/1.dng", "a/raw/2.dng", "b/1.png"], {"a", "b"}),
        (["train/1.png", "test/1.png"], "look like parts of a split"),
        (["train/steam/1.png", "train/diesel/1.png", "ship/1.png"], "may be a class or the training part"),
        (["a/1.png", "b/1.png", "c/1.dng"], r"c/1\.dng and its like cannot be read"),
        (["1.png", "2.png"], "no class folders"),
    ],
)
def test_a_layout_is_read_as_meant_or_refused(files, expected, tmp_path):
    for name in files:
        write(tmp_path / name, name.encode())
    if isinstance(expected, set):
        assert set(open_dataset(f"folder:{tmp_path}").rows["label"].to_pylist()) == expected
    else:
        with pytest.raises(InputError, match=expected):
            open_dataset(f"folder:{tmp_path}")


def test_images_keep_their_side_as_the_folder_grows_moves_and_is_relabelled(tmp_path):
    first = prepared(digit_folder(tmp_path / "d"), tmp_path, settings=["find_copies=false"])  # Not provisional.
    record_sides(OutputFolder(tmp_path / "out"), [first])
    moved = digit_folder(tmp_path / "d", start=20, stop=35).rename(tmp_path / "elsewhere")
    (moved / "one" / "3.png").rename(moved / "two" / "was-one.png")
    second = prepared(moved, tmp_path)
    assert sides(first).items() <= sides(second).items()
    assert np.bincount(first.design.target.codes[first.design.scored]).tolist() == [4, 4, 4]
    assert np.bincount(second.design.target.codes[second.design.scored]).tolist() == [7, 7, 7]


@given(rows=st.lists(st.tuples(st.integers(0, 40), st.sampled_from("abc")), min_size=1, max_size=80))
def test_our_split_never_separates_copies_and_ignores_row_order(rows):
    ids, labels = [digest_bytes(bytes([content])) for content, _ in rows], [label for _, label in rows]
    is_test = split_by_class(ids, labels, {})
    assert len(set(zip(ids, is_test, strict=True))) == len(set(ids))
    if len(set(rows)) == len(set(ids)):
        assert split_by_class(ids[::-1], labels[::-1], {}) == is_test[::-1]
        assert {label for label, test in zip(labels, is_test, strict=True) if not test} == set(labels)


def write_hub_parquet(path, contents, numbers, names=None, column="label", **options):
    table = pa.table({"img": [{"bytes": content, "path": None} for content in contents], column: numbers})
    if names:
        described = {"img": {"_type": "Image"}, column: {"names": names, "_type": "ClassLabel"}}
        table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": described}})})
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, **options)


def test_a_parquet_file_with_a_damaged_page_is_named(tmp_path):
    pq.write_table(pa.table({"image": [b"one", b"two"], "label": [0, 1]}), path := tmp_path / "train.parquet")
    with path.open("r+b") as file:
        file.write(b"PAR1" + 20 * b"\xff")
    with pytest.raises(OSError, match=r"cannot read .*train\.parquet, which may be damaged"):
        list(images_in(path))


def test_parquet_classes_are_matched_by_name_and_any_rows_can_be_read(tmp_path):
    zeros, ones = digit_files(0, 0, 160), digit_files(1, 0, 160)
    root = tmp_path / "d" / "data"
    write_hub_parquet(root / "train-00000-of-00002.parquet", zeros[:150], [0] * 150, ["zero", "one"], row_group_size=70)
    write_hub_parquet(root / "train-00001-of-00002.parquet", ones[:150], [1] * 149 + [-1], ["zero", "one"])
    write_hub_parquet(
        root / "validation.parquet", zeros[150:] + ones[150:], [1] * 10 + [0] * 10, ["one", "zero"], "fine_label"
    )
    write_hub_parquet(root / "test.parquet", zeros[:3], [-1] * 3, ["zero", "one"])
    dataset = open_dataset(f"parquet:{root.parent}")
    truth = {digest_bytes(content): "zero" for content in zeros} | {digest_bytes(content): "one" for content in ones}
    labelled = [row for row in dataset.rows.to_pylist() if row["label"]]
    assert (len(labelled), sum(row["test"] for row in labelled)) == (319, 20)
    assert all(truth[row["id"]] == row["label"] for row in labelled)
    some = dataset.rows.take([0, 63, 64, 69, 70, 149, 150, 280, 319])
    assert list(map(digest_bytes, dataset.read_images(some))) == some["id"].to_pylist()


def test_a_split_column_is_honoured_and_our_own_outputs_are_not_data(tmp_path):
    table = {"image": digit_files(0, 0, 4), "label": list("abab"), "split": ["train", "train", "Test", "val"]}
    pq.write_table(pa.table(table), tmp_path / "all.parquet")
    Shelf(str(tmp_path / "runs" / "x")).add("results", pa.table({"error": [0.1]}))
    dataset = open_dataset(f"parquet:{tmp_path}")
    assert dataset.rows["test"].to_pylist() == [False, False, True]
    assert list(dataset.read_images(dataset.rows)) == table["image"][:3]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"image": [{"bytes": None, "path": "a.png"}], "label": [0]}, "not their bytes"),
        ({"image": [b"x"], "kind": [0]}, "needs a column called label"),
        ({"f0": [0.5], "label": [0]}, "features:PATH"),
    ],
)
def test_a_parquet_file_of_the_wrong_shape_says_why(table, message, tmp_path):
    table = pa.table(table)
    if pa.types.is_struct(table[0].type):
        table = table.cast(
            pa.schema({"image": pa.struct({"bytes": pa.binary(), "path": pa.string()}), "label": pa.int64()})
        )
    pq.write_table(table, tmp_path / "d.parquet")
    with pytest.raises(InputError, match=message):
        open_dataset(f"parquet:{tmp_path}/d.parquet")


def test_fashion_mnist_from_debians_package():
    if not builtin.DEBIAN_FASHION_MNIST.is_dir():
        require("dataset-fashion-mnist")
    dataset = open_dataset("fashion-mnist")
    assert Counter(dataset.rows["test"].to_pylist()) == {False: 60_000, True: 10_000}
    assert set(Counter(dataset.rows["label"].to_pylist()).values()) == {7000}
    assert dataset.rows["label"][0].as_py() == "Ankle boot"
    assert decode(next(dataset.read_images(dataset.rows.slice(0, 1))), 28).size == (28, 28)


def test_a_link_to_a_missing_image_is_named(tmp_path):
    (digit_folder(tmp_path) / "one" / "gone.png").symlink_to("nowhere.png")
    with pytest.raises(InputError, match=r"gone\.png is a link to a missing file"):
        open_dataset(f"folder:{tmp_path}")


def test_split_and_group_columns_in_any_case(tmp_path):
    columns = {"Label": [0, 1] * 3, "Split": ["train"] * 4 + ["test"] * 2, "Group": list("aabbcc")}
    pq.write_table(pa.table({"image": digit_files(0, 0, 6), **columns}), tmp_path / "all.parquet")
    rows = open_dataset(f"parquet:{tmp_path}/all.parquet").rows
    assert (rows["test"].to_pylist(), rows["group"].to_pylist()) == ([False] * 4 + [True] * 2, columns["Group"])
