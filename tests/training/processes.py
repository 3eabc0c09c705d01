"""Runs `modot train` with a small config in a subprocess, and reads its logs."""

import contextlib
import os
import signal
import socket
import struct
import subprocess
import sys
import time

import psutil
from tensorboardX.proto.event_pb2 import Event

from tests.factories import IMAGE_SIZE

# All tests share these values, so that their steps hit the compilation cache.
BASE_OVERRIDES = {
    "model.size": "nano",
    "stage1.steps": 4,
    "stage1.horizon": 4,
    "stage1.batch_size": 2,
    "stage1.learning_rate": 1e-3,
    "stage2.steps": 2,
    "stage2.horizon": 2,
    "stage2.batch_size": 2,
    "checkpoint_every": 2,
}
ROOMS_OVERRIDES = {
    "data.layout": "rooms",
    "data.rooms.image_size": IMAGE_SIZE,
    "data.rooms.train_count": 7,
    "data.rooms.test_count": 1,
    "model.max_depth": 10,
    "evaluation.ods": False,
}


def build_train_arguments(workdir, overrides):
    flags = [f"--config.{name}={value}" for name, value in (BASE_OVERRIDES | overrides).items()]
    return ["train", "--config=folder", f"--workdir={workdir}", *flags]


def create_environment(device_count):
    variables = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    return variables | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(device_count)}


def find_free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


@contextlib.contextmanager
def launch_training(workdir, overrides, *options, device_count=1):
    """Yields the process, with its output in `log_path`. Kills its process group on exit."""
    command = [sys.executable, "-c", "import sys, modot_jax.cli as c; sys.exit(c.main())"]
    log_path = workdir.with_name(f"{workdir.name}-{time.time_ns()}.log")
    with log_path.open("w") as output:
        process = subprocess.Popen(
            [*command, *build_train_arguments(workdir, overrides), *map(str, options)],
            stdout=output,
            stderr=output,
            env=create_environment(device_count),
            start_new_session=True,
        )
    process.log_path = log_path
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def wait_for_success(process):
    assert process.wait(1200) == 0, process.log_path.read_text()


def wait_until(condition, process, timeout_seconds=1200):
    """Returns True once `condition()` holds, or False if `process` exits first."""
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        if process.poll() is not None:
            return False
        assert time.monotonic() < deadline, process.log_path.read_text()
        time.sleep(0.003)
    return True


def wait_for_exit(processes):
    """Returns whether all exit within 30 s. Zombies count, since a container may not reap them."""

    def is_running(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    deadline = time.monotonic() + 30
    while any(map(is_running, processes)) and time.monotonic() < deadline:
        time.sleep(0.05)
    return not any(map(is_running, processes))


def read_logged_scalars(workdir, tag, stage="stage1"):
    """Returns the TensorBoard scalars of `tag` by step."""
    values = {}
    for path in sorted(workdir.glob(f"logs/{stage}*/events*")):
        data = path.read_bytes()
        while len(data) > 12 and (size := struct.unpack_from("<Q", data)[0]) + 16 <= len(data):
            event, data = Event.FromString(data[12 : 12 + size]), data[16 + size :]
            for value in event.summary.value:
                if value.tag == tag:
                    values[event.step] = value.simple_value
    return values
