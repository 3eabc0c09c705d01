"""The predictor's inputs, options and results."""

import dataclasses
import inspect
import typing

import jax
import numpy as np
import pytest
from PIL import ExifTags, Image

import modot_jax
from modot_jax.geometry import Camera
from modot_jax.inference import forward, preprocessing
from modot_jax.inference.options import PredictKeywords, PredictOptions
from modot_jax.inference.predictor import Predictor
from modot_jax.weights.model_io import TrainingImages, read_model
from tests.factories import IMAGE_SIZE, create_random_model, render_test_room, save_array

IMAGE = render_test_room().image


def test_prediction_has_metric_depth_and_unit(ray_model):
    prediction = modot_jax.load(ray_model)(IMAGE)
    assert (prediction.unit, prediction.kind) == ("metres", "ray")
    for values in (prediction.depth, prediction.boundary):
        assert (values.shape, values.dtype) == (IMAGE_SIZE, np.float32)
    assert 0 < prediction.boundary.min() < prediction.boundary.max() < 1

    model = read_model(ray_model)
    relative_format = dataclasses.replace(model.metadata.depth, metres_per_unit=None)
    metadata = dataclasses.replace(model.metadata, depth=relative_format)
    relative = Predictor(dataclasses.replace(model, metadata=metadata))(IMAGE)
    assert relative.unit == "relative"
    np.testing.assert_allclose(prediction.depth, 3.05 * relative.depth, rtol=1e-6)


@pytest.mark.integration
def test_untrained_heads_are_not_used():
    two_stage, one_stage = (
        Predictor(create_random_model()),
        Predictor(create_random_model(refiner=False)),
    )
    np.testing.assert_array_equal(one_stage(IMAGE).depth, two_stage(IMAGE, refine=False).depth)
    assert not np.allclose(one_stage(IMAGE).depth, two_stage(IMAGE).depth)
    assert (
        Predictor(create_random_model(boundary=False, refiner=False))(IMAGE, flip=True).boundary
        is None
    )


def test_flip_makes_prediction_equivariant(ray_model):
    predictor = modot_jax.load(ray_model)
    original, flipped = predictor(IMAGE, flip=True), predictor(IMAGE[:, ::-1], flip=True)
    np.testing.assert_allclose(original.depth, flipped.depth[:, ::-1], rtol=1e-5)
    np.testing.assert_allclose(original.boundary, flipped.boundary[:, ::-1], rtol=1e-5)


@pytest.mark.integration
def test_single_pixel_bfloat16_matches_float32(ray_model):
    actual, expected = (
        modot_jax.load(ray_model, precision)(IMAGE[:1, :1], resolution="native")
        for precision in ("bfloat16", "float32")
    )
    assert actual.depth.shape == actual.boundary.shape == actual.network_size == (1, 1)
    np.testing.assert_allclose(actual.depth, expected.depth, rtol=0.05, equal_nan=False)
    np.testing.assert_allclose(actual.boundary, expected.boundary, atol=0.05, equal_nan=False)


def test_large_image_runs_at_working_size(ray_model, monkeypatch):
    monkeypatch.setattr(preprocessing, "MAX_NATIVE_PIXELS", IMAGE[..., 0].size)
    predictor = modot_jax.load(ray_model)
    large = predictor(IMAGE.repeat(4, 0).repeat(4, 1))
    assert large.depth.shape == large.boundary.shape == (128, 192)
    assert predictor(IMAGE.repeat(4, 0).repeat(4, 1), resolution="auto").network_size == IMAGE_SIZE
    assert large.depth.mean() == pytest.approx(predictor(IMAGE).depth.mean(), rel=0.02)


@pytest.mark.parametrize("image", [IMAGE / 255, IMAGE[..., 0], IMAGE[:0], IMAGE.transpose(2, 0, 1)])
def test_invalid_array_is_rejected(ray_model, image):
    with pytest.raises(modot_jax.InputError, match="RGB uint8"):
        modot_jax.load(ray_model)(image)


@pytest.mark.parametrize("size", [(321, 481), (375, 1242), (23, 17), (1, 1), (1, 500)])
def test_working_size_matches_area_and_aspect_ratio(size):
    training_images = TrainingImages(425, 560, None)
    assert (425, 560) in preprocessing.compute_working_sizes(training_images)
    assert len(preprocessing.compute_working_sizes(training_images)) == 9
    height, width = preprocessing.select_network_size(size, training_images, "working")
    assert height * width == pytest.approx(425 * 560, rel=0.02)
    assert size == (1, 500) or height / width == pytest.approx(size[0] / size[1], rel=0.2)
    assert preprocessing.select_network_size(size, training_images, "auto") == size


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"fov": 70}, "no option 'fov'. Did you mean fov_degrees"),
        ({"sharpened": True}, "Did you mean sharpen"),
        ({"precision": "bfloat16"}, "modot_jax.load"),
        ({"native": True}, "Its options are .*resolution"),
        ({"flip": "false"}, "flip must be True or False"),
    ],
)
def test_invalid_keyword_is_named(ray_model, keywords, message):
    with pytest.raises(modot_jax.InputError, match=message):
        modot_jax.load(ray_model)(IMAGE, **keywords)
    with pytest.raises(modot_jax.InputError, match=message):
        modot_jax.load(ray_model).warm_up(**keywords)


@pytest.mark.parametrize("method", [Predictor.__call__, Predictor.warm_up])
def test_keyword_parameters_match_options(method):
    actual = [
        (parameter.name, parameter.annotation, parameter.default)
        for parameter in inspect.signature(method).parameters.values()
        if parameter.kind is parameter.KEYWORD_ONLY
    ]
    assert actual == [(x.name, x.type, x.default) for x in dataclasses.fields(PredictOptions)]
    assert typing.get_type_hints(PredictKeywords) == typing.get_type_hints(PredictOptions)


def test_predictors_share_compiled_program(ray_model, monkeypatch):
    modot_jax.load(ray_model).warm_up()
    monkeypatch.delattr(forward, "trace_forward")
    assert modot_jax.load(ray_model)(IMAGE).depth.shape == IMAGE_SIZE


def test_input_types_give_same_depth(ray_model, tmp_path):
    predictor, other_image = modot_jax.load(ray_model), render_test_room(1).image
    predictor.warm_up()
    path, expected = (
        save_array(tmp_path / "a.png", IMAGE),
        [predictor(x).depth for x in (IMAGE, other_image)],
    )
    for image in (path, str(path), Image.open(path), Image.fromarray(IMAGE).convert("RGBA")):
        np.testing.assert_array_equal(predictor(image).depth, expected[0])
    for batch in ([path, other_image], np.stack([IMAGE, other_image])):
        np.testing.assert_allclose([p.depth for p in predictor(batch)], expected, rtol=1e-5)


@pytest.mark.integration
def test_apply_supports_jit_vmap_and_grad(ray_model):
    predictor = modot_jax.load(ray_model)

    def compute_mean_depth(weights, image):
        return predictor.apply(weights, image, refine=False).depth.mean()

    def compute_loss(head_bias, image):
        weights = jax.tree.map(lambda x: x, predictor.weights)
        weights["stage1"]["params"]["depth_head"]["bias"] = head_bias
        return compute_mean_depth(weights, image)

    bias = predictor.weights["stage1"]["params"]["depth_head"]["bias"]
    images = np.stack([IMAGE, render_test_room(1).image])
    compute_value_and_grad = jax.jit(jax.vmap(jax.value_and_grad(compute_loss), (None, 0)))
    (lower_values, _), (values, gradients), (upper_values, _) = (
        compute_value_and_grad(bias + x, images) for x in (-0.01, 0, 0.01)
    )
    depths = np.array([predictor(image, refine=False, sharpen=False).depth for image in images])
    np.testing.assert_allclose(values, depths.mean((1, 2)), rtol=1e-5)
    np.testing.assert_allclose(gradients[:, 0], (upper_values - lower_values) / 0.02, rtol=1e-3)


def test_depth_scales_with_focal_length(ray_model):
    predictor = modot_jax.load(ray_model)
    default, same, telephoto = (predictor(IMAGE, fov_degrees=fov) for fov in (None, 60, 30))
    assert (default.camera_source, same.camera_source, same.fov_correction) == (
        "default",
        "given",
        1,
    )
    assert default.camera == Camera.from_fov(60, *IMAGE_SIZE)
    np.testing.assert_array_equal(default.depth, same.depth)
    ratio = np.tan(np.radians(30)) / np.tan(np.radians(15))
    assert telephoto.fov_correction == pytest.approx(ratio)
    np.testing.assert_allclose(telephoto.planar_depth, ratio * default.planar_depth, rtol=1e-5)
    np.testing.assert_allclose(
        np.linalg.norm(telephoto.points, axis=-1), telephoto.depth, rtol=1e-5
    )
    np.testing.assert_array_equal(
        predictor(IMAGE, fov_degrees=30, correct_fov=False).depth, default.depth
    )


@pytest.mark.parametrize(
    ("tags", "focal_px"),
    [
        ({"FocalLengthIn35mmFilm": 72}, 96),
        (
            {
                "FocalLength": 6,
                "FocalPlaneXResolution": 4064,
                "ExifImageWidth": 2880,
                "ExifImageHeight": 1920,
            },
            16,
        ),
        ({"FocalLengthIn35mmFilm": 0, "FocalLength": 6}, None),
    ],
)
def test_camera_is_read_from_exif(ray_model, tmp_path, tags, focal_px):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    exif.get_ifd(ExifTags.IFD.Exif).update({ExifTags.Base[name]: v for name, v in tags.items()})
    Image.fromarray(np.rot90(IMAGE)).save(tmp_path / "a.jpg", exif=exif)
    predictor = modot_jax.load(ray_model)
    for image in (tmp_path / "a.jpg", Image.open(tmp_path / "a.jpg")):
        prediction = predictor(image)
        assert prediction.depth.shape == IMAGE_SIZE
        assert prediction.camera_source == ("exif" if focal_px else "default")
        assert prediction.camera.fx == pytest.approx(focal_px or 24 * 3**0.5)
    assert predictor(tmp_path / "a.jpg", intrinsics=(9, 9, 23, 17)).camera == Camera(9, 9, 23, 17)


def test_copy_of_pil_image_is_oriented_once(tmp_path):
    upright, exif = render_test_room().image, Image.Exif()
    stored = Image.fromarray(np.rot90(upright).copy())
    exif[ExifTags.Base.Orientation] = 6
    exif[ExifTags.IFD.Exif] = {
        ExifTags.Base.ExifImageWidth: stored.width,
        ExifTags.Base.ExifImageHeight: stored.height,
    }
    stored.save(tmp_path / "a.png", exif=exif)
    arguments = create_random_model().metadata, PredictOptions()
    with Image.open(tmp_path / "a.png") as image:
        converted, rotated = image.convert("RGB"), image.rotate(-90, expand=True)
    np.testing.assert_array_equal(
        preprocessing.preprocess_image(converted, *arguments).pixels, upright
    )
    with pytest.raises(modot_jax.InputError, match=r"orientation 6 .*exif_transpose"):
        preprocessing.preprocess_image(rotated, *arguments)
