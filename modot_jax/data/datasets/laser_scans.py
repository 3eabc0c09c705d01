"""Benchmarks whose depth comes from a laser scanner: DIODE, KITTI and Make3D."""

import functools
from pathlib import Path

import numpy as np
from PIL import Image

from modot_jax.config.schema import DataConfig
from modot_jax.data import sample_files
from modot_jax.data.dataset import Dataset, Sample, SampleRef
from modot_jax.data.datasets.split_lists import (
    get_root_directory,
    read_split_lines,
    resolve_sample_refs,
)
from modot_jax.errors import InputError
from modot_jax.geometry import Camera
from modot_jax.io.arrays import read_mat
from modot_jax.io.decoding import wrap_read_errors
from modot_jax.io.depth import read_depth, zero_invalid_depth
from modot_jax.io.filesystem import find_first_match, list_sorted_stems
from modot_jax.io.images import read_image
from modot_jax.io.intrinsics import parse_stored_intrinsics
from modot_jax.io.masks import read_mask
from modot_jax.io.resize import resize_image

DIODE_DOWNLOAD_HINT = "DIODE is at https://diode-dataset.org."
_DIODE_CAMERAS = {(768, 1024): Camera(886.81, 927.06, 511.5, 383.5)}

KITTI_DOWNLOAD_HINT = (
    "KITTI's data_depth_selection.zip is at https://www.cvlibs.net/datasets/kitti."
)
_KITTI_UNITS_PER_METER = 256
_GARG_CROP = (0.40810811, 0.99189189, 0.03594771, 0.96405229)  # Top, bottom, left, right.

MAKE3D_DOWNLOAD_HINT = "Make3D is at http://make3d.cs.cornell.edu/data.html."
_MAKE3D_TRAIN_DIRECTORIES = ("Train400Img", "Train400Depth")
_MAKE3D_TEST_DIRECTORIES = ("Test134", "Gridlaserdata")
_MAKE3D_HEIGHT, _MAKE3D_WIDTH = 460, 345
_MAKE3D_MAX_DEPTH_METERS = 80.0  # Beams without a return have a larger value.


def open_diode_split(config: DataConfig, split: str) -> Dataset:
    """Opens DIODE, using its validation images as the test split. Its test set is not public.

    The root contains train/ and val/, or is a directory of test samples such as val/indoors/.
    """
    root = get_root_directory(config)
    has_split_directories = (root / "train").is_dir() or (root / "val").is_dir()
    directories = {"train": "train/", "test": "val/"} if has_split_directories else {"test": ""}
    official_lists = {
        name: functools.partial(_list_diode_stems, root, directory)
        for name, directory in directories.items()
    }
    refs, errors = resolve_sample_refs(
        root, read_split_lines(config, split, **official_lists), _locate_diode_sample
    )
    return Dataset(
        split, refs, _read_diode_sample, "metric", "planar", has_boundaries=False, errors=errors
    )


def _list_diode_stems(root: Path, directory: str) -> list[str]:
    return [directory + stem for stem in list_sorted_stems(root / directory, {".png"})]


def _locate_diode_sample(line: str) -> SampleRef:
    stem = line.removesuffix(".png")
    suffixes = {"image": ".png", "depth": "_depth.npy", "valid": "_depth_mask.npy"}
    return SampleRef(stem, {role: stem + suffix for role, suffix in suffixes.items()})


def _read_diode_sample(ref: SampleRef) -> Sample:
    image, labels, _ = sample_files.read_sample_arrays(ref.files, depth=read_depth, valid=read_mask)
    depth = labels["depth"] * labels["valid"]
    return Sample(ref.name, image, depth, camera=_DIODE_CAMERAS.get(depth.shape))


def open_kitti_split(config: DataConfig, split: str) -> Dataset:
    """Opens the selected validation images of KITTI's depth benchmark as the test split."""
    root, name = get_root_directory(config), "val_selection_cropped"
    root = find_first_match(root, name, f"depth_selection/{name}") or root
    lines = read_split_lines(
        config, split, test=functools.partial(list_sorted_stems, root / "image", {".png"})
    )
    refs, errors = resolve_sample_refs(root, lines, _locate_kitti_sample, optional_roles={"camera"})
    return Dataset(
        split, refs, _read_kitti_sample, "metric", "planar", has_boundaries=False, errors=errors
    )


def _locate_kitti_sample(line: str) -> SampleRef:
    name = line.removeprefix("image/").removesuffix(".png")
    depth = f"groundtruth_depth/{name.replace('_sync_image_', '_sync_groundtruth_depth_')}.png"
    return SampleRef(
        name, {"image": f"image/{name}.png", "depth": depth, "camera": f"intrinsics/{name}.txt"}
    )


def _read_kitti_sample(ref: SampleRef) -> Sample:
    """Sets depth outside the crop of Garg et al. to 0, as the standard protocol does."""
    image, labels, _ = sample_files.read_sample_arrays(
        ref.files, depth=functools.partial(read_depth, scale=_KITTI_UNITS_PER_METER, bit_depth=16)
    )
    top, bottom, left, right = (np.repeat(image.shape[:2], 2) * _GARG_CROP).astype(int)
    depth = np.zeros(image.shape[:2], np.float32)
    depth[top:bottom, left:right] = labels["depth"][top:bottom, left:right]
    camera = None
    if "camera" in ref.files:
        with wrap_read_errors(path := ref.get_path("camera")):
            matrix = np.loadtxt(path).reshape(3, 3)
        camera = parse_stored_intrinsics(path, depth.shape, matrix)
    return Sample(ref.name, image, depth, camera=camera)


def open_make3d_split(config: DataConfig, split: str) -> Dataset:
    """Opens Make3D. Its images and laser scans are resized to the standard 460x345."""
    root = get_root_directory(config)
    image_directory, scan_directory = (
        _MAKE3D_TEST_DIRECTORIES if split == "test" else _MAKE3D_TRAIN_DIRECTORIES
    )

    def locate_sample(line: str) -> SampleRef:
        name = line.removeprefix("img-").removesuffix(".jpg")
        paths = {
            "image": f"{image_directory}/img-{name}.jpg",
            "depth": f"{scan_directory}/depth_sph_corr-{name}.mat",
        }
        return SampleRef(name, paths)

    list_official_names = functools.partial(list_sorted_stems, root / image_directory, {".jpg"})
    lines = read_split_lines(config, split, train=list_official_names, test=list_official_names)
    refs, errors = resolve_sample_refs(root, lines, locate_sample)
    return Dataset(
        split, refs, _read_make3d_sample, "metric", "ray", has_boundaries=False, errors=errors
    )


def _read_make3d_sample(ref: SampleRef) -> Sample:
    image = read_image(ref.get_path("image"))
    grid = np.asarray(read_mat(ref.get_path("depth"), "Position3DGrid"))
    if grid.shape[2:] != (4,):
        raise InputError(
            f"{ref.get_path('depth')} has a grid of shape {grid.shape}; expected (55, 305, 4)."
        )
    y, x, z, distance = np.moveaxis(
        grid if len(grid) < grid.shape[1] else grid.swapaxes(0, 1), 2, 0
    )
    depth = zero_invalid_depth(distance, max_depth=_MAKE3D_MAX_DEPTH_METERS)
    # The scan spans the image, so its outermost beams give the field of view.
    half_width = np.nanmedian(np.abs(x / z)[:, [0, -1]])
    half_height = np.nanmedian(np.abs(y / z)[[0, -1]])
    cx, cy = (_MAKE3D_WIDTH - 1) / 2, (_MAKE3D_HEIGHT - 1) / 2
    return Sample(
        ref.name,
        resize_image(image, (_MAKE3D_HEIGHT, _MAKE3D_WIDTH)),
        resize_image(depth, (_MAKE3D_HEIGHT, _MAKE3D_WIDTH), Image.Resampling.NEAREST),
        camera=Camera(float(cx / half_width), float(cy / half_height), cx, cy),
    )
