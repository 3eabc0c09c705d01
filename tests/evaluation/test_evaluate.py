"""`modot evaluate`, and its agreement with `modot predict` and `modot score`."""

import dataclasses
import json
import os
import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import pytest
from PIL import ExifTags, Image

import modot_jax
from modot_jax.config.schema import EvaluationConfig
from modot_jax.errors import InputError
from modot_jax.evaluation.evaluate import check_target_unit, evaluate_model
from modot_jax.geometry import DepthFormat
from modot_jax.inference import preprocessing
from modot_jax.inference.predictor import Predictor
from modot_jax.models.config import ARCHITECTURES
from modot_jax.paper_datasets import PAPER_DATASETS
from modot_jax.weights.model_io import ModelMetadata, TrainedHeads, TrainingImages, write_model
from tests.data.helpers import write_ob_future_scenes
from tests.evaluation.helpers import create_constant_sample, create_dataset, run_score
from tests.factories import (
    IMAGE_SIZE,
    create_random_model,
    render_test_room,
    run_cli,
    save_array,
    write_folder_dataset,
)

LARGE_SAMPLE = render_test_room(0, (64, 96))  # Twice the model's training size.


def write_dataset(root, exif=b""):
    save_array(root / "test/depth/a.npy", LARGE_SAMPLE.depth)
    (root / "test/images").mkdir()
    Image.fromarray(LARGE_SAMPLE.image).save(root / "test/images/a.png", exif=exif)
    return root / "test/images/a.png"


def run_evaluate(model_directory, root, *flags):
    return run_cli(
        "evaluate", model_directory, "--config=folder", f"--config.data.root={root}", *flags
    )


@pytest.fixture(scope="module")
def evaluation_run(ray_model, tmp_path_factory):
    """The output directory, the arguments and the scores of one `modot evaluate` run."""
    directory = tmp_path_factory.mktemp("evaluation_run")
    root = write_folder_dataset(directory / "data/test", 3)
    (root.parent / "dataset.json").write_text('{"fov_degrees": 65}')
    save_array(root / "unknown/room1.png", np.eye(32, 48, dtype=bool))
    arguments = ["evaluate", ray_model, "--config=folder", f"--config.data.root={root.parent}"]
    arguments += ["--threshold", 0.5, "--protocol", "paper"]
    outputs = [
        "--json",
        directory / "expected_scores.json",
        "--save",
        directory,
        "--report",
        directory / "report",
    ]
    assert run_cli(*arguments, *outputs) == 0
    return directory, arguments, json.loads((directory / "expected_scores.json").read_text())


def test_metrics_are_means_over_labeled_images():
    model = create_random_model()
    samples = (
        render_test_room(0),
        render_test_room(1),
        dataclasses.replace(render_test_room(2), depth=0 * render_test_room(2).depth),
    )
    result = evaluate_model(model, create_dataset(*samples), EvaluationConfig())
    assert (result.image_count, result.missing_depth_count) == (3, 1)
    predictor, options = Predictor(model), {"flip": True, "sharpen": False}
    for stage, refine in (("stage1", False), ("refiner", True)):
        errors = [
            np.abs(
                predictor(sample.image, refine=refine, **options).depth / sample.depth - 1
            ).mean()
            for sample in samples[:2]
        ]
        assert result.as_json()[stage]["abs_rel"] == pytest.approx(np.mean(errors), rel=1e-5)


@pytest.mark.integration
def test_depth_only_model_is_scored_on_depth_edges():
    result = evaluate_model(
        create_random_model(boundary=False, refiner=False),
        create_dataset(render_test_room()),
        EvaluationConfig(),
    )
    assert "f_score" in result.rows["canny_on_depth"].metrics
    assert "f_score" not in result.rows["stage1"].metrics


@pytest.mark.parametrize("stage", ["stage1", "refiner"])
def test_saved_predictions_reproduce_metrics(evaluation_run, stage):
    directory, _, expected_scores = evaluation_run
    scores = run_score(directory, "depth", predictions=stage, target="data/test/depth")
    scores |= run_score(
        directory, "boundaries", "--threshold", 0.5, predictions=stage, target="data/test"
    )
    expected = {
        name: value for name, value in expected_scores[stage].items() if "model_units" not in name
    }
    assert {"abs_rel", "boundary_f1", "ods"} <= expected.keys()
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-5)


@pytest.mark.integration
def test_metrics_are_independent_of_batching(evaluation_run, tmp_path):
    _, arguments, expected_scores = evaluation_run
    command = [sys.executable, "-c", "import sys, modot_jax.cli as c; sys.exit(c.main())"]
    command += map(str, [*arguments, "--batch-size", 4, "--json", tmp_path / "a.json"])
    subprocess.run(command, check=True, env=os.environ | {"JAX_NUM_CPU_DEVICES": "2"})
    refiner = json.loads((tmp_path / "a.json").read_text())["refiner"]
    assert refiner == pytest.approx(expected_scores["refiner"], rel=1e-5, abs=1e-5)


def test_report_records_flip_setting(evaluation_run, tmp_path, capsys):
    directory, arguments, expected_scores = evaluation_run
    assert (
        run_cli(*arguments, "--no-flip", "--json", tmp_path / "a.json", "--report", tmp_path / "b")
        == 0
    )
    assert "without flip averaging" in " ".join(capsys.readouterr().out.split())
    unflipped = json.loads((tmp_path / "a.json").read_text())
    assert (expected_scores["protocol"]["flip"], unflipped["protocol"]["flip"]) == (True, False)
    assert unflipped["refiner"]["abs_rel"] != expected_scores["refiner"]["abs_rel"]

    assert (
        run_cli("report", directory / "report", tmp_path / "b", "--output", tmp_path / "both") == 0
    )
    page = (tmp_path / "both/report.html").read_text(encoding="utf-8")
    assert "These runs differ in flip" in page and page.count('scope="col"') == 4


def test_predict_with_paper_protocol_reproduces_metrics(evaluation_run, ray_model, tmp_path):
    directory, _, expected_scores = evaluation_run
    image_directory = directory / "data/test/images"
    assert (
        run_cli(
            "predict",
            ray_model,
            image_directory,
            "--protocol",
            "paper",
            "--output",
            tmp_path / "out",
        )
        == 0
    )
    scores = run_score(
        tmp_path, "depth", "--fov", 65, predictions="out", target=directory / "data/test/depth"
    )
    assert scores["rmse"] == pytest.approx(expected_scores["refiner"]["rmse"], abs=1e-5)


def test_ob_future_is_unaligned_in_evaluate_and_score(tmp_path):
    write_model(create_random_model(PAPER_DATASETS["ob_future"].depth), tmp_path / "model")
    write_ob_future_scenes(tmp_path, "00001")
    (tmp_path / "list.txt").write_text("00001")
    data = [
        "--config=ob_future",
        f"--config.data.root={tmp_path}",
        f"--config.data.test_list={tmp_path}/list.txt",
    ]
    assert (
        run_cli(
            "evaluate", tmp_path / "model", *data, "--save", tmp_path, "--json", tmp_path / "a.json"
        )
        == 0
    )
    assert (
        run_cli(
            "score",
            "depth",
            "--predictions",
            tmp_path / "refiner",
            *data,
            "--json",
            tmp_path / "b.json",
        )
        == 0
    )
    expected_scores, saved = (
        json.loads((tmp_path / name).read_text()) for name in ("a.json", "b.json")
    )
    assert (
        expected_scores["protocol"]["alignment"] == "none"
        and saved["rmse"] == expected_scores["refiner"]["rmse"]
    )


@pytest.mark.parametrize("camera_source", ["default", "given", "exif"])
def test_entry_points_give_same_depth(tmp_path, camera_source):
    model_directory, root = tmp_path / "model", tmp_path / "data"
    write_model(create_random_model(), model_directory)
    exif = Image.Exif()
    if camera_source == "exif":
        exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.FocalLengthIn35mmFilm] = 72
    image_path = write_dataset(root, exif.tobytes())
    fov = 40 if camera_source == "given" else None

    predictor = modot_jax.load(model_directory)
    expected = predictor(image_path, fov_degrees=fov)
    unsharpened = predictor(image_path, fov_degrees=fov, sharpen=False)
    assert not np.allclose(expected.depth, unsharpened.depth, rtol=1e-3)
    assert (expected.network_size, expected.camera_source) == (IMAGE_SIZE, camera_source)
    flags = ["--output", tmp_path / "predicted", *([f"--fov={fov}"] if fov else [])]
    assert run_cli("predict", model_directory, image_path, *flags) == 0
    flags = [f"--config.data.fov_degrees={fov}", "--save", tmp_path, "--json", tmp_path / "a.json"]
    assert run_evaluate(model_directory, root, *flags) == 0

    for path in ("predicted/a.png.npz", "refiner/a.npz"):
        actual = np.load(tmp_path / path)
        np.testing.assert_allclose(actual["depth"], expected.depth, rtol=1e-5)
        np.testing.assert_allclose(actual["boundary"], expected.boundary, rtol=1e-5)
        assert actual["fov_correction"] == expected.fov_correction
    abs_rel = json.loads((tmp_path / "a.json").read_text())["refiner"]["abs_rel"]
    assert abs_rel == pytest.approx(
        np.abs(expected.depth / LARGE_SAMPLE.depth - 1).mean(), rel=1e-5
    )


@pytest.mark.parametrize("flag", ["--resolution=native", "--protocol=paper"])
def test_evaluate_enforces_native_size_limit(tmp_path, monkeypatch, capsys, flag):
    monkeypatch.setattr(preprocessing, "_MAX_EXPLICIT_NATIVE_PIXELS", LARGE_SAMPLE.depth.size - 1)
    write_model(create_random_model(), tmp_path / "model")
    write_dataset(tmp_path / "data")
    assert run_evaluate(tmp_path / "model", tmp_path / "data", flag) == 1
    assert "a: 64 x 96 is too large" in capsys.readouterr().err
    assert run_evaluate(tmp_path / "model", tmp_path / "data") == 0


def test_evaluate_rejects_float_millimeters(tmp_path, capsys):
    write_model(create_random_model(), tmp_path / "model")
    write_dataset(tmp_path / "data")
    save_array(tmp_path / "data/test/depth/a.npy", 1000 * LARGE_SAMPLE.depth)
    assert run_evaluate(tmp_path / "model", tmp_path / "data") == 1
    assert "so the units differ" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("median", "max_depth", "settings", "is_rejected"),
    [
        pytest.param(2500, 305, {}, True, id="millimeters_read_as_meters"),
        pytest.param(0.0025, 10, {}, True, id="meters_read_as_millimeters"),
        pytest.param(120, 10, {}, False, id="indoor_model_outdoors"),
        pytest.param(400, 1000, {}, False, id="aerial"),
        pytest.param(0.03, 10, {}, False, id="close_range"),
        pytest.param(0, 10, {}, False, id="no_valid_depth"),
        pytest.param(2500, 10, {"factor": 1}, False, id="explicit_factor"),
        pytest.param(2500, 10, {"alignment": "median"}, False, id="aligned"),
    ],
)
def test_unit_check_rejects_only_unit_errors(median, max_depth, settings, is_rejected):
    metadata = ModelMetadata(
        ARCHITECTURES["nano"],
        DepthFormat(1.0, "planar", 0.001, max_depth),
        TrainedHeads(True, True),
        TrainingImages(*IMAGE_SIZE, 60.0),
    )
    dataset = create_dataset(create_constant_sample(median))
    with pytest.raises(InputError, match="units differ") if is_rejected else nullcontext():
        check_target_unit(dataset, EvaluationConfig(**settings), metadata)


def test_save_removes_only_stale_refiner_outputs(tmp_path, capsys):
    root = write_folder_dataset(tmp_path / "data/test", 2, boundaries=False).parent
    write_model(create_random_model(), tmp_path / "two_stages")
    write_model(create_random_model(refiner=False), tmp_path / "one_stage")
    assert run_evaluate(tmp_path / "two_stages", root, "--save", tmp_path) == 0
    (tmp_path / "refiner/room1.npz").write_text("edited")
    assert run_evaluate(tmp_path / "one_stage", root, "--save", tmp_path) == 0
    assert [path.name for path in tmp_path.glob("refiner/*.npz")] == ["room1.npz"]
    assert "The model has no refiner" in capsys.readouterr().err
