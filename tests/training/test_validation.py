"""How `Validator` selects the best model, and when it evaluates the stored one again."""

import dataclasses
import json

import jax
import numpy as np
import pytest

from modot_jax.config.schema import Config, DataConfig, EvaluationConfig
from modot_jax.data.splits import open_split
from modot_jax.errors import InputError
from modot_jax.io.safe_write import write_json
from modot_jax.training.validation import Validator
from modot_jax.weights.model_io import read_model
from tests.factories import assert_same_weights, create_random_model, write_folder_dataset

pytestmark = pytest.mark.xdist_group("runs")


@pytest.mark.parametrize(
    ("edit", "is_evaluated_again"),
    [
        (lambda measured_on: None, False),
        (
            lambda measured_on: measured_on.pop("alignment"),
            False,
        ),  # Simulates a record from an older release.
        (lambda measured_on: measured_on.update(alignment="median"), True),
        (lambda measured_on: measured_on.update(frames="other"), True),
    ],
    ids=["unchanged", "new key", "other alignment", "other samples"],
)
def test_best_model_is_evaluated_again_if_measured_on_differs(tmp_path, edit, is_evaluated_again):
    dataset = open_split(DataConfig(root=str(write_folder_dataset(tmp_path / "data"))), "test")
    model, path = create_random_model(refiner=False), tmp_path / "best/validation.json"
    validator = Validator(
        Config(), dataset, lambda _: model, path.parent, 2, tmp_path / "progress.json"
    )
    validator.validate_step(1, {})

    record = json.loads(path.read_text())
    abs_rel = record["metrics"]["abs_rel"]
    record["metrics"]["abs_rel"] /= 2
    edit(record["measured_on"])
    write_json(path, record)
    validator.validate_step(2, {})
    record = json.loads(path.read_text())
    assert record["step"] == 1
    assert record["metrics"]["abs_rel"] == (abs_rel if is_evaluated_again else abs_rel / 2)


@pytest.mark.parametrize(
    "change", [pytest.param("precision", marks=pytest.mark.integration), "deleted record"]
)
def test_best_model_is_replaced_only_on_improvement(tmp_path, change):
    dataset = open_split(DataConfig(root=str(write_folder_dataset(tmp_path / "data"))), "test")
    first = create_random_model(refiner=False)
    second = dataclasses.replace(first, weights=jax.tree.map(lambda x: x / 2, first.weights))

    def validate_model(model, name, step, precision="float32"):
        config = Config(evaluation=EvaluationConfig(precision=precision))
        validator = Validator(
            config, dataset, lambda _: model, tmp_path / name, 2, tmp_path / "progress.json"
        )
        return validator.validate_step(step, {})["abs_rel"]

    abs_rels = {
        "first": validate_model(first, "first", 1),
        "second": validate_model(second, "second", 1),
    }
    better = first if abs_rels["first"] < abs_rels["second"] else second
    for name, other in (("first", second), ("second", first)):
        if change == "deleted record":
            (tmp_path / name / "validation.json").unlink()
        validate_model(other, name, 2, "bfloat16" if change == "precision" else "float32")
        assert_same_weights(read_model(tmp_path / name).weights, better.weights)


def test_best_model_is_evaluated_again_after_depth_changes(tmp_path):
    dataset = open_split(DataConfig(root=str(write_folder_dataset(tmp_path / "data"))), "test")
    model, path = create_random_model(refiner=False), tmp_path / "best/validation.json"
    validator = Validator(
        Config(), dataset, lambda _: model, path.parent, 2, tmp_path / "progress.json"
    )
    validator.validate_step(1, {})
    depth_path = dataset.refs[0].get_path("depth")
    np.save(depth_path, np.load(depth_path) / 10)
    assert validator.validate_step(2, {}) == json.loads(path.read_text())["metrics"]


def test_validation_rejects_record_without_measured_on(tmp_path):
    dataset = open_split(DataConfig(root=str(write_folder_dataset(tmp_path / "data"))), "test")
    model, path = create_random_model(refiner=False), tmp_path / "validation.json"
    path.write_text(json.dumps({"step": 1, "metrics": {"abs_rel": 0.1}}))
    validator = Validator(
        Config(), dataset, lambda _: model, tmp_path, 2, tmp_path / "progress.json"
    )
    with pytest.raises(InputError, match="must have the objects metrics and measured_on"):
        validator.validate_step(2, {})
