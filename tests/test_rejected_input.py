"""Invalid input is rejected, with an error that names the file or the field."""

import sys

import numpy as np
import pytest

from modot_jax.config import load_config
from modot_jax.config.schema import DataConfig
from modot_jax.data.splits import open_split
from modot_jax.data.statistics import compute_dataset_statistics
from modot_jax.errors import InputError
from modot_jax.evaluation.prediction_files import FileFormat, read_depth
from modot_jax.geometry import Camera
from tests.factories import render_test_room, run_cli, save_array, write_folder_dataset


def test_label_rejects_partial_masks(tmp_path, capsys):
    depth = render_test_room().depth
    for name in "ab":
        save_array(tmp_path / f"depth/{name}.npy", depth)
    save_array(tmp_path / "masks/a.png", depth > 0)
    assert run_cli("data", "label", tmp_path) == 1
    assert "masks/b.png" in capsys.readouterr().err
    assert not (tmp_path / "boundaries").exists()


def test_statistics_reject_one_inverted_boundary_label(tmp_path):
    dataset = open_split(DataConfig(root=str(write_folder_dataset(tmp_path))), "all")
    save_array(dataset.refs[1].get_path("boundary"), ~dataset[1].boundary)
    with pytest.raises(InputError, match=f"{dataset.refs[1].name} covers .* dark lines"):
        compute_dataset_statistics(dataset, "planar")


def test_prediction_intrinsics_are_checked(tmp_path):
    path, arrays = tmp_path / "a.npz", {"depth": np.ones((32, 48)), "camera_source": "given"}
    np.savez(path, intrinsics=(50, 50, -10, -10), **arrays)  # An off-center crop.
    assert read_depth(path, FileFormat()).camera == Camera(50, 50, -10, -10)
    np.savez(path, intrinsics=(0.9, 1.2, 0.5, 0.5), **arrays)
    with pytest.raises(InputError, match=r"a\.npz: .* normalized"):
        read_depth(path, FileFormat())


@pytest.mark.parametrize("name", ["model.onnx", "model.TFLite"])
def test_export_rejects_unsupported_format(ray_model, tmp_path, capsys, name):
    assert run_cli("export", ray_model, "--output", tmp_path / name) == 1
    assert f"{name}: export does not support" in capsys.readouterr().err
    assert not (tmp_path / name).exists()


@pytest.mark.parametrize(
    ("name", "text", "command_line", "message"),
    [
        ("modot.json", "null", "data check . --layout packed", "must hold a JSON object"),
        ("results.json", '{"format_version": 1, "results": []}', "report .", "has no results"),
    ],
)
def test_empty_json_file_is_rejected(
    tmp_path, monkeypatch, capsys, name, text, command_line, message
):
    (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    assert run_cli(*command_line.split(), "--output", "out") == 1
    assert f"{name} {message}" in capsys.readouterr().err


def test_pack_requires_array_record_package(tmp_path, monkeypatch, capsys):
    for name in ("", ".python", ".python.array_record_module"):
        monkeypatch.setitem(sys.modules, f"array_record{name}", None)
    root = write_folder_dataset(tmp_path / "data")
    assert run_cli("data", "pack", root, "--output", tmp_path / "out") == 1
    assert "need the array-record package" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("statement", ["config.stage1.step = 1", "config.stage1['step'] = 1"])
def test_unknown_config_field_is_rejected(tmp_path, statement):
    lines = [
        "from modot_jax.config import default_config",
        "def get_config():",
        "    config = default_config()",
        f"    {statement}",
    ]
    (tmp_path / "a.py").write_text("\n".join(lines))
    with pytest.raises(
        InputError, match=r"a\.py \(line 4\): .* no field 'step'\. Did you mean steps"
    ):
        load_config(tmp_path / "a.py")
