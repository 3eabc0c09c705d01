from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from modot_jax.errors import InputError
from modot_jax.metrics.boundary import boundary_metrics
from modot_jax.metrics.ods import count_matches
from modot_jax.metrics.ods.benchmark import make_thresholds

SHAPE = (120, 160)  # The diagonal is 200 pixels, so the default radius is 1.5.
EMPTY = np.zeros(SHAPE, bool)


def draw_lines(*columns):
    """Returns a mask with a 100-pixel vertical line in each of `columns`."""
    mask = EMPTY.copy()
    mask[10:110, list(columns)] = True
    return mask


def count_matches_at_half_threshold(probability, *targets, **options):
    """Returns the four counts at threshold 0.5, without suppression."""
    (counts,) = count_matches(probability, targets, suppress=False, threshold_count=1, **options)
    return counts.tolist()


def test_shifted_line_matches_within_max_distance():
    assert boundary_metrics(draw_lines(51), draw_lines(50))["f_score"] == 0
    assert count_matches_at_half_threshold(draw_lines(51), draw_lines(50), max_distance=0) == [
        0,
        100,
        0,
        100,
    ]
    assert count_matches_at_half_threshold(draw_lines(51), draw_lines(50)) == [100, 100, 100, 100]
    assert count_matches_at_half_threshold(draw_lines(52), draw_lines(50)) == [0, 100, 0, 100]
    assert count_matches_at_half_threshold(draw_lines(52), draw_lines(50), max_distance=0.01) == [
        100,
        100,
        100,
        100,
    ]


def test_matching_is_one_to_one():
    assert count_matches_at_half_threshold(draw_lines(49, 51), draw_lines(50)) == [
        100,
        100,
        100,
        200,
    ]
    assert count_matches_at_half_threshold(draw_lines(50), draw_lines(49, 51)) == [
        100,
        200,
        100,
        100,
    ]


def test_annotators_match_nearest_pixels():
    predicted = draw_lines(50, 55)
    for second_column, matched_count in ((52, 100), (53, 200)):
        targets = draw_lines(51), draw_lines(second_column)
        counts = count_matches_at_half_threshold(predicted, *targets, max_distance=0.05)
        assert counts == [200, 200, matched_count, 200]


def test_masks_accept_any_nonzero_value():
    for value in (np.uint8(1), np.uint8(255), np.float32(1)):
        target = value * draw_lines(50, 90)
        assert count_matches_at_half_threshold(draw_lines(51), target) == [100, 200, 100, 100]
        scores = boundary_metrics(np.uint8(2) * draw_lines(50), target)
        assert scores == {"precision": 1, "recall": 0.5, "f_score": 2 / 3}


def test_empty_masks_have_no_matches():
    assert count_matches_at_half_threshold(draw_lines(50), EMPTY) == [0, 0, 0, 100]
    assert count_matches_at_half_threshold(draw_lines(50), EMPTY, EMPTY) == [0, 0, 0, 100]
    assert count_matches_at_half_threshold(EMPTY, draw_lines(50)) == [0, 100, 0, 0]
    assert not count_matches(EMPTY, [EMPTY]).any()
    assert boundary_metrics(EMPTY, EMPTY) == {"precision": 0, "recall": 0, "f_score": 0}


def test_known_mask_applies_after_thinning():
    known = ~draw_lines(90)
    known[:60] = False
    assert count_matches_at_half_threshold(draw_lines(50, 90), draw_lines(51, 90), known=known) == [
        50,
        50,
        50,
        50,
    ]
    assert count_matches_at_half_threshold(
        draw_lines(49, 50, 51), EMPTY, known=~draw_lines(50)
    ) == [0, 0, 0, 0]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_threshold_includes_equal_8_bit_values(dtype):
    probability = np.zeros((32, 32), dtype)
    probability[::2, ::2] = np.arange(256, dtype=dtype).reshape(16, 16) / 255
    expected = [sum(100 * k >= 255 * percent for k in range(256)) for percent in range(1, 100)]
    assert count_matches(probability, [probability > 0], suppress=False)[:, 3].tolist() == expected


def test_classic_suppression_halves_thin_line():
    counts = count_matches(draw_lines(50), [draw_lines(50)])[:, 0]
    assert counts[49] == 98 and not counts[50:].any()


def test_authors_variant_skips_smoothing_and_thinning():
    counts = count_matches(0.8 * draw_lines(49, 50, 51), [draw_lines(50)], variant="authors")
    is_evaluated = (make_thresholds(99) > 0.505) & (make_thresholds(99) < 0.805)
    assert (counts[is_evaluated] == [100, 100, 100, 300]).all()
    assert (counts[~is_evaluated] == [0, 100, 0, 0]).all()


def test_counts_ignore_threshold_count_threads_and_layout(generator):
    probability = gaussian_filter(generator.random(SHAPE, np.float32), 0.7)
    targets = generator.random((3, *SHAPE)) < 0.1
    expected = count_matches(probability, targets, suppress=False, threshold_count=19)
    assert expected[9].tolist() == count_matches_at_half_threshold(probability, *targets)
    probability = np.asfortranarray(probability)
    probability.flags.writeable = False
    with ThreadPoolExecutor(2) as pool:
        options = {"suppress": False, "threshold_count": 19}
        futures = [pool.submit(count_matches, probability, targets, **options) for _ in range(4)]
    assert all(np.array_equal(future.result(), expected) for future in futures)


@pytest.mark.parametrize("variant", ["classic", "authors"])
@pytest.mark.parametrize("suppress", [False, True])
def test_dense_prediction_has_consistent_counts(variant, suppress, generator):
    for probability in (np.ones(SHAPE), generator.random(SHAPE)):
        counts = count_matches(
            probability, [draw_lines(50), ~EMPTY], variant=variant, suppress=suppress
        )
        matched_target, target, matched_predicted, predicted = counts.T
        assert predicted.any() and (matched_predicted == predicted).all()
        assert (predicted <= matched_target).all() and (matched_target <= target).all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"probability": 255.0 * draw_lines(50)}, r"in \[0, 1\], but has range \[0, 255\]"),
        ({"probability": draw_lines(50) - 0.5}, r"has range \[-0.5, 0.5\]"),
        ({"probability": np.where(draw_lines(50), np.inf, 0)}, r"has range \[0, inf\]"),
        ({"probability": np.where(draw_lines(50), np.nan, 0)}, "probability contains 100 NaN"),
        ({"probability": np.zeros((*SHAPE, 3))}, r"shape \(120, 160, 3\).*\(height, width\)"),
        ({"probability": np.zeros((0, 4))}, r"shape \(0, 4\).*non-empty"),
        ({"probability": EMPTY.T}, r"\(160, 120\), but targets\[0\] has shape \(120, 160\)"),
        ({"probability": EMPTY[:1], "targets": [EMPTY[:1]]}, "at least 2x2"),
        ({"targets": []}, "targets is empty"),
        ({"targets": [np.full(SHAPE, np.nan)]}, r"targets\[0\] contains 19200 NaN"),
        ({"known": EMPTY[1:]}, r"known has shape \(119, 160\)"),
        ({"variant": "matlab"}, "variant='matlab'. Use classic or authors"),
        ({"max_distance": 4}, "max_distance=4 is outside"),
        ({"threshold_count": 0}, "threshold_count must be at least 1, not 0"),
    ],
)
def test_count_matches_rejects_invalid_input(arguments, message):
    with pytest.raises(InputError, match=message):
        count_matches(**{"probability": EMPTY, "targets": [EMPTY]} | arguments)
