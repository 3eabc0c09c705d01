"""Articulated people, animals and plants, each standing at its builder's origin."""

import numpy as np

from modot_jax.data.interiors.builder import SceneBuilder, Vector, compute_rotation
from modot_jax.data.interiors.materials import Material, sample_material
from modot_jax.data.interiors.solids import Shape

FABRIC_KINDS = ("plain", "plain", "plain", "noise", "noise", "stripes", "spots", "surface")


def sample_polyline(
    builder: SceneBuilder, start: Vector, direction: Vector, step: float, count: int, bend: float
) -> list[np.ndarray]:
    """Returns `count` + 1 points `step` meters apart. `bend` scales the direction noise."""
    points, heading = [np.array(start, float)], np.array(direction, float)
    for noise in builder.generator.normal(0, bend, (count, 3)):
        heading = heading + noise
        heading /= np.linalg.norm(heading)
        points.append(points[-1] + step * heading)
    return points


def add_person(builder: SceneBuilder) -> None:
    """Adds a person about 1.7 m tall in a random pose."""
    shirt, trousers = (builder.sample_material(*FABRIC_KINDS) for _ in range(2))
    tone, girth = builder.sample_uniform(0.1, 0.75), builder.sample_uniform(0.9, 1.3)
    skin = Material((0.8 * tone, 0.45 * tone, 0.3 * tone), (tone, 0.62 * tone, 0.45 * tone))
    hair = sample_material(builder.generator, "wood")._replace(dark_color=(0.01,) * 3)
    hip = np.array((0, 0.9, 0))
    neck = sample_polyline(builder, hip, (0, 1, 0.05), 0.55, 1, 0.13)[1]
    builder.add_segment(hip - (0, 0.2, 0), neck + 0.02, 0.18 * girth, shirt, Shape.SPHERE, 0.85)
    builder.add_solid(Shape.SPHERE, hip, (0.175 * girth, 0.16, 0.13 * girth), trousers)
    shoulders = [np.add(neck, (side * 0.15 * girth, -0.08, 0)) for side in (-1, 1)]
    builder.add_tube(shoulders, 0.07, shirt)
    builder.add_tube([neck, np.add(neck, (0, 0.1, 0))], 0.048, skin)
    builder.add_solid(Shape.SPHERE, np.add(neck, (0, 0.16, 0.015)), (0.082, 0.115, 0.095), skin)
    builder.add_solid(Shape.SPHERE, np.add(neck, (0, 0.19, -0.02)), (0.094, 0.105, 0.105), hair)
    for side, shoulder in zip((-1, 1), shoulders, strict=True):
        arm = sample_polyline(builder, shoulder, (0.5 * side, -0.8, 0.2), 0.28, 2, 0.5)
        builder.add_tube(arm, 0.05 * girth, shirt, 0.8)
        builder.add_segment(arm[2], 1.55 * arm[2] - 0.55 * arm[1], 0.04, skin, Shape.SPHERE, 0.6)
        leg = sample_polyline(builder, (0.085 * side, 0.9, 0), (0.1 * side, -1, 0), 0.44, 2, 0.17)
        builder.add_tube(leg, 0.08 * girth, trousers, 0.8)
        builder.add_solid(Shape.SPHERE, np.add(leg[2], (0, 0, 0.06)), (0.055, 0.05, 0.14), hair)


def add_animal(builder: SceneBuilder) -> None:
    """Adds a quadruped or a bird about 1 m long."""
    fur = builder.sample_material("noise", "spots", "surface", "wood", "stripes")
    height, length, radius = builder.generator.uniform((0.3, 0.3, 0.12), (0.75, 0.5, 0.23))
    is_bird = builder.sample_bool(0.25)
    builder.add_solid(Shape.SPHERE, (0, height, 0), (length, radius, 0.9 * radius), fur)
    for x in (0,) if is_bird else (-0.58 * length, 0.58 * length):
        builder.add_solid(Shape.SPHERE, (x, height, 0), (1.1 * radius, radius, 0.85 * radius), fur)
        for z in (-0.45 * radius, 0.45 * radius):
            leg = sample_polyline(builder, (x, height, z), (0, -1, 0), height / 2.9, 3, 0.18)
            builder.add_tube(leg, radius * (0.1 if is_bird else 0.36), fur, 0.75)
    step = builder.sample_uniform(0.08, 0.22)
    neck = sample_polyline(builder, (0.7 * length, height, 0), (1, 1, 0), step, 2, 0.3)
    builder.add_tube(neck, radius * (0.3 if is_bird else 0.58), fur, 0.85)
    head = sample_polyline(builder, neck[-1], (1, -0.3, 0), 1.5 * radius, 1, 0.3)
    builder.add_solid(Shape.SPHERE, head[0], (0.65 * radius, 0.58 * radius, 0.55 * radius), fur)
    builder.add_segment(head[0], head[1], 0.32 * radius, fur, Shape.SPHERE)
    for side in (-1, 1):
        root = np.array((0, height, 0)) if is_bird else head[0]
        offset = (
            (-0.2, builder.sample_uniform(0, 0.5), 0.7 * side)
            if is_bird
            else (0, 0.22, 0.12 * side)
        )
        builder.add_segment(root, root + offset, 0.15 if is_bird else 0.04, fur, Shape.SPHERE, 0.3)
    tail = sample_polyline(builder, (-0.9 * length, height, 0), (-1, 0.2, 0), 0.1, 4, 0.35)
    builder.add_tube(tail, builder.sample_uniform(0.015, 0.045), fur, 0.85)


def add_plant(builder: SceneBuilder) -> None:
    """Adds a potted plant up to about 1.7 m tall, with stems and leaves."""
    leaf = sample_material(builder.generator, "leaf")
    bark, pot = builder.sample_material("wood"), builder.sample_material(*FABRIC_KINDS)
    top = builder.sample_uniform(0.2, 0.45)
    builder.add_segment((0, 0, 0), (0, top, 0), builder.sample_uniform(0.11, 0.2), pot)
    if builder.sample_bool(0.4):
        builder.add_segment(
            (0, 0, 0), (0, top + 0.45, 0), builder.sample_uniform(0.015, 0.05), bark
        )
        top += 0.45
    length, aspect = builder.sample_uniform(0.14, 0.42), builder.sample_uniform(0.08, 0.32)
    step = builder.sample_uniform(0.12, 0.3)
    for _ in range(builder.generator.integers(3, 8)):
        stem = sample_polyline(builder, (0, top - 0.02, 0), (0, 1, 0), step, 3, 0.3)
        for index in range(1, 4):
            builder.add_segment(stem[index - 1], stem[index], 0.007, bark)
            for _ in range(1 + (length < 0.3) + (length < 0.2)):
                axes = compute_rotation(*builder.generator.uniform((0, 0.3, -1), (6.3, 2.3, 1)))
                center = stem[index] + 0.48 * length * axes[1]
                half_size = (aspect * length, length / 2, 0.004)
                builder.add_solid(Shape.SPHERE, center, half_size, leaf, axes)
