"""SimMIM (Xie et al. 2022): timm's BEiT, with one relative-position table for all blocks."""

from libnbl.backbones.checkpoints import Tensors, under_prefix

ARGUMENTS = {"global_pool": "token", "use_rel_pos_bias": False, "use_shared_rel_pos_bias": True}


def to_timm(tensors: Tensors) -> Tensors:
    encoder = under_prefix(tensors, "encoder.")
    return {key: value for key, value in encoder.items() if not key.endswith("relative_position_index")}
