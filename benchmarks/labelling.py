"""Single-core CPU time of the labeler, and its accuracy on synthetic rooms.

`python -m benchmarks.labelling` prints the F-score table of docs/labeling.md.
"""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import ndimage

from benchmarks.runner import Result, Shape
from modot_jax.data.dataset import Sample
from modot_jax.data.synthetic.render import render_room
from modot_jax.geometry import Camera
from modot_jax.labeling import compute_noise_score, label_occlusions
from modot_jax.metrics.boundary import compute_f_score

_HELD_OUT_SEED = 2  # The labeler's constants were tuned on seed 1.
_REPEAT_COUNT = 5
_ROOM_COUNTS = {(48, 64): 100, (96, 128): 50, (240, 320): 20, (480, 640): 10, (768, 1024): 10}


def quantize_to_8_bits(depth: np.ndarray) -> np.ndarray:
    """Returns `depth / depth.max()`, rounded to the centers of bins of width 1 / 255."""
    return (np.floor(255 * depth / depth.max()) + 0.5) / 255


def round_to_float16(values: Any) -> np.ndarray:
    """Returns float32 values with float16 precision."""
    return values.astype(np.float16).astype(np.float32)


# Each input variant maps a sample to keyword arguments of `label_occlusions`.
_INPUT_VARIANTS: dict[str, Callable[[Sample], dict[str, Any]]] = {
    "normals": lambda room: {"depth": room.depth, "normals": room.normals},
    "depth": lambda room: {"depth": room.depth},
    "float16 normals": lambda room: {
        "depth": round_to_float16(room.depth),
        "normals": round_to_float16(room.normals),
    },
    "float16": lambda room: {"depth": round_to_float16(room.depth)},
    "8 bits": lambda room: {"depth": quantize_to_8_bits(room.depth), "is_metric": False},
    "blurred": lambda room: {"depth": ndimage.gaussian_filter(room.depth, 1.5)},
    "instances": lambda room: _INPUT_VARIANTS["normals"](room) | {"instances": room.instances},
}


def measure_label(shape: Shape, variant: str) -> Result:
    """Returns the CPU seconds to label one sample of an input `variant`, and to score its noise."""
    arguments = _make_arguments(render_room("room", (_HELD_OUT_SEED, 0), *shape), variant)
    start_time = time.process_time()
    for _ in range(_REPEAT_COUNT):
        boundary = label_occlusions(**arguments).boundary
    run_s = (time.process_time() - start_time) / _REPEAT_COUNT
    start_time = time.process_time()
    for _ in range(_REPEAT_COUNT):
        compute_noise_score(boundary)
    noise_s = (time.process_time() - start_time) / _REPEAT_COUNT
    return {"run_s": run_s, "per_second": 1 / run_s, "noise_s": noise_s}


def measure_accuracy(shape: Shape, room_count: int) -> dict[str, float]:
    """Returns each input variant's F-score at a 1-pixel tolerance, pooled over all rooms."""
    counts = {variant: np.zeros(4) for variant in _INPUT_VARIANTS}
    for index in range(room_count):
        room = render_room("room", (_HELD_OUT_SEED, index), *shape)
        for variant, total in counts.items():
            boundary = label_occlusions(**_make_arguments(room, variant)).boundary
            total += _count_window_matches(boundary, np.asarray(room.boundary, bool))
    return {variant: _reduce_to_f_score(total) for variant, total in counts.items()}


def score_labels(boundary: np.ndarray, target: np.ndarray) -> float:
    """Returns the F-score of two (H, W) bool masks at a 1-pixel tolerance."""
    return _reduce_to_f_score(_count_window_matches(boundary, target))


def _count_window_matches(boundary: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Counts the matched and all pixels of `boundary`, then of `target`, with 3x3 windows."""
    near_target, near_boundary = (ndimage.maximum_filter(mask, 3) for mask in (target, boundary))
    masks = boundary & near_target, boundary, target & near_boundary, target
    return np.array([mask.sum() for mask in masks])


def _reduce_to_f_score(counts: np.ndarray) -> float:
    precision, recall = counts[::2] / counts[1::2]
    return float(compute_f_score(precision, recall))


def _make_arguments(room: Sample, variant: str) -> dict[str, Any]:
    assert isinstance(room.camera, Camera)
    return {"kind": "planar", "camera": room.camera} | _INPUT_VARIANTS[variant](room)


if __name__ == "__main__":
    for size, count in _ROOM_COUNTS.items():
        scores = measure_accuracy(size, count).items()
        print(size, ", ".join(f"{variant} {score:.3f}" for variant, score in scores))
