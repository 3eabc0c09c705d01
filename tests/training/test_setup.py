"""The depth format, image size and compatibility checks of `TrainingSetup`."""

import contextlib
import dataclasses
import pickle

import numpy as np
import pytest

from modot_jax.config import load_config
from modot_jax.config.schema import Config, DataConfig
from modot_jax.data.splits import open_for_training, open_split
from modot_jax.errors import InputError
from modot_jax.geometry import Camera, DepthFormat
from modot_jax.inference.preprocessing import resolve_camera, select_network_size
from modot_jax.training.setup import check_refiner_compatibility, create_training_setup
from modot_jax.weights.model_io import ModelMetadata, TrainedHeads, TrainingImages, write_model
from tests.factories import (
    CONFIG_DIRECTORY,
    IMAGE_SIZE,
    create_random_model,
    save_array,
    write_folder_dataset,
)

SCALE_INVARIANT_LOSS = {"loss.depth_weight": "0", "loss.scale_invariant_weight": "1"}


def create_setup(scale, *losses, has_boundaries=True, **extra_overrides):
    overrides = {"data.rooms.train_count": 1, "loss.depth_weight": 0}
    overrides |= {f"loss.{name}_weight": 1 for name in losses} | extra_overrides
    config = load_config(CONFIG_DIRECTORY / "demo.py", {k: str(v) for k, v in overrides.items()})
    train_set = open_for_training(config.data).train
    return create_training_setup(
        config, dataclasses.replace(train_set, scale=scale, has_boundaries=has_boundaries)
    )


@pytest.mark.parametrize(
    ("scale", "losses", "unit"),
    [
        ("metric", ["depth", "ranking"], "metres"),
        ("metric", ["scale_invariant", "gradient"], "relative"),
        ("metric", ["ranking"], "affine"),
        ("one_unit", ["depth"], "relative"),
        ("up_to_scale", ["scale_invariant"], "relative"),
        ("up_to_scale", ["affine_invariant"], "affine"),
        ("affine_disparity", ["ranking", "gradient"], "affine"),
    ],
)
def test_output_unit_depends_on_labels_and_losses(scale, losses, unit):
    assert create_setup(scale, *losses).depth.output_unit == unit


@pytest.mark.parametrize(
    ("scale", "loss"),
    [
        ("up_to_scale", "depth"),
        ("affine_disparity", "depth"),
        ("affine_disparity", "scale_invariant"),
    ],
)
def test_setup_rejects_incompatible_loss(scale, loss):
    with pytest.raises(InputError, match=f"incompatible with loss.{loss}_weight"):
        create_setup(scale, loss, "ranking")


def test_boundary_pairs_need_boundaries():
    with pytest.raises(InputError, match="needs boundary labels"):
        create_setup("metric", "ranking", has_boundaries=False, **{"loss.pairs.boundary": 3})


def test_fine_tuning_updates_depth_unit(tmp_path):
    metric, affine = (
        DepthFormat(2.0, "planar", 0.01, 30),
        DepthFormat(None, "planar", 0.01, 30, "scale_and_shift"),
    )
    write_model(create_random_model(metric), tmp_path)
    assert create_setup("metric", "depth", init_from=tmp_path).depth == metric
    assert create_setup("affine_disparity", "ranking", init_from=tmp_path).depth == affine
    write_model(create_random_model(affine), tmp_path)
    assert create_setup("metric", "depth", init_from=tmp_path).depth.metres_per_unit == 1


def create_setup_for_sizes(root, sizes, overrides=None):
    for name, size in [
        *((f"train/{{}}/{i}", x) for i, x in enumerate(sizes)),
        ("test/{}/a", (8, 8)),
    ]:
        save_array(root / f"{name.format('images')}.png", np.zeros((*size, 3), np.uint8))
        save_array(root / f"{name.format('depth')}.npy", np.full(size, 2, np.float32))
    overrides = {"data.root": str(root), "data.fov_degrees": "60"} | (overrides or {})
    config = load_config(CONFIG_DIRECTORY / "folder.py", overrides)
    return create_training_setup(config, open_for_training(config.data).train)


@pytest.mark.parametrize(
    ("sizes", "expected_size", "were_resized"),
    [([(1200, 1600)], (948, 1264), True), ([(48, 64), (48, 64), (1200, 1600)], (48, 64), False)],
    ids=["all large", "one large"],
)
def test_large_images_train_at_prediction_scale(tmp_path, sizes, expected_size, were_resized):
    setup = create_setup_for_sizes(tmp_path, sizes)
    sample = pickle.loads(pickle.dumps(setup.train_set))[len(sizes) - 1]
    assert sample.image.shape[:2] == sample.depth.shape == expected_size
    assert sample.camera.get_fov_degrees(expected_size[1]) == pytest.approx(60)
    assert setup.training_images == TrainingImages(*expected_size, 60, were_resized)
    assert select_network_size((1200, 1600), setup.training_images, "working") == expected_size


def test_refiner_keeps_image_scale_of_frozen_stage1(tmp_path):
    model, images = create_random_model(), TrainingImages(1200, 1600, 60)
    metadata = dataclasses.replace(model.metadata, training_images=images)
    write_model(dataclasses.replace(model, metadata=metadata), tmp_path / "model")
    overrides = {"init_from": str(tmp_path / "model"), "stage1.steps": "0"}
    setup = create_setup_for_sizes(tmp_path / "data", [(1200, 1600)], overrides)
    assert setup.training_images == images and setup.train_set[0].depth.shape == (1200, 1600)


@pytest.mark.parametrize(
    ("source_images", "overrides", "message"),
    [
        (TrainingImages(32, 48, 60.5), {}, None),
        (TrainingImages(64, 96, 60), {}, None),
        (TrainingImages(32, 48, None), {}, None),
        (TrainingImages(32, 48, 90), {}, "1.732 times its normalized focal length"),
        (TrainingImages(48, 32, 60), {}, "1.500 times its normalized focal length"),
        (TrainingImages(32, 48, 90), SCALE_INVARIANT_LOSS, None),
        (TrainingImages(32, 48, 60, were_resized=True), {}, "data.short_side=32"),
    ],
    ids=["close", "larger", "unknown", "wider", "portrait", "scale-invariant loss", "resized"],
)
def test_refiner_compatibility_compares_images(tmp_path, source_images, overrides, message):
    setup = create_setup_for_sizes(tmp_path, [(32, 48)], overrides)
    setup = dataclasses.replace(
        setup, train_set=dataclasses.replace(setup.train_set, has_boundaries=True)
    )
    source = ModelMetadata(
        setup.architecture, setup.depth, TrainedHeads(True, False), source_images
    )
    with pytest.raises(InputError, match=message) if message else contextlib.nullcontext():
        check_refiner_compatibility(setup, source)


def test_only_hr_wsi_samples_patented_edge_pairs():
    preset_names = [
        path.stem for path in CONFIG_DIRECTORY.glob("*.py") if load_config(path).loss.pairs.edge
    ]
    assert preset_names == ["hr_wsi"]
    assert not any("pairs.edge" in path.read_text() for path in CONFIG_DIRECTORY.glob("sweeps/*"))


def test_fine_tuning_rejects_ablation_change(tmp_path):
    write_model(create_random_model(), tmp_path)
    with pytest.raises(InputError, match="cannot change"):
        create_setup("metric", "depth", init_from=tmp_path, **{"model.casm": "none"})


def test_training_camera_with_non_square_pixels_needs_no_correction(tmp_path):
    intrinsics = (36.0, 48.0, 23.5, 15.5)
    data = DataConfig(root=str(write_folder_dataset(tmp_path)), intrinsics=intrinsics)
    setup = create_training_setup(Config(data=data), open_split(data, "train"))
    metadata = dataclasses.replace(
        create_random_model().metadata, training_images=setup.training_images
    )
    given = resolve_camera(IMAGE_SIZE, metadata, Camera(*intrinsics), None)
    assert given.correction == pytest.approx(1, abs=3e-3)
    default = resolve_camera(IMAGE_SIZE, metadata, None, None).camera
    assert (default.fx, default.fy) == pytest.approx(intrinsics[:2], rel=3e-3)
