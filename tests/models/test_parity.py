"""Compares the network's outputs with the authors', using weights loaded by the converter."""

import math

import jax
import numpy as np
import pytest

from modot_jax.models.config import ARCHITECTURES
from modot_jax.models.modot import MoDOT, cast_weights, get_variable_shapes, merge_stages
from modot_jax.ops.backend import get_compiler_options, use_backend
from modot_jax.weights.torch_names import get_torch_name
from tests import reference
from tests.backends import BACKENDS, get_backend_params


def run_network(encoder, images, dtype, backend):
    """Returns every output and intermediate map under its name in the reference files."""
    model = MoDOT(ARCHITECTURES[encoder], reference.MAX_DEPTH, dtype=dtype)

    def run_forward(weights, images):
        outputs, state = model.apply(
            merge_stages(weights), images, train=False, capture_intermediates=True
        )
        stage1, refiner = outputs["stage1"], outputs["refiner"]
        results = {
            name: layer["__call__"][0]
            for name, layer in state["intermediates"]["stage1"].items()
            if name != "__call__"
        }
        intermediates = {
            "ppm": results["pyramid"],
            "eip": results["image_path"],
            "boundary_features": results["boundary_decoder"][0],
        }
        for level in range(4):
            intermediates[f"encoder{level}"] = results["encoder"][level]
            intermediates[f"crf{3 - level}"] = results[f"crf{level}"]
            casm = f"casm{level + 1}"
            intermediates[f"{casm}_boundary"], intermediates[f"{casm}_depth"] = results[
                f"casm{level}"
            ]
        return {f"tap_{name}": features for name, features in intermediates.items()} | {
            "depth": stage1.depth,
            "boundary_logits": stage1.boundary_logits[-1],
            "side_logits": jax.numpy.stack(stage1.boundary_logits[:-1]),
            "ssr_depth": refiner.depth,
            "ssr_boundary_logits": refiner.boundary_logits[-1],
        }

    with use_backend(BACKENDS[backend]):
        weights = cast_weights(model, reference.load_model(encoder).weights)
        program = jax.jit(run_forward, compiler_options=get_compiler_options())
        return jax.device_get(program(weights, images))


@pytest.mark.parametrize(
    ("encoder", "size", "backend"),
    [
        *get_backend_params("base", "45x70", default=(), integration=("cpu",)),
        *get_backend_params("large", "75x102", default=(), integration=("cpu",)),
        *get_backend_params("tiny", "64x96", default=(), integration=("cpu",)),
        *get_backend_params("tiny", "107x139", integration=("gpu", "reference")),
    ],
)
def test_float32_outputs_match_reference(encoder, size, backend):
    expected = reference.load_arrays(f"forward_{encoder}_{size}")
    actual = run_network(encoder, expected.pop("image"), "float32", backend)
    errors = {
        name: reference.compute_relative_error(
            actual[name][..., : value.shape[-1]] if name.startswith("tap_") else actual[name], value
        )
        for name, value in expected.items()
    }
    print(f"max error {max(errors.values()):.1e}")
    assert not {name: error for name, error in errors.items() if not error < 2e-5}


@pytest.mark.parametrize(
    "backend",
    get_backend_params(default=(), integration=("cpu", "gpu"), slow=("reference", "cudnn")),
)
def test_bfloat16_outputs_are_close_and_float32(backend):
    expected = reference.load_arrays("forward_tiny_107x139")
    actual = run_network("tiny", expected["image"], "bfloat16", backend)
    for name in ("depth", "ssr_depth", "boundary_logits", "ssr_boundary_logits"):
        error = reference.compute_relative_error(actual[name], expected[name])
        print(f"{name} {error:.1e}")
        assert actual[name].dtype == np.float32
        assert 1e-4 < error < (2e-2 if "depth" in name else 6e-2), name


@pytest.mark.parametrize(
    ("encoder", "stage1_count", "total_count"),
    [
        ("tiny", 98_748_094, 99_161_984),
        ("small", 120_065_998, 120_479_888),
        ("base", 150_364_220, 150_778_110),
        ("large", 281_008_024, 281_421_914),
    ],
)
def test_parameter_counts_and_names_match_reference(encoder, stage1_count, total_count):
    stages = get_variable_shapes(ARCHITECTURES[encoder])
    counts = {
        stage: sum(math.prod(shape) for path, shape in shapes.items() if path.startswith("params/"))
        for stage, shapes in stages.items()
    }
    assert counts == {"stage1": stage1_count, "refiner": total_count - stage1_count}
    names = [get_torch_name(stage, path) for stage, shapes in stages.items() for path in shapes]
    expected_names = [
        row["name"] for row in reference.read_weight_table(encoder) if row["dtype"] != "int64"
    ]
    assert sorted(names) == sorted(expected_names)
