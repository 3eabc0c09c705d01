"""Tests the Hypersim and OB-Hypersim readers."""

import shutil

import h5py
import numpy as np
import pytest

from modot_jax.config.schema import DataConfig
from modot_jax.data.datasets.hypersim import CAMERAS_FILE, CameraTable, apply_tone_mapping
from modot_jax.data.splits import (
    open_split,
)
from modot_jax.errors import InputError
from modot_jax.geometry import Camera
from modot_jax.io.arrays import read_hdf5
from tests.data.helpers import create_listed_config
from tests.factories import (
    render_test_room,
    save_array,
    save_hdf5,
    write_hypersim,
)

FIRST_FRAME_PATH = "ai_001_000/images/scene_cam_00_{}/frame.0000.{}"


def open_hypersim(root, split="train", **fields):
    return open_split(DataConfig(layout="hypersim", root=str(root), **fields), split)


def test_hypersim_reads_raw_frame(tmp_path):
    dataset = open_hypersim(write_hypersim(tmp_path, {"train": 1}))
    sample, expected = dataset[0], render_test_room()
    assert (dataset.split, dataset.depth_kind) == ("train", "ray")
    np.testing.assert_allclose(
        sample.convert_depth("ray", "planar", sample.depth), expected.depth, 1e-3
    )
    np.testing.assert_array_equal(sample.instances, expected.instances)
    assert np.corrcoef(sample.image.ravel(), expected.image.ravel())[0, 1] > 0.98

    save_array(
        tmp_path / FIRST_FRAME_PATH.format("final_preview", "tonemap.jpg"), 0 * expected.image
    )
    assert not open_hypersim(tmp_path)[0].image.any()


def test_tone_mapping_scales_90th_percentile():
    radiance = np.linspace(0, 50, 101)[None, :, None].repeat(3, 2)
    has_geometry = np.ones((1, 101), bool)
    assert apply_tone_mapping(radiance, has_geometry)[0, [0, 45, 90], 0].tolist() == [
        0,
        round(204 * 0.5 ** (1 / 2.2)),
        204,
    ]
    assert not apply_tone_mapping(radiance * 1e-7, has_geometry).any()
    assert apply_tone_mapping(np.full((1, 1, 3), np.nan), ~has_geometry[:, :1]).tolist() == [
        [[0, 0, 0]]
    ]


def test_tilt_shift_rays_match_matrix():
    matrix = np.array([[0.579607, 0, -0.069553], [0, 0.434687, 0.092733], [0, 0.004054, -1.003909]])
    camera = CameraTable({"a": matrix}).get_camera("hypersim/a/cam_00/tonemap/0000", 6, 8)
    v, u = np.meshgrid(
        1 - (2 * np.arange(6) + 1) / 6, (2 * np.arange(8) + 1) / 8 - 1, indexing="ij"
    )
    rays = np.einsum("ij,jhw->ihw", matrix, [u, v, np.ones_like(u)])
    np.testing.assert_allclose(camera.compute_rays(6, 8), rays / -rays[2], atol=1e-6)


@pytest.mark.parametrize("focal_px", [30.0, 90.0])
def test_ray_depth_of_plane_converts_to_constant(focal_px):
    y, x = np.mgrid[-10:11, -15:16]
    distance = 2 * np.sqrt(1 + (x**2 + y**2) / focal_px**2)
    planar = Camera(focal_px, focal_px, 15, 10).convert_depth(distance, "ray", "planar")
    np.testing.assert_allclose(planar, 2, rtol=1e-6)


def test_nan_depth_is_unlabeled(tmp_path):
    write_hypersim(tmp_path, {"train": 1})
    save_hdf5(
        tmp_path / FIRST_FRAME_PATH.format("geometry_hdf5", "depth_meters.hdf5"),
        np.full((32, 48), np.nan),
    )
    sample = open_hypersim(tmp_path)[0]
    assert not sample.depth.any() and sample.image.any()


def test_partial_download_is_reported(tmp_path):
    write_hypersim(tmp_path, {"train": 12})
    for path in tmp_path.rglob("frame.0011.*"):
        path.unlink()
    assert open_hypersim(tmp_path).split == "train (11 of its 12 frames)"
    for path in tmp_path.rglob("*.depth_meters.hdf5"):
        path.unlink()
    with pytest.raises(InputError) as error:
        open_hypersim(tmp_path)
    assert all(f"frame.{index:04d}.depth_meters" in str(error.value) for index in range(11))


def test_hypersim_reads_real_frame_and_metadata(real_data, tmp_path):
    source = real_data / "hypersim"
    shutil.copytree(source / "ai_037_002", tmp_path / "ai_037_002")
    color_path = "ai_037_002/images/scene_cam_00_final_hdf5/frame.0000.color.hdf5"
    save_hdf5(tmp_path / color_path, read_hdf5(source / "frame0003/frame.0003.color.hdf5"))
    (tmp_path / "list.txt").write_text("hypersim/ai_037_002/cam_00/tonemap/0000")
    metadata = source / "metadata"
    sample = open_hypersim(
        tmp_path, train_list=str(tmp_path / "list.txt"), hypersim_metadata=str(metadata)
    )[0]
    assert sample.image.shape == (768, 1024, 3) and 100 < sample.image.mean() < 200
    assert sample.camera.cy == pytest.approx(383.5 + 384 * 0.092733 / 0.434687, abs=0.01)
    assert len(CameraTable.from_csv(metadata / CAMERAS_FILE).by_scene) == 482


def test_ob_hypersim_merges_boundaries_and_contours(tmp_path):
    sample, directory = render_test_room(), tmp_path / "hypersim/ai_001_001/cam_00"
    contour = np.eye(*sample.depth.shape, dtype=bool)
    save_array(directory / "tonemap/0003.jpg", sample.image)
    save_array(directory / "ob/0003.png", sample.boundary)
    save_array(directory / "instance_contour/0003.png", contour)
    stored = sample.depth.astype(np.float16)
    stored[0, :2] = np.nan, np.inf
    (directory / "depth_hdf5").mkdir()
    with h5py.File(directory / "depth_hdf5/0003.hdf5", "w") as file:
        file.create_dataset("dataset", data=stored, compression="gzip")

    line = "hypersim/ai_001_001/cam_00/tonemap/0003"
    dataset = open_split(create_listed_config(tmp_path, "ob_hypersim", line), "train")
    assert (dataset.is_metric, dataset.depth_kind) == (True, "ray")
    np.testing.assert_array_equal(dataset[0].boundary, sample.boundary | contour)
    np.testing.assert_array_equal(dataset[0].depth, np.where(np.isfinite(stored), stored, 0))
