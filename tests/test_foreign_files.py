"""No command replaces a file that modot did not write, or one that was modified since."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.numpy

import modot_jax.cli
from tests import factories
from tests.factories import render_test_room, run_cli, save_array, write_folder_dataset

FOREIGN_CONTENTS = b'{"author": "the user"}\n'
REPORT_FILES = ["report.html", "results.json", "per_image.csv", "table.md", "table.tex"]
MODEL_FILES = ["model.json", "weights.safetensors"]
WORKDIR_FILES = [
    "config.json", "metrics.json", "samples.png", "history.jsonl", "logs/stage1/validated.json",
    "checkpoints/stage1/record.json", "best/stage1/validation.json",
    *(f"{directory}/{name}" for directory in ("model", "best/stage1") for name in MODEL_FILES),
    *(f"report/{name}" for name in REPORT_FILES),
]  # fmt: skip
# {inputs} is the directory of the `inputs` fixture, and the working directory is the output.
DATA_FLAGS = "--config=folder --config.data.root={inputs}/data"
TRAIN_FLAGS = (
    f"{DATA_FLAGS} --config.model.size=nano --config.stage1.batch_size=2 --config.stage1.steps=1"
)
SCORE_DEPTH = "score depth --predictions {inputs}/data/depth --truth {inputs}/data"
# Name to command line and output files.
COMMANDS = {
    "predict": (
        "predict {model} {inputs}/data/images/room0.png --output . --depth-png --boundary-png "
        "--thin-png --ply",
        [
            "room0.png.npz", "previews/room0.png.png", "depth_png/room0.png.png",
            "depth_png/room0.png.json", "boundary_png/room0.png.png", "thin_png/room0.png.png",
            "ply/room0.png.ply",
        ],
    ),
    "evaluate": (
        f"evaluate {{model}} {DATA_FLAGS} --json a.json --report .", ["a.json", *REPORT_FILES],
    ),
    "evaluate --save": (
        f"evaluate {{model}} {DATA_FLAGS} --save .", ["stage1/room2.npz", "refiner/room2.npz"],
    ),
    "score depth": (f"{SCORE_DEPTH} --json a.json --report .", ["a.json", *REPORT_FILES]),
    "score boundaries": (
        "score boundaries --predictions {inputs}/data/boundaries --truth {inputs}/data "
        "--json a.json --report .",
        ["a.json", *REPORT_FILES],
    ),
    "report": ("report {inputs}/report --output .", REPORT_FILES),
    "train": (f"train {TRAIN_FLAGS} --workdir .", WORKDIR_FILES),
    "train checkpoint_dir": (
        f"train {TRAIN_FLAGS} --workdir run --config.checkpoint_dir=.", ["stage1/record.json"],
    ),
    "sweep": (
        f"sweep {{inputs}}/sweep.toml {TRAIN_FLAGS} --seeds 0 --workdir .",
        ["sweep.md", "sweep.json", "plain/seed0/config.json", "plain/seed0/history.jsonl"],
    ),
    "convert": (
        "convert {inputs}/a.safetensors --preset nyud --output . --overwrite", MODEL_FILES,
    ),
    "export": ("export {model} --output .", ["weights.npz", "export.json", "32x48.stablehlo"]),
    "export .pth": ("export {model} --output a.pth", ["a.pth"]),
    "data label": (
        "data label {inputs}/data --output . --orientation --overwrite",
        ["boundaries/room0.png", "unknown/room0.png", "orientations/room0.png"],
    ),
    "data build-ob-hypersim": (
        "data build-ob-hypersim {inputs}/hypersim --output . --processes 1",
        [
            f"hypersim/{name}"
            for name in (
                "REBUILT.txt", "frames.jsonl", "train.txt", "dropped.csv",
                "metadata_camera_parameters.csv", "ai_001_000/cam_00/ob/0000.png",
            )
        ],
    ),
    "data sky": (
        "data sky {inputs}/data/depth --parser {inputs}/data/boundaries --output .",
        ["depth/room0.npy"],
    ),
    "data snap": ("data snap {inputs}/data --output .", ["dataset.json", "train/depth/room0.npy"]),
    "data pack": ("data pack {inputs}/data --output .", ["modot.json", "dataset_info.json"]),
    "data check": ("data check {inputs}/data --output .", ["problems.txt", "contact_sheet.png"]),
    "data render": (
        "data render . --count 1 --size 16x16", ["dataset.json", "train/images/00000.png"],
    ),
}  # fmt: skip
REPEATABLE_COMMANDS = [
    "predict", "evaluate --save", "score depth", "report", "convert", "data label", "data check",
]  # fmt: skip


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    root = write_folder_dataset(directory / "data", 3)
    depth = render_test_room(0).depth
    depth[:4, :4] = 0  # Missing depth, so that `data label` writes unknown/.
    save_array(root / "depth/room0.npy", depth)
    (root / "dataset.json").write_text('{"fov_degrees": 65}')
    factories.write_hypersim(directory / "hypersim", {"train": 1})
    (directory / "sweep.toml").write_text('config = "folder"\n[variants]\nplain = {}\n')
    weights = factories.create_random_model(refiner=False).weights["stage1"]
    tensors = factories.create_torch_state_dict(weights, "stage1", "module.")
    safetensors.numpy.save_file(tensors, directory / "a.safetensors")
    arguments = [word.format(inputs=directory) for word in SCORE_DEPTH.split()]
    assert run_cli(*arguments, "--report", directory / "report") == 0
    return directory


@pytest.fixture
def run_command(inputs, ray_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_command_line(command_line):
        return run_cli(*(x.format(inputs=inputs, model=ray_model) for x in command_line.split()))

    return run_command_line


def test_commands_table_is_complete():
    source = "".join(path.read_text() for path in Path(modot_jax.cli.__file__).parent.glob("*.py"))
    commands = set(re.findall(r'add_command\(commands, "([\w-]+)"', source))
    assert commands and commands <= {word for name in COMMANDS for word in name.split()}


@pytest.mark.parametrize("name", COMMANDS)
def test_command_leaves_foreign_files_unchanged(run_command, tmp_path, monkeypatch, capsys, name):
    command_line, outputs = COMMANDS[name]
    for index, foreign_files in enumerate([outputs, *([output] for output in outputs)]):
        directory = tmp_path / f"output{index}"
        for path in (directory / file_name for file_name in foreign_files):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(FOREIGN_CONTENTS)
        monkeypatch.chdir(directory)
        exit_code = run_command(command_line)
        assert {Path(path).read_bytes() for path in foreign_files} == {FOREIGN_CONTENTS}
        assert exit_code == 1, foreign_files
        pattern = r"replace|not empty|already there|did not write|Cannot read unknown/"
        assert re.search(pattern, capsys.readouterr().err), foreign_files


@pytest.mark.parametrize("name", REPEATABLE_COMMANDS)
def test_command_replaces_own_output_until_it_is_modified(run_command, name):
    command_line, outputs = COMMANDS[name]
    assert run_command(command_line) == 0 and run_command(command_line) == 0
    for path in map(Path, outputs):
        original_bytes = path.read_bytes()
        path.write_bytes(original_bytes + b"\n")
        exit_code = run_command(command_line)
        assert path.read_bytes() == original_bytes + b"\n"
        # A modified unknown mask is accepted if it still covers the missing depth.
        assert exit_code == 1 or path.parts[0] == "unknown"
        path.write_bytes(original_bytes)


def test_json_does_not_replace_other_modot_output(run_command):
    assert run_command("data render rooms --count 1 --size 16x16") == 0
    original_bytes = Path("rooms/dataset.json").read_bytes()
    assert run_command(f"{SCORE_DEPTH} --json rooms/dataset.json") == 1
    assert Path("rooms/dataset.json").read_bytes() == original_bytes
    assert run_command(f"{SCORE_DEPTH} --json results.json --report .") == 1


def test_json_does_not_replace_link_or_read_only_file(run_command):
    assert run_command(f"{SCORE_DEPTH} --json a.json") == 0
    Path("link.json").symlink_to("a.json")
    assert run_command(f"{SCORE_DEPTH} --json link.json") == 1 and Path("link.json").is_symlink()
    Path("a.json").chmod(0o444)
    assert run_command(f"{SCORE_DEPTH} --json a.json") == 1


def test_json_is_written_into_pipe(run_command):
    os.mkfifo("pipe")
    with os.fdopen(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        assert run_command(f"{SCORE_DEPTH} --json pipe") == 0
        assert Path("pipe").is_fifo() and json.load(reader)["abs_rel"] == 0


def test_json_is_written_to_redirected_stdout(inputs, tmp_path):
    (tmp_path / "stdout").symlink_to("/dev/fd/1")
    command = [sys.executable, "-c", "import sys, modot_jax.cli as c; sys.exit(c.main())"]
    command += [word.format(inputs=inputs) for word in SCORE_DEPTH.split()]
    with (tmp_path / "log.txt").open("w") as log:
        subprocess.run([*command, "--json", tmp_path / "stdout"], stdout=log, check=True)
    table, _, scores = (tmp_path / "log.txt").read_text().partition("{")
    assert "Split" in table and json.loads("{" + scores)["abs_rel"] == 0


def test_report_does_not_replace_work_directory_input(run_command, inputs):
    shutil.copytree(inputs / "report", "run/report")
    original_bytes = Path("run/report/results.json").read_bytes()
    assert run_command("report run {inputs}/report --output run/report") == 1
    assert Path("run/report/results.json").read_bytes() == original_bytes


def test_convert_does_not_replace_its_input(run_command, inputs, capsys):
    shutil.copy(inputs / "a.safetensors", "weights.safetensors")
    assert run_command("convert weights.safetensors --preset nyud --output . --overwrite") == 1
    assert "would replace its input" in capsys.readouterr().err
