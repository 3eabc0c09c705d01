"""Training on several datasets, each with its own depth scale."""

import itertools
import json

import jax
import numpy as np
import pytest

from modot_jax.config import load_config
from modot_jax.data.splits import open_for_training
from modot_jax.errors import InputError
from modot_jax.losses.depth import (
    align_target_scale,
    compute_scale_invariant_loss,
    compute_silog_loss,
)
from modot_jax.training.loop import _create_batch_iterator
from modot_jax.training.setup import create_training_setup
from tests.factories import CONFIG_DIRECTORY, render_test_room, save_array, write_folder_dataset


def create_setup(tmp_path, extra_metadata, weight="0.5"):
    main, extra = tmp_path / "main", tmp_path / "extra"
    if not main.exists():
        write_folder_dataset(main)
        write_folder_dataset(extra, first_index=10)
    (extra / "dataset.json").write_text(json.dumps(extra_metadata))
    overrides = {
        "data.root": str(main), "data.fov_degrees": "90", "data.random_flip": "false",
        "data.extra_roots": str(extra), "data.extra_weights": weight, "stage1.batch_size": "3",
    }  # fmt: skip
    config = load_config(CONFIG_DIRECTORY / "folder.py", overrides)
    return create_training_setup(config, open_for_training(config.data).train)


def test_extra_samples_are_interleaved_by_weight_and_flagged(tmp_path):
    setup = create_setup(tmp_path, {"depth_scale": "up_to_scale"})
    batches = list(_create_batch_iterator(setup, "stage1", range(8)))
    extra_images = [render_test_room(index).image.tobytes() for index in range(10, 15)]
    flags = np.concatenate([batch.has_unknown_scale for batch in batches])
    images = itertools.chain.from_iterable(batch.image for batch in batches)
    assert [image.tobytes() in extra_images for image in images] == flags.tolist()
    assert flags.sum() == 8
    resumed = next(_create_batch_iterator(setup, "stage1", range(5, 8)))
    np.testing.assert_array_equal(resumed.image, batches[5].image)
    assert len(setup.training_hashes) == 8


def test_metric_extra_depth_is_converted_to_main_camera(tmp_path):
    (extra,) = create_setup(tmp_path, {"fov_degrees": 2 * np.degrees(np.arctan(0.5))}).extra_sets
    np.testing.assert_allclose(extra.dataset[0].depth, render_test_room(10).depth / 2, rtol=1e-5)


def test_fingerprint_covers_extra_labels(tmp_path):
    fingerprint = create_setup(tmp_path, {}).train_fingerprint
    save_array(tmp_path / "extra/depth/room10.npy", 2 * render_test_room(10).depth)
    assert create_setup(tmp_path, {}).train_fingerprint != fingerprint


@pytest.mark.parametrize(
    ("metadata", "weight", "message"),
    [
        ({"depth_scale": "affine_disparity"}, "1", "cannot be mixed"),
        ({}, "1,2", "one positive number for each"),
        ({}, "0", "one positive number for each"),
    ],
)
def test_invalid_mixture_is_rejected(tmp_path, metadata, weight, message):
    with pytest.raises(InputError, match=message):
        create_setup(tmp_path, metadata, weight)


def test_aligned_target_makes_silog_scale_invariant(generator):
    predicted, target = generator.uniform(1, 5, (2, 1, 6, 8)).astype(np.float32)
    target[0, 0] = 0

    def compute_loss(predicted, flag):
        aligned = align_target_scale(predicted, 7 * target, np.array([flag]))
        return compute_silog_loss(predicted, aligned)

    actual = jax.value_and_grad(compute_loss)(predicted, True)
    expected = jax.value_and_grad(compute_scale_invariant_loss)(predicted, target)
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_allclose(a, b, atol=1e-6)
    assert compute_loss(predicted, False) == compute_silog_loss(predicted, 7 * target)
