"""Locks the work and checkpoint directories, and protects the files that a run did not write."""

import contextlib
import dataclasses
import datetime
import json
import platform
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import filelock
import jax
from etils import epath

from modot_jax.config.schema import Config
from modot_jax.errors import InputError, format_truncated_list
from modot_jax.io import serialization
from modot_jax.io.safe_write import (
    check_replaceable,
    is_empty_directory,
    list_temporary_files,
    register_unrecorded_files,
)
from modot_jax.reports.report_io import list_report_files
from modot_jax.training.checkpointing import RECORD_FILE
from modot_jax.weights.model_io import METADATA_FILE, WEIGHTS_FILE

_CHECKPOINT_LOCK_FILE = ".modot-checkpoints.lock"
_OWNER_FILE = ".modot-owner.json"
_HISTORY_FILE = "history.jsonl"
_LAUNCH_KEYS = {"time", "devices", "processes", "versions", "config"}
_RECORD_KEYS = {"format_version", "settings"}
_RESULT_FILES = ("config.json", "metrics.json", "samples.png")
_MODEL_FILES = (METADATA_FILE, WEIGHTS_FILE)
_LIBRARIES = (
    "modot-jax",
    "jax",
    "jaxlib",
    "flax",
    "optax",
    "orbax-checkpoint",
    "grain",
    "numpy",
    "pillow",
)


def get_checkpoint_root(config: Config, workdir: Path) -> epath.Path:
    """Returns the parent of the stages' checkpoint directories, as an absolute path or a URL."""
    root = epath.Path(config.checkpoint_dir or workdir / "checkpoints").expanduser()
    return root if "://" in str(root) else root.resolve()


@contextlib.contextmanager
def lock_workdir(config: Config, workdir: Path) -> Iterator[None]:
    """Locks `workdir` and the checkpoint root, and appends the launch to history.jsonl.

    Raises `InputError` if another run uses either one, or if the run would replace a file that it
    did not write or a model that it cannot rebuild.
    """
    busy_message = (
        f"Another run is using {workdir}. Choose another --workdir or, to train with both "
        "processes, pass --distributed to both."
    )
    with _hold_file_lock(workdir / ".lock", busy_message):
        _check_model_replaceable(config, workdir)
        output_files = _list_output_files(workdir)
        if not is_work_directory(workdir):
            _check_no_existing_outputs(workdir, output_files)
        root = get_checkpoint_root(config, workdir)
        _check_checkpoint_records(root)
        with _claim_checkpoint_root(root, workdir):
            register_unrecorded_files(workdir, output_files)
            check_replaceable(output_files)
            for directory in {path.parent for path in output_files}:
                for temporary_path in list_temporary_files(directory):  # Left by a killed run.
                    temporary_path.unlink(missing_ok=True)
            _record_launch(config, workdir)
            yield


def has_stage_checkpoint(root: epath.Path, stage_pattern: str = "stage*") -> bool:
    """Returns whether a directory under `root` that matches `stage_pattern` has a checkpoint."""
    return any(root.glob(f"{stage_pattern}/[0-9]*"))


def is_work_directory(directory: Path) -> bool:
    """Returns whether `directory` has a run's history.jsonl or, without one, its record.json."""
    history = directory / _HISTORY_FILE
    if history.is_file() and history.stat().st_size:
        with history.open("rb") as file:
            return _has_json_keys(file.readline(), _LAUNCH_KEYS)
    record_paths = directory.glob("checkpoints/stage*/record.json")
    return any(_has_json_keys(path.read_bytes(), _RECORD_KEYS) for path in record_paths)


@contextlib.contextmanager
def _hold_file_lock(path: Path, busy_message: str) -> Iterator[None]:
    """Holds a file lock, which the operating system releases if the process is killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path, blocking=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise InputError(busy_message) from None
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def _claim_checkpoint_root(root: epath.Path, workdir: Path) -> Iterator[None]:
    """Records `workdir` as the owner of `root`, and locks a local `root` until the exit.

    A root must have one owner, because each run deletes old checkpoints. The ownership expires if
    that directory is moved or deleted, so a run can resume on another machine.
    """
    workdir, is_local = workdir.resolve(), "://" not in str(root)
    if is_local and Path(root) == workdir / "checkpoints":
        yield  # `root` is covered by the work directory's lock.
        return
    busy_message = f"Another run is using checkpoint_dir {root}. Choose another checkpoint_dir."
    lock = _hold_file_lock(Path(root) / _CHECKPOINT_LOCK_FILE, busy_message)
    with lock if is_local else contextlib.nullcontext():
        owner = _read_owner(root)
        if is_local and root.name == "checkpoints" and is_work_directory(Path(root).parent):
            owner = owner or Path(root).parent
        if owner and is_work_directory(owner) and not owner.samefile(workdir):
            raise InputError(
                f"checkpoint_dir {root} belongs to the run in {owner}, and this run would prune "
                f"its checkpoints. Choose another checkpoint_dir, or resume with --workdir {owner}."
            )
        if owner != workdir:
            record = {"workdir": str(workdir), "checkpoint_dir": str(root)}
            (root / _OWNER_FILE).write_text(json.dumps(record) + "\n")
        yield


def _read_owner(root: epath.Path) -> Path | None:
    """Returns None if the record is absent or truncated, or was copied from another directory."""
    if (path := root / _OWNER_FILE).exists():
        with contextlib.suppress(KeyError, TypeError, ValueError):
            record = json.loads(path.read_bytes())
            if record["checkpoint_dir"] == str(root):
                return Path(record["workdir"])
    return None


def _has_json_keys(text: bytes, keys: set[str]) -> bool:
    try:
        values = json.loads(text)
    except ValueError:
        return False
    return isinstance(values, dict) and values.keys() >= keys


def _list_output_files(workdir: Path) -> list[Path]:
    """Returns every path that a run may replace, except for the checkpoints."""
    best_files = (*_MODEL_FILES, "validation.json")
    return [
        *(workdir / name for name in _RESULT_FILES),
        *list_report_files(workdir / "report"),
        *(workdir / "model" / name for name in _MODEL_FILES),
        *(
            stage / name
            for stage in _list_stage_directories(workdir / "best")
            for name in best_files
        ),
        *(stage / "validated.json" for stage in _list_stage_directories(workdir / "logs")),
    ]


def _list_stage_directories(directory: Path) -> list[Path]:
    return [*directory.glob("stage1"), *directory.glob("stage2_on_*")]


def _check_no_existing_outputs(workdir: Path, output_files: list[Path]) -> None:
    """Rejects a directory that is not a work directory but contains a run's output paths."""
    paths = [*output_files, workdir / "checkpoints"]
    history = workdir / _HISTORY_FILE
    if history.exists() and history.stat().st_size:
        paths.append(history)
    if existing := [path.relative_to(workdir) for path in paths if path.exists()]:
        raise InputError(
            f"{workdir} is not a work directory, and a run would replace its "
            f"{format_truncated_list(existing)}. Choose another --workdir."
        )


def _check_checkpoint_records(root: epath.Path) -> None:
    """Rejects a record.json that modot did not write. A killed run may have left an empty one."""
    for stage in (*root.glob("stage1"), *root.glob("stage2_on_*")):
        record = stage / RECORD_FILE
        if record.exists() and (text := record.read_bytes()) and b'"format_version"' not in text:
            raise InputError(
                f"{record} was not written by modot, and a run would replace it. Choose another "
                "checkpoint_dir."
            )


def _record_launch(config: Config, workdir: Path) -> None:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        with contextlib.suppress(metadata.PackageNotFoundError):  # When run from a checkout.
            versions[name] = metadata.version(name)
    launch = {
        "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "devices": f"{jax.device_count()} x {jax.devices()[0].device_kind}",
        "processes": jax.process_count(),
        "versions": versions,
        "config": dataclasses.asdict(config),
    }
    with (workdir / _HISTORY_FILE).open("a") as history:
        history.write(json.dumps(launch) + "\n")


def _check_model_replaceable(config: Config, workdir: Path) -> None:
    model_directory = workdir / "model"
    if not model_directory.exists() or is_empty_directory(model_directory):
        return
    source_directory = config.init_from and Path(config.init_from).expanduser().resolve()
    if model_directory.resolve() == source_directory or not _can_rebuild_model(config, workdir):
        raise InputError(
            f"{model_directory} exists, and this run would replace it. Choose another --workdir."
        )


def _can_rebuild_model(config: Config, workdir: Path) -> bool:
    """Returns whether each stage of model/ also exists in a checkpoint or in its `init_from`."""
    config_path, metadata_path = workdir / "config.json", workdir / "model" / METADATA_FILE
    if not config_path.exists():
        return False
    stored, root = serialization.read_json(config_path), get_checkpoint_root(config, workdir)
    try:
        has_stage1 = has_stage_checkpoint(root, "stage1") or bool(
            stored["init_from"] and not stored["stage1"]["steps"]
        )
        heads = (
            serialization.read_json(metadata_path)["trained_heads"]
            if metadata_path.exists()
            else {}
        )
        has_own_refiner = heads.get("refiner") and stored["stage2"]["steps"]
    except (KeyError, TypeError):  # Another program wrote these files.
        return False
    return has_stage1 and (not has_own_refiner or has_stage_checkpoint(root, "stage2_on_*"))
