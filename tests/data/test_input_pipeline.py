"""Tests cropping, batching and sharding in the training input pipeline."""

import dataclasses

import numpy as np
import pytest

from modot_jax.config.schema import DataConfig, RoomsConfig
from modot_jax.data.dataset import Sample
from modot_jax.data.input_pipeline import TrainingTransform, iterate_training_batches
from modot_jax.data.splits import (
    open_for_training,
    open_split,
)
from modot_jax.geometry import Camera, DepthFormat
from tests.data.helpers import write_hr_wsi
from tests.factories import (
    IMAGE_SIZE,
    METRIC_DEPTH,
    render_test_room,
)


def test_crop_and_flip_keep_labels_aligned(generator):
    index = np.arange(1, 49, dtype=np.uint8).reshape(6, 8)
    sample = Sample("a", np.dstack([index] * 3), index.astype(np.float32), index % 3 == 0)
    corners = set()
    for _ in range(400):
        example = TrainingTransform((4, 5), "planar", METRIC_DEPTH)(sample, generator)
        np.testing.assert_array_equal(example.depth, example.image[..., 0])
        np.testing.assert_array_equal(example.boundary, example.image[..., 0] % 3 == 0)
        corners.add((example.depth[0, 0], example.depth[0, -1]))
    assert len(corners) == 3 * 4 * 2


def test_padding_is_unlabeled(generator):
    example = TrainingTransform((40, 40), "planar", METRIC_DEPTH)(render_test_room(), generator)
    assert example.boundary_valid_mask[:32].all()
    assert not example.boundary_valid_mask[32:].any()
    assert not example.depth[32:].any()


def test_depth_is_converted_to_model_format(generator):
    depth = np.full((3, 3), 6.1, np.float32)
    sample = Sample("a", np.zeros((3, 3, 3), np.uint8), depth, camera=Camera(1, 1, 1, 1))
    example = TrainingTransform((3, 3), "planar", DepthFormat(3.05, "ray", 0.06, 100))(
        sample, generator
    )
    np.testing.assert_allclose(
        example.depth, 2 * np.sqrt([[3, 2, 3], [2, 1, 2], [3, 2, 3]]), rtol=1e-6
    )


@pytest.mark.integration
def test_batches_are_independent_of_start_step_and_workers():
    dataset = open_split(DataConfig(layout="rooms", rooms=RoomsConfig(5, 1, (16, 24))), "train")
    transform = TrainingTransform((8, 8), "planar", METRIC_DEPTH)

    def load_batches(steps, workers, seed=0):
        return list(iterate_training_batches(dataset, transform, 2, seed, steps, workers))

    expected = load_batches(range(7), workers=0)
    np.testing.assert_equal(load_batches(range(3, 7), workers=2), expected[3:])
    assert not np.array_equal(load_batches(range(1), 0, seed=1)[0].image, expected[0].image)
    assert len({batch.image.tobytes() for batch in expected}) == 7


def test_epoch_contains_every_sample(generator):
    dataset = open_split(
        DataConfig(layout="rooms", rooms=RoomsConfig(6, image_size=(8, 8))), "train"
    )
    transform = dataclasses.replace(
        TrainingTransform((8, 8), "planar", METRIC_DEPTH), random_flip=False
    )
    images = [
        image
        for batch in iterate_training_batches(dataset, transform, 2, 0, range(3), 0)
        for image in batch.image
    ]
    assert {image.tobytes() for image in images} == {dataset[i].image.tobytes() for i in range(6)}


def test_host_reads_only_its_shard():
    config = DataConfig(layout="rooms", rooms=RoomsConfig(9, image_size=(8, 8)))
    rooms, read_refs = open_split(config, "train"), []
    dataset = dataclasses.replace(rooms, read=lambda ref: read_refs.append(ref) or rooms.read(ref))
    expected, *shards = (
        list(
            iterate_training_batches(
                dataset,
                TrainingTransform((6, 6), "planar", METRIC_DEPTH),
                4,
                0,
                range(2, 5),
                0,
                host,
            )
        )
        for host in ((0, 1), (0, 2), (1, 2))
    )
    assert len(read_refs) == 2 * 12
    for batch, first, second in zip(expected, *shards, strict=True):
        np.testing.assert_array_equal(np.concatenate([first.image, second.image]), batch.image)


def test_missing_instances_are_zero_filled(tmp_path):
    config = DataConfig(layout="hr_wsi", root=str(write_hr_wsi(tmp_path)))
    transform = TrainingTransform(
        IMAGE_SIZE, "planar", METRIC_DEPTH, False, False, with_instances=True
    )
    (batch,) = iterate_training_batches(
        open_for_training(config, True).train, transform, 2, 0, range(1), 0
    )
    np.testing.assert_array_equal(batch.instances.sum(0), render_test_room().instances)
