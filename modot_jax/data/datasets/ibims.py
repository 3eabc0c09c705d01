"""iBims-1, as its MATLAB files or its PNGs, and iBims1_OR with P2ORM's occlusion boundaries."""

import csv
import dataclasses
import functools
from pathlib import Path
from typing import Any

import numpy as np

from modot_jax.config.schema import DataConfig
from modot_jax.data import sample_files
from modot_jax.data.dataset import Dataset, Sample, SampleRef
from modot_jax.data.datasets.split_lists import (
    get_root_directory,
    read_split_lines,
    resolve_sample_refs,
)
from modot_jax.io.arrays import read_mat
from modot_jax.io.decoding import wrap_read_errors
from modot_jax.io.depth import read_depth, zero_invalid_depth
from modot_jax.io.filesystem import find_first_match, list_sorted_stems
from modot_jax.io.intrinsics import parse_stored_intrinsics
from modot_jax.io.lists import read_list
from modot_jax.io.masks import read_boundary, read_mask

DOWNLOAD_HINT = (
    "iBims-1 is at https://www.asg.ed.tum.de/lmf/ibims1/, and iBims1_OR is linked from "
    "https://github.com/tim885/P2ORM."
)
_UNITS_PER_METER = 65535 / 50
_MASK_NAMES = ("mask_invalid", "mask_transp")  # Despite their names, True at valid pixels.
_PNG_DIRECTORIES = {"image": "rgb", "depth": "depth", "boundary": "edges"} | {
    name: name for name in _MASK_NAMES
}


def open_ibims_split(config: DataConfig, split: str) -> Dataset:
    """Opens iBims-1 from ibims1_core_mat/ if it exists, or else from ibims1_core_raw/."""
    root = get_root_directory(config)
    if (root / "ibims1_core_mat").is_dir():
        refs, errors = _find_mat_samples(config, split, "ibims1_core_mat")
        return Dataset(split, refs, _read_mat_sample, "metric", "planar", errors=errors)

    def locate_sample(name: str) -> SampleRef:
        paths = {role: f"{directory}/{name}.png" for role, directory in _PNG_DIRECTORIES.items()}
        return SampleRef(name, paths | {"camera": f"calib/{name}.txt"})

    raw_directory = root / "ibims1_core_raw"
    lines = read_split_lines(
        config, split, test=lambda: _list_sample_names(root, raw_directory / "rgb", ".png")
    )
    has_edges = (raw_directory / "edges").is_dir()
    refs, errors = resolve_sample_refs(
        raw_directory, lines, locate_sample, {"camera", *([] if has_edges else ["boundary"])}
    )
    return Dataset(split, refs, _read_png_sample, "metric", "planar", has_edges, errors=errors)


def open_ibims_or_split(config: DataConfig, split: str) -> Dataset:
    """Opens iBims1_OR: the MATLAB files in gt_depth/, with P2ORM's occlusion boundaries."""
    refs, errors = _find_mat_samples(
        config, split, "gt_depth", _read_boundary_table(get_root_directory(config))
    )
    return Dataset(split, refs, _read_mat_sample, "metric", "planar", errors=errors)


def _find_mat_samples(
    config: DataConfig, split: str, mat_directory: str, boundary_paths: dict[str, str] | None = None
) -> tuple[list[SampleRef], list[str]]:
    def locate_sample(name: str) -> SampleRef:
        paths = {"image": f"{mat_directory}/{name}.mat"}
        if boundary_paths is not None:
            paths["boundary"] = boundary_paths.get(name, f"ob/{name}.png")
        return SampleRef(name, paths)

    root = get_root_directory(config)
    list_official_names = functools.partial(_list_sample_names, root, root / mat_directory, ".mat")
    return resolve_sample_refs(
        root, read_split_lines(config, split, test=list_official_names), locate_sample
    )


def _list_sample_names(root: Path, directory: Path, suffix: str) -> list[str]:
    if (root / "imagelist.txt").exists():
        return read_list(root / "imagelist.txt")
    return list_sorted_stems(directory, {suffix})


def _read_boundary_table(root: Path) -> dict[str, str]:
    """Returns P2ORM's label paths by sample name, or {} for the authors' copy, which has ob/."""
    if (root / "ob").is_dir() or not (table_path := find_first_match(root, "image_sets/*.txt")):
        return {}
    rows = [row for row in csv.reader(read_list(table_path)[1:]) if len(row) > 1]
    return {Path(row[0]).stem.removesuffix("-rgb"): _locate_in_root(root, row[1]) for row in rows}


def _locate_in_root(root: Path, entry: str) -> str:
    """Resolves a path relative to P2ORM's project directory, as in data/iBims1_OR/label/a.png."""
    parts = [part for part in entry.strip().replace("\\", "/").split("/") if part]
    candidates = ("/".join(parts[index:]) for index in range(len(parts)))
    return next((path for path in candidates if (root / path).is_file()), entry.strip())


def _read_mat_sample(ref: SampleRef) -> Sample:
    data = read_mat(ref.get_path("image"), "data")
    with wrap_read_errors(ref.get_path("image")):
        is_valid = np.logical_and(*(data[mask] for mask in _MASK_NAMES))
        (fx, _, _), (_, fy, _), (cx, cy, _) = data["calib"].tolist()
        intrinsics = fx, fy, cx - 1, cy - 1  # MATLAB pixel coordinates are one-based.
        sample = Sample(
            ref.name,
            np.ascontiguousarray(data["rgb"]),
            np.ascontiguousarray(zero_invalid_depth(data["depth"]) * is_valid),
            np.ascontiguousarray(data["edges"] > 0),
            camera=parse_stored_intrinsics(ref.get_path("image"), is_valid.shape, intrinsics),
            **_parse_planes(data),
        )
    if "boundary" not in ref.files:
        return sample
    boundary = read_boundary(ref.get_path("boundary"))
    sample_files.check_sizes(ref.files, sample.image, boundary=boundary)
    return dataclasses.replace(sample, boundary=boundary)


def _parse_planes(data: dict[str, Any]) -> dict[str, Any]:
    planes, normals = np.zeros(data["depth"].shape, np.int32), []
    for surface in ("wall", "table", "floor"):
        parameters = data.get(f"mask_{surface}_paras", ())
        for label, row in enumerate(np.atleast_2d(parameters) if np.size(parameters) else (), 1):
            right, forward, up = row[4:7]
            normals.append((right, up, -forward))
            planes[data[f"mask_{surface}"] == label] = len(normals)
    return {"planes": planes, "plane_normals": np.array(normals, np.float32)} if normals else {}


def _read_png_sample(ref: SampleRef) -> Sample:
    image, labels, _ = sample_files.read_sample_arrays(
        ref.files,
        depth=functools.partial(read_depth, scale=_UNITS_PER_METER, bit_depth=16),
        boundary=read_boundary,
        **dict.fromkeys(_MASK_NAMES, read_mask),
    )
    depth = labels["depth"] * np.logical_and(*(labels[mask] for mask in _MASK_NAMES))
    camera = None
    if "camera" in ref.files:
        with wrap_read_errors(ref.get_path("camera")):
            fx, fy, cx, cy = map(float, read_list(ref.get_path("camera"))[0].split(","))
        camera = parse_stored_intrinsics(
            ref.get_path("camera"), depth.shape, (fx, fy, cx - 1, cy - 1)
        )
    return Sample(ref.name, image, depth, labels.get("boundary"), camera=camera)
