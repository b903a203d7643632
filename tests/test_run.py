"""`nbl run` on one machine, with a real private Ray and MLflow."""

import json
import re
import shutil
import signal
import socket
import subprocess
import sys
import urllib.request

import numpy as np
import pyarrow.parquet as pq
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import MinMaxScaler
from support import (
    NBL,
    STUDY,
    STUDY_RUNS,
    cache_files,
    descendants,
    digit_files,
    digit_folder,
    encoded,
    free_port,
    hosts_in_use,
    is_listening,
    is_running,
    nbl,
    offline,
    plan_of,
    results,
    scene,
    started,
    stored_keys,
    tracked_runs,
    wait_for,
    write,
)

METRICS = ["error", "balanced_error", "top5_error", "macro_f1", "auroc", "log_loss", "ece", "fit_seconds"]
METRICS += ["iterations", "converged"]


def test_results_are_what_scikit_learn_gets_from_the_same_pixels(clean):
    table = pq.read_table(clean / "results.parquet")
    of_other_targets = ["sequence_error", "mean_average_precision"]
    assert all(table[name].null_count == len(table) for name in of_other_targets)
    columns = table.drop_columns(of_other_targets).column_names
    assert columns == ["dataset", "backbone", "head", "m", "seed", *METRICS, "failure"]
    frame = table.to_pandas().set_index(["dataset", "backbone", "head", "m", "seed"])
    assert len(frame) == len(set(frame.index)) == 2 * 3 * 12
    assert frame.converged.all()

    (data,) = plan_of(study="demo", out=clean).datasets.values()
    X = np.array([np.frombuffer(content[-64:], np.uint8) for content in data.rows["content"].to_pylist()]).repeat(
        3, axis=1
    )
    y, rows = np.array(data.rows["label"].to_pylist()), data.design.sampler.subset(200, seed=7)
    reference = make_pipeline(MinMaxScaler(), LogisticRegression(tol=1e-8, max_iter=999)).fit(X[rows], y[rows])
    expected = 1 - reference.score(X[len(data.design.train) :], y[len(data.design.train) :])
    assert frame.error["digits", "pixels", "lr", 200, 7] == pytest.approx(expected, abs=0.003)


def test_mlflow_has_every_metric_of_every_fit_the_means_and_the_report(clean):
    client, runs = tracked_runs(clean)
    frame = pq.read_table(clean / "results.parquet").to_pandas()
    assert len(runs) == STUDY_RUNS
    assert {run.info.status for run in runs} == {"FINISHED"}
    for run in runs:
        kind, parameters = run.data.tags["kind"], run.data.params
        if kind == "study":
            assert {"report.html", "results.parquet", "figures"} <= {
                file.path for file in client.list_artifacts(run.info.run_id)
            }
            continue
        rows = frame[frame["head"] == parameters["head"]]
        rows = rows if kind == "mean" else rows[rows.seed == int(parameters["seed"])]
        for name in METRICS:
            logged = {metric.step: metric.value for metric in client.get_metric_history(run.info.run_id, name)}
            assert logged == pytest.approx(rows.groupby("m")[name].mean().dropna().to_dict())


def test_a_second_run_of_a_moved_folder_computes_nothing_and_needs_no_ray(clean, tmp_path):
    out = shutil.copytree(clean, tmp_path / "caf\u00e9 100% moved")
    before = cache_files(out)
    assert "Nothing to compute" in nbl("run", *STUDY, "--out", out, "--address", f"127.0.0.1:{free_port()}")
    assert cache_files(out) == before
    assert (out / "study.json").read_text() == (clean / "study.json").read_text()
    assert pq.read_table(out / "results.parquet") == pq.read_table(clean / "results.parquet")

    (out / "report.html").unlink()
    shutil.rmtree(out / "cache")
    nbl("report", out)
    assert (out / "report.html").read_bytes() == (clean / "report.html").read_bytes()


@pytest.mark.parametrize("database", ["whole", pytest.param("missing", marks=pytest.mark.extended), "truncated"])
def test_the_ui_serves_a_moved_folder_on_loopback(database, clean, tmp_path):
    out, port = shutil.copytree(clean, tmp_path / "moved here"), free_port()
    (report,) = (out / "artifacts").glob("*/artifacts/report.html")
    report.write_text("the moved copy")
    if database == "missing":
        (out / "mlflow.db").unlink()
    if database == "truncated":
        (out / "mlflow.db").write_bytes((out / "mlflow.db").read_bytes()[:50_000])

    def ask(path, body=None):
        request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", body and json.dumps(body).encode())
        request.add_header("Content-Type", "application/json")
        with urllib.request.urlopen(request) as response:
            return response.read()

    with started([*NBL, "ui", out, "--port", port], tmp_path / "log") as server:
        wait_for(lambda: is_listening(port), "the server", server)
        linked = re.findall(rf"http://127.0.0.1:{port}/#/experiments/(\d+)/runs", (tmp_path / "log").read_text())
        runs = json.loads(ask("/api/2.0/mlflow/runs/search", {"experiment_ids": linked}))["runs"]
        (study,) = (run["info"]["run_id"] for run in runs if run["info"]["run_name"] == "study")
        served = ask(f"/get-artifact?path=report.html&run_uuid={study}")
        family = descendants(server)
        assert hosts_in_use(family) == {"127.0.0.1"}
    assert len(runs) == STUDY_RUNS
    assert served == (b"the moved copy" if database == "whole" else (clean / "report.html").read_bytes())
    assert server.returncode == 0


@pytest.mark.parametrize("number", [signal.SIGKILL, pytest.param(signal.SIGINT, marks=pytest.mark.extended)])
def test_a_killed_run_is_private_leaves_no_process_and_carries_on(number, clean, tmp_path):
    out, home = tmp_path / "out", tmp_path / "home"
    home.mkdir()
    # Any HTTP request for another host would arrive at this proxy.
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        env = offline(HOME=home, http_proxy=url, https_proxy=url, no_proxy="127.0.0.1,localhost")
        command = [*NBL, "run", *STUDY, "--out", out, "--address", "local"]
        with started(
            command, tmp_path / "log", env=env, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
        ) as driver:
            wait_for(lambda: cache_files(out, "fits" if number == signal.SIGKILL else "features"), "some work", driver)
            family = descendants(driver)
            driver.send_signal(signal.SIGSTOP)
            assert hosts_in_use(family) == {"127.0.0.1"}
            driver.send_signal(number)
            driver.send_signal(signal.SIGCONT)
            assert driver.wait(120) == (130 if number == signal.SIGINT else -9)
            wait_for(lambda: not any(map(is_running, family)), "Ray to end")
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()
    assert not (home / ".ray").exists()
    assert "Traceback" not in (tmp_path / "log").read_text()

    finished = cache_files(out)
    nbl("run", *STUDY, "--out", out)
    assert results(out) == results(clean)
    assert finished.items() <= cache_files(out).items()
    for kind in ("features", "fits"):
        assert sorted(stored_keys(out, kind)) == sorted(stored_keys(clean, kind))
    assert len(tracked_runs(out)[1]) == STUDY_RUNS


def test_a_folder_through_a_real_network_as_the_study_and_the_folder_grow(resnet18, tmp_path):
    photos, out = digit_folder(tmp_path / "photos", ["<script>", "=1+1", "$x^$"]), tmp_path / "runs" / "grow"
    write(photos / "=1+1" / "half.jpg", encoded(scene(), "JPEG")[:900])
    write(photos / "$x^$" / "empty.png", b"")
    (tmp_path / "grow.toml").write_text(
        f'datasets = ["photos"]\nbackbones = [{{ name = "{resnet18}", input_size = 64 }}, "simclr"]\n'
        'heads = ["nb"]\nsizes = [3, 9]\nseeds = 2\nevaluation = "holdout"\n'
    )
    refusal = nbl("run", "grow.toml", cwd=tmp_path, code=2).splitlines()[-1]
    assert all(part in refusal for part in ("2 images cannot be read", "=1+1/half.jpg", "$x^$/empty.png"))
    assert len(stored_keys(out, "features")) == 60

    skipping = ["run", "grow.toml", "--set", "skip_unreadable=true"]
    output = nbl(*skipping, cwd=tmp_path, code=1)
    assert output.startswith("simclr needs a manual download: get r50_1x_sk1.pth from")
    assert all(part in (out / "report.html").read_text() for part in ("simclr was not run", "half.jpg"))
    first = results(out)
    assert np.mean([row["error"] for row in first if row["m"] == 9]) < 0.25

    larger = [*skipping, "--backbone", resnet18, "--set", "seeds=3", "--set", "sizes=3,9,18", "--set", "heads=nb,lr"]
    nbl(*larger, cwd=tmp_path)
    assert all(row in results(out) for row in first)
    assert (len(stored_keys(out, "features")), len(stored_keys(out, "fits"))) == (60, 18)
    client, runs = tracked_runs(out)
    curves = [run for run in runs if run.data.tags["kind"] != "study"]
    assert len(curves) == 2 * (3 + 1)
    for run in curves:
        assert sorted(metric.step for metric in client.get_metric_history(run.info.run_id, "error")) == [3, 9, 18]
        assert "outdated" not in run.data.tags

    write(photos / "<script>" / "new.png", digit_files(0, 99, 100)[0])
    nbl(*larger, cwd=tmp_path)
    assert len(stored_keys(out, "features")) == 61
    assert len(stored_keys(out, "fits")) < 2 * 18
    now = [run for run in tracked_runs(out)[1] if run.data.tags["kind"] != "study"]
    assert {run.info.run_id for run in now if "outdated" in run.data.tags} == {run.info.run_id for run in curves}
    assert len(now) == 2 * len(curves)


def test_a_fit_that_always_fails_is_reported_while_the_others_finish(digits, tmp_path):
    np.savez(tmp_path / "huge.npz", X=digits[0] * 1e30, y=digits[1])
    heads = 'heads=["lr", { name = "lr", label = "raw", scaling = "none" }]'
    output = nbl("run", "--dataset", "features:huge.npz", "--set", heads, "--set", "sizes=900", cwd=tmp_path, code=1)
    assert "Failed fits: 5 of raw / none / features:huge.npz: FloatingPointError" in output
    for row in results(tmp_path / "runs" / "huge"):
        assert (row["error"] is None, row["failure"] is not None) == (row["head"] == "raw",) * 2
    assert sum(run.info.status == "FAILED" for run in tracked_runs(tmp_path / "runs" / "huge")[1]) == 5


def test_a_checkpoint_that_does_not_fit_is_refused_before_any_extraction(resnet18, tmp_path):
    out = tmp_path / "out"
    weights = plan_of(study="demo", out=out, backbones=[resnet18]).jobs[0].extraction.backbone.weights
    backbones = f'backbones=["pixels", {{ name = "timm:resnet34", checkpoint = "{weights}" }}]'
    assert "does not fit resnet34" in nbl("run", "demo", "--set", backbones, "--out", out, code=2).splitlines()[-1]
    assert not stored_keys(out, "features")


def test_a_study_under_a_cap_on_addresses_does_without_ray():
    script = (
        "import resource, types, psutil; from libnbl.engine.choice import executor_for;"
        "resource.setrlimit(resource.RLIMIT_AS, (psutil.virtual_memory().total - 1, -1));"
        "place = types.SimpleNamespace(address=None, gpus=0, memory=None);"
        "plan = types.SimpleNamespace(placement=place, seconds_left=lambda: 1e6, has_images_for_a_network=False);"
        "print(type(executor_for(plan).__enter__()).__name__)"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "InProcess"
