"""The training step of both stages, with its state, static config and inputs."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from modot_jax import ops
from modot_jax.config.schema import Config
from modot_jax.data.augmentation import apply_color_jitter
from modot_jax.data.dataset import Batch
from modot_jax.geometry import DepthScale
from modot_jax.losses import Labels
from modot_jax.losses.depth import align_target_scale
from modot_jax.losses.registry import Objective
from modot_jax.models.config import ArchitectureConfig
from modot_jax.models.modot import MoDOT, get_stage_specs, merge_stages
from modot_jax.models.variables import (
    Variables,
    flatten_variables,
    merge_variables,
    unflatten_variables,
)
from modot_jax.training import optimizer

# The EMA's span is at most step / 10, so that it does not retain the initial weights.
_STEPS_PER_EMA_STEP = 10


class TrainState(NamedTuple):
    """The arrays that a step updates. `checkpointing.py` maps its fields to stored keys."""

    step: Array  # The number of batches consumed.
    skipped_steps: Array  # The number of updates skipped because of non-finite values.
    consecutive_nonfinite_steps: Array
    variables: Variables  # The variables of the stage being trained.
    opt_state: Any
    ema: Variables | None = None  # EMA of `variables`; None if `ema_steps` is 0.
    # Low-precision copies of parameters, by path, which the step reads instead. The optimizer's
    # kernels write them, which avoids a separate cast kernel per parameter. They are not
    # checkpointed.
    compute_params: dict[str, Array] | None = None

    @property
    def eval_variables(self) -> Variables:
        """The variables to validate and export: the EMA if there is one."""
        return self.ema or self.variables


class StepReport(NamedTuple):
    """The values that a step returns for logging."""

    scalars: dict[str, Array]
    # The (H, W) outputs for the batch's first image, before the update.
    depth: Array | None
    boundary: Array | None


@dataclasses.dataclass(frozen=True)
class TrainStepConfig:
    """The static arguments of `train_step`, which trains the last of `model.stages`."""

    model: MoDOT
    objective: Objective
    microbatches: int = 1
    ema_steps: int = 0


class StepInputs(NamedTuple):
    """The traced arguments that are constant throughout a run."""

    schedule: optimizer.Schedule
    key_data: Any  # `jax.random.key_data` of the run's seed.
    frozen_weights: dict[str, Variables]  # A frozen stage one, or a frozen encoder.


def create_step_config(
    config: Config,
    group: str,
    architecture: ArchitectureConfig,
    max_depth: float,
    with_boundaries: bool,
    label_scale: DepthScale = "metric",
) -> TrainStepConfig:
    """Returns the config for `group`, "stage1" or "stage2". `max_depth` is in model units."""
    stage = getattr(config, group)
    model = MoDOT(
        architecture,
        max_depth,
        with_boundaries,
        with_refiner=group == "stage2",
        max_drop_rate=config.model.max_drop_rate,
        dtype=config.precision,
        freeze_encoder=group == "stage1" and config.stage1.freeze_encoder,
    )
    objective = Objective(
        config.loss,
        boundary_weights=stage.boundary_weights if group == "stage1" else (1.0,),
        constraint_start=stage.constraint_start,
        labels_are_affine=label_scale == "affine_disparity",
    )
    return TrainStepConfig(model, objective, stage.microbatches, stage.average_steps)


def create_step_inputs(
    config: Config, group: str, horizon: int, frozen_weights: dict[str, Variables]
) -> StepInputs:
    """Returns the inputs for `group`, with a learning rate that decays until step `horizon`."""
    stage = getattr(config, group)
    schedule = optimizer.create_schedule(
        stage.learning_rate, horizon, stage.warmup_steps, config.stage1.encoder_rate_share
    )
    key_data = np.asarray(jax.random.key_data(jax.random.key(config.seed)))
    return StepInputs(schedule, key_data, frozen_weights)


def create_train_state(config: TrainStepConfig, variables: Variables) -> TrainState:
    """Returns the state at step 0. The first step overwrites the zero-initialized EMA."""
    zero = jnp.zeros((), jnp.int32)
    opt_state = optimizer.init_opt_state(variables["params"])
    ema = optax.tree.zeros_like(variables) if config.ema_steps else None
    return TrainState(zero, zero, zero, variables, opt_state, ema)


def cast_compute_params(config: TrainStepConfig, params: Any) -> dict[str, Array]:
    """Returns `TrainState.compute_params` for the parameters of the stage in training."""
    specs = get_stage_specs(config.model)[config.model.stages[-1]]
    dtypes = {path: specs[f"params/{path}"].compute_dtype for path in flatten_variables(params)}
    return {
        path: x.astype(dtypes[path])
        for path, x in flatten_variables(params).items()
        if dtypes[path] != "float32"
    }


def train_step(
    config: TrainStepConfig,
    state: TrainState,
    inputs: StepInputs,
    batch: Batch,
    gather: Callable[[Any], Any] = lambda params: params,
) -> tuple[TrainState, StepReport]:
    """Takes one optimizer step, or skips it if the loss, gradients or statistics are not finite.

    Where the parameters are sharded, `gather` returns them replicated.
    """
    params, batch_stats = state.variables["params"], state.variables["batch_stats"]
    layer_params = unflatten_variables(flatten_variables(params) | (state.compute_params or {}))
    compute_gradients = functools.partial(
        _compute_gradients, config, gather, layer_params, inputs, state.step
    )
    if config.microbatches == 1:
        gradients, new_stats, report = compute_gradients(batch_stats, batch, 0)
    else:
        gradients, new_stats, report = _accumulate_gradients(
            compute_gradients, config.microbatches, params, batch_stats, batch
        )

    with jax.named_scope("optimizer"):
        checksum = report.scalars["loss/total"] + ops.sum_over_tree(new_stats)
        params, opt_state, norm, is_finite = optimizer.update_params(
            inputs.schedule, params, state.opt_state, gradients, checksum
        )
        new_stats = jax.tree.map(
            jnp.where,
            ops.broadcast_like(is_finite.astype(jnp.float32), new_stats),
            new_stats,
            batch_stats,
        )
        variables = {"params": params, "batch_stats": new_stats}
        compute_params = state.compute_params and cast_compute_params(config, params)
        span = jnp.clip((state.step + 1) / _STEPS_PER_EMA_STEP, 1, config.ema_steps)
        ema = state.ema and optax.incremental_update(variables, state.ema, 1 / span)

    skipped_steps = state.skipped_steps + ~is_finite
    nonfinite_count = jnp.where(is_finite, 0, state.consecutive_nonfinite_steps + 1)
    update_count = state.step - state.skipped_steps
    scalars = report.scalars | {
        "gradient_norm": norm,
        "learning_rate": optimizer.compute_learning_rate(inputs.schedule, update_count),
        "skipped_steps": skipped_steps,
        "consecutive_nonfinite_steps": nonfinite_count,
    }
    new_state = TrainState(
        state.step + 1, skipped_steps, nonfinite_count, variables, opt_state, ema, compute_params
    )
    return new_state, report._replace(scalars=scalars)


def _compute_gradients(
    config: TrainStepConfig,
    gather: Callable[[Any], Any],
    params: Any,
    inputs: StepInputs,
    step: Array,
    batch_stats: Any,
    batch: Batch,
    microbatch_index: Array | int,
) -> tuple[Any, Any, StepReport]:
    """Returns the gradients, the new running statistics, and a report of the losses."""
    stage = config.model.stages[-1]
    with jax.named_scope("augmentation"):
        images = apply_color_jitter(batch.image, batch.color_jitter)
    key = jax.random.wrap_key_data(inputs.key_data)
    key = jax.random.fold_in(key, step * config.microbatches + microbatch_index)
    labels = Labels(
        batch.depth, batch.boundary, batch.boundary_valid_mask, batch.image, batch.instances
    )

    def compute_loss(params: Any) -> tuple[Array, Any]:
        trained = {stage: {"params": gather(params), "batch_stats": batch_stats}}
        outputs_by_stage, updated = config.model.apply(
            merge_stages(merge_variables(inputs.frozen_weights, trained)),
            images,
            train=True,
            feature_maps=batch.feature_maps,
            mutable="batch_stats",
            rngs={"drop_path": key},
        )
        outputs = outputs_by_stage[stage]
        with jax.named_scope("losses"):
            targets = labels
            if batch.has_unknown_scale is not None and outputs.depth is not None:
                depth = align_target_scale(outputs.depth, labels.depth, batch.has_unknown_scale)
                targets = labels._replace(depth=depth)
            terms = config.objective.compute_terms(
                outputs, targets, step, jax.random.fold_in(key, 1)
            )
            total = sum(terms.values(), jnp.zeros(()))
        scalars = {f"loss/{name}": value for name, value in (terms | {"total": total}).items()}
        maps = outputs.depth, outputs.boundary_probability
        report = StepReport(scalars, *jax.tree.map(lambda x: x[0], maps))
        new_stats = {name: updated["batch_stats"][stage][name] for name in batch_stats}
        return total, (new_stats, report)

    gradients, (new_stats, report) = jax.grad(compute_loss, has_aux=True)(params)
    return optax.tree.cast(gradients, jnp.float32), new_stats, report


def _accumulate_gradients(
    compute_gradients: Callable[..., Any], count: int, params: Any, batch_stats: Any, batch: Batch
) -> tuple[Any, Any, StepReport]:
    """Averages over `count` microbatches, each with its own losses and BatchNorm statistics."""

    def add_microbatch(carry: tuple[Any, Any], inputs: tuple[Batch, Array]) -> tuple[Any, Any]:
        gradients, new_stats, report = compute_gradients(carry[1], *inputs)
        return (optax.tree.add_scale(carry[0], 1 / count, gradients), new_stats), report

    # A microbatch takes every count-th sample, so that it spans the same devices as the batch.
    microbatches = jax.tree.map(lambda x: x.reshape(-1, count, *x.shape[1:]).swapaxes(0, 1), batch)
    (gradients, batch_stats), reports = jax.lax.scan(
        add_microbatch,
        (optax.tree.zeros_like(params), batch_stats),
        (microbatches, jnp.arange(count)),
    )
    first_report = jax.tree.map(lambda x: x[0], reports)
    return (
        gradients,
        batch_stats,
        first_report._replace(scalars=jax.tree.map(jnp.mean, reports.scalars)),
    )
