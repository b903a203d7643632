"""What the labelling page keeps and estimates, without the page."""

import io
import shlex
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tifffile
from photos import NAMES, labels_in, read_rows, truth, write_digits, write_rows
from PIL import Image
from support import wait_for

import libnbl
from libnbl.annotation.session import Answer
from libnbl.api import labelling_session
from libnbl.config.loading import load_study
from libnbl.datasets import open_dataset
from libnbl.errors import InputError

NOTHING, SKIPPED = Answer("", ""), Answer("", "skipped")


@pytest.fixture(autouse=True)
def _no_waiting_for_spreadsheets(monkeypatch):
    monkeypatch.setattr("libnbl.annotation.label_file._SECONDS_TO_SETTLE", 0)


@pytest.fixture
def photos(tmp_path):
    return write_digits(tmp_path / "photos", 70)


def sitting(photos, classes=NAMES[:3], **options):
    return labelling_session(photos, backbone="pixels", classes=classes, **options)


def batch_of(session):
    return wait_for(session.batch, "a batch", seconds=60)


def label(session, questions, name=truth):
    return session.save([(each.row, each.answer, Answer(name(each.name), "labelled")) for each in questions])


def test_a_batch_stays_until_it_is_answered_and_a_guess_is_never_stored(photos):
    table = photos / "labels.csv"
    with sitting(photos) as session:
        first = batch_of(session)
        label(session, first[1:])
        assert batch_of(session)[0].row == first[0].row
        session.save([(first[0].row, NOTHING, SKIPPED)])
        second = batch_of(session)
        assert sum(each.guess == truth(each.name) for each in second) >= 20
    assert labels_in(table) == {each.name: truth(each.name) for each in first[1:]}
    with sitting(photos, classes=()) as session:
        assert batch_of(session) == second
        label(session, second)
        last = batch_of(session)
        assert len(last) == 70 - 48
        status = session.status()
    assert (status.labelled, status.skipped, [name for name, _ in status.classes]) == (47, 1, NAMES[:3])
    assert set(open_dataset(f"folder:{photos}").rows["label"].to_pylist()) == {None, *NAMES[:3]}


def test_two_sittings_at_once_lose_nothing_and_replace_nothing(photos):
    with sitting(photos) as one, sitting(photos) as other:
        questions = batch_of(one)
        assert [each.row for each in batch_of(other)] == [each.row for each in questions]
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(lambda each: label((one, other)[each.row % 2], [each]), questions))
        assert label(other, questions, lambda _: "one") == [each.row for each in questions if truth(each.name) != "one"]
    assert labels_in(photos / "labels.csv") == {each.name: truth(each.name) for each in questions}


@pytest.mark.parametrize("while_running", [True, False])
def test_a_stale_copy_is_merged_with_the_newer_labels(photos, while_running):
    table = photos / "labels.csv"

    def save_stale_copy():
        rows = [{"note": f"mine {number}", **row} for number, row in enumerate(stale)]
        rows[0]["label"], rows[1]["label"], rows[10]["label"] = "corrected", "", "typed"
        write_rows(table, rows[:2:-1] + rows[:2], "utf-8-sig", delimiter=";")  # The third row is deleted.

    with sitting(photos) as session:
        first = batch_of(session)
        label(session, first[:5])
        stale = read_rows(table)
        label(session, first[5:])
        label(session, second := batch_of(session)[:3])
        if while_running:
            save_stale_copy()
            assert session.status().restored == 18 + 3
    if not while_running:
        save_stale_copy()
        sitting(photos)
    expected = {each.name: truth(each.name) for each in first[3:] + second}
    assert labels_in(table, ";") == expected | {first[0].name: "corrected", first[10].name: "typed"}
    assert sum(row["note"].startswith("mine") for row in read_rows(table, ";")) == 23


def test_a_row_that_a_stale_copy_lacks_is_still_marked_as_the_models_pick(photos):
    table = photos / "labels.csv"
    with sitting(photos) as session:
        label(session, batch_of(session))
        stale, second = table.read_bytes(), batch_of(session)
        picked = {row["path"]: row["picked"] for row in read_rows(table)}
        table.write_bytes(stale)
        label(session, second)
    assert {row["path"]: row["picked"] for row in read_rows(table)} == picked


def test_a_label_that_is_cleared_on_purpose_stays_cleared_and_a_deleted_table_starts_afresh(photos):
    table = photos / "labels.csv"
    with sitting(photos) as session:
        label(session, batch_of(session)[:1])
        write_rows(table, [row | {"label": ""} for row in read_rows(table)])
        assert session.status().labelled == 0
        label(session, batch_of(session))
    table.unlink()
    assert sitting(photos).status().labelled == 0


def test_a_table_in_another_encoding_is_not_written_to_until_it_is_saved_again(photos):
    table = photos / "labels.csv"
    with sitting(photos) as session:
        questions = batch_of(session)
        label(session, questions[:2])
        rows = [row | {"note": "café"} for row in read_rows(table)]
        write_rows(table, rows, "cp1252")
        saved = table.read_bytes()
        with pytest.raises(InputError, match="CSV UTF-8"):
            label(session, questions[2:4])
        assert table.read_bytes() == saved
        write_rows(table, rows)
        label(session, questions[2:4])
    assert len(labels_in(table)) == 4


def test_the_users_own_table_is_continued(photos, tmp_path):
    table = tmp_path / "mine.csv"
    table.write_text("My digits\nImage,Label,split\n0-zero,zero,train\n1-one,one,train\n2-two,,\n")
    with sitting(table, classes=["Zero", "two"]) as session:
        assert [name for name, _ in session.status().classes] == ["zero", "two", "one"]
        label(session, batch_of(session))
    assert table.read_text().startswith("My digits\nImage,Label,split,picked,nbl_status\n0-zero,zero,train,,\n")
    rows = open_dataset(f"table:{table}").rows.to_pylist()
    assert sum(row["label"] == truth(row["name"]) for row in rows) == 26


def test_class_names_come_back_as_typed_or_are_refused(photos):
    names = ["=1+1", "<script>x</script>", "007", "a/b", "é, ü"]
    with sitting(photos, classes=names) as session:
        label(session, batch_of(session), lambda name: names[int(name.partition("-")[0]) % 5])
        for name in ("unlabeled", "É, Ü", "a\tb"):
            with pytest.raises(InputError, match="class"):
                session.add_class(name)
    assert {"'=1+1", "'007"} <= set(labels_in(photos / "labels.csv").values())
    assert set(open_dataset(f"folder:{photos}").rows["label"].drop_null().to_pylist()) == set(names)


def test_pictures_come_from_libnbls_decoder_and_only_from_unchanged_files(tmp_path):
    for number in range(3):
        tifffile.imwrite(tmp_path / f"{number}.tif", np.tile(np.arange(64, dtype=np.uint16) * 60 + number, (64, 1)))
    session = sitting(tmp_path)
    pixels = np.asarray(Image.open(io.BytesIO(session.picture(0, 32))))
    assert pixels.shape == (32, 32, 3)
    assert pixels[0, 0, 0] < 20 < 100 < pixels[0, 16, 0] < 160 < pixels[0, -1, 0]
    (tmp_path / "0.tif").write_bytes((tmp_path / "1.tif").read_bytes())
    assert session.picture(0, 32) is None


def test_a_cache_of_one_subfolder_does_not_bias_the_first_picks(tmp_path, monkeypatch):
    monkeypatch.setattr("libnbl.annotation.features.FIRST_IMAGES", 60)
    photos = write_digits(tmp_path / "photos", 300, place=lambda _, name: f"day {NAMES.index(name)}")
    libnbl.suggest(photos / "day 0", backbone="pixels", progress=False)
    extractor = sitting(photos).extractor
    assert extractor.left == 300 - len(list((photos / "day 0").iterdir()))
    assert extractor.sample(least=60) is None
    shards = extractor.extract(first=[])
    while not (sample := extractor.sample(least=60)):
        next(shards)
    assert extractor.left > 100
    names = [truth(name) for name in extractor.collection.data.rows["name"].take(sample.rows).to_pylist()]
    assert all(0.2 < names.count(name) / len(names) < 0.5 for name in NAMES[:3])


def test_the_estimate_rests_on_the_random_rows_and_suspects_come_back_once(tmp_path):
    photos = write_digits(tmp_path / "photos", 200)
    paths = sorted(file.name for file in photos.iterdir())[:150]
    rows = [
        {"path": path, "label": truth(path), "picked": "random" if n % 3 else "model"} for n, path in enumerate(paths)
    ]
    wrong = {row["path"] for row in rows[:18:3]}
    for row in rows[:18:3]:
        row["label"] = NAMES[(NAMES.index(row["label"]) + 1) % 3]
    write_rows(photos / "labels.csv", rows)
    with sitting(photos) as session:
        batch_of(session)
        standing = wait_for(lambda: session.standing.error and session.standing, "the estimate", seconds=120)
        # Were the six wrong labels scored, the error would be at least 4 %.
        assert standing.scored == 100
        assert standing.error.low <= standing.error.value <= 0.02 < standing.error.high
        assert standing.is_helping is False
        suspects = [each for each in batch_of(session) if each.is_suspect]
        assert len(suspects) == 4
        assert all(each.name in wrong and each.guess == truth(each.name) for each in suspects)
        session.save([(each.row, each.answer, Answer(each.answer.label, "checked")) for each in suspects])
        assert not {each.row for each in suspects} & {each.row for each in batch_of(session)}


@pytest.mark.slow
def test_class_names_give_guesses_before_any_label(tmp_path):
    colours, random = {"red": (200, 20, 20), "green": (20, 160, 20), "blue": (20, 20, 200)}, np.random.default_rng(0)
    for number, (name, colour) in enumerate(list(colours.items()) * 3):
        pixels = np.clip(colour + random.normal(0, 12, (64, 64, 3)), 0, 255).astype(np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"{number}-{name}.png")
    backbone = "open_clip:hf-hub:timm/vit_base_patch32_clip_224.openai"
    keys = {"precision": "float32", "class_names": {"red": "red wall", "green": "green wall"}}
    with labelling_session(tmp_path, backbone=backbone, set=keys) as session:
        assert {each.guess for each in batch_of(session)} == {"red", "green"}
        session.add_class("blue")
        wait_for(lambda: "blue" in session.extractor.names, "the new name")
    with labelling_session(tmp_path, backbone=backbone, set=keys) as session:
        assert [each.guess for each in batch_of(session)] == [truth(each.name) for each in batch_of(session)]
    assert not labels_in(tmp_path / "labels.csv")
    settings = [word for word in shlex.split(session.collection.run_command) if "=" in word]
    assert load_study(None, [tmp_path], settings=settings).datasets[0].class_names == keys["class_names"]


def test_a_folder_that_is_moved_during_a_sitting_is_not_made_again(photos):
    with sitting(photos) as session:
        batch = batch_of(session)
        moved = photos.rename(photos.with_name("moved"))
        with pytest.raises(InputError, match="is gone; move it back"):
            label(session, batch[:2])
        assert not photos.exists()
        moved.rename(photos)
        label(session, batch[:2])
    assert len(labels_in(photos / "labels.csv")) == 2


def test_the_page_states_no_error_once_many_random_picks_were_skipped(photos):
    rows = [
        {"path": file.name, "label": truth(file) * (n < 30), "picked": "random", "nbl_status": "skipped" * (n >= 30)}
        for n, file in enumerate(sorted(photos.iterdir())[:45])
    ]
    write_rows(photos / "labels.csv", rows)
    with sitting(photos) as session:
        batch_of(session)
        assert "15 of the 45 random picks" in wait_for(lambda: session.standing.withheld, "the cause", seconds=60)
