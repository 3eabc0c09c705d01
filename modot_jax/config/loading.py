"""Runs config and extension files, applies overrides, and freezes the result into a `Config`."""

import ast
import contextlib
import copy
import dataclasses
import functools
import operator
import re
import runpy
import sys
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, get_args, get_type_hints

from ml_collections import ConfigDict

from modot_jax.config import custom
from modot_jax.config.schema import Config, get_choices
from modot_jax.errors import InputError
from modot_jax.io import serialization
from modot_jax.paper_datasets import PAPER_DATASETS

_KEYWORD_VALUES = {"true": True, "false": False, "none": None}
# Matches the error of a locked `ConfigDict`.
_LOCKED_KEY_ERROR = re.compile(r'Key "(.*?)" does not exist and cannot be added')


def default_config() -> ConfigDict:
    """Returns the defaults, locked so that assigning to an unknown field raises an error."""
    values = dataclasses.asdict(Config())
    for group in custom.REGISTRIES:
        values[group]["custom"] = {}
    config = ConfigDict(values, type_safe=False).lock()
    custom.add_custom_groups(config)
    return config


def paper_config(dataset: str) -> ConfigDict:
    """Returns the defaults, with the layout, depth unit and range of one of the paper's datasets.

    `dataset` is "ob_hypersim", "ob_future" or "nyud".
    """
    depth = PAPER_DATASETS[dataset].depth
    config = default_config()
    config.data.layout = dataset
    config.model.metres_per_unit = depth.output_scale
    config.model.min_depth = depth.min_depth
    config.model.max_depth = depth.max_depth
    return config


def load_preset(name: str) -> ConfigDict:
    """Returns an editable copy of a shipped preset. Raises `InputError` for an unknown `name`."""
    presets = list_shipped_files("*.py")
    if name not in presets:
        raise InputError(f"There is no preset {name!r}; expected one of {', '.join(presets)}.")
    return _run_config_file(presets[name])


def freeze_config(config: ConfigDict) -> Config:
    """Validates `config`. Raises `InputError` for an unknown field or an invalid value."""
    values = config.to_dict()
    for group in custom.REGISTRIES:
        if isinstance(values.get(group), dict):
            values[group]["custom"] = custom.select_custom_entries(group, values[group])
    return serialization.parse_record(Config, values, "config")


def load_config(
    path: Path | ConfigDict | None, overrides: Mapping[str, str] | None = None
) -> Config:
    """Runs a file's or preset's `get_config()`, then applies overrides: {"stage1.steps": "10"}.

    If `path` is a `ConfigDict`, it is copied. If it is None, the defaults are used.

    Raises:
        InputError: If the file is missing or fails, a field is unknown, or a value is invalid.
    """
    if isinstance(path, ConfigDict):
        config = copy.deepcopy(path)
    else:
        config = default_config() if path is None else _run_config_file(_resolve_config_path(path))
    for field, text in (overrides or {}).items():
        value = _parse_override(text, _get_field_type(field))
        *groups, name = field.split(".")
        if "custom" in groups:  # The entry may have been registered after `default_config`.
            custom.add_custom_groups(config)
        functools.reduce(operator.getitem, groups, config)[name] = value
    return freeze_config(config)


def run_extension_file(path: Path) -> None:
    """Runs `path` for its registrations. Raises `InputError` if it is missing or fails."""
    if not path.is_file():
        raise InputError(f"The extension {path} is not a file. Pass the path of a Python file.")
    try:
        with _allow_sibling_imports(path):
            _run_python_file(path)
    except Exception as error:
        reason = error if isinstance(error, InputError) else repr(error)
        raise InputError(f"{_get_error_location(path, error)}: {reason}") from error


def list_shipped_files(pattern: str) -> dict[str, Path]:
    """Returns the files of configs/ that match the glob `pattern`, by stem."""
    package = Path(__file__).parents[1]
    # A wheel installs configs/ as modot_jax/presets/.
    directory = (
        package / "presets" if (package / "presets").is_dir() else package.parent / "configs"
    )
    return {path.stem: path for path in sorted(directory.glob(pattern))}


def _resolve_config_path(path: Path) -> Path:
    if path.is_file():
        return path
    presets = list_shipped_files("*.py")
    if path.parent not in (Path(), Path("configs")) or path.stem not in presets:
        raise InputError(
            f"The config {path} is neither a file nor a preset. Pass a Python file, or one of "
            f"{', '.join(presets)}."
        )
    return presets[path.stem]


def _run_config_file(path: Path) -> ConfigDict:
    try:
        with _allow_sibling_imports(path):
            config = _run_python_file(path)["get_config"]()
    except Exception as error:  # User code can raise any exception.
        raise InputError(_describe_config_error(path, error)) from error
    if not isinstance(config, ConfigDict):
        raise InputError(f"get_config() in {path} must return a ConfigDict, not {config!r}.")
    return config


def _describe_config_error(path: Path, error: Exception) -> str:
    """Names the failing line and, for an assignment to an unknown field, that field."""
    frames = list(traceback.walk_tb(error.__traceback__))
    location = _get_error_location(path, error)
    if isinstance(error, InputError):
        return f"{location}: {error}"
    group = frames[-1][0].f_locals.get("self")
    if isinstance(group, ConfigDict) and (match := _LOCKED_KEY_ERROR.search(str(error))):
        unknown_field = serialization.create_unknown_field_error(
            "the config", match[1], group.keys()
        )
        return f"{location}: {unknown_field} Store other values in Python variables."
    return f"{location} raised {error!r}. It must be a Python file that defines get_config()."


def _get_field_type(field: str) -> Any:
    """Returns the annotation of a dotted field. Raises `InputError` for an unknown one."""
    group, *subpath = field.split(".")
    if group in custom.REGISTRIES and subpath[:1] == ["custom"]:
        return custom.get_custom_field_type(group, subpath[1:])
    hint, name = Config, "config"
    for part in field.split("."):
        if not dataclasses.is_dataclass(hint):
            raise InputError(f"{name} is a single value, with no field {part!r}. Set {name}.")
        hints = get_type_hints(hint)
        if part not in hints:
            raise serialization.create_unknown_field_error(name, part, hints)
        hint, name = hints[part], f"{name}.{part}"
    if dataclasses.is_dataclass(hint):
        raise InputError(f"{name} is a group: set one of {', '.join(get_type_hints(hint))}.")
    return hint


def _parse_override(text: str, hint: Any) -> Any:
    if text in get_choices(hint):
        return text  # Includes a `Literal` choice named "none".
    if type(None) in get_args(hint) and text.lower() in ("", "none"):
        return None
    if hint == tuple[str, ...]:
        return tuple(filter(None, text.split(",")))
    if hint == tuple[float, ...] and "," not in text:
        return (_parse_override(text, float),) if text else ()
    if str in (hint, *get_args(hint)):
        return text
    try:
        return (
            _KEYWORD_VALUES[text.lower()]
            if text.lower() in _KEYWORD_VALUES
            else ast.literal_eval(text)
        )
    except (SyntaxError, TypeError, ValueError):
        return text  # `freeze_config` rejects it, and names the expected type.


def _run_python_file(path: Path) -> dict[str, Any]:
    """Returns the globals of the file.

    It does not become an importable module, so Grain's cloudpickle sends its functions and classes
    to loader processes by value, and those processes never run the file.
    """
    return runpy.run_path(str(path))


@contextlib.contextmanager
def _allow_sibling_imports(path: Path) -> Iterator[None]:
    """Appends the directory of `path` to `sys.path`.

    The entry is kept if a module was imported from it, since loader processes import that module
    too.
    """
    directory, earlier_modules = path.resolve().parent, set(sys.modules)
    if str(directory) in sys.path:
        yield
        return
    sys.path.append(str(directory))
    try:
        yield
    finally:
        names = [name for name in sys.modules.keys() - earlier_modules if "." not in name]
        if not any((directory / x).is_dir() or (directory / f"{x}.py").is_file() for x in names):
            sys.path.remove(str(directory))


def _get_error_location(path: Path, error: Exception) -> str:
    """Returns `path`, with the number of its last line in the traceback of `error`."""
    frames = traceback.walk_tb(error.__traceback__)
    line_numbers = [number for frame, number in frames if frame.f_code.co_filename == str(path)]
    return f"{path} (line {line_numbers[-1]})" if line_numbers else str(path)
