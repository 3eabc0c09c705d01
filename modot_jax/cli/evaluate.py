"""`modot evaluate` and `modot report`, and the options that `modot score` shares with them."""

import json
import logging
import os
import sys
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from modot_jax.cli.arguments import (
    Commands,
    add_command,
    add_config_arguments,
    add_field_argument,
    get_field_choices,
    load_config_from_arguments,
    parse_path,
)
from modot_jax.errors import InputError

if TYPE_CHECKING:
    from modot_jax.reports.result import EvaluationResult

_log = logging.getLogger(__name__)

_MEMORY_ADVICE = "Lower --batch-size, or pass --config.evaluation.precision=bfloat16."
_JSON_KIND = "scores"


def add_commands(commands: Commands) -> None:
    """Registers `evaluate` and `report`."""
    parser = add_command(commands, "evaluate", _run_evaluate)
    parser.add_argument("model", help="indoor, a model directory, or hf://owner/name")
    add_config_arguments(parser, "data.", "evaluation.", required=True)
    add_output_options(parser)
    add_depth_options(parser)
    add_boundary_options(parser)
    add_field_argument(
        parser, "--flip", "evaluation.flip", action=BooleanOptionalAction,
        help="average with the horizontally flipped image; default: the protocol's",
    )  # fmt: skip
    add_field_argument(
        parser, "--resolution", "evaluation.resolution",
        choices=get_field_choices("evaluation.resolution"),
        help="native: the image's size; working: the model's; default: set by --protocol",
    )  # fmt: skip
    add_field_argument(
        parser, "--sharpen", "evaluation.sharpen", action=BooleanOptionalAction,
        help="move depth discontinuities onto the predicted boundaries; default: the protocol's",
    )  # fmt: skip
    add_field_argument(
        parser,
        "--batch-size",
        "evaluation.batch_size",
        metavar="N",
        help="images per batch, summed over all devices",
    )
    parser.add_argument("--save", type=parse_path, metavar="DIR", help="write DIR/STAGE/NAME.npz")
    parser.set_defaults(memory_advice=_MEMORY_ADVICE)

    parser = add_command(commands, "report", _run_report)
    parser.add_argument(
        "reports",
        type=parse_path,
        nargs="+",
        metavar="DIR",
        help="report directories, work directories or results.json files",
    )
    parser.add_argument(
        "--output", type=parse_path, required=True, metavar="DIR", help="the output directory"
    )


def add_output_options(parser: ArgumentParser) -> None:
    """Adds --split, and the flags that `write_results` reads."""
    parser.add_argument("--split", choices=("test", "val", "train", "all"), default="test")
    parser.add_argument("--json", type=parse_path, metavar="FILE", help="write the scores to FILE")
    parser.add_argument(
        "--report", type=parse_path, metavar="DIR", help="write an HTML page and tables to DIR"
    )


def add_depth_options(parser: ArgumentParser) -> None:
    """Adds the flags for the protocol and the depth alignment."""
    add_field_argument(
        parser, "--protocol", "evaluation.protocol",
        choices=get_field_choices("evaluation.protocol"),
        help="default: predict for a model on a custom dataset, otherwise paper",
    )  # fmt: skip
    add_field_argument(
        parser, "--align", "evaluation.alignment",
        choices=[x for x in get_field_choices("evaluation.alignment") if x != "factor"],
        help="depth and disparity are least-squares fits; default: selected from the units",
    )  # fmt: skip
    add_field_argument(
        parser, "--factor", "evaluation.factor", metavar="X", help="multiply the depth by X"
    )
    add_field_argument(
        parser, "--depth-range", "evaluation.depth_range", metavar="MIN,MAX",
        help="clip predictions to this range, and exclude ground truth outside it",
    )  # fmt: skip


def add_boundary_options(parser: ArgumentParser) -> None:
    """Adds the flags for the boundary metrics."""
    for flag, field, metavar, summary in (
        ("--threshold", "boundary_threshold", "P", "threshold of per-pixel metrics; default: 0.7"),
        ("--thresholds", "ods_thresholds", "N", "number of ODS thresholds; default: 99"),
        (
            "--max-distance", "ods_max_distance", "FRACTION",
            "ODS match tolerance, as a fraction of the image diagonal; default: 0.0075",
        ),
    ):  # fmt: skip
        add_field_argument(parser, flag, f"evaluation.{field}", metavar=metavar, help=summary)
    add_field_argument(
        parser, "--variant", "evaluation.ods_variant",
        choices=get_field_choices("evaluation.ods_variant"),
        help="benchmark variant for ODS, OIS and AP; default: classic",
    )  # fmt: skip


def check_outputs(options: Namespace) -> None:
    """Rejects unwritable --json and --report paths before scoring, which can take an hour."""
    from modot_jax.io.safe_write import check_replaceable
    from modot_jax.reports.report_io import list_report_files

    report_files = list_report_files(options.report) if options.report else []
    check_replaceable(report_files)
    if not options.json or _is_stdout(options.json) or _is_stream(options.json):
        return
    if options.json.is_dir():
        raise InputError(f"--json {options.json} is a directory. Pass a file path.")
    if options.json.resolve() in [path.resolve() for path in report_files]:
        raise InputError(
            f"--json {options.json} is also written by --report {options.report}. "
            "Choose another path."
        )
    check_replaceable([options.json], _JSON_KIND)


def _is_stdout(path: Path) -> bool:
    """Returns True for /dev/stdout, also when the shell has redirected it to a regular file."""
    try:
        return os.path.samestat(path.stat(), os.fstat(sys.stdout.fileno()))
    except OSError:
        return False


def _is_stream(path: Path) -> bool:
    return path.is_fifo() or path.is_char_device()


def _write_scores(path: Path, scores: object) -> None:
    from modot_jax.io.safe_write import write_json

    if _is_stdout(path):
        print(json.dumps(scores, indent=2))
    elif _is_stream(path):
        path.write_text(json.dumps(scores, indent=2) + "\n")
    else:
        write_json(path, scores, _JSON_KIND)


def write_results(result: "EvaluationResult", options: Namespace) -> None:
    """Prints the table, and writes the outputs that --json and --report request."""
    from modot_jax.reports.report_io import PAGE_FILE, write_report
    from modot_jax.reports.tables import format_text_table

    print(format_text_table(result))
    if options.json:
        _write_scores(options.json, result.as_json())
    if options.report:
        write_report([result], options.report)
        print(f"Wrote {options.report / PAGE_FILE}.")


def _run_evaluate(options: Namespace) -> None:
    """score a model on the config's dataset"""
    from modot_jax.api import evaluate_from_config

    config = load_config_from_arguments(options)
    check_outputs(options)
    result = evaluate_from_config(options.model, config, options.split, None, options.save)
    write_results(result, options)


def _run_report(options: Namespace) -> None:
    """compare several evaluations on one page"""
    from modot_jax.reports.report_io import PAGE_FILE, find_results_file, read_report, write_report
    from modot_jax.reports.result import list_comparison_warnings

    for path in map(find_results_file, options.reports):
        if path.parent.resolve() == options.output.resolve():
            raise InputError(
                f"--output {options.output} would replace the input {path}. Choose another "
                "directory."
            )
    results = [result for path in options.reports for result in read_report(path)]
    write_report(results, options.output)
    for warning in list_comparison_warnings(results):
        _log.warning("%s", warning)
    print(f"Wrote {options.output / PAGE_FILE}.")
