import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import plan_of

from libnbl.datasets import open_dataset
from libnbl.datasets.options import ReadOptions
from libnbl.errors import InputError

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(30, 3)).round(4).astype(np.float32)
Y = np.arange(30) % 3
FRAME = pd.DataFrame(X, columns=["a", "b", "c"]).assign(label=Y)
CSV = FRAME.to_csv(index=False)
EUROPEAN = FRAME.to_csv(index=False, sep=";", decimal=",")

SAVED_AS = {
    "bom and crlf": "\ufeff" + CSV.replace("\n", "\r\n"),
    "semicolons and decimal commas": EUROPEAN,
    "quoted decimal commas": FRAME.to_csv(index=False, decimal=","),
    "tabs": FRAME.to_csv(index=False, sep="\t"),
    "title": "Features, March\n\n" + CSV,
    "blank rows": CSV.replace("\n", "\n\n,,,\n  \n", 3),
    "capital and spaces": CSV.replace("label", "Label").replace(",", ", "),
    "index": FRAME.to_csv(),
    "index read back": FRAME.rename_axis("Unnamed: 0").to_csv(),
    "id": FRAME.assign(image_id=RANDOM.permutation(9000)[:30]).to_csv(index=False),
    "camel-case id": FRAME.assign(PatientID=np.arange(30) // 2).to_csv(index=False),
    "counter": FRAME.assign(specimen=np.arange(101, 131)).to_csv(index=False),
    "counter as floats": FRAME.assign(n=np.arange(30.0)).to_csv(index=False),
    "file names": FRAME.assign(photo=[f"{n}.jpg" for n in range(30)]).to_csv(index=False),
    "columns moved": FRAME[["c", "label", "a", "b"]].to_csv(index=False),
    "numbered columns": FRAME.set_axis(["f2", "f9", "f10", "label"], axis=1).to_csv(index=False),
    "float labels": FRAME.astype({"label": float}).to_csv(index=False),
    "trailing delimiter": CSV.replace("\n", ",\n"),
}


def assert_is_the_clean_table(path):
    dataset = open_dataset(f"features:{path}")
    np.testing.assert_array_equal(dataset.features, X)
    assert dataset.rows["label"].to_pylist() == list(map(str, Y))


@pytest.mark.parametrize("how", SAVED_AS)
def test_a_csv_as_people_save_it(how, tmp_path):
    (tmp_path / "t.csv").write_bytes(SAVED_AS[how].encode())
    assert_is_the_clean_table(tmp_path / "t.csv")


def test_parquet_and_numpy_files(tmp_path):
    FRAME.set_axis(RANDOM.permutation(500)[:30]).to_parquet(tmp_path / "wide.parquet")
    FRAME.set_axis(pd.Index(RANDOM.permutation(500)[:30], name="case")).to_parquet(tmp_path / "named.parquet")
    pq.write_table(pa.table({"features": X.tolist(), "label": Y}), tmp_path / "lists.parquet")
    np.savez(tmp_path / "arrays.npz", X=np.asfortranarray(X), y=Y)
    for path in tmp_path.iterdir():
        assert_is_the_clean_table(path)


def test_test_columns_are_matched_by_name(tmp_path):
    FRAME[:20].to_csv(tmp_path / "train.csv", index=False)
    FRAME[20:][["label", "c", "a", "b"]].to_parquet(tmp_path / "Test.parquet")
    assert_is_the_clean_table(tmp_path)


def test_row_order_and_class_names_change_no_subset(tmp_path):
    FRAME.to_csv(tmp_path / "a.csv", index=False)
    FRAME.sort_values("label").replace({"label": {0: "z", 1: "NA", 2: "b"}}).to_csv(tmp_path / "b.csv", index=False)
    plan = plan_of(out=tmp_path / "out", datasets=[f"features:{tmp_path}/{name}.csv" for name in "ab"])
    first, second = plan.datasets.values()
    assert second.design.sampler.classes == ["NA", "b", "z"]
    assert first.rows["id"] == second.rows["id"]
    np.testing.assert_array_equal(first.design.sampler.subset(7, 2), second.design.sampler.subset(7, 2))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b,label\n1,2,x\n3,nan,y\n", "row 2, column b"),
        ("a,b,label\n1,,x\n3,4,y\n", "row 1, column b"),
        ("a,b,label\n1,2,x\n1e39,4,y\n", "row 2, column a"),
        ("a,b,label\n1,2,x\n#DIV/0!,4,y\n", "row 2, column a: '#DIV/0!'"),
        ("a,b,label\n1,5%,x\n3,7%,y\n", "row 1, column b: '5%'"),
        ('a,b,label\n"1,234",2.5,x\n3,4,y\n', "one decimal mark"),
        ('a,b,label\n"1,234",2,x\n999,4,y\n', "decimals or thousands"),
        ("label,a\nx,1\ny,2\nTotal,3\n", "looks like a summary"),
        ("a,b,class\n1,2,x\n", "column called label"),
        ("a,a,label\n1,2,x\n", "more than one column called a"),
        ("a,b,label\n1,2,x\n1,2\n", "Expected 3 columns"),
        ("a,b,label\n", "no rows|Empty"),
    ],
)
def test_a_faulty_table_is_refused_by_row_and_column(text, message, tmp_path):
    (tmp_path / "t.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        open_dataset(f"features:{tmp_path}/t.csv")


def test_a_split_column_and_gaps_among_numeric_labels(tmp_path):
    (tmp_path / "t.csv").write_text("a,label,Split\n.1,1,train\n.2,NA,train\n.3,2,test\n.4,2,train\n")
    rows = open_dataset(f"features:{tmp_path}/t.csv").rows.select(["position", "label", "test"]).to_pylist()
    assert [tuple(row.values()) for row in rows] == [(0, "1", False), (1, None, False), (3, "2", False), (2, "2", True)]


def test_equal_rows_are_copies_unless_few_discrete_features_make_them_common(tmp_path):
    np.savez(tmp_path / "twice.npz", X=np.vstack([X, X]), y=np.concatenate([Y, Y]))
    np.savez(tmp_path / "binary.npz", X=RANDOM.integers(2, size=(1000, 3)), y=np.arange(1000) % 2)
    names = [f"features:{tmp_path}/{name}.npz" for name in ("twice", "binary")]
    twice, binary = plan_of(out=tmp_path / "out", datasets=names).datasets.values()
    train, test = np.split(twice.rows["position"].to_numpy() % 30, [len(twice.design.train)])
    assert (len(test), set(train) & set(test)) == (12, set())
    assert np.bincount(binary.design.target.codes[binary.design.scored]).tolist() == [100, 100]


def test_an_archive_is_never_unpickled(tmp_path):
    np.savez(tmp_path / "t.npz", X=X, y=Y.astype(object))
    with pytest.raises(InputError, match="pickle"):
        open_dataset(f"features:{tmp_path}/t.npz")


def test_a_part_with_no_column_names_follows_the_training_files_order(tmp_path):
    named, matrix = FRAME[["c", "a", "b", "label"]], X[:, [2, 0, 1]]
    for with_names, without in (("train", "test"), ("test", "train")):
        (folder := tmp_path / with_names).mkdir()
        named.to_csv(folder / f"{with_names}.csv", index=False)
        np.savez(folder / f"{without}.npz", X=matrix, y=Y)
        features = np.asarray(open_dataset(f"features:{folder}").features)
        np.testing.assert_array_equal(features[:30], features[30:])


def test_an_archives_split_and_groups_are_used_or_refused(tmp_path):
    np.savez(tmp_path / "t.npz", X=X, y=Y, split=["train"] * 20 + ["test"] * 10, groups=np.arange(30) // 5)
    rows = open_dataset(f"features:{tmp_path}/t.npz").rows
    assert (sum(rows["test"].to_pylist()), len(rows["group"].unique())) == (10, 6)
    np.savez(tmp_path / "t.npz", X=X, y=Y, X_test=X, y_test=Y)
    with pytest.raises(InputError, match="has X_test, y_test; save each part"):
        open_dataset(f"features:{tmp_path}/t.npz")


def test_a_damaged_archive_is_named(tmp_path):
    np.savez_compressed(path := tmp_path / "t.npz", X=np.tile(X, 50), y=Y)
    content = path.read_bytes()
    path.write_bytes(content[:70] + bytes(40) + content[110:])
    with pytest.raises(InputError, match="cannot read"):
        open_dataset(f"features:{path}")


def test_tensors_are_features_and_other_lists_are_not_passed_over(tmp_path):
    path, tensors = tmp_path / "t.parquet", pa.FixedShapeTensorArray.from_numpy_ndarray(X)
    pq.write_table(pa.table({"features": tensors, "label": Y}), path)
    assert_is_the_clean_table(path)
    pq.write_table(pa.table({"embedding": X.tolist(), "width": X[:, 0], "label": Y}), path)
    with pytest.raises(InputError, match="lists of numbers in embedding"):
        open_dataset(f"features:{path}")


def test_groups_stay_as_typed_under_any_case(tmp_path):
    FRAME.assign(Group=["1.1", "1.10"] * 15).to_csv(tmp_path / "t.csv", index=False)
    dataset = open_dataset(f"features:{tmp_path}/t.csv", ReadOptions(group_column="Group"))
    assert dataset.rows["group"].unique().to_pylist() == ["1.1", "1.10"]
