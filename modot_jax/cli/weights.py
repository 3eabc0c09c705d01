"""The `modot convert` and `modot export` commands."""

from argparse import Namespace

from modot_jax.cli.arguments import (
    Commands,
    add_command,
    parse_image_size,
    parse_path,
    parse_positive_int,
)
from modot_jax.errors import InputError
from modot_jax.paper_datasets import PAPER_DATASETS

_TORCH_SUFFIXES = (".pth", ".pt", ".safetensors")
# An --output with one of these suffixes requests a file format, not a StableHLO directory.
_UNSUPPORTED_SUFFIXES = (
    ".bin", ".ckpt", ".engine", ".gguf", ".h5", ".keras", ".mlir", ".mlmodel", ".mlpackage", ".npz",
    ".onnx", ".ort", ".pb", ".pkl", ".pt2", ".pte", ".tflite", ".torchscript", ".trt", ".zip",
)  # fmt: skip


def add_commands(commands: Commands) -> None:
    """Registers both commands and their arguments."""
    parser = add_command(commands, "convert", _run_convert)
    parser.add_argument(
        "file", type=parse_path, help="a .pth or .safetensors file, of either stage"
    )
    parser.add_argument(
        "--output",
        type=parse_path,
        required=True,
        metavar="DIR",
        help="the model directory to write",
    )
    parser.add_argument(
        "--preset", choices=PAPER_DATASETS, help="the checkpoint's training dataset"
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="replace an unmodified model that modot wrote"
    )
    parser.set_defaults(
        memory_advice="Conversion needs memory of about twice the size of the weights."
    )

    parser = add_command(commands, "export", _run_export)
    parser.add_argument("model", help="indoor, a model directory, or hf://owner/name")
    parser.add_argument(
        "--output", type=parse_path, required=True, metavar="PATH",
        help="a .pth or .safetensors file for the authors' code, or a new StableHLO directory",
    )  # fmt: skip
    parser.add_argument(
        "--size", type=parse_image_size, action="append", metavar="HEIGHTxWIDTH",
        help="input size of a StableHLO program; repeatable; default: the model's working sizes",
    )  # fmt: skip
    parser.add_argument(
        "--batch-size",
        type=parse_positive_int,
        metavar="N",
        help="StableHLO batch size; default: 1",
    )
    parser.add_argument(
        "--precision", choices=("float32", "bfloat16"), help="StableHLO precision; default: float32"
    )
    parser.add_argument("--no-refine", action="store_true", help="omit the refiner")
    parser.add_argument(
        "--decoder-only", action="store_true",
        help="write a model directory without its frozen DINOv2 encoder, which loading downloads",
    )  # fmt: skip


def _run_convert(arguments: Namespace) -> None:
    """convert one of the authors' PyTorch checkpoints to a model directory"""
    from modot_jax.io.safe_write import check_replaceable
    from modot_jax.weights.convert_modot import read_torch_checkpoint
    from modot_jax.weights.model_io import METADATA_FILE, WEIGHTS_FILE, write_model

    if arguments.preset is None:
        raise InputError(
            f"{arguments.file} does not store the depth range or unit. Specify its training "
            f"dataset with --preset {'|'.join(PAPER_DATASETS)}."
        )
    model_files = [arguments.output / name for name in (METADATA_FILE, WEIGHTS_FILE)]
    if arguments.file.resolve() in [path.resolve() for path in model_files]:
        raise InputError(f"The model would replace its input {arguments.file}. Change --output.")
    check_replaceable(model_files)
    if any(path.exists() for path in model_files) and not arguments.overwrite:
        raise InputError(
            f"{arguments.output} already contains a model. Pass --overwrite to replace it."
        )
    model = read_torch_checkpoint(arguments.file, PAPER_DATASETS[arguments.preset])
    write_model(model, arguments.output)
    metadata = model.metadata
    stages = "both stages" if metadata.trained_heads.refiner else "stage one"
    print(f"Wrote {stages} of the {metadata.architecture.name} network to {arguments.output}.")


def _run_export(arguments: Namespace) -> None:
    """write a model as StableHLO programs, or as a checkpoint for the authors' code"""
    from modot_jax.inference.export import describe_expected_input, export_programs
    from modot_jax.inference.preprocessing import compute_working_sizes
    from modot_jax.io.safe_write import create_directory_atomically
    from modot_jax.weights.model_io import read_model, write_model

    is_checkpoint = arguments.output.suffix.lower() in _TORCH_SUFFIXES
    if arguments.output.suffix.lower() in _UNSUPPORTED_SUFFIXES:
        raise InputError(
            f"Cannot write {arguments.output}: export does not support the "
            f"{arguments.output.suffix} format. --output must end in {', '.join(_TORCH_SUFFIXES)}, "
            "or name a new directory for StableHLO."
        )
    has_program_options = arguments.size or arguments.batch_size or arguments.precision
    if has_program_options and (is_checkpoint or arguments.decoder_only):
        raise InputError(
            "--size, --batch-size and --precision apply only to StableHLO, and "
            f"--output {arguments.output} is a checkpoint or a model directory. Omit them."
        )
    if is_checkpoint and arguments.decoder_only:
        raise InputError(f"--decoder-only needs a directory as --output, not {arguments.output}.")
    if is_checkpoint and arguments.output.exists():
        raise InputError(
            f"{arguments.output} exists, and export does not replace files. "
            "Choose another --output."
        )
    model = read_model(arguments.model)
    model = model.remove_refiner() if arguments.no_refine else model
    if arguments.decoder_only:
        with create_directory_atomically(arguments.output) as directory:
            write_model(model, directory, omit_encoder=True)
        print(f"Wrote the model without its encoder to {arguments.output}.")
        return
    if is_checkpoint:
        from modot_jax.weights.convert_modot import describe_torch_usage, write_torch_checkpoint

        write_torch_checkpoint(model, arguments.output)
        print(f"Wrote {arguments.output}. {describe_torch_usage(model.metadata)}")
    else:
        sizes = arguments.size or compute_working_sizes(model.metadata.training_images)
        export_programs(
            model,
            sizes,
            arguments.batch_size or 1,
            arguments.precision or "float32",
            arguments.output,
        )
        print(f"Wrote weights.npz, export.json and a program for each size to {arguments.output}.")
    print(describe_expected_input(model.metadata))
