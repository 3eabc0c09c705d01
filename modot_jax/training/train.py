"""The two-stage schedule: train stage one, train the refiner on its frozen weights, evaluate."""

import contextlib
import dataclasses
import logging
import zlib
from pathlib import Path

import jax
import numpy as np

from modot_jax import runtime
from modot_jax.config.schema import Config
from modot_jax.data.dataset import Dataset
from modot_jax.data.splits import open_for_training
from modot_jax.errors import InputError
from modot_jax.evaluation.evaluate import check_evaluation_config, evaluate_model
from modot_jax.io.array_writer import write_array
from modot_jax.io.intrinsics import log_camera
from modot_jax.io.safe_write import remove_own_file, write_json
from modot_jax.models.modot import MoDOT
from modot_jax.models.variables import Variables, flatten_variables, merge_variables
from modot_jax.ops.backend import Backend, get_backend, use_backend
from modot_jax.reports.report_io import REPORT_FILES, write_report
from modot_jax.reports.result import EvaluationResult
from modot_jax.training.loop import train_stage
from modot_jax.training.resume import read_max_image_pixels
from modot_jax.training.setup import (
    TrainingSetup,
    check_refiner_compatibility,
    create_training_setup,
    exclude_training_samples_from_val,
    restore_training_hashes,
)
from modot_jax.training.sharding import is_primary_process, shutdown_distributed, sync_processes
from modot_jax.training.workdir import get_checkpoint_root, lock_workdir
from modot_jax.weights.model_io import Model, ModelMetadata, TrainedHeads, write_model

_log = logging.getLogger(__name__)


def train(config: Config, workdir: Path, configure_process: bool = True) -> EvaluationResult | None:
    """Trains or resumes both stages, and writes model/ and its test metrics to `workdir`.

    Args:
        config: The run's settings. A resumed run must have those of its checkpoints.
        workdir: The directory for checkpoints, logs and results.
        configure_process: Whether to call `runtime.configure_runtime`, which changes global state.

    Returns:
        The evaluation on the test split, or None in every process but the primary one.

    Raises:
        InputError: If the config, the data or `workdir` is invalid, or if training diverges.
        StoppedError: After SIGTERM or SIGINT, once the current step is saved.
    """
    if configure_process:
        runtime.configure_runtime()
    with use_backend(_select_backend(config)):
        setup, test_set = _prepare_run(config, workdir)
        is_primary = is_primary_process()
        with lock_workdir(config, workdir) if is_primary else contextlib.nullcontext():
            sync_processes("workdir locked")

            model = _train_stage1(setup, workdir)
            stages = MoDOT(
                setup.architecture, with_boundaries=model.metadata.trained_heads.boundary
            ).stages
            if "refiner" in stages and setup.train_set.has_boundaries:
                model = _train_refiner(setup, workdir, model)
            _write_model_and_config(model, config, workdir)

            shutdown_distributed()  # The other processes exit while the primary one evaluates.
            return _evaluate_test_set(model, setup, test_set, workdir) if is_primary else None


def _train_stage1(setup: TrainingSetup, workdir: Path) -> Model:
    """Returns the stage-one model, or the `init_from` model if there is no step or checkpoint."""
    if not setup.train_set.has_boundaries:
        _log.info("The training split has no boundary labels: training depth only, and no refiner.")

    def create_model(variables: Variables) -> Model:
        heads = TrainedHeads(boundary=setup.with_boundaries, refiner=False)
        metadata = ModelMetadata(setup.architecture, setup.depth, heads, setup.training_images)
        return Model(
            metadata,
            {"stage1": merge_variables(setup.frozen_encoder, variables)},
            setup.training_hashes,
        )

    variables = train_stage(
        setup,
        workdir,
        group="stage1",
        directory_name="stage1",
        load_initial_variables=setup.load_pretrained_variables,
        frozen_weights={"stage1": setup.frozen_encoder} if setup.frozen_encoder else {},
        create_model=create_model,
    )
    if variables is not None:
        return create_model(variables)
    if setup.source_model is None:
        raise InputError(
            f"stage1.steps is 0, and {workdir} has no stage-one checkpoint. Set stage1.steps above "
            "0, or set init_from to a model directory."
        )
    if setup.config.stage2.steps:
        check_refiner_compatibility(setup, setup.source_model.metadata)
    return setup.source_model


def _train_refiner(setup: TrainingSetup, workdir: Path, model: Model) -> Model:
    """Returns `model` with a trained refiner, or unchanged if there is no step or checkpoint."""
    frozen_weights = {"stage1": model.weights["stage1"]}
    # A refiner is valid only for the stage-one weights that it was trained on.
    directory_name = f"stage2_on_{_compute_weights_crc32(frozen_weights['stage1']):08x}"

    def create_model(variables: Variables) -> Model:
        heads = TrainedHeads(boundary=True, refiner=True)
        metadata = dataclasses.replace(
            model.metadata, architecture=setup.architecture, trained_heads=heads
        )
        return Model(metadata, frozen_weights | {"refiner": variables}, setup.training_hashes)

    has_started = (get_checkpoint_root(setup.config, workdir) / directory_name).exists()
    if setup.config.stage2.steps and not (has_started or "refiner" in model.weights):
        _write_model_and_config(model, setup.config, workdir)  # Usable while the refiner trains.
    variables = train_stage(
        setup,
        workdir,
        group="stage2",
        directory_name=directory_name,
        load_initial_variables=lambda: model.weights.get("refiner"),
        frozen_weights=frozen_weights,
        create_model=create_model,
    )
    return model if variables is None else create_model(variables)


def _evaluate_test_set(
    model: Model, setup: TrainingSetup, test_set: Dataset, workdir: Path
) -> EvaluationResult:
    evaluation = setup.config.evaluation
    baseline_set = setup.train_set if evaluation.baselines else None
    result = evaluate_model(
        model, test_set, evaluation, name=str(workdir), train_dataset=baseline_set
    )
    write_json(workdir / "metrics.json", result.as_json())
    write_array(workdir / "samples.png", np.asarray(result.preview_image), compress_level=6)
    write_report([result], workdir / "report")
    return result


def _select_backend(config: Config) -> Backend:
    backend = get_backend()
    has_cudnn_kernel = backend.platform == "gpu" and backend.has_bfloat16_matmul
    if config.attention == "cudnn" and not (has_cudnn_kernel and config.precision == "bfloat16"):
        raise InputError(
            "attention=cudnn needs precision=bfloat16 and a GPU of compute capability 8.0 or more, "
            f"not {config.precision} on {jax.local_devices()[0].device_kind}. Set attention=xla."
        )
    return dataclasses.replace(backend, attention=config.attention)


def _prepare_run(config: Config, workdir: Path) -> tuple[TrainingSetup, Dataset]:
    """Opens and validates the splits before any compilation. Also returns the test split."""
    splits = open_for_training(config.data, config.loss.uses_instances)
    max_image_pixels = read_max_image_pixels(get_checkpoint_root(config, workdir))
    setup = create_training_setup(config, splits.train, splits.val, max_image_pixels)
    setup = exclude_training_samples_from_val(restore_training_hashes(setup, workdir / "model"))
    for dataset in filter(None, (setup.val_set, splits.test)):
        check_evaluation_config(dataset, config.evaluation, setup.depth, setup.training_images)
    sample = splits.train[0]
    log_camera(sample.name, sample.camera, sample.depth.shape)
    return setup, splits.test


def _compute_weights_crc32(variables: Variables) -> int:
    """Returns the weights' CRC-32. It names checkpoint directories, so it must not change."""
    checksum = 0
    for _, values in sorted(flatten_variables(variables).items()):
        checksum = zlib.crc32(np.ascontiguousarray(values).data, checksum)
    return checksum


def _write_model_and_config(model: Model, config: Config, workdir: Path) -> None:
    """Writes the model and config, and deletes stale results, in the primary process only."""
    if not is_primary_process():
        return
    for stale_name in ("metrics.json", "samples.png", *(f"report/{x}" for x in REPORT_FILES)):
        remove_own_file(workdir / stale_name)
    write_json(workdir / "config.json", dataclasses.asdict(config))
    write_model(model, workdir / "model")
