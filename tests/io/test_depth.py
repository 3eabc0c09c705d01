import contextlib

import numpy as np
import pytest
import tifffile
from PIL import Image

from modot_jax.errors import InputError
from modot_jax.io.depth import read_depth
from tests.factories import render_test_room, save_array
from tests.io import encoders

DEPTH = render_test_room().depth
MILLIMETERS = np.rint(1000 * DEPTH).astype(np.uint16)
PREVIEW = np.rint(30 * DEPTH).astype(np.uint8)


def write_renamed_jpeg(path):
    Image.fromarray(PREVIEW).save(path, "JPEG")


def write_pgm_with_maxval(path):
    path.write_bytes(b"P5 48 32 10000\n" + MILLIMETERS.astype(">u2").tobytes())


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("a.png", lambda path: save_array(path, PREVIEW), "8-bit.*0.255 m"),
        ("a.png", lambda path: save_array(path, render_test_room().image), "colormapped"),
        ("a.png", lambda path: save_array(path, DEPTH > 2), "binary mask"),
        ("a.png", write_renamed_jpeg, "lossy"),
        ("a.pgm", write_pgm_with_maxval, "maxval of 10000"),
        ("a.tif", lambda path: tifffile.imwrite(path, np.stack([DEPTH] * 2)), "2 pages"),
        ("a.exr", lambda path: encoders.write_exr(path, U=DEPTH, V=DEPTH), "It has: U, V"),
        ("a.npy", lambda path: save_array(path, np.stack([DEPTH] * 2)), r"shape \(2, 32, 48\)"),
        ("a.npy", lambda path: save_array(path, DEPTH.ravel()), r"shape \(1536,\)"),
        ("a.npy", lambda path: save_array(path, DEPTH.astype(complex)), "complex128"),
        ("a.npz", lambda path: np.savez(path, x=DEPTH, y=DEPTH), "no array named depth"),
        ("a.npz", lambda path: np.savez(path, depth=DEPTH, unit="affine"), "is affine"),
        ("a.npz", lambda path: np.savez(path, depth=DEPTH, kind="ray"), "ray, not planar"),
    ],
)
def test_read_depth_rejects_contradictory_files(tmp_path, name, write, message):
    write(tmp_path / name)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_depth(tmp_path / name, 1000, kind="planar")


def test_read_depth_accepts_8_bits_with_a_plausible_scale(tmp_path):
    path = save_array(tmp_path / "a.png", np.array([[0, 100, 255]], np.uint8))
    assert read_depth(path, 25).tolist() == [[0, 4, 0]]


def test_read_depth_detects_an_archive_named_npy(tmp_path):
    with (tmp_path / "a.npy").open("wb") as file:
        np.savez(file, depth=DEPTH)
    np.testing.assert_array_equal(read_depth(tmp_path / "a.npy"), DEPTH)


def test_read_depth_removes_saturated_pixels_without_a_scale(tmp_path):
    path = save_array(tmp_path / "a.png", np.array([[0, 65534, 65535]], np.uint16))
    assert (read_depth(path, is_metric=False) > 0).tolist() == [[False, True, False]]


def test_read_depth_removes_omnidata_hole_markers(real_data):
    path = real_data / "hypersim/omnidata_point85/point_85_view_0_domain_depth_euclidean.png"
    depth = read_depth(path, 512)
    assert np.count_nonzero(depth == 0) == 15018 and depth.max() == 3430 / 512


def test_read_depth_removes_a_sky_dome(tmp_path, generator):
    depth, expected = DEPTH.copy(), DEPTH.copy()
    depth[:20], expected[:20] = generator.uniform(12_000, 50_000, (20, 48)), 0
    np.testing.assert_array_equal(read_depth(save_array(tmp_path / "a.npy", depth)), expected)


@pytest.mark.parametrize(
    "depth",
    [
        np.where(np.median(DEPTH) < DEPTH, np.float32(60), DEPTH),
        np.where(np.median(DEPTH) < DEPTH, np.float32(12), DEPTH) * 1000,
        np.geomspace(1, 900, DEPTH.size, dtype=np.float32).reshape(DEPTH.shape),
    ],
    ids=["flat wall", "flat wall in millimeters", "landscape"],
)
def test_read_depth_keeps_distant_surfaces(tmp_path, depth):
    np.testing.assert_array_equal(read_depth(save_array(tmp_path / "a.npy", depth)), depth)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "write"),
    [
        ("a.png", lambda path: encoders.write_png(path, encoders.repeat_channels(MILLIMETERS))),
        ("a.tif", lambda path: tifffile.imwrite(path, DEPTH, compression="lzw")),
        ("a.exr", lambda path: encoders.write_exr(path, Z=DEPTH)),
        ("a.pfm", lambda path: encoders.write_pfm(path, DEPTH)),
        ("a.npy", lambda path: np.save(path, DEPTH)),
        ("a.npz", lambda path: np.savez_compressed(path, DEPTH)),
    ],
)
def test_read_depth_raises_only_input_error_for_corrupt_files(tmp_path, generator, name, write):
    write(path := tmp_path / name)
    encoded = path.read_bytes()
    for length in (0, 4, 30, len(encoded) // 2):
        path.write_bytes(encoded[:length])
        with pytest.raises(InputError, match=name):
            read_depth(path, 1000)
    for _ in range(100):
        corrupted = bytearray(encoded)
        corrupted[generator.integers(200)] = generator.integers(256)
        path.write_bytes(corrupted)
        with contextlib.suppress(InputError):
            assert np.isfinite(read_depth(path, 1000)).all()


@pytest.mark.parametrize("depth_scale", [np.float32(0.001), 1000])
@pytest.mark.parametrize("integer_scale", [None, 1000])
def test_read_depth_accepts_stored_scale_or_its_reciprocal(tmp_path, depth_scale, integer_scale):
    path = tmp_path / "a.npz"
    np.savez(path, depth=np.full((4, 4), 2500, np.uint16), depth_scale=depth_scale)
    np.testing.assert_allclose(read_depth(path, integer_scale), 2.5, rtol=1e-6)
    with pytest.raises(InputError, match="1000 units per metre, not 256"):
        read_depth(path, 256)
