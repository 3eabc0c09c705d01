"""Released models, packed datasets and reports can be read, and are written with the same keys."""

import json

import numpy as np
import pytest
from flax.traverse_util import flatten_dict

import modot_jax
from modot_jax.config.schema import DataConfig
from modot_jax.data.dataset import Sample
from modot_jax.data.splits import compute_size_fingerprint, open_split
from modot_jax.geometry import Camera, DepthFormat
from modot_jax.reports.result import deserialize_result, serialize_result
from modot_jax.weights.model_io import TrainingImages, read_model, write_model
from tests.factories import run_cli
from tests.formats import extract_sample, get_key_paths, make_pattern, read_json, read_weights


def open_packed_split(root, split):
    return open_split(DataConfig(layout="packed", root=str(root)), split)


@pytest.mark.parametrize(
    ("name", "depth_format", "training_images"),
    [
        ("model_2", (None, "planar", 0.001, 10, "scale_and_shift"), (32, 48, None, True)),
        ("model_2_upsampler", (3.05, "ray", 0.06, 100, "nothing"), (32, 48, 60, False)),
    ],
)
def test_model_is_read_and_rewritten_unchanged(tmp_path, name, depth_format, training_images):
    released, rewritten = extract_sample(name, tmp_path / "released"), tmp_path / "rewritten"
    model = read_model(released)
    assert model.metadata.depth == DepthFormat(*depth_format)
    assert model.metadata.training_images == TrainingImages(*training_images)

    write_model(model, rewritten)
    assert read_json(rewritten / "model.json") == read_json(released / "model.json")
    np.testing.assert_equal(read_weights(rewritten), read_weights(released))


@pytest.mark.parametrize("name", ["model_2", "model_2_upsampler"])
def test_load_returns_every_stored_weight(tmp_path, name):
    weights = flatten_dict(modot_jax.load(extract_sample(name, tmp_path)).weights, sep="/")
    assert weights.keys() == read_weights(tmp_path).keys()
    for path, values in weights.items():
        np.testing.assert_array_equal(values, make_pattern(path, values.shape), err_msg=path)


@pytest.mark.parametrize("is_repacked", [False, True], ids=["released", "repacked"])
def test_packed_dataset_has_every_array(tmp_path, is_repacked):
    root = released = extract_sample("packed_2", tmp_path / "released")
    if is_repacked:
        root = tmp_path / "repacked"
        assert run_cli("data", "pack", released, "--layout=packed", "--output", root) == 0
        assert read_json(root / "features.json") == read_json(released / "features.json")
        actual, expected = (read_json(directory / "modot.json") for directory in (root, released))
        for split in (*actual["splits"].values(), *expected["splits"].values()):
            del split["digest"]  # It covers the PNG bytes, which depend on the zlib version.
        for split in actual["splits"].values():
            assert len(split.pop("sample_hashes")) == 1
        assert actual == expected

    train, test = open_packed_split(root, "train"), open_packed_split(root, "test")
    image = np.arange(72, dtype=np.uint8).reshape(4, 6, 3)
    ids = np.arange(24).reshape(4, 6)
    expected_sample = Sample(
        "b",
        image,
        make_pattern("b", (4, 6)),
        boundary=np.eye(4, 6, dtype=bool),
        boundary_valid_mask=np.eye(4, 6, 1) == 0,
        normals=make_pattern("normals", (4, 6, 3)),
        instances=ids,
        semantics=ids + 1,
        planes=ids + 2,
        plane_normals=make_pattern("plane_normals", (2, 3)),
        camera=Camera(5, 6, 2.5, 1.5, (0.1, 0.2, 0.3, 0.4)),
    )
    assert (len(train), len(test)) == (1, 1)
    np.testing.assert_equal(vars(test[0]), vars(expected_sample))
    np.testing.assert_equal(vars(train[0]), vars(Sample("a", image, make_pattern("a", (4, 6)))))


def test_packed_dataset_has_released_metadata_and_fingerprint(tmp_path):
    extract_sample("packed_2", tmp_path)
    train, test = open_packed_split(tmp_path, "train"), open_packed_split(tmp_path, "test")
    assert (test.scale, test.depth_kind, test.layout) == ("one_unit", "ray", "hypersim")
    assert [
        (
            split.has_depth,
            split.has_boundaries,
            split.missing_depth_is_background,
            split.has_own_labels,
        )
        for split in (train, test)
    ] == [(True, False, True, False), (True, True, False, True)]
    assert compute_size_fingerprint(train) == "db82acc925f4fff8"


def test_report_is_read_and_rewritten_unchanged(tmp_path):
    released, rewritten = extract_sample("report_1", tmp_path) / "report", tmp_path / "rewritten"
    assert run_cli("report", released, "--output", rewritten) == 0
    assert read_json(rewritten / "results.json") == read_json(released / "results.json")
    assert (rewritten / "per_image.csv").read_text() == (released / "per_image.csv").read_text()


def test_result_serializes_to_released_results_and_metrics(tmp_path):
    [stored] = read_json(extract_sample("report_1", tmp_path) / "report/results.json")["results"]
    result = deserialize_result(stored)
    assert serialize_result(result) == stored
    assert result.as_json() == read_json(tmp_path / "metrics.json")


@pytest.mark.integration
@pytest.mark.xdist_group("runs")
def test_evaluate_writes_released_keys(tmp_path):
    released = extract_sample("report_1", tmp_path / "released")
    root = extract_sample("dataset", tmp_path / "data")
    model = extract_sample("run_1_stage2", tmp_path / "run") / "best/stage1"
    config = ["--config=folder", f"--config.data.root={root}", "--config.evaluation.baselines=true"]
    outputs = ["--json", tmp_path / "metrics.json", "--report", tmp_path / "report"]
    assert run_cli("evaluate", model, *config, "--thresholds=3", "--protocol=paper", *outputs) == 0

    actual, expected = (read_json(path / "metrics.json") for path in (tmp_path, released))
    assert get_key_paths(actual) >= get_key_paths(expected)
    assert actual["protocol"].items() >= expected["protocol"].items()
    assert actual["stage1"]["abs_rel"] == pytest.approx(expected["stage1"]["abs_rel"], rel=1e-3)
    actual, expected = (read_json(path / "report/results.json") for path in (tmp_path, released))
    assert get_key_paths(actual["results"][0]) >= get_key_paths(expected["results"][0])


def test_score_writes_released_keys(tmp_path):
    expected = read_json(extract_sample("report_1", tmp_path / "released") / "score.json")
    depth, output = extract_sample("dataset", tmp_path / "data") / "test/depth", tmp_path / "a.json"
    assert (
        run_cli("score", "depth", "--predictions", depth, "--truth", depth, "--json", output) == 0
    )
    assert get_key_paths(read_json(output)) >= get_key_paths(expected)


@pytest.mark.parametrize(
    ("name", "metadata_file", "read_sample"),
    [
        ("model_2", "model.json", read_model),
        ("packed_2", "modot.json", lambda root: open_packed_split(root, "train")),
    ],
    ids=["model", "packed"],
)
@pytest.mark.parametrize(
    ("version", "message"),
    [
        (1, "format version 1, .* only version 2. No release wrote"),
        (3, "format version 3, .* newer modot-jax"),
        ("2", "must have an integer format_version, not '2'"),
    ],
)
def test_unsupported_version_is_rejected(
    tmp_path, name, metadata_file, read_sample, version, message
):
    path = extract_sample(name, tmp_path) / metadata_file
    path.write_text(json.dumps(read_json(path) | {"format_version": version}))
    with pytest.raises(modot_jax.InputError, match=message):
        read_sample(tmp_path)
