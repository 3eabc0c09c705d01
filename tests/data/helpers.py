"""Helpers that write and open datasets."""

import numpy as np

from modot_jax.config.schema import DataConfig
from modot_jax.data.splits import (
    open_split,
)
from tests.factories import (
    IMAGE_SIZE,
    render_test_room,
    save_array,
)

SAMPLE = render_test_room()


def get_names(dataset):
    return [ref.name for ref in dataset.refs]


def open_all_split(root, **fields):
    return open_split(DataConfig(root=str(root), **fields), "all")


def create_listed_config(root, layout, train, test="unused"):
    for name, lines in (("train", train), ("test", test)):
        (root / f"{name}.txt").write_text(lines)
    lists = {f"{name}_list": str(root / f"{name}.txt") for name in ("train", "test")}
    return DataConfig(layout=layout, root=str(root), **lists)


def write_ob_future_scenes(root, *scene_names):
    sample = render_test_room()
    stored_depth = np.full(sample.depth.shape, 51, np.uint8)
    stored_depth[0, :2] = 255, 0
    for name in scene_names:
        save_array(root / name / "rgb_1.png", sample.image)
        save_array(root / name / "bdepth.png", stored_depth)
        save_array(root / name / "dis_fOB.png", np.dstack([sample.boundary * np.uint8(255)] * 3))


def write_hr_wsi(root):
    for index, name in enumerate(["train/{}/7", "train/{}/8", "val/{}/9"]):
        sample = render_test_room(index)
        disparity = 1 / sample.depth - 1 / sample.depth.max()
        save_array(root / f"{name.format('imgs')}.jpg", sample.image)
        save_array(
            root / f"{name.format('gts')}.png", (255 * disparity / disparity.max()).astype("u1")
        )
        save_array(root / f"{name.format('valid_masks')}.png", np.indices(IMAGE_SIZE)[1] > 0)
    save_array(root / "train/instance_masks/7.png", SAMPLE.instances.astype("u1"))
    return root


def open_layout(root, layout, split="test", **fields):
    return open_split(DataConfig(layout=layout, root=str(root), **fields), split)
