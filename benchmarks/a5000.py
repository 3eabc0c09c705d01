"""Compiles a preset's programs for an RTX A5000, on a machine without a GPU.

Prints each program's peak memory, and its kernel count and memory traffic by network component.
Needs `pip install --group a5000`.
"""

import argparse
import collections
import time
from typing import Any

import jax
from jax.experimental import topologies

from benchmarks import hlo, workloads
from modot_jax.ops.backend import Backend, use_backend
from modot_jax.paper_datasets import PAPER_DATASETS
from modot_jax.training.sharding import DataParallelSharding

_PROGRAMS = ("stage1", "stage2", "inference")
# XLA's GpuTargetConfigProto. All but the first five limits are those of compute capability 8.6.
_TARGET_CONFIG = """
platform_name: "CUDA"
device_description_str: "NVIDIA RTX A5000"
dnn_version_info { major: 9 minor: 12 }
runtime_version { major: 13 }
gpu_device_info {
  core_count: 64
  clock_rate_ghz: 1.695
  device_memory_size: 25425608704
  memory_bandwidth: 768096000000
  l2_cache_size: 6291456
  cuda_compute_capability { major: 8 minor: 6 }
  fpus_per_core: 128
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 1536
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 101376
  shared_memory_per_core: 102400
}
"""


def create_sharding() -> DataParallelSharding:
    """Returns a sharding over one virtual A5000, which supports compilation but not execution."""
    jax.config.update("jax_platforms", "cpu")
    jax.devices()  # Registers the plugin.
    topology = topologies.get_topology_desc(
        platform="cuda", target_config=_TARGET_CONFIG, topology="1x1x1"
    )
    return DataParallelSharding.from_devices(topology.devices)


def trace_program(
    preset: str, program: str, precision: str | None, sharding: DataParallelSharding
) -> jax.stages.Traced:
    """Traces one of `_PROGRAMS`. "inference" runs both stages on one full-size image."""
    config = workloads.load_preset(preset, {"precision": precision} if precision else {})
    image_size = PAPER_DATASETS[preset].image_size
    with use_backend(Backend("gpu", attention="xla")):  # cuDNN's call needs a device to compile.
        if program == "inference":
            precision = precision or config.evaluation.precision
            stages = ("stage1", "refiner")
            return workloads.trace_inference(
                config.model.size, precision, image_size, stages, sharding
            )
        crop = getattr(config, program).crop or image_size
        return workloads.trace_step(config, program, crop, sharding)


def print_report(title: str, traced: jax.stages.Traced) -> None:
    """Compiles `traced`, and prints its peak memory and each component's traffic in GB."""
    lowered, start_time = traced.lower(), time.process_time()
    compiled = lowered.compile()
    compile_s = time.process_time() - start_time
    memory: Any = compiled.memory_analysis()
    peak_bytes = memory.argument_size_in_bytes + memory.output_size_in_bytes
    peak_bytes += memory.temp_size_in_bytes - memory.alias_size_in_bytes
    print(f"{title}: peak {peak_bytes / 1e9:.2f} GB, compiled in {compile_s:.0f} CPU seconds")

    kernels = hlo.list_kernels(compiled.as_text() or "")
    counts = collections.Counter(kernel.component for kernel in kernels)
    traffic = hlo.sum_by_component((kernel.component, kernel.traffic_bytes) for kernel in kernels)
    rows = [(component, counts[component], size) for component, size in traffic.items()]
    for component, count, traffic_bytes in [*rows, ("total", len(kernels), sum(traffic.values()))]:
        print(f"  {component:18} {count:5} kernels {traffic_bytes / 1e9:7.2f} GB", flush=True)


def main() -> None:
    """Prints a report for each program named on the command line."""
    parser = argparse.ArgumentParser(prog="python -m benchmarks.a5000", description=__doc__)
    parser.add_argument("programs", nargs="*", choices=_PROGRAMS, help="default: all")
    parser.add_argument("--preset", choices=PAPER_DATASETS, default="ob_hypersim")
    parser.add_argument(
        "--precision", choices=("bfloat16", "float32"), help="default: the preset's"
    )
    options = parser.parse_args()
    sharding = create_sharding()
    for program in options.programs or _PROGRAMS:
        traced = trace_program(options.preset, program, options.precision, sharding)
        print_report(f"{options.preset} {program}", traced)


if __name__ == "__main__":
    main()
