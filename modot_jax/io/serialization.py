"""Converts frozen dataclasses (records) to and from the plain values of configs and JSON files.

A format declares a `KeyMap` for each record type. Its keys are part of the format and never
change. A field that it omits is not stored, and takes its default when the record is read.
"""

import dataclasses
import difflib
import inspect
import json
import sys
import types
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, Union, cast, get_args, get_origin, get_type_hints

from modot_jax.errors import InputError

type KeyMap = Mapping[str, str]  # Stored key to field name.
type Schema = Mapping[type, KeyMap]  # Every record type of one stored format.

# Metadata of a dataclass field that was added to a released format. Files that do not need it stay
# readable by earlier versions.
OMIT_IF_DEFAULT = {"omit_if_default": True}

_NO_DEFAULT = inspect.Parameter.empty


def read_json(path: Path) -> dict[str, Any]:
    """Returns the JSON object in `path`. Raises `InputError` for any other content."""
    try:
        values = json.loads(path.read_bytes())
    except (OSError, RecursionError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {error}") from error
    if not isinstance(values, dict):
        raise InputError(f"{path} must contain a JSON object, not a {type(values).__name__}.")
    return values


def parse_record[Record](
    record_type: type[Record], values: Any, name: str, schema: Schema | None = None
) -> Record:
    """Returns `values` as a `record_type`, checked against its annotations.

    The keys of `values` are the stored keys of `schema` or, without one, the field names.
    Raises `InputError` for an invalid value, with its dotted path under `name`.
    """
    if not isinstance(values, Mapping):
        raise InputError(f"{name} must be a mapping of fields, not {values!r}.")
    hints = get_type_hints(record_type)
    key_map = schema[record_type] if schema else {field: field for field in hints}
    for key in values.keys() - key_map.keys():
        raise create_unknown_field_error(name, key, key_map)
    parameters = inspect.signature(record_type).parameters
    required = [key for key, field in key_map.items() if parameters[field].default is _NO_DEFAULT]
    if missing := [key for key in required if key not in values]:
        raise InputError(f"{name} is missing the required keys {', '.join(missing)}.")
    fields = {
        key_map[key]: _parse_value(hints[key_map[key]], value, f"{name}.{key}", schema)
        for key, value in values.items()
    }
    try:
        return record_type(**fields)
    except (TypeError, ValueError) as error:
        raise InputError(f"In {name}: {error}.") from error


def create_unknown_field_error(name: str, field: str, fields: Iterable[str]) -> InputError:
    """Returns the error for an unknown `field` of `name`, with the most similar of `fields`."""
    similar = difflib.get_close_matches(field, list(fields), n=1)
    hint = f"Did you mean {similar[0]}?" if similar else f"Its fields are {', '.join(fields)}."
    return InputError(f"{name} has no field {field!r}. {hint}")


def _parse_value(hint: Any, value: Any, name: str, schema: Schema | None) -> Any:
    origin, arguments = get_origin(hint), get_args(hint)
    if dataclasses.is_dataclass(hint):
        return parse_record(cast(type, hint), value, name, schema)
    if origin in (types.UnionType, Union):  # Always `something | None`.
        return None if value is None else _parse_value(arguments[0], value, name, schema)
    if origin is Literal:
        if value in arguments:
            return value
        expected = f"one of {', '.join(arguments)}"
    elif origin is tuple and arguments[-1] is Ellipsis:
        if isinstance(value, list | tuple):
            return tuple(_parse_value(arguments[0], item, name, schema) for item in value)
        expected = "a list of strings" if arguments[0] is str else "a list of numbers"
    elif origin is tuple:
        if isinstance(value, list | tuple) and len(value) == len(arguments):
            pairs = zip(arguments, value, strict=True)
            return tuple(_parse_value(*pair, name, schema) for pair in pairs)
        expected = f"a list of {len(arguments)} numbers"
    elif isinstance(hint, type) and issubclass(hint, dict):
        if isinstance(value, Mapping):
            return hint(value)
        expected = "a mapping of fields"
    elif hint in (int, float):
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if is_number and abs(value) <= sys.float_info.max and hint(value) == value:
            return hint(value)
        expected = "an integer" if hint is int else "a number"
    else:
        if isinstance(value, hint):
            return value
        expected = "true or false" if hint is bool else "a string"
    raise InputError(f"{name} must be {expected}, not {value!r}.")


def pop_format_version(values: dict[str, Any], supported_version: int, source: object) -> None:
    """Removes `format_version` from `values`, and rejects any but `supported_version`."""
    version = values.pop("format_version", None)
    if type(version) is not int:
        raise InputError(f"{source} must have an integer format_version, not {version!r}.")
    if version != supported_version:
        advice = (
            "Install a newer modot-jax."
            if version > supported_version
            else "No release wrote that version. Create it again with this modot-jax."
        )
        raise InputError(
            f"{source} has format version {version}, and this modot-jax reads only version "
            f"{supported_version}. {advice}"
        )


def serialize_record(value: Any, schema: Schema) -> Any:
    """Returns `value` as JSON values. `parse_record` with the same `schema` is the inverse."""
    if type(value) in schema:
        omitted = _list_omitted_fields(value)
        key_map = {key: x for key, x in schema[type(value)].items() if x not in omitted}
        value = get_stored_values(value, key_map)
    if isinstance(value, Mapping):
        return {key: serialize_record(item, schema) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [serialize_record(item, schema) for item in value]
    return value


def _list_omitted_fields(record: Any) -> list[str]:
    fields = dataclasses.fields(record) if dataclasses.is_dataclass(record) else ()
    optional = [field for field in fields if field.metadata == OMIT_IF_DEFAULT]
    return [field.name for field in optional if getattr(record, field.name) == field.default]


def get_stored_values(record: object, key_map: KeyMap) -> dict[str, Any]:
    """Returns the fields of `record` by stored key, without converting their values."""
    return {key: getattr(record, field) for key, field in key_map.items()}


def get_field_values(stored: Mapping[str, Any], key_map: KeyMap) -> dict[str, Any]:
    """Returns the values of `stored` by field name. Raises `KeyError` if a key is missing."""
    return {field: stored[key] for key, field in key_map.items()}
