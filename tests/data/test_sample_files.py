"""Tests the alignment of labels and cameras with images that have an EXIF orientation."""

import numpy as np
import pytest
from PIL import Image

from modot_jax.config.schema import DataConfig
from modot_jax.data.splits import open_split
from modot_jax.errors import InputError
from modot_jax.evaluation.ground_truth import open_ground_truth
from modot_jax.geometry import Camera
from tests.factories import render_test_room, save_array
from tests.io.encoders import make_exif

SAMPLE = render_test_room()
# By orientation, the transform from the displayed to the stored pixels.
TO_STORED = {
    5: lambda x: x.swapaxes(0, 1),
    6: np.rot90,
    7: lambda x: x[::-1, ::-1].swapaxes(0, 1),
    8: lambda x: np.rot90(x, -1),
}


def write_tagged_png(path, values, orientation):
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(np.ascontiguousarray(values)).save(path, exif=make_exif(orientation))


def read_first_sample(root, **fields):
    return open_split(DataConfig(root=str(root), **fields), "all")[0]


@pytest.mark.parametrize("orientation", TO_STORED)
@pytest.mark.parametrize("is_depth_stored", [False, True])
def test_labels_follow_exif_orientation(tmp_path, orientation, is_depth_stored):
    to_stored = TO_STORED[orientation]
    write_tagged_png(tmp_path / "images/a.png", to_stored(SAMPLE.image), orientation)
    save_array(
        tmp_path / "depth/a.npy", to_stored(SAMPLE.depth) if is_depth_stored else SAMPLE.depth
    )
    save_array(tmp_path / "boundaries/a.npy", to_stored(SAMPLE.boundary))
    sample = read_first_sample(tmp_path)
    for name in ("image", "depth", "boundary"):
        np.testing.assert_array_equal(getattr(sample, name), getattr(SAMPLE, name), err_msg=name)
    for task in ("depth", "boundary"):
        target = open_ground_truth(tmp_path, task, DataConfig(), allow_unscaled=False)[0]
        np.testing.assert_array_equal(getattr(target, task), getattr(SAMPLE, task))


def compute_rays(camera, shape):
    """Returns (H, W, 3) with x right, y up and z towards the camera, as normals have."""
    y, x = np.indices(shape)
    return np.dstack([(x - camera.cx) / camera.fx, (camera.cy - y) / camera.fy, -np.ones(shape)])


@pytest.mark.parametrize("orientation", TO_STORED)
def test_camera_and_normals_follow_exif_orientation(tmp_path, orientation):
    intrinsics = (40.0, 45.0, 22.0, 17.0)
    write_tagged_png(tmp_path / "images/a.png", SAMPLE.image, orientation)
    save_array(tmp_path / "depth/a.npy", SAMPLE.depth)
    save_array(tmp_path / "normals/a.npy", compute_rays(Camera(*intrinsics), SAMPLE.depth.shape))
    sample = read_first_sample(tmp_path, intrinsics=intrinsics)
    np.testing.assert_allclose(sample.normals, compute_rays(sample.camera, (48, 32)), atol=1e-6)


@pytest.mark.parametrize(("orientation", "width"), [(2, 48), (3, 48), (4, 48), (6, 32)])
def test_ambiguous_orientation_is_rejected(tmp_path, orientation, width):
    write_tagged_png(tmp_path / "images/a.png", SAMPLE.image[:, :width], orientation)
    save_array(tmp_path / "depth/a.npy", SAMPLE.depth[:, :width])
    with pytest.raises(InputError, match=rf"EXIF orientation {orientation} and .*a\.npy has none"):
        read_first_sample(tmp_path)


def test_tagged_label_is_rotated_once(tmp_path):
    values = np.rint(1000 * SAMPLE.depth).astype(np.uint16)
    write_tagged_png(tmp_path / "images/a.png", SAMPLE.image[::-1, ::-1], 3)
    write_tagged_png(tmp_path / "depth/a.png", values[::-1, ::-1], 3)
    sample = read_first_sample(tmp_path, png_units_per_metre=1000)
    np.testing.assert_allclose(sample.depth, SAMPLE.depth, atol=1e-3)
