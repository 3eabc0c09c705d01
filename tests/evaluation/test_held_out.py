"""A model's training samples are never scored as held out."""

import dataclasses
import json

import pytest

from modot_jax.config.schema import DataConfig
from modot_jax.data.fingerprint import compute_sample_hashes
from modot_jax.data.splits import open_split
from modot_jax.evaluation.evaluate import select_scored_samples
from modot_jax.weights.model_io import write_model
from tests.factories import create_random_model, run_cli, write_folder_dataset


@pytest.fixture
def training_hashes(tmp_path):
    """The hashes of rooms 0 to 2."""
    root = write_folder_dataset(tmp_path / "source", 3)
    return frozenset(compute_sample_hashes(open_split(DataConfig(root=str(root)), "all")))


@pytest.fixture
def root(tmp_path):
    """A dataset whose test split has the training sample room2, renamed, and two others."""
    write_folder_dataset(tmp_path / "data/train", 2)
    for path in list(
        write_folder_dataset(tmp_path / "data/test", 3, first_index=2).glob("*/room2.*")
    ):
        path.rename(path.with_stem("renamed"))
    return tmp_path / "data"


@pytest.mark.parametrize("layout", ["folder", "packed"])
def test_renamed_training_sample_is_excluded(root, tmp_path, training_hashes, layout):
    if layout == "packed":
        assert run_cli("data", "pack", root, "--output", tmp_path / "packed") == 0
        root = tmp_path / "packed"
    dataset = open_split(DataConfig(layout=layout, root=str(root)), "test")
    selection = select_scored_samples(dataset, training_hashes)
    assert [ref.name for ref in selection.dataset.refs] == ["room3", "room4"]
    assert selection[1:] == (1, 0)


def test_split_of_only_training_samples_is_renamed(tmp_path, training_hashes):
    dataset = open_split(DataConfig(root=str(tmp_path / "source")), "test")
    selection = select_scored_samples(dataset, training_hashes)
    assert (selection.dataset.split, selection.included_count) == ("train", 1)


@pytest.mark.xdist_group("runs")
@pytest.mark.parametrize(
    ("split", "image_count", "key", "training_count", "message"),
    [
        ("test", 2, "training_samples_excluded", 1, "1 more were excluded"),
        ("train", 2, "training_samples_included", 2, "not held out"),
        ("all", 5, "training_samples_included", 3, "not held out"),
    ],
)
def test_evaluate_reports_training_samples(
    root, tmp_path, capsys, training_hashes, split, image_count, key, training_count, message
):
    model = dataclasses.replace(create_random_model(refiner=False), training_hashes=training_hashes)
    write_model(model, tmp_path / "model")
    config = ["--config=folder", f"--config.data.root={root}", "--config.evaluation.ods=false"]
    outputs = ["--json", tmp_path / "scores.json", "--report", tmp_path / "report"]
    assert run_cli("evaluate", tmp_path / "model", *config, "--split", split, *outputs) == 0
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert (scores["images"], scores[key]) == (image_count, training_count)
    assert message in " ".join(capsys.readouterr().out.split())
    assert run_cli("report", tmp_path / "report", "--output", tmp_path / "copy") == 0
    assert message in (tmp_path / "copy/table.md").read_text()
