"""Every supported encoding of depth and masks decodes to the same sample and metrics."""

import functools
import json

import numpy as np
import pytest
import tifffile

from modot_jax.config.schema import DataConfig
from modot_jax.data.splits import open_split
from tests.factories import render_test_room, run_cli, save_array
from tests.io import encoders
from tests.io.encoders import repeat_channels, write_exr, write_png, write_with_pillow

SCALE = 256  # Multiples of 1 / 256 below 8 m are exact in uint16 and in float16.

# The file name is the test id. Each writer takes a path and uint16 values, with 0 in holes.
INTEGER_DEPTH_WRITERS = {
    "gray.png": write_with_pillow,
    "upper_case.PNG": write_with_pillow,
    "saturated.png": lambda path, x: write_png(path, np.where(x, x, 65535).astype("u2")),
    "rgb.png": lambda path, x: write_png(path, repeat_channels(x)),
    "rgba.png": lambda path, x: write_png(path, repeat_channels(x, 65535)),
    "alpha_holes.png": lambda path, x: write_png(
        path, np.dstack([np.where(x, x, 9), (x > 0) * 65535]).astype("u2")
    ),
    "rotated.png": lambda path, x: write_with_pillow(path, np.rot90(x), exif=encoders.make_exif(6)),
    "gray.pgm": write_with_pillow,
    "lzw.tif": functools.partial(tifffile.imwrite, compression="lzw", predictor=True),
    "big_endian.tiff": functools.partial(tifffile.imwrite, byteorder=">"),
    "rotated.tif": lambda path, x: write_with_pillow(path, np.rot90(x), exif=encoders.make_exif(6)),
    "planar.tif": encoders.write_planar_tiff,
    "int32.tif": lambda path, x: write_with_pillow(path, np.where(x, x, 65535).astype("i4")),
    "uint16.npy": np.save,
    "negative_holes.npy": lambda path, x: np.save(path, np.where(x, x.astype("i2"), -1)),
    "uint32.exr": lambda path, x: write_exr(path, Z=np.where(x, x.astype("u4"), 2**32 - 1)),
}
# Each takes float32 meters, with 0 in holes.
FLOAT_DEPTH_WRITERS = {
    "float32.npy": np.save,
    "nan.npy": lambda path, x: np.save(path, np.where(x, x, np.nan).astype(">f8")),
    "float16.npy": lambda path, x: np.save(path, np.where(x, x, np.inf).astype("f2")),
    "batched.npy": lambda path, x: np.save(path, x[None, None]),
    "channel_last.npy": lambda path, x: np.save(path, np.asfortranarray(x[..., None])),
    "far_plane.npy": lambda path, x: np.save(path, np.where(x, x, 1000)),
    "named.npz": lambda path, x: np.savez_compressed(path, confidence=0 * x, depth=x),
    "unnamed.npz": np.savez,
    "float32.tif": write_with_pillow,
    "float64.tif": lambda path, x: tifffile.imwrite(path, x.astype("f8"), compression="zlib"),
    "little_endian.pfm": encoders.write_pfm,
    "big_endian.pfm": lambda path, x: encoders.write_pfm(path, np.where(x, x, np.inf), ">"),
    "z.exr": lambda path, x: write_exr(path, Z=x, R=0 * x, G=0 * x, B=0 * x),
    "half.exr": lambda path, x: write_exr(path, Y=np.where(x, x, 65504).astype("f2")),
    "rgba.exr": lambda path, x: write_exr(path, R=x, G=x, B=x, A=np.ones_like(x)),
    "blender.exr": lambda path, x: write_exr(
        path, **{"ViewLayer.Depth.Z": np.where(x, x, 1e10), "ViewLayer.Normal.Z": 0 * x}
    ),
}
# Each takes uint8 values of 0 and 255.
MASK_WRITERS = {
    "gray.png": write_with_pillow,
    "one_bit.png": lambda path, x: write_with_pillow(path, x > 0),
    "ones.png": lambda path, x: write_with_pillow(path, x // 255),
    "gray16.png": lambda path, x: write_png(path, x.astype("u2") * 257),
    "rgb16_ones.png": lambda path, x: write_png(path, repeat_channels(x.astype("u2") // 255)),
    "blue.png": lambda path, x: write_png(path, np.dstack([0 * x, 0 * x, x])),
    "opaque.png": lambda path, x: write_png(path, repeat_channels(x, 255)),
    "black_on_transparent.png": lambda path, x: write_png(path, np.dstack([0 * x] * 3 + [x])),
    "white_on_transparent.png": lambda path, x: write_png(path, np.dstack([x | 255, x])),
    "palette.png": encoders.write_palette,
    "jpeg_90.png": lambda path, x: write_png(path, encoders.compress_as_jpeg(x, 90)),
    "jpeg_75.png": lambda path, x: write_png(path, encoders.compress_as_jpeg(x, 75)),
    "gray.bmp": write_with_pillow,
    "gray.pgm": write_with_pillow,
    "palette.tif": encoders.write_palette,
    "one_bit.tif": lambda path, x: write_with_pillow(path, x > 0, compression="group4"),
    "bool.tif": lambda path, x: tifffile.imwrite(path, x > 0),
    "bool.npy": lambda path, x: np.save(path, x > 0),
    "signed.npy": lambda path, x: np.save(path, np.where(x, 1, -1)[..., None]),
    "nan.npy": lambda path, x: np.save(path, np.where(x, 1, np.nan)),
    "unnamed.npz": np.savez,
    "float.pfm": lambda path, x: encoders.write_pfm(path, x / 255),
    "float.exr": lambda path, x: write_exr(path, Y=(x / 255).astype("f2")),
}


def make_scene(seed):
    """Returns the image, the depth with holes, the boundary, and a validity mask."""
    sample, generator = render_test_room(seed), np.random.default_rng(seed)
    depth = np.rint(sample.depth.clip(0.5, 7.5) * SCALE) / np.float32(SCALE)
    top, left = generator.integers(16, size=2)
    depth[top : top + 9, left : left + 11] = 0
    mask = np.ones(depth.shape, bool)
    mask[left + 5 : left + 15, top + 20 : top + 30] = False
    return sample.image, depth, sample.boundary, mask


def get_label_path(root, directory_name, encoding):
    (root / directory_name).mkdir(exist_ok=True)
    return root / directory_name / f"a.{encoding.partition('.')[2]}"


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("encoding", [*INTEGER_DEPTH_WRITERS, *FLOAT_DEPTH_WRITERS])
def test_depth_encoding_preserves_sample_and_metrics(tmp_path, encoding, seed):
    image, depth, _, _ = make_scene(seed)
    save_array(tmp_path / "images/a.png", image)
    path = get_label_path(tmp_path, "depth", encoding)
    if encoding in INTEGER_DEPTH_WRITERS:
        INTEGER_DEPTH_WRITERS[encoding](path, (depth * SCALE).astype(np.uint16))
        (tmp_path / "dataset.json").write_text(json.dumps({"png_units_per_metre": SCALE}))
    else:
        FLOAT_DEPTH_WRITERS[encoding](path, depth)
    sample = open_split(DataConfig(root=str(tmp_path)), "all")[0]
    np.testing.assert_array_equal(sample.depth, depth, strict=True)

    save_array(tmp_path / "predicted/a.npy", np.where(depth, 1.25 * depth, 1))
    arguments = ["--predictions", tmp_path / "predicted", "--truth", tmp_path]
    assert run_cli("score", "depth", *arguments, "--json", tmp_path / "scores.json") == 0
    assert json.loads((tmp_path / "scores.json").read_text())["abs_rel"] == pytest.approx(0.25)


@pytest.mark.parametrize("encoding", [*INTEGER_DEPTH_WRITERS, *FLOAT_DEPTH_WRITERS])
def test_depth_encoding_preserves_prediction(tmp_path, encoding):
    _, depth, _, _ = make_scene(0)
    save_array(tmp_path / "target/a.npy", depth)
    path = get_label_path(tmp_path, "predicted", encoding)
    arguments = ["--predictions", path.parent, "--truth", tmp_path / "target"]
    if encoding in INTEGER_DEPTH_WRITERS:
        INTEGER_DEPTH_WRITERS[encoding](path, (depth * SCALE).astype(np.uint16))
        arguments += ["--depth-scale", SCALE]
    else:
        FLOAT_DEPTH_WRITERS[encoding](path, depth)
    assert run_cli("score", "depth", *arguments, "--json", tmp_path / "scores.json") == 0
    assert json.loads((tmp_path / "scores.json").read_text())["rmse"] == 0


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("encoding", MASK_WRITERS)
def test_mask_encoding_preserves_sample(tmp_path, encoding, seed):
    image, depth, boundary, mask = make_scene(seed)
    save_array(tmp_path / "images/a.png", image)
    save_array(tmp_path / "depth/a.npy", depth)
    ignore_mask = ~mask[::-1]
    for name, values in {"boundaries": boundary, "masks": mask, "unknown": ignore_mask}.items():
        MASK_WRITERS[encoding](get_label_path(tmp_path, name, encoding), values * np.uint8(255))
    sample = open_split(DataConfig(root=str(tmp_path)), "all")[0]
    np.testing.assert_array_equal(sample.boundary, boundary, strict=True)
    np.testing.assert_array_equal(sample.boundary_valid_mask, mask & ~ignore_mask, strict=True)
    np.testing.assert_array_equal(sample.depth, depth * mask, strict=True)
