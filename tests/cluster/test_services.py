"""A study against `infra/mlflow-server.sh` on PostgreSQL, with its cache and artifacts in a real S3 server."""

import os
import secrets
import shutil
import signal
import socket
import sys
import tempfile
from pathlib import Path

import pytest
from support import (
    ROOT,
    STUDY,
    STUDY_RUNS,
    descendants,
    free_port,
    hosts_in_use,
    is_listening,
    nbl,
    offline,
    require,
    results,
    run,
    started,
    tracked_runs,
    wait_for,
)

SERVER = ROOT / "infra" / "mlflow-server.sh"
PASSWORD = secrets.token_hex(8)


@pytest.fixture
def postgres(tmp_path, monkeypatch):
    debians = map(str, Path("/usr/lib/postgresql").glob("*/bin"))
    monkeypatch.setenv("PATH", os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], *debians]))
    require("initdb", "postgres", "pg_isready")
    # PostgreSQL refuses to run as root.
    as_user = ["setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups"] * (os.geteuid() == 0)
    port = free_port()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "password").write_text(PASSWORD)
        if as_user:
            shutil.chown(folder, "nobody")
        run(
            [*as_user, "initdb", "--no-sync", "--auth=scram-sha-256", "--username=team", "--pwfile=password", "data"],
            cwd=folder,
        )
        command = [*as_user, "postgres", "-D", "data", "-F", "-h", "127.0.0.1", "-p", port, "-k", ""]
        with started(command, tmp_path / "postgres.log", cwd=folder, stop=signal.SIGQUIT) as process:
            wait_for(lambda: "ready to accept" in (tmp_path / "postgres.log").read_text(), "PostgreSQL", process)
            yield {
                "PGHOST": "127.0.0.1",
                "PGPORT": port,
                "PGUSER": "team",
                "PGPASSWORD": PASSWORD,
                "PGDATABASE": "postgres",
            }


@pytest.mark.extended
def test_a_team_server_is_filled_in_once_it_is_up_and_no_secret_leaks(postgres, s3, clean, tmp_path):
    port, login = free_port(), secrets.token_hex(8)
    out, uri = tmp_path / "out", f"http://me:{login}@127.0.0.1:{port}"
    study = ["run", *STUDY, "--cache", "s3://nbl/cache", "--out", out]
    output = nbl(*study, "--tracking-uri", uri)
    assert "MLflow is not up to date" in output
    assert results(out) == results(clean)
    assert sorted(path.name for path in out.iterdir() if path.is_dir()) == ["figures", "heads"]

    env = offline(**postgres, NBL_ARTIFACTS="s3://nbl/artifacts", NBL_MLFLOW_PORT=port, NBL_MLFLOW_WORKERS=1)
    with started([SERVER], tmp_path / "server.log", env=env, cwd=tmp_path) as server:
        wait_for(lambda: is_listening(port), "MLflow", server)
        for _ in range(2):
            again = nbl(*study, "--upload-images", env=offline(MLFLOW_TRACKING_URI=uri))
            assert "Nothing to compute" in again
            assert f"experiment demo at http://127.0.0.1:{port}" in again
        _, runs = tracked_runs(f"http://127.0.0.1:{port}")
        assert len(runs) == STUDY_RUNS
        assert hosts_in_use(descendants(server)) == {"127.0.0.1"}
        commands = [" ".join(process.cmdline()) for process in descendants(server)]

    (report,) = (
        each["Key"]
        for each in s3.list_objects_v2(Bucket="nbl", Prefix="artifacts")["Contents"]
        if each["Key"].endswith(".html")
    )
    assert s3.get_object(Bucket="nbl", Key=report)["Body"].read() == (out / "report.html").read_bytes()
    everything = str(
        [output, again, runs, commands, (out / "study.json").read_text(), (tmp_path / "server.log").read_text()]
    )
    assert not [secret for secret in (PASSWORD, os.environ["AWS_SECRET_ACCESS_KEY"], login) if secret in everything]


def test_a_server_that_never_answers_is_given_up_on(clean, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        uri = f"http://127.0.0.1:{silent.getsockname()[1]}"
        assert "no answer in" in nbl(
            "run", *STUDY, "--out", tmp_path, "--cache", clean / "cache", "--tracking-uri", uri
        )
    assert results(tmp_path) == results(clean)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"PGPASSWORD": ""}, "there is no default"),
        ({"PGPASSWORD": "x", "NBL_MLFLOW_HOST": "127.0.0.2"}, "has no login"),
    ],
)
def test_the_server_script_has_no_unsafe_default(settings, message):
    env = {"PGHOST": "127.0.0.1", "PGUSER": "team", "NBL_ARTIFACTS": "s3://nbl", **settings}
    assert message in run([SERVER], env=env, code=1)
