"""Opens the splits of a dataset of any layout, and detects samples that occur in two splits."""

import contextlib
import dataclasses
import hashlib
import os
from collections.abc import Callable, Mapping

from modot_jax.config.schema import DataConfig
from modot_jax.data.dataset import SPLITS, Dataset, NoSuchSplitError
from modot_jax.data.registry import DATASETS
from modot_jax.data.relabel import relabel_dataset
from modot_jax.data.transforms import resize_dataset
from modot_jax.errors import InputError, format_truncated_list
from modot_jax.io.digest_cache import get_file_digests

_MAX_LISTED_ERRORS = 200


def open_split_unchecked(config: DataConfig, split: str) -> Dataset:
    """Opens one of `SPLITS`, or "all" if the layout has it. Lists missing files in `errors`.

    Raises `NoSuchSplitError` for an absent split, and `InputError` for an invalid dataset.
    """
    spec = DATASETS[config.layout]
    if split == "all" and not spec.has_all_split:
        raise NoSuchSplitError(
            f"The {config.layout} layout has no split named all. Use one of {', '.join(SPLITS)}."
        )
    try:
        has_stored_validation = spec.has_stored_validation and spec.has_stored_validation(config)
        if config.val_count and split in ("train", "val") and not has_stored_validation:
            dataset = _split_train_val(spec.open_split(config, "train"), split, config.val_count)
        else:
            dataset = spec.open_split(config, split)
        return dataclasses.replace(dataset, layout=dataset.layout or config.layout)
    except NoSuchSplitError:
        raise
    except InputError as error:
        raise InputError(f"{error} {spec.download_hint}".strip()) from error


def open_split(config: DataConfig, split: str) -> Dataset:
    """Like `open_split_unchecked`, but raises `InputError` if the split has any `errors`."""
    dataset = open_split_unchecked(config, split)
    if not (errors := dataset.errors):
        return dataset
    unlisted_count = len(errors) - _MAX_LISTED_ERRORS
    lines = [
        f"The {split} split of {config.root} has {len(errors)} error{'s' * (len(errors) > 1)}:",
        *(f"  {error}" for error in errors[:_MAX_LISTED_ERRORS]),
        f"  `modot data check` lists the other {unlisted_count}." if unlisted_count > 0 else "",
        DATASETS[config.layout].download_hint,
    ]
    raise InputError("\n".join(filter(None, lines)))


def open_available_splits(
    config: DataConfig, open_function: Callable[..., Dataset]
) -> dict[str, Dataset]:
    """Opens each of `SPLITS` that exists. Raises `InputError` if none does."""
    splits, messages = {}, []
    for split in SPLITS:
        try:
            splits[split] = open_function(config, split)
        except NoSuchSplitError as error:
            messages.append(str(error))
    if not splits:
        raise InputError(
            "\n  ".join([f"data.root={config.root} has no split:", *dict.fromkeys(messages)])
        )
    return splits


@dataclasses.dataclass(frozen=True)
class TrainingSplits:
    """The splits of a training run, resized as the config specifies."""

    train: Dataset
    val: Dataset | None
    test: Dataset


def open_for_training(config: DataConfig, with_instances: bool = False) -> TrainingSplits:
    """Opens all splits, and applies `data.train_share`, `data.train_labels` and resizing.

    Raises `InputError` if the train or test split is absent, a file is missing, or splits overlap.
    """
    splits = {split: open_split(config, split) for split in ("train", "test")}
    with contextlib.suppress(NoSuchSplitError):
        splits["val"] = open_split(config, "val")
    splits = resolve_all_overlaps(splits, config.layout)
    train, val, test = splits["train"], splits.get("val"), splits["test"]
    train = train.skip_extra_roles(keep=["instances"] * with_instances)
    if config.train_share < 1:
        train = _select_fraction(train, config.train_share)
    if config.train_labels:
        train = relabel_dataset(train, config.train_labels)
    return TrainingSplits(
        resize_dataset(train, config.short_side),
        val and resize_dataset(val, config.scored_short_side),
        resize_dataset(test, config.scored_short_side),
    )


def open_for_scoring(config: DataConfig, split: str) -> Dataset:
    """Opens a split, and checks it for overlap with the train split if that is available."""
    dataset = resize_dataset(open_split(config, split), config.scored_short_side)
    if split in ("train", "all"):
        return dataset
    try:
        train = open_split(config, "train")
    except InputError:
        return dataset  # Evaluation must work without the training data.
    return resolve_split_overlap(dataset, train, config.layout)


def compute_size_fingerprint(dataset: Dataset) -> str:
    """Returns a hash of the sample names and file sizes, independent of the root directory."""
    digest = hashlib.sha256((dataset.digest or "").encode())
    for ref in dataset.refs:
        paths = () if dataset.digest else dataset.get_files(ref).values()
        sizes = [os.stat(path).st_size for path in paths]  # noqa: PTH116 (`Path` is slower)
        digest.update(repr((ref.name, sizes)).encode())
    return digest.hexdigest()[:16]


def _select_fraction(train: Dataset, fraction: float) -> Dataset:
    """Returns a pseudorandom subset, which contains the subset of any smaller `fraction`."""
    shuffled = sorted(train.refs, key=lambda ref: hashlib.sha256(os.fsencode(ref.name)).digest())
    return dataclasses.replace(train, refs=shuffled[: max(round(fraction * len(train)), 1)])


def _split_train_val(train: Dataset, split: str, val_count: int) -> Dataset:
    if val_count >= len(train):
        raise InputError(
            f"data.val_count={val_count} must be less than the {len(train)} training samples."
        )
    refs = train.refs[:-val_count] if split == "train" else train.refs[-val_count:]
    return dataclasses.replace(train, split=split, refs=refs)


def resolve_all_overlaps(splits: Mapping[str, Dataset], layout: str) -> dict[str, Dataset]:
    """Applies `resolve_split_overlap` to each pair of `splits`, which may lack any of `SPLITS`.

    Also raises `InputError` if all validation samples are test samples.
    """
    resolved = dict(splits)
    for split in ("test", "val"):
        if split in splits and "train" in splits:
            resolved[split] = resolve_split_overlap(splits[split], splits["train"], layout)
    val, test = resolved.get("val"), resolved.get("test")
    # A folder dataset without test/ returns val/ as its test split, under the name "val".
    if val and test and test.split != "val" and resolve_split_overlap(val, test, layout) is not val:
        raise InputError(
            f"All {len(val)} validation samples are in the test split. Set data.val_list or "
            "data.val_count to select other samples."
        )
    return resolved


def resolve_split_overlap(dataset: Dataset, other: Dataset, layout: str) -> Dataset:
    """Returns `dataset`, renamed to `other.split` if all of its samples are in `other`.

    A complete overlap is a deliberate overfitting test. A partial one raises `InputError`.
    """
    overlap_check = DATASETS[layout].overlap_check
    if overlap_check == "none":
        return dataset
    shared_names = (
        _find_duplicate_images(dataset, other)
        if overlap_check == "image_bytes"
        else _find_shared_names(dataset, other)
    )
    if len(shared_names) == len(dataset):
        return dataclasses.replace(dataset, split=other.split)
    if shared_names:
        raise InputError(
            f"{len(shared_names)} of the {len(dataset)} {dataset.split} samples are also "
            f"{other.split} samples: {format_truncated_list(shared_names)}. Remove them from one "
            "split."
        )
    return dataset


def _find_shared_names(dataset: Dataset, other: Dataset) -> list[str]:
    """Compares only names, since a published split may contain identical renders."""
    other_keys = {ref.name for ref in other.refs}
    return [ref.name for ref in dataset.refs if ref.name in other_keys]


def _find_duplicate_images(dataset: Dataset, other: Dataset) -> list[str]:
    """Returns the names of the samples whose image file is byte-identical to one in `other`."""
    sizes = [
        [ref.get_path("image").stat().st_size for ref in split.refs] for split in (dataset, other)
    ]
    common_sizes = set(sizes[0]) & set(sizes[1])
    dataset_paths, other_paths = (
        [
            (ref.name, ref.files["image"])
            for ref, size in zip(split.refs, split_sizes, strict=True)
            if size in common_sizes
        ]
        for split, split_sizes in zip((dataset, other), sizes, strict=True)
    )
    digests = get_file_digests(path for _, path in (*dataset_paths, *other_paths))
    other_keys = {digests[path] for _, path in other_paths}
    return [name for name, path in dataset_paths if digests[path] in other_keys]
