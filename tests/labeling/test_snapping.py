"""Snapping of blurred, offset depth edges to a segmentation, on analytic scenes."""

import numpy as np
import pytest
from scipy import ndimage

from modot_jax.labeling.snapping import snap_depth_to_segments

SEGMENT_IDS = np.where(np.arange(400) < 200, 1, 2) * np.ones((320, 1), int)
CENTER_ROW = 160


def simulate_sensor(near, far):
    """Returns a discontinuity that is blurred, and one pixel to the right of the contour."""
    depth = np.where(np.arange(400) < 201, near, far) * np.ones((320, 1), np.float32)
    return ndimage.gaussian_filter(depth, 1.2)


@pytest.mark.parametrize("gap", [False, True])
def test_discontinuity_moves_to_contour(gap):
    segment_ids = SEGMENT_IDS.copy()
    if gap:
        segment_ids[:, 199:201] = 0
    labels = snap_depth_to_segments(simulate_sensor(2.0, 3.0), segment_ids)
    assert np.flatnonzero(labels.boundary[CENTER_ROW]).tolist() == [199]
    np.testing.assert_allclose(labels.depth[CENTER_ROW, 197:203], [2, 2, 2, 3, 3, 3], rtol=0.01)


@pytest.mark.parametrize(("far", "is_valid"), [(2.0, True), (2.09, False)])
def test_contour_without_discontinuity_is_no_boundary(far, is_valid):
    labels = snap_depth_to_segments(simulate_sensor(2.0, far), SEGMENT_IDS)
    assert not labels.boundary.any() and labels.depth.all()
    assert labels.boundary_valid_mask[CENTER_ROW, 199] == is_valid


def test_discontinuity_without_contour_is_unlabeled():
    labels = snap_depth_to_segments(simulate_sensor(2.0, 3.0), np.ones_like(SEGMENT_IDS))
    assert not labels.boundary.any() and not labels.depth[CENTER_ROW, 200]
    assert labels.boundary_valid_mask[CENTER_ROW, [100, 200]].tolist() == [True, False]


def test_slanted_plane_keeps_its_labels():
    depth = 1 / np.linspace(0.2, 1, 320, dtype=np.float32)[:, None] * np.ones(400, np.float32)
    labels = snap_depth_to_segments(depth, SEGMENT_IDS)
    assert not labels.boundary.any()
    np.testing.assert_allclose(labels.depth[20:-20], depth[20:-20], rtol=1e-5)
