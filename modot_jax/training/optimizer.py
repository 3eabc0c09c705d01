"""Adam with gradient clipping and the paper's learning-rate schedule."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

from modot_jax import ops

_MAX_GRADIENT_NORM = 100.0
_FINAL_LEARNING_RATE_FRACTION = 0.1
_DECAY_POWER = 0.9
_ADAM_BETAS = (0.9, 0.999)


class Schedule(NamedTuple):
    """The learning-rate schedule. It is a traced argument, so a change needs no recompilation."""

    learning_rate: Any
    horizon: Any  # The step at which the learning rate has decayed to a tenth.
    warmup_steps: Any
    encoder_multiplier: Any  # Scales the encoder's learning rate.


def create_schedule(
    learning_rate: float, horizon: int, warmup_steps: int = 0, encoder_multiplier: float = 1
) -> Schedule:
    """Returns a schedule of 32-bit scalars. `horizon` and `warmup_steps` count updates."""
    return Schedule(
        np.float32(learning_rate),
        np.int32(horizon),
        np.int32(warmup_steps),
        np.float32(encoder_multiplier),
    )


def compute_learning_rate(schedule: Schedule, step: Any) -> Array:
    """Applies linear warmup and polynomial decay. The result is constant after the horizon."""
    # Subtract in integers: Optax's 1 - step / horizon can round below zero, and its power is then
    # NaN.
    remaining = jnp.maximum(schedule.horizon - step, 0) / schedule.horizon
    final_fraction = _FINAL_LEARNING_RATE_FRACTION
    decay = final_fraction + (1 - final_fraction) * remaining**_DECAY_POWER
    return schedule.learning_rate * decay * jnp.minimum((step + 1) / (schedule.warmup_steps + 1), 1)


def init_opt_state(params: Any) -> optax.OptState:
    """Returns the state of Adam with a schedule. Its structure is part of the checkpoint format."""
    return optax.adam(optax.constant_schedule(0)).init(params)


def update_params(
    schedule: Schedule, params: Any, opt_state: Any, gradients: Any, checksum: Array
) -> tuple[Any, optax.OptState, Array, Array]:
    """Clips `gradients` and takes one Adam step, unless their norm or `checksum` is not finite.

    Returns the new parameters and optimizer state, the norm before clipping, and whether the step
    was taken.
    """
    norm = jnp.sqrt(ops.sum_over_tree(gradients, jnp.square))
    is_finite, clip_factor = ops.insert_fusion_barrier(
        (jnp.isfinite(norm + checksum), jnp.minimum(_MAX_GRADIENT_NORM / norm, 1))
    )

    # Selecting between the old and the new state afterwards would keep both in memory. Instead the
    # gradients and updates are zeroed, and b1 = b2 = 1 leaves the moments unchanged.
    def mask_nonfinite_update(values: Any) -> Any:
        return jax.tree.map(lambda x: jnp.where(is_finite, x, 0), values)

    adam = optax.adam(
        functools.partial(compute_learning_rate, schedule),
        *(jnp.where(is_finite, beta, 1) for beta in _ADAM_BETAS),
    )
    clip_factors = ops.broadcast_like(clip_factor, gradients)
    gradients = mask_nonfinite_update(optax.tree.mul(clip_factors, gradients))
    updates, new_state = adam.update(gradients, opt_state)
    assert isinstance(updates, dict)
    if "encoder" in updates:
        updates["encoder"] = optax.tree.scale(schedule.encoder_multiplier, updates["encoder"])
    new_state = jax.tree.map(  # Its scalars are step counters.
        lambda new, old: new if new.ndim else jnp.where(is_finite, new, old), new_state, opt_state
    )
    return optax.apply_updates(params, mask_nonfinite_update(updates)), new_state, norm, is_finite
