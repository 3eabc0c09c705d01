"""MoDOT in JAX: depth and occlusion boundaries from one image."""

from __future__ import annotations

from typing import TYPE_CHECKING

from modot_jax.errors import InputError

if TYPE_CHECKING:
    import os
    from collections.abc import Mapping
    from typing import Literal

    from modot_jax.api import ConfigSource, TrainingResult
    from modot_jax.inference.predictor import Predictor
    from modot_jax.reports.result import EvaluationResult

__all__ = ["InputError", "configure_process", "evaluate", "load", "load_extension", "train"]


def configure_process() -> None:
    """Applies the process-wide settings of `modot predict`. Call it before any use of JAX.

    It enables JAX's compilation cache, and allocates GPU memory on demand. On a CPU it makes JAX's
    calls synchronous, and makes glibc's heap keep freed memory. None of this can be undone.
    """
    from modot_jax import runtime

    runtime.configure_runtime(preallocate_gpu_memory=False)


def load(model: str | os.PathLike[str], precision: str = "float32") -> Predictor:
    """Opens "indoor", a model directory or `hf://owner/name`. `precision` may be "bfloat16".

    It changes no process-wide setting: see `configure_process`.

    Raises:
        InputError: If the model is missing or invalid, or `precision` is unknown.
    """
    # Imported here so that the command line and the data workers start without JAX.
    from modot_jax.inference.predictor import Predictor
    from modot_jax.weights.model_io import read_model

    return Predictor(read_model(model), precision)


def load_extension(path: str | os.PathLike[str]) -> None:
    """Runs a Python file, so that its datasets, losses and encoders are registered.

    Call it before `load` for a model with a custom encoder. `path` may also be a config file.

    Raises:
        InputError: If the file is missing, or raises an exception.
    """
    from pathlib import Path

    from modot_jax.config.loading import run_extension_file

    run_extension_file(Path(path).expanduser())


def train(
    config: ConfigSource,
    workdir: str | os.PathLike[str],
    *,
    overrides: Mapping[str, object] | None = None,
) -> TrainingResult:
    """Trains or resumes both stages, and evaluates them on the test split, as `modot train` does.

    It changes no process-wide setting: see `configure_process`. It logs to the "modot_jax" logger.
    Loader workers are spawned, so a script must call it under `if __name__ == "__main__":`. In a
    run of several processes, it shuts `jax.distributed` down before the evaluation.

    Args:
        config: A config file, a preset's name, a `ConfigDict` such as
            `modot_jax.config.default_config()`, or a frozen `Config`. It is not modified.
        workdir: The directory for the checkpoints, the logs, model/ and the scores.
        overrides: Values by dotted field name, such as {"stage1.steps": 100}.

    Returns:
        The `model_directory`, and the `evaluation` on the test split.

    Raises:
        InputError: If the config or the data is invalid, or `workdir` has checkpoints that were
            trained with other settings.
        modot_jax.errors.StoppedError: On SIGINT or SIGTERM, after a checkpoint was saved.
    """
    from modot_jax.api import train_model

    return train_model(config, workdir, overrides)


def evaluate(
    model: str | os.PathLike[str],
    config: ConfigSource,
    *,
    split: Literal["test", "val", "train", "all"] = "test",
    overrides: Mapping[str, object] | None = None,
    save_directory: str | os.PathLike[str] | None = None,
) -> EvaluationResult:
    """Scores a model on a split of the config's dataset, as `modot evaluate` does.

    It changes no process-wide setting: see `configure_process`.

    Args:
        model: A model directory, or `hf://owner/name`.
        config: As for `train`. Only its groups `data` and `evaluation` are used.
        split: The split to score.
        overrides: Values by dotted field name, such as {"evaluation.ods": False}.
        save_directory: If given, each prediction is written to STAGE/NAME.npz in it.

    Returns:
        The scores. `rows["stage1"].metrics` and `rows["refiner"].metrics` map metric names to
        values, and `as_json()` returns the contents of metrics.json.

    Raises:
        InputError: If the model, the config or the data is invalid.
    """
    from modot_jax.api import evaluate_from_config

    return evaluate_from_config(model, config, split, overrides, save_directory)
