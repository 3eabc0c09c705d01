"""Training only the decoder, and the cache of the encoder's feature maps."""

import numpy as np
import pytest

from modot_jax.data.dataset import Batch
from modot_jax.models.config import ARCHITECTURES
from modot_jax.models.modot import MoDOT, is_encoder_path
from modot_jax.models.variables import flatten_variables, unflatten_variables
from modot_jax.training import feature_cache
from modot_jax.weights.model_io import read_model, write_model
from tests.factories import create_random_model, render_test_room, run_cli, write_folder_dataset
from tests.training.processes import build_train_arguments, read_logged_scalars

IMAGES = np.stack([render_test_room(index).image for index in range(3)])


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(feature_cache, "get_cache_directory", lambda: tmp_path)
    return tmp_path / "features"


def select_encoder(model):
    return {
        k: v for k, v in flatten_variables(model.weights["stage1"]).items() if is_encoder_path(k)
    }


def read_features(images, max_bytes=1 << 20, factor=1):
    """Returns a new cache's maps, and its number of encoder calls. The encoder is a stub."""
    encoder = {path: factor * x for path, x in select_encoder(create_random_model()).items()}
    cache = feature_cache.FeatureCache(
        MoDOT(ARCHITECTURES["nano"]), unflatten_variables(encoder), max_bytes
    )
    calls = []

    def encode_images(_, images):
        calls.append(images)
        return [factor * images, images[:, ::2, ::2]]

    cache._encode = encode_images
    return cache.add_feature_maps(Batch(images, None, None, None, None)).feature_maps, len(calls)


def test_cache_is_keyed_by_image_and_encoder():
    assert read_features(IMAGES[:2])[1] == 2
    maps, call_count = read_features(IMAGES)
    assert call_count == 1
    np.testing.assert_array_equal(maps[1], IMAGES[:, ::2, ::2])
    assert read_features(IMAGES[:, :, ::-1])[1] == read_features(IMAGES, factor=2)[1] == 3


def test_cache_stays_within_limit_and_evicts_earlier_runs(cache_directory):
    max_bytes = 30_000  # Two entries.
    for factor in (1, 2):
        assert read_features(IMAGES, max_bytes, factor)[1] == 3
        assert sum(path.stat().st_size for path in cache_directory.iterdir()) <= max_bytes
        assert read_features(IMAGES, max_bytes, factor)[1] == 1


def test_truncated_entry_is_recomputed(cache_directory):
    read_features(IMAGES[:1])
    (path,) = cache_directory.iterdir()
    path.write_bytes(path.read_bytes()[:-10])
    maps, call_count = read_features(IMAGES[:1])
    assert call_count == 1 and np.array_equal(maps[0], IMAGES[:1])


@pytest.mark.integration
def test_frozen_encoder_is_unchanged_and_cache_preserves_loss(tmp_path, cache_directory):
    source = create_random_model(refiner=False)
    write_model(source, tmp_path / "source")
    overrides = {
        "data.root": write_folder_dataset(tmp_path / "data"), "data.colour_jitter": False,
        "init_from": tmp_path / "source", "stage1.freeze_encoder": True, "stage1.crop": None,
        "stage2.steps": 0, "precision": "float32", "log_every": 1, "evaluation.ods": False,
    }  # fmt: skip
    for name, limit, steps in [("uncached", 0, 4), ("cached", 1, 2), ("cached", 1, 4)]:
        settings = overrides | {"stage1.feature_cache_gb": limit, "stage1.steps": steps}
        assert run_cli(*build_train_arguments(tmp_path / name, settings)) == 0
        assert cache_directory.exists() == bool(limit)
    cached, uncached = (
        read_logged_scalars(tmp_path / x, "loss/total") for x in ("cached", "uncached")
    )
    assert cached == pytest.approx(uncached, rel=1e-2) and len(cached) == 4

    trained = read_model(tmp_path / "cached/model")
    np.testing.assert_equal(select_encoder(trained), select_encoder(source))
    old, new = (x.weights["stage1"]["params"]["depth_head"]["kernel"] for x in (source, trained))
    assert not np.array_equal(old, new)
