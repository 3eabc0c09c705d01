"""Decodes an input image, and selects the network's input size and the camera for it."""

import math
import os
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from PIL import Image

from modot_jax.errors import InputError
from modot_jax.geometry import DEFAULT_FOV_DEGREES, Camera
from modot_jax.inference.options import PredictOptions, Resolution
from modot_jax.io.decoding import check_pixel_count
from modot_jax.io.exif import parse_exif_camera
from modot_jax.io.images import apply_exif_orientation, convert_to_rgb_array, open_image
from modot_jax.io.intrinsics import CameraError, ImageSize, describe_camera, parse_camera
from modot_jax.io.resize import resize_image
from modot_jax.weights.model_io import ModelMetadata, TrainingImages

ImageInput = np.ndarray | Image.Image | str | os.PathLike[str]
CameraSource = Literal["given", "exif", "default"]

# Slightly above the area of the paper's largest images. A larger input increases memory use and run
# time, and does not improve accuracy.
MAX_NATIVE_PIXELS = 1_200_000
_MAX_EXPLICIT_NATIVE_PIXELS = 8_500_000  # The limit of resolution="native": a 4K image.
_WORKING_ASPECT_RATIOS = (1, 4 / 3, 5 / 3, 2.2, 3.2)


class ResolvedCamera(NamedTuple):
    """The camera of one image, and the depth correction that it implies."""

    camera: Camera
    source: CameraSource
    correction: float  # The factor for planar depth.
    exif_error: str | None = None  # The reason why the EXIF focal length was rejected.

    def format_summary(self, size: ImageSize) -> str:
        """Returns one line for the log, for an image of `size`."""
        correction = f"depth multiplied by {self.correction:.3f}"
        return (
            f"{self.source} camera, {describe_camera(self.camera, size)}; "
            f"{'no depth correction' if self.correction == 1 else correction}."
            + (f" EXIF is not used. {self.exif_error}" if self.exif_error else "")
        )


class ExifCamera(NamedTuple):
    """The result of parsing EXIF tags. Both fields are None if the tags have no focal length."""

    camera: Camera | None
    error: str | None = None  # The reason why the focal length was rejected.


class PreprocessedImage(NamedTuple):
    """The network's input for one image, and the values that postprocessing needs."""

    pixels: np.ndarray  # (H, W, 3) uint8, at the network's input size.
    original_size: ImageSize
    resolved_camera: ResolvedCamera


def preprocess_image(
    image: ImageInput, metadata: ModelMetadata, options: PredictOptions
) -> PreprocessedImage:
    """Decodes and resizes `image`, and resolves its camera.

    Raises `InputError` for an unreadable or oversized image, or an invalid camera or resolution.
    """
    exif_camera = None
    if isinstance(image, str | os.PathLike):
        image = open_image(Path(image).expanduser())
    elif isinstance(image, Image.Image):
        image = apply_exif_orientation(image)
    if isinstance(image, Image.Image):
        exif_camera, image = read_exif_camera(image), convert_to_rgb_array(image)
    pixels = _validate_rgb_array(image)
    size = pixels.shape[0], pixels.shape[1]
    given_camera = parse_camera(size, options.fov_degrees, options.intrinsics)
    resolved_camera = resolve_camera(size, metadata, given_camera, exif_camera)
    if not options.correct_fov:
        resolved_camera = resolved_camera._replace(correction=1.0)
    network_size = select_network_size(size, metadata.training_images, options.resolution)
    return PreprocessedImage(resize_image(pixels, network_size), size, resolved_camera)


def _validate_rgb_array(image: Any) -> np.ndarray:
    image = np.asarray(image)
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[-1] != 3 or not image.size:
        raise InputError(
            "image must be an RGB uint8 array of shape (height, width, 3), "
            f"not {image.dtype} of shape {image.shape}."
        )
    check_pixel_count(image.shape[:2], "The image")
    return image


def select_network_size(
    size: ImageSize, training_images: TrainingImages, resolution: Resolution
) -> ImageSize:
    """Returns the (height, width) of the network's input for an image of `size`.

    Raises `InputError` for an unknown `resolution`, or for "native" above 8.5 megapixels.
    """
    pixel_count = math.prod(size)
    if resolution not in get_args(Resolution):
        raise InputError(f'resolution must be "auto", "native" or "working", not {resolution!r}.')
    if resolution == "native" and pixel_count > _MAX_EXPLICIT_NATIVE_PIXELS:
        raise InputError(
            f"{size[0]} x {size[1]} is too large to run at its own size: the limit of "
            f'resolution="native" is {_MAX_EXPLICIT_NATIVE_PIXELS / 1e6:g} megapixels. '
            'Use resolution="working".'
        )
    if resolution == "auto" and pixel_count <= MAX_NATIVE_PIXELS:
        resolution = get_training_resolution(training_images)
    if resolution == "native":
        return size
    return _find_nearest_aspect_ratio(size, compute_working_sizes(training_images))


def get_training_resolution(training_images: TrainingImages) -> Literal["native", "working"]:
    """Returns "working" if the training images were resized, and "native" otherwise."""
    return "working" if training_images.were_resized else "native"


def get_training_size(training_images: TrainingImages) -> ImageSize:
    """Returns the (height, width) of the uncropped training images."""
    return training_images.height, training_images.width


def compute_working_sizes(training_images: TrainingImages) -> list[ImageSize]:
    """Returns nine or ten (height, width) pairs with about the area of the training images.

    The area is limited to `MAX_NATIVE_PIXELS`. Within that limit, one pair is the training size.
    """
    short_side, long_side = sorted(get_training_size(training_images))
    area = min(short_side * long_side, MAX_NATIVE_PIXELS)
    multiple = training_images.size_multiple
    sizes = [
        (
            _round_side(math.sqrt(area / ratio), multiple),
            _round_side(math.sqrt(area * ratio), multiple),
        )
        for ratio in _WORKING_ASPECT_RATIOS
    ]
    if area == short_side * long_side:
        landscape_size = short_side, long_side
        sizes[sizes.index(_find_nearest_aspect_ratio(landscape_size, sizes))] = landscape_size
    return list(dict.fromkeys([*sizes, *((width, height) for height, width in sizes)]))


def _round_side(length_px: float, multiple: int) -> int:
    return multiple * max(round(length_px / multiple), 1)


def _find_nearest_aspect_ratio(size: ImageSize, candidates: list[ImageSize]) -> ImageSize:
    height, width = size
    return min(candidates, key=lambda other: abs(math.log(height * other[1] / (width * other[0]))))


def read_exif_camera(image: Image.Image) -> ExifCamera:
    """Parses the EXIF tags of an image from `open_image` or `apply_exif_orientation`."""
    try:
        return ExifCamera(parse_exif_camera(image.info["camera"], image.size[::-1]))
    except CameraError as error:
        return ExifCamera(None, str(error))


def resolve_camera(
    size: ImageSize,
    metadata: ModelMetadata,
    given_camera: Camera | None,
    exif_camera: ExifCamera | None,
) -> ResolvedCamera:
    """Selects `given_camera`, else the EXIF camera, else the default, for an image of `size`.

    The default is the training camera, which needs no depth correction. If that is unknown, the
    default has `DEFAULT_FOV_DEGREES`, and no camera has a correction.
    """
    training_focal_px = get_training_focal_length(size, metadata.training_images)
    exif_camera = exif_camera or ExifCamera(None)
    if not (camera := given_camera or exif_camera.camera):
        height, width = size
        # Non-square pixels come from resizing, so only images of the training size have them.
        is_training_size = size == get_training_size(metadata.training_images)
        stretch = math.sqrt(metadata.training_images.focal_ratio) if is_training_size else 1
        camera = (
            Camera(
                training_focal_px / stretch,
                training_focal_px * stretch,
                (width - 1) / 2,
                (height - 1) / 2,
            )
            if training_focal_px
            else Camera.from_fov(DEFAULT_FOV_DEGREES, height, width)
        )
        return ResolvedCamera(camera, "default", 1.0, exif_camera.error)
    correction = 1.0
    if training_focal_px and metadata.needs_fov_correction:
        # For an object of a given size in pixels, depth is proportional to the focal length.
        correction = math.sqrt(camera.fx * camera.fy) / training_focal_px
    return ResolvedCamera(camera, "given" if given_camera else "exif", round(correction, 6))


def get_training_focal_length(size: ImageSize, training_images: TrainingImages) -> float | None:
    """Returns the training camera's focal length in pixels at `size`, or None if it is unknown.

    It is the geometric mean of fx and fy. It scales with the square root of the area, so rotating
    an image by 90° does not change it.
    """
    if training_images.fov_degrees is None:
        return None
    training_size = get_training_size(training_images)
    scale = math.sqrt(math.prod(size) / math.prod(training_size))
    return (
        Camera.from_fov(training_images.fov_degrees, *training_size).fx
        * scale
        * math.sqrt(training_images.focal_ratio)
    )
