"""Writes one array in each file format that the readers support."""

import io

import imagecodecs
import numpy as np
import OpenEXR
import tifffile
from PIL import ExifTags, Image


def write_with_pillow(path, values, **options):
    Image.fromarray(values).save(path, **options)


def write_png(path, values):
    """Supports multichannel 16-bit images, which Pillow does not."""
    path.write_bytes(imagecodecs.png_encode(np.ascontiguousarray(values)))


def write_palette(path, values):
    """Reverses the palette, so that the indices differ from the pixel values."""
    gray_values, indices = np.unique(values, return_inverse=True)
    image = Image.fromarray((len(gray_values) - 1 - indices).astype(np.uint8))
    image.putpalette(np.repeat(gray_values[::-1], 3).tolist())
    image.save(path)


def write_exr(path, **channels):
    channels = {name: np.ascontiguousarray(values) for name, values in channels.items()}
    OpenEXR.File({"type": OpenEXR.scanlineimage}, channels).write(str(path))


def write_pfm(path, values, byte_order="<"):
    height, width = values.shape
    header = f"Pf\n{width} {height}\n{-1.0 if byte_order == '<' else 1.0}\n"
    path.write_bytes(header.encode() + values[::-1].astype(f"{byte_order}f4").tobytes())


def write_planar_tiff(path, values):
    tifffile.imwrite(path, np.stack([values] * 3), photometric="rgb", planarconfig="separate")


def repeat_channels(values, alpha=None):
    return np.dstack([values] * 3 + ([] if alpha is None else [np.full_like(values, alpha)]))


def compress_as_jpeg(values, quality):
    Image.fromarray(values).save(buffer := io.BytesIO(), "JPEG", quality=quality)
    return np.asarray(Image.open(buffer))


def make_exif(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif
