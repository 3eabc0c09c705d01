import numpy as np
import pytest
from PIL import Image
from scipy.io import loadmat

from modot_jax.metrics.ods import best_counts, compute_precision_recall, count_matches, summarise


def summarize_images(*image_counts):
    return summarise(
        np.sum(image_counts, 0), sum(best_counts(np.array(counts)) for counts in image_counts)
    )


def count_bsds_matches(path, threshold_count):
    labels = loadmat(path.parents[1] / f"groundTruth/{path.stem}.mat")["groundTruth"][0]
    targets = [label["Boundaries"][0, 0] for label in labels]
    probability = np.asarray(Image.open(path), np.float32) / 255
    return count_matches(probability, targets, suppress=False, threshold_count=threshold_count)


def get_ods_ois_ap(scores):
    return [scores[name] for name in ("ods", "ois", "ap")]


def test_summary_interpolates_linear_curve():
    counts = np.array([[80, 100, 80, 400], [20, 100, 20, 25]])
    scores = summarize_images(counts)
    np.testing.assert_allclose(compute_precision_recall(counts), [[0.2, 0.8], [0.8, 0.2]])
    # ODS lies halfway between the thresholds, and 61 recalls have a mean precision of 0.5.
    expected = {"ods": 0.5, "ods_threshold": 0.5, "ois": 0.32, "ap": 0.305, "r50": 0.5}
    assert scores == pytest.approx(expected, abs=2e-3)


def test_ois_pools_counts_over_images():
    small, large = [[1, 1, 1, 1], [0, 1, 0, 0]], [[50, 99, 50, 990], [49, 99, 49, 99]]
    scores = summarize_images(small, large)
    assert scores["ois"] == pytest.approx(0.5)


def test_ties_select_lowest_threshold():
    assert best_counts(np.array([[0, 4, 0, 9], [2, 4, 2, 2], [2, 4, 1, 1]]))[3] == 2
    scores = summarize_images([[3, 7, 3, 9]] * 99)
    assert scores["ods_threshold"] == 0.01
    assert summarize_images([[5, 5, 5, 50], [5, 5, 5, 5], [0, 5, 0, 0]])["ap"] == pytest.approx(
        0.1 * 50.5 / 100
    )


@pytest.mark.parametrize("threshold_count", [1, 99])
def test_binary_prediction_has_zero_ap(threshold_count):
    assert get_ods_ois_ap(summarize_images([[9, 9, 9, 9]] * threshold_count)) == [1, 1, 0]


@pytest.mark.filterwarnings("error")
def test_zero_counts_give_zero_scores():
    scores = summarize_images([[0, 0, 0, 0]] * 3)
    assert scores == {"ods": 0, "ods_threshold": 0.25, "ois": 0, "ap": 0, "r50": 0}


def test_bsds_demo_matches_matlab(real_data):
    paths = sorted(real_data.glob("bsds_bench5/png/*.png"))
    assert len(paths) == 5
    scores = summarize_images(*(count_bsds_matches(path, 5) for path in paths))
    assert get_ods_ois_ap(scores) == pytest.approx([0.704628, 0.708698, 0.307627], abs=0.002)


def test_hed_counts_match_published_counts(real_data):
    actual, expected, paths = [], [], sorted(real_data.glob("bsds_test50/hed/*.png"))
    assert len(paths) == 50
    for path in paths:
        counts = count_bsds_matches(path, 99)
        published = np.loadtxt(path.parents[1] / f"hed-eval/{path.stem}_ev1.txt")[:, 1:].astype(int)
        assert np.array_equal(counts[:, [1, 3]], published[:, [1, 3]]), path.name
        actual.append(counts)
        expected.append(published)
    assert get_ods_ois_ap(summarize_images(*actual)) == pytest.approx(
        get_ods_ois_ap(summarize_images(*expected)), abs=0.001
    )
