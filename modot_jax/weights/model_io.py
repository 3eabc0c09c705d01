"""A trained model, and the directory that stores it: `model.json` and `weights.safetensors`."""

import dataclasses
import json
import os
from pathlib import Path

import numpy as np
import safetensors.numpy

from modot_jax.errors import InputError, format_truncated_list
from modot_jax.geometry import DepthFormat
from modot_jax.io import serialization
from modot_jax.io.hub import resolve_source
from modot_jax.io.safe_write import write_atomically
from modot_jax.io.serialization import OMIT_IF_DEFAULT, serialize_record
from modot_jax.models.config import ARCHITECTURES, AblationConfig, ArchitectureConfig
from modot_jax.models.modot import DECODERS, get_variable_shapes, is_encoder_path
from modot_jax.models.registry import get_encoder_spec
from modot_jax.models.variables import Variables, flatten_variables, unflatten_variables
from modot_jax.weights.convert_dinov2 import read_pinned_encoder
from modot_jax.weights.tensor_io import (
    compute_checksum,
    read_safetensors,
    read_safetensors_metadata,
)
from modot_jax.weights.validation import check_shapes

FORMAT_VERSION = 2
METADATA_FILE = "model.json"
WEIGHTS_FILE = "weights.safetensors"
BUILTIN_MODELS = ("indoor",)
_BUILTIN_DIRECTORY = Path(__file__).parent / "builtin"
_MAX_METADATA_BYTES = 1 << 16
_MAX_IMAGE_SIDE = 100_000
# The only safetensors metadata key. Its value is JSON, since multiple keys would be written in
# nondeterministic order.
_HEADER_KEY = "modot"


@dataclasses.dataclass(frozen=True)
class TrainedHeads:
    """The heads that were trained in addition to depth. Untrained heads are not stored."""

    boundary: bool
    refiner: bool

    def __post_init__(self) -> None:
        if self.refiner and not self.boundary:
            raise ValueError("refiner=True requires boundary=True")


@dataclasses.dataclass(frozen=True)
class TrainingImages:
    """The size in pixels and the field of view of the training images, before cropping."""

    height: int
    width: int
    fov_degrees: float | None  # Horizontal.
    were_resized: bool = False  # If True, inference must also resize its input to this size.
    focal_ratio: float = dataclasses.field(default=1.0, metadata=OMIT_IF_DEFAULT)  # fy / fx.
    # The other working sizes are multiples of `size_multiple`, which avoids encoder padding.
    size_multiple: int = dataclasses.field(default=4, metadata=OMIT_IF_DEFAULT)

    def __post_init__(self) -> None:
        if not (0 < self.height <= _MAX_IMAGE_SIDE and 0 < self.width <= _MAX_IMAGE_SIDE):
            raise ValueError(
                f"height and width must be between 1 and {_MAX_IMAGE_SIDE}, not {self.height} and "
                f"{self.width}"
            )
        if self.fov_degrees is not None and not 0.1 < self.fov_degrees < 180:
            raise ValueError(f"fov_degrees must be between 0.1 and 180, not {self.fov_degrees}")
        for name in ("focal_ratio", "size_multiple"):
            if getattr(self, name) <= 0:
                raise ValueError(f"{name} must be positive, not {getattr(self, name)}")


@dataclasses.dataclass(frozen=True)
class ModelMetadata:
    """The contents of model.json."""

    architecture: ArchitectureConfig
    depth: DepthFormat
    trained_heads: TrainedHeads
    training_images: TrainingImages

    def __post_init__(self) -> None:
        tasks, heads = self.architecture.ablation.tasks, self.trained_heads
        if tasks != "both" and (heads.refiner or heads.boundary != (tasks == "boundaries")):
            raise ValueError(
                f"tasks={tasks} requires trained_heads with boundary={tasks == 'boundaries'} and "
                f"refiner=False, not {heads}"
            )
        if self.architecture.base not in ARCHITECTURES.values():
            raise ValueError(
                f"the dimensions of network {self.architecture.name!r} must equal those of one of "
                f"the sizes {', '.join(ARCHITECTURES)}"
            )
        if heads.refiner and not DECODERS[self.architecture.decoder].supports_refiner:
            raise ValueError(f"network {self.architecture.name!r} requires refiner=False")

    @property
    def has_upsampler(self) -> bool:
        return self.trained_heads.refiner and self.architecture.ablation.learned_upsampler

    @property
    def needs_fov_correction(self) -> bool:
        """Whether depth for another camera must be scaled by the ratio of the focal lengths."""
        return get_encoder_spec(self.architecture).module_type.needs_fov_correction

    @property
    def output_stride(self) -> int:
        """The stride at which the network predicts depth."""
        return DECODERS[self.architecture.decoder].output_stride

    @property
    def stages(self) -> tuple[str, ...]:
        return ("stage1", "refiner") if self.trained_heads.refiner else ("stage1",)


# Stored key to field, for model.json. A checkpoint's record.json reuses the nested records.
MODEL_SCHEMA: serialization.Schema = {
    ModelMetadata: {
        "network": "architecture",
        "depth": "depth",
        "trained_heads": "trained_heads",
        "training_images": "training_images",
    },
    ArchitectureConfig: {
        "name": "name",
        "encoder_width": "encoder_features",
        "encoder_blocks": "encoder_depths",
        "pyramid_width": "pyramid_features",
        "crf_widths": "decoder_features",
        "image_path_widths": "image_path_features",
        "design": "ablation",
        "encoder": "encoder",
        "encoder_settings": "encoder_settings",
        "decoder": "decoder",
    },
    AblationConfig: {"tasks": "tasks", "casm": "casm", "learned_upsampler": "learned_upsampler"},
    DepthFormat: {
        "metres_per_unit": "metres_per_unit",
        "kind": "kind",
        "min_depth": "min_depth",
        "max_depth": "max_depth",
        "per_image": "per_image",
    },
    TrainedHeads: {"boundary": "boundary", "refiner": "refiner"},
    TrainingImages: {
        "rows": "height",
        "columns": "width",
        "fov_degrees": "fov_degrees",
        "were_resized": "were_resized",
        "focal_ratio": "focal_ratio",
        "size_multiple": "size_multiple",
    },
}


@dataclasses.dataclass(frozen=True)
class _WeightsHeader:
    """Stored in the weights file, so that both are replaced together. Absent in version 0.1.0."""

    checksum: str | None = None
    training_hashes: str = ""  # Sorted, and separated by spaces.
    omits_encoder: bool = False  # The encoder is the default pretrained one, and is not stored.


_HEADER_KEYS = {
    "checksum": "checksum",
    "training_samples": "training_hashes",
    "omits_encoder": "omits_encoder",
}


@dataclasses.dataclass(frozen=True)
class Model:
    """A trained model: its metadata, and its float32 variables."""

    metadata: ModelMetadata
    weights: dict[str, Variables]  # By stage: "stage1" and, if it is trained, "refiner".
    # From `compute_sample_hashes`, including those of `init_from`. Empty if they are unknown.
    training_hashes: frozenset[str] = frozenset()

    def remove_refiner(self) -> "Model":
        """Returns a copy that has only stage one."""
        heads = dataclasses.replace(self.metadata.trained_heads, refiner=False)
        metadata = dataclasses.replace(self.metadata, trained_heads=heads)
        return Model(metadata, {"stage1": self.weights["stage1"]}, self.training_hashes)


def compute_model_checksum(model: Model) -> str:
    """Returns the checksum of the weights, which `write_model` also stores in their header."""
    return compute_checksum(flatten_variables(model.weights))


def write_model(model: Model, directory: Path, omit_encoder: bool = False) -> None:
    """Writes model.json and weights.safetensors, each atomically.

    With `omit_encoder`, `read_model` downloads the pinned pretrained encoder instead.

    Raises:
        InputError: If either would replace a file that was modified or not written by modot, or if
            the encoder to omit differs from the pinned one.
    """
    tensors = {
        path: np.ascontiguousarray(value)
        for path, value in flatten_variables(model.weights).items()
    }
    if omit_encoder:
        encoder = flatten_variables({"stage1": read_pinned_encoder(model.metadata.architecture)})
        if not all(np.array_equal(tensors.pop(path), value) for path, value in encoder.items()):
            raise InputError(
                f"Cannot omit the encoder from {directory}: it differs from the pretrained one. "
                "Train with stage1.freeze_encoder=true, or store the whole model."
            )
    metadata = {"format_version": FORMAT_VERSION, **serialize_record(model.metadata, MODEL_SCHEMA)}
    header = _WeightsHeader(
        compute_checksum(tensors), " ".join(sorted(model.training_hashes)), omit_encoder
    )
    header_json = json.dumps(serialization.get_stored_values(header, _HEADER_KEYS))
    with (
        write_atomically(directory / METADATA_FILE) as metadata_path,
        write_atomically(directory / WEIGHTS_FILE) as weights_path,
    ):
        metadata_path.write_text(json.dumps(metadata, indent=2) + "\n")
        safetensors.numpy.save_file(tensors, weights_path, {_HEADER_KEY: header_json})
        # safetensors ignores the umask, and creates a file that only its owner can read.
        weights_path.chmod(metadata_path.stat().st_mode)


def read_model(source: str | os.PathLike[str]) -> Model:
    """Reads a model directory, the hub repository `hf://owner/name`, or a built-in model by name.

    Raises:
        InputError: If a file is missing or corrupt, the format version is not supported, or the
            weights do not match the network in model.json.
    """
    if source in BUILTIN_MODELS and not (Path(source) / METADATA_FILE).exists():
        source = _BUILTIN_DIRECTORY / source
    directory = resolve_source(source, (METADATA_FILE, WEIGHTS_FILE))
    metadata = _read_metadata(directory)
    weights_path = directory / WEIGHTS_FILE
    header = _read_header(weights_path)
    heads = metadata.trained_heads
    expected_shapes = {
        f"{stage}/{path}": shape
        for stage, shapes in get_variable_shapes(metadata.architecture, heads.boundary).items()
        if stage in metadata.stages
        for path, shape in shapes.items()
        if not (header.omits_encoder and is_encoder_path(path))
    }

    def check_tensors(tensors: dict[str, np.ndarray]) -> None:
        check_shapes(tensors, expected_shapes, str(weights_path))
        if errors := [
            f"{name} is {x.dtype}" for name, x in tensors.items() if x.dtype != "float32"
        ]:
            raise InputError(
                f"{weights_path} must contain only float32 tensors, but "
                f"{format_truncated_list(errors)}. Use the file that modot wrote."
            )

    tensors = read_safetensors(weights_path, check_tensors, header.checksum)
    if header.checksum is None:
        _check_nonzero_kernels(tensors, weights_path)
    if header.omits_encoder:
        tensors |= flatten_variables({"stage1": read_pinned_encoder(metadata.architecture)})
    return Model(metadata, unflatten_variables(tensors), frozenset(header.training_hashes.split()))


def read_training_hashes(model_directory: Path) -> frozenset[str]:
    """Returns `Model.training_hashes` without reading the weights."""
    return frozenset(_read_header(model_directory / WEIGHTS_FILE).training_hashes.split())


def _read_header(path: Path) -> _WeightsHeader:
    if (header_json := read_safetensors_metadata(path).get(_HEADER_KEY)) is None:
        return _WeightsHeader()
    try:
        values = json.loads(header_json)
    except (RecursionError, ValueError) as error:
        raise InputError(
            f"{path} is corrupt: its metadata is not JSON ({error}). Download or copy the file "
            "again."
        ) from error
    schema: serialization.Schema = {_WeightsHeader: _HEADER_KEYS}
    return serialization.parse_record(_WeightsHeader, values, f"{path}: metadata", schema)


def _check_nonzero_kernels(tensors: dict[str, np.ndarray], path: Path) -> None:
    """Rejects all-zero stage-one kernels, which indicate an incomplete download."""
    zero_kernels = [
        name
        for name, values in tensors.items()
        if name.startswith("stage1/") and name.endswith("/kernel")
        if not (values.flat[0] or values.any())
    ]
    if zero_kernels:
        raise InputError(
            f"{path} is corrupt: {len(zero_kernels)} kernels are all zeros "
            f"({format_truncated_list(zero_kernels)}). Download or copy the file again."
        )


def _read_metadata(directory: Path) -> ModelMetadata:
    path = directory / METADATA_FILE
    if not path.is_file():
        if (directory / "model" / METADATA_FILE).is_file():
            hint = f"It is a work directory; use {directory / 'model'}."
        else:
            hint = "Create one with `modot train`, or from a checkpoint with `modot convert`."
        raise InputError(f"{directory} is not a model directory: it has no {METADATA_FILE}. {hint}")
    if (byte_count := path.stat().st_size) > _MAX_METADATA_BYTES:
        raise InputError(
            f"{path} has {byte_count} bytes, and the limit is {_MAX_METADATA_BYTES}. Use the file "
            "that modot wrote."
        )
    values = serialization.read_json(path)
    serialization.pop_format_version(values, FORMAT_VERSION, path)
    return serialization.parse_record(ModelMetadata, values, str(path), MODEL_SCHEMA)
