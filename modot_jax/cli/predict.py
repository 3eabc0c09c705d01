"""The `modot predict` command."""

import argparse
from argparse import Namespace
from typing import TYPE_CHECKING

from modot_jax.cli.arguments import Commands, add_command, parse_path, parse_positive_float
from modot_jax.errors import InputError, format_truncated_list

if TYPE_CHECKING:
    from modot_jax.inference.options import PredictOptions
    from modot_jax.weights.model_io import TrainingImages

_FORMAT_HELP = {
    "depth_png": "write 16-bit planar depth in millimeters, as ROS and Open3D expect",
    "boundary_png": "write the boundary probability in 8 bits",
    "thin_png": "write boundaries thinned to one pixel",
    "ply": "write a colored point cloud",
}


def add_commands(commands: Commands) -> None:
    """Registers the command and its arguments."""
    parser = add_command(commands, "predict", _run_predict)
    parser.add_argument("model", help="indoor, a model directory, or hf://owner/name")
    parser.add_argument(
        "inputs", type=parse_path, nargs="+", metavar="input", help="image files or directories"
    )
    parser.add_argument(
        "--output", type=parse_path, required=True, metavar="DIR", help="the output directory"
    )
    for output_format, help_text in _FORMAT_HELP.items():
        parser.add_argument(
            f"--{output_format.replace('_', '-')}", action="store_true", help=help_text
        )
    parser.add_argument(
        "--depth-scale", type=parse_positive_float, metavar="N",
        help="pixel values per meter for --depth-png; default: 1000, for depth up to 65.5 m",
    )  # fmt: skip
    parser.add_argument(
        "--keep-floating", action="store_true", help="keep flying pixels in the --ply point cloud"
    )
    parser.add_argument("--no-preview", action="store_true", help="do not write previews")

    camera = parser.add_mutually_exclusive_group()
    camera.add_argument(
        "--fov", type=float, metavar="DEGREES", help="horizontal field of view; default: from EXIF"
    )
    camera.add_argument(
        "--intrinsics", type=_parse_intrinsics, metavar="FX,FY,CX,CY[,WIDTH,HEIGHT]",
        help="camera intrinsics in pixels; an off-center crop also needs its width and height",
    )  # fmt: skip
    parser.add_argument(
        "--no-fov-correction", action="store_true", help="do not scale depth by the focal length"
    )

    parser.add_argument(
        "--native", action="store_true", help="run the network at each image's size"
    )
    parser.add_argument(
        "--flip", action="store_true", help="blend in a prediction for the flipped image"
    )
    parser.add_argument(
        "--sharpen",
        action=argparse.BooleanOptionalAction,
        help="move depth discontinuities onto the predicted boundaries; default: on, unless the "
        "model has no boundaries or uses a learned upsampler",
    )
    parser.add_argument(
        "--protocol", choices=("paper",), help="use the paper's evaluation settings"
    )
    parser.add_argument("--no-refine", action="store_true", help="skip the refiner")
    parser.add_argument(
        "--precision", choices=("float32", "bfloat16"), default="float32", help="default: float32"
    )
    parser.set_defaults(memory_advice="Pass --precision bfloat16, or omit --native.")


def _parse_intrinsics(text: str) -> tuple[float, ...]:
    try:
        return tuple(map(float, text.split(",")))
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"expected comma-separated numbers FX,FY,CX,CY, not {text!r}"
        ) from None


def _run_predict(arguments: Namespace) -> None:
    """predict depth and occlusion boundaries for images"""
    from modot_jax import load
    from modot_jax.inference import batch_predict
    from modot_jax.inference.writers import DEFAULT_DEPTH_SCALE, OutputConfig
    from modot_jax.io.intrinsics import check_camera_parameters

    if arguments.depth_scale and not arguments.depth_png:
        raise InputError(
            f"--depth-scale {arguments.depth_scale:g} applies only to --depth-png. "
            "Add --depth-png, or omit --depth-scale."
        )
    # An invalid camera is reported once, before the model loads, instead of for each image.
    check_camera_parameters(arguments.fov, arguments.intrinsics)
    batch_predict.check_skipped_images(arguments.inputs, arguments.output)
    image_paths = batch_predict.find_input_images(arguments.inputs, arguments.output)
    arguments.output.mkdir(parents=True, exist_ok=True)
    predictor = load(arguments.model, arguments.precision)
    options = _create_predict_options(arguments, predictor.metadata.training_images)
    formats = {name for name in _FORMAT_HELP if getattr(arguments, name)}
    output_config = OutputConfig(
        arguments.output,
        frozenset(formats if arguments.no_preview else formats | {"preview"}),
        keep_flying_pixels=arguments.keep_floating,
        clip_depth=arguments.protocol == "paper",
        depth_scale=arguments.depth_scale or DEFAULT_DEPTH_SCALE,
    )
    failed_paths = batch_predict.predict_to_files(predictor, image_paths, options, output_config)
    written_count = len(image_paths) - len(failed_paths)
    print(f"Wrote {written_count} of {len(image_paths)} predictions to {arguments.output}.")
    if not (depth_format := predictor.metadata.depth).is_metric:
        print(f"This model's depth is {depth_format.output_unit}, not metric.")
    if failed_paths:
        raise InputError(
            f"Prediction failed for {format_truncated_list(failed_paths)}. "
            "See the error for each image above."
        )


def _create_predict_options(
    arguments: Namespace, training_images: "TrainingImages"
) -> "PredictOptions":
    """Applies the flags to the default options, or to those of `--protocol paper`."""
    from modot_jax.inference.options import PredictOptions
    from modot_jax.inference.preprocessing import get_training_resolution

    defaults = PredictOptions()
    if arguments.protocol == "paper":
        resolution = get_training_resolution(training_images)
        defaults = PredictOptions(
            flip=True, sharpen=False, resolution=resolution, correct_fov=False
        )
    return PredictOptions(
        refine=defaults.refine and not arguments.no_refine,
        flip=defaults.flip or arguments.flip,
        sharpen=defaults.sharpen if arguments.sharpen is None else arguments.sharpen,
        resolution="native" if arguments.native else defaults.resolution,
        fov_degrees=arguments.fov,
        intrinsics=arguments.intrinsics,
        correct_fov=defaults.correct_fov and not arguments.no_fov_correction,
    )
