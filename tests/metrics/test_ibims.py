import numpy as np
import pytest

from modot_jax.geometry import Camera
from modot_jax.metrics.ibims import (
    compute_boundary_errors,
    compute_directed_errors,
    compute_planarity_errors,
    depth_edges,
)

pytestmark = pytest.mark.filterwarnings("error")

SHAPE = (40, 60)
CAMERA = Camera(50, 55, 28, 21)
FULL_MASK = np.ones(SHAPE, bool)


def make_step_depth(column):
    depth = np.ones(SHAPE, np.float32)
    depth[:, column], depth[:, column + 1 :] = 2, 3
    return depth


def make_plane(tilt_degrees):
    """Returns the planar depth and normal of a plane tilted about the x axis."""
    normal = np.array([0, np.sin(np.radians(tilt_degrees)), np.cos(np.radians(tilt_degrees))])
    return (-2 / np.tensordot(normal, CAMERA.compute_rays(*SHAPE), 1)).astype(np.float32), normal


@pytest.mark.parametrize(("step_size", "has_edge"), [(0.15, True), (0.14, False)])
def test_canny_thresholds_are_absolute(step_size, has_edge):
    depth = np.ones(SHAPE, np.float32)
    depth[:, 15:], depth[:, 45:] = 1 + step_size, 2
    assert depth_edges(7 * depth)[:, :30].any() == has_edge
    assert depth_edges(7 * depth, (0.05, 0.15))[:, :30].any()


def test_constant_depth_and_holes_have_no_edges():
    assert not depth_edges(np.zeros(SHAPE, np.float32)).any()
    assert not depth_edges(np.ones(SHAPE, np.float32)).any()
    depth = make_step_depth(10)
    depth[15:25, 35:45] = 0
    assert np.array_equal(depth_edges(depth), depth_edges(make_step_depth(10)))


@pytest.mark.parametrize(("shift", "error"), [(0, 0), (3, 3), (10, 10), (25, 10)])
def test_boundary_errors_equal_shift(shift, error):
    errors = compute_boundary_errors(make_step_depth(20 + shift), depth_edges(make_step_depth(20)))
    assert errors == {"dbe_accuracy": error, "dbe_completeness": error}


def test_boundary_errors_handle_no_edges():
    assert compute_boundary_errors(make_step_depth(20), ~FULL_MASK) == {}
    assert set(compute_boundary_errors(np.ones(SHAPE, np.float32), FULL_MASK).values()) == {10}


def test_orientation_error_equals_plane_angle():
    target, normal = make_plane(30)
    planes = [(FULL_MASK, normal), (FULL_MASK, -normal)]
    expected = pytest.approx({"pe_flatness_cm": 0, "pe_orientation_degrees": 12}, abs=1e-3)
    assert compute_planarity_errors(5 * make_plane(42)[0], target, CAMERA, planes) == [expected] * 2


def test_flatness_uses_target_scale():
    target, normal = make_plane(0)
    noisy = target + 0.01 * (-1) ** np.indices(SHAPE).sum(axis=0)
    (errors,) = compute_planarity_errors(5 * noisy, target, CAMERA, [(FULL_MASK, normal)])
    assert errors["pe_flatness_cm"] == pytest.approx(1, rel=1e-3)


def test_planarity_skips_small_planes():
    target, normal = make_plane(0)
    mask = np.zeros(SHAPE, bool)
    mask[:10, :12] = True
    assert len(compute_planarity_errors(target, target, CAMERA, [(mask, normal)])) == 1
    target[0, 0] = 0
    assert compute_planarity_errors(target, target, CAMERA, [(mask, normal)]) == []


def test_directed_errors_split_at_reference_depth():
    predicted, target = np.float32([[1, 9, 2, 3, 4, 9]]), np.float32([[3, 4, 4, 5, 1, 0]])
    expected = {"dde_correct": 0.4, "dde_too_near": 0.4, "dde_too_far": 0.2}
    assert compute_directed_errors(predicted, target) == expected
    assert compute_directed_errors(predicted, 0 * target) == {}
