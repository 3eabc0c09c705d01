"""Evaluation protocols: their defaults, their descriptions, and the paper's results under each."""

import dataclasses
import logging
import math
from typing import Any, Literal, NamedTuple, Self

from modot_jax.config.schema import EvaluationConfig
from modot_jax.data.dataset import Dataset
from modot_jax.data.registry import get_source_spec
from modot_jax.errors import InputError
from modot_jax.geometry import DepthFormat, DepthUnit
from modot_jax.inference.options import DEFAULT_RESOLUTION, PredictOptions
from modot_jax.metrics.depth import Metrics
from modot_jax.paper_datasets import NYUD_EIGEN_CROP, PAPER_DATASETS

_log = logging.getLogger(__name__)

_ZERO_SHOT_FACTOR = 3.7  # From the authors' script, which does not explain it.
_MODEL_ONLY_FIELDS = ("flip", "sharpen", "precision", "resolution")
_ALIGNMENT_DESCRIPTIONS = {
    "none": "Depth is compared as predicted, with no alignment.",
    "factor": "Predicted depth is multiplied by {factor:.6g}.",
    "median": "Each predicted depth map is scaled to the median of its ground truth.",
    "depth": "Each predicted depth map is scaled and shifted by a least-squares fit.",
    "disparity": "Each prediction is scaled and shifted by a least-squares fit in 1 / depth.",
}
# By `Dataset.scale`. The values are stored as "depth_unit", and compared between runs.
_TARGET_UNITS = {
    "metric": "metres",
    "one_unit": "relative",
    "up_to_scale": "relative",
    "affine_disparity": "affine",
}
_UNIT_DESCRIPTIONS = {
    "metres": "in metres",
    "relative": "in a relative unit",
    "affine": "from disparity of unknown shift, so only its order is valid",
}


class _ProtocolDefaults(NamedTuple):
    flip: bool = True
    depth_range: tuple[float, float] | None = None
    region: tuple[int, int, int, int] | None = None
    # None: native, unless training resized the images.
    resolution: Literal["native", "working"] | None = None
    sharpen: bool | None = False
    correct_fov: bool = False


_PROTOCOL_DEFAULTS = {
    "predict": _ProtocolDefaults(
        flip=PredictOptions.flip,
        resolution=DEFAULT_RESOLUTION,
        sharpen=PredictOptions.sharpen,
        correct_fov=PredictOptions.correct_fov,
    ),
    "paper": _ProtocolDefaults(),
    "newcrfs": _ProtocolDefaults(depth_range=(0.001, 10.0), region=NYUD_EIGEN_CROP),
    "mtinet": _ProtocolDefaults(flip=False),
    "authors_zero_shot": _ProtocolDefaults(),
    "xian": _ProtocolDefaults(flip=False, resolution="working"),
}


@dataclasses.dataclass(frozen=True)
class Protocol:
    """The dataset and the resolved settings of one evaluation."""

    settings: EvaluationConfig  # With the protocol's name and defaults filled in.
    dataset: Dataset
    model_depth: DepthFormat | None  # None for saved predictions.

    @classmethod
    def from_config(
        cls,
        settings: EvaluationConfig,
        dataset: Dataset,
        model_depth: DepthFormat | None,
        predicted_unit: DepthUnit,
        has_target_unit: bool = False,
    ) -> Self:
        """Resolves the fields of `settings` that are None.

        `has_target_unit` states that relative predictions are in the unit of the ground truth.
        Raises `InputError` if the alignment or the depth range is invalid for `dataset.scale`.
        """
        _check_depth_range(settings, dataset)
        spec = get_source_spec(dataset)
        name = settings.protocol or (
            "predict" if model_depth and not spec.is_published else "paper"
        )
        defaults = _PROTOCOL_DEFAULTS[name]
        is_xian, factor = name == "xian", settings.factor
        if is_xian and (max_depth := spec.zero_shot_max_depth):
            defaults = defaults._replace(depth_range=(0.001, max_depth))
        elif is_xian and dataset.is_metric and dataset.has_depth and not settings.depth_range:
            _log.warning(
                "The xian protocol has no maximum depth for layout %r, so all depth values are "
                "scored. Set evaluation.depth_range to apply one.", dataset.layout,
            )  # fmt: skip
        if name == "authors_zero_shot" and not (factor or settings.alignment):
            factor = _compute_zero_shot_factor(settings, model_depth)
        # OB-FUTURE's depth is relative, but all samples share one unit, which models trained on it
        # predict in.
        has_target_unit |= (predicted_unit == "metres" and dataset.is_metric) or (
            model_depth is not None and model_depth == spec.label_depth_format
        )
        alignment: Literal["none", "median", "disparity"] = "none" if has_target_unit else "median"
        is_disparity = dataset.scale == "affine_disparity"
        if is_xian or predicted_unit == "affine" or is_disparity:
            alignment = "disparity"
        if is_disparity and (factor or settings.alignment not in (None, "disparity")):
            raise InputError(
                'Ground truth with depth_scale="affine_disparity" can be scored only with --align '
                f"disparity, but the alignment is {settings.alignment or 'factor'!r}."
            )
        default_range = defaults.depth_range if dataset.is_metric else None
        settings = dataclasses.replace(
            settings,
            protocol=name,
            flip=defaults.flip if settings.flip is None else settings.flip,
            sharpen=defaults.sharpen if settings.sharpen is None else settings.sharpen,
            alignment=settings.alignment or ("factor" if factor else alignment),
            factor=factor,
            depth_range=settings.depth_range or default_range,
            region=settings.region or defaults.region,
            resolution=settings.resolution or defaults.resolution,
            ordinal_error=settings.ordinal_error or is_xian or is_disparity,
        )
        return cls(settings, dataset, model_depth)

    @property
    def converts_kind(self) -> bool:
        return self.settings.protocol != "authors_zero_shot"

    @property
    def corrects_fov(self) -> bool:
        return _PROTOCOL_DEFAULTS[self.settings.protocol or "paper"].correct_fov

    @property
    def pools_rmse(self) -> bool:
        return self.settings.protocol == "mtinet"

    @property
    def model_range(self) -> tuple[float, float] | None:
        """The range to which the "paper" protocol clips a model's depth, without `depth_range`."""
        depth = self.model_depth
        if depth is None or self.settings.protocol != "paper" or self.settings.depth_range:
            return None
        return depth.output_range

    def replace_settings(self, **changes: Any) -> Self:
        """Returns a copy with `changes` applied to `settings`."""
        return dataclasses.replace(self, settings=dataclasses.replace(self.settings, **changes))

    def serialize_settings(self) -> dict[str, Any]:
        """Returns the stored "protocol" object. Its keys and values are compared between runs."""
        fields = dataclasses.asdict(self.settings)
        fields = {"name": fields.pop("protocol"), **fields}
        omitted = ("baselines", "batch_size", *(() if self.model_depth else _MODEL_ONLY_FIELDS))
        return {name: value for name, value in fields.items() if name not in omitted} | {
            "depth_unit": _TARGET_UNITS[self.dataset.scale],
            "depth_kind": self.dataset.depth_kind,
            "model_unit": self.model_depth and self.model_depth.output_unit,
            "metres_per_model_unit": self.model_depth and self.model_depth.metres_per_unit,
            "predictions_clipped_to": self.settings.depth_range or self.model_range,
            "labels_resized_to_short_side": self.dataset.short_side_px,
            "labels_made_by_modot_jax": self.dataset.has_own_labels,
        }

    def describe_settings(self, with_depth: bool, with_boundaries: bool) -> list[str]:
        """Returns the sentences that describe the protocol in reports."""
        settings, sentences = self.settings, []
        if self.dataset.has_own_labels:
            sentences.append("modot-jax generated the labels, so this is not the paper's protocol.")
        if side := self.dataset.short_side_px:
            sentences.append(f"Images and labels are resized to a shorter side of {side} pixels.")
        if self.model_depth:
            sentences += self._describe_inference(self.model_depth)
        if settings.region:
            top, bottom, left, right = settings.region
            sentences.append(
                f"Only rows {top} to {bottom - 1} and columns {left} to {right - 1} are scored."
            )
        if with_depth:
            sentences += self._describe_depth_metrics()
        if with_boundaries:
            sentences += self._describe_boundary_metrics()
        return sentences

    def _describe_inference(self, model_depth: DepthFormat) -> list[str]:
        settings = self.settings
        flip = "with" if settings.flip else "without"
        size = "the model's working" if settings.resolution == "working" else "its native"
        sentences = [
            f"Each image runs at {size} size, {flip} flip averaging, in {settings.precision}."
        ]
        if settings.sharpen:
            sentences.append("Depth is sharpened along the predicted boundaries.")
        elif settings.sharpen is None:
            sentences.append("Depth is sharpened, unless it comes from a learned upsampler.")
        if self.corrects_fov:
            sentences.append("Depth is corrected for focal length as in `modot predict`.")
        if not model_depth.is_metric:
            sentences.append(f"The model's depth is {model_depth.output_unit}, not metres.")
        return sentences

    def _describe_depth_metrics(self) -> list[str]:
        settings = self.settings
        kind = "planar depth" if self.dataset.depth_kind == "planar" else "distance along the ray"
        unit = _UNIT_DESCRIPTIONS[_TARGET_UNITS[self.dataset.scale]]
        conversion = "converted" if self.converts_kind else "not converted"
        sentences = [
            f"The ground truth is {kind}, {unit}. Predictions of the other kind are {conversion}.",
            _ALIGNMENT_DESCRIPTIONS[settings.alignment or "none"].format(factor=settings.factor),
        ]
        if limits := settings.depth_range or self.model_range:
            suffix = ", and ground truth outside it is excluded" if settings.depth_range else ""
            sentences.append(
                f"Predictions are clipped to the range {limits[0]:g} to {limits[1]:g}{suffix}."
            )
        elif settings.alignment in ("depth", "disparity"):
            sentences.append("Each aligned prediction is clipped to the range of its ground truth.")
        suffix = ", except RMSE, which is pooled over all pixels" if self.pools_rmse else ""
        return [*sentences, f"Depth metrics are means over the images{suffix}."]

    def _describe_boundary_metrics(self) -> list[str]:
        settings = self.settings
        sentences = [
            f"Precision, recall and F-score compare probability ≥ {settings.boundary_threshold:g} "
            "with the ground truth at each pixel, and are means over the images."
        ]
        if settings.ods:
            sentences.append(
                f"ODS, OIS and AP follow the {settings.ods_variant} benchmark: "
                f"{settings.ods_thresholds} thresholds, {'with' if settings.nms else 'without'} "
                "non-maximum suppression, and one-to-one matches within "
                f"{settings.ods_max_distance:g} of the image diagonal."
            )
        return sentences


def is_scale_invariant(settings: EvaluationConfig) -> bool:
    """Returns whether unresolved `settings` request an alignment that fits each image's scale."""
    if settings.alignment is None:
        return settings.protocol == "xian" and not settings.factor
    return settings.alignment in ("median", "depth", "disparity")


def _check_depth_range(settings: EvaluationConfig, dataset: Dataset) -> None:
    has_no_unit = dataset.scale in ("up_to_scale", "affine_disparity")
    if settings.depth_range and dataset.has_depth and has_no_unit:
        raise InputError(
            f"evaluation.depth_range={settings.depth_range} requires ground truth with a unit, but "
            f'its depth_scale is "{dataset.scale}". Omit --depth-range, or specify the scale: for '
            "millimetres, --depth-scale 1000 in `modot score`, or data.png_units_per_metre=1000."
        )


def _compute_zero_shot_factor(settings: EvaluationConfig, model_depth: DepthFormat | None) -> float:
    """Returns the authors' depth factor, which maps the sigmoid to the test set's depth range."""
    expected = PAPER_DATASETS["ob_hypersim"].depth
    if model_depth not in (None, expected):
        raise InputError(
            "--protocol authors_zero_shot requires a model with OB-Hypersim's unit and depth "
            f"range, but the model has {model_depth}. Select another protocol."
        )
    if not settings.depth_range:
        raise InputError(
            "--protocol authors_zero_shot requires evaluation.depth_range, which is None. Use a "
            "zero-shot preset, or pass the test set's range as --depth-range MIN,MAX."
        )
    max_output = expected.max_depth * expected.output_scale
    return _ZERO_SHOT_FACTOR * settings.depth_range[1] / max_output


class _PublishedResult(NamedTuple):
    layout: str
    image_count: int
    settings: dict[str, Any]  # Overrides `_PAPER_SETTINGS`.
    metric_names: tuple[str, ...]
    stage1: tuple[float, ...] | None
    refiner: tuple[float, ...] | None


_PAPER_SETTINGS = {
    "protocol": "paper", "flip": True, "alignment": "none", "region": None, "depth_range": None,
}  # fmt: skip
_DEPTH = ("rmse", "abs_rel", "delta1")
_BOUNDARY = ("recall", "f_score")
_ODS = ("ods", "ois", "ap")
_IN_DOMAIN, _ZERO_SHOT = {"boundary_threshold": 0.7}, {"boundary_threshold": 0.5}
_AUTHORS_ODS = {
    "ods_variant": "authors", "ods_thresholds": 99, "ods_max_distance": 0.0075, "nms": True,
}  # fmt: skip
_AUTHORS_SCRIPT = {
    "protocol": "authors_zero_shot", "alignment": "factor", "depth_range": (0.001, 52.0),
    "factor": 3.7 * 52.0 / 305.0,
}  # fmt: skip
_PUBLISHED_RESULTS = (
    _PublishedResult(
        "ob_hypersim",
        3311,
        _IN_DOMAIN,
        ("rmse_model_units", *_DEPTH[1:], *_BOUNDARY),
        (0.6583, 0.2963, 0.5167, 0.8670, 0.5163),
        (0.6537, 0.2954, 0.5148, 0.8732, 0.5109),
    ),
    _PublishedResult(
        "ob_future",
        1865,
        _IN_DOMAIN,
        _DEPTH + _BOUNDARY,
        (0.3963, 0.0901, 0.9427, 0.9090, 0.6131),
        (0.3809, 0.0843, 0.9518, 0.9486, 0.5415),
    ),
    _PublishedResult(
        "nyud", 654, _IN_DOMAIN, _DEPTH + _BOUNDARY, (0.4174, 0.1169, 0.8741, 0.6287, 0.1729), None
    ),
    _PublishedResult(
        "nyud", 654, {"protocol": "mtinet", "flip": False}, ("rmse",), (0.4845,), (0.4830,)
    ),
    _PublishedResult("nyud_ocpp", 795, {}, _DEPTH, None, (0.4035, 0.1097, 0.8857)),
    _PublishedResult(
        "ibims1_or",
        100,
        _ZERO_SHOT | _AUTHORS_SCRIPT,
        (*_DEPTH, "recall"),
        (0.7702, 0.1977, 0.6747, 0.7807),
        (0.7739, 0.1929, 0.6822, 0.7830),
    ),
    _PublishedResult("ob_entityseg", 70, _ZERO_SHOT, _BOUNDARY, (0.7707, 0.3115), (0.7832, 0.3060)),
    _PublishedResult(
        "ob_entityseg", 70, _AUTHORS_ODS, _ODS, (0.683, 0.709, 0.553), (0.676, 0.704, 0.566)
    ),
    # Omits recall and F-score: both are near 0.03 for every method, which suggests a data loader
    # bug.
    _PublishedResult(
        "ob_diode", 50, _AUTHORS_ODS, _ODS, (0.707, 0.739, 0.621), (0.699, 0.736, 0.621)
    ),
)


def get_published_metrics(protocol: Protocol) -> dict[str, Metrics]:
    """Returns the paper's results with the large encoder, by stage.

    The result is empty unless the dataset and the settings are those of the paper.
    """
    dataset, settings = protocol.dataset, protocol.settings
    if dataset.has_own_labels or dataset.short_side_px or dataset.split != "test":
        return {}
    if settings.resolution == "working" or settings.sharpen:
        return {}
    defaults = _PAPER_SETTINGS if dataset.has_depth else {"flip": True, "region": None}
    by_stage: dict[str, Metrics] = {}
    for result in _PUBLISHED_RESULTS:
        is_same_data = (dataset.layout, len(dataset)) == (result.layout, result.image_count)
        if is_same_data and _has_settings(settings, defaults | result.settings):
            for stage, values in (("stage1", result.stage1), ("refiner", result.refiner)):
                if values:
                    metrics = zip(result.metric_names, values, strict=True)
                    by_stage.setdefault(stage, {}).update(metrics)
    return by_stage


def _has_settings(settings: EvaluationConfig, expected: dict[str, Any]) -> bool:
    return all(
        math.isclose(getattr(settings, name) or 0, value)
        if isinstance(value, float)
        else getattr(settings, name) == value
        for name, value in expected.items()
    )
