"""Loads an encoder's pretrained weights, with the converter for its weights format."""

import logging
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from modot_jax.errors import InputError, format_truncated_list
from modot_jax.models.config import ArchitectureConfig
from modot_jax.models.interfaces import create_encoder_settings
from modot_jax.models.modot import get_variable_shapes, is_encoder_path
from modot_jax.models.registry import get_encoder_spec
from modot_jax.models.variables import Variables, flatten_variables, unflatten_variables
from modot_jax.weights import convert_dinov2, convert_swin

_log = logging.getLogger(__name__)


class Converter(NamedTuple):
    """The reader of one weights format, and its default sources."""

    read: Callable[[str, ArchitectureConfig], Variables]  # From hf://owner/name or a path.
    default_sources: Mapping[str, str]  # By architecture name, for `pretrained="imagenet"`.


# By `Encoder.weights_format`.
CONVERTERS = {
    "swin": Converter(convert_swin.read_swin_encoder, convert_swin.IMAGENET_SOURCES),
    "dinov2": Converter(convert_dinov2.read_dinov2_encoder, convert_dinov2.PINNED_SOURCES),
}


def read_pretrained_encoder(source: str | None, config: ArchitectureConfig) -> Variables | None:
    """Returns the encoder's part of stage one's variables, or None for random initialization.

    `source` is a path, `hf://owner/name`, "imagenet" for the encoder's default source, or None.

    Raises:
        InputError: If the weights are unreadable, or do not match the encoder.
    """
    converter = _get_converter(config)
    if source == "imagenet":
        source = converter.default_sources.get(config.name)
    if source is None:
        name = config.encoder if config.custom_encoder else config.name
        _log.info("The %s encoder is randomly initialized.", name)
        return None
    return converter.read(source, config)


def _get_converter(config: ArchitectureConfig) -> Converter:
    spec = get_encoder_spec(config)
    weights_format = spec.module_type.weights_format
    if spec.read_pretrained is None and weights_format in CONVERTERS:
        return CONVERTERS[weights_format]
    sources = {config.name: spec.imagenet_source} if spec.imagenet_source else {}
    return Converter(_read_custom_encoder, sources)


def _read_custom_encoder(source: str, config: ArchitectureConfig) -> Variables:
    """Calls `EncoderSpec.read_pretrained`, and checks each path and shape of its result."""
    spec = get_encoder_spec(config)
    if spec.read_pretrained is None:
        raise InputError(
            f"The encoder {spec.name} has no read_pretrained, so it cannot load {source}. Set "
            "model.pretrained=None."
        )
    expected_shapes = {
        path.replace("/encoder/", "/", 1): shape
        for path, shape in get_variable_shapes(config)["stage1"].items()
        if is_encoder_path(path)
    }
    arrays = flatten_variables(dict(spec.read_pretrained(source, create_encoder_settings(config))))
    errors = [
        f"{path} has shape {np.shape(x)} instead of {expected_shapes[path]}"
        if path in expected_shapes
        else f"{path} is not a variable"
        for path, x in arrays.items()
        if np.shape(x) != expected_shapes.get(path)
    ]
    if errors or not arrays:
        raise InputError(
            f"The weights from {source} do not match the encoder {spec.name}: "
            f"{format_truncated_list(errors) or 'the result is empty'}. read_pretrained must "
            "return a subset of its variables: "
            f"{format_truncated_list(list(expected_shapes))}."
        )
    _log.info(
        "Loaded %d of the encoder's %d variables from %s.",
        len(arrays),
        len(expected_shapes),
        source,
    )
    if missing_paths := [path for path in expected_shapes if path not in arrays]:
        _log.warning(
            "These encoder variables are randomly initialized: %s.",
            format_truncated_list(missing_paths),
        )
    return unflatten_variables(
        {path.replace("/", "/encoder/", 1): np.asarray(x, np.float32) for path, x in arrays.items()}
    )
