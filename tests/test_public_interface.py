"""The released commands, flags, config fields and Python names. The lists are append-only."""

import dataclasses
import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from flax.traverse_util import flatten_dict

import modot_jax
from modot_jax import cli
from modot_jax.config import default_config, load_config, paper_config
from modot_jax.config.sweeps import read_sweep
from tests.factories import IMAGE_SIZE

REPOSITORY = Path(__file__).parents[1]

OUTPUT_FLAGS = "--config --split=test,val,train,all --json --report"
DEPTH_FLAGS = """--protocol=paper,newcrfs,mtinet,authors_zero_shot,xian
    --align=none,median,depth,disparity --factor --depth-range"""
BOUNDARY_FLAGS = "--threshold --thresholds --max-distance --variant=classic,authors"
FILE_FLAGS = "--predictions --truth --list --suffix --invert"
DATASET_FLAGS = "--config --fov --depth-scale --output"
# Each flag, with its choices after "=".
COMMAND_FLAGS = {
    "predict": """--output --depth-png --boundary-png --thin-png --ply --keep-floating --no-preview
        --fov --intrinsics --no-fov-correction --native --flip --sharpen --no-sharpen
        --protocol=paper --no-refine --precision=float32,bfloat16""",
    "train": "--config --workdir --distributed --coordinator --process-count --process-id",
    "sweep": "--config --seeds --only --workdir",
    "evaluate": f"""{OUTPUT_FLAGS} {DEPTH_FLAGS} {BOUNDARY_FLAGS} --no-flip
        --resolution=native,working --sharpen --batch-size --save""",
    "report": "--output",
    "score depth": f"""{FILE_FLAGS} {OUTPUT_FLAGS} {DEPTH_FLAGS} --depth-scale --prediction-scale
        --truth-scale --prediction-kind=planar,ray --truth-kind=planar,ray --fov""",
    "score boundaries": f"{FILE_FLAGS} {OUTPUT_FLAGS} {BOUNDARY_FLAGS} --no-nms --from-depth",
    "data label": f"""{DATASET_FLAGS} --source=occlusions,instances,semantics,depth_edges
        --orientation --holes-are-far --overwrite""",
    "data build-ob-hypersim": "--output --metadata --train-list --test-list --processes",
    "data sky": "--parser --segmenter --valid --output",
    "data pack": f"{DATASET_FLAGS} --layout",
    "data check": f"{DATASET_FLAGS} --layout",
    "data render": "--count --val-count --test-count --size",
    "convert": "--output --preset=ob_hypersim,ob_future,nyud --overwrite",
    "export": "--output --size --batch-size --precision=float32,bfloat16 --no-refine",
}

PRESETS = """demo diode folder hr_wsi ibims1 improved nyud nyud_ocpp nyud_relative ob_diode
    ob_entityseg ob_future ob_hypersim zero_shot"""
SWEEPS = """casm claims constraint data_share_ob_future data_share_ob_hypersim encoders
    label_sources loss_weights recipes relative_losses"""

STAGE_FIELDS = """steps batch_size microbatches crop learning_rate horizon warmup_steps
    average_steps constraint_start"""
CONFIG_FIELDS = {
    "": """init_from precision seed shard_state max_bad_steps checkpoint_dir checkpoint_every
        validate_every best_by log_every profile_steps""",
    "model.": """size pretrained max_drop_rate metres_per_unit min_depth max_depth tasks casm
        learned_upsampler""",
    "data.": """png_units_per_metre depth_scale depth_kind fov_degrees intrinsics layout root
        train_list val_list test_list val_count hypersim_metadata train_labels train_share
        short_side scored_short_side random_flip colour_jitter workers""",
    "data.rooms.": "train_count val_count test_count image_size",
    "loss.": """depth_weight scale_invariant_weight affine_invariant_weight gradient_weight
        ranking_weight background_weight constraint_weight smoothness_weight""",
    "loss.pairs.": "random edge instance boundary reach_px",
    "stage1.": f"{STAGE_FIELDS} encoder_rate_share boundary_weights",
    "stage2.": STAGE_FIELDS,
    "evaluation.": """protocol flip sharpen resolution alignment factor depth_range region
        sharpness ordinal_error ordinal_tolerances ibims_metrics boundary_threshold ods ods_variant
        ods_thresholds ods_max_distance nms canny_thresholds baselines precision batch_size""",
}
CONFIG_CHOICES = {
    "precision": "bfloat16 float32",
    "best_by": "abs_rel f_score",
    "model.size": "nano slim tiny small base large",
    "model.tasks": "both depth boundaries",
    "model.casm": """whole none no_gates no_gate_from_depth no_gate_from_boundary gates_in_series
        no_strips no_square spatial_gate""",
    "data.layout": """folder rooms packed ob_hypersim hypersim ob_future nyud nyud_mat nyud_tfds
        nyud_ocpp nyud_ocpp_iobe ibims1 ibims1_or diode ob_diode ob_entityseg make3d hr_wsi tum
        sintel kitti""",
    "data.depth_scale": "metric one_unit up_to_scale affine_disparity",
    "data.depth_kind": "planar ray",
    "data.train_labels": "occlusions instances semantics depth_edges",
    "evaluation.protocol": "paper newcrfs mtinet authors_zero_shot xian",
    "evaluation.resolution": "native working",
    "evaluation.alignment": "none factor median depth disparity",
    "evaluation.ods_variant": "classic authors",
    "evaluation.precision": "bfloat16 float32",
}

# Each callable under `modot_jax`, with its documented keyword parameters.
PYTHON_NAMES = {
    "load": "model precision",
    "InputError": "",
    "geometry.Camera": "fx fy cx cy",
    "metrics.alignment.align": "",
    "metrics.boundary.boundary_metrics": "",
    "metrics.depth.depth_metrics": "",
    "metrics.depth.ordinal_error": "",
    "metrics.ibims.depth_edges": "",
    "metrics.ods.best_counts": "",
    "metrics.ods.count_matches": "variant suppress max_distance known",
    "metrics.ods.summarise": "",
    "metrics.sharpness.boundary_f1": "",
    "metrics.sharpness.floating_points": "",
}


def parse_flags(help_text):
    """Returns the choices of each flag that argparse lists. Help strings are ignored."""
    invocations = re.findall(r"^  (-\S+(?: \S+)*)", help_text, re.MULTILINE)
    flags = re.findall(r"(--[\w-]+)(?: \{(.*?)\})?", "\n".join(invocations))
    return {flag: set(choices.split(",")) for flag, choices in flags}


def assert_has_flags(help_text, expected_flags):
    actual = parse_flags(help_text)
    for expected in expected_flags.split():
        flag, _, choices = expected.partition("=")
        assert flag in actual
        if choices:
            assert actual[flag] >= set(choices.split(",")), flag


@pytest.mark.parametrize("command", COMMAND_FLAGS)
def test_command_has_released_flags(command, capsys, monkeypatch):
    monkeypatch.setenv("PYTHON_COLORS", "0")
    with pytest.raises(SystemExit, match=r"^0$"):
        cli.main([*command.split(), "--help"])
    assert_has_flags(capsys.readouterr().out, COMMAND_FLAGS[command])


@pytest.mark.parametrize(
    ("module", "expected_flags"),
    [("modot_jax.main", COMMAND_FLAGS["train"]), ("benchmarks", "--only --json --jobs")],
    ids=["modot_jax.main", "benchmarks"],
)
def test_module_has_released_flags(module, expected_flags, monkeypatch):
    monkeypatch.setenv("PYTHON_COLORS", "0")
    command = [sys.executable, "-m", module, "--help"]
    assert_has_flags(subprocess.check_output(command, cwd=REPOSITORY, text=True), expected_flags)


def test_makefile_has_released_targets():
    targets = re.findall(r"^(\w+):", (REPOSITORY / "Makefile").read_text(), re.MULTILINE)
    assert set(targets) >= {"install", "demo", "test", "faults", "lint"}


@pytest.mark.parametrize("preset", PRESETS.split())
def test_preset_loads_by_name(preset):
    assert load_config(Path(preset)) != load_config(None)


@pytest.mark.parametrize("sweep", SWEEPS.split())
def test_sweep_loads_by_name(sweep):
    assert len(read_sweep(Path(sweep)).load_configs(None, {})) > 1


def test_config_has_released_fields():
    expected = {group + name for group, names in CONFIG_FIELDS.items() for name in names.split()}
    assert flatten_dict(default_config().to_dict(), sep=".").keys() >= expected


@pytest.mark.parametrize("field", CONFIG_CHOICES)
def test_config_accepts_released_choices(field):
    for choice in CONFIG_CHOICES[field].split():
        required_overrides = {"evaluation.factor": "2"} if choice == "factor" else {}
        config = load_config(None, {field: choice} | required_overrides)
        assert flatten_dict(dataclasses.asdict(config), sep=".")[field] == choice


@pytest.mark.parametrize("dataset", ["ob_hypersim", "ob_future", "nyud"])
def test_paper_config_accepts_released_datasets(dataset):
    assert paper_config(dataset).data.layout == dataset


@pytest.mark.parametrize("name", PYTHON_NAMES)
def test_python_name_has_released_parameters(name):
    value = pkgutil.resolve_name(f"modot_jax.{name}")
    assert callable(value)
    for parameter in PYTHON_NAMES[name].split():
        assert parameter in inspect.signature(value).parameters


@pytest.mark.integration
def test_predictor_has_released_options_and_results(ray_model):
    predictor = modot_jax.load(ray_model, precision="float32")
    image = np.zeros((*IMAGE_SIZE, 3), np.uint8)
    predictor.warm_up(IMAGE_SIZE)
    result = predictor(
        image,
        refine=True,
        flip=False,
        sharpen=False,
        resolution="native",
        fov_degrees=None,
        intrinsics=(40, 41, 23, 15),
        correct_fov=False,
    )
    for values in (result.depth, result.boundary, result.planar_depth, result.floating()):
        assert values.shape == IMAGE_SIZE
    assert result.points.shape == image.shape
    assert (result.unit, result.kind, result.camera_source) == ("metres", "ray", "given")
    assert (result.camera.fx, result.fov_correction, result.network_size) == (40, 1, IMAGE_SIZE)

    depth, boundary = jax.eval_shape(predictor.apply, predictor.weights, image)
    assert depth.shape == boundary.shape == IMAGE_SIZE
