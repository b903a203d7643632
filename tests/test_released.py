"""Folders that the released version wrote, opened by today's code. The release is taken from git's history."""

import csv
import json
import shutil
import subprocess
import tarfile
from io import BytesIO

import numpy as np
import onnxruntime
import pyarrow.parquet as pq
import pytest
from PIL import Image
from support import ROOT, cache_files, digit_folder, nbl, offline, results, skip_for_lack_of, tracked_runs

import libnbl

RELEASE = "1c83376"
STUDY = """
datasets  = ["photos", "features:table.npz"]
backbones = [{ name = "pixels", input_size = 8 }, { name = "timm:resnet18.a1_in1k", label = "net", input_size = 32 }]
heads     = ["nb", "lr", "auto"]
sizes     = [6, 30]
seeds     = 1
"""
PREDICT = ["predict", "runs/first", "new", "--dataset", "photos", "--output"]


@pytest.fixture(scope="module")
def released(resnet18, digits, tmp_path_factory):
    """A project folder in which the release has run a study and predicted."""
    archive = subprocess.run(["git", "archive", RELEASE, "libnbl"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        skip_for_lack_of(f"commit {RELEASE}")
    code, root = tmp_path_factory.mktemp("release"), tmp_path_factory.mktemp("project")
    with tarfile.open(fileobj=BytesIO(archive.stdout)) as files:
        files.extractall(code, filter="data")
    digit_folder(digit_folder(root / "photos") / "unlabeled", "abc", start=20, stop=30)
    digit_folder(root / "new", start=100, stop=105)
    np.savez(root / "table.npz", X=digits[0][digits[1] < 6][:, 1:].repeat(2, 0), y=digits[1][digits[1] < 6].repeat(2))
    (root / "first.toml").write_text(STUDY)
    for arguments in (["run", "first.toml"], [*PREDICT, "released.csv"]):
        nbl(*arguments, cwd=root, env=offline(PYTHONPATH=code))
    return root


@pytest.fixture
def project(released, tmp_path):
    return shutil.copytree(released, tmp_path / "project")


def predictions(path):
    rows = list(csv.DictReader(path.read_text().splitlines()))
    return [row["label"] for row in rows], [float(row["confidence"]) for row in rows]


def test_it_reports_predicts_and_loads_as_a_model(project):
    import mlflow.pyfunc

    out = project / "runs" / "first"
    assert "photos" in nbl("report", out)
    nbl(*PREDICT, "today.csv", cwd=project)
    labels, confidences = predictions(project / "released.csv")
    assert predictions(project / "today.csv") == (labels, pytest.approx(confidences, abs=1e-4))

    (model,) = (out / "artifacts").glob("*/artifacts/model-photos-*")
    found = mlflow.pyfunc.load_model(str(model)).predict(sorted(map(str, project.glob("new/*/*"))))
    assert found.label.tolist() == labels


def test_its_head_is_exported(released, tmp_path):
    model = libnbl.load(released / "runs" / "first").probe("photos").export(tmp_path / "model.onnx")
    runtime = onnxruntime.InferenceSession(model)
    images = (np.asarray(Image.open(file).convert("RGB")) for file in sorted(released.glob("new/*/*")))
    found = np.stack([runtime.run(None, {"image": image})[0] for image in images])
    classes = json.loads(runtime.get_modelmeta().custom_metadata_map["classes"])
    labels, confidences = predictions(released / "released.csv")
    assert np.take(classes, found.argmax(1)).tolist() == labels
    np.testing.assert_allclose(found.max(1), confidences, atol=0.05)  # The release may have used bfloat16.


def test_a_rerun_computes_no_features_and_gives_the_same_errors(project):
    out = project / "runs" / "first"
    features, before, runs = cache_files(out, "features"), results(out), tracked_runs(out)[1]
    sides = pq.read_table(out / "splits.parquet")
    nbl("run", "first.toml", cwd=project)
    assert cache_files(out, "features") == features
    assert pq.read_table(out / "splits.parquet").to_pylist() == sides.to_pylist()
    for earlier, now in zip(before, results(out), strict=True):
        cell = ("dataset", "backbone", "head", "m", "seed")
        assert [earlier[name] for name in cell] == [now[name] for name in cell]
        # Naive Bayes has a closed form, so equal errors show that the subsets and the test rows are the same.
        assert now["error"] == pytest.approx(earlier["error"], abs=0 if now["head"] == "nb" else 0.02)
    assert len(tracked_runs(out)[1]) >= len(runs)
    assert not list(out.rglob("*.kept*"))


def test_an_edited_report_is_kept(project):
    page = project / "runs" / "first" / "report.html"
    page.write_text(edited := page.read_text() + "<p>My notes</p>")
    nbl("report", page.parent)
    assert page.with_stem("report.kept-1").read_text() == edited
