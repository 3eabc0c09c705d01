import h5py
import numpy as np
from PIL import Image
from scipy import ndimage

from benchmarks.labelling import score_labels
from modot_jax.geometry import Camera
from modot_jax.labeling import MAX_NOISE_SCORE, compute_noise_score, label_occlusions

KINECT_CAMERA = Camera(518.86, 519.47, 325.58, 253.74)


def read_pixels(path):
    return np.asarray(Image.open(path), np.float32)


def test_ob_future_labels_match_ground_truth(real_data):
    directory = real_data / "ob_future/00052"
    pixel_values = read_pixels(directory / "bdepth.png")
    depth = (pixel_values + 0.5) * (pixel_values < 255)
    camera = Camera.from_fov(60, *depth.shape)
    labels = label_occlusions(
        depth, "planar", camera, is_metric=False, missing_depth_is_background=True
    )
    assert score_labels(labels.boundary, read_pixels(directory / "dis_fOB.png").any(2)) > 0.85


def test_hypersim_labels_are_not_noisy(real_data):
    with h5py.File(real_data / "hypersim/frame0003/frame.0003.depth_meters.hdf5") as file:
        depth = file["dataset"][:]
    labels = label_occlusions(
        depth, "ray", Camera.from_fov(60, *depth.shape), missing_depth_is_background=True
    )
    assert labels.boundary.any() and compute_noise_score(labels.boundary) < MAX_NOISE_SCORE


def test_inpainted_depth_gives_thin_curves(real_data):
    paths = sorted((real_data / "nyu_relative/train/depth").iterdir())
    assert len(paths) == 795
    for path in paths[::100]:
        boundary = label_occlusions(
            read_pixels(path) + 0.5, "planar", KINECT_CAMERA, is_metric=False
        ).boundary
        assert 0 < boundary.mean() < 0.03 and compute_noise_score(boundary) < 0.02, path
        assert ndimage.binary_erosion(boundary, np.ones((2, 2))).sum() < 0.02 * boundary.sum()


def test_raw_kinect_labels_have_no_speckle(real_data):
    paths = sorted((real_data / "nyu_raw").glob("*.png"))
    assert len(paths) == 3
    for path in paths:
        depth = read_pixels(path) / 1000
        labels = label_occlusions(depth, "planar", KINECT_CAMERA)
        assert labels.boundary.mean() < 0.01 and compute_noise_score(labels.boundary) < 0.02
        assert (depth == 0).any() and not labels.valid_mask[depth == 0].any()
