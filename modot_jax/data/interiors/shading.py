"""Texturing, soft shadows, ambient occlusion and sensor simulation."""

import io
import math
from typing import NamedTuple

import numba
import numpy as np
from PIL import Image
from scipy import ndimage

from modot_jax.data.interiors.materials import MIP_LEVEL_COUNT, TEXTURE_SIZE, build_texture_atlas
from modot_jax.data.interiors.scene import Scene

_SURFACE_BIAS_METERS = 2e-3
_OCCLUSION_RANGE_METERS = 0.7
_PATTERN_SIZE = 6  # The side of the interleaved sampling pattern and of its filter, in pixels.
_compile = numba.njit(nogil=True, cache=True, error_model="numpy", fastmath=True)


class RayHits(NamedTuple):
    """The first intersections of R camera rays, in world coordinates."""

    directions: np.ndarray  # (R, 3) unit vectors.
    distances: np.ndarray  # (R,) meters.
    indices: np.ndarray  # (R,) solid indices.
    points: np.ndarray  # (R, 3) meters.
    normals: np.ndarray  # (R, 3) unit vectors.


def normalize_rows(vectors: np.ndarray) -> np.ndarray:
    """Returns the (R, 3) `vectors` scaled to unit length."""
    return vectors / np.sqrt(np.einsum("ri,ri->r", vectors, vectors))[:, None]


def sample_lighting(generator: np.random.Generator) -> np.ndarray:
    """Returns (4, 3) rows: RGB of the point, ambient and fill lights, and the fill direction."""
    tints = np.exp(
        generator.normal(0, 0.14, (3, 1)) * (1, 0, -1) + generator.normal(0, 0.03, (3, 3))
    )
    intensities = generator.uniform((0.4, 0.25, 0.05), (2.2, 0.6, 0.5))[:, None]
    direction = normalize_rows(generator.normal((0, 0.3, 0.3), 1, (1, 3)))
    return np.vstack([tints * intensities, direction])


def compute_visibility(
    scene: Scene, hits: RayHits, height: int, width: int, generator: np.random.Generator
) -> np.ndarray:
    """Returns (H * W, 2) unoccluded fractions of the point light and of the ambient light.

    Pixels alternate between a shadow ray and an ambient occlusion ray in a checkerboard. The rays
    follow an interleaved pattern, which an edge-aware filter then averages.
    """
    count = _PATTERN_SIZE**2 // 2
    y, angles = 1 - (2 * np.arange(count) + 1) / count, np.arange(count) * np.pi * (3 - 5**0.5)
    sphere = np.stack([np.cos(angles), y, np.sin(angles)], 1)
    sphere[:, ::2] *= np.sqrt(1 - y**2)[:, None]
    rows, columns = np.indices((height, width)).reshape(2, -1)
    cells = rows % _PATTERN_SIZE * _PATTERN_SIZE + columns % _PATTERN_SIZE
    offsets = generator.permutation(sphere).take(cells // 2, 0)
    is_ambient = (rows + columns) % 2 == 1
    origins = hits.points + _SURFACE_BIAS_METERS * hits.normals
    to_light = scene.light_position + generator.uniform(0.01, 0.15) * offsets - origins
    lengths = np.sqrt(np.einsum("ri,ri->r", to_light, to_light))
    lengths[is_ambient] = _OCCLUSION_RANGE_METERS
    directions = np.where(is_ambient[:, None], hits.normals + 0.99 * offsets, to_light)
    distances, indices = scene.solids.cast_rays(origins, normalize_rows(directions), lengths)
    values = np.where(is_ambient, distances / lengths, indices < 0)
    return _filter_visibility(values, hits.points, hits.normals, height, width)


@_compile
def _filter_visibility(
    values: np.ndarray, points: np.ndarray, normals: np.ndarray, height: int, width: int
) -> np.ndarray:
    filtered, counts = np.empty((len(values), 2)), np.empty(2)
    radius = _PATTERN_SIZE // 2
    for pixel in range(len(values)):
        row, column = divmod(pixel, width)
        x, y, z = normals[pixel, 0], normals[pixel, 1], normals[pixel, 2]
        plane = x * points[pixel, 0] + y * points[pixel, 1] + z * points[pixel, 2]
        counts[0] = counts[1] = 0.01
        filtered[pixel, 0] = filtered[pixel, 1] = 0.007  # The prior for an isolated pixel.
        for r in range(max(row - radius, 0), min(row + radius, height)):
            for c in range(max(column - radius, 0), min(column + radius, width)):
                other, channel = np.uint32(r * width + c), np.uint32((r + c) & 1)
                offset = x * points[other, 0] + y * points[other, 1] + z * points[other, 2] - plane
                cosine = x * normals[other, 0] + y * normals[other, 1] + z * normals[other, 2]
                if abs(offset) < 0.02 and cosine > 0.7:
                    filtered[pixel, channel] += values[other]
                    counts[channel] += 1
        filtered[pixel, 0] /= counts[0]
        filtered[pixel, 1] /= counts[1]
    return filtered


def shade_hits(
    scene: Scene, hits: RayHits, visibility: np.ndarray, lighting: np.ndarray, focal_px: float
) -> np.ndarray:
    """Returns (R, 3) linear radiance, given (R, 2) `visibility` and the (4, 3) `lighting`."""
    materials = np.array([(*m.dark_color, *m.light_color, *m[2:]) for m in scene.materials])
    geometry = scene.solids.centers, scene.solids.axes, scene.light_position
    atlas = build_texture_atlas()
    return _shade_hits(hits, *geometry, materials, atlas, visibility, lighting, focal_px)


@numba.njit(inline="always")
def _sample_texture(
    atlas: np.ndarray, index: int, u: float, v: float, footprint: float
) -> tuple[float, float, float]:
    """Returns bilinear RGB in 0..1. `u`, `v` and `footprint` are in texture periods."""
    level = 0
    while level < MIP_LEVEL_COUNT - 1 and footprint * (TEXTURE_SIZE >> level) > 1.3:
        level += 1
    size = TEXTURE_SIZE >> level
    x, y = (u + 0.5) * size - 0.5, (0.5 - v) * size - 0.5
    left, top = math.floor(x), math.floor(y)
    red = green = blue = 0.0
    for row in (top, top + 1):
        for column in (left, left + 1):
            weight = (1 - abs(x - column)) * (1 - abs(y - row)) / 255
            r, c = row & (size - 1), (column & (size - 1)) + 2 * (TEXTURE_SIZE - size)
            red += weight * atlas[index, r, c, 0]
            green += weight * atlas[index, r, c, 1]
            blue += weight * atlas[index, r, c, 2]
    return red, green, blue


@_compile
def _shade_hits(
    hits: RayHits,
    centers: np.ndarray,
    axes: np.ndarray,
    light: np.ndarray,
    materials: np.ndarray,
    atlas: np.ndarray,
    visibility: np.ndarray,
    lighting: np.ndarray,
    focal_px: float,
) -> np.ndarray:
    directions, distances, indices, points, normals = hits
    radiance, point, normal = np.empty((len(points), 3)), np.empty(3), np.empty(3)
    for ray, index in enumerate(indices):
        view_cosine = light_cosine = light_view = fill = squared_distance = 0.0
        for i in range(3):
            point[i] = normal[i] = 0
            for j in range(3):
                point[i] += axes[index, i, j] * (points[ray, j] - centers[index, j])
                normal[i] += axes[index, i, j] * normals[ray, j]
            to_light = light[i] - points[ray, i]
            squared_distance += to_light**2
            light_cosine += to_light * normals[ray, i]
            light_view -= to_light * directions[ray, i]
            view_cosine -= directions[ray, i] * normals[ray, i]
            fill += lighting[3, i] * normals[ray, i]

        # Box mapping: project along the dominant axis of the local normal.
        u, v = point[0], point[1]
        if abs(normal[1]) > max(abs(normal[0]), abs(normal[2])):
            v = point[2]
        elif abs(normal[0]) > abs(normal[2]):
            u = point[2]
        footprint = distances[ray] / focal_px / math.sqrt(max(view_cosine, 0.03))
        texture, period = int(materials[index, 6]), materials[index, 7]
        texel = _sample_texture(atlas, texture, u / period, v / period, footprint / period)
        variation = 0.88 + 0.22 * _sample_texture(atlas, 0, u / 3.7, v / 3.7, footprint / 3.7)[0]

        distance = math.sqrt(squared_distance)
        light_cosine = max(light_cosine / distance, 0.0)
        direct = visibility[ray, 0] * light_cosine / (1 + squared_distance / 14)
        reflection = max(2 * light_cosine * view_cosine - light_view / distance, 0.0)
        highlight = direct * materials[index, 8] * reflection**32
        ambient = (0.1 + 0.9 * visibility[ray, 1] ** 2) * (1 + 0.2 * normals[ray, 1])
        for i in range(3):
            albedo = materials[index, i] + texel[i] * (
                materials[index, i + 3] - materials[index, i]
            )
            indirect = ambient * (lighting[1, i] + lighting[2, i] * max(fill, 0.0))
            irradiance = direct * lighting[0, i] + indirect + materials[index, 9]
            radiance[ray, i] = variation * albedo * irradiance + highlight * lighting[0, i]
    return radiance


def simulate_sensor(radiance: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """Returns (H, W, 3) uint8 RGB after random exposure, blur, noise and JPEG compression."""
    exposure = generator.uniform(0.35, 1.1) / max(np.quantile(radiance[::4, ::4], 0.85), 1e-3)
    linear = (exposure * radiance).astype(np.float32)
    encoded = (linear / (1 + linear**3) ** (1 / 3)) ** (1 / generator.uniform(1.8, 2.4))
    sigma = 0.2 + 0.9 * generator.random() ** 2
    encoded = 255 * ndimage.gaussian_filter(encoded, (sigma, sigma, 0))
    encoded += (0.5 + 5 * generator.random() ** 2) * generator.standard_normal(encoded.shape, "f")
    image = encoded.clip(0, 255).round().astype(np.uint8)
    if generator.random() < 0.3:
        return image
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "JPEG", quality=int(generator.integers(45, 96)))
    return np.array(Image.open(buffer))
