"""Lossless decoding of the files that hold labels and predictions."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from modot_jax.errors import InputError, format_truncated_list
from modot_jax.io.decoding import (
    ORIENTATION_TRANSFORMS,
    ShapeError,
    apply_orientation,
    check_pixel_count,
    get_orientation,
    open_with_pillow,
    wrap_read_errors,
)

ARRAY_SUFFIXES = frozenset(
    {".bmp", ".exr", ".npy", ".npz", ".pfm", ".pgm", ".png", ".tif", ".tiff"}
)
ARRAY_FORMATS = "PNG, TIFF, PFM, EXR, PGM, BMP, .npy or .npz"  # For error messages.
# Metadata keys that `modot predict` and `modot evaluate --save` store with the arrays.
_METADATA_KEYS = ("unit", "kind", "depth_scale", "camera_source", "alignment", "intrinsics")
_LOSSY_FORMATS = ("AVIF", "HEIF", "JPEG", "MPO")


@dataclasses.dataclass(frozen=True)
class StoredArray:
    """A file's decoded array and metadata, with the file's orientation tag applied."""

    path: Path
    values: np.ndarray  # (H, W), or (H, W, C) for gray and alpha, RGB or RGBA.
    orientation: int = 1
    palette: np.ndarray | None = None  # (N, 4) RGBA, if `values` are indices.
    metadata: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    is_lossy: bool = False

    def split_alpha(self) -> tuple[np.ndarray, np.ndarray | None]:
        """Returns the (H, W, 1) or (H, W, 3) colors, and the alpha channel if there is one."""
        values = self.values if self.palette is None else self.palette[self.values]
        if values.ndim == 2:
            return values[..., None], None
        is_numpy = self.path.suffix.lower() in (".npy", ".npz")
        if values.ndim != 3 or values.shape[-1] not in ((3, 4) if is_numpy else (2, 3, 4)):
            raise ShapeError(f"{self.path} has shape {values.shape}, not (height, width).")
        return (values, None) if values.shape[-1] == 3 else (values[..., :-1], values[..., -1])

    def get_single_channel(self) -> np.ndarray:
        """Returns (H, W) values, also from equal RGB channels. Transparent pixels become 0."""
        colors, alpha = self.split_alpha()
        values = colors[..., 0]
        for index in range(1, colors.shape[-1]):
            if not np.array_equal(values, colors[..., index], equal_nan=True):
                raise InputError(
                    f"{self.path} has color channels that differ, as in a colormapped preview. "
                    "Save the values themselves, in one channel."
                )
        if alpha is not None and alpha.any():
            return np.where(alpha > 0, values, values.dtype.type(0))
        return values


def read_stored_array(path: Path, key: str | None = None) -> StoredArray:
    """Decodes a file of `ARRAY_SUFFIXES`. `key` selects among several arrays of an .npz file."""
    suffix = path.suffix.lower()
    with wrap_read_errors(path, Exception):  # A corrupt header can raise any exception type.
        if suffix in (".npy", ".npz"):
            stored = _decode_numpy(path, key)
        elif suffix in (".tif", ".tiff"):
            stored = _decode_tiff(path)
        elif suffix == ".exr":
            stored = _decode_exr(path)
        else:
            stored = _decode_with_pillow(path)
    if stored.values.dtype.kind not in "biuf":
        raise InputError(f"{path} holds {stored.values.dtype}, not real numbers.")
    if stored.values.ndim < 2 or not stored.values.size:
        raise ShapeError(f"{path} has shape {stored.values.shape}, not (height, width).")
    return stored


def read_array(path: Path) -> np.ndarray:
    """Returns the stored values, without batch or channel axes of length 1."""
    return read_stored_array(path).values


def read_orientation(path: Path) -> int:
    """Returns the orientation that `read_stored_array` applies. Only image formats have one."""
    has_tags = path.suffix.lower() in (".png", ".tif", ".tiff")
    return read_stored_array(path).orientation if has_tags else 1


def read_hdf5(path: Path, name: str = "dataset") -> np.ndarray:
    """Returns the HDF5 dataset `name`. The default is the dataset name in Hypersim's files."""
    import h5py

    with wrap_read_errors(path), h5py.File(path) as file:
        values = file[name][()]
    return values[..., 0] if values.ndim == 3 and values.shape[-1] == 1 else values


def read_mat(path: Path, name: str) -> Any:
    """Returns a variable of a MATLAB file older than version 7.3. Structs become dictionaries."""
    import scipy.io

    with wrap_read_errors(path, NotImplementedError, scipy.io.matlab.MatReadError):
        return scipy.io.loadmat(path, simplify_cells=True)[name]


def _decode_numpy(path: Path, key: str | None) -> StoredArray:
    with path.open("rb") as file:
        loaded = np.load(file)
        if isinstance(loaded, np.ndarray):
            return StoredArray(path, _squeeze_axes(loaded))
        names = loaded.files
        # A file's only array is accepted under any key except that of the other output type.
        if key not in names and (len(names) != 1 or (key and names[0] in ("depth", "boundary"))):
            expected = f"array named {key}" if key else "single array"
            raise InputError(f"{path} has no {expected}: it holds {format_truncated_list(names)}.")
        metadata = {name: loaded[name].tolist() for name in _METADATA_KEYS if name in names}
        values = loaded[key if key in names else names[0]]
    return StoredArray(path, _squeeze_axes(values), metadata=metadata)


def _squeeze_axes(values: np.ndarray) -> np.ndarray:
    while values.ndim > 2 and 1 in (values.shape[0], values.shape[-1]):
        values = values[..., 0] if values.shape[-1] == 1 else values[0]
    return values


def _decode_with_pillow(path: Path) -> StoredArray:
    with open_with_pillow(path) as image:
        tiles = getattr(image, "tile", None)
        decoder, arguments = (tiles[0][0], tiles[0][3]) if tiles else ("", "")
        is_rescaled = decoder in ("ppm", "ppm_plain") and image.mode != "1"
        if is_rescaled and arguments[-1] not in (255, 65535):
            raise InputError(
                f"{path} has a maxval of {arguments[-1]}, by which decoders rescale its values. "
                "Save it with a maxval of 255 or 65535, or as PNG."
            )
        palette = None
        if image.format == "PNG" and arguments in ("LA;16B", "RGB;16B", "RGBA;16B"):
            import imagecodecs  # Pillow truncates 16-bit channels to 8 bits.

            values = imagecodecs.png_decode(path.read_bytes())
        else:
            values = np.asarray(image.convert("RGB") if image.mode == "CMYK" else image)
        if image.mode == "P":
            ramp = image.crop((0, 0, 256, 1))  # Inherits the palette and its transparency.
            ramp.frombytes(bytes(range(256)))
            palette = np.asarray(ramp.convert("RGBA"))[0]
        if image.mode == "I" and image.format in ("PNG", "PPM"):
            values = values.astype(np.uint16)
        orientation = get_orientation(image)
        metadata = {name: image.info[name] for name in _METADATA_KEYS if name in image.info}
        is_lossy = image.format in _LOSSY_FORMATS
    values = apply_orientation(values, orientation)
    return StoredArray(path, values, orientation, palette, metadata, is_lossy)


def _decode_tiff(path: Path) -> StoredArray:
    import tifffile

    with tifffile.TiffFile(path) as file:
        page = file.pages.first
        full_page_count = sum(not other.aspage().is_reduced for other in file.pages)
        if full_page_count > 1:
            raise InputError(f"{path} has {full_page_count} pages. Save each as a separate file.")
        check_pixel_count((page.imagelength, page.imagewidth), path)
        # tifffile itself tags boolean arrays as MINISWHITE, and stores them uninverted.
        if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE and not page.is_shaped:
            raise InputError(
                f"{path} stores white as 0 (MINISWHITE), so its polarity is ambiguous. "
                "Save it as PNG."
            )
        data_end = max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True)))
        if data_end > file.filehandle.size:  # tifffile would pad the missing pixels with zeros.
            raise InputError(f"{path} is truncated: {file.filehandle.size} of {data_end} bytes.")
        values = page.asarray()
        if page.axes == "SYX":
            values = np.moveaxis(values, 0, -1)
        palette = None
        if page.photometric == tifffile.PHOTOMETRIC.PALETTE and page.colormap is not None:
            colors = (page.colormap.T >> 8).astype(np.uint8)
            palette = np.pad(colors, ((0, 0), (0, 1)), constant_values=255)
        orientation = int(page.tags.valueof("Orientation", 1))
        is_lossy = page.compression == tifffile.COMPRESSION.JPEG
    orientation = orientation if orientation in ORIENTATION_TRANSFORMS else 1
    values = apply_orientation(_squeeze_axes(values), orientation)
    return StoredArray(path, values, orientation, palette, is_lossy=is_lossy)


def _decode_exr(path: Path) -> StoredArray:
    """Returns the depth channel if present, and otherwise the RGB or XYZ channels."""
    import OpenEXR

    with OpenEXR.File(str(path), header_only=True) as file:
        start, end = file.header()["dataWindow"]
        check_pixel_count([int(b) - int(a) + 1 for a, b in zip(start, end, strict=True)], path)
    with OpenEXR.File(str(path), separate_channels=True) as file:
        channels = {
            name: channel.pixels for part in file.parts for name, channel in part.channels.items()
        }
    depth_names = [
        name
        for name in channels
        if "depth" in name.lower() or (name == "Z" and "X" not in channels)
    ]
    names = depth_names or list(channels)
    if len(names) == 1:
        return StoredArray(path, channels[names[0]])
    by_component = {name.rpartition(".")[2]: channels[name] for name in names}
    for order in ("RGB", "RGBA", "XYZ"):
        if len(names) == len(order) and by_component.keys() == set(order):
            return StoredArray(path, np.dstack([by_component[name] for name in order]))
    raise InputError(
        f"{path} must have one channel, a channel named Z or depth, or RGB. "
        f"It has: {format_truncated_list(names) or 'none that can be decoded'}."
    )
