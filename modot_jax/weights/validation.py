"""Strict weight loading: the stored names and shapes must equal those of the network."""

from collections.abc import Mapping

import numpy as np

from modot_jax.errors import InputError, format_truncated_list


def check_shapes(
    tensors: Mapping[str, np.ndarray], expected: Mapping[str, tuple[int, ...]], source: str
) -> None:
    """Raises one `InputError` that lists the missing, unexpected and misshaped `tensors`."""
    names_by_error = {
        "Missing": sorted(expected.keys() - tensors.keys()),
        "Unexpected": sorted(tensors.keys() - expected.keys()),
        "Wrong shape": [
            f"{name} is {tensors[name].shape} instead of {shape}"
            for name, shape in expected.items()
            if name in tensors and tensors[name].shape != shape
        ],
    }
    lines = [
        f"{error}: {format_truncated_list(names)}."
        for error, names in names_by_error.items()
        if names
    ]
    if lines:
        header = (
            f"The weights in {source} do not match the network. "
            "Use weights of the same architecture and size."
        )
        raise InputError("\n  ".join([header, *lines]))
