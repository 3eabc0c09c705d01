"""Argument types and config overrides that the subcommands share.

The `parse_*` functions are argparse types: they raise `ArgumentTypeError` or `ValueError`.
"""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, get_type_hints

from modot_jax.config.schema import Config, get_choices

Commands = Any  # The return type of `add_subparsers`, which is private in argparse.

_OVERRIDE_PREFIX = "--config."
_FIELD_PREFIX = "config:"


def parse_path(text: str) -> Path:
    """Returns a local path, with ~ expanded. Rejects a URL."""
    if "://" in text:
        raise argparse.ArgumentTypeError(
            f"{text} is not a local path. Only checkpoint_dir and a packed data.root may be remote"
        )
    return Path(text).expanduser()  # A shell does not expand the ~ in --output=~/depth.


def parse_positive_float(text: str) -> float:
    """Returns a finite number above 0."""
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"expected a positive number, not {text}")
    return float(text)


def parse_positive_int(text: str) -> int:
    """Returns an integer of at least 1."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected an integer of at least 1, not {text}")
    return int(text)


def parse_image_size(text: str) -> tuple[int, int]:
    """Returns (height, width) from "480x640" or "480,640"."""
    sides = text.lower().replace("x", ",").split(",")
    if len(sides) != 2:
        raise argparse.ArgumentTypeError(f"expected HEIGHTxWIDTH, such as 480x640, not {text}")
    return parse_positive_int(sides[0]), parse_positive_int(sides[1])


def add_command(
    commands: Commands, name: str, run: Callable[[argparse.Namespace], None]
) -> argparse.ArgumentParser:
    """Adds a subcommand that calls `run`, whose docstring is its help text."""
    parser = commands.add_parser(name, help=run.__doc__, description=run.__doc__)
    parser.set_defaults(run=run)
    return parser


def add_config_arguments(
    parser: argparse.ArgumentParser, *groups: str, required: bool = False
) -> None:
    """Adds --config, and --config.NAME for the names that start with one of `groups`."""
    parser.add_argument(
        "--config", type=parse_path, required=required, help="a preset's name, or a config file"
    )
    parser.set_defaults(config_groups=groups)
    parser.epilog = (
        "Set a field of the config with --config.NAME=VALUE, as in --config.data.root=my_data. "
        "docs/configuration.md lists the fields."
    )


def add_field_argument(
    parser: argparse.ArgumentParser, flag: str, field: str, **argparse_options: Any
) -> None:
    """Adds a flag or a positional argument that is short for --config.FIELD."""
    if flag.startswith("-"):
        parser.add_argument(flag, dest=_FIELD_PREFIX + field, **argparse_options)
    else:
        parser.add_argument(_FIELD_PREFIX + field, metavar=flag, **argparse_options)


def get_field_choices(field: str) -> tuple[str, ...]:
    """Returns the values of the schema's `Literal` for a dotted config field."""
    hint: Any = Config
    for name in field.split("."):
        hint = get_type_hints(hint)[name]
    return get_choices(hint)


def load_config_from_arguments(options: argparse.Namespace, **data_fields: str) -> Config:
    """Loads --config, and applies --config.NAME, the shorthand flags and `data_fields` in turn.

    `data_fields` are overrides in the group `data`. Raises `InputError` for an invalid config.
    """
    from modot_jax.config import load_config

    flags = {
        name.removeprefix(_FIELD_PREFIX): str(value)
        for name, value in vars(options).items()
        if name.startswith(_FIELD_PREFIX) and value is not None
    }
    data_overrides = {f"data.{name}": value for name, value in data_fields.items()}
    return load_config(options.config, options.overrides | flags | data_overrides)


def split_overrides(
    parser: argparse.ArgumentParser, arguments: Sequence[str]
) -> tuple[list[str], dict[str, str]]:
    """Returns the arguments for argparse, and the value of each --config.NAME by NAME."""
    other_arguments, overrides = [], {}
    remaining = iter(arguments)
    for argument in remaining:
        if not argument.startswith(_OVERRIDE_PREFIX):
            other_arguments.append(argument)
            continue
        name, separator, text = argument.removeprefix(_OVERRIDE_PREFIX).partition("=")
        if not separator and (text := next(remaining, "--")).startswith("--"):
            parser.error(f"{argument} needs a value, as in {argument}=VALUE")
        overrides[name] = text
    return other_arguments, overrides
