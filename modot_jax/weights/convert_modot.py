"""Converts between a `Model` and the MoDOT authors' PyTorch checkpoints, of either stage."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy

from modot_jax.errors import InputError
from modot_jax.io.safe_write import write_atomically
from modot_jax.models.config import ARCHITECTURES, AblationConfig, ArchitectureConfig
from modot_jax.models.modot import get_variable_shapes
from modot_jax.paper_datasets import PaperDataset
from modot_jax.weights.model_io import Model, ModelMetadata, TrainedHeads, TrainingImages
from modot_jax.weights.tensor_io import read_tensors
from modot_jax.weights.torch_format import write_pth
from modot_jax.weights.torch_names import convert_from_torch, convert_to_torch

_DATA_PARALLEL_PREFIX = "module."  # Added by `torch.nn.DataParallel`.
_STAGE1_PREFIX = "init_model."  # The prefix of stage one's weights in a refiner checkpoint.


def read_torch_checkpoint(path: Path, dataset: PaperDataset) -> Model:
    """Reads a .pth or .safetensors checkpoint, and converts it with `convert_state_dict`."""
    return convert_state_dict(read_tensors(path), dataset, str(path))


def write_torch_checkpoint(model: Model, path: Path) -> None:
    """Writes a checkpoint for the authors' code, as safetensors or .pth by the suffix of `path`.

    Raises `InputError` for a depth-only model, an ablation or a learned upsampler.
    """
    metadata, architecture = model.metadata, model.metadata.architecture
    if not metadata.trained_heads.boundary:
        raise InputError(
            f"Cannot write {path}: the authors' network requires a boundary head, and the model "
            "has none. For a StableHLO export, pass a directory as --output."
        )
    if architecture.ablation.stage_one != AblationConfig() or metadata.has_upsampler:
        raise InputError(
            f"Cannot write {path}: the authors' code does not implement "
            f"{architecture.ablation}. --no-refine omits a learned upsampler. For a StableHLO "
            "export, pass a directory as --output."
        )
    if architecture.encoder != "swin":
        raise InputError(
            f"Cannot write {path}: the authors' code has no encoder {architecture.encoder!r}. "
            "For a StableHLO export, pass a directory as --output."
        )
    prefixes = {"stage1": _DATA_PARALLEL_PREFIX}
    if metadata.trained_heads.refiner:
        stage1_prefix = _DATA_PARALLEL_PREFIX + _STAGE1_PREFIX + _DATA_PARALLEL_PREFIX
        prefixes = {"stage1": stage1_prefix, "refiner": _DATA_PARALLEL_PREFIX}
    tensors = {
        prefix + name: values
        for stage, prefix in prefixes.items()
        for name, values in convert_to_torch(model.weights[stage], stage).items()
    }
    with write_atomically(path) as temporary_path:
        if path.suffix.lower() == ".safetensors":
            temporary_path.write_bytes(safetensors.numpy.save(tensors))
        else:
            write_pth(temporary_path, tensors)


def describe_torch_usage(metadata: ModelMetadata) -> str:
    """Returns the flags for the authors' code, and the depth unit. A checkpoint stores neither."""
    size_name, depth, images = metadata.architecture.name, metadata.depth, metadata.training_images
    if size_name in ("nano", "slim"):
        return f"The authors' code has no {size_name} network, and cannot load it."
    model_name = "MoDOT_SSR" if metadata.trained_heads.refiner else "MoDOT"
    unit = f"in units of {depth.metres_per_unit:g} m" if depth.is_metric else depth.output_unit
    resize_note = f" It was trained on images resized to {images.height} x {images.width}."
    return (
        f"Load it with --model_name {model_name} --encoder {size_name}07 "
        f"--max_depth {depth.max_depth:g}. "
        f"Its {depth.kind} depth is then {unit}.{resize_note if images.were_resized else ''}"
    )


def convert_state_dict(
    tensors: Mapping[str, np.ndarray], dataset: PaperDataset, source: str
) -> Model:
    """Returns the model of a state dict, with the depth format and image size of `dataset`.

    The architecture is inferred from the shapes. Raises `InputError`, which names `source`, for an
    unknown architecture or for missing, unexpected, misshaped or non-finite weights.
    """
    tensors_by_stage = _split_stages(tensors)
    architecture = _infer_architecture(tensors_by_stage["stage1"], source)
    shapes = get_variable_shapes(architecture)
    metadata = ModelMetadata(
        architecture,
        dataset.depth,
        TrainedHeads(boundary=True, refiner="refiner" in tensors_by_stage),
        TrainingImages(*dataset.image_size, dataset.fov_degrees),
    )
    weights = {
        stage: convert_from_torch(stage_tensors, stage, shapes[stage], source)
        for stage, stage_tensors in tensors_by_stage.items()
    }
    return Model(metadata, weights)


def _split_stages(tensors: Mapping[str, np.ndarray]) -> dict[str, dict[str, np.ndarray]]:
    nested, top_level = {}, {}
    for name, value in tensors.items():
        name = name.removeprefix(_DATA_PARALLEL_PREFIX)
        if name.startswith(_STAGE1_PREFIX):
            nested[name.removeprefix(_STAGE1_PREFIX).removeprefix(_DATA_PARALLEL_PREFIX)] = value
        else:
            top_level[name] = value
    return {"stage1": nested, "refiner": top_level} if nested else {"stage1": top_level}


def _infer_architecture(tensors: Mapping[str, np.ndarray], source: str) -> ArchitectureConfig:
    """Matches groups of weights by prefix, so that `check_shapes` can report a missing weight."""

    def get_leading_sizes(prefix: str) -> set[tuple[int, ...]]:
        return {value.shape[:1] for name, value in tensors.items() if name.startswith(prefix)}

    block_indices = {
        name.split(".")[4] for name in tensors if name.startswith("backbone.layers.2.blocks.")
    }
    if not block_indices:
        raise InputError(
            f"{source} is not a MoDOT checkpoint: it has no backbone.layers weights. If it "
            "contains an ImageNet encoder, set model.pretrained to it without converting it."
        )
    for architecture in ARCHITECTURES.values():
        if (
            (architecture.encoder_features,) in get_leading_sizes("backbone.patch_embed.")
            and (architecture.pyramid_features,) in get_leading_sizes("decoder.bottleneck.")
            and architecture.encoder_depths[2] == len(block_indices)
        ):
            return architecture
    raise InputError(
        f"The weight shapes in {source} match no supported network size. "
        f"Use a checkpoint of one of these sizes: {', '.join(ARCHITECTURES)}."
    )
