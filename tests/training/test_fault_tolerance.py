"""Recovery from kills, signals, corrupt files, non-finite steps and full disks."""

import itertools
import os
import resource
import shutil
import signal

import numpy as np
import psutil
import pytest

from modot_jax import cli
from modot_jax.training.sharding import DataParallelSharding
from modot_jax.weights.model_io import read_model
from tests.factories import assert_same_weights, write_folder_dataset
from tests.training.kill_resume import run_kill_resume_test
from tests.training.processes import (
    ROOMS_OVERRIDES,
    build_train_arguments,
    launch_training,
    read_logged_scalars,
    wait_for_exit,
    wait_until,
)

pytestmark = [pytest.mark.integration, pytest.mark.xdist_group("runs")]
STAGE1_OVERRIDES = ROOMS_OVERRIDES | {"stage2.steps": 0}
LONG_RUN_OVERRIDES = STAGE1_OVERRIDES | {
    "stage1.steps": 100_000,
    "checkpoint_every": 100_000,
    "log_every": 1,
}


def run_training(workdir, overrides=STAGE1_OVERRIDES, **extra_overrides):
    return cli.main(build_train_arguments(workdir, overrides | extra_overrides))


@pytest.fixture(scope="module")
def finished_workdir(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("finished_workdir")
    assert run_training(workdir) == 0
    return workdir


@pytest.fixture
def workdir_copy(finished_workdir, tmp_path):
    return shutil.copytree(finished_workdir, tmp_path / "workdir_copy")


def test_killed_run_resumes_bit_identically(tmp_path):
    phases = "stage1 saving", "between stages"
    run_count, kills_by_phase = run_kill_resume_test(tmp_path, 2, seed=0, phases=phases)
    assert (run_count, kills_by_phase) == (1, dict.fromkeys(phases, 1))


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGINT])
def test_signal_saves_checkpoint_and_stops_workers(tmp_path, signal_number):
    workdir = tmp_path / "run"
    with launch_training(workdir, LONG_RUN_OVERRIDES | {"data.workers": 1}) as process:
        assert wait_until(lambda: read_logged_scalars(workdir, "loss/total"), process), (
            process.log_path.read_text()
        )
        children = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, signal_number)
        assert process.wait(60) == 128 + signal_number, process.log_path.read_text()
        assert children and wait_for_exit(children)
    (step_directory,) = workdir.glob("checkpoints/stage1/[0-9]*")
    assert int(step_directory.name) == max(read_logged_scalars(workdir, "loss/total"))
    assert "Traceback" not in process.log_path.read_text()


def test_worker_exit_raises_error(tmp_path):
    workdir = tmp_path / "run"
    with launch_training(workdir, LONG_RUN_OVERRIDES | {"data.workers": 1}) as process:
        assert wait_until(lambda: read_logged_scalars(workdir, "loss/total"), process), (
            process.log_path.read_text()
        )
        for child in psutil.Process(process.pid).children():
            if "spawn_main" in " ".join(child.cmdline()):
                child.kill()
        assert process.wait(120) == 1
    assert "A data loader process has died" in process.log_path.read_text()


def test_corrupt_sample_error_names_file(tmp_path, capsys):
    root = write_folder_dataset(tmp_path / "data", 40)
    (root / "depth/room8.npy").write_text("no array")  # The dataset statistics skip this sample.
    overrides = {"data.root": root, "stage1.steps": 18, "data.workers": 1, "checkpoint_every": 99}
    assert run_training(tmp_path / "run", overrides) == 1
    errors = capsys.readouterr().err
    assert "compiled" in errors and "room8.npy" in errors


@pytest.mark.parametrize("corruption", ["bit flip", "truncated", "missing without checksums"])
def test_restore_skips_corrupt_checkpoint(finished_workdir, workdir_copy, capsys, corruption):
    newest = workdir_copy / "checkpoints/stage1/4"
    largest = max(newest.rglob("*"), key=lambda path: path.stat().st_size)
    data = bytearray(largest.read_bytes())
    data[len(data) // 2] ^= 1
    largest.write_bytes(data[:1000] if corruption == "truncated" else data)
    if corruption == "missing without checksums":
        largest.unlink()
        (newest / "checksums.json").unlink()
    assert run_training(workdir_copy) == 0
    assert f"{newest} is corrupt" in capsys.readouterr().err
    assert_same_weights(
        read_model(workdir_copy / "model").weights, read_model(finished_workdir / "model").weights
    )
    assert len(list(workdir_copy.glob("checkpoints/stage1/damaged_4_*"))) == 1


def test_failed_save_keeps_previous_checkpoint(workdir_copy, capsys):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        assert run_training(workdir_copy, STAGE1_OVERRIDES | {"stage1.steps": 6}) == 1
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Check the free disk space" in capsys.readouterr().err
    assert run_training(workdir_copy, STAGE1_OVERRIDES | {"stage1.steps": 6}) == 0
    assert "resuming from step 4" in capsys.readouterr().err


def test_nonfinite_steps_are_skipped_until_max_bad_steps(workdir_copy, capsys, monkeypatch):
    shard_batch, call_numbers = DataParallelSharding.shard_batch, itertools.count(1)
    nonfinite_calls = {2}  # Call 1 only provides the shapes for compilation.

    def shard_nonfinite_batch(self, batch):
        offset = np.float32(np.inf if next(call_numbers) in nonfinite_calls else 0)
        return shard_batch(self, batch._replace(color_jitter=batch.color_jitter + offset))

    monkeypatch.setattr(DataParallelSharding, "shard_batch", shard_nonfinite_batch)
    assert run_training(workdir_copy, STAGE1_OVERRIDES | {"stage1.steps": 6}) == 0
    assert "skipped step 5" in capsys.readouterr().err
    assert read_logged_scalars(workdir_copy, "skipped_steps")[6] == 1
    expected_weights = read_model(workdir_copy / "model").weights

    nonfinite_calls.update(range(100))
    assert run_training(workdir_copy, STAGE1_OVERRIDES | {"stage1.steps": 50}, max_bad_steps=3) == 1
    assert "3 consecutive steps failed, up to step 9" in capsys.readouterr().err
    # Resumes from step 8, which was saved between the non-finite steps.
    assert run_training(workdir_copy, STAGE1_OVERRIDES | {"stage1.steps": 8}) == 0
    assert_same_weights(read_model(workdir_copy / "model").weights, expected_weights)


def test_resume_from_external_checkpoint_dir(workdir_copy, tmp_path, capsys):
    checkpoint_dir = shutil.move(workdir_copy / "checkpoints", tmp_path / "checkpoint_dir")
    assert (
        run_training(
            workdir_copy, STAGE1_OVERRIDES | {"stage1.steps": 5}, checkpoint_dir=checkpoint_dir
        )
        == 0
    )
    assert "resuming from step 4" in capsys.readouterr().err
    assert (checkpoint_dir / "stage1/5").is_dir() and not (workdir_copy / "checkpoints").exists()
