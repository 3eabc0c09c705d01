"""Finds and reads the saved depth and boundary predictions of any model."""

import collections
import dataclasses
import threading
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from modot_jax.errors import InputError, format_truncated_list
from modot_jax.geometry import Camera, DepthKind, DepthUnit
from modot_jax.io.arrays import ARRAY_FORMATS, ARRAY_SUFFIXES, read_stored_array
from modot_jax.io.depth import get_depth_channel, resolve_scale
from modot_jax.io.filesystem import DATA_SUFFIXES, split_suffix, walk_files
from modot_jax.io.images import IMAGE_SUFFIXES
from modot_jax.io.intrinsics import parse_stored_intrinsics
from modot_jax.io.lists import normalize_name

_MAX_MEDIAN_PROBABILITY = 0.9  # Above this, a map that also has values below 0.5 is inverted.
# By item size in bytes: an unsigned map with a higher value uses the full range of its dtype.
_MAX_AMBIGUOUS_VALUES = {1: 1, 2: 255}


@dataclasses.dataclass(frozen=True)
class FileFormat:
    """The properties of prediction files that their metadata may not specify."""

    name_suffix: str = ""  # Follows the sample name, such as "_ob".
    inverted: bool = False  # Dark boundaries on white, or 1 / depth.
    integer_scale: float | None = None  # Units per metre of integer files.
    scale: float | None = None  # Units per metre of files of any dtype.
    kind: DepthKind | None = None  # None: the stored kind, or else that of the ground truth.


@dataclasses.dataclass(frozen=True)
class SavedDepth:
    """A depth prediction, and the metadata of its file."""

    values: np.ndarray  # (H, W) float32, in `unit`.
    unit: DepthUnit
    kind: DepthKind | None
    camera: Camera | None
    has_target_unit: bool  # The evaluation that saved it used no alignment.
    has_stored_unit: bool  # True for the files that modot writes.


def match_predictions(directory: Path, names: Sequence[str], name_suffix: str) -> dict[str, Path]:
    """Returns the prediction file of each sample name. `a.png.npz` matches `a` and `a.png`.

    Raises `InputError` if a name has no file, or more than one.
    """
    if not directory.is_dir():
        raise InputError(f"--predictions {directory} is not a directory. Check the path.")
    candidates, unsupported = collections.defaultdict(list), {}
    relative_paths = set(walk_files(directory))
    for relative_path in relative_paths:
        stem, suffix = split_suffix(normalize_name(relative_path))
        if f"{relative_path}.npz" in relative_paths:
            continue  # An input image of `modot predict`, in the same directory as its output.
        if suffix in ARRAY_SUFFIXES:
            image_stem, image_suffix = split_suffix(stem)
            for key in (stem, image_stem) if image_suffix in IMAGE_SUFFIXES else (stem,):
                candidates[key].append(directory / relative_path)
        elif suffix in DATA_SUFFIXES:
            unsupported[stem] = relative_path
    keys = {name: normalize_name(name + name_suffix) for name in names}
    if missing := [name for name in names if keys[name] not in candidates]:
        advice = "Add the files, or pass --suffix or --list."
        if unreadable := [unsupported[keys[name]] for name in missing if keys[name] in unsupported]:
            advice = (
                f"These files have an unsupported format: {format_truncated_list(unreadable)}. "
                f"Convert them to {ARRAY_FORMATS}."
            )
        raise InputError(
            f"{directory} has no prediction for {len(missing)} of the {len(names)} images: "
            f"{format_truncated_list(missing)}. {advice}"
        )
    for name, key in keys.items():
        if len(paths := candidates[key]) > 1:
            raise InputError(
                f"{len(paths)} prediction files match sample {name}: "
                f"{format_truncated_list(sorted(paths))}. Keep only one."
            )
    return {name: candidates[key][0] for name, key in keys.items()}


def read_depth(path: Path, file_format: FileFormat) -> SavedDepth:
    """Reads a dense depth prediction. Unlike ground truth, it has no no-data marker.

    Raises `InputError` if `file_format` contradicts the file's metadata.
    """
    stored = read_stored_array(path, "depth")
    values, metadata = get_depth_channel(stored), stored.metadata
    is_integer = values.dtype.kind != "f"
    scale = resolve_scale(stored, file_format.integer_scale, file_format.scale)
    unit: DepthUnit = "relative" if is_integer and not scale else "metres"
    if metadata.get("unit") in ("relative", "affine") and not file_format.scale:
        unit = metadata["unit"]
    has_stored_unit = metadata.get("unit") in ("metres", "relative", "affine")
    if file_format.inverted and has_stored_unit:
        raise InputError(f"The metadata of {path} specifies depth, not 1 / depth. Omit --invert.")
    kind = file_format.kind
    if kind is None and metadata.get("kind") in ("planar", "ray"):
        kind = metadata["kind"]
    camera, intrinsics = None, metadata.get("intrinsics", ())
    if metadata.get("camera_source") in ("given", "exif"):
        if np.shape(intrinsics) == (4,):  # With the image size, an off-center crop is accepted.
            intrinsics = (*intrinsics, *values.shape[::-1])
        camera = parse_stored_intrinsics(path, values.shape, intrinsics)
    values = values.astype(np.float32) / np.float32(scale or 1)
    with np.errstate(divide="ignore"):
        values = 1 / values if file_format.inverted else values
    has_target_unit = metadata.get("alignment") == "none"
    return SavedDepth(values, unit, kind, camera, has_target_unit, has_stored_unit)


class ProbabilityReader:
    """Reads the boundary maps at `paths`, with one value range for all files of a bit depth.

    Unsigned 8-bit and 16-bit maps use the full range of their dtype, unless all of them have only
    the values 0 and 1. The reader is thread-safe.
    """

    def __init__(self, paths: Collection[Path], inverted: bool) -> None:
        self._paths, self._inverted = paths, inverted
        self._max_values: dict[int, int] = {}  # By item size.
        self._lock = threading.Lock()

    def read_probability(self, path: Path) -> np.ndarray:
        """Returns (H, W) float32 values. Raises `InputError` for a wrong polarity or bit depth."""
        values, max_value = _read_boundary_values(path), 1
        if values.dtype.kind == "u" and values.itemsize in _MAX_AMBIGUOUS_VALUES:
            with self._lock:
                if values.itemsize not in self._max_values:
                    self._max_values[values.itemsize] = self._infer_max_value(values.itemsize)
            max_value = self._max_values[values.itemsize]
        values = values.astype(np.float32)
        probability = (max_value - values if self._inverted else values) / np.float32(max_value)
        fraction = np.mean(probability > _MAX_MEDIAN_PROBABILITY)
        if fraction > 0.5 and probability.min() < 0.5 and probability.max() <= 1:
            advice = "Omit --invert" if self._inverted else "For dark lines on white, pass --invert"
            raise InputError(f"{path} marks {fraction:.0%} of its pixels as boundaries. {advice}.")
        return probability

    def _infer_max_value(self, item_size: int) -> int:
        """Returns the value of probability 1. Reads files only until one is unambiguous."""
        peak_value, peak_path = 0, None
        for path in self._paths:
            values = _read_boundary_values(path)
            if values.dtype.kind != "u" or values.itemsize != item_size:
                continue
            if (value := int(values.max())) > _MAX_AMBIGUOUS_VALUES[item_size]:
                return int(np.iinfo(values.dtype).max)
            if value > peak_value:
                peak_value, peak_path = value, path
        if peak_value > 1:
            raise InputError(
                f"The 16-bit boundary maps have a maximum of {peak_value} (in {peak_path}), but "
                "probability 1 is 65535. Save them as uint8, or scale them to 0..65535."
            )
        return 1


def _read_boundary_values(path: Path) -> np.ndarray:
    return read_stored_array(path, "boundary").get_single_channel()
