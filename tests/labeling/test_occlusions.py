import numpy as np
import pytest
from scipy import ndimage

from benchmarks.labelling import measure_accuracy, score_labels
from modot_jax.errors import InputError
from modot_jax.geometry import Camera
from modot_jax.labeling import label_contours, label_depth_edges, label_occlusions
from tests.labeling.scenes import (
    BOX,
    CAMERA,
    QUANTIZERS,
    SHAPE,
    TILTED_CAMERA,
    make_box_scene,
    make_plane,
    simulate_kinect,
)


def label_boundary(depth, **options):
    return label_occlusions(depth, "planar", CAMERA, **options).boundary


@pytest.mark.parametrize(
    ("shape", "room_count"), [((48, 64), 30), ((96, 128), 10), ((240, 320), 3)]
)
def test_labels_match_rendered_boundaries(shape, room_count):
    scores = measure_accuracy(shape, room_count)
    assert min(scores["normals"], scores["float16 normals"]) >= 0.95
    assert min(scores["depth"], scores["float16"], scores["8 bits"]) >= 0.9


@pytest.mark.parametrize("depth_format", QUANTIZERS)
@pytest.mark.parametrize("kind", ["planar", "ray"])
@pytest.mark.parametrize("camera", [CAMERA, TILTED_CAMERA, Camera.from_fov(8, *SHAPE)])
def test_steep_plane_has_no_boundary(depth_format, kind, camera):
    for distance_meters in np.geomspace(0.5, 60, 6):
        for normal in ((0, 1, 0.5), (0, 1, 0.05), (1, 0, 0.1), (-1, 0.6, 0.02)):
            depth, normals = make_plane(normal, distance_meters, camera)
            stored = QUANTIZERS[depth_format](camera.convert_depth(depth, "planar", kind))
            depth = stored * (depth > 0)
            for input_normals in (None, normals.astype(np.float16)):
                labels = label_occlusions(depth, kind, camera, normals=input_normals)
                assert not labels.boundary.any(), (distance_meters, normal)


@pytest.mark.parametrize("depth_format", QUANTIZERS)
@pytest.mark.parametrize("compare", [np.less, np.greater], ids=["concave", "convex"])
def test_crease_has_no_boundary(depth_format, compare):
    first, first_normals = make_plane((1.2, 0.3, 1), 5)
    second, second_normals = make_plane((-1, 0, 1), 5.2)
    is_first = compare(first, second)
    depth = QUANTIZERS[depth_format](np.where(is_first, first, second))
    normals = np.where(is_first[..., None], first_normals, second_normals)
    assert not label_boundary(depth).any() and not label_boundary(depth, normals=normals).any()


@pytest.mark.parametrize("depth_format", QUANTIZERS)
def test_boundary_equals_occluder_outline(depth_format):
    depth, outline = make_box_scene()
    assert np.array_equal(label_boundary(QUANTIZERS[depth_format](depth)), outline)


def test_two_depths_are_not_treated_as_quantization():
    depth = np.full(SHAPE, 2.1, np.float32)
    depth[BOX] = 2
    assert np.array_equal(label_boundary(depth), make_box_scene()[1])


def test_sensor_noise_adds_no_boundary(generator):
    depth, outline = make_box_scene()
    assert score_labels(label_boundary(simulate_kinect(depth, generator)), outline) == 1


@pytest.mark.parametrize("sigma_px", [0.7, 1.5, 2.5])
def test_blurred_edge_gives_one_thin_curve(sigma_px):
    depth, outline = make_box_scene(3)
    boundary = label_boundary(QUANTIZERS["8 bits"](ndimage.gaussian_filter(depth, sigma_px)))
    assert score_labels(boundary, outline) > 0.95
    assert boundary.sum() <= outline.sum() and ndimage.label(boundary, np.ones((3, 3)))[1] == 1


def test_relative_depth_labels_are_scale_invariant():
    depth, outline = make_box_scene(3.3)
    for scale in (1e-4, 1 / 255, 1, 1e3):
        assert np.array_equal(
            label_boundary(QUANTIZERS["8 bits"](depth) * scale, is_metric=False), outline
        )


def test_labels_ignore_invalid_normals_and_sign(generator):
    depth, outline = make_box_scene()
    normals = make_plane((0.3, 0.2, 1), 4)[1]
    normals[BOX] = (0, 0, 1)
    normals *= generator.choice([np.nan, 0, -1, 3], (*SHAPE, 1))
    assert np.array_equal(label_boundary(depth, normals=normals), outline)


@pytest.mark.parametrize("missing_value", [0, -1, np.nan, np.inf])
def test_valid_mask_excludes_dilated_holes(missing_value):
    depth, outline = make_box_scene()
    depth[25:35, 50:60] = missing_value
    expected_valid = np.ones(SHAPE, bool)
    expected_valid[24:36, 49:61] = False
    labels = label_occlusions(depth, "planar", CAMERA)
    assert np.array_equal(labels.valid_mask, expected_valid)
    assert np.array_equal(labels.boundary, outline & expected_valid)


def test_background_holes_are_infinitely_far():
    depth, outline = make_box_scene()
    labels = label_occlusions(
        depth * (depth == 2), "planar", CAMERA, missing_depth_is_background=True
    )
    assert labels.valid_mask.all() and np.array_equal(labels.boundary, outline)


@pytest.mark.parametrize("patch_pixels", [1, 4, 8])
def test_sparse_depth_has_no_boundary(generator, patch_pixels):
    is_valid = generator.random(np.array(SHAPE) // patch_pixels) < 0.05
    is_valid = is_valid.repeat(patch_pixels, 0).repeat(patch_pixels, 1)
    assert not label_boundary(make_plane((0, 1, 0.6), 3)[0] * is_valid).any()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shape", [(1, 1), (1, 40), (40, 1), (2, 2), (20, 30)])
@pytest.mark.parametrize("distance_meters", [0, 2])
def test_labelers_handle_tiny_and_empty_maps(shape, distance_meters):
    depth, ids = np.full(shape, distance_meters, np.float32), np.zeros(shape, int)
    for labels in (
        label_occlusions(depth, "ray", CAMERA, is_metric=False),
        label_occlusions(depth, "planar", CAMERA, normals=np.ones((*shape, 3)), instances=ids),
        label_contours(ids, depth, "planar", CAMERA),
        label_depth_edges(depth, "planar", CAMERA),
    ):
        assert labels.boundary.shape == labels.compute_orientation().shape == shape
        assert not labels.boundary.any() and np.array_equal(labels.valid_mask, depth > 0)


def test_label_occlusions_rejects_wrong_shape():
    depth, _ = make_box_scene()
    with pytest.raises(InputError, match=r"normals has shape \(3, 96, 128\).*\(96, 128, 3\)"):
        label_boundary(depth, normals=np.ones((3, *SHAPE)))
    with pytest.raises(InputError, match=r"depth has shape \(96, 128, 1\).*\(height, width\)"):
        label_boundary(depth[..., None])
