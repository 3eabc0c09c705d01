"""Opens the datasets of `data.extra_roots`, which training mixes with the main training split."""

import dataclasses
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from modot_jax.config.schema import DataConfig
from modot_jax.data.dataset import Dataset, Sample, SampleRef
from modot_jax.data.datasets import packed
from modot_jax.data.splits import open_split
from modot_jax.data.transforms import resize_dataset
from modot_jax.errors import InputError


class ExtraDataset(NamedTuple):
    """The training split of one extra root."""

    dataset: Dataset
    weight: float  # The sampling weight, relative to 1 for the main dataset.
    config: DataConfig  # The config that `dataset` was opened with.


def open_extra_datasets(
    config: DataConfig, main_dataset: Dataset, with_instances: bool
) -> list[ExtraDataset]:
    """Opens each of `data.extra_roots` as a "packed" or "folder" dataset.

    Each keeps its depth format. Raises `InputError` if a root is invalid, or has affine disparity
    while `main_dataset` does not.
    """
    extras = []
    for root, weight in zip(config.extra_roots, config.extra_weights, strict=True):
        is_packed = (Path(root).expanduser() / packed.METADATA_FILE).exists()
        extra_config = DataConfig(layout="packed" if is_packed else "folder", root=root)
        dataset = open_split(extra_config, "train")
        if dataset.scale == "affine_disparity" != main_dataset.scale:
            raise InputError(
                f"The extra root {root} has affine disparity, which cannot be mixed with the "
                f"{main_dataset.scale} depth of data.root. Remove it from data.extra_roots."
            )
        dataset = dataset.skip_extra_roles(keep=["instances"] * with_instances)
        extras.append(
            ExtraDataset(resize_dataset(dataset, config.short_side), weight, extra_config)
        )
    return extras


def convert_to_focal_length(dataset: Dataset, focal_px: float) -> Dataset:
    """Multiplies each sample's depth by `focal_px` / its focal length, if it has a camera.

    A camera with `focal_px` projects objects at the resulting depth to the same size in pixels.
    """
    read = functools.partial(_read_with_focal_length, dataset.read, focal_px)
    return dataclasses.replace(dataset, read=read)


def _read_with_focal_length(
    read: Callable[[SampleRef], Sample], focal_px: float, ref: SampleRef
) -> Sample:
    sample = read(ref)
    if (camera := sample.camera) is None:
        return sample
    factor = np.float32(focal_px / math.sqrt(camera.fx * camera.fy))
    return dataclasses.replace(sample, depth=sample.depth * factor)
