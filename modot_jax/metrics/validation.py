"""Input validation that all metrics share."""

import numpy as np

from modot_jax.errors import InputError


def check_shape(predicted: np.ndarray, other: np.ndarray, name: str = "target") -> None:
    """Raises InputError unless `other`, the caller's parameter `name`, has the prediction's shape.

    Broadcasting would score the wrong pixels, and the Numba kernels do not check bounds.
    """
    if predicted.shape != other.shape:
        raise InputError(
            f"The prediction has shape {predicted.shape}, but {name} has shape {other.shape}. "
            f"Resize the prediction to the shape of {name}."
        )


def convert_to_mask(values: np.ndarray, name: str) -> np.ndarray:
    """Returns `values != 0`, so that 0/1 and 0/255 masks are equal. Raises InputError for NaN."""
    values = np.asarray(values)
    if values.dtype.kind == "f" and np.isnan(values).any():
        raise InputError(
            f"{name} contains {np.isnan(values).sum()} NaN values. Replace them with 0 or 1."
        )
    return values.astype(bool, copy=False)
