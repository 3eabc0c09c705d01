"""The `modot data` subcommands. Each imports its implementation lazily, to keep --help fast."""

from argparse import ArgumentParser, Namespace
from collections import Counter
from pathlib import Path
from typing import get_args

from modot_jax.cli.arguments import (
    Commands,
    add_command,
    add_config_arguments,
    add_field_argument,
    load_config_from_arguments,
    parse_image_size,
    parse_path,
    parse_positive_int,
)
from modot_jax.config.schema import LabelSource
from modot_jax.errors import InputError

_MAX_PRINTED_ERRORS = 200
_NEW_DIRECTORY_HELP = "output directory, which must be new or empty"


def add_commands(commands: Commands) -> None:
    """Adds `data` and its subcommands."""
    summary = "label, correct, build, pack, check or render a dataset"
    commands = commands.add_parser("data", help=summary, description=summary).add_subparsers(
        required=True, metavar="COMMAND"
    )
    _add_label_arguments(add_command(commands, "label", _run_label))
    _add_build_arguments(add_command(commands, "build-ob-hypersim", _run_build_ob_hypersim))
    _add_sky_arguments(add_command(commands, "sky", _run_sky))
    _add_conversion_arguments(add_command(commands, "snap", _run_snap))
    _add_conversion_arguments(add_command(commands, "pack", _run_pack))
    _add_check_arguments(add_command(commands, "check", _run_check))
    _add_render_arguments(add_command(commands, "render", _run_render))


def _add_dataset_arguments(parser: ArgumentParser, with_layout: bool = True) -> None:
    add_field_argument(
        parser, "ROOT", "data.root", nargs="?", help="dataset directory; default: data.root"
    )
    if with_layout:
        add_field_argument(
            parser,
            "--layout",
            "data.layout",
            metavar="NAME",
            help="dataset layout; default: folder",
        )
    add_field_argument(
        parser, "--fov", "data.fov_degrees", metavar="DEGREES", help="horizontal field of view"
    )
    add_field_argument(
        parser,
        "--depth-scale",
        "data.png_units_per_metre",
        metavar="N",
        help="units per metre of depth PNGs, such as 1000 for millimetres",
    )
    add_config_arguments(parser, "data.")


def _add_output_argument(parser: ArgumentParser, help_text: str = _NEW_DIRECTORY_HELP) -> None:
    parser.add_argument("--output", type=parse_path, required=True, metavar="DIR", help=help_text)


def _add_label_arguments(parser: ArgumentParser) -> None:
    _add_dataset_arguments(parser, with_layout=False)
    parser.add_argument(
        "--output", type=parse_path, metavar="DIR", help="write DIR/boundaries/; default: ROOT"
    )
    parser.add_argument(
        "--source",
        choices=get_args(LabelSource),
        default="occlusions",
        help="type of boundary; default: occlusions, combined with any instance contours",
    )
    parser.add_argument("--orientation", action="store_true", help="also write orientations/")
    parser.add_argument(
        "--holes-are-far",
        action="store_true",
        help="treat missing depth as background, as in rendered images",
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="replace unmodified labels that modot wrote"
    )


def _run_label(options: Namespace) -> None:
    """compute occlusion boundary labels for a directory of depth maps"""
    from modot_jax.data.registry import DATASETS
    from modot_jax.preparation.label import LabelOptions, label_dataset

    config = load_config_from_arguments(options).data
    if not DATASETS[config.layout].has_label_directories:
        raise InputError(
            f"data.layout={config.layout} does not read generated label files. Use the folder "
            "layout, or set data.train_labels."
        )
    label_options = LabelOptions(
        options.source, options.orientation, options.holes_are_far, options.overwrite
    )
    result = label_dataset(config, options.output, label_options)
    print(f"Wrote labels for {result.written_count} samples under {options.output or config.root}.")
    if result.skipped_count:
        print(
            f"Kept the existing labels of {result.skipped_count} samples. --overwrite replaces "
            "those that modot wrote."
        )
    if result.errors:
        heading = f"Labeling failed for {len(result.errors)} samples:"
        raise InputError("\n  ".join([heading, *result.errors[:_MAX_PRINTED_ERRORS]]))


def _add_build_arguments(parser: ArgumentParser) -> None:
    add_field_argument(
        parser, "HYPERSIM", "data.root", help="directory that contains Hypersim's ai_* scenes"
    )
    _add_output_argument(parser, "write DIR/hypersim/")
    add_field_argument(
        parser,
        "--metadata",
        "data.hypersim_metadata",
        metavar="DIR",
        help="directory of Hypersim's metadata CSV files",
    )
    for split in ("train", "test"):
        add_field_argument(
            parser,
            f"--{split}-list",
            f"data.{split}_list",
            metavar="FILE",
            help=f"build only the listed {split} samples",
        )
    parser.add_argument(
        "--processes",
        type=parse_positive_int,
        metavar="N",
        help="number of worker processes; default: one per CPU core",
    )
    parser.set_defaults(config=None)


def _run_build_ob_hypersim(options: Namespace) -> None:
    """rebuild OB-Hypersim from public Hypersim, with labels computed by modot-jax"""
    from modot_jax.parallel import get_cpu_count
    from modot_jax.preparation.ob_hypersim import NOTICE, build_ob_hypersim

    config = load_config_from_arguments(options, layout="hypersim").data
    result = build_ob_hypersim(config, options.output, options.processes or get_cpu_count())
    directory = options.output / "hypersim"
    for split, size in result.split_sizes.items():
        location = f", listed in {directory / split}.txt" if size else ""
        print(f"{split}: {size} samples{location}.")
    for reason, count in Counter(x.drop_reason for x in result.dropped_samples).items():
        print(f"Dropped {count} samples ({reason}). See {directory / 'dropped.csv'}.")
    print(NOTICE)


def _add_sky_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "disparity", type=parse_path, metavar="DIR", help="disparity maps; larger is nearer"
    )
    parser.add_argument(
        "--parser",
        type=parse_path,
        required=True,
        metavar="DIR",
        help="reliable sky masks from a scene parser",
    )
    parser.add_argument(
        "--segmenter",
        type=parse_path,
        metavar="DIR",
        help="sharper sky masks, used if their IoU with those of --parser exceeds 0.75",
    )
    parser.add_argument("--valid", type=parse_path, metavar="DIR", help="masks of valid disparity")
    _add_output_argument(parser)


def _run_sky(options: Namespace) -> None:
    """set the sky in stereo disparity maps to the minimum valid disparity"""
    from modot_jax.preparation.sky import SkyDirectories, correct_sky_files

    directories = SkyDirectories(
        options.disparity, options.parser, options.segmenter, options.valid
    )
    print(f"Wrote {correct_sky_files(directories, options.output)} samples to {options.output}.")


def _add_conversion_arguments(parser: ArgumentParser) -> None:
    _add_dataset_arguments(parser)
    _add_output_argument(parser)


def _run_snap(options: Namespace) -> None:
    """derive sharp depth and boundary labels from sensor depth and segmentations"""
    from modot_jax.preparation.snap import snap_dataset

    split_sizes = snap_dataset(load_config_from_arguments(options).data, options.output)
    counts = ", ".join(f"{size} {split}" for split, size in split_sizes.items())
    print(f"Wrote {counts} samples to {options.output}.")


def _run_pack(options: Namespace) -> None:
    """store a dataset as TFDS ArrayRecord files"""
    from modot_jax.config.schema import DatasetMetadata
    from modot_jax.data.registry import DATASETS
    from modot_jax.preparation.pack import pack_dataset

    config = load_config_from_arguments(options).data
    if check_packable := DATASETS[config.layout].check_packable:
        check_packable(config)
    split_sizes = pack_dataset(config, options.output)
    # Packing has applied these fields, and the "packed" layout rejects a config that sets them.
    applied_fields = ["train_list", "val_list", "test_list", *vars(DatasetMetadata())]
    reset_flags = [
        f"--config.data.{name}=None"
        for name in applied_fields
        if getattr(config, name) and options.config
    ]
    print(f"Packed {', '.join(f'{size} {split}' for split, size in split_sizes.items())} samples.")
    print(
        f"Use them with --config.data.layout=packed --config.data.root={options.output}",
        *reset_flags,
    )


def _add_check_arguments(parser: ArgumentParser) -> None:
    _add_dataset_arguments(parser)
    parser.add_argument(
        "--output",
        type=parse_path,
        default=Path("runs/check"),
        metavar="DIR",
        help="directory for problems.txt and contact_sheet.png; default: runs/check",
    )


def _run_check(options: Namespace) -> None:
    """report every invalid file of a dataset, with statistics and a contact sheet"""
    from modot_jax.io.array_writer import write_array
    from modot_jax.io.safe_write import check_replaceable, remove_own_file, write_text
    from modot_jax.preparation.check import check_dataset

    report_path, sheet_path = options.output / "problems.txt", options.output / "contact_sheet.png"
    check_replaceable([report_path, sheet_path])
    report = check_dataset(load_config_from_arguments(options).data)
    remove_own_file(sheet_path)  # An existing contact sheet may belong to another dataset.
    write_text(report_path, "".join(f"{x}\n" for x in [*report.errors, *report.summary_lines]))
    print(*report.errors[:_MAX_PRINTED_ERRORS], *report.summary_lines, sep="\n")
    if report.contact_sheet is not None:
        write_array(sheet_path, report.contact_sheet)
        print(f"Wrote the contact sheet to {sheet_path}.")
    if report.errors:
        raise InputError(
            f"Errors by category: {report.format_error_counts()}. {report_path} lists them all."
        )
    print("No problems were found.")


def _add_render_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("output", type=parse_path, metavar="DIR", help=_NEW_DIRECTORY_HELP)
    parser.add_argument(
        "--count",
        type=parse_positive_int,
        default=1000,
        help="number of training samples; default: 1000",
    )
    parser.add_argument(
        "--val-count",
        type=parse_positive_int,
        default=0,
        metavar="N",
        help="number of validation samples; default: 0",
    )
    parser.add_argument(
        "--test-count",
        type=parse_positive_int,
        metavar="N",
        help="number of test samples; default: a tenth of --count",
    )
    parser.add_argument(
        "--size",
        type=parse_image_size,
        default=(192, 256),
        help="image size as HEIGHTxWIDTH; default: 192x256",
    )
    parser.add_argument(
        "--interiors",
        action="store_true",
        help="render cluttered, textured interiors instead of the demo's simple rooms",
    )


def _run_render(options: Namespace) -> None:
    """write synthetic rooms as a dataset in the folder layout"""
    from modot_jax.config.schema import RoomsConfig
    from modot_jax.preparation.render import render_dataset

    test_count = options.test_count or max(options.count // 10, 1)
    rooms = RoomsConfig(options.count, options.val_count, test_count, options.size)
    sample_count = render_dataset(rooms, options.output, options.interiors)
    print(f"Wrote {sample_count} samples to {options.output}.")
