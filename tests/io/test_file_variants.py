"""Equivalent encodings of an image, mask or list decode to the same values."""

import contextlib

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps
from PIL.ExifTags import Base as Tag

from modot_jax.errors import InputError
from modot_jax.io.images import open_image, read_image
from modot_jax.io.lists import read_list
from modot_jax.io.masks import read_mask
from tests.factories import render_test_room, save_array
from tests.io.encoders import make_exif


def test_read_image_normalizes_encodings(tmp_path):
    rgb = render_test_room().image
    gray = np.repeat(rgb[..., :1], 3, axis=2)
    Image.fromarray(np.rot90(rgb)).save(tmp_path / "rotated.png", exif=make_exif(6))
    save_array(tmp_path / "alpha.png", np.dstack([rgb, np.full_like(rgb[..., 0], 255)]))
    save_array(tmp_path / "gray.png", gray[..., 0])
    save_array(tmp_path / "gray16.png", gray[..., 0].astype(np.uint16) * 257)
    for name, expected in {"rotated": rgb, "alpha": rgb, "gray": gray, "gray16": gray}.items():
        np.testing.assert_array_equal(read_image(tmp_path / f"{name}.png"), expected, err_msg=name)


def test_read_mask_normalizes_encodings(tmp_path):
    mask = render_test_room().boundary
    ones = mask.astype(np.uint8)
    palette = Image.fromarray(1 - ones)
    palette.putpalette([255, 255, 255, 0, 0, 0])
    palette.save(tmp_path / "palette.png")
    encodings = [
        mask,
        ones,
        ones * 255,
        ones.astype(np.uint16) * 256,
        np.dstack([0 * ones] * 2 + [ones]),
    ]
    encodings.append(np.dstack([ones * 255] * 3 + [np.full_like(ones, 255)]))
    for index, encoding in enumerate(encodings):
        save_array(tmp_path / f"{index}.png", encoding)
    save_array(tmp_path / "array.npy", ones[..., None].astype(float))
    for path in tmp_path.iterdir():
        np.testing.assert_array_equal(read_mask(path), mask, err_msg=path.name)


def test_read_list_accepts_bom_and_crlf(tmp_path):
    (tmp_path / "list.txt").write_bytes(b"\xef\xbb\xbf00002 \r\n\r\n 00003\r\n")
    assert read_list(tmp_path / "list.txt") == ["00002", "00003"]


def test_read_image_rejects_a_truncated_file(tmp_path):
    path = save_array(tmp_path / "truncated.png", render_test_room().image)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(InputError, match=r"truncated\.png"):
        read_image(path)


@pytest.mark.parametrize("palette", [[0] * 6, [255, 255, 255, 255, 0, 0]])
def test_read_mask_falls_back_to_palette_indices(tmp_path, palette):
    image = Image.fromarray(render_test_room().boundary.astype(np.uint8))
    image.putpalette(palette)
    image.save(tmp_path / "a.png")
    np.testing.assert_array_equal(read_mask(tmp_path / "a.png"), render_test_room().boundary)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["png", "tif"])
def test_read_image_orientation_matches_pillow(tmp_path, orientation, suffix):
    exif, path = make_exif(orientation), tmp_path / f"a.{suffix}"
    exif[ExifTags.IFD.Exif] = {Tag.FocalLengthIn35mmFilm: 28}
    Image.fromarray(render_test_room().image).save(path, exif=exif.tobytes())
    with Image.open(path) as image:
        np.testing.assert_array_equal(read_image(path), ImageOps.exif_transpose(image))
    assert open_image(path).info["camera"][Tag.FocalLengthIn35mmFilm] == 28


@pytest.mark.filterwarnings("ignore")
def test_read_image_raises_only_input_error_for_fuzzed_exif(tmp_path, generator):
    exif, success_count = make_exif(6), 0
    image = Image.fromarray(render_test_room().image[:8, :8])
    exif.update({Tag.Make: "maker", Tag.XResolution: 72.0})
    exif[ExifTags.IFD.Exif] = {Tag.FocalLengthIn35mmFilm: 28, Tag.FocalLength: 4.5}
    for _ in range(300):
        corrupted = bytearray(exif.tobytes())
        corrupted[generator.integers(14, len(corrupted))] = generator.integers(13)
        image.save(tmp_path / "a.jpg", exif=bytes(corrupted))
        with contextlib.suppress(InputError):
            success_count += read_image(tmp_path / "a.jpg").shape == (8, 8, 3)
    assert success_count > 200  # Pillow fails to decode the others.
