"""Derives the properties of the model to train from the config, the data and `init_from`."""

import dataclasses
import functools
import logging
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from modot_jax.config.schema import Config, LossConfig
from modot_jax.data.dataset import Dataset
from modot_jax.data.fingerprint import compute_content_fingerprint, compute_sample_hashes
from modot_jax.data.mixture import ExtraDataset, convert_to_focal_length, open_extra_datasets
from modot_jax.data.statistics import DatasetStatistics, compute_dataset_statistics
from modot_jax.data.transforms import downscale_large_samples, fit_size
from modot_jax.errors import InputError
from modot_jax.evaluation.evaluate import select_scored_samples
from modot_jax.geometry import DepthFormat
from modot_jax.inference.preprocessing import (
    MAX_NATIVE_PIXELS,
    get_training_focal_length,
    get_training_size,
)
from modot_jax.io.intrinsics import ImageSize
from modot_jax.losses.registry import constrains_scale, get_enabled_losses, get_loss_invariance
from modot_jax.models.config import AblationConfig, ArchitectureConfig
from modot_jax.models.modot import MoDOT, get_stage_specs, is_encoder_path
from modot_jax.models.registry import get_encoder_spec
from modot_jax.models.variables import Variables, initialize_variables
from modot_jax.weights.model_io import (
    WEIGHTS_FILE,
    Model,
    ModelMetadata,
    TrainingImages,
    read_model,
    read_training_hashes,
)
from modot_jax.weights.pretrained import read_pretrained_encoder

_log = logging.getLogger(__name__)

_MAX_DEPTH_CHOICES = (10.0, 20.0, 50.0, 100.0, 200.0, 500.0)  # In model units.
_MAX_DEPTH_MARGIN = 1.1  # The depth head's sigmoid is always below 1.
_OUT_OF_RANGE_ERROR_FRACTION = 0.25
_OUT_OF_RANGE_WARNING_FRACTION = 0.01
# A relative tolerance, which also bounds the refiner's relative depth bias.
_FOCAL_LENGTH_TOLERANCE = 0.02

# The next three mappings are keyed by `Dataset.scale`.
_SCALE_DESCRIPTIONS = {
    "up_to_scale": "depth with an unknown scale per image",
    "affine_disparity": "disparity with an unknown scale and shift per image",
}
# A loss with one of these invariances would fit the labels' arbitrary scale or shift.
_INCOMPATIBLE_INVARIANCES = {"up_to_scale": ("nothing",), "affine_disparity": ("nothing", "scale")}
_COMPATIBLE_LOSS_FLAGS = {
    "up_to_scale": "--config.loss.depth_weight=0 --config.loss.scale_invariant_weight=1.2",
    "affine_disparity": "--config.loss.depth_weight=0 --config.loss.scale_invariant_weight=0 "
    "--config.loss.ranking_weight=1 --config.loss.gradient_weight=0.2",
}


@dataclasses.dataclass(frozen=True)
class TrainingSetup:
    """A run's config, and the values that also depend on its data or its source model."""

    config: Config
    train_set: Dataset
    val_set: Dataset | None
    source_model: Model | None  # Read from `config.init_from`.
    architecture: ArchitectureConfig
    depth: DepthFormat
    training_images: TrainingImages
    max_image_pixels: int | None  # Larger training images are downscaled. None: no limit.
    train_fingerprint: dict[str, str]
    training_hashes: frozenset[str]  # Includes the source model's training samples.
    extra_sets: Sequence[ExtraDataset] = ()

    @property
    def with_boundaries(self) -> bool:
        """Whether the run trains the boundary decoder."""
        return self.train_set.has_boundaries and self.architecture.ablation.tasks != "depth"

    @functools.cached_property
    def frozen_encoder(self) -> Variables:
        """The encoder's variables if `stage1.freeze_encoder` is set, and otherwise empty."""
        if not self.config.stage1.freeze_encoder:
            return {}
        specs = get_stage_specs(MoDOT(self.architecture))["stage1"]
        specs = {path: spec for path, spec in specs.items() if is_encoder_path(path)}
        return initialize_variables(specs, self.config.seed, self.load_pretrained_variables())

    def load_pretrained_variables(self) -> Variables | None:
        """Returns the stage-one variables of `init_from` or `model.pretrained`, if one is set."""
        if self.source_model:
            return self.source_model.weights["stage1"]
        return read_pretrained_encoder(self.config.model.pretrained, self.architecture)


def create_training_setup(
    config: Config,
    train_set: Dataset,
    val_set: Dataset | None = None,
    max_image_pixels: int | None = MAX_NATIVE_PIXELS,
) -> TrainingSetup:
    """Inspects a subset of `train_set`, and selects the architecture, depth format and image size.

    Raises `InputError` if the labels are incompatible with the losses, tasks or depth range.
    """
    source = read_model(config.init_from) if config.init_from else None
    depth_kind = source.metadata.depth.kind if source else train_set.depth_kind
    statistics = compute_dataset_statistics(train_set, depth_kind)
    if not statistics.depths.size:
        raise InputError(
            f"No inspected training sample in data.root={config.data.root} has any valid depth. "
            "Check that the depth files have finite values above 0."
        )
    if train_set.has_boundaries and not statistics.boundary_fraction:
        _log.warning("No inspected training sample has a boundary pixel.")
    if source:
        architecture = _inherit_architecture(source.metadata.architecture, config)
        depth = source.metadata.depth
        _log.info(
            "Fine-tuning %s, whose size and depth range replace the config's.", config.init_from
        )
    else:
        architecture = config.model.architecture
        depth = _select_depth_format(config, train_set, statistics.depths)
    if architecture.ablation.tasks != "boundaries":
        _check_loss_compatibility(config.loss, train_set, statistics)
    elif not train_set.has_boundaries:
        raise InputError(
            "model.tasks=boundaries needs boundary labels, and the training split has none. "
            "Create them with `modot data label`."
        )
    depth = _infer_output_depth_format(depth, config, train_set)
    if constrains_scale(config.loss):  # The other losses ignore the labels' scale.
        _check_depth_range(depth, statistics.depths, is_inherited=source is not None)
    _log.info(
        "Training the %s network on %d samples: %s depth up to %g (%s).",
        architecture.name, len(train_set), depth.kind, depth.max_depth * depth.output_scale,
        depth.output_unit,
    )  # fmt: skip

    if source and not config.stage1.steps:
        source_size = get_training_size(source.metadata.training_images)
        if math.prod(source_size) > MAX_NATIVE_PIXELS:
            max_image_pixels = None  # The refiner keeps the image scale of its frozen stage one.
    image_size = statistics.image_size
    if max_image_pixels:
        train_set, image_size = _limit_image_size(train_set, image_size, max_image_pixels)
    were_resized = bool(train_set.short_side_px) or image_size != statistics.image_size
    encoder_type = get_encoder_spec(architecture).module_type
    size_multiple = max(encoder_type.size_multiple, 4)
    training_images = TrainingImages(
        *image_size, statistics.fov_degrees, were_resized, statistics.focal_ratio, size_multiple
    )
    fingerprint = compute_content_fingerprint(train_set, config.data)
    hashes = frozenset(compute_sample_hashes(train_set)).union(
        source.training_hashes if source else ()
    )
    extra_sets = _prepare_extra_datasets(
        config, train_set, training_images, encoder_type.needs_fov_correction
    )
    for index, extra in enumerate(extra_sets):
        values = compute_content_fingerprint(extra.dataset, extra.config)
        fingerprint |= {f"{key} of extra root {index}": value for key, value in values.items()}
        hashes = hashes.union(compute_sample_hashes(extra.dataset))
    return TrainingSetup(
        config, train_set, val_set, source, architecture, depth, training_images, max_image_pixels,
        fingerprint, hashes, extra_sets,
    )  # fmt: skip


def _prepare_extra_datasets(
    config: Config, train_set: Dataset, images: TrainingImages, needs_fov_correction: bool
) -> list[ExtraDataset]:
    """Downscales the extra datasets, and converts metric depth to any known training camera."""
    size, extra_sets = get_training_size(images), []
    focal_px = get_training_focal_length(size, images)
    for extra in open_extra_datasets(config.data, train_set, config.loss.uses_instances):
        dataset = downscale_large_samples(extra.dataset, MAX_NATIVE_PIXELS, math.prod(size))
        if dataset.is_metric and focal_px and needs_fov_correction:
            dataset = convert_to_focal_length(dataset, focal_px)
        _log.info(
            "Mixing in %d samples of %s with weight %g (%s depth).",
            len(dataset), extra.config.root, extra.weight, dataset.scale,
        )  # fmt: skip
        extra_sets.append(extra._replace(dataset=dataset))
    return extra_sets


def restore_training_hashes(setup: TrainingSetup, model_directory: Path) -> TrainingSetup:
    """Adds the training hashes of the run's previous model, if stage one is only restored.

    With stage1.steps=0, the config may omit the `init_from` of the stage-one checkpoint.
    """
    has_model = (model_directory / WEIGHTS_FILE).is_file()
    if setup.source_model or setup.config.stage1.steps or not has_model:
        return setup
    hashes = setup.training_hashes | read_training_hashes(model_directory)
    return dataclasses.replace(setup, training_hashes=hashes)


def exclude_training_samples_from_val(setup: TrainingSetup) -> TrainingSetup:
    """Applies `select_scored_samples` to the validation split, and warns about any overlap."""
    if setup.val_set is None:
        return setup
    val_set, excluded_count, included_count = select_scored_samples(
        setup.val_set, setup.training_hashes
    )
    if excluded_count:
        _log.warning(
            "Excluding %d of the %d validation samples, because the model is trained on them.",
            excluded_count, len(setup.val_set),
        )  # fmt: skip
    if included_count:
        _log.warning(
            "%d of the %d validation samples are training samples, so best/ is selected by "
            "training error.",
            included_count, len(val_set),
        )  # fmt: skip
    return dataclasses.replace(setup, val_set=val_set)


def check_refiner_compatibility(setup: TrainingSetup, source: ModelMetadata) -> None:
    """Raises `InputError` unless a refiner can be trained on the frozen stage one of `source`.

    Both stages share one `ModelMetadata`, so the depth format, image scale and camera must match.
    """
    images, source_images = setup.training_images, source.training_images
    short_side, source_short_side = (
        min(x.height, x.width) if x.were_resized else None for x in (images, source_images)
    )
    focal_ratio = _compute_focal_length_ratio(images, source_images)
    if not (setup.with_boundaries and source.trained_heads.boundary):
        reason = "the training split or that model has no boundaries. Set stage2.steps=0"
    elif setup.depth != source.depth:
        reason = (
            f"the labels and losses give the depth format {setup.depth}, and that model has "
            f"{source.depth}. Use its label scale and losses"
        )
    elif short_side != source_short_side:
        reason = (
            f"the training images have data.short_side={short_side}. Set that model's "
            f"data.short_side={source_short_side}"
        )
    elif constrains_scale(setup.config.loss) and abs(focal_ratio - 1) > _FOCAL_LENGTH_TOLERANCE:
        # The refiner would learn this focal length ratio, and inference would apply it a second
        # time.
        reason = (
            f"the training images have {focal_ratio:.3f} times its normalized focal length "
            f"(fov_degrees={images.fov_degrees}, not {source_images.fov_degrees}). Use images "
            "from the same camera"
        )
    else:
        return
    raise InputError(
        f"The refiner cannot be trained alone on init_from={setup.config.init_from}: {reason}, "
        "or set stage1.steps above 0 to fine-tune both stages."
    )


def _compute_focal_length_ratio(images: TrainingImages, source_images: TrainingImages) -> float:
    """Returns the inference-time depth correction for `images`, or 1 if a camera is unknown."""
    size = get_training_size(images)
    focal_px, source_focal_px = (
        get_training_focal_length(size, x) for x in (images, source_images)
    )
    return focal_px / source_focal_px if focal_px and source_focal_px else 1.0


def _check_loss_compatibility(
    loss: LossConfig, train_set: Dataset, statistics: DatasetStatistics
) -> None:
    incompatible = _INCOMPATIBLE_INVARIANCES.get(train_set.scale, ())
    enabled = get_enabled_losses(loss)
    if fields := [str(x.weight_field) for x in enabled if x.spec.invariance in incompatible]:
        flags = _COMPATIBLE_LOSS_FLAGS[train_set.scale]
        flags += "".join(f" --config.{field}=0" for field in fields if field not in flags)
        raise InputError(
            f"The labels are {_SCALE_DESCRIPTIONS[train_set.scale]}, which is incompatible with "
            f"{' and '.join(fields)}. Pass {flags}."
        )
    if not loss.ranking_weight:
        return
    pairs = loss.pairs
    if pairs.boundary and not train_set.has_boundaries:
        raise InputError(
            f"loss.pairs.boundary={pairs.boundary} needs boundary labels, and the training split "
            "has none. Create them with `modot data label`, or set it to 0."
        )
    if pairs.instance and not statistics.has_instances:
        if not (pairs.random or pairs.edge or pairs.boundary):
            raise InputError(
                f"loss.pairs.instance={pairs.instance} needs instance masks, and the training "
                "split has none. Add them, or set loss.pairs.random above 0."
            )
        _log.info("The training split has no instance masks, so loss.pairs.instance is ignored.")


def _limit_image_size(
    train_set: Dataset, median_size: ImageSize, max_pixels: int
) -> tuple[Dataset, ImageSize]:
    """Downscales images above `max_pixels` to the working size. Also returns that size."""
    working_size = median_size
    if math.prod(median_size) > max_pixels:
        working_size = fit_size(median_size, max_pixels)
        _log.info(
            "Resizing the training images from %d x %d to %d x %d, the size that prediction uses.",
            *median_size, *working_size,
        )  # fmt: skip
    return downscale_large_samples(train_set, max_pixels, math.prod(working_size)), working_size


def _inherit_architecture(source: ArchitectureConfig, config: Config) -> ArchitectureConfig:
    """Returns `source`, with the learned upsampler added if the config enables it."""
    ablation = source.ablation
    if config.model.architecture.ablation.stage_one not in (AblationConfig(), ablation.stage_one):
        raise InputError(
            f"model.tasks={config.model.tasks} and model.casm={config.model.casm} cannot change "
            f"the architecture of init_from={config.init_from}. Leave both at their defaults."
        )
    if config.model.learned_upsampler:
        ablation = dataclasses.replace(ablation, learned_upsampler=True)
    return dataclasses.replace(source, ablation=ablation)


def _infer_output_depth_format(
    depth: DepthFormat, config: Config, train_set: Dataset
) -> DepthFormat:
    """Sets `metres_per_unit` to None unless the labels are metric and the loss constrains scale."""
    invariance = get_loss_invariance(config.loss)
    meters_per_unit = depth.metres_per_unit or config.model.metres_per_unit
    is_metric = train_set.is_metric and invariance == "nothing"
    return dataclasses.replace(
        depth, metres_per_unit=meters_per_unit if is_metric else None, per_image=invariance
    )


def _select_depth_format(config: Config, train_set: Dataset, depths: np.ndarray) -> DepthFormat:
    """Unless `model.max_depth` is set, the range covers the 99th percentile of `depths`."""
    model = config.model
    meters_per_unit = model.metres_per_unit if train_set.is_metric else None
    percentile_99 = np.percentile(depths, 99) if constrains_scale(config.loss) else 0
    lower_bound = max(_MAX_DEPTH_MARGIN * percentile_99 / (meters_per_unit or 1), model.min_depth)
    max_depth = model.max_depth or next(
        (choice for choice in _MAX_DEPTH_CHOICES if choice > lower_bound), _MAX_DEPTH_CHOICES[-1]
    )
    return DepthFormat(meters_per_unit, train_set.depth_kind, model.min_depth, max_depth)


def _check_depth_range(depth: DepthFormat, depths: np.ndarray, is_inherited: bool) -> None:
    max_depth = depth.max_depth * depth.output_scale
    fraction = np.mean(depths > max_depth)
    message = (
        f"{fraction:.0%} of the depth labels exceed the model's maximum depth of {max_depth:g} "
        f"({depth.output_unit}); their median is {np.median(depths):.4g}."
    )
    if fraction > _OUT_OF_RANGE_ERROR_FRACTION:
        fix = "train without init_from" if is_inherited else "increase model.max_depth"
        raise InputError(f"{message} Check that millimeters are not read as meters, or {fix}.")
    if fraction > _OUT_OF_RANGE_WARNING_FRACTION:
        _log.warning("%s The model cannot predict those depths.", message)
