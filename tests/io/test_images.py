import io
import struct
import subprocess
import sys

import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image, ImageCms

from modot_jax.errors import InputError
from modot_jax.inference.batch_predict import find_input_images
from modot_jax.io.images import open_image, read_image
from tests.factories import render_test_room, save_array
from tests.io.encoders import make_exif, write_png

SAMPLE = render_test_room()
SRGB_PROFILE = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()


def write_heic(path, pixels, **options):
    image = Image.fromarray(pixels)
    image.info = {name: options.pop(name) for name in ("exif", "icc_profile") if name in options}
    pillow_heif.from_pillow(image).save(path, quality=-1, chroma=444, **options)


def write_image(path, pixels, **options):
    if path.suffix == ".heic":
        write_heic(path, pixels, **options)
    else:
        Image.fromarray(pixels).save(path, subsampling="4:4:4", **options)


def compute_mean_error(actual, expected):
    return np.abs(actual.astype(int) - expected).mean()


def make_gamma_profile(gamma):
    profile = bytearray(SRGB_PROFILE)
    start = profile.index(b"para") + 12
    profile[start : start + 20] = struct.pack(">5i", round(gamma * 65536), 65536, 0, 0, 0)
    return bytes(profile)


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "webp", "avif", "heic"])
def test_read_image_applies_the_icc_profile(tmp_path, suffix):
    profile, expected = make_gamma_profile(1.4), np.full((32, 32, 3), (130, 90, 60), np.uint8)
    encoded = ImageCms.profileToProfile(
        Image.fromarray(expected), io.BytesIO(SRGB_PROFILE), io.BytesIO(profile)
    )
    write_image(tmp_path / f"a.{suffix}", np.asarray(encoded), icc_profile=profile)
    assert compute_mean_error(np.asarray(encoded), expected) > 20
    assert compute_mean_error(read_image(tmp_path / f"a.{suffix}"), expected) < 3


def test_read_image_leaves_srgb_unchanged(tmp_path):
    write_image(tmp_path / "a.png", SAMPLE.image, icc_profile=SRGB_PROFILE)
    np.testing.assert_array_equal(read_image(tmp_path / "a.png"), SAMPLE.image)


def test_read_image_rejects_a_corrupt_icc_profile(tmp_path):
    write_image(tmp_path / "a.png", SAMPLE.image, icc_profile=SRGB_PROFILE[:150])
    with pytest.raises(InputError, match=r"ICC profile of .*a\.png"):
        read_image(tmp_path / "a.png")


def test_read_image_applies_heif_color_primaries(tmp_path):
    srgb_red_in_display_p3 = np.full((32, 32, 3), (234, 51, 35), np.uint8)
    nclx = {"color_primaries": 12, "transfer_characteristics": 13}
    write_heic(tmp_path / "a.heic", srgb_red_in_display_p3, **nclx)
    assert compute_mean_error(read_image(tmp_path / "a.heic"), (255, 0, 0)) < 4

    write_heic(tmp_path / "a.heic", srgb_red_in_display_p3, transfer_characteristics=16)
    with pytest.raises(InputError, match=r"HDR image \(PQ\)"):
        read_image(tmp_path / "a.heic")


@pytest.mark.parametrize("suffix", ["jpg", "tif", "avif", "heic"])
def test_open_image_applies_and_reports_the_orientation(tmp_path, suffix):
    path, stored = tmp_path / f"a.{suffix}", np.rot90(SAMPLE.image).copy()
    if suffix == "heic":
        pillow_heif.encode("RGB", (32, 48), stored.tobytes(), path, exif=make_exif(6).tobytes())
    else:
        write_image(path, stored, exif=make_exif(6).tobytes())
    assert open_image(path).info["applied_orientation"] == 6
    assert compute_mean_error(read_image(path), SAMPLE.image) < 8


def test_read_image_detects_heic_named_jpg(tmp_path):
    write_heic(tmp_path / "a.heic", SAMPLE.image)
    path = (tmp_path / "a.heic").rename(tmp_path / "a.jpg")
    assert compute_mean_error(read_image(path), SAMPLE.image) < 1


@pytest.mark.parametrize("suffix", ["png", "webp", "gif", "tif", "avif"])
def test_read_image_rejects_several_frames(tmp_path, suffix):
    first, second = (Image.fromarray(render_test_room(index).image) for index in range(2))
    first.save(tmp_path / f"a.{suffix}", save_all=True, append_images=[second])
    with pytest.raises(InputError, match=f"a.{suffix} has 2 frames"):
        read_image(tmp_path / f"a.{suffix}")


def test_read_image_ignores_embedded_previews(tmp_path):
    image = Image.fromarray(SAMPLE.image)
    image.save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[image.reduce(2)])
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        writer.write(SAMPLE.image)
        writer.write(SAMPLE.image[::2, ::2], subfiletype=1)
    assert compute_mean_error(read_image(tmp_path / "a.jpg"), SAMPLE.image) < 12
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif"), SAMPLE.image)


@pytest.mark.parametrize(("scale", "hole_value"), [(1000, None), (1000, 65535), (8000, 0)])
def test_read_image_rejects_a_depth_map(tmp_path, scale, hole_value):
    values = np.rint(scale * SAMPLE.depth.clip(0.5, 8)).astype(np.uint16)
    if hole_value is not None:
        values[:4] = hole_value
    with pytest.raises(InputError, match=r"a\.png looks like a depth map"):
        read_image(save_array(tmp_path / "a.png", values))


def test_find_input_images_includes_every_image_format(tmp_path):
    for name in ("a.HEIC", "b.avif", "c.dng", "d.jpg", "d.nef", "notes.txt"):
        (tmp_path / name).touch()
    names = [str(name) for name in find_input_images([tmp_path], tmp_path / "out")]
    assert names == ["a.HEIC", "b.avif", "c.dng", "d.jpg"]
    with pytest.raises(InputError, match=r"\.dng images are not supported"):
        read_image(tmp_path / "c.dng")


def test_reading_leaves_pillow_settings_unchanged(tmp_path):
    write_heic(tmp_path / "a.heic", SAMPLE.image)
    script = f"""
import pathlib, sys, warnings
from PIL import Image
from modot_jax.io.images import read_image
assert all(entry[2] is not Image.DecompressionBombWarning for entry in warnings.filters)
read_image(pathlib.Path({str(tmp_path / "a.heic")!r}))
assert "HEIF" not in Image.OPEN
assert "pillow_heif" not in sys.modules  # Only a development dependency.
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_common_formats_need_no_additional_decoder(tmp_path, monkeypatch):
    for name in ("imagecodecs", "OpenEXR", "pi_heif", "bs4"):
        monkeypatch.setitem(sys.modules, name, None)
    np.testing.assert_array_equal(
        read_image(save_array(tmp_path / "a.png", SAMPLE.image)), SAMPLE.image
    )
    assert read_image(save_array(tmp_path / "a.jpg", SAMPLE.image)).shape == SAMPLE.image.shape


@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_read_image_rejects_12_bit_colors_in_16_bit_channels(tmp_path, suffix):
    path, write = tmp_path / f"a.{suffix}", write_png if suffix == "png" else tifffile.imwrite
    write(path, SAMPLE.image.astype(np.uint16) * 16)
    with pytest.raises(InputError, match="12-bit"):
        read_image(path)
    write(path, SAMPLE.image.astype(np.uint16) * 257)
    np.testing.assert_array_equal(read_image(path), SAMPLE.image)
