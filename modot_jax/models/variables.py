"""Declares variables with their initializers, and lists a module's variables without creating them.

Each initializer is an ordinary Flax initializer. Training samples them with NumPy instead, since
compiling hundreds of `jax.random` calls takes longer than compiling the training step.
"""

import dataclasses
import functools
import json
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array
from jax.typing import DTypeLike

from modot_jax import trace_cache
from modot_jax.ops.backend import Backend, get_backend

Variables = dict[str, Any]  # Flax's nested {"params": ..., "batch_stats": ...}.
Shape = tuple[int, ...]

_SPECS_COLLECTION = "intermediates"  # The only collection that `init` omits by default.


@dataclasses.dataclass(frozen=True)
class Initializer:
    """`scale` is the constant, the normal's std, or the bound of a uniform around zero."""

    distribution: Literal["constant", "normal", "uniform"]
    scale: float

    def __call__(self, key: Array, shape: Shape) -> Array:
        if self.distribution == "normal":
            return jax.random.normal(key, shape, jnp.float32) * self.scale
        if self.distribution == "uniform":
            return jax.random.uniform(key, shape, jnp.float32, -self.scale, self.scale)
        return jnp.full(shape, self.scale, jnp.float32)

    def sample_numpy_array(self, generator: np.random.Generator, shape: Shape) -> np.ndarray:
        if self.distribution == "normal":
            return generator.standard_normal(shape, np.float32) * self.scale
        if self.distribution == "uniform":
            return (2 * generator.random(shape, np.float32) - 1) * self.scale
        return np.full(shape, self.scale, np.float32)


ZEROS, ONES = Initializer("constant", 0.0), Initializer("constant", 1.0)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class VariableSpec:
    shape: Shape
    initializer: Initializer
    compute_dtype: str  # The dtype in which its layer reads it. It is stored as float32.


Specs = dict[str, VariableSpec]  # By path, such as "params/encoder/embedding/kernel".


def declare_variable(
    module: nn.Module,
    name: str,
    initializer: Initializer,
    shape: Shape,
    compute_dtype: DTypeLike = jnp.float32,
    collection: str = "params",
) -> Array:
    """Returns a variable of `module`. Under `init`, creates it first, as float32.

    Raises:
        ValueError: If the given variable does not have `shape`.
    """
    if module.has_variable(collection, name):
        # `module.param` would trace the initializer on every call, only to compare the shapes.
        value: Array = module.get_variable(collection, name)
        if value.shape != shape:
            path = "/".join((collection, *module.path, name))
            raise ValueError(f"Variable {path} has shape {value.shape}; expected {shape}.")
        return value
    spec = VariableSpec(shape, initializer, jnp.dtype(compute_dtype).name)
    module.sow(_SPECS_COLLECTION, f"{collection}:{name}", spec)
    if collection == "params":
        return module.param(name, initializer, shape)
    return module.variable(collection, name, initializer, None, shape).value


def get_variable_specs(module: nn.Module) -> Specs:
    """Returns the variables of a module that takes (B, H, W, 3) images and `train`."""
    return _load_specs(module, get_backend())


@functools.cache
def _load_specs(module: nn.Module, backend: Backend) -> Specs:
    """Returns the cached specs. The active `backend` is passed only as part of the cache key."""
    stored = trace_cache.get_or_compute(("specs", module), lambda: _trace_specs(module))
    return {
        path: VariableSpec(tuple(shape), Initializer(*initializer), dtype)
        for path, (shape, initializer, dtype) in sorted(json.loads(stored).items())
    }


def _trace_specs(module: nn.Module) -> bytes:
    images = jax.ShapeDtypeStruct((1, 32, 32, 3), np.uint8)
    init = functools.partial(module.init, train=False, mutable=True)
    collections = jax.eval_shape(init, jax.ShapeDtypeStruct((2,), np.uint32), images)
    specs = {}
    for (*layer, label), (spec,) in flatten_dict(collections.get(_SPECS_COLLECTION, {})).items():
        collection, name = label.split(":")
        specs["/".join((collection, *layer, name))] = dataclasses.astuple(spec)
    variables = flatten_variables({k: v for k, v in collections.items() if k != _SPECS_COLLECTION})
    if undeclared := sorted(variables.keys() - specs.keys()):
        raise ValueError(f"Variables {undeclared} must be created by `declare_variable`.")
    return json.dumps(specs).encode()


def flatten_variables(variables: Variables) -> dict[str, Any]:
    """Returns the leaves by slash-separated path."""
    return flatten_dict(variables, sep="/")


def unflatten_variables(by_path: dict[str, Any]) -> Variables:
    """The inverse of `flatten_variables`."""
    return unflatten_dict(by_path, sep="/")


def merge_variables(first: Variables, second: Variables) -> Variables:
    """Returns the union of both trees. `second` takes precedence for a shared path."""
    return unflatten_variables(flatten_variables(first) | flatten_variables(second))


def create_abstract_variables(specs: Specs) -> Variables:
    """Returns variables without values, for tracing."""
    return unflatten_variables(
        {path: jax.ShapeDtypeStruct(x.shape, np.float32) for path, x in specs.items()}
    )


def initialize_variables(specs: Specs, seed: int, given: Variables | None = None) -> Variables:
    """Samples each variable that is not in `given` from its initializer, with NumPy."""
    generator, values = np.random.default_rng(seed), flatten_variables(given or {})
    return unflatten_variables(
        {
            path: values[path]
            if path in values
            else x.initializer.sample_numpy_array(generator, x.shape)
            for path, x in specs.items()
        }
    )


def cast_to_compute_dtype(variables: Variables, specs: Specs) -> Variables:
    """Casts each variable to its `compute_dtype`."""
    return unflatten_variables(
        {
            path: value.astype(jnp.dtype(specs[path].compute_dtype), copy=False)
            for path, value in flatten_variables(variables).items()
        }
    )
