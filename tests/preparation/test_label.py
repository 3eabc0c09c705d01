import shutil

import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import binary_dilation

from modot_jax.config.schema import DataConfig
from modot_jax.data.splits import open_split
from modot_jax.io.masks import read_mask
from tests.factories import render_test_room, run_cli, save_array

SAMPLE = render_test_room(size=(96, 128))


def write_sample(root, depth=SAMPLE.depth, suffix=".npy"):
    save_array(root / "images/a.png", SAMPLE.image)
    save_array(root / f"depth/a{suffix}", depth)
    return root


def compute_matched_fraction(mask, reference):
    """Returns the fraction of the pixels of `mask` that are within one pixel of `reference`."""
    return (mask & binary_dilation(reference, np.ones((3, 3)))).sum() / mask.sum()


@pytest.mark.parametrize(
    ("depth", "suffix"),
    [
        (SAMPLE.depth[..., None], ".npy"),
        (np.rint(SAMPLE.depth * 1000).astype(np.uint16), ".PNG"),
        ((255 * SAMPLE.depth / SAMPLE.depth.max()).astype(np.uint8), ".png"),
    ],
    ids=["float meters", "uint16 without scale", "uint8"],
)
def test_label_matches_rendered_boundaries(tmp_path, depth, suffix):
    write_sample(tmp_path / "train", depth, suffix)
    assert run_cli("data", "label", tmp_path, "--fov", 65) == 0
    pixel_values = np.asarray(Image.open(tmp_path / "train/boundaries/a.png"))
    assert pixel_values.dtype == np.uint8 and set(pixel_values.ravel()) == {0, 255}
    assert compute_matched_fraction(pixel_values > 0, SAMPLE.boundary) > 0.8
    assert compute_matched_fraction(SAMPLE.boundary, pixel_values > 0) > 0.8
    assert not (tmp_path / "train/unknown").exists()


def test_label_never_replaces_user_label(tmp_path, capsys):
    label_path = save_array(write_sample(tmp_path) / "boundaries/a.npy", np.eye(96, 128))
    assert run_cli("data", "label", tmp_path) == 0
    assert "Kept the existing labels of 1 samples" in capsys.readouterr().out
    assert run_cli("data", "label", tmp_path, "--output", tmp_path / "new", "--orientation") == 0
    np.testing.assert_array_equal(np.load(label_path), np.eye(96, 128))
    assert (tmp_path / "new/orientations/a.png").exists()
    assert run_cli("data", "label", tmp_path, "--overwrite") == 1
    assert f"Cannot replace {label_path}" in capsys.readouterr().err
    np.testing.assert_array_equal(np.load(label_path), np.eye(96, 128))
    assert list(label_path.parent.iterdir()) == [label_path]


def test_overwrite_replaces_generated_labels_and_masks(tmp_path):
    assert (
        run_cli("data", "label", write_sample(tmp_path, SAMPLE.depth * (1 - np.eye(96, 128)))) == 0
    )
    paths = tmp_path / "boundaries/a.png", tmp_path / "unknown/a.png"
    assert all(read_mask(path).any() for path in paths)
    assert (
        run_cli("data", "label", write_sample(tmp_path, np.full((96, 128), 2.0)), "--overwrite")
        == 0
    )
    assert not any(read_mask(path).any() for path in paths)


def test_missing_depth_is_labeled_unknown(tmp_path, generator):
    has_depth = generator.random(SAMPLE.depth.shape) < 0.05
    assert run_cli("data", "label", write_sample(tmp_path, 2.0 * has_depth)) == 0
    sample = open_split(DataConfig(root=str(tmp_path)), "all")[0]
    assert not sample.boundary.any() and not sample.boundary_valid_mask[~has_depth].any()
    np.testing.assert_array_equal(sample.depth > 0, has_depth)


def test_label_reports_corrupt_sample_and_continues(tmp_path, capsys):
    (write_sample(tmp_path) / "depth/broken.npy").write_text("not an array")
    (tmp_path / "depth/.DS_Store").write_text("not an array")
    assert run_cli("data", "label", tmp_path) == 1
    assert "broken.npy" in capsys.readouterr().err
    assert [path.name for path in tmp_path.glob("boundaries/[!.]*")] == ["a.png"]


def test_contour_source_requires_its_segmentation(tmp_path):
    ids = np.zeros(SAMPLE.depth.shape, np.uint8)
    ids[:, 64:] = 1
    save_array(write_sample(tmp_path, np.where(ids, 3.0, 2.0)) / "semantics/a.png", ids)
    assert run_cli("data", "label", tmp_path, "--source", "instances") == 1
    assert run_cli("data", "label", tmp_path, "--source", "semantics") == 0
    assert set(read_mask(tmp_path / "boundaries/a.png").nonzero()[1]) == {63}


def test_label_handles_real_sensor_depth(real_data, tmp_path):
    for index in ("00000", "00050"):
        for directory, name in (
            ("images", f"rgb_{index}.jpg"),
            ("depth", f"sync_depth_{index}.png"),
        ):
            (tmp_path / directory).mkdir(exist_ok=True)
            shutil.copy(real_data / "nyu_raw" / name, tmp_path / directory / f"{index}{name[-4:]}")
    assert run_cli("data", "label", tmp_path, "--depth-scale", 1000, "--fov", 63) == 0
    sample = open_split(DataConfig(root=str(tmp_path), png_units_per_metre=1000), "all")[0]
    assert 0 < sample.boundary.mean() < 0.03
    assert not sample.boundary_valid_mask[sample.depth == 0].any()


def test_overwrite_keeps_user_unknown_mask(tmp_path):
    mask_path = save_array(write_sample(tmp_path) / "unknown/a.npy", np.eye(96, 128, dtype=bool))
    assert run_cli("data", "label", tmp_path) == 0
    assert run_cli("data", "label", tmp_path, "--overwrite") == 0
    assert list(mask_path.parent.iterdir()) == [mask_path] and read_mask(mask_path).sum() == 96


def test_missing_depth_is_added_only_to_copy_of_user_mask(tmp_path, capsys):
    depth, user_mask = SAMPLE.depth.copy(), np.eye(96, 128, dtype=bool)
    depth[:10, 100:] = 0
    root, output = write_sample(tmp_path / "data", depth), tmp_path / "labels"
    mask_path = save_array(root / "unknown/a.png", user_mask)
    assert run_cli("data", "label", root) == 1
    assert "--output" in capsys.readouterr().err and not (root / "boundaries").exists()
    np.testing.assert_array_equal(read_mask(mask_path), user_mask)

    assert run_cli("data", "label", root, "--output", output) == 0
    shutil.copytree(output, root, dirs_exist_ok=True)
    assert run_cli("data", "label", root, "--overwrite") == 0
    assert read_mask(mask_path)[user_mask | (depth == 0)].all()
