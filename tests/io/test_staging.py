import signal
import subprocess
import sys

import pytest

from modot_jax.errors import InputError
from modot_jax.io.safe_write import create_directory_atomically, is_own_file, stage_file, write_text

SIGNAL_DURING_WRITE = """
import os, pathlib, signal, sys, time
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
from modot_jax.io import safe_write
with getattr(safe_write, sys.argv[1])(pathlib.Path(sys.argv[2])) as path:
    (path / "stale.txt" if path.is_dir() else path).write_text("incomplete")
    os.kill(os.getpid(), int(sys.argv[3]))
    time.sleep(30)
"""


def run_interrupted_writer(function_name, path, signal_number):
    command = [sys.executable, "-c", SIGNAL_DURING_WRITE, function_name, path, str(signal_number)]
    return subprocess.run(command).returncode


def test_sigterm_removes_temporary_directory(tmp_path):
    assert (
        run_interrupted_writer("create_directory_atomically", tmp_path / "out", signal.SIGTERM)
        == 143
    )
    assert not list(tmp_path.iterdir())


def test_next_run_removes_temporary_directory_after_sigkill(tmp_path):
    run_interrupted_writer("create_directory_atomically", tmp_path / "out", signal.SIGKILL)
    assert list(tmp_path.glob(".partial-*/stale.txt"))
    with create_directory_atomically(tmp_path / "out") as directory:
        (directory / "a.txt").write_text("complete")
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["a.txt", "out"]
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_next_run_removes_only_orphaned_temporary_files(tmp_path):
    (tmp_path / ".partial-notes.txt").write_text("notes")
    run_interrupted_writer("stage_file", tmp_path / "a.txt", signal.SIGKILL)
    assert len(list(tmp_path.iterdir())) == 2
    with stage_file(tmp_path / "a.txt") as temporary_path:
        temporary_path.write_text("complete")
        # Another process scans for orphaned temporary files during this write.
        assert run_interrupted_writer("stage_file", tmp_path / "b.txt", signal.SIGINT) != 0
    assert sorted(path.name for path in tmp_path.iterdir()) == [".partial-notes.txt", "a.txt"]


def test_second_writer_of_directory_is_rejected(tmp_path):
    with create_directory_atomically(tmp_path / "out") as directory:
        (directory / "a.txt").write_text("complete")
        with pytest.raises(InputError, match="Another process"):
            create_directory_atomically(tmp_path / "out").__enter__()
    assert (tmp_path / "out/a.txt").exists()


def test_directory_with_only_manifest_counts_as_empty(tmp_path):
    output = tmp_path / ("a" * 255)
    write_text(output / "old.txt", "old")
    (output / "old.txt").unlink()
    with create_directory_atomically(output) as directory:
        write_text(directory / "new.txt", "new")
    assert is_own_file(output / "new.txt")
