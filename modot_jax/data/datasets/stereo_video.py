"""Datasets from stereo images and videos: HR-WSI, MPI Sintel and TUM RGB-D."""

import functools
import struct
from pathlib import Path

import numpy as np

from modot_jax.config.schema import DataConfig
from modot_jax.data import sample_files
from modot_jax.data.dataset import Dataset, Sample, SampleRef
from modot_jax.data.datasets.split_lists import (
    get_root_directory,
    read_split_lines,
    resolve_sample_refs,
)
from modot_jax.data.sample_files import convert_disparity_to_depth, read_disparity
from modot_jax.errors import InputError
from modot_jax.geometry import Camera
from modot_jax.io.arrays import read_hdf5
from modot_jax.io.decoding import wrap_read_errors
from modot_jax.io.depth import read_depth, remove_far_plane, zero_invalid_depth
from modot_jax.io.filesystem import list_sorted_stems
from modot_jax.io.images import IMAGE_SUFFIXES
from modot_jax.io.intrinsics import parse_stored_intrinsics
from modot_jax.io.lists import read_list
from modot_jax.io.masks import read_ids, read_mask

HR_WSI_DOWNLOAD_HINT = (
    "HR-WSI is linked from https://github.com/KexianHust/Structure-Guided-Ranking-Loss."
)

SINTEL_DOWNLOAD_HINT = "Sintel's images and depth are at http://sintel.is.tue.mpg.de/depth."
_DPT_HEADER = struct.Struct("<4sii")  # Magic number, width, height.
_CAM_INTRINSICS = struct.Struct("<4x9d")
_SKY_DEPTH_METERS = 10_000.0  # The sky is stored as a finite depth beyond this.

TUM_DOWNLOAD_HINT = "TUM RGB-D is at https://cvg.cit.tum.de/data/datasets/rgbd-dataset."
_TUM_UNITS_PER_METER = 5000
_MAX_TIMESTAMP_OFFSET_SECONDS = 0.02
# The dataset's default intrinsics for all three sensors.
_TUM_CAMERAS = {(480, 640): Camera(525.0, 525.0, 319.5, 239.5)}


def open_hr_wsi_split(config: DataConfig, split: str) -> Dataset:
    """Opens the web stereo images of Xian et al., with their val/ directory as the test split."""
    root, directory = get_root_directory(config), "val" if split == "test" else "train"

    def locate_sample(line: str) -> SampleRef:
        name = line.removesuffix(".jpg")
        subdirectories = {"depth": "gts", "valid": "valid_masks", "instances": "instance_masks"}
        paths = {
            role: f"{directory}/{subdirectory}/{name}.png"
            for role, subdirectory in subdirectories.items()
        }
        return SampleRef(f"{directory}/{name}", {"image": f"{directory}/imgs/{name}.jpg"} | paths)

    list_official_names = functools.partial(
        list_sorted_stems, root / directory / "imgs", IMAGE_SUFFIXES
    )
    lines = read_split_lines(config, split, train=list_official_names, test=list_official_names)
    refs, errors = resolve_sample_refs(root, lines, locate_sample, optional_roles={"instances"})
    read = functools.partial(_read_hr_wsi_sample, config)
    return Dataset(
        split, refs, read, "affine_disparity", "planar", has_boundaries=False, errors=errors
    )


def _read_hr_wsi_sample(config: DataConfig, ref: SampleRef) -> Sample:
    image, labels, orientation = sample_files.read_sample_arrays(
        ref.files, depth=read_disparity, valid=read_mask, instances=read_ids
    )
    depth = convert_disparity_to_depth(labels["depth"], labels["valid"])
    camera = sample_files.get_oriented_camera(config.get_camera, depth.shape, orientation)
    return Sample(ref.name, image, depth, instances=labels.get("instances"), camera=camera)


def open_sintel_split(config: DataConfig, split: str) -> Dataset:
    """Opens Sintel's training scenes, the only ones with depth, as the test split.

    Reads the final render pass, or the clean pass if the final one is absent.
    """
    root = get_root_directory(config)
    root = root / "training" if (root / "training").is_dir() else root
    render_pass = (
        "clean" if (root / "clean").is_dir() and not (root / "final").is_dir() else "final"
    )

    def locate_sample(line: str) -> SampleRef:
        name = line.removesuffix(".png").removesuffix(".dpt")
        paths = {"image": f"{render_pass}/{name}.png", "depth": f"depth/{name}.dpt"}
        return SampleRef(name, paths | {"camera": f"camdata_left/{name}.cam"})

    lines = read_split_lines(
        config, split, test=functools.partial(list_sorted_stems, root / "depth", {".dpt"})
    )
    refs, errors = resolve_sample_refs(root, lines, locate_sample, optional_roles={"camera"})
    return Dataset(
        split, refs, _read_sintel_sample, "metric", "planar", has_boundaries=False, errors=errors
    )


def read_dpt(path: Path) -> np.ndarray:
    """Returns (H, W) float32 depth in meters. Raises `InputError` for a malformed file."""
    with wrap_read_errors(path):
        contents = path.read_bytes()
        tag, width, height = _DPT_HEADER.unpack_from(contents)
    if (
        tag != b"PIEH"
        or min(height, width) < 1
        or len(contents) != _DPT_HEADER.size + 4 * height * width
    ):
        raise InputError(f"{path} is truncated or is not a .dpt depth file. Download it again.")
    return np.frombuffer(contents, "<f4", offset=_DPT_HEADER.size).reshape(height, width)


def _read_sintel_sample(ref: SampleRef) -> Sample:
    image, labels, _ = sample_files.read_sample_arrays(ref.files, depth=read_dpt)
    depth = remove_far_plane(zero_invalid_depth(labels["depth"], max_depth=_SKY_DEPTH_METERS))
    camera = None
    if "camera" in ref.files:
        with wrap_read_errors(path := ref.get_path("camera")):
            matrix = np.reshape(_CAM_INTRINSICS.unpack_from(path.read_bytes()), (3, 3))
        camera = parse_stored_intrinsics(path, depth.shape, matrix)
    return Sample(ref.name, image, depth, camera=camera)


def open_tum_split(config: DataConfig, split: str) -> Dataset:
    """Opens TUM RGB-D sequences as the test split, as downloaded or as one HDF5 file per frame.

    The root is one sequence, or contains several. A split list names images or HDF5 files under it.
    """
    root = get_root_directory(config)
    paths = {}
    for image_list in sorted([*root.glob("rgb.txt"), *root.glob("*/rgb.txt")]):
        prefix = "" if image_list.parent == root else f"{image_list.parent.name}/"
        for image, depth in _pair_by_timestamp(image_list):
            paths[prefix + image] = {"image": prefix + image, "depth": prefix + depth}
    for stem in [] if paths else list_sorted_stems(root, {".h5"}):
        paths[f"{stem}.h5"] = dict.fromkeys(("image", "depth"), f"{stem}.h5")

    def locate_sample(line: str) -> SampleRef:
        if line not in paths:
            raise ValueError(f"{line} is not an image that has a depth map")
        return SampleRef(line.rpartition(".")[0], paths[line])

    lines = read_split_lines(config, split, test=functools.partial(list, paths))
    refs, errors = resolve_sample_refs(root, lines, locate_sample)
    read = functools.partial(_read_tum_sample, config)
    return Dataset(split, refs, read, "metric", "planar", has_boundaries=False, errors=errors)


def _pair_by_timestamp(image_list: Path) -> list[tuple[str, str]]:
    """Pairs each image with the depth map of the nearest timestamp, if it is within 20 ms."""
    depth_entries = _read_timestamps(image_list.with_name("depth.txt"))
    timestamps = np.array([timestamp for timestamp, _ in depth_entries])
    pairs = []
    for timestamp, image in _read_timestamps(image_list):
        depth_timestamp, depth = depth_entries[np.abs(timestamps - timestamp).argmin()]
        if abs(depth_timestamp - timestamp) <= _MAX_TIMESTAMP_OFFSET_SECONDS:
            pairs.append((image, depth))
    return pairs


def _read_timestamps(path: Path) -> list[tuple[float, str]]:
    lines = [line.split(maxsplit=1) for line in read_list(path) if not line.startswith("#")]
    with wrap_read_errors(path):
        entries = [(float(timestamp), name) for timestamp, name in lines]
    if not entries or not np.isfinite([timestamp for timestamp, _ in entries]).all():
        raise InputError(f"{path} must list a timestamp in seconds and a path on each line.")
    return entries


def _read_tum_sample(config: DataConfig, ref: SampleRef) -> Sample:
    if ref.get_path("image").suffix.lower() == ".h5":
        image, depth = _read_tum_hdf5(ref.get_path("image"))
        sample_files.check_sizes(ref.files, image, depth=depth)
    else:
        image, labels, _ = sample_files.read_sample_arrays(
            ref.files, depth=functools.partial(read_depth, scale=_TUM_UNITS_PER_METER, bit_depth=16)
        )
        depth = labels["depth"]
    camera = config.get_camera(*depth.shape) or _TUM_CAMERAS.get(depth.shape)
    return Sample(ref.name, image, depth, camera=camera)


def _read_tum_hdf5(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Reads google/mannequinchallenge's format. Its gt/pp_depth is a flow-based estimate."""
    image = read_hdf5(path, "gt/img_1")
    if image.shape[2:] != (3,):
        raise InputError(f"{path} has an image of shape {image.shape}, not (height, width, 3).")
    if image.dtype != np.uint8:
        image = np.rint(255 * image.clip(0, 1)).astype(np.uint8)
    return image, zero_invalid_depth(read_hdf5(path, "gt/gt_depth"))
