"""Occlusion-boundary labels from depth. docs/labeling.md describes the method."""

from modot_jax.labeling.noise import MAX_NOISE_SCORE, compute_noise_score
from modot_jax.labeling.occlusions import (
    Labels,
    label_contours,
    label_depth_edges,
    label_occlusions,
)

__all__ = [
    "MAX_NOISE_SCORE",
    "Labels",
    "compute_noise_score",
    "label_contours",
    "label_depth_edges",
    "label_occlusions",
]
