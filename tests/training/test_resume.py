"""A resumed run identifies its data by content. No test here compiles a training step."""

import dataclasses
import json

import jax
import numpy as np
import pytest

from modot_jax.config.schema import DataConfig
from modot_jax.data.fingerprint import compute_sample_hashes
from modot_jax.data.splits import open_split
from modot_jax.training import train
from modot_jax.training.checkpointing import Checkpointer
from modot_jax.training.resume import record_or_check_settings
from modot_jax.training.workdir import get_checkpoint_root
from modot_jax.weights.model_io import read_model, write_model
from tests.factories import create_random_model, run_cli, save_array, write_folder_dataset
from tests.formats import extract_sample
from tests.formats.test_stored_runs import OVERRIDES
from tests.training.processes import build_train_arguments

pytestmark = pytest.mark.xdist_group("runs")


@pytest.fixture
def root(tmp_path):
    return write_folder_dataset(tmp_path / "data")


@pytest.fixture
def setups(monkeypatch):
    """Makes each stage check its settings, save an empty step 1, and return random weights."""
    setups = []

    def fake_train_stage(setup, workdir, *, group, directory_name, **_):
        setups.append(setup)
        directory = get_checkpoint_root(setup.config, workdir) / directory_name
        with Checkpointer(directory) as checkpointer:
            record_or_check_settings(setup, group, checkpointer)
        (directory / "1").mkdir(exist_ok=True)
        return create_random_model().weights["stage1" if group == "stage1" else "refiner"]

    monkeypatch.setattr(train, "train_stage", fake_train_stage)
    monkeypatch.setattr(train, "_evaluate_test_set", lambda *_: None)
    return setups


def train_model(root, overrides=None):
    return run_cli(
        *build_train_arguments(root.with_name("run"), {"data.root": root} | (overrides or {}))
    )


def hash_samples(root, split):
    return frozenset(compute_sample_hashes(open_split(DataConfig(root=str(root)), split)))


def halve_depth(root):
    path = root / "depth/room0.npy"
    np.save(path, np.load(path) / 2)


@pytest.mark.parametrize(
    ("edit", "component"),
    [
        (halve_depth, "depth"),
        (lambda root: (root / "dataset.json").write_text('{"fov_degrees": 50}'), "metadata"),
        (
            lambda root: save_array(root / "unknown/room1.png", np.eye(32, 48, dtype=bool)),
            "unknown",
        ),
    ],
    ids=["depth", "camera", "mask"],
)
def test_resume_rejects_changed_data(root, setups, capsys, edit, component):
    assert train_model(root) == 0
    edit(root)
    assert train_model(root) == 1
    assert f"training data differs in content: {component}" in capsys.readouterr().err


def test_resume_accepts_renamed_files(root, setups):
    assert train_model(root) == 0
    for path in list(root.glob("*/room*")):
        path.rename(path.with_stem(f"new_{path.stem}"))
    assert train_model(root) == 0


def test_resume_rejects_replaced_source_weights(root, tmp_path, setups, capsys):
    model, overrides = create_random_model(), {"init_from": tmp_path / "source"}
    write_model(model, tmp_path / "source")
    assert train_model(root, overrides) == 0
    weights = jax.tree.map(lambda x: x / 2, model.weights)
    write_model(dataclasses.replace(model, weights=weights), tmp_path / "source")
    assert train_model(root, overrides) == 1
    assert "init_from weights was" in capsys.readouterr().err


@pytest.mark.parametrize(("fov_degrees", "expected_status"), [(60, 0), (30, 1)])
def test_refiner_only_run_requires_source_camera(
    root, tmp_path, setups, monkeypatch, capsys, fov_degrees, expected_status
):
    monkeypatch.setattr(train, "train_stage", lambda *_, **__: None)
    write_model(create_random_model(), tmp_path / "source")  # Its field of view is 60 degrees.
    overrides = {"init_from": tmp_path / "source", "data.fov_degrees": fov_degrees}
    assert train_model(root, overrides | {"stage1.steps": 0}) == expected_status
    assert ("normalized focal length" in capsys.readouterr().err) == bool(expected_status)


def test_released_checkpoint_gains_content_hashes(tmp_path, setups, capsys):
    workdir = extract_sample("run_1_stage1", tmp_path / "run")
    root = extract_sample("dataset", tmp_path / "data")
    assert train_model(root, OVERRIDES) == 0
    record = json.loads((workdir / "checkpoints/stage1/record.json").read_text())
    assert record["settings"]["training data"] == setups[0].train_fingerprint


def test_fine_tuning_excludes_source_samples_from_val(root, tmp_path, setups):
    source_hashes = hash_samples(
        write_folder_dataset(tmp_path / "source_data", 1, first_index=3), "all"
    )
    source = dataclasses.replace(create_random_model(), training_hashes=source_hashes)
    write_model(source, tmp_path / "source")
    assert train_model(root, {"init_from": tmp_path / "source", "data.val_count": 2}) == 0
    assert [ref.name for ref in setups[0].val_set.refs] == ["room2"]
    expected = source_hashes | hash_samples(write_folder_dataset(tmp_path / "first_two", 2), "all")
    assert read_model(tmp_path / "run/model").training_hashes == expected
