"""Maps Flax variable paths and kernel layouts to those of the authors' PyTorch state dict."""

import re
from collections.abc import Callable, Mapping

import numpy as np

from modot_jax.errors import InputError, format_truncated_list
from modot_jax.models.swin import BIAS_TABLE_SIDE, WINDOW_SIZE
from modot_jax.models.variables import Shape, Variables, flatten_variables, unflatten_variables
from modot_jax.weights.validation import check_shapes

_Rule = tuple[str, str | Callable[[re.Match[str]], str]]

# Regex substitutions from a dotted Flax path to the PyTorch name, applied in order.
_STAGE_RULES: dict[str, list[_Rule]] = {
    "stage1": [
        (r"^encoder\.embedding\.", "backbone.patch_embed.proj."),
        (r"^encoder\.embedding_norm", "backbone.patch_embed.norm"),
        (r"^encoder\.stage(\d)_block(\d+)", r"backbone.layers.\1.blocks.\2"),
        (r"^encoder\.merge(\d)\.project", r"backbone.layers.\1.downsample.reduction"),
        (r"^encoder\.merge(\d)", r"backbone.layers.\1.downsample"),
        (r"^encoder\.output_norm", "backbone.norm"),
        (r"^(backbone.*)project_in", r"\1qkv"),
        (r"^pyramid\.project(\d)", r"decoder.psp_modules.\1.1.conv"),
        (r"^pyramid\.norm(\d)", r"decoder.psp_modules.\1.1.gn"),
        (r"^pyramid\.fuse", "decoder.bottleneck"),
        (r"^crf(\d)", lambda match: f"crf{3 - int(match[1])}"),
        (r"^(crf\d)\.block", r"\1.crf_layer.blocks."),
        (r"^(crf\d)\.norm", r"\1.norm_crf"),
        (r"project_features", "proj_x"),
        (r"project_prediction", "proj_v"),
        (r"project_in", "qk"),
        (r"project_out", "proj"),
        (r"attention_norm", "norm1"),
        (r"mlp_norm", "norm2"),
        (r"mlp_in", "mlp.fc1"),
        (r"mlp_out", "mlp.fc2"),
        (r"attention", "attn"),
        (r"^skip(\d)", lambda match: f"skip_feat{int(match[1]) + 1}"),
        (r"^casm(\d)", lambda match: f"feats_cross{int(match[1]) + 1}"),
        (r"^depth_head", "disp_head.conv1"),
        (r"^image_path\.layer", "ob_convolution."),
        (r"^image_path\.channel_gate", "ca_img"),
        (r"^image_path\.spatial_gate", "sa_img"),
        (r"^image_path\.fuse", "fuse_aimg"),
        (r"^boundary_decoder", "ob_decoder"),
        (r"\.halve", ".half_features_op."),
        (r"\.step(\d)_layer", r".decoder_fuses.\1."),
        (r"\.side(\d)", r".out_upsamples.\1.0.conv"),
        (r"\.carry2", ".decoder_upsamples.2.0"),
        (r"\.carry(\d)", r".decoder_upsamples.\1.0.conv"),
        (r"\.last", ".end.0"),
        (r"\.head", ".end.1"),
    ],
    "refiner": [
        (r"^shrink", "double_ob."),
        (r"^narrow", "conv_down"),
        (r"^casm", "feats_cross_final"),
        (r"^depth_bottleneck", "heads.depth.0"),
        (r"^depth_head", "heads.depth.1"),
        (r"^boundary_bottleneck", "ob_bottleneck"),
        (r"^boundary_head", "ob_conv_out_"),
        (r"layer(\d)\.conv", r"conv\1"),
        (r"layer(\d)\.norm", r"bn\1"),
    ],
}
_STRIP_CONV_NAMES = {"across7": "conv1", "down7": "conv2", "across11": "conv4", "down11": "conv5"}
_SHARED_RULES: list[_Rule] = [
    (r"gate_from_depth", "ca_depth"),
    (r"gate_from_boundary", "ca_ob"),
    (r"squeeze", "se.0"),
    (r"excite", "se.2"),
    (r"\.mix\.", ".fuse_layer."),
    (r"strips\.fuse", "sa.conv_end"),
    (r"strips\.square", "sa.conv3.first"),
    (r"strips\.(\w+)", lambda match: f"sa.{_STRIP_CONV_NAMES[match[1]]}"),
    (r"first\.conv", "0"),
    (r"first\.norm", "1"),
    (r"second\.conv", "3"),
    (r"second\.norm", "4"),
    (r"^(?!backbone)(.*)\.norm\.", r"\1.bn."),
    (r"\.(kernel|scale)$", ".weight"),
    (r"\.position_bias$", ".relative_position_bias_table"),
    (r"\.mean$", ".running_mean"),
    (r"\.variance$", ".running_var"),
]
# PyTorch buffers that are ignored on loading: the Flax model recomputes them or does not use them.
_DERIVED_BUFFERS = ("relative_position_index", "attn_mask", "num_batches_tracked")
# By kernel rank, the permutation from Flax's layout to (out, in) or (out, in, height, width).
_KERNEL_AXES = {2: (1, 0), 4: (3, 2, 0, 1)}


def get_torch_name(stage: str, path: str) -> str:
    """Returns the PyTorch name of a Flax `path` such as "params/encoder/embedding/kernel"."""
    name = ".".join(path.split("/")[1:])
    for pattern, replacement in _STAGE_RULES[stage] + _SHARED_RULES:
        name = re.sub(pattern, replacement, name)
    return name


def convert_from_torch(
    tensors: Mapping[str, np.ndarray], stage: str, shapes: dict[str, Shape], source: str
) -> Variables:
    """Returns the float32 Flax variables of `stage` for the paths in `shapes`.

    Raises `InputError`, which names `source`, if a tensor is missing, unexpected, misshaped or not
    finite.
    """
    names = {path: get_torch_name(stage, path) for path in shapes}
    axes = {
        path: _KERNEL_AXES[len(shape)] if path.endswith("/kernel") else tuple(range(len(shape)))
        for path, shape in shapes.items()
    }
    check_shapes(
        {name: value for name, value in tensors.items() if not name.endswith(_DERIVED_BUFFERS)},
        {names[path]: tuple(shape[i] for i in axes[path]) for path, shape in shapes.items()},
        source,
    )
    values = {
        path: tensors[name].transpose(np.argsort(axes[path]).tolist()).astype(np.float32, "C")
        for path, name in names.items()
    }
    nonfinite_names = [names[path] for path, x in values.items() if not np.isfinite(x).all()]
    if nonfinite_names:
        raise InputError(
            f"{source} has NaN or infinite weights: {format_truncated_list(nonfinite_names)}. "
            "Use another checkpoint."
        )
    return unflatten_variables(values)


def convert_to_torch(variables: Variables, stage: str) -> dict[str, np.ndarray]:
    """Returns the state dict of `stage`, with the derived buffers that strict loading requires."""
    tensors = {}
    for path, value in flatten_variables(variables).items():
        name = get_torch_name(stage, path)
        if path.endswith("/kernel"):
            value = value.transpose(_KERNEL_AXES[value.ndim])
        tensors[name] = np.ascontiguousarray(value)
        if name.endswith("running_mean"):
            tensors[name.replace("running_mean", "num_batches_tracked")] = np.zeros((), np.int64)
        if name.endswith("_bias_table"):
            tensors[name.replace("_bias_table", "_index")] = _compute_relative_position_index()
    return tensors


def _compute_relative_position_index() -> np.ndarray:
    """Returns the (49, 49) index into the bias table for each query and key of a window."""
    y, x = np.divmod(np.arange(WINDOW_SIZE**2, dtype=np.int64), WINDOW_SIZE)
    offset_y, offset_x = y[:, None] - y + WINDOW_SIZE - 1, x[:, None] - x + WINDOW_SIZE - 1
    return offset_y * BIAS_TABLE_SIDE + offset_x
