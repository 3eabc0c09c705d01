"""Arithmetic on trees of parameters, most of whose leaves are small."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from modot_jax.ops.backend import insert_fusion_barrier, select_implementation

_MAX_SMALL_SIZE = 1 << 13  # Below this element count, kernel launch overhead dominates.


def sum_over_tree(tree: Any, transform: Callable[[Array], Array] = lambda x: x) -> Array:
    """Returns the sum of an element-wise `transform` over all values of all leaves."""
    get_terms = select_implementation(_sum_each_leaf, gpu=_sum_by_shape)
    return insert_fusion_barrier(get_terms(jax.tree.leaves(tree), transform)).sum()


def broadcast_like(value: Array, tree: Any) -> Any:
    """Returns a tree with a scalar `value` at each leaf, in a shape that broadcasts to the leaf."""
    return select_implementation(_repeat_scalar, gpu=_share_arrays)(value, tree)


def _sum_each_leaf(leaves: list[Array], transform: Callable[[Array], Array]) -> Array:
    return jnp.stack([transform(x).sum() for x in leaves])


def _sum_by_shape(leaves: list[Array], transform: Callable[[Array], Array]) -> Array:
    """Reduces with one kernel per distinct large shape, and a few kernels for all small leaves."""
    small = [x.ravel() for x in leaves if x.size < _MAX_SMALL_SIZE]
    terms = [transform(insert_fusion_barrier(jnp.concatenate(small)))] if small else []
    by_shape = collections.defaultdict(list)
    for x in leaves:
        if x.size >= _MAX_SMALL_SIZE:
            by_shape[x.shape].append(transform(x))
    terms += [functools.reduce(jnp.add, group).sum(-1).ravel() for group in by_shape.values()]
    return jnp.concatenate(terms)


def _repeat_scalar(value: Array, tree: Any) -> Any:
    return jax.tree.map(lambda _: value, tree)


def _share_arrays(value: Array, tree: Any) -> Any:
    """Reuses one array for all small leaves of equal shape.

    XLA fuses kernels with a common operand, so it fuses these leaves' element-wise operations.
    """
    counts = collections.Counter(x.shape for x in jax.tree.leaves(tree) if x.size < _MAX_SMALL_SIZE)
    arrays = {shape: jnp.full(shape, value) for shape, count in counts.items() if count > 2}
    arrays = insert_fusion_barrier(arrays)
    return jax.tree.map(lambda x: arrays.get(x.shape, value), tree)
