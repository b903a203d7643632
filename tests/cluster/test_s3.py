"""Studies whose output folder, cache and images are in a real S3 server."""

import os
from io import BytesIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import digit_files, nbl, tracked_runs

import libnbl
from libnbl import api
from libnbl.cache.features import ReadyFeatures
from libnbl.cache.shelf import Shelf
from libnbl.cli import main
from libnbl.datasets import matrix, open_dataset, scanning
from libnbl.errors import InputError

OUT = "s3://nbl/runs/one"
KEYS = {"backbones": ["pixels"], "heads": ["nb"], "sizes": [9], "seeds": 1, "find_copies": False}


def write_shards(folder):
    for part, start, stop in (("train-0", 0, 8), ("train-1", 8, 16), ("test", 16, 20)):
        rows = [{"image": file, "label": str(digit)} for digit in range(3) for file in digit_files(digit, start, stop)]
        folder.mkdir(exist_ok=True)
        pq.write_table(pa.Table.from_pylist(rows), folder / f"{part}.parquet", row_group_size=5)
    return folder


def uploaded(s3, folder):
    for file in folder.iterdir():
        s3.upload_file(str(file), "nbl", f"{folder.name}/{file.name}")
    return f"parquet:s3://nbl/{folder.name}"


def objects(s3):
    keys = [each["Key"] for each in s3.list_objects_v2(Bucket="nbl").get("Contents", [])]
    return {key: s3.get_object(Bucket="nbl", Key=key)["Body"].read() for key in keys if not key.endswith("/")}


def test_a_study_lives_in_s3_and_only_its_own_objects_are_touched(s3, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    images = write_shards(tmp_path / "digits")
    study = libnbl.Study(datasets=[uploaded(s3, images)], **KEYS)
    s3.put_object(Bucket="nbl", Key="runs/theirs/deep/notes.txt", Body=b"mine")
    with pytest.raises(InputError, match="s3://nbl/runs/theirs holds files that libnbl did not write"):
        libnbl.run(study, out="s3://nbl/runs/theirs", progress=False)
    with pytest.raises(InputError, match=r"notes\.txt is a file"):
        libnbl.run(study, out="s3://nbl/runs/theirs/deep/notes.txt", progress=False)
    with pytest.raises(InputError, match="s3://nbl/nothing does not exist"):
        libnbl.plan(dataset="s3://nbl/nothing", backbone="pixels", out=OUT)
    before = objects(s3)
    assert libnbl.plan(study, out=OUT).has_work
    assert objects(s3) == before

    results = libnbl.run(study, out=OUT + "/", progress=False)
    local = libnbl.plan(libnbl.Study(datasets=[f"parquet:{images}"], **KEYS), out=OUT)
    assert not local.has_work  # The same images from a disk have the same ids, features and fits.
    table = pq.read_table(BytesIO(objects(s3)["runs/one/results.parquet"]))
    assert libnbl.load(OUT).table.to_pylist() == results.table.to_pylist() == table.to_pylist()
    assert len(libnbl.load(OUT).features()) == 60

    s3.put_object(Bucket="nbl", Key="runs/one/report.html", Body=b"edited")
    s3.put_object(Bucket="nbl", Key="runs/one/mine.parquet", Body=b"mine")
    libnbl.run(study, out=OUT)
    assert "Nothing to compute" in (printed := capsys.readouterr().out)
    assert f"Report: {OUT}/report.html" in printed
    s3.delete_object(Bucket="nbl", Key="runs/one/report.html")
    assert main(["report", OUT]) == 0
    assert main(["predict", OUT, str(images / "test.parquet"), "--output", "labels.csv"]) == 0
    assert len((tmp_path / "labels.csv").read_text().splitlines()) == 13
    stored = objects(s3)
    assert (stored["runs/one/report.kept-1.html"], stored["runs/one/mine.parquet"]) == (b"edited", b"mine")
    assert b"libnbl report" in stored["runs/one/report.html"]
    assert not [key for key, content in stored.items() if os.environ["AWS_SECRET_ACCESS_KEY"].encode() in content]
    assert sorted(path.name for path in tmp_path.glob("s3*")) == ["s3", "s3.log"]

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine"))
    monkeypatch.setattr(api, "serve", lambda folder, *_: len(tracked_runs(folder)[1]))
    assert main(["ui", OUT]) == 3
    assert objects(s3) == stored


def test_ready_features_pass_through_s3_and_wrong_keys_give_one_line(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(matrix, "BLOCK_VALUES", 100)
    values = np.random.default_rng(0).normal(size=(300, 600)).astype(np.float32)
    np.savez(tmp_path / "t.npz", X=values, y=np.arange(300) % 2)
    features = ReadyFeatures(open_dataset(f"features:{tmp_path}/t.npz").features, np.arange(300))
    with features.for_workers(Shelf("s3://nbl/cache"), "copy", is_local=False) as readable:
        np.testing.assert_array_equal(readable.take(np.array([299, 0, 1])), values[[299, 0, 1]])
        assert list(objects(s3)) == ["cache/scratch/copy.float32"]
    assert not objects(s3)

    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-secret")
    output = nbl("run", "demo", "--backbone=pixels", "--out", OUT, code=1)
    assert "ACCESS_DENIED" in output
    assert "not-the-secret" not in output


def test_a_large_dataset_is_hashed_by_the_workers(head, tmp_path, monkeypatch):
    study = libnbl.Study(datasets=[f"parquet:{write_shards(tmp_path / 'digits')}"], **KEYS)
    (expected,) = libnbl.plan(study, out=tmp_path / "out").datasets.values()
    for name, value in head.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(scanning, "_SECONDS_WORTH_A_CLUSTER", 0)
    monkeypatch.setattr(scanning, "fingerprint", lambda _: pytest.fail("the driver hashed an image"))
    (found,) = libnbl.plan(study, out=tmp_path / "out", address=head.address).datasets.values()
    assert found.rows.equals(expected.rows)


@pytest.mark.parametrize("uri", ["s3://me:hun/ter2@nbl/x", "s3://nbl/x?secret_key=ter2", "s3://nbl/../ter2"])
def test_keys_in_a_uri_are_refused_and_not_repeated(uri, tmp_path):
    for options in ({"dataset": "digits", "out": uri}, {"dataset": f"parquet:{uri}", "out": tmp_path}):
        with pytest.raises(InputError, match="AWS_ACCESS_KEY_ID") as refusal:
            libnbl.plan(backbone="pixels", **options)
        assert "ter2" not in str(refusal.value)
