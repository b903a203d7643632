import json
import shutil
import sys

import numpy as np
from support import digit_folder, run, tracked_runs

import libnbl
from libnbl.tracking.local_store import local_store
from libnbl.tracking.tracker import Tracker

# Prints the libraries that the command loaded.
WATCHED = """
import sys
from libnbl.cli import main
assert main(sys.argv[1:]) == 0
print("loaded:", *(name for name in ("mlflow", "matplotlib", "torch", "ray") if name in sys.modules))
"""


def loaded_by(*arguments):
    return run([sys.executable, "-c", WATCHED, *arguments]).rpartition("loaded:")[2].split()


def test_a_rerun_loads_no_large_library_and_a_remembered_card_names_the_same_features(resnet18, tmp_path):
    photos, out = digit_folder(tmp_path / "photos", stop=4), tmp_path / "out"
    backbone = {"name": resnet18, "input_size": 32}
    libnbl.run(dataset=photos, backbone=[backbone], set=["heads=nb", "seeds=1"], out=out, progress=False)
    before = (out / "study.json").read_bytes()
    options = [f"--set=backbones={{name='{resnet18}', input_size=32}}", "--set=heads=nb", "--set=seeds=1"]
    assert loaded_by("run", f"--dataset={photos}", *options, f"--out={out}") == []
    assert (out / "study.json").read_bytes() == before


def test_the_store_is_opened_again_after_every_change_that_it_should_show(tmp_path, monkeypatch):
    X, y = np.random.default_rng(0).normal(size=(30, 4)), np.arange(30) % 2
    np.savez(table := tmp_path / "rows.npz", X=X, y=y)
    out, started, start = tmp_path / "out", [], Tracker.start
    monkeypatch.setattr(Tracker, "start", lambda tracker: (started.append(tracker), start(tracker)))

    def opens_store(out=out, **keys):
        started.clear()
        libnbl.run(dataset=table, set={"heads": ["nb"], "seeds": 1, "sizes": [10]} | keys, out=out, progress=False)
        return bool(started)

    assert [opens_store(seeds=2), opens_store(), opens_store()] == [True, True, False]
    assert opens_store(name="other")
    opens_store()

    # An output that is deleted or edited is written again, and the store has it already.
    page = (out / "report.html").read_bytes()
    (out / "report.html").write_text("mine")
    (out / "advice.json").unlink()
    assert not opens_store()
    assert (out / "report.html").read_bytes() == page
    assert json.loads((out / "advice.json").read_text())["datasets"]

    # MLflow's copies come back too.
    def copies():
        return {file: file.name == "MLmodel" or file.read_bytes() for file in study.rglob("*") if file.is_file()}

    client = tracked_runs(out)[0]
    (current,) = client.search_runs(
        [client.get_experiment_by_name("rows").experiment_id], "tags.kind = 'study'", max_results=1
    )
    study = out / "artifacts" / current.info.run_id / "artifacts"
    whole = copies()
    for damage in (
        lambda: (study / "report.html").write_text("mine"),
        (study / "model/MLmodel").unlink,
        lambda: (study / "model/head.parquet").write_text("mine"),
        lambda: shutil.rmtree(out / "artifacts"),
    ):
        damage()
        assert [opens_store(), opens_store()] == [True, False]
        assert copies() == whole

    behind = (out / "mlflow.db").read_bytes()
    np.savez(table, X=X, y=1 - y)
    assert [opens_store(), opens_store()] == [True, False]
    count = len(tracked_runs(out)[1])
    (out / "mlflow.db").write_bytes(behind)
    assert opens_store()
    assert len(tracked_runs(out)[1]) == count

    (out / "mlflow.db").unlink()
    assert [opens_store(), opens_store()] == [True, False]
    assert opens_store(shutil.copytree(out, tmp_path / "copy"))
    monkeypatch.setattr("libnbl.tracking.shortcut.version", lambda _: "a later version")
    assert opens_store()


def test_the_kept_empty_store_names_no_folder_and_is_built_again_if_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("NBL_DOWNLOADS", str(tmp_path / "downloads"))
    monkeypatch.chdir(tmp_path)
    for name in ("first", "second"):
        with local_store(tmp_path / name):
            (kept,) = (tmp_path / "downloads").glob("*.db")
        assert kept.stat().st_size > 1000
        assert bytes(tmp_path) not in kept.read_bytes()
        assert [each.name for each in tracked_runs(tmp_path / name)[0].search_experiments()] == ["Default"]
        kept.write_bytes(b"no database")
