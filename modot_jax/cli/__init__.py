"""The `modot` command. Subcommands import their dependencies lazily, since JAX takes seconds."""

import argparse
import logging
import os
import sys
import traceback
from collections.abc import Sequence
from importlib import metadata

import modot_jax
from modot_jax.cli import data, evaluate, predict, score, sweep, train, weights
from modot_jax.cli.arguments import parse_path, split_overrides
from modot_jax.cli.console import ConsoleHandler, configure_streams
from modot_jax.errors import InputError, StoppedError, is_out_of_memory

_SIGINT_EXIT_STATUS = 130
# Training calls `configure_runtime` itself, after `jax.distributed` is initialized.
_INFERENCE_COMMANDS = ("predict", "evaluate")
# The commands that may load a model whose encoder their --config does not register.
_EXTENSION_COMMANDS = ("predict", "evaluate", "export", "train", "sweep")


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command, and returns the exit status."""
    configure_streams()
    options = _parse_arguments(sys.argv[1:] if arguments is None else arguments)
    logger, handler = logging.getLogger("modot_jax"), ConsoleHandler()
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # Orbax's logging adds a root handler, which would repeat each line.
    status = 1
    try:
        status = _run_command(options)
    finally:
        logger.removeHandler(handler)
        if options.has_peers and status == 1:
            # A normal exit would block for minutes in JAX's shutdown barrier, while the other
            # processes block in a collective operation.
            if error := sys.exception():
                traceback.print_exception(error)
            sys.stderr.flush()
            os._exit(status)
    return status


def _run_command(options: argparse.Namespace) -> int:
    try:
        if options.command in _INFERENCE_COMMANDS:
            modot_jax.configure_process()
        for extension in options.extension:
            modot_jax.load_extension(extension)
        options.run(options)
    except (InputError, OSError) as error:
        print(f"modot: error: {error}", file=sys.stderr)
        return 1
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        print(f"modot: out of memory: {error}\n{options.memory_advice}", file=sys.stderr)
        return 1
    except StoppedError as error:
        print(f"modot: {error}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        print("modot: interrupted", file=sys.stderr)
        return _SIGINT_EXIT_STATUS
    return 0


def _get_version() -> str:
    try:
        return metadata.version("modot-jax")
    except metadata.PackageNotFoundError:
        return "(version unknown: the package is not installed)"


def _parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="modot", description="Depth and occlusion boundaries from one image."
    )
    parser.set_defaults(memory_advice="", config_groups=(), has_peers=False, extension=[])
    parser.add_argument("--version", action="version", version=f"modot {_get_version()}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for module in (predict, train, sweep, evaluate, score, data, weights):
        module.add_commands(commands)
    for name in _EXTENSION_COMMANDS:
        commands.choices[name].add_argument(
            "--extension", type=parse_path, action="append", default=[], metavar="FILE",
            help="run this Python file first, to register a custom encoder, dataset or loss",
        )  # fmt: skip

    other_arguments, overrides = split_overrides(parser, arguments)
    options = parser.parse_args(other_arguments)
    unused = [
        f"--config.{name}" for name in overrides if not name.startswith(options.config_groups)
    ]
    if unused:
        patterns = " and ".join(f"--config.{group}*" for group in options.config_groups)
        restriction = f"uses only {patterns}" if patterns else "takes no config"
        parser.error(f"this command {restriction}. Remove {', '.join(unused)}")
    options.overrides = overrides
    return options
