import jax
import numpy as np
import pytest

from modot_jax.losses import ranking

KEY, IMAGE_SIZE = jax.random.key(0), 101
Y, X = np.mgrid[:IMAGE_SIZE, :IMAGE_SIZE] - IMAGE_SIZE // 2
sample_edge_pairs = jax.jit(lambda image: ranking.sample_edge_pairs(KEY, image, 3000, 10))
sample_boundary_pairs = jax.jit(
    lambda boundary: ranking.sample_boundary_pairs(KEY, boundary, 3000, 10)
)
sample_instance_pairs = jax.jit(lambda ids: ranking.sample_instance_pairs(KEY, ids, 30000))


def get_points(pairs):
    """Returns the (4, N) flat pixel indices of the points a, b, c and d."""
    first, second = (np.reshape(indices, (3, -1)) for indices in pairs[:2])
    np.testing.assert_array_equal(first[1:], second[:-1])
    return np.concatenate([first, second[-1:]])


@pytest.mark.parametrize("sampler", ["edge", "boundary"])
@pytest.mark.parametrize(("normal_y", "normal_x"), [(1, 1), (1, -1), (0, 1), (1, 0), (1, 2)])
def test_guided_pairs_follow_edge_normal(sampler, normal_y, normal_x):
    distance = normal_y * Y + normal_x * X
    is_near = distance >= 0
    if sampler == "edge":
        pairs = sample_edge_pairs(np.dstack([0 * is_near, 200 * is_near, 0 * is_near]).astype("u1"))
    else:
        pairs = sample_boundary_pairs(is_near & (distance < max(normal_y, abs(normal_x))))
    points = get_points(pairs)
    points = points[:, (np.maximum(abs(Y), abs(X)).ravel()[points] < 45).all(0)]
    a, b, c, d = is_near.ravel()[points]
    assert len(a) > 500 and pairs.is_valid.all()
    assert (b != c).mean() > 0.95 and (a == b).mean() > 0.95 and (c == d).mean() > 0.95
    span = np.stack([x.ravel()[points[3]] - x.ravel()[points[0]] for x in (Y, X)])
    cosines = abs([normal_y, normal_x] @ span) / np.hypot(*span) / np.hypot(normal_y, normal_x)
    assert np.median(cosines) > 0.94 and np.hypot(*span).max() < 22


def test_edge_pairs_ignore_weak_gradients():
    gray = 200 * (X > 0) + 15 * (Y // 4 % 2)
    b, c = X.ravel()[get_points(sample_edge_pairs(np.dstack([gray] * 3).astype("u1")))][1:3]
    assert ((b > 0) != (c > 0)).all()


def test_instance_pairs_cross_instance_contours():
    ids = np.zeros((IMAGE_SIZE, IMAGE_SIZE), np.int32)
    ids[:60, :100], ids[70:80, :100], ids[90, :19], ids[95:] = 70_000, 3, 5, -1
    a, b, c, d = ids.ravel()[get_points(sample_instance_pairs(ids))]
    assert (a == b).all() and (b != c).all() and (b != d).all()
    # The weights are 3,000 (capped from 6,000) and 1,000. The 19-pixel instance is excluded.
    assert set(a) == {3, 70_000} and (a == 3).mean() == pytest.approx(0.25, abs=0.02)
    assert (c[a == 3] == 70_000).mean() == pytest.approx(6000 / (IMAGE_SIZE**2 - 1000), abs=0.04)


def test_random_pairs_are_uniform_over_valid_pixels():
    valid = (Y > 20) & (X % 2 == 0)
    indices = np.concatenate(ranking.sample_random_pairs(KEY, valid, 50_000)[:2])
    counts = np.bincount(indices, minlength=valid.size).reshape(valid.shape)
    assert not counts[~valid].any()
    # The variance of a Poisson distribution equals its mean.
    assert counts[valid].var() == pytest.approx(counts[valid].mean(), rel=0.2)


def test_pairs_are_invalid_without_candidates():
    background = np.zeros((IMAGE_SIZE, IMAGE_SIZE), np.int32)
    assert not sample_boundary_pairs(background > 0).is_valid.any()
    assert (
        not sample_instance_pairs(background).is_valid.any()
        and not sample_instance_pairs(background + 1).is_valid.any()
    )
    constant_image_pairs = sample_edge_pairs(np.zeros((IMAGE_SIZE, IMAGE_SIZE, 3), "u1"))
    assert constant_image_pairs.is_valid.all() and len(np.unique(constant_image_pairs.first)) > 2000
