"""The config groups `data.custom`, `loss.custom` and `model.custom`.

In a `ConfigDict`, each has one subgroup for each user-registered entry. A frozen `Config` keeps
only the entries that the run uses, so that no other registration affects a resume.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, get_type_hints

from ml_collections import ConfigDict

from modot_jax.errors import InputError
from modot_jax.io import serialization
from modot_jax.registry import DATASETS, ENCODERS, LOSSES, create_settings

REGISTRIES = {"data": DATASETS, "loss": LOSSES, "model": ENCODERS}  # By config group.
_SELECTOR_FIELDS = {"data": "layout", "model": "encoder"}


def add_custom_groups(config: ConfigDict) -> None:
    """Adds the default subgroup of each registered entry that `config` lacks, and locks it."""
    for group, registry in REGISTRIES.items():
        custom = config[group].custom
        with custom.unlocked():
            for name in registry.custom.keys() - custom.keys():
                custom[name] = ConfigDict(_get_defaults(group, name), type_safe=False).lock()


def get_custom_field_type(group: str, path: list[str]) -> Any:
    """Returns the annotation of `group`.custom.NAME.FIELD, where `path` is [NAME, FIELD]."""
    prefix = f"config.{group}.custom"
    if path:
        _check_registered(group, path[0])
    if len(path) != 2:
        raise InputError(f"Expected {prefix}.NAME.FIELD, not {'.'.join([prefix, *path])}.")
    name, field = path
    _check_fields(group, name, [field])
    if group == "loss" and field == "weight":
        return float
    return get_type_hints(REGISTRIES[group][name].settings_type)[field]


def select_custom_entries(group: str, values: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Validates the subgroups of `values["custom"]`, and returns the records of those in use."""
    registry, entries = REGISTRIES[group], []
    subgroups = values.get("custom", {})
    if not (
        isinstance(subgroups, Mapping) and all(isinstance(x, Mapping) for x in subgroups.values())
    ):
        raise InputError(
            f"config.{group}.custom cannot be assigned {subgroups!r}. Set each "
            f"config.{group}.custom.NAME.FIELD separately."
        )
    for name in sorted(subgroups.keys() | registry.custom.keys()):
        _check_registered(group, name)
        _check_fields(group, name, subgroups.get(name, {}))
        fields = _get_defaults(group, name) | subgroups.get(name, {})
        entry: dict[str, Any] = {"name": name}
        if group == "loss":
            entry["weight"] = fields.pop("weight")
        path = f"config.{group}.custom.{name}"
        settings = create_settings(registry[name].settings_type, fields, path)
        entry["settings"] = {} if settings is None else dataclasses.asdict(settings)
        if entry["weight"] != 0 if group == "loss" else name == values.get(_SELECTOR_FIELDS[group]):
            entries.append(entry)
    return entries


def _get_defaults(group: str, name: str) -> dict[str, Any]:
    settings_type = REGISTRIES[group][name].settings_type
    defaults = {} if settings_type is None else dataclasses.asdict(settings_type())
    return {"weight": 0.0, **defaults} if group == "loss" else defaults


def _check_registered(group: str, name: str) -> None:
    registry = REGISTRIES[group]
    if not registry.custom:
        raise InputError(
            f"config.{group}.custom has no field {name!r}, since no custom {registry.kind} is "
            f"registered. Call register_{registry.kind} in the config file."
        )
    if name not in registry.custom:
        raise serialization.create_unknown_field_error(
            f"config.{group}.custom", name, registry.custom
        )


def _check_fields(group: str, name: str, fields: Any) -> None:
    defaults, path = _get_defaults(group, name), f"config.{group}.custom.{name}"
    for field in fields:
        if not defaults:
            raise InputError(
                f"{path} has no field {field!r}, since it has no settings_type. "
                "Remove the field, or register a settings_type."
            )
        if field not in defaults:
            raise serialization.create_unknown_field_error(path, field, defaults)
