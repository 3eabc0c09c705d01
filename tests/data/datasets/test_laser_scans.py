"""Tests the DIODE, KITTI and Make3D readers."""

import numpy as np
import pytest
import scipy.io

from modot_jax.errors import InputError
from modot_jax.geometry import Camera
from tests.data.helpers import open_layout
from tests.factories import (
    render_test_room,
    save_array,
)

SAMPLE = render_test_room()


def test_diode_applies_depth_mask(tmp_path):
    for part in ("indoors", "outdoor"):
        stem = f"val/{part}/scene_00019/scan_00183/00019_00183_{part}_000_010"
        save_array(tmp_path / f"{stem}.png", SAMPLE.image)
        save_array(tmp_path / f"{stem}_depth.npy", SAMPLE.depth[..., None])
        save_array(tmp_path / f"{stem}_depth_mask.npy", np.triu(np.ones_like(SAMPLE.depth)))
    assert [len(open_layout(root, "diode")) for root in (tmp_path, tmp_path / "val/indoors")] == [
        2,
        1,
    ]
    np.testing.assert_array_equal(open_layout(tmp_path, "diode")[0].depth, np.triu(SAMPLE.depth))


def test_kitti_applies_garg_crop(tmp_path):
    directory = tmp_path / "depth_selection/val_selection_cropped"
    name = "2011_09_26_drive_0002_sync_{}_0000000005_image_02"
    save_array(directory / f"image/{name.format('image')}.png", np.zeros((352, 1216, 3), "u1"))
    depth = directory / f"groundtruth_depth/{name.format('groundtruth_depth')}.png"
    save_array(depth, np.full((352, 1216), 2688, "u2"))
    (directory / "intrinsics").mkdir()
    (directory / f"intrinsics/{name.format('image')}.txt").write_text(
        "721 0 596 0 722 149 0 0 1 \n"
    )
    (sample,) = open_layout(tmp_path, "kitti")
    assert (sample.depth[143:349, 43:1172] == 10.5).all()
    assert np.count_nonzero(sample.depth) == 206 * 1129
    assert sample.camera == Camera(721, 722, 596, 149)
    (directory / f"intrinsics/{name.format('image')}.txt").write_text("721 0 0 0 722 0 596 149 1")
    with pytest.raises(InputError, match=r"\.txt: .* transposed"):
        open_layout(tmp_path, "kitti")[0]
    save_array(depth, np.full((352, 1216), 10, "u1"))
    with pytest.raises(InputError, match="16 bits"):
        open_layout(tmp_path, "kitti")[0]


@pytest.mark.parametrize("transposed", [False, True])
def test_make3d_resizes_scan_and_derives_camera(tmp_path, transposed):
    y, x = np.meshgrid(np.linspace(5, -5, 55), np.linspace(-4, 4, 305), indexing="ij")
    grid = np.dstack([y, x, np.full_like(x, 10), np.sqrt(x**2 + y**2 + 100)])
    grid[0, :, 3] = 81
    save_array(tmp_path / "Test134/img-a-p-1t0.jpg", SAMPLE.image)
    (tmp_path / "Gridlaserdata").mkdir()
    stored = {"Position3DGrid": grid.swapaxes(0, 1) if transposed else grid}
    scipy.io.savemat(tmp_path / "Gridlaserdata/depth_sph_corr-a-p-1t0.mat", stored)
    sample = open_layout(tmp_path, "make3d")[0]
    assert sample.image.shape == (460, 345, 3) and not sample.depth[0].any()
    np.testing.assert_allclose(
        sample.convert_depth("ray", "planar", sample.depth)[9:], 10, rtol=0.01
    )
