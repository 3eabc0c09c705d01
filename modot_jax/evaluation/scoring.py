"""Computes the metrics of one prediction against the labels of one sample."""

import dataclasses

import numpy as np

from modot_jax.data.dataset import Sample
from modot_jax.errors import InputError
from modot_jax.evaluation.protocols import Protocol
from modot_jax.geometry import DepthKind
from modot_jax.io.masks import check_boundary_polarity
from modot_jax.metrics import ibims, ods, sharpness
from modot_jax.metrics.alignment import align
from modot_jax.metrics.boundary import boundary_metrics
from modot_jax.metrics.depth import Metrics, depth_metrics, ordinal_error

_MIN_DEPTH = 1e-9
_NYUD_FULL_SIZE, _NYUD_CROPPED_SIZE = (480, 640), (425, 560)


@dataclasses.dataclass(frozen=True)
class ImageScore:
    """The metrics of one image, and the (H, W) maps that they were computed from."""

    sample: Sample
    metrics: Metrics
    weights: dict[str, float]  # For metrics that are weighted means, such as by pixel count.
    depth: np.ndarray | None = None  # Aligned and clipped.
    boundary: np.ndarray | None = None
    match_counts: np.ndarray | None = None  # From `ods.count_matches`, one row per threshold.


def convert_predicted_depth(
    protocol: Protocol, sample: Sample, depth: np.ndarray, kind: DepthKind
) -> tuple[np.ndarray, DepthKind]:
    """Clips (H, W) `depth` to `protocol.model_range`, and converts it to the dataset's depth kind.

    Returns the unaligned depth and its kind. Raises `InputError` if the conversion requires a
    camera that `sample` does not have.
    """
    if limits := protocol.model_range:
        depth = np.clip(depth, *limits)
    if not (protocol.dataset.has_depth and protocol.converts_kind):
        return depth, kind
    target_kind = protocol.dataset.depth_kind
    return sample.convert_depth(kind, target_kind, depth), target_kind


def score_image(
    protocol: Protocol, sample: Sample, depth: np.ndarray | None, boundary: np.ndarray | None
) -> ImageScore:
    """Scores (H, W) depth from `convert_predicted_depth`, and (H, W) boundary probabilities.

    A metric without valid ground truth is omitted. Raises `InputError` for invalid predicted
    values, or a region that exceeds the image.
    """
    score = ImageScore(sample, {}, {}, depth if protocol.dataset.has_depth else None, boundary)
    region_mask = _create_region_mask(protocol, sample)
    if depth is not None and protocol.dataset.has_depth:
        score = _add_depth_metrics(protocol, score, depth, region_mask)
    if boundary is not None and sample.boundary is not None:
        score = _add_boundary_metrics(protocol, score, boundary, region_mask)
    return score


def detect_depth_edges(protocol: Protocol, depth: np.ndarray) -> np.ndarray:
    """Returns (H, W) float32 Canny edges, the paper's boundaries for a depth-only model."""
    return ibims.depth_edges(depth, protocol.settings.canny_thresholds).astype(np.float32)


def _create_region_mask(protocol: Protocol, sample: Sample) -> np.ndarray | None:
    region, shape = protocol.settings.region, sample.depth.shape
    if protocol.settings.protocol == "newcrfs" and shape != _NYUD_FULL_SIZE:
        if shape == _NYUD_CROPPED_SIZE:
            return None
        raise InputError(
            f"--protocol newcrfs requires NYUD-v2's 480 x 640 images, but {sample.name} has shape "
            f"{shape}. Select another protocol."
        )
    if region is None:
        return None
    top, bottom, left, right = region
    if bottom > shape[0] or right > shape[1]:
        raise InputError(
            f"evaluation.region={region} exceeds {sample.name}, which has shape {shape}. "
            "Set a smaller region."
        )
    mask = np.zeros(shape, bool)
    mask[top:bottom, left:right] = True
    return mask


def _add_depth_metrics(
    protocol: Protocol, score: ImageScore, depth: np.ndarray, region_mask: np.ndarray | None
) -> ImageScore:
    settings, sample = protocol.settings, score.sample
    target = sample.depth if region_mask is None else sample.depth * region_mask
    if settings.depth_range:
        target = target * ((target > settings.depth_range[0]) & (target < settings.depth_range[1]))
    if not (pixel_count := float(np.count_nonzero(target))):
        return score
    depth = _align_depth(protocol, depth, target, sample.name)
    metrics = depth_metrics(depth, target)
    weights = {"rmse": pixel_count, "rmse_log": pixel_count} if protocol.pools_rmse else {}
    unit = protocol.model_depth.output_scale if protocol.model_depth else 1
    if protocol.dataset.is_metric and unit != 1 and protocol.converts_kind:
        metrics |= {f"{name}_model_units": metrics[name] / unit for name in ("rmse", "sq_rel")}
        weights |= {"rmse_model_units": pixel_count} if weights else {}
    if settings.sharpness:
        metrics["boundary_f1"] = sharpness.boundary_f1(depth, target)
        edge_count, flying_count = map(np.count_nonzero, sharpness.floating_points(depth, target))
        if edge_count:
            metrics["floating_share"] = float(flying_count / edge_count)
    if settings.ordinal_error:
        target_tolerance, tolerance = settings.ordinal_tolerances
        metrics["ordinal_error"] = ordinal_error(
            depth, target, target_tolerance=target_tolerance, predicted_tolerance=tolerance
        )
        metrics["delta1_error"] = 100 * (1 - metrics["delta1"])
    if settings.ibims_metrics:
        metrics |= ibims.compute_directed_errors(depth, target)
        if sample.boundary is not None:
            metrics |= ibims.compute_boundary_errors(depth * (target > 0), sample.boundary)
        if plane_errors := _compute_plane_errors(sample, depth, target):
            for name in plane_errors[0]:
                metrics[name] = float(np.mean([errors[name] for errors in plane_errors]))
                weights[name] = float(len(plane_errors))
    return dataclasses.replace(score, metrics=metrics, weights=weights, depth=depth)


def _align_depth(
    protocol: Protocol, depth: np.ndarray, target: np.ndarray, sample_name: str
) -> np.ndarray:
    method, limits = protocol.settings.alignment, protocol.settings.depth_range
    valid_mask = target > 0
    # Infinite depth is a disparity of zero, which the disparity fit accepts.
    is_usable = ~np.isnan(depth) if method == "disparity" else np.isfinite(depth)
    if not is_usable.all():
        if count := np.count_nonzero(valid_mask & ~is_usable):
            raise InputError(
                f"Prediction {sample_name} has {count} NaN or infinite depth values where the "
                "ground truth is valid. Replace them with finite values."
            )
        depth = np.where(is_usable, depth, np.float32(1))
    requires_positive = method not in ("depth", "disparity") and not limits
    if requires_positive and (count := np.count_nonzero(valid_mask & (depth <= 0))):
        raise InputError(
            f"Prediction {sample_name} has {count} depth values <= 0 (min "
            f"{depth[valid_mask].min():g}), for which log errors are undefined. Pass "
            "--depth-range MIN,MAX to clip them, or --align depth."
        )
    if method == "factor":
        depth = depth * np.float32(protocol.settings.factor or 1)
    elif method in ("median", "depth", "disparity"):
        depth = align(depth, target, method)
        if method != "median" and not limits:
            limits = float(target[valid_mask].min()), float(target.max())
    return np.clip(depth, *(limits or (_MIN_DEPTH, None))).astype(np.float32, copy=False)


def _compute_plane_errors(sample: Sample, depth: np.ndarray, target: np.ndarray) -> list[Metrics]:
    if sample.planes is None or sample.plane_normals is None or sample.camera is None:
        return []
    planes = [
        (sample.planes == plane_id, normal)
        for plane_id, normal in enumerate(sample.plane_normals, 1)
    ]
    return ibims.compute_planarity_errors(depth, target, sample.camera, planes)


def _add_boundary_metrics(
    protocol: Protocol, score: ImageScore, probability: np.ndarray, region_mask: np.ndarray | None
) -> ImageScore:
    settings, sample = protocol.settings, score.sample
    if not 0 <= probability.min() <= probability.max() <= 1:
        raise InputError(
            f"The boundary probabilities of {sample.name} must be in 0..1, but range from "
            f"{probability.min():g} to {probability.max():g}. Rescale them, or save them as uint8."
        )
    valid_mask = sample.boundary_valid_mask
    if region_mask is not None:
        valid_mask = region_mask if valid_mask is None else region_mask & valid_mask
    predicted = probability >= np.float32(settings.boundary_threshold)
    target = np.asarray(sample.boundary)
    check_boundary_polarity(target, sample.name)
    if valid_mask is not None:
        if not valid_mask.any():
            return score
        predicted, target = predicted & valid_mask, target & valid_mask
    match_counts = None
    if settings.ods:
        match_counts = ods.count_matches(
            probability,
            [target] if sample.annotators is None else list(sample.annotators),
            variant=settings.ods_variant,
            suppress=settings.nms,
            max_distance=settings.ods_max_distance,
            threshold_count=settings.ods_thresholds,
            known=valid_mask,
        )
    metrics = score.metrics | boundary_metrics(predicted, target)
    return dataclasses.replace(score, metrics=metrics, match_counts=match_counts)
