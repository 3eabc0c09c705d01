"""Trains one stage: restores its state, and runs the loop with checkpoints and validation.

Steps are dispatched asynchronously. Only a checkpoint or the profiler waits for the latest step.
"""

import contextlib
import dataclasses
import functools
import itertools
import logging
import math
import shutil
import time
from collections.abc import Callable, Generator, Iterator
from pathlib import Path

import jax

from modot_jax import runtime
from modot_jax.config.schema import Config, StageConfig
from modot_jax.data.dataset import Batch
from modot_jax.data.input_pipeline import TrainingTransform, iterate_training_batches
from modot_jax.errors import StoppedError
from modot_jax.models.modot import MoDOT, get_stage_specs, is_encoder_path
from modot_jax.models.variables import Variables, create_abstract_variables, initialize_variables
from modot_jax.parallel import get_cpu_count
from modot_jax.training.checkpointing import Checkpointer
from modot_jax.training.feature_cache import FeatureCache
from modot_jax.training.metric_writer import MetricWriter
from modot_jax.training.preemption import PreemptionHandler, use_default_sigint_handler
from modot_jax.training.resume import record_or_check_settings
from modot_jax.training.setup import TrainingSetup
from modot_jax.training.sharding import DataParallelSharding, sync_processes
from modot_jax.training.train_step import (
    StepInputs,
    TrainState,
    TrainStepConfig,
    create_step_config,
    create_step_inputs,
    create_train_state,
)
from modot_jax.training.validation import Validator
from modot_jax.training.workdir import get_checkpoint_root
from modot_jax.weights.model_io import Model

_log = logging.getLogger(__name__)

_STEPS_BEFORE_PROFILE = 2
_MAX_WORKERS = 8
_BATCH_BYTES_PER_PIXEL = 9
_BATCHES_PER_WORKER = 3
_SHARED_MEMORY_DIRECTORY = Path("/dev/shm")


def train_stage(
    setup: TrainingSetup,
    workdir: Path,
    *,
    group: str,
    directory_name: str,
    load_initial_variables: Callable[[], Variables | None],
    frozen_weights: dict[str, Variables],
    create_model: Callable[[Variables], Model],
) -> Variables | None:
    """Trains one stage from its latest checkpoint to its configured number of steps.

    Args:
        setup: The run's config, data and model properties.
        workdir: The locked work directory.
        group: The config group, "stage1" or "stage2".
        directory_name: The stage's subdirectory of checkpoints/, logs/ and best/.
        load_initial_variables: Returns the variables that are not initialized randomly. It is
            called only if there is no checkpoint.
        frozen_weights: The variables of a frozen stage one or a frozen encoder, by stage.
        create_model: Builds the model to validate from the stage's variables.

    Returns:
        The stage's variables, or their EMA, as NumPy arrays. None if the stage has `steps` = 0
        and no checkpoint.

    Raises:
        InputError: If the checkpoints are corrupt or have other settings, or training diverges.
        StoppedError: After SIGTERM or SIGINT, once the current step is saved.
    """
    config = setup.config
    stage: StageConfig = getattr(config, group)
    checkpoint_directory = get_checkpoint_root(config, workdir) / directory_name
    log_directory = workdir / "logs" / directory_name
    if not stage.steps and not checkpoint_directory.exists():
        return None
    microbatch_size = stage.batch_size // stage.microbatches
    sharding = DataParallelSharding.from_batch_size(microbatch_size, config.shard_state)

    with Checkpointer(checkpoint_directory) as checkpointer:
        if not stage.steps and not checkpointer.latest_step:
            return None
        recorded = record_or_check_settings(setup, group, checkpointer)
        step_config = create_step_config(
            config, group, setup.architecture, setup.depth.max_depth, setup.with_boundaries,
            setup.train_set.scale,
        )  # fmt: skip
        # The recorded `average_steps` determines whether an EMA is stored. With `steps` = 0, the
        # config may differ from the record.
        step_config = dataclasses.replace(step_config, ema_steps=recorded[f"{group}.average_steps"])

        specs = get_stage_specs(step_config.model)[step_config.model.stages[-1]]
        if step_config.model.freeze_encoder:
            specs = {path: spec for path, spec in specs.items() if not is_encoder_path(path)}
        if checkpointer.latest_step:
            create_state = functools.partial(create_train_state, step_config)
            abstract_state = jax.eval_shape(create_state, create_abstract_variables(specs))
            state = checkpointer.restore_state(sharding.annotate_shardings(abstract_state))
            _log.info("%s: resuming from step %d.", group, checkpointer.latest_step)
        else:
            state = sharding.create_initial_state(
                step_config, initialize_variables(specs, config.seed, load_initial_variables())
            )
        steps = range(checkpointer.latest_step, stage.steps)

        validator = None
        if setup.val_set and config.validate_every and stage.steps:
            validator = Validator(
                config,
                setup.val_set,
                create_model,
                best_directory=workdir / "best" / directory_name,
                last_step=stage.steps,
                progress_path=log_directory / "validated.json",
            )
        if validator and steps.start and validator.is_due(steps.start):
            # Every process must call this collective, regardless of its `was_skipped` result.
            variables = sharding.fetch_variables(state.eval_variables)
            if validator.was_skipped(steps.start):
                validator.validate_step(steps.start, variables)

        if steps:
            _log_devices(group, sharding)
            inputs = create_step_inputs(config, group, recorded["horizon"], frozen_weights)
            with contextlib.closing(_create_batch_iterator(setup, group, steps)) as batches:
                state = _run_steps(
                    config, group, steps, step_config, state, inputs,
                    _add_cached_features(setup, step_config.model, batches),
                    sharding, checkpointer, validator, log_directory,
                )  # fmt: skip
        return sharding.fetch_variables(state.eval_variables)


def _run_steps(
    config: Config,
    group: str,
    steps: range,
    step_config: TrainStepConfig,
    state: TrainState,
    inputs: StepInputs,
    batches: Iterator[Batch],
    sharding: DataParallelSharding,
    checkpointer: Checkpointer,
    validator: Validator | None,
    log_directory: Path,
) -> TrainState:
    """Compiles the step and runs it once for each batch. `steps` holds zero-based indices."""
    inputs, first_batch = sharding.replicate_inputs(step_config, inputs), next(batches)
    _log.info("%s: compiling the training step. The first run may take minutes.", group)
    start_time = time.perf_counter()
    with use_default_sigint_handler():
        state = sharding.add_compute_params(step_config, state)
        run_step = sharding.compile_step(
            step_config, state, inputs, sharding.shard_batch(first_batch)
        )
        # Synchronize after compilation: the collectives of processes with a cache hit would
        # otherwise time out.
        sync_processes("step compiled")
    runtime.release_free_memory()

    preemption, profile_start = PreemptionHandler(), steps.start + _STEPS_BEFORE_PROFILE
    with preemption.handle_signals(), contextlib.ExitStack() as profiler_stack:
        _log.info("%s: compiled in %.1f s.", group, time.perf_counter() - start_time)
        start_time = time.perf_counter()
        with MetricWriter(group, log_directory, steps, config) as writer:
            # Dispatch is asynchronous, so each batch's transfer overlaps the previous step.
            for index, batch in zip(steps, itertools.chain([first_batch], batches), strict=True):
                if config.profile_steps and index == profile_start:
                    writer.flush_pending_metrics()
                    profiler_stack.enter_context(jax.profiler.trace(log_directory))
                state, report = run_step(state, inputs, sharding.shard_batch(batch))
                step = index + 1
                writer.add_step_report(step, batch, report)
                if config.profile_steps and step == profile_start + config.profile_steps:
                    writer.flush_pending_metrics()
                    profiler_stack.close()

                preemption.poll_sync_point(step)
                should_validate = validator and validator.is_due(step)
                is_checkpoint_due = step == steps.stop or step % config.checkpoint_every == 0
                if is_checkpoint_due or should_validate or preemption.should_stop():
                    writer.flush_pending_metrics()
                    checkpointer.save_state(step, state)
                if validator and should_validate and not preemption.should_stop():
                    variables = sharding.fetch_variables(state.eval_variables)
                    metrics = validator.validate_step(step, variables, preemption.should_stop)
                    writer.write_validation_metrics(step, metrics)
                    del variables  # Frees the host copy of the weights.
                checkpointer.check_pending_save(block=False)
                if preemption.should_stop():
                    break
        elapsed_seconds = time.perf_counter() - start_time
        _log.info("%s: %d steps in %.2f s.", group, step - steps.start, elapsed_seconds)
        checkpointer.check_pending_save()
    if preemption.stop_signal:
        raise StoppedError(
            f"{group} saved a checkpoint at step {step}. Run the same command to resume.",
            preemption.stop_signal,
        )
    return state


def _log_devices(group: str, sharding: DataParallelSharding) -> None:
    _log.info("%s: on %d x %s.", group, sharding.mesh.size, jax.devices()[0].device_kind)
    if sharding.mesh.size < jax.device_count():
        _log.warning(
            "Some devices are idle. Make %s.batch_size / microbatches a multiple of %d.",
            group, jax.device_count(),
        )  # fmt: skip


def _create_batch_iterator(setup: TrainingSetup, group: str, steps: range) -> Generator[Batch]:
    """Returns this process's shard of the batch of each of `steps`."""
    config = setup.config
    stage: StageConfig = getattr(config, group)
    image_size = setup.training_images.height, setup.training_images.width
    crop_height, crop_width = map(min, stage.crop or image_size, image_size)
    transform = TrainingTransform(
        (crop_height, crop_width),
        setup.train_set.depth_kind,
        setup.depth,
        config.data.random_flip,
        config.data.colour_jitter,
        config.loss.uses_instances,
    )
    worker_count = config.data.workers
    if worker_count is None:
        worker_count = _get_default_worker_count(stage.batch_size * math.prod(transform.crop))
    seed = 2 * config.seed + (group == "stage2")
    process_shard = jax.process_index(), jax.process_count()
    extra_sources = [
        (
            dataset,
            dataclasses.replace(
                transform,
                label_kind=dataset.depth_kind,
                has_unknown_scale=not (dataset.is_metric and setup.train_set.is_metric),
            ),
            weight,
        )
        for dataset, weight, _ in setup.extra_sets
    ]
    if extra_sources:
        transform = dataclasses.replace(transform, has_unknown_scale=False)
    return iterate_training_batches(
        setup.train_set,
        transform,
        stage.batch_size,
        seed,
        steps,
        worker_count,
        process_shard,
        extra_sources,
    )


def _add_cached_features(
    setup: TrainingSetup, model: MoDOT, batches: Iterator[Batch]
) -> Iterator[Batch]:
    """On a CPU, adds a frozen encoder's cached feature maps to each batch, if inputs repeat."""
    config, images = setup.config, setup.training_images
    is_single_cpu = jax.default_backend() == "cpu" and jax.process_count() == 1
    # The code of a custom encoder may change between runs, and is not part of the cache key.
    can_cache = model.freeze_encoder and is_single_cpu and not model.config.custom_encoder
    if not (can_cache and config.stage1.feature_cache_gb):
        return batches
    crop_height, crop_width = config.stage1.crop or (images.height, images.width)
    if config.data.colour_jitter or crop_height < images.height or crop_width < images.width:
        _log.info(
            "To cache the frozen encoder's features, set stage1.crop=None and "
            "data.colour_jitter=false."
        )
        return batches
    cache = FeatureCache(model, setup.frozen_encoder, int(config.stage1.feature_cache_gb * 1e9))
    return map(cache.add_feature_maps, batches)


def _get_default_worker_count(batch_pixel_count: int) -> int:
    """Returns the number of data loader processes."""
    if jax.default_backend() == "cpu":
        return 0  # The step uses every core, and one loader thread is fast enough.
    worker_count = min(get_cpu_count() - 1, _MAX_WORKERS)
    # Workers write batches to shared memory, whose size a container may limit.
    if _SHARED_MEMORY_DIRECTORY.is_dir():
        bytes_per_worker = batch_pixel_count * _BATCH_BYTES_PER_PIXEL * _BATCHES_PER_WORKER
        free_bytes = shutil.disk_usage(_SHARED_MEMORY_DIRECTORY).free
        worker_count = min(worker_count, free_bytes // bytes_per_worker)
    return worker_count
