"""`modot predict`, its output formats, and the flying-pixel filter."""

import dataclasses
import json
import re
import struct
import zlib

import numpy as np
import pytest
from PIL import ExifTags, Image
from scipy.ndimage import binary_erosion

import modot_jax
from modot_jax.geometry import Camera
from modot_jax.inference import writers
from modot_jax.inference.batch_predict import find_input_images
from modot_jax.inference.predictor import Prediction
from modot_jax.io.resize import resize_image
from modot_jax.metrics.sharpness import floating_points
from tests.factories import IMAGE_SIZE, render_test_room, run_cli, save_array

IMAGE = render_test_room().image


def make_prediction(depth, boundary=None, kind="planar"):
    camera = Camera.from_fov(60, *depth.shape)
    return Prediction(np.float32(depth), boundary, "metres", kind, camera, "given", depth.shape)


def read_ply(path):
    header, body = path.read_bytes().split(b"end_header\n", 1)
    vertices = np.frombuffer(body, [("point", "<f4", 3), ("color", "u1", 3)])
    assert f"element vertex {len(vertices)}".encode() in header
    return vertices


def test_predict_mirrors_directories_and_skips_corrupt_file(ray_model, tmp_path, capsys):
    images = {"a.png": IMAGE, "a.JPG": IMAGE, "inner/a.webp": resize_image(IMAGE, (321, 481))}
    for name, image in images.items():
        save_array(tmp_path / name, image)
    (tmp_path / "broken.png").write_text("not an image")
    output = tmp_path / "out"
    for _ in range(2):  # On the second run, the input directory contains the outputs.
        assert run_cli("predict", ray_model, tmp_path, "--output", output) == 1
    assert "broken.png" in capsys.readouterr().err

    written = {path.relative_to(output).as_posix() for path in output.rglob("[!.]*.*")}
    assert written == {
        pattern.format(name) for name in images for pattern in ("{}.npz", "previews/{}.png")
    }
    stored, large_stored = (np.load(output / f"{name}.npz") for name in ("a.png", "inner/a.webp"))
    expected = modot_jax.load(ray_model)(IMAGE)
    np.testing.assert_array_equal(stored["depth"], expected.depth)
    assert (stored["unit"], stored["kind"], stored["fov_correction"]) == ("metres", "ray", 1)
    assert (
        large_stored["depth"].shape == (321, 481)
        and tuple(large_stored["network_size"]) == IMAGE_SIZE
    )
    assert np.ptp(Image.open(output / "previews/a.png.png")) > 200


def test_image_encodings_give_same_depth(ray_model, tmp_path):
    gray = Image.fromarray(IMAGE[..., 0])
    encodings = {f"{mode}.png": gray.convert(mode) for mode in ("L", "LA", "P", "RGB", "RGBA")}
    encodings |= {"cmyk.tif": gray.convert("RGB").convert("CMYK"), "lossless.webp": gray}
    encodings |= {
        f"16.{x}": Image.fromarray(IMAGE[..., 0] * np.uint16(257)) for x in ("png", "tiff")
    }
    for name, image in encodings.items():
        image.save(tmp_path / name, lossless=True)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 8
    for name in ("rotated.png", "rotated.tif"):
        gray.transpose(Image.Transpose.ROTATE_270).save(tmp_path / name, exif=exif)
    assert (
        run_cli("predict", ray_model, tmp_path, "--output", tmp_path / "out", "--no-preview") == 0
    )
    depths = [np.load(path)["depth"].tobytes() for path in tmp_path.glob("out/*.npz")]
    assert len(depths) == 11 and len(set(depths)) == 1


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [12_500, 60_000])
def test_oversized_image_is_rejected_before_decoding(ray_model, tmp_path, capsys, side):
    encoded = bytearray(save_array(tmp_path / "a.png", IMAGE).read_bytes())
    encoded[16:24] = struct.pack(">II", side, side)
    encoded[29:33] = struct.pack(">I", zlib.crc32(encoded[12:29]))
    (tmp_path / "a.png").write_bytes(encoded)
    assert run_cli("predict", ray_model, tmp_path / "a.png", "--output", tmp_path / "out") == 1
    assert "150" in capsys.readouterr().err


def test_output_names_do_not_collide(tmp_path):
    paths = [save_array(tmp_path / name, IMAGE) for name in ("one/a.png", "two/A.png")]
    assert list(map(str, find_input_images([*paths, paths[0]], tmp_path / "out"))) == [
        "one/a.png",
        "two/A.png",
    ]
    save_array(tmp_path / "out/previews/a.png.png", IMAGE)
    with pytest.raises(modot_jax.InputError, match="is in an output subdirectory"):
        find_input_images([tmp_path / "out/previews"], tmp_path / "out")


def test_output_formats_match_npz(ray_model, tmp_path, monkeypatch):
    # A random model's probabilities need not straddle the default threshold.
    threshold = np.median(modot_jax.load(ray_model)(IMAGE).boundary)
    monkeypatch.setattr(writers, "_THIN_THRESHOLD", threshold)
    flags = ["--depth-png", "--boundary-png", "--thin-png", "--ply", "--keep-floating", "--fov=80"]
    image_path = save_array(tmp_path / "a.png", IMAGE)
    assert run_cli("predict", ray_model, image_path, "--output", tmp_path, *flags) == 0
    stored = np.load(tmp_path / "a.png.npz")
    planar_depth = Camera(*stored["intrinsics"]).convert_depth(stored["depth"], "ray", "planar")

    def read_png(output_format):
        return np.asarray(Image.open(tmp_path / output_format / "a.png.png"))

    np.testing.assert_allclose(read_png("depth_png") / 1000, planar_depth, atol=5.1e-4)
    np.testing.assert_allclose(read_png("boundary_png") / 255, stored["boundary"], atol=2e-3)
    thin_mask, mask = read_png("thin_png") > 0, stored["boundary"] >= threshold
    assert 0 < thin_mask.sum() < mask.sum() and mask[thin_mask].all()
    vertices = read_ply(tmp_path / "ply/a.png.ply")
    np.testing.assert_allclose(vertices["point"][:, 2], planar_depth.ravel(), rtol=1e-6)
    np.testing.assert_array_equal(vertices["color"], IMAGE.reshape(-1, 3))
    assert (vertices["point"][0, :2] < 0).all()  # The top left pixel.


def test_thin_png_keeps_center_line_above_threshold(tmp_path):
    probability = np.zeros((16, 24), np.float32)
    probability[2:5], probability[10:13] = 0.5, 0.49
    writers.write_thin_png(tmp_path / "a.png", probability)
    expected = np.zeros((16, 24), np.uint8)
    expected[3] = 255
    np.testing.assert_array_equal(
        np.array(Image.open(tmp_path / "a.png"))[:, 2:-2], expected[:, 2:-2]
    )


@pytest.mark.parametrize(("far_depth", "expected_value"), [(65.0, 65000), (70.0, 0)])
def test_depth_png_scale_does_not_depend_on_depth(tmp_path, far_depth, expected_value):
    writers.write_depth_png(tmp_path / "a.png", make_prediction(np.array([[1e-4, 2, far_depth]])))
    image, metadata = Image.open(tmp_path / "a.png"), json.loads((tmp_path / "a.json").read_text())
    assert float(image.text["depth_scale"]) == metadata["depth_scale"] == 1000
    assert np.asarray(image).tolist() == [[1, 2000, expected_value]]


def test_depth_scale_flag_sets_png_unit(ray_model, tmp_path):
    command = ["predict", ray_model, save_array(tmp_path / "a.png", IMAGE), "--output", tmp_path]
    assert run_cli(*command, "--depth-scale=256") == 1
    assert run_cli(*command, "--depth-scale=256", "--depth-png") == 0
    stored, image = np.load(tmp_path / "a.png.npz"), Image.open(tmp_path / "depth_png/a.png.png")
    expected = Camera(*stored["intrinsics"]).convert_depth(stored["depth"], "ray", "planar")
    assert float(image.text["depth_scale"]) == 256
    np.testing.assert_allclose(np.asarray(image) / 256, expected, atol=2e-3)


def test_overlong_output_name_fails_only_its_image(ray_model, tmp_path, capsys):
    long_name = "a" * 250 + ".png"
    for name in (long_name, f"inner/{long_name}", *(f"z{index}.png" for index in range(9))):
        save_array(tmp_path / "images" / name, IMAGE)
    assert run_cli("predict", ray_model, tmp_path / "images", "--output", tmp_path / "out") == 1
    output = capsys.readouterr()
    assert "Wrote 9 of 11" in output.out and long_name in output.err
    assert len(list(tmp_path.glob("out/z*.npz"))) == 9


@pytest.mark.parametrize(("output", "user_image"), [(".", "previews/b.png"), ("out", "out/b.png")])
def test_user_image_in_output_directory_is_rejected(
    ray_model, tmp_path, capsys, output, user_image
):
    save_array(tmp_path / "a.png", IMAGE)
    command = ["predict", ray_model, tmp_path, "--output", tmp_path / output]
    assert run_cli(*command) == 0 and run_cli(*command) == 0
    save_array(tmp_path / user_image, IMAGE)
    assert run_cli(*command) == 1
    assert f"would be skipped: {tmp_path / user_image}" in capsys.readouterr().err


def test_camera_and_correction_are_printed(ray_model, tmp_path, capsys):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.FocalLengthIn35mmFilm] = 72
    Image.fromarray(IMAGE).save(tmp_path / "full.jpg", exif=exif)
    Image.fromarray(IMAGE[:, :32]).save(tmp_path / "crop.jpg", exif=exif)
    assert run_cli("predict", ray_model, tmp_path, "--output", tmp_path / "out") == 0
    messages = capsys.readouterr().err
    assert re.search(r"full.jpg: exif camera, fx=96, .* depth multiplied by 2.309", messages)
    assert re.search(r"crop.jpg: default camera, .* no depth correction. EXIF is not", messages)


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--fov=1.1", "radians"), ("--intrinsics=166,166,95.5,63.5", "width of about 192")],
)
def test_wrong_camera_flag_is_rejected(ray_model, tmp_path, capsys, flag, message):
    image_path = save_array(tmp_path / "a.png", IMAGE)
    assert run_cli("predict", ray_model, image_path, "--output", tmp_path, flag) == 1
    assert message in capsys.readouterr().err and not list(tmp_path.glob("*.npz"))


def test_predictor_rejects_transposed_matrix(ray_model):
    matrix = np.array([[55, 0, 23.5], [0, 55, 15.5], [0, 0, 1]])
    with pytest.raises(modot_jax.InputError, match="transposed"):
        modot_jax.load(ray_model)(IMAGE, intrinsics=matrix.T)


@pytest.mark.parametrize("scale", [1, 5])
def test_flying_pixel_filter_limits_removed_fraction(scale):
    target = render_test_room(0, (48 * scale, 64 * scale)).depth
    downsampled = Image.fromarray(target).resize((16, 12), Image.Resampling.BOX)
    prediction = make_prediction(resize_image(np.asarray(downsampled), target.shape))
    removed = dataclasses.replace(prediction, network_size=(48, 64)).floating()
    assert 0.05 < removed.mean() < 0.1
    errors = np.abs(np.log(prediction.depth / target))
    assert errors[removed].mean() > 3 * errors[~removed].mean()


def test_removed_flying_pixels_are_reported(ray_model, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(Prediction, "floating", lambda _: np.eye(*IMAGE_SIZE, dtype=bool))
    image_path = save_array(tmp_path / "a.png", IMAGE)
    assert run_cli("predict", ray_model, image_path, "--output", tmp_path, "--ply") == 0
    assert "removed 2.1% of the points of a.png" in capsys.readouterr().err
    assert b"flying pixels removed: 32 of 1536" in (tmp_path / "ply/a.png.ply").read_bytes()
    assert len(read_ply(tmp_path / "ply/a.png.ply")) == 1536 - 32


@pytest.mark.parametrize("kind", ["planar", "ray"])
@pytest.mark.parametrize(
    ("size", "box_depth"), [((96, 128), 2), ((241, 322), 1), ((480, 640), 3.4)]
)
def test_flying_pixel_filter_removes_edge_points(tmp_path, kind, size, box_depth):
    y, x = np.indices(size) / size[0] - 0.55
    is_box = (abs(0.9 * x + 0.3 * y) < 0.25) & (abs(y) < 0.2)
    target = np.where(is_box, box_depth, 4).astype(np.float32)
    depth = make_prediction(target).camera.convert_depth(target, "planar", kind)
    downsampled = Image.fromarray(depth).resize((size[1] // 4, size[0] // 4), Image.Resampling.BOX)
    boundary = is_box & ~binary_erosion(is_box)
    prediction = make_prediction(
        resize_image(np.asarray(downsampled), size), np.float32(boundary), kind
    )

    _, is_flying = floating_points(prediction.planar_depth, target)
    removed = prediction.floating()
    assert (
        is_flying.sum() > 100
        and removed[is_flying].mean() >= 0.95
        and removed[~is_flying].mean() <= 0.02
    )
    writers.write_ply(tmp_path / "a.ply", prediction, np.zeros((*size, 3), np.uint8), False)
    z = read_ply(tmp_path / "a.ply")["point"][:, 2]
    is_wall = z > (box_depth + 4) / 2
    assert z[is_wall].std() < 0.01 * 4 and abs(z[is_wall].mean() - 4) < 0.01 * 4


def test_outputs_of_a_different_prediction_are_deleted(ray_model, tmp_path):
    image_path = save_array(tmp_path / "a.png", render_test_room().image)
    command = "predict", ray_model, image_path, "--output", tmp_path / "out"
    depth_path, ply_path = tmp_path / "out/depth_png/a.png.png", tmp_path / "out/ply/a.png.ply"
    assert run_cli(*command, "--depth-png") == run_cli(*command, "--ply") == 0
    assert depth_path.exists()
    ply_path.write_text("edited")
    assert run_cli(*command, "--fov", 30) == 0
    assert not depth_path.exists() and ply_path.read_text() == "edited"
