"""The encoder and decoder interfaces, and the output types of the stages."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from modot_jax.models.config import ArchitectureConfig
from modot_jax.registry import create_settings


class Outputs(NamedTuple):
    """One stage's float32 (B, H, W) maps, at the size of the image."""

    depth: Array | None  # In model units. None if the network predicts only boundaries.
    # Any side outputs, coarse to fine, and then the final output. Empty without boundaries.
    boundary_logits: tuple[Array, ...]

    @property
    def boundary_probability(self) -> Array | None:
        return jax.nn.sigmoid(self.boundary_logits[-1]) if self.boundary_logits else None


class Features(NamedTuple):
    """The decoder's last feature maps, which are the refiner's input."""

    depth: Array  # At stride 4.
    boundary: Array  # At full resolution.


def create_encoder_settings(config: ArchitectureConfig) -> Any:
    """Returns the encoder's settings. Raises `InputError` if they violate its `settings_type`."""
    settings_type = config.custom_encoder.settings_type if config.custom_encoder else None
    return create_settings(settings_type, config.encoder_settings, f"model.custom.{config.encoder}")


class Encoder(nn.Module):
    """Maps normalized images to feature maps.

    Its variables must come from `models.layers`, or from `variables.declare_variable`.

    Attributes:
        strides: The stride of each returned map, fine to coarse.
        size_multiple: `MoDOT` pads the image height and width to multiples of this value.
        input_mean: Subtracted from RGB in 0..1.
        input_std: The divisor after subtracting `input_mean`.
        needs_fov_correction: Whether depth predicted from its features assumes the training
            camera, so that another camera's is scaled by the ratio of the focal lengths.
        weights_format: The key of its converter in `weights.pretrained.CONVERTERS`. A custom
            encoder may have `EncoderSpec.read_pretrained` instead.
    """

    config: ArchitectureConfig
    max_drop_rate: float = 0.0
    dtype: DTypeLike = jnp.float32

    strides: ClassVar[tuple[int, ...]]
    size_multiple: ClassVar[int]
    input_mean: ClassVar[tuple[float, float, float]]
    input_std: ClassVar[tuple[float, float, float]]
    needs_fov_correction: ClassVar[bool] = True
    weights_format: ClassVar[str | None] = None

    @property
    def settings(self) -> Any:
        """An instance of its `EncoderSpec.settings_type`, or None if it has none."""
        return create_encoder_settings(self.config)

    def __call__(self, images: Array, *, train: bool) -> list[Array]:
        """Maps (B, H, W, 3) to one (B, H / stride, W / stride, C) map per stride, rounded up."""
        raise NotImplementedError


class Decoder(nn.Module):
    """Maps an encoder's feature maps to depth and boundaries.

    Attributes:
        input_strides: The `Encoder.strides` that it accepts.
        output_stride: The stride at which depth is predicted, before bilinear upsampling.
        supports_refiner: Whether it returns `Features`.
    """

    config: ArchitectureConfig
    max_depth: float
    with_boundaries: bool = True
    dtype: DTypeLike = jnp.float32

    input_strides: ClassVar[tuple[int, ...]]
    output_stride: ClassVar[int]
    supports_refiner: ClassVar[bool] = True

    def __call__(
        self, images: Array, feature_maps: Sequence[Array], *, train: bool
    ) -> tuple[Outputs, Features | None]:
        """Decodes normalized, unpadded images. `Features` is None for a single-task network."""
        raise NotImplementedError
