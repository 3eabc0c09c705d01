"""The reference operations against JAX's own, and against analytic values."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from modot_jax import ops
from modot_jax.ops.backend import use_backend
from tests.backends import BACKENDS
from tests.reference import compute_relative_error


@pytest.fixture(autouse=True)
def reference_backend():
    with use_backend(BACKENDS["reference"]):
        yield


@pytest.mark.parametrize("size", [(10, 14), (20, 28), (17, 26), (5, 7), (3, 2), (1, 1)])
def test_resize_matches_jax(generator, size):
    x = generator.standard_normal((2, 5, 7, 3), np.float32)
    expected = jax.image.resize(x, (2, *size, 3), "linear", antialias=False)
    assert compute_relative_error(ops.resize_bilinear(x, *size), expected) < 1e-5


def test_resize_with_aligned_corners_keeps_a_ramp_linear():
    resized = ops.resize_bilinear(jnp.arange(4.0).reshape(1, 1, 4, 1), 2, 7, True)
    np.testing.assert_allclose(resized[0, 1, :, 0], np.arange(7) / 2, atol=1e-6)


def test_pooling_bins_overlap():
    pooled = ops.adaptive_average_pool(jnp.arange(5.0).reshape(1, 1, 5, 1), 3)
    np.testing.assert_allclose(pooled[0, 0, :, 0], [0.5, 2, 3.5], rtol=1e-6)


def test_tied_maximum_has_a_total_gradient_of_one():
    gradient = jax.grad(lambda x: ops.reduce_max(x, 0).sum())(jnp.array([1.0, 3.0, 3.0]))
    assert gradient[0] == 0 and gradient.sum() == 1


def test_norms_and_gelu_match_flax(generator):
    x = generator.normal(3, 2, (2, 3, 4, 6)).astype("f4")
    scale, bias = generator.normal(size=(2, 6)).astype("f4")
    variables, options = {"params": {"scale": scale, "bias": bias}}, {"epsilon": 1e-5}
    batch_norm = nn.BatchNorm(use_running_average=False, **options)
    pairs = [
        (ops.layer_norm(x, scale, bias), nn.LayerNorm(**options).apply(variables, x)),
        (ops.group_norm(x, scale, bias, 2), nn.GroupNorm(3, **options).apply(variables, x)),
        (
            ops.batch_norm(x, scale, bias, relu=False)[0],
            batch_norm.apply(variables, x, mutable="batch_stats")[0],
        ),
        (ops.gelu(x), nn.gelu(x, approximate=False)),
    ]
    assert max(compute_relative_error(*pair) for pair in pairs) < 1e-5
