"""Samples a random scene: a room, its furniture and materials, a light and a camera pose."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from modot_jax.data.synthetic.solids import Shape, Solids

_CEILING_HEIGHT_METERS = 2.8
_MIN_FURNITURE_SPACING_METERS = 1.1
_PLACEMENT_ATTEMPTS = 24


@dataclasses.dataclass(frozen=True)
class Scene:
    """N solids, a camera and a point light, in world coordinates."""

    solids: Solids
    instance_ids: np.ndarray  # (N,): the furniture item of each solid; 0 is the room.
    material_ids: np.ndarray  # (N,): 2 * instance id, plus 1 for the secondary material.
    camera_position: np.ndarray  # (3,)
    camera_rotation: np.ndarray  # (3, 3): the rows are the camera's right, up and backward axes.
    light_position: np.ndarray  # (3,)


class _Part(NamedTuple):
    """One solid of a furniture item, relative to the item's origin on the floor."""

    shape: Shape
    center: tuple[float, float, float]
    half_size: tuple[float, float, float]
    is_secondary: bool = False  # True if it has the item's secondary material.


def sample_scene(generator: np.random.Generator) -> Scene:
    """Returns a room of random size with up to six furniture items in the camera's view."""
    half_x, half_z = generator.uniform((1.5, 1.6), (3.5, 4.8))
    room = _make_box(0, 0, half_x, half_z, 0, _CEILING_HEIGHT_METERS)
    camera_position = generator.uniform(
        (-half_x / 2, 1.35, half_z - 0.5), (half_x / 2, 1.45, half_z - 0.3)
    )
    yaw, pitch = generator.uniform((-0.6, -0.3), (0.6, -0.2))

    parts, rotations, centers, instance_ids = [room], [np.eye(3)], [np.array(room.center)], [0]
    positions = _sample_floor_positions(generator, camera_position, yaw, half_x, half_z)
    for instance_id, position in enumerate(positions, start=1):
        rotation = _make_yaw_rotation(generator.uniform(-np.pi, np.pi))
        for part in _FURNITURE_SAMPLERS[generator.integers(len(_FURNITURE_SAMPLERS))](generator):
            parts.append(part)
            rotations.append(rotation)
            centers.append(position + np.array(part.center) @ rotation)
            instance_ids.append(instance_id)

    shapes, _, half_sizes, is_secondary = map(np.array, zip(*parts, strict=True))
    cosine, sine = np.cos(pitch), np.sin(pitch)
    pitch_rotation = np.array([[1, 0, 0], [0, cosine, sine], [0, -sine, cosine]])
    return Scene(
        solids=Solids(shapes, np.array(centers), half_sizes, np.array(rotations)),
        instance_ids=np.array(instance_ids, np.int32),
        material_ids=2 * np.array(instance_ids) + is_secondary,
        camera_position=camera_position,
        camera_rotation=pitch_rotation @ _make_yaw_rotation(yaw),
        light_position=camera_position + generator.uniform((-0.7, 0.7, -0.5), (0.7, 1.1, 0)),
    )


def _make_yaw_rotation(radians: float) -> np.ndarray:
    """Returns the 3x3 matrix whose rows are the axes rotated about y."""
    cosine, sine = np.cos(radians), np.sin(radians)
    return np.array([[cosine, 0, -sine], [0, 1, 0], [sine, 0, cosine]])


def _sample_floor_positions(
    generator: np.random.Generator,
    camera_position: np.ndarray,
    yaw: float,
    half_x: float,
    half_z: float,
) -> list[np.ndarray]:
    """Returns positions in view, with a min distance from the camera, the walls and each other."""
    max_count = generator.integers(3, 7)
    positions: list[np.ndarray] = []
    for angle, distance in generator.uniform((-0.5, 1.8), (0.5, 6.5), (_PLACEMENT_ATTEMPTS, 2)):
        position = camera_position * (1, 0, 1) - distance * _make_yaw_rotation(yaw + angle)[2]
        is_inside = abs(position[0]) < half_x - 0.4 and abs(position[2]) < half_z - 0.4
        if is_inside and all(
            np.linalg.norm(position - other) > _MIN_FURNITURE_SPACING_METERS for other in positions
        ):
            positions.append(position)
    return positions[:max_count]


def _make_box(x: float, z: float, half_x: float, half_z: float, bottom: float, top: float) -> _Part:
    return _Part(Shape.BOX, (x, (bottom + top) / 2, z), (half_x, (top - bottom) / 2, half_z))


def _make_cylinder(x: float, z: float, radius: float, bottom: float, top: float) -> _Part:
    return _make_box(x, z, radius, radius, bottom, top)._replace(shape=Shape.CYLINDER)


def _use_secondary_material(parts: list[_Part]) -> list[_Part]:
    return [part._replace(is_secondary=True) for part in parts]


def _make_legs(half_x: float, half_z: float, radius: float, height: float) -> list[_Part]:
    corners = [(x, z) for x in (-half_x, half_x) for z in (-half_z, half_z)]
    return _use_secondary_material([_make_cylinder(x, z, radius, 0, height) for x, z in corners])


def _sample_table(generator: np.random.Generator) -> list[_Part]:
    half_x, half_z, height = generator.uniform((0.5, 0.35, 0.68), (0.8, 0.5, 0.78))
    vase = _Part(Shape.SPHERE, (half_x / 3, height + 0.14, 0), (0.1, 0.15, 0.1), is_secondary=True)
    top = _make_box(0, 0, half_x, half_z, height - 0.06, height)
    return [top, vase, *_make_legs(half_x - 0.07, half_z - 0.07, 0.04, height - 0.06)]


def _sample_chair(generator: np.random.Generator) -> list[_Part]:
    half_width, height = generator.uniform((0.21, 0.85), (0.26, 1.05))
    inset = half_width - 0.03
    seat = _make_box(0, 0, half_width, half_width, 0.42, 0.48)
    backrest = _make_box(0, -inset, half_width, 0.03, height - 0.28, height)
    posts = [_make_cylinder(x, -inset, 0.025, 0.48, height - 0.28) for x in (-inset, inset)]
    return [seat, backrest, *_use_secondary_material(posts), *_make_legs(inset, inset, 0.025, 0.42)]


def _sample_sofa(generator: np.random.Generator) -> list[_Part]:
    half_x, height = generator.uniform((0.45, 0.75), (0.95, 0.95))
    seat = _make_box(0, 0, half_x, 0.4, 0, 0.42)
    backrest = _make_box(0, -0.3, half_x, 0.1, 0.42, height)
    arms = [_make_box(x, 0, 0.09, 0.42, 0, 0.62) for x in (-half_x, half_x)]
    return [seat, backrest, *_use_secondary_material(arms)]


def _sample_shelves(generator: np.random.Generator) -> list[_Part]:
    half_x, height = generator.uniform((0.35, 1.2), (0.55, 1.9))
    sides = [_make_box(x, 0, 0.03, 0.18, 0, height) for x in (-half_x, half_x)]
    board_heights = np.linspace(0.15, height - 0.02, 4)
    boards = [_make_box(0, 0, half_x, 0.17, y - 0.05, y) for y in board_heights]
    return _use_secondary_material(sides) + boards


def _sample_cabinet(generator: np.random.Generator) -> list[_Part]:
    half_x, half_z, height = generator.uniform((0.3, 0.22, 0.6), (0.6, 0.32, 1.8))
    return [_make_box(0, 0, half_x, half_z, 0, height)]


def _sample_lamp(generator: np.random.Generator) -> list[_Part]:
    height, radius = generator.uniform((1.3, 0.15), (1.7, 0.24))
    stand = [_make_cylinder(0, 0, 0.16, 0, 0.04), _make_cylinder(0, 0, 0.025, 0.04, height)]
    return [_make_cylinder(0, 0, radius, height, height + 0.3), *_use_secondary_material(stand)]


def _sample_plant(generator: np.random.Generator) -> list[_Part]:
    pot, stem = _make_cylinder(0, 0, 0.17, 0, 0.35), _make_cylinder(0, 0, 0.025, 0.35, 1.0)
    parts = _use_secondary_material([pot, stem])
    for x, y, z, radius in generator.uniform((-0.2, 0.9, -0.2, 0.2), (0.2, 1.2, 0.2, 0.3), (3, 4)):
        parts.append(_Part(Shape.SPHERE, (x, y, z), (radius, 0.8 * radius, radius)))
    return parts


_FURNITURE_SAMPLERS: tuple[Callable[[np.random.Generator], list[_Part]], ...] = (
    _sample_table,
    _sample_chair,
    _sample_sofa,
    _sample_shelves,
    _sample_cabinet,
    _sample_lamp,
    _sample_plant,
)
