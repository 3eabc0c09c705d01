"""Colormaps, previews and image grids. Every rendering is an (H, W, 3) uint8 RGB array."""

import functools
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from modot_jax.geometry import DepthKind, DepthUnit
from modot_jax.io.resize import resize_image

_PANEL_WIDTH_RANGE = (256, 800)
_CAPTION_HEIGHT = 24
_COLORBAR_HEIGHT = 12
_PADDING = 4
_UNLABELED_PROBABILITY = 0.25  # Renders as light gray.

Panel = tuple[str, np.ndarray]  # A caption and an (H, W, 3) uint8 image.


def compute_color_limits(depth: np.ndarray) -> tuple[float, float]:
    """Returns the 1st and 99th percentiles of the positive values of `depth`, or (0, 1)."""
    valid_depth = depth[depth > 0]
    if not valid_depth.size:
        return 0.0, 1.0
    near, far = np.percentile(valid_depth[:: valid_depth.size // 100_000 + 1], (1, 99))
    return float(near), float(max(far, near * 1.001))


def colorize_depth(depth: np.ndarray, near: float, far: float) -> np.ndarray:
    """Renders (H, W) depth from red at `near` to blue at `far`. Depth <= 0 is black."""
    indices = (np.clip((far - depth) / (far - near), 0, 1) * 255).astype(np.uint8)
    return _load_colormap()[indices] * (depth > 0)[..., None]


def colorize_boundary(probability: np.ndarray) -> np.ndarray:
    """Renders (H, W) probabilities from white at 0 to black at 1."""
    return np.repeat(((1 - probability.astype(np.float32)) * 255).astype(np.uint8)[..., None], 3, 2)


def render_preview(
    image: np.ndarray,
    depth: np.ndarray,
    boundary: np.ndarray | None,
    kind: DepthKind,
    unit: DepthUnit,
) -> np.ndarray:
    """Renders `image`, (H, W) `depth` above a colorbar, and `boundary` in one row."""
    panel_width = int(np.clip(depth.shape[1], *_PANEL_WIDTH_RANGE))
    panel_size = _compute_panel_size(depth.shape, panel_width)

    # Resizing precedes colorizing, which then processes fewer pixels.
    def resize_to_panel(values: np.ndarray) -> np.ndarray:
        return resize_image(values, panel_size, Image.Resampling.BOX)

    depth = resize_to_panel(depth)
    near, far = compute_color_limits(depth)
    depth_caption = "planar depth" if kind == "planar" else "distance along the ray"
    panels = [("image", resize_to_panel(image)), (depth_caption, colorize_depth(depth, near, far))]
    if boundary is not None:
        panels.append(("occlusion boundaries", colorize_boundary(resize_to_panel(boundary))))
    grid = make_image_grid([panels])
    footer = np.full((_COLORBAR_HEIGHT + _CAPTION_HEIGHT, grid.shape[1], 3), 255, np.uint8)
    left = panel_width + 2 * _PADDING
    footer[:, left : left + panel_width] = _render_colorbar(near, far, unit, panel_width)
    return np.concatenate([grid, footer])


def make_comparison_panels(
    image: np.ndarray,
    depth: np.ndarray,
    boundary: np.ndarray | None,
    predicted_depth: np.ndarray | None,
    predicted_boundary: np.ndarray | None,
) -> list[Panel]:
    """Returns a grid row: `image`, then each (H, W) target and its prediction on one scale."""
    limits = compute_color_limits(depth)
    panels = [("image", image)]
    if predicted_depth is not None:
        panels.append(("target depth", colorize_depth(depth, *limits)))
        panels.append(("predicted depth", colorize_depth(predicted_depth, *limits)))
    if predicted_boundary is not None:
        panels.append(("target boundaries", _colorize_target_boundary(depth.shape, boundary, None)))
        panels.append(("predicted boundaries", colorize_boundary(predicted_boundary)))
    return panels


def make_depth_error_panels(target: np.ndarray, predicted: np.ndarray) -> list[Panel]:
    """Returns panels of two (H, W) depth maps and their log ratio, clipped at a factor of 2."""
    limits = compute_color_limits(target)
    ratio = np.where(target > 0, predicted / np.maximum(target, 1e-9), 1)
    error = np.log2(ratio).clip(-1, 1)[..., None]
    colors = 255 - np.abs(error) * np.where(error < 0, (0, 255, 255), (255, 160, 0))
    return [
        ("target depth", colorize_depth(target, *limits)),
        ("predicted depth", colorize_depth(predicted, *limits)),
        ("error: red near, blue far, to 2x", colors.astype(np.uint8) * (target > 0)[..., None]),
    ]


def make_boundary_error_panels(
    target: np.ndarray, valid_mask: np.ndarray | None, probability: np.ndarray
) -> list[Panel]:
    """Returns panels of an (H, W) bool `target`, its prediction, and their errors.

    False positives are red and false negatives blue. Pixels outside `valid_mask` are unlabeled.
    """
    false_negative = target * (1 - probability)
    false_positive = ~target * probability * (True if valid_mask is None else valid_mask)
    colors = np.dstack(
        [1 - false_negative, 1 - false_positive - 0.6 * false_negative, 1 - false_positive]
    )
    return [
        ("target boundaries", _colorize_target_boundary(target.shape, target, valid_mask)),
        ("predicted boundaries", colorize_boundary(probability)),
        ("error: red extra, blue missed", (255 * colors).astype(np.uint8)),
    ]


def make_label_panels(
    image: np.ndarray, depth: np.ndarray, boundary: np.ndarray | None, valid_mask: np.ndarray | None
) -> list[Panel]:
    """Returns a grid row: `image` and its (H, W) labels, in gray outside `valid_mask`."""
    boundary_image = _colorize_target_boundary(depth.shape, boundary, valid_mask)
    return [
        ("image", image),
        ("depth", colorize_depth(depth, *compute_color_limits(depth))),
        ("boundaries (gray: unlabeled)", boundary_image),
    ]


def _colorize_target_boundary(
    shape: tuple[int, ...], boundary: np.ndarray | None, valid_mask: np.ndarray | None
) -> np.ndarray:
    if boundary is None:
        boundary = np.full(shape, _UNLABELED_PROBABILITY)
    elif valid_mask is not None:
        boundary = np.where(valid_mask, boundary, _UNLABELED_PROBABILITY)
    return colorize_boundary(boundary)


def make_image_grid(rows: Sequence[Sequence[Panel]], panel_width: int | None = None) -> np.ndarray:
    """Arranges `rows` of equally many panels under the captions of the first row.

    `panel_width` defaults to the first panel's width, clipped to 256..800 pixels.
    """
    panel_width = panel_width or int(np.clip(rows[0][0][1].shape[1], *_PANEL_WIDTH_RANGE))
    column_stride = panel_width + _PADDING
    header = Image.new("RGB", (len(rows[0]) * column_stride + _PADDING, _CAPTION_HEIGHT), "white")
    for index, (caption, _) in enumerate(rows[0]):
        _draw_text(header, index * column_stride + _PADDING, _CAPTION_HEIGHT // 2, caption, "lm")
    row_images = [
        np.concatenate([_render_panel(image, panel_width) for _, image in row], 1) for row in rows
    ]
    body = np.pad(np.concatenate(row_images), ((0, 0), (_PADDING, 0), (0, 0)), constant_values=255)
    return np.concatenate([np.asarray(header), body])


def _compute_panel_size(image_shape: tuple[int, ...], panel_width: int) -> tuple[int, int]:
    height, width = image_shape[:2]
    return int(np.clip(height * panel_width / width, 1, 4 * panel_width)), panel_width


def _render_panel(image: np.ndarray, width: int) -> np.ndarray:
    resampling = Image.Resampling.NEAREST if width >= image.shape[1] else Image.Resampling.BOX
    image = resize_image(image, _compute_panel_size(image.shape, width), resampling)
    return np.pad(image, ((0, _PADDING), (0, _PADDING), (0, 0)), constant_values=255)


def _render_colorbar(near: float, far: float, unit: str, width: int) -> np.ndarray:
    bar = colorize_depth(np.tile(np.linspace(near, far, width), (_COLORBAR_HEIGHT, 1)), near, far)
    caption = Image.new("RGB", (width, _CAPTION_HEIGHT), "white")
    y = _CAPTION_HEIGHT // 2
    _draw_text(caption, 0, y, f"{near:.3g}", "lm")
    _draw_text(caption, width // 2, y, "relative (affine)" if unit == "affine" else unit, "mm")
    _draw_text(caption, width - 1, y, f"{far:.3g}", "rm")
    return np.concatenate([bar, np.asarray(caption)])


def _draw_text(canvas: Image.Image, x: int, y: int, text: str, anchor: str) -> None:
    ImageDraw.Draw(canvas).text((x, y), text, "black", ImageFont.load_default(15), anchor)


@functools.cache
def _load_colormap() -> np.ndarray:
    import matplotlib  # Slow to import, and needed only for this lookup table.

    return matplotlib.colormaps["turbo"](np.arange(256), bytes=True)[:, :3]
