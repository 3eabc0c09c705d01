"""Tests the generation of boundary labels from samples."""

import numpy as np
import pytest

from modot_jax.config.schema import DataConfig
from modot_jax.data.splits import open_for_training
from modot_jax.errors import InputError
from tests.data.helpers import open_all_split
from tests.factories import (
    render_test_room,
    run_cli,
    save_array,
    write_folder_dataset,
)


def test_train_labels_are_generated_on_read(tmp_path):
    write_folder_dataset(tmp_path, 2, boundaries=False)
    splits = open_for_training(DataConfig(root=str(tmp_path), train_labels="occlusions"))
    assert splits.train.has_boundaries and splits.train[0].boundary.any()
    assert not splits.test.has_boundaries
    with pytest.raises(InputError, match="has no instances"):
        open_for_training(DataConfig(root=str(tmp_path), train_labels="instances")).train[0]


def test_masked_pixels_are_not_background(tmp_path):
    depth, mask = np.full((32, 48), 2, np.float32), np.ones((32, 48), bool)
    depth[4:10, 4:10], mask[16:24, 20:40] = 0, False
    save_array(tmp_path / "images/a.png", render_test_room().image)
    save_array(tmp_path / "depth/a.npy", depth)
    save_array(tmp_path / "masks/a.png", mask)
    assert run_cli("data", "label", tmp_path, "--holes-are-far") == 0

    expected_boundary, expected_valid = np.zeros_like(mask), np.ones_like(mask)
    expected_boundary[[3, 10], 4:10] = expected_boundary[4:10, [3, 10]] = True
    expected_valid[15:25, 19:41] = False
    sample = open_all_split(tmp_path)[0]
    np.testing.assert_array_equal(sample.boundary, expected_boundary)
    np.testing.assert_array_equal(sample.boundary_valid_mask, expected_valid)
