"""The losses for relative depth, against NumPy reference implementations."""

import functools

import jax
import numpy as np
import pytest

from modot_jax.config.schema import PairsConfig
from modot_jax.losses import Labels
from modot_jax.losses.depth import (
    compute_affine_invariant_loss,
    compute_gradient_matching_loss,
    compute_scale_invariant_loss,
)
from modot_jax.losses.ranking import Pairs, compute_pair_loss, compute_ranking_loss

SHAPE = (2, 19, 26)
_generator = np.random.default_rng(0)
TARGET = _generator.uniform(1, 5, SHAPE).astype("f4") * (_generator.random(SHAPE) < 0.8)
PREDICTED = (_generator.uniform(1, 5, SHAPE) + TARGET).astype("f4")
BOUNDARY, INSTANCES = _generator.random(SHAPE) < 0.1, _generator.integers(3, size=SHAPE)
IMAGE = _generator.integers(256, size=(*SHAPE, 3), dtype="u1")
PER_IMAGE_SCALE = np.array([0.1, 7], "f4")[:, None, None]


def compute_seeded_ranking_loss(predicted, target):
    labels = Labels(target, BOUNDARY, BOUNDARY | True, IMAGE, INSTANCES)
    return compute_ranking_loss(
        predicted, labels, PairsConfig(90, 90, 90, 90, 5), jax.random.key(0)
    )


LOSSES = {
    name: jax.jit(jax.value_and_grad(loss))
    for name, loss in {
        "scale": compute_scale_invariant_loss,
        "affine": compute_affine_invariant_loss,
        "log gradient": compute_gradient_matching_loss,
        "disparity gradient": functools.partial(compute_gradient_matching_loss, in_disparity=True),
        "ranking": compute_seeded_ranking_loss,
    }.items()
}


def compute_loss(name, predicted=PREDICTED, target=TARGET):
    return float(LOSSES[name](predicted, target)[0])


def compute_log_errors():
    return np.log(PREDICTED / np.where(TARGET > 0, TARGET, np.nan), dtype=float)


def align_least_squares(source, target):
    return np.polyval(np.polyfit(source, target, 1), source)


def align_mean_deviation(source, target):
    source, centered = source - source.mean(), target - target.mean()
    return source * abs(centered).mean() / abs(source).mean() + target.mean()


def compute_disparity_errors(align=align_mean_deviation):
    errors = np.full(SHAPE, np.nan)
    for error, predicted, depth in zip(errors, PREDICTED, TARGET, strict=True):
        source, target = 1 / predicted[depth > 0], 1 / depth[depth > 0]
        target = (target - target.min()) / np.ptp(target)
        error[depth > 0] = align(source, target) - target
    return errors


def compute_gradient_term(errors):
    scales = [errors[:, ::step, ::step] for step in (1, 2, 4, 8)]
    return sum(
        np.nansum(np.abs(np.diff(x, axis=axis))) / np.isfinite(x).sum()
        for x in scales
        for axis in (1, 2)
    )


REFERENCE_LOSSES = {
    "scale": lambda: np.nanstd(compute_log_errors(), axis=(1, 2)).mean(),
    "affine": lambda: (
        np.nanmean(compute_disparity_errors(align_least_squares) ** 2) / 2
        + compute_gradient_term(compute_disparity_errors()) / 2
    ),
    "log gradient": lambda: compute_gradient_term(compute_log_errors()),
    "disparity gradient": lambda: compute_gradient_term(compute_disparity_errors()),
}


@pytest.mark.parametrize("name", REFERENCE_LOSSES)
def test_loss_matches_numpy(name):
    assert compute_loss(name) == pytest.approx(REFERENCE_LOSSES[name](), rel=1e-5)


def test_pair_loss_matches_numpy(generator):
    first, second = generator.integers(TARGET[0].size, size=(2, 2000))
    is_valid, losses = np.arange(2000) < 1500, []
    target, log_disparity = TARGET[0].ravel(), -np.log(PREDICTED[0].ravel())
    for a, b in zip(first[is_valid], second[is_valid], strict=True):
        if not (target[a] and target[b]):
            losses.append(0)
            continue
        ratio, log_ratio = (1 / target[a]) / (1 / target[b]), log_disparity[a] - log_disparity[b]
        label = 1 if ratio >= 1.03 else -1 if ratio <= 1 / 1.03 else 0
        losses.append(np.log(1 + np.exp(-label * log_ratio)) if label else log_ratio**2)
    actual = compute_pair_loss(PREDICTED[0], TARGET[0], Pairs(first, second, is_valid))
    assert actual == pytest.approx(np.mean(losses), rel=1e-5)


@pytest.mark.parametrize("name", LOSSES)
def test_loss_is_invariant_to_per_image_scale(name):
    assert compute_loss(name, PREDICTED * PER_IMAGE_SCALE) == pytest.approx(
        compute_loss(name), rel=1e-4
    )
    assert compute_loss(name, target=TARGET * PER_IMAGE_SCALE) == pytest.approx(
        compute_loss(name), rel=1e-4
    )


@pytest.mark.parametrize("name", LOSSES)
def test_only_affine_losses_are_shift_invariant(name):
    def shift_disparity(depth):
        return depth / (1 + 0.3 * depth)

    for shifted_loss in (
        compute_loss(name, shift_disparity(PREDICTED)),
        compute_loss(name, target=shift_disparity(TARGET)),
    ):
        is_same = shifted_loss == pytest.approx(compute_loss(name), rel=1e-4)
        assert is_same == (name in ("affine", "disparity gradient"))


@pytest.mark.parametrize("name", LOSSES)
def test_loss_penalizes_reversed_depth_order(name):
    exact = np.where(TARGET > 0, TARGET, 1)
    assert compute_loss(name, 1 / (2 - 1 / exact)) > compute_loss(name, exact) + 0.1


@pytest.mark.parametrize("name", LOSSES)
def test_gradient_is_finite_for_degenerate_inputs(name):
    flat, one_pixel = np.ones_like(TARGET), np.zeros_like(TARGET)
    one_pixel[0, 3, 3] = 2
    for predicted in (PREDICTED, flat, 0 * flat):
        for target in (TARGET, flat, one_pixel):
            assert all(np.isfinite(x).all() for x in LOSSES[name](predicted, target))
        for invalid_value in (0, -1, np.nan, np.inf):
            loss, gradient = LOSSES[name](predicted, flat * invalid_value)
            assert loss < 1e-6 and not gradient.any()


@pytest.mark.parametrize("name", ["affine", "disparity gradient"])
def test_loss_penalizes_constant_map_with_outlier(generator, name):
    target = np.broadcast_to(np.linspace(3, 1, SHAPE[1], dtype="f4")[:, None], SHAPE)
    with_outlier = np.ones(SHAPE, "f4")
    with_outlier[:, 9, 13] = 0.01
    noisy = target * generator.uniform(0.7, 1.3, SHAPE).astype("f4")
    assert compute_loss(name, with_outlier, target) > compute_loss(name, noisy, target)
