from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import save_file
from support import encoded, scene

from libnbl.backbones import PAPER_BACKBONES, BackboneSpec, resolve_backbone
from libnbl.backbones.precision import agrees, encode_finite, first_that_agrees, lowest_cosine
from libnbl.backbones.preprocessing import CLIP, IMAGENET, UNIT_RANGE, Preprocessing, stretched
from libnbl.backbones.shortcuts import with_shortcuts
from libnbl.decoding import decoded_batches
from libnbl.errors import InputError

PICTURES = [scene(120 + 40 * seed, 200 - 15 * seed, seed) for seed in range(6)]


def backbone(name, preprocessing="native", **settings):
    return resolve_backbone(BackboneSpec(name=name, **settings), preprocessing)


def pixels_for(chosen):
    return np.stack([chosen.preprocessing.pixels(picture) for picture in PICTURES])


def features(chosen):
    return chosen.load()(pixels_for(chosen), "float32")


def normalised(chosen):
    mean, deviation = (torch.tensor(channels) for channels in chosen.preprocessing.normalisation)
    return ((torch.tensor(pixels_for(chosen)) / 255 - mean) / deviation).permute(0, 3, 1, 2).contiguous()


def saved(architecture, path, wrap=lambda tensors: tensors, **arguments):
    torch.manual_seed(0)
    model = timm.create_model(architecture, **arguments).eval()
    torch.save(wrap(model.state_dict()), path)
    return model


def test_features_are_timms_own_and_ignore_batch_mates(resnet18):
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    with torch.no_grad():
        expected = model(torch.stack([transform(picture) for picture in PICTURES])).numpy()
    chosen = backbone(resnet18)
    encoder, pixels = chosen.load(), pixels_for(chosen)
    together = encoder(pixels, "float32")
    np.testing.assert_allclose(together, expected, atol=0.02)
    np.testing.assert_allclose(encoder(pixels[2:3], "float32"), together[2:3], atol=1e-4)


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize("size", [(32, 32), (300, 200), (151, 400)])
def test_geometry_is_timms(mode, size):
    picture = scene(*size)
    ours = Preprocessing(IMAGENET, 64, 0.875, mode, "bilinear").pixels(picture)
    theirs = timm.data.create_transform(64, crop_pct=0.875, crop_mode=mode, interpolation="bilinear", normalize=False)
    difference = np.abs(ours - theirs(picture).permute(1, 2, 0).numpy().astype(float))
    assert difference.max() <= 1


def test_the_papers_preprocessing_stretches_and_borrows_clips_statistics():
    expected = np.asarray(PICTURES[0].resize((224, 224), Image.Resampling.BICUBIC))
    for name in PAPER_BACKBONES:
        chosen = backbone(name, "paper").preprocessing
        assert chosen == stretched(UNIT_RANGE if name in ("vit", "simclr") else CLIP)
        np.testing.assert_array_equal(chosen.pixels(PICTURES[0]), expected)
    assert backbone("timm:resnet50.tv_in1k", "paper").identity() == backbone("resnet", "paper").identity()


def test_low_precision_is_kept_only_if_centred_features_agree(resnet18):
    exact = np.random.default_rng(0).normal(size=(32, 500))
    noise = np.random.default_rng(1).normal(size=exact.shape)
    assert agrees(exact, exact + 0.01 * noise)
    assert not agrees(exact + 100, exact + 100 + noise)  # The plain cosine here is 0.99995.
    assert not agrees(exact, exact * np.nan)

    chosen = backbone(resnet18, input_size=64)
    encoder, pixels = chosen.load(), pixels_for(chosen)
    assert first_that_agrees(encoder, pixels, ["float16"]) == "float16"
    assert not np.array_equal(encoder(pixels, "float16"), encoder(pixels, "float32"))


def test_overflow_in_half_precision_falls_back_to_float32(tmp_path):
    saved(
        "resnet10t", tmp_path / "hot.pt", lambda tensors: tensors | {"conv1.0.weight": tensors["conv1.0.weight"] * 1e6}
    )
    chosen = backbone("timm:resnet10t", checkpoint=tmp_path / "hot.pt", input_size=32)
    encoder, pixels = chosen.load(), pixels_for(chosen)
    assert not np.isfinite(encoder(pixels, "float16")).all()
    assert first_that_agrees(encoder, pixels, ["float16"]) == "float32"
    np.testing.assert_allclose(encode_finite(encoder, pixels, "float16"), encoder(pixels, "float32"), rtol=1e-3)


def test_running_out_of_memory_halves_the_batch(resnet18):
    def refuse_large_batches(_, inputs):
        if len(inputs[0]) > 2:
            raise torch.OutOfMemoryError

    chosen = backbone(resnet18, input_size=32)
    encoder, pixels = chosen.load(), pixels_for(chosen)
    expected = encoder(pixels, "float32")
    encoder.batch_size = 8  # Halving from here meets 2 exactly.
    encoder.networks["float32"].register_forward_pre_hook(refuse_large_batches)
    np.testing.assert_allclose(encoder(pixels, "float32"), expected, atol=1e-4)
    assert encoder.batch_size == 2


@pytest.mark.parametrize("pooling", ["default", "token", "avg", "max"])
def test_a_users_checkpoint_with_another_head_size_and_pooling(pooling, tmp_path):
    def as_trained(tensors):
        return {"epoch": 3, "state_dict": {f"module.{key}": value for key, value in tensors.items()}}

    model = saved("test_vit", tmp_path / "mine.pth", as_trained, num_classes=7)
    chosen = backbone("timm:test_vit", checkpoint=tmp_path / "mine.pth", pooling=pooling)
    mean, deviation = (torch.tensor(channels) for channels in chosen.preprocessing.normalisation)
    with torch.no_grad():
        tokens = model.forward_features(
            ((torch.tensor(pixels_for(chosen)) / 255 - mean) / deviation).permute(0, 3, 1, 2)
        )
    expected = {"avg": tokens[:, 1:].mean(1), "max": tokens[:, 1:].amax(1)}.get(pooling, tokens[:, 0])
    np.testing.assert_allclose(features(chosen), expected, atol=1e-4)


def test_a_transformer_takes_another_input_size(tmp_path):
    save_file(saved("test_vit", tmp_path / "unused").state_dict(), tmp_path / "mine.safetensors")
    native, small = (
        backbone("timm:test_vit", checkpoint=tmp_path / "mine.safetensors", input_size=size) for size in (None, 64)
    )
    assert features(small).shape == features(native).shape
    assert small.identity() != native.identity()


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize(
    ("architecture", "wrap", "message"),
    [
        ("resnet34", dict, "it also has layer1.2"),
        ("test_vit", dict, "it lacks conv1.weight"),
        ("resnet26", dict, "size mismatch"),
        ("resnet18", lambda tensors: {k: v for k, v in tensors.items() if "layer4" not in k}, "it lacks layer4"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(architecture, wrap, message, tmp_path):
    saved(architecture, tmp_path / "other.pt", wrap)
    with pytest.raises(InputError, match=f"other.pt does not fit resnet18.*{message}"):
        features(backbone("timm:resnet18", checkpoint=tmp_path / "other.pt"))


def test_pickled_code_is_never_run(tmp_path):
    torch.save({"state_dict": Payload(tmp_path / "ran")}, tmp_path / "trap.pt")
    with pytest.raises(InputError, match="pickled code is never run"):
        features(backbone("timm:resnet18", checkpoint=tmp_path / "trap.pt"))
    assert not (tmp_path / "ran").exists()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_gives_the_cpus_features(resnet18):
    chosen = backbone(resnet18)
    encoder, pixels = chosen.load(), pixels_for(chosen)
    assert encoder.device_name != "cpu"
    on_cpu, pixels = chosen.load(on_gpu=False)(pixels, "float32"), encoder.stage(pixels)
    np.testing.assert_allclose(encoder(pixels, "float32"), on_cpu, atol=1e-3)
    assert agrees(on_cpu, encoder(pixels, encoder.fast_precisions()[0]))


@pytest.mark.parametrize("preprocessing", ["native", "paper"])
@pytest.mark.parametrize("shapes", [[(32, 32)] * 3, [(20, 45)] * 3, [(32, 32), (20, 45), (300, 90)]], ids=str)
def test_small_images_are_enlarged_on_the_device_as_pillow_would(shapes, preprocessing, resnet18):
    chosen, random = backbone(resnet18, preprocessing, input_size=96), np.random.default_rng(0)
    files = [(str(row), encoded(random.integers(0, 256, (*shape, 3), np.uint8))) for row, shape in enumerate(shapes)]
    ((_, small),), ((_, large),) = (
        decoded_batches(files, chosen.preprocessing, 3, 1, {}, keep_small=keep) for keep in (True, False)
    )
    assert small.shape[1:3] == (shapes[0] if len(set(shapes)) == 1 else (96, 96))
    gaps = np.abs(chosen.load()._full_size(small).permute(0, 2, 3, 1).cpu().numpy() - large)
    assert gaps.max() <= 2
    assert gaps.mean() < 0.01


@pytest.mark.parametrize(
    ("architecture", "pooling", "is_cheaper"),
    [
        ("resnet18", "default", True),
        ("test_efficientnet", "avg", True),
        ("test_vit", "token", True),
        ("test_vit", "avg", False),
    ],
)
def test_shortcuts_save_work_and_keep_the_features(architecture, pooling, is_cheaper, tmp_path):
    model = saved(architecture, tmp_path / "net.pt")
    model.train()(torch.randn(4, 3, 160, 160))  # Gives the batch norms statistics of their own.
    torch.save(model.state_dict(), tmp_path / "net.pt")
    network = backbone(f"timm:{architecture}", checkpoint=tmp_path / "net.pt", pooling=pooling).network()
    images, other = torch.randn(3, 3, 160, 160), torch.randn(1, 3, 160, 160)
    exact, quick = network(images), with_shortcuts(network, other, network(other))
    assert (quick is not network) == is_cheaper
    assert not any(isinstance(layer, torch.nn.BatchNorm2d) for layer in quick.modules())
    for each in (network, quick):
        np.testing.assert_allclose(each(images), exact, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("architecture", ["resnet26", "test_byobnet", "test_efficientnet", "test_convnext", "test_vit"])
def test_each_precision_gives_timms_features_at_every_batch_size(architecture, tmp_path):
    model = saved(architecture, tmp_path / "net.pt", num_classes=0)
    with torch.no_grad():
        for weights in model.parameters():  # timm starts a residual branch at zero.
            weights += 0.02 * torch.randn_like(weights)
    torch.save(model.state_dict(), tmp_path / "net.pt")
    chosen = backbone(f"timm:{architecture}", checkpoint=tmp_path / "net.pt")
    encoder, pixels = chosen.load(), pixels_for(chosen)
    mean, deviation = (torch.tensor(channels) for channels in chosen.preprocessing.normalisation)
    with torch.no_grad():
        exact = model.eval()(((torch.tensor(pixels) / 255 - mean) / deviation).permute(0, 3, 1, 2)).numpy()
    for count in (1, len(pixels), 2):
        np.testing.assert_allclose(encoder(pixels[:count], "float32"), exact[:count], atol=1e-4 * np.abs(exact).max())
    for precision in ("bfloat16", "mixed"):
        rounded = encoder(pixels[:2], precision)
        assert lowest_cosine(exact[:2], rounded) > 0.995
        assert np.abs(rounded - exact[:2]).max() > 1e-4 * np.abs(exact).max()


def test_whole_keeps_the_checkpoints_settings_and_crops_nothing(resnet18):
    native, whole = (backbone("resnet", name).preprocessing for name in ("native", "whole"))
    assert (whole.size, whole.normalisation) == (native.size, native.normalisation)
    expected = scene(300, 100).resize((224, 224), Image.Resampling.BILINEAR)
    np.testing.assert_array_equal(whole.pixels(scene(300, 100)), expected)


def test_the_host_programs_settings_neither_change_nor_reach_the_features(resnet18):
    def settings():
        return (
            torch.backends.cudnn.allow_tf32,
            torch.get_float32_matmul_precision(),
            torch.backends.mkldnn.matmul.fp32_precision,
            torch.get_num_threads(),
            torch.get_default_dtype(),
            torch.is_grad_enabled(),
            torch.get_rng_state().tolist(),
        )

    chosen = backbone(resnet18, input_size=64)
    expected, threads_seen = features(chosen), set()
    try:
        torch.backends.cudnn.allow_tf32 = True
        torch.set_float32_matmul_precision("medium")
        torch.set_default_dtype(torch.float64)
        before = settings()
        with torch.autocast("cpu"):
            encoder = chosen.load()
            encoder.use_threads(torch.get_num_threads() + 1)
            np.testing.assert_allclose(encoder(pixels_for(chosen), "float32"), expected, atol=1e-4)
        encoder.networks["float32"].register_forward_pre_hook(lambda *_: threads_seen.add(torch.get_num_threads()))
        encoder(pixels_for(chosen), "float32")
        assert settings() == before
        assert threads_seen == {torch.get_num_threads() + 1}
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.set_default_dtype(torch.float32)
