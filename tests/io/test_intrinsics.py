import dataclasses
import json

import numpy as np
import pytest

from modot_jax.config import load_config
from modot_jax.data.datasets.hypersim import CAMERAS_FILE, CameraTable
from modot_jax.errors import InputError
from modot_jax.geometry import Camera
from modot_jax.io.intrinsics import CameraError, parse_camera

VGA = (480, 640)
KINECT = (518.86, 519.47, 325.58, 253.74)
MATRIX = np.array([[518.86, 0, 325.58], [0, 519.47, 253.74], [0, 0, 1]])


@pytest.mark.parametrize(
    ("size", "intrinsics", "cause"),
    [
        ((120, 160), KINECT, "outside the image.*width of about 652"),
        ((960, 1280), KINECT, "far from the center.*width of about 652"),
        ((720, 1280), (1400, 1400, 959.5, 539.5), "width of about 1920"),
        ((640, 480), KINECT, "rotated"),
        (VGA, (518.86, 325.58, 519.47, 253.74), "order is fx, cx, fy, cy"),
        (VGA, (325.58, 253.74, 518.86, 519.47), "order is cx, cy, fx, fy"),
        (VGA, (518.86, 519.47, 253.74, 325.58), "cx and cy are swapped"),
        (VGA, (0.81, 1.08, 0.51, 0.53), "normalized"),
        (VGA, (4.2, 4.2, 320, 240), "millimeters"),
        (VGA, (5e5, 5e5, 320, 240), "must be in pixels"),
        (VGA, (519, 5190, 320, 240), "fx and fy differ"),
        (VGA, (519, 519, 0, 0), "top left pixel"),
        (VGA, (*KINECT, 800, 600), "stated for width 800"),
        (VGA, (*KINECT, 0.1, 0.02), "takes width and height"),
        (VGA, MATRIX.T, "transposed"),
        (VGA, MATRIX / 2, r"must be \[\[fx"),
        (VGA, MATRIX.ravel(), "must be fx, fy, cx, cy"),
        (VGA, (519, -519, 320, 240), "positive"),
        (VGA, (519, 519, np.nan, 240), "must be fx, fy, cx, cy"),
        (VGA, {"fx": 519}, "must be fx, fy, cx, cy"),
    ],
)
def test_invalid_intrinsics_are_rejected_with_cause(size, intrinsics, cause):
    with pytest.raises(CameraError, match=cause):
        parse_camera(size, None, intrinsics)


@pytest.mark.parametrize(
    ("size", "intrinsics"),
    [
        (VGA, KINECT),
        ((425, 560), (518.86, 519.47, 285.58, 208.74)),
        ((352, 1216), (721, 722, 596, 149)),
        ((256, 256), (187, 333, 127.5, 127.5)),
        (VGA, (320, 320, 319.5, 239.5)),
        ((240, 320), (*KINECT, 320, 240)),
        ((1, 1), (1, 1, 0, 0)),
    ],
    ids=["Kinect", "cropped", "KITTI", "stretched", "90 degrees", "corner crop", "one pixel"],
)
def test_valid_intrinsics_are_accepted(size, intrinsics):
    assert parse_camera(size, None, intrinsics) == Camera(*intrinsics[:4])


def test_matrix_equals_four_values():
    assert parse_camera(VGA, None, MATRIX) == Camera(*KINECT)


@pytest.mark.parametrize(
    ("fov_degrees", "cause"), [(1.1, "radians, use 63.0"), (519, "focal length"), (175, "150")]
)
def test_api_and_config_reject_same_field_of_view(fov_degrees, cause):
    with pytest.raises(CameraError, match=cause):
        parse_camera(VGA, fov_degrees, None)
    with pytest.raises(InputError, match=cause):
        load_config(None, {"data.layout": "folder", "data.fov_degrees": str(fov_degrees)})


def test_real_cameras_are_accepted(real_data):
    table = CameraTable.from_csv(real_data / "hypersim/metadata" / CAMERAS_FILE)
    cameras = [
        table.get_camera(f"hypersim/{name}/cam_00/tonemap/0", 768, 1024) for name in table.by_scene
    ]
    cases = [((768, 1024), dataclasses.astuple(camera)[:4]) for camera in cameras]
    lines = (real_data / "ibims1_sparse/ibims1_val.jsonl").read_text().splitlines()
    cases += [(VGA, json.loads(line)["intrinsics"][:4]) for line in lines]
    assert len(cases) == 582
    for size, intrinsics in cases:
        assert parse_camera(size, None, intrinsics) == Camera(*intrinsics)


def test_config_accepts_off_center_crop_with_stated_size():
    def read_camera(intrinsics):
        overrides = {"data.layout": "folder", "data.intrinsics": intrinsics}
        return load_config(None, overrides).data.get_camera(240, 320)

    assert read_camera("519,519,325,253,320,240") == Camera(519, 519, 325, 253)
    with pytest.raises(CameraError, match="outside the image"):
        read_camera("519,519,325,253")
    with pytest.raises(InputError, match="must be fx, fy, cx, cy"):
        read_camera("519,519,325")
