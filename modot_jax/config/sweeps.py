"""Sweep files: named variants of one config, in TOML."""

import dataclasses
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from modot_jax.config.loading import list_shipped_files, load_config
from modot_jax.config.schema import Config
from modot_jax.errors import InputError
from modot_jax.io import serialization

_TOP_LEVEL_KEYS = ("config", "common", "variants")
_VARIANT_NAME_PATTERN = re.compile(r"[a-z0-9][a-z0-9_.-]*")  # A portable directory name.


@dataclasses.dataclass(frozen=True)
class Sweep:
    """The contents of a sweep file. Overrides are text by dotted field name."""

    base: Path  # A preset's name, or a config file.
    common: dict[str, str]  # The overrides of every variant.
    variants: dict[str, dict[str, str]]  # Overrides by variant name.

    def load_configs(self, base: Path | None, overrides: Mapping[str, str]) -> dict[str, Config]:
        """Returns the config of each variant. `base`, if given, replaces `self.base`.

        `overrides` take precedence over `common`, and a variant's overrides over both.

        Raises:
            InputError: If a config is invalid, `seed` is set, or a variant would have no effect.
        """
        variant_fields = {field for changes in self.variants.values() for field in changes}
        if "seed" in {*variant_fields, *self.common, *overrides}:
            raise InputError(
                "The field seed cannot be set in a sweep. Remove it, and pass --seeds."
            )
        # An override of a field that only some variants set, such as stage2.steps, still applies
        # to the other variants.
        if shadowed_fields := sorted(set(overrides).intersection(*self.variants.values())):
            raise InputError(
                f"Every variant sets {', '.join(shadowed_fields)}, so an override has no effect. "
                "Remove the override, or edit the sweep file."
            )
        configs = {}
        for name, changes in self.variants.items():
            try:
                configs[name] = load_config(
                    base or self.base, {**self.common, **overrides, **changes}
                )
            except InputError as error:
                raise InputError(f"In the variant {name}: {error}") from error
            model_fields = {field for field in changes if field.startswith("model.")}
            model_fields.discard("model.learned_upsampler")
            if configs[name].init_from and model_fields:
                raise InputError(
                    f"The variant {name} sets {', '.join(sorted(model_fields))}, which init_from "
                    f"fixes. Remove the variant, or init_from={configs[name].init_from}."
                )
        return configs


def read_sweep(path: Path) -> Sweep:
    """Reads a TOML file, or a shipped sweep by name. Raises `InputError` if it is invalid."""
    if not path.is_file():
        shipped = list_shipped_files("sweeps/*.toml")
        if str(path) not in shipped:
            raise InputError(
                f"{path} is neither a file nor a sweep. Pass a TOML file, or one of "
                f"{', '.join(shipped)}."
            )
        path = shipped[str(path)]
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise InputError(f"Cannot parse {path} as UTF-8 TOML: {error}") from error
    for key in document.keys() - _TOP_LEVEL_KEYS:
        raise serialization.create_unknown_field_error(str(path), key, _TOP_LEVEL_KEYS)
    base, variants = document.get("config"), document.get("variants")
    if not (isinstance(base, str) and isinstance(variants, dict) and variants):
        raise InputError(f'{path} needs config = "NAME", and at least one [variants.NAME].')
    for name in variants:
        if not _VARIANT_NAME_PATTERN.fullmatch(name):
            raise InputError(
                f"In {path}, the variant name {name!r} is invalid. Use a name with only a-z, "
                "0-9, _, . and -, which starts with a letter or digit."
            )
    return Sweep(
        path.parent / base if base.endswith(".py") else Path(base),
        _flatten_table(document.get("common", {}), f"{path}: common"),
        {name: _flatten_table(table, f"{path}: {name}") for name, table in variants.items()},
    )


def _flatten_table(table: Any, location: str) -> dict[str, str]:
    """Returns the values of a nested TOML table as text, by dotted field name."""
    if not isinstance(table, dict):
        raise InputError(f"{location} must be a table of fields, not {table!r}.")
    overrides: dict[str, str] = {}
    for key, value in table.items():
        if isinstance(value, dict):
            overrides |= {
                f"{key}.{field}": text for field, text in _flatten_table(value, location).items()
            }
        else:
            overrides[key] = str(value)
    return overrides
