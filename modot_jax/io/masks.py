"""The readers of binary masks, boundary labels, id maps and normal maps."""

from pathlib import Path

import numpy as np

from modot_jax.errors import InputError
from modot_jax.io.arrays import StoredArray, read_stored_array
from modot_jax.io.decoding import ShapeError

_MAX_CLASS_ID = 15  # Integer masks with no larger value contain class IDs, not intensities.
_MIN_HALO_FRACTION = 1 / 3
_MIN_NOISE_VALUE_COUNT = 16
# Limits on the pixels between 1/4 and 3/4 of the maximum, as a fraction of those above 1/2.
_MAX_AMBIGUOUS_IN_LINES = 0.05
_MAX_AMBIGUOUS_IN_REGIONS = 1 / 3
_MAX_BLOCKS_IN_THIN_LINES = 0.15  # Filled 2x2 blocks per pixel. Bilinear resizing gives 0.5.


def read_mask(path: Path) -> np.ndarray:
    """Returns (H, W) bool: True where the file is not zero, black or transparent.

    A mask with compression noise or interpolated edges is thresholded at half its maximum.
    """
    return _binarize_mask(read_stored_array(path, "mask"), _MAX_AMBIGUOUS_IN_REGIONS)


def read_boundary(path: Path) -> np.ndarray:
    """Like `read_mask`, but raises `InputError` for interpolated lines (ambiguous threshold)."""
    return _binarize_mask(read_stored_array(path, "boundary"), _MAX_AMBIGUOUS_IN_LINES)


def check_boundary_polarity(boundary: np.ndarray, name: object) -> None:
    """Raises `InputError` if over half of the (H, W) `boundary` mask is nonzero."""
    if (fraction := np.count_nonzero(boundary) / boundary.size) > 0.5:
        raise InputError(
            f"The boundary label of {name} covers {fraction:.0%} of the pixels. If it has dark "
            "lines on white, invert it: it must be zero away from the boundaries."
        )


def read_ids(path: Path) -> np.ndarray:
    """Returns (H, W) int32, from integers, palette indices or one color for each id."""
    stored = read_stored_array(path, "ids")
    ids = stored.values[..., None] if stored.values.ndim == 2 else stored.split_alpha()[0]
    if ids.dtype.kind == "f" and not (np.isfinite(ids).all() and (ids == np.rint(ids)).all()):
        raise InputError(f"{path} holds ids that are not integers.")
    if ids.shape[-1] == 1:
        return ids[..., 0].astype(np.int32)
    if ids.max() > 255:  # Three such channels do not fit in int32. Black keeps the id 0.
        colors, indices = np.unique(ids.reshape(-1, 3), axis=0, return_inverse=True)
        return (indices.reshape(ids.shape[:2]) + colors[0].any()).astype(np.int32)
    ids = ids.astype(np.int32)
    return ids[..., 0] << 16 | ids[..., 1] << 8 | ids[..., 2]


def read_normals(path: Path) -> np.ndarray:
    """Returns (H, W, 3) float32. The range of an unsigned integer type maps to -1..1."""
    normals = read_stored_array(path, "normals").split_alpha()[0]
    if normals.shape[-1] != 3:
        raise ShapeError(f"{path} has one channel, but a normal map needs three.")
    if normals.dtype.kind == "u":
        return normals.astype(np.float32) / (np.iinfo(normals.dtype).max / 2) - 1
    return normals.astype(np.float32)


def _binarize_mask(stored: StoredArray, max_ambiguous_fraction: float) -> np.ndarray:
    intensity = _get_intensity(stored)
    mask = intensity > 0
    if mask.all():
        _check_background_is_zero(stored)
    if intensity.dtype == bool:
        return mask
    peak = intensity.max()
    if peak <= 0 or np.count_nonzero(intensity == peak) == np.count_nonzero(mask):
        return mask
    if intensity.dtype.kind != "f" and peak <= _MAX_CLASS_ID:
        return mask
    fractions = intensity.astype(np.float32) / np.float32(peak)
    thresholded = fractions >= 0.5
    ambiguous_fraction = np.count_nonzero(np.abs(fractions - 0.5) < 0.25) / thresholded.sum()
    value_count = len(np.unique(intensity[mask]))
    is_noisy = ambiguous_fraction < _MAX_AMBIGUOUS_IN_LINES and value_count > _MIN_NOISE_VALUE_COUNT
    if not (is_noisy or _has_halo(fractions)):
        return mask  # Each class has a distinct value or color.
    if ambiguous_fraction > max_ambiguous_fraction:
        if _is_thin(mask):
            return mask  # The values encode coverage or strength, and the lines are still thin.
        raise InputError(
            f"{stored.path} is not binary: it has {value_count} non-zero values, as after "
            "interpolation or lossy compression. Use the original, resize it with "
            "nearest-neighbor sampling, or threshold it."
        )
    return thresholded


def _check_background_is_zero(stored: StoredArray) -> None:
    """Rejects a file without zeros that has two values, or is colormapped as by `plt.imsave`."""
    colors = stored.split_alpha()[0]
    pixels = colors.reshape(-1, colors.shape[-1])
    other_pixels = pixels[(pixels != pixels[0]).any(axis=1)]
    is_colored = (pixels != pixels[:, :1]).any()
    if len(other_pixels) and (is_colored or (other_pixels == other_pixels[0]).all()):
        raise InputError(
            f"{stored.path} has the values {pixels[0].tolist()} and {other_pixels[0].tolist()}, "
            'but no 0, so its background is ambiguous. Save it in black and white (cmap="gray").'
        )


def _get_intensity(stored: StoredArray) -> np.ndarray:
    """Returns (H, W) values that are positive where the mask is set."""
    colors, alpha = stored.split_alpha()
    intensity = colors[..., 0]
    for index in range(1, colors.shape[-1]):
        intensity = np.maximum(intensity, colors[..., index])
    if intensity.dtype.kind == "f":
        intensity = np.nan_to_num(intensity)
    # A constant alpha channel is ignored. OpenCV writes alpha 0 when drawing with an RGB color.
    if alpha is not None and alpha.min() < alpha.max():
        # For single-color strokes on a transparent layer, including black, alpha is the mask.
        visible = intensity[alpha > 0]
        is_one_color = visible.min() == visible.max()
        intensity = alpha if is_one_color else intensity * (alpha > 0)
    if stored.palette is not None and intensity.all() == intensity.any():
        indices = stored.values
        if indices.min() < indices.max() and len(np.unique(indices)) <= _MAX_CLASS_ID:
            return indices > 0  # The palette does not distinguish the background.
    return intensity


def _is_thin(mask: np.ndarray) -> bool:
    blocks = mask[1:, 1:] & mask[1:, :-1] & mask[:-1, 1:] & mask[:-1, :-1]
    return bool(np.count_nonzero(blocks) < _MAX_BLOCKS_IN_THIN_LINES * np.count_nonzero(mask))


def _has_halo(fractions: np.ndarray) -> bool:
    """Returns whether intermediate values border brighter pixels, instead of filling regions."""
    padded = np.pad(fractions, 1)
    local_max = np.maximum(np.maximum(padded[:-2], padded[1:-1]), padded[2:])
    local_max = np.maximum(np.maximum(local_max[:, :-2], local_max[:, 1:-1]), local_max[:, 2:])
    is_intermediate = (fractions > 0) & (fractions < 1)
    halo_count = np.count_nonzero(is_intermediate & (local_max > fractions))
    return bool(halo_count > _MIN_HALO_FRACTION * np.count_nonzero(is_intermediate))
