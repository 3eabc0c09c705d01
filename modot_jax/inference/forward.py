"""Compiles and runs the network's forward pass on batches of preprocessed images."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from modot_jax.errors import InputError
from modot_jax.inference.postprocessing import blend_flipped_depth, sharpen_depth
from modot_jax.io.intrinsics import ImageSize
from modot_jax.io.resize import resize_image
from modot_jax.models.interfaces import Outputs
from modot_jax.models.modot import MoDOT, cast_weights, merge_stages
from modot_jax.models.variables import Variables
from modot_jax.ops.backend import Backend, get_backend, get_compiler_options, use_backend
from modot_jax.trace_cache import get_abstract_arrays, load_or_trace
from modot_jax.weights.model_io import Model, ModelMetadata

_MAX_CACHED_PROGRAMS = 12
_BATCH_AXIS = "batch"


class DensePrediction(NamedTuple):
    """The (..., H, W) outputs of one stage."""

    depth: Any  # In meters if the model is metric. None for a boundary-only model.
    boundary: Any  # Probabilities. None for a depth-only model.

    def resize_maps(
        self, size: ImageSize, output_stride: int, sharpen: bool = False
    ) -> "DensePrediction":
        """Resizes (H, W) maps to `size`. Raises `InputError` to `sharpen` if a map is None."""
        if not sharpen:
            return DensePrediction(*(None if x is None else resize_image(x, size) for x in self))
        if self.depth is None or self.boundary is None:
            raise InputError(
                "sharpen=True requires a model that predicts both depth and boundaries. "
                "Omit sharpen or --sharpen."
            )
        depth = sharpen_depth(self.depth, self.boundary, size, output_stride)
        return DensePrediction(depth, resize_image(self.boundary, size))


class ModelRunner:
    """Replicates a model's weights on `devices`, and shards each batch over them.

    Raises `InputError` unless `precision` is "float32" or "bfloat16".
    """

    def __init__(self, model: Model, precision: str, devices: Sequence[jax.Device]) -> None:
        if precision not in ("float32", "bfloat16"):
            raise InputError(f'precision must be "float32" or "bfloat16", not {precision!r}.')
        self._metadata, self.precision = model.metadata, precision
        self.stages = self._metadata.stages
        self._backend = get_backend()  # `predict_batch` may be called from another thread.
        self._mesh = create_batch_mesh(devices)
        weights = cast_weights(create_network(self._metadata, precision), model.weights)
        self.weights = jax.device_put(weights, get_replicated_sharding(self._mesh))
        self._abstract_weights = get_abstract_arrays(self.weights)

    def predict_batch(
        self, images: np.ndarray, stages: tuple[str, ...], flip: bool, batch_size: int = 1
    ) -> list[dict[str, DensePrediction]]:
        """Returns the (H, W) maps of each image by stage, for (B, H, W, 3) uint8 `images`.

        A batch of fewer than `batch_size` images is padded, which avoids another compilation.
        """
        image_count = len(images)
        padded_count = max(image_count, batch_size)
        padded_count += -padded_count % self._mesh.size
        images = images[np.minimum(np.arange(padded_count), image_count - 1)]
        spec = _ProgramSpec(
            self._metadata, self.precision, stages, self._backend, self._mesh,
            get_abstract_arrays(images), self._abstract_weights,
        )  # fmt: skip
        program, sharding = _compile_program(spec), get_batch_sharding(self._mesh)
        views = [images, images[:, :, ::-1]] if flip else [images]
        outputs = jax.device_get(
            [program(self.weights, jax.device_put(view, sharding)) for view in views]
        )
        return [
            {
                stage: _merge_views([DensePrediction(*output[stage]) for output in outputs], index)
                for stage in stages
            }
            for index in range(image_count)
        ]


@dataclasses.dataclass(frozen=True)
class _ProgramSpec:
    """The cache key of a compiled program."""

    metadata: ModelMetadata
    precision: str
    stages: tuple[str, ...]
    backend: Backend
    mesh: Mesh
    abstract_images: jax.ShapeDtypeStruct
    abstract_weights: Any = dataclasses.field(compare=False)  # The other fields determine it.


# The cache is global, because training creates a new `ModelRunner` for each validation.
@functools.lru_cache(maxsize=_MAX_CACHED_PROGRAMS)
def _compile_program(spec: _ProgramSpec) -> jax.stages.Compiled:
    arguments = spec.abstract_weights, spec.abstract_images
    with use_backend(spec.backend):
        traced = trace_forward(spec.metadata, spec.precision, spec.stages, *arguments, spec.mesh)
        return traced.lower().compile()


def create_batch_mesh(devices: Sequence[jax.Device]) -> Mesh:
    """Returns the one-dimensional mesh for data parallelism."""
    return Mesh(devices, (_BATCH_AXIS,), axis_types=(AxisType.Auto,))


def get_replicated_sharding(mesh: Mesh) -> NamedSharding:
    """Returns the sharding that copies an array to every device of `mesh`."""
    return NamedSharding(mesh, PartitionSpec())


def get_batch_sharding(mesh: Mesh) -> NamedSharding:
    """Returns the sharding that splits an array's leading axis over a `create_batch_mesh` mesh."""
    return NamedSharding(mesh, PartitionSpec(_BATCH_AXIS))


def trace_forward(
    metadata: ModelMetadata,
    precision: str,
    stages: tuple[str, ...],
    weights: Any,
    images: Any,
    mesh: Mesh,
) -> jax.stages.Traced:
    """Traces `apply_network` for the shapes of `weights` and `images`, which may be abstract.

    The program returns plain (depth, boundary) tuples: the trace cache cannot store named tuples.
    """

    def run_forward(*arguments: Any) -> dict[str, tuple[Any, ...]]:
        maps_by_stage = apply_network(metadata, precision, stages, *arguments)
        return {stage: tuple(maps) for stage, maps in maps_by_stage.items()}

    return jax.jit(
        load_or_trace((metadata, precision, stages), run_forward, weights, images),
        in_shardings=(get_replicated_sharding(mesh), get_batch_sharding(mesh)),
        compiler_options=get_compiler_options(),
    ).trace(weights, images)


def create_network(metadata: ModelMetadata, precision: str, refine: bool = True) -> MoDOT:
    """Returns the Flax module for a stored model's weights."""
    heads = metadata.trained_heads
    return MoDOT(
        metadata.architecture,
        metadata.depth.max_depth,
        with_boundaries=heads.boundary,
        with_refiner=heads.refiner and refine,
        dtype=precision,
    )


def apply_network(
    metadata: ModelMetadata,
    precision: str,
    stages: tuple[str, ...],
    weights: dict[str, Variables],
    images: Array,
) -> dict[str, DensePrediction]:
    """Returns the (B, H, W) maps of each of `stages`, for (B, H, W, 3) RGB `images` in 0..255."""
    network = create_network(metadata, precision, refine="refiner" in stages)
    outputs: Any = network.apply(merge_stages(weights), images, train=False)
    output_scale = metadata.depth.output_scale
    return {stage: _convert_outputs(outputs[stage], output_scale) for stage in stages}


def _convert_outputs(outputs: Outputs, output_scale: float) -> DensePrediction:
    depth = None if outputs.depth is None else outputs.depth * output_scale
    return DensePrediction(depth, outputs.boundary_probability)


def _merge_views(views: list[DensePrediction], index: int) -> DensePrediction:
    """Returns the maps of image `index`, blended with those of the flipped view if there is one."""
    original, *flipped = jax.tree.map(lambda x: np.array(x[index]), views)
    if not flipped:
        return original
    depth, boundary = flipped[0]
    return DensePrediction(
        None if depth is None else blend_flipped_depth(original.depth, depth),
        None if boundary is None else (original.boundary + boundary[:, ::-1]) / 2,
    )
