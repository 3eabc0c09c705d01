"""The prediction options. The predictor, `modot predict` and `modot evaluate` share the defaults.

This module does not import JAX, so that `modot score` can resolve a protocol without it.
"""

import dataclasses
import difflib
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Final, Literal, TypedDict

import numpy as np

from modot_jax.errors import InputError

if TYPE_CHECKING:
    from modot_jax.weights.model_io import ModelMetadata

Resolution = Literal["auto", "native", "working"]
# (fx, fy, cx, cy) in pixels, optionally followed by (width, height); or a 3x3 camera matrix.
Intrinsics = Sequence[float] | Sequence[Sequence[float]] | np.ndarray
DEFAULT_RESOLUTION: Final = "working"


@dataclasses.dataclass(frozen=True)
class PredictOptions:
    """The options of `Predictor.__call__`, which documents them, and their default values."""

    refine: bool = True
    flip: bool = False
    sharpen: bool | None = None
    resolution: Resolution = DEFAULT_RESOLUTION
    fov_degrees: float | None = None
    intrinsics: Intrinsics | None = None
    correct_fov: bool = True

    def __post_init__(self) -> None:
        # A string such as "false" is truthy, and would enable the option.
        for name in ("refine", "flip", "sharpen", "correct_fov"):
            if isinstance(value := getattr(self, name), str):
                raise InputError(f"{name} must be True or False, not {value!r}.")


class PredictKeywords(TypedDict, total=False):
    """The fields of `PredictOptions` as keyword arguments, for type checkers."""

    refine: bool
    flip: bool
    sharpen: bool | None
    resolution: Resolution
    fov_degrees: float | None
    intrinsics: Intrinsics | None
    correct_fov: bool


def reject_unknown_options(unknown_names: Iterable[str]) -> None:
    """Raises `InputError` for the first of `unknown_names`, and suggests a similar option."""
    option_names = [field.name for field in dataclasses.fields(PredictOptions)]
    for unknown_name in unknown_names:
        matches = [name for name in option_names if name.startswith(unknown_name)]
        matches += difflib.get_close_matches(unknown_name, option_names)
        suggestion = f" Did you mean {matches[0]}?" if matches else ""
        if unknown_name == "precision":
            suggestion = " Pass it to modot_jax.load."
        raise InputError(
            f"The predictor has no option {unknown_name!r}.{suggestion} "
            f"Its options are {', '.join(option_names)}."
        )


def can_sharpen_depth(metadata: "ModelMetadata") -> bool:
    """Returns True if the model predicts both depth and boundaries."""
    return metadata.architecture.ablation.tasks == "both" and metadata.trained_heads.boundary


def should_sharpen_depth(metadata: "ModelMetadata", stage: str, requested: bool | None) -> bool:
    """Returns `requested` or, if it is None, the default for the depth of `stage`.

    The default is True, except for the output of a learned upsampler, which sharpening degrades,
    and for a model without boundaries.
    """
    if requested is not None:
        return requested
    is_upsampled = metadata.output_stride == 1 or (stage == "refiner" and metadata.has_upsampler)
    return can_sharpen_depth(metadata) and not is_upsampled
