"""Checks that a resumed run has the settings and data that its checkpoints were trained with."""

import contextlib
import dataclasses
import json
import logging
from typing import Any

from etils import epath
from flax.traverse_util import flatten_dict

from modot_jax.config.schema import Config, StageConfig
from modot_jax.data.splits import compute_size_fingerprint
from modot_jax.errors import InputError
from modot_jax.geometry import DepthFormat
from modot_jax.inference.preprocessing import MAX_NATIVE_PIXELS
from modot_jax.io import serialization
from modot_jax.io.hub import HUB_PREFIX
from modot_jax.io.serialization import serialize_record
from modot_jax.models.config import ArchitectureConfig
from modot_jax.models.variables import flatten_variables
from modot_jax.training.checkpointing import RECORD_FILE, Checkpointer
from modot_jax.training.setup import TrainingSetup
from modot_jax.weights.model_io import MODEL_SCHEMA, compute_model_checksum
from modot_jax.weights.tensor_io import compute_checksum

_log = logging.getLogger(__name__)

_MAX_IMAGE_PIXELS_KEY = "max image pixels"
# Version 0.1.0 recorded neither of these keys.
_TRAINING_DATA_KEY = "training data"
_SOURCE_WEIGHTS_KEY = "init_from weights"
_FROZEN_ENCODER_KEY = "frozen encoder weights"
_SHARED_CONFIG_GROUPS = ("model", "data", "loss", "init_from", "precision", "seed")
# Suffixes of dotted names. For the paths among them, the files' contents are compared instead.
_RESUME_IGNORED_FIELDS = (
    "data.root",
    "data.extra_roots",
    ".feature_cache_gb",
    "data.train_list",
    "data.val_list",
    "data.test_list",
    "data.hypersim_metadata",
    "data.workers",
    "data.scored_short_side",
    ".val_count",
    ".test_count",
    ".steps",
)
_METRICS_IGNORED_FIELDS = (
    "data.workers", "stage1.feature_cache_gb", "evaluation.batch_size", "shard_state", "attention",
    "checkpoint_dir", "checkpoint_every", "validate_every", "best_by", "log_every", "profile_steps",
)  # fmt: skip


def record_or_check_settings(
    setup: TrainingSetup, group: str, checkpointer: Checkpointer
) -> dict[str, Any]:
    """Returns the recorded settings of "stage1" or "stage2", and writes them for a new stage.

    Raises `InputError` if the current settings differ, or the checkpoint is past `steps`.
    """
    stage: StageConfig = getattr(setup.config, group)
    current = get_stage_settings(setup, group)
    recorded = checkpointer.read_settings()
    if recorded is None:
        recorded = current | {"horizon": stage.horizon or stage.steps}
        checkpointer.write_settings(recorded)
    if not stage.steps:  # The weights are only loaded, so the hyperparameters may differ.
        keys = ["network", "depth format", "training files", "data.short_side", _TRAINING_DATA_KEY]
        keys += ["init_from", _SOURCE_WEIGHTS_KEY] if setup.config.init_from else []
        keys += [_FROZEN_ENCODER_KEY] if group == "stage1" else []
        current = {key: current[key] for key in keys}
    check_settings_unchanged(recorded, current, str(checkpointer.directory))
    if 0 < stage.steps < checkpointer.latest_step:
        raise InputError(
            f"{checkpointer.directory} is already at step {checkpointer.latest_step}, past "
            f"{group}.steps={stage.steps}. Increase {group}.steps, or choose another --workdir."
        )
    if stage.steps and (missing := _get_missing_content_settings(recorded, current)):
        _log.info(
            "%s has no content hashes, so only file names and sizes were compared. Later "
            "launches will compare contents.",
            checkpointer.directory,
        )
        checkpointer.write_settings(recorded | missing)
    if stage.horizon is None and stage.steps > recorded["horizon"]:
        _log.warning(
            "%s keeps its decay horizon of %d steps, after which the learning rate stays at 10%%. "
            "To decay over all %d steps, choose another --workdir.",
            group, recorded["horizon"], stage.steps,
        )  # fmt: skip
    return recorded


def get_stage_settings(setup: TrainingSetup, group: str) -> dict[str, Any]:
    """Returns the settings that "stage1" or "stage2" depends on, as JSON values by dotted name."""
    config = dataclasses.asdict(setup.config)
    values = flatten_dict({name: config[name] for name in (*_SHARED_CONFIG_GROUPS, group)}, sep=".")
    values = {
        name: value for name, value in values.items() if not name.endswith(_RESUME_IGNORED_FIELDS)
    }
    values["training files"] = compute_size_fingerprint(setup.train_set)
    values[_TRAINING_DATA_KEY] = setup.train_fingerprint
    values[_SOURCE_WEIGHTS_KEY] = setup.source_model and compute_model_checksum(setup.source_model)
    if group == "stage1":  # Checkpoints do not contain a frozen encoder.
        encoder = flatten_variables(setup.frozen_encoder)
        values[_FROZEN_ENCODER_KEY] = compute_checksum(encoder) if encoder else None
    values["depth format"] = serialize_record(setup.depth, MODEL_SCHEMA)
    values["network"] = serialize_record(setup.architecture, MODEL_SCHEMA)
    values[_MAX_IMAGE_PIXELS_KEY] = setup.max_image_pixels
    return json.loads(json.dumps(values))


def read_max_image_pixels(checkpoint_root: epath.Path) -> int | None:
    """Returns the limit that the checkpoints were trained with, or the default for a new run.

    A record without the key is from a run that had no limit.
    """
    for step_directory in sorted(checkpoint_root.glob("stage*/[0-9]*")):
        # `Checkpointer` reports a corrupt record.
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
            if step_directory.name.isdigit():  # Excludes an unfinished save's directory.
                record = json.loads((step_directory.parent / RECORD_FILE).read_bytes())
                return record["settings"].get(_MAX_IMAGE_PIXELS_KEY)
    return MAX_NATIVE_PIXELS


def _get_missing_content_settings(
    recorded: dict[str, Any], current: dict[str, Any]
) -> dict[str, Any]:
    """Returns the content hashes of `current` that a record of version 0.1.0 lacks."""
    keys = _TRAINING_DATA_KEY, _SOURCE_WEIGHTS_KEY
    return {key: current[key] for key in keys if key in current and key not in recorded}


def check_settings_unchanged(
    recorded: dict[str, Any], current: dict[str, Any], directory: str
) -> None:
    """Raises `InputError` if a setting differs. A key that `recorded` lacks has its default."""
    if _TRAINING_DATA_KEY in recorded:  # It supersedes the digest of file names and sizes.
        current = {name: value for name, value in current.items() if name != "training files"}
    recorded = (
        _flatten_config(Config()) | _get_missing_content_settings(recorded, current) | recorded
    )
    for key, record_type in (("depth format", DepthFormat), ("network", ArchitectureConfig)):
        record = serialization.parse_record(
            record_type, recorded.get(key), f"{directory}: {key}", MODEL_SCHEMA
        )
        recorded[key] = serialize_record(record, MODEL_SCHEMA)
    changes = [
        _describe_change(name, recorded.get(name), value)
        for name, value in current.items()
        if not _is_same_setting(name, recorded.get(name), value)
    ]
    if changes:
        raise InputError(
            "\n  ".join([f"The checkpoints in {directory} have different settings:", *changes])
            + "\nRestore those values to resume, or choose another --workdir."
        )


def has_same_score_settings(stored: dict[str, Any], config: Config) -> bool:
    """Returns whether `config` gives the same metrics as `stored`, a run's config.json."""
    stored_fields = _flatten_config(Config()) | flatten_dict(stored, sep=".")
    return all(
        _is_same_setting(name, stored_fields[name], value)
        for name, value in _flatten_config(config).items()
        if name not in _METRICS_IGNORED_FIELDS
    )


def _describe_change(name: str, stored: Any, current: Any) -> str:
    if name.endswith(".custom") and isinstance(stored, list):
        old, new = (_flatten_custom_entries(name, entries) for entries in (stored, current))
        keys = [key for key in old | new if old.get(key, ...) != new.get(key, ...)]
        return "; ".join(
            _describe_change(key, old.get(key, "absent"), new.get(key, "absent")) for key in keys
        )
    if name != _TRAINING_DATA_KEY or not isinstance(stored, dict):
        return f"{name} was {stored}, and is now {current}"
    changed = [key for key in stored | current if stored.get(key) != current.get(key)]
    hint = " (scales and camera, as in dataset.json)" if changed == ["metadata"] else ""
    return f"the training data differs in content: {', '.join(changed)}{hint}"


def _flatten_custom_entries(group: str, entries: list[dict[str, Any]]) -> dict[str, Any]:
    """Returns the weights and settings of a `custom` group by their dotted config names."""
    return {
        f"{group}.{entry['name']}.{field}": value
        for entry in entries
        for field, value in (*entry.items(), *entry["settings"].items())
        if field not in ("name", "settings")
    }


def _is_same_setting(name: str, stored: Any, current: Any) -> bool:
    """Compares two values of a setting. Version 0.1.0 stored hub repositories without "hf://"."""
    is_source = name in ("init_from", "model.pretrained")
    return stored == current or (is_source and current == f"{HUB_PREFIX}{stored}")


def _flatten_config(config: Config) -> dict[str, Any]:
    return json.loads(json.dumps(flatten_dict(dataclasses.asdict(config), sep=".")))
