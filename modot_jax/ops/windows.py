"""Partitions feature maps into attention windows, and looks up the relative position bias."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from modot_jax.ops.primitives import einsum

_MASKED_LOGIT = -100.0  # Swin's value, for pairs that are adjacent only after the cyclic shift.
_PADDING = -1


@dataclasses.dataclass(frozen=True)
class WindowGrid:
    """The windows of a map, zero-padded at the bottom and right, and rolled if `shifted`.

    Attributes:
        window_size: The side of a window.
        extra_slots: Slots of zeros after the `window_size**2` positions of each window.
    """

    height: int
    width: int
    window_size: int
    shifted: bool
    extra_slots: int = 0

    @property
    def shift(self) -> int:
        return self.window_size // 2 * self.shifted

    @property
    def padding(self) -> tuple[int, int]:
        return -self.height % self.window_size, -self.width % self.window_size

    @property
    def padded_shape(self) -> tuple[int, int]:
        return self.height + self.padding[0], self.width + self.padding[1]

    @property
    def slot_count(self) -> int:
        return self.window_size**2 + self.extra_slots

    def partition_windows(self, x: Array, fill_value: float = 0) -> Array:
        """Maps (B, H, W, C) to (B, windows, window_size**2, C) by padding, rolling and reshaping.

        `x` may be one row and column larger than the grid. It is then padded by the same amount, is
        rolled at its padded size and is cropped afterwards. The authors' checkpoints depend on that
        order.
        """
        numpy = np if isinstance(x, np.ndarray) else jnp
        padding = (0, 0), (0, self.padding[0]), (0, self.padding[1]), (0, 0)
        x = numpy.roll(numpy.pad(x, padding, constant_values=fill_value), -self.shift, (1, 2))
        (height, width), size = self.padded_shape, self.window_size
        x = x[:, :height, :width].reshape(len(x), height // size, size, width // size, size, -1)
        return x.swapaxes(2, 3).reshape(len(x), -1, size**2, x.shape[-1])

    def merge_windows(self, windows: Array) -> Array:
        """The inverse of `partition_windows`."""
        (height, width), size = self.padded_shape, self.window_size
        x = windows.reshape(len(windows), height // size, width // size, size, size, -1)
        x = x.swapaxes(2, 3).reshape(len(x), height, width, -1)
        return jnp.roll(x, self.shift, (1, 2))[:, : self.height, : self.width]

    def gather_windows(self, x: Array, head_count: int) -> Array:
        """`partition_windows` as one gather. Returns (B, windows, slots, heads, C / heads)."""
        batch_size, height, width, features = x.shape
        pixels = x.reshape(batch_size, height * width, head_count, features // head_count)
        slots = _permute_pixels(pixels, self, (height, width), True)
        return slots.reshape(batch_size, -1, self.slot_count, *pixels.shape[2:])

    def gather_pixels(self, windows: Array) -> Array:
        """The inverse of `gather_windows`."""
        slots = windows.reshape(len(windows), -1, *windows.shape[3:])
        pixels = _permute_pixels(slots, self, (self.height, self.width), False)
        return pixels.reshape(len(pixels), self.height, self.width, -1)

    def get_region_labels(self) -> np.ndarray:
        """Returns (windows, slots) labels in 0..3. Attention between unequal labels is masked."""
        rows, columns = (np.arange(side)[::-1] < self.shift for side in self.padded_shape)
        labels = (2 * rows[:, None] + columns).astype(np.int8)
        unshifted = WindowGrid(*self.padded_shape, self.window_size, False, self.extra_slots)
        return unshifted._partition_indices(labels, 0)

    def make_shift_mask(self) -> Array:
        """Returns the (windows, slots, slots) term that masks the logits of a shifted grid."""
        labels = jnp.asarray(self.get_region_labels())
        return jnp.where(labels[:, :, None] == labels[:, None], 0, _MASKED_LOGIT)

    def get_gather_indices(self, map_shape: tuple[int, int], to_slots: bool) -> np.ndarray:
        """Returns each slot's pixel index if `to_slots`, else each pixel's slot index."""
        pixel_count = math.prod(map_shape)
        indices = np.arange(pixel_count, dtype=np.int32).reshape(map_shape)
        pixels = self._partition_indices(indices, _PADDING).ravel()
        if to_slots:
            return pixels
        slots = np.full(pixel_count, _PADDING, np.int32)
        slots[pixels[pixels != _PADDING]] = np.flatnonzero(pixels != _PADDING)
        return slots

    def _partition_indices(self, indices: np.ndarray, fill_value: int) -> np.ndarray:
        windows = self.partition_windows(indices[None, :, :, None], fill_value)[0, :, :, 0]  # type: ignore
        return np.pad(windows, ((0, 0), (0, self.extra_slots)), constant_values=fill_value)


def expand_position_bias(table: Array, window_size: int) -> Array:
    """Maps a ((2 * size - 1)**2, heads) table to (heads, size**2, size**2), by query and key.

    It uses two matmuls, so that the gradient needs no scatter.
    """
    positions, offset_count = np.arange(window_size), 2 * window_size - 1
    offsets = jax.nn.one_hot(positions[:, None] - positions + window_size - 1, offset_count)
    by_row = einsum("rch,qkr->hqkc", table.reshape(offset_count, offset_count, -1), offsets)
    bias = einsum("hqkc,pjc->hqpkj", by_row, offsets)
    return bias.reshape(-1, window_size**2, window_size**2)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2, 3))
def _permute_pixels(
    x: Array, grid: WindowGrid, map_shape: tuple[int, int], to_slots: bool
) -> Array:
    """Permutes `x` between pixels and window slots. The custom VJP is a gather, not a scatter."""
    indices = grid.get_gather_indices(map_shape, to_slots)
    gathered = x.at[:, np.maximum(indices, 0)].get(
        mode="promise_in_bounds", wrap_negative_indices=False
    )
    if indices.min() == _PADDING:
        return jnp.where((indices != _PADDING)[:, None, None], gathered, 0)
    return gathered


_permute_pixels.defvjp(
    lambda x, *arguments: (_permute_pixels(x, *arguments), None),
    lambda grid, map_shape, to_slots, _, cotangent: (
        _permute_pixels(cotangent, grid, map_shape, not to_slots),
    ),
)
