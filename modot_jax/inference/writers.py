"""The output files of `modot predict`: their paths, and a writer for each format."""

import dataclasses
import logging
from pathlib import Path

import numpy as np
from PIL.PngImagePlugin import PngInfo

from modot_jax.inference.predictor import Prediction
from modot_jax.io.array_writer import write_array
from modot_jax.io.safe_write import write_atomically, write_json
from modot_jax.visualization import render_preview

_log = logging.getLogger(__name__)

# The subdirectory of each optional format, under the output directory.
FORMAT_DIRECTORIES = {
    "preview": "previews",
    "depth_png": "depth_png",
    "boundary_png": "boundary_png",
    "thin_png": "thin_png",
    "ply": "ply",
}
DEFAULT_DEPTH_SCALE = 1000.0  # Pixel values are millimeters.
_MAX_PIXEL_VALUE = 65534  # Several datasets and readers use 65535 for missing depth.
_THIN_THRESHOLD = 0.5
_VERTEX_DTYPE = np.dtype([("point", "<f4", 3), ("color", "u1", 3)])


@dataclasses.dataclass(frozen=True)
class OutputConfig:
    """The directory and formats of the output files. An .npz file is always written."""

    directory: Path
    formats: frozenset[str] = frozenset({"preview"})  # Keys of `FORMAT_DIRECTORIES`.
    keep_flying_pixels: bool = False
    clip_depth: bool = False  # To the model's depth range, as in the paper's evaluation.
    depth_scale: float = DEFAULT_DEPTH_SCALE  # PNG pixel values per unit of depth.

    def get_paths(self, name: Path) -> dict[str, Path]:
        """Returns the output paths of image `name` by format, including "npz" and "camera_json"."""
        paths = {"npz": self.directory / f"{name}.npz"}
        for output_format in sorted(self.formats):
            suffix = "ply" if output_format == "ply" else "png"
            subdirectory = self.directory / FORMAT_DIRECTORIES[output_format]
            paths[output_format] = subdirectory / f"{name}.{suffix}"
        if "depth_png" in paths:
            paths["camera_json"] = paths["depth_png"].with_suffix(".json")
        return paths


def write_preview(path: Path, prediction: Prediction, image: np.ndarray) -> None:
    """Writes the (H, W, 3) uint8 `image`, which may have any size, next to the predicted maps."""
    maps = prediction.depth, prediction.boundary
    write_array(path, render_preview(image, *maps, prediction.kind, prediction.unit))


def write_depth_png(path: Path, prediction: Prediction, scale: float = DEFAULT_DEPTH_SCALE) -> None:
    """Writes planar depth times `scale` in 16 bits, with 0 (no data) where that would overflow.

    The scale is stored in a PNG text chunk, and in a JSON file that Open3D reads as the camera.
    """
    depth = prediction.planar_depth
    pixel_values = np.rint(depth * scale).clip(1, None)
    overflows = pixel_values > _MAX_PIXEL_VALUE
    if overflows.any():
        _log.warning(
            "%s: %d pixels have depth above %g (%s), and are written as 0. To store depth up to "
            "%.4g, lower --depth-scale from %g.",
            path, overflows.sum(), _MAX_PIXEL_VALUE / scale, prediction.unit, depth.max(), scale,
        )  # fmt: skip
    metadata = {"depth_scale": scale, "unit": prediction.unit, "kind": "planar"}
    png_info = PngInfo()
    for key, value in metadata.items():
        png_info.add_text(key, str(value))
    write_array(path, np.where(overflows, 0, pixel_values).astype(np.uint16), pnginfo=png_info)
    camera = prediction.camera
    matrix = [camera.fx, 0, 0, 0, camera.fy, 0, camera.cx, camera.cy, 1]  # Column-major.
    size = {"width": depth.shape[1], "height": depth.shape[0]}
    write_json(path.with_suffix(".json"), metadata | size | {"intrinsic_matrix": matrix})


def write_boundary_png(path: Path, probability: np.ndarray) -> None:
    """Writes (H, W) probabilities as pixel values in 0..255."""
    write_array(path, np.rint(probability * 255).astype(np.uint8))


def write_thin_png(path: Path, probability: np.ndarray) -> None:
    """Thresholds (H, W) probabilities at 0.5, and writes the mask thinned to one-pixel lines."""
    from modot_jax.metrics.ods.thinning import thin_mask  # Numba is slow to import.

    write_array(path, thin_mask(probability >= _THIN_THRESHOLD))


def write_ply(
    path: Path, prediction: Prediction, image: np.ndarray, keep_flying_pixels: bool
) -> int:
    """Writes a binary point cloud with the colors of the full-size (H, W, 3) uint8 `image`.

    Returns the number of flying pixels that were removed.
    """
    is_kept = np.ones(image.shape[:2], bool) if keep_flying_pixels else ~prediction.floating()
    vertices = np.empty(np.count_nonzero(is_kept), _VERTEX_DTYPE)
    vertices["point"], vertices["color"] = prediction.points[is_kept], image[is_kept]
    removed_count = is_kept.size - len(vertices)
    header = [
        "ply",
        "format binary_little_endian 1.0",
        f"comment unit: {prediction.unit}; x right, y down, z forward",
        f"comment flying pixels removed: {removed_count} of {is_kept.size}",
        f"element vertex {len(vertices)}",
        *(f"property float {axis}" for axis in "xyz"),
        *(f"property uchar {channel}" for channel in ("red", "green", "blue")),
        "end_header\n",
    ]
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        file.write("\n".join(header).encode())
        file.write(vertices.data)
    return removed_count
