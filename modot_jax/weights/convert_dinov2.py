"""Reads DINOv2's weights in the layout of Hugging Face transformers (`facebook/dinov2-*`)."""

import os
from pathlib import Path

import numpy as np

from modot_jax.errors import InputError
from modot_jax.io.hub import resolve_source
from modot_jax.io.safe_write import hash_file
from modot_jax.models.config import ArchitectureConfig
from modot_jax.models.modot import get_variable_shapes
from modot_jax.models.variables import Shape, Variables, unflatten_variables
from modot_jax.weights.tensor_io import read_tensors
from modot_jax.weights.validation import check_shapes

PINNED_SOURCES = {
    "dinov2_small": "hf://facebook/dinov2-small@ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "dinov2_base": "hf://facebook/dinov2-base@f9e44c814b77203eaa57a6bdbbd535f21ede1415",
}
_PINNED_SHA256 = {
    "dinov2_small": "ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
    "dinov2_base": "d73036b56966966d07975d696bde331762f37297e2f095de8cea0040c3aa0841",
}
_LOCAL_COPY_VARIABLE = "MODOT_ENCODER"
_WEIGHTS_FILE = "model.safetensors"
_UNUSED_TENSOR = "embeddings.mask_token"  # Only masked pretraining reads it.
_BLOCK_LAYERS = {
    "attention_norm": ["norm1"],
    "qkv": [f"attention.attention.{part}" for part in ("query", "key", "value")],
    "project": ["attention.output.dense"],
    "attention_scale": ["layer_scale1.lambda1"],
    "mlp_norm": ["norm2"],
    "mlp_in": ["mlp.fc1"],
    "mlp_out": ["mlp.fc2"],
    "mlp_scale": ["layer_scale2.lambda1"],
}
_OTHER_LAYERS = {
    "embedding": ["embeddings.patch_embeddings.projection"],
    "class_token": ["embeddings.cls_token"],
    "position_embedding": ["embeddings.position_embeddings"],
    "output_norm": ["layernorm"],
}
_LEAF_SUFFIXES = {"kernel": ".weight", "scale": ".weight", "bias": ".bias"}
_PREFIX = "params/encoder/"


def read_dinov2_encoder(source: str, config: ArchitectureConfig) -> Variables:
    """Reads `hf://owner/name`, a downloaded hub directory or a file. See `convert_dinov2`."""
    if source == PINNED_SOURCES.get(config.name):
        return read_pinned_encoder(config)
    return convert_dinov2(read_tensors(_locate_weights(source)), config, source)


def read_pinned_encoder(config: ArchitectureConfig) -> Variables:
    """Reads the size's entry of `PINNED_SOURCES`, or the local copy that $MODOT_ENCODER names.

    Raises:
        InputError: If the size has no entry, or the file is unavailable or has another SHA-256.
    """
    if config.encoder != "dinov2" or config.name not in PINNED_SOURCES:
        raise InputError(
            f"The {config.encoder} encoder of size {config.name} has no pinned weights. Only "
            f"{' and '.join(PINNED_SOURCES)} can be stored without their encoder."
        )
    source = PINNED_SOURCES[config.name]
    repository, revision = source.removeprefix("hf://").split("@")
    try:
        path = _locate_weights(os.environ.get(_LOCAL_COPY_VARIABLE) or source)
    except InputError as error:
        raise InputError(
            f"{error}\nTo work offline, download https://huggingface.co/{repository}/resolve/"
            f"{revision}/{_WEIGHTS_FILE}, and set {_LOCAL_COPY_VARIABLE} to its path."
        ) from error
    tensors = read_tensors(path)
    if (digest := hash_file(path)) != _PINNED_SHA256[config.name]:
        raise InputError(
            f"{path} has SHA-256 {digest}, but {source} has {_PINNED_SHA256[config.name]}. "
            "Delete it, and download it again."
        )
    return convert_dinov2(tensors, config, source)


def _locate_weights(source: str) -> Path:
    path = resolve_source(source, [_WEIGHTS_FILE])
    return path / _WEIGHTS_FILE if path.is_dir() else path


def convert_dinov2(
    tensors: dict[str, np.ndarray], config: ArchitectureConfig, source: str
) -> Variables:
    """Returns the encoder's part of stage one's variables, as float32.

    Raises:
        InputError: If a tensor of `source` is missing, unexpected or of another shape.
    """
    shapes = get_variable_shapes(config)["stage1"]
    names = {path: _get_torch_names(path) for path in shapes if path.startswith(_PREFIX)}
    expected_shapes = {
        name: _get_torch_shape(path, shapes[path], len(parts))
        for path, parts in names.items()
        for name in parts
    }
    tensors = {name: value for name, value in tensors.items() if name != _UNUSED_TENSOR}
    check_shapes(tensors, expected_shapes, f"{source} (as the {config.name} encoder)")
    variables = {}
    for path, parts in names.items():
        value = np.concatenate([tensors[name] for name in parts], dtype=np.float32)
        if path.endswith("/kernel"):  # From (output, input, *window) to (*window, input, output).
            value = value.transpose(*range(2, value.ndim), 1, 0)
        variables[path] = np.ascontiguousarray(value).reshape(shapes[path])
    return unflatten_variables(variables)


def _get_torch_names(path: str) -> list[str]:
    """Returns the tensors whose concatenation is the variable at `path`."""
    parts = path.removeprefix(_PREFIX).split("/")
    suffix = _LEAF_SUFFIXES.get(parts[-1], "")
    if parts[0] in _OTHER_LAYERS:
        return [name + suffix for name in _OTHER_LAYERS[parts[0]]]
    block_index = parts[0].removeprefix("block")
    return [f"encoder.layer.{block_index}.{name}{suffix}" for name in _BLOCK_LAYERS[parts[1]]]


def _get_torch_shape(path: str, shape: Shape, part_count: int) -> Shape:
    if path.endswith(("/class_token", "/position_embedding")):
        return (1,) * (3 - len(shape)) + shape
    return shape[-1] // part_count, *shape[-2:-1], *shape[:-2]
