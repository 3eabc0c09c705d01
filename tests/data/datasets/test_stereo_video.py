"""Tests the HR-WSI, Sintel and TUM RGB-D readers."""

import contextlib
import struct

import h5py
import numpy as np
import pytest

from modot_jax.data.datasets.stereo_video import read_dpt
from modot_jax.errors import InputError
from modot_jax.geometry import Camera
from tests.data.helpers import open_layout, write_hr_wsi
from tests.factories import (
    IMAGE_SIZE,
    render_test_room,
    save_array,
)

SAMPLE = render_test_room()
DPT_BYTES = b"PIEH" + struct.pack("<ii", 48, 32) + SAMPLE.depth.astype("<f4").tobytes()


def test_hr_wsi_keeps_zero_disparity_and_drops_masked_pixels(tmp_path):
    train = open_layout(write_hr_wsi(tmp_path), "hr_wsi", "train")
    assert (len(train), len(open_layout(tmp_path, "hr_wsi")), train.scale) == (
        2,
        1,
        "affine_disparity",
    )
    depth = train[0].depth
    assert not depth[:, 0].any() and (depth[:, 1:] > 0).all()
    assert np.corrcoef(1 / depth[:, 1:].ravel(), 1 / SAMPLE.depth[:, 1:].ravel())[0, 1] > 0.999


def test_tum_pairs_by_timestamp(tmp_path):
    directory = tmp_path / "freiburg3_walking"
    for timestamp in ("1341846313.50", "1341846313.60"):
        save_array(directory / f"rgb/{timestamp}.png", SAMPLE.image)
    for timestamp, stored_value in (
        ("1341846313.485", 1),
        ("1341846313.51", 7500),
        ("1341846313.63", 2),
    ):
        save_array(directory / f"depth/{timestamp}.png", np.full(IMAGE_SIZE, stored_value, "u2"))
    for name in ("rgb", "depth"):
        lines = [f"{path.stem} {name}/{path.name}" for path in (directory / name).iterdir()]
        (directory / f"{name}.txt").write_text("\r\n".join(["# timestamp filename", *lines]))
    for root in (tmp_path, directory):
        (sample,) = open_layout(root, "tum")
        assert sample.name.endswith("rgb/1341846313.50") and (sample.depth == 1.5).all()
    (directory / "depth.txt").write_text("invalid depth/a.png")
    with pytest.raises(InputError, match=r"depth\.txt"):
        open_layout(directory, "tum")


def test_tum_reads_hdf5_files(tmp_path):
    with h5py.File(tmp_path / "a.jpg.h5", "w") as file:
        file["gt/img_1"], file["gt/gt_depth"] = SAMPLE.image / 255, SAMPLE.depth
        file["gt/pp_depth"] = 2 * SAMPLE.depth
    (sample,) = open_layout(tmp_path, "tum")
    np.testing.assert_equal((sample.image, sample.depth), (SAMPLE.image, SAMPLE.depth))


def test_sintel_reads_depth_and_camera(tmp_path):
    assert struct.unpack("<f", DPT_BYTES[:4]) == (202021.25,)
    save_array(tmp_path / "training/final/alley_1/frame_0001.png", SAMPLE.image)
    (tmp_path / "training/depth/alley_1").mkdir(parents=True)
    (tmp_path / "training/depth/alley_1/frame_0001.dpt").write_bytes(DPT_BYTES)
    np.testing.assert_array_equal(open_layout(tmp_path, "sintel")[0].depth, SAMPLE.depth)
    (tmp_path / "training/camdata_left/alley_1").mkdir(parents=True)
    matrices = struct.pack("<f21d", 202021.25, 688, 0, 511.5, 0, 689, 217.5, 0, 0, 1, *[0] * 12)
    camera_path = tmp_path / "training/camdata_left/alley_1/frame_0001.cam"
    camera_path.write_bytes(matrices)
    with pytest.raises(InputError, match=r"frame_0001\.cam: .* outside the image"):
        open_layout(tmp_path, "sintel")[0]
    camera_path.write_bytes(struct.pack("<f9d", 202021.25, 68, 0, 23.5, 0, 69, 15.5, 0, 0, 1))
    assert open_layout(tmp_path, "sintel")[0].camera == Camera(68, 69, 23.5, 15.5)


@pytest.mark.parametrize("sky_depth", [1e5, 1e11])
def test_sintel_sky_has_no_depth(tmp_path, sky_depth):
    depth, expected = SAMPLE.depth.astype("<f4"), SAMPLE.depth.copy()
    depth[:8], expected[:8] = sky_depth, 0
    save_array(tmp_path / "final/alley_1/frame_0001.png", SAMPLE.image)
    (tmp_path / "depth/alley_1").mkdir(parents=True)
    (tmp_path / "depth/alley_1/frame_0001.dpt").write_bytes(DPT_BYTES[:12] + depth.tobytes())
    np.testing.assert_array_equal(open_layout(tmp_path, "sintel")[0].depth, expected)


def test_read_dpt_reads_or_rejects_fuzzed_files(tmp_path, generator):
    read_count = 0
    for _ in range(200):
        corrupted = bytearray(
            DPT_BYTES[: generator.choice([0, 7, 12, 100, len(DPT_BYTES), len(DPT_BYTES)])]
        )
        if corrupted:
            corrupted[generator.integers(min(len(corrupted), 20))] = generator.integers(256)
        (tmp_path / "a.dpt").write_bytes(corrupted)
        with contextlib.suppress(InputError):
            assert read_dpt(tmp_path / "a.dpt").shape == IMAGE_SIZE
            read_count += 1
    assert 0 < read_count < 100
