"""Regression tests for faults of release af5261c that no other test reproduces directly."""

import dataclasses
import json
import re
from pathlib import Path

import numpy as np
import pytest

from modot_jax.config.schema import Config, DataConfig
from modot_jax.data.fingerprint import compute_sample_hashes
from modot_jax.data.splits import open_split
from modot_jax.errors import InputError
from modot_jax.evaluation.evaluate import select_scored_samples
from modot_jax.geometry import DepthFormat
from modot_jax.inference.predictor import Prediction
from modot_jax.inference.writers import write_depth_png
from modot_jax.io.arrays import ARRAY_SUFFIXES
from modot_jax.io.depth import read_depth
from modot_jax.io.masks import read_mask
from modot_jax.training.workdir import lock_workdir
from tests.evaluation.helpers import run_score, score_prediction
from tests.factories import render_test_room, run_cli, save_array, write_folder_dataset
from tests.io import test_scene_formats as scene_formats

SAMPLE = render_test_room()
README_PATH = Path(__file__).parents[1] / "README.md"


def test_inverted_affine_depth_scores_no_better_than_constant():
    disparity = 1 / SAMPLE.depth
    inverted_depth = 1 / (disparity.max() + disparity.min() - disparity)
    depth_format = DepthFormat(None, "planar", 0.01, 30, "scale_and_shift")
    actual, expected = (
        score_prediction(SAMPLE, depth, depth_format, ordinal_error=True).metrics
        for depth in (inverted_depth, np.ones_like(SAMPLE.depth))
    )
    for name, minimum in (("abs_rel", 0.1), ("ordinal_error", 50)):
        assert actual[name] >= expected[name] - 1e-5 > minimum, name


def test_training_samples_are_excluded_after_samples_are_added(tmp_path):
    config = DataConfig(root=str(write_folder_dataset(tmp_path, 3, first_index=20)))
    training_hashes = frozenset(compute_sample_hashes(open_split(config, "train")))
    write_folder_dataset(tmp_path, 17)  # They sort first, so the test split gains room21.
    selection = select_scored_samples(open_split(config, "test"), training_hashes)
    assert [ref.name for ref in selection.dataset.refs] == ["room22"]
    assert selection.excluded_count == 1


def test_training_samples_are_not_held_out_without_test_list(tmp_path):
    root = str(write_folder_dataset(tmp_path / "data", 3))
    (list_path := tmp_path / "test.txt").write_text("room0\n")
    train_set = open_split(DataConfig(root=root, test_list=str(list_path)), "train")
    selection = select_scored_samples(
        open_split(DataConfig(root=root), "test"), frozenset(compute_sample_hashes(train_set))
    )
    assert (selection.dataset.split, selection.included_count) == ("train", 1)


def test_json_does_not_replace_its_input(tmp_path, capsys):
    root, contents = write_folder_dataset(tmp_path, 1), '{"fov_degrees": 63}'
    (path := root / "dataset.json").write_text(contents)
    arguments = ["--predictions", root / "depth", "--truth", root, "--json", path]
    assert run_cli("score", "depth", *arguments) == 1
    assert path.read_text() == contents and "dataset.json" in capsys.readouterr().err


def test_foreign_history_does_not_mark_work_directory(tmp_path):
    contents = '{"epoch": 1}\n'
    paths = [tmp_path / name for name in ("history.jsonl", "config.json", "metrics.json")]
    for path in paths:
        path.write_text(contents)
    with pytest.raises(InputError, match="not a work directory"), lock_workdir(Config(), tmp_path):
        pass
    assert {path.read_text() for path in paths} == {contents}


def test_sweep_leaves_foreign_inputs_file_unchanged(tmp_path, monkeypatch, capsys):
    def write_fake_results(config, workdir):
        (workdir / "config.json").write_text(json.dumps(dataclasses.asdict(config)))
        (workdir / "metrics.json").write_text('{"stage1": {}, "protocol": {"alignment": "none"}}')

    monkeypatch.setattr("modot_jax.training.sweep.train", write_fake_results)
    monkeypatch.setattr("modot_jax.training.sweep.clear_compiled_steps", lambda: None)
    (tmp_path / "sweep.toml").write_text('config = "demo"\n[variants]\nplain = {}\n')
    path, contents = tmp_path / "runs/plain/seed0/inputs.json", '{"author": "the user"}'
    path.parent.mkdir(parents=True)
    path.write_text(contents)
    assert run_cli("sweep", tmp_path / "sweep.toml", "--seeds=0", "--workdir", tmp_path / "runs")
    assert path.read_text() == contents
    assert f"Cannot replace {path}" in capsys.readouterr().err


def test_score_reads_written_depth_png_without_scale_option(tmp_path):
    size = SAMPLE.depth.shape
    prediction = Prediction(SAMPLE.depth, None, "metres", "planar", SAMPLE.camera, "given", size)
    write_depth_png(tmp_path / "predicted/a.png.png", prediction)
    save_array(tmp_path / "target/a.npy", SAMPLE.depth)
    scores = run_score(tmp_path, "depth")
    assert scores["rmse"] < 1e-3 and scores["protocol"]["alignment"] == "none"


def test_readme_states_oldest_gpu_and_installs_cuda13():
    text = " ".join(README_PATH.read_text(encoding="utf-8").split())
    assert re.search(r"oldest supported GPU .{0,40}compute capability \d", text)
    assert set(re.findall(r'pip install "\.\[(cuda\d+)\]"', text)) == {"cuda13"}


def test_every_array_suffix_has_depth_and_mask_test(tmp_path):
    depth_path = save_array(tmp_path / "depth.bmp", np.uint8([[0, 50, 100]]))
    assert read_depth(depth_path, 25).tolist() == [[0, 2, 4]]
    mask_path = save_array(tmp_path / "mask.tiff", SAMPLE.boundary * np.uint8(255))
    np.testing.assert_array_equal(read_mask(mask_path), SAMPLE.boundary)
    for names in (
        [depth_path, *scene_formats.INTEGER_DEPTH_WRITERS, *scene_formats.FLOAT_DEPTH_WRITERS],
        [mask_path, *scene_formats.MASK_WRITERS],
    ):
        assert {Path(name).suffix.lower() for name in names} == ARRAY_SUFFIXES
