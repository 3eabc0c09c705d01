"""A mipmapped texture atlas, and random materials that refer to it."""

import colorsys
import functools
from importlib import resources
from typing import NamedTuple

import numpy as np
from PIL import Image

TEXTURE_SIZE = 256
MIP_LEVEL_COUNT = 9
# Files in scikit-image's wheel. Its motorcycle pair is test data and must not be added.
_IMAGE_FILES = (
    "astronaut.png",  # Public domain (NASA).
    "chelsea.png",  # CC0.
    "coffee.png",  # CC0.
    "camera.png",  # CC0.
    "rocket.jpg",  # Public domain (SpaceX).
    "hubble_deep_field.jpg",  # Public domain (NASA).
    "text.png",  # Public domain.
)
_SURFACE_FILES = ("brick.png", "grass.png", "gravel.png")  # All CC0.
_KINDS = ("noise", "spots", "stripes", "tiles", "planks", "graphic", "surface", "image")
_VARIANT_COUNT = 14  # The number of textures per kind.


class Material(NamedTuple):
    """Surface parameters. The texture interpolates between two linear RGB colors per channel."""

    dark_color: tuple[float, ...]
    light_color: tuple[float, ...]
    texture_index: int = 0
    texture_period: float = 1.0  # Meters.
    specular: float = 0.0
    emission: float = 0.0


def sample_material(generator: np.random.Generator, *kinds: str) -> Material:
    """Returns a material of one of `kinds`: a texture kind, "plain", "wood", "leaf" or "wall"."""
    kind = kinds[generator.integers(len(kinds))]
    hue, saturation, value, contrast, period, gloss, variant = generator.random(7).tolist()
    saturation, value, period = 0.85 * saturation**2.5, 0.15 + 0.8 * value, 0.25 * 6**period
    if kind in ("wood", "planks") or (kind != "leaf" and generator.random() < 0.5):
        hue = 0.04 + 0.09 * hue
    if kind in ("wood", "planks"):
        saturation, value = 0.25 + 0.5 * saturation, 0.25 + 0.6 * value
    elif kind == "leaf":
        hue, saturation, value = 0.17 + 0.2 * hue, 0.45 + 0.4 * saturation, 0.25 + 0.4 * value
    elif kind == "wall":
        saturation, value, contrast = 0.4 * saturation, 0.65 + 0.3 * value, 0.3 * contrast
    if kind in ("tiles", "planks"):
        period, value = 0.9 + period, max(value, 0.45)
    light = tuple(c**2.2 for c in colorsys.hsv_to_rgb(hue, saturation, value))
    is_plain = kind in ("plain", "wall")
    dark = tuple(c * (1 - 0.25 * contrast if is_plain else 0.55 * contrast**2) for c in light)
    if kind in ("image", "graphic"):
        dark, light = (0.02,) * 3, tuple(0.55 + 0.35 * c for c in light)
    elif kind in ("spots", "stripes", "tiles") and generator.random() < 0.4:
        dark = sample_material(generator, "plain").light_color
    kind = "planks" if kind == "wood" else kind if kind in _KINDS else "noise"
    index = _KINDS.index(kind) * _VARIANT_COUNT + int(variant * _VARIANT_COUNT)
    return Material(dark, light, index, period, 0.8 * gloss**3)


@functools.cache
def build_texture_atlas() -> np.ndarray:
    """Returns (T, 256, 512, 3) uint8 linear textures, identical in every process.

    The mip level of size S occupies the first S rows, from column 512 - 2 * S. Texture 0 is noise.
    """
    generator = np.random.default_rng(0)
    atlas = np.zeros((len(_KINDS) * _VARIANT_COUNT, TEXTURE_SIZE, 2 * TEXTURE_SIZE, 3), np.uint8)
    for index, levels in enumerate(atlas):
        kind, variant = divmod(index, _VARIANT_COUNT)
        texture = _generate_texture(generator, _KINDS[kind], variant)
        image = Image.fromarray((255 * texture.clip(0, 1)).astype(np.uint8)).convert("RGB")
        for level in range(MIP_LEVEL_COUNT):
            size = TEXTURE_SIZE >> level
            column = 2 * (TEXTURE_SIZE - size)
            levels[:size, column : column + size] = np.asarray(image.reduce(1 << level))
    return atlas


def _generate_noise(
    generator: np.random.Generator, exponent: float, stretch: float = 1
) -> np.ndarray:
    """Returns tileable unit-variance noise with amplitude spectrum frequency ** -exponent."""
    frequencies = np.fft.fftfreq(TEXTURE_SIZE, 1 / TEXTURE_SIZE)
    radii = np.hypot(frequencies[:, None], stretch * frequencies[: TEXTURE_SIZE // 2 + 1])
    spectrum = np.exp(2j * np.pi * generator.random(radii.shape)) / np.maximum(radii, 3) ** exponent
    noise = np.fft.irfft2(spectrum)
    return (noise - noise.mean()) / noise.std()


def _read_image_crop(generator: np.random.Generator, filename: str) -> np.ndarray:
    with (resources.files("skimage") / "data" / filename).open("rb") as file:
        image = Image.open(file).convert("RGB")
    size = min(image.size) * generator.uniform(0.5, 1)
    left, top = generator.uniform(0, np.subtract(image.size, size))
    crop = image.resize((TEXTURE_SIZE,) * 2, box=(left, top, left + size, top + size))
    return (np.asarray(crop, np.float32) / 255) ** 2


def _generate_texture(generator: np.random.Generator, kind: str, variant: int) -> np.ndarray:
    """Returns a (256, 256) or (256, 256, 3) texture with values in about 0..1."""
    v, u = np.indices((TEXTURE_SIZE, TEXTURE_SIZE)) / TEXTURE_SIZE
    match kind:
        case "noise":
            return 0.55 + 0.2 * _generate_noise(generator, 1.4 - 0.06 * variant)
        case "spots":
            noise = _generate_noise(generator, generator.uniform(1.7, 3.5), 1 + 2 * (variant % 2))
            return 0.5 + 4 * (np.sin(3 * noise) if variant % 3 == 0 else noise + 0.4)
        case "stripes":
            phases = (u, v, u + v, v + np.abs(4 * u % 1 - 0.5) / 4)[variant % 4]
            count, duty = generator.integers(2, 9), generator.uniform(0.15, 0.7)
            stripes = 1.0 * (phases * count % 1 > duty)
            return (stripes + stripes.T) / 2 if variant % 3 == 0 else stripes
        case "tiles" | "planks":
            columns = 2 * generator.integers(1, 5) if kind == "tiles" else 1
            rows = columns * (1 + variant % 3) if kind == "tiles" else generator.integers(4, 14)
            row = (v * rows).astype(int)
            shifts = generator.random(rows)[row] if kind == "planks" else row / 2 * (rows > columns)
            x = (u * columns + shifts) % columns
            values = generator.uniform(generator.uniform(0.3, 0.9), 1, (rows, columns))
            values = values[row, x.astype(int)]
            if kind == "tiles" and variant % 6 == 0:
                values = (row + x.astype(int)) % 2
            joint = generator.uniform(0.002, 0.014) * (kind == "tiles" or variant % 2)
            values = values + 0.08 * _generate_noise(generator, 1, 10 if kind == "planks" else 1)
            return values * ((x % 1 >= joint * columns) & (v * rows % 1 >= joint * rows))
        case "graphic":
            texture = np.ones((TEXTURE_SIZE, TEXTURE_SIZE, 3))
            for x, y, width, height in generator.uniform(0, (1, 1, 0.3, 0.3), (18, 4)) + 0.01:
                dx, dy = np.abs(u - x) / width, np.abs(v - y) / height
                mask = (dx**2 + dy**2 if generator.random() < 0.4 else np.maximum(dx, dy)) < 1
                texture[mask] = generator.random() * generator.uniform(0.15, 1, 3)
            return texture
        case "surface":
            texture = _read_image_crop(generator, _SURFACE_FILES[variant % len(_SURFACE_FILES)])
            return 0.5 + 0.28 * (texture - texture.mean()) / texture.std()
    return _read_image_crop(generator, _IMAGE_FILES[variant % len(_IMAGE_FILES)])
