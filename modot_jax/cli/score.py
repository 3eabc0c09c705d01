"""`modot score`: scores saved depth or boundary predictions against ground truth."""

import dataclasses
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from modot_jax.cli import evaluate
from modot_jax.cli.arguments import (
    Commands,
    add_command,
    add_config_arguments,
    add_field_argument,
    load_config_from_arguments,
    parse_path,
    parse_positive_float,
)
from modot_jax.errors import InputError

if TYPE_CHECKING:
    from modot_jax.config.schema import Config
    from modot_jax.data.dataset import Dataset
    from modot_jax.evaluation.prediction_files import FileFormat
    from modot_jax.evaluation.saved_predictions import ScoringTask

_DEPTH_KINDS = ("planar", "ray")
_MODEL_ONLY_FIELDS = ("flip", "sharpen", "precision", "resolution", "batch_size", "baselines")


def add_commands(commands: Commands) -> None:
    """Registers `score depth` and `score boundaries`."""
    summary = "score any model's saved depth or boundaries"
    commands = commands.add_parser("score", help=summary, description=summary).add_subparsers(
        required=True, metavar="TASK"
    )

    depth = add_command(commands, "depth", _run_score_depth)
    _add_file_options(depth, "the predictions are 1 / depth")
    evaluate.add_depth_options(depth)
    for flag, description in (
        ("depth", "all integer files"),
        ("prediction", "predictions"),
        ("truth", "the ground truth"),
    ):
        summary = f"units per metre of {description}: 1000 for millimetres"
        depth.add_argument(f"--{flag}-scale", type=parse_positive_float, metavar="N", help=summary)
    depth.add_argument(
        "--prediction-kind",
        choices=_DEPTH_KINDS,
        help="default: the stored kind, or else that of the ground truth",
    )
    add_field_argument(
        depth, "--truth-kind", "data.depth_kind", choices=_DEPTH_KINDS, help="default: planar"
    )
    add_field_argument(
        depth,
        "--fov",
        "data.fov_degrees",
        metavar="DEGREES",
        help="horizontal field of view, to convert between depth kinds",
    )

    boundaries = add_command(commands, "boundaries", _run_score_boundaries)
    _add_file_options(boundaries, "the predictions are dark lines on white")
    evaluate.add_boundary_options(boundaries)
    add_field_argument(
        boundaries, "--no-nms", "evaluation.nms", action="store_const", const=False,
        help="skip non-maximum suppression",
    )  # fmt: skip
    boundaries.add_argument(
        "--from-depth", action="store_true", help="score the Canny edges of predicted depth"
    )


def _add_file_options(parser: ArgumentParser, invert_help: str) -> None:
    parser.add_argument(
        "--predictions", type=parse_path, required=True, metavar="DIR", help="image or NumPy files"
    )
    parser.add_argument(
        "--truth",
        type=parse_path,
        metavar="DIR",
        help="ground-truth files; default: the dataset of --config",
    )
    parser.add_argument(
        "--list", type=parse_path, metavar="FILE", help="score only the samples that FILE lists"
    )
    parser.add_argument("--suffix", default="", help="suffix of the prediction names, such as _ob")
    parser.add_argument("--invert", action="store_true", help=invert_help)
    evaluate.add_output_options(parser)
    parser.set_defaults(split=None, depth_scale=None, truth_scale=None)
    add_config_arguments(parser, "data.", "evaluation.")


def _run_score_depth(options: Namespace) -> None:
    """compute the paper's depth metrics and the sharpness of depth edges"""
    from modot_jax.evaluation.prediction_files import FileFormat

    scales = options.depth_scale, options.prediction_scale
    _score_predictions(
        options,
        "depth",
        FileFormat(options.suffix, options.invert, *scales, options.prediction_kind),
    )


def _run_score_boundaries(options: Namespace) -> None:
    """compute ODS, OIS and AP, and per-pixel precision, recall and F-score"""
    from modot_jax.evaluation.prediction_files import FileFormat

    if options.from_depth:
        options.overrides.setdefault("evaluation.nms", "false")  # Canny edges are already thin.
    task: ScoringTask = "depth_edges" if options.from_depth else "boundaries"
    _score_predictions(options, task, FileFormat(options.suffix, options.invert))


def _score_predictions(options: Namespace, task: "ScoringTask", file_format: "FileFormat") -> None:
    from modot_jax.evaluation.saved_predictions import score_saved_predictions

    _check_unused_options(options)
    if options.list and (options.truth or options.split != "all"):
        split = "test" if options.truth else options.split or "test"
        options.overrides[f"data.{split}_list"] = str(options.list)
        if split != "test":
            options.overrides["data.val_count"] = "0"
    if options.truth_scale and not options.truth:
        options.overrides["data.png_units_per_metre"] = str(options.truth_scale)
    config = load_config_from_arguments(options)
    evaluate.check_outputs(options)
    dataset = _open_dataset(options, config, task)
    if options.depth_scale:
        _check_depth_scale_is_used(options, dataset)
    with_examples = options.report is not None
    result = score_saved_predictions(
        options.predictions, file_format, task, dataset, config.evaluation, with_examples
    )
    evaluate.write_results(result, options)


def _open_dataset(options: Namespace, config: "Config", task: "ScoringTask") -> "Dataset":
    from modot_jax.data.datasets.folder_splits import select_listed_samples
    from modot_jax.data.splits import open_split
    from modot_jax.data.transforms import resize_dataset
    from modot_jax.evaluation.ground_truth import open_ground_truth
    from modot_jax.evaluation.protocols import is_scale_invariant

    if options.truth:
        return open_ground_truth(
            options.truth,
            "depth" if task == "depth" else "boundary",
            config.data,
            is_scale_invariant(config.evaluation),
            options.depth_scale,
            options.truth_scale,
        )
    dataset = open_split(config.data, options.split or "test")
    if options.split == "all":
        dataset = dataclasses.replace(
            dataset, refs=select_listed_samples(dataset.refs, options.list, "all")
        )
    return resize_dataset(dataset, config.data.scored_short_side)


def _check_depth_scale_is_used(options: Namespace, dataset: "Dataset") -> None:
    from modot_jax.data.datasets.folder import has_integer_depth_files
    from modot_jax.evaluation.prediction_files import match_predictions

    target_paths = (ref.files["depth"] for ref in dataset.refs)
    if options.truth and not options.truth_scale and has_integer_depth_files(target_paths):
        return
    names = [ref.name for ref in dataset.refs]
    predictions = match_predictions(options.predictions, names, options.suffix).values()
    if options.prediction_scale or not has_integer_depth_files(map(str, predictions)):
        raise InputError(
            f"--depth-scale {options.depth_scale:g} applies to integer files without another "
            "scale, and there are none. For floating-point millimetres, pass --prediction-scale "
            "or --truth-scale."
        )


def _check_unused_options(options: Namespace) -> None:
    from modot_jax.config.schema import DatasetMetadata

    if not (options.truth or options.config):
        raise InputError(
            "No ground truth is specified. Pass --truth DIR, or a dataset as --config."
        )
    for name in _MODEL_ONLY_FIELDS:
        if f"evaluation.{name}" in options.overrides:
            raise InputError(
                f"--config.evaluation.{name} has no effect on saved predictions. Omit it."
            )
    if not options.truth:
        return
    if options.split not in (None, "all"):
        raise InputError(f"--split {options.split} has no effect with --truth. Omit one of them.")
    supported_fields = {"test_list", *(field.name for field in dataclasses.fields(DatasetMetadata))}
    for name in options.overrides:
        if name.startswith("data.") and name.removeprefix("data.") not in supported_fields:
            raise InputError(f"--config.{name} has no effect with --truth. Omit one of them.")
