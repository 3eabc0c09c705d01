"""MoDOT: one network from an image to depth and occlusion boundaries.

model = MoDOT(ARCHITECTURES["tiny"], max_depth=10.0)
variables = model.init(jax.random.key(0), images, train=False)
depth = model.apply(variables, images, train=False)["refiner"].depth
"""

import math
from collections.abc import Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from modot_jax import ops
from modot_jax.errors import InputError
from modot_jax.models.config import ArchitectureConfig
from modot_jax.models.dpt import DPTDecoder
from modot_jax.models.interfaces import Decoder, Encoder, Features, Outputs
from modot_jax.models.newcrfs import NeWCRFsDecoder
from modot_jax.models.refiner import Refiner
from modot_jax.models.registry import get_encoder_spec
from modot_jax.models.spatial import pad_to_multiple
from modot_jax.models.variables import (
    Shape,
    Specs,
    Variables,
    cast_to_compute_dtype,
    get_variable_specs,
)

DECODERS: dict[str, type[Decoder]] = {"newcrfs": NeWCRFsDecoder, "dpt": DPTDecoder}


class MoDOT(nn.Module):
    """Stage one, named "stage1", and the refiner, named "refiner".

    Attributes:
        max_depth: The upper end of the depth range, in model units.
        with_boundaries: If False, there is no image path, boundary decoder or refiner.
        with_refiner: If False, there is no refiner, as with a single task or the DPT decoder.
        max_drop_rate: Stochastic depth at the last encoder block. In training, a rate above 0 needs
            the `drop_path` random stream.
        dtype: The type of the operands of convolutions and dense layers. Variables, statistics and
            outputs are float32.
        freeze_encoder: If True, the encoder always runs as in inference, and gets no gradient.
    """

    config: ArchitectureConfig
    max_depth: float = 10.0
    with_boundaries: bool = True
    with_refiner: bool = True
    max_drop_rate: float = 0.0
    dtype: DTypeLike = jnp.float32
    freeze_encoder: bool = False

    @property
    def stages(self) -> tuple[str, ...]:
        can_refine = self.with_boundaries and self.config.ablation.tasks == "both"
        can_refine &= DECODERS[self.config.decoder].supports_refiner
        return ("stage1", "refiner") if self.with_refiner and can_refine else ("stage1",)

    def setup(self) -> None:
        with_boundaries = self.with_boundaries and self.config.ablation.tasks != "depth"
        self.stage1 = StageOne(
            self.config,
            self.max_depth,
            with_boundaries,
            self.max_drop_rate,
            self.dtype,
            self.freeze_encoder,
        )
        self.refiner = Refiner(self.max_depth, self.config.ablation.learned_upsampler, self.dtype)

    def __call__(
        self, images: Array, *, train: bool, feature_maps: Sequence[Array] | None = None
    ) -> dict[str, Outputs]:
        """Returns each stage's outputs for (B, H, W, 3) RGB images in 0..255, of any size.

        `train` applies to the last stage, and needs `mutable="batch_stats"`. Under a refiner in
        training, stage one is frozen: it runs as in inference, and receives no gradient. Given the
        `feature_maps` from `encode_images`, the encoder does not run.
        """
        has_refiner = "refiner" in self.stages
        outputs, features = self.stage1(images, feature_maps, train=train and not has_refiner)
        if not has_refiner:
            return {"stage1": outputs}
        features = jax.lax.stop_gradient(features) if train else features
        assert features is not None
        return {"stage1": outputs, "refiner": self.refiner(features, train=train)}

    def encode_images(self, images: Array) -> list[Array]:
        """Returns the encoder's feature maps in inference mode. It reads no other variables."""
        return self.stage1.encode_images(images, train=False)


class StageOne(nn.Module):
    """The encoder and the decoder. Its attributes are those of `MoDOT`."""

    config: ArchitectureConfig
    max_depth: float
    with_boundaries: bool
    max_drop_rate: float
    dtype: DTypeLike
    freeze_encoder: bool

    def setup(self) -> None:
        encoder_type = get_encoder_spec(self.config).module_type
        self.encoder: Encoder = encoder_type(self.config, self.max_drop_rate, self.dtype)

    @nn.compact
    def __call__(
        self, images: Array, feature_maps: Sequence[Array] | None, *, train: bool
    ) -> tuple[Outputs, Features | None]:
        config = self.config
        decoder = DECODERS[config.decoder](config, self.max_depth, self.with_boundaries, self.dtype)
        if self.encoder.strides != decoder.input_strides:
            raise InputError(
                f"Encoder {config.encoder!r} has strides {self.encoder.strides}, but decoder "
                f"{config.decoder!r} needs {decoder.input_strides}."
            )
        nn.share_scope(self, decoder)  # Stores the decoder's variables without a path prefix.
        x = self._normalize_images(images)
        if feature_maps is None:
            feature_maps = self.encode_images(images, train=train and not self.freeze_encoder)
        else:
            feature_maps = [y.astype(x.dtype) for y in feature_maps]
        if self.freeze_encoder:
            feature_maps = jax.lax.stop_gradient(feature_maps)
        return decoder(x, feature_maps, train=train)

    def encode_images(self, images: Array, *, train: bool) -> list[Array]:
        """Returns one (B, H / stride, W / stride, C) map for each stride, rounded up."""
        encoder, (height, width) = self.encoder, images.shape[1:3]
        padded = pad_to_multiple(self._normalize_images(images), encoder.size_multiple)
        feature_maps = encoder(padded, train=train)
        _check_feature_maps(self.config.encoder, feature_maps, padded.shape, encoder.strides)
        return [  # Crops the rows and columns that contain only padding.
            y[:, : math.ceil(height / stride), : math.ceil(width / stride)]
            for y, stride in zip(feature_maps, encoder.strides, strict=True)
        ]

    def _normalize_images(self, images: Array) -> Array:
        mean, std = np.array([self.encoder.input_mean, self.encoder.input_std], np.float32)
        x = (images.astype(jnp.float32) / 255 - mean) / std
        return x.astype(ops.get_activation_dtype(self.dtype))


def _check_feature_maps(
    encoder_name: str, feature_maps: list[Array], image_shape: Shape, strides: tuple[int, ...]
) -> None:
    expected = [tuple(math.ceil(side / x) for side in image_shape[1:3]) for x in strides]
    if (sizes := [y.shape[1:3] for y in feature_maps]) != expected:
        raise InputError(
            f"Encoder {encoder_name!r} returned maps of sizes {sizes} for images of size "
            f"{image_shape[1:3]}; its strides {strides} need {expected}."
        )


def is_encoder_path(path: str) -> bool:
    """Returns whether a stage-one path, such as "params/encoder/...", is in the encoder."""
    return path.split("/")[1] == "encoder"


def merge_stages(weights: dict[str, Variables]) -> Variables:
    """Maps stored weights, {stage: {collection: ...}}, to Flax's {collection: {stage: ...}}."""
    collections = {name for variables in weights.values() for name in variables}
    return {name: {stage: x[name] for stage, x in weights.items()} for name in sorted(collections)}


def get_stage_specs(model: MoDOT) -> dict[str, Specs]:
    """Returns each stage's variables by stored path, such as "params/encoder/embedding/kernel"."""
    # These attributes do not affect the variables, so they are excluded from the trace cache key.
    template = model.clone(
        max_depth=1.0, max_drop_rate=0.0, with_refiner=True, freeze_encoder=False
    )
    by_stage: dict[str, Specs] = {stage: {} for stage in template.stages}
    for path, spec in get_variable_specs(template).items():
        collection, stage, name = path.split("/", 2)
        by_stage[stage][f"{collection}/{name}"] = spec
    return {stage: by_stage[stage] for stage in model.stages}


def get_variable_shapes(
    config: ArchitectureConfig, with_boundaries: bool = True
) -> dict[str, dict[str, Shape]]:
    """Returns the shapes of `get_stage_specs`."""
    by_stage = get_stage_specs(MoDOT(config, with_boundaries=with_boundaries))
    return {
        stage: {path: x.shape for path, x in specs.items()} for stage, specs in by_stage.items()
    }


def cast_weights(model: MoDOT, weights: dict[str, Variables]) -> dict[str, Variables]:
    """Casts the weights to their compute dtypes in advance. The outputs are unchanged.

    A kernel that BatchNorm is folded into stays float32, so that it is rounded only once.
    """
    specs = get_stage_specs(model)
    return {stage: cast_to_compute_dtype(x, specs[stage]) for stage, x in weights.items()}
