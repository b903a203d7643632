"""The loop of `nbl suggest`, a spreadsheet and `nbl run`."""

import io
import shlex
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from photos import NAMES, QUICK, fill_in, labels_in, read_rows, truth, write_digits, write_rows
from PIL import Image
from sklearn.datasets import load_digits

import libnbl
from libnbl.cli import main
from libnbl.datasets import full_name, open_dataset
from libnbl.datasets.options import ReadOptions
from libnbl.errors import InputError


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("libnbl.annotation.label_file._SECONDS_TO_SETTLE", 0)


@pytest.fixture
def photos():
    return write_digits(Path("photos"), 90)


def suggest(dataset, output, count=12, **options):
    return libnbl.suggest(dataset, output, backbone="pixels", count=count, progress=False, **options)


def labelled(dataset, **keys):
    rows = open_dataset(full_name(str(dataset), Path.cwd()), ReadOptions(**keys)).rows.to_pylist()
    return {row["name"]: (row["label"], row["picked"]) for row in rows if row["label"]}


def command_of(capsys, *arguments):
    assert main(["suggest", "--backbone", "pixels", *map(str, arguments)]) == 0
    return shlex.split(capsys.readouterr().out.rpartition("nbl run")[2])


@pytest.mark.parametrize("output", ["next.csv", "photos/next.csv", "else/where/next.csv"])
def test_the_loop_ends_in_a_study_that_extracts_nothing_again(photos, output, capsys):
    table = Path(output)
    first = suggest(photos, table, 40)
    rows = read_rows(table)
    assert rows == [row | {"label": ""} for row in first.to_pylist()]
    assert [row["picked"] for row in rows].count("random") == 10
    assert all((table.parent / row["path"]).is_file() for row in rows)

    filled = fill_in(table, 35)
    assert command_of(capsys, "--dataset", photos, "--output", table, "--count", 8)[:2] == ["--dataset", output]
    rows = read_rows(table)
    assert rows[:40] == filled
    assert len({row["path"] for row in rows}) == len(rows) == 48

    plan = libnbl.plan(dataset=table, backbone="pixels", set=QUICK)
    assert plan.table["images_left"].to_pylist() == [0]
    assert not Path("runs").exists()


def test_a_run_copies_the_features_to_its_own_cache(photos, monkeypatch):
    suggest(photos, "photos/next.csv", 30)
    fill_in(Path("photos/next.csv"))
    monkeypatch.setattr("libnbl.engine.extraction.extract", None)
    results = libnbl.run(dataset=photos, backbone="pixels", set=QUICK, progress=False)
    monkeypatch.setenv("NBL_DOWNLOADS", "elsewhere")
    assert len(results.features()) == 90


def test_the_same_command_gives_the_same_file(photos):
    suggest(photos, "next.csv")
    first = Path("next.csv").read_bytes()
    suggest(photos, "next.csv")
    assert Path("next.csv").read_bytes() == first
    unsaved = libnbl.suggest(photos, backbone="pixels", count=12, progress=False)["path"].to_pylist()
    assert unsaved == [str(Path(row["path"]).absolute()) for row in read_rows(Path("next.csv"))]


def test_a_table_is_a_dataset_too_until_nothing_is_left(photos):
    suggest(photos, table := Path("next.csv"))
    fill_in(table, 6)
    other = suggest(table, "other.csv", 60)["path"].to_pylist()
    assert not set(other) & {row["path"] for row in read_rows(table)}
    assert len(suggest(table, table, 500)) == 90 - 12
    assert len(suggest(table, table)) == 0
    assert len(labels_in(table)) == 6


def test_batches_in_the_folder_add_up(photos):
    for name in "abc":
        suggest(photos, photos / f"{name}.csv")
        fill_in(photos / f"{name}.csv", 10)
    assert len({row["path"] for name in "abc" for row in read_rows(photos / f"{name}.csv")}) == 36
    assert len(labelled(photos)) == 30


@pytest.mark.parametrize("output", ["next.csv", "photos/next.csv"])
def test_new_labels_join_those_of_class_folders(output, capsys):
    write_digits(Path("photos"), 60, place=lambda number, name: name if number < 9 else "unlabeled")
    command = command_of(capsys, "--dataset", "photos", "--output", output, "--count", 8)
    rows = fill_in(Path(output))
    assert all("unlabeled/" in row["path"] for row in rows)
    settings = [word for word in command if "=" in word]
    found = libnbl.plan(dataset=command[1], backbone="pixels", set=settings).datasets["photos"].source.rows.to_pylist()
    assert sum(row["label"] == truth(row["name"]) for row in found) == 9 + 8
    assert sum(row["picked"] == "model" for row in found) == 6


def test_subfolders_that_are_no_classes():
    photos = write_digits(Path("photos"), 40, place=lambda number, _: f"day {number % 2}")
    with pytest.raises(InputError, match=r"has a label already.*--classes"):
        suggest(photos, photos / "labels.csv")
    suggest(photos, photos / "labels.csv", classes=NAMES[:3])
    fill_in(photos / "labels.csv")
    assert len(suggest(photos, photos / "labels.csv")) == 12
    assert sorted({label for label, _ in labelled(photos).values()}) == sorted(NAMES[:3])


def test_a_stray_table_is_passed_over_but_a_damaged_label_table_is_not(photos):
    (photos / "costs.csv").write_text("month,amount\nMay,3\n")
    assert len(suggest(photos, "next.csv")) == 12
    (photos / "costs.csv").write_bytes(b"image,class\n0-zero.png,z\xe9ro\n")
    with pytest.raises(InputError, match="not UTF-8"):
        suggest(photos, "next.csv")


@pytest.mark.parametrize("kind", ["features", "parquet"])
def test_rows_that_are_no_files(kind):
    X, y = load_digits(n_class=3, return_X_y=True)
    given = [NAMES[code] if row < 6 else None for row, code in enumerate(y[:60])]
    if kind == "features":
        pq.write_table(pa.table({"features": X[:60].tolist(), "label": given}), "a.parquet")
    else:
        files = [io.BytesIO() for _ in given]
        for file, pixels in zip(files, X, strict=False):
            Image.fromarray((pixels.reshape(8, 8) * 15).astype(np.uint8)).save(file, "PNG")
        pq.write_table(pa.table({"image": [file.getvalue() for file in files], "label": given}), "a.parquet")
    for _ in range(2):
        suggest(f"{kind}:a.parquet", "next.csv")
        fill_in(Path("next.csv"), label=lambda path: NAMES[y[int(path.partition(":")[2])]])
    found = labelled(f"{kind}:a.parquet", extra_labels="next.csv")
    assert len(found) == 6 + 24
    assert all(label == NAMES[y[int(name.partition(":")[2])]] for name, (label, _) in found.items())


def test_odd_files(capsys):
    photos = write_digits(Path("photos"), 8)
    names = ["=1+1.png", "-x.png", "@a, b;c.png", " é.png", "'q\".png"]
    for file, name in zip(sorted(photos.iterdir()), names, strict=False):
        file.rename(photos / name)
    (photos / "copy.png").write_bytes((photos / "=1+1.png").read_bytes())
    (photos / "broken.jpg").write_bytes(b"\xff\xd8")
    command_of(capsys, "--dataset", photos, "--output", photos / "next.csv")
    rows = fill_in(photos / "next.csv", label=lambda path: NAMES[len(path) % 2])
    assert len(rows) == 8
    assert all((photos / row["path"]).is_file() and row["path"][0] not in "=+-@ '" for row in rows)
    assert set(names) <= set(labelled(photos))


def test_a_spreadsheets_form_and_the_users_columns_are_kept(photos):
    suggest(photos, table := Path("next.csv"))
    rows = [
        {"Note": "007; é", "Label": row["label"], "picked": row["picked"], "Path": row["path"]}
        for row in fill_in(table)
    ]
    write_rows(table, rows[::-1], "utf-8-sig", delimiter=";")
    before = table.read_bytes()
    suggest(photos, table)
    assert table.read_bytes().startswith(before)
    assert len({row["Path"] for row in read_rows(table, ";")}) == 24


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"month,sales\n1,2\n", "is no table of labels"),
        (b"path,label\nother/1.jpg,cat\n", "is about other data"),
        (b"path,label\nphotos/0-zero.png,z\xe9ro\n", "not UTF-8"),
        (b'path,label\nphotos/0-zero.png,"a\nphotos/1-one.png,b\nphotos/2-two.png,c\n', "quotation mark"),
        (b"path,label,picked\nphotos/0-zero.png,a,me\n", "in the column picked"),
    ],
)
def test_a_file_that_cannot_be_continued_is_left_alone(photos, content, cause):
    Path("next.csv").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        suggest(photos, "next.csv")
    assert Path("next.csv").read_bytes() == content


def test_refusals(photos):
    with pytest.raises(InputError, match="nbl label, or nbl suggest"):
        libnbl.plan(dataset=photos, backbone="pixels")
    with pytest.raises(InputError, match="--count"):
        suggest(photos, "next.csv", 0)
    with pytest.raises(InputError, match=r"\.csv file"):
        suggest(photos, photos / "0-zero.png")
    suggest(photos, "next.csv")
    with pytest.raises(InputError, match="nbl label, or nbl suggest"):
        libnbl.plan(dataset="next.csv", backbone="pixels")


def study_of(table, rows):
    write_rows(table, rows)
    return libnbl.run(dataset=table, backbone="pixels", set=QUICK | {"sizes": [20]}, progress=False)


def test_random_picks_that_were_passed_over_count_against_the_error_and_the_accuracy(photos):
    rows = [{"path": file.name, "label": truth(file), "picked": "random"} for file in sorted(photos.iterdir())]
    empty = [row | {"label": ""} for row in rows]
    not_reached = study_of(table := photos / "labels.csv", rows[:80] + empty[80:])
    before, supported = not_reached.advice.datasets[0], not_reached.probe().head.about["acceptance"]["accuracies"][-1]

    passed = study_of(table, empty[80:] + rows[:80])
    assert passed.advice.datasets[0].value == before.value
    assert passed.advice.datasets[0].high == pytest.approx((10 + 80 * before.high) / 90)
    assert 0 < passed.probe().head.about["acceptance"]["accuracies"][-1] <= supported * 80 / 90 + 1e-9

    skipped = [row | {"nbl_status": "labelled"} for row in rows[:60]] + [
        row | {"nbl_status": "skipped"} for row in empty[60:]
    ]
    many = study_of(table, skipped)
    assert "30 of the 90 random picks were skipped" in many.advice.datasets[0].withheld
    assert many.probe().accepted_share(0.5) == 0


@pytest.mark.parametrize("keys", [{}, {"extra_labels": "photos/labels.csv"}])
def test_rows_that_are_added_to_a_batch_by_hand_are_not_scored(photos, keys):
    suggest(photos, table := photos / "labels.csv")
    rows = fill_in(table)
    added = min({file.name for file in photos.glob("*.png")} - {row["path"] for row in rows})
    write_rows(table, [*rows, own := {"path": added, "label": truth(added), "picked": ""}])
    assert labelled(photos, **keys)[added] == (truth(added), "model")
    write_rows(table, [own, *rows])  # The user's own table, which was continued.
    assert labelled(photos, **keys)[added] == (truth(added), "random")


@pytest.mark.parametrize(
    ("gone", "namesake"), [("{}.png", "more/{}.png"), ("{}.png", "{}.jpg"), ("2023/05/{}.png", "2024/05/{}.png")]
)
def test_a_deleted_images_label_does_not_pass_to_its_namesake(gone, namesake):
    paths = [pattern.format(number) for pattern in (gone, namesake) for number in range(4)]
    for shade, path in enumerate(paths):
        Path("photos", path).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), 20 * shade).save(Path("photos", path))
    given = {paths[0]: "a", paths[1]: "b", paths[6]: "a", paths[7]: "b"}
    write_rows(Path("photos/own.csv"), [{"path": path, "label": label} for path, label in given.items()])
    Path("photos", paths[0]).unlink()
    assert set(labelled("photos/own.csv")) == set(given) - {paths[0]}


def test_a_backup_does_not_undo_a_correction(photos):
    suggest(photos, table := photos / "labels.csv")
    write_rows(photos / "labels_old.csv", rows := fill_in(table))
    assert len(labelled(photos)) == 12
    write_rows(table, [rows[0] | {"label": "other"}, *rows[1:]])
    with pytest.raises(InputError, match=r"is 'other' in .*labels\.csv and .* in labels_old\.csv"):
        labelled(photos)
    assert labelled(photos, extra_labels=str(table))[rows[0]["path"]][0] == "other"
    write_rows(table, [rows[0] | {"label": "other", "nbl_status": "checked"}, *rows[1:]])
    assert labelled(photos)[rows[0]["path"]][0] == "other"


def test_a_subfolder_of_new_photos_is_no_class(photos):
    suggest(photos, table := photos / "labels.csv")
    listed = {row["path"] for row in fill_in(table)}
    (photos / "new").mkdir()
    for file in [file for file in sorted(photos.glob("*.png")) if file.name not in listed][:40]:
        file.rename(photos / "new" / file.name)
    assert set(labelled(photos)) == listed
    (photos / "newer").mkdir()
    min((photos / "new").iterdir()).rename(photos / "newer" / "1.png")
    with pytest.raises(InputError, match="is one of the subfolders new, newer"):
        labelled(photos)
    (photos / "newer" / "1.png").unlink()
    assert any(path.startswith("new/") for path in suggest(photos, table)["path"].to_pylist())


def test_predictions_in_the_folder_are_no_labels(photos):
    rows = [{"path": file.name, "label": "guess", "confidence": 0.5} for file in sorted(photos.iterdir())]
    write_rows(photos / "predicted.csv", rows)
    with pytest.raises(InputError, match=r"no labels but the predictions in predicted\.csv"):
        labelled(photos)
    suggest(photos, table := photos / "labels.csv")
    fill_in(table)
    assert {path: label for path, (label, _) in labelled(photos).items()} == labels_in(table)
    assert len(labelled(photos / "predicted.csv")) == 90


def test_a_table_is_not_continued_on_a_folder_of_another_name(photos, capsys):
    suggest(photos, table := Path("next.csv"))
    rows = fill_in(table)
    photos.rename("pictures")
    with pytest.raises(InputError, match=r"names photos/.* if it is now pictures/"):
        suggest("pictures", table)
    rows = [row | {"path": row["path"].replace("photos", "pictures")} for row in rows]
    write_rows(table, [*rows[1:], rows[0] | {"label": "zer0"}])
    assert main(["suggest", "--backbone", "pixels", "--dataset", "pictures", "--output", "next.csv"]) == 0
    assert "rarest first: 'zer0' 1, " in capsys.readouterr().out
