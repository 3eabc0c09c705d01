"""`modot score` reads the prediction formats of any model."""

import shutil

import numpy as np
import pytest
import scipy.io

from modot_jax.evaluation.prediction_files import ProbabilityReader
from tests.evaluation.helpers import LINE, run_score
from tests.factories import render_test_room, save_array

SAMPLE = render_test_room()


def test_integer_depth_is_scored_with_scale(tmp_path, capsys):
    save_array(tmp_path / "target/a.png", np.full((4, 6), 2000, np.uint16))
    save_array(tmp_path / "target/blank.png", np.zeros((4, 6), np.uint16))
    save_array(tmp_path / "predicted/a.png", np.full((4, 6), 2200, np.uint16))
    assert run_score(tmp_path, "depth", "--depth-scale", 1000) is None
    assert "no prediction for 1 of the 2 images: blank" in capsys.readouterr().err
    save_array(tmp_path / "predicted/blank.npy", np.ones((1, 1, 4, 6)))
    assert run_score(tmp_path, "depth") is None
    assert "--depth-scale" in capsys.readouterr().err

    scores = run_score(tmp_path, "depth", "--depth-scale", 1000)
    assert (scores["abs_rel"], scores["rmse"]) == pytest.approx((0.1, 0.2))
    assert (scores["images"], scores["images_without_depth"]) == (2, 1)
    assert scores["protocol"]["alignment"] == "none"


def test_disparity_is_scored_after_alignment(tmp_path):
    save_array(tmp_path / "target/a.npy", SAMPLE.depth)
    disparity = 7 / SAMPLE.depth
    save_array(tmp_path / "predicted/a.npy", disparity - disparity.min())
    assert run_score(tmp_path, "depth", "--invert", "--align", "disparity")["abs_rel"] < 1e-5


@pytest.mark.parametrize(
    ("task", "values", "message"),
    [
        ("depth", np.ones((48, 32)), "has shape (48, 32)"),
        ("depth", np.nan * SAMPLE.depth, "NaN"),
        ("depth", -SAMPLE.depth, "depth values <= 0"),
        ("boundaries", np.ones((32, 47)), "has shape (32, 47)"),
        ("boundaries", 255.0 * SAMPLE.boundary, "must be in 0..1"),
        ("boundaries", np.nan * SAMPLE.depth, "must be in 0..1"),
    ],
)
def test_invalid_prediction_is_rejected(tmp_path, capsys, task, values, message):
    save_array(tmp_path / "target/a.npy", SAMPLE.depth if task == "depth" else SAMPLE.boundary)
    save_array(tmp_path / "predicted/a.npy", values)
    assert run_score(tmp_path, task) is None
    assert message in capsys.readouterr().err


def test_shifted_line_matches_only_within_tolerance(tmp_path):
    save_array(tmp_path / "target/a.png", LINE)
    save_array(tmp_path / "predicted/a.png", np.roll(LINE, 1, 1))
    scores = run_score(tmp_path, "boundaries", "--no-nms")
    assert (scores["f_score"], scores["ods"], scores["ois"]) == (0, 1, 1)
    assert run_score(tmp_path, "boundaries", "--no-nms", "--max-distance", 0.001)["ods"] == 0


def test_boundary_encodings_give_equal_metrics(tmp_path, generator):
    pixel_values = (np.roll(LINE, 1, 1) * generator.integers(256, size=LINE.shape)).astype(np.uint8)
    for directory, label in {"ones": LINE.astype(np.uint8), "full": LINE}.items():
        save_array(tmp_path / directory / "a.png", label)
        save_array(tmp_path / directory / "empty.png", 0 * pixel_values)
    (tmp_path / "mat").mkdir()
    for name, label in (("a", LINE), ("empty", 0 * pixel_values)):
        annotations = np.array([{"Boundaries": label.astype(np.uint8)}], object)
        scipy.io.savemat(tmp_path / f"mat/{name}.mat", {"groundTruth": annotations})
    for name, values in (("a", pixel_values), ("empty", 0 * pixel_values)):
        save_array(tmp_path / f"predicted/{name}.PNG", values)
        save_array(tmp_path / f"floats/{name}.npy", values / np.float32(255))
        save_array(tmp_path / f"authors/{name}_ob.png", np.dstack([255 - values] * 3))
    runs = [run_score(tmp_path, "boundaries", target=target) for target in ("ones", "full", "mat")]
    runs.append(run_score(tmp_path, "boundaries", predictions="floats", target="full"))
    runs.append(
        run_score(
            tmp_path, "boundaries", "--invert", "--suffix=_ob", predictions="authors", target="full"
        )
    )
    assert (
        len({(run["ods"], run["ap"], run["f_score"]) for run in runs}) == 1 and runs[0]["ods"] > 0.3
    )


def test_duplicate_predictions_are_rejected(tmp_path, capsys):
    save_array(tmp_path / "target/a.npy", SAMPLE.depth)
    save_array(tmp_path / "predicted/a.npy", SAMPLE.depth)
    np.savez(tmp_path / "predicted/a.png.npz", depth=SAMPLE.depth)
    assert run_score(tmp_path, "depth") is None
    assert "2 prediction files match sample a" in capsys.readouterr().err


def test_bsds_demo_matches_matlab(real_data, tmp_path):
    directory = shutil.copytree(real_data / "bsds_bench5", tmp_path / "bsds")
    scores = run_score(
        directory,
        "boundaries",
        "--no-nms",
        "--thresholds",
        5,
        predictions="png",
        target="groundTruth",
    )
    actual = [scores[name] for name in ("ods", "ois", "ap")]
    assert actual == pytest.approx([0.704628, 0.708698, 0.307627], abs=0.002)


def test_npz_in_millimeters_is_scaled(tmp_path):
    save_array(tmp_path / "target/a.npy", SAMPLE.depth)
    (tmp_path / "predicted").mkdir()
    np.savez(tmp_path / "predicted/a.npz", depth=SAMPLE.depth * 1000, intrinsics=np.eye(3))
    assert run_score(tmp_path, "depth", "--prediction-scale", 1000)["abs_rel"] < 1e-6


@pytest.mark.parametrize(
    ("dtype", "peak_values", "expected"),
    [
        (np.uint8, (1, 255), (1 / 255, 1)),
        (np.uint8, (1, 1), (1, 1)),
        (np.uint16, (1, 0), (1, 0)),
        (np.uint16, (255, 65535), (255 / 65535, 1)),
    ],
)
def test_probability_range_is_inferred_from_all_files(tmp_path, dtype, peak_values, expected):
    paths = [
        save_array(tmp_path / f"{index}.png", LINE * dtype(value))
        for index, value in enumerate(peak_values)
    ]
    reader = ProbabilityReader(paths, inverted=False)
    assert [reader.read_probability(path).max() for path in paths] == pytest.approx(expected)


def test_8_bit_values_in_16_bit_files_are_rejected(tmp_path, capsys):
    save_array(tmp_path / "target/a.png", LINE)
    save_array(tmp_path / "predicted/a.png", LINE * np.uint16(255))
    assert run_score(tmp_path, "boundaries") is None
    assert "have a maximum of 255" in capsys.readouterr().err
