"""The reader of input images: 8-bit sRGB, in their displayed orientation."""

import contextlib
import re
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image

from modot_jax.errors import InputError
from modot_jax.io.color import convert_to_srgb
from modot_jax.io.decoding import (
    ORIENTATION_TRANSFORMS,
    check_pixel_count,
    get_orientation,
    open_with_pillow,
    wrap_read_errors,
)

IMAGE_SUFFIXES = frozenset({
    ".avif", ".bmp", ".gif", ".heic", ".heif", ".hif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg",
    ".mpo", ".pgm", ".png", ".ppm", ".tga", ".tif", ".tiff", ".webp",
})  # fmt: skip
# Camera raw, linear HDR and JPEG XL. Pillow would decode only the thumbnail of some raw files.
UNSUPPORTED_IMAGE_SUFFIXES = frozenset({
    ".arw", ".cr2", ".cr3", ".dng", ".exr", ".hdr", ".jxl", ".nef", ".orf", ".pef", ".raf", ".rw2",
})  # fmt: skip
_TRANSPOSE_BY_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_MIN_16_BIT_PEAK = 16384  # Equals 16 m in millimetres, and the upper limit of a 14-bit sensor.
_16_BIT_COLOR_MODE = re.compile(r"RGB[AX]?;16")
_MIN_HOLE_FRACTION = 0.02
_MIN_GAP_ABOVE_HOLES = 1024


def read_image(path: Path) -> np.ndarray:
    """Returns (H, W, 3) uint8 sRGB."""
    return convert_to_rgb_array(open_image(path))


def open_image(path: Path) -> Image.Image:
    """Decodes an image file, and returns the result of `apply_exif_orientation`."""
    if (suffix := path.suffix.lower()) in UNSUPPORTED_IMAGE_SUFFIXES:
        raise InputError(f"{path}: {suffix} images are not supported. Convert it to JPEG or PNG.")
    with open_with_pillow(path) as image:
        return apply_exif_orientation(image, path)


def apply_exif_orientation(image: Image.Image, name: object = "The image") -> Image.Image:
    """Returns the decoded image in its displayed orientation.

    It adds these keys to `info`: "camera" (the EXIF sub-IFD), "applied_orientation" and
    "source_name".
    """
    check_pixel_count(image.size, name)
    tiles = getattr(image, "tile", ())  # `load` clears `tile`.
    has_16_bit_colors = any(_16_BIT_COLOR_MODE.search(str(tile.args)) for tile in tiles)
    with wrap_read_errors(name):
        camera_tags, orientation = {}, 1
        with contextlib.suppress(Exception):  # Corrupt tags raise many exception types.
            orientation = get_orientation(image)
            camera_tags = dict(image.getexif().get_ifd(ExifTags.IFD.Exif))
        if image.format is None and orientation != 1:
            _check_orientation_not_applied(image, orientation, camera_tags)
        image.load()  # Applies a TIFF's orientation, and clears its tag.
        transpose = _TRANSPOSE_BY_ORIENTATION.get(get_orientation(image))
    # Pillow truncates 16-bit color channels to their high byte.
    if has_16_bit_colors and np.asarray(image)[..., :3].max() < _MIN_16_BIT_PEAK >> 8:
        raise InputError(
            f"{name} has 16-bit channels with no value above {_MIN_16_BIT_PEAK}. Scale a 12-bit or "
            "14-bit image to 0..65535, or save it with 8 bits."
        )
    # `ImageOps.exif_transpose` also rewrites the tags, which fails if one is corrupt.
    image = image if transpose is None else image.transpose(transpose)
    image.info["camera"], image.info["source_name"] = camera_tags, str(name)
    # libheif has already rotated a HEIF image.
    image.info["applied_orientation"] = image.info.get("original_orientation") or orientation
    return image


def _check_orientation_not_applied(
    image: Image.Image, orientation: int, camera_tags: dict[int, object]
) -> None:
    """Rejects a derived image with an orientation tag, which Pillow keeps after a rotation."""
    stored_size = tuple(
        camera_tags.get(tag)
        for tag in (ExifTags.Base.ExifImageWidth, ExifTags.Base.ExifImageHeight)
    )
    swap_axes = ORIENTATION_TRANSFORMS[orientation][0]
    if not (swap_axes and image.size == stored_size != stored_size[::-1]):
        raise InputError(
            f"The PIL image has EXIF orientation {orientation} and is a modified copy, so it may "
            "already be rotated. Pass ImageOps.exif_transpose(image) to apply the tag, or "
            "np.asarray(image) to ignore it."
        )


def convert_to_rgb_array(image: Image.Image) -> np.ndarray:
    """Returns (H, W, 3) uint8 sRGB. Alpha is dropped."""
    name, info = image.info.get("source_name", "The image"), image.info
    # Pillow opens a 16-bit PGM in mode I.
    if image.mode.startswith("I;16") or (image.mode == "I" and image.format == "PPM"):
        values = np.asarray(image)
        if "depth_scale" in info or _is_probable_depth_map(values):
            raise InputError(
                f"{name} looks like a depth map, not an image: it has one 16-bit channel, with a "
                f"median of {np.median(values):.0f}. If it is an image, scale its values to "
                "0..65535, or save it with 8 bits."
            )
        image = Image.fromarray((values >> 8).astype(np.uint8))  # `convert` would clip at 255.
        image.info = info
    elif image.mode in ("I", "F"):
        raise InputError(f"{name} has 32-bit pixels of no fixed range. Save it with 8 or 16 bits.")
    elif image.mode == "P" and "transparency" in info:
        image = image.convert("RGBA")
    with wrap_read_errors(name):
        return np.asarray(convert_to_srgb(image, name))


def _is_probable_depth_map(values: np.ndarray) -> bool:
    """Returns whether 16-bit `values` have a low 99th percentile, or zeros for missing depth."""
    measured = values[(values > 0) & (values < np.iinfo(np.uint16).max)]
    if not measured.size:
        return False
    has_holes = np.mean(values == 0) > _MIN_HOLE_FRACTION and measured.min() > _MIN_GAP_ABOVE_HOLES
    return bool(has_holes or np.percentile(measured, 99) < _MIN_16_BIT_PEAK)
