"""`modot data render`: writes the samples of the "rooms" layout in the "folder" layout."""

import functools
from pathlib import Path

import numpy as np

from modot_jax.config.schema import DataConfig, RoomsConfig
from modot_jax.data.dataset import SampleRef
from modot_jax.data.datasets.folder import METADATA_FILE
from modot_jax.data.datasets.rooms import Renderer, render_sample
from modot_jax.data.splits import open_available_splits, open_split
from modot_jax.data.synthetic.render import FOV_DEGREES, render_room
from modot_jax.io.array_writer import write_array
from modot_jax.io.progress import ProgressBar
from modot_jax.io.safe_write import create_directory_atomically, write_json
from modot_jax.parallel import get_cpu_count, map_in_processes

_MIN_PIXELS_PER_PROCESS = 2_000_000  # Below this, process startup dominates rendering time.


def render_dataset(rooms: RoomsConfig, output_directory: Path, as_interiors: bool = False) -> int:
    """Renders every split, and returns the number of samples.

    With `as_interiors`, it renders `data.interiors` instead of the demo's simple rooms.

    Raises:
        InputError: If `output_directory` exists and is not empty.
    """
    splits = open_available_splits(DataConfig(layout="rooms", rooms=rooms), open_split)
    jobs = [(split, ref) for split, dataset in splits.items() for ref in dataset.refs]
    height, width = rooms.image_size
    process_count = min(get_cpu_count(), len(jobs) * height * width // _MIN_PIXELS_PER_PROCESS + 1)
    render: Renderer = render_room
    metadata: dict[str, object] = {"fov_degrees": FOV_DEGREES}
    if as_interiors:
        from modot_jax.data.interiors import render_interior  # Numba is slow to import.

        # Interiors vary in field of view, which the folder layout cannot store per sample. Without
        # it, their depth has no usable scale.
        render, metadata = render_interior, {"depth_scale": "up_to_scale"}
    with create_directory_atomically(output_directory) as root:
        write_json(root / METADATA_FILE, metadata)
        results = map_in_processes(
            functools.partial(_write_sample, render, root, height, width), jobs, process_count
        )
        return sum(1 for _ in ProgressBar(results, "render", len(jobs), unit="sample"))


def _write_sample(
    render: Renderer, root: Path, height: int, width: int, job: tuple[str, SampleRef]
) -> None:
    split, ref = job
    sample = render_sample(ref, height, width, render)
    arrays = {
        f"images/{ref.name}.png": sample.image,
        f"depth/{ref.name}.npy": sample.depth,
        f"boundaries/{ref.name}.png": sample.boundary,
        f"normals/{ref.name}.npy": np.asarray(sample.normals, np.float16),
        f"instances/{ref.name}.png": np.asarray(sample.instances, np.uint16),
    }
    for relative_path, values in arrays.items():
        write_array(root / split / relative_path, np.asarray(values))
