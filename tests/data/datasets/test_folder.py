"""Tests the reader of the "folder" layout."""

import numpy as np
import pytest

from modot_jax.errors import InputError
from tests.data.helpers import open_all_split, open_layout
from tests.factories import (
    render_test_room,
    run_cli,
    save_array,
    write_folder_dataset,
)

SAMPLE = render_test_room()


def test_png_depth_requires_scale(tmp_path):
    sample = render_test_room()
    save_array(tmp_path / "images/scene/a.1.JPG", sample.image)
    save_array(tmp_path / "depth/scene/a.1.PNG", np.round(sample.depth * 1000).astype(np.uint16))
    (tmp_path / "images/._a.jpg").write_text("not an image")
    with pytest.raises(InputError, match="png_units_per_metre"):
        open_all_split(tmp_path)

    (tmp_path / "dataset.json").write_text('{"png_units_per_metre": 1000, "fov_degrees": 65}')
    dataset = open_all_split(tmp_path)
    assert not dataset.has_boundaries and dataset[0].camera == sample.camera
    np.testing.assert_allclose(dataset[0].depth, sample.depth, atol=5.1e-4)

    overridden = open_all_split(tmp_path, png_units_per_metre=500, intrinsics=(9, 9, 24, 16))[0]
    np.testing.assert_allclose(overridden.depth, 2 * dataset[0].depth)
    assert overridden.camera.fx == 9

    (tmp_path / "dataset.json").write_text('{"png_unit_per_metre": 1000}')
    with pytest.raises(InputError, match="Did you mean png_units_per_metre"):
        open_all_split(tmp_path)


def test_metadata_file_name_is_case_insensitive(tmp_path):
    write_folder_dataset(tmp_path, 1)
    (tmp_path / "Dataset.JSON").write_text('{"depth_kind": "ray"}')
    assert open_all_split(tmp_path).depth_kind == "ray"

    if not (tmp_path / "dataset.json").exists():  # It exists on a case-insensitive file system.
        (tmp_path / "dataset.json").write_text("{}")
        with pytest.raises(InputError, match="both describe"):
            open_all_split(tmp_path)


def test_optional_labels_are_read(tmp_path):
    expected = render_test_room()
    write_folder_dataset(tmp_path, 1)
    mask = np.arange(expected.depth.size).reshape(expected.depth.shape) % 3 > 0
    save_array(tmp_path / "masks/room0.png", mask)
    save_array(tmp_path / "instances/room0.png", expected.instances.astype(np.uint16))
    save_array(
        tmp_path / "normals/room0.png", np.round((expected.normals + 1) * 127.5).astype(np.uint8)
    )
    sample = open_all_split(tmp_path)[0]
    np.testing.assert_array_equal(sample.depth, expected.depth * mask)
    np.testing.assert_array_equal(sample.boundary_valid_mask, mask)
    np.testing.assert_array_equal(sample.instances, expected.instances)
    np.testing.assert_allclose(sample.normals, expected.normals, atol=0.005)


@pytest.mark.parametrize(
    ("path", "values", "message"),
    [
        ("images/extra.png", np.zeros((2, 2), np.uint8), "extra.png or .npy is missing"),
        ("images/room0.jpg", np.zeros((2, 2), np.uint8), "share a stem"),
        ("depth/room0.npy", np.ones((2, 2)), r"room0.npy has shape \(2, 2\)"),
        ("depth/room0.npy", np.ones((32, 48), np.uint16), "must be float metres"),
        (
            "masks/room0.jpg",
            np.ones((32, 48), np.uint8),
            "Unsupported file format: .*masks/room0.jpg",
        ),
    ],
)
def test_errors_name_the_file(tmp_path, path, values, message):
    save_array(write_folder_dataset(tmp_path, 1) / path, values)
    with pytest.raises(InputError, match=message):
        open_all_split(tmp_path)[0]


def test_relative_depth_is_normalized(tmp_path):
    save_array(tmp_path / "images/a.png", render_test_room().image[:1, :3])
    save_array(tmp_path / "depth/a.png", np.array([[0, 1, 255]], np.uint8))
    dataset = open_all_split(tmp_path, depth_scale="up_to_scale")
    assert not dataset.is_metric
    np.testing.assert_allclose(dataset[0].depth, [[0, 1.5 / 255, 255.5 / 255]], rtol=1e-6)


def test_disparity_allows_negative_and_missing_values(tmp_path, capsys):
    save_array(tmp_path / "images/a.png", SAMPLE.image[:1, :4])
    save_array(tmp_path / "depth/a.npy", np.array([[-2, 0, 8, np.nan]]))
    (tmp_path / "dataset.json").write_text('{"depth_scale": "affine_disparity"}')
    depth = open_layout(tmp_path, "folder", "all")[0].depth[0]
    np.testing.assert_allclose(1 / depth[:3] - 1 / 510, [0, 0.2, 1], atol=1e-6)
    assert depth[3] == 0
    assert run_cli("data", "label", tmp_path) == 1
    assert "size of a depth discontinuity is unknown" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("root", "directories"),
    [("test", ["."]), ("test", ["test"]), (".", ["train", "test"]), (".", [".", "test"])],
)
def test_dataset_json_is_found_in_split_or_parent(tmp_path, root, directories):
    write_folder_dataset(tmp_path / "train", 1)
    write_folder_dataset(tmp_path / "test", 1, first_index=1)
    for directory in directories:
        (tmp_path / directory / "dataset.json").write_text('{"depth_kind": "ray"}')
    assert open_all_split(tmp_path / root).depth_kind == "ray"


@pytest.mark.parametrize(
    ("kinds", "message"),
    [
        ({"test": "ray"}, "differ in their dataset.json"),
        ({".": "planar", "train": "ray"}, "disagree on depth_kind"),
        ({"train/depth": "ray"}, "depth/dataset.json is not read there"),
    ],
)
def test_conflicting_dataset_json_is_rejected(tmp_path, kinds, message):
    write_folder_dataset(tmp_path / "train", 1)
    write_folder_dataset(tmp_path / "test", 1, first_index=1)
    for directory, kind in kinds.items():
        (tmp_path / directory / "dataset.json").write_text(f'{{"depth_kind": "{kind}"}}')
    with pytest.raises(InputError, match=message):
        open_all_split(tmp_path)


def test_scale_without_integer_files_is_rejected(tmp_path):
    write_folder_dataset(tmp_path / "test", 1)
    with pytest.raises(InputError, match="png_units_per_metre=1000 applies to integer files"):
        open_layout(tmp_path, "folder", "test", png_units_per_metre=1000)
    save_array(tmp_path / "train/depth/a.png", np.ones((2, 2), np.uint16))
    assert len(open_layout(tmp_path, "folder", "test", png_units_per_metre=1000)) == 1
