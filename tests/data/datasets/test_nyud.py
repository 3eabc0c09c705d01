"""Tests the readers of the NYUD-v2 distributions."""

import h5py
import numpy as np
import pytest
import scipy.io
from PIL import Image

from modot_jax.config import load_config
from modot_jax.config.schema import DataConfig
from modot_jax.data.datasets.packed import write_records
from modot_jax.data.splits import (
    open_split,
    open_split_unchecked,
)
from modot_jax.errors import InputError
from tests.data.helpers import create_listed_config, open_layout
from tests.factories import (
    CONFIG_DIRECTORY,
    open_train_and_test,
    render_test_room,
    save_array,
)

SAMPLE = render_test_room()


@pytest.fixture
def nyud_mat_root(tmp_path):
    depths = np.arange(1, 4, dtype="f4")[:, None, None] * np.ones((640, 480), "f4")
    images = np.zeros((3, 3, 640, 480), np.uint8)
    images[:, 0, 600, 5] = 255
    with h5py.File(tmp_path / "nyu_depth_v2_labeled.mat", "w") as file:
        file["images"], file["depths"] = images, depths
        file["labels"] = file["instances"] = depths.astype(np.uint8).astype(np.uint16)
    scipy.io.savemat(tmp_path / "splits.mat", {"trainNdxs": [[3]], "testNdxs": [[1], [2]]})
    return tmp_path


def test_multitask_file_names_are_one_based(tmp_path):
    sample = render_test_room()
    sample.depth[0, :3] = 0.0005, 10, 9.5
    save_array(tmp_path / "NYUDv2/images/0003.png", sample.image)
    save_array(tmp_path / "NYUDv2/depth/0003.npy", sample.depth[..., None])
    save_array(tmp_path / "NYUDv2/edge/0003.png", sample.boundary)
    dataset = open_split(create_listed_config(tmp_path, "nyud", "00002"), "train")
    assert dataset[0].depth[0, :3].tolist() == [0, 0, 9.5]


def test_multitask_accepts_both_list_formats(tmp_path):
    directory = tmp_path / "NYUD_MT"
    save_array(directory / "images/0003.JPG", SAMPLE.image)
    save_array(directory / "depth/0003.npy", SAMPLE.depth)
    save_array(directory / "edge/0003.npy", SAMPLE.boundary.astype(np.float32))
    (directory / "gt_sets").mkdir()
    (directory / "gt_sets/val.txt").write_text("0003\n")
    (tmp_path / "authors.txt").write_bytes(b"\xef\xbb\xbf 00002\r\n\r\n")
    for list_path in (None, directory / "gt_sets/val.txt", tmp_path / "authors.txt"):
        sample = open_layout(tmp_path, "nyud", test_list=list_path and str(list_path))[0]
        np.testing.assert_array_equal(sample.boundary, SAMPLE.boundary)
    (tmp_path / "authors.txt").write_text("2")  # Without the leading zeros.
    with pytest.raises(InputError, match="neither a five-digit index"):
        open_layout(tmp_path, "nyud", test_list=str(tmp_path / "authors.txt"))


def test_mat_reads_official_splits(nyud_mat_root):
    train, test = open_train_and_test(DataConfig(layout="nyud_mat", root=str(nyud_mat_root)))
    assert [sample.depth[0, 0] for sample in (test[0], test[1], train[0])] == [1, 2, 3]
    assert test[0].image[5, 600].tolist() == [255, 0, 0]
    assert test[0].instances[0, 0] != test[1].instances[0, 0]


def test_ocpp_preset_swaps_splits(nyud_mat_root):
    for index in (0, 1):
        save_array(
            nyud_mat_root / f"NYUv2_OCpp/oc/{index:04d}_oc.png", np.eye(480, 640, index, bool)
        )
    (nyud_mat_root / "val.txt").write_text("00000\n00001")
    (nyud_mat_root / "train.txt").write_text("00002")
    paths = {"root": "", "train_list": "val.txt", "test_list": "train.txt"}
    overrides = {f"data.{name}": str(nyud_mat_root / path) for name, path in paths.items()}
    train, test = open_train_and_test(
        load_config(CONFIG_DIRECTORY / "nyud_ocpp.py", overrides).data
    )
    assert train.has_boundaries and not test.has_boundaries
    assert train[1].boundary[100, 101] and train[1].boundary_valid_mask.sum() == 440 * 592
    assert np.count_nonzero(test[0].depth) == np.count_nonzero(train[0].depth) == 426 * 560


def test_tfds_reads_prepared_dataset(tmp_path):
    import tensorflow_datasets as tfds

    image, depth = np.resize(SAMPLE.image, (480, 640, 3)), np.resize(SAMPLE.depth, (480, 640))
    features = {
        "image": tfds.features.Image(shape=(480, 640, 3)),
        "depth": tfds.features.Tensor(shape=(480, 640), dtype=np.float16),
    }
    example = {"image": Image.fromarray(image), "depth": depth.astype(np.float16)}
    directory = tmp_path / "nyu_depth_v2/0.0.1"
    directory.mkdir(parents=True)
    splits = {"train": [example] * 2, "validation": [example]}
    write_records(directory, "nyu_depth_v2", tfds.features.FeaturesDict(features), splits)
    train, test = open_train_and_test(DataConfig(layout="nyud_tfds", root=str(tmp_path)))
    assert (len(train), len(test)) == (2, 1)
    np.testing.assert_array_equal(test[0].image, image)
    np.testing.assert_array_equal(test[0].depth, depth.astype(np.float16))


def test_official_split_matches_authors_list(real_data):
    config = DataConfig(layout="nyud_mat", root=str(real_data / "splits"))
    names = [ref.name for ref in open_split_unchecked(config, "test").refs]
    assert names == (real_data / "splits/val_list.txt").read_text().split()
