"""Per-image metrics, their aggregation, and the baselines."""

import dataclasses

import numpy as np
import pytest

from modot_jax.config.schema import EvaluationConfig
from modot_jax.data.dataset import Sample
from modot_jax.errors import InputError
from modot_jax.evaluation.accumulator import MetricAccumulator
from modot_jax.evaluation.baselines import score_baselines
from modot_jax.evaluation.protocols import Protocol
from modot_jax.evaluation.scoring import score_image
from modot_jax.geometry import Camera, DepthFormat
from modot_jax.inference.postprocessing import blend_flipped_depth
from modot_jax.paper_datasets import PAPER_DATASETS
from tests import reference
from tests.evaluation.helpers import create_constant_sample, create_dataset, score_prediction
from tests.factories import METRIC_DEPTH, render_test_room

REFERENCE = reference.load_arrays("losses_and_metrics")
HYPERSIM_DEPTH = PAPER_DATASETS["ob_hypersim"].depth


def compute_metrics(*arguments, **settings):
    return score_prediction(*arguments, **settings).metrics


def test_flip_blend_matches_reference():
    assert (
        reference.compute_relative_error(
            blend_flipped_depth(*REFERENCE["predicted_depth"]), REFERENCE["flip_fused_depth"]
        )
        < 1e-5
    )


def test_depth_is_clipped_to_model_range():
    sample = Sample("a", None, np.array([[2.0, 20.0]], np.float32))
    scores = compute_metrics(sample, np.array([[0.0, 50.0]]), DepthFormat(2.0, "planar", 0.5, 5))
    assert scores["abs_rel"] == pytest.approx(0.5)
    assert scores["rmse"] == pytest.approx((101 / 2) ** 0.5)
    assert scores["rmse_model_units"] == pytest.approx(scores["rmse"] / 2)


def test_depth_kind_and_scale_are_converted():
    sample = render_test_room()
    ray_depth = sample.depth * sample.camera.compute_ray_lengths(*sample.depth.shape)
    assert compute_metrics(sample, ray_depth, DepthFormat(1.0, "ray", 0.1, 20))["abs_rel"] < 1e-6
    assert (
        compute_metrics(sample, sample.depth / 3, DepthFormat(None, "planar", 0.1, 20))["abs_rel"]
        < 1e-6
    )
    assert compute_metrics(sample, sample.depth / 3)["abs_rel"] == pytest.approx(2 / 3)


def test_region_and_valid_mask_limit_scored_pixels():
    sample = render_test_room()
    depth = sample.depth.copy()
    depth[:4] = 9
    assert compute_metrics(sample, depth, region=(4, 32, 0, 48))["abs_rel"] == 0
    valid_mask = np.broadcast_to(np.arange(48) < 24, sample.depth.shape)
    sample = dataclasses.replace(sample, boundary_valid_mask=valid_mask)
    assert (
        compute_metrics(sample, depth, boundary=np.float32(sample.boundary | ~valid_mask))[
            "f_score"
        ]
        == 1
    )


def test_newcrfs_applies_crop_and_depth_range():
    sample, depth = create_constant_sample(2, (480, 640)), np.full((480, 640), 5.0)
    depth[45:471, 41:601] = 2
    sample.depth[100], depth[100] = 10, 1
    assert compute_metrics(sample, depth, protocol="newcrfs")["abs_rel"] == 0
    with pytest.raises(InputError, match="480 x 640"):
        compute_metrics(create_constant_sample(2), np.ones((4, 4)), protocol="newcrfs")


@pytest.mark.parametrize(("protocol", "rmse"), [("paper", 2), ("mtinet", (13 / 5) ** 0.5)])
def test_mtinet_pools_squared_errors(protocol, rmse):
    accumulator = MetricAccumulator()
    for size, error in (((4, 4), 1), ((2, 2), 3)):
        accumulator.add_score(
            score_prediction(
                create_constant_sample(2, size), np.full(size, 2 + error), protocol=protocol
            )
        )
    assert accumulator.compute_scores().metrics["rmse"] == pytest.approx(rmse)


def test_zero_shot_protocol_scales_without_conversion():
    sigmoid = np.full((4, 4), 0.01)
    sample = dataclasses.replace(create_constant_sample(1.924), camera=Camera.from_fov(90, 4, 4))
    settings = {"protocol": "authors_zero_shot", "depth_range": (0.001, 52)}
    assert compute_metrics(sample, 305 * sigmoid, HYPERSIM_DEPTH, **settings)["abs_rel"] < 1e-6
    with pytest.raises(InputError, match="OB-Hypersim's unit"):
        compute_metrics(sample, sigmoid, **settings)


@pytest.mark.parametrize(
    ("settings", "distort"),
    [
        ({"factor": 4}, lambda depth: depth / 4),
        ({"alignment": "median"}, lambda depth: depth / 3),
        ({"alignment": "depth"}, lambda depth: depth / 2 + 1),
        ({"alignment": "disparity"}, lambda depth: 1 / (2 / depth + 0.1)),
    ],
)
def test_alignment_inverts_distortion(settings, distort):
    sample = render_test_room()
    assert compute_metrics(sample, distort(sample.depth), **settings)["abs_rel"] < 1e-5
    assert compute_metrics(sample, distort(sample.depth))["abs_rel"] > 0.1


def test_ibims_metrics_measure_plane_tilt():
    camera = Camera.from_fov(60, 40, 60)
    plane = {"planes": np.ones((40, 60), int), "plane_normals": np.array([[0, 0, 1.0]])}
    sample = dataclasses.replace(create_constant_sample(2, (40, 60)), camera=camera, **plane)
    tilted = 2 / (1 + np.tan(np.radians(10)) * camera.compute_rays(40, 60)[0])
    metrics = compute_metrics(sample, tilted, ibims_metrics=True)
    assert metrics["pe_orientation_degrees"] == pytest.approx(10, abs=0.01)
    assert metrics["pe_flatness_cm"] < 0.01 and metrics["dde_correct"] == 1


@pytest.mark.parametrize(("layout", "max_depth"), [("tum", 10), ("nyud_mat", 10), ("kitti", 80)])
def test_xian_protocol_fits_disparity_below_max_depth(layout, max_depth):
    target = np.linspace(1, 0.99 * max_depth, 64, dtype="f4").reshape(8, 8)
    predicted = 1 / (3 / target + 0.5)
    target[0] = 1.01 * max_depth
    sample = Sample("a", np.empty(0), target)
    dataset = dataclasses.replace(create_dataset(sample), layout=layout)
    protocol = Protocol.from_config(
        EvaluationConfig(protocol="xian"), dataset, METRIC_DEPTH, "metres"
    )
    metrics = score_image(protocol, sample, predicted, None).metrics
    assert metrics["abs_rel"] < 1e-4 and metrics["delta1_error"] == 0
    assert metrics["ordinal_error"] < 0.1
    assert score_image(protocol, sample, predicted.T, None).metrics["ordinal_error"] > 30


def test_interval_width_matches_standard_error(generator):
    accumulator, errors = MetricAccumulator(), generator.uniform(0, 1, 200)
    for error in errors:
        accumulator.add_score(
            score_prediction(create_constant_sample(1), np.full((4, 4), 1 + error), sharpness=False)
        )
    low, high = accumulator.compute_scores().intervals["abs_rel"]
    assert low < errors.mean() < high
    assert high - low == pytest.approx(2 * 1.96 * errors.std() / 200**0.5, rel=0.15)


def test_baselines_score_mean_depth_and_canny():
    image = np.zeros((20, 20, 3), np.uint8)
    image[:, 10], image[:, 11:] = 128, 255
    boundary = np.zeros((20, 20), bool)
    boundary[1:-1, 10] = True
    near, far = (Sample("a", image, np.full((20, 20), d, np.float32), boundary) for d in (2, 4))
    protocol = Protocol.from_config(
        EvaluationConfig(), create_dataset(near), METRIC_DEPTH, "metres"
    )
    scores = score_baselines(create_dataset(near, far), protocol)
    assert scores["mean_training_depth"].metrics["abs_rel"] == pytest.approx(0.5)
    assert scores["canny_on_image"].metrics["f_score"] == 1
