"""The datasets published with IOBE: OB-FUTURE, and test sets that have only boundaries."""

import functools

import numpy as np

from modot_jax.config.schema import DataConfig
from modot_jax.data import sample_files
from modot_jax.data.dataset import Dataset, Sample, SampleRef
from modot_jax.data.datasets.split_lists import (
    get_root_directory,
    read_split_lines,
    resolve_sample_refs,
)
from modot_jax.io.depth import read_depth
from modot_jax.io.filesystem import list_sorted_stems
from modot_jax.io.images import IMAGE_SUFFIXES
from modot_jax.io.lists import read_list
from modot_jax.io.masks import read_boundary, read_ids

OB_FUTURE_DOWNLOAD_HINT = "OB-FUTURE is linked from https://github.com/xul-ops/IOBE."
# For 8-bit depth. The value 255 marks the background, a composited image without geometry.
_OB_FUTURE_DEPTH_SCALE = 25.5
_SKIPPED_SCENES = {"01219", "05695", "11118", "17595"}  # In the test list, but never scored.
_OB_FUTURE_FILES = {
    "image": "rgb_1.png",
    "depth": "bdepth.png",
    "boundary": "dis_fOB.png",
    "instances": "idmap.png",
}

BOUNDARY_ONLY_DOWNLOAD_HINT = "The dataset is linked from https://github.com/xul-ops/IOBE."


def open_ob_future_split(config: DataConfig, split: str) -> Dataset:
    """Opens OB-FUTURE. Each line of a split list is the five-digit directory name of a scene."""
    lines = read_split_lines(config, split, train=None, test=None)
    refs, errors = resolve_sample_refs(
        get_root_directory(config), lines, _locate_ob_future_sample, optional_roles={"instances"}
    )
    read = functools.partial(_read_ob_future_sample, config)
    return Dataset(
        split, refs, read, "one_unit", "planar", missing_depth_is_background=True, errors=errors
    )


def _locate_ob_future_sample(line: str) -> SampleRef | None:
    name = f"{int(line):05d}"
    if name in _SKIPPED_SCENES:
        return None
    return SampleRef(name, {role: f"{name}/{file}" for role, file in _OB_FUTURE_FILES.items()})


def _read_ob_future_sample(config: DataConfig, ref: SampleRef) -> Sample:
    image, labels, orientation = sample_files.read_sample_arrays(
        ref.files,
        depth=functools.partial(read_depth, scale=_OB_FUTURE_DEPTH_SCALE, bit_depth=8),
        boundary=read_boundary,
        instances=read_ids,
    )
    camera = sample_files.get_oriented_camera(config.get_camera, image.shape[:2], orientation)
    depth, boundary, instances = labels["depth"], labels["boundary"], labels.get("instances")
    return Sample(ref.name, image, depth, boundary, instances=instances, camera=camera)


def open_boundary_only_split(
    config: DataConfig, split: str, label_directory: str = "gt"
) -> Dataset:
    """Opens OB-DIODE, OB-EntitySeg or IOBE's copy of NYUv2-OC++, none of which has depth."""
    root = get_root_directory(config)

    def list_official_names() -> list[str]:
        if (root / "test.txt").exists():
            return read_list(root / "test.txt")
        return list_sorted_stems(root / "imgs", IMAGE_SUFFIXES)

    def locate_sample(line: str) -> SampleRef:
        name = line.removeprefix("imgs/")
        stem, dot, suffix = name.rpartition(".")
        name = stem if dot + suffix.lower() in IMAGE_SUFFIXES else name
        return SampleRef(
            name, {"image": f"imgs/{name}.png", "boundary": f"{label_directory}/{name}.png"}
        )

    refs, errors = resolve_sample_refs(
        root, read_split_lines(config, split, test=list_official_names), locate_sample
    )
    return Dataset(
        split, refs, _read_boundary_only_sample, "metric", "planar", has_depth=False, errors=errors
    )


def _read_boundary_only_sample(ref: SampleRef) -> Sample:
    image, labels, _ = sample_files.read_sample_arrays(ref.files, boundary=read_boundary)
    return Sample(ref.name, image, np.zeros(image.shape[:2], np.float32), labels["boundary"])
