"""The `Predictor` that `modot_jax.load` returns, and its result, `Prediction`."""

import dataclasses
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Never, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from PIL import Image

from modot_jax.errors import InputError
from modot_jax.geometry import Camera, DepthKind, DepthUnit
from modot_jax.inference.forward import DensePrediction, ModelRunner, apply_network
from modot_jax.inference.options import (
    Intrinsics,
    PredictKeywords,
    PredictOptions,
    Resolution,
    reject_unknown_options,
    should_sharpen_depth,
)
from modot_jax.inference.postprocessing import apply_fov_correction, find_flying_pixels
from modot_jax.inference.preprocessing import (
    CameraSource,
    ImageInput,
    PreprocessedImage,
    get_training_size,
    preprocess_image,
)
from modot_jax.io.intrinsics import ImageSize
from modot_jax.io.safe_write import write_atomically
from modot_jax.io.serialization import KeyMap, get_stored_values
from modot_jax.models.variables import Variables
from modot_jax.weights.model_io import Model

_MAX_BATCH_PIXELS = 2_500_000  # This batch size in pixels saturates a GPU.
# Stored key to field, for a prediction's .npz file.
_NPZ_KEYS: KeyMap = {
    "depth": "depth",
    "boundary": "boundary",
    "unit": "unit",
    "kind": "kind",
    "camera_source": "camera_source",
    "network_size": "network_size",
    "fov_correction": "fov_correction",
}


@dataclasses.dataclass(frozen=True)
class Prediction:
    """The depth and occlusion boundaries of one image, at the image's size."""

    depth: np.ndarray  # (H, W) float32, in `unit`.
    boundary: np.ndarray | None  # (H, W) float32 probabilities. None for a depth-only model.
    unit: DepthUnit
    kind: DepthKind  # "planar" is along the optical axis, "ray" along each pixel's ray.
    camera: Camera
    camera_source: CameraSource
    network_size: ImageSize  # The (height, width) of the network's input.
    fov_correction: float = 1.0  # The factor that was applied to planar depth.
    output_stride: int = 4  # The stride of the network's depth output. It is not saved.

    @property
    def planar_depth(self) -> np.ndarray:
        """(H, W) depth along the optical axis, for either `kind`."""
        return self.camera.convert_depth(self.depth, self.kind, "planar")

    @property
    def points(self) -> np.ndarray:
        """(H, W, 3) points with x right, y down and z forward, as in OpenCV, Open3D and ROS."""
        x, y, z = self.camera.compute_rays(*self.depth.shape) * self.planar_depth
        return np.stack([x, -y, -z], axis=-1)

    def floating(self) -> np.ndarray:
        """Returns the (H, W) bool mask of flying pixels, which lie between two surfaces."""
        return find_flying_pixels(
            self.planar_depth, self.boundary, self.network_size, self.output_stride
        )

    def save(self, path: Path, **extra_arrays: Any) -> None:
        """Writes an .npz file, with the camera under `intrinsics` as (fx, fy, cx, cy)."""
        stored = get_stored_values(self, _NPZ_KEYS)
        arrays = {key: value for key, value in stored.items() if value is not None}
        arrays["intrinsics"] = self.camera.fx, self.camera.fy, self.camera.cx, self.camera.cy
        with write_atomically(path) as temporary_path:
            np.savez(temporary_path, **arrays | extra_arrays)


class Predictor:
    """Predicts depth and occlusion boundaries on the first local device.

    Raises `InputError` for a boundary-only model, or a `precision` other than "float32" and
    "bfloat16".
    """

    def __init__(self, model: Model, precision: str = "float32") -> None:
        self.metadata = model.metadata
        if self.metadata.architecture.ablation.tasks == "boundaries":
            raise InputError(
                'The model has tasks="boundaries", and the predictor requires a depth branch. '
                "Use `modot evaluate` for this model."
            )
        self._runner = ModelRunner(model, precision, jax.local_devices()[:1])
        self.weights = self._runner.weights

    @overload
    def __call__(  # type: ignore[overload-overlap]  # `str` is also a `Sequence`.
        self, image: Image.Image | str | os.PathLike[str], **options: Unpack[PredictKeywords]
    ) -> Prediction: ...

    @overload  # The result type depends on `image.ndim`.
    def __call__(self, image: np.ndarray, **options: Unpack[PredictKeywords]) -> Any: ...

    @overload
    def __call__(
        self, image: Sequence[ImageInput], **options: Unpack[PredictKeywords]
    ) -> list[Prediction]: ...

    def __call__(
        self,
        image: ImageInput | Sequence[ImageInput],
        *,
        refine: bool = PredictOptions.refine,
        flip: bool = PredictOptions.flip,
        sharpen: bool | None = PredictOptions.sharpen,
        resolution: Resolution = PredictOptions.resolution,
        fov_degrees: float | None = PredictOptions.fov_degrees,
        intrinsics: Intrinsics | None = PredictOptions.intrinsics,
        correct_fov: bool = PredictOptions.correct_fov,
        **unknown_options: Never,
    ) -> Any:
        """Returns a `Prediction` at the image's size or, for a batch, a list of them.

        Args:
            image: A path, a PIL image or an (H, W, 3) uint8 RGB array. A batch is a list of these,
                or a (B, H, W, 3) array.
            refine: Whether to run the refiner, if the model has one.
            flip: Whether to blend in a prediction for the horizontally flipped image.
            sharpen: Whether to move depth discontinuities onto the predicted boundaries. None
                enables it unless the model has no boundaries or uses a learned upsampler.
            resolution: The network's input size. "working" has the area of the training images,
                "native" is the image's size, and "auto" is "native" up to 1.2 megapixels.
            fov_degrees: The horizontal field of view. By default, the camera comes from EXIF.
            intrinsics: (fx, fy, cx, cy) in pixels, optionally followed by (width, height); or a
                3x3 camera matrix. An alternative to `fov_degrees`.
            correct_fov: Whether to scale depth by the ratio of the image's focal length to the
                training camera's.

        Raises:
            InputError: The image is unreadable, or an option is unknown or invalid.
        """
        reject_unknown_options(unknown_options)
        options = PredictOptions(
            refine, flip, sharpen, resolution, fov_degrees, intrinsics, correct_fov
        )
        return self._predict_images(image, options)

    def warm_up(
        self,
        size: ImageSize | None = None,
        *,
        refine: bool = PredictOptions.refine,
        flip: bool = PredictOptions.flip,
        sharpen: bool | None = PredictOptions.sharpen,
        resolution: Resolution = PredictOptions.resolution,
        fov_degrees: float | None = PredictOptions.fov_degrees,
        intrinsics: Intrinsics | None = PredictOptions.intrinsics,
        correct_fov: bool = PredictOptions.correct_fov,
        **unknown_options: Never,
    ) -> None:
        """Compiles the programs for an image of `size`, (height, width).

        The default size is that of the training images. Options and errors are as in `__call__`.
        """
        reject_unknown_options(unknown_options)
        options = PredictOptions(
            refine, flip, sharpen, resolution, fov_degrees, intrinsics, correct_fov
        )
        size = size or get_training_size(self.metadata.training_images)
        self._predict_images(np.zeros((*size, 3), np.uint8), options)

    def apply(
        self, weights: dict[str, Variables], images: Any, refine: bool = PredictOptions.refine
    ) -> DensePrediction:
        """Runs only the network, as a pure function for `jax.jit`, `jax.vmap` and `jax.grad`.

        `weights` has the structure of `self.weights`, and `images` is (..., H, W, 3) RGB in
        0..255. The maps are (..., H, W), without sharpening or camera correction.
        """
        stage, images = self._select_stage(refine), jnp.asarray(images)
        batch = images.reshape(-1, *images.shape[-3:])
        maps = apply_network(self.metadata, self._runner.precision, (stage,), weights, batch)[stage]
        return jax.tree.map(lambda x: x.reshape(images.shape[:-1]), maps)

    # A call is `preprocess_image`, `run_network` and `postprocess_maps`. `batch_predict` runs the
    # three in different threads.
    def run_network(
        self, batch: Sequence[PreprocessedImage], options: PredictOptions
    ) -> list[DensePrediction]:
        """Returns the maps at the network's input size, which must be the same for all images."""
        if not batch:
            return []
        stage = self._select_stage(options.refine)
        pixel_count = math.prod(batch[0].pixels.shape[:2])
        chunk_size = max(min(_MAX_BATCH_PIXELS // pixel_count, len(batch)), 1)
        chunks = (batch[start : start + chunk_size] for start in range(0, len(batch), chunk_size))
        return [
            maps_by_stage[stage]
            for chunk in chunks
            for maps_by_stage in self._runner.predict_batch(
                np.stack([image.pixels for image in chunk]), (stage,), options.flip, chunk_size
            )
        ]

    def postprocess_maps(
        self, image: PreprocessedImage, maps: DensePrediction, options: PredictOptions
    ) -> Prediction:
        """Resizes `maps` to the image's original size, and sharpens and corrects the depth."""
        depth_format, output_stride = self.metadata.depth, self.metadata.output_stride
        stage, resolved_camera = self._select_stage(options.refine), image.resolved_camera
        sharpen = should_sharpen_depth(self.metadata, stage, options.sharpen)
        depth, boundary = maps.resize_maps(image.original_size, output_stride, sharpen)
        return Prediction(
            apply_fov_correction(depth, depth_format.kind, resolved_camera),
            boundary,
            depth_format.output_unit,
            depth_format.kind,
            resolved_camera.camera,
            resolved_camera.source,
            maps.depth.shape,
            resolved_camera.correction,
            output_stride,
        )

    def _predict_images(self, images: Any, options: PredictOptions) -> Any:
        if isinstance(images, list | tuple):  # The items may differ in size.
            return [self._predict_images(image, options) for image in images]
        is_batch = getattr(images, "ndim", None) == 4
        batch = [
            preprocess_image(image, self.metadata, options)
            for image in (np.asarray(images) if is_batch else [images])
        ]
        predictions = [
            self.postprocess_maps(image, maps, options)
            for image, maps in zip(batch, self.run_network(batch, options), strict=True)
        ]
        return predictions if is_batch else predictions[0]

    def _select_stage(self, refine: bool) -> str:
        return self.metadata.stages[-1] if refine else "stage1"
