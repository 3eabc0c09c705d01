"""Runs on several devices and processes. Each recompiles, so only `make faults` runs them."""

import contextlib
import signal

import pytest

from tests.training.processes import (
    ROOMS_OVERRIDES,
    find_free_address,
    launch_training,
    read_logged_scalars,
    wait_for_success,
    wait_until,
)

pytestmark = pytest.mark.slow
OVERRIDES = ROOMS_OVERRIDES | {
    "precision": "float32",
    "stage1.steps": 5,
    "stage1.horizon": 5,
    "stage1.batch_size": 4,
    "stage1.learning_rate": 1e-4,
    "stage2.steps": 0,
    "log_every": 1,
}
SHARDED_OVERRIDES = OVERRIDES | {"shard_state": True}


@contextlib.contextmanager
def launch_two_processes(workdir, overrides):
    options = [f"--coordinator={find_free_address()}", "--process-count=2"]
    with (
        launch_training(workdir, overrides, *options, "--process-id=0", device_count=2) as first,
        launch_training(workdir, overrides, *options, "--process-id=1", device_count=2) as second,
    ):
        yield first, second


@pytest.fixture(scope="module")
def reference_workdir(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("reference_workdir") / "run"
    with launch_training(workdir, OVERRIDES) as process:
        wait_for_success(process)
    return workdir


def assert_same_losses(workdir, reference_workdir):
    for tag in ("loss/total", "gradient_norm"):
        assert read_logged_scalars(workdir, tag)[1] == pytest.approx(
            read_logged_scalars(reference_workdir, tag)[1], rel=1e-5
        ), tag
    assert read_logged_scalars(workdir, "loss/total") == pytest.approx(
        read_logged_scalars(reference_workdir, "loss/total"), rel=1e-2
    )


@pytest.mark.parametrize(
    ("device_count", "overrides"),
    [(4, OVERRIDES), (4, SHARDED_OVERRIDES), (3, OVERRIDES), (8, OVERRIDES)],
)
def test_multi_device_run_matches_one_device(reference_workdir, tmp_path, device_count, overrides):
    with launch_training(tmp_path / "run", overrides, device_count=device_count) as process:
        wait_for_success(process)
    assert f"on {2 if device_count == 3 else 4} x" in process.log_path.read_text()
    assert_same_losses(tmp_path / "run", reference_workdir)


@pytest.mark.parametrize("overrides", [OVERRIDES, SHARDED_OVERRIDES])
def test_two_process_run_resumes_in_one_process(reference_workdir, tmp_path, overrides):
    with launch_two_processes(tmp_path / "run", overrides | {"stage1.steps": 3}) as processes:
        for process in processes:
            wait_for_success(process)
    assert "on 4 x" in processes[0].log_path.read_text()
    assert len(list(tmp_path.glob("run/logs/stage1/events*"))) == 1
    with launch_training(tmp_path / "run", OVERRIDES) as process:
        wait_for_success(process)
    assert "resuming from step 3" in process.log_path.read_text()
    assert_same_losses(tmp_path / "run", reference_workdir)


def test_two_processes_stop_together_and_resume(tmp_path):
    workdir, overrides = tmp_path / "run", SHARDED_OVERRIDES | {"stage1.steps": 100_000}
    for process_index, signal_number, step in (
        (1, signal.SIGKILL, 3),
        (0, signal.SIGKILL, 2),
        (1, signal.SIGTERM, 2),
    ):
        step += max(read_logged_scalars(workdir, "loss/total"), default=0)
        with launch_two_processes(workdir, overrides) as processes:
            assert wait_until(
                lambda step=step: step + 2 in read_logged_scalars(workdir, "loss/total"),
                processes[0],
            ), processes[0].log_path.read_text()
            processes[process_index].send_signal(signal_number)
            statuses = [process.wait(200) for process in processes]
        assert all(statuses) and (signal_number == signal.SIGKILL or statuses == [143, 143])
    assert "resuming from step" in processes[0].log_path.read_text()
    assert (
        workdir / f"checkpoints/stage1/{max(read_logged_scalars(workdir, 'loss/total'))}"
    ).is_dir()
