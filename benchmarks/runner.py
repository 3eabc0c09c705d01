"""Runs each benchmark row in a subprocess. Rows compile concurrently, but are timed exclusively."""

import contextlib
import functools
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import psutil

REPOSITORY = Path(__file__).resolve().parents[1]
LOCK_VARIABLE = "MODOT_BENCHMARK_LOCK"  # The parent process sets it to the lock file's path.
_MAX_ERROR_LENGTH = 3000

Shape = tuple[int, int]  # (height, width)
Result = dict[str, Any]  # A key's suffix is its unit: `_s` for seconds, `_gb` for 1e9 bytes.


class Row(NamedTuple):
    """One call of a benchmark function."""

    function_path: str  # "module.measure_name", relative to this package.
    arguments: tuple[Any, ...] = ()  # Literals, which are passed to the subprocess by `repr`.

    @property
    def name(self) -> str:
        """The name that `--only` matches, such as "inference large float32 480x640"."""
        words = ("x".join(map(str, x)) if isinstance(x, tuple) else str(x) for x in self.arguments)
        return " ".join([self.function_path.partition(".")[2].removeprefix("measure_"), *words])


def run_row(row: Row, environment: dict[str, str]) -> Result:
    """Runs `row` in a subprocess whose working directory and cache directory are empty.

    Returns the function's result, or {"error": the end of stderr} if the subprocess fails.
    """
    module_name, function_name = row.function_path.split(".")
    script = (
        f"import json, benchmarks.{module_name} as module; "
        f"print(json.dumps(module.{function_name}(*{row.arguments})))"
    )
    python_path = os.pathsep.join([str(REPOSITORY), os.environ.get("PYTHONPATH", "")])
    with tempfile.TemporaryDirectory() as directory:
        process = subprocess.run(
            [sys.executable, "-c", script],
            cwd=directory,
            env=os.environ | environment | {"XDG_CACHE_HOME": directory, "PYTHONPATH": python_path},
            capture_output=True,
            text=True,
        )
    if process.returncode:
        stderr = process.stderr.strip()[-_MAX_ERROR_LENGTH:]
        return {"error": stderr or f"exit status {process.returncode}"}
    return json.loads(process.stdout.splitlines()[-1])


@contextlib.contextmanager
def suspend_other_benchmarks() -> Iterator[None]:
    """Suspends the other rows' processes and their descendants. A no-op without `LOCK_VARIABLE`.

    The lock is held until this process exits, so its device memory is freed before the next row
    is timed.
    """
    if LOCK_VARIABLE not in os.environ:
        yield
        return
    _acquire_lock()
    with contextlib.ExitStack() as stack:
        processes = set(psutil.Process(os.getppid()).children(recursive=True))
        for process in processes - {psutil.Process()}:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()
                stack.callback(_resume_process, process)
        yield


@functools.cache  # The cached reference keeps the lock until the process exits.
def _acquire_lock() -> filelock.BaseFileLock:
    lock = filelock.FileLock(os.environ[LOCK_VARIABLE])
    lock.acquire()
    return lock


def _resume_process(process: psutil.Process) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        process.resume()
