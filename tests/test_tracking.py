"""The tracker against a real MLflow store: what it writes, and what it leaves alone."""

import json
import logging
import os
import shutil
import signal
import sqlite3
import sys
import threading
import time
from contextlib import closing
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import psutil
import pytest
from markdown_it import MarkdownIt
from support import STUDY, STUDY_RUNS, nbl, run, tracked_runs, wait_for, write

from libnbl.errors import InputError
from libnbl.tracking.appearance import as_markdown
from libnbl.tracking.local_store import has_store
from libnbl.tracking.process import TrackerProcess
from libnbl.tracking.run import Run
from libnbl.tracking.tracker import Tracker, check_tracking_uri

NOTE = "mlflow.note.content"


def study_runs(out, data="first", seeds=2, report="the report"):
    """A curve for each seed, their mean, and a study run with two files."""
    subject = {"dataset": "folder:/data/sets/photos", "backbone": "timm:resnet18.a1_in1k", "head": "lr"}
    points = {10: {"error": 0.5}, 100: {"error": 0.25}}
    mean = Run("mean", subject, data, {"C": 1}, points, seeds, {subject["dataset"]: data})
    curves = [replace(mean, kind="curve", subject=subject | {"seed": seed}, seeds=None) for seed in range(seeds)]
    files = {name: write(out / name, report.encode()) for name in ("report.html", "figures/curve.png")}
    return [*curves, mean, Run("study", {"datasets": "photos"}, data, datasets=mean.datasets, artifacts=files)]


def track(out, uri=None, owner="me", name="demo", description="", **study):
    with Tracker(uri, out, name, owner) as tracker:
        assert tracker.finish(study_runs(out, **study), description) is None
    return tracker


def runs_in(client, name):
    return client.search_runs([client.get_experiment_by_name(name).experiment_id])


def snapshot(client, runs):
    return [client.get_run(each.info.run_id).to_dictionary() for each in runs]


def files_under(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def empty_database(tmp_path_factory):
    folder = tmp_path_factory.mktemp("empty")
    tracked_runs(folder)
    return folder / "mlflow.db"


@pytest.fixture
def out(empty_database, tmp_path):
    return write(tmp_path / "out" / "mlflow.db", empty_database.read_bytes()).parent


@pytest.fixture
def team(empty_database, tmp_path):
    return f"sqlite:///{write(tmp_path / 'team' / 'team.db', empty_database.read_bytes())}"


def test_a_run_is_named_after_its_network_and_not_only_its_weights(out):
    curve = study_runs(out)[0]
    clip = replace(curve, subject=curve.subject | {"backbone": "open_clip:ViT-B-32-quickgelu:openai"})
    assert clip.name == "lr / ViT-B-32-quickgelu:openai / photos / seed 0"


def test_runs_have_short_names_a_dataset_and_only_the_listed_files(out):
    write(out / "figures" / "private.png", b"mine")
    track(out)
    client, runs = tracked_runs(out)
    names = [f"lr / resnet18.a1_in1k / photos / {end}" for end in ("mean", "seed 0", "seed 1")]
    assert sorted(each.info.run_name for each in runs) == [*names, "study"]
    assert [each.inputs.dataset_inputs[0].dataset.name for each in runs] == ["photos"] * 4
    (uploaded,) = out.glob("artifacts/*/artifacts")
    assert {str(file.relative_to(uploaded)) for file in files_under(uploaded)} == {"report.html", "figures/curve.png"}
    assert [file.name for file in out.glob("mlflow.*")] == ["mlflow.db"]

    before = snapshot(client, runs)
    track(out)
    assert snapshot(client, tracked_runs(out)[1]) == before


def test_runs_appear_before_the_study_ends_and_two_drivers_leave_no_duplicates(out):
    client, runs = tracked_runs(out)[0], study_runs(out)[:3]

    def stored():
        time.sleep(0.1)
        found = runs_in(client, "demo") if client.get_experiment_by_name("demo") else []
        return [each for each in found if each.info.status == "FINISHED"]

    with Tracker(None, out, "demo", "me") as first, Tracker(None, out, "demo", "me") as second:
        for count, tracker in enumerate((first, second), 1):
            tracker.start()
            tracker.log(runs[count - 1 : count])
            wait_for(lambda count=count: len(stored()) == count, "a run to appear")
        second.log(runs)
        wait_for(lambda: len(stored()) == 3, "the rest")
        assert [first.finish(runs), second.finish(runs)] == [None, None]
    assert sorted(each.info.run_name for each in stored()) == sorted(each.name for each in runs)


def test_a_half_written_run_and_our_deleted_experiment_are_made_whole(out):
    track(out)
    client, runs = tracked_runs(out)
    curve = next(each.info for each in runs if each.data.tags["kind"] == "curve")
    with closing(sqlite3.connect(out / "mlflow.db")) as database, database:
        database.execute("DELETE FROM metrics WHERE run_uuid = ? AND step > 10", [curve.run_id])
        database.execute("UPDATE runs SET status = 'RUNNING' WHERE run_uuid = ?", [curve.run_id])
    client.delete_experiment(curve.experiment_id)
    track(out)
    assert [each.info.status for each in runs_in(client, "demo")] == ["FINISHED"] * 4
    assert sorted(point.step for point in client.get_metric_history(curve.run_id, "error")) == [10, 100]


def test_a_run_gains_a_new_metric_at_its_old_steps(out):
    curve = study_runs(out)[0]
    for points in ({10: {"error": 0.5}}, {10: {"error": 0.5, "auroc": 0.75}}):
        assert Tracker(None, out, "demo", "me").finish([replace(curve, points=points)]) is None
    client, (stored,) = tracked_runs(out)
    assert [len(client.get_metric_history(stored.info.run_id, name)) for name in ("error", "auroc")] == [1, 1]


@pytest.mark.parametrize("shared_disk", [False, True])
def test_a_damaged_store_is_rebuilt_and_kept_under_a_new_name(shared_disk, out, monkeypatch):
    if shared_disk:
        monkeypatch.setenv("SLURM_JOB_ID", "1")
    whole = (out / "mlflow.db").read_bytes()
    write(out / "mlflow.damaged", b"the user's")
    damaged = [whole[:50_000], b"garbage" * 999] if shared_disk else [whole[:8192] + bytes(len(whole) - 8192), b""]
    for number, content in enumerate(damaged, 2):
        write(out / "mlflow.db", content)
        assert not has_store(out)
        track(out)
        assert has_store(out)
        assert (out / f"mlflow.damaged-{number}").read_bytes() == content
    assert len(tracked_runs(out)[1]) == 4
    assert (out / "mlflow.damaged").read_bytes() == b"the user's"


def test_on_a_shared_disk_the_store_is_replaced_whole_and_never_locked(out, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    with closing(sqlite3.connect(out / "mlflow.db")) as holder:
        holder.execute("BEGIN EXCLUSIVE")
        track(out)
    assert len(tracked_runs(out)[1]) == 4


def test_on_a_shared_disk_what_another_program_wrote_meanwhile_is_kept(out, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    with Tracker(None, out, "demo", "me") as tracker:
        tracker.start()
        tracker.log(study_runs(out))
        wait_for(lambda: list(out.glob("artifacts/*")), "the copy to be in use")
        tracked_runs(out)[0].create_run("0", run_name="mine")
        assert "another program changed" in tracker.finish([])
    assert [each.info.run_name for each in tracked_runs(out)[1]] == ["mine"]


@pytest.mark.parametrize("deleted", [False, True])
def test_a_users_experiment_of_the_same_name_is_left_alone(deleted, out, tmp_path):
    client = tracked_runs(out)[0]
    theirs = client.create_experiment("demo", (tmp_path / "theirs" / "artifacts").as_uri())
    mine = [client.create_run(theirs)]
    if deleted:
        client.delete_experiment(theirs)
    before = (str(client.get_experiment(theirs)), snapshot(client, mine))
    assert [track(out, description="answer").experiment for _ in range(2)] == ["demo (2)"] * 2
    assert len(runs_in(client, "demo (2)")) == 4
    assert (str(client.get_experiment(theirs)), snapshot(client, mine)) == before


def test_our_deleted_experiment_stays_deleted_if_it_holds_a_users_run(out):
    track(out)
    client, runs = tracked_runs(out)
    mine = client.create_run(runs[0].info.experiment_id).info
    client.delete_experiment(mine.experiment_id)
    assert track(out).experiment == "demo (2)"
    assert client.get_run(mine.run_id).info.lifecycle_stage == "deleted"


@pytest.mark.parametrize("other_owner", ["someone else", "me"], ids=["another folder", "a copy of the folder"])
def test_in_a_shared_store_only_the_folders_own_runs_change(other_owner, team, tmp_path):
    first, second = tmp_path / "a" / "demo", tmp_path / "b" / "demo"
    track(first, team, description="first answer")
    client, runs = tracked_runs(team)
    runs.append(client.create_run(runs[0].info.experiment_id, tags={"kind": "mean"}))
    before = (snapshot(client, runs), files_under(first), files_under(tmp_path / "team" / "team-artifacts"))

    track(second, team, other_owner)
    assert len(runs_in(client, "demo")) == 5 + 4 * (other_owner != "me")
    for change in ({"seeds": 3, "report": "another"}, {"data": "second"}):
        track(second, team, other_owner, description="second answer", **change)
    assert (snapshot(client, runs), files_under(first)) == before[:2]
    assert before[2].items() < files_under(tmp_path / "team" / "team-artifacts").items()
    assert client.get_experiment_by_name("demo").tags[NOTE] == "first answer"

    track(first, team, data="third")
    assert ["outdated" in each["data"]["tags"] for each in snapshot(client, runs)] == [True] * 4 + [False]


def test_nothing_is_written_into_the_folder_whose_store_another_study_borrows(out, tmp_path):
    track(out)
    before = files_under(out / "artifacts")
    assert track(tmp_path / "other", f"sqlite:///{out}/mlflow.db", "someone else").experiment == "demo (2)"
    track(out)
    assert files_under(out / "artifacts") == before
    assert len(runs_in(tracked_runs(out)[0], "demo (2)")) == 4


@pytest.mark.parametrize("has_owner", [True, False], ids=["today's", "version 0.1's"])
def test_a_copied_folder_takes_its_runs_along_and_never_writes_to_the_original(has_owner, out, tmp_path):
    track(out, data="outdated by now")
    track(out)
    client, runs = tracked_runs(out)
    ours = runs[0].info.experiment_id
    for each in runs:
        client.set_tag(each.info.run_id, "remark", "the user's")
    if not has_owner:
        client.delete_experiment_tag(ours, "nbl.owner")
        for each in runs:
            client.delete_tag(each.info.run_id, "nbl.owner")
    other = client.create_experiment("other", (tmp_path / "theirs" / "artifacts").as_uri())
    users = [client.create_run(ours), client.create_run(other)]
    before = (snapshot(client, users), str(client.get_experiment(other)))
    original, copy = files_under(out), shutil.copytree(out, tmp_path / "caf\u00e9 100% copy")

    for _ in range(2):
        track(copy, report="the copy's report")
    assert files_under(out) == original
    shutil.rmtree(out)
    client = tracked_runs(copy)[0]
    assert (snapshot(client, users), str(client.get_experiment(other))) == before
    moved = runs_in(client, "demo")
    assert [(each.info.run_name, each.data.params, each.data.tags.get("outdated")) for each in moved] == [
        (each.info.run_name, each.data.params, each.data.tags.get("outdated")) for each in runs
    ]
    assert {each.data.tags["remark"] for each in moved} == {"the user's"}
    reports = []
    for each in moved:
        if each.data.tags["kind"] == "study":
            reports.append(Path(client.download_artifacts(each.info.run_id, "report.html")).read_text())
        else:
            history = client.get_metric_history(each.info.run_id, "error")
            assert sorted((point.step, point.value) for point in history) == [(10, 0.5), (100, 0.25)]
    assert reports == ["the copy's report", "the report"]


def test_a_move_that_was_cut_short_is_completed(out, tmp_path, monkeypatch):
    track(out)
    moved = out.rename(tmp_path / "moved")
    with monkeypatch.context() as patch:
        patch.setattr("mlflow.MlflowClient.set_terminated", None)
        assert Tracker(None, moved, "demo", "me").finish([]) is not None
    assert Tracker(None, moved, "demo", "me").finish([]) is None
    client, runs = tracked_runs(moved)
    assert (
        [each.info.status for each in runs]
        == [each.info.status for each in runs_in(client, "demo")]
        == ["FINISHED"] * 4
    )
    assert {len(client.get_metric_history(each.info.run_id, "error")) for each in runs} == {0, 2}


def test_the_model_of_a_moved_folder_loads_by_its_run_after_a_rerun(clean, tmp_path):
    out = shutil.copytree(clean, tmp_path / "moved")
    nbl("run", *STUDY, "--out", out)
    script = f"""
import mlflow
mlflow.set_tracking_uri("sqlite:///{out}/mlflow.db")
study = mlflow.search_runs(experiment_names=["demo"], filter_string="tags.kind = 'study'").iloc[0]
print(study.artifact_uri, mlflow.pyfunc.load_model(f"runs:/{{study.run_id}}/model").loader_module)
"""
    printed = run([sys.executable, "-c", script], cwd=tmp_path)
    assert out.as_uri() in printed
    assert "libnbl.study.prediction" in printed
    assert len(tracked_runs(out)[1]) == STUDY_RUNS


def test_the_description_is_kept_up_to_date_until_the_user_edits_it(out):
    client = tracked_runs(out)[0]
    for answer in ("use nb", "use lr"):
        track(out, description=answer)
    experiment = client.get_experiment_by_name("demo")
    assert experiment.tags[NOTE] == runs_in(client, "demo")[0].data.tags[NOTE] == "use lr"
    client.set_experiment_tag(experiment.experiment_id, NOTE, "my notes")
    track(out, description="use knn")
    assert client.get_experiment_by_name("demo").tags[NOTE] == "my notes"


def test_users_text_stays_text_in_markdown():
    lines = ["<img src=x> ![a](b) **c** _d_ `e` &amp; \\ ~~f~~ a|b", "# g", "- h", "120. i", "> j", "===", "4.3 %"]
    tags, texts = set(), []
    parser = HTMLParser()
    parser.handle_starttag, parser.handle_data = (lambda tag, _: tags.add(tag)), texts.append
    parser.feed(MarkdownIt().enable(["strikethrough", "table"]).render(as_markdown("\n".join(lines))))
    assert (tags, [text for text in texts if text.strip()]) == ({"p"}, lines)
    assert len(as_markdown("<" * 9999)) <= 5000


GUEST = """
import json, logging, os, sys, threading
from pathlib import Path
from libnbl.tracking.run import Run
from libnbl.tracking.tracker import Tracker

def state():
    levels = {name: each.level for name, each in logging.root.manager.loggerDict.items() if getattr(each, "level", 0)}
    ours = {name: level for name, level in levels.items() if name.partition(".")[0] in ("mlflow", "alembic", "libnbl")}
    return [dict(os.environ), ours, logging.root.level, os.getcwd(), sorted(os.listdir()), threading.active_count()]

def study(out):
    before = state()
    with Tracker(None, Path(out), "demo", "me") as tracker:
        assert tracker.finish([Run("study", {}, "inputs", datasets={"photos": "data"})]) is None
        assert state() == before, (before, state())

study(sys.argv[1])
import mlflow
mlflow.set_tracking_uri(f"sqlite:///{sys.argv[1]}/mlflow.db")
logging.getLogger("mlflow").setLevel(logging.DEBUG)
with mlflow.start_run() as active:
    study(sys.argv[1])
    mlflow.log_metric("still", 1)
    assert mlflow.active_run().info.run_id == active.info.run_id
    assert mlflow.get_tracking_uri() == f"sqlite:///{sys.argv[1]}/mlflow.db"
"""


def test_the_host_program_is_left_as_it_was(tmp_path):
    env = {name: value for name, value in os.environ.items() if not name.startswith("MLFLOW_")}
    # This keeps the script's own use of MLflow from calling out, and is not one of the tracker's settings.
    env |= {"DO_NOT_TRACK": "true", "MLFLOW_MODEL_CATALOG_URI": "", "MLFLOW_HTTP_REQUEST_TIMEOUT": "7"}
    (tmp_path / "cwd").mkdir()
    run([sys.executable, "-c", GUEST, tmp_path / "out"], env=env, cwd=tmp_path / "cwd")
    assert sorted(each.data.metrics.get("still", 0) for each in tracked_runs(tmp_path / "out")[1]) == [0, 1]


def in_this_process():
    return dict(os.environ), threading.enumerate(), set(psutil.Process().children())


@pytest.mark.parametrize("kind", [Tracker, TrackerProcess])
@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_an_abandoned_study_ends_its_tracker_and_the_next_fills_the_store_in(kind, error, out):
    before = in_this_process()

    def study():
        with kind(None, out, "demo", "me") as tracker:
            tracker.start()
            tracker.log(study_runs(out, seeds=500))
            wait_for(lambda: tracked_runs(out)[1], "a run")
            raise error

    with pytest.raises(error):
        study()
    assert in_this_process() == before
    stored = len(tracked_runs(out)[1])
    assert stored < 500
    track(out, seeds=stored)
    assert [each.info.status for each in tracked_runs(out)[1]] == ["FINISHED"] * (stored + 2)


def test_ctrl_c_during_the_last_runs_ends_the_trackers_process_and_leaves_a_whole_store(out):
    def interrupt():
        wait_for(lambda: tracked_runs(out)[1], "a run")
        signal.raise_signal(signal.SIGUSR1)

    earlier = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    (interrupter := threading.Thread(target=interrupt)).start()
    with pytest.raises(KeyboardInterrupt):
        TrackerProcess(None, out, "demo", "me").finish(study_runs(out, seeds=500))
    interrupter.join()
    signal.signal(signal.SIGUSR1, earlier)
    assert has_store(out)
    assert len(tracked_runs(out)[1]) < 500


def test_the_trackers_process_reports_its_problem_or_its_death(out):
    missing = Run("study", {}, "inputs", artifacts={"report.html": out / "report.html"})
    assert "No such file" in TrackerProcess(None, out, "demo", "me").finish([missing])
    before = in_this_process()[2]
    with TrackerProcess(None, out, "demo", "me") as tracker:
        tracker.start()
        wait_for(lambda: in_this_process()[2] - before, "the child")
        (in_this_process()[2] - before).pop().kill()
        assert "has died" in tracker.finish(study_runs(out))


def test_the_trackers_process_starts_without_the_heavy_libraries():
    loaded = run([sys.executable, "-c", "import sys, libnbl.tracking.process; print(*sys.modules)"]).split()
    assert not {"sklearn", "scipy", "libnbl.engine"} & set(loaded)


def test_a_problem_is_one_line_and_its_traceback_is_logged(out, caplog):
    missing = Run("study", {}, "inputs", artifacts={"report.html": out / "report.html"})
    with caplog.at_level(logging.DEBUG, "libnbl"):
        assert "No such file" in Tracker(None, out, "demo", "me").finish([missing])
    assert [(each.levelname, each.exc_info[0]) for each in caplog.records] == [("DEBUG", FileNotFoundError)]


@pytest.mark.parametrize(
    ("uri", "variable", "value"),
    [
        ("file:///runs", "MLFLOW_ALLOW_FILE_STORE", "true"),
        ("./mlruns", "MLFLOW_ALLOW_FILE_STORE", "true"),
        ("databricks", "MLFLOW_EXPERIMENT_NAME", "/Users/me/demo"),
        ("databricks://profile", "MLFLOW_EXPERIMENT_NAME", "/Users/me/demo"),
    ],
)
def test_a_store_that_can_never_work_is_refused_with_the_setting_that_mends_it(uri, variable, value, monkeypatch):
    monkeypatch.delenv(variable, raising=False)
    with pytest.raises(InputError, match=variable):
        check_tracking_uri(uri)
    monkeypatch.setenv(variable, value)
    check_tracking_uri(uri)


def test_an_allowed_file_store_is_filled(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    for _ in range(2):
        track(tmp_path / "out", (tmp_path / "mlruns").as_uri())
    assert len(tracked_runs((tmp_path / "mlruns").as_uri())[1]) == 4


def test_only_a_file_on_this_machine_is_local(tmp_path):
    uris = [None, f"sqlite:///{tmp_path}/team.db", "http://127.0.0.1:5000", "postgresql://127.0.0.1/mlflow"]
    assert [Tracker(uri, tmp_path, "demo", "me").is_local for uri in uris] == [True, True, False, False]


def test_the_saved_views_filter_finds_the_current_means(out):
    track(out, data="outdated by now")
    track(out)
    client = tracked_runs(out)[0]
    experiment = client.get_experiment_by_name("demo")
    (view,) = (json.loads(value) for name, value in experiment.tags.items() if "ViewState" in name)
    (found,) = client.search_runs([experiment.experiment_id], json.loads(view["state"])["searchFilter"])
    assert (found.data.tags["kind"], found.inputs.dataset_inputs[0].dataset.digest) == ("mean", "first")
