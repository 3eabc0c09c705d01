"""Bipartite matching between target and predicted pixels that are within a radius.

`Matcher` finds a maximum-cardinality matching. `select_min_cost_pixels` also minimizes its total
distance. Only precision with several annotators needs that, since a predicted pixel is then a true
positive if any annotator's matching includes it.

Pixels are indexed in row-major order, so those of one row inside a disk have consecutive indices.
No edge list is stored, and memory is proportional to the image size at any prediction density.
"""

import math
from typing import NamedTuple, Self

import numba
import numpy as np

_INFINITE_DISTANCE = 1 << 60
_EXCLUDED_PRICE = 1 << 61  # Exceeds `_INFINITE_DISTANCE`, so no path includes the pixel.


class PixelIndex(NamedTuple):
    """The N nonzero pixels of an (H, W) mask, in row-major order."""

    rows: np.ndarray  # (N,)
    columns: np.ndarray  # (N,)
    prefix_counts: np.ndarray  # (H, W + 1): the number of nonzero pixels before each position.

    @classmethod
    def from_mask(cls, mask: np.ndarray) -> Self:
        """Indexes an (H, W) bool mask."""
        rows, columns = np.empty((2, np.count_nonzero(mask)), np.int32)
        prefix_counts = np.empty((mask.shape[0], mask.shape[1] + 1), np.int32)
        _index_pixels(np.ascontiguousarray(mask), rows, columns, prefix_counts)
        return cls(rows, columns, prefix_counts)


class Matching(NamedTuple):
    """A maximum-cardinality matching, with one entry per target pixel."""

    target_match: np.ndarray  # The index of the matched predicted pixel, or -1.
    # True if some maximum matching leaves the target pixel unmatched. These pixels outnumber their
    # candidate matches, so every maximum matching includes all predicted pixels within their
    # radius.
    is_surplus: np.ndarray


class Matcher:
    """Matches one annotator's (H, W) target mask to a sequence of predictions.

    Adjacent thresholds give almost the same pixels, so each call starts from the previous pairs
    that are still valid. This affects the run time, but not the cardinality or `is_surplus`.
    """

    def __init__(self, target: np.ndarray, half_widths: np.ndarray) -> None:
        self.rows, self.columns = (np.ascontiguousarray(axis) for axis in np.nonzero(target))
        self._half_widths = half_widths
        # Flat indices into `PixelIndex.prefix_counts`, or -1.
        self._match_positions = np.full(self.rows.size, -1)

    def match_pixels(self, predicted: PixelIndex) -> Matching:
        """Returns a maximum matching. `predicted` must index a mask of the target's shape."""
        target_count, prefix_counts = self.rows.size, predicted.prefix_counts
        target_match = np.full(target_count, -1)
        predicted_match = np.full(predicted.rows.size, -1, np.int32)
        visited_by, parent, queue = np.full((3, target_count), -1)
        _restore_pairs(self._match_positions, prefix_counts.ravel(), target_match, predicted_match)
        graph = self.rows, self.columns, self._half_widths, prefix_counts
        _augment_matching(*graph, target_match, predicted_match, visited_by, parent, queue)
        _store_match_positions(target_match, *predicted, self._match_positions)
        return Matching(target_match, visited_by == target_count)


def compute_disk_half_widths(radius_px: float) -> np.ndarray:
    """Returns, for each row offset from 0, the max column offset within `radius_px`."""
    squared = math.floor(radius_px**2)
    return np.array([math.isqrt(squared - dy**2) for dy in range(math.isqrt(squared) + 1)])


def select_min_cost_pixels(
    matcher: Matcher, matching: Matching, predicted: PixelIndex, half_widths: np.ndarray
) -> np.ndarray:
    """Returns an (N,) mask of the predicted pixels in the maximum matching of min total distance.

    A pair's cost is its distance, rounded to 0.01 pixels. The matches of surplus target pixels are
    selected at any cost. All other target pixels can be matched to the remaining predicted pixels,
    so no search fails, and the BSDS benchmark's outlier nodes are unnecessary.
    """
    pixel_count = predicted.rows.size
    target_match, is_surplus = matching
    price = np.zeros(pixel_count, np.int64)
    price[target_match[is_surplus & (target_match >= 0)]] = _EXCLUDED_PRICE
    rows, columns = matcher.rows[~is_surplus], matcher.columns[~is_surplus]
    offsets = np.arange(half_widths.size)
    costs = np.rint(100 * np.hypot(offsets[:, None], offsets)).astype(np.int64)
    target_match, predicted_match = np.full(rows.size, -1), np.full(pixel_count, -1)
    distance = np.full(pixel_count, _INFINITE_DISTANCE)
    parent, queue = np.empty((2, pixel_count), np.int64)
    graph = rows, columns, half_widths, *predicted, costs
    _solve_assignment(*graph, price, target_match, predicted_match, distance, parent, queue)
    return (predicted_match >= 0) | (price == _EXCLUDED_PRICE)


@numba.njit(nogil=True, cache=True)
def _index_pixels(
    mask: np.ndarray, rows: np.ndarray, columns: np.ndarray, prefix_counts: np.ndarray
) -> None:
    count = 0
    for y in range(mask.shape[0]):
        for x in range(mask.shape[1]):
            prefix_counts[y, x] = count
            if mask[y, x]:
                rows[count], columns[count] = y, x
                count += 1
        prefix_counts[y, mask.shape[1]] = count


@numba.njit(nogil=True, cache=True)
def _get_row_range(prefix_counts: np.ndarray, half_widths: np.ndarray, y: int) -> range:
    """Returns the image rows that intersect the disk centered on row `y`."""
    height = prefix_counts.shape[0]
    return range(max(y + 1 - half_widths.size, 0), min(y + half_widths.size, height))


@numba.njit(nogil=True, cache=True)
def _get_pixel_range(prefix_counts: np.ndarray, row: int, x: int, half_width: int) -> range:
    """Returns the indices of the pixels in `row` within `half_width` of column `x`."""
    left, right = max(x - half_width, 0), min(x + half_width + 1, prefix_counts.shape[1] - 1)
    return range(prefix_counts[row, left], prefix_counts[row, right])


@numba.njit(nogil=True, cache=True)
def _augment_matching(
    rows: np.ndarray,
    columns: np.ndarray,
    half_widths: np.ndarray,
    prefix_counts: np.ndarray,
    target_match: np.ndarray,
    predicted_match: np.ndarray,
    visited_by: np.ndarray,
    parent: np.ndarray,
    queue: np.ndarray,
) -> None:
    """Runs a breadth-first search for an augmenting path from each unmatched target pixel.

    `visited_by` is the root of the last search that visited each target pixel. No later path can
    include a pixel of a failed search, so those are set to `rows.size`. All failed searches
    together therefore visit each pixel once.
    """
    for root in range(rows.size):
        if target_match[root] >= 0:
            continue
        queue[0], parent[root] = root, -1
        head, tail, free_pixel, target = 0, 1, -1, root
        while head < tail and free_pixel < 0:
            target = queue[head]
            head += 1
            y, x = rows[target], columns[target]
            for row in _get_row_range(prefix_counts, half_widths, y):
                for pixel in _get_pixel_range(prefix_counts, row, x, half_widths[abs(row - y)]):
                    child = predicted_match[pixel]
                    if child < 0:
                        free_pixel = pixel
                        break
                    if visited_by[child] < root:
                        visited_by[child], parent[child], queue[tail] = root, target, child
                        tail += 1
                if free_pixel >= 0:
                    break
        if free_pixel < 0:
            for index in range(tail):
                visited_by[queue[index]] = rows.size
        while free_pixel >= 0:
            predicted_match[free_pixel] = target
            target_match[target], free_pixel = free_pixel, target_match[target]
            target = parent[target]


@numba.njit(nogil=True, cache=True)
def _restore_pairs(
    match_positions: np.ndarray,
    prefix_counts: np.ndarray,
    target_match: np.ndarray,
    predicted_match: np.ndarray,
) -> None:
    """Restores each saved pair whose predicted pixel is still in the mask."""
    for target in range(target_match.size):
        position = match_positions[target]
        if position >= 0 and prefix_counts[position + 1] > prefix_counts[position]:
            pixel = prefix_counts[position]
            target_match[target], predicted_match[pixel] = pixel, target


@numba.njit(nogil=True, cache=True)
def _store_match_positions(
    target_match: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray,
    prefix_counts: np.ndarray,
    match_positions: np.ndarray,
) -> None:
    """Saves each match by position, because pixel indices differ between predictions."""
    stride = prefix_counts.shape[1]
    for target in range(target_match.size):
        pixel = target_match[target]
        match_positions[target] = rows[pixel] * stride + columns[pixel] if pixel >= 0 else -1


@numba.njit(nogil=True, cache=True)
def _solve_assignment(
    rows: np.ndarray,
    columns: np.ndarray,
    half_widths: np.ndarray,
    pixel_rows: np.ndarray,
    pixel_columns: np.ndarray,
    prefix_counts: np.ndarray,
    costs: np.ndarray,
    price: np.ndarray,
    target_match: np.ndarray,
    predicted_match: np.ndarray,
    distance: np.ndarray,
    parent: np.ndarray,
    queue: np.ndarray,
) -> None:
    """Adds each target pixel along its shortest augmenting path (Jonker and Volgenant).

    `price` holds the predicted pixels' dual variables. They keep the reduced costs non-negative, so
    Dijkstra's algorithm applies. `queue` holds the settled pixels and then the frontier, which is
    too small to need a heap.
    """
    for root in range(rows.size):
        target, offset, best_length, free_pixel = root, 0, _INFINITE_DISTANCE, -1
        settled_count, queue_size = 0, 0
        while True:
            y, x = rows[target], columns[target]
            for row in _get_row_range(prefix_counts, half_widths, y):
                dy = abs(row - y)
                if offset + costs[dy, 0] >= best_length:
                    continue
                for pixel in _get_pixel_range(prefix_counts, row, x, half_widths[dy]):
                    length = offset + costs[dy, abs(pixel_columns[pixel] - x)] + price[pixel]
                    if length >= best_length or length >= distance[pixel]:
                        continue
                    parent[pixel] = target
                    if predicted_match[pixel] < 0:
                        best_length, free_pixel = length, pixel
                        continue
                    if distance[pixel] == _INFINITE_DISTANCE:
                        queue[queue_size] = pixel
                        queue_size += 1
                    distance[pixel] = length

            nearest_index, length, index = -1, best_length, settled_count
            while index < queue_size:
                pixel = queue[index]
                if distance[pixel] >= best_length:
                    queue_size -= 1
                    distance[pixel], queue[index] = _INFINITE_DISTANCE, queue[queue_size]
                    continue
                if distance[pixel] < length:
                    nearest_index, length = index, distance[pixel]
                index += 1
            if nearest_index < 0:
                break
            pixel = queue[nearest_index]
            queue[nearest_index], queue[settled_count] = queue[settled_count], pixel
            settled_count += 1
            target = predicted_match[pixel]
            dy = abs(pixel_rows[pixel] - rows[target])
            dx = abs(pixel_columns[pixel] - columns[target])
            offset = length - costs[dy, dx] - price[pixel]

        for index in range(settled_count):
            price[queue[index]] += best_length - distance[queue[index]]
            distance[queue[index]] = _INFINITE_DISTANCE
        while free_pixel >= 0:
            target = parent[free_pixel]
            predicted_match[free_pixel] = target
            target_match[target], free_pixel = free_pixel, target_match[target]
