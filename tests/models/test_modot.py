"""`MoDOT` as a Flax module: `init`, `apply`, the `train` argument, and its extension points."""

import dataclasses
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from modot_jax.models.config import ARCHITECTURES
from modot_jax.models.interfaces import Encoder
from modot_jax.models.layers import ConvBatchNorm, Dense
from modot_jax.models.modot import MoDOT, cast_weights, get_stage_specs, merge_stages
from modot_jax.models.registry import ENCODERS, EncoderSpec
from modot_jax.models.swin import SwinBlock, sample_drop_path_masks
from modot_jax.models.variables import flatten_variables, get_variable_specs, initialize_variables
from modot_jax.ops.backend import use_backend
from tests.backends import BACKENDS
from tests.reference import compute_relative_error

NANO = ARCHITECTURES["nano"]
KEY = jax.random.key(0)
IMAGES = np.random.default_rng(0).uniform(0, 255, (2, 20, 24, 3)).astype("f4")


def get_abstract_outputs(model, shape):
    init = functools.partial(model.init_with_output, train=False)
    return jax.eval_shape(init, KEY, jax.ShapeDtypeStruct(shape, np.uint8))


def compile_unoptimized(function):
    return jax.jit(function, compiler_options={"xla_backend_optimization_level": 0})


@pytest.mark.parametrize("size", [(1, 1), (17, 23), (321, 481), (375, 1242), (1080, 1080)])
def test_output_size_matches_input(size):
    outputs, _ = get_abstract_outputs(MoDOT(NANO), (1, *size, 3))
    assert [leaf.shape for leaf in jax.tree.leaves(outputs)] == [(1, *size)] * 8


@pytest.mark.parametrize("library", [pytest.param("flax", marks=pytest.mark.integration), "numpy"])
def test_initial_values_have_the_authors_distributions(library):
    model = MoDOT(NANO)
    if library == "numpy":
        variables = flatten_variables(initialize_variables(get_variable_specs(model), 0))
    else:

        @compile_unoptimized
        def init_variables(key):  # XLA eliminates the initializers of unreturned variables.
            variables = flatten_variables(model.init(key, IMAGES, train=False))
            assert variables.keys() == get_variable_specs(model).keys()
            layers = ("stage3_block0/mlp_in", "crf0/block0", "pyramid/fuse", "skip0")
            return {path: x for path, x in variables.items() if any(s in path for s in layers)}

        variables = jax.device_get(init_variables(KEY))

    def get_param(path):
        return variables[f"params/stage1/{path}"]

    assert get_param("encoder/stage3_block0/mlp_in/kernel").std() == pytest.approx(0.02, rel=0.02)
    assert not get_param("encoder/stage3_block0/mlp_in/bias").any()
    assert get_param("crf0/block0/attention/position_bias").std() == pytest.approx(0.02, rel=0.1)
    he_std = (2 / (9 * 64)) ** 0.5
    assert get_param("pyramid/fuse/conv/kernel").std() == pytest.approx(he_std, rel=0.02)
    for name in ("kernel", "bias"):
        bound = np.abs(get_param(f"crf0/block0/mlp_in/{name}")).max()
        assert bound == pytest.approx(128**-0.5, rel=0.02)
    assert (get_param("skip0/norm/scale") == 1).all() and not get_param("skip0/norm/bias").any()
    assert (variables["batch_stats/stage1/skip0/norm/variance"] == 1).all()
    assert {value.dtype for value in variables.values()} == {np.dtype("float32")}


@pytest.mark.integration
def test_forward_mode_matches_a_finite_difference():
    model = MoDOT(NANO)
    variables = initialize_variables(get_variable_specs(model), 0)
    direction = np.random.default_rng(1).normal(size=IMAGES[:1].shape).astype("f4")

    @compile_unoptimized
    def compute_jvp(variables, images):
        def predict_depth(images):
            return model.apply(variables, images, train=False)["stage1"].depth

        return jax.jvp(predict_depth, (images,), (direction,))

    with use_backend(BACKENDS["reference"]):
        below, (_, tangent), above = (
            compute_jvp(variables, IMAGES[:1] + step * direction) for step in (-0.5, 0, 0.5)
        )
    assert compute_relative_error(tangent, np.asarray(above[0] - below[0])) < 0.05


@pytest.mark.integration
def test_refiner_training_freezes_stage1():
    model = MoDOT(NANO, max_drop_rate=0.5)
    variables = initialize_variables(get_variable_specs(model), 0)

    def compute_loss(params):
        outputs, updated = model.apply(
            variables | {"params": params}, IMAGES, train=True, mutable="batch_stats"
        )
        # A variable that `apply` did not update is still a NumPy array.
        stages = updated["batch_stats"].items()
        is_updated = {k: not isinstance(jax.tree.leaves(v)[0], np.ndarray) for k, v in stages}
        assert is_updated == {"stage1": False, "refiner": True}
        return outputs["refiner"].depth.sum()

    gradients = compile_unoptimized(jax.grad(compute_loss))(variables["params"])
    assert not any(np.any(x) for x in jax.device_get(jax.tree.leaves(gradients["stage1"])))
    assert np.any(gradients["refiner"]["narrow"]["kernel"])


def test_folded_batch_norm_matches_training_mode(generator):
    x = generator.normal(size=(4, 50, 50, 3)).astype("f4")
    layer = ConvBatchNorm(5, (3, 3), use_bias=True)
    variables = layer.init(KEY, x, train=False)
    variables["params"]["norm"] = {"scale": np.arange(5.0) - 2, "bias": np.ones(5)}
    expected, updated = layer.apply(variables, x, train=True, mutable="batch_stats")
    batch_stats = jax.tree.map(
        lambda old, new: old + 10 * (new - old), variables["batch_stats"], updated["batch_stats"]
    )
    actual = layer.apply(variables | {"batch_stats": batch_stats}, x, train=False)
    assert compute_relative_error(actual, np.asarray(expected)) < 1e-3


def test_variable_shape_mismatch_is_rejected():
    variables = {"params": {"kernel": np.zeros((3, 4), "f4"), "bias": np.zeros(1, "f4")}}
    with pytest.raises(ValueError, match=r"params/bias has shape \(1,\); expected \(4,\)"):
        Dense(4).apply(variables, np.zeros((2, 3), "f4"))


def test_heads_and_gates_stay_float32_in_a_bfloat16_model():
    model = MoDOT(NANO, dtype=jnp.bfloat16)
    weights = {stage: initialize_variables(x, 0) for stage, x in get_stage_specs(model).items()}
    dtypes = {
        k: x.dtype for k, x in flatten_variables(merge_stages(cast_weights(model, weights))).items()
    }
    assert dtypes["params/stage1/encoder/stage0_block0/mlp_in/kernel"] == jnp.bfloat16
    assert {dtype.name for path, dtype in dtypes.items() if "head" in path or "gate" in path} == {
        "float32"
    }


class PoolingEncoder(Encoder):
    strides, size_multiple = (4, 8, 16, 32), 32
    input_mean, input_std = (0.5,) * 3, (0.5,) * 3

    @nn.compact
    def __call__(self, images, *, train):
        assert images.shape[1] % 32 == 0
        pooled = (nn.avg_pool(images, (s, s), (s, s)) for s in self.strides)
        return [Dense(8, dtype=self.dtype)(x) for x in pooled]


def test_registered_encoder_replaces_swin(monkeypatch):
    monkeypatch.setitem(ENCODERS.custom, "pooling", EncoderSpec("pooling", PoolingEncoder))
    model = MoDOT(dataclasses.replace(NANO, encoder="pooling"))
    outputs, variables = get_abstract_outputs(model, (1, 50, 64, 3))
    assert {leaf.shape for leaf in jax.tree.leaves(outputs)} == {(1, 50, 64)}
    assert variables["params"]["stage1"]["encoder"].keys() == {f"Dense_{i}" for i in range(4)}

    monkeypatch.setattr(PoolingEncoder, "strides", (16,))
    with pytest.raises(ValueError, match=r"has strides \(16,\), but decoder 'newcrfs' needs"):
        get_abstract_outputs(model, (1, 64, 64, 3))


def test_undeclared_variable_is_rejected():
    class PlainDense(nn.Module):
        @nn.compact
        def __call__(self, images, *, train):
            return nn.Dense(2, use_bias=False, name="project")(images)

    with pytest.raises(ValueError, match=r"params/project/kernel.*declare_variable"):
        get_variable_specs(PlainDense())


def test_drop_path_masks_have_linear_rates_and_unit_mean():
    masks = np.asarray(sample_drop_path_masks(KEY, 4, 20_000, 0.3))
    np.testing.assert_allclose((masks == 0).mean((1, 2)), [0, 0.1, 0.2, 0.3], atol=0.01)
    np.testing.assert_allclose(masks.mean((1, 2)), 1, atol=0.01)
    assert ((masks[3] == 0).all(0)).mean() == pytest.approx(0.3**2, abs=0.01)


def test_drop_path_skips_block_per_sample(generator):
    x = generator.standard_normal((2, 3, 4, 32), np.float32)
    block = SwinBlock(shifted=True)
    variables = compile_unoptimized(block.init)(KEY, x)
    y = jax.jit(block.apply)(variables, x, None, jnp.array([[0.0, 1.0], [0.0, 1.0]]))
    np.testing.assert_array_equal(y[0], x[0])
    assert np.abs(y[1] - x[1]).max() > 0.1
