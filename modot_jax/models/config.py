"""The architectures. Stored models refer to `ARCHITECTURES` by key, so entries are immutable."""

import dataclasses
from typing import Any, Literal

from modot_jax.io.serialization import OMIT_IF_DEFAULT
from modot_jax.registry import ENCODERS, SettingValues

DEFAULT_ENCODER = "swin"

Tasks = Literal["both", "depth", "boundaries"]
CasmVariant = Literal[
    "whole", "none", "no_gates", "no_gate_from_depth", "no_gate_from_boundary", "gates_in_series",
    "no_strips", "no_square", "spatial_gate",
]  # fmt: skip


@dataclasses.dataclass(frozen=True)
class AblationConfig:
    """Variants of the paper's network: its ablations, and the learned upsampler."""

    tasks: Tasks = "both"  # A single-task network omits the other task's branch and CASM.
    casm: CasmVariant = "whole"
    learned_upsampler: bool = False  # Adds `LearnedUpsampler` to the refiner.

    def __post_init__(self) -> None:
        if self.tasks != "both" and self.casm != "whole":
            raise ValueError(f"tasks={self.tasks!r} has no CASM, so casm cannot be {self.casm!r}")

    @property
    def stage_one(self) -> "AblationConfig":
        """The fields that affect stage one, with the others at their defaults."""
        return AblationConfig(self.tasks, self.casm)

    @property
    def has_casm(self) -> bool:
        return self.tasks == "both" and self.casm != "none"


@dataclasses.dataclass(frozen=True)
class ArchitectureConfig:
    name: str
    encoder_features: int  # The first stage's channel count. In Swin it doubles at each stage.
    encoder_depths: tuple[int, int, int, int]  # Blocks per stage.
    pyramid_features: int = 512
    decoder_features: tuple[int, int, int, int] = (1024, 512, 256, 128)  # Coarse to fine.
    image_path_features: tuple[int, int] = (16, 64)  # Hidden, output.
    ablation: AblationConfig = dataclasses.field(default_factory=AblationConfig)
    # A name in `registry.ENCODERS`. Version 0.1.0 rejects a model.json with `encoder` or `decoder`.
    encoder: str = dataclasses.field(default=DEFAULT_ENCODER, metadata=OMIT_IF_DEFAULT)
    encoder_settings: SettingValues = dataclasses.field(
        default=SettingValues(), metadata=OMIT_IF_DEFAULT
    )
    # A key of `modot.DECODERS`.
    decoder: str = dataclasses.field(default="newcrfs", metadata=OMIT_IF_DEFAULT)
    # The `EncoderSpec` of a user's encoder. It is included in equality, so that registering the
    # name again invalidates each in-memory cache whose key contains this config.
    custom_encoder: Any = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "custom_encoder", ENCODERS.custom.get(self.encoder))

    @property
    def base(self) -> "ArchitectureConfig":
        """The `ARCHITECTURES` entry for this size: the default encoder, and no ablation."""
        return dataclasses.replace(
            self,
            ablation=AblationConfig(),
            encoder=ARCHITECTURES.get(self.name, self).encoder,
            encoder_settings=SettingValues(),
        )


ARCHITECTURES = {
    architecture.name: architecture
    for architecture in (
        ArchitectureConfig("nano", 32, (1, 1, 2, 1), 64, (128, 64, 64, 32), (8, 16)),
        ArchitectureConfig("slim", 96, (2, 2, 6, 2), 256, (512, 256, 128, 64), (16, 32)),
        ArchitectureConfig("tiny", 96, (2, 2, 6, 2)),
        ArchitectureConfig("small", 96, (2, 2, 18, 2)),
        ArchitectureConfig("base", 128, (2, 2, 18, 2)),
        ArchitectureConfig("large", 192, (2, 2, 18, 2)),
        *(
            ArchitectureConfig(
                name,
                features,
                (3, 3, 3, 3),
                decoder_features=(128, 32, 32, 16),
                encoder="dinov2",
                decoder="dpt",
            )
            for name, features in (("dinov2_small", 384), ("dinov2_base", 768))
        ),
    )
}
