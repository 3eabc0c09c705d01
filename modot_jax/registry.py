"""The registries of datasets, losses and encoders, and the settings of user-registered entries.

The config validates names against the registries, so they are in a lower import layer. Each spec
type and its built-in entries are in the `registry` module of `data`, `losses` and `models`.
"""

import dataclasses
import importlib
import re
import types
from collections.abc import Mapping
from typing import Any, Literal, Protocol, Union, get_args, get_origin, get_type_hints

from modot_jax.errors import InputError
from modot_jax.io import serialization

_NAME_PATTERN = re.compile(r"[a-z][a-z0-9_]*")  # A name is also an attribute of the config.


class Spec(Protocol):
    """The attributes that every registry entry has."""

    @property
    def name(self) -> str: ...

    @property
    def settings_type(self) -> type | None: ...


class Registry[Entry: Spec]:
    """The built-in and the user-registered entries of one kind.

    Attributes:
        kind: "dataset", "loss" or "encoder".
        custom: The user-registered entries, by name.
    """

    def __init__(self, kind: str, builtin_module: str) -> None:
        """`builtin_module` calls `add_builtins`. It is imported on first use, which defers JAX."""
        self.kind = kind
        self.custom: dict[str, Entry] = {}
        self._builtins: dict[str, Entry] = {}
        self._builtin_module = builtin_module

    def __getitem__(self, name: str) -> Entry:
        """Raises `InputError` if `name` is not registered."""
        if entry := self.find_entry(name):
            return entry
        raise InputError(
            f"The {self.kind} {name!r} is not registered; expected one of "
            f"{', '.join([*self.get_builtins(), *self.custom])}. If it is a custom {self.kind}, "
            f"run the Python file that calls register_{self.kind}: pass it as --config or "
            "--extension, or call modot_jax.load_extension(path). See docs/extending.md."
        )

    def find_entry(self, name: str) -> Entry | None:
        """Returns the entry named `name`, or None if it is not registered."""
        return self.custom.get(name) or self.get_builtins().get(name)

    def get_builtins(self) -> dict[str, Entry]:
        """Returns the built-in entries by name, and imports their module if necessary."""
        importlib.import_module(self._builtin_module)
        return self._builtins

    def add_builtins(self, *entries: Entry) -> None:
        """Registers entries of this package, without validation."""
        self._builtins |= {entry.name: entry for entry in entries}

    def add_custom(self, entry: Entry) -> None:
        """Replaces any custom entry of that name, since a sweep runs its config file repeatedly.

        Raises:
            InputError: If the name is invalid or built in, or `settings_type` is unsupported.
        """
        if not _NAME_PATTERN.fullmatch(entry.name):
            raise InputError(
                f"The {self.kind} name {entry.name!r} must start with a-z, and contain only a-z, "
                "0-9 and _."
            )
        if entry.name in self.get_builtins():
            raise InputError(f"{entry.name!r} is a built-in {self.kind}. Choose another name.")
        if entry.settings_type is not None:
            _check_settings_type(entry.settings_type)
        self.custom[entry.name] = entry


DATASETS: Registry[Any] = Registry("dataset", "modot_jax.data.registry")
LOSSES: Registry[Any] = Registry("loss", "modot_jax.losses.registry")
ENCODERS: Registry[Any] = Registry("encoder", "modot_jax.models.registry")


class SettingValues(dict[str, Any]):
    """A hashable dict of settings by field name. Storing or comparing it needs no user code."""

    def __init__(self, values: Any = ()) -> None:
        super().__init__({name: _convert_lists_to_tuples(x) for name, x in dict(values).items()})

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self))  # A corrupt model.json may contain unhashable values.


def create_settings(settings_type: type | None, values: Mapping[str, Any], name: str) -> Any:
    """Returns `values` as a `settings_type`, or None without a type.

    Raises:
        InputError: For an unknown field or an invalid value, with its dotted path under `name`.
    """
    if settings_type is not None:
        return serialization.parse_record(settings_type, values, name)
    if values:
        raise InputError(
            f"{name} has no settings, so it cannot take {', '.join(values)}. "
            "Remove them, or register a settings_type."
        )
    return None


def _check_settings_type(settings_type: type) -> None:
    """Raises `InputError` unless each field has a default, and a type that JSON can store."""
    if not (isinstance(settings_type, type) and dataclasses.is_dataclass(settings_type)):
        raise InputError(f"settings_type must be a dataclass type, not {settings_type!r}.")
    # String annotations can be resolved only while the config file is running.
    for base in filter(dataclasses.is_dataclass, settings_type.__mro__):
        base.__annotations__ = get_type_hints(base)
    hints, type_name = get_type_hints(settings_type), settings_type.__name__
    for field in dataclasses.fields(settings_type):
        if field.default is dataclasses.MISSING:
            raise InputError(f"{type_name}.{field.name} needs a default value.")
        if not _is_supported_type(hints[field.name]):
            raise InputError(
                f"{type_name}.{field.name} has type {hints[field.name]}; expected bool, int, "
                "float, str, a Literal of strings, a tuple of these, or `X | None`."
            )
    create_settings(settings_type, dataclasses.asdict(settings_type()), type_name)


def _is_supported_type(hint: Any) -> bool:
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (types.UnionType, Union):
        return arguments[1:] == (types.NoneType,) and _is_supported_type(arguments[0])
    if origin is Literal:
        return all(isinstance(choice, str) for choice in arguments)
    if origin is tuple:
        return bool(arguments) and all(x is Ellipsis or _is_supported_type(x) for x in arguments)
    return hint in (bool, int, float, str)


def _convert_lists_to_tuples(value: Any) -> Any:
    return tuple(map(_convert_lists_to_tuples, value)) if isinstance(value, list | tuple) else value
