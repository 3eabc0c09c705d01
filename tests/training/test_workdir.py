"""Which files of a work directory a launch may replace."""

import shutil

import pytest

from modot_jax.config.schema import Config
from modot_jax.errors import InputError
from modot_jax.io.safe_write import MANIFEST_FILE, write_text
from modot_jax.training.sweep import check_summary_files
from modot_jax.training.workdir import lock_workdir


def launch_run(workdir, *output_names, text="scores"):
    with lock_workdir(Config(), workdir):
        for name in output_names:
            write_text(workdir / name, text)


@pytest.mark.parametrize("name", ["metrics.json", "report/table.tex", "best/stage1/model.json"])
def test_launch_rejects_modified_output(tmp_path, name):
    launch_run(tmp_path, name)
    (tmp_path / name).write_text("edited")
    with pytest.raises(InputError, match=f"Cannot replace .*{name}"):
        launch_run(tmp_path)


def test_outputs_without_manifest_are_backed_up_once(tmp_path):
    names = "metrics.json", "report/table.tex"
    launch_run(tmp_path, *names, text="old")
    for manifest in tmp_path.rglob(MANIFEST_FILE):
        manifest.unlink()
    write_text(tmp_path / "val.json", "scores")  # As `modot evaluate --json` does.
    launch_run(tmp_path, *names, text="new")
    launch_run(tmp_path, *names, text="newer")
    (backup_directory,) = tmp_path.glob("backup_*")
    assert [(backup_directory / name).read_text() for name in names] == ["old", "old"]


def test_launch_removes_only_temporary_files(tmp_path):
    for name in (".partial-notes.txt", ".partial-12-345.json"):
        (tmp_path / name).write_text("text")
    launch_run(tmp_path)
    assert [path.name for path in tmp_path.glob(".partial-*")] == [".partial-notes.txt"]


def test_sweep_without_manifest_resumes(tmp_path):
    launch_run(tmp_path / "plain/seed0")
    (tmp_path / "sweep.md").write_text("old")
    check_summary_files(tmp_path)
    write_text(tmp_path / "sweep.md", "new")
    assert [path.read_text() for path in tmp_path.glob("backup_*/sweep.md")] == ["old"]
    (tmp_path / "sweep.md").write_text("edited")
    with pytest.raises(InputError, match="Cannot replace"):
        check_summary_files(tmp_path)


def launch_with_checkpoint_dir(workdir, checkpoint_dir):
    with lock_workdir(Config(checkpoint_dir=str(checkpoint_dir)), workdir):
        pass


def test_checkpoint_dir_belongs_to_one_work_directory(tmp_path):
    shared_directory = tmp_path / "shared_directory"
    with (
        lock_workdir(Config(checkpoint_dir=str(shared_directory)), tmp_path / "a"),
        pytest.raises(InputError, match="Another run is using checkpoint_dir"),
    ):
        launch_with_checkpoint_dir(tmp_path / "b", shared_directory)
    with pytest.raises(InputError, match=r"belongs to the run in \S*a, and"):
        launch_with_checkpoint_dir(tmp_path / "b", shared_directory)
    launch_with_checkpoint_dir(tmp_path / "a", shared_directory)
    launch_with_checkpoint_dir(tmp_path / "b", shutil.copytree(shared_directory, tmp_path / "copy"))

    launch_with_checkpoint_dir((tmp_path / "a").rename(tmp_path / "moved"), shared_directory)
    with pytest.raises(InputError, match=r"belongs to the run in \S*moved, and"):
        launch_with_checkpoint_dir(tmp_path / "b", shared_directory)


def test_default_checkpoints_of_another_run_are_rejected(tmp_path):
    launch_run(tmp_path / "a")
    with pytest.raises(InputError, match="belongs to the run in"):
        launch_with_checkpoint_dir(tmp_path / "b", tmp_path / "a/checkpoints")
