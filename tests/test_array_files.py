"""Ready features in NumPy, safetensors and HDF5 files."""

import h5py
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import libnbl
from libnbl.datasets import full_name, open_dataset
from libnbl.datasets.unlabelled import named_features
from libnbl.errors import InputError

Y = np.arange(30) % 3
X = (np.random.default_rng(0).normal(size=(30, 4)) + 9 * np.eye(4)[Y]).astype(np.float32)
SUFFIXES = [".npy", ".safetensors", ".h5"]


def save(path, **arrays):
    if path.suffix == ".npy":
        np.save(path, *arrays.values())
    elif path.suffix == ".safetensors":
        safetensors.numpy.save_file(arrays, path)
    else:
        with h5py.File(path, "w") as file:
            file.update(arrays)
    return path


def label(path, labels=Y):
    path.with_suffix(".csv").write_text("id,label\n" + "".join(f"row{n},{y}\n" for n, y in enumerate(labels)))


def opened(path):
    return open_dataset(full_name(f"features:{path}", path.parent))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_table_of_the_same_stem_labels_the_rows(suffix, tmp_path):
    train = save(tmp_path / f"train{suffix}", embeddings=X)
    with pytest.raises(InputError, match=r"put train\.csv beside it"):
        opened(train)
    label(train, Y[1:])
    with pytest.raises(InputError, match=r"29 rows.*has 30"):
        opened(train)
    label(train)
    label(save(tmp_path / f"test{suffix}", embeddings=X[:3] + 1), Y[:3])
    dataset = opened(tmp_path)
    np.testing.assert_array_equal(dataset.features, np.vstack([X, X[:3] + 1]))
    assert dataset.rows["label"].to_pylist() == list(map(str, [*Y, *Y[:3]]))
    assert dataset.rows["test"].to_pylist() == [False] * 30 + [True] * 3


def test_labels_may_be_inside_and_features_in_bfloat16(tmp_path):
    names = np.array(["a", "é", "c"], object)[Y]
    assert opened(save(tmp_path / "t.h5", X=X, y=names)).rows["label"].to_pylist() == list(names)
    halved = torch.from_numpy(X).bfloat16()
    safetensors.torch.save_file({"features": halved, "labels": torch.from_numpy(Y)}, tmp_path / "t.safetensors")
    dataset = opened(tmp_path / "t.safetensors")
    np.testing.assert_array_equal(dataset.features, halved.float().numpy())
    assert dataset.rows["label"].to_pylist() == list(map(str, Y))


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_cut_file_is_refused(suffix, tmp_path):
    label(path := save(tmp_path / f"t{suffix}", X=X))
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(InputError, match="cannot read"):
        opened(path)


def test_objects_links_and_sizes_past_the_limit_are_never_loaded(tmp_path):
    with pytest.raises(InputError, match="must be numbers"):
        opened(save(tmp_path / "t.npy", X=X.astype(object)))
    with pytest.raises(InputError, match="must hold arrays called X"):
        opened(save(tmp_path / "t.h5", X=h5py.ExternalLink(save(tmp_path / "other.h5", X=X), "X"), y=Y))
    with h5py.File(tmp_path / "t.h5", "w") as file:
        file.create_dataset("X", (10**9, 100), "f4", chunks=True)
    with pytest.raises(InputError, match="the limit is"):
        opened(tmp_path / "t.h5")


def test_a_head_labels_every_format(tmp_path):
    label(train := save(tmp_path / "train.npy", X=X))
    study = libnbl.Study(datasets=[train], heads=["nb"], sizes=[12], seeds=1)
    probe = libnbl.run(study, out=tmp_path / "out", progress=False).probe()
    for suffix in SUFFIXES:
        assert probe.predict(save(tmp_path / f"new{suffix}", X=X))["label"].to_pylist() == list(map(str, Y))
    assert probe.predict(train)["path"][1].as_py() == "row1"


@pytest.mark.parametrize(("inside", "beside"), [("id", "id"), ("paths", "path"), ("filenames", "image")])
def test_a_sorted_table_is_matched_by_its_ids(inside, beside, tmp_path):
    ids = np.array([f"im{number}" for number in range(30)])
    train = save(tmp_path / "train.h5", X=X, **{inside: ids.astype("S")})
    rows = "".join(f"{name},{y}\n" for name, y in sorted(zip(ids, Y, strict=True)))
    train.with_suffix(".csv").write_text(f"{beside},label\n{rows}")
    assert opened(train).rows["label"].to_pylist() == list(map(str, Y))
    assert named_features(train, None)[0].to_pylist() == list(ids)


def test_a_table_of_other_ids_is_refused_or_passed_over(tmp_path):
    ids = np.array([f"im{number}" for number in range(30)])
    label(train := save(tmp_path / "train.h5", X=X, id=ids.astype("S")))
    with pytest.raises(InputError, match="rows cannot be matched"):
        opened(train)
    assert named_features(train, None)[0].to_pylist() == list(ids)
