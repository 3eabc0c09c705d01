"""Reads the image and label files of one sample, and aligns them pixel for pixel."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from modot_jax.errors import InputError
from modot_jax.geometry import Camera
from modot_jax.io import arrays, images
from modot_jax.io.arrays import read_stored_array
from modot_jax.io.decoding import ORIENTATION_TRANSFORMS, ShapeError, apply_orientation
from modot_jax.io.depth import get_depth_channel
from modot_jax.io.exif import parse_exif_camera
from modot_jax.io.intrinsics import CameraError

LabelReader = Callable[[Path], np.ndarray]

_MIN_DISPARITY_FRACTION = 1 / 510  # Of the maximum disparity: half an 8-bit quantization step.


class SampleArrays(NamedTuple):
    """The decoded files of one sample."""

    image: np.ndarray  # Empty if there is no image file.
    labels: dict[str, np.ndarray]  # By role.
    depth_orientation: int  # The image's EXIF orientation if it was applied to the depth, or 1.
    exif_camera: Camera | None  # For the image in its displayed orientation.


def read_sample_arrays(
    paths: Mapping[str, str], **readers: LabelReader
) -> tuple[np.ndarray, dict[str, np.ndarray], int]:
    """Returns the image, the labels and the depth orientation of `read_aligned_arrays`.

    Raises `ShapeError` if the size of a label differs from that of the image.
    """
    image, labels, depth_orientation, _ = read_aligned_arrays(paths, **readers)
    check_sizes(paths, image, **labels)
    return image, labels, depth_orientation


def read_aligned_arrays(paths: Mapping[str, str], **readers: LabelReader) -> SampleArrays:
    """Reads each role that has a path, in the orientation in which the image is displayed.

    Raises `InputError` if a file is unreadable, or the orientation of a label is ambiguous.
    """
    image, orientation, exif_camera = np.empty(0), 1, None
    if "image" in paths:
        decoded = images.open_image(Path(paths["image"]))
        image = images.convert_to_rgb_array(decoded)
        orientation = decoded.info["applied_orientation"]
        exif_camera = find_exif_camera(decoded)
    labels = {role: read(Path(paths[role])) for role, read in readers.items() if role in paths}
    depth_orientation = 1
    for role, values in labels.items() if orientation != 1 else ():
        if _is_in_stored_orientation(paths, role, values.shape[:2], image.shape[:2], orientation):
            orient = _orient_normals if role == "normals" else apply_orientation
            labels[role] = orient(values, orientation)
            depth_orientation = orientation if role == "depth" else depth_orientation
    return SampleArrays(image, labels, depth_orientation, exif_camera)


def find_exif_camera(image: Image.Image) -> Camera | None:
    """Returns the camera of an image from `open_image`, or None if its tags have no valid one."""
    try:
        return parse_exif_camera(image.info["camera"], (image.height, image.width))
    except CameraError:
        return None


def check_sizes(paths: Mapping[str, str], image: np.ndarray, **labels: np.ndarray) -> None:
    """Raises `ShapeError` unless each label is (H, W), or (H, W, 3) for normals."""
    for role, values in labels.items():
        expected = image.shape if role == "normals" else image.shape[:2]
        if values.shape != expected:
            raise ShapeError(
                f"{paths[role]} has shape {values.shape}, but {paths['image']} needs {expected}. "
                "Save both at the same size."
            )


def get_oriented_camera(
    get_camera: Callable[[int, int], Camera | None], shape: tuple[int, ...], orientation: int
) -> Camera | None:
    """Returns the camera of a depth map that has `shape` after `orientation` was applied.

    `get_camera` takes the height and width of the depth map as it is stored.
    """
    swap_axes, flip_y, flip_x = ORIENTATION_TRANSFORMS[orientation]
    height, width = shape
    camera = get_camera(width, height) if swap_axes else get_camera(height, width)
    if camera is None or orientation == 1:
        return camera
    fx, fy, cx, cy = camera.fx, camera.fy, camera.cx, camera.cy
    if swap_axes:
        fx, fy, cx, cy = fy, fx, cy, cx
    return Camera(fx, fy, width - 1 - cx if flip_x else cx, height - 1 - cy if flip_y else cy)


def _is_in_stored_orientation(
    paths: Mapping[str, str],
    role: str,
    label_shape: tuple[int, ...],
    image_shape: tuple[int, ...],
    orientation: int,
) -> bool:
    """Returns whether a label matches the image's stored, not its displayed, orientation."""
    if arrays.read_orientation(Path(paths[role])) != 1:
        return False  # The label's own tag has been applied.
    swap_axes = ORIENTATION_TRANSFORMS[orientation][0]
    if swap_axes and image_shape[0] != image_shape[1]:
        return label_shape == image_shape[::-1]
    raise InputError(
        f"{paths['image']} has EXIF orientation {orientation} and {paths[role]} has none, so their "
        "alignment is ambiguous. If the label matches the stored pixels, remove the tag "
        "(exiftool -Orientation= IMAGE). If it matches the displayed image, rotate the pixels "
        "(mogrify -auto-orient IMAGE)."
    )


def _orient_normals(normals: np.ndarray, orientation: int) -> np.ndarray:
    """Applies an EXIF orientation to a normal map and to its vectors (x right, y up)."""
    swap_axes, flip_y, flip_x = ORIENTATION_TRANSFORMS[orientation]
    x, y, z = np.moveaxis(apply_orientation(normals, orientation), -1, 0)
    if swap_axes:
        x, y = -y, -x
    return np.dstack([-x if flip_x else x, -y if flip_y else y, z])


def read_disparity(path: Path) -> np.ndarray:
    """Returns (H, W) disparity as stored. Zero is valid; NaN and infinity are missing values."""
    return get_depth_channel(read_stored_array(path, "disparity"))


def convert_disparity_to_depth(disparity: np.ndarray, valid_mask: np.ndarray | None) -> np.ndarray:
    """Inverts (H, W) disparity of unknown scale and shift, after normalizing it to be positive.

    Returns float32 depth, which is 0 where `disparity` is not finite or `valid_mask` is False.
    """
    disparity = disparity.astype(np.float32)
    is_valid = np.isfinite(disparity)
    # The caller reports a shape mismatch.
    if valid_mask is not None and valid_mask.shape == is_valid.shape:
        is_valid &= valid_mask
    disparity = np.where(is_valid, disparity - disparity.min(where=is_valid, initial=0), 0)
    return is_valid / (disparity / (disparity.max() or 1) + np.float32(_MIN_DISPARITY_FRACTION))
