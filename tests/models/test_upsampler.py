"""The refiner's learned upsampler."""

import functools

import jax
import numpy as np
from scipy import ndimage

from modot_jax.models.refiner import LearnedUpsampler
from modot_jax.models.variables import flatten_variables, unflatten_variables

SHAPE = (1, 12, 14)


def apply_upsampler(depth, generator, **choice_params):
    """Uses a random guide and random variables, except for `choice_params`."""
    guide = generator.normal(size=(*SHAPE, 4)).astype("f4")
    shapes = flatten_variables(
        jax.eval_shape(
            functools.partial(LearnedUpsampler().init, train=False),
            jax.random.key(0),
            depth,
            guide,
        )
    )
    variables = {path: generator.normal(size=x.shape).astype("f4") for path, x in shapes.items()}
    variables |= {path: np.abs(x) for path, x in variables.items() if path.endswith("variance")}
    variables |= {f"params/choice/{name}": values for name, values in choice_params.items()}
    return np.asarray(
        LearnedUpsampler().apply(unflatten_variables(variables), depth, guide, train=False)
    )


def test_upsampler_output_is_within_neighborhood_range(generator):
    depth = generator.normal(size=(*SHAPE, 1)).astype("f4") + 10
    result, window = apply_upsampler(depth, generator), (1, 9, 9, 1)
    assert (result >= ndimage.minimum_filter(depth, window, mode="nearest") - 1e-5).all()
    assert (result <= ndimage.maximum_filter(depth, window, mode="nearest") + 1e-5).all()
    assert np.abs(result - depth).mean() > 0.3


def test_upsampler_channel_order_is_stable(generator):
    """Stored models depend on which neighbor each channel selects."""
    y, x = np.indices(SHAPE[1:], "f4")
    positions, kernel = (100 * y + x)[None, ..., None], np.zeros((1, 1, 24, 17), "f4")
    offsets = [
        (apply_upsampler(positions, generator, kernel=kernel, bias=bias) - positions)[0, 6, 7, 0]
        for bias in 200 * np.eye(17, dtype="f4")
    ]
    neighbor_offsets = np.array([-101, -100, -99, -1, 1, 99, 100, 101])
    np.testing.assert_array_equal(offsets, [0, *(2 * neighbor_offsets), *(4 * neighbor_offsets)])
