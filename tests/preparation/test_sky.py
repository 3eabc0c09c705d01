import numpy as np
import pytest

from modot_jax.io.arrays import read_array
from modot_jax.preparation.sky import fill_sky_disparity, select_sky_mask
from tests.factories import run_cli, save_array

ROW_INDEX = np.indices((20, 4))[0]


@pytest.mark.parametrize(
    ("segmenter_height", "expected_height"), [(11, 11), (15, 15), (9, 12), (16, 12), (0, 12)]
)
def test_segmenter_mask_is_selected_above_iou_threshold(segmenter_height, expected_height):
    sky_mask = select_sky_mask(ROW_INDEX < 12, segmenter_height > ROW_INDEX)
    np.testing.assert_array_equal(sky_mask, expected_height > ROW_INDEX)


def test_fill_returns_input_without_sky_or_valid_pixels():
    for valid_mask, sky_mask in ((ROW_INDEX > 5, ROW_INDEX < 0), (ROW_INDEX < 0, ROW_INDEX < 5)):
        np.testing.assert_equal(
            fill_sky_disparity(ROW_INDEX, valid_mask, sky_mask), (ROW_INDEX, valid_mask)
        )


@pytest.mark.parametrize(("suffix", "dtype"), [("png", "u1"), ("png", "u2"), ("npy", "f4")])
def test_sky_writes_corrected_copies(tmp_path, capsys, suffix, dtype):
    disparity = np.where(ROW_INDEX < 5, 90, ROW_INDEX).astype(dtype)
    input_path = save_array(tmp_path / f"disparity/day/a.{suffix}", disparity)
    masks = {"parser": ROW_INDEX < 6, "segmenter": ROW_INDEX < 5, "valid": ROW_INDEX > 7}
    command = ["data", "sky", tmp_path / "disparity", "--output", tmp_path / "out"]
    for name, mask in masks.items():
        command += [f"--{name}", save_array(tmp_path / name / "day/a.png", mask).parents[1]]

    save_array(tmp_path / "parser/day/a.png", ROW_INDEX[1:] < 6)
    assert run_cli(*command) == 1 and not (tmp_path / "out").exists()
    assert "parser/day/a.png has shape" in capsys.readouterr().err

    save_array(tmp_path / "parser/day/a.png", masks["parser"])
    assert run_cli(*command) == 0
    actual = read_array(tmp_path / f"out/disparity/day/a.{suffix}")
    np.testing.assert_array_equal(
        actual, np.where(ROW_INDEX < 5, 8, ROW_INDEX).astype(dtype), strict=True
    )
    np.testing.assert_array_equal(
        read_array(tmp_path / "out/valid/day/a.png") > 0, (ROW_INDEX < 5) | (ROW_INDEX > 7)
    )
    np.testing.assert_array_equal(read_array(input_path), disparity)
    assert run_cli(*command) == 1


def test_npz_disparity_is_written_as_npy(tmp_path):
    (tmp_path / "disparity").mkdir()
    np.savez(tmp_path / "disparity/a.npz", ROW_INDEX.astype("f2"))
    save_array(tmp_path / "parser/a.png", ROW_INDEX < 5)
    flags = ["--parser", tmp_path / "parser", "--output", tmp_path / "out"]
    assert run_cli("data", "sky", tmp_path / "disparity", *flags) == 0
    expected = np.where(ROW_INDEX < 5, 0, ROW_INDEX).astype("f2")
    np.testing.assert_array_equal(np.load(tmp_path / "out/disparity/a.npy"), expected, strict=True)
