import csv
import json

import numpy as np
import pytest

from modot_jax.config.schema import DataConfig
from modot_jax.data.splits import open_split
from modot_jax.data.transforms import resize_sample
from modot_jax.errors import InputError
from tests.factories import render_test_room, run_cli, save_array, save_hdf5, write_hypersim

IMAGE_SIZE = (96, 128)
SAMPLE_NAME = "hypersim/ai_001_000/cam_00/tonemap/{:04d}"


@pytest.fixture
def raw_root(tmp_path, generator):
    """Raw Hypersim, in which the training samples 1 to 4 each have one drop reason."""
    root = write_hypersim(tmp_path / "raw", {"train": 6, "test": 1}, IMAGE_SIZE)
    geometry_directory = root / "ai_001_000/images/scene_cam_00_geometry_hdf5"
    save_hdf5(geometry_directory / "frame.0001.depth_meters.hdf5", np.full(IMAGE_SIZE, np.nan))
    save_hdf5(next(root.rglob("ai_001_000/**/frame.0002.color.hdf5")), np.zeros((*IMAGE_SIZE, 3)))
    noisy_depth = np.where(generator.random((48, 64)) < 0.3, 2.0, 4.0).repeat(2, 0).repeat(2, 1)
    save_hdf5(geometry_directory / "frame.0003.depth_meters.hdf5", noisy_depth)
    (geometry_directory / "frame.0004.depth_meters.hdf5").unlink()
    return root


def run_build(raw_root, *options, process_count=1):
    flags = ["--output", raw_root.parent / "built", "--processes", process_count]
    return run_cli("data", "build-ob-hypersim", raw_root, *flags, *options)


def open_built_split(raw_root, split):
    return open_split(DataConfig(layout="ob_hypersim", root=str(raw_root.parent / "built")), split)


def test_build_drops_unusable_samples_with_reasons(raw_root, capsys):
    assert run_build(raw_root, process_count=2) == 0
    assert "not the paper's protocol" in capsys.readouterr().out
    with (raw_root.parent / "built/hypersim/dropped.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert list(rows[0]) == ["frame", "reason", "geometry_share", "label_noise", "error"]
    reasons = [row["reason"] for row in rows]
    assert reasons == ["no geometry", "blank render", "noisy labels", "unreadable"]
    train = open_built_split(raw_root, "train")
    assert [ref.name for ref in train.refs] == [SAMPLE_NAME.format(0), SAMPLE_NAME.format(5)]
    assert train.has_own_labels and len(open_built_split(raw_root, "test")) == 1
    expected = render_test_room(0, IMAGE_SIZE)
    assert train[0].camera.fx == pytest.approx(expected.camera.fx)
    assert train[0].boundary[expected.boundary].mean() > 0.9


def test_resume_rebuilds_only_incomplete_samples(raw_root):
    assert run_build(raw_root) == 0
    directory = raw_root.parent / "built/hypersim"
    complete_path, deleted_path = (
        directory / f"ai_001_000/cam_00/ob/{index:04d}.png" for index in (0, 5)
    )
    expected = complete_path.stat().st_mtime_ns, deleted_path.read_bytes()
    deleted_path.unlink()
    journal_path = directory / "frames.jsonl"
    stored_keys = {"line", "geometry_share", "is_blank", "label_noise", "has_instances", "error"}
    assert json.loads(journal_path.read_text().splitlines()[-1]).keys() == stored_keys
    with journal_path.open("a") as journal:
        journal.write('{"line": "trunc')
    assert run_build(raw_root) == 0
    assert (complete_path.stat().st_mtime_ns, deleted_path.read_bytes()) == expected


def test_listed_samples_are_never_dropped(raw_root, tmp_path):
    (tmp_path / "list.txt").write_text(f"{SAMPLE_NAME.format(1)}\r\n{SAMPLE_NAME.format(0)}\r\n")
    assert run_build(raw_root, "--train-list", tmp_path / "list.txt") == 0
    assert [ref.name for ref in open_built_split(raw_root, "train").refs] == [
        SAMPLE_NAME.format(1),
        SAMPLE_NAME.format(0),
    ]
    assert len(list(tmp_path.rglob("built/**/*.jpg"))) == 2
    (tmp_path / "list.txt").write_text(SAMPLE_NAME.format(4))
    assert run_build(raw_root, "--train-list", tmp_path / "list.txt") == 1


def test_build_rejects_existing_dataset_directory(raw_root):
    label_path = save_array(
        raw_root.parent / "built/hypersim/ai_001_000/cam_00/ob/0000.png", np.eye(2, dtype=bool)
    )
    original_bytes = label_path.read_bytes()
    assert run_build(raw_root) == 1 and label_path.read_bytes() == original_bytes


def test_edited_split_list_is_not_replaced(raw_root, capsys):
    assert run_build(raw_root) == 0
    split_list = raw_root.parent / "built/hypersim/train.txt"
    split_list.write_text(SAMPLE_NAME.format(5))
    assert run_build(raw_root) == 1
    assert "train.txt" in capsys.readouterr().err
    assert split_list.read_text() == SAMPLE_NAME.format(5)


def test_build_without_manifests_resumes(raw_root):
    assert run_build(raw_root) == 0
    deleted_path = raw_root.parent / "built/hypersim/ai_001_000/cam_00/ob/0005.png"
    for path in (deleted_path, *raw_root.parent.rglob(".modot-manifest")):
        path.unlink()
    assert run_build(raw_root) == 0 and deleted_path.exists()


def test_ray_conversion_and_pack_require_camera_table(raw_root, capsys):
    assert run_build(raw_root) == 0
    root = raw_root.parent / "built"
    (root / "hypersim/metadata_camera_parameters.csv").unlink()
    sample = resize_sample(open_built_split(raw_root, "train")[0], 48)
    assert sample.camera.get_fov_degrees(64) == pytest.approx(60)
    with pytest.raises(InputError, match=r"metadata_camera_parameters\.csv"):
        sample.convert_depth("ray", "planar", sample.depth)
    output = raw_root.parent / "packed"
    assert run_cli("data", "pack", root, "--layout=ob_hypersim", "--output", output) == 1
    assert "metadata_camera_parameters.csv" in capsys.readouterr().err
