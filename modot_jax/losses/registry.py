"""The training objective, and a `LossSpec` for each of its built-in or user-registered terms."""

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, get_args

import jax.numpy as jnp
from jax import Array

from modot_jax import registry
from modot_jax.config.schema import LossConfig
from modot_jax.errors import InputError
from modot_jax.geometry import DepthAmbiguity
from modot_jax.losses import Labels
from modot_jax.losses.boundary import (
    compute_balanced_cross_entropy,
    compute_obdc_loss,
    compute_smoothness_loss,
)
from modot_jax.losses.depth import (
    compute_affine_invariant_loss,
    compute_gradient_matching_loss,
    compute_scale_invariant_loss,
    compute_silog_loss,
)
from modot_jax.losses.ranking import compute_ranking_loss
from modot_jax.registry import SettingValues, create_settings

if TYPE_CHECKING:
    from modot_jax.models.interfaces import Outputs

# Ordered by increasing invariance.
INVARIANCES: tuple[DepthAmbiguity, ...] = get_args(DepthAmbiguity)

_TYPICAL_DEPTH = 3.0  # Mean indoor depth in meters, the scale that OBDCL was designed for.
_RESERVED_NAMES = ("total",)  # TensorBoard's tag for the sum is loss/total.


class LossInputs(NamedTuple):
    """The argument of a loss function. Maps are (B, H, W)."""

    depth: Any  # Predicted, float32, in model units. None for a network without a depth head.
    boundary_logits: tuple[Array, ...]  # Any side outputs, then the final one. May be empty.
    labels: Labels
    settings: Any  # An instance of `LossSpec.settings_type`, or None.
    step: Array  # The stage's step, from 0.
    key: Array  # A PRNG key that differs in each step.
    config: LossConfig
    boundary_weights: tuple[float, ...]  # One for each of `boundary_logits`.
    constraint_start: int
    labels_are_affine: bool  # The labels are disparity of unknown scale and shift.


@dataclasses.dataclass(frozen=True)
class LossSpec:
    """A term of the objective.

    Attributes:
        name: Its group under `config.loss.custom`, and its TensorBoard tag under loss/.
        compute: Returns the unweighted scalar loss. JAX traces and differentiates it.
        invariance: The per-image transform of the predicted depth that the loss does not
            constrain: "nothing", "scale", or "scale_and_shift" (in disparity). None if it does not
            compare depth with the depth labels. A model is metric only if an enabled loss declares
            "nothing".
        outputs: The predictions that it reads. It is skipped for a network that lacks them.
        settings_type: A dataclass, whose fields join `weight` under `config.loss.custom.NAME`.
    """

    name: str
    compute: Callable[[LossInputs], Array]
    _: dataclasses.KW_ONLY
    invariance: DepthAmbiguity | None
    outputs: Literal["depth", "boundaries", "both"] = "depth"
    settings_type: type | None = None


class EnabledLoss(NamedTuple):
    """A loss with its configured weight and settings."""

    spec: LossSpec
    weight: float
    weight_field: str | None  # The dotted config field. None if `compute` applies the weights.
    settings: SettingValues = SettingValues()


LOSSES: registry.Registry[LossSpec] = registry.LOSSES


def register_loss(spec: LossSpec) -> None:
    """Adds the group `config.loss.custom.NAME`. Its `weight` defaults to 0, which disables it.

    Raises:
        InputError: If the name is invalid or built in, or another field of `spec` is invalid.
    """
    if spec.name in _RESERVED_NAMES:
        raise InputError(f"The loss name {spec.name!r} is reserved. Choose another name.")
    if spec.invariance not in (*INVARIANCES, None):
        raise InputError(
            f"invariance must be None or one of {', '.join(INVARIANCES)}, not {spec.invariance!r}."
        )
    if spec.outputs not in ("depth", "boundaries", "both"):
        raise InputError(f"outputs must be depth, boundaries or both, not {spec.outputs!r}.")
    if spec.invariance and spec.outputs == "boundaries":
        raise InputError(f"outputs='boundaries' needs invariance=None, not {spec.invariance!r}.")
    if hasattr(spec.settings_type, "weight"):
        raise InputError(
            f"loss.custom.{spec.name}.weight exists for every loss. Remove the field `weight` "
            "from settings_type."
        )
    LOSSES.add_custom(spec)


def get_enabled_losses(config: LossConfig) -> tuple[EnabledLoss, ...]:
    """Returns the losses with a nonzero weight, in the order in which they are summed."""
    losses = []
    for name, spec in LOSSES.get_builtins().items():
        if spec.invariance:
            field = f"{name}_weight"
            losses.append(EnabledLoss(spec, getattr(config, field), f"loss.{field}"))
        else:
            losses.append(EnabledLoss(spec, 1.0, None))
    losses += [
        EnabledLoss(LOSSES[x.name], x.weight, f"loss.custom.{x.name}.weight", x.settings)
        for x in config.custom
    ]
    return tuple(loss for loss in losses if loss.weight)


def get_loss_invariance(config: LossConfig) -> DepthAmbiguity:
    """Returns the per-image transform to which all enabled depth losses are invariant."""
    invariances = [x.spec.invariance for x in get_enabled_losses(config) if x.spec.invariance]
    return min(invariances, key=INVARIANCES.index)


def constrains_scale(config: LossConfig) -> bool:
    """Returns True if an enabled loss constrains predicted depth to the unit of the labels."""
    return get_loss_invariance(config) == "nothing"


@dataclasses.dataclass(frozen=True)
class Objective:
    """The weighted sum of losses that a stage minimizes."""

    config: LossConfig
    boundary_weights: tuple[float, ...]  # With fewer outputs, the trailing weights apply.
    constraint_start: int = 0  # The first step with the constraint and its smoothness term.
    labels_are_affine: bool = False
    # Included in equality, so that registering a loss again invalidates its compiled steps.
    losses: tuple[EnabledLoss, ...] = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "losses", get_enabled_losses(self.config))

    def compute_terms(
        self, outputs: "Outputs", labels: Labels, step: Array, key: Array
    ) -> dict[str, Array]:
        """Returns each weighted scalar term by name, except those whose predictions are missing.

        Raises:
            InputError: If a loss function does not return a scalar.
        """
        is_available = {"depth": outputs.depth is not None, "boundaries": outputs.boundary_logits}
        is_available["both"] = all(is_available.values())
        terms = {}
        for spec, weight, _, values in self.losses:
            if not is_available[spec.outputs]:
                continue
            inputs = LossInputs(
                depth=outputs.depth,
                boundary_logits=outputs.boundary_logits,
                labels=labels,
                settings=create_settings(spec.settings_type, values, f"loss.custom.{spec.name}"),
                step=step,
                key=key,
                config=self.config,
                boundary_weights=self.boundary_weights,
                constraint_start=self.constraint_start,
                labels_are_affine=self.labels_are_affine,
            )
            loss = spec.compute(inputs)
            if loss is None or jnp.shape(loss):
                result = "None" if loss is None else f"shape {jnp.shape(loss)}"
                raise InputError(f"The loss {spec.name} must return a scalar, not {result}.")
            terms[spec.name] = weight * loss
        return terms


def _compute_boundary_loss(inputs: LossInputs) -> Array:
    masks = inputs.labels.boundary, inputs.labels.boundary_valid_mask
    background_weight = inputs.config.background_weight
    weights = inputs.boundary_weights[-len(inputs.boundary_logits) :]
    return jnp.asarray(
        sum(
            weight * compute_balanced_cross_entropy(logits, *masks, background_weight)
            for weight, logits in zip(weights, inputs.boundary_logits, strict=True)
        )
    )


def _compute_constraint_loss(inputs: LossInputs) -> Array:
    depth, config = inputs.depth, inputs.config
    masks = inputs.labels.boundary, inputs.labels.boundary_valid_mask
    if not constrains_scale(config):  # Otherwise a larger scale would lower this loss.
        depth = depth * (_TYPICAL_DEPTH / depth.mean((1, 2), keepdims=True))
    loss = config.constraint_weight * compute_obdc_loss(depth, *masks)
    if config.smoothness_weight:
        loss += config.smoothness_weight * compute_smoothness_loss(depth, *masks)
    return jnp.where(inputs.step >= inputs.constraint_start, loss, 0)


LOSSES.add_builtins(
    LossSpec("depth", lambda x: compute_silog_loss(x.depth, x.labels.depth), invariance="nothing"),
    LossSpec(
        "scale_invariant",
        lambda x: compute_scale_invariant_loss(x.depth, x.labels.depth),
        invariance="scale",
    ),
    LossSpec(
        "affine_invariant",
        lambda x: compute_affine_invariant_loss(x.depth, x.labels.depth),
        invariance="scale_and_shift",
    ),
    # The next two losses accept affine labels. They constrain the shift only weakly, so they are
    # declared invariant to it.
    LossSpec(
        "gradient",
        lambda x: compute_gradient_matching_loss(x.depth, x.labels.depth, x.labels_are_affine),
        invariance="scale_and_shift",
    ),
    LossSpec(
        "ranking",
        lambda x: compute_ranking_loss(x.depth, x.labels, x.config.pairs, x.key),
        invariance="scale_and_shift",
    ),
    LossSpec("boundary", _compute_boundary_loss, invariance=None, outputs="boundaries"),
    LossSpec("constraint", _compute_constraint_loss, invariance=None, outputs="both"),
)
