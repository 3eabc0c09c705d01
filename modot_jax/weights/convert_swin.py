"""Converts ImageNet Swin checkpoints from Microsoft, timm or transformers to encoder variables."""

import logging
import math
import re
from pathlib import Path

import jax
import numpy as np

from modot_jax.errors import InputError
from modot_jax.io.hub import resolve_source
from modot_jax.models.config import ArchitectureConfig
from modot_jax.models.modot import get_variable_shapes
from modot_jax.models.swin import BIAS_TABLE_SIDE, WINDOW_SIZE
from modot_jax.models.variables import Variables
from modot_jax.weights.tensor_io import read_tensors
from modot_jax.weights.torch_names import convert_from_torch

_log = logging.getLogger(__name__)

_TINY_SOURCE = "hf://timm/swin_tiny_patch4_window7_224.ms_in1k"
# The source for `model.pretrained="imagenet"`, by architecture name.
IMAGENET_SOURCES = {
    "slim": _TINY_SOURCE,
    "tiny": _TINY_SOURCE,
    "small": "hf://timm/swin_small_patch4_window7_224.ms_in1k",
    "base": "hf://timm/swin_base_patch4_window7_224.ms_in1k",
    "large": "hf://timm/swin_large_patch4_window7_224.ms_in22k",
}
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")
_CLASSIFIER_PREFIXES = ("head.", "norm.")
# Regex substitutions from transformers' names to Microsoft's, applied in order.
_TRANSFORMERS_RULES = [
    (r"^swin\.", ""),
    (r"^embeddings\.patch_embeddings\.projection", "patch_embed.proj"),
    (r"^embeddings\.norm", "patch_embed.norm"),
    (r"^encoder\.", ""),
    (r"^layernorm\.", "norm."),
    (r"^classifier\.", "head."),
    (r"layernorm_before", "norm1"),
    (r"layernorm_after", "norm2"),
    (r"attention\.output\.dense", "attn.proj"),
    (r"attention\.self", "attn"),
    (r"intermediate\.dense", "mlp.fc1"),
    (r"output\.dense", "mlp.fc2"),
    # Names introduced in transformers 5.
    (r"attention\.q_proj", "attn.query"),
    (r"attention\.k_proj", "attn.key"),
    (r"attention\.v_proj", "attn.value"),
    (r"attention\.o_proj", "attn.proj"),
    (r"attention\.relative_position_bias\.", "attn."),
]

_StateDict = dict[str, np.ndarray]


def read_swin_encoder(source: str, architecture: ArchitectureConfig) -> Variables:
    """Returns the encoder variables in `source`: `hf://owner/name`, a file or a hub snapshot.

    The result omits the four output norms, which a classifier does not have. Raises `InputError`
    if `source` cannot be read, or its weights do not match `architecture`.
    """
    tensors = _convert_to_microsoft_names(read_tensors(_resolve_weights_file(source)), source)
    dropped_names = sorted(name for name in tensors if name.startswith(_CLASSIFIER_PREFIXES))
    tensors = _resample_bias_tables({k: v for k, v in tensors.items() if k not in dropped_names})
    shapes = {
        path: shape
        for path, shape in get_variable_shapes(architecture)["stage1"].items()
        if path.startswith("params/encoder/") and "/output_norm" not in path
    }
    encoder = convert_from_torch(
        {f"backbone.{name}": value for name, value in tensors.items()},
        "stage1",
        shapes,
        f"{source} (as the {architecture.name} encoder)",
    )
    _log.info(
        "Loaded the encoder from %s. Dropped: %s. Newly initialized: the four output norms and "
        "the decoders.",
        source,
        ", ".join(dropped_names) or "nothing",
    )
    return encoder


def _resolve_weights_file(source: str) -> Path:
    try:
        path = resolve_source(source, *([name] for name in _WEIGHT_FILES))
    except InputError as error:
        raise InputError(
            f"{error}\nSet model.pretrained to another source, or to None for random weights."
        ) from error
    if path.is_dir():
        return next((path / name for name in _WEIGHT_FILES if (path / name).exists()), path)
    return path


def _convert_to_microsoft_names(tensors: _StateDict, source: str) -> _StateDict:
    if any("patch_embeddings" in name for name in tensors):
        for pattern, replacement in _TRANSFORMERS_RULES:
            tensors = {re.sub(pattern, replacement, name): v for name, v in tensors.items()}
        return _fuse_qkv_projections(tensors, source)
    if any(name.startswith("layers.3.downsample.") for name in tensors):
        # timm merges patches at the start of a stage, Microsoft at the end of the previous one.
        pattern = r"(?<=^layers\.)\d(?=\.downsample)"
        return {re.sub(pattern, lambda m: str(int(m[0]) - 1), k): v for k, v in tensors.items()}
    return tensors


def _fuse_qkv_projections(tensors: _StateDict, source: str) -> _StateDict:
    fused = {}
    for name, value in tensors.items():
        if match := re.fullmatch(r"(.*)\.(?:query|key|value)\.(weight|bias)", name):
            parts = [f"{match[1]}.{part}.{match[2]}" for part in ("query", "key", "value")]
            if missing := [part for part in parts if part not in tensors]:
                raise InputError(
                    f"{source} is missing the weights {', '.join(missing)}. "
                    "Set model.pretrained to a complete Swin checkpoint."
                )
            fused[f"{match[1]}.qkv.{match[2]}"] = np.concatenate([tensors[p] for p in parts])
        else:
            fused[name] = value
    return fused


def _resample_bias_tables(tensors: _StateDict) -> _StateDict:
    """Resizes position-bias tables to `WINDOW_SIZE` bicubically, as the original Swin code does."""
    resampled = {}
    for name, table in tensors.items():
        side = math.isqrt(len(table)) if name.endswith("bias_table") else BIAS_TABLE_SIDE
        if side != BIAS_TABLE_SIDE and side**2 == len(table):
            grid = table.astype(np.float32).reshape(side, side, -1)
            shape = (BIAS_TABLE_SIDE, BIAS_TABLE_SIDE, grid.shape[-1])
            grid = jax.image.resize(grid, shape, "cubic-pytorch", antialias=False)
            resampled[name] = np.asarray(grid).reshape(BIAS_TABLE_SIDE**2, -1)
    if resampled:
        _log.info(
            "Resampled %d position-bias tables to window size %d.", len(resampled), WINDOW_SIZE
        )
    return tensors | resampled
