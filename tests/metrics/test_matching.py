import numpy as np
import pytest
from scipy.ndimage import gaussian_filter
from scipy.optimize import linear_sum_assignment
from scipy.sparse import csr_array
from scipy.sparse.csgraph import maximum_bipartite_matching
from scipy.spatial.distance import cdist

from modot_jax.metrics.ods.matching import (
    Matcher,
    PixelIndex,
    compute_disk_half_widths,
    select_min_cost_pixels,
)

NO_EDGE_COST = 10**8


def sample_case(seed):
    """Returns a target, a radius and predictions. Each side has surplus pixels in some regions."""
    generator = np.random.default_rng(seed)
    shape = generator.integers(1, 36, 2)

    def sample_nonuniform_noise():
        density = np.exp(10 * gaussian_filter(generator.normal(size=shape), 3))
        return generator.random(shape) / density

    target, noise = sample_nonuniform_noise() < generator.uniform(0, 0.4), sample_nonuniform_noise()
    predictions = [noise < threshold for threshold in (0, 0.1, 0.15, 0.3, 0.25, 0.6)]
    radius = generator.choice([0, 1, 1.5, 2.3, 5, 60])
    return target, radius, [*predictions, sample_nonuniform_noise() < 0.2]


def solve_assignment(distances, radius):
    """Returns the pair count and the total cost of SciPy's optimal assignment."""
    costs = np.where(distances <= radius, np.rint(100 * distances), NO_EDGE_COST)
    pair_costs = costs[linear_sum_assignment(costs)]
    return np.count_nonzero(pair_costs < NO_EDGE_COST), pair_costs[pair_costs < NO_EDGE_COST].sum()


@pytest.mark.parametrize("seed", range(40))
def test_matching_cardinality_matches_scipy(seed):
    target, radius, predictions = sample_case(seed)
    matcher = Matcher(target, compute_disk_half_widths(radius))
    for mask in predictions:
        in_radius = cdist(np.argwhere(target), np.argwhere(mask)) <= radius
        target_match = matcher.match_pixels(PixelIndex.from_mask(mask)).target_match
        matched = np.flatnonzero(target_match >= 0)
        assert in_radius[matched, target_match[matched]].all()
        assert len(set(target_match[matched])) == matched.size
        assert matched.size == np.sum(maximum_bipartite_matching(csr_array(in_radius)) >= 0)


@pytest.mark.parametrize("seed", range(40))
def test_min_cost_pixels_match_scipy_after_warm_start(seed):
    target, radius, predictions = sample_case(seed)
    half_widths = compute_disk_half_widths(radius)
    warm_matcher = Matcher(target, half_widths)
    for mask in predictions:
        pixels = PixelIndex.from_mask(mask)
        distances = cdist(np.argwhere(target), np.argwhere(mask))
        selected, cold_selected = (
            select_min_cost_pixels(matcher, matcher.match_pixels(pixels), pixels, half_widths)
            for matcher in (warm_matcher, Matcher(target, half_widths))
        )
        pair_count, cost = solve_assignment(distances, radius)
        assert selected.sum() == pair_count
        assert solve_assignment(distances[:, selected], radius) == (pair_count, cost)
        assert np.array_equal(selected, cold_selected)
