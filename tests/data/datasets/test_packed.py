"""Tests that a packed dataset keeps the depth scale and the EXIF camera of its source."""

import dataclasses

import pytest
from PIL import ExifTags, Image

from modot_jax.config.schema import DataConfig
from modot_jax.data.registry import DATASETS, DatasetSpec, register_dataset
from modot_jax.data.transforms import resize_sample
from tests.data.helpers import open_all_split, open_layout, write_hr_wsi
from tests.factories import (
    render_test_room,
    run_cli,
    write_folder_dataset,
)

SAMPLE = render_test_room()


def test_pack_preserves_depth_scale(tmp_path):
    source = write_hr_wsi(tmp_path / "source")
    assert run_cli("data", "pack", source, "--layout=hr_wsi", "--output", tmp_path / "packed") == 0
    assert open_layout(tmp_path / "packed", "packed").scale == "affine_disparity"


def write_exif_dataset(root):
    """Writes 32x48 images with an EXIF focal length of 72 mm (35 mm equivalent), or 96 px."""
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.FocalLengthIn35mmFilm] = 72
    for path in (write_folder_dataset(root, 2) / "images").glob("*.png"):
        with Image.open(path) as image:
            image.copy().save(path, exif=exif.tobytes())
    return root


def test_exif_camera_is_separate_from_given_camera(tmp_path):
    sample = open_all_split(write_exif_dataset(tmp_path))[0]
    assert sample.camera is None
    assert dataclasses.astuple(sample.exif_camera)[:4] == pytest.approx((96, 96, 23.5, 15.5))
    assert resize_sample(sample, 16).exif_camera.fx == pytest.approx(48)
    assert open_all_split(tmp_path, fov_degrees=60)[0].exif_camera is None


def test_custom_reader_gets_exif_camera(tmp_path, monkeypatch):
    source = open_all_split(write_exif_dataset(tmp_path))
    resized = dataclasses.replace(resize_sample(source[0], 16), exif_camera=None)
    dataset = dataclasses.replace(source, read=lambda ref: resized)
    specs = []
    monkeypatch.setattr(DATASETS, "add_custom", specs.append)
    register_dataset(DatasetSpec("exif", lambda config, split: dataset, uses_exif_camera=True))
    assert specs[0].open_split(DataConfig(), "test")[0].exif_camera.fx == pytest.approx(48)


def test_pack_preserves_exif_camera(tmp_path):
    source = write_exif_dataset(tmp_path / "source")
    assert run_cli("data", "pack", source, "--output", tmp_path / "packed") == 0
    expected, actual = (
        open_layout(source, "folder")[0],
        open_layout(tmp_path / "packed", "packed")[0],
    )
    assert expected.exif_camera is not None
    assert (actual.camera, actual.exif_camera) == (None, expected.exif_camera)
