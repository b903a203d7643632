import shutil

import numpy as np
import pytest
from support import digit_folder, plan_of, write

from libnbl.cli import main
from libnbl.config.loading import PRESETS, load_study
from libnbl.errors import InputError

GOOD = 'datasets = ["digits"]\nbackbones = ["pixels"]\n'


@pytest.mark.parametrize(
    ("text", "arguments", "message"),
    [
        (GOOD + "sedes = 3", [], "unknown key 'sedes'; did you mean seeds"),
        (GOOD + "seeds = ", [], "not valid TOML"),
        (GOOD + "seeds = 0", [], "seeds: should be greater than or equal to 1"),
        (GOOD + "seeds = 1000000", [], "10000"),
        (GOOD + "sizes = [20]\nshots = [2]", [], "sizes or shots"),
        (GOOD + "sizes = []", [], "at least 1 item"),
        (GOOD + "sizes = [5000]", [], "digits: size 5000 is more than the 1438 training rows"),
        (GOOD + 'sampling = "random"', [], "'stratified', 'uniform' or 'active'"),
        (GOOD + 'heads = ["lr", { name = "lr", C = 2 }]', [], "2 heads are called 'lr'"),
        (GOOD + 'heads = ["nbb"]', [], "unknown head 'nbb'; did you mean nb"),
        (GOOD + 'heads = [{ name = "lr", c = 2 }]', [], "unknown parameter of lr 'c'"),
        (GOOD + 'heads = [{ name = "lr", C = -1 }]', [], "C of LogisticRegression must be a number above 0"),
        (GOOD + 'overrides = [{ head = "nb", backbone = "pixel", alpha = 2 }]', [], "did you mean pixels"),
        (GOOD + 'name = "../up"', [], "names a folder"),
        (GOOD + f"seeds = 10000\nsizes = {list(range(20, 120))}", [], "the limit is 1,000,000"),
        ('datasets = [{ name = "digits", size = [20] }]', [], "unknown key 'size'; did you mean sizes"),
        ('datasets = "digits"', [], "datasets: should be a list"),
        (
            'datasets = ["digits"]\nbackbones = [{ name = "resnet", checkpoint = "gone.pt" }]',
            [],
            "gone.pt does not exist",
        ),
        (GOOD + "sizes = " + "[" * 5000 + "]" * 5000, [], "nested too deeply"),
        (GOOD + "sizes = " + "[" * 50 + "]" * 50, [], "limit of 20 levels"),
        (GOOD + "seeds = " + "9" * 5000, [], "not valid TOML"),
        (GOOD + "seeds = 0x" + "f" * 5000, [], "limit of 64 bits"),
        (GOOD + "k" * 60_000 + " = 1", [], "limit of 4,096 characters"),
        (GOOD + "k." * 30_000 + "k = 1", [], "limit of 1,000 dots"),
        (GOOD + 'name = "a\\u0000b"', [], "control character"),
        (GOOD + 'name = "' + "\u6f22" * 100 + '"', [], "255 bytes"),
        ('datasets = ["C:\\new\\train"]', [], "single quotes"),
        (GOOD, ["--set", "seeds=" + "[" * 5000], "limit of 4,096 characters"),
        (GOOD, ["--set", "group_pattern=((a{999}){999}){999}"], "repeats multiply"),
        (GOOD, ["--set", "group_pattern=("], "cannot be used"),
        (GOOD, ["--set", "group_column=patient"], "group_column does not apply"),
        (GOOD + "bounds = true\nshots = [2]", [], "need uniform sampling"),
        ("", [], "there is no dataset"),
        (GOOD, ["--dataset", "cifar-10"], "did you mean cifar10"),
        (GOOD, ["--dataset", "./nowhere"], "nowhere does not exist"),
        (GOOD, ["--dataset", "parqet:data"], "did you mean parquet:data"),
        (GOOD, ["--backbone", "resent"], "did you mean resnet"),
        (GOOD, ["--backbone", "timm:resnet18.a1_in1"], "did you mean timm:resnet18.a1_in1k"),
        (GOOD, ["--dataset", "~nobody-at-all/x"], "does not exist"),
        (GOOD, ["--set", "seeds"], "KEY=VALUE"),
        (GOOD, ["--out", "study.toml/out"], "is a file"),
        (GOOD, ["--cache", "ftp://127.0.0.1/x"], "a folder or an s3:// URI"),
        (GOOD, ["--tracking-uri", "htp://me:[hunter2]@127.0.0.1"], "htp:"),
        (GOOD, ["--datset", "digits"], "--datset"),
    ],
    ids=lambda value: value[-30:] if isinstance(value, str) else "",
)
def test_bad_input_gets_one_line_before_any_work(text, arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "study.toml").write_text(text)
    assert main(["run", "study.toml", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert "hunter2" not in line
    assert [path.name for path in tmp_path.iterdir()] == ["study.toml"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "dmeo"], "did you mean demo"),
        (["report", "."], "has no study.json"),
        (["ui", "."], "has no study.json"),
    ],
)
def test_a_bad_study_or_folder_name(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(arguments) == 2
    assert message in capsys.readouterr().err


def test_paths_are_relative_to_where_they_were_written(tmp_path, monkeypatch):
    digit_folder(tmp_path / "project" / "photos", stop=2)
    digit_folder(tmp_path / "others", stop=2)
    (tmp_path / "project" / "birds.toml").write_text('\ufeffdatasets = ["folder:photos"]\r\nsizes = [4]\r\n')
    monkeypatch.chdir(tmp_path)
    study = load_study("project/birds.toml", ["folder:photos", "others"], [], ["shots=1,2", "heads=nb"])
    assert [spec.name for spec in study.datasets] == [f"folder:{tmp_path}/project/photos", f"folder:{tmp_path}/others"]
    assert (study.name, study.sizes, study.shots, len(study.heads)) == ("birds", None, (1, 2), 1)


def test_the_paper_preset_is_the_papers_protocol():
    study = load_study("paper")
    lr = study.heads[1]
    strengths = {
        dataset: [study.make_head(lr, backbone=spec.label, datasets=(dataset,)).C for spec in study.backbones]
        for dataset in ("cifar10", "cifar100")
    }
    assert strengths == {"cifar10": [0.1, 0.2, 0.1, 1, 1, 5, 20], "cifar100": [0.1, 0.2, 0.2, 1, 1, 5, 20]}
    assert [len(profile.sizes) for profile in study.profiles] == [12, 8]
    assert (study.sampling, study.preprocessing, study.make_head(study.heads[0]).variance_floor) == (
        "uniform",
        "paper",
        1e-9,
    )


def test_a_copy_of_the_paper_gives_other_data_the_nearer_cifars_settings_cut_to_size(tmp_path):
    copy = shutil.copy(PRESETS / "paper.toml", tmp_path)
    np.savez(tmp_path / "many.npz", X=np.random.default_rng(0).normal(size=(1500, 2)), y=np.arange(1500) % 60)
    plan = plan_of(
        study=copy, out=tmp_path / "out", datasets=["digits", f"features:{tmp_path}/many.npz"], backbones=["clip"]
    )
    few, many = plan.datasets.values()
    assert (few.profile, few.design.sizes) == ("cifar10", [20, 50, 100, 200, 500, 1000, 1438])
    assert (many.profile, many.design.sizes) == ("cifar100", [300, 500, 1000, 1200])
    assert {features.label: features.heads["lr"].C for features, _ in plan.agendas} == {"clip": 0.1, "none": 1}


def test_a_datasets_keys_may_be_given_for_all_and_the_command_line_wins(tmp_path):
    for name in "ab":
        digit_folder(tmp_path / name, stop=1)
    path = tmp_path / "study.toml"
    path.write_text('bands = [1]\ndatasets = ["a", { name = "b", bands = [2] }]')
    assert [spec.bands for spec in load_study(path).datasets] == [(1,), (2,)]
    changed = load_study(path, settings=["bands=3,2,1", "ignore_labels=Not sure,007", "group_pattern=^(a){1,2}"])
    found = {(spec.bands, spec.ignore_labels, spec.group_pattern) for spec in changed.datasets}
    assert found == {((3, 2, 1), ("Not sure", "007"), "^(a){1,2}")}


def test_a_group_pattern_that_backtracks_for_ever_is_cut_short(tmp_path):
    for label in "ab":
        write(tmp_path / "d" / label / f"{'a' * 60}.jpg", label.encode())
    with pytest.raises(InputError, match=r"takes too long|does not match"):
        plan_of(out=tmp_path / "out", datasets=[tmp_path / "d"], settings=[r"group_pattern=^(\w|a|aa)+\1\.png$"])
