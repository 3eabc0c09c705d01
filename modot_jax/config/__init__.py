"""Run settings: edited as a `ConfigDict`, then frozen into the validated dataclasses of `schema`.

The functions are imported on first use, so that `modot --help` does not import ml_collections.
"""

import importlib
from typing import TYPE_CHECKING, Any

from modot_jax.config.schema import Config

__all__ = [
    "Config",
    "default_config",
    "freeze_config",
    "load_config",
    "load_preset",
    "paper_config",
]

if TYPE_CHECKING:
    from modot_jax.config.loading import (
        default_config,
        freeze_config,
        load_config,
        load_preset,
        paper_config,
    )
else:

    def __getattr__(name: str) -> Any:
        if name in __all__:
            return getattr(importlib.import_module("modot_jax.config.loading"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
