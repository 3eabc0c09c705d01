"""Conversion of ImageNet Swin checkpoints."""

import re

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from modot_jax.errors import InputError
from modot_jax.models.config import ARCHITECTURES
from modot_jax.weights.convert_swin import read_swin_encoder
from tests.factories import (
    assert_same_weights,
    create_random_model,
    create_torch_state_dict,
    write_pth,
)


@pytest.fixture
def encoder():
    layers = create_random_model().weights["stage1"]["params"]["encoder"]
    return {"params": {"encoder": {k: v for k, v in layers.items() if "output_norm" not in k}}}


@pytest.fixture
def microsoft_state_dict(encoder):
    tensors = create_torch_state_dict(encoder, "stage1")
    unused_names = [
        "head.weight",
        "head.bias",
        "norm.weight",
        "norm.bias",
        "layers.0.blocks.1.attn_mask",
    ]
    return {name.removeprefix("backbone."): value for name, value in tensors.items()} | {
        name: np.ones(3, np.float32) for name in unused_names
    }


def convert_to_timm(tensors):
    def rename_key(name):
        name = re.sub(r"(\d)\.downsample", lambda m: f"{int(m[1]) + 1}.downsample", name)
        return name.replace("head.", "head.fc.")

    return {rename_key(name): value for name, value in tensors.items()}


def convert_to_transformers(tensors):
    renamed = {}
    for name, value in tensors.items():
        for old, new in {
            "patch_embed.proj": "embeddings.patch_embeddings.projection",
            "patch_embed.norm": "embeddings.norm",
            "layers.": "encoder.layers.",
            "norm1": "layernorm_before",
            "norm2": "layernorm_after",
            "attn.proj": "attention.output.dense",
            "attn.": "attention.self.",
            "mlp.fc1": "intermediate.dense",
            "mlp.fc2": "output.dense",
        }.items():
            name = name.replace(old, new)
        name = f"swin.{name}".replace("swin.head", "classifier")
        name = name.replace("swin.norm", "swin.layernorm")
        parts = ("query", "key", "value") if "qkv" in name else ("",)
        for part, chunk in zip(parts, np.split(value, len(parts)), strict=True):
            renamed[name.replace("qkv", part)] = chunk
    return renamed


def convert_to_transformers_5(tensors):
    """Applies the "swin" entry of `transformers.conversion_mapping`, version 5.27."""
    renamed = {}
    for name, value in convert_to_transformers(tensors).items():
        for old, new in {
            "attention.self.query": "attention.q_proj",
            "attention.self.key": "attention.k_proj",
            "attention.self.value": "attention.v_proj",
            "attention.self.relative": "attention.relative_position_bias.relative",
            "attention.output.dense": "attention.o_proj",
            "intermediate.dense": "mlp.fc1",
            "output.dense": "mlp.fc2",
        }.items():
            name = name.replace(old, new)
        renamed[name] = value
    return renamed


def write_and_read_encoder(tmp_path, tensors):
    return read_swin_encoder(
        str(write_pth(tmp_path / "swin.pth", {"model": tensors})), ARCHITECTURES["nano"]
    )


@pytest.mark.parametrize(
    "convert_names", [dict, convert_to_timm, convert_to_transformers, convert_to_transformers_5]
)
def test_all_formats_give_same_encoder(tmp_path, encoder, microsoft_state_dict, convert_names):
    assert_same_weights(
        write_and_read_encoder(tmp_path, convert_names(microsoft_state_dict)), encoder
    )


def test_bfloat16_hub_snapshot_loads(tmp_path, encoder, microsoft_state_dict):
    tensors = {
        name: value.astype(ml_dtypes.bfloat16) for name, value in microsoft_state_dict.items()
    }
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    layers = read_swin_encoder(str(tmp_path), ARCHITECTURES["nano"])["params"]["encoder"]
    expected = encoder["params"]["encoder"]["embedding"]["kernel"]
    np.testing.assert_allclose(layers["embedding"]["kernel"], expected, rtol=2**-8)


def test_window_12_tables_are_resampled(tmp_path, microsoft_state_dict):
    row_offsets = np.repeat(np.arange(-11, 12, dtype=np.float32), 23)[:, None]
    microsoft_state_dict["layers.0.blocks.0.attn.relative_position_bias_table"] = row_offsets.copy()
    block = write_and_read_encoder(tmp_path, microsoft_state_dict)["params"]["encoder"][
        "stage0_block0"
    ]
    table = block["attention"]["position_bias"].reshape(13, 13)
    np.testing.assert_allclose(table, np.tile(np.arange(-6, 7)[:, None] * 23 / 13, 13), atol=0.1)


@pytest.mark.parametrize(
    ("convert_names", "name"),
    [(dict, "layers.2.blocks.1.mlp.fc1.bias"), (convert_to_transformers, "key.weight")],
)
def test_missing_weight_is_reported(tmp_path, microsoft_state_dict, convert_names, name):
    tensors = {
        key: value
        for key, value in convert_names(microsoft_state_dict).items()
        if not key.endswith(name)
    }
    with pytest.raises(InputError, match=name):
        write_and_read_encoder(tmp_path, tensors)


def test_unexpected_weight_is_reported(tmp_path, microsoft_state_dict):
    with pytest.raises(InputError, match=r"Unexpected: \S*absolute_pos_embed"):
        write_and_read_encoder(
            tmp_path, microsoft_state_dict | {"absolute_pos_embed": np.ones(3, np.float32)}
        )
