"""Features are read in blocks. The blocks are made tiny here, so that small files are treated as large ones are."""

import hashlib
import pickle
import tracemalloc

import h5py
import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy

import libnbl
from libnbl.cache.features import CachedFeatures, FeatureStore, ReadyFeatures
from libnbl.cache.shelf import Damaged, Shelf
from libnbl.datasets import matrix, open_dataset
from libnbl.errors import InputError

Y = np.arange(90) % 3
X = (np.random.default_rng(0).normal(size=(90, 10)) + 9 * np.eye(10)[Y]).astype(np.float32)


def save_npy(path, features, labels):
    np.save(path, features)
    pd.DataFrame({"label": labels}).to_csv(path.with_suffix(".csv"), index=False)


def save_hdf5(path, features, labels, **options):
    with h5py.File(path, "w", userblock_size=512) as file:
        file["y"] = labels
        file.create_dataset("X", data=features, **options)


def frame(features, labels):
    return pd.DataFrame(features).add_prefix("f").assign(label=labels)


def save_lists(path, features, labels):
    lists = pa.FixedSizeListArray.from_arrays(features.ravel(), features.shape[1])
    pq.write_table(pa.table({"label": labels, "features": lists}), path, row_group_size=len(labels) // 3 + 1)


SEEKABLE = {
    "plain.npy": save_npy,
    "big_endian.npy": lambda path, X, y: save_npy(path, X.astype(">f8"), y),
    "plain.npz": lambda path, X, y: np.savez(path, y=y, X=X),
    "plain.safetensors": lambda path, X, y: safetensors.numpy.save_file({"X": X, "y": y}, path),
    "plain.h5": save_hdf5,
}
FORMATS = SEEKABLE | {
    "fortran.npy": lambda path, X, y: save_npy(path, np.asfortranarray(X), y),
    "compressed.npz": lambda path, X, y: np.savez_compressed(path, X=X, y=y),
    "fortran.npz": lambda path, X, y: np.savez_compressed(path, X=np.asfortranarray(X), y=y),
    "columns.h5": lambda path, X, y: save_hdf5(path, X.astype(">f8"), y, chunks=(len(X), 1)),
    "chunked.h5": lambda path, X, y: save_hdf5(path, X, y, chunks=(17, 4), compression="lzf"),
    "lists.parquet": save_lists,
    "wide.parquet": lambda path, X, y: frame(X, y).to_parquet(path),
    "wide.csv": lambda path, X, y: frame(X.astype(float), y).to_csv(path, index=False),
}


@pytest.fixture(autouse=True)
def tiny_blocks(monkeypatch):
    monkeypatch.setattr(matrix, "BLOCK_VALUES", 70)


def saved(folder, name, features=X, labels=Y):
    FORMATS[name](folder / name, features, labels)
    return f"features:{folder / name}"


def bytes_read():
    return psutil.Process().io_counters().read_chars


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_ids_and_rows(name, tmp_path):
    dataset, wanted = open_dataset(saved(tmp_path, name)), np.array([89, 3, 4, 3, 50, 0])
    assert dataset.rows["id"].to_pylist() == [hashlib.sha256(row.tobytes()).hexdigest()[:32] for row in X]
    features, cache = ReadyFeatures(dataset.features, np.arange(90)[::-1]), Shelf(str(tmp_path / "cache"))
    np.testing.assert_array_equal(features.take(wanted), X[::-1][wanted])
    for is_local in (True, False):
        with features.for_workers(cache, "copy", is_local=is_local) as readable:
            sent = pickle.dumps(readable)
            assert len(sent) < X.nbytes / 2
            assert (tmp_path / "cache/scratch/copy.float32").exists() != (is_local and name in SEEKABLE)
            if not is_local:
                (tmp_path / name).unlink()
            np.testing.assert_array_equal(pickle.loads(sent).select(wanted).take(np.arange(6)), X[::-1][wanted])
    assert not list(tmp_path.glob("cache/scratch/*"))


@pytest.mark.parametrize("name", FORMATS)
def test_a_fault_in_a_late_block_is_named_by_its_row(name, tmp_path):
    faulty = X.copy()
    faulty[80, 2] = np.nan
    with pytest.raises(InputError, match=r"data row 81, column f?2 is empty, NaN"):
        open_dataset(saved(tmp_path, name, faulty))


def test_a_column_recodes_the_label_only_if_it_does_in_every_block(tmp_path):
    nearly = np.r_[Y[:-1], 7]
    dataset = open_dataset(saved(tmp_path, "plain.npz", np.column_stack([X, Y, nearly, 0 * Y + 1])))
    np.testing.assert_array_equal(np.asarray(dataset.features)[:, 10:], np.column_stack([0 * Y, nearly, 0 * Y + 1]))


def test_a_file_that_changes_is_refused(tmp_path):
    features = open_dataset(saved(tmp_path, "plain.npy")).features
    np.save(tmp_path / "plain.npy", X + 1)
    with pytest.raises(InputError, match="changed while the study ran"):
        features.take(np.arange(3))


def test_a_study_and_its_predictions_do_not_depend_on_the_blocks(tmp_path, monkeypatch):
    (folder := tmp_path / "data").mkdir()
    FORMATS["compressed.npz"](folder / "train.npz", X[:60], Y[:60])
    save_npy(folder / "test.npy", X[60:], Y[60:])
    study = libnbl.Study(datasets=[f"features:{folder}"], heads=["lr"], sizes=[12], seeds=1)
    results = libnbl.run(study, out=tmp_path / "out", progress=False)
    predicted = results.probe().predict(folder / "train.npz").to_pydict()
    assert (predicted["path"], predicted["label"]) == (list(map(str, range(60))), list(map(str, Y[:60])))
    monkeypatch.undo()
    assert not libnbl.plan(study, out=tmp_path / "out").has_work


@pytest.mark.parametrize("name", ["plain.npy", "compressed.npz", "fortran.npy", "chunked.h5", "wide.parquet"])
def test_planning_holds_a_small_part_of_the_features(name, tmp_path, monkeypatch):
    monkeypatch.setattr(matrix, "BLOCK_VALUES", 1 << 15)
    features = np.random.default_rng(0).integers(9, size=(20_000, 200)).astype(np.float32)
    source = saved(tmp_path, name, features, np.arange(20_000) % 3)
    tracemalloc.start()
    open_dataset(source)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < features.nbytes / 4


def test_a_few_rows_cost_little_more_than_their_own_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(matrix, "BLOCK_VALUES", 1 << 15)
    values, ids = np.random.default_rng(0).normal(size=(3000, 512)).astype(np.float32), list(map(str, range(3000)))
    (store := FeatureStore(Shelf(str(tmp_path)), "key")).add("float32", ids, values, 0.1, "cpu")
    ready = ReadyFeatures(
        open_dataset(saved(tmp_path, "plain.npz", values, np.arange(3000) % 3)).features, np.arange(3000)
    )
    cached, wanted = CachedFeatures(store, "float32", pa.chunked_array([ids])), np.arange(5, 3000, 100)
    for features in (ready, cached):
        assert features.width == 512
        assert len(pickle.dumps(features)) < 10 * len(ids)
        before = bytes_read()
        np.testing.assert_array_equal(features.take(wanted), values[wanted])
        assert bytes_read() - before < values.nbytes / 25

    (shard,) = tmp_path.glob("features/key/float32/*")
    table, content = pq.read_table(shard), shard.read_bytes()
    pq.write_table(table.drop_columns("checksum"), shard)  # As earlier versions wrote it.
    np.testing.assert_array_equal(cached.take(wanted), values[wanted])
    shard.write_bytes(content.replace(values[105].tobytes(), values[106].tobytes()))
    with pytest.raises(Damaged):
        cached.take(wanted)
