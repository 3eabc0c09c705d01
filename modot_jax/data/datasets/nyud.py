"""NYUD-v2 in its distributions: multi-task archives, the MATLAB file, NYUv2-OC++ and TFDS."""

import dataclasses
import functools
import re
from pathlib import Path
from typing import Any

import numpy as np

from modot_jax.config.schema import DataConfig
from modot_jax.data import sample_files
from modot_jax.data.dataset import Dataset, NoSuchSplitError, Sample, SampleRef
from modot_jax.data.datasets.packed import RecordReader
from modot_jax.data.datasets.split_lists import (
    AUTHORS_REPOSITORY,
    get_root_directory,
    read_split_lines,
    resolve_sample_refs,
)
from modot_jax.errors import InputError
from modot_jax.geometry import Camera
from modot_jax.io.arrays import read_mat
from modot_jax.io.decoding import wrap_read_errors
from modot_jax.io.depth import read_depth, zero_invalid_depth
from modot_jax.io.filesystem import find_files_by_stem, find_first_match
from modot_jax.io.lists import read_list
from modot_jax.io.masks import read_boundary, read_ids
from modot_jax.paper_datasets import NYUD_EIGEN_CROP

MULTITASK_DOWNLOAD_HINT = (
    "NYUDv2.tar.gz is linked from https://github.com/prismformore/Multi-Task-Transformer (InvPT), "
    f"and is also in the Baidu share linked from {AUTHORS_REPOSITORY}."
)
_DEPTH_RANGE_METERS = (0.001, 10.0)
_KINECT_CAMERAS = {
    (480, 640): Camera(518.858, 519.470, 325.582, 253.736),
    (425, 560): Camera(518.858, 519.470, 285.582, 208.736),  # Cropped at row 45, column 40.
}
_MULTITASK_FILES = {
    "image": "images/{}.png",
    "depth": "depth/{}.npy",
    "boundary": "edge/{}.png",
    "semantics": "segmentation/{}.png",
}

MAT_DOWNLOAD_HINT = (
    "nyu_depth_v2_labeled.mat and splits.mat are linked from "
    "https://cs.nyu.edu/~fergus/datasets/nyu_depth_v2.html, and NYUv2_OCpp/ from "
    "https://michaelramamonjisoa.github.io/projects/DisplacementFields."
)
_MAT_FILE = "nyu_depth_v2_labeled.mat"
_OCPP_DEPTH_REGION = (slice(*NYUD_EIGEN_CROP[:2]), slice(*NYUD_EIGEN_CROP[2:]))
_OCPP_LABELED_REGION = np.s_[21:461, 25:617]

TFDS_DOWNLOAD_HINT = (
    "`tfds build nyu_depth_v2 --file_format=array_record` prepares it. Only that step needs "
    "TensorFlow, which can be in another environment."
)
_TFDS_SPLITS = {"train": "train", "test": "validation"}


def open_multitask_split(config: DataConfig, split: str) -> Dataset:
    """Opens the multi-task archive of InvPT or MTI-Net."""
    root = get_root_directory(config)
    if not (root / "images").is_dir():
        root = find_first_match(root, "NYUDv2", "NYUD_MT") or root / "NYUDv2"
    lines = read_split_lines(
        config,
        split,
        train=lambda: read_list(root / "gt_sets/train.txt"),
        test=lambda: read_list(root / "gt_sets/val.txt"),
    )
    refs, errors = resolve_sample_refs(
        root, lines, _locate_multitask_sample, optional_roles={"semantics"}
    )
    return Dataset(split, refs, _read_multitask_sample, "metric", "planar", errors=errors)


def _parse_image_index(line: str) -> int:
    """Returns the index. Five-digit lines are zero-based, and four-digit ones one-based."""
    if not line.isdecimal() or len(line) not in (4, 5) or line == "0000":
        raise ValueError(
            f"{line!r} is neither a five-digit index from 00000 nor a four-digit ID from 0001"
        )
    return int(line) - (len(line) == 4)


def _create_kinect_sample(
    name: str, image: np.ndarray, depth_meters: np.ndarray, **labels: Any
) -> Sample:
    depth = zero_invalid_depth(depth_meters, *_DEPTH_RANGE_METERS)
    return Sample(name, image, depth, camera=_KINECT_CAMERAS.get(depth.shape), **labels)


def _locate_multitask_sample(line: str) -> SampleRef:
    name = f"{_parse_image_index(line) + 1:04d}"
    return SampleRef(name, {role: path.format(name) for role, path in _MULTITASK_FILES.items()})


def _read_multitask_sample(ref: SampleRef) -> Sample:
    image, labels, _ = sample_files.read_sample_arrays(
        ref.files, depth=read_depth, boundary=read_boundary, semantics=read_ids
    )
    return _create_kinect_sample(ref.name, image, labels.pop("depth"), **labels)


def open_mat_split(config: DataConfig, split: str) -> Dataset:
    """Opens the official MATLAB file, which has no boundaries."""
    root = get_root_directory(config)
    lines = read_split_lines(
        config,
        split,
        train=lambda: _read_official_split(root, "train"),
        test=lambda: _read_official_split(root, "test"),
    )
    refs, errors = resolve_sample_refs(root, lines, _locate_mat_sample)
    return Dataset(
        split, refs, _read_mat_sample, "metric", "planar", has_boundaries=False, errors=errors[:1]
    )


def open_ocpp_split(config: DataConfig, split: str) -> Dataset:
    """Opens the MATLAB file with the NYUv2-OC++ boundaries, which only its test images have."""
    dataset, directory = open_mat_split(config, split), get_root_directory(config) / "NYUv2_OCpp"
    boundary_paths = {
        int(match[1]): path
        for stem, path in find_files_by_stem(directory, {".png"}, allow_other_formats=True).items()
        if (match := re.fullmatch(r"(\d+)_.*oc.*", stem.rpartition("/")[2]))
    }
    if not boundary_paths:
        raise InputError(f"{directory} contains no boundary files such as 0000_oc.png.")
    if not any(ref.row in boundary_paths for ref in dataset.refs):
        return dataclasses.replace(dataset, read=_read_ocpp_sample)
    refs, errors = [], list(dataset.errors)
    for ref in dataset.refs:
        path = boundary_paths.get(int(ref.name), f"{directory}/{ref.name[1:]}_oc.png")
        errors += [] if ref.row in boundary_paths else [f"{path} is missing."]
        refs.append(ref._replace(files={**ref.files, "boundary": path}))
    return Dataset(split, refs, _read_ocpp_sample, "metric", "planar", errors=errors)


def _read_official_split(root: Path, split: str) -> list[str]:
    path = find_first_match(root, "*splits.mat") or root / "splits.mat"
    return [f"{number - 1:05d}" for number in np.ravel(read_mat(path, f"{split}Ndxs"))]


def _locate_mat_sample(line: str) -> SampleRef:
    index = _parse_image_index(line)
    return SampleRef(
        f"{index:05d}", dict.fromkeys(("image", "depth", "instances"), _MAT_FILE), index
    )


def _read_mat_sample(ref: SampleRef) -> Sample:
    import h5py

    with wrap_read_errors(ref.get_path("image")), h5py.File(ref.get_path("image")) as file:
        if int(ref.name) >= len(file["images"]):
            raise InputError(
                f"{ref.get_path('image')} has no image {ref.name}. Correct the split list."
            )

        def read_array(name: str) -> np.ndarray:
            return np.ascontiguousarray(file[name][ref.row].T)  # MATLAB's axes are reversed.

        labels = {}
        if "instances" in ref.files and "labels" in file:
            labels["semantics"] = read_array("labels").astype(np.int32)
            # Instance IDs are unique only within a class.
            labels["instances"] = labels["semantics"] << 8 | read_array("instances")
        return _create_kinect_sample(ref.name, read_array("images"), read_array("depths"), **labels)


def _read_ocpp_sample(ref: SampleRef) -> Sample:
    sample = _read_mat_sample(ref)
    depth, valid_mask = np.zeros_like(sample.depth), np.zeros(sample.depth.shape, bool)
    depth[_OCPP_DEPTH_REGION] = sample.depth[_OCPP_DEPTH_REGION]
    valid_mask[_OCPP_LABELED_REGION] = True
    if "boundary" not in ref.files:
        return dataclasses.replace(sample, depth=depth)
    boundary = read_boundary(ref.get_path("boundary"))
    sample_files.check_sizes(ref.files, sample.image, boundary=boundary)
    return dataclasses.replace(
        sample, depth=depth, boundary=boundary & valid_mask, boundary_valid_mask=valid_mask
    )


def open_tfds_split(config: DataConfig, split: str) -> Dataset:
    """Opens TFDS's `nyu_depth_v2`: FastDepth's 47,584 training images and 654 test images."""
    from etils import epath

    if split not in _TFDS_SPLITS:
        raise NoSuchSplitError(f"nyu_depth_v2 has a train and a test split, not {split}.")
    root = epath.Path(config.root).expanduser()
    directories = (root, root / "0.0.1", root / "nyu_depth_v2/0.0.1")
    directory = next((path for path in directories if (path / "dataset_info.json").exists()), None)
    if directory is None:
        raise InputError(f"There is no prepared nyu_depth_v2 in data.root={root}.")
    records = RecordReader(str(directory), _TFDS_SPLITS[split])
    refs = [SampleRef(f"{split}_{row:05d}", {}, row) for row in range(len(records))]
    read = functools.partial(_read_tfds_sample, records)
    return Dataset(split, refs, read, "metric", "planar", has_boundaries=False)


def _read_tfds_sample(records: RecordReader, ref: SampleRef) -> Sample:
    record = records.read_record(ref.row or 0, ["depth"])
    return _create_kinect_sample(ref.name, record["image"], record["depth"])
