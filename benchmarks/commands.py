"""Benchmarks of the input pipeline, and of `modot` and pytest subprocesses.

They write their inputs and outputs to the working directory.
"""

import contextlib
import itertools
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np
import psutil
from PIL import Image

from benchmarks import workloads
from benchmarks.network import measure_inference
from benchmarks.rows import PARITY_SELECTIONS
from benchmarks.runner import REPOSITORY, Result, Shape, suspend_other_benchmarks
from modot_jax.data.input_pipeline import TrainingTransform, iterate_training_batches
from modot_jax.data.splits import open_split
from modot_jax.data.synthetic.render import render_room
from modot_jax.paper_datasets import PAPER_DATASETS
from modot_jax.weights.model_io import write_model

# Substrings of the log messages of `modot train`.
COMPILED_MARKER = "compiled in"
FINISHED_MARKER = " steps in "
VALIDATED_MARKER = "validation split"

_MODOT_COMMAND = [sys.executable, "-m", "modot_jax"]
_SYNTHETIC_SAMPLE_COUNT = 4
_MAX_REAL_SAMPLE_COUNT = 320


class _LogLine(NamedTuple):
    elapsed_s: float  # Since the process started.
    text: str


def measure_pipeline(crop: Shape) -> Result:
    """Times reading, decoding, augmentation and batching on one core, per sample."""
    config = workloads.load_preset("ob_hypersim", _prepare_hypersim_dataset())
    dataset = open_split(config.data, "train")
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    transform = TrainingTransform(crop, "ray", PAPER_DATASETS["ob_hypersim"].depth)
    with suspend_other_benchmarks():
        start_time = time.perf_counter()
        batches = iterate_training_batches(dataset, transform, 8, 0, range(30), 0)
        sample_count = sum(len(batch.image) for batch in batches)
        run_s = (time.perf_counter() - start_time) / sample_count
    return {"run_s": run_s, "per_second": 1 / run_s}


def measure_training(size: str, batch_size: int, crop: Shape, step_count: int) -> Result:
    """Times `modot train` until its step is compiled, with a cold and a warm cache.

    If `step_count` is positive, `run_s` is the time per step, including data loading, logging and
    two checkpoints.
    """
    overrides = _prepare_hypersim_dataset() | {
        "model.size": size,
        "model.pretrained": None,
        "stage1.batch_size": batch_size,
        "stage1.crop": crop,
        "stage1.steps": step_count or 1,
        "checkpoint_every": max(step_count // 2, 1),
    }
    cold_lines = _train_until_logged("cold", overrides, [COMPILED_MARKER])
    markers = [COMPILED_MARKER, FINISHED_MARKER] if step_count else [COMPILED_MARKER]
    with suspend_other_benchmarks():
        warm_lines = _train_until_logged("warm", overrides, markers)
    result = {"cold_s": cold_lines[0].elapsed_s, "warm_s": warm_lines[0].elapsed_s}
    if step_count:
        total_s = float(re.findall(rf"{FINISHED_MARKER}([\d.]+) s", warm_lines[1].text)[0])
        run_s = total_s / step_count
        result |= {"run_s": run_s, "per_second": batch_size / run_s}
    return result


def measure_predict(size: str, training_shape: Shape, image_shape: Shape) -> Result:
    """Times a `modot predict` process on one image, with both stages and a cold or warm cache."""
    write_model(workloads.create_random_model(size, True, training_shape), Path("model"))
    _render_image(image_shape).save("image.jpg")
    cold_s, _ = _run_predict_command("image.jpg")
    with suspend_other_benchmarks():
        warm_s, peak_gb = min(_run_predict_command("image.jpg") for _ in range(2))
    return {"cold_s": cold_s, "warm_s": warm_s, "peak_gb": peak_gb}


def measure_predict_many(size: str, shape: Shape, image_count: int, shape_count: int) -> Result:
    """Times `modot predict` on a directory of images with `shape_count` different shapes.

    `share_of_bare_rate` is its steady-state throughput divided by that of the `inference` row.
    """
    write_model(workloads.create_random_model(size, True, shape), Path("model"))
    Path("images").mkdir()
    random_shapes = np.random.default_rng(0).integers(300, 1200, (shape_count - 1, 2))
    images = [_render_image(x) for x in (shape, *map(tuple, random_shapes))]
    for index, image in zip(range(image_count), itertools.cycle(images)):
        image.save(f"images/{index}.jpg")
    inference_s = measure_inference(size, "float32", shape, with_refiner=True)["run_s"]
    with suspend_other_benchmarks():
        total_s, _ = _run_predict_command("images")
    write_times = [path.stat().st_mtime for path in Path("predicted").glob("*.npz")]
    run_s = (max(write_times) - min(write_times)) / (image_count - 1)
    return {"total_s": total_s, "run_s": run_s, "share_of_bare_rate": inference_s / run_s}


def measure_endurance(size: str, shape: Shape, step_count: int) -> Result:
    """Checks a training run with ten checkpoints and validations for leaks and recompilation.

    Returns the resident memory at each validation, and the compilation count after the first.
    """
    overrides = {
        "model.size": size,
        "stage1.steps": step_count,
        "stage1.batch_size": 2,
        "stage2.steps": 0,
        "data.rooms.image_size": shape,
        "data.rooms.train_count": 16,
        "data.val_count": 2,
        "checkpoint_every": step_count // 10,
        "validate_every": step_count // 10,
    }
    command = _build_train_command("demo", overrides)
    environment = os.environ | {"JAX_LOG_COMPILES": "1"}
    resident_mb: list[int] = []
    compilation_count = 0
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        for line in process.stderr or ():
            if resident_mb and "Compiling" in line:
                compilation_count += 1
            if VALIDATED_MARKER in line:
                resident_mb.append(round(psutil.Process(process.pid).memory_info().rss / 1e6))
    return {"resident_mb": resident_mb, "late_compilations": compilation_count}


def measure_errors(selection: str) -> Result:
    """Runs parity tests as a row, so that they compile concurrently with the other rows.

    Returns the relative errors that they print. Raises RuntimeError if a test fails.
    """
    arguments = PARITY_SELECTIONS[selection]
    command = [sys.executable, "-m", "pytest", "-qs", "-o", "addopts=", *arguments]
    process = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(
            f"pytest {arguments} exited with status {process.returncode}:\n{process.stdout}"
        )
    return {"errors": re.findall(r"^\.*(.* \d\.\de[-+]\d+)$", process.stdout, re.MULTILINE)}


def _render_image(shape: Shape) -> Image.Image:
    return Image.fromarray(render_room("image", (0, 0), 240, 320).image).resize(shape[::-1])


def _run_predict_command(input_path: str) -> tuple[float, float]:
    """Returns the elapsed seconds and the peak resident memory in GB."""
    start_time, peak_bytes = time.perf_counter(), 0
    command = [*_MODOT_COMMAND, "predict", "model", input_path, "--output", "predicted"]
    with psutil.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                peak_bytes = max(peak_bytes, process.memory_info().rss)
            time.sleep(0.02)
    if process.returncode:
        raise RuntimeError(
            f"modot predict on {input_path} exited with status {process.returncode}. "
            "See its error output above."
        )
    return time.perf_counter() - start_time, peak_bytes / 1e9


def _build_train_command(preset: str, overrides: dict[str, Any]) -> list[str]:
    flags = (f"--config.{name}={value}" for name, value in overrides.items())
    return [*_MODOT_COMMAND, "train", f"--config={workloads.CONFIG_DIRECTORY}/{preset}.py", *flags]


def _train_until_logged(
    workdir: str, overrides: dict[str, Any], markers: list[str]
) -> list[_LogLine]:
    """Runs `modot train`, and kills it once it has logged `markers` in order. Returns the lines."""
    command = [*_build_train_command("ob_hypersim", overrides), "--workdir", workdir]
    start_time, line = time.perf_counter(), ""
    matches: list[_LogLine] = []
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr or ():
            if markers[len(matches)] in line:
                matches.append(_LogLine(time.perf_counter() - start_time, line))
            if len(matches) == len(markers):
                for child in psutil.Process(process.pid).children(recursive=True):
                    child.kill()
                process.kill()
                return matches
    raise RuntimeError(
        f"modot train exited with status {process.returncode} before logging "
        f"{markers[len(matches)]!r}. Its last line was: {line}"
    )


def _prepare_hypersim_dataset() -> dict[str, Any]:
    """Writes a split list in OB-Hypersim's layout, and returns the config overrides that use it.

    The samples come from $MODOT_HYPERSIM if it is set, and are rendered otherwise.
    """
    if real_root := os.environ.get("MODOT_HYPERSIM"):
        root = Path(real_root)
        image_paths = sorted(root.glob("hypersim/*/*/tonemap/*.jpg"))[:_MAX_REAL_SAMPLE_COUNT]
        names = [path.relative_to(root).with_suffix("").as_posix() for path in image_paths]
    else:
        root = Path()
        names = [_write_synthetic_sample(index) for index in range(_SYNTHETIC_SAMPLE_COUNT)]
    Path("list.txt").write_text("\n".join(names))
    return {"data.root": root, "data.train_list": "list.txt", "data.test_list": "list.txt"}


def _write_synthetic_sample(index: int) -> str:
    """Returns the sample's entry for the split list."""
    sample = render_room("room", (0, index), *PAPER_DATASETS["ob_hypersim"].image_size)
    directory, stem = Path("hypersim/ai_000_000/cam_00"), f"{index:04d}"
    for subdirectory in ("tonemap", "depth_hdf5", "ob", "instance_contour"):
        (directory / subdirectory).mkdir(parents=True, exist_ok=True)
    Image.fromarray(sample.image).save(directory / f"tonemap/{stem}.jpg", quality=90)
    mask = Image.fromarray(np.asarray(sample.boundary, np.uint8) * 255)
    for subdirectory in ("ob", "instance_contour"):
        mask.save(directory / subdirectory / f"{stem}.png")
    with h5py.File(directory / f"depth_hdf5/{stem}.hdf5", "w") as file:
        file.create_dataset("dataset", data=sample.depth.astype(np.float16), compression="gzip")
    return f"{directory}/tonemap/{stem}"
