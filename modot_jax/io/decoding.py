"""Shared decoding helpers: error translation, the pixel limit, EXIF orientation and Pillow."""

import contextlib
import math
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from modot_jax.errors import InputError

MAX_PIXELS = 150_000_000
# By EXIF orientation: whether to swap the axes, then to flip vertically, then horizontally.
ORIENTATION_TRANSFORMS = {
    1: (False, False, False),
    2: (False, False, True),
    3: (False, True, True),
    4: (False, True, False),
    5: (True, False, False),
    6: (True, False, True),
    7: (True, True, True),
    8: (True, True, False),
}
_DECODER_ERRORS = (
    EOFError,
    ImportError,
    LookupError,
    OSError,
    SyntaxError,
    TypeError,
    ValueError,
    struct.error,
    zipfile.BadZipFile,
    zlib.error,
    Image.DecompressionBombWarning,  # Raised if the host program turns warnings into errors.
)


class ShapeError(InputError):
    """Raised if a decoded array has an unexpected shape."""


@contextlib.contextmanager
def wrap_read_errors(path: object, *other_errors: type[Exception]) -> Iterator[None]:
    """Converts a decoder's exception to an `InputError` that names `path`."""
    try:
        yield
    except InputError:
        raise
    except Image.DecompressionBombError as error:
        raise InputError(
            f"{path} is over the limit of {MAX_PIXELS / 1e6:.0f} megapixels."
        ) from error
    except _DECODER_ERRORS + other_errors as error:
        raise InputError(f"Cannot read {path}: {error}") from error


def check_pixel_count(size: Sequence[int], name: object) -> None:
    """Raises `InputError`, which includes `name`, if `size` exceeds `MAX_PIXELS`."""
    if math.prod(size) > MAX_PIXELS:
        raise InputError(
            f"{name} has {math.prod(size) / 1e6:.0f} megapixels, and the limit is "
            f"{MAX_PIXELS / 1e6:.0f}."
        )


@contextlib.contextmanager
def open_with_pillow(path: Path) -> Iterator[Image.Image]:
    """Yields the undecoded image. Rejects animations and multi-page files."""
    with wrap_read_errors(path, RuntimeError), _identify_image(path) as image:
        check_pixel_count(image.size, path)
        if (frame_count := _count_frames(image)) > 1:
            raise InputError(f"{path} has {frame_count} frames. Save each as a separate file.")
        yield image


def get_orientation(image: Image.Image) -> int:
    """Returns the EXIF orientation that is not yet applied to the pixels, or 1."""
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    return orientation if orientation in ORIENTATION_TRANSFORMS else 1


def apply_orientation(values: np.ndarray, orientation: int) -> np.ndarray:
    """Transforms an (H, W, ...) array from its stored to its displayed orientation."""
    if orientation == 1:
        return values
    swap_axes, flip_y, flip_x = ORIENTATION_TRANSFORMS[orientation]
    values = values.swapaxes(0, 1) if swap_axes else values
    return np.ascontiguousarray(values[:: -1 if flip_y else 1, :: -1 if flip_x else 1])


def _identify_image(path: Path) -> Image.Image:
    try:
        return Image.open(path)
    except UnidentifiedImageError:
        import pi_heif

        # Registering the plugin would change `Image.open` for the host program.
        if pi_heif.is_supported(path):
            return pi_heif.HeifImageFile(path)
        raise


def _count_frames(image: Image.Image) -> int:
    # MPO and HEIF declare a primary image. Other frames are previews, gain maps or stereo views.
    if image.format in ("MPO", "HEIF") or not getattr(image, "is_animated", False):
        return 1
    frame_count = getattr(image, "n_frames", 1)
    if image.format != "TIFF":
        return frame_count
    full_page_count = 1
    for index in range(1, frame_count):
        image.seek(index)
        is_thumbnail = image.getexif().get(ExifTags.Base.NewSubfileType, 0) & 1
        full_page_count += not is_thumbnail
    image.seek(0)
    return full_page_count
