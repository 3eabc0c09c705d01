"""Interrupted runs of release 0.1.0 can be resumed, and their files keep their keys."""

import json

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax.traverse_util import flatten_dict

from modot_jax.inference.preprocessing import MAX_NATIVE_PIXELS
from modot_jax.training import train
from tests.factories import run_cli
from tests.formats import extract_sample, get_key_paths, make_pattern, read_json, read_weights
from tests.training.processes import BASE_OVERRIDES, build_train_arguments

pytestmark = pytest.mark.xdist_group("runs")

STAGE2_DIRECTORY = "stage2_on_07ef147b"  # The CRC of stage one's pattern weights.
# The config that the stored runs were trained with. Resuming rejects any other values.
OVERRIDES = BASE_OVERRIDES | {"model.max_depth": 10, "validate_every": 2, "evaluation.ods": False}
EMA_OVERRIDES = {
    "stage1.average_steps": 3,
    "stage2.average_steps": 3,
    "model.learned_upsampler": True,
}


def resume_run(workdir, overrides=None):
    root = extract_sample("dataset", workdir.with_name("data"))
    return run_cli(
        *build_train_arguments(workdir, OVERRIDES | {"data.root": root} | (overrides or {}))
    )


def read_checkpoint(step_directory):
    """Returns the stored tree, read by Orbax alone."""
    with ocp.PyTreeCheckpointer() as checkpointer:
        metadata = checkpointer.metadata(step_directory / "default").item_metadata.tree
        restore_args = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), metadata)
        return checkpointer.restore(step_directory / "default", restore_args=restore_args)


def assert_one_update_applied(stage_directory, released_step):
    """Checks that the next checkpoint has the released structure, and continues from its values."""
    before = read_checkpoint(stage_directory / str(released_step))
    after = read_checkpoint(stage_directory / str(released_step + 1))
    assert jax.tree.map(jax.typeof, after) == jax.tree.map(jax.typeof, before)
    assert after["step"] == released_step + 1
    assert (after["skipped"], after["streak"]) == (before["skipped"], 0)
    assert [state["count"] for state in after["optimiser"]] == [2, 2]
    for path, nu in flatten_dict(after["optimiser"][0]["nu"], sep="/").items():
        # Adam's second moment decays by at most b2 = 0.999 in one update.
        assert np.all(nu >= 0.998 * make_pattern(f"nu/{path}", nu.shape)), path
    max_updates = jax.tree.map(
        lambda new, old: np.abs(new - old).max(),
        after["variables"]["params"],
        before["variables"]["params"],
    )
    assert 0 < max(jax.tree.leaves(max_updates)) < 2e-3


def assert_pattern_weights(model_directory, stages):
    weights = {
        path: values
        for path, values in read_weights(model_directory).items()
        if path.startswith(stages)
    }
    assert {path.partition("/")[0] for path in weights} == set(stages)
    for path, values in weights.items():
        np.testing.assert_array_equal(values, make_pattern(path, values.shape), err_msg=path)


@pytest.mark.integration
def test_train_resumes_in_stage_one(tmp_path, capsys):
    workdir = extract_sample("run_1_stage1", tmp_path / "run")
    validation_path = workdir / "best/stage1/validation.json"
    released_validation = read_json(validation_path)
    released_validation["metrics"]["abs_rel"] = 0  # Only a differing measured_on can replace it.
    validation_path.write_text(json.dumps(released_validation))
    released_config = read_json(workdir / "history.jsonl")["config"]

    assert resume_run(workdir, {"evaluation.protocol": "paper"}) == 0
    assert "stage1: resuming from step 3" in capsys.readouterr().err
    assert_one_update_applied(workdir / "checkpoints/stage1", 3)
    assert read_json(validation_path) == released_validation
    assert_pattern_weights(validation_path.parent, ("stage1",))

    # Stage two started from step 0, so the current code wrote these files.
    [validation] = map(read_json, workdir.glob("best/stage2_on_*/validation.json"))
    assert get_key_paths(validation) >= get_key_paths(released_validation)
    assert validation["measured_on"].items() >= released_validation["measured_on"].items()
    assert get_key_paths(read_json(workdir / "config.json")) >= get_key_paths(released_config)
    [record] = map(read_json, workdir.glob("checkpoints/stage2_on_*/record.json"))
    other_run = extract_sample("run_1_stage2", tmp_path / "other_run")
    released_record = read_json(other_run / "checkpoints" / STAGE2_DIRECTORY / "record.json")
    assert record["format_version"] == released_record["format_version"]
    assert record["settings"].items() >= released_record["settings"].items()


@pytest.mark.integration
@pytest.mark.parametrize(
    ("name", "overrides"),
    [("run_1_stage2", {}), ("run_1_stage2_ema", EMA_OVERRIDES)],
    ids=["plain", "ema"],
)
def test_train_resumes_in_stage_two(tmp_path, capsys, name, overrides):
    workdir = extract_sample(name, tmp_path / "run")
    assert resume_run(workdir, overrides) == 0
    assert "stage2: resuming from step 1" in capsys.readouterr().err
    assert [path.name for path in workdir.glob("checkpoints/stage2*")] == [STAGE2_DIRECTORY]
    assert_one_update_applied(workdir / "checkpoints" / STAGE2_DIRECTORY, 1)
    assert_pattern_weights(workdir / "model", ("stage1",))


@pytest.mark.integration
def test_zero_steps_returns_stored_ema(tmp_path):
    """The config has no `average_steps`, so only record.json indicates the stored EMA."""
    workdir = extract_sample("run_1_stage2_ema", tmp_path / "run")
    overrides = {"stage1.steps": 0, "stage2.steps": 0, "model.learned_upsampler": True}
    assert resume_run(workdir, overrides) == 0
    assert_pattern_weights(workdir / "model", ("stage1", "refiner"))


def test_keys_missing_from_record_take_defaults(tmp_path, capsys):
    """Simulates fields that were added after the record was written."""
    workdir = extract_sample("run_1_stage1", tmp_path / "run")
    path = workdir / "checkpoints/stage1/record.json"
    record = read_json(path)
    settings = record["settings"]
    del settings["precision"], settings["network"]["design"], settings["depth format"]["per_image"]
    path.write_text(json.dumps(record))
    assert resume_run(workdir, {"precision": "float32"}) == 1
    differences = [line.strip() for line in capsys.readouterr().err.splitlines() if " was " in line]
    assert differences == ["precision was bfloat16, and is now float32"]


@pytest.mark.parametrize("is_released", [True, False], ids=["released run", "new run"])
def test_released_run_keeps_its_image_scale(tmp_path, monkeypatch, is_released):
    def exit_with_limit(setup, workdir):
        raise SystemExit(setup.max_image_pixels)

    monkeypatch.setattr(train, "_train_stage1", exit_with_limit)
    workdir = extract_sample("run_1_stage1", tmp_path / "run") if is_released else tmp_path / "run"
    with pytest.raises(SystemExit) as raised:
        resume_run(workdir)
    assert raised.value.code == (None if is_released else MAX_NATIVE_PIXELS)


def test_newer_checkpoint_version_is_rejected(tmp_path, capsys):
    workdir = extract_sample("run_1_stage1", tmp_path / "run")
    path = workdir / "checkpoints/stage1/record.json"
    path.write_text(json.dumps(read_json(path) | {"format_version": 2}))
    assert resume_run(workdir) == 1
    assert "newer modot-jax" in capsys.readouterr().err
