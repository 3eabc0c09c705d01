"""Protocol defaults, and the published results under each protocol."""

import dataclasses

import pytest

from modot_jax.config import load_config
from modot_jax.config.schema import DataConfig, EvaluationConfig
from modot_jax.data.splits import open_split
from modot_jax.errors import InputError
from modot_jax.evaluation.protocols import Protocol, get_published_metrics
from modot_jax.paper_datasets import PAPER_DATASETS
from tests.evaluation.helpers import create_dataset
from tests.factories import CONFIG_DIRECTORY, METRIC_DEPTH


@pytest.mark.parametrize(
    ("layout", "model_depth", "expected"),
    [
        ("folder", METRIC_DEPTH, "predict"),
        ("rooms", METRIC_DEPTH, "predict"),
        ("nyud", METRIC_DEPTH, "paper"),
        ("ibims1_or", METRIC_DEPTH, "paper"),
        ("folder", None, "paper"),
    ],
)
def test_default_protocol_depends_on_dataset(layout, model_depth, expected):
    dataset = dataclasses.replace(open_split(DataConfig(layout="rooms"), "test"), layout=layout)
    protocol = Protocol.from_config(EvaluationConfig(), dataset, model_depth, "metres")
    assert protocol.settings.protocol == expected


@pytest.mark.parametrize(
    ("preset", "image_count", "changes", "metric", "expected"),
    [
        ("ob_hypersim", 3311, {}, "abs_rel", 0.2954),
        ("ob_future", 1865, {}, "f_score", 0.5415),
        ("nyud", 654, {"protocol": "mtinet"}, "rmse", 0.4830),
        ("nyud_ocpp", 795, {}, "abs_rel", 0.1097),
        ("ibims1", 100, {"protocol": "authors_zero_shot"}, "abs_rel", 0.1929),
        ("ob_diode", 50, {"ods_variant": "authors"}, "ods", 0.699),
        ("ob_entityseg", 70, {"ods_variant": "authors"}, "ods", 0.676),
    ],
)
def test_published_metrics_require_matching_protocol(
    preset, image_count, changes, metric, expected
):
    config = load_config(
        CONFIG_DIRECTORY / f"{preset}.py",
        {f"evaluation.{key}": value for key, value in changes.items()},
    )
    depth = PAPER_DATASETS.get(preset.removesuffix("_ocpp"), PAPER_DATASETS["ob_hypersim"]).depth
    dataset = dataclasses.replace(
        create_dataset(*[None] * image_count, scale="metric" if depth.is_metric else "one_unit"),
        layout=config.data.layout,
        has_depth=metric != "ods",
    )

    def get_metrics(dataset, **overrides):
        settings = dataclasses.replace(config.evaluation, **overrides)
        return get_published_metrics(
            Protocol.from_config(settings, dataset, depth, depth.output_unit)
        )

    assert get_metrics(dataset)["refiner"][metric] == expected
    assert not get_metrics(dataset, flip=preset == "nyud")
    assert not get_metrics(dataclasses.replace(dataset, refs=dataset.refs[1:]))
    assert not get_metrics(dataclasses.replace(dataset, has_own_labels=True))


def test_affine_depth_is_aligned_in_disparity():
    stereo = create_dataset(scale="affine_disparity")
    for dataset, unit in ((create_dataset(), "affine"), (stereo, "metres")):
        assert (
            Protocol.from_config(EvaluationConfig(), dataset, None, unit).settings.alignment
            == "disparity"
        )
    with pytest.raises(InputError, match="only with --align disparity"):
        Protocol.from_config(EvaluationConfig(alignment="median"), stereo, None, "metres")


@pytest.mark.parametrize(("per_image", "alignment"), [("nothing", "none"), ("scale", "median")])
def test_ob_future_alignment_depends_on_model_invariance(per_image, alignment):
    depth = dataclasses.replace(PAPER_DATASETS["ob_future"].depth, per_image=per_image)
    dataset = dataclasses.replace(create_dataset(scale="one_unit"), layout="ob_future")
    assert (
        Protocol.from_config(EvaluationConfig(), dataset, depth, "relative").settings.alignment
        == alignment
    )


@pytest.mark.parametrize("scale", ["up_to_scale", "affine_disparity"])
def test_depth_range_requires_target_unit(scale):
    settings, dataset = EvaluationConfig(depth_range=(0.001, 4)), create_dataset(scale=scale)
    with pytest.raises(InputError, match="requires ground truth with a unit"):
        Protocol.from_config(settings, dataset, None, "metres")
    for accepted in (
        create_dataset(scale="one_unit"),
        dataclasses.replace(dataset, has_depth=False),
    ):
        assert Protocol.from_config(settings, accepted, None, "metres").settings.depth_range == (
            0.001,
            4,
        )
