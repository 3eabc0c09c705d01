import numpy as np
from PIL import Image

from tests.factories import render_test_room, run_cli, save_array, write_folder_dataset


def test_check_accepts_rendered_dataset(tmp_path, capsys):
    assert run_cli("data", "render", tmp_path / "rooms", "--count", 3, "--size", "32x48") == 0
    assert run_cli("data", "render", tmp_path / "rooms", "--count", 3) == 1
    assert run_cli("data", "check", tmp_path / "rooms", "--output", tmp_path) == 0
    output = capsys.readouterr().out
    assert "4 of 4 samples" in output and "32 x 48 (4)" in output and "boundaries: " in output
    assert Image.open(tmp_path / "contact_sheet.png").height > 4 * 32


def test_check_reports_all_errors(tmp_path):
    root, sample = write_folder_dataset(tmp_path / "data", 9), render_test_room()
    (root / "depth/room0.npy").unlink()
    (root / "images/room1.png").write_bytes((root / "images/room1.png").read_bytes()[:300])
    (root / "depth/room1.npy").write_bytes(b"")
    save_array(root / "boundaries/room2.png", np.ones((2, 2), bool))
    save_array(root / "images/room3.png", np.zeros_like(sample.image))
    save_array(root / "images/room4.png", np.full_like(sample.image, [9, 200, 30]))
    save_array(root / "depth/room5.npy", np.nan * sample.depth)
    save_array(root / "depth/room6.npy", 1000 * sample.depth)
    save_array(root / "boundaries/room7.png", ~sample.boundary)
    (root / "images/.DS_Store").write_text("not an image")

    assert run_cli("data", "check", root, "--output", tmp_path) == 1
    lines = (tmp_path / "problems.txt").read_text().splitlines()
    actual = {
        (line.partition(":")[0], index)
        for line in lines
        for index in range(9)
        if f"/room{index}." in line
    }
    categories = ["missing", "corrupt", "mis-sized", "blank", "blank", "empty", "scale", "inverted"]
    expected = {(category, index) for index, category in enumerate(categories)} | {("empty", 1)}
    assert actual == expected


def test_check_reports_broken_links_and_unpaired_depth_as_missing(tmp_path, capsys):
    root = write_folder_dataset(tmp_path / "data", 4)
    for name in ("images/room0.png", "depth/room1.npy"):
        (root / name).unlink()
        (root / name).symlink_to("nonexistent")
    (root / "images/room2.png").unlink()
    assert run_cli("data", "check", root, "--output", tmp_path) == 1
    assert "category: 3 missing" in capsys.readouterr().err


def test_check_prints_camera_and_reports_misordered_intrinsics(tmp_path, capsys):
    root = write_folder_dataset(tmp_path / "data", 2)
    (root / "dataset.json").write_text('{"intrinsics": [40, 41, 23.5, 15.5]}')
    assert run_cli("data", "check", root, "--output", tmp_path) == 0
    assert "camera: fx=40, fy=41, cx=23.5, cy=15.5 at width 48" in capsys.readouterr().out
    (root / "dataset.json").write_text('{"intrinsics": [40, 23.5, 41, 15.5]}')
    assert run_cli("data", "check", root, "--output", tmp_path) == 1
    output = capsys.readouterr()
    assert "the order is fx, cx, fy, cy" in output.out and "category: 1 camera" in output.err
