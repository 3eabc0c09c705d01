"""Accumulates solids and materials in nested local coordinate frames."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np

from modot_jax.data.interiors.materials import Material, sample_material
from modot_jax.data.interiors.solids import Shape

Vector = Sequence[float] | np.ndarray
_IDENTITY = np.eye(3)
_DECAL_THICKNESS = 2e-4  # In meters. Below the boundary threshold even at grazing angles.


class Part(NamedTuple):
    """One solid in world coordinates, with the fields of `Solids`."""

    shape: Shape
    center: np.ndarray
    half_size: np.ndarray
    axes: np.ndarray
    material: Material
    instance: int


def compute_rotation(yaw: float, pitch: float = 0, roll: float = 0) -> np.ndarray:
    """Returns (3, 3) axes as rows, after rotations in radians about y, local x and local z."""
    (cy, sy), (cp, sp), (cr, sr) = ((math.cos(a), math.sin(a)) for a in (yaw, pitch, roll))
    return np.array(
        [
            [cr * cy + sr * sp * sy, sr * cp, sr * sp * cy - cr * sy],
            [cr * sp * sy - sr * cy, cr * cp, sr * sy + cr * sp * cy],
            [cp * sy, -sp, cp * cy],
        ]
    )


@dataclasses.dataclass(frozen=True)
class SceneBuilder:
    """A local frame that appends to a shared list of parts. Objects face +z; units are meters."""

    generator: np.random.Generator
    parts: list[Part]
    instance_ids: Iterator[int]
    origin: np.ndarray
    axes: np.ndarray
    scale: float = 1.0
    instance: int = 0

    def create_child(self, position: Vector, yaw: float = 0, scale: float = 1) -> Self:
        """Returns the frame of a new instance at the local `position`, with `yaw` in radians."""
        return dataclasses.replace(
            self,
            origin=self.origin + self.scale * np.dot(position, self.axes),
            axes=compute_rotation(yaw) @ self.axes,
            scale=self.scale * scale,
            instance=next(self.instance_ids),
        )

    def sample_uniform(self, low: float, high: float) -> float:
        """Returns a uniform random number between `low` and `high`."""
        return low + (high - low) * self.generator.random()

    def sample_bool(self, probability: float) -> bool:
        """Returns True with this `probability`."""
        return self.generator.random() < probability

    def sample_material(self, *kinds: str) -> Material:
        """Returns a material of one of `kinds`, or occasionally the wall's or the floor's."""
        if self.sample_bool(0.12):
            return self.parts[self.generator.integers(2)].material
        return sample_material(self.generator, *kinds)

    def add_solid(
        self,
        shape: Shape,
        center: Vector,
        half_size: Vector,
        material: Material,
        axes: np.ndarray = _IDENTITY,
    ) -> None:
        """Appends a solid with a local (3,) `center` and `half_size`, and (3, 3) `axes`."""
        center = self.origin + self.scale * np.dot(center, self.axes)
        half_size = np.multiply(half_size, self.scale)
        self.parts.append(Part(shape, center, half_size, axes @ self.axes, material, self.instance))

    def add_box(self, low: Vector, high: Vector, material: Material) -> None:
        """Appends the axis-aligned box between the opposite corners `low` and `high`."""
        half_size = np.abs(np.subtract(high, low)) / 2
        self.add_solid(Shape.BOX, np.add(low, high) / 2, half_size, material)

    def add_segment(
        self,
        start: Vector,
        end: Vector,
        radius: float,
        material: Material,
        shape: Shape = Shape.CYLINDER,
        thickness_ratio: float = 1,
    ) -> None:
        """Appends a solid whose y axis spans `start` to `end`; `thickness_ratio` scales its z."""
        x, y, z = np.subtract(end, start).tolist()
        axes = compute_rotation(math.atan2(x, z), math.atan2(math.hypot(x, z), y))
        half_size = (radius, math.hypot(x, y, z) / 2, radius * thickness_ratio)
        self.add_solid(shape, np.add(start, end) / 2, half_size, material, axes)

    def add_tube(
        self, points: Sequence[Vector], radius: float, material: Material, taper: float = 1
    ) -> None:
        """Appends capsules along `points`, multiplying the radius by `taper` after each capsule."""
        self.add_solid(Shape.SPHERE, points[0], (radius,) * 3, material)
        for index in range(1, len(points)):
            self.add_segment(points[index - 1], points[index], radius, material)
            self.add_solid(Shape.SPHERE, points[index], (radius,) * 3, material)
            radius *= taper

    def add_decal(
        self, center: Vector, half_size: Vector, material: Material, layer: int = 1
    ) -> None:
        """Appends a rectangle that covers lower layers. `half_size` is 0 along its normal."""
        half_size = np.maximum(half_size, layer * _DECAL_THICKNESS)
        self.add_solid(Shape.BOX, center, half_size, material)
