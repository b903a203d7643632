"""The Python interface, and its manners in someone else's program."""

import asyncio
import io
import json
import logging
import os
import signal
import sys
import textwrap

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import RidgeClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from support import ROOT, digit_folder, offline, results, run

import libnbl
from libnbl import InputError
from libnbl.heads import HEADS

KEYS = {"backbones": ["pixels"], "heads": ["nb", "lr"], "sizes": [6, 30], "seeds": 2}


def host_state():
    loggers = [logging.getLogger(name) for name in ("", "libnbl")]
    handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
    return dict(os.environ), handlers, [(each.level, [*each.handlers]) for each in loggers], sys.stdout, sys.excepthook


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root = digit_folder(tmp_path_factory.mktemp("api") / "=50%_photos")
    digit_folder(root / "unlabeled", "abc", start=20, stop=23)
    return root


@pytest.fixture(scope="module")
def finished(photos):
    """Run from inside an event loop, as a notebook's cell is."""

    async def cell():
        before = host_state()
        found = libnbl.run(libnbl.Study(datasets=[photos], **KEYS), out=photos.with_name("out"), verbose=True)
        assert host_state() == before
        return found

    return asyncio.run(cell())


def test_a_study_is_checked_when_it_is_built(photos):
    assert libnbl.Study(datasets=[photos]).backbones[0].name == "open_clip:ViT-B-32-quickgelu:openai"
    for keys, message in (({"sedes": 2}, "did you mean seeds"), ({"heads": ["nbb"]}, "did you mean nb")):
        with pytest.raises(InputError, match=message):
            libnbl.Study(datasets=[photos], **keys)
    with pytest.raises(InputError, match="does not exist"):
        libnbl.Study(datasets=[photos / "gone"])


def test_what_run_returns_is_what_load_finds(finished):
    loaded = libnbl.load(finished.folder)
    assert (loaded.table, loaded.advice) == (finished.table, finished.advice)
    assert loaded.advice.datasets[0].dataset == str(finished.folder.with_name("=50%_photos"))
    assert loaded.advice.model_dump() == json.loads((finished.folder / "advice.json").read_text())
    assert len(loaded.table.to_pandas().query("head == 'lr'")) == 4


def test_features_belong_to_their_paths_and_the_probe_takes_either(finished):
    from PIL import Image

    frame = finished.features().to_pandas()
    assert list(frame) == ["path", "label", "role", "features"]
    picture = Image.open(frame.path[7]).convert("RGB").resize((32, 32), Image.Resampling.BICUBIC)
    np.testing.assert_allclose(frame.features[7], np.ravel(picture) / 255, atol=1e-6)
    probe = finished.probe(head="lr")
    by_path = probe.predict(frame.path)
    assert by_path.column_names == ["label", "confidence"]
    assert by_path["label"].to_pylist() == frame.label.tolist()
    for inputs in (np.stack(frame.features), frame, (open(path, "rb").read() for path in frame.path)):  # noqa: SIM115, PTH123
        assert probe.predict(inputs)["label"] == by_path["label"]
    assert len(probe.predict([])) == 0
    with pytest.raises(InputError, match=r"cannot read input 1 \(not a known"):
        probe.predict([frame.path[0], b"junk"])


def test_ready_features_come_back_in_the_files_column_order(tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 3)), columns=list("cab")).astype("float32")
    frame.assign(label=np.arange(30) % 2).to_parquet(tmp_path / "t.parquet")
    found = libnbl.run(dataset=f"features:{tmp_path}/t.parquet", set=["heads=nb", "seeds=1"], out=tmp_path / "out")
    table = found.features().to_pandas()
    np.testing.assert_array_equal(np.stack(table.features), frame.loc[table.path.str.split(":").str[1].astype(int)])


def test_summaries_keep_names_as_text(finished):
    summary = pd.read_csv(io.StringIO(finished.to_csv()))
    means = finished.table.to_pandas().groupby(["head", "m"]).error.mean()
    assert summary.set_index(["head", "m"]).error.to_dict() == pytest.approx(means.to_dict())
    assert (summary.low <= summary.error).all()
    assert r"=50\%\_photos" in finished.to_latex()


def test_a_failed_fit_logs_its_traceback(digits, tmp_path, capsys):
    np.savez(tmp_path / "huge.npz", X=digits[0][:99] * 1e30, y=digits[1][:99])
    keys = {"heads": [{"name": "lr", "scaling": "none"}], "sizes": [50], "seeds": 1}
    found = libnbl.run(dataset=f"features:{tmp_path}/huge.npz", set=keys, out=tmp_path / "out", verbose=True)
    assert "Failed fits: 1 of lr" in " ".join(found.problems)
    assert "Traceback (most recent call last)" in capsys.readouterr().err


@pytest.mark.extended
def test_ray_gives_the_same_results_and_the_host_keeps_its_own_connection(finished, photos, tmp_path):
    script = f"""
        import os, signal, sys, libnbl

        study = libnbl.Study(datasets=[{str(photos)!r}], **{KEYS})
        import mlflow
        state = lambda: (dict(os.environ), signal.getsignal(signal.SIGTERM), sys.excepthook)
        libnbl.plan(study)
        before = state()
        libnbl.run(study, out="private", address="local")
        assert state() == before and "ray" not in sys.modules

        from libnbl.engine.on_ray.executor import connect
        with connect("local"):
            import ray
            mine = ray.put(3)
            libnbl.run(study, out="joined")
            assert ray.get(mine) == 3
    """
    output = run([sys.executable, "-c", textwrap.dedent(script)], cwd=tmp_path, env=offline())
    assert output.count(" CPUs and 0 GPUs") == 2
    assert results(tmp_path / "private") == results(tmp_path / "joined") == results(finished.folder)


def test_the_head_in_the_architecture_page_needs_only_its_file_and_one_line(finished, photos, tmp_path, monkeypatch):
    code = (ROOT / "docs" / "architecture.md").read_text().split("```python")[1].split("```")[0]
    exec(code, namespace := {})
    monkeypatch.setitem(HEADS, "ridge", namespace["Ridge"])
    keys = KEYS | {"heads": ["ridge"], "backbones": [{"name": "pixels", "input_size": 8}]}
    found = libnbl.run(libnbl.Study(datasets=[photos], **keys), out=tmp_path)
    frame = found.features().to_pandas()
    X, new = np.stack(frame.features), np.stack(frame.features)[::-1] / 2 + np.stack(frame.features) / 2.5
    expected = make_pipeline(StandardScaler(), RidgeClassifier()).fit(X, frame.label).predict(new)
    assert found.probe().predict(new)["label"].to_pylist() == expected.tolist()


def test_a_given_test_part_alone_supports_an_accuracy_and_must_have_most_classes(tmp_path):
    random, y = np.random.default_rng(0), np.arange(800) % 5
    is_test = np.arange(800) >= 600
    X = 6 * np.eye(5)[np.where(is_test & (random.random(800) < 0.4), random.integers(5, size=800), y)]
    X += random.normal(size=X.shape)

    def run_on(rows):
        np.savez(tmp_path / "t.npz", X=X[rows], y=y[rows], split=np.where(is_test, "test", "train")[rows])
        keys = {"heads": ["nb"], "sizes": np.array([100]), "seeds": 1}
        return libnbl.run(dataset=f"features:{tmp_path}/t.npz", set=keys, out=tmp_path / "out", progress=False)

    probe = run_on(slice(None)).probe()
    assert probe.accepted_share(0.85) == 0 < probe.accepted_share(0.5)
    assert probe.write_csv(str(tmp_path / "t.npz"), str(tmp_path / "labels.csv")) == 800
    (advice,) = run_on(~is_test | (y < 2)).advice.datasets
    assert (advice.value, advice.withheld) == (None, "the scored rows have only 2 of the 5 classes")
