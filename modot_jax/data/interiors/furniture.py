"""Furniture and clutter, each centered on its builder's origin, above y = 0 and facing +z."""

import itertools

import numpy as np

from modot_jax.data.interiors.builder import SceneBuilder, compute_rotation
from modot_jax.data.interiors.materials import sample_material
from modot_jax.data.interiors.organisms import FABRIC_KINDS, add_animal, add_plant, sample_polyline
from modot_jax.data.interiors.solids import Shape

_RIGID_KINDS = ("wood", "wood", "plain", "plain", "wall", "noise")


def add_clutter(builder: SceneBuilder) -> None:
    """Adds a small object: a bottle, vase, mug, box, stack of books, plant, toy or lamp."""
    material = builder.sample_material("plain", "plain", "graphic", "image", "stripes", "spots")
    radius, height = builder.sample_uniform(0.035, 0.09), builder.sample_uniform(0.1, 0.28)
    match builder.generator.integers(9):
        case 0:
            builder.add_tube([(0, 0, 0), (0, height, 0)], 0.6 * radius, material)
            builder.add_segment((0, height, 0), (0, height + 0.12, 0), 0.015, material)
        case 1:
            builder.add_segment((0, -0.02, 0), (0, height, 0), radius, material, Shape.SPHERE)
            builder.add_segment((0, 0, 0), (0, 1.2 * height, 0), 0.4 * radius, material)
        case 2:
            builder.add_segment((0, 0, 0), (0, 0.12, 0), 0.05, material)
            builder.add_tube([(0.04, 0.1, 0), (0.1, 0.075, 0), (0.04, 0.02, 0)], 0.008, material)
        case 3 | 4:
            builder.add_box((-0.1, 0, -radius), (0.1, height, radius), material)
        case 5:
            for y in np.arange(0, 0.6 * height, 0.035):
                axes = compute_rotation(builder.sample_uniform(-0.2, 0.2))
                cover = builder.sample_material("plain", "graphic")
                builder.add_solid(Shape.BOX, (0, y + 0.0175, 0), (0.12, 0.0175, 0.09), cover, axes)
        case 6:
            add_plant(builder.create_child((0, 0, 0), scale=0.33))
        case 7:
            add_animal(builder.create_child((0, 0, 0), scale=0.25))
        case _:
            add_lamp(builder.create_child((0, 0, 0), scale=0.35))


def _scatter_clutter(builder: SceneBuilder, half_x: float, y: float, half_z: float) -> None:
    for _ in range(builder.generator.integers(1, 3 + int(6 * half_x))):
        position = (
            builder.sample_uniform(-half_x, half_x),
            y,
            builder.sample_uniform(-half_z, half_z),
        )
        add_clutter(builder.create_child(position, builder.sample_uniform(0, 6.3)))


def _add_legs(builder: SceneBuilder, half_x: float, height: float, half_z: float) -> None:
    material, radius = builder.sample_material(*_RIGID_KINDS), builder.sample_uniform(0.01, 0.03)
    shape, splay = Shape(int(builder.generator.integers(2))), builder.sample_uniform(1, 1.15)
    for x, z in itertools.product((-half_x, half_x), (-half_z, half_z)):
        builder.add_segment((splay * x, 0, splay * z), (x, height, z), radius, material, shape)


def add_chair(builder: SceneBuilder) -> None:
    """Adds a chair with a slatted or padded back."""
    material, top = builder.sample_material(*_RIGID_KINDS), builder.sample_uniform(0.8, 1.1)
    _add_legs(builder, 0.18, 0.44, 0.18)
    builder.add_box((-0.22, 0.43, -0.22), (0.22, 0.47, 0.22), material)
    is_padded = builder.sample_bool(0.3)
    for x in np.linspace(-0.19, 0.19, 2 if is_padded else builder.generator.integers(3, 7)):
        builder.add_segment((x, 0.45, -0.2), (x, top, -0.26), 0.012, material)
    shape, half_height = (Shape.SPHERE, 0.2) if is_padded else (Shape.BOX, 0.04)
    builder.add_solid(shape, (0, top - half_height / 2, -0.25), (0.24, half_height, 0.02), material)


def add_table(builder: SceneBuilder) -> None:
    """Adds a rectangular or elliptical table with clutter, and possibly a monitor and chairs."""
    half_x, half_z = builder.sample_uniform(0.45, 0.9), builder.sample_uniform(0.3, 0.45)
    height = builder.sample_uniform(0.7, 0.8) if builder.sample_bool(0.75) else 0.42
    shape = Shape.CYLINDER if builder.sample_bool(0.3) else Shape.BOX
    material = builder.sample_material(*_RIGID_KINDS, "stripes")
    builder.add_solid(shape, (0, height - 0.02, 0), (half_x, 0.02, half_z), material)
    inset = 0.85 if shape == Shape.BOX else 0.62
    _add_legs(builder, inset * half_x, height - 0.03, inset * half_z)
    _scatter_clutter(builder, 0.7 * half_x, height, 0.6 * half_z)
    if builder.sample_bool(0.3):
        monitor, case = builder.create_child((0, height, -0.15)), builder.sample_material("plain")
        monitor.add_segment((0, 0, -0.02), (0, 0.2, -0.02), 0.025, case)
        monitor.add_box((-0.3, 0.12, -0.03), (0.3, 0.48, 0), case)
        screen = sample_material(builder.generator, "image", "graphic")._replace(emission=0.6)
        monitor.add_decal((0, 0.3, 0), (0.28, 0.16, 0), screen)
    for side in (1, -1)[: builder.generator.integers(3) * (height > 0.5)]:
        position = (builder.sample_uniform(-0.3, 0.3), 0, side * (half_z + 0.15))
        add_chair(
            builder.create_child(position, np.pi * (side > 0) + builder.sample_uniform(-0.5, 0.5))
        )


def add_sofa(builder: SceneBuilder) -> None:
    """Adds a sofa or an armchair with rounded edges and cushions."""
    fabric, half_x = builder.sample_material(*FABRIC_KINDS), builder.sample_uniform(0.4, 0.9)
    builder.add_box((-half_x, 0.08, -0.4), (half_x, 0.42, 0.3), fabric)
    builder.add_box((-half_x, 0.1, -0.4), (half_x, 0.75, -0.2), fabric)
    builder.add_tube([(-half_x, 0.75, -0.3), (half_x, 0.75, -0.3)], 0.1, fabric)
    builder.add_tube([(-half_x, 0.32, 0.3), (half_x, 0.32, 0.3)], 0.1, fabric)
    _add_legs(builder, half_x - 0.05, 0.1, 0.25)
    for x in (-half_x, half_x):
        builder.add_box((x - 0.09, 0.07, -0.39), (x + 0.09, 0.55, 0.32), fabric)
        builder.add_tube([(x, 0.55, -0.3), (x, 0.55, 0.3)], 0.105, fabric)
    for _ in range(builder.generator.integers(1, 4)):
        center = (builder.sample_uniform(0.25 - half_x, half_x - 0.25), 0.59, -0.08)
        axes = compute_rotation(
            builder.sample_uniform(-0.4, 0.4), -0.4, builder.sample_uniform(-1, 1)
        )
        cushion = builder.sample_material(*FABRIC_KINDS)
        builder.add_solid(Shape.SPHERE, center, (0.25, 0.19, 0.08), cushion, axes)


def add_shelves(builder: SceneBuilder) -> None:
    """Adds a bookcase with clutter and rows of books whose spines are nearly coplanar."""
    material, half_x = builder.sample_material(*_RIGID_KINDS), builder.sample_uniform(0.35, 0.75)
    shelf_heights = 0.08 + builder.sample_uniform(0.33, 0.42) * np.arange(
        builder.generator.integers(3, 7)
    )
    for x in (-half_x, half_x):
        builder.add_box(
            (x - 0.015, 0, -0.4), (x + 0.015, shelf_heights[-1] + 0.002, -0.08), material
        )
    if builder.sample_bool(0.7):
        builder.add_box((-half_x, 0, -0.41), (half_x, shelf_heights[-1], -0.39), material)
    for y in shelf_heights:
        builder.add_box((-half_x, y - 0.03, -0.399), (half_x, y, -0.082), material)
        if builder.sample_bool(0.35) or y == shelf_heights[-1]:
            _scatter_clutter(builder.create_child((0, y, -0.22), scale=0.8), half_x - 0.1, 0, 0.04)
            continue
        x, stop, height = (
            -half_x,
            builder.sample_uniform(0, half_x - 0.06),
            builder.sample_uniform(0.2, 0.28),
        )
        while x < stop:
            width, front = (
                builder.sample_uniform(0.025, 0.07),
                builder.sample_uniform(-0.094, -0.09),
            )
            cover = builder.sample_material("plain", "plain", "graphic", "spots")
            top = y + height + builder.sample_uniform(0, 0.015)
            builder.add_box((x, y, -0.38), (x + width, top, front), cover)
            x += width


def add_cabinet(builder: SceneBuilder) -> None:
    """Adds a cabinet with flush doors or drawers, handles, and clutter on top."""
    material, front = (builder.sample_material(*_RIGID_KINDS) for _ in range(2))
    half_x, height = (
        builder.sample_uniform(0.35, 0.9),
        builder.generator.choice((0.55, 0.85, 0.9, 1.9)),
    )
    builder.add_box((-half_x, 0, -0.4), (half_x, height, 0.1), material)
    column_count, row_count = builder.generator.integers(1, 4, 2)
    for column, row in itertools.product(range(column_count), range(row_count)):
        x, y = half_x * ((2 * column + 1) / column_count - 1), height * (row + 0.5) / row_count
        builder.add_decal(
            (x, y, 0.1), (half_x / column_count - 0.01, height / row_count / 2 - 0.01, 0), front
        )
        builder.add_segment((x - 0.06, y, 0.1), (x + 0.06, y, 0.1), 0.009, material)
    _scatter_clutter(builder.create_child((0, height, -0.15)), half_x - 0.1, 0, 0.12)


def add_lamp(builder: SceneBuilder) -> None:
    """Adds a floor lamp with a pole and a shade."""
    material, height = builder.sample_material("plain"), builder.sample_uniform(1.1, 1.6)
    shade = builder.sample_material("wall", "stripes")._replace(
        emission=builder.sample_uniform(0, 1) ** 3
    )
    builder.add_segment((0, 0, 0), (0, 0.03, 0), 0.16, material)
    builder.add_segment((0, 0, 0), (0, height, 0), builder.sample_uniform(0.01, 0.025), material)
    shape = Shape(int(builder.generator.integers(3)))
    builder.add_segment((0, height - 0.02, 0), (0, height + 0.3, 0), 0.2, shade, shape)


def add_railing(builder: SceneBuilder) -> None:
    """Adds a railing or a ladder: a grid of thin bars."""
    material, radius = builder.sample_material(*_RIGID_KINDS), builder.sample_uniform(0.008, 0.025)
    is_ladder = builder.sample_bool(0.4)
    half_x, height = (
        (0.25, 1.9)
        if is_ladder
        else (builder.sample_uniform(0.5, 1), builder.sample_uniform(0.7, 1.2))
    )
    for x in np.linspace(-half_x, half_x, 2 if is_ladder else builder.generator.integers(5, 12)):
        builder.add_segment((x, 0, 0), (x, height, 0), radius, material)
    for y in np.linspace(0.15, height, 7 if is_ladder else 2):
        builder.add_segment((-half_x, y, 0), (half_x, y, 0), 1.3 * radius, material)


def add_pile(builder: SceneBuilder) -> None:
    """Adds overlapping boxes or ellipsoids, such as cartons, bags or rocks."""
    shape = Shape.BOX if builder.sample_bool(0.5) else Shape.SPHERE
    material, y = builder.sample_material(*FABRIC_KINDS), 0.0
    for _ in range(builder.generator.integers(2, 5)):
        half_size = builder.generator.uniform(0.12, (0.4, 0.25, 0.3))
        center = (
            builder.sample_uniform(-0.12, 0.12),
            y + half_size[1],
            builder.sample_uniform(-0.1, 0.1),
        )
        if shape == Shape.BOX:
            material = builder.sample_material("plain", "graphic", "wood", "image")
        builder.add_solid(
            shape, center, half_size, material, compute_rotation(builder.sample_uniform(0, 3))
        )
        y += half_size[1] * (2 if shape == Shape.BOX else 1)


def add_pendant(builder: SceneBuilder) -> None:
    """Adds a lamp or a loose cable that hangs below the origin."""
    material, is_lamp = builder.sample_material("plain"), builder.sample_bool(0.65)
    step, bend = (builder.sample_uniform(0.06, 0.15), 0) if is_lamp else (0.22, 0.25)
    points = sample_polyline(builder, (0, 0, 0), (0, -1, 0), step, 7, bend)
    builder.add_tube(points, 0.007, material)
    if is_lamp:
        shade = builder.sample_material("wall")._replace(emission=builder.sample_uniform(0, 1.5))
        builder.add_solid(
            Shape(int(builder.generator.integers(1, 3))), points[-1], (0.18, 0.1, 0.18), shade
        )
