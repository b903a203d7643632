import base64
import os
import re
import shutil
from dataclasses import replace
from html.parser import HTMLParser
from io import BytesIO

import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from sklearn.metrics import confusion_matrix, precision_score, recall_score
from support import digit_folder, require, run, run_on

import libnbl
from libnbl import papers
from libnbl.api import redraw_report
from libnbl.config.keys import StudyKeys
from libnbl.errors import printable
from libnbl.papers.simulation import Search
from libnbl.report.acceptance import acceptance_section
from libnbl.report.classes import classes_section
from libnbl.report.names import Names
from libnbl.report.page import Report
from libnbl.report.section import Grid, Section
from libnbl.results.folder import OutputFolder

CLASSES = ["<img src=x>", "猫 $x^$", "red\x1b[31m"]
NAMES = ["<script>document.title='ran'</script>", "$x^$ [/b] =1+1", "../a/b"]


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def run_study(root):
    keys = {"heads": ["nb", "lr"], "sizes": [6, 20, 60], "seeds": 2}
    study = libnbl.Study(datasets=[root / "photos"], backbones=[{"name": "pixels", "input_size": 8}], **keys)
    return libnbl.run(study, out=root / "out", progress=False)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """A study of a folder with odd class names, one image in the wrong class, and one saved twice."""
    root = tmp_path_factory.mktemp("report")
    photos = digit_folder(root / "photos", CLASSES, stop=30)
    (photos / CLASSES[0] / "3.png").rename(photos / CLASSES[1] / "stray.png")
    shutil.copy(photos / CLASSES[2] / "5.png", photos / CLASSES[2] / "again.png")
    return run_study(root)


def report_of(results):
    return Report(results, papers.sections(results))


def text_of(results):
    return Page(report_of(results).html({})).text


def with_record(results, *, study=None, **fields):
    """Change fields of the study's record, and of its one dataset's."""
    datasets = {label: data.model_copy(update=fields) for label, data in results.record.datasets.items()}
    study = results.record.study.model_copy(update=study)
    return replace(results, record=results.record.model_copy(update={"datasets": datasets, "study": study}))


def repeated(results, column, names):
    """Give a study the same results for each of these backbones or datasets."""
    tables = {
        name: pa.concat_tables(
            table.set_column(table.column_names.index(column), column, pa.repeat(each, len(table))) for each in names
        )
        for name, table in results.tables.items()
        if column in table.column_names
    }
    record = results.record
    if column == "dataset":
        specs = [record.study.datasets[0].model_copy(update={"label": name}) for name in names]
        changes = {
            "datasets": dict.fromkeys(names, *record.datasets.values()),
            "saved_heads": [head.model_copy(update={"dataset": name}) for name in names for head in record.saved_heads],
            "study": record.study.model_copy(update={"datasets": specs}),
        }
        record = record.model_copy(update=changes)
    return replace(results, record=record, tables=results.tables | tables)


def test_the_page_opens_with_the_answer_and_the_terminal_prints_it(results, capsys):
    page, (advice,) = Page((results.folder / "report.html").read_text()), results.advice.datasets
    opening = page.text.partition("Class by class")[0]
    redraw_report(results)
    printed = capsys.readouterr().out
    for words in (
        f"For photos, use pixels with the head {advice.head}. Expect",
        f"expect an error of {100 * advice.value:.1f} % ({100 * advice.low:.1f} to {100 * advice.high:.1f})",
        f"against {100 * (1 - 31 / 91):.1f} % for always answering the commonest class",
    ):
        assert words in opening
        assert words in printed
    assert all(
        words in opening
        for words in ("is the classifier that learns", "It ranks the choices because", "Number of labels")
    )
    assert "Naive Bayes nears" in page.text
    assert "Naive Bayes nears" not in printed


def test_a_withheld_estimate_and_a_head_that_learnt_nothing_are_said_first(results):
    (answer,) = report_of(with_record(results, withheld="the labels were picked by a model")).answers
    assert "cannot be stated" in answer.headline
    assert "because the labels were picked by a model" in answer.warnings[0]
    assert not re.search("[Ee]xpect|forecast", " ".join(answer.lines))

    table, random = results.tables["correctness"], np.random.default_rng(0)
    guesses = pa.array([np.packbits(random.random(91) < 1 / 3).tobytes() for _ in range(len(table))])
    table = table.set_column(table.column_names.index("correct"), "correct", guesses)
    (answer,) = report_of(replace(results, tables=results.tables | {"correctness": table})).answers
    assert "nothing is shown to beat always giving the same answer" in answer.headline
    assert "do not rely on it" in answer.warnings[0]


@pytest.mark.parametrize("count", [2, 20, 100, 20_000])
def test_recall_and_confusions_are_those_of_scikit_learn(results, count):
    random, classes, (dataset,) = np.random.default_rng(0), [f"c{n}" for n in range(count)], results.record.datasets
    truth = np.concatenate([np.arange(count), random.integers(count, size=2000)])
    guess = np.where(random.random(len(truth)) < 0.7, truth, random.integers(count, size=len(truth)))
    truth, guess = np.array(classes)[truth], np.array(classes)[guess]
    table = pa.table({"dataset": [dataset] * len(truth), "label": truth, "predicted": guess})
    changed = replace(with_record(results, classes=classes), tables=results.tables | {"predictions": table})
    vars(changed)["assessments"] = results.assessments  # The fits are still those of the real classes.
    section = classes_section(changed, Names(changed.record), dataset)

    shown, matrix = [row[0] for row in section.tables[0].rows], section.matrix
    recalls = dict(zip(classes, recall_score(truth, guess, labels=classes, average=None), strict=True))
    assert section.tables[0].bars == [recalls[name] for name in shown] == sorted(recalls.values())[:20]
    precisions = precision_score(truth, guess, labels=shown, average=None, zero_division=np.nan)
    stated = [float(row[2][:-2] or "nan") / 100 for row in section.tables[0].rows]
    assert stated == pytest.approx(precisions, abs=0.0051, nan_ok=True)
    assert len(matrix.classes) == min(count, 20)
    assert np.array_equal(np.array(matrix.counts)[:, :20], confusion_matrix(truth, guess, labels=matrix.classes))
    assert list(map(sum, matrix.counts)) == [np.sum(truth == name) for name in matrix.classes]


def test_each_picture_is_the_file_that_it_is_named_for(results):
    html = (results.folder / "report.html").read_text()
    assert all(link.startswith("data:image/jpeg;base64,") for link in Page(html).links)
    files = {printable(f"{path.parent.name}/{path.name}"): path for path in results.folder.parent.glob("photos/*/*")}
    shown = re.findall(r'base64,([^"]+)"><small>([^<]+)', html)
    assert len(shown) == html.count("<small>") >= 3
    for picture, name in shown:
        pixels = np.asarray(Image.open(BytesIO(base64.b64decode(picture))).convert("L"), int)
        assert np.abs(pixels - Image.open(files[Page(f"{name}<br>").text])).max() < 12
    suspects, _, copies = Page(html).text.partition("Suspect labels")[2].partition("Copies")
    assert re.search(rf"stray.png\s+Labelled {re.escape(CLASSES[1])}\s+Predicted {CLASSES[0]}", suspects)
    assert all(words in copies for words in ("/5.png", "/again.png", "2 copies"))


def test_the_page_is_redrawn_the_same_without_the_images_and_only_changed_figures_are_drawn(results, tmp_path):
    out = shutil.copytree(results.folder, tmp_path / "out")
    folder, photos = OutputFolder(out), results.folder.parent / "photos"
    folder.write_text("figures/curves-gone-012345.png", "an old figure")
    (out / "figures" / "mine.png").touch()
    (out / "report.html").unlink()
    before = {path.name: path.stat().st_mtime_ns for path in out.glob("figures/*") if "gone" not in path.name}
    hidden = photos.rename(tmp_path / "hidden")
    try:
        redraw_report(libnbl.load(out))
    finally:
        hidden.rename(photos)
    assert (out / "report.html").read_bytes() == (results.folder / "report.html").read_bytes()
    assert {path.name: path.stat().st_mtime_ns for path in out.glob("figures/*")} == before

    report_of(with_record(results, withheld="it has no forecast then")).write(OutputFolder(out))
    changed = [path.name for path in out.glob("figures/*") if path.stat().st_mtime_ns != before[path.name]]
    assert sorted(name[:6] + name[-4:] for name in changed) == ["curves.pdf", "curves.png"]


def test_the_papers_section_leads_in_its_own_study_and_is_folded_elsewhere(results):
    heading = "<h2>Naive Bayes against logistic regression"
    assert f"<summary>{heading}" in report_of(results).html({})
    html = report_of(with_record(results, study={"name": "paper"})).html({})
    assert f"<summary>{heading}" not in html
    assert html.index(heading) < html.index("For photos")


def test_a_simulation_that_never_converged_or_failed_still_gets_its_report(results):
    rows = [
        {"classes": 2, "dimension": 9, "head": "lr"},
        {"classes": 3, "dimension": 9, "head": "nb", "failure": "Oops"},
    ]
    table = pa.Table.from_pylist(rows, Search.tables["simulation"])
    text = text_of(replace(results, tables=results.tables | {"simulation": table}))
    assert "lr never comes near" in text
    assert "nb never comes near" not in text
    assert "Failed simulation: 1 of nb: Oops" in text


def test_a_large_study_shares_its_axes_and_stays_under_5_mb(results):
    large = repeated(repeated(results, "backbone", [f"net{n}" for n in range(30)]), "dataset", list("abcd"))
    long = Section("Long", tables=[Grid("", ["words"], [["word " * 2000]] * 2000, 1)])
    report = Report(large, [*papers.sections(large), long])
    html = report.html(dict.fromkeys(report.pictures, "A" * 20_000))
    assert len(html.encode()) < 5_000_000
    assert all(words in html for words in ("For d, use", "<b>net29 on d</b>", "more rows are left out"))
    section = next(section for section in report.sections if section.title == "Every backbone and head on a")
    first, *others = (figure.panels[0] for figure in section.figures[:30])
    assert all((panel.x, panel.y) == (first.x, first.y) for panel in others)


def test_short_names_never_stand_for_two_things(results):
    expected = {
        "timm:vit_small_patch14_dinov2.lvd142m": "DINOv2 ViT-S/14",
        "open_clip:ViT-B-32-quickgelu:openai": "CLIP ViT-B/32",
        "timm:resnet18.a1_in1k": "ResNet-18",
        "timm:resnet50.a1_in1k": "resnet50.a1_in1k",
        "timm:resnet50.tv_in1k": "resnet50.tv_in1k",
        "hf:one/net": "hf:one/net",
        "hf:other/net": "hf:other/net",
        "ours/new": "ours/new",
    }
    specs = [*list(expected)[:-1], {"name": "pixels", "label": "ours/new"}]
    sets = [results.record.feature_sets[0].model_copy(update={"backbone": label}) for label in expected]
    names = Names(results.record.model_copy(update={"study": StudyKeys(backbones=specs), "feature_sets": sets}))
    assert {label: names.backbone(label) for label in expected} == expected


def test_names_stay_text_in_a_real_browser(results, tmp_path):
    require("chromium")
    path = tmp_path / "report.html"
    path.write_text(report_of(with_record(repeated(results, "backbone", NAMES), notes=NAMES)).html({}))
    quiet = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    flags = [f"--{flag}" for flag in quiet.split()] + ["--no-sandbox"] * (os.geteuid() == 0)
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path}/profile", "--dump-dom"]
    page = Page(run(["chromium", *flags, path.as_uri()]))
    assert not {"script", "img"} & page.tags
    assert all(name in page.text for name in [*NAMES, *CLASSES[:2], r"red\x1b[31m", "Backbones, best first"])
    assert "\x1b" not in page.text


def test_the_page_gives_the_share_that_predict_accepts_or_why_there_is_none(results, tmp_path):
    names, (dataset,) = Names(results.record), results.record.datasets
    (table,) = acceptance_section(results, names, dataset).tables
    assert table.rows[0][0] in text_of(results)
    assert table.rows[-1][1] == "none"  # 91 labels cannot show 99 %.
    assert table.bars[0] > 0.5
    for (option, _), share in zip(table.rows, table.bars, strict=True):
        predicted = results.probe().predict(results.features(), accuracy=float(option.split()[1]))
        assert np.mean(predicted["accepted"]) == pytest.approx(share, abs=0.1)

    without_heads = acceptance_section(replace(results, folder=tmp_path), names, dataset)
    assert not without_heads.tables
    assert re.search(r"cannot be said: heads/\S+ is missing", without_heads.sentences[0])

    noise = np.random.default_rng(0).normal(size=(60, 3))
    guessing = run_on(tmp_path / "noise", {"train": {"X": noise, "y": np.arange(60) % 3}})
    assert "will accept none of the rows, because the held-out labels" in text_of(guessing)
