import sys
import zipfile

import pytest
from support import ROOT, offline, run


def test_the_wheel_runs_the_demo_outside_the_checkout(tmp_path):
    run([sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path], cwd=ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    assert {"libnbl/py.typed", "libnbl/labelling/static/page.js"} <= set(zipfile.ZipFile(wheel).namelist())
    site = tmp_path / "site"
    run([sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--target", site, wheel])
    env = offline(PYTHONPATH=site)
    assert str(site) in run([sys.executable, "-c", "import libnbl; print(libnbl.__file__)"], cwd=tmp_path, env=env)
    small = ["--backbone=pixels", "--set=seeds=1", "--set=sizes=20,100", "--set=heads=nb,lr"]
    output = run([site / "bin" / "nbl", "run", "demo", *small], cwd=tmp_path, env=env)
    assert f"Report: {tmp_path}/runs/demo/report.html" in output


@pytest.mark.extended
def test_the_example_runs(tmp_path):
    assert "new-digit-photos/699.png" in run([sys.executable, ROOT / "examples" / "first_study.py"], cwd=tmp_path)
