"""Identifies samples and splits by content, independently of file names and locations.

Models, checkpoints and packed datasets store these hashes, so the algorithms must not change.
"""

import collections
import hashlib
import json
from typing import Any

from modot_jax.config.schema import DataConfig
from modot_jax.data.dataset import Dataset
from modot_jax.data.registry import DATASETS
from modot_jax.io.digest_cache import get_file_digests

_HASH_LENGTH = 16  # Hex digits. Two sets of a million samples collide with probability 5e-8.


def compute_sample_hashes(dataset: Dataset) -> list[str]:
    """Returns a hash for each sample. It covers only the image, so relabeling preserves it."""
    if dataset.sample_hashes:
        return [dataset.sample_hashes[ref.row or 0] for ref in dataset.refs]
    digests = get_file_digests(ref.files["image"] for ref in dataset.refs if "image" in ref.files)
    return [
        _hash_json([digests[ref.files["image"]], ref.row])
        if "image" in ref.files
        # Rendered rooms, TFDS records and the packed datasets of version 0.1.0 have no image file.
        else _hash_json([dataset.digest or dataset.layout, ref.name, ref.row])
        for ref in dataset.refs
    ]


def compute_content_fingerprint(dataset: Dataset, config: DataConfig) -> dict[str, str]:
    """Returns a hash for each file role, and one for the metadata, which depend on sample order.

    `config` must be the config that `dataset` was opened with.
    """
    fingerprint = {
        "samples": _hash_json(compute_sample_hashes(dataset)),
        "metadata": _hash_json(_get_metadata(dataset, config)),
    }
    if dataset.digest:
        return fingerprint | {"records": _hash_json(dataset.digest)}
    labels = [
        (index, role, path)
        for index, ref in enumerate(dataset.refs)
        for role, path in dataset.get_files(ref).items()
        if role != "image"
    ]
    digests = get_file_digests(path for _, _, path in labels)
    digests_by_role = collections.defaultdict(list)
    for index, role, path in labels:
        digests_by_role[role].append((index, digests[path]))
    return fingerprint | {role: _hash_json(values) for role, values in digests_by_role.items()}


def _get_metadata(dataset: Dataset, config: DataConfig) -> list[Any]:
    """Returns the resolved settings that determine how the files are interpreted."""
    spec = DATASETS[config.layout]
    metadata = spec.read_metadata(config) if spec.read_metadata else config
    numbers = [metadata.png_units_per_metre, metadata.fov_degrees, *(metadata.intrinsics or ())]
    camera_digests = []
    if spec.find_camera_file and (path := spec.find_camera_file(config)):
        camera_digests = list(get_file_digests([str(path)]).values())
    return [
        dataset.scale,
        dataset.depth_kind,
        dataset.missing_depth_is_background,
        [number and float(number) for number in numbers],
        camera_digests,
    ]


def _hash_json(values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:_HASH_LENGTH]
