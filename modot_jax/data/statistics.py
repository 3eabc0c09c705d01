"""Estimates the image size, camera and label statistics of a dataset from a few samples."""

import dataclasses
import statistics

import numpy as np

from modot_jax.data.dataset import Dataset
from modot_jax.geometry import DepthKind
from modot_jax.io.masks import check_boundary_polarity

_SAMPLE_COUNT = 32
_DEPTH_VALUES_PER_SAMPLE = 4096


@dataclasses.dataclass(frozen=True)
class DatasetStatistics:
    """The statistics from which training derives its defaults."""

    image_size: tuple[int, int]  # The median height and width.
    fov_degrees: float | None  # The median horizontal field of view; None without cameras.
    focal_ratio: float  # The median fy / fx; 1 without cameras.
    depths: np.ndarray  # (N,) valid depth values, subsampled.
    boundary_fraction: float  # Of all pixels.
    has_instances: bool


def compute_dataset_statistics(dataset: Dataset, depth_kind: DepthKind) -> DatasetStatistics:
    """Reads up to 32 evenly spaced samples, and converts their depth to `depth_kind`.

    Raises `InputError` if a boundary map is inverted, or the conversion lacks a camera.
    """
    sizes, fovs, depths, boundary_fractions = [], [], [], []
    focal_ratios, has_instances = [], False
    for index in dataset.get_evenly_spaced_indices(_SAMPLE_COUNT):
        sample = dataset[index]
        if sample.boundary is not None:
            check_boundary_polarity(sample.boundary, sample.name)
        depth = sample.convert_depth(dataset.depth_kind, depth_kind, sample.depth)
        valid_depth = depth[depth > 0]
        depths.append(valid_depth[:: len(valid_depth) // _DEPTH_VALUES_PER_SAMPLE + 1])
        sizes.append(depth.shape)
        boundary_fractions.append(0 if sample.boundary is None else sample.boundary.mean())
        has_instances |= sample.instances is not None
        if sample.camera:
            fovs.append(sample.camera.get_fov_degrees(depth.shape[1]))
            focal_ratios.append(sample.camera.fy / sample.camera.fx)
    height, width = (statistics.median_low(sides) for sides in zip(*sizes, strict=True))
    fov_degrees = round(statistics.median(fovs), 2) if fovs else None
    focal_ratio = round(statistics.median(focal_ratios or [1.0]), 2)
    boundary_fraction = float(np.mean(boundary_fractions))
    return DatasetStatistics(
        (height, width),
        fov_degrees,
        focal_ratio,
        np.concatenate(depths),
        boundary_fraction,
        has_instances,
    )
