"""Tests validation splits, training subsets, overlap detection and size fingerprints."""

import shutil

import pytest

from modot_jax.config.schema import DataConfig
from modot_jax.data.splits import compute_size_fingerprint, open_for_training
from modot_jax.errors import InputError
from tests.data.helpers import (
    create_listed_config,
    get_names,
    open_all_split,
    write_ob_future_scenes,
)
from tests.factories import (
    open_train_and_test,
    render_test_room,
    save_array,
    write_folder_dataset,
)


def test_train_test_overlap_is_detected(tmp_path):
    write_ob_future_scenes(tmp_path, "00001", "00002")
    _, test = open_train_and_test(create_listed_config(tmp_path, "ob_future", "00001", "00001"))
    assert test.split == "train"
    with pytest.raises(InputError, match="1 of the 2 test samples are also train samples"):
        open_train_and_test(create_listed_config(tmp_path, "ob_future", "00001", "00001\n00002"))


@pytest.mark.parametrize("uses_list", [False, True])
def test_validation_split_is_disjoint(tmp_path, uses_list):
    write_folder_dataset(tmp_path, 6)
    (tmp_path / "val.txt").write_text("room3\nroom4")
    val_fields = {"val_list": str(tmp_path / "val.txt")} if uses_list else {"val_count": 2}
    splits = open_for_training(DataConfig(root=str(tmp_path), **val_fields))
    assert [get_names(split) for split in vars(splits).values()] == [
        ["room0", "room1", "room2"],
        ["room3", "room4"],
        ["room5"],
    ]


def test_test_split_is_rejected_for_validation(tmp_path):
    write_folder_dataset(tmp_path / "train", 2)
    write_folder_dataset(tmp_path / "test", 2, first_index=2)
    assert open_for_training(DataConfig(root=str(tmp_path))).val is None
    shutil.copytree(tmp_path / "test", tmp_path / "val")
    with pytest.raises(InputError, match="All 2 validation samples are in the test split"):
        open_for_training(DataConfig(root=str(tmp_path)))


def test_train_share_subsets_are_nested():
    tenth, half = (
        {
            ref.name
            for ref in open_for_training(
                DataConfig(layout="rooms", train_share=fraction)
            ).train.refs
        }
        for fraction in (0.1, 0.5)
    )
    assert (len(tenth), len(half)) == (100, 500) and tenth < half
    assert max(tenth) > "train_00900"


def test_size_fingerprint_ignores_root_directory(tmp_path):
    expected = compute_size_fingerprint(
        open_all_split(write_folder_dataset(tmp_path / "source", 2))
    )
    moved = shutil.move(tmp_path / "source", tmp_path / "destination")
    assert compute_size_fingerprint(open_all_split(moved)) == expected
    save_array(moved / "images/room0.png", render_test_room(9).image)
    assert compute_size_fingerprint(open_all_split(moved)) != expected
