import numpy as np
import pytest
from matplotlib.image import imsave
from PIL import Image

from modot_jax.errors import InputError
from modot_jax.io.masks import read_boundary, read_ids, read_mask, read_normals
from tests.factories import render_test_room, save_array
from tests.io import encoders

SAMPLE = render_test_room(size=(64, 96))
DISK = np.hypot(*(np.indices((64, 96)) - 30)) < 22


def resize_mask(mask, factor, resampling):
    size = round(mask.shape[1] * factor), round(mask.shape[0] * factor)
    return np.asarray(Image.fromarray(mask * np.uint8(255)).resize(size, resampling))


@pytest.mark.parametrize("resampling", [Image.Resampling.BILINEAR, Image.Resampling.LANCZOS])
@pytest.mark.parametrize("factor", [0.5, 0.8, 1.1, 2, 4])
def test_interpolation_is_rejected_in_lines_and_removed_from_regions(tmp_path, factor, resampling):
    path = save_array(tmp_path / "lines.png", resize_mask(SAMPLE.boundary, factor, resampling))
    with pytest.raises(InputError, match=r"lines\.png is not binary.*nearest-neighbor"):
        read_boundary(path)
    mask = read_mask(save_array(tmp_path / "region.png", resize_mask(DISK, factor, resampling)))
    assert mask.mean() == pytest.approx(DISK.mean(), rel=0.03)


@pytest.mark.parametrize("quality", [30, 50, 95, 100])
def test_read_mask_removes_jpeg_noise(tmp_path, quality):
    noisy = encoders.compress_as_jpeg(DISK * np.uint8(255), quality)
    np.testing.assert_array_equal(read_mask(save_array(tmp_path / "a.png", noisy)), DISK)


@pytest.mark.parametrize("values", [(1, 2), (1, 255), (128, 255), (0.25, 1.0)])
def test_read_mask_keeps_every_class(tmp_path, values):
    classes = DISK * np.where(np.arange(96) < 30, *values)
    np.testing.assert_array_equal(read_mask(save_array(tmp_path / "a.npy", classes)), DISK)


def test_read_boundary_keeps_thin_lines_of_varying_strength(tmp_path, generator):
    values = SAMPLE.boundary * generator.integers(1, 256, SAMPLE.boundary.shape, np.uint8)
    np.testing.assert_array_equal(
        read_boundary(save_array(tmp_path / "a.png", values)), SAMPLE.boundary
    )


def test_read_mask_rejects_a_depth_map(tmp_path):
    with pytest.raises(InputError, match="not binary"):
        read_mask(save_array(tmp_path / "a.npy", SAMPLE.depth))


def test_read_mask_rejects_ambiguous_tiff_polarity(tmp_path):
    Image.fromarray(DISK).save(tmp_path / "a.tif", tiffinfo={262: 0})
    with pytest.raises(InputError, match="MINISWHITE"):
        read_mask(tmp_path / "a.tif")


@pytest.mark.parametrize("offset", [0, 1000])
def test_read_ids_distinguishes_the_low_bytes_of_16_bit_colors(tmp_path, offset):
    colors = encoders.repeat_channels(SAMPLE.instances.astype(np.uint16) + offset)
    encoders.write_png(tmp_path / "a.png", colors)
    actual, expected = (
        np.unique(ids, return_inverse=True)[1]
        for ids in (read_ids(tmp_path / "a.png"), SAMPLE.instances)
    )
    np.testing.assert_array_equal(actual, expected)


def test_read_ids_rejects_fractions(tmp_path):
    with pytest.raises(InputError, match="not integers"):
        read_ids(save_array(tmp_path / "a.npy", SAMPLE.instances / 2))


def test_read_normals_keeps_16_bits(tmp_path):
    encoders.write_png(tmp_path / "a.png", np.rint((SAMPLE.normals + 1) * 32767.5).astype("u2"))
    np.testing.assert_allclose(read_normals(tmp_path / "a.png"), SAMPLE.normals, atol=2e-5)


@pytest.mark.parametrize("colormap", ["viridis", "bwr", "coolwarm"])
def test_read_mask_rejects_a_colormapped_mask(tmp_path, colormap):
    imsave(tmp_path / "a.png", DISK, cmap=colormap)
    with pytest.raises(InputError, match=r"a\.png has the values .* background is ambiguous"):
        read_mask(tmp_path / "a.png")


def test_read_mask_accepts_a_gray_colormap_and_a_constant(tmp_path):
    imsave(tmp_path / "a.png", DISK, cmap="gray")
    np.testing.assert_array_equal(read_mask(tmp_path / "a.png"), DISK)
    assert read_mask(
        save_array(tmp_path / "b.png", np.full((4, 4, 3), (255, 0, 0), np.uint8))
    ).all()


def test_read_boundary_ignores_an_alpha_channel_of_zeros(tmp_path):
    values = SAMPLE.boundary[..., None] * np.uint8([255, 255, 255, 0])
    np.testing.assert_array_equal(
        read_boundary(save_array(tmp_path / "a.png", values)), SAMPLE.boundary
    )
