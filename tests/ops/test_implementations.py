"""Each platform's implementation against the reference operation, with gradients."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from modot_jax import ops
from modot_jax.ops import gpu
from modot_jax.ops.backend import get_activation_dtype, use_backend
from modot_jax.ops.windows import WindowGrid
from tests.backends import BACKENDS, requires_gpu
from tests.reference import compute_relative_error

TOLERANCES = {"float32": 1e-5, "bfloat16": 2e-2}
# Each case compiles two programs, so `make test` runs only each backend's usual dtype.
DEFAULT_CASES = {("cpu", "float32"), ("gpu", "bfloat16"), ("cudnn", "bfloat16")}


def parametrize_backends(*extra_backends):
    """Parametrizes `backend` and `dtype`. Cases outside `DEFAULT_CASES` are integration tests."""
    cases = []
    for backend, dtype in itertools.product(["cpu", "gpu", *extra_backends], TOLERANCES):
        marks = [] if (backend, dtype) in DEFAULT_CASES else [pytest.mark.integration]
        if backend == "cudnn":
            marks.append(requires_gpu)
        cases.append(pytest.param(backend, dtype, marks=marks))
    return pytest.mark.parametrize(("backend", "dtype"), cases)


def compute_output_and_grads(function, arguments, dtypes, backend):
    """Casts float32 `arguments` to `dtypes` inside the differentiated function."""

    def apply_function(*arguments):
        return function(*map(jnp.astype, arguments, dtypes)).astype(jnp.float32)

    @jax.jit
    def compute_vjp(*arguments):
        output, vjp = jax.vjp(apply_function, *arguments)
        cotangent = np.random.default_rng(1).standard_normal(output.shape, np.float32)
        return output, *vjp(cotangent)

    with use_backend(BACKENDS[backend]):
        return compute_vjp(*arguments)


def assert_matches_reference(function, shapes, kinds, backend, dtype, reference=None, mean=0):
    """`kinds` has one letter per argument: m for a feature map, k for a kernel, f for float32."""
    with use_backend(BACKENDS[backend]):
        dtype_by_kind = {"m": get_activation_dtype(dtype), "k": dtype, "f": "float32"}
    generator = np.random.default_rng(0)
    # Representable in `dtype`, so that a ReLU switches at the same values in both runs.
    arguments = [generator.normal(mean, 1, x).astype(jnp.dtype(dtype)).astype("f4") for x in shapes]
    actual = compute_output_and_grads(
        function, arguments, [dtype_by_kind[x] for x in kinds], backend
    )
    float32 = ["float32"] * len(shapes)
    expected = compute_output_and_grads(reference or function, arguments, float32, "reference")
    errors = [
        compute_relative_error(a, np.asarray(b)) for a, b in zip(actual, expected, strict=True)
    ]
    print(f"max error {max(errors):.1e}")
    assert all(error < TOLERANCES[dtype] for error in errors), errors


@parametrize_backends()
@pytest.mark.parametrize(
    ("shape", "kernel_shape", "stride"),
    [
        ((2, 5, 7, 3), (3, 3, 3, 4), 1),
        ((2, 5, 7, 8), (3, 3, 8, 4), 2),
        ((1, 5, 3, 130), (3, 3, 130, 128), 1),
        ((2, 4, 6, 128), (1, 11, 128, 5), 1),
        ((2, 4, 6, 6), (7, 1, 6, 128), 1),
        ((2, 5, 6, 128), (1, 1, 128, 9), 2),
        ((2, 5, 6, 16), (3, 3, 16, 1), 1),
        ((2, 5, 6, 16), (3, 3, 16, 16), 1),
        ((2, 4, 6, 64), (7, 1, 64, 128), 1),
        ((2, 4, 6, 64), (1, 11, 64, 64), 1),
        ((2, 98, 90, 3), (3, 3, 3, 2), 1),
        ((2, 5, 6, 2), (5, 5, 2, 1), 1),
        ((2, 5, 6, 16), (1, 1, 16, 1), 1),
    ],
)
def test_convolution_matches_reference(backend, dtype, shape, kernel_shape, stride):
    def convolve_with_lax(x, kernel):
        padding = [(side // 2,) * 2 for side in kernel_shape[:2]]
        layout = ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(
            x, kernel, (stride,) * 2, padding, dimension_numbers=layout, precision="highest"
        )

    convolve = functools.partial(ops.convolve, stride=stride)
    shapes = shape, kernel_shape
    assert_matches_reference(convolve, shapes, "mk", backend, dtype, convolve_with_lax)


# The shapes of the query, key, value and bias table. The value may have an extra row and column.
ATTENTION_SHAPES = [
    [(2, 9, 15, 64)] * 3 + [(169, 2)],
    [(1, 5, 3, 32)] * 2 + [(1, 6, 4, 32), (169, 1)],
    [(3, 8, 4, 48)] * 3 + [(49, 3)],  # Windows of 4, and heads of 16 channels.
]
for_each_attention_case = pytest.mark.parametrize(
    ("shapes", "shifted"), [(x, shifted) for x in ATTENTION_SHAPES for shifted in (False, True)]
)


@for_each_attention_case
@parametrize_backends("cudnn")
def test_window_attention_matches_reference(backend, dtype, shapes, shifted):
    attend = functools.partial(ops.window_attention, shifted=shifted)
    assert_matches_reference(attend, shapes, "mmmf", backend, dtype)


@for_each_attention_case
def test_cudnn_attention_with_xla_stub(shapes, shifted, monkeypatch):
    original, implementations = jax.nn.dot_product_attention, []

    def attend_with_xla(*arguments, implementation):
        implementations.append(implementation)
        with jax.default_matmul_precision("highest"):
            return original(*arguments, implementation="xla")

    monkeypatch.setattr(jax.nn, "dot_product_attention", attend_with_xla)
    grid = WindowGrid(*shapes[0][1:3], {169: 7, 49: 4}[shapes[3][0]], shifted)
    attend = functools.partial(gpu.attend_with_cudnn, grid=grid)
    reference = functools.partial(ops.window_attention, shifted=shifted)
    assert_matches_reference(attend, shapes, "mmmf", "gpu", "float32", reference)
    assert implementations == ["cudnn"]


@parametrize_backends("multi_gpu")
@pytest.mark.parametrize("shape", [(2, 5, 6, 32), (3, 10, 8), (4, 2, 3, 1024), (1, 260, 260, 16)])
@pytest.mark.parametrize("mean", [0, 10])
def test_layer_norm_matches_reference(backend, dtype, shape, mean):
    shapes = shape, shape[-1:], shape[-1:]
    assert_matches_reference(ops.layer_norm, shapes, "mff", backend, dtype, mean=mean)


@parametrize_backends("multi_gpu")
@pytest.mark.parametrize(("relu", "mean"), [(False, 0), (True, 0), (False, 10)])
def test_batch_norm_matches_reference(backend, dtype, relu, mean):
    def apply_batch_norm(*arguments):
        y, batch_mean, batch_variance = ops.batch_norm(*arguments, relu)
        return y + batch_mean + batch_variance

    shapes = (2, 5, 6, 8), (8,), (8,)
    assert_matches_reference(apply_batch_norm, shapes, "mff", backend, dtype, mean=mean)


@parametrize_backends()
@pytest.mark.parametrize(
    ("size", "align_corners"),
    [((20, 28), False), ((17, 26), True), ((3, 2), False), ((1, 1), True)],
)
def test_resize_matches_reference(backend, dtype, size, align_corners):
    def resize_features(x):
        return ops.resize_bilinear(x, *size, align_corners)

    assert_matches_reference(resize_features, [(2, 5, 7, 3)], "m", backend, dtype)


@parametrize_backends()
@pytest.mark.parametrize("shape", [(2, 50, 60, 8), (2, 3, 4, 2048)])
def test_bias_and_gelu_matches_reference(backend, dtype, shape):
    def apply_bias_and_gelu(x, bias):
        return ops.gelu(ops.add_bias(x, bias))

    assert_matches_reference(apply_bias_and_gelu, [shape, shape[-1:]], "mf", backend, dtype)


@pytest.mark.parametrize("backend", ["cpu", "gpu"])
def test_sum_over_tree_matches_numpy(backend, generator):
    tree = [
        generator.standard_normal(x, np.float32)
        for x in ((3,), (3,), (3,), (4,), (100, 90), (100, 90), (9000,))
    ]
    with use_backend(BACKENDS[backend]):
        total = ops.sum_over_tree(
            jax.tree.map(jnp.multiply, ops.broadcast_like(jnp.float32(3), tree), tree), jnp.square
        )
    assert total == pytest.approx(9 * sum(np.square(x, dtype="f8").sum() for x in tree), rel=1e-5)
