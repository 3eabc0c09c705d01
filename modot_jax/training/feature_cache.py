"""A disk cache of a frozen encoder's feature maps, keyed by the encoder and the image's pixels."""

import contextlib
import functools
import hashlib
import logging
from pathlib import Path

import jax
import numpy as np
import safetensors
import safetensors.numpy

from modot_jax.data.dataset import Batch
from modot_jax.io.safe_write import stage_file
from modot_jax.models.modot import MoDOT, cast_weights, merge_stages
from modot_jax.models.variables import Variables, flatten_variables
from modot_jax.ops.backend import get_compiler_options
from modot_jax.trace_cache import get_cache_directory
from modot_jax.weights.tensor_io import compute_checksum

_log = logging.getLogger(__name__)

_VERSION = 1  # Increment it when a built-in encoder's output changes.
_SUFFIX = ".safetensors"


class FeatureCache:
    """Computes each image's feature maps once, and stores them as float16.

    To stay within `max_bytes`, it deletes the least recently used files of earlier runs. Once the
    current run's files total `max_bytes`, the maps of further images are recomputed on each use.
    """

    def __init__(self, model: MoDOT, encoder_variables: Variables, max_bytes: int) -> None:
        self._directory = get_cache_directory() / "features"
        checksum = compute_checksum(flatten_variables(encoder_variables))
        self._key = f"{_VERSION} {model.config.encoder} {model.dtype} {checksum}"
        weights = cast_weights(model, {"stage1": encoder_variables})
        self._variables = jax.device_put(merge_stages(weights))
        self._encode = jax.jit(
            functools.partial(model.apply, method=model.encode_images),
            compiler_options=get_compiler_options(),
        )
        statuses = {path: path.stat() for path in self._directory.glob(f"[!.]*{_SUFFIX}")}
        newest_first = sorted(statuses, key=lambda path: -statuses[path].st_mtime)
        self._unused_sizes = {path: statuses[path].st_size for path in newest_first}
        self._free_bytes = max_bytes - sum(self._unused_sizes.values())
        _log.info(
            "Caching up to %g GB of encoder features in %s.", max_bytes / 1e9, self._directory
        )

    def add_feature_maps(self, batch: Batch) -> Batch:
        """Returns `batch` with the float16 `feature_maps` of its images, before color jitter."""
        maps_by_image = [self._load_or_compute(image) for image in batch.image]
        return batch._replace(feature_maps=tuple(map(np.stack, zip(*maps_by_image, strict=True))))

    def _load_or_compute(self, image: np.ndarray) -> list[np.ndarray]:
        hasher = hashlib.sha256(f"{self._key} {image.shape}".encode())
        hasher.update(np.ascontiguousarray(image))
        path = self._directory / f"{hasher.hexdigest()}{_SUFFIX}"
        with contextlib.suppress(OSError, safetensors.SafetensorError):
            stored = safetensors.numpy.load_file(path)
            path.touch()
            self._unused_sizes.pop(path, None)
            return [stored[str(index)] for index in range(len(stored))]
        maps = [np.asarray(x, np.float16)[0] for x in self._encode(self._variables, image[None])]
        with contextlib.suppress(OSError):  # A failed write only causes a later cache miss.
            self._store_maps(path, maps)
        return maps

    def _store_maps(self, path: Path, maps: list[np.ndarray]) -> None:
        contents = safetensors.numpy.save({str(index): x for index, x in enumerate(maps)})
        while self._free_bytes < len(contents) and self._unused_sizes:
            oldest_path, size = self._unused_sizes.popitem()
            oldest_path.unlink(missing_ok=True)
            self._free_bytes += size
        if self._free_bytes >= len(contents):
            with stage_file(path) as temporary_path:
                temporary_path.write_bytes(contents)
            self._free_bytes -= len(contents)
