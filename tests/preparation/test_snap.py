"""`modot data snap`, and `modot data render --interiors`."""

import numpy as np
import pytest

from modot_jax.config.schema import DataConfig
from modot_jax.data.fingerprint import compute_sample_hashes
from modot_jax.data.splits import open_split
from tests.factories import run_cli, write_folder_dataset


def test_snap_relabels_only_the_training_split(tmp_path):
    source, output = tmp_path / "source", tmp_path / "output"
    assert run_cli("data", "render", source, "--count=2", "--size=96x128") == 0
    assert run_cli("data", "snap", source, "--output", output) == 0
    (train, test), (new_train, new_test) = (
        [open_split(DataConfig(root=str(root)), split) for split in ("train", "test")]
        for root in (source, output)
    )
    assert compute_sample_hashes(new_train) == compute_sample_hashes(train)
    assert new_train[0].camera == train[0].camera
    assert train[0].boundary[new_train[0].boundary].mean() > 0.7
    assert not new_test.has_boundaries
    np.testing.assert_array_equal(new_test[0].depth, test[0].depth)


def test_snap_rejects_samples_without_segmentation(tmp_path, capsys):
    source = write_folder_dataset(tmp_path / "source")
    assert run_cli("data", "snap", source, "--output", tmp_path / "output") == 1
    assert "has no segmentation" in capsys.readouterr().err
    assert not (tmp_path / "output").exists()


@pytest.mark.integration
def test_rendered_interiors_are_up_to_scale(tmp_path):
    assert run_cli("data", "render", tmp_path, "--interiors", "--count=1", "--size=48x64") == 0
    dataset = open_split(DataConfig(root=str(tmp_path)), "train")
    assert dataset.scale == "up_to_scale" and dataset[0].boundary.any()
