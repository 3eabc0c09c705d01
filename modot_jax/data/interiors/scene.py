"""Random room layouts: architecture, furniture, lights and a camera pose."""

import dataclasses
import itertools
import math

import numpy as np

from modot_jax.data.interiors import furniture, organisms
from modot_jax.data.interiors.builder import SceneBuilder, compute_rotation
from modot_jax.data.interiors.materials import Material, sample_material
from modot_jax.data.interiors.solids import Shape, Solids

MAX_DEPTH_METERS = 10.0
_CAMERA_CLEARANCE_METERS = 0.4
# Half a pixel at a focal length of 400 pixels. Thinner cylinders would have disconnected boundary
# labels.
_MIN_ANGULAR_RADIUS = 0.5 / 400
_WALL_KINDS = ("wall",) * 7 + ("tiles", "tiles", "stripes", "surface", "planks", "spots")
_FLOOR_KINDS = ("planks", "planks", "tiles", "tiles", "noise", "surface", "plain")
_WALL_OBJECTS = (
    *(furniture.add_shelves, furniture.add_cabinet) * 2,
    furniture.add_sofa,
    furniture.add_table,
)
# Each object's function, footprint radius in meters, and sampling weight.
_FREE_OBJECTS = (
    (furniture.add_table, 0.75, 4),
    (furniture.add_chair, 0.3, 3),
    (furniture.add_sofa, 0.8, 2),
    (furniture.add_lamp, 0.2, 1),
    (furniture.add_railing, 0.5, 1),
    (furniture.add_pile, 0.35, 1.5),
    (furniture.add_clutter, 0.15, 2),
    (organisms.add_plant, 0.3, 2),
    (organisms.add_person, 0.3, 2.5),
    (organisms.add_animal, 0.5, 2.5),
)


@dataclasses.dataclass(frozen=True)
class Scene:
    """The input of the renderer. Positions are world coordinates in meters."""

    solids: Solids
    instances: np.ndarray  # (N,) int32: the object of each solid; 0 is the room.
    materials: tuple[Material, ...]  # One for each solid.
    camera_position: np.ndarray  # (3,)
    camera_axes: np.ndarray  # (3, 3): the right, up and backward directions, as rows.
    fov_degrees: float  # The horizontal field of view.
    light_position: np.ndarray  # (3,)


def sample_scene(generator: np.random.Generator) -> Scene:
    """Returns a random furnished room with no surface over 10 m from the camera."""
    width, height = generator.uniform((2.8, 2.4), (6.5, 3.5))
    max_length = math.sqrt(MAX_DEPTH_METERS**2 - width**2 - (height - 0.5) ** 2) + 0.4
    half_x, half_z = width / 2, generator.uniform(3.8, max_length) / 2
    position = generator.uniform(
        (0.6 - half_x, 0.6, max(half_z - 1.5, 1)), (half_x - 0.6, 1.9, half_z - 0.4)
    )
    yaw = math.atan2(position[0], position[2] + 0.5 * half_z) + generator.uniform(-0.5, 0.5)
    pitch = np.clip(generator.normal(0.22 * (0.55 - position[1]), 0.1), -0.5, 0.2)
    fov_degrees = generator.uniform(45, 80)

    builder = SceneBuilder(generator, [], itertools.count(1), np.zeros(3), np.eye(3))
    wall, floor = (sample_material(generator, *kinds) for kinds in (_WALL_KINDS, _FLOOR_KINDS))
    ceiling = sample_material(generator, "wall", "wall", "wall", "tiles")._replace(emission=0.15)
    builder.add_box((-half_x, 0, -half_z), (half_x, height, half_z), wall)
    builder.add_decal((0, 0, 0), (half_x, 0, half_z), floor)
    builder.add_decal((0, height, 0), (half_x, 0, half_z), ceiling)
    for layer in range(2, 2 + generator.integers(3)):
        center = generator.uniform(-0.6, 0.6, 3) * (half_x, 0, half_z)
        rug = sample_material(generator, "stripes", "spots", "graphic", "surface", "noise")
        builder.add_decal(center, generator.uniform(0.5, 1.3, 3) * (1, 0, 1), rug, layer)

    footprints = [(position[0], position[2], 0.6)]  # Circles: x, z and radius.
    if position[2] + half_z > 4 and builder.sample_bool(0.45):
        z = builder.sample_uniform(1.3 - half_z, position[2] - 2.2)
        _add_partition(builder.create_child((0, 0, z)), half_x, height)
        footprints += [(x, z, 0.1) for x in np.arange(-half_x, half_x, 0.3)]
    for origin, angle, half_length in (
        ((0, 0, -half_z), 0, half_x),
        ((-half_x, 0, 0), np.pi / 2, half_z),
        ((half_x, 0, 0), -np.pi / 2, half_z),
    ):
        frame = dataclasses.replace(builder.create_child(origin, angle), instance=0)
        _decorate_wall(frame, half_length, height)
        _furnish_wall(frame, half_length, footprints)

    weights = np.array([weight for *_, weight in _FREE_OBJECTS])
    for choice in generator.choice(
        len(weights), generator.integers(4, 15), p=weights / sum(weights)
    ):
        add_object, radius, _ = _FREE_OBJECTS[choice]
        scale = builder.sample_uniform(0.7, 1.6) if add_object is organisms.add_animal else 1
        for angle, distance in generator.uniform((-0.5, 1.1), (0.5, 6.5), (8, 2)):
            backward = compute_rotation(yaw + angle * math.radians(fov_degrees))[2]
            x, _, z = position - distance * backward
            is_inside = abs(x) < half_x - radius and abs(z) < half_z - radius
            if is_inside and _reserve_footprint(footprints, x, z, radius * scale):
                add_object(builder.create_child((x, 0, z), builder.sample_uniform(0, 6.3), scale))
                break
    for _ in range(generator.integers(3)):
        anchor = (
            builder.sample_uniform(-half_x, half_x) * 0.7,
            height,
            builder.sample_uniform(-half_z, 0),
        )
        furniture.add_pendant(builder.create_child(anchor))

    light = generator.uniform(
        (0.7 - half_x, 0.7 * height, position[2] - 2), (half_x - 0.7, height - 0.3, half_z - 0.2)
    )
    solids, instances, materials = _collect_parts(builder, position)
    axes = compute_rotation(yaw, pitch, generator.normal(0, 0.04))
    return Scene(solids, instances, materials, position, axes, fov_degrees, light)


def _collect_parts(
    builder: SceneBuilder, camera_position: np.ndarray
) -> tuple[Solids, np.ndarray, tuple[Material, ...]]:
    """Returns solids, instances and materials, without objects that are too near the camera."""
    *columns, materials, instance_ids = zip(*builder.parts, strict=True)
    shapes, centers, half_sizes, axes = map(np.array, columns)
    instances = np.array(instance_ids, np.int32)
    offsets = np.einsum("nij,nj->ni", axes, camera_position - centers)
    gaps = np.linalg.norm(np.maximum(np.abs(offsets) - half_sizes, 0), axis=1)
    keep = (instances == 0) | ~np.isin(instances, instances[gaps < _CAMERA_CLEARANCE_METERS])
    min_radii = _MIN_ANGULAR_RADIUS * gaps * (shapes == Shape.CYLINDER)
    half_sizes[:, ::2] = np.maximum(half_sizes[:, ::2], min_radii[:, None])
    solids = Solids(shapes[keep], centers[keep], half_sizes[keep], axes[keep])
    return solids, instances[keep], tuple(itertools.compress(materials, keep))


def _reserve_footprint(
    footprints: list[tuple[float, float, float]], x: float, z: float, radius: float
) -> bool:
    """Appends a circle to `footprints` and returns True, unless it overlaps an existing one."""
    if any(math.hypot(x - a, z - b) < 0.9 * (radius + r) for a, b, r in footprints):
        return False
    footprints.append((x, z, radius))
    return True


def _add_partition(builder: SceneBuilder, half_x: float, height: float) -> None:
    """Adds a wall in the plane z = 0, with a doorway or a wide opening."""
    material, half_width = builder.sample_material(*_WALL_KINDS), builder.sample_uniform(0.4, 1.1)
    center = builder.sample_uniform(half_width - half_x + 0.1, half_x - half_width - 0.1)
    left, right = center - half_width, center + half_width
    builder.add_box((-half_x, 0, -0.12), (left, height, 0), material)
    builder.add_box((right, 0, -0.12), (half_x, height, 0), material)
    builder.add_box((left, 2.05, -0.12), (right, height, 0), material)
    for low, high in ((-half_x, left), (right, half_x)):
        if high - low > 1.2:
            _add_picture(builder, (low + high) / 2, 1)
    if half_width < 0.6:
        door = builder.create_child((left, 0, -0.12), builder.sample_uniform(0.6, 2))
        door.add_box((0, 0, -0.04), (2 * half_width, 2.03, 0), builder.sample_material("wood"))


def _add_picture(builder: SceneBuilder, x: float, layer: int) -> None:
    """Adds a flat frame and its picture in the decal layers `layer` and `layer` + 1."""
    center = (x, builder.sample_uniform(1.1, 1.9), 0)
    half_size = np.array((builder.sample_uniform(0.15, 0.5), builder.sample_uniform(0.15, 0.45), 0))
    picture = sample_material(builder.generator, "image", "image", "graphic", "spots")
    picture = picture._replace(texture_period=2 * half_size.max())
    builder.add_decal(center, half_size, builder.sample_material("plain"), layer)
    builder.add_decal(center, half_size - builder.sample_uniform(0, 0.07), picture, layer + 1)


def _decorate_wall(builder: SceneBuilder, half_length: float, height: float) -> None:
    """Adds paneling, a baseboard, pictures, windows, curtains and doors to the plane z = 0."""
    if builder.sample_bool(0.35):
        top = builder.sample_uniform(0.8, 1.5) if builder.sample_bool(0.5) else height
        paneling = sample_material(
            builder.generator, "tiles", "planks", "stripes", "wall", "surface"
        )
        builder.add_decal((0, top / 2, 0), (half_length, top / 2, 0), paneling)
    trim = sample_material(builder.generator, "wall", "plain")
    builder.add_decal((0, 0.05, 0), (half_length, 0.05, 0), trim, 2)
    for x in np.arange(builder.sample_uniform(0.4, 0.9) - half_length, half_length - 0.3, 1.15):
        choice = builder.sample_uniform(0, 1)
        if choice < 0.45:
            _add_picture(builder, x, 2)
        elif choice < 0.65:
            pane = sample_material(builder.generator, "wall", "wall", "image", "leaf")
            pane = pane._replace(emission=builder.sample_uniform(1, 4))
            builder.add_decal((x, 1.55, 0), (0.55, 0.65, 0), trim, 2)
            for dx, y in itertools.product((-0.26, 0.26), (1.24, 1.86)):
                builder.add_decal((x + dx, y, 0), (0.24, 0.29, 0), pane, 3)
            if builder.sample_bool(0.5):
                curtain = builder.create_child((x, 0, 0.08))
                fabric = builder.sample_material(*organisms.FABRIC_KINDS)
                for dx in (0.4 + 0.06 * np.arange(5)) * np.array([[-1], [1]]):
                    for fold in dx:
                        ends = (fold, 0.3, 0), (fold, 2.3, 0)
                        curtain.add_segment(*ends, 0.045, fabric, thickness_ratio=0.4)
        elif choice < 0.73:
            builder.add_decal((x, 1.04, 0), (0.48, 1.04, 0), trim, 3)
            builder.add_decal((x, 1, 0), (0.41, 1, 0), builder.sample_material("wood", "plain"), 4)
        elif choice < 0.8:
            column, material = (
                builder.create_child((x, 0, 0)),
                builder.sample_material(*_WALL_KINDS),
            )
            column.add_box(
                (-0.2, 0, 0), (0.2, height, builder.sample_uniform(0.15, 0.45)), material
            )


def _furnish_wall(
    builder: SceneBuilder, half_length: float, footprints: list[tuple[float, float, float]]
) -> None:
    """Adds furniture with its back against the plane z = 0."""
    for x in np.arange(builder.sample_uniform(0.7, 1.2) - half_length, half_length - 0.6, 1.5):
        child = builder.create_child((x, 0, 0.43))
        if builder.sample_bool(0.7) and _reserve_footprint(
            footprints, child.origin[0], child.origin[2], 0.55
        ):
            _WALL_OBJECTS[builder.generator.integers(len(_WALL_OBJECTS))](child)
