"""Tests how the "folder" layout forms splits, and rejects files that it would not read."""

import shutil
import unicodedata

import numpy as np
import pytest

from modot_jax.config.schema import DataConfig
from modot_jax.data.splits import open_split
from modot_jax.errors import InputError
from modot_jax.io.filesystem import find_files_by_stem
from tests.data.helpers import get_names
from tests.factories import (
    open_train_and_test,
    render_test_room,
    run_cli,
    save_array,
    write_folder_dataset,
)

MASK = np.full((32, 48), 255, np.uint8)


def open_folder_split(root, split="all", **fields):
    return open_split(DataConfig(root=str(root), **fields), split)


def test_flat_directory_holds_out_last_samples(tmp_path):
    write_folder_dataset(tmp_path, 12)
    train, test = open_train_and_test(DataConfig(root=str(tmp_path)))
    assert get_names(train) == [f"room{index}" for index in range(10)]
    assert (get_names(test), test.split) == (["room10", "room11"], "held-out (the last 2 of 12)")


def test_single_sample_cannot_be_split(tmp_path):
    with pytest.raises(InputError, match=r"None of the 1 samples .* remains for the train split"):
        open_train_and_test(DataConfig(root=str(write_folder_dataset(tmp_path, 1))))


def test_test_split_is_named_after_its_source(tmp_path):
    config = DataConfig(root=str(tmp_path))
    for directory, first, expected in (
        ("train", 0, "held-out"),
        ("val", 2, "val"),
        ("test", 4, "test"),
    ):
        write_folder_dataset(tmp_path / directory, 2, first_index=first)
        assert open_train_and_test(config)[1].split.startswith(expected)
    shutil.copy(tmp_path / "train/images/room0.png", tmp_path / "test/images/room4.png")
    with pytest.raises(InputError, match="also train samples: room4"):
        open_train_and_test(config)


def test_listed_samples_are_excluded_from_other_splits(tmp_path):
    write_folder_dataset(tmp_path, 3)
    (tmp_path / "test.txt").write_text("room0.png\n")
    config = DataConfig(root=str(tmp_path), test_list=str(tmp_path / "test.txt"))
    assert [get_names(split) for split in open_train_and_test(config)] == [
        ["room1", "room2"],
        ["room0"],
    ]


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("train/mask/room0.png", "mask/ is not read. Rename it to masks/"),
        ("train/unknown/room0.jpg", "Unsupported file format: .*unknown/room0.jpg"),
        ("train/unknown/room0_mask.png", "match no sample by name: .*room0_mask.png"),
        ("masks/room0.png", "masks/ is not read, since .*train/ exists"),
        ("images/room9.png", "images/ is not read, since .*train/ exists"),
        ("valid/images/room9.png", "valid/ is not read. Rename it to val/"),
        ("testing/images/room9.png", "testing/ is not read. Rename it to test/"),
    ],
)
def test_unread_files_are_rejected(tmp_path, path, message):
    write_folder_dataset(tmp_path / "train", 2)
    save_array(tmp_path / path, MASK)
    with pytest.raises(InputError, match=message):
        open_folder_split(tmp_path)


def test_directory_with_wrong_case_is_rejected(tmp_path):
    save_array(write_folder_dataset(tmp_path, 1) / "Masks/room0.png", MASK)
    if (tmp_path / "masks").exists():
        pytest.skip("the file system is case-insensitive")
    with pytest.raises(InputError, match="Masks/ is not read"):
        open_folder_split(tmp_path)


def test_raw_image_requires_converted_copy(tmp_path):
    write_folder_dataset(tmp_path, 1)
    for name in ("images/room0.dng", "depth/room0.jpg", "depth/notes.txt"):
        (tmp_path / name).touch()
    assert len(open_folder_split(tmp_path)) == 1
    (tmp_path / "images/room1.dng").touch()
    with pytest.raises(InputError, match=r"room1\.dng"):
        open_folder_split(tmp_path)


def test_label_command_rejects_jpeg_masks(tmp_path, capsys):
    save_array(write_folder_dataset(tmp_path, 1, boundaries=False) / "masks/room0.jpg", MASK)
    assert run_cli("data", "label", tmp_path) == 1
    assert "masks/room0.jpg" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("encoding", "list_form", "file_form"),
    [
        ("utf-8", "NFD", "NFC"),
        ("utf-8", "NFC", "NFD"),
        ("utf-16", "NFC", "NFC"),
        ("cp1252", "NFC", "NFC"),
    ],
)
def test_split_list_encodings_select_the_same_sample(tmp_path, encoding, list_form, file_form):
    name = "Büro€"
    write_folder_dataset(tmp_path, 1)
    save_array(
        tmp_path / f"images/{unicodedata.normalize(file_form, name)}.png", render_test_room(1).image
    )
    save_array(
        tmp_path / f"depth/{unicodedata.normalize(file_form, name)}.npy", render_test_room(1).depth
    )
    save_array(
        tmp_path / f"boundaries/{unicodedata.normalize(file_form, name)}.png",
        render_test_room(1).boundary,
    )
    text = unicodedata.normalize(list_form, f"{name}\r\n")
    (tmp_path / "list.txt").write_bytes(text.encode(encoding))
    (sample,) = open_folder_split(tmp_path, "test", test_list=str(tmp_path / "list.txt"))
    np.testing.assert_array_equal(sample.depth, render_test_room(1).depth)


def test_repeated_names_are_rejected_except_for_training(tmp_path):
    write_folder_dataset(tmp_path, 2)
    (path := tmp_path / "list.txt").write_text("room0\nroom0.png\n")
    assert len(open_folder_split(tmp_path, "train", train_list=str(path))) == 2
    with pytest.raises(InputError, match="more than once: room0"):
        open_folder_split(tmp_path, "test", test_list=str(path))


def test_find_files_by_stem_follows_symlinks_without_cycles(tmp_path):
    for name, other in ("ab", "ba"):
        save_array(tmp_path / name / f"{name}.png", MASK)
        (tmp_path / name / "link").symlink_to(tmp_path / other)
    assert sorted(find_files_by_stem(tmp_path / "a", {".png"})) == ["a", "link/b"]
