"""One `EncoderSpec` for each value of `model.encoder`, built-in or registered by the user."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from modot_jax import registry
from modot_jax.errors import InputError
from modot_jax.models.config import ArchitectureConfig
from modot_jax.models.interfaces import Encoder
from modot_jax.models.swin import SwinTransformer
from modot_jax.models.vit import DINOv2

_REQUIRED_ATTRIBUTES = ("strides", "size_multiple", "input_mean", "input_std")


@dataclasses.dataclass(frozen=True)
class EncoderSpec:
    """An encoder, and how to load its pretrained weights.

    Attributes:
        name: The value of `model.encoder` that selects it. model.json stores it.
        module_type: The subclass of `Encoder`.
        settings_type: A dataclass. Its fields are under `config.model.custom.NAME`, and the module
            gets an instance as `self.settings`. model.json stores their values.
        read_pretrained: Takes the value of `model.pretrained` and the settings. Returns arrays by
            path within the encoder, such as "params/stem/kernel". Others are randomly initialized.
        imagenet_source: The `read_pretrained` source for the default `model.pretrained="imagenet"`.
            If None, the encoder is randomly initialized.
    """

    name: str
    module_type: type[Encoder]
    _: dataclasses.KW_ONLY
    settings_type: type | None = None
    read_pretrained: Callable[[str, Any], Mapping[str, np.ndarray]] | None = None
    imagenet_source: str | None = None


ENCODERS: registry.Registry[EncoderSpec] = registry.ENCODERS


def register_encoder(spec: EncoderSpec) -> None:
    """Makes `spec.name` a value of `model.encoder`, and lets models that name it be loaded.

    Raises:
        InputError: If the name is invalid or built in, or another field of `spec` is invalid.
    """
    module_type = spec.module_type
    if not (isinstance(module_type, type) and issubclass(module_type, Encoder)):
        raise InputError(f"module_type must be a subclass of Encoder, not {module_type!r}.")
    if missing := [name for name in _REQUIRED_ATTRIBUTES if not hasattr(module_type, name)]:
        raise InputError(f"{module_type.__name__} needs the class attributes {', '.join(missing)}.")
    ENCODERS.add_custom(spec)


def get_encoder_spec(config: ArchitectureConfig) -> EncoderSpec:
    """Raises `InputError` if `config.encoder` is not registered."""
    return config.custom_encoder or ENCODERS[config.encoder]


ENCODERS.add_builtins(EncoderSpec("swin", SwinTransformer), EncoderSpec("dinov2", DINOv2))
