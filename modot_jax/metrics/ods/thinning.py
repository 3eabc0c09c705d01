"""Edge thinning: non-maximum suppression of a probability map, and morphological thinning.

The suppression follows Dollár's toolbox. The thinning is Guo and Hall's (MATLAB's bwmorph "thin"),
bit-parallel over 64-pixel words.
"""

import math

import numba
import numpy as np
from scipy.ndimage import correlate1d

_BORDER_FADE_PX = 5
_SUPPRESSION_MARGIN = 1.01  # A neighbor must be more than 1% larger to suppress a pixel.
_ONE, _LAST_BIT = np.uint64(1), np.uint64(63)


def apply_triangle_filter(values: np.ndarray, radius_px: int) -> np.ndarray:
    """Smooths an (H, W) map with a separable triangle kernel: [1 2 1] / 4 at radius 1."""
    weights = (radius_px + 1 - np.abs(np.arange(-radius_px, radius_px + 1))) / (radius_px + 1) ** 2
    for axis in (0, 1):
        values = correlate1d(values, weights, axis, mode="reflect")
    return values


def suppress_non_maxima(probability: np.ndarray) -> np.ndarray:
    """Zeroes the pixels that are not maxima along the edge normal, and fades the image border.

    The input and the result are (H, W) float32, of at least 2x2 pixels.
    """
    grad_y, grad_x = np.gradient(apply_triangle_filter(probability, 4))
    grad_yy, grad_xy = np.gradient(grad_y)
    normal_x, normal_y = np.gradient(grad_x, axis=1) + 1e-5, grad_yy * np.sign(-grad_xy)
    maxima = np.zeros(probability.shape, np.float32)
    _copy_maxima(probability, normal_x, normal_y, maxima)

    fade_px = min(_BORDER_FADE_PX, min(probability.shape) // 2)
    for view in (maxima.T, maxima):
        for index in range(fade_px):
            view[[index, -1 - index]] *= index / fade_px
    return maxima


def thin_mask(mask: np.ndarray) -> np.ndarray:
    """Returns an (H, W) bool mask, thinned until convergence."""
    height, width = mask.shape
    packed = np.packbits(mask, axis=1, bitorder="little")
    # Rows are contiguous, with at least one zero bit between them. Two rows of zero padding above
    # and below keep the eight neighbors of every word in bounds.
    words_per_row = width // 64 + 1
    words = np.zeros((height + 4, words_per_row), "<u8")
    pixel_bytes = words.view(np.uint8)[2:-2, : packed.shape[1]]
    pixel_bytes[:] = packed
    _thin_words(words.ravel(), np.zeros(words.size, np.uint64), words_per_row)
    return np.unpackbits(pixel_bytes, axis=1, count=width, bitorder="little").view(bool)


@numba.njit(nogil=True, cache=True)
def _copy_maxima(
    values: np.ndarray, normal_x: np.ndarray, normal_y: np.ndarray, maxima: np.ndarray
) -> None:
    """Samples both sides along the normal, so neither its sign nor its angle is needed."""
    height, width = values.shape
    for y in range(height):
        for x in range(width):
            if values[y, x] == 0:
                continue
            length = math.sqrt(np.float64(normal_x[y, x]) ** 2 + np.float64(normal_y[y, x]) ** 2)
            dx, dy = (normal_x[y, x] / length, normal_y[y, x] / length) if length else (1.0, 0.0)
            max_neighbor = max(
                _sample_bilinear(values, y + dy, x + dx), _sample_bilinear(values, y - dy, x - dx)
            )
            if _SUPPRESSION_MARGIN * values[y, x] >= max_neighbor:
                maxima[y, x] = values[y, x]


@numba.njit(nogil=True, cache=True)
def _sample_bilinear(values: np.ndarray, y: float, x: float) -> float:
    y, x = min(max(y, 0.0), values.shape[0] - 1.001), min(max(x, 0.0), values.shape[1] - 1.001)
    top, left = int(y), int(x)
    weight_y, weight_x = y - top, x - left
    upper = values[top, left] * (1 - weight_x) + values[top, left + 1] * weight_x
    lower = values[top + 1, left] * (1 - weight_x) + values[top + 1, left + 1] * weight_x
    return upper * (1 - weight_y) + lower * weight_y


@numba.njit(nogil=True, cache=True)
def _thin_words(words: np.ndarray, buffer: np.ndarray, words_per_row: int) -> None:
    # The second subiteration is the first rotated by 180 degrees.
    zero = np.uint64(0)
    while True:
        deleted = _run_subiteration(words, buffer, words_per_row, ~zero)
        deleted |= _run_subiteration(buffer, words, words_per_row, zero)
        if not deleted:
            break


@numba.njit(nogil=True, cache=True)
def _run_subiteration(
    source: np.ndarray, destination: np.ndarray, words_per_row: int, is_first: np.uint64
) -> np.uint64:
    """Returns nonzero if a pixel was deleted. `is_first` has either all bits set or none."""
    # Offset views make each index provably non-negative, so LLVM can vectorize the loop.
    above, middle = source[words_per_row - 1 :], source[2 * words_per_row - 1 :]
    below, result = source[3 * words_per_row - 1 :], destination[2 * words_per_row :]
    any_deleted = np.uint64(0)
    for i in range(source.size - 4 * words_per_row):
        # Guo and Hall number the neighbors x1 to x8 counterclockwise from the east.
        x3, center, x7 = above[i + 1], middle[i + 1], below[i + 1]
        x2 = x3 >> _ONE | above[i + 2] << _LAST_BIT
        x1 = center >> _ONE | middle[i + 2] << _LAST_BIT
        x8 = x7 >> _ONE | below[i + 2] << _LAST_BIT
        x4 = x3 << _ONE | above[i] >> _LAST_BIT
        x5 = center << _ONE | middle[i] >> _LAST_BIT
        x6 = x7 << _ONE | below[i] >> _LAST_BIT

        crossings = ~x1 & (x2 | x3), ~x3 & (x4 | x5), ~x5 & (x6 | x7), ~x7 & (x8 | x1)
        crossed, crossed_twice, _ = _threshold_bit_counts(*crossings)
        _, n1_two, n1_four = _threshold_bit_counts(x1 | x2, x3 | x4, x5 | x6, x7 | x8)
        _, n2_two, n2_four = _threshold_bit_counts(x2 | x3, x4 | x5, x6 | x7, x8 | x1)
        preserved = is_first & (x2 | x3 | ~x8) & x1 | ~is_first & (x6 | x7 | ~x4) & x5
        removable = crossed & ~crossed_twice & n1_two & n2_two & ~(n1_four & n2_four)
        deleted = center & removable & ~preserved
        result[i] = center ^ deleted
        any_deleted |= deleted
    return any_deleted


@numba.njit(nogil=True, cache=True)
def _threshold_bit_counts(
    a: np.uint64, b: np.uint64, c: np.uint64, d: np.uint64
) -> tuple[np.uint64, np.uint64, np.uint64]:
    """Returns the bits that are set in at least one, at least two, and all four of the words."""
    return a | b | c | d, a & b | c & d | (a | b) & (c | d), a & b & c & d
