"""Depth formats, and the pinhole camera that converts between planar and ray depth."""

import dataclasses
import math
from typing import Literal, Self

import numpy as np

# "planar" is measured along the optical axis, "ray" along each pixel's own ray.
DepthKind = Literal["planar", "ray"]
# The scale of depth labels: metres; one unknown unit per dataset; an unknown unit per image; or
# the inverse of a disparity with an unknown scale and shift per image, as in uncalibrated stereo.
DepthScale = Literal["metric", "one_unit", "up_to_scale", "affine_disparity"]
# The per-image transform to which a model's losses are invariant. The shift is in disparity.
DepthAmbiguity = Literal["nothing", "scale", "scale_and_shift"]
# The unit of predictions: metres, depth up to scale, or inverse depth up to scale and shift.
DepthUnit = Literal["metres", "relative", "affine"]
DEFAULT_FOV_DEGREES = 60.0  # Horizontal field of view of an image without intrinsics.


@dataclasses.dataclass(frozen=True)
class DepthFormat:
    """The unit, kind and range (in model units) of a network's depth output."""

    metres_per_unit: float | None  # None: relative depth, with no known scale.
    kind: DepthKind
    min_depth: float  # Predictions are clipped to `min_depth` only in evaluation.
    max_depth: float
    per_image: DepthAmbiguity = "nothing"

    def __post_init__(self) -> None:
        if self.per_image != "nothing" and self.is_metric:
            raise ValueError(f"metres_per_unit must be None with per_image={self.per_image!r}")
        if not 0 < self.min_depth < self.max_depth < math.inf:
            raise ValueError(
                f"expected 0 < min_depth < max_depth, not {self.min_depth} and {self.max_depth}"
            )
        if not 0 < self.output_scale < math.inf:
            raise ValueError(f"metres_per_unit must be positive, not {self.metres_per_unit}")

    @property
    def is_metric(self) -> bool:
        return self.metres_per_unit is not None

    @property
    def output_scale(self) -> float:
        """The factor from model units to metres, or 1 for relative depth."""
        return 1.0 if self.metres_per_unit is None else self.metres_per_unit

    @property
    def output_range(self) -> tuple[float, float]:
        return self.min_depth * self.output_scale, self.max_depth * self.output_scale

    @property
    def output_unit(self) -> DepthUnit:
        if self.is_metric:
            return "metres"
        return "affine" if self.per_image == "scale_and_shift" else "relative"


@dataclasses.dataclass(frozen=True)
class Camera:
    """Intrinsics in pixels. The top left pixel's centre is (0, 0), as in OpenCV.

    Rays, points and normals have x to the right, y up and z towards the camera.
    """

    fx: float
    fy: float
    cx: float
    cy: float
    # For a tilted sensor: the ray's derivatives dx/dy, dy/dx, dz/dx and dz/dy.
    tilt: tuple[float, float, float, float] = (0.0, 0.0, 0.0, 0.0)

    @classmethod
    def from_matrix(cls, pixel_to_ray: np.ndarray) -> Self:
        """Returns the camera with this 3x3 `pixel_to_ray` matrix, which may have any scale."""
        on_axis = np.linalg.solve(pixel_to_ray, (0, 0, -1))
        cx, cy, _ = (on_axis / on_axis[2]).tolist()
        (xx, xy), (yx, yy), (zx, zy) = (pixel_to_ray[:, :2] * on_axis[2] * (1, -1)).tolist()
        return cls(1 / xx, 1 / yy, cx, cy, (xy / yy, yx / xx, zx / xx, zy / yy))

    @classmethod
    def from_fov(cls, fov_degrees: float, height: int, width: int) -> Self:
        """Returns a centered camera with square pixels and this horizontal field of view."""
        focal_px = width / 2 / math.tan(math.radians(fov_degrees) / 2)
        return cls(focal_px, focal_px, (width - 1) / 2, (height - 1) / 2)

    def resize(self, height_factor: float, width_factor: float) -> Self:
        """Returns the intrinsics after scaling the image by the given per-axis factors."""
        cx, cy = (self.cx + 0.5) * width_factor - 0.5, (self.cy + 0.5) * height_factor - 0.5
        fx, fy = self.fx * width_factor, self.fy * height_factor
        return dataclasses.replace(self, fx=fx, fy=fy, cx=cx, cy=cy)

    def get_fov_degrees(self, width: int) -> float:
        """Returns the horizontal field of view of an image that is `width` pixels wide."""
        return math.degrees(2 * math.atan(width / 2 / self.fx))

    @property
    def pixel_to_ray(self) -> np.ndarray:
        """The 3x3 matrix from (column, row, 1) to an unnormalized ray."""
        xy, yx, zx, zy = self.tilt
        to_plane = [[1, 0, -self.cx], [0, -1, self.cy], [0, 0, 1]] / np.c_[[self.fx, self.fy, 1]]
        return np.array([[1, xy, 0], [yx, 1, 0], [zx, zy, -1]]) @ to_plane

    def compute_rays(self, height: int, width: int) -> np.ndarray:
        """Returns (3, H, W) float32 rays with z = -1, so that point = ray * planar depth."""
        by_column, by_row, origin = self.pixel_to_ray.T.astype(np.float32)[..., None, None]
        row, column = (np.arange(count, dtype=np.float32) for count in (height, width))
        rays = (origin + by_row * row[:, None]) + by_column * column
        return rays / -rays[2] if any(self.tilt) else rays

    def compute_ray_lengths(self, height: int, width: int) -> np.ndarray:
        """Returns the ray distance per unit of planar depth, (H, W)."""
        x, y, _ = self.compute_rays(height, width)
        return np.sqrt(1 + x**2 + y**2)

    def convert_depth(self, depth: np.ndarray, source: DepthKind, target: DepthKind) -> np.ndarray:
        """Converts an uncropped (H, W) depth map from kind `source` to kind `target`."""
        if source == target:
            return depth
        lengths = self.compute_ray_lengths(*depth.shape)
        return depth * lengths if target == "ray" else depth / lengths
