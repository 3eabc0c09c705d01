import json

import jax
import numpy as np
import pytest

from modot_jax.config.schema import LossConfig
from modot_jax.losses import Labels
from modot_jax.losses.boundary import (
    compute_balanced_cross_entropy,
    compute_obdc_loss,
    compute_smoothness_loss,
)
from modot_jax.losses.depth import compute_silog_loss
from modot_jax.losses.registry import Objective
from modot_jax.models.interfaces import Outputs
from modot_jax.models.spatial import upsample_bilinear
from tests import reference

DATA = reference.load_arrays("losses_and_metrics")
BOUNDARY_LABELS = DATA["boundary"], np.ones_like(DATA["boundary"])
OBJECTIVE = Objective(LossConfig(smoothness_weight=0.1), (1.0,), constraint_start=5)
LOSSES = {
    "silog": lambda x: compute_silog_loss(x, DATA["depth"]),
    "balanced_ce_lambda_1.1": lambda x: compute_balanced_cross_entropy(x, *BOUNDARY_LABELS, 1.1),
    "balanced_ce_lambda_1.7": lambda x: compute_balanced_cross_entropy(x, *BOUNDARY_LABELS, 1.7),
    "constraint": lambda x: 0.1 * compute_obdc_loss(x, *BOUNDARY_LABELS),
    "constraint_with_smoothness": lambda x: (
        0.1
        * (compute_obdc_loss(x, *BOUNDARY_LABELS) + compute_smoothness_loss(x, *BOUNDARY_LABELS))
    ),
}


@pytest.mark.parametrize("name", LOSSES)
def test_loss_and_gradient_match_reference(name):
    path = reference.REFERENCE_DIRECTORY / "losses_and_metrics.json"
    expected = json.loads(path.read_text())[name]
    x = DATA["boundary_logits" if "_ce_" in name else "predicted_depth"]
    value, gradient = jax.jit(jax.value_and_grad(LOSSES[name]))(x)
    assert value == pytest.approx(expected, rel=1e-5)
    assert reference.compute_relative_error(gradient, DATA[f"gradient_{name}"]) < 1e-5


@pytest.mark.parametrize("invalid_value", [np.nan, np.inf, -np.inf, 0.0, -1.0])
def test_silog_ignores_invalid_targets(invalid_value):
    predicted, target = DATA["predicted_depth"], DATA["depth"].copy()
    target[0] = invalid_value
    value, gradient = jax.value_and_grad(compute_silog_loss)(predicted, target)
    assert value == pytest.approx(float(compute_silog_loss(predicted[1:], target[1:])), rel=1e-5)
    assert np.isfinite(gradient).all() and not gradient[0].any()

    value, gradient = jax.value_and_grad(compute_silog_loss)(
        predicted, np.full_like(target, invalid_value)
    )
    assert value < 1e-6 and not gradient.any()


def test_silog_gradient_is_finite_for_exact_and_zero_predictions():
    target = np.ones((1, 4, 4), np.float32)
    for predicted in (target, 0 * target):
        assert np.isfinite(jax.grad(compute_silog_loss)(predicted, target)).all()


@pytest.mark.parametrize("is_valid", [True, False])
def test_cross_entropy_is_zero_without_boundaries(is_valid):
    logits, empty_mask = DATA["boundary_logits"], np.zeros_like(DATA["boundary"])
    value, gradient = jax.value_and_grad(compute_balanced_cross_entropy)(
        logits, empty_mask, empty_mask | is_valid, 1
    )
    assert value == 0 and not gradient.any()


def test_boundary_losses_ignore_masked_pixels():
    def compute_terms(batch_slice, valid_mask):
        outputs = Outputs(
            DATA["predicted_depth"][batch_slice], (DATA["boundary_logits"][batch_slice],)
        )
        labels = Labels(
            DATA["depth"][batch_slice], BOUNDARY_LABELS[0][batch_slice], valid_mask[batch_slice]
        )
        return OBJECTIVE.compute_terms(outputs, labels, 5, None)

    valid_mask = BOUNDARY_LABELS[1] & np.array([True, False])[:, None, None]
    masked, expected = compute_terms(slice(2), valid_mask), compute_terms(slice(1), valid_mask)
    for name in ("boundary", "constraint"):
        assert masked[name] == pytest.approx(float(expected[name]), rel=1e-5)


def test_constraint_is_zero_before_constraint_start():
    outputs = Outputs(DATA["predicted_depth"], (DATA["boundary_logits"],))
    labels = Labels(DATA["depth"], *BOUNDARY_LABELS)
    before, after = (OBJECTIVE.compute_terms(outputs, labels, step, None) for step in (4, 5))
    assert before["constraint"] == 0
    assert after["constraint"] == pytest.approx(0.07528026, rel=1e-5)


def test_smoothness_gradient_is_zero_for_constant_depth():
    flat, boundary = np.ones((1, 6, 6), np.float32), np.eye(6, dtype=bool)[None]
    gradient = jax.grad(compute_smoothness_loss)(flat, boundary, np.ones_like(boundary))
    assert not gradient[0, 1:-1, 1:-1].any()


@pytest.mark.parametrize("loss", [compute_obdc_loss, compute_smoothness_loss])
def test_jit_preserves_gradient_at_upsampled_border(generator, loss):
    """Upsampled depth repeats at the border, where fused arithmetic has rounding errors."""
    boundary = generator.random((4, 32, 48)) < 0.2
    gradient = jax.grad(
        lambda x: loss(upsample_bilinear(x, 4)[..., 0] * 10, boundary, boundary | True)
    )
    coarse_depth = generator.uniform(0.3, 0.4, (4, 8, 12, 1)).astype(np.float32)
    assert (
        reference.compute_relative_error(jax.jit(gradient)(coarse_depth), gradient(coarse_depth))
        < 1e-5
    )


def test_constraint_is_scale_invariant_without_silog():
    config = LossConfig(depth_weight=0, scale_invariant_weight=1, smoothness_weight=0.1)
    objective, labels = Objective(config, (1.0,)), Labels(DATA["depth"], *BOUNDARY_LABELS)
    small, large = (
        objective.compute_terms(
            Outputs(factor * DATA["predicted_depth"], (DATA["boundary_logits"],)), labels, 0, None
        )
        for factor in (0.1, 5)
    )
    assert small["constraint"] == pytest.approx(float(large["constraint"]), rel=1e-4)
