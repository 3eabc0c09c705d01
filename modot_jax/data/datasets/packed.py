"""Reads and writes TFDS datasets in ArrayRecord files, without TensorFlow.

The output of `modot data pack` is such a dataset, with additional metadata in `modot.json`.
"""

import functools
import importlib
import io
import json
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from modot_jax.config.schema import DataConfig
from modot_jax.data.dataset import EXTRA_ROLES, Dataset, NoSuchSplitError, Sample, SampleRef
from modot_jax.errors import InputError
from modot_jax.geometry import Camera
from modot_jax.io import serialization
from modot_jax.io.decoding import wrap_read_errors
from modot_jax.io.serialization import get_field_values

DOWNLOAD_HINT = "`modot data pack` creates a packed dataset."
FORMAT_VERSION = 2
METADATA_FILE = "modot.json"
# Stored key to field of `Dataset`, for each split in modot.json. A split also has "names"
# and, after version 0.1.0, "sample_hashes".
SPLIT_KEYS = {
    "split": "split",
    "scale": "scale",
    "depth_kind": "depth_kind",
    "has_boundaries": "has_boundaries",
    "has_depth": "has_depth",
    "holes_are_far": "missing_depth_is_background",
    "has_own_labels": "has_own_labels",
    "layout": "layout",
    "digest": "digest",
}
# TFDS feature to field of `Sample`, dtype and shape. A field that is None is stored empty.
# A record also has the features "name" and "image".
ARRAY_FEATURES: dict[str, tuple[str, type, tuple[int | None, ...]]] = {
    "depth": ("depth", np.float32, (None, None)),
    "boundary": ("boundary", np.bool_, (None, None)),
    "known": ("boundary_valid_mask", np.bool_, (None, None)),
    "normals": ("normals", np.float32, (None, None, 3)),
    "instances": ("instances", np.int32, (None, None)),
    "semantics": ("semantics", np.int32, (None, None)),
    "planes": ("planes", np.int32, (None, None)),
    "plane_normals": ("plane_normals", np.float32, (None, 3)),
    # fx, fy, cx, cy and four tilt terms for `Sample.camera`. Only the first four values, which
    # version 0.1.0 never wrote, for `Sample.exif_camera`.
    "camera": ("camera", np.float64, (None,)),
}

_RECORDS_PER_FILE = 1024
_MODULE_NAME = "modot_jax.data.tfds_store"  # Stored in dataset_info.json, so not `__name__`.


class RecordReader:
    """A picklable reader of one TFDS split, in a local directory or an object store."""

    def __init__(self, directory: str, split: str) -> None:
        self._directory, self._split = directory, split

    def __reduce__(self) -> tuple[Any, ...]:
        return RecordReader, (self._directory, self._split)

    def __len__(self) -> int:
        return len(self._source)

    def read_record(self, index: int, feature_names: Collection[str]) -> dict[str, Any]:
        """Decodes only the image and the features in `feature_names`.

        Raises `InputError` if the record is unreadable.
        """
        from tensorflow_datasets import decode

        try:
            features = self._source.dataset_info.features
            decoders = {
                name: decode.SkipDecoding() for name in features if name not in feature_names
            }
            record = features.deserialize_example_np(self._source[index], decoders=decoders)
            # TFDS would prefer OpenCV for the image, whose JPEG pixels can differ.
            image = decode_image(record["image"])
            return {"image": image} | {name: record[name] for name in feature_names}
        except InputError:
            raise
        except Exception as error:  # The five underlying libraries have no common exception type.
            raise InputError(
                f"Cannot read record {index} of the {self._split} split in {self._directory}: "
                f"{error}"
            ) from error

    @functools.cached_property
    def _source(self) -> Any:
        _require_array_record()
        import tensorflow_datasets as tfds

        builder = tfds.builder_from_directory(self._directory)
        if tfds.core.FileFormat.ARRAY_RECORD not in builder.info.available_file_formats():
            raise InputError(
                f"{self._directory} has no ArrayRecord files, and other formats need TensorFlow. "
                "Prepare it with --file_format=array_record."
            )
        deserialize_method = tfds.decode.DeserializeMethod.RAW_BYTES
        return builder.as_data_source(self._split, deserialize_method=deserialize_method)


def has_validation(config: DataConfig) -> bool:
    """Returns whether the packed dataset has a stored val split."""
    try:
        return bool(open_split(config, "val"))
    except NoSuchSplitError:
        return False


def open_split(config: DataConfig, split: str) -> Dataset:
    """Opens a packed dataset in a local directory or an object store.

    Raises `NoSuchSplitError` for an absent split, and `InputError` for an invalid `modot.json`.
    """
    from etils import epath

    directory = epath.Path(config.root).expanduser()
    with wrap_read_errors(directory / METADATA_FILE):
        stored = json.loads((directory / METADATA_FILE).read_bytes())
        if not isinstance(stored, dict):
            raise InputError(f"{directory / METADATA_FILE} must hold a JSON object.")
        serialization.pop_format_version(stored, FORMAT_VERSION, directory)
        if split not in stored["splits"]:
            raise NoSuchSplitError(
                f"{directory} has no {split} split, only {', '.join(stored['splits'])}."
            )
        record = stored["splits"][split]
        fields, names = get_field_values(record, SPLIT_KEYS), record["names"]
    extra_files = dict.fromkeys(EXTRA_ROLES, str(directory))
    refs = [SampleRef(name, extra_files, row) for row, name in enumerate(names)]
    read = functools.partial(_read_sample, RecordReader(str(directory), split))
    return Dataset(refs=refs, read=read, sample_hashes=record.get("sample_hashes", ()), **fields)


def get_feature_arrays(sample: Sample) -> dict[str, np.ndarray]:
    """Returns the arrays of `ARRAY_FEATURES` for one record. A field that is None is empty."""
    values = {key: getattr(sample, field) for key, (field, _, _) in ARRAY_FEATURES.items()}
    if camera := sample.camera or sample.exif_camera:
        tilt = camera.tilt if sample.camera else ()
        values["camera"] = [camera.fx, camera.fy, camera.cx, camera.cy, *tilt]
    return {
        key: np.zeros([side or 0 for side in shape], dtype)
        if values[key] is None
        else np.ascontiguousarray(values[key], dtype)
        for key, (_, dtype, shape) in ARRAY_FEATURES.items()
    }


def _read_sample(reader: RecordReader, ref: SampleRef) -> Sample:
    keys = [key for key in ARRAY_FEATURES if key in ref.files or key not in EXTRA_ROLES]
    record = reader.read_record(ref.row or 0, keys)
    arrays: dict[str, Any] = {key: record[key] for key in keys if record[key].size}
    fields = {ARRAY_FEATURES[key][0]: values for key, values in arrays.items()}
    if "camera" in fields:
        fx, fy, cx, cy, *tilt = fields.pop("camera").tolist()
        if tilt:
            fields["camera"] = Camera(fx, fy, cx, cy, tuple(tilt))
        else:
            fields["exif_camera"] = Camera(fx, fy, cx, cy)
    return Sample(ref.name, record["image"], **fields)


def decode_image(encoded: bytes) -> np.ndarray:
    """Returns (H, W, 3) uint8 RGB, ignoring any EXIF orientation or color profile."""
    return np.asarray(Image.open(io.BytesIO(encoded)).convert("RGB"))


def write_records(
    directory: Path, name: str, features: Any, splits: Mapping[str, Iterable[dict[str, Any]]]
) -> None:
    """Writes a TFDS dataset in the order of the examples, which TFDS's builders would shuffle."""
    _require_array_record()
    import tensorflow_datasets as tfds

    version = tfds.core.Version("1.0.0")
    identity = tfds.core.DatasetIdentity(name, version, str(directory), _MODULE_NAME)
    info = tfds.core.DatasetInfo(builder=identity, features=features, disable_shuffling=True)
    writer = tfds.core.SequentialWriter(info, _RECORDS_PER_FILE, file_format="array_record")
    writer.initialize_splits(list(splits))
    writer.add_examples(splits)
    writer.close_all()


def _require_array_record() -> None:
    try:
        importlib.import_module("array_record.python.array_record_module")
    except ImportError as error:
        raise InputError(
            f"Packed and TFDS datasets need the array-record package: {error}. Install it or, on "
            "Windows, for which it has no build, use WSL or the unpacked dataset."
        ) from error
