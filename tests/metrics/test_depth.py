import json
import math
import subprocess
import sys

import numpy as np
import pytest

from modot_jax.errors import InputError
from modot_jax.metrics.alignment import align
from modot_jax.metrics.boundary import boundary_metrics
from modot_jax.metrics.depth import depth_metrics, ordinal_error
from modot_jax.metrics.ibims import compute_boundary_errors
from tests import reference

METHODS = ["median", "depth", "disparity"]


def sample_depth(generator, shape=(20, 30)):
    return generator.uniform(1, 8, shape).astype(np.float32)


@pytest.mark.parametrize("index", [0, 1])
def test_metrics_match_reference(index):
    data = {name: maps[index] for name, maps in reference.load_arrays("losses_and_metrics").items()}
    expected = json.loads((reference.REFERENCE_DIRECTORY / "losses_and_metrics.json").read_text())[
        "per_image"
    ]
    actual = depth_metrics(data["predicted_depth"], np.nan_to_num(data["depth"], posinf=0))
    actual |= compute_boundary_errors(data["predicted_depth"], data["boundary"])
    probability = 1 / (1 + np.exp(-data["boundary_logits"]))
    for threshold in (0.5, 0.7):
        scores = boundary_metrics(probability >= threshold, data["boundary"])
        actual |= {f"{name}_at_{threshold}": value for name, value in scores.items()}
    assert actual == pytest.approx(expected[index], rel=1e-5)
    assert all(type(value) is float for value in actual.values())


def test_depth_metrics_match_float64_with_invalid_pixels(generator):
    target = sample_depth(generator, (600, 500))
    row_scale = np.linspace(0.5, 2, 600)[:, None]
    predicted = (target * row_scale * generator.uniform(0.8, 1.2, target.shape)).astype(np.float32)
    target[:150], target[400:, ::3] = 0, 0
    predicted[target == 0] = np.nan
    p, t = (depth[target > 0].astype(np.float64) for depth in (predicted, target))
    expected = {
        "abs_rel": np.mean(abs(p - t) / t),
        "sq_rel": np.mean((p - t) ** 2 / t),
        "rmse": np.mean((p - t) ** 2) ** 0.5,
        "rmse_log": np.mean(np.log(p / t) ** 2) ** 0.5,
        "log10": np.mean(abs(np.log10(p / t))),
        "silog": 100 * np.log(p / t).std(),
        **{f"delta{k}": np.mean(np.maximum(p / t, t / p) < 1.25**k) for k in (1, 2, 3)},
    }
    assert depth_metrics(predicted, target) == pytest.approx(expected, rel=1e-5)


def test_silog_is_scale_invariant(generator):
    target = sample_depth(generator, (400, 400))
    assert depth_metrics(37 * target, target)["silog"] < 1e-4


def test_metrics_handle_no_valid_pixels(generator):
    predicted = sample_depth(generator)
    assert depth_metrics(predicted, 0 * predicted) == {}
    assert math.isnan(ordinal_error(predicted, 0 * predicted))
    for method in METHODS:
        assert np.array_equal(align(predicted, 0 * predicted, method), predicted)


@pytest.mark.parametrize("metric", [depth_metrics, ordinal_error, boundary_metrics])
def test_metrics_reject_shape_mismatch(metric):
    with pytest.raises(InputError, match=r"shape \(2, 3\), but target\w* has shape \(3, 2\)"):
        metric(np.ones((2, 3)), np.ones((3, 2)))


def test_ordinal_error_applies_tolerances_and_seed():
    target = np.tile(np.float32([1, 2, 0, 1, 2]), (10, 1))
    assert ordinal_error(5 * target, target) == 0
    # Half of the pairs have equal depth, also in an inverted or almost constant prediction.
    assert ordinal_error(3 - target, target) == pytest.approx(50, abs=1)
    assert ordinal_error(target + 100, target) == pytest.approx(50, abs=1)
    assert ordinal_error(target + 100, target, predicted_tolerance=0) == 0
    assert ordinal_error(target + 100, target, target_tolerance=1.5) == 0
    first, repeated, other = (ordinal_error(3 - target, target, seed=seed) for seed in (0, 0, 1))
    assert first == repeated != other


@pytest.mark.parametrize("method", METHODS)
def test_align_inverts_distortion(method, generator):
    depth = sample_depth(generator)
    distorted = {"median": 3 * depth, "depth": 3 * depth - 2, "disparity": 1 / (3 / depth + 2)}
    target = np.where(generator.random(depth.shape) < 0.3, 0, depth)
    aligned = align(distorted[method], target, method)
    assert aligned.dtype == np.float32
    np.testing.assert_allclose(aligned, depth, rtol=1e-5)


@pytest.mark.parametrize("shape", [(3, 5), (4, 5), (1, 1)])
def test_median_alignment_matches_numpy_without_mutation(shape, generator):
    maps = sample_depth(generator, (2, *shape))
    predicted, target = copies = maps.copy()
    expected = predicted * np.median(target) / np.median(predicted)
    np.testing.assert_allclose(align(predicted, target, "median"), expected, rtol=1e-6)
    assert np.array_equal(copies, maps)


def test_least_squares_matches_numpy(generator):
    noise, target = sample_depth(generator, (2, 20, 30))
    predicted = target + noise
    expected = np.polyval(np.polyfit(predicted.ravel(), target.ravel(), 1), predicted)
    np.testing.assert_allclose(align(predicted, target, "depth"), expected, rtol=1e-5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [0, 0.1, 7.3])
def test_align_fits_constant_to_flat_prediction(value, generator):
    target = sample_depth(generator)
    expected = {
        "median": np.median(target),
        "depth": target.mean(),
        "disparity": 1 / np.mean(1 / target),
    }
    for method in METHODS:
        np.testing.assert_allclose(
            align(np.full_like(target, value), target, method), expected[method], 1e-5
        )


@pytest.mark.parametrize("method", ["depth", "disparity"])
def test_align_does_not_flip_inverted_prediction(method, generator):
    target = sample_depth(generator)
    inverted = (
        1 + target.max() - target if method == "depth" else 1 / (1 + 1 / target.min() - 1 / target)
    )
    expected = target.mean() if method == "depth" else 1 / np.mean(1 / target)
    np.testing.assert_allclose(align(inverted, target, method), expected, rtol=1e-5)


def test_non_positive_disparity_gives_infinite_depth():
    aligned = align(np.float32([[1, 2, 100]]), np.float32([[1, 10, 0]]), "disparity")
    np.testing.assert_allclose(aligned, [[1, 10, np.inf]], rtol=1e-5)


def test_align_rejects_unknown_method():
    with pytest.raises(InputError, match=r"method='mean'\. Use median, depth or disparity"):
        align(np.ones((2, 2)), np.ones((2, 2)), "mean")


def test_per_image_metrics_import_only_numpy():
    modules = (f"modot_jax.metrics.{name}" for name in ("depth", "boundary", "sharpness"))
    script = f"import sys, {', '.join(modules)}; print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"jax", "numba", "scipy", "skimage"} & set(imported)
