"""Tests the iBims-1 and iBims1_OR readers."""

import numpy as np
import pytest
import scipy.io

from modot_jax.errors import InputError
from modot_jax.geometry import Camera
from tests.data.helpers import open_layout
from tests.factories import (
    render_test_room,
    save_array,
)

SAMPLE = render_test_room()


def write_ibims_mat(path):
    ones, zeros = np.ones_like(SAMPLE.depth), np.zeros_like(SAMPLE.depth)
    data = {"rgb": SAMPLE.image, "depth": SAMPLE.depth, "edges": SAMPLE.boundary}
    data |= {"mask_invalid": np.triu(ones), "mask_transp": ones[:, ::-1] - np.eye(*ones.shape)}
    data |= {"calib": [[50, 0, 0], [0, 51, 0], [24.5, 16.5, 1]]}
    data |= {"mask_wall": ones, "mask_wall_paras": [[1, 0, 0, 0, 0.6, 0.8, 0]]}
    data |= {"mask_table": zeros, "mask_table_paras": []}
    path.parent.mkdir(parents=True)
    scipy.io.savemat(path, {"data": data})


def test_ibims_reads_mat_files(tmp_path):
    write_ibims_mat(tmp_path / "ibims1_core_mat/lab_01.mat")
    sample = open_layout(tmp_path, "ibims1")[0]
    np.testing.assert_array_equal(sample.depth, np.triu(SAMPLE.depth, 1))
    assert sample.camera == Camera(50, 51, 23.5, 15.5) and sample.planes.all()
    np.testing.assert_allclose(sample.plane_normals, [[0.6, 0, -0.8]])


def test_ibims_reads_png_files(tmp_path):
    raw, valid_mask = tmp_path / "ibims1_core_raw", np.ones(SAMPLE.depth.shape, bool)
    save_array(raw / "rgb/lab_01.png", SAMPLE.image)
    save_array(raw / "depth/lab_01.png", np.rint(SAMPLE.depth * 65535 / 50).astype(np.uint16))
    save_array(raw / "mask_invalid/lab_01.png", np.triu(valid_mask))
    save_array(raw / "mask_transp/lab_01.png", valid_mask)
    np.testing.assert_allclose(
        open_layout(tmp_path, "ibims1")[0].depth, np.triu(SAMPLE.depth), atol=4e-4
    )


@pytest.mark.parametrize("label", ["ob/lab_01.png", "label/lab_01-edge_fg.png"])
def test_ibims_or_reads_both_label_locations(tmp_path, label):
    write_ibims_mat(tmp_path / "gt_depth/lab_01.mat")
    save_array(tmp_path / label, ~SAMPLE.boundary)
    (tmp_path / "image_sets").mkdir()
    (tmp_path / "image_sets/all.txt").write_text(f"image,edge\nrgb/lab_01.png,{label}\n")
    np.testing.assert_array_equal(open_layout(tmp_path, "ibims1_or")[0].boundary, ~SAMPLE.boundary)


def test_ibims_or_strips_project_prefix(tmp_path):
    write_ibims_mat(tmp_path / "gt_depth/lab_01.mat")
    save_array(tmp_path / "label/lab_01-edge.png", SAMPLE.boundary[::-1])
    (tmp_path / "image_sets").mkdir()
    row = "data/iBims1_OR/data/lab_01-rgb.png,data/iBims1_OR//label/lab_01-edge.png"
    (tmp_path / "image_sets/val.txt").write_text(f"image,edge\n{row}\n")
    np.testing.assert_array_equal(
        open_layout(tmp_path, "ibims1_or")[0].boundary, SAMPLE.boundary[::-1]
    )


def test_ibims_rejects_intrinsics_of_another_resolution(tmp_path):
    write_ibims_mat(path := tmp_path / "ibims1_core_mat/lab_01.mat")
    data = scipy.io.loadmat(path, simplify_cells=True)["data"]
    calibration = [[500, 0, 0], [0, 500, 0], [320, 240, 1]]
    scipy.io.savemat(path, {"data": data | {"calib": calibration}})
    with pytest.raises(InputError, match=r"lab_01\.mat: .* outside the image"):
        open_layout(tmp_path, "ibims1")[0]
