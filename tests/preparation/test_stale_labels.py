"""A generated boundary label is rejected or regenerated once its depth file has changed."""

import numpy as np
import pytest

from modot_jax.config.schema import DataConfig
from modot_jax.data.splits import open_split
from modot_jax.errors import InputError
from modot_jax.io.masks import read_mask
from tests.factories import render_test_room, run_cli, save_array, write_folder_dataset


@pytest.fixture
def root(tmp_path):
    """A dataset whose depth file for room0 was replaced after its labels were generated."""
    root = write_folder_dataset(tmp_path / "data", 2, boundaries=False)
    assert run_cli("data", "label", root, "--source=depth_edges", "--orientation") == 0
    save_array(root / "depth/room0.npy", render_test_room(1).depth)
    return root


def open_all_samples(root):
    return open_split(DataConfig(root=str(root)), "all")


def test_open_rejects_stale_label_after_rename(root):
    for path in list(root.glob("*/room0.*")):
        path.rename(path.with_stem("renamed"))
    with pytest.raises(InputError, match=r"of 1 generated boundary labels .*renamed\.png"):
        open_all_samples(root)


def test_score_rejects_stale_label(root, capsys):
    assert (
        run_cli("score", "boundaries", "--predictions", root / "boundaries", "--truth", root) == 1
    )
    assert "Run `modot data label`" in capsys.readouterr().err


def test_label_regenerates_only_stale_labels_with_recorded_options(root, capsys):
    assert run_cli("data", "label", root) == 0
    assert "Kept the existing labels of 1 samples" in capsys.readouterr().out
    for directory in ("boundaries", "orientations"):
        actual, expected = (root / directory / f"room{index}.png" for index in range(2))
        assert actual.read_bytes() == expected.read_bytes()
    assert len(open_all_samples(root)) == 2


def test_edited_label_is_never_stale(root):
    path = save_array(root / "boundaries/room0.png", np.eye(32, 48, dtype=bool))
    assert run_cli("data", "label", root) == 0
    np.testing.assert_array_equal(read_mask(path), np.eye(32, 48))
    assert len(open_all_samples(root)) == 2
