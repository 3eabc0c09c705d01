"""Custom datasets, losses and encoders, without compiling a training step."""

import dataclasses
import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import modot_jax
from modot_jax import cli, extend, trace_cache
from modot_jax.config import default_config, load_config
from modot_jax.config.schema import EvaluationConfig
from modot_jax.config.sweeps import read_sweep
from modot_jax.data.splits import open_for_training, open_split
from modot_jax.errors import InputError
from modot_jax.evaluation.protocols import Protocol
from modot_jax.geometry import DepthFormat
from modot_jax.losses import Labels
from modot_jax.losses.registry import Objective
from modot_jax.models.interfaces import Outputs
from modot_jax.models.modot import get_variable_shapes
from modot_jax.registry import DATASETS
from modot_jax.training.resume import (
    check_settings_unchanged,
    get_stage_settings,
    has_same_score_settings,
)
from modot_jax.training.setup import create_training_setup
from modot_jax.weights.pretrained import read_pretrained_encoder
from tests.extension.examples import REPOSITORY


def create_setup(config_path, overrides=None, **dataset_fields):
    config = load_config(config_path, overrides)
    train = dataclasses.replace(open_for_training(config.data).train, **dataset_fields)
    return create_training_setup(config, train)


def replace_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def compute_terms(objective):
    depth, mask = np.full((1, 4, 4), 2, np.float32), np.ones((1, 4, 4), bool)
    return objective.compute_terms(
        Outputs(depth, (0 * depth,)), Labels(3 * depth, mask, mask), 0, None
    )


def test_override_is_parsed_as_custom_field_type(config_path):
    overrides = {
        "data.custom.npz.units_per_meter": "256",
        "loss.custom.l1.max_error": "0.5",
        "model.custom.convnet.features": "8,8,8,8",
    }
    config = load_config(config_path, overrides)
    assert repr(config.data.settings) == "NpzSettings(units_per_meter=256.0)"
    assert config.model.architecture.encoder_settings == {"features": (8, 8, 8, 8)}
    assert compute_terms(Objective(config.loss, (1.0,)))["l1"] == 0.5


@pytest.mark.parametrize(
    ("field", "text", "message"),
    [
        ("loss.custom.l1.max_eror", "1", "Did you mean max_error"),
        ("loss.custom.l2.weight", "1", "has no field 'l2'"),
        ("loss.custom.l1", "1", "Expected config.loss.custom.NAME.FIELD"),
        ("loss.custom.l1.weight", "-1", "l1.weight must be at least 0"),
        ("loss.custom.l1.weight", "0", "every depth loss has weight 0"),
        ("data.custom.npz.units_per_meter", "mm", "units_per_meter must be a number"),
        ("model.custom.convnet.features", "8,8", "list of 4"),
        ("model.encoder", "convent", "expected one of swin, dinov2, convnet"),
        ("data.layout", "npy", "kitti, npz"),
        ("data.fov_degrees", "60", "npz layout .* does not accept fov_degrees=60"),
    ],
)
def test_invalid_override_is_rejected(config_path, field, text, message):
    with pytest.raises(InputError, match=message):
        load_config(config_path, {field: text})


def test_unknown_setting_in_file_is_rejected_with_its_line(config_path):
    replace_text(config_path, "custom.l1.weight", "custom.l1.wieght")
    with pytest.raises(InputError, match=r"line \d+.*Did you mean weight"):
        load_config(config_path)


def test_settings_support_string_annotations(config_path):
    header = "from __future__ import annotations\nfrom typing import Literal\n"
    config_path.write_text(header + config_path.read_text())
    replace_text(
        config_path, "= 1000.0\n", '= 1000.0\n    eye: Literal["left", "right"] = "left"\n'
    )
    assert load_config(config_path, {"data.custom.npz.eye": "right"}).data.settings.eye == "right"


@pytest.mark.parametrize(
    ("name", "field", "message"),
    [
        ("depth", ("limit", int, 0), "is a built-in loss"),
        ("total", ("limit", int, 0), "is reserved"),
        ("my-loss", ("limit", int, 0), "only a-z"),
        ("mine", ("limit", int), "needs a default"),
        ("mine", ("limit", Path, Path()), "expected bool, int"),
        ("mine", ("limit", int, "many"), "must be an integer"),
        ("mine", ("weight", float, 1.0), "exists for every loss"),
    ],
)
def test_invalid_registration_is_rejected(name, field, message):
    settings_type = dataclasses.make_dataclass("Settings", [field])
    spec = extend.LossSpec(name, abs, invariance="nothing", settings_type=settings_type)
    with pytest.raises(InputError, match=message):
        extend.register_loss(spec)


def test_unused_registrations_do_not_change_the_config(config_path):
    expected = load_config(Path("demo"))
    modot_jax.load_extension(config_path)
    assert load_config(Path("demo")) == expected


def test_config_dict_is_not_modified_by_overrides(config_path):
    modot_jax.load_extension(config_path)
    config = default_config()
    assert load_config(config, {"loss.custom.l1.weight": "2"}).loss.custom[0].weight == 2
    assert config.loss.custom.l1.weight == 0


@pytest.mark.parametrize(
    ("field", "text"),
    [
        ("data.custom.npz.units_per_meter", "1001"),
        ("loss.custom.l1.max_error", "1"),
        ("loss.custom.l1.weight", "0"),
        ("model.custom.convnet.features", "8,8,8,8"),
        ("model.encoder", "swin"),
    ],
)
def test_changed_setting_rejects_resume_and_stored_scores(config_path, field, text):
    common = {"loss.depth_weight": "1"}
    first, same, changed = (create_setup(config_path, common | x) for x in ({}, {}, {field: text}))
    recorded = get_stage_settings(first, "stage1")
    check_settings_unchanged(recorded, get_stage_settings(same, "stage1"), "run")
    with pytest.raises(InputError, match=rf"{field.partition('.')[0]}\.custom\.\w+\.\w+ was"):
        check_settings_unchanged(recorded, get_stage_settings(changed, "stage1"), "run")
    stored = json.loads(json.dumps(dataclasses.asdict(first.config)))
    assert has_same_score_settings(stored, same.config)
    assert not has_same_score_settings(stored, changed.config)


def test_sweep_varies_custom_settings(config_path):
    path = config_path.with_name("sweep.toml")
    path.write_text(
        'config = "my_config.py"\n[variants.half]\n"loss.custom.l1.weight" = 0.5\n'
        '[variants.swin]\n"model.encoder" = "swin"\n'
    )
    configs = read_sweep(path).load_configs(None, {})
    assert configs["half"].loss.custom[0].weight == 0.5
    assert configs["swin"].model.custom == ()


@pytest.mark.parametrize(
    ("invariance", "unit"),
    [("nothing", "metres"), ("scale", "relative"), ("scale_and_shift", "affine")],
)
def test_declared_invariance_sets_the_depth_unit(config_path, invariance, unit):
    replace_text(config_path, 'invariance="nothing"', f'invariance="{invariance}"')
    assert create_setup(config_path).depth.output_unit == unit


def test_metric_loss_is_rejected_for_relative_labels(config_path):
    with pytest.raises(InputError, match=r"--config\.loss\.custom\.l1\.weight=0"):
        create_setup(config_path, scale="up_to_scale")


def test_constraint_is_not_normalized_with_custom_metric_loss(config_path):
    losses = load_config(config_path).loss, load_config(None).loss
    depth = np.linspace(0.1, 0.2, 16, dtype=np.float32).reshape(1, 4, 4)
    arguments = Outputs(depth, (depth,)), Labels(depth, depth > 0, depth > 0), 0, None
    custom, builtin = (Objective(x, (1.0,)).compute_terms(*arguments)["constraint"] for x in losses)
    assert custom == builtin


def test_non_scalar_loss_is_rejected():
    extend.register_loss(extend.LossSpec("raw", lambda x: x.depth, invariance=None))
    config = load_config(None, {"loss.custom.raw.weight": "1"})
    with pytest.raises(InputError, match=r"raw must return a scalar, not shape \(1, 4, 4\)"):
        compute_terms(Objective(config.loss, (1.0,)))


def test_edited_loss_is_traced_again(config_path, monkeypatch):
    monkeypatch.setattr(trace_cache, "get_cache_directory", lambda: config_path.parent)

    def run_loss():
        objective = Objective(load_config(config_path).loss, (1.0,))
        program = trace_cache.load_or_trace(objective, lambda: compute_terms(objective)["l1"])
        return objective, program()

    first_objective, first_loss = run_loss()
    replace_text(config_path, "jnp.abs(", "jnp.square(")
    second_objective, second_loss = run_loss()
    assert (first_loss, second_loss) == (4, 16)
    assert first_objective != second_objective  # The objective is part of the step cache key.


def test_edited_encoder_is_traced_again(config_path, monkeypatch):
    monkeypatch.setattr(trace_cache, "get_cache_directory", lambda: config_path.parent)

    def get_kernel_shape():
        shapes = get_variable_shapes(load_config(config_path).model.architecture)
        return shapes["stage1"]["params/encoder/conv0/kernel"]

    assert get_kernel_shape() == (3, 3, 3, 16)
    replace_text(config_path, "(3, 3)", "(5, 5)")
    assert get_kernel_shape() == (5, 5, 3, 16)


def test_pretrained_weights_are_validated(config_path):
    architecture = load_config(config_path).model.architecture
    assert read_pretrained_encoder("imagenet", architecture) is None
    np.savez("valid.npz", **{"params/conv0/bias": np.ones(16)})
    variables = read_pretrained_encoder("valid.npz", architecture)
    assert jax.tree.map(np.sum, variables) == {"params": {"encoder": {"conv0": {"bias": 16}}}}
    np.savez("invalid.npz", **{"params/conv0/bias": np.ones(3), "params/head": np.ones(3)})
    with pytest.raises(InputError, match=r"\(3,\) instead of \(16,\), params/head is not a var"):
        read_pretrained_encoder("invalid.npz", architecture)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"image": np.zeros((32, 48, 3))}, r"Sample.image of train/0 is float64"),
        ({"depth": np.ones((16, 24))}, r"Sample.depth .* expected float32 \(32, 48\)"),
        ({"boundary": np.zeros((32, 48), np.uint8)}, r"Sample.boundary .* expected bool"),
    ],
)
def test_invalid_sample_is_rejected(config_path, changes, message):
    with np.load(path := "data/npz/train/0.npz") as arrays:
        np.savez(path, **(dict(arrays) | changes))
    with pytest.raises(InputError, match=message):
        open_split(load_config(config_path).data, "train")[0]


def test_invalid_depth_values_become_zero(config_path):
    with np.load(path := "data/npz/train/0.npz") as arrays:
        depth = np.resize([np.nan, np.inf, -1, 2000], (32, 48))
        np.savez(path, **(dict(arrays) | {"depth": depth}))
    depth = open_split(load_config(config_path).data, "train")[0].depth
    assert depth.dtype == np.float32 and depth[0, :4].tolist() == [0, 0, 0, 2]


def test_data_check_reports_a_reader_exception(config_path, capsys):
    np.savez("data/npz/train/0.npz", image=np.zeros(1))
    assert cli.main(["data", "check", "--config", str(config_path)]) == 1
    output = capsys.readouterr().out
    assert "Cannot read sample train/0: KeyError" in output and "3 of 4 samples" in output


def test_packed_custom_dataset_opens_without_its_registration(config_path):
    assert cli.main(["data", "pack", "--config", str(config_path), "--output", "packed"]) == 0
    DATASETS.custom.clear()
    config = load_config(None, {"data.layout": "packed", "data.root": "packed"})
    dataset = open_for_training(config.data).test
    depth = DepthFormat(1.0, "planar", 0.1, 10.0)
    protocol = Protocol.from_config(config.evaluation, dataset, depth, "metres")
    assert protocol.settings.protocol == "predict"


@pytest.mark.parametrize(("layout", "depth_range"), [("nyud_mat", (0.001, 10)), ("npz", None)])
def test_missing_depth_cap_is_logged(config_path, monkeypatch, layout, depth_range):
    warnings = []
    monkeypatch.setattr(
        "modot_jax.evaluation.protocols._log.warning", lambda *x: warnings.append(x)
    )
    dataset = dataclasses.replace(open_split(load_config(config_path).data, "test"), layout=layout)
    protocol = Protocol.from_config(EvaluationConfig(protocol="xian"), dataset, None, "metres")
    assert protocol.settings.depth_range == depth_range
    assert len(warnings) == (depth_range is None)


def test_config_file_imports_a_sibling_module(config_path):
    config_path.rename(config_path.with_name("sibling_example.py"))
    config_path.write_text("from sibling_example import get_config\n")
    try:
        assert load_config(config_path).data.layout == "npz"
    finally:
        sys.modules.pop("sibling_example", None)
    assert str(config_path.parent) in sys.path  # Spawned loader processes inherit it.


def test_extend_exports_each_listed_name():
    assert all(getattr(extend, name).__name__ == name for name in extend.__all__)


def test_registering_a_dataset_does_not_import_jax():
    script = """
import sys
from modot_jax import extend
from modot_jax.config import load_config
extend.register_dataset(extend.DatasetSpec("mine", print))
load_config(None, {"data.layout": "mine"})
assert "jax" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=REPOSITORY, check=True)


def test_module_prints_the_version():
    command = [sys.executable, "-m", "modot_jax", "--version"]
    assert subprocess.check_output(command, cwd=REPOSITORY, text=True).startswith("modot 0.")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (', arrays["boundary"])', ")", "has_boundaries=False"),
        ("depth = arrays[", "depth = lock and arrays[", "cannot be sent to loader processes"),
        ("= config.settings", "= {}['depth']", r"Cannot open the train split .*KeyError.*line \d+"),
    ],
)
def test_reader_mistake_is_named(config_path, old, new, message):
    source = config_path.read_text().replace(old, new)
    config_path.write_text(f"import threading\nlock = threading.Lock()\n{source}")
    with pytest.raises(InputError, match=message):
        open_split(load_config(config_path).data, "train")[0]
