"""The config fields, as frozen dataclasses. The defaults are the paper's OB-Hypersim recipe.

A field is one `_field(default, description)` line. Descriptions are Markdown, with links relative
to docs/: `make docs` generates docs/configuration.md from them. A constructor raises `ValueError`
for an invalid value. `serialization.parse_record` adds the group's path and a period to it.
"""

import dataclasses
import functools
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from modot_jax.errors import InputError
from modot_jax.geometry import Camera, DepthKind, DepthScale
from modot_jax.io.intrinsics import CameraError, check_camera_parameters, parse_camera
from modot_jax.models.config import (
    ARCHITECTURES,
    DEFAULT_ENCODER,
    AblationConfig,
    ArchitectureConfig,
    CasmVariant,
    Tasks,
)
from modot_jax.registry import DATASETS, ENCODERS, LOSSES, Registry, SettingValues, create_settings

Precision = Literal["bfloat16", "float32"]
LabelSource = Literal["occlusions", "instances", "semantics", "depth_edges"]
ProtocolName = Literal["predict", "paper", "newcrfs", "mtinet", "authors_zero_shot", "xian"]

_MAX_ODS_THRESHOLDS = 999
_MAX_ODS_DISTANCE = 0.03


def get_choices(hint: Any) -> tuple[str, ...]:
    """Returns the values of a `Literal` or `Literal | None` annotation, and () for any other."""
    literals = [option for option in (hint, *get_args(hint)) if get_origin(option) is Literal]
    return get_args(literals[0]) if literals else ()


def _field(default: Any, description: str, *, minimum: int | None = None) -> Any:
    """Declares a field, like `dataclasses.field`. `minimum` applies to each element of a tuple."""
    metadata = {"description": description, "minimum": minimum}
    return dataclasses.field(default=default, metadata=metadata)


class _ConfigGroup:
    """The base of the config dataclasses, which enforces each field's `minimum`."""

    def __post_init__(self: Any) -> None:
        for field in dataclasses.fields(self):
            value, minimum = getattr(self, field.name), field.metadata.get("minimum")
            if value is None or minimum is None:
                continue
            if (min(value) if isinstance(value, tuple) else value) < minimum:
                raise ValueError(f"{field.name} must be at least {minimum}, not {value}")

    def _check_field(self, name: str, is_valid: bool, requirement: str) -> None:
        if not is_valid:
            raise ValueError(f"{name} must be {requirement}, not {getattr(self, name)!r}")


def _get_spec(registry: Registry[Any], name: str) -> Any:
    try:
        return registry[name]
    except InputError as error:
        raise InputError(str(error).removesuffix(".")) from None


@dataclasses.dataclass(frozen=True)
class CustomConfig:
    """The settings of a user-registered dataset or encoder."""

    name: str
    settings: SettingValues


@dataclasses.dataclass(frozen=True)
class CustomLossConfig(CustomConfig):
    """The settings and the weight of a user-registered loss."""

    weight: float

    def __post_init__(self) -> None:
        if self.weight < 0:
            raise ValueError(f"{self.name}.weight must be at least 0, not {self.weight}")


def _get_setting_values(entries: tuple[CustomConfig, ...], name: str) -> SettingValues:
    return next((entry.settings for entry in entries if entry.name == name), SettingValues())


@dataclasses.dataclass(frozen=True)
class ModelConfig(_ConfigGroup):
    """The network and its depth range. With `init_from`, both come from that model."""

    size: str = _field("large", "One of the [sizes](architecture.md#sizes).")
    pretrained: str | None = _field(
        "imagenet",
        "The [encoder weights](weights.md#imagenet-encoders): `imagenet`, `hf://owner/name`, a "
        "file, or None for random initialization.",
    )
    max_drop_rate: float = _field(0.3, "Stochastic depth rate of the last encoder block, below 1.")
    metres_per_unit: float = _field(1.0, "The model unit, if the labels are metric.")
    min_depth: float = _field(0.001, "In model units. Evaluation clips predictions to it.")
    max_depth: float | None = _field(
        None,
        "In model units. None selects the first of 10, 20, 50, 100, 200 and 500 that covers the "
        "labels.",
    )
    tasks: Tasks = _field("both", "The single-task [ablations](sweeps.md#the-networks-switches).")
    casm: CasmVariant = _field("whole", "The CASM [ablations](sweeps.md#the-networks-switches).")
    learned_upsampler: bool = _field(
        False, "Our addition to the refiner, for [sharper depth](training.md#the-improved-recipe)."
    )
    encoder: str = _field(
        DEFAULT_ENCODER,
        "A [registered encoder](extending.md#an-encoder), for which `size` sets only the decoder. "
        "The default keeps the encoder of `size`.",
    )
    custom: tuple[CustomConfig, ...] = _field(
        (), "The [settings](extending.md#settings) of the registered encoder NAME."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        AblationConfig(self.tasks, self.casm)  # Validates the combination.
        self._check_field("size", self.size in ARCHITECTURES, f"one of {', '.join(ARCHITECTURES)}")
        if self.learned_upsampler and ARCHITECTURES[self.size].decoder == "dpt":
            raise ValueError(f"size {self.size} has no refiner. Set learned_upsampler=false")
        if self.encoder != DEFAULT_ENCODER:  # Looking up a built-in encoder imports JAX.
            _get_spec(ENCODERS, self.encoder)
        self._check_field("max_drop_rate", 0 <= self.max_drop_rate < 1, "at least 0 and below 1")
        self._check_field("metres_per_unit", self.metres_per_unit > 0, "positive")
        self._check_field("min_depth", self.min_depth > 0, "positive")
        if self.max_depth is not None:
            requirement = f"above min_depth={self.min_depth}"
            self._check_field("max_depth", self.max_depth > self.min_depth, requirement)

    @property
    def architecture(self) -> ArchitectureConfig:
        """The entry of `ARCHITECTURES` for `size`, with the ablations and the encoder applied."""
        return dataclasses.replace(
            ARCHITECTURES[self.size],
            ablation=AblationConfig(self.tasks, self.casm, self.learned_upsampler),
            encoder=ARCHITECTURES[self.size].encoder
            if self.encoder == DEFAULT_ENCODER
            else self.encoder,
            encoder_settings=_get_setting_values(self.custom, self.encoder),
        )


_FOLDER_LAYOUT = "the [folder layout](data.md#your-own-dataset)"
_CAMERA_LAYOUTS = f"{_FOLDER_LAYOUT}, OB-FUTURE, HR-WSI and TUM"


@dataclasses.dataclass(frozen=True)
class DatasetMetadata(_ConfigGroup):
    """A dataset's depth format and camera. The field names are the keys of dataset.json."""

    png_units_per_metre: float | None = _field(
        None, f"1000 for depth PNGs in millimeters. For {_FOLDER_LAYOUT}."
    )
    depth_scale: DepthScale | None = _field(None, f"None means `metric`. For {_FOLDER_LAYOUT}.")
    depth_kind: DepthKind | None = _field(None, f"None means `planar`. For {_FOLDER_LAYOUT}.")
    fov_degrees: float | None = _field(None, f"Horizontal field of view. For {_CAMERA_LAYOUTS}.")
    intrinsics: tuple[float, ...] | None = _field(
        None,
        "fx, fy, cx, cy in pixels, followed for an off-center crop by the image's width and "
        f"height. For {_CAMERA_LAYOUTS}.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if (units := self.png_units_per_metre) is not None:
            if units < 1:
                raise ValueError(
                    f"png_units_per_metre must be at least 1, not {units}; for millimeters it is "
                    "1000"
                )
            if not self.is_metric:
                raise ValueError(
                    f"png_units_per_metre={units} requires metric depth, but depth_scale is "
                    f"{self.depth_scale}. Set one of them to None"
                )
        try:
            check_camera_parameters(self.fov_degrees, self.intrinsics)
        except CameraError as error:
            raise CameraError(str(error).removesuffix(".")) from None

    @property
    def is_metric(self) -> bool:
        return self.depth_scale in (None, "metric")

    def get_camera(self, height: int, width: int) -> Camera | None:
        """Returns the camera for an image of this size, or None if none is configured.

        Raises:
            CameraError: If `intrinsics` is inconsistent with the image size.
        """
        return parse_camera((height, width), self.fov_degrees, self.intrinsics)


@dataclasses.dataclass(frozen=True)
class RoomsConfig(_ConfigGroup):
    """The sample counts and image size of the `rooms` layout."""

    train_count: int = _field(1000, "Number of training samples.", minimum=1)
    val_count: int = _field(0, "Number of validation samples.", minimum=0)
    test_count: int = _field(100, "Number of test samples.", minimum=1)
    image_size: tuple[int, int] = _field((64, 96), "Height and width, in pixels.", minimum=1)


_SPLIT_LIST_FIELDS = {"train": "train_list", "val": "val_list", "test": "test_list"}


@dataclasses.dataclass(frozen=True)
class DataConfig(DatasetMetadata):
    """The dataset, its splits and the input pipeline."""

    layout: str = _field(
        "folder",
        "`folder`, `rooms`, `packed`, a [published dataset](datasets.md) or a "
        "[registered one](extending.md#a-dataset).",
    )
    root: str = _field("data", "The dataset's directory: see [data](data.md).")
    extra_roots: tuple[str, ...] = _field(
        (), "Folder or packed datasets to [mix into training](training.md#mixing-datasets)."
    )
    extra_weights: tuple[float, ...] = _field(
        (), "The sampling rate of each of `extra_roots`, relative to 1 for `root`."
    )
    train_list: str | None = _field(None, "A file that lists the training samples.")
    val_list: str | None = _field(None, "A file that lists the validation samples.")
    test_list: str | None = _field(None, "A file that lists the test samples.")
    val_count: int = _field(
        0, "Moves the last N training samples to the validation split.", minimum=0
    )
    hypersim_metadata: str | None = _field(
        None, "The directory of Hypersim's CSV files, if they are not under `root`."
    )
    train_labels: LabelSource | None = _field(
        None,
        "[Generates the training boundaries](labeling.md#command) as samples are read, instead of "
        "reading them from files.",
    )
    rooms: RoomsConfig = RoomsConfig()
    train_share: float = _field(
        1.0,
        "Fraction of the training samples to use. The random subset is the same for every `seed`, "
        "and contains the subset of any smaller fraction.",
    )
    short_side: int | None = _field(
        None,
        "Resizes training samples so that their shorter side has this many pixels. The model then "
        "runs images at that [working size](prediction.md#resolution).",
        minimum=1,
    )
    scored_short_side: int | None = _field(
        None, "Like `short_side`, for evaluated samples and their ground truth.", minimum=1
    )
    random_flip: bool = _field(True, "Augments with random horizontal flips.")
    colour_jitter: bool = _field(True, "Augments with color jitter.")
    workers: int | None = _field(
        None,
        "Number of loader processes. None means one thread on a CPU, and up to 8 processes with an "
        "accelerator, if their batches fit in `/dev/shm` (in Docker, raise `--shm-size`).",
        minimum=0,
    )
    custom: tuple[CustomConfig, ...] = _field(
        (), "The [settings](extending.md#settings) of the registered dataset NAME."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_field("train_share", 0 < self.train_share <= 1, "above 0 and at most 1")
        is_valid = (
            len(self.extra_weights) == len(self.extra_roots)
            and min(self.extra_weights, default=1) > 0
        )
        self._check_field(
            "extra_weights",
            is_valid,
            f"one positive number for each of extra_roots={self.extra_roots}",
        )
        if self.val_count and self.val_list:
            raise ValueError(
                f"set either val_count={self.val_count} or val_list={self.val_list}, not both"
            )
        spec, unsupported_fields = _get_spec(DATASETS, self.layout), []
        if not spec.accepts_depth_metadata:
            unsupported_fields += ["png_units_per_metre", "depth_scale", "depth_kind"]
        if not spec.accepts_camera:
            unsupported_fields += ["fov_degrees", "intrinsics"]
        if values := self._format_set_fields(*unsupported_fields):
            raise ValueError(
                f"the {self.layout} layout defines its own depth format or camera, and does not "
                f"accept {values}. Use None"
            )
        if not spec.accepts_split_lists and any(map(self.get_split_list, _SPLIT_LIST_FIELDS)):
            raise ValueError(
                f"the {self.layout} layout has its own splits, and does not accept "
                f"{self._format_set_fields(*_SPLIT_LIST_FIELDS.values())}. Use None"
            )
        if spec.settings_type:
            _ = self.settings  # Cached now, since a loader process has no registrations.

    @functools.cached_property
    def settings(self) -> Any:
        """An instance of the layout's `DatasetSpec.settings_type`, or None if it has none."""
        values = _get_setting_values(self.custom, self.layout)
        name = f"config.data.custom.{self.layout}"
        return create_settings(DATASETS[self.layout].settings_type, values, name)

    def get_split_list(self, split: str) -> Path | None:
        """Returns the path of the list file of "train", "val" or "test", or None if it is unset."""
        path = getattr(self, _SPLIT_LIST_FIELDS[split])
        return Path(path).expanduser() if path else None

    def _format_set_fields(self, *names: str) -> str:
        """Returns "name=value" for each of `names` that is not None, comma-separated."""
        values = {name: getattr(self, name) for name in names}
        return ", ".join(f"{name}={value}" for name, value in values.items() if value is not None)


@dataclasses.dataclass(frozen=True)
class PairsConfig(_ConfigGroup):
    """The ranking loss's pixel pairs per image. `edge`, `instance` and `boundary` must be
    multiples of 3.
    """

    random: int = _field(3000, "Number of uniformly sampled pairs.", minimum=0)
    edge: int = _field(
        0, "Pairs at image edges. US patent 11,367,206 claims training with these.", minimum=0
    )
    instance: int = _field(0, "Pairs guided by instance masks.", minimum=0)
    boundary: int = _field(0, "Pairs at labeled occlusion boundaries.", minimum=0)
    reach_px: int = _field(30, "Maximum distance from the edge or boundary, in pixels.", minimum=2)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.random + self.edge + self.instance + self.boundary:
            raise ValueError("random, edge, instance and boundary are all 0. Set one above 0")
        for name in ("edge", "instance", "boundary"):
            self._check_field(name, getattr(self, name) % 3 == 0, "a multiple of 3")


@dataclasses.dataclass(frozen=True)
class LossConfig(_ConfigGroup):
    """The weights of the [paper's losses](training.md#losses-and-optimizer) and of the
    [losses for relative depth](relative.md#the-losses).
    """

    depth_weight: float = _field(1.2, "SILog, which needs labels in one unit.", minimum=0)
    scale_invariant_weight: float = _field(0.0, "The scale-invariant log loss.", minimum=0)
    affine_invariant_weight: float = _field(0.0, "MiDaS's affine-invariant loss.", minimum=0)
    gradient_weight: float = _field(0.0, "The multi-scale gradient matching loss.", minimum=0)
    ranking_weight: float = _field(0.0, "The pairwise ranking loss.", minimum=0)
    pairs: PairsConfig = PairsConfig()
    background_weight: float = _field(
        1.1, "Non-boundary pixels in the boundary loss: the paper's λ.", minimum=0
    )
    constraint_weight: float = _field(0.1, "The constraint loss, OBDCL.", minimum=0)
    smoothness_weight: float = _field(0.0, "The constraint loss's smoothness term.", minimum=0)
    custom: tuple[CustomLossConfig, ...] = _field(
        (),
        "The `weight` and the settings of the [registered loss](extending.md#a-loss) NAME. "
        "`weight` defaults to 0, which disables it.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        depth_loss_weights = [
            self.depth_weight,
            self.scale_invariant_weight,
            self.affine_invariant_weight,
            self.gradient_weight,
            self.ranking_weight,
            *(loss.weight for loss in self.custom if _get_spec(LOSSES, loss.name).invariance),
        ]
        if not any(depth_loss_weights):
            fields = [f"custom.{name}.weight" for name, x in LOSSES.custom.items() if x.invariance]
            raise ValueError(
                "every depth loss has weight 0. Set one above 0, such as "
                f"{', '.join([*fields, 'depth_weight'])} or scale_invariant_weight"
            )

    @property
    def uses_instances(self) -> bool:
        """Whether training reads instance masks."""
        return bool(self.ranking_weight and self.pairs.instance)


_STEPS_DESCRIPTION = "Number of training steps. 0 leaves the stage unchanged."
_CROP_DESCRIPTION = (
    "Height and width, limited to the median image size, which is also what None means. Smaller "
    "images are padded."
)
_LEARNING_RATE_DESCRIPTION = "The learning rate at step 0, without warmup."


@dataclasses.dataclass(frozen=True)
class StageConfig(_ConfigGroup):
    """The schedule and batches of a training stage. Stage two trains the refiner."""

    steps: int = _field(20_000, _STEPS_DESCRIPTION, minimum=0)
    batch_size: int = _field(8, "The global batch size, over all devices.", minimum=1)
    microbatches: int = _field(
        1,
        "[Accumulates gradients](scaling.md#gradient-accumulation) over N parts of each batch.",
        minimum=1,
    )
    crop: tuple[int, int] | None = _field(None, _CROP_DESCRIPTION, minimum=1)
    learning_rate: float = _field(3e-4, _LEARNING_RATE_DESCRIPTION, minimum=0)
    horizon: int | None = _field(
        None, "The step at which the learning rate reaches a tenth. None means `steps`.", minimum=1
    )
    warmup_steps: int = _field(0, "Steps of linear learning rate warmup.", minimum=0)
    average_steps: int = _field(
        0,
        "The model is an EMA of the weights over about N steps, and at most a tenth of the steps "
        "so far. 0 disables the EMA.",
        minimum=0,
    )
    constraint_start: int = _field(0, "The first step with the constraint loss.", minimum=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        requirement = f"a divisor of batch_size={self.batch_size}"
        self._check_field("microbatches", self.batch_size % self.microbatches == 0, requirement)


@dataclasses.dataclass(frozen=True)
class StageOneConfig(StageConfig):
    """Stage one trains the encoder and both decoders."""

    steps: int = _field(50_000, _STEPS_DESCRIPTION, minimum=0)
    crop: tuple[int, int] | None = _field((320, 320), _CROP_DESCRIPTION, minimum=1)
    learning_rate: float = _field(3e-5, _LEARNING_RATE_DESCRIPTION, minimum=0)
    encoder_rate_share: float = _field(1.0, "The encoder's learning rate multiplier.", minimum=0)
    freeze_encoder: bool = _field(False, "Trains [only the decoder](training.md#a-frozen-encoder).")
    feature_cache_gb: float = _field(
        10.0, "The limit of a frozen encoder's feature cache. 0 disables it.", minimum=0
    )
    boundary_weights: tuple[float, float, float, float, float] = _field(
        (0.1, 0.3, 0.3, 0.5, 2.3),
        "Loss weights of the four side outputs, coarse to fine, then of the final output.",
        minimum=0,
    )


@dataclasses.dataclass(frozen=True)
class EvaluationConfig(_ConfigGroup):
    """Inference and metrics for evaluation. For `flip`, `sharpen`, `resolution`, `alignment`,
    `factor` and `depth_range`, None selects the protocol's value.
    """

    protocol: ProtocolName | None = _field(
        None,
        "One of the [protocols](evaluation.md#protocols). None means `predict` for a model on your "
        "own data or the rendered rooms, and `paper` otherwise, as on a published dataset.",
    )
    flip: bool | None = _field(None, "Blends in a prediction on the horizontally flipped image.")
    sharpen: bool | None = _field(
        None,
        "[Moves depth discontinuities](prediction.md#sharpening) onto the predicted boundaries "
        "first, if the model predicts them.",
    )
    resolution: Literal["native", "working"] | None = _field(
        None, "Runs images at their own size, or at the model's working size."
    )
    alignment: Literal["none", "factor", "median", "depth", "disparity"] | None = _field(
        None,
        "How predictions are aligned to the ground truth. If the protocol sets none: `disparity` "
        "if either is affine, else `median` unless both have the same unit.",
    )
    factor: float | None = _field(None, "Multiplies the predicted depth.")
    depth_range: tuple[float, float] | None = _field(
        None, "Minimum and maximum. Clips predictions, and excludes ground truth outside it."
    )
    region: tuple[int, int, int, int] | None = _field(
        None, "Scores only this (top, bottom, left, right) crop. Bottom and right are exclusive."
    )
    sharpness: bool = _field(True, "The depth's [boundary F1 and flying pixels](metrics.md).")
    ordinal_error: bool = _field(False, "The percentage of [misordered pixel pairs](metrics.md).")
    ordinal_tolerances: tuple[float, float] = _field(
        (0.03, 0.03),
        "Relative differences within which two target, and two predicted, depths count as equal.",
        minimum=0,
    )
    ibims_metrics: bool = _field(
        False, "iBims-1's [boundary, planarity and directed errors](metrics.md)."
    )
    boundary_threshold: float = _field(0.7, "The probability threshold of the exact-pixel metrics.")
    ods: bool = _field(True, "Computes ODS, OIS and AP.")
    ods_variant: Literal["classic", "authors"] = _field(
        "classic", "The [variant](metrics.md) of the ODS benchmark."
    )
    ods_thresholds: int = _field(
        99, f"Number of probability thresholds, at most {_MAX_ODS_THRESHOLDS}.", minimum=1
    )
    ods_max_distance: float = _field(
        0.0075, f"Match radius, as a fraction of the image diagonal, at most {_MAX_ODS_DISTANCE}."
    )
    nms: bool = _field(True, "Applies non-maximum suppression before ODS, OIS and AP.")
    canny_thresholds: tuple[float, float] = _field(
        (0.05, 0.15), "The low and high thresholds for edges of the predicted depth."
    )
    baselines: bool = _field(
        False,
        "Also scores the [baselines](evaluation.md#outputs): those that need no network, and Canny "
        "on the predicted depth.",
    )
    precision: Precision = _field("float32", "The compute dtype of the network.")
    batch_size: int | None = _field(None, "None means one image per device.", minimum=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        maximums = {
            "boundary_threshold": 1,
            "ods_thresholds": _MAX_ODS_THRESHOLDS,
            "ods_max_distance": _MAX_ODS_DISTANCE,
        }
        for name, maximum in maximums.items():
            self._check_field(name, 0 <= getattr(self, name) <= maximum, f"between 0 and {maximum}")
        if self.factor is not None:
            self._check_field("factor", self.factor > 0, "positive")
            requirement = f"'factor' or None with factor={self.factor}"
            self._check_field("alignment", self.alignment in (None, "factor"), requirement)
        elif self.alignment == "factor":
            raise ValueError("alignment='factor' requires factor, which is None. Set factor")
        for name in ("depth_range", "canny_thresholds"):
            if limits := getattr(self, name):
                self._check_field(name, 0 < limits[0] < limits[1], "(min, max) with 0 < min < max")
        if self.region is not None:
            top, bottom, left, right = self.region
            self._check_field(
                "region",
                0 <= top < bottom and 0 <= left < right,
                "(top, bottom, left, right) with 0 <= top < bottom and 0 <= left < right",
            )


@dataclasses.dataclass(frozen=True)
class Config(_ConfigGroup):
    """The settings of a run."""

    model: ModelConfig = ModelConfig()
    # A default factory defers validating `layout`, which imports the built-in datasets.
    data: DataConfig = dataclasses.field(default_factory=DataConfig)
    loss: LossConfig = LossConfig()
    stage1: StageOneConfig = StageOneConfig()
    stage2: StageConfig = StageConfig()
    evaluation: EvaluationConfig = EvaluationConfig()
    init_from: str | None = _field(
        None,
        "`indoor`, a model directory or `hf://owner/name` to [fine-tune](training.md#fine-tuning). "
        "It determines the network and its depth range.",
    )
    precision: Precision = _field("bfloat16", "The compute dtype in training.")
    attention: Literal["xla", "cudnn"] = _field(
        "xla",
        "`cudnn` is the [fused kernel](performance.md#fused-attention), which needs a GPU and "
        "`bfloat16`.",
    )
    seed: int = _field(
        0, "Seeds the initial weights, data order, augmentation and stochastic depth.", minimum=0
    )
    shard_state: bool = _field(
        False, "[Shards the weights and optimizer state](scaling.md) over the devices."
    )
    max_bad_steps: int = _field(10, "Stops the run after N consecutive nonfinite steps.", minimum=1)
    checkpoint_dir: str | None = _field(
        None, "The checkpoint directory, such as `gs://bucket/run`. None uses the work directory."
    )
    checkpoint_every: int = _field(1000, "Steps between checkpoints.", minimum=1)
    validate_every: int = _field(
        1000, "Steps between validations, if there is a validation split. 0 means never.", minimum=0
    )
    best_by: Literal["abs_rel", "f_score"] = _field(
        "abs_rel", "The validation metric that selects `best/`."
    )
    log_every: int = _field(
        50, "Steps between TensorBoard scalars. Images are logged a tenth as often.", minimum=1
    )
    profile_steps: int = _field(
        0, "Profiles N steps of each stage into `logs/`, after its first two steps.", minimum=0
    )
