"""`modot data snap`: sharp depth and boundary labels from sensor depth and a segmentation."""

import dataclasses
import functools
import shutil
from pathlib import Path

from modot_jax.config.schema import DataConfig
from modot_jax.data.dataset import Dataset
from modot_jax.data.datasets.folder import METADATA_FILE
from modot_jax.data.splits import open_available_splits, open_split, resolve_all_overlaps
from modot_jax.errors import InputError
from modot_jax.io.array_writer import write_array
from modot_jax.io.progress import ProgressBar
from modot_jax.io.safe_write import create_directory_atomically, write_json
from modot_jax.labeling.snapping import snap_depth_to_segments
from modot_jax.parallel import map_in_threads
from modot_jax.preparation.pack import is_plain_image_file


def snap_dataset(config: DataConfig, output_directory: Path) -> dict[str, int]:
    """Writes a "folder" dataset whose training split has the labels of `snap_depth_to_segments`.

    The other splits keep their depth, and have no boundaries. Returns the sample counts by split.

    Raises:
        InputError: If a training sample has no segmentation, the samples differ in camera, the
            depth is affine disparity, or `output_directory` is not empty.
    """
    splits = resolve_all_overlaps(open_available_splits(config, open_split), config.layout)
    dataset = next(iter(splits.values()))
    if dataset.scale == "affine_disparity":
        raise InputError(
            f"{config.root} has affine disparity, whose ratios are unknown. Snapping needs depth."
        )
    metadata: dict[str, object] = {"depth_scale": dataset.scale, "depth_kind": dataset.depth_kind}
    first_sample = dataset[0]
    if camera := first_sample.camera:
        height, width = first_sample.depth.shape
        metadata["intrinsics"] = camera.fx, camera.fy, camera.cx, camera.cy, width, height
    with create_directory_atomically(output_directory) as root:
        write_json(root / METADATA_FILE, metadata)
        for split, dataset in splits.items():
            write_sample = functools.partial(_write_sample, dataset, root / split, split == "train")
            cameras = map_in_threads(write_sample, range(len(dataset)))
            for index, other in enumerate(ProgressBar(cameras, split, len(dataset), unit="sample")):
                if other != camera:
                    raise InputError(
                        f"{dataset.refs[index].name} differs in camera from {first_sample.name}, "
                        "and a folder dataset has only one. Snap each camera's samples separately."
                    )
    return {split: len(dataset) for split, dataset in splits.items()}


def _write_sample(dataset: Dataset, directory: Path, should_snap: bool, index: int) -> object:
    """Writes one sample's files, and returns its camera."""
    sample = dataset[index]
    name = sample.name.removeprefix(f"{directory.name}/")
    if should_snap:
        segment_ids = sample.semantics if sample.instances is None else sample.instances
        if segment_ids is None:
            raise InputError(f"{sample.name} has no segmentation. Add instances/ or semantics/.")
        labels = snap_depth_to_segments(sample.depth, segment_ids)
        sample = dataclasses.replace(sample, depth=labels.depth)
        write_array(directory / f"boundaries/{name}.png", labels.boundary)
        write_array(directory / f"unknown/{name}.png", ~labels.boundary_valid_mask)
    write_array(directory / f"depth/{name}.npy", sample.depth)
    source_path = Path(dataset.refs[index].files.get("image", ""))
    # Copying preserves the file's hash, which evaluation uses to detect training samples.
    if is_plain_image_file(source_path, sample.image):
        image_path = directory / f"images/{name}{source_path.suffix}"
        image_path.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source_path, image_path)
    else:
        write_array(directory / f"images/{name}.png", sample.image)
    return sample.camera
