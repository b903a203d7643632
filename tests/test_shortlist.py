import json
import shutil
from collections import Counter

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from sklearn.datasets import load_digits
from support import cache_files, design_of, encoded, write

import libnbl
from libnbl.config.loading import load_study
from libnbl.curves.screening import Sample, sample_order
from libnbl.report.terminal import Display
from libnbl.results.advice import DatasetAdvice
from libnbl.results.record import ExtractionCost

# Digits at 1 or 2 pixels a side can hardly be read, and at 7, 8 or 9 they are about as clear.
BACKBONES = [{"name": "pixels", "input_size": side, "label": f"p{side}"} for side in (1, 2, 7, 8, 9)]
KEYS = {"backbones": BACKBONES, "heads": ["lda"], "seeds": 1, "sizes": [200], "shortlist": 2}


def write_digits(root, count):
    data = load_digits()
    for number, (image, digit) in enumerate(zip(data.images[:count], data.target, strict=False)):
        write(root / str(digit) / f"{number}.png", encoded((15 * image).astype(np.uint8)))
    return root


def run(datasets, out, **keys):
    return libnbl.run(libnbl.Study(datasets=datasets, **KEYS | keys), out=out, progress=False)


def extracted(out):
    """The ids that each backbone has seen, by the side of its pictures, with repeats if any was extracted twice."""
    ids = {}
    for path in cache_files(out, "features"):
        table = pq.read_table(path)
        ids.setdefault(round((table["features"].type.list_size / 3) ** 0.5), []).extend(table["id"].to_pylist())
    return ids


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_digits(tmp_path_factory.mktemp("shortlist") / "photos", 900)


@pytest.fixture(scope="module")
def results(photos):
    return run([photos], photos.parent / "out")


def test_the_losers_see_only_a_sample_of_training_images_and_nothing_is_extracted_twice(results):
    dropped, rows, seen = results.record.dropped_backbones, results.tables["rows"], extracted(results.folder)
    kept = set(results.table["backbone"].to_pylist())
    assert [(each.backbone, each.images, each.is_behind) for each in dropped[:2]] == [
        ("p1", 100, True),
        ("p2", 100, True),
    ]
    assert (dropped[2].images, dropped[2].is_behind) == (200, False)
    assert kept | {dropped[2].backbone} == {"p7", "p8", "p9"}
    train = set(rows.filter(pc.field("role") == "train")["id"].to_pylist())
    assert len(train) < len(rows) == 900  # So few rows would have been cross-validated without a shortlist.
    for each in dropped:
        assert len(ids := seen[int(each.backbone[1:])]) == each.images
        assert set(ids) <= train
    assert [sorted(seen[int(label[1:])]) for label in kept] == [sorted(rows["id"].to_pylist())] * 2


def test_those_kept_have_the_results_of_a_full_study_and_the_report_says_who_went(results, photos, tmp_path):
    shutil.copytree(results.folder / "cache" / "features", tmp_path / "cache" / "features")
    full = run([photos], tmp_path, shortlist=None, evaluation="holdout")
    errors = dict(zip(*full.table.select(["backbone", "error"]).to_pydict().values(), strict=True))
    assert all(row["error"] == errors[row["backbone"]] for row in results.table.to_pylist())
    (assessment,) = full.assessments.values()
    assert assessment.rankings[200][results.advice.datasets[0].backbone, "lda"].is_tied
    worst = results.record.dropped_backbones[0]
    assert worst.low < errors["p1"] - errors[worst.leader] < worst.high
    assert json.loads((results.folder / "study.json").read_text())["dropped_backbones"][0]["margin"] == worst.margin
    page = (results.folder / "report.html").read_text()
    assert "gave the full study to 2 of 5 backbones" in page
    assert f"{100 * worst.margin:.1f} ({100 * worst.low:.1f} to" in page


def test_a_plan_knows_the_choice_and_a_resumed_run_makes_the_same_one(results, photos, tmp_path, capsys):
    study = libnbl.Study(datasets=[photos], **KEYS)
    Display().plan(libnbl.plan(study, out=tmp_path / "new"))
    assert "room for 2 of the 5 backbones" in capsys.readouterr().out
    plan = libnbl.plan(study, out=results.folder)
    Display().plan(plan)
    assert "p1 is dropped after 100 images: it is" in capsys.readouterr().out
    assert (plan.has_work, plan.dropped, len(plan.table)) == (False, results.record.dropped_backbones, 2)

    out = shutil.copytree(results.folder, tmp_path / "cut")
    for path in [*cache_files(out, "fits"), *sorted(cache_files(out, "screening"))[::2]]:
        path.unlink()
    before = cache_files(out, "features")
    assert run([photos], out).record.dropped_backbones == plan.dropped
    assert cache_files(out, "features") == before


def test_each_dataset_has_its_own_shortlist_with_tags_and_unreadable_images_too(photos, tmp_path):
    root = write_digits(tmp_path / "images", 300)
    for path in sorted(root.glob("*/*"))[::20]:
        path.write_bytes(path.read_bytes()[:60] + path.name.encode())
    digits = {path.relative_to(root): int(path.parent.name) for path in root.glob("*/*")}
    lines = [f"{path},{digit % 2},{int(digit > 4)}" for path, digit in digits.items()]
    (tmp_path / "tags.csv").write_text("\n".join(["file,odd,large", *lines]))
    tags = {"name": tmp_path / "tags.csv", "label": "tags", "images": str(root), "label_column": ["odd", "large"]}
    datasets = [{"name": photos, "label": "photos"}, tags]
    keys = {"backbones": BACKBONES[::3], "shortlist": 1, "sizes": [100], "find_copies": False, "skip_unreadable": True}
    found = run(datasets, tmp_path / "out", **keys)
    assert [(each.dataset, each.backbone) for each in found.record.dropped_backbones] == [
        ("photos", "p1"),
        ("tags", "p1"),
    ]
    assert ([each.backbone for each in found.advice.datasets], found.problems) == (["p8", "p8"], [])
    assert not libnbl.plan(libnbl.Study(datasets=datasets, **KEYS | keys), out=tmp_path / "out").has_work


@pytest.mark.parametrize("equal_classes", [False, True])
def test_a_sample_has_rare_classes_and_many_units_and_its_folds_keep_units_whole(equal_classes):
    labels = np.repeat(["common", "usual", "rare"], [900, 97, 3])
    units = np.concatenate([np.zeros(700, int), 1 + np.arange(300) // 2, [500, 501]])
    design = design_of(labels, ["common", "rare"], units)
    rows = np.sort(sample_order(design, equal_classes=equal_classes)[:60])
    counts = Counter(labels[rows])
    assert counts["rare"] >= 2
    assert not equal_classes or abs(counts["common"] - counts["usual"]) <= 1
    assert np.count_nonzero(units[rows] == 0) <= 1

    # The labels are noise, and the features name the unit, so only a unit on both sides could be predicted.
    random, pairs = np.random.default_rng(0), np.arange(200) // 2
    labels = random.integers(2, size=100)[pairs]
    sample = Sample(design_of(labels, [0, 1], np.append(pairs, [100, 101])), np.arange(200), labels.tolist())
    features = random.normal(size=(100, 300)).astype(np.float32)[pairs]
    assert min(each["error"] for each in sample.score(libnbl.ShrinkageLDA(), features)) > 0.3


def test_the_advice_names_the_cheapest_backbone_that_ties(results):
    ((dataset, assessment),), (advice,) = results.assessments.items(), results.advice.datasets
    costs = results.record.costs_on(dataset)
    assert advice.cheapest_backbone == min(costs, key=lambda name: costs[name].seconds_per_image)
    ((other, _),) = assessment.ties

    def cheapest(seconds, device):
        costs = {advice.backbone: (1, "cpu"), other: (seconds, device), "p1": (0.01, "cpu")}
        costs = {name: ExtractionCost(seconds_per_image=cost[0], device=cost[1]) for name, cost in costs.items()}
        return DatasetAdvice.of(dataset, assessment, costs=costs).cheapest_backbone

    assert [cheapest(0.5, "cpu"), cheapest(2, "cpu"), cheapest(0.5, "GPU")] == [other, *[advice.backbone] * 2]


def test_cross_validation_is_refused_only_if_the_shortlist_would_drop_a_backbone(photos):
    with pytest.raises(libnbl.InputError, match="would score the rows that chose the shortlist"):
        libnbl.Study(datasets=[photos], evaluation="cross-validation", **KEYS)
    assert libnbl.Study(datasets=[photos], **KEYS | {"shortlist": 5}).evaluation == "auto"


def test_the_survey_names_weights_that_timm_lists_as_openly_licensed(photos, tmp_path):
    import timm

    plan = libnbl.plan(load_study("survey", [photos]), out=tmp_path)
    assert len(plan.jobs) == 10
    for job in plan.jobs:
        name = job.extraction.backbone.source.repository.removeprefix("timm/")
        name = {"ViT-B-16-SigLIP2": "vit_base_patch16_siglip_224.v2_webli"}.get(name, name)
        assert timm.get_pretrained_cfg(name).license == "apache-2.0"
