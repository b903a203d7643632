"""Class names in a study, with the real CLIP ViT-B/32."""

import numpy as np
import open_clip
import pytest
import torch
from PIL import Image
from support import encoded, write

import libnbl
from libnbl.backbones.providers.open_clip_text import OpenClipText
from libnbl.backbones.text import PROMPTS
from libnbl.errors import InputError

REPOSITORY = "hf-hub:timm/vit_base_patch32_clip_224.openai"
CLIP = f"open_clip:{REPOSITORY}"
COLOURS = {"red_wall": (200, 20, 20), "green_wall": (20, 160, 20), "blue_wall": (20, 20, 200)}


@pytest.fixture(scope="module")
def walls(tmp_path_factory):
    """The same pictures in class folders and in one flat folder, and a cache for all the studies."""
    root, random = tmp_path_factory.mktemp("walls"), np.random.default_rng(0)
    for label, colour in COLOURS.items():
        for number in range(4):
            content = encoded(np.clip(colour + random.normal(0, 12, (64, 64, 3)), 0, 255).astype(np.uint8))
            write(root / "sorted" / label / f"{number}.png", content)
            write(root / "flat" / f"{label}-{number}.png", content)
    return root


def study(walls, folder, **keys):
    keys = {"backbones": [CLIP], "seeds": 1, "precision": "float32", "find_copies": False} | keys
    return libnbl.Study(datasets=[walls / folder], **keys)


@pytest.fixture(scope="module")
def labelled(walls):
    chosen = study(walls, "sorted", heads=["zero-shot", "auto"], sizes=[3], backbones=[CLIP, "pixels"])
    return libnbl.run(chosen, out=walls / "labelled", cache=walls / "cache", progress=False)


@pytest.fixture
def no_text_tower(labelled, monkeypatch):
    def refuse(*_):
        raise InputError("its text tower was called")

    monkeypatch.setattr(OpenClipText, "embed", refuse)


def test_zero_shot_has_open_clips_own_logits(labelled, walls):
    model, _, transform = open_clip.create_model_and_transforms(REPOSITORY)
    prompts = [prompt.format(label.replace("_", " ")) for label in sorted(COLOURS) for prompt in PROMPTS]
    with torch.no_grad():
        image = model.eval().encode_image(
            transform(Image.open(walls / "flat" / "red_wall-0.png"))[None], normalize=True
        )
        texts = model.encode_text(open_clip.tokenize(prompts), normalize=True).reshape(3, len(PROMPTS), -1).mean(dim=1)
        expected = model.logit_scale.exp() * image @ torch.nn.functional.normalize(texts).T
    rows = labelled.features(backbone=CLIP).to_pylist()
    features = np.array([row["features"] for row in rows if row["path"].endswith("red_wall/0.png")])
    scorer = labelled.probe(backbone=CLIP, head="zero-shot").head.scorer
    np.testing.assert_allclose(scorer.scores(features), expected, atol=0.02)


def test_only_the_backbone_with_a_text_tower_reads_the_names(labelled):
    assert not labelled.problems
    heads = {each.backbone: [head["class"] for head in each.heads.values()] for each in labelled.record.feature_sets}
    assert heads == {CLIP: ["ZeroShot", "NamedAuto"], "pixels": ["Auto"]}


def test_other_names_give_other_fits(labelled, walls):
    def fits_left(**keys):
        chosen = study(walls, "sorted", heads=["zero-shot", "auto"], sizes=[3], **keys)
        return libnbl.plan(chosen, out=walls / "labelled", cache=walls / "cache").table["fits_left"][0].as_py()

    assert fits_left(class_names={"red_wall": "red wall"}) == 0
    assert fits_left(class_names={"red_wall": "blue wall", "blue_wall": "red wall"}) == 2


@pytest.mark.usefixtures("no_text_tower")
def test_an_unlabelled_folder_gives_a_saved_head_and_no_error(walls):
    chosen = study(walls, "flat", class_names=", ".join(COLOURS), backbones=["pixels", CLIP])
    libnbl.run(chosen, out=walls / "unlabelled", cache=walls / "cache", progress=False)
    results, files = libnbl.load(walls / "unlabelled"), sorted((walls / "flat").iterdir())
    (advice,) = results.advice.datasets
    assert (advice.backbone, advice.head, advice.m, advice.value, results.problems) == (CLIP, "auto", 0, None, [])
    assert advice.withheld.startswith("no image has a label")
    assert "Its error is withheld" in (walls / "unlabelled" / "report.html").read_text()
    assert results.probe().predict(files)["label"].to_pylist() == [file.stem[:-2] for file in files]


@pytest.mark.usefixtures("no_text_tower")
def test_auto_does_without_a_text_tower_that_fails(walls):
    plan = libnbl.plan(study(walls, "sorted", heads=["auto"]), out=walls / "new")
    assert type(plan.agendas[0][0].heads["auto"]) is libnbl.Auto
    with pytest.raises(InputError, match=r"zero-shot needs .* because its text tower was called"):
        libnbl.plan(study(walls, "sorted", heads=["zero-shot"]), out=walls / "new")


@pytest.mark.parametrize(
    ("folder", "keys", "message"),
    [
        ("sorted", {"heads": ["nb", "zero-shot"]}, "the head zero-shot needs images and a backbone with a text tower"),
        ("flat", {"class_names": ["a", "b"]}, "a dataset with no labels needs images and a backbone with a text"),
        ("sorted", {"class_names": ["a", "b"]}, "class_names has none of the labels"),
        ("flat", {"class_names": ["a"]}, "class_names for two or more"),
    ],
)
def test_refusals(walls, folder, keys, message):
    with pytest.raises(InputError, match=message):
        libnbl.plan(study(walls, folder, backbones=["pixels"], **keys), out=walls / "new")
