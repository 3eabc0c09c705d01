"""The built-in `indoor` model on Middlebury's motorcycle, which it was not trained on."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest
import skimage.data
from scipy import ndimage

import modot_jax
from modot_jax.geometry import Camera
from modot_jax.inference.export import describe_expected_input
from modot_jax.inference.options import should_sharpen_depth
from modot_jax.inference.preprocessing import resolve_camera
from modot_jax.models.config import ARCHITECTURES
from modot_jax.models.variables import flatten_variables, unflatten_variables
from modot_jax.weights.model_io import read_model, write_model
from tests.factories import (
    IMAGE_SIZE,
    assert_same_weights,
    create_random_model,
    run_cli,
    save_array,
)

# From the calibration in the documentation of `skimage.data.stereo_motorcycle`.
BASELINE_METERS, FOCAL_PX, DISPARITY_OFFSET_PX = 0.193001, 994.978, 31.086


@pytest.mark.integration
def test_predict_matches_stereo_depth(tmp_path, monkeypatch):
    image, _, disparity = skimage.data.stereo_motorcycle()
    target = BASELINE_METERS * FOCAL_PX / (disparity + DISPARITY_OFFSET_PX)
    is_valid = np.isfinite(disparity)
    monkeypatch.chdir(tmp_path)
    save_array(Path("indoor/a.png"), image)  # A directory without model.json is not a model.
    assert run_cli("predict", "indoor", "indoor", "--output=out", "--fov=41") == 0

    with np.load("out/a.png.npz") as prediction:
        depth, boundary = prediction["depth"], prediction["boundary"]
        assert prediction["unit"] == "metres"
    ratios = depth[is_valid] / target[is_valid]
    scale = np.median(target[is_valid]) / np.median(depth[is_valid])
    print(f"scale {scale:.3f}, Abs Rel {np.abs(scale * ratios - 1).mean():.3f}")
    # A regression bound: the shipped weights give 0.88 and 0.14.
    assert 0.7 < scale < 1.4 and np.abs(scale * ratios - 1).mean() < 0.15
    nearest = ndimage.distance_transform_edt(~is_valid, return_distances=False, return_indices=True)
    is_discontinuous = ndimage.morphological_gradient(np.log(target[tuple(nearest)]), 7) > 0.1
    assert boundary[is_discontinuous].mean() > 3 * boundary[~is_discontinuous].mean()


@pytest.mark.integration
def test_model_round_trips_with_and_without_encoder(tmp_path, monkeypatch):
    model = read_model("indoor")
    write_model(model, tmp_path / "whole")
    assert run_cli("export", tmp_path / "whole", "--decoder-only", "--output", tmp_path / "a") == 0
    assert (tmp_path / "a/weights.safetensors").stat().st_size < 10e6
    assert_same_weights(read_model(tmp_path / "a").weights, model.weights)

    tensors = flatten_variables(model.weights)
    path = "stage1/params/encoder/class_token"
    changed = dataclasses.replace(
        model, weights=unflatten_variables(tensors | {path: tensors[path] + 1})
    )
    with pytest.raises(modot_jax.InputError, match="differs from the pretrained one"):
        write_model(changed, tmp_path / "b", omit_encoder=True)

    monkeypatch.setenv("MODOT_ENCODER", str(tmp_path / "missing"))
    assert_same_weights(read_model(tmp_path / "whole").weights, model.weights)


def test_local_model_directory_takes_precedence(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model(create_random_model(), Path("indoor"))
    assert read_model("indoor").metadata.architecture.name == "nano"


def test_decoder_only_export_rejects_swin(ray_model, tmp_path, capsys):
    assert run_cli("export", ray_model, "--decoder-only", "--output", tmp_path / "a") == 1
    assert "has no pinned weights" in capsys.readouterr().err


def test_dinov2_model_gets_no_correction_or_sharpening():
    swin = create_random_model(refiner=False).metadata
    dinov2 = dataclasses.replace(swin, architecture=ARCHITECTURES["dinov2_small"])
    camera = Camera.from_fov(30, *IMAGE_SIZE)
    assert resolve_camera(IMAGE_SIZE, swin, camera, None).correction > 2
    assert resolve_camera(IMAGE_SIZE, dinov2, camera, None)[:3] == (camera, "given", 1)
    assert [should_sharpen_depth(x, "stage1", None) for x in (swin, dinov2)] == [True, False]
    assert "focal length" not in describe_expected_input(dinov2)
