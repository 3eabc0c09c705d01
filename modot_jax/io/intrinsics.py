"""Parses and checks camera parameters from flags, the Python API, configs and dataset.json."""

import logging
import math
from typing import Any

import numpy as np

from modot_jax.errors import InputError
from modot_jax.geometry import Camera

_log = logging.getLogger(__name__)

ImageSize = tuple[int, int]  # Height, width.

# A field of view up to pi is probably in radians: in degrees it implies a lens of over 650 mm. No
# rectilinear lens is wider than about 135 degrees.
_MIN_FOV_DEGREES, _MAX_FOV_DEGREES = math.pi, 150.0
_MIN_INTRINSICS_FOV_DEGREES = 1.0
_MAX_FOCAL_RATIO = 4.0  # The limit of fx / fy. It accepts a 3.3:1 KITTI frame resized to a square.
_MAX_SKEW = 0.01  # As a fraction of fx.
# Limits on the principal point's offset from the image center, as a fraction of each side.
# Hypersim's tilt-shift cameras have offsets of up to 0.40 on one axis, and 0.12 on both.
_MAX_OFFSET_ON_BOTH_AXES = 0.15
_MAX_TYPICAL_INTRINSICS_OFFSET = 0.2
# For each common permutation, the indices of fx, fy, cx and cy in the input.
_WRONG_ORDERS = {
    "the order is fx, cx, fy, cy": (0, 2, 1, 3),
    "the order is cx, cy, fx, fy": (2, 3, 0, 1),
    "cx and cy are swapped, or the image was rotated by 90 degrees": (1, 0, 3, 2),
}


class CameraError(InputError):
    """Raised if camera parameters are malformed, or inconsistent with the image size."""


def parse_camera(size: ImageSize, fov_degrees: Any, intrinsics: Any) -> Camera | None:
    """Returns the checked camera for an image of `size`, or None if neither parameter is given."""
    check_camera_parameters(fov_degrees, intrinsics)
    if intrinsics is None:
        return None if fov_degrees is None else Camera.from_fov(float(fov_degrees), *size)
    camera, stated_size = _parse_intrinsics(intrinsics)
    if cause := _find_mismatch(camera, size, stated_size):
        raise CameraError(
            f"The intrinsics {_format_intrinsics(camera)} do not match an image of width "
            f"{size[1]} and height {size[0]}: {cause}."
        )
    return camera


def parse_stored_intrinsics(path: object, size: ImageSize, intrinsics: Any) -> Camera | None:
    """Calls `parse_camera` for the contents of a file. An error names `path`."""
    try:
        return parse_camera(size, None, intrinsics)
    except CameraError as error:
        raise CameraError(f"In {path}: {error}") from error


def check_camera_parameters(fov_degrees: Any, intrinsics: Any) -> None:
    """Applies the checks of `parse_camera` that need no image."""
    if fov_degrees is not None and intrinsics is not None:
        raise CameraError("Give either fov_degrees or intrinsics, not both.")
    if fov_degrees is not None:
        _check_fov(fov_degrees)
    if intrinsics is not None:
        _parse_intrinsics(intrinsics)


def describe_camera(camera: Camera, size: ImageSize) -> str:
    """Returns the intrinsics and field of view for `size`, (height, width), as text."""
    height, width = size
    return (
        f"{_format_intrinsics(camera)} at width {width} and height {height}, horizontal field of "
        f"view {camera.get_fov_degrees(width):.1f} degrees"
    )


def log_camera(image_name: str, camera: Camera | None, size: ImageSize) -> None:
    """Logs the camera of `image_name`, or its absence, at INFO level."""
    description = describe_camera(camera, size) if camera else "none is stated"
    _log.info("Camera of %s: %s.", image_name, description)


def _format_intrinsics(camera: Camera) -> str:
    return f"fx={camera.fx:.5g}, fy={camera.fy:.5g}, cx={camera.cx:.5g}, cy={camera.cy:.5g}"


def _check_fov(fov_degrees: Any) -> None:
    try:
        value = float(fov_degrees)
    except (TypeError, ValueError):
        raise CameraError(f"fov_degrees must be one number, not {fov_degrees!r}.") from None
    if _MIN_FOV_DEGREES < value <= _MAX_FOV_DEGREES:
        return
    hint = ""
    if 0 < value <= _MIN_FOV_DEGREES:
        hint = f" If it is in radians, use {math.degrees(value):.1f}."
    elif value >= 180:
        hint = " If it is a focal length in pixels, give it in intrinsics."
    raise CameraError(
        f"fov_degrees must lie between {_MIN_FOV_DEGREES:.2f} and {_MAX_FOV_DEGREES:g}, not "
        f"{value:g}.{hint}"
    )


def _parse_intrinsics(intrinsics: Any) -> tuple[Camera, ImageSize | None]:
    """Parses (fx, fy, cx, cy), optionally followed by (width, height), or a 3x3 matrix."""
    try:
        values = np.asarray(intrinsics, float)
    except (TypeError, ValueError):
        values = np.empty(0)
    if values.shape == (3, 3):
        values = _unpack_matrix(values)
    if values.shape not in ((4,), (6,)) or not np.isfinite(values).all() or values[:2].min() <= 0:
        raise CameraError(
            "intrinsics must be fx, fy, cx, cy in pixels, with positive focal lengths, not "
            f"{intrinsics!r}."
        )
    fx, fy, cx, cy, *sides = values.tolist()
    if not all(side >= 1 and side.is_integer() for side in sides):
        raise CameraError(f"After fx, fy, cx, cy, intrinsics takes width and height, not {sides}.")
    return Camera(fx, fy, cx, cy), (int(sides[1]), int(sides[0])) if sides else None


def _unpack_matrix(matrix: np.ndarray) -> np.ndarray:
    if _is_camera_matrix(matrix):
        return matrix[[0, 1, 0, 1], [0, 1, 2, 2]]
    hint = ""
    if _is_camera_matrix(matrix.T):
        hint = " It is transposed, as in MATLAB and in Open3D's JSON files: pass its transpose."
    raise CameraError(
        "An intrinsics matrix must be [[fx, 0, cx], [0, fy, cy], [0, 0, 1]], not "
        f"{matrix.tolist()}.{hint}"
    )


def _is_camera_matrix(matrix: np.ndarray) -> bool:
    has_last_row = np.allclose(matrix[2], (0, 0, 1), atol=1e-6)
    skew = max(abs(matrix[0, 1]), abs(matrix[1, 0]))
    return bool(has_last_row and skew <= _MAX_SKEW * abs(matrix[0, 0]))


def _find_mismatch(camera: Camera, size: ImageSize, stated_size: ImageSize | None) -> str | None:
    """Returns the probable cause if `camera` is inconsistent with `size`, else None."""
    if stated_size not in (None, size):
        return f"they are stated for width {stated_size[1]} and height {stated_size[0]}"
    values = camera.fx, camera.fy, camera.cx, camera.cy
    is_too_wide = _compute_max_fov(camera, size) > _MAX_FOV_DEGREES
    if is_too_wide and max(abs(camera.cx), abs(camera.cy)) <= 1:
        return "they seem normalized. Multiply fx and cx by the width, and fy and cy by the height"
    # With a stated size, the principal point may be anywhere, as in an off-center crop.
    if stated_size is None and (
        cause := _detect_permuted_intrinsics(values, size)
        or _detect_resolution_mismatch(camera, size)
    ):
        return cause
    if is_too_wide or _compute_max_fov(camera, size) < _MIN_INTRINSICS_FOV_DEGREES:
        return (
            f"the field of view would be {_compute_max_fov(camera, size):.3g} degrees. fx and fy "
            "must be in pixels, not in millimeters or another unit of length"
        )
    if not 1 / _MAX_FOCAL_RATIO <= camera.fx / camera.fy <= _MAX_FOCAL_RATIO:
        return f"fx and fy differ by a factor of more than {_MAX_FOCAL_RATIO:g}"
    return None


def _compute_max_fov(camera: Camera, size: ImageSize) -> float:
    """Returns the larger of the horizontal and the vertical field of view, in degrees."""
    return math.degrees(2 * math.atan(max(size[1] / camera.fx, size[0] / camera.fy) / 2))


def _detect_permuted_intrinsics(values: tuple[float, ...], size: ImageSize) -> str | None:
    """Returns an error description if a permutation of `values` is much more plausible."""
    offset = _compute_intrinsics_offset(values, size)
    if offset <= _MAX_TYPICAL_INTRINSICS_OFFSET:
        return None
    for cause, indices in _WRONG_ORDERS.items():
        reordered = tuple(values[index] for index in indices)
        if _compute_intrinsics_offset(reordered, size) < min(
            offset / 2, _MAX_TYPICAL_INTRINSICS_OFFSET
        ):
            return f"probably {cause}. The expected order is fx, fy, cx, cy"
    return None


def _compute_intrinsics_offset(values: tuple[float, ...], size: ImageSize) -> float:
    """Returns 0 for square pixels and a centered principal point, and 1 for one on the border."""
    fx, fy, cx, cy = values
    if min(fx, fy) <= 0:
        return math.inf
    offsets = _compute_offsets(cx, cy, size)
    return max(abs(math.log(fx / fy)), *(2 * abs(offset) for offset in offsets))


def _compute_offsets(cx: float, cy: float, size: ImageSize) -> tuple[float, float]:
    """Returns the principal point's offset from the image center, as fractions of each side."""
    return (cx + 0.5) / size[1] - 0.5, (cy + 0.5) / size[0] - 0.5


def _detect_resolution_mismatch(camera: Camera, size: ImageSize) -> str | None:
    """Detects intrinsics of another resolution, by the principal point's diagonal offset."""
    offsets = _compute_offsets(camera.cx, camera.cy, size)
    is_outside = max(map(abs, offsets)) > 0.5
    is_diagonal = max(offsets) < -_MAX_OFFSET_ON_BOTH_AXES or (
        min(offsets) > _MAX_OFFSET_ON_BOTH_AXES
    )
    if not (is_outside or is_diagonal):
        return None
    if min(camera.cx, camera.cy) <= 0:
        return "cx and cy must be measured from the top left pixel, not from the image center"
    return (
        f"the principal point is {'outside the image' if is_outside else 'far from the center'}. "
        f"They probably belong to a width of about {2 * camera.cx + 1:.0f} and a height of about "
        f"{2 * camera.cy + 1:.0f}: scale them with the image"
    )
