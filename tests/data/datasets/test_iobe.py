"""Tests the readers of OB-FUTURE and of the datasets that have only boundaries."""

import numpy as np
import pytest

from modot_jax.config.schema import DataConfig
from modot_jax.data.splits import (
    open_split,
)
from tests.data.helpers import create_listed_config, open_layout, write_ob_future_scenes
from tests.factories import (
    render_test_room,
    save_array,
)

SAMPLE = render_test_room()


def test_ob_future_skips_scenes_and_background(tmp_path):
    write_ob_future_scenes(tmp_path, "04566")
    dataset = open_split(create_listed_config(tmp_path, "ob_future", "04566\n01219\n"), "train")
    assert len(dataset) == 1 and not dataset.is_metric
    assert dataset[0].depth[0, :3].tolist() == [0, 0, 2]
    np.testing.assert_array_equal(dataset[0].boundary, render_test_room().boundary)


def test_ob_future_reads_real_scene(real_data, tmp_path):
    (tmp_path / "list.txt").write_text("00052")
    root, scene_names = str(real_data / "ob_future"), str(tmp_path / "list.txt")
    sample = open_split(DataConfig(layout="ob_future", root=root, test_list=scene_names), "test")[0]
    assert (sample.depth == 0).mean() == pytest.approx(0.84, abs=0.01)
    assert sample.boundary.sum() == 30_237


@pytest.mark.parametrize(
    ("layout", "image", "label", "line"),
    [
        ("ob_diode", "imgs/a_020.png", "gt/a_020.png", "imgs/a_020.png"),
        ("ob_entityseg", "imgs/laion_1.jpg", "gt/laion_1.png", "imgs/laion_1"),
        ("nyud_ocpp_iobe", "imgs/0001.png", "ob/0001.png", "0001"),
    ],
)
def test_boundary_only_dataset_has_no_depth(tmp_path, layout, image, label, line):
    save_array(tmp_path / image, SAMPLE.image)
    save_array(tmp_path / label, SAMPLE.boundary[..., None] * np.array([0, 9, 0], np.uint8))
    (tmp_path / "list.txt").write_text(line)
    for list_path in (None, str(tmp_path / "list.txt")):
        dataset = open_layout(tmp_path, layout, test_list=list_path)
        assert not dataset.has_depth
        np.testing.assert_array_equal(dataset[0].boundary, SAMPLE.boundary)
