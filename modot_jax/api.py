"""Implements `modot_jax.train` and `modot_jax.evaluate`. `modot evaluate` calls the latter too."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from ml_collections import ConfigDict

from modot_jax.config import Config, load_config
from modot_jax.data.dataset import SPLITS
from modot_jax.data.splits import open_for_scoring, open_split
from modot_jax.errors import InputError
from modot_jax.io.intrinsics import log_camera
from modot_jax.reports.result import EvaluationResult

_log = logging.getLogger(__name__)

type ConfigSource = Config | ConfigDict | str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class TrainingResult:
    """The return value of `modot_jax.train`.

    Attributes:
        model_directory: The trained model, for `modot_jax.load` and `modot_jax.evaluate`.
        evaluation: Its scores on the test split, as `modot_jax.evaluate` returns them. In a run of
            several processes, it is None in all but process 0.
    """

    model_directory: Path
    evaluation: EvaluationResult | None


def train_model(
    source: ConfigSource, workdir: str | os.PathLike[str], overrides: Mapping[str, object] | None
) -> TrainingResult:
    """Trains and evaluates a model. `modot_jax.train` documents the arguments and errors."""
    config, directory = _resolve_config(source, overrides), Path(workdir).expanduser()
    with _restore_root_handlers():
        from modot_jax.training import train  # Orbax logs when it is imported.

        result = train.train(config, directory, configure_process=False)
    return TrainingResult(directory / "model", result)


def evaluate_from_config(
    model: str | os.PathLike[str],
    source: ConfigSource,
    split: str,
    overrides: Mapping[str, object] | None,
    save_directory: str | os.PathLike[str] | None,
) -> EvaluationResult:
    """Scores a model. `modot_jax.evaluate` documents the arguments and errors."""
    if split not in (*SPLITS, "all"):
        raise InputError(f"split must be one of {', '.join(SPLITS)} or all, not {split!r}.")
    config = _resolve_config(source, overrides)
    with _restore_root_handlers():
        dataset = open_for_scoring(config.data, split)
        train_dataset = open_split(config.data, "train") if config.evaluation.baselines else None
        sample = dataset.skip_extra_roles()[0]
        log_camera(sample.name, sample.camera, sample.depth.shape)

        # JAX is slow to import, so dataset errors are reported first.
        from modot_jax.evaluation.evaluate import check_target_unit, evaluate_model
        from modot_jax.weights.model_io import read_model

        loaded_model = read_model(model)
        if not loaded_model.training_hashes:
            _log.info("%s records no training samples, so none can be excluded.", model)
        check_target_unit(dataset, config.evaluation, loaded_model.metadata)
        return evaluate_model(
            loaded_model,
            dataset,
            config.evaluation,
            name=os.fspath(model),
            train_dataset=train_dataset,
            save_directory=None if save_directory is None else Path(save_directory).expanduser(),
        )


def _resolve_config(source: ConfigSource, overrides: Mapping[str, object] | None) -> Config:
    if isinstance(source, Config):
        if overrides:
            raise InputError(
                f"overrides={dict(overrides)!r} cannot be applied to a Config. Pass a ConfigDict, "
                "a file or a preset, not a Config."
            )
        return source
    if not isinstance(source, ConfigDict | str | os.PathLike):
        raise InputError(f"config must be a ConfigDict, a file or a preset's name, not {source!r}.")
    override_strings = {field: str(value) for field, value in (overrides or {}).items()}
    return load_config(
        source if isinstance(source, ConfigDict) else Path(source).expanduser(), override_strings
    )


@contextlib.contextmanager
def _restore_root_handlers() -> Iterator[None]:
    """Restores the root logger's handlers, since Orbax's Abseil logging adds one if it has none."""
    had_handlers = bool(logging.root.handlers)
    try:
        yield
    finally:
        if not had_handlers:
            for handler in list(logging.root.handlers):
                logging.root.removeHandler(handler)
