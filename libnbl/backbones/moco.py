"""MoCo v2 (Chen et al. 2020): the query encoder, a plain ResNet-50."""

from libnbl.backbones.checkpoints import Tensors, under_prefix


def to_timm(tensors: Tensors) -> Tensors:
    return under_prefix(tensors, "encoder_q.")
