"""Small models, datasets and files for the tests."""

import collections
import dataclasses
import io
import pickle
import sys
import types
import zipfile
from pathlib import Path
from unittest import mock

import h5py
import numpy as np
from PIL import Image

from modot_jax import cli
from modot_jax.data.splits import open_for_training
from modot_jax.data.synthetic.render import render_room
from modot_jax.geometry import DepthFormat
from modot_jax.models.config import ARCHITECTURES, AblationConfig
from modot_jax.models.modot import MoDOT, get_stage_specs
from modot_jax.models.variables import flatten_variables, initialize_variables
from modot_jax.weights.model_io import Model, ModelMetadata, TrainedHeads, TrainingImages
from modot_jax.weights.torch_names import get_torch_name

CONFIG_DIRECTORY = Path(__file__).parents[1] / "configs"
IMAGE_SIZE = (32, 48)  # Shared, so that tests share compiled programs.
METRIC_DEPTH = DepthFormat(1.0, "planar", 0.001, 10.0)


def create_random_model(depth=METRIC_DEPTH, boundary=True, refiner=True, upsampler=False):
    """Returns an initialized `nano` model whose training image size is `IMAGE_SIZE`."""
    architecture = dataclasses.replace(
        ARCHITECTURES["nano"], ablation=AblationConfig(learned_upsampler=upsampler)
    )
    specs = get_stage_specs(MoDOT(architecture, with_boundaries=boundary))
    stages = ["stage1", "refiner"] if refiner else ["stage1"]
    metadata = ModelMetadata(
        architecture, depth, TrainedHeads(boundary, refiner), TrainingImages(*IMAGE_SIZE, 60.0)
    )
    return Model(metadata, {stage: initialize_variables(specs[stage], 1) for stage in stages})


def render_test_room(index=0, size=IMAGE_SIZE):
    """Returns a deterministic synthetic sample. `size` is (height, width)."""
    return render_room(f"room{index}", (7, index), *size)


def save_array(path, values):
    """Writes a .npy or image file, creating its directory. Returns `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".npy":
        np.save(path, values)
    else:
        Image.fromarray(values).save(path)
    return path


def write_folder_dataset(root, count=5, boundaries=True, first_index=0):
    """Writes `count` synthetic samples in the "folder" layout. Returns `root`."""
    for index in range(first_index, first_index + count):
        sample = render_test_room(index)
        save_array(root / "images" / f"{sample.name}.png", sample.image)
        save_array(root / "depth" / f"{sample.name}.npy", sample.depth)
        if boundaries:
            save_array(root / "boundaries" / f"{sample.name}.png", sample.boundary)
    return root


def open_train_and_test(config):
    """Returns the training and test datasets of a `DataConfig`."""
    splits = open_for_training(config)
    return splits.train, splits.test


def run_cli(*arguments):
    """Runs `modot` in this process, and returns its exit status."""
    return cli.main([str(argument) for argument in arguments])


def save_hdf5(path, values):
    """Writes an array in Hypersim's HDF5 format, creating its directory. Returns `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.create_dataset("dataset", data=values, compression="gzip")
    return path


def write_hypersim(root, splits, size=IMAGE_SIZE):
    """Writes one scene per split in raw Hypersim's layout. `splits` maps names to sample counts."""
    columns = [f"M_cam_from_uv_{row}{column}" for row in range(3) for column in range(3)]
    camera_rows = [",".join(["scene_name", *columns])]
    split_rows = ["scene_name,camera_name,frame_id,split_partition_name"]
    for scene_index, (split, count) in enumerate(splits.items()):
        scene = f"ai_001_{scene_index:03d}"
        for index in range(count):
            sample = render_test_room(10 * scene_index + index, size)
            arrays = {
                "final_hdf5/{}.color": (3 * (sample.image / 255) ** 2.2).astype("f2"),
                "geometry_hdf5/{}.depth_meters": sample.convert_depth(
                    "planar", "ray", sample.depth
                ).astype("f2"),
                "geometry_hdf5/{}.normal_cam": sample.normals.astype("f2"),
                "geometry_hdf5/{}.semantic_instance": sample.instances.astype("i2"),
            }
            for name, values in arrays.items():
                stem = name.format(f"frame.{index:04d}")
                save_hdf5(root / f"{scene}/images/scene_cam_00_{stem}.hdf5", values)
            split_rows.append(f"{scene},cam_00,{index},{split}")
        matrix = np.diag([size[1] / 2 / sample.camera.fx, size[0] / 2 / sample.camera.fy, -1])
        camera_rows.append(",".join([scene, *map(str, matrix.ravel())]))
    (root / "metadata_camera_parameters.csv").write_text("\n".join(camera_rows))
    (root / "metadata_images_split_scene_v1.csv").write_text("\n".join(split_rows))
    return root


def create_torch_state_dict(variables, stage, prefix=""):
    """Returns one stage's variables with the authors' tensor names and kernel layouts."""

    def convert_to_torch_layout(path, value):
        if not path.endswith("/kernel"):
            return value
        return value.T if value.ndim == 2 else np.einsum("hwio->oihw", value)

    return {
        prefix + get_torch_name(stage, path): convert_to_torch_layout(path, value).copy()
        for path, value in flatten_variables(variables).items()
    }


class TensorView:
    """A float32 tensor as PyTorch stores it: a strided view of a flat storage."""

    def __init__(self, storage, offset, shape, strides):
        self.storage, self.layout = storage, (offset, shape, strides)


def write_pth(path, contents):
    """Writes `contents` in the format of `torch.save`. Tensors are arrays or `TensorView`s."""
    torch, utilities = types.ModuleType("torch"), types.ModuleType("torch._utils")
    torch.FloatStorage = type("FloatStorage", (), {"__module__": "torch"})
    utilities._rebuild_tensor_v2 = type("_rebuild_tensor_v2", (), {"__module__": "torch._utils"})
    storages = []

    class Pickler(pickle.Pickler):
        def reducer_override(self, value):
            if isinstance(value, np.ndarray):
                value = TensorView(
                    value, 0, value.shape, tuple(stride // 4 for stride in value.strides)
                )
            if not isinstance(value, TensorView):
                return NotImplemented
            storage = memoryview(value.storage.tobytes())
            return utilities._rebuild_tensor_v2, (
                storage, *value.layout, False, collections.OrderedDict()
            )  # fmt: skip

        def persistent_id(self, value):
            if not isinstance(value, memoryview):
                return None
            storages.append(value)
            return "storage", torch.FloatStorage, str(len(storages) - 1), "cuda:0", len(value) // 4

    buffer = io.BytesIO()
    with mock.patch.dict(sys.modules, {"torch": torch, "torch._utils": utilities}):
        Pickler(buffer, protocol=2).dump(contents)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", buffer.getvalue())
        archive.writestr("archive/byteorder", "little")
        for key, storage in enumerate(storages):
            archive.writestr(f"archive/data/{key}", bytes(storage))
    return path


def assert_same_weights(actual, expected):
    """Asserts that two nested dicts have the same paths and equal arrays."""
    actual, expected = flatten_variables(actual), flatten_variables(expected)
    assert actual.keys() == expected.keys()
    for path, value in expected.items():
        np.testing.assert_array_equal(actual[path], value, err_msg=path)
