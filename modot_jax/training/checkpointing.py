"""Saves and restores one stage's Orbax checkpoints, and the settings that produced them."""

import contextlib
import json
import logging
import time
import zlib
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import orbax.checkpoint as ocp
from etils import epath

from modot_jax import runtime
from modot_jax.errors import InputError, is_out_of_memory
from modot_jax.io import serialization
from modot_jax.io.decoding import wrap_read_errors
from modot_jax.io.safe_write import write_json
from modot_jax.io.serialization import get_stored_values
from modot_jax.training.sharding import is_primary_process, sync_processes
from modot_jax.training.train_step import TrainState

_log = logging.getLogger(__name__)

FORMAT_VERSION = 1
# Top-level key of an Orbax checkpoint to field of `TrainState`. Below "optimiser" is the state of
# `optax.adam` with a schedule, whose tuple structure is also part of the format.
_STATE_KEYS = {
    "step": "step",
    "skipped": "skipped_steps",
    "streak": "consecutive_nonfinite_steps",
    "variables": "variables",
    "optimiser": "opt_state",
    "average": "ema",
}
RECORD_FILE = "record.json"
_CHECKSUM_FILE = "checksums.json"
_MAX_CHECKPOINTS = 2
_CHUNK_BYTES = 1 << 22


class Checkpointer:
    """Saves asynchronously, and deletes an old checkpoint only once the new one is complete."""

    def __init__(self, directory: epath.Path) -> None:
        self.directory = directory
        self._is_local = "://" not in str(directory)  # Object stores have their own checksums.
        options = ocp.CheckpointManagerOptions(
            preservation_policy=ocp.checkpoint_managers.LatestN(_MAX_CHECKPOINTS),
            cleanup_tmp_directories=True,
        )
        self._manager = ocp.CheckpointManager(directory, options=options)
        self._checksum_executor = ThreadPoolExecutor(1)
        self._pending_save: Future[None] | None = None
        self.latest_step: int = self._manager.latest_step() or 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._checksum_executor.shutdown()
        with contextlib.suppress(Exception) if error_type else self._wrap_save_errors():
            self._manager.close()

    def read_settings(self) -> dict[str, Any] | None:
        """Returns the settings in record.json, or None if there is no checkpoint.

        Raises `InputError` if the file is unreadable or has another format version.
        """
        if not self.latest_step:
            return None
        with wrap_read_errors(path := self.directory / RECORD_FILE):
            record = json.loads(path.read_bytes())
            serialization.pop_format_version(record, FORMAT_VERSION, self.directory)
            return record["settings"]

    def write_settings(self, settings: Mapping[str, Any]) -> None:
        """Replaces record.json atomically, in the primary process only."""
        if is_primary_process():
            record = {"format_version": FORMAT_VERSION, "settings": settings}
            temporary_path = self.directory / f".{RECORD_FILE}.partial"
            temporary_path.write_text(json.dumps(record, indent=2) + "\n")
            temporary_path.replace(self.directory / RECORD_FILE)

    def save_state(self, step: int, state: TrainState) -> None:
        """Waits for the last save and starts a new one. Raises `InputError` if either fails."""
        self.check_pending_save()
        tree = _serialize_state(state)
        with self._wrap_save_errors():
            self._manager.save(step, args=ocp.args.StandardSave(tree), force=True)
        self._pending_save = self._checksum_executor.submit(self._write_checksums, step)
        self.latest_step = step

    def check_pending_save(self, block: bool = True) -> None:
        """Raises `InputError` if the last save failed. If `block`, first waits for it to finish."""
        if self._pending_save and (block or self._pending_save.done()):
            pending, self._pending_save = self._pending_save, None
            with self._wrap_save_errors():
                pending.result()
            runtime.release_free_memory()  # A save allocates several times the state's size.

    def restore_state(self, target: TrainState) -> TrainState:
        """Returns the newest valid checkpoint, with the shapes and shardings of `target`.

        Renames any newer, corrupt checkpoints. Raises `InputError` if all are corrupt.
        """
        errors_by_step: dict[int, str] = {}
        target_tree = _serialize_state(target)
        for step in sorted(self._manager.all_steps(), reverse=True):
            try:
                self._verify_checksums(step)
                tree = self._manager.restore(step, args=ocp.args.StandardRestore(target_tree))
            except Exception as error:  # Orbax and TensorStore raise many types.
                if is_out_of_memory(error):
                    raise
                errors_by_step[step] = (
                    f"{self.directory / str(step)} is corrupt: {str(error)[:300]}"
                )
                continue
            self._rename_corrupt_checkpoints(errors_by_step, step)
            self.latest_step = step
            return TrainState(**{_STATE_KEYS[key]: value for key, value in tree.items()})
        advice = (
            f"All checkpoints in {self.directory} are corrupt (steps {sorted(errors_by_step)}). "
            "Delete that directory to restart the stage from step 0."
        )
        raise InputError("\n".join([*errors_by_step.values(), advice]))

    def _rename_corrupt_checkpoints(self, errors_by_step: dict[int, str], valid_step: int) -> None:
        if not errors_by_step:
            return
        sync_processes("checkpoint restored")
        for step, message in errors_by_step.items() if is_primary_process() else ():
            name = f"damaged_{step}_{time.strftime('%Y%m%dT%H%M%S')}"
            _log.warning("%s\nRenaming it to %s, and using step %d.", message, name, valid_step)
            (self.directory / str(step)).rename(self.directory / name)
        sync_processes("corrupt checkpoints renamed")
        self._manager.reload()

    def _write_checksums(self, step: int) -> None:
        self._manager.wait_until_finished()
        if self._is_local and is_primary_process():
            directory = Path(self.directory, str(step))
            names = [
                p.relative_to(directory).as_posix() for p in directory.rglob("*") if p.is_file()
            ]
            write_json(
                directory / _CHECKSUM_FILE,
                {name: _compute_file_crc32(directory / name) for name in names},
            )

    def _verify_checksums(self, step: int) -> None:
        """Verifies each file's CRC-32, since Orbax detects only missing or truncated files."""
        directory = Path(self.directory, str(step))
        if self._is_local and (directory / _CHECKSUM_FILE).exists():
            for name, checksum in serialization.read_json(directory / _CHECKSUM_FILE).items():
                if _compute_file_crc32(directory / name) != checksum:
                    raise ValueError(f"the CRC-32 of {name} differs from {_CHECKSUM_FILE}")

    @contextlib.contextmanager
    def _wrap_save_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise InputError(
                f"Cannot save a checkpoint to {self.directory}: {str(error)[:500]}\nCheck "
                "the free disk space, and run the same command to resume from the last checkpoint."
            ) from error


def _serialize_state(state: TrainState) -> dict[str, Any]:
    """Returns the fields by stored key. A field that is None, such as no EMA, has no key."""
    stored = get_stored_values(state, _STATE_KEYS)
    return {key: value for key, value in stored.items() if value is not None}


def _compute_file_crc32(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            checksum = zlib.crc32(chunk, checksum)
    return checksum
