"""Exports a model as StableHLO programs that run without this package or Flax."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.export
import numpy as np
from jax import Array

from modot_jax.inference.forward import apply_network
from modot_jax.inference.options import PredictOptions, should_sharpen_depth
from modot_jax.inference.postprocessing import estimate_surfaces
from modot_jax.inference.preprocessing import compute_working_sizes, get_training_focal_length
from modot_jax.io.intrinsics import ImageSize
from modot_jax.io.safe_write import create_directory_atomically, write_json
from modot_jax.io.serialization import KeyMap, get_stored_values, serialize_record
from modot_jax.models.variables import flatten_variables, unflatten_variables
from modot_jax.ops.backend import CPU_HAS_BFLOAT16, Backend, use_backend
from modot_jax.trace_cache import get_abstract_arrays
from modot_jax.weights.model_io import MODEL_SCHEMA, Model, ModelMetadata

_PLATFORMS = ("cpu", "cuda", "tpu")
# Output name to `DensePrediction` field.
_OUTPUT_KEYS: KeyMap = {"depth": "depth", "boundary": "boundary"}
_SHARPENING_KEYS = ("near_depth", "far_depth", "edge_distance")


def _get_normalized_focal_length(metadata: ModelMetadata) -> float | None:
    """Returns the training focal length over sqrt(area), or None if no correction applies."""
    if not metadata.needs_fov_correction:
        return None
    return get_training_focal_length((1, 1), metadata.training_images)


def describe_expected_input(metadata: ModelMetadata) -> str:
    """Returns instructions for the resizing and camera correction that an export omits."""
    training_images = metadata.training_images
    sizes = ", ".join(
        f"{height}x{width}" for height, width in compute_working_sizes(training_images)
    )
    text = (
        "The network expects RGB images resized to the working size with the nearest aspect "
        f"ratio: {sizes}. Resize its outputs back to the image's size."
    )
    if focal_length := _get_normalized_focal_length(metadata):
        text += (
            f" Its depth assumes a focal length of {focal_length:.4f} * sqrt(height * width) "
            "pixels. For another camera, multiply planar depth by the ratio of its focal length "
            "to this one."
        )
    return text


def export_programs(
    model: Model,
    sizes: Sequence[ImageSize],
    batch_size: int,
    precision: str,
    output_directory: Path,
) -> None:
    """Creates `output_directory` with weights.npz, export.json and one program per size.

    Each program takes the flat dictionary in weights.npz and (batch_size, height, width, 3) uint8
    images, and returns a dictionary of (batch_size, height, width) maps.
    """
    metadata, weights = model.metadata, flatten_variables(model.weights)
    abstract_weights = get_abstract_arrays(weights)
    program = jax.jit(functools.partial(_run_exported_network, metadata, precision))
    with create_directory_atomically(output_directory) as directory:
        for height, width in sizes:
            images = jax.ShapeDtypeStruct((batch_size, height, width, 3), np.uint8)
            exported = jax.export.export(program, platforms=_PLATFORMS)(abstract_weights, images)
            (directory / f"{height}x{width}.stablehlo").write_bytes(exported.serialize())
        np.savez(directory / "weights.npz", **weights)
        values = _create_export_json(metadata) | {"batch_size": batch_size, "sizes": sizes}
        write_json(directory / "export.json", values)


def _create_export_json(metadata: ModelMetadata) -> dict[str, Any]:
    training_images = metadata.training_images
    return {
        "unit": metadata.depth.output_unit,
        "kind": metadata.depth.kind,
        "input": "uint8 sRGB of shape (batch_size, height, width, 3)",
        "usage": describe_expected_input(metadata),
        "working_sizes": compute_working_sizes(training_images),
        "normalized_focal_length": _get_normalized_focal_length(metadata),
        "sharpen": should_sharpen_depth(metadata, metadata.stages[-1], PredictOptions.sharpen),
        "training_images": serialize_record(training_images, MODEL_SCHEMA),
    }


def _run_exported_network(
    metadata: ModelMetadata, precision: str, weights: dict[str, Array], images: Array
) -> dict[str, Array]:
    stage = metadata.stages[-1]

    def make_branch(backend: Backend) -> Any:
        def run_branch(weights: dict[str, Array], images: Array) -> dict[str, Array]:
            with use_backend(backend):
                maps = apply_network(
                    metadata, precision, (stage,), unflatten_variables(weights), images
                )[stage]
            outputs = get_stored_values(maps, _OUTPUT_KEYS)
            return {key: values for key, values in outputs.items() if values is not None}

        return run_branch

    outputs = jax.lax.platform_dependent(
        weights,
        images,
        cpu=make_branch(Backend("cpu", CPU_HAS_BFLOAT16)),
        cuda=make_branch(Backend("gpu", attention="xla")),
        tpu=make_branch(Backend("tpu")),
    )
    if should_sharpen_depth(metadata, stage, PredictOptions.sharpen):
        # The caller selects between the surfaces after resizing, so edges stay one pixel wide.
        surfaces = jax.vmap(estimate_surfaces, (0, 0, None))(
            outputs["depth"], outputs["boundary"], metadata.output_stride
        )
        outputs |= zip(_SHARPENING_KEYS, surfaces, strict=True)
    return outputs
