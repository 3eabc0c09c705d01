"""The names that a custom dataset, loss or encoder needs. docs/extending.md has an example of each.

Each is imported on first use, so a file that registers only a dataset does not import JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from modot_jax.config.schema import DataConfig
    from modot_jax.data.dataset import Dataset, NoSuchSplitError, Sample, SampleRef
    from modot_jax.data.registry import DatasetSpec, register_dataset
    from modot_jax.geometry import Camera
    from modot_jax.losses.registry import LossInputs, LossSpec, register_loss
    from modot_jax.models.interfaces import Encoder
    from modot_jax.models.layers import BatchNorm, Conv, Dense, GroupNorm, LayerNorm
    from modot_jax.models.registry import EncoderSpec, register_encoder
    from modot_jax.models.variables import Initializer, declare_variable

__all__ = [
    "BatchNorm",
    "Camera",
    "Conv",
    "DataConfig",
    "Dataset",
    "DatasetSpec",
    "Dense",
    "Encoder",
    "EncoderSpec",
    "GroupNorm",
    "Initializer",
    "LayerNorm",
    "LossInputs",
    "LossSpec",
    "NoSuchSplitError",
    "Sample",
    "SampleRef",
    "declare_variable",
    "register_dataset",
    "register_encoder",
    "register_loss",
]

_NAMES_BY_MODULE = {
    "config.schema": ("DataConfig",),
    "data.dataset": ("Dataset", "SampleRef", "NoSuchSplitError", "Sample"),
    "data.registry": ("DatasetSpec", "register_dataset"),
    "geometry": ("Camera",),
    "losses.registry": ("LossInputs", "LossSpec", "register_loss"),
    "models.interfaces": ("Encoder",),
    "models.layers": ("BatchNorm", "Conv", "Dense", "GroupNorm", "LayerNorm"),
    "models.registry": ("EncoderSpec", "register_encoder"),
    "models.variables": ("Initializer", "declare_variable"),
}


def __getattr__(name: str) -> Any:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names:
            return getattr(importlib.import_module(f"modot_jax.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
