"""Benchmarks of inference and training steps through the Python API.

`size` is a key of `ARCHITECTURES`. `run_s` is a median wall-clock time. `floor_s` is the time that
the program's FLOP count would take at the throughput of a large matmul.
"""

import collections
import dataclasses
import functools
import resource
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks import hlo, workloads
from benchmarks.runner import Result, Shape, suspend_other_benchmarks
from modot_jax import runtime
from modot_jax.inference.postprocessing import sharpen_depth
from modot_jax.inference.predictor import Predictor
from modot_jax.losses import Labels
from modot_jax.losses.ranking import compute_ranking_loss
from modot_jax.ops.backend import Attention, Backend, detect_backend, get_backend, use_backend
from modot_jax.ops.primitives import einsum
from modot_jax.training.sharding import DataParallelSharding


def get_device_metadata() -> Result:
    """Returns the default device's platform, kind and memory limit, and JAX's version."""
    device = jax.devices()[0]
    return {
        "platform": device.platform,
        "kind": device.device_kind,
        "bytes_limit": (device.memory_stats() or {}).get("bytes_limit"),
        "count": jax.device_count(),
        "jax": jax.__version__,
    }


def measure_inference(
    size: str,
    precision: str,
    shape: Shape,
    with_refiner: bool = False,
    attention: Attention = "xla",
) -> Result:
    """Times the predictor on one image, including transfers from and to host memory.

    On a GPU, `network_s` is the time of the compiled program without those transfers.
    """
    runtime.configure_runtime()
    stages, sharding = (
        ("refiner" if with_refiner else "stage1",),
        DataParallelSharding.from_batch_size(1),
    )
    trace = functools.partial(workloads.trace_inference, size, precision, shape, stages)
    with use_backend(dataclasses.replace(detect_backend(), attention=attention)):
        predictor = Predictor(workloads.create_random_model(size, with_refiner), precision)
        image = workloads.create_random_batch(1, shape).image[0]
        predict = functools.partial(predictor, image, resolution="native", sharpen=False)
        first_call_s = _time_call(predict)
        compiled = trace(sharding).lower().compile() if get_backend().platform == "gpu" else None
    flop_count = _count_flops(trace)
    with suspend_other_benchmarks():
        run_s = _measure_median_seconds(predict)
        result = {"run_s": run_s, "per_second": 1 / run_s, "compile_s": first_call_s - run_s}
        if compiled:
            run_once = functools.partial(compiled, predictor.weights, jax.device_put(image[None]))
            result["network_s"] = _measure_median_seconds(run_once)
            result |= _profile_on_gpu(run_once, compiled)
    return (
        result
        | {"peak_gb": _get_peak_gb()}
        | _measure_compute_lower_bound(flop_count, precision, run_s)
    )


def measure_sharpening(shape: Shape) -> Result:
    """Times `sharpen_depth` on one prediction at the network's resolution."""
    batch = workloads.create_random_batch(1, shape)
    sharpen = functools.partial(
        sharpen_depth, batch.depth[0], batch.boundary[0].astype("float32"), shape, 4
    )
    sharpen()
    with suspend_other_benchmarks():
        return {"run_s": _measure_median_seconds(sharpen)}


def measure_step(
    size: str,
    precision: str,
    batch_size: int,
    shape: Shape,
    stage: str = "stage1",
    attention: Attention = "xla",
) -> Result:
    """Times a training step of "stage1" or "stage2". Raises RuntimeError if one is non-finite.

    On an accelerator, it averages consecutive steps, so that dispatch overlaps with computation.
    """
    runtime.configure_runtime()
    overrides = {"model.size": size, "precision": precision, f"{stage}.batch_size": batch_size}
    config = workloads.load_preset("ob_hypersim", overrides)
    sharding = DataParallelSharding.from_batch_size(batch_size)
    trace = functools.partial(workloads.trace_step, config, stage, shape)
    start_time = time.perf_counter()
    with use_backend(dataclasses.replace(detect_backend(), attention=attention)):
        compiled = trace(sharding).lower().compile()
    compile_s = time.perf_counter() - start_time
    runtime.release_free_memory()
    flop_count = _count_flops(trace)
    weights = workloads.create_random_model(size, with_refiner=stage == "stage2").weights
    _, variables = weights.popitem()
    step_config, inputs = workloads.create_step(config, stage, frozen_weights=weights)
    step_count = 1 if jax.default_backend() == "cpu" else 5

    state: Any = None

    def run_steps(count: int) -> Any:
        nonlocal state
        for _ in range(count):
            state, _ = compiled(state, inputs, batch)
        return state.step

    # The state is allocated under the lock, since device memory holds only a few rows' states.
    with suspend_other_benchmarks():
        state = sharding.add_compute_params(
            step_config, sharding.create_initial_state(step_config, variables)
        )
        del variables
        inputs = sharding.replicate_inputs(step_config, inputs)
        batch = sharding.shard_batch(workloads.create_random_batch(batch_size, shape))
        run_s = _measure_median_seconds(lambda: run_steps(step_count)) / step_count
        result = {"run_s": run_s, "per_second": batch_size / run_s, "compile_s": compile_s}
        result |= _profile_on_gpu(lambda: run_steps(1), compiled)
    if state.skipped_steps:
        raise RuntimeError(
            f"{state.skipped_steps} of {state.step} steps were non-finite with {precision=} and "
            f"{attention=}, so the timing is invalid. Run the parity tests on this device."
        )
    return (
        result
        | {"peak_gb": _get_peak_gb()}
        | _measure_compute_lower_bound(flop_count, precision, run_s)
    )


def measure_ranking_loss(preset: str, batch_size: int, shape: Shape) -> Result:
    """Times the gradient of the ranking loss, with the pair counts of `preset`."""
    pairs = workloads.load_preset(preset, {}).loss.pairs
    image, _, depth, boundary, valid_mask, *_ = workloads.create_random_batch(batch_size, shape)
    labels = jax.device_put(Labels(depth, boundary, valid_mask, image, (4 * depth).astype("int32")))
    grad_fn = jax.jit(jax.grad(compute_ranking_loss), static_argnums=2)
    run_once = functools.partial(grad_fn, labels.depth + 1, labels, pairs, jax.random.key(0))
    run_once()
    with suspend_other_benchmarks():
        return {"run_s": _measure_median_seconds(run_once)}


def measure_communication(size: str, device_count: int, shape: Shape, state_layout: str) -> Result:
    """Returns the count and GB of each collective in the GPU step, on simulated CPU devices.

    `state_layout` is "sharded", or "copied" for a replicated training state.
    """
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", device_count)
    overrides = {"model.size": size, "stage1.batch_size": device_count}
    config = workloads.load_preset("ob_hypersim", overrides)
    with use_backend(Backend("gpu", has_multiple_devices=True)):
        shard_state = state_layout == "sharded"
        sharding = DataParallelSharding.from_batch_size(device_count, shard_state=shard_state)
        lowered = workloads.trace_step(config, "stage1", shape, sharding).lower()
    hlo_text = lowered.compile(workloads.UNOPTIMIZED_OPTIONS).as_text() or ""
    result: Result = collections.defaultdict(int)
    for opcode, size_bytes in hlo.list_collectives(hlo_text):
        result[f"{opcode}_count"] += 1
        result[f"{opcode}_gb"] += size_bytes / 1e9
    return result


def _profile_on_gpu(run_once: Callable[[], Any], compiled: jax.stages.Compiled) -> Result:
    if jax.default_backend() != "gpu":
        return {}
    try:
        return {"ms_by_part": _profile_components(run_once, compiled)}
    except (RuntimeError, ValueError) as error:  # The row's timings are still valid.
        return {"profile_error": repr(error)}


def _profile_components(
    run_once: Callable[[], Any], compiled: jax.stages.Compiled
) -> dict[str, float]:
    """Returns GPU kernel milliseconds by network component. `run_once` calls `compiled` once."""
    kernels = hlo.list_kernels(compiled.as_text() or "")
    components = {kernel.name: kernel.component for kernel in kernels}
    with tempfile.TemporaryDirectory() as directory:
        with jax.profiler.trace(directory):
            jax.block_until_ready(run_once())
        (path,) = Path(directory).rglob("*.xplane.pb")
        planes = jax.profiler.ProfileData.from_file(str(path)).planes
    durations_ns = hlo.sum_by_component(
        (components.get(dict(event.stats).get("hlo_op", ""), "other"), event.duration_ns)
        for plane in planes
        if plane.name.startswith("/device:GPU")
        for line in plane.lines
        for event in line.events
    )
    return {component: round(duration / 1e6, 2) for component, duration in durations_ns.items()}


def _time_call(function: Callable[[], Any]) -> float:
    start_time = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - start_time


def _measure_median_seconds(function: Callable[[], Any]) -> float:
    repeat_count = max(5, min(30, int(1 / _time_call(function))))
    return statistics.median(_time_call(function) for _ in range(repeat_count))


def _get_peak_gb() -> float:
    """Returns the peak device memory or, on a CPU, the process's peak resident memory."""
    if stats := jax.devices()[0].memory_stats():
        return stats["peak_bytes_in_use"] / 1e9
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit / 1e9


def _count_flops(trace: Callable[[DataParallelSharding], jax.stages.Traced]) -> float:
    """Counts FLOPs with the reference backend, since platform implementations add operations."""
    cpu_sharding = DataParallelSharding.from_devices(jax.devices("cpu")[:1])
    with use_backend(Backend("reference")):
        costs: Any = trace(cpu_sharding).lower().cost_analysis()
    return costs["flops"]


def _measure_compute_lower_bound(flop_count: float, precision: str, run_s: float) -> Result:
    """Returns the time of `flop_count` at matmul throughput, and its ratio to `run_s`."""
    matrix_size = 2048 if jax.default_backend() == "cpu" else 8192
    dtype = jnp.dtype(precision if detect_backend().has_bfloat16_matmul else "float32")
    matrix = jax.random.normal(jax.random.key(0), (matrix_size, matrix_size), dtype)
    matmul = jax.jit(lambda x: einsum("ij,jk->ik", x, x)).lower(matrix).compile()
    with suspend_other_benchmarks():
        matmul_s = min(_time_call(lambda: matmul(matrix)) for _ in range(10))
    floor_s = flop_count / (2 * matrix_size**3) * matmul_s
    return {"gflop": flop_count / 1e9, "floor_s": floor_s, "share_of_floor": floor_s / run_s}
