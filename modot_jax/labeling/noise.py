"""Estimates the quantization, sensor noise and blur of a depth map, and the noise of its labels.

Depth and inverse depth are (H, W) float32, with NaN at holes.
"""

import numpy as np
from scipy import ndimage

# A frame with a higher `compute_noise_score` is noisy. Real indoor frames score up to 0.09, for
# foliage. See docs/labeling.md.
MAX_NOISE_SCORE = 0.2

_DEPTH_SAMPLE_COUNT = 100_000
_MEDIAN_FILTER_SIZE = 9
# A smaller count of distinct depths may come from fronto-parallel surfaces instead of quantization
# levels.
_MIN_LEVEL_COUNT = 12
_MAX_RELATIVE_STEP_OF_FEW_LEVELS = 0.015
# The upper 16 bits of a float32 index histogram bins whose relative width is below 1%.
_BIN_SHIFT = 16

_MAX_ROUNDING_CURVATURE_STEPS = 1.5  # A quantized line has second differences of up to one step.
_SEGMENT_LENGTH_PX = 16
_SCANLINE_STRIDE_PX = 4
_MIN_SAMPLE_COUNT = 16
# Fractions of inverse depth.
_MIN_RELATIVE_NOISE, _MAX_RELATIVE_NOISE = 0.001, 0.1
_MIN_RELATIVE_EDGE_SIZE = 0.06
# In a smaller image, the side faces of furniture are as narrow as blurred discontinuities.
_MIN_SIDE_FOR_BLUR_PX = 64

_TILE_SIZE_PX = 32
_MAX_SPECKLE_PIXELS = 12
_MIN_SPECKLES_PER_TILE = 4


def estimate_relative_quantization(depth: np.ndarray) -> np.ndarray:
    """Returns the (H, W) quantization step divided by depth, with NaN at holes.

    The step is the median gap between the distinct values near each depth, so it can be any
    function of depth: constant for integers, per octave for float16, or quadratic for disparity.
    """
    values = depth[~np.isnan(depth)]
    levels = np.unique(values[:: len(values) // _DEPTH_SAMPLE_COUNT | 1])
    if len(levels) < 2:
        return depth * 0
    gaps = np.diff(levels)
    if len(levels) < _MIN_LEVEL_COUNT:
        return min(gaps.min(), _MAX_RELATIVE_STEP_OF_FEW_LEVELS * levels[-1]) / depth
    steps = ndimage.median_filter(gaps, _MEDIAN_FILTER_SIZE, mode="mirror")
    first_bin, last_bin = levels[[0, -1]].view(np.int32) >> _BIN_SHIFT
    next_bins = np.arange(first_bin + 1, last_bin + 2, dtype=np.int32)
    bin_ends = (next_bins << _BIN_SHIFT).view(np.float32)
    step_by_bin = np.interp(bin_ends, levels[:-1], steps).astype(np.float32)
    return step_by_bin.take((depth.view(np.int32) >> _BIN_SHIFT) - first_bin, mode="clip") / depth


def estimate_sensor_noise(inverse_depth: np.ndarray, quantization: np.ndarray) -> float:
    """Returns the noise amplitude in units of inverse depth, or 0 for rendered depth.

    It is the lower quartile, over scanline segments, of the max second difference that the (H, W)
    `quantization` step does not account for. The max is needed because Kinect depth is piecewise
    constant. One value suffices, since a triangulating sensor's error is uniform in disparity.
    """
    scanlines, segment_maxima = _sample_scanlines(inverse_depth), []
    for lines, steps in zip(scanlines, _sample_scanlines(quantization), strict=True):
        excess = np.abs(np.diff(lines, 2)) - _MAX_ROUNDING_CURVATURE_STEPS * steps[:, 1:-1]
        excess[excess > _MAX_RELATIVE_NOISE * lines[:, 1:-1]] = np.nan  # Exclude discontinuities.
        length = excess.shape[1] // _SEGMENT_LENGTH_PX * _SEGMENT_LENGTH_PX
        segment_maxima.append(excess[:, :length].reshape(-1, _SEGMENT_LENGTH_PX).max(1))
    samples = np.concatenate(segment_maxima)
    samples = samples[~np.isnan(samples)]
    if len(samples) < _MIN_SAMPLE_COUNT:
        return 0.0
    noise = float(np.quantile(samples, 0.25))
    return noise if noise > _MIN_RELATIVE_NOISE * np.nanmedian(np.append(*scanlines)) else 0.0


def estimate_edge_blur(inverse_depth: np.ndarray) -> float:
    """Returns the median ratio of the difference beside an edge to the difference across it.

    The surface slope is subtracted first. The ratio is below 0.05 for rendered depth, and above
    0.25 for inpainted, filtered or upsampled depth. It is 0 for a small image or too few edges.
    """
    if min(inverse_depth.shape) < _MIN_SIDE_FOR_BLUR_PX:
        return 0.0
    # Inpainting leaves sharp false discontinuities along the image border.
    margin = min(inverse_depth.shape) // 40
    ratios = []
    for lines in _sample_scanlines(inverse_depth[margin:-margin, margin:-margin]):
        differences = np.diff(lines)
        outer_left, left, center, right, outer_right = (
            differences[:, start : differences.shape[1] - 8 + start] for start in (0, 3, 4, 5, 8)
        )
        magnitude, left_slope, right_slope = np.abs(center), np.abs(outer_left), np.abs(outer_right)
        is_edge = (magnitude >= np.abs(left)) & (magnitude > np.abs(right))
        is_edge &= magnitude > 2 * np.maximum(left_slope, right_slope)
        is_edge &= np.abs(left + center + right) > _MIN_RELATIVE_EDGE_SIZE * lines[:, 4:-5]
        sign = np.sign(center)
        adjacent = np.maximum(left * sign - left_slope, right * sign - right_slope)
        ratios.append(adjacent[is_edge] / magnitude[is_edge])
    samples = np.concatenate(ratios)
    return float(np.median(samples)) if len(samples) >= _MIN_SAMPLE_COUNT else 0.0


def compute_noise_score(boundary: np.ndarray) -> float:
    """Returns the fraction of an (H, W) boundary mask's 32x32 tiles that have 4 or more speckles.

    A speckle is a connected component of at most 12 pixels: either boundary pixels, or a gap that
    they enclose. Foliage and z-fighting produce speckles. Long curves do not, at any density.
    """
    boundary = np.asarray(boundary, bool)
    grid_height, grid_width = (-(-size // _TILE_SIZE_PX) for size in boundary.shape)
    speckle_counts = np.zeros(grid_height * grid_width)
    for mask, connectivity in ((boundary, 2), (~boundary, 1)):
        # The padding connects the gaps that touch the image border, since those are not enclosed.
        padded = np.pad(mask, 1, constant_values=connectivity == 1)
        components, _ = ndimage.label(padded, ndimage.generate_binary_structure(2, connectivity))
        sizes, components = np.bincount(components.ravel()), components[1:-1, 1:-1]
        rows, columns = np.nonzero((sizes <= _MAX_SPECKLE_PIXELS)[components] & mask)
        tile_indices = rows // _TILE_SIZE_PX * grid_width + columns // _TILE_SIZE_PX
        weights = 1 / sizes[components[rows, columns]]
        speckle_counts += np.bincount(tile_indices, weights, len(speckle_counts))
    return float(np.mean(speckle_counts.round() >= _MIN_SPECKLES_PER_TILE))


def _sample_scanlines(image: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns every `_SCANLINE_STRIDE_PX`-th row of `image` and of its transpose."""
    return image[::_SCANLINE_STRIDE_PX], np.ascontiguousarray(image.T[::_SCANLINE_STRIDE_PX])
