"""Hypersim and OB-Hypersim, with their frame names, per-scene cameras and official split."""

import csv
import dataclasses
import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from modot_jax.config.schema import DataConfig
from modot_jax.data import sample_files
from modot_jax.data.dataset import EXTRA_ROLES, Dataset, Sample, SampleRef
from modot_jax.data.datasets.split_lists import (
    AUTHORS_REPOSITORY,
    get_root_directory,
    read_split_lines,
    resolve_sample_refs,
)
from modot_jax.errors import InputError
from modot_jax.geometry import Camera
from modot_jax.io.arrays import read_hdf5
from modot_jax.io.decoding import wrap_read_errors
from modot_jax.io.depth import zero_invalid_depth
from modot_jax.io.filesystem import DirectoryCache, find_first_match
from modot_jax.io.images import read_image
from modot_jax.io.lists import read_list
from modot_jax.io.masks import read_boundary

CAMERAS_FILE = "metadata_camera_parameters.csv"
SPLIT_FILE = "metadata_images_split_scene_v1.csv"
REPOSITORY = "https://github.com/apple/ml-hypersim"
_REPOSITORY_DIRECTORIES = {
    CAMERAS_FILE: "contrib/mikeroberts3000",
    SPLIT_FILE: "evermotion_dataset/analysis",
}
_LINE_PATTERN = re.compile(r"hypersim/([\w-]+)/([\w-]+)/tonemap/(\d+)")
_NOMINAL_FOV_DEGREES = 60.0

HYPERSIM_DOWNLOAD_HINT = f"{REPOSITORY} has the download script. data.root must contain ai_*/."
_GEOMETRY_FILES = {
    "depth": "depth_meters",
    "normals": "normal_cam",
    "instances": "semantic_instance",
    "semantics": "semantic",
}
_GAMMA = 2.2
_REFERENCE_PERCENTILE, _TARGET_BRIGHTNESS = 90, 0.8
_MIN_REFERENCE_BRIGHTNESS = 1e-4

OB_HYPERSIM_DOWNLOAD_HINT = (
    f"OB-Hypersim is in the Baidu share linked from {AUTHORS_REPOSITORY}, and "
    "`modot data build-ob-hypersim` rebuilds it from public Hypersim."
)
# Relative to the root. It exists if modot generated the labels.
REBUILT_MARKER_FILE = "hypersim/REBUILT.txt"


class FrameName(NamedTuple):
    """Identifies one Hypersim frame."""

    scene: str
    camera: str
    number: str

    @classmethod
    def from_line(cls, line: str) -> Self:
        """Parses a line of a split list. Raises `ValueError` if it is malformed."""
        if not (match := _LINE_PATTERN.fullmatch(line)):
            raise ValueError(f"{line!r} must have the form hypersim/ai_001_001/cam_00/tonemap/0000")
        return cls(*match.groups())

    @property
    def line(self) -> str:
        """The name in the format of the MoDOT authors' split lists."""
        return f"hypersim/{self.scene}/{self.camera}/tonemap/{self.number}"


class NominalCamera(Camera):
    """A placeholder for a scene's camera, used if the camera table is missing.

    Its field of view is within 2.2 degrees of every scene's, which suffices for a model's metadata.
    Computing its rays raises an error, since they are incorrect for tilt-shift scenes.
    """

    @property
    def pixel_to_ray(self) -> np.ndarray:
        raise InputError(
            "Converting or labeling Hypersim's depth needs each scene's camera. Copy "
            f"{_REPOSITORY_DIRECTORIES[CAMERAS_FILE]}/{CAMERAS_FILE} from {REPOSITORY} to "
            "data.root, or set data.hypersim_metadata to a clone of that repository."
        )


@dataclasses.dataclass(frozen=True)
class CameraTable:
    """Each scene's matrix from (u, v, 1), with u and v in -1..1, to a ray."""

    by_scene: dict[str, np.ndarray] | None  # None if the table is missing.

    @classmethod
    def from_csv(cls, path: Path | None) -> Self:
        """Reads `CAMERAS_FILE`. With no `path`, every scene gets a `NominalCamera`."""
        if path is None:
            return cls(None)
        names = [f"M_cam_from_uv_{row}{column}" for row in range(3) for column in range(3)]
        with wrap_read_errors(path):
            matrices = {
                row["scene_name"]: [float(row[name]) for name in names]
                for row in _read_csv_rows(path)
            }
        return cls({scene: np.reshape(values, (3, 3)) for scene, values in matrices.items()})

    def get_camera(self, line: str, height: int, width: int) -> Camera:
        """Returns the camera of a split list's `line`. Raises `InputError` for an unknown scene."""
        if self.by_scene is None:
            return NominalCamera.from_fov(_NOMINAL_FOV_DEGREES, height, width)
        if (scene := FrameName.from_line(line).scene) not in self.by_scene:
            raise InputError(
                f"{CAMERAS_FILE} has no camera for scene {scene}. Use the file from {REPOSITORY}."
            )
        pixel_to_uv = [[2 / width, 0, 1 / width - 1], [0, -2 / height, 1 - 1 / height], [0, 0, 1]]
        return Camera.from_matrix(self.by_scene[scene] @ pixel_to_uv)


def find_metadata(config: DataConfig, name: str) -> Path | None:
    """Searches `data.hypersim_metadata`, or else `data.root`, for the file `name`.

    It may be in that directory or a subdirectory, directly or at its path in Hypersim's repository.
    """
    directory = Path(config.hypersim_metadata or config.root).expanduser()
    clone_path = f"{_REPOSITORY_DIRECTORIES[name]}/{name}"
    return find_first_match(directory, name, f"*/{name}", clone_path, f"*/{clone_path}")


def find_camera_file(config: DataConfig) -> Path | None:
    """Returns the path of `CAMERAS_FILE`, or None if it is absent."""
    return find_metadata(config, CAMERAS_FILE)


def require_metadata(config: DataConfig, name: str) -> Path:
    """Like `find_metadata`, but raises `InputError` if the file is absent."""
    if path := find_metadata(config, name):
        return path
    raise InputError(
        f"There is no {name} in {config.hypersim_metadata or config.root}. Copy it there from "
        f"{_REPOSITORY_DIRECTORIES[name]}/ of {REPOSITORY}, or set data.hypersim_metadata to a "
        "clone of that repository."
    )


def read_official_split(path: Path, split: str) -> list[FrameName]:
    """Returns the frames of `split` from the `SPLIT_FILE` at `path`."""
    with wrap_read_errors(path):
        return [
            FrameName(row["scene_name"], row["camera_name"], f"{int(row['frame_id']):04d}")
            for row in _read_csv_rows(path)
            if row["split_partition_name"] == split
        ]


def _read_csv_rows(path: Path) -> Iterator[dict[str, str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        yield from csv.DictReader(file, restval="")


def open_hypersim_split(config: DataConfig, split: str) -> Dataset:
    """Opens Hypersim as published, without boundaries. Split lists have OB-Hypersim's format.

    An official split is reduced to the downloaded frames, and its name then states their count.
    """
    root, directory_cache = get_root_directory(config), DirectoryCache()
    cameras = CameraTable.from_csv(require_metadata(config, CAMERAS_FILE))

    def locate_sample(line: str) -> SampleRef:
        scene, camera, number = FrameName.from_line(line)
        prefix = f"{scene}/images/scene_{camera}"
        image = f"{prefix}_final_preview/frame.{number}.tonemap.jpg"
        if not directory_cache.find_file(f"{root}/{image}"):
            image = f"{prefix}_final_hdf5/frame.{number}.color.hdf5"
        geometry_prefix = f"{prefix}_geometry_hdf5/frame.{number}"
        paths = {role: f"{geometry_prefix}.{name}.hdf5" for role, name in _GEOMETRY_FILES.items()}
        return SampleRef(line, {"image": image} | paths)

    def is_downloaded(line: str) -> bool:
        return any(
            directory_cache.find_file(f"{root}/{path}")
            for path in locate_sample(line).files.values()
        )

    if config.get_split_list(split):
        lines = read_split_lines(config, split)
    else:
        path = require_metadata(config, SPLIT_FILE)
        official_lines = [name.line for name in read_official_split(path, split)]
        downloaded_lines = [line for line in official_lines if is_downloaded(line)]
        lines = read_split_lines(
            config, split, **({split: lambda: downloaded_lines} if downloaded_lines else {})
        )
        if len(lines) < len(official_lines):
            split = f"{split} ({len(lines)} of its {len(official_lines)} frames)"
    refs, errors = resolve_sample_refs(root, lines, locate_sample, EXTRA_ROLES)
    read = functools.partial(_read_hypersim_sample, cameras)
    return Dataset(
        split,
        refs,
        read,
        "metric",
        "ray",
        has_boundaries=False,
        missing_depth_is_background=True,
        errors=errors,
    )


def apply_tone_mapping(radiance: np.ndarray, has_geometry: np.ndarray) -> np.ndarray:
    """Converts linear (H, W, 3) radiance to uint8, with Hypersim's own tone mapping.

    The exposure is computed over the pixels where the (H, W) mask `has_geometry` is True.
    """
    radiance = np.nan_to_num(radiance.astype(np.float32), posinf=float(np.finfo(np.float16).max))
    gain = 1.0
    if has_geometry.any():
        brightness = radiance @ np.array([0.3, 0.59, 0.11], np.float32)
        reference = float(np.percentile(brightness[has_geometry], _REFERENCE_PERCENTILE))
        gain = (
            _TARGET_BRIGHTNESS**_GAMMA / reference
            if reference >= _MIN_REFERENCE_BRIGHTNESS
            else 0.0
        )
    return (255 * np.clip(gain * radiance, 0, 1) ** (1 / _GAMMA) + 0.5).astype(np.uint8)


def _read_hypersim_sample(cameras: CameraTable, ref: SampleRef) -> Sample:
    labels = {role: read_hdf5(ref.get_path(role)) for role in _GEOMETRY_FILES if role in ref.files}
    is_radiance = ref.files["image"].lower().endswith(".hdf5")
    image = (read_hdf5 if is_radiance else read_image)(ref.get_path("image"))
    if image.shape[2:] != (3,):
        raise InputError(f"{ref.files['image']} has shape {image.shape}; expected (H, W, 3).")
    sample_files.check_sizes(ref.files, image, **labels)
    depth = zero_invalid_depth(labels.pop("depth"))
    extra_labels: dict[str, Any] = {
        role: values.astype(np.float32 if role == "normals" else np.int32)
        for role, values in labels.items()
    }
    image = apply_tone_mapping(image, depth > 0) if is_radiance else image
    return Sample(
        ref.name, image, depth, camera=cameras.get_camera(ref.name, *depth.shape), **extra_labels
    )


def open_ob_hypersim_split(config: DataConfig, split: str) -> Dataset:
    """Opens the authors' OB-Hypersim, or one from `modot data build-ob-hypersim`."""
    root = get_root_directory(config)
    is_rebuilt = (root / REBUILT_MARKER_FILE).exists()
    official_lists = {"train": None, "test": None}
    if is_rebuilt and (rebuilt_list := root / f"hypersim/{split}.txt").exists():
        lines = read_split_lines(config, split, **{split: lambda: read_list(rebuilt_list)})
    else:
        lines = read_split_lines(config, split, **official_lists)
    refs, errors = resolve_sample_refs(root, lines, locate_ob_hypersim_sample)
    read = functools.partial(
        _read_ob_hypersim_sample, CameraTable.from_csv(find_camera_file(config))
    )
    return Dataset(
        split, refs, read, "metric", "ray",
        missing_depth_is_background=True, has_own_labels=is_rebuilt, errors=errors,
    )  # fmt: skip


def locate_ob_hypersim_sample(line: str) -> SampleRef:
    """Returns the relative paths for a line such as hypersim/ai_001_001/cam_00/tonemap/0000."""
    scene, camera, number = FrameName.from_line(line)
    directory = f"hypersim/{scene}/{camera}"
    return SampleRef(
        line,
        {
            "image": f"{directory}/tonemap/{number}.jpg",
            "depth": f"{directory}/depth_hdf5/{number}.hdf5",
            "boundary": f"{directory}/ob/{number}.png",
            "contour": f"{directory}/instance_contour/{number}.png",
        },
    )


def _read_ob_hypersim_sample(cameras: CameraTable, ref: SampleRef) -> Sample:
    image, labels, _ = sample_files.read_sample_arrays(
        ref.files, depth=read_hdf5, boundary=read_boundary, contour=read_boundary
    )
    depth = zero_invalid_depth(labels["depth"])
    camera = cameras.get_camera(ref.name, *depth.shape)
    return Sample(ref.name, image, depth, labels["boundary"] | labels["contour"], camera=camera)
