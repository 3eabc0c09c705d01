"""Single-core CPU time of the metrics, on a synthetic room and a blurred, noisy prediction."""

import functools
import statistics
import time
from collections.abc import Callable

import numpy as np
from scipy.ndimage import gaussian_filter

from benchmarks.runner import Result, Shape
from modot_jax.data.synthetic.render import render_room
from modot_jax.metrics.boundary import boundary_metrics
from modot_jax.metrics.depth import depth_metrics
from modot_jax.metrics.ods import count_matches
from modot_jax.metrics.sharpness import boundary_f1, floating_points


def measure_per_image(shape: Shape) -> Result:
    """Times the depth errors and the exact-pixel boundary metrics of one image, together."""
    predicted, target, boundary = _make_inputs(shape)
    mask = _make_boundary_probability(boundary) >= 0.7
    run_s = _measure_cpu_seconds(
        lambda: (depth_metrics(predicted, target), boundary_metrics(mask, boundary))
    )
    return {"run_s": run_s, "per_second": 1 / run_s}


def measure_sharpness(shape: Shape) -> Result:
    """Times `boundary_f1` and `floating_points` on one image."""
    predicted, target, _ = _make_inputs(shape)
    f1_s = _measure_cpu_seconds(lambda: boundary_f1(predicted, target))
    flying_s = _measure_cpu_seconds(lambda: floating_points(predicted, target))
    return {"run_s": f1_s + flying_s, "boundary_f1_s": f1_s, "floating_points_s": flying_s}


def measure_ods(shape: Shape, annotator_count: int = 1) -> Result:
    """Times one image at 99 thresholds, with suppression. Annotators' masks are shifted copies."""
    _, _, boundary = _make_inputs(shape)
    probability = _make_boundary_probability(boundary)
    targets = [np.roll(boundary, (i % 3, i // 2), (0, 1)) for i in range(annotator_count)]
    run_s = _measure_cpu_seconds(lambda: count_matches(probability, targets), repeat_count=3)
    return {"run_s": run_s, "per_second": 1 / run_s}


def measure_ods_worst_case(shape: Shape) -> Result:
    """Times all-ones and uniform-noise predictions, each at its slowest `variant`, `suppress`."""
    _, _, boundary = _make_inputs(shape)

    def measure_max_seconds(probability: np.ndarray) -> float:
        run_matching = functools.partial(count_matches, probability, [boundary])
        return max(
            _measure_cpu_seconds(
                functools.partial(run_matching, variant=variant, suppress=suppress), repeat_count=1
            )
            for variant in ("classic", "authors")
            for suppress in (False, True)
        )

    ones_s = measure_max_seconds(np.ones(shape))
    noise_s = measure_max_seconds(np.random.default_rng(0).random(shape))
    return {"run_s": max(ones_s, noise_s), "all_ones_s": ones_s, "noise_s": noise_s}


def _make_inputs(shape: Shape) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns predicted depth, target depth with 5% invalid pixels, and the target boundaries."""
    sample, generator = render_room("room", (0, 0), 72, 96), np.random.default_rng(0)
    assert sample.depth is not None and sample.boundary is not None
    # One large render has far fewer boundary pixels than a real scene, so tile a small one.
    depth, boundary = (
        np.pad(tile, [(0, shape[0]), (0, shape[1])], "reflect")[: shape[0], : shape[1]].copy()
        for tile in (sample.depth, sample.boundary)
    )
    predicted = gaussian_filter(depth, 2) * generator.normal(1.1, 0.01, shape)
    target = np.where(generator.random(shape) < 0.05, 0, depth)
    return predicted.astype(np.float32), target, boundary


def _make_boundary_probability(boundary: np.ndarray) -> np.ndarray:
    """Returns blurred, shifted edges of varying probability, plus weak false positives."""
    noise = np.random.default_rng(1).standard_normal((2, *boundary.shape), np.float32)
    edges = gaussian_filter(np.roll(boundary, (1, 2), (0, 1)).astype(np.float32), 1.5)
    logits = edges * (20 + 100 * gaussian_filter(noise[0], 6)) + 10 * gaussian_filter(noise[1], 3)
    return 1 / (1 + np.exp(4 - logits))


def _measure_cpu_seconds(function: Callable[[], object], repeat_count: int = 15) -> float:
    """Returns the median CPU time of `function`, after one warm-up call for compilation."""
    seconds = []
    for _ in range(1 + repeat_count):
        start_time = time.process_time()
        function()
        seconds.append(time.process_time() - start_time)
    return statistics.median(seconds[1:])
