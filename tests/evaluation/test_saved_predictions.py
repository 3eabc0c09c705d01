"""`modot score` applies each file and option, or rejects it by name."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL.PngImagePlugin import PngInfo

from tests.factories import render_test_room, run_cli, save_array, write_folder_dataset
from tests.io.encoders import write_with_pillow

SAMPLE = render_test_room()
DATASET = "--config folder --config.data.root=data"


@pytest.fixture(autouse=True)
def dataset_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_folder_dataset(Path("data"), 1)


def get_scores(command):
    assert run_cli("score", *command.split(), "--json", "scores.json") == 0
    return json.loads(Path("scores.json").read_text())


@pytest.fixture
def get_error(capsys):
    def run_failing_command(command):
        assert run_cli("score", *command.split()) == 1
        return capsys.readouterr().err

    return run_failing_command


def write_depth_png(directory, scale, unit="metres"):
    """Writes a PNG with the text chunks that `modot predict --depth-png` writes."""
    text = PngInfo()
    for name, value in {"depth_scale": f"{scale:.1f}", "unit": unit, "kind": "planar"}.items():
        text.add_text(name, value)
    Path(directory).mkdir()
    values = np.rint(SAMPLE.depth * scale).astype(np.uint16)
    write_with_pillow(Path(directory, "room0.png"), values, pnginfo=text)


@pytest.mark.parametrize(
    "arguments",
    [
        "--predictions own --truth data",
        "--predictions own --truth data --depth-scale 1000",
        "--predictions data/depth --truth own",
    ],
)
def test_depth_png_uses_stored_scale(arguments):
    write_depth_png("own", 100)
    scores = get_scores(f"depth {arguments}")
    assert scores["abs_rel"] < 0.002 and scores["protocol"]["alignment"] == "none"


def test_relative_depth_png_is_aligned():
    write_depth_png("own", 1000, unit="relative")
    assert get_scores("depth --predictions own --truth data")["protocol"]["alignment"] == "median"


@pytest.mark.parametrize(
    ("option", "message"),
    [("--prediction-scale 1000", "100 units per metre, not 1000"), ("--invert", "Omit --invert")],
)
def test_option_that_contradicts_depth_png_is_rejected(get_error, option, message):
    write_depth_png("own", 100)
    assert message in get_error(f"depth --predictions own --truth data {option}")


def test_truth_scale_applies_to_floats():
    save_array(Path("mm/room0.npy"), 1000 * SAMPLE.depth)
    assert get_scores("depth --predictions data/depth --truth mm --truth-scale 1000")["rmse"] < 1e-6


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--predictions mm --truth data", "--prediction-scale 1000"),
        ("--predictions data/depth --truth mm", "--truth-scale 1000"),
        ("--predictions mm --truth mm --depth-scale 1000", "1000 applies to integer"),
        (f"--predictions mm {DATASET} --split all --truth-scale 1000", "applies to integer"),
    ],
)
def test_float_millimeters_without_a_scale_are_rejected(get_error, arguments, message):
    save_array(Path("mm/room0.npy"), 1000 * SAMPLE.depth)
    assert message in get_error(f"depth {arguments}")


@pytest.mark.parametrize("alignment", ["none", "median", "depth", "disparity"])
def test_wrong_depth_polarity_is_rejected(get_error, alignment):
    save_array(Path("disparity/room0.npy"), 1 / SAMPLE.depth)
    command = f"depth --truth data --align {alignment} --predictions"
    assert "pass --invert" in get_error(f"{command} disparity")
    assert "omit --invert" in get_error(f"{command} data/depth --invert")


@pytest.mark.parametrize("task", ["depth --align median", "boundaries --from-depth"])
def test_inverted_zero_disparity_is_rejected(get_error, task):
    save_array(Path("disparity/room0.npy"), 1 / SAMPLE.depth - (1 / SAMPLE.depth).min())
    error = get_error(f"{task} --predictions disparity --truth data --invert")
    assert "disparity of 0" in error and "--align disparity" in error


def test_wrong_boundary_polarity_is_rejected(get_error):
    save_array(Path("inverted/room0.png"), ~SAMPLE.boundary)
    assert "dark lines" in get_error("boundaries --predictions data/boundaries --truth inverted")
    command = "boundaries --truth data --predictions"
    assert "pass --invert" in get_error(f"{command} inverted")
    assert "Omit --invert" in get_error(f"{command} data/boundaries --invert")


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("masks/room0.jpg", "masks/room0.jpg"),
        ("masks/room0_mask.png", "masks/room0.png or .npy is missing"),
        ("mask/room0.png", "mask/ is not read"),
    ],
)
def test_unmatched_masks_are_rejected(get_error, path, message):
    save_array(Path("data", path), np.full((32, 48), 255, np.uint8))
    assert message in get_error("depth --predictions data/depth --truth data")


def test_dataset_json_applies_to_root_named_test():
    write_folder_dataset(Path("test"), 1)
    Path("test/dataset.json").write_text('{"depth_scale": "up_to_scale"}')
    scores = get_scores("depth --predictions data/depth --truth test")
    assert scores["protocol"]["alignment"] == "median"


@pytest.mark.parametrize(
    "truth", ["--truth data", *(f"{DATASET} --split {x}" for x in ("all", "train", "val", "test"))]
)
def test_list_selects_the_scored_samples(get_error, truth):
    write_folder_dataset(Path("data"), 4)
    save_array(Path("predicted/room0.npy"), SAMPLE.depth)
    command = f"depth --predictions predicted {truth} --list list.txt"
    Path("list.txt").write_text("room0\n")
    assert get_scores(command)["images"] == 1
    Path("list.txt").write_text("room0\nroom0\n")
    assert "more than once: room0" in get_error(command)


@pytest.mark.parametrize(
    "option", ["--split=train", "--config.data.root=data", "--config.evaluation.flip=false"]
)
def test_option_without_effect_is_rejected(get_error, option):
    error = get_error(f"depth --predictions data/depth --truth data {option}")
    assert option.partition("=")[0] in error and "has no effect" in error


def test_unsupported_prediction_format_is_reported(get_error):
    save_array(Path("predicted/room0.jpg"), SAMPLE.image)
    assert "unsupported format: room0.jpg" in get_error(
        "depth --predictions predicted --truth data"
    )


def test_input_image_is_not_scored_as_prediction():
    save_array(Path("predicted/room0.tif"), SAMPLE.image)
    np.savez("predicted/room0.tif.npz", depth=SAMPLE.depth)
    assert get_scores("depth --predictions predicted --truth data")["rmse"] == 0


def test_depth_range_requires_scale_of_integer_truth(get_error):
    save_array(Path("mm/room0.png"), np.rint(1000 * SAMPLE.depth).astype(np.uint16))
    command = "depth --predictions data/depth --truth mm --align median --depth-range 0.001,4"
    assert "--depth-scale 1000" in get_error(command)
    assert get_scores(f"{command} --depth-scale 1000")["abs_rel"] < 0.001


@pytest.mark.parametrize(
    ("task", "metric", "expected"), [("depth", "abs_rel", 0), ("boundaries", "f_score", 1)]
)
def test_dataset_files_apply_to_truth_subdirectory(capsys, task, metric, expected):
    valid_mask = np.broadcast_to(np.arange(48) < 24, SAMPLE.depth.shape)
    target = SAMPLE.depth if task == "depth" else SAMPLE.boundary
    predicted = np.where(valid_mask, target, 9 if task == "depth" else 0).astype(np.float32)
    save_array(Path(f"scenes/test/{task}/house/kitchen/a.npy"), target)
    save_array(Path("scenes/test/masks/house/kitchen/a.png"), valid_mask)
    save_array(Path("predicted/a.npy"), predicted)
    Path("scenes/dataset.json").write_text('{"depth_kind": "ray"}')
    scores = get_scores(f"{task} --predictions predicted --truth scenes/test/{task}/house/kitchen")
    assert (scores[metric], scores["protocol"]["depth_kind"]) == (expected, "ray")
    log = capsys.readouterr().err
    assert "scenes/test/masks" in log and "scenes/dataset.json" in log


def test_unrelated_ancestor_named_depth_is_ignored():
    save_array(Path("projects/depth/target/room0.npy"), SAMPLE.depth)
    save_array(Path("projects/mask/room0.png"), SAMPLE.boundary)
    assert get_scores("depth --predictions data/depth --truth projects/depth/target")["rmse"] == 0
