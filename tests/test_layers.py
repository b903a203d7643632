"""Several layers and poolings from one pass."""

import numpy as np
import pytest
import timm
import torch
from pydantic import ValidationError
from test_backbones import backbone, features, normalised, pixels_for, saved
from torch.utils.flop_counter import FlopCounterMode

from libnbl.backbones import BackboneSpec, resolve_backbone
from libnbl.errors import InputError


@pytest.fixture
def vit(tmp_path):
    model = saved("test_vit", tmp_path / "vit.pt").requires_grad_(False)
    return model, lambda **settings: BackboneSpec(name="timm:test_vit", checkpoint=tmp_path / "vit.pt", **settings)


def split(chosen):
    encoder = chosen.load()
    matrix = encoder(pixels_for(chosen), "float32")
    assert matrix.shape[1] == sum(encoder.widths)
    return dict(zip(chosen.outputs, np.hsplit(matrix, np.cumsum(encoder.widths)[:-1]), strict=True))


def test_a_transformers_layers_are_its_normalised_blocks(vit):
    model, spec = vit
    chosen = resolve_backbone(spec(layers=[-1, 2, [-1, -4]], pooling=["token", "token+avg"]), "native")
    blocks = []
    for block in model.blocks:
        block.register_forward_hook(lambda _, __, tokens: blocks.append(model.norm(tokens)))
    model(normalised(chosen))
    token, both = [each[:, 0] for each in blocks], [torch.cat([each[:, 0], each[:, 1:].mean(1)], 1) for each in blocks]
    expected = {
        "layer -1 token": token[-1],
        "layer -1 token+avg": both[-1],
        "layer 2 token": token[2],
        "layer 2 token+avg": both[2],
        "layers -1,-4 token": torch.cat([token[-1], token[-4]], 1),
        "layers -1,-4 token+avg": torch.cat([both[-1], both[-4]], 1),
    }
    found = split(chosen)
    assert list(found) == list(expected)
    for name in expected:
        np.testing.assert_allclose(found[name], expected[name], atol=1e-4)


def test_a_cnns_layers_are_its_stages(resnet18):
    chosen = backbone(resnet18, layers=[0, 1, -2, -1], input_size=64)
    with torch.no_grad():
        stages = timm.create_model("resnet18.a1_in1k", pretrained=True, features_only=True).eval()(normalised(chosen))
    for found, index in zip(split(chosen).values(), (0, 1, -2, -1), strict=True):
        np.testing.assert_allclose(found, stages[index].mean((2, 3)), atol=1e-3)


@pytest.mark.parametrize(
    "settings",
    [{"layers": [0, -1, [1, 2]]}, {"pooling": ["default", "avg", "max"]}, {"layers": [3], "pooling": ["avg", "token"]}],
    ids=str,
)
def test_an_output_alone_has_the_same_identity_and_features(settings, vit):
    spec = vit[1](**settings)
    together = resolve_backbone(spec, "native")
    for output, found in split(together).items():
        alone = resolve_backbone(BackboneSpec(**spec.only(output).model_dump(mode="json")), "native")
        assert alone.identity() == together.identity(output) != together.identity()
        np.testing.assert_allclose(features(alone), found, atol=1e-4)
    assert len({str(together.identity(output)) for output in together.outputs}) == len(together.outputs)


def test_outputs_share_one_pass_which_stops_at_the_last_layer_needed(vit, tmp_path):
    def operations(spec):
        network = resolve_backbone(spec, "native").network()
        with FlopCounterMode(display=False) as counter:
            network(network.sample)
        return counter.get_total_flops()

    assert operations(vit[1](layers=[-4, -3, -2, -1])) == operations(vit[1]())
    assert operations(vit[1](layers=[0, 1])) < 0.6 * operations(vit[1]())
    code = "from torch import nn\ndef build(): return nn.Sequential(*(nn.Conv2d(3, 3, 1) for _ in range(4)))"
    (tmp_path / "net.py").write_text(code)
    name = f"python:{tmp_path}/net.py:build"
    assert 2 * operations(BackboneSpec(name=name, layers=[0, 1])) == operations(BackboneSpec(name=name))


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"layers": [5]}, "no layer 5; choose from -5 to 4"), ({"pooling": "token+avg"}, "no class token")],
)
def test_a_check_refuses_outputs_that_the_network_lacks(settings, message, resnet18):
    with pytest.raises(InputError, match=message):
        backbone(resnet18, **settings).check()


@pytest.mark.parametrize("settings", [{"layers": [1, [1]]}, {"layers": [[]]}, {"layers": [True]}, {"pooling": []}])
def test_outputs_that_mean_nothing_are_refused(settings):
    with pytest.raises(ValidationError):
        BackboneSpec(name="resnet", **settings)
