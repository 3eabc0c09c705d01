"""The DINOv2 encoder against transformers, its strict loading, and the compact decoder."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
import safetensors.numpy
import skimage.data

from modot_jax.errors import InputError
from modot_jax.models.config import ARCHITECTURES, AblationConfig
from modot_jax.models.dpt import ConvexUpsampler
from modot_jax.models.modot import MoDOT, merge_stages
from modot_jax.ops.backend import use_backend
from modot_jax.weights.convert_dinov2 import convert_dinov2, read_pinned_encoder
from tests.backends import BACKENDS
from tests.reference import compute_relative_error, load_arrays

SMALL = ARCHITECTURES["dinov2_small"]


@pytest.mark.parametrize(
    ("size", "height", "width", "backend"),
    [
        pytest.param("small", 70, 98, "gpu", marks=pytest.mark.integration),
        pytest.param("small", 532, 140, "cpu", marks=pytest.mark.integration),
        pytest.param("small", 336, 448, "reference", marks=pytest.mark.slow),
        pytest.param("small", 518, 518, "cpu", marks=pytest.mark.slow),
        pytest.param("base", 112, 154, "cpu", marks=pytest.mark.slow),
    ],
)
def test_encoder_matches_transformers(size, height, width, backend):
    model = MoDOT(ARCHITECTURES[f"dinov2_{size}"])
    variables = merge_stages({"stage1": read_pinned_encoder(model.config)})
    image = np.tile(skimage.data.stereo_motorcycle()[0], (2, 1, 1))[:height, 100 : 100 + width]
    with use_backend(BACKENDS[backend]):
        encode = jax.jit(functools.partial(model.apply, method=model.encode_images))
        maps = np.reshape(encode(variables, image[None]), (4, -1))
    expected = load_arrays("dinov2")[f"{size}_{height}x{width}"]
    assert compute_relative_error(maps[:, :: maps.shape[1] // 500 | 1], expected) < 1e-4


def test_converter_names_missing_unexpected_and_misshaped_tensors():
    tensors = {"embeddings.cls_token": np.zeros((1, 1, 768)), "register_tokens": np.zeros(4)}
    with pytest.raises(InputError, match=r"(?s)Missing.*register_tokens.*cls_token"):
        convert_dinov2(tensors, SMALL, "a.safetensors")


def test_pinned_encoder_rejects_another_file(tmp_path, monkeypatch):
    safetensors.numpy.save_file({"a": np.zeros(1)}, tmp_path / "model.safetensors")
    monkeypatch.setenv("MODOT_ENCODER", str(tmp_path))
    with pytest.raises(InputError, match="has SHA-256"):
        read_pinned_encoder(SMALL)


def test_failed_download_explains_offline_use(monkeypatch):
    def fail_download(*_, revision):
        raise OSError(f"no route to {revision}")

    monkeypatch.delenv("MODOT_ENCODER", raising=False)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", fail_download)
    with pytest.raises(InputError, match=r"(?s)no route to ed25f3a.*set MODOT_ENCODER"):
        read_pinned_encoder(SMALL)


@pytest.mark.parametrize("tasks", ["both", "depth", "boundaries"])
def test_decoder_outputs_have_image_size(tasks):
    model = MoDOT(dataclasses.replace(SMALL, ablation=AblationConfig(tasks)))
    initialize = functools.partial(model.init_with_output, train=False)
    outputs, _ = jax.eval_shape(initialize, jax.random.key(0), np.zeros((2, 31, 45, 3), np.uint8))
    assert list(outputs) == ["stage1"]
    shapes = [x.shape for x in jax.tree.leaves(outputs)]
    assert shapes == [(2, 31, 45)] * (2 if tasks == "both" else 1)


def test_convex_upsampler_can_restore_a_discontinuity():
    coarse = np.repeat(np.float32([0, 1]), 8).reshape(1, 1, 16, 1).repeat(4, axis=1)
    guide, module = np.zeros((1, 7, 28, 16), np.float32), ConvexUpsampler()
    abstract = jax.eval_shape(module.init, jax.random.key(0), coarse, guide)
    variables = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), abstract)
    bias = variables["params"]["logits"]["bias"]
    bias[:] = -20
    blurred = jax.jit(module.apply)(variables, coarse, guide)[0, 0, :, 0]
    bias[4 * 6 : 4 * 7] = 20  # Every subpixel selects the neighbor four cells to its left.
    selected = jax.jit(module.apply)(variables, coarse, guide)[0, 0, :, 0]
    assert blurred[27] > 0.3 and abs(selected[27]) < 0.15
