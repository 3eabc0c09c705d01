"""`modot data sky`: corrects the sky's disparity, where stereo matching fails (Xian et al.)."""

import dataclasses
import functools
from pathlib import Path

import numpy as np

from modot_jax.data import sample_files
from modot_jax.data.sample_files import read_disparity
from modot_jax.errors import InputError, format_truncated_list
from modot_jax.io.array_writer import write_array
from modot_jax.io.arrays import ARRAY_FORMATS, ARRAY_SUFFIXES
from modot_jax.io.filesystem import find_files_by_stem
from modot_jax.io.masks import read_mask
from modot_jax.io.progress import ProgressBar
from modot_jax.io.safe_write import create_directory_atomically
from modot_jax.parallel import map_in_threads

_SKY_IOU_THRESHOLD = 0.75


@dataclasses.dataclass(frozen=True)
class SkyDirectories:
    """The input directories, whose files are paired by relative path without the suffix."""

    disparity: Path
    parser: Path  # Sky masks from a scene parser: reliable, with coarse edges.
    segmenter: Path | None = None  # Sky masks with sharp edges, which can be incorrect.
    valid: Path | None = None  # Masks of valid disparity.


def select_sky_mask(parser_mask: np.ndarray, segmenter_mask: np.ndarray) -> np.ndarray:
    """Returns `segmenter_mask` if the IoU of the (H, W) masks exceeds 0.75, else `parser_mask`."""
    intersection, union = (parser_mask & segmenter_mask).sum(), (parser_mask | segmenter_mask).sum()
    return segmenter_mask if intersection > _SKY_IOU_THRESHOLD * union else parser_mask


def fill_sky_disparity(
    disparity: np.ndarray, valid_mask: np.ndarray, sky_mask: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns (disparity, valid_mask), with the sky valid and at the minimum valid disparity.

    All arrays are (H, W). If no pixel is valid, the inputs are returned unchanged.
    """
    if not valid_mask.any():
        return disparity, valid_mask
    return np.where(sky_mask, disparity[valid_mask].min(), disparity), valid_mask | sky_mask


def correct_sky_files(directories: SkyDirectories, output_directory: Path) -> int:
    """Writes corrected disparity maps and validity masks, and returns the number of samples.

    The subdirectories of `output_directory` have the names of the input directories.

    Raises:
        InputError: If a file is missing, unreadable or of another size than its disparity map, or
            `output_directory` is not empty.
    """
    directories_by_role = {role: path for role, path in vars(directories).items() if path}
    if (
        directories.valid
        and directories.valid.resolve().name == directories.disparity.resolve().name
    ):
        raise InputError(
            f"--valid {directories.valid} and the disparity directory {directories.disparity} have "
            "the same name, so their outputs would collide. Rename one of them."
        )
    paths_by_role = {
        role: find_files_by_stem(directory, ARRAY_SUFFIXES)
        for role, directory in directories_by_role.items()
    }
    if not (stems := sorted(paths_by_role["disparity"])):
        raise InputError(
            f"{directories.disparity} has no {ARRAY_FORMATS} file. Pass a directory of disparity "
            "maps."
        )
    for role, paths in paths_by_role.items():
        if missing_stems := [stem for stem in stems if stem not in paths]:
            raise InputError(
                f"{directories_by_role[role]} has no {ARRAY_FORMATS} file for "
                f"{format_truncated_list(missing_stems)}. Add one mask for each disparity map."
            )
    jobs = ({role: paths[stem] for role, paths in paths_by_role.items()} for stem in stems)
    with create_directory_atomically(output_directory) as root:
        results = map_in_threads(
            functools.partial(_correct_sample, directories_by_role, root), jobs
        )
        return sum(1 for _ in ProgressBar(results, "sky", len(stems), unit="sample"))


def _correct_sample(
    directories: dict[str, Path], output_directory: Path, paths: dict[str, str]
) -> None:
    disparity = read_disparity(Path(paths["disparity"]))
    masks = {role: read_mask(Path(paths[role])) for role in paths.keys() - {"disparity"}}
    sample_files.check_sizes(paths | {"image": paths["disparity"]}, disparity, **masks)
    sky_mask = select_sky_mask(masks["parser"], masks.get("segmenter", masks["parser"]))
    valid_mask = np.isfinite(disparity) & masks.get("valid", True)
    outputs = fill_sky_disparity(disparity, valid_mask, sky_mask)
    for role, values in zip(("disparity", "valid"), outputs, strict=True):
        if role in paths:
            relative_path = Path(paths[role]).relative_to(directories[role])
            if relative_path.suffix.lower() not in (".png", ".npy"):
                relative_path = relative_path.with_suffix(".npy")  # Lossless for every dtype.
            write_array(output_directory / directories[role].resolve().name / relative_path, values)
