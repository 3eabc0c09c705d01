"""Trains each variant of a sweep with each seed, in WORKDIR/VARIANT/seedN.

A finished run is repeated if its settings, data or source weights have changed.
"""

import dataclasses
import logging
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from modot_jax.config.schema import Config
from modot_jax.data.fingerprint import compute_content_fingerprint
from modot_jax.data.splits import open_for_training
from modot_jax.errors import InputError, is_out_of_memory
from modot_jax.io import serialization
from modot_jax.io.safe_write import (
    check_replaceable,
    hash_file,
    register_unrecorded_files,
    write_json,
)
from modot_jax.training.resume import has_same_score_settings
from modot_jax.training.sharding import clear_compiled_steps
from modot_jax.training.train import train
from modot_jax.training.workdir import get_checkpoint_root, has_stage_checkpoint, is_work_directory
from modot_jax.weights.model_io import compute_model_checksum, read_model

_log = logging.getLogger(__name__)

TABLE_FILE = "sweep.md"
SUMMARY_FILE = "sweep.json"
_INPUTS_FILE = "inputs.json"

type RunConfigs = Mapping[tuple[str, int], Config]  # By variant and seed.


def create_run_configs(variants: Mapping[str, Config], seeds: Iterable[int]) -> RunConfigs:
    """Returns the configs ordered by seed, so that an unfinished sweep covers every variant."""
    runs = {}
    for seed in seeds:
        for name, config in variants.items():
            checkpoint_dir = config.checkpoint_dir and f"{config.checkpoint_dir}/{name}/seed{seed}"
            runs[name, seed] = dataclasses.replace(config, seed=seed, checkpoint_dir=checkpoint_dir)
    return runs


def check_summary_files(workdir: Path) -> None:
    """Raises `InputError` before any training if the summary could not be written afterwards."""
    paths = [workdir / TABLE_FILE, workdir / SUMMARY_FILE]
    if not any(map(is_work_directory, workdir.glob("*/seed*"))):
        check_replaceable(paths)
    workdir.mkdir(parents=True, exist_ok=True)
    register_unrecorded_files(workdir, paths)
    check_replaceable(paths)


def train_unfinished_runs(
    runs: RunConfigs, workdir: Path, variant_names: Collection[str]
) -> list[str]:
    """Trains the runs of `variant_names` that have no current metrics.

    Continues after an `InputError` or an out-of-memory error, and returns their messages.
    """
    failures, tracker = [], _InputTracker()
    for (name, seed), config in runs.items():
        run_directory = _get_run_directory(workdir, name, seed)
        if name in variant_names and _read_current_metrics(run_directory, config, tracker) is None:
            _log.info("Training %s.", run_directory)
            try:
                tracker.clear_cache()  # The data may have changed during an earlier run.
                fingerprint = tracker.get_fingerprint(config)
                train(config, run_directory)
                _write_input_record(run_directory, fingerprint)
            except Exception as error:
                if not (isinstance(error, InputError) or is_out_of_memory(error)):
                    raise
                failures.append(f"{run_directory}: {error}")
                _log.error("%s", failures[-1])
            clear_compiled_steps()
    return failures


def read_finished_metrics(runs: RunConfigs, workdir: Path) -> dict[str, dict[int, dict[str, Any]]]:
    """Returns the contents of each current metrics.json, by variant and seed."""
    metrics_by_variant: dict[str, dict[int, dict[str, Any]]] = {name: {} for name, _ in runs}
    tracker = _InputTracker()
    for (name, seed), config in runs.items():
        if metrics := _read_current_metrics(
            _get_run_directory(workdir, name, seed), config, tracker
        ):
            metrics_by_variant[name][seed] = metrics
    return metrics_by_variant


class _InputTracker:
    """Fingerprints each distinct dataset once, since most runs of a sweep share theirs."""

    def __init__(self) -> None:
        self._fingerprints: dict[object, dict[str, Any]] = {}

    def get_fingerprint(self, config: Config) -> dict[str, Any]:
        key = config.data, config.loss.uses_instances, config.init_from
        if key not in self._fingerprints:
            self._fingerprints[key] = _compute_fingerprint(config)
        return self._fingerprints[key]

    def clear_cache(self) -> None:
        self._fingerprints.clear()

    def is_current(self, run_directory: Path, config: Config) -> bool:
        """Returns whether the run's metrics.json was computed from the present inputs."""
        path = run_directory / _INPUTS_FILE
        # Version 0.1.0 wrote no input record. `train` validates and scores the run again.
        if not path.exists():
            if has_stage_checkpoint(get_checkpoint_root(config, run_directory)):
                return False
            _log.warning("%s has no %s or checkpoint to verify its data.", run_directory, path.name)
            return True
        try:
            fingerprint = self.get_fingerprint(config)
        except InputError:
            return False  # `train` reports the error.
        return serialization.read_json(path) == _create_input_record(run_directory, fingerprint)


def _write_input_record(run_directory: Path, fingerprint: dict[str, Any]) -> None:
    write_json(run_directory / _INPUTS_FILE, _create_input_record(run_directory, fingerprint))


def _create_input_record(run_directory: Path, fingerprint: dict[str, Any]) -> dict[str, Any]:
    """Returns a run's input record, with a digest that detects a replaced metrics.json."""
    return fingerprint | {"metrics": hash_file(run_directory / "metrics.json")}


def _compute_fingerprint(config: Config) -> dict[str, Any]:
    splits = open_for_training(config.data, config.loss.uses_instances)
    return {
        "train": compute_content_fingerprint(splits.train, config.data),
        "test": compute_content_fingerprint(splits.test.skip_extra_roles(), config.data),
        "init_from": config.init_from and compute_model_checksum(read_model(config.init_from)),
    }


def _get_run_directory(workdir: Path, name: str, seed: int) -> Path:
    return workdir / name / f"seed{seed}"


def _read_current_metrics(
    run_directory: Path, config: Config, tracker: _InputTracker
) -> dict[str, Any] | None:
    """Returns None unless `run_directory` has a finished run with these settings and inputs."""
    if not (run_directory / "metrics.json").exists():
        return None
    is_same = has_same_score_settings(
        serialization.read_json(run_directory / "config.json"), config
    )
    is_same = is_same and tracker.is_current(run_directory, config)
    return serialization.read_json(run_directory / "metrics.json") if is_same else None
