"""`modot data pack`: converts any dataset to the "packed" layout, of TFDS ArrayRecord files."""

import functools
import hashlib
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from modot_jax.config.schema import DataConfig
from modot_jax.data.dataset import Dataset
from modot_jax.data.datasets import packed
from modot_jax.data.datasets.packed import decode_image, write_records
from modot_jax.data.fingerprint import compute_sample_hashes
from modot_jax.data.splits import open_available_splits, open_split, resolve_all_overlaps
from modot_jax.io.progress import ProgressBar
from modot_jax.io.safe_write import create_directory_atomically, write_json
from modot_jax.io.serialization import get_stored_values
from modot_jax.parallel import map_in_threads


def pack_dataset(config: DataConfig, output_directory: Path) -> dict[str, int]:
    """Stores every split losslessly, and returns the number of samples by split.

    Raises:
        InputError: If a sample is unreadable, the splits overlap, or `output_directory` is not
            empty. No output remains after an error.
    """
    import tensorflow_datasets as tfds

    # The reader of a packed dataset does not repeat this check.
    splits = resolve_all_overlaps(open_available_splits(config, open_split), config.layout)
    features = {"name": tfds.features.Text(), "image": tfds.features.Image()} | {
        key: tfds.features.Tensor(shape=shape, dtype=dtype, encoding="zlib")
        for key, (_, dtype, shape) in packed.ARRAY_FEATURES.items()
    }
    hashers = {split: hashlib.sha256() for split in splits}
    with create_directory_atomically(output_directory) as root:
        examples = {split: _generate_examples(splits[split], hashers[split]) for split in splits}
        write_records(root, "modot", tfds.features.FeaturesDict(features), examples)
        metadata_by_split = {
            split: get_stored_values(dataset, packed.SPLIT_KEYS)
            | {
                "digest": hashers[split].hexdigest(),
                "names": [ref.name for ref in dataset.refs],
                "sample_hashes": compute_sample_hashes(dataset),
            }
            for split, dataset in splits.items()
        }
        metadata = {"format_version": packed.FORMAT_VERSION, "splits": metadata_by_split}
        write_json(root / packed.METADATA_FILE, metadata)
    return {split: len(dataset) for split, dataset in splits.items()}


def _generate_examples(dataset: Dataset, hasher: Any) -> Iterator[dict[str, Any]]:
    """Yields one TFDS example per sample, and updates `hasher` with its image and arrays."""
    examples = map_in_threads(functools.partial(_create_example, dataset), range(len(dataset)))
    for example in ProgressBar(examples, f"pack {dataset.split}", len(dataset), unit="sample"):
        hasher.update(example["image"].getbuffer())
        for key in packed.ARRAY_FEATURES:
            hasher.update(example[key])
        yield example


def _create_example(dataset: Dataset, index: int) -> dict[str, Any]:
    sample = dataset[index]
    arrays = packed.get_feature_arrays(sample)
    image = _encode_image(sample.image, dataset.refs[index].files.get("image", ""))
    # A file name need not be valid UTF-8. Readers take the exact name from modot.json.
    name = sample.name.encode(errors="backslashreplace").decode()
    return {"name": name, "image": image, **arrays}


def is_plain_image_file(path: Path, image: np.ndarray) -> bool:
    """Returns whether `path` is a JPEG or PNG file whose stored RGB pixels equal `image`."""
    if path.suffix.lower() not in (".jpg", ".jpeg", ".png"):
        return False
    contents = path.read_bytes()
    is_rgb = Image.open(io.BytesIO(contents)).mode == "RGB"
    return is_rgb and np.array_equal(decode_image(contents), image)


def _encode_image(image: np.ndarray, source_path: str) -> io.BytesIO:
    """Returns the bytes of `source_path` if they decode to exactly `image`, and else a new PNG.

    A source JPEG is smaller than the PNG, and faster to decode.
    """
    if is_plain_image_file(Path(source_path), image):
        return io.BytesIO(Path(source_path).read_bytes())
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "PNG", compress_level=1)
    buffer.seek(0)
    return buffer
