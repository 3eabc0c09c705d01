"""Conversion from and to the MoDOT authors' checkpoints."""

import numpy as np
import pytest
import safetensors.numpy

from modot_jax import cli
from modot_jax.errors import InputError
from modot_jax.geometry import DepthFormat
from modot_jax.models.config import ARCHITECTURES
from modot_jax.models.modot import get_variable_shapes
from modot_jax.models.variables import unflatten_variables
from modot_jax.paper_datasets import PAPER_DATASETS
from modot_jax.weights.convert_modot import convert_state_dict
from modot_jax.weights.model_io import read_model
from modot_jax.weights.torch_names import convert_to_torch
from tests.factories import (
    assert_same_weights,
    create_random_model,
    create_torch_state_dict,
    write_pth,
)
from tests.reference import REFERENCE_DIRECTORY


@pytest.fixture
def weights():
    return create_random_model().weights


def run_convert(path, output, *flags):
    return cli.main(["convert", str(path), "--output", str(output), *flags])


def test_convert_reads_refiner_checkpoint(tmp_path, weights):
    tensors = create_torch_state_dict(weights["stage1"], "stage1", "module.init_model.module.")
    tensors |= create_torch_state_dict(weights["refiner"], "refiner", "module.")
    tensors["module.double_ob.0.bn.num_batches_tracked"] = np.zeros((), np.float32)
    path = write_pth(tmp_path / "model-20000", {"model": tensors, "global_step": 20_000})
    assert run_convert(path, tmp_path / "out", "--preset", "ob_hypersim") == 0
    model = read_model(tmp_path / "out")
    assert_same_weights(model.weights, weights)
    assert model.metadata.architecture.name == "nano"
    assert model.metadata.depth == DepthFormat(3.05, "ray", 0.06, 100)


def test_convert_requires_preset_and_overwrite_flags(tmp_path, weights, capsys):
    path, output = tmp_path / "a.safetensors", tmp_path / "out"
    safetensors.numpy.save_file(
        create_torch_state_dict(weights["stage1"], "stage1", "module."), path
    )
    assert run_convert(path, output) == 1
    assert "--preset" in capsys.readouterr().err
    assert run_convert(path, output, "--preset", "ob_future") == 0
    assert run_convert(path, output, "--preset", "nyud") == 1
    metadata = read_model(output).metadata
    assert not metadata.trained_heads.refiner and not metadata.depth.is_metric
    assert run_convert(path, output, "--preset", "nyud", "--overwrite") == 0
    assert read_model(output).metadata.depth.is_metric


def test_error_lists_all_weight_mismatches(weights):
    tensors = create_torch_state_dict(weights["stage1"], "stage1")
    del tensors["backbone.patch_embed.proj.weight"]
    tensors["extra.weight"] = tensors["disp_head.conv1.bias"] = np.zeros(2)
    pattern = r"(?s)Missing: backbone.patch_embed.proj.weight.*Unexpected: extra.*shape: disp_head"
    with pytest.raises(InputError, match=pattern):
        convert_state_dict(tensors, PAPER_DATASETS["nyud"], "a.pth")


def test_nonfinite_weights_are_rejected(weights):
    tensors = create_torch_state_dict(weights["stage1"], "stage1")
    tensors["disp_head.conv1.bias"][0] = np.nan
    with pytest.raises(InputError, match=r"NaN.*disp_head"):
        convert_state_dict(tensors, PAPER_DATASETS["nyud"], "a.pth")


@pytest.mark.parametrize("name", ["a.pth", "a.safetensors"])
def test_export_convert_round_trip_preserves_weights(ray_model, tmp_path, name):
    arguments = ["export", str(ray_model), "--output", str(tmp_path / name)]
    assert (cli.main(arguments), cli.main(arguments)) == (0, 1)
    assert run_convert(tmp_path / name, tmp_path / "converted", "--preset", "nyud") == 0
    assert_same_weights(read_model(tmp_path / "converted").weights, read_model(ray_model).weights)


def test_export_matches_reference_names_and_shapes():
    rows = [
        line.split("\t")
        for line in (REFERENCE_DIRECTORY / "weights_tiny.tsv").read_text().splitlines()
    ]
    for stage, reference_stage in (("stage1", "stage1"), ("refiner", "ssr")):
        shapes = get_variable_shapes(ARCHITECTURES["tiny"])[stage]
        tensors = convert_to_torch(
            unflatten_variables({p: np.zeros(s, np.float32) for p, s in shapes.items()}), stage
        )
        actual = {name: ("x".join(map(str, x.shape)), x.dtype.name) for name, x in tensors.items()}
        assert actual == {
            row[1]: (row[2].replace("scalar", ""), row[3])
            for row in rows
            if row[0] == reference_stage
        }
