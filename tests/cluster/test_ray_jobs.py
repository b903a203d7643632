import shutil
import stat
import sys
import urllib.error
import urllib.request
from pathlib import Path

import pytest
from support import ROOT, STUDY, descendants, digit_folder, hosts_in_use, results, run, tracked_runs

SUBMIT = [Path(sys.executable).with_name("ray"), "job", "submit"]


def test_the_head_is_on_loopback_and_wants_its_token(head):
    assert hosts_in_use(descendants(head.process)) == {"127.0.0.1"}
    token = head.folder / "token"
    assert stat.S_IMODE(token.stat().st_mode) == 0o600
    assert token.read_text() not in (head.folder / "head.log").read_text()
    with pytest.raises(urllib.error.HTTPError, match="401"):
        urllib.request.urlopen(f"{head.dashboard}/api/jobs/")


@pytest.mark.extended
def test_the_workflow_as_the_entrypoint(head, clean):
    env = head.env | {"RAY_ADDRESS": head.dashboard}
    run([*SUBMIT, "--", "workflows/full_study.py", *STUDY], env=env)
    # With no arguments it is the paper's study, whose output folder this file stands in the way of.
    (head.folder / "runs" / "paper").touch()
    assert "runs/paper is a file" in run([*SUBMIT, "workflows/full_study.py"], env=env, code=1)
    assert results(head.folder / "runs" / "demo") == results(clean)


def test_an_uploaded_folder_is_read_on_every_node_and_gets_no_outputs(head, tmp_path):
    shutil.copytree(ROOT / "workflows", tmp_path / "workflows")
    digit_folder(tmp_path / "photos", stop=50)
    (tmp_path / "mine.toml").write_text(
        'datasets = ["photos"]\nbackbones = ["pixels"]\nheads = ["nb", "semi"]\nshots = [2]\nseeds = 2\n'
    )
    job = ["--address", head.dashboard, "--working-dir", ".", "--", "python", "workflows/full_study.py", "mine.toml"]
    with head.worker():
        output = run([*SUBMIT, *job, "--tracking-uri", "sqlite:///team.db"], cwd=tmp_path, env=head.env)
    assert "on 2 CPUs" in output
    assert len(results(head.folder / "runs" / "mine")) == 4
    assert len(tracked_runs(f"sqlite:///{head.folder}/team.db")[1]) == 7
