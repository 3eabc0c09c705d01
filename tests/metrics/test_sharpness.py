import numpy as np
import pytest

from modot_jax.metrics.alignment import align
from modot_jax.metrics.sharpness import boundary_f1, floating_points
from tests import reference

pytestmark = pytest.mark.filterwarnings("error")


def make_step_depth(far_depth, column=10):
    depth = np.ones((12, 24), np.float32)
    depth[:, column:] = far_depth
    return depth


@pytest.mark.parametrize(("index", "expected"), [(0, 0.479028), (1, 0.493671)])
def test_boundary_f1_matches_depth_pro(index, expected):
    data = reference.load_arrays("losses_and_metrics")
    predicted, target = (data[name][index, 10:50, 16:58] for name in ("predicted_depth", "depth"))
    assert boundary_f1(predicted, target) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("scale", [1, 2])
def test_boundary_f1_is_scale_invariant(scale):
    # A step edge occludes in one of the four directions, so a perfect score is 1/4.
    assert boundary_f1(scale * make_step_depth(2), make_step_depth(2)) == pytest.approx(1 / 4)
    # 1.1 exceeds the ratios 1.05, 1.05 + 0.2/9 and 1.05 + 0.4/9. The ten ratios sum to 11.5.
    expected = (3 * 1.05 + 0.6 / 9) / 11.5 / 4
    assert boundary_f1(scale * make_step_depth(1.1), make_step_depth(2)) == pytest.approx(expected)
    assert boundary_f1(make_step_depth(1.1), scale * make_step_depth(2)) == pytest.approx(expected)


def test_boundary_f1_is_zero_for_shifted_or_inverted_edge():
    assert boundary_f1(make_step_depth(2, column=11), make_step_depth(2)) == 0
    assert boundary_f1(1 / make_step_depth(2), make_step_depth(2)) == 0


def test_boundary_f1_excludes_invalid_pairs():
    predicted = np.full((12, 24), 2, np.float32)
    predicted[3:8, 3:8] = 1
    target = predicted.copy()
    target[5, 15], predicted[5, 15] = 0, 9
    assert boundary_f1(predicted, target) == pytest.approx(1)


def test_flying_pixels_require_blurred_edge():
    at_discontinuity, is_flying = floating_points(
        3 * make_step_depth(2, column=11), make_step_depth(2)
    )
    assert np.array_equal(np.flatnonzero(at_discontinuity.all(axis=0)), np.arange(7, 13))
    assert not is_flying.any()
    blurred = make_step_depth(2)
    blurred[:, 8:11] = 1.02, 1.3, 1.7
    _, is_flying = floating_points(3 * blurred, make_step_depth(2))
    assert is_flying.sum() == 24 and is_flying[:, 9:11].all()


def test_flying_pixels_match_brute_force(generator):
    target = np.kron(generator.choice([1, 1.05, 1.5, 2], (4, 5)), np.ones((6, 6))).astype(
        np.float32
    )
    predicted = 2 * target * generator.uniform(0.8, 1.2, target.shape).astype(np.float32)
    target[generator.random(target.shape) < 0.2] = 0
    aligned, expected = align(predicted, target, "median"), np.zeros((2, *target.shape), bool)
    for y, x in np.argwhere(target > 0):
        window = target[max(y - 3, 0) : y + 4, max(x - 3, 0) : x + 4]
        depths, depth = window[window > 0], aligned[y, x]
        if depths.max() > 1.1 * depths.min():
            is_between = depths.min() < depth < depths.max()
            expected[:, y, x] = True, is_between and (abs(depth / depths - 1) > 0.03).all()
    assert expected[1].any()
    assert np.array_equal(floating_points(predicted, target), expected)


def test_sharpness_handles_no_valid_pixels():
    assert boundary_f1(make_step_depth(2), 0 * make_step_depth(2)) == 0
    assert not np.any(floating_points(make_step_depth(2), 0 * make_step_depth(2)))
