"""Resizes samples as they are read."""

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np

from modot_jax.data.dataset import Dataset, Sample, SampleRef
from modot_jax.io.resize import resize_image


def resize_dataset(dataset: Dataset, short_side_px: int | None) -> Dataset:
    """Returns a dataset whose samples have this short side. None keeps their size."""
    if short_side_px is None:
        return dataset
    read = functools.partial(_read_resized, dataset.read, short_side_px)
    return dataclasses.replace(dataset, read=read, short_side_px=short_side_px)


def downscale_large_samples(dataset: Dataset, max_pixels: int, target_pixels: int) -> Dataset:
    """Resizes samples larger than `max_pixels` to `target_pixels`, keeping the aspect ratio."""
    read = functools.partial(_read_downscaled, dataset.read, max_pixels, target_pixels)
    return dataclasses.replace(dataset, read=read)


def fit_size(size: tuple[int, int], max_pixels: int) -> tuple[int, int]:
    """Returns the largest size that `resize_sample` can produce within `max_pixels`."""
    short_side = max(round(min(size) * math.sqrt(max_pixels / math.prod(size))), 1)
    while short_side > 1 and math.prod(_scale_size(size, short_side)) > max_pixels:
        short_side -= 1
    return _scale_size(size, short_side)


def resize_sample(sample: Sample, short_side_px: int) -> Sample:
    """Resizes the image bilinearly, and the labels by nearest neighbor. Scales the cameras.

    If the size changes, drops `normals`, `semantics` and `annotators`.
    """
    old_size = sample.depth.shape
    height, width = _scale_size(old_size, short_side_px)
    if (height, width) == old_size:
        return sample
    nearest_indices = np.ix_(
        _compute_nearest_indices(height, old_size[0]), _compute_nearest_indices(width, old_size[1])
    )

    def resize_nearest(values: np.ndarray | None) -> np.ndarray | None:
        return None if values is None else values[nearest_indices]

    boundary, valid_mask = None, resize_nearest(sample.boundary_valid_mask)
    if sample.boundary is not None:
        # Mark each output pixel that overlaps a boundary, since nearest-neighbor sampling
        # disconnects thin curves.
        boundary = sample.boundary[nearest_indices]
        boundary_y, boundary_x = np.nonzero(sample.boundary)
        boundary[
            _compute_nearest_indices(old_size[0], height)[boundary_y],
            _compute_nearest_indices(old_size[1], width)[boundary_x],
        ] = True
    factors = height / old_size[0], width / old_size[1]
    return Sample(
        sample.name,
        resize_image(sample.image, (height, width)),
        sample.depth[nearest_indices],
        boundary,
        valid_mask,
        instances=resize_nearest(sample.instances),
        planes=resize_nearest(sample.planes),
        plane_normals=sample.plane_normals,
        camera=sample.camera and sample.camera.resize(*factors),
        exif_camera=sample.exif_camera and sample.exif_camera.resize(*factors),
    )


def _read_resized(
    read: Callable[[SampleRef], Sample], short_side_px: int, ref: SampleRef
) -> Sample:
    return resize_sample(read(ref), short_side_px)


def _read_downscaled(
    read: Callable[[SampleRef], Sample], max_pixels: int, target_pixels: int, ref: SampleRef
) -> Sample:
    sample = read(ref)
    if sample.depth.size <= max_pixels:
        return sample
    return resize_sample(sample, min(fit_size(sample.depth.shape, target_pixels)))


def _scale_size(size: tuple[int, int], short_side_px: int) -> tuple[int, int]:
    height, width = (round(side * short_side_px / min(size)) for side in size)
    return height, width


def _compute_nearest_indices(count: int, other_count: int) -> np.ndarray:
    """Returns, for each of `count` pixels on an axis, the nearest of `other_count` pixels."""
    return (2 * np.arange(count) + 1) * other_count // (2 * count)
