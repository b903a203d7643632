"""Checkpoints as training scripts save them."""

import argparse
import pickle
import sys
import types
from collections import Counter, deque
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from test_backbones import Payload, backbone

from libnbl.backbones.old_checkpoints import read_old_checkpoint
from libnbl.errors import InputError


def trained(seed, architecture="test_vit"):
    torch.manual_seed(seed)
    return timm.create_model(architecture, num_classes=0).eval().requires_grad_(False)


def under(prefix, model):
    return {prefix + key: value for key, value in model.state_dict().items()}


def assert_loads(model, path, **settings):
    chosen, image = backbone("timm:test_vit", checkpoint=path, **settings), torch.randn(1, 3, 160, 160)
    chosen.check()
    torch.testing.assert_close(chosen.network()(image), model(image))


LAYOUTS = {
    "ddp": lambda model: {"model": under("module.", model), "epoch": 3},
    "compiled": lambda model: under("module._orig_mod.", model),
    "own key": lambda model: {"net": under("module.", model), "best": np.float64(0.9)},
    "lightning": lambda model: {
        "state_dict": under("model.backbone.", model) | {"model.head.weight": torch.ones(3, 64)},
        "hyper_parameters": {"data": Path("photos")},
        "optimizer_states": [{"state": {0: {"exp_avg": torch.ones(3)}}}],
    },
    "dino": lambda model: {
        "student": under("module.backbone.", trained(1)) | {"module.head.mlp.weight": torch.ones(3, 64)},
        "teacher": under("backbone.", model) | {"head.mlp.weight": torch.ones(3, 64)},
        "args": argparse.Namespace(arch="vit"),
    },
    "with an average": lambda model: {"state_dict": model.state_dict(), "state_dict_ema": trained(1).state_dict()},
}


@pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "before torch 1.6"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_part_that_fits_is_loaded(layout, is_zip, tmp_path):
    torch.save(LAYOUTS[layout](model := trained(0)), tmp_path / "last.ckpt", _use_new_zipfile_serialization=is_zip)
    assert_loads(model, tmp_path / "last.ckpt")


def saved_the_old_way(content, folder, **options):
    torch.save(content, folder / "old.pth", _use_new_zipfile_serialization=False, **options)
    return folder / "old.pth"


@pytest.mark.parametrize("protocol", [2, 4])
def test_the_old_format_gives_the_tensors_that_torch_reads(protocol, tmp_path):
    grid, marked = torch.randn(4, 6), torch.randn(3)
    marked.note = "an attribute"
    kinds = ("float64", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool", "complex64")
    tensors = {kind: (9 * grid.abs()).to(getattr(torch, kind)) for kind in kinds}
    tensors |= {"whole": grid, "view": grid[1:, ::2].T, "scalar": torch.tensor(7), "empty": torch.ones(0, 3)}
    tensors |= {"parameter": torch.nn.Parameter(grid + 1), "marked": marked}
    others = {"counts": Counter("aab"), "recent": deque([1, 2]), "tags": {"a"}, "curve": np.ones(3), "best": 0.5}
    content = {"tensors": tensors, **others}
    content["itself"] = content
    path = saved_the_old_way(content, tmp_path, pickle_protocol=protocol)
    ours, theirs = read_old_checkpoint(path), torch.load(path, weights_only=False)
    torch.testing.assert_close(ours["tensors"], theirs["tensors"], rtol=0, atol=0)
    assert ours["best"] == 0.5


def test_code_in_the_old_format_is_never_run(tmp_path):
    content = {"state_dict": (model := trained(0)).state_dict(), "extra": Payload(tmp_path / "ran")}
    assert_loads(model, saved_the_old_way(content, tmp_path))
    for whole in (Payload(tmp_path / "ran"), torch.nn.Linear(2, 2)):
        with pytest.raises(InputError, match="pickled code is never run; save its state_dict"):
            backbone("timm:test_vit", checkpoint=saved_the_old_way(whole, tmp_path)).check()
    assert not (tmp_path / "ran").exists()


def test_a_damaged_file_in_the_old_format_is_refused(tmp_path):
    path = saved_the_old_way({"weight": torch.ones(5)}, tmp_path)
    whole = path.read_bytes()
    before, elements = whole[:-28], whole[-20:]
    no_storages = before[: before.rindex(b"\x80\x02]")] + pickle.dumps([], 2)
    too_few, too_many = (before + count.to_bytes(8, "little") + elements for count in (4, 2**60))
    for content in (no_storages, too_few, too_many, *(whole[:end] for end in range(15, len(whole)))):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="damaged or cut short"):
            read_old_checkpoint(path)
    with pytest.raises(InputError, match=r"old.pth is not a checkpoint that can be read: it is damaged"):
        backbone("timm:test_vit", checkpoint=path).check()


def test_of_two_parts_that_fit_the_user_chooses(tmp_path):
    path, online, target = tmp_path / "byol.ckpt", trained(0), trained(1)
    torch.save({"state_dict": under("online.", online) | under("target.", target)}, path)
    with pytest.raises(InputError, match=r"set checkpoint_part to one of state_dict.online, state_dict.target"):
        backbone("timm:test_vit", checkpoint=path).check()
    with pytest.raises(InputError, match=r"did you mean state_dict.target"):
        backbone("timm:test_vit", checkpoint=path, checkpoint_part="target").check()
    identities = []
    for part, model in (("state_dict.online", online), ("state_dict.target", target)):
        assert_loads(model, path, checkpoint_part=part)
        identities.append(backbone("timm:test_vit", checkpoint=path, checkpoint_part=part).identity())
    assert identities[0] != identities[1]


def test_a_misfit_is_explained_by_the_likeliest_part(tmp_path):
    torch.save({"state_dict": under("model.", trained(0, "resnet34"))}, tmp_path / "last.ckpt")
    with pytest.raises(InputError, match=r"does not fit resnet18.*it also has layer1.2"):
        backbone("timm:resnet18", checkpoint=tmp_path / "last.ckpt").check()


@pytest.mark.parametrize("architecture", ["test_vit", "resnet10t"])
def test_a_check_makes_no_real_weights(architecture, tmp_path):
    torch.save(trained(0, architecture).state_dict(), tmp_path / "net.pt")
    chosen, devices = (
        backbone(f"timm:{architecture}", checkpoint=tmp_path / "net.pt", input_size=96, layers=[-1]),
        set(),
    )
    with torch.nn.modules.module.register_module_parameter_registration_hook(
        lambda _, __, weights: devices.add(weights.device.type)
    ):
        chosen.check()
    assert devices == {"meta"}


def test_the_host_programs_allowed_classes_stay_allowed(tmp_path):
    torch.save(trained(0).state_dict(), tmp_path / "net.pt")
    with torch.serialization.safe_globals([argparse.Namespace]):
        before = set(torch.serialization.get_safe_globals())
        backbone("timm:test_vit", checkpoint=tmp_path / "net.pt").check()
        assert set(torch.serialization.get_safe_globals()) == before


def test_lightnings_own_dictionary_is_read_without_lightning(tmp_path, monkeypatch):
    module = "lightning.fabric.utilities.data"
    kind, model = type("AttributeDict", (dict,), {"__module__": module}), trained(0)
    with monkeypatch.context() as saving:
        for name in ("lightning", module):
            saving.setitem(sys.modules, name, types.SimpleNamespace(AttributeDict=kind))
        torch.save({"state_dict": under("net.", model), "hyper_parameters": kind(rate=0.1)}, tmp_path / "last.ckpt")
    assert_loads(model, tmp_path / "last.ckpt")
