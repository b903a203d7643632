"""Each provider against its own library's preprocessing and features."""

import json
import pickle
import shutil
import sys
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import open_clip
import pytest
import timm
import torch
import transformers
from support import run, write
from test_backbones import PICTURES, backbone, features, normalised

from libnbl.backbones import BackboneSpec, backbone_for_saved_head, resolve_backbone
from libnbl.backbones.precision import lowest_cosine
from libnbl.errors import InputError

CLIP = "timm/vit_base_patch32_clip_224.openai"


def assert_matches(chosen, forward, transform):
    """The network is compared tightly on our pixels, and the whole path loosely, since a crop may round otherwise."""
    ours, theirs = features(chosen), torch.stack([transform(picture) for picture in PICTURES])
    assert (normalised(chosen) - theirs).abs().mean() < 0.02
    with torch.no_grad():
        np.testing.assert_allclose(ours, forward(normalised(chosen)).flatten(1), atol=2e-3)
        assert lowest_cosine(ours, forward(theirs).flatten(1).numpy()) > 0.99
    assert {pickle.loads(pickle.dumps(chosen))} == {chosen}


def timms_transform(model):
    return timm.data.create_transform(**timm.data.resolve_model_data_config(model))


def test_resolving_imports_no_torch_where_no_library_is_needed(tmp_path):
    timm.models.save_for_hf(timm.create_model("test_vit"), tmp_path, safe_serialization=True)
    code = f"""
import sys
from libnbl.backbones import *
for name in ("pixels", *PAPER_BACKBONES, "timm:local-dir:{tmp_path}"):
    resolve_backbone(BackboneSpec(name=name), "auto").identity()
print("has torch:", "torch" in sys.modules)"""
    assert "has torch: False" in run([sys.executable, "-c", code])


def test_timm_from_the_hub():
    model = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    assert_matches(backbone("timm:hf-hub:timm/resnet18.a1_in1k").fetched(), model, timms_transform(model))


@pytest.mark.parametrize("safe_serialization", [True, False])
def test_timm_from_a_folder_with_its_arguments(safe_serialization, tmp_path):
    arguments = {"depth": 2, "act_layer": "silu", "img_size": 64}
    trained = timm.create_model("test_vit", num_classes=3, **arguments)
    timm.models.save_for_hf(trained, tmp_path / "net", model_args=arguments, safe_serialization=safe_serialization)
    model = timm.create_model(f"local-dir:{tmp_path / 'net'}", pretrained=True, num_classes=0).eval()
    chosen = resolve_backbone(BackboneSpec(name="timm:local-dir:net").located(tmp_path), "native")
    assert_matches(chosen, model, timms_transform(model))
    assert features(backbone(f"timm:local-dir:{tmp_path / 'net'}", input_size=96)).shape == (6, 64)
    moved = shutil.move(tmp_path / "net", tmp_path / "moved")
    assert (
        backbone(f"timm:local-dir:{moved}").identity()
        == replace(chosen, weights=moved / chosen.weights.name).identity()
    )


def test_timm_arguments_reach_the_network_and_its_identity(resnet18):
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0, output_stride=16).eval()
    chosen = backbone(resnet18, arguments={"output_stride": 16})
    assert_matches(chosen, model, timms_transform(model))
    assert chosen.identity() != backbone(resnet18).identity()
    with pytest.raises(InputError, match=r"does not fit.*size mismatch"):
        backbone(resnet18, arguments={"channels": [32, 128, 256, 512]}).check()
    with pytest.raises(InputError, match="checkpoint_path cannot be set"):
        backbone(resnet18, arguments={"checkpoint_path": "other.pt"})


@pytest.fixture(scope="module")
def clip():
    model, _, transform = open_clip.create_model_and_transforms(f"hf-hub:{CLIP}")
    return model.eval(), transform


def test_open_clip_by_repository_and_by_tag(clip):
    model, transform = clip
    chosen = backbone(f"open_clip:hf-hub:{CLIP}").fetched()
    assert_matches(chosen, model.encode_image, transform)
    by_argument = backbone("open_clip:ViT-B-32-quickgelu", arguments={"pretrained": "openai"})
    assert backbone("open_clip:ViT-B-32:openai").identity() == by_argument.identity() == chosen.identity()


def test_open_clips_layers_at_another_size():
    model = open_clip.create_model(f"hf-hub:{CLIP}", force_image_size=96).eval()
    chosen = backbone(f"open_clip:hf-hub:{CLIP}", input_size=96, layers=[[1, -1]])
    with torch.no_grad():
        expected = model.visual.forward_intermediates(
            normalised(chosen), [1, 11], normalize_intermediates=True, output_extra_tokens=True
        )["image_intermediates_prefix"]
    np.testing.assert_allclose(features(chosen), torch.cat(expected, 2)[:, 0], atol=2e-3)


@pytest.mark.parametrize(
    "tower",
    [
        {"image_size": 64, "layers": [1, 1, 1, 1], "width": 8, "head_width": 8},
        {"image_size": 160, "timm_model_name": "test_vit", "timm_pool": "token", "timm_proj": "linear"},
    ],
    ids=["resnet", "timm"],
)
def test_open_clips_other_towers(tower, tmp_path):
    config = {"embed_dim": 16, "vision_cfg": tower, "text_cfg": {"vocab_size": 9, "width": 8, "heads": 1, "layers": 1}}
    card = {"mean": [0.5] * 3, "std": [0.5] * 3, "resize_mode": "squash"}
    (tmp_path / "open_clip_config.json").write_text(json.dumps({"model_cfg": config, "preprocess_cfg": card}))
    torch.save(open_clip.CLIP(**config).state_dict(), tmp_path / "open_clip_pytorch_model.bin")
    model, _, transform = open_clip.create_model_and_transforms(f"local-dir:{tmp_path}")
    assert_matches(backbone(f"open_clip:local-dir:{tmp_path}"), model.eval().encode_image, transform)
    assert backbone(f"open_clip:local-dir:{tmp_path}", layers=[-1]).load().widths == (256 if "width" in tower else 64,)


def test_a_timm_clip_runs_with_the_activation_that_it_was_trained_with(clip):
    spec = BackboneSpec(name="timm:vit_base_patch32_clip_224.openai")
    chosen, model = resolve_backbone(spec, "native").fetched(), clip[0]
    with torch.no_grad():
        expected, projection = model.encode_image(normalised(chosen)).numpy(), model.visual.proj.detach().numpy()
    for same in (chosen, backbone(f"timm:hf-hub:{CLIP}").fetched()):
        np.testing.assert_allclose(features(same) @ projection, expected, atol=2e-3)

    # Version 0.1.0 built it with GELU, and recorded no arguments.
    released = {key: value for key, value in chosen.identity().items() if key != "arguments"}
    earlier = backbone_for_saved_head(spec, "native", released).network()
    assert {type(block.mlp.act) for block in earlier.layers.model.blocks} == {torch.nn.GELU}
    assert backbone_for_saved_head(spec, "native", chosen.identity()) == chosen


def test_timms_clips_have_the_activation_that_open_clip_lists():
    cards = [open_clip.get_pretrained_cfg(*entry) for entry in open_clip.list_pretrained()]
    listed = {card["hf_hub"].removeprefix("timm/").rstrip("/"): card.get("quick_gelu", False) for card in cards}
    listed["vit_base_patch16_clip_224.dfn2b"] = listed["apple/DFN2B-CLIP-ViT-B-16"]
    shared = [name for name in timm.list_pretrained("vit_*_clip_*") if name in listed]
    assert len(shared) > 15
    assert {name: backbone(f"timm:{name}").quick_gelu for name in shared} == {name: listed[name] for name in shared}


def processor_of(name):
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    return lambda picture: processor(picture, return_tensors="pt")["pixel_values"][0]


@pytest.mark.parametrize("name", ["facebook/dinov2-small", "microsoft/resnet-50"])
def test_transformers_from_the_hub(name):
    chosen, model = backbone(f"hf:{name}").fetched(), transformers.AutoModel.from_pretrained(name)
    assert_matches(chosen, lambda images: model(images).pooler_output, processor_of(name))


TINY = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 32}
TINY_VISION = TINY | {"image_size": 32, "patch_size": 8}


def save_vit(folder, kind=transformers.ViTForImageClassification, **options):
    model = kind(kind.config_class(**TINY_VISION)).eval()
    model.save_pretrained(folder, **options)
    transformers.ViTImageProcessor(size=32).save_pretrained(folder)
    return model


def test_a_classifier_in_several_files_gives_its_class_token_and_no_random_pooler(tmp_path):
    model = save_vit(tmp_path / "net", max_shard_size="20KB").vit
    chosen = resolve_backbone(BackboneSpec(name="hf:net").located(tmp_path), "native")
    assert_matches(chosen, lambda images: model(images).last_hidden_state[:, 0], processor_of(tmp_path / "net"))
    assert features(backbone(f"hf:{tmp_path}/net", input_size=64)).shape == (6, 16)

    layers = backbone(f"hf:{tmp_path}/net", layers=[0, -1], pooling="token+avg")
    with torch.no_grad():
        states = model(normalised(layers), output_hidden_states=True)
        expected = [model.layernorm(states.hidden_states[1]), states.last_hidden_state]
    pooled = [part for tokens in expected for part in (tokens[:, 0], tokens[:, 1:].mean(1))]
    np.testing.assert_allclose(features(layers), torch.cat(pooled, 1), atol=1e-4)

    before = chosen.identity()
    assert len(chosen.files) > 2
    chosen.files[-1].write_bytes(b"other weights")
    assert chosen.identity() != before


def test_transformers_with_a_checkpoint_and_with_weights_that_fall_short(tmp_path):
    save_vit(tmp_path)
    tuned = save_vit(tmp_path / "tuned")
    torch.save({"state_dict": {f"net.{key}": value for key, value in tuned.state_dict().items()}}, tmp_path / "a.ckpt")
    chosen = backbone(f"hf:{tmp_path}", checkpoint=tmp_path / "a.ckpt")
    assert_matches(chosen, lambda images: tuned.vit(images).last_hidden_state[:, 0], processor_of(tmp_path))
    with pytest.raises(InputError, match="they lack"):
        backbone(f"hf:{tmp_path}", arguments={"num_hidden_layers": 4}).check()


def test_transformers_clip_gives_its_projection(tmp_path):
    config = transformers.CLIPConfig(text_config=TINY, vision_config=TINY_VISION, projection_dim=8)
    model = transformers.CLIPModel(config).eval()
    model.save_pretrained(tmp_path)
    transformers.CLIPImageProcessor(size=32, crop_size=32).save_pretrained(tmp_path)
    chosen = backbone(f"hf:{tmp_path}")
    assert_matches(chosen, lambda images: model.get_image_features(images).pooler_output, processor_of(tmp_path))
    assert backbone(f"hf:{tmp_path}", pooling=["default", "avg"]).load().widths == (8, 16)


def test_mae_sees_every_patch(tmp_path):
    save_vit(tmp_path, transformers.ViTMAEModel)
    model = transformers.AutoModel.from_pretrained(tmp_path, mask_ratio=0.0)
    assert_matches(backbone(f"hf:{tmp_path}"), lambda images: model(images)[0][:, 0], processor_of(tmp_path))


def test_a_processor_that_cannot_be_reproduced_is_refused(tmp_path):
    save_vit(tmp_path)
    transformers.LevitImageProcessor().save_pretrained(tmp_path)
    with pytest.raises(InputError, match='set preprocessing = "whole"'):
        backbone(f"hf:{tmp_path}")
    assert backbone(f"hf:{tmp_path}", "whole").preprocessing.size == 224


def test_a_repositorys_code_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    save_vit(folder := tmp_path / "net", transformers.ViTModel, save_original_format=False)
    code = f"""import pathlib, transformers
pathlib.Path("{tmp_path}/ran").touch()
class Config(transformers.ViTConfig):
    model_type = "mine"
class Model(transformers.ViTModel):
    config_class = Config
"""
    (folder / "mine.py").write_text(code)
    own = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config", "AutoModel": "mine.Model"}}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | own))
    with pytest.raises(InputError, match="trust_remote_code = true"):
        backbone(f"hf:{folder}").load()
    spec = BackboneSpec(name=f"hf:{folder}", arguments={"trust_remote_code": True})
    with pytest.raises(InputError, match="--trust-code"):
        backbone_for_saved_head(spec, "native", {})
    assert not (tmp_path / "ran").exists()
    identity = resolve_backbone(spec, "native").identity()
    assert features(backbone_for_saved_head(spec, "native", identity, trust_code=True)).shape == (6, 16)
    assert (tmp_path / "ran").exists()
    (folder / "mine.py").write_text(code + "# edited")
    assert resolve_backbone(spec, "native").identity() != identity


def test_without_transformers_one_line_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert not find_spec("transformers")
    with pytest.raises(InputError, match=r"pip install transformers$"):
        backbone("hf:facebook/dinov2-small")


NETWORK = """
import torch
from torch import nn
from helper_of_net import SLOPE

class Net(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 4, 8, 8), nn.Conv2d(4, width, 2, 2)

    def forward(self, images):
        maps = self.second(nn.functional.leaky_relu(self.first(images.mul_(2)), SLOPE))
        return maps.view(len(maps), -1)

def build(width=5, weights=None):
    net = Net(width)
    if weights:
        net.load_state_dict(torch.load(weights))
    return net

def headless():
    return nn.Sequential(nn.Conv2d(3, 6, 8, 8))

def nothing():
    pass
"""


@pytest.fixture
def net(tmp_path):
    write(tmp_path / "helper_of_net.py", b"SLOPE = 0.1")
    return write(tmp_path / "net.py", NETWORK.encode())


def test_a_users_function(net, tmp_path):
    weights = {"first.weight": (4, 3, 8, 8), "first.bias": (4,), "second.weight": (7, 4, 2, 2), "second.bias": (7,)}
    weights = {key: torch.randn(shape) / 10 for key, shape in weights.items()}
    torch.save(weights, tmp_path / "w.pt")
    spec = BackboneSpec(name="python:net.py:build", checkpoint="w.pt", input_size=32, arguments={"width": 7})
    path, chosen = list(sys.path), resolve_backbone(spec.located(tmp_path), "native")
    first = torch.conv2d(2 * normalised(chosen), weights["first.weight"], weights["first.bias"], 8)
    second = torch.conv2d(
        torch.nn.functional.leaky_relu(first, 0.1), weights["second.weight"], weights["second.bias"], 2
    )
    np.testing.assert_allclose(features(pickle.loads(pickle.dumps(chosen))), second.flatten(1), atol=1e-4)
    layers = resolve_backbone(spec.located(tmp_path).model_copy(update={"layers": (0,)}), "native")
    np.testing.assert_allclose(features(layers), first.mean((2, 3)), atol=1e-4)
    assert features(backbone(f"python:{net}:headless")).shape == (6, 6)
    assert sys.path == path
    assert "helper_of_net" not in sys.modules


def test_a_functions_identity_covers_its_code_arguments_and_the_weights_that_it_loads(net, tmp_path):
    def identity(**arguments):
        return backbone(f"python:{net}:build", arguments=arguments).identity()

    seen, weights = [identity(), identity(width=6)], tmp_path / "w.pt"
    assert identity() == seen[0]
    chosen = backbone(f"python:{net}:build")
    tensors = chosen.network().layers.model.state_dict()
    for shift in (1, 2):
        torch.save({key: value + shift for key, value in tensors.items()}, weights)
        seen.append(identity(weights=str(weights)))
    for file in (net, tmp_path / "helper_of_net.py"):
        file.write_text(file.read_text() + "\n# edited")
        seen.append(identity())
    assert len({json.dumps(each) for each in seen}) == 6
    with pytest.raises(InputError, match="other code or weights than when the study began"):
        chosen.load()


def test_a_functions_identity_covers_modules_and_settings_from_elsewhere(tmp_path):
    (tmp_path / "nets").mkdir()
    (tmp_path / "nets" / "net.py").write_text(
        f"import json, sys\nsys.path.insert(0, '{tmp_path}')\nfrom far_model import Flatten\n"
        f"def build():\n    return Flatten(**json.load(open('{tmp_path}/settings.json')))"
    )
    seen = []
    for comment, end in [("", -1), ("", -1), ("# edited", -1), ("", 3)]:
        (tmp_path / "far_model.py").write_text(f"from torch.nn import Flatten  {comment}")
        (tmp_path / "settings.json").write_text(json.dumps({"end_dim": end}))
        seen.append(json.dumps(backbone(f"python:{tmp_path}/nets/net.py:build").identity()))
    assert seen[0] == seen[1]
    assert len(set(seen)) == 3


def hooked(tmp_path, hook, before=""):
    """Resolve a small network with this expression as a hook. The expression sees `maps`, and `setting()`."""
    code = f"""
import numpy as np, torch, types
from torch import nn
def setting():
    return open("{tmp_path}/setting").read()
def build():
    net = nn.Sequential(nn.Conv2d(3, 4, 8, 8), nn.ReLU())
    {before}
    net[0].register_forward_hook(lambda layer, inputs, maps: {hook})
    return net
"""
    return backbone(f"python:{write(tmp_path / 'hooked.py', code.encode())}:build", input_size=32)


@pytest.mark.parametrize(
    ("before", "hook"),
    [
        ("net.act = [torch.tanh, torch.sigmoid][int(setting())]", "net.act(maps)"),
        ("shift = float(setting())", "maps + shift"),
        ("net.config = types.SimpleNamespace(shift=int(setting()))", "torch.add(maps, other=net.config.shift)"),
        ("net.shift = torch.tensor(float(setting()))", "maps + net.shift.to(maps.device)"),
        ("shift = np.float32([setting()])", "maps + torch.from_numpy(shift)"),
        ("", "maps * maps.max().item() + int(setting())"),
    ],
)
def test_a_functions_identity_covers_a_setting_by_any_route_to_the_forward_pass(before, hook, tmp_path):
    seen = []
    for setting in "001":
        (tmp_path / "setting").write_text(setting)
        seen.append(hooked(tmp_path, hook, before).identity())
    assert seen[0] == seen[1] != seen[2]


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_a_functions_identity_covers_the_weights_of_a_frozen_torchscript_file(tmp_path):
    # torch 2.16 no longer exports these functions. Earlier versions do, and users' old files need them.
    from torch.jit._freeze import freeze
    from torch.jit._script import script

    code = f"from torch.jit._serialization import load\nbuild = lambda: load('{tmp_path}/net.pt')"
    file = write(tmp_path / "frozen.py", code.encode())
    seen = []
    for bias in (0, 0, 1):
        net = torch.nn.Conv2d(3, 4, 8, 8).eval()
        net.load_state_dict({"weight": torch.ones(4, 3, 8, 8), "bias": torch.full([4], bias)})
        freeze(script(net)).save(tmp_path / "net.pt")
        seen.append(backbone(f"python:{file}:build", input_size=32).identity())
    assert seen[0] == seen[1] != seen[2]


def test_a_function_may_load_an_exported_program(tmp_path):
    code = f"import torch\nbuild = lambda: torch.export.load('{tmp_path}/net.pt2').module()"
    file, images, seen = write(tmp_path / "exported.py", code.encode()), torch.randn(3, 3, 32, 32), []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        net = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 8, 8), torch.nn.Flatten()).eval()
        program = torch.export.export(net, (images,), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}])
        torch.export.save(program, tmp_path / "net.pt2")
        chosen = backbone(f"python:{file}:build", input_size=32)
        chosen.check()
        torch.testing.assert_close(chosen.network()(images), net(images))
        seen.append(chosen.identity())
    assert seen[0] == seen[1] != seen[2]


@pytest.mark.parametrize(
    "hook",
    ["nn.functional.batch_norm(maps, None, None, training=True)", "maps - maps.mean()", "nn.functional.dropout(maps)"],
)
def test_a_function_whose_features_are_random_or_depend_on_the_batch_is_refused(hook, tmp_path):
    hooked(tmp_path, "nn.functional.group_norm(drop(maps), 2)", "net.append(drop := nn.Dropout())").check()
    with pytest.raises(InputError, match="random or depend on the rest of its batch"):
        hooked(tmp_path, hook).check()


def test_a_saved_head_runs_no_code_unless_trusted(net, tmp_path):
    net.write_text(f"{NETWORK}\nopen('{tmp_path}/ran', 'w').close()")
    spec = BackboneSpec(name=f"python:{net}:build")
    with pytest.raises(InputError, match="--trust-code"):
        backbone_for_saved_head(spec, "native", {})
    assert not (tmp_path / "ran").exists()
    chosen = resolve_backbone(spec, "native")
    assert backbone_for_saved_head(spec, "native", chosen.identity(), trust_code=True) == chosen


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("python:net.py", "must have the form"),
        ("python:gone.py:build", "gone.py does not exist"),
        ("python:net.py:biuld", "did you mean build"),
        ("python:net.py:nothing", "must return a torch.nn.Module, not NoneType"),
        ("python:net.py:Net", "raised TypeError"),
        ("timm:local-dir:gone", "cannot read the model's configuration"),
        ("timm:timm/resnet18.a1_in1k", "did you mean timm:hf-hub:timm/resnet18"),
        ("hf:./gone", "cannot read the model's configuration"),
        ("open_clip:ViT-B-32", "add one of the tags openai"),
        ("open_clip:ViT-B-32:opneai", "did you mean openai"),
        ("openclip:ViT-B-32", "did you mean open_clip:ViT-B-32"),
        ("resnet18.a1_in1k", "did you mean timm:resnet18.a1_in1k"),
    ],
)
def test_a_wrong_name_gets_one_line(name, message, net):
    with pytest.raises(InputError, match=message):
        resolve_backbone(BackboneSpec(name=name).located(net.parent), "native")


def test_a_malformed_configuration_gets_one_line(tmp_path):
    (tmp_path / "config.json").write_text('{"architecture": "resnet18", "pretrained_cfg": {"mean": [1, 2]}}')
    with pytest.raises(InputError, match=r"the configuration of .* cannot be used"):
        backbone(f"timm:local-dir:{tmp_path}", checkpoint=tmp_path / "config.json")


def test_no_provider_has_a_lasting_effect_on_a_fresh_program(net, tmp_path):
    save_vit(tmp_path / "vit")
    names = [f"hf:{tmp_path}/vit", f"python:{net}:build", f"open_clip:hf-hub:{CLIP}"]
    backbone(names[-1]).fetched()
    code = f"""
import logging, random, numpy, torch
from huggingface_hub.utils import are_progress_bars_disabled, disable_progress_bars
from libnbl.backbones import *
def state():
    generators = torch.get_rng_state().tolist(), random.getstate(), numpy.random.get_state()[1].tolist()
    return generators, torch.is_grad_enabled(), list(logging.root.handlers), are_progress_bars_disabled()
disable_progress_bars()
before = state()
for name in {names}:
    chosen = resolve_backbone(BackboneSpec(name=name, input_size=64), "native")
    chosen.check()
    chosen.load()(numpy.zeros((1, 64, 64, 3), "uint8"), "float32")
    assert state() == before, (name, [a == b for a, b in zip(state(), before)])
print("unchanged")"""
    assert run([sys.executable, "-c", code]) == "unchanged\n"
