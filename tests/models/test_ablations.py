"""Each ablation changes only its own outputs and variables."""

import dataclasses
import functools
from typing import get_args

import jax
import numpy as np
import pytest

from modot_jax.models.casm import CASM
from modot_jax.models.config import ARCHITECTURES, AblationConfig, CasmVariant
from modot_jax.models.modot import get_variable_shapes
from modot_jax.models.variables import flatten_variables, unflatten_variables

BOUNDARY, DEPTH = np.random.default_rng(0).normal(size=(2, 1, 3, 4, 8)).astype("f4")


def apply_casm(variant):
    """Seeds each variable by its path, so that variables common to two variants are equal."""
    shapes = flatten_variables(
        jax.eval_shape(
            functools.partial(CASM(variant).init, train=False), jax.random.key(0), BOUNDARY, DEPTH
        )
    )
    variables = {
        path: np.random.default_rng(list(path.encode())).uniform(-0.3, 0.4, x.shape).astype("f4")
        + path.endswith(("variance", "scale"))
        for path, x in shapes.items()
    }
    return CASM(variant).apply(unflatten_variables(variables), BOUNDARY, DEPTH, train=False)


def test_each_casm_variant_changes_only_its_own_path():
    baseline = apply_casm("whole")
    changes = {
        variant: [
            not np.allclose(*pair) for pair in zip(apply_casm(variant), baseline, strict=True)
        ]
        for variant in set(get_args(CasmVariant)) - {"whole", "none"}
    }
    assert changes == {
        "no_gates": [True, True],
        "no_gate_from_depth": [True, False],
        "spatial_gate": [True, False],
        "no_gate_from_boundary": [False, True],
        "gates_in_series": [False, True],
        "no_strips": [False, True],
        "no_square": [False, True],
    }


@pytest.mark.parametrize(
    ("ablation", "removed_prefixes"),
    [
        (AblationConfig(casm="none"), ("casm",)),
        (AblationConfig("depth"), ("casm", "skip", "image_path", "boundary_decoder")),
        (AblationConfig("boundaries"), ("casm", "crf", "pyramid", "depth_head")),
    ],
)
def test_ablation_removes_only_its_own_variables(ablation, removed_prefixes):
    architecture = dataclasses.replace(ARCHITECTURES["nano"], ablation=ablation)
    all_shapes = get_variable_shapes(ARCHITECTURES["nano"])["stage1"]
    expected = {
        path: x
        for path, x in all_shapes.items()
        if not path.split("/")[1].startswith(removed_prefixes)
    }
    assert get_variable_shapes(architecture, ablation.tasks != "depth")["stage1"] == expected
