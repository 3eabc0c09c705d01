"""The reader of depth labels. No-data markers become 0."""

import math
from pathlib import Path

import numpy as np

from modot_jax.errors import InputError
from modot_jax.io.arrays import StoredArray, read_stored_array
from modot_jax.io.decoding import open_with_pillow

_INTEGER_SUFFIXES = (".bmp", ".pgm", ".png")
_MIN_8_BIT_RANGE_METERS = 2.0
_FLOAT16_MAX = 65504.0
_INFINITE_DEPTH = 1e9  # Blender's background is 1e10.
# Each pair is a minimum depth and a minimum ratio to the nearest depth. The ratio prevents depth in
# millimetres from being classified as background.
_SKY_DEPTH, _SKY_RATIO = 10_000.0, 1000.0
_FAR_PLANE_DEPTH, _FAR_PLANE_RATIO = 100.0, 20.0
_MIN_FAR_PLANE_FRACTION = 0.001


def read_depth(
    path: Path,
    integer_scale: float | None = None,
    *,
    scale: float | None = None,
    is_metric: bool = True,
    kind: str | None = None,
    bit_depth: int | None = None,
) -> np.ndarray:
    """Returns (H, W) float32 depth, with 0 where there is no measurement.

    `resolve_scale` describes `integer_scale` and `scale`. Without either, floats are returned as
    stored, and integers, unless `is_metric`, as fractions of their range. A file is rejected if
    it contradicts `is_metric`, `kind` or `bit_depth`.
    """
    stored = read_stored_array(path, "depth")
    values = get_depth_channel(stored)
    is_float = values.dtype.kind == "f"
    if bit_depth and (is_float or 8 * values.itemsize != bit_depth):
        raise InputError(f"{path} holds {values.dtype}, not integers of {bit_depth} bits.")
    _check_metadata(stored, is_metric, kind)
    units_per_meter = resolve_scale(stored, integer_scale, scale)
    if is_float:
        depth = zero_invalid_depth(values)
        return remove_far_plane(depth / np.float32(units_per_meter) if units_per_meter else depth)
    if not units_per_meter and is_metric:
        raise InputError(
            f"{path} holds {values.dtype} without a scale. For millimetres, set "
            "png_units_per_metre (--depth-scale) to 1000. Otherwise it must be float metres."
        )
    is_valid = values > 0
    # An 8-bit map without a scale is normalized by its maximum, so 255 is a measurement.
    if units_per_meter or values.itemsize > 1:
        is_valid &= values != np.iinfo(values.dtype).max
    if values.itemsize > 2 and values.max() == np.iinfo(np.uint16).max:
        is_valid &= values != np.iinfo(np.uint16).max
    depth = values.astype(np.float32)  # Modified in place, for loader throughput.
    if units_per_meter:
        depth /= np.float32(units_per_meter)
    else:  # Decodes to bin centers, since these files are quantized with floor().
        depth += 0.5
        depth /= 255 if values.itemsize == 1 else 65535
    depth[~is_valid] = 0
    return remove_far_plane(depth)


def get_depth_channel(stored: StoredArray) -> np.ndarray:
    """Returns the (H, W) values of a depth or disparity file. Rejects a binary mask."""
    values = stored.get_single_channel()
    if values.dtype == bool:
        raise InputError(f"{stored.path} holds a binary mask, not depth.")
    return values


def resolve_scale(
    stored: StoredArray, integer_scale: float | None, scale: float | None
) -> float | None:
    """Returns a file's scale in units per metre, or None if it is unspecified.

    `scale` applies to every file, and must agree with a scale in the file's own metadata.
    `integer_scale` applies to integer files without such metadata.
    """
    embedded_scale = _parse_scale(stored.metadata.get("depth_scale"))
    is_float = stored.values.dtype.kind == "f"
    # Only modot's files store a unit. In others, such as RealSense's, it may be metres per unit.
    is_foreign = "unit" not in stored.metadata
    if embedded_scale and is_foreign:
        embedded_scale = max(embedded_scale, 1 / embedded_scale)
    stated_scale = scale or (integer_scale if is_foreign and not is_float else None)
    if (
        stated_scale
        and embedded_scale
        and not math.isclose(stated_scale, embedded_scale, rel_tol=1e-5)
    ):
        raise InputError(
            f"{stored.path} states a depth_scale of {embedded_scale:g} units per metre, not "
            f"{stated_scale:g}. Omit the scale option, or correct it."
        )
    if is_float:
        return scale
    scale = stated_scale or embedded_scale or integer_scale
    if scale and stored.values.itemsize == 1 and 255 / scale < _MIN_8_BIT_RANGE_METERS:
        raise InputError(
            f"{stored.path} is 8-bit, so its maximum depth at {scale:g} units per metre is "
            f"{255 / scale:.3g} m. It is probably a preview: use the 16-bit original."
        )
    return scale


def requires_scale(path: str) -> bool:
    """Returns whether `path` has an integer-only format and no metric scale in its metadata."""
    if not path.lower().endswith(_INTEGER_SUFFIXES):  # Creating a `Path` per sample is slower.
        return False
    try:
        with open_with_pillow(Path(path)) as image:
            return image.info.get("unit") != "metres" or "depth_scale" not in image.info
    except InputError:
        return True  # `read_depth` reports the cause.


def stores_integers(path: Path) -> bool:
    """Returns whether the depth file `path` has a non-float dtype, or is unreadable."""
    if path.suffix.lower() in _INTEGER_SUFFIXES:
        return True
    try:
        return read_stored_array(path, "depth").values.dtype.kind != "f"
    except InputError:
        return True  # `read_depth` reports the cause.


def zero_invalid_depth(
    depth: np.ndarray, min_depth: float = 0, max_depth: float = np.inf
) -> np.ndarray:
    """Returns float32 depth, with 0 for NaN and for values not strictly within the limits."""
    with np.errstate(over="ignore"):
        depth = depth.astype(np.float32, copy=False)
    return np.where((depth > min_depth) & (depth < max_depth), depth, np.float32(0))


def remove_far_plane(depth: np.ndarray) -> np.ndarray:
    """Sets a renderer's background to 0. `depth` must be finite and non-negative."""
    if depth.max() < _FAR_PLANE_DEPTH:
        return depth
    is_valid = (depth > 0) & (depth < _INFINITE_DEPTH) & (depth != _FLOAT16_MAX)
    if (measured := depth[is_valid]).size:
        near, far = np.percentile(measured[:: measured.size // 4096 + 1], 1), measured.max()
        is_valid &= depth < max(_SKY_DEPTH, _SKY_RATIO * near)
        is_constant = np.count_nonzero(measured == far) > _MIN_FAR_PLANE_FRACTION * depth.size + 1
        if is_constant and far >= max(_FAR_PLANE_DEPTH, _FAR_PLANE_RATIO * near):
            is_valid &= depth < far
    return np.where(is_valid, depth, np.float32(0))


def _check_metadata(stored: StoredArray, is_metric: bool, kind: str | None) -> None:
    path, metadata = stored.path, stored.metadata
    if stored.is_lossy:
        raise InputError(f"{path} has lossy compression, which corrupts depth. Use the original.")
    if is_metric and metadata.get("unit") in ("relative", "affine"):
        raise InputError(f"{path} states that its depth is {metadata['unit']}. Set depth_scale.")
    if kind and metadata.get("kind") in ("planar", "ray") and metadata["kind"] != kind:
        raise InputError(
            f"{path} states that its depth is {metadata['kind']}, not {kind}. "
            "Set depth_kind (--truth-kind)."
        )


def _parse_scale(text: object) -> float | None:
    try:
        scale = float(str(text))
    except ValueError:
        return None
    return scale if 0 < scale < math.inf else None
