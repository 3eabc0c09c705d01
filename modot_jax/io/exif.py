"""Parses the EXIF focal length, and rejects it if a crop or resize may have invalidated it."""

import math
from collections.abc import Mapping
from typing import Any

from PIL.ExifTags import Base as Tag

from modot_jax.geometry import Camera
from modot_jax.io.intrinsics import CameraError, ImageSize, parse_camera

_FILM_DIAGONAL_MM = math.hypot(36, 24)
_MM_PER_RESOLUTION_UNIT = {2: 25.4, 3: 10.0, 4: 1.0}
_SENSOR_ASPECT_RATIOS = (4 / 3, 3 / 2, 16 / 9)
_ASPECT_RATIO_TOLERANCE = 0.02
_MIN_SENSOR_WIDTH_MM, _MAX_SENSOR_WIDTH_MM = 2.5, 60.0
_MIN_FULL_FRAME_WIDTH_MM = 34.0


def parse_exif_camera(tags: Mapping[int, Any], size: ImageSize) -> Camera | None:
    """Returns a centered camera from the Exif IFD `tags`, or None if they have no focal length.

    Raises `CameraError` with the reason if the focal length may be invalid for an image of `size`.
    """
    equivalent_mm = _get_number(tags, Tag.FocalLengthIn35mmFilm)  # 0 means unknown.
    if not (equivalent_mm or _get_number(tags, Tag.FocalLength)):
        return None
    tagged_size = _get_number(tags, Tag.ExifImageHeight), _get_number(tags, Tag.ExifImageWidth)
    _check_uncropped(size, tagged_size)
    if equivalent_mm:
        focal_px = equivalent_mm / _FILM_DIAGONAL_MM * math.hypot(*size)
    else:
        sensor_width_mm = _compute_sensor_width_mm(tags, size, tagged_size)
        focal_px = _get_number(tags, Tag.FocalLength) / sensor_width_mm * max(size)
    return parse_camera(size, None, (focal_px, focal_px, (size[1] - 1) / 2, (size[0] - 1) / 2))


def _get_number(tags: Mapping[int, Any], tag: Tag) -> float:
    """Returns 0 for a tag that is absent, malformed or not positive."""
    try:
        value = float(tags[tag])
    except (KeyError, TypeError, ValueError, ZeroDivisionError):
        return 0.0
    return value if 0 < value < math.inf else 0.0


def _check_uncropped(size: ImageSize, tagged_size: tuple[float, float]) -> None:
    """Raises `CameraError` if the aspect ratio indicates a crop. Size tags may be rewritten."""
    if all(tagged_size) and not _has_aspect_ratio(size, max(tagged_size) / min(tagged_size)):
        raise CameraError(
            f"The tags are for width {tagged_size[1]:g} and height {tagged_size[0]:g}, so the "
            "image was cropped or stretched."
        )
    if not any(_has_aspect_ratio(size, ratio) for ratio in _SENSOR_ASPECT_RATIOS):
        raise CameraError("The aspect ratio is not 4:3, 3:2 or 16:9, so the image may be cropped.")


def _has_aspect_ratio(size: ImageSize, ratio: float) -> bool:
    expected_short_side = max(size) / ratio
    return abs(min(size) - expected_short_side) <= max(_ASPECT_RATIO_TOLERANCE * min(size), 1)


def _compute_sensor_width_mm(
    tags: Mapping[int, Any], size: ImageSize, tagged_size: tuple[float, float]
) -> float:
    """Returns pixel pitch x tagged width, which is valid only for the capture resolution.

    An editor that resizes an image and updates its size tags keeps the pixel pitch, so the sensor
    width would be underestimated.
    """
    resolution = _get_number(tags, Tag.FocalPlaneXResolution)
    unit = _get_number(tags, Tag.FocalPlaneResolutionUnit) or 2
    if not (resolution and all(tagged_size) and unit in _MM_PER_RESOLUTION_UNIT):
        raise CameraError("The tags have no 35 mm equivalent focal length and no sensor size.")
    tagged_width = max(tagged_size)
    sensor_width_mm = tagged_width / resolution * _MM_PER_RESOLUTION_UNIT[int(unit)]
    if capture_width := _get_capture_width(tags[Tag.FocalPlaneXResolution]):
        is_capture_size = math.isclose(capture_width, tagged_width, rel_tol=0.02)
    else:
        # The tags have the capture size if they differ from the image size, or imply at least a
        # full-frame sensor, which downscaling cannot produce.
        is_capture_size = tagged_width != max(size) or sensor_width_mm >= _MIN_FULL_FRAME_WIDTH_MM
    if not (is_capture_size and _MIN_SENSOR_WIDTH_MM <= sensor_width_mm <= _MAX_SENSOR_WIDTH_MM):
        raise CameraError(
            f"The pixel pitch implies a sensor width of {sensor_width_mm:.2g} mm, and may predate "
            "a resize or a crop."
        )
    return sensor_width_mm


def _get_capture_width(resolution: Any) -> int | None:
    """Returns the width in Canon's resolution tag: 1000 x pixels / mils, such as 5184000/905."""
    numerator = getattr(resolution, "numerator", 0)
    is_unreduced = numerator >= 320_000 and numerator % 1000 == 0
    # A power-of-ten denominator indicates a decimal value, not Canon's encoding.
    if is_unreduced and not math.log10(resolution.denominator).is_integer():
        return int(numerator // 1000)
    return None
