"""The training losses. Maps are (B, H, W), and each loss is a float32 scalar for the batch."""

from typing import Any, NamedTuple

from jax import Array


class Labels(NamedTuple):
    """The targets of a batch."""

    # In model units, or in any unit if the losses are scale-invariant. 0 where there is no label.
    depth: Array
    boundary: Array  # bool.
    boundary_valid_mask: Array  # True where `boundary` is labeled.
    # The ranking loss samples its pairs from `image` and `instances`.
    image: Any = None  # (B, H, W, 3) uint8.
    instances: Any = None  # Integer instance IDs.
