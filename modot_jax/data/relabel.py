"""Generates boundary labels from a sample's depth or segment IDs, and detects stale labels.

A hidden file beside the labels records their input files, with one JSON object per line. Labels are
identified by digest, so a renamed sample keeps its record, and a label that the user has edited has
no record.
"""

import collections
import contextlib
import dataclasses
import functools
import json
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from modot_jax.config.schema import LabelSource
from modot_jax.data.dataset import Dataset, Sample, SampleRef
from modot_jax.errors import InputError, format_truncated_list
from modot_jax.geometry import DEFAULT_FOV_DEGREES, Camera, DepthKind, DepthScale
from modot_jax.io.digest_cache import get_file_digests
from modot_jax.io.serialization import get_field_values, get_stored_values

if TYPE_CHECKING:
    from modot_jax.labeling import Labels

PROVENANCE_FILE = ".modot-label-provenance"
# Stored key to field of `Provenance`.
_PROVENANCE_KEYS = {
    "label": "label_digest",
    "inputs": "input_digests",
    "source": "source",
    "missing_depth_is_background": "missing_depth_is_background",
}
_APPEND_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_APPEND | getattr(os, "O_NOFOLLOW", 0)


def make_labels(
    sample: Sample,
    source: LabelSource,
    kind: DepthKind,
    scale: DepthScale,
    missing_depth_is_background: bool,
) -> "Labels":
    """Computes (H, W) boundary labels from `source`, for depth of this `kind` and `scale`.

    With `missing_depth_is_background`, missing depth is infinitely far, except outside
    `sample.boundary_valid_mask`. Raises `InputError` if the sample lacks the IDs that `source`
    needs, or if `source` needs depth and `scale` is "affine_disparity".
    """
    from modot_jax import labeling  # It imports scikit-image, which is slow, and rarely needed.

    if scale == "affine_disparity" and source in ("occlusions", "depth_edges"):
        raise InputError(
            f"Cannot label {source} in {sample.name}: with depth_scale={scale}, the size of a "
            "depth discontinuity is unknown. Use the label source instances or semantics."
        )
    depth = sample.depth
    camera = sample.camera or Camera.from_fov(DEFAULT_FOV_DEGREES, *depth.shape)
    if source == "occlusions":
        labels = labeling.label_occlusions(
            depth,
            kind,
            camera,
            normals=sample.normals,
            instances=sample.instances,
            is_metric=scale == "metric",
            missing_depth_is_background=missing_depth_is_background,
        )
        if missing_depth_is_background and sample.boundary_valid_mask is not None:
            return _exclude_masked_pixels(labels, sample.boundary_valid_mask)
        return labels
    if source == "depth_edges":
        return labeling.label_depth_edges(depth, kind, camera)
    if (ids := getattr(sample, source)) is None:
        raise InputError(
            f"{sample.name} has no {source}. Add them, or use the label source occlusions."
        )
    return labeling.label_contours(ids, depth, kind, camera)


def relabel_dataset(dataset: Dataset, source: LabelSource) -> Dataset:
    """Returns a dataset that generates the boundaries of each sample as it is read."""
    generate_labels = functools.partial(
        make_labels,
        source=source,
        kind=dataset.depth_kind,
        scale=dataset.scale,
        missing_depth_is_background=dataset.missing_depth_is_background,
    )
    read = functools.partial(_read_relabeled, dataset.read, generate_labels)
    return dataclasses.replace(dataset, read=read, has_boundaries=True, unread_roles=frozenset())


def _exclude_masked_pixels(labels: "Labels", valid_mask: np.ndarray) -> "Labels":
    """Marks the pixels outside `valid_mask`, and their 8-neighbors, as unlabeled.

    Readers set masked depth to 0, so the mask's border would be labeled as a background contour.
    """
    from scipy import ndimage

    is_valid = labels.valid_mask & ~ndimage.binary_dilation(~valid_mask, np.ones((3, 3), bool))
    return dataclasses.replace(labels, boundary=labels.boundary & is_valid, valid_mask=is_valid)


def _read_relabeled(
    read: Callable[[SampleRef], Sample],
    generate_labels: Callable[[Sample], "Labels"],
    ref: SampleRef,
) -> Sample:
    sample = read(ref)
    labels = generate_labels(sample)
    return dataclasses.replace(
        sample, boundary=labels.boundary, boundary_valid_mask=labels.valid_mask
    )


@dataclasses.dataclass(frozen=True)
class Provenance:
    """The input files and options from which one label file was generated."""

    label_digest: str
    input_digests: Mapping[str, str]  # By role.
    source: LabelSource
    missing_depth_is_background: bool


def get_input_files(ref: SampleRef, source: LabelSource) -> dict[str, str]:
    """Returns the paths, by role, that labels from `source` depend on."""
    roles = {"depth", "known", *(("normals", "instances") if source == "occlusions" else (source,))}
    return {role: path for role, path in ref.files.items() if role in roles}


def record_provenance(directory: Path, provenance: Provenance) -> None:
    """Appends a record to `PROVENANCE_FILE` in the label `directory`."""
    line = json.dumps(get_stored_values(provenance, _PROVENANCE_KEYS))
    with os.fdopen(os.open(directory / PROVENANCE_FILE, _APPEND_FLAGS, 0o666), "wb") as file:
        file.write(f"{line}\n".encode())


def find_stale_labels(refs: Sequence[SampleRef]) -> dict[str, Provenance]:
    """Returns, by path, each generated label whose input files now have other contents.

    An input file that has been deleted or added does not make a label stale.
    """
    labeled = [ref for ref in refs if "boundary" in ref.files]
    records = collections.defaultdict(list)
    for directory in {ref.files["boundary"].rpartition("/")[0] for ref in labeled}:
        for provenance in _read_provenance(Path(directory)):
            records[provenance.label_digest].append(provenance)
    if not records:
        return {}
    label_digests = get_file_digests(ref.files["boundary"] for ref in labeled)
    generated = [
        (ref, candidates)
        for ref in labeled
        if (candidates := records.get(label_digests[ref.files["boundary"]]))
    ]
    roles = {
        role for group in records.values() for record in group for role in record.input_digests
    }
    digests = get_file_digests(
        path for ref, _ in generated for role, path in ref.files.items() if role in roles
    )
    # Samples may have identical labels, such as empty ones, so the key includes the depth digest.
    inputs = collections.defaultdict(list)
    for label_digest, group in records.items():
        for provenance in group:
            inputs[label_digest, provenance.input_digests["depth"]].append(provenance.input_digests)

    def is_current(ref: SampleRef) -> bool:
        current = {role: digests[path] for role, path in ref.files.items() if role in roles}
        return any(
            all(current.get(role, digest) == digest for role, digest in recorded.items())
            for recorded in inputs[label_digests[ref.files["boundary"]], current["depth"]]
        )

    return {
        ref.files["boundary"]: candidates[-1]
        for ref, candidates in generated
        if not is_current(ref)
    }


def describe_stale_labels(refs: Sequence[SampleRef]) -> list[str]:
    """Returns one error message if any label is stale. All files of `refs` must exist."""
    if not (paths := list(find_stale_labels(refs))):
        return []
    return [
        f"The depth or other inputs of {len(paths)} generated boundary labels have changed: "
        f"{format_truncated_list(paths)}. Run `modot data label` to regenerate them."
    ]


def _read_provenance(directory: Path) -> list[Provenance]:
    try:
        lines = (directory / PROVENANCE_FILE).read_bytes().splitlines()
    except OSError:
        return []
    records = []
    for line in lines:
        with contextlib.suppress(ValueError, KeyError, TypeError):  # Skips a truncated record.
            provenance = Provenance(**get_field_values(json.loads(line), _PROVENANCE_KEYS))
            if "depth" in provenance.input_digests:
                records.append(provenance)
    return records
