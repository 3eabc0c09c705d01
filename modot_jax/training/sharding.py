"""Data parallelism over the devices of all processes, and the `jax.distributed` lifecycle."""

import dataclasses
import functools
import ipaddress
import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from modot_jax.data.dataset import Batch
from modot_jax.errors import InputError
from modot_jax.inference.forward import (
    create_batch_mesh,
    get_batch_sharding,
    get_replicated_sharding,
)
from modot_jax.models.modot import cast_weights
from modot_jax.models.variables import Variables
from modot_jax.ops.backend import Backend, get_backend, get_compiler_options
from modot_jax.trace_cache import get_abstract_arrays, load_or_trace
from modot_jax.training.train_step import (
    StepInputs,
    StepReport,
    TrainState,
    TrainStepConfig,
    cast_compute_params,
    create_train_state,
    train_step,
)

# For smaller arrays, the all-gather's cost exceeds the benefit of sharding.
_MIN_SHARDED_ARRAY_SIZE = 1 << 14


@dataclasses.dataclass(frozen=True)
class DataParallelSharding:
    """Shards batches over `mesh`. The state is replicated, or sharded if `shard_state` is True."""

    mesh: Mesh
    shard_state: bool = False

    @classmethod
    def from_batch_size(cls, batch_size: int, shard_state: bool = False) -> Self:
        """Uses the most devices that divide `batch_size`, with an equal number in each process.

        Raises `InputError` if the process count does not divide `batch_size`.
        """
        process_count = jax.process_count()
        if batch_size % process_count:
            raise InputError(
                f"batch_size / microbatches is {batch_size}, which cannot be sharded over "
                f"{process_count} processes. Make it a multiple of {process_count}."
            )
        devices_by_process = [jax.local_devices(index) for index in range(process_count)]
        local_batch_size, max_count = batch_size // process_count, min(map(len, devices_by_process))
        device_count = max(n for n in range(1, max_count + 1) if local_batch_size % n == 0)
        devices = [device for local in devices_by_process for device in local[:device_count]]
        return cls.from_devices(devices, shard_state)

    @classmethod
    def from_devices(cls, devices: Sequence[Any], shard_state: bool = False) -> Self:
        """Uses all of `devices`, which may be those of a compile-only topology."""
        return cls(create_batch_mesh(devices), shard_state)

    def annotate_shardings(self, state: TrainState) -> TrainState:
        """Returns `state` as abstract arrays, each with its sharding."""
        return jax.tree.map(
            lambda x: x.update(sharding=self._get_array_sharding(x.shape)),
            get_abstract_arrays(state),
        )

    def create_initial_state(self, config: TrainStepConfig, variables: Variables) -> TrainState:
        """Returns the state at step 0 on the devices, from `variables` in host memory."""
        abstract_state = self.annotate_shardings(
            jax.eval_shape(functools.partial(create_train_state, config), variables)
        )
        # `jnp.zeros` would compile one program for each distinct shape.
        zeros = jax.tree.map(
            lambda x: np.zeros(x.shape, x.dtype), abstract_state._replace(variables={})
        )
        return jax.tree.map(
            lambda x, abstract: _put_on_devices(x, abstract.sharding),
            zeros._replace(variables=variables),
            abstract_state,
        )

    def add_compute_params(self, config: TrainStepConfig, state: TrainState) -> TrainState:
        """Returns `state` with `compute_params`, the low-precision copies of its parameters."""
        cast, params = functools.partial(cast_compute_params, config), state.variables["params"]
        shardings = jax.tree.map(
            lambda x: self._get_array_sharding(x.shape), jax.eval_shape(cast, params)
        )
        return state._replace(compute_params=jax.jit(cast, out_shardings=shardings)(params))

    def replicate_inputs(self, config: TrainStepConfig, inputs: StepInputs) -> StepInputs:
        """Copies `inputs` to every device, with any frozen weights in their compute types."""
        if inputs.frozen_weights:
            inputs = inputs._replace(
                frozen_weights=cast_weights(config.model, inputs.frozen_weights)
            )
        replicated = get_replicated_sharding(self.mesh)
        return jax.tree.map(lambda x: _put_on_devices(np.asarray(x), replicated), inputs)

    def shard_batch(self, local_batch: Batch) -> Batch:
        """Returns the global batch on the devices, from this process's samples of it."""
        if jax.process_count() == 1:
            return jax.device_put(local_batch, get_batch_sharding(self.mesh))
        return jax.make_array_from_process_local_data(get_batch_sharding(self.mesh), local_batch)

    def fetch_variables(self, variables: Variables) -> Variables:
        """Returns unsharded NumPy copies of `variables`. Every process must call it."""
        if self.shard_state and jax.process_count() > 1:
            variables = jax.jit(_return_input, out_shardings=get_replicated_sharding(self.mesh))(
                variables
            )
        return jax.tree.map(np.array, variables)

    def trace_step(
        self, config: TrainStepConfig, state: Any, inputs: StepInputs, batch: Batch
    ) -> jax.stages.Traced:
        """Traces `train_step(config, ...)` for arguments of these shapes. It donates `state`."""
        shardings = jax.tree.map(lambda x: self._get_array_sharding(x.shape), state)
        replicated = get_replicated_sharding(self.mesh)
        step: Any = functools.partial(train_step, config)
        if self.mesh.size == 1:
            step = _load_or_trace_step(config, state, inputs, batch)
        elif self.shard_state:
            gather = functools.partial(jax.lax.with_sharding_constraint, shardings=replicated)
            step = functools.partial(step, gather=gather)
        return jax.jit(
            step,
            in_shardings=(shardings, replicated, get_batch_sharding(self.mesh)),
            out_shardings=(shardings, replicated),
            donate_argnums=0,
            compiler_options=get_compiler_options(),
        ).trace(state, inputs, batch)

    def compile_step(
        self, config: TrainStepConfig, state: Any, inputs: StepInputs, batch: Batch
    ) -> jax.stages.Compiled:
        """Compiles `trace_step`, once for each config, backend and set of argument shapes."""
        leaves, structure = jax.tree.flatten(get_abstract_arrays((state, inputs, batch)))
        return _compile_step(self, config, get_backend(), structure, tuple(leaves))

    def _get_array_sharding(self, shape: tuple[int, ...]) -> NamedSharding:
        """Selects the last axis that the device count divides, if the state is sharded."""
        axes = [axis for axis, length in enumerate(shape) if length % self.mesh.size == 0]
        if not (self.shard_state and axes) or math.prod(shape) < _MIN_SHARDED_ARRAY_SIZE:
            return get_replicated_sharding(self.mesh)
        return NamedSharding(self.mesh, PartitionSpec(*[None] * axes[-1], *self.mesh.axis_names))


@functools.cache
def _compile_step(
    sharding: DataParallelSharding,
    config: TrainStepConfig,
    backend: Backend,  # Tracing reads the current backend, so it is part of the cache key.
    structure: Any,
    abstract_leaves: tuple[jax.ShapeDtypeStruct, ...],
) -> jax.stages.Compiled:
    arguments = jax.tree.unflatten(structure, abstract_leaves)
    return sharding.trace_step(config, *arguments).lower().compile()


def clear_compiled_steps() -> None:
    """Frees every compiled step. Each takes hundreds of megabytes, which a sweep accumulates."""
    _compile_step.cache_clear()
    jax.clear_caches()


def _return_input(values: Any) -> Any:
    return values


def _put_on_devices(values: np.ndarray, sharding: NamedSharding) -> jax.Array:
    if sharding.is_fully_addressable:
        # Copied, since a CPU array that shares NumPy's memory cannot be donated.
        return jax.device_put(values, sharding, may_alias=False)
    return jax.make_array_from_callback(values.shape, sharding, values.__getitem__)


def _load_or_trace_step(config: TrainStepConfig, *arguments: Any) -> Any:
    """Returns `train_step` through the trace cache, which cannot store named tuples."""
    state_structure = jax.tree.structure(arguments[0])

    def run_flat_step(*arguments: Any) -> tuple[Any, ...]:
        state, report = train_step(config, *arguments)
        return tuple(jax.tree.leaves(state)), *report

    program = load_or_trace(config, run_flat_step, *arguments)

    def run_step(*arguments: Any) -> tuple[TrainState, StepReport]:
        state, *report = program(*arguments)
        return jax.tree.unflatten(state_structure, state), StepReport(*report)

    return run_step


def initialize_distributed(
    coordinator: str | None, process_count: int | None, process_id: int | None
) -> None:
    """Connects to the other processes. Arguments that are None are detected from the cluster.

    Raises `InputError` if one is None outside Slurm, Open MPI or a TPU pod.
    """
    is_explicit = None not in (coordinator, process_count, process_id)
    try:
        jax.distributed.initialize(
            coordinator,
            process_count,
            process_id,
            cluster_detection_method="deactivate" if is_explicit else None,
            # JAX would listen on every interface, even for a run within this machine.
            coordinator_bind_address=coordinator if _is_loopback(coordinator or "") else None,
        )
    except ValueError as error:
        raise InputError(
            f"{error} Outside Slurm and TPU pods, pass --coordinator, --process-count and "
            "--process-id."
        ) from error


def is_primary_process() -> bool:
    """Returns whether this is process 0, the only one that writes logs, models and metrics."""
    return jax.process_index() == 0


def sync_processes(barrier_name: str) -> None:
    """Blocks until every process has called it with the same `barrier_name`."""
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(barrier_name)


def shutdown_distributed() -> None:
    """Waits for all processes, and then disconnects, so that each can exit independently."""
    if jax.process_count() > 1:
        sync_processes("training finished")
        jax.distributed.shutdown()


def _is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
