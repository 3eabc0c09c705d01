"""Evaluates a stage on the validation split during training, and saves its best model."""

import contextlib
import dataclasses
import json
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from modot_jax.config.schema import Config
from modot_jax.data.dataset import Dataset, Sample, SampleRef
from modot_jax.data.splits import compute_size_fingerprint
from modot_jax.errors import InputError
from modot_jax.evaluation.evaluate import evaluate_model
from modot_jax.io import serialization
from modot_jax.io.safe_write import write_json
from modot_jax.metrics.depth import Metrics
from modot_jax.models.variables import Variables
from modot_jax.training.sharding import is_primary_process
from modot_jax.weights.model_io import METADATA_FILE, WEIGHTS_FILE, Model, read_model, write_model

_log = logging.getLogger(__name__)

_RECORD_FILE = "validation.json"


@dataclasses.dataclass(frozen=True)
class Validator:
    """Validates one stage, and keeps the model with the best `config.best_by` metric."""

    config: Config
    dataset: Dataset
    create_model: Callable[[Variables], Model]
    best_directory: Path
    last_step: int
    progress_path: Path  # A JSON file with the last validated step.

    def is_due(self, step: int) -> bool:
        """Returns whether `step` is the last one or a multiple of `validate_every`."""
        return step == self.last_step or step % self.config.validate_every == 0

    def was_skipped(self, step: int) -> bool:
        """Returns whether the run stopped after saving `step` and before validating it."""
        validated_step = (
            serialization.read_json(self.progress_path)["step"]
            if self.progress_path.exists()
            else 0
        )
        return self.is_due(step) and validated_step != step

    def validate_step(
        self, step: int, variables: Variables, should_stop: Callable[[], bool] = lambda: False
    ) -> Metrics:
        """Returns the metrics, or {} if `should_stop` interrupts or the process is not primary."""

        def read_sample(ref: SampleRef) -> Sample:
            if should_stop():
                raise InterruptedError
            return self.dataset.read(ref)

        if is_primary_process():
            with contextlib.suppress(InterruptedError):
                dataset = dataclasses.replace(self.dataset, read=read_sample)
                metrics = self._evaluate_and_save_best(step, variables, dataset)
                write_json(self.progress_path, {"step": step})
                return metrics
        return {}

    def _evaluate_and_save_best(self, step: int, variables: Variables, dataset: Dataset) -> Metrics:
        model = self.create_model(variables)
        metrics, measured_on = self._evaluate_model(model, dataset)
        best_metrics = self._get_best_metrics(dataset, measured_on)
        name: str = next(x for x in (self.config.best_by, "abs_rel", "f_score") if x in metrics)
        if name == "abs_rel" and self.dataset.scale == "affine_disparity":
            name = "ordinal_error"  # Such labels determine only the depth order.
        sign = -1 if name == "f_score" else 1
        if name not in best_metrics or sign * metrics[name] < sign * best_metrics[name]:
            (self.best_directory / _RECORD_FILE).unlink(missing_ok=True)
            write_model(model, self.best_directory)
            self._write_record(step, metrics, measured_on)
        split = "training samples" if measured_on["split"] == "train" else "the validation split"
        _log.info("Step %d: %s is %.4f on %s.", step, name, metrics[name], split)
        return metrics

    def _evaluate_model(self, model: Model, dataset: Dataset) -> tuple[Metrics, dict[str, Any]]:
        """Returns the metrics, and the samples and protocol that they depend on."""
        evaluation = dataclasses.replace(
            self.config.evaluation,
            flip=False, ods=False, sharpness=False, ibims_metrics=False, baselines=False,
        )  # fmt: skip
        result = evaluate_model(model, dataset, evaluation, quiet=True)
        fingerprint = compute_size_fingerprint(self.dataset.skip_extra_roles())
        measured_on = {"frames": fingerprint} | result.protocol
        measured_on |= {"split": result.split, "data_digests": result.data_digests}
        return result.rows[model.metadata.stages[-1]].metrics, measured_on

    def _get_best_metrics(self, dataset: Dataset, measured_on: dict[str, Any]) -> Metrics:
        """Returns the stored model's metrics under `measured_on`, or {} if there is no model.

        It evaluates that model again if its record is absent, or has other samples or protocol.
        """
        record = _read_record(self.best_directory / _RECORD_FILE)
        if not all((self.best_directory / name).exists() for name in (METADATA_FILE, WEIGHTS_FILE)):
            return {}
        if record and _is_comparable(record["measured_on"], measured_on):
            return record["metrics"]
        _log.info("Evaluating %s with the current validation settings.", self.best_directory)
        metrics, measured_on = self._evaluate_model(read_model(self.best_directory), dataset)
        self._write_record(record.get("step"), metrics, measured_on)
        return metrics

    def _write_record(
        self, step: int | None, metrics: Metrics, measured_on: dict[str, Any]
    ) -> None:
        record = {"step": step, "metrics": metrics, "measured_on": measured_on}
        write_json(self.best_directory / _RECORD_FILE, record)


def _read_record(path: Path) -> dict[str, Any]:
    if not path.exists():
        return {}
    record = serialization.read_json(path)
    if not all(isinstance(record.get(key), dict) for key in ("metrics", "measured_on")):
        raise InputError(
            f"{path} must have the objects metrics and measured_on. Delete it, and the next "
            f"validation evaluates the model in {path.parent} again."
        )
    return record


def _is_comparable(stored: dict[str, Any], measured_on: dict[str, Any]) -> bool:
    """Compares validation settings, ignoring protocol keys added after `stored` was written."""
    current = json.loads(json.dumps(measured_on))
    return all(stored.get(key, value) == value for key, value in current.items())
