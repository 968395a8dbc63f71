"""Reductions along the leading axis, as elementwise operations on its slices.

XLA's own reductions over a leading axis are several times slower on a CPU, their rounding depends on the batch
size, and `fusion` does not support them. These work with or without a trailing batch axis.
"""

import functools
import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jopprl.compiler import lowering

MAX_UNROLLED_TERMS = 16  # longer sums of slices are not reliably vectorised
_BLOCK_LENGTH = MAX_UNROLLED_TERMS // 2  # the number of terms in one loop iteration of a longer reduction
_TREE_RADIX = 64  # the number of terms that `sum_in_tree` adds in sequence


def fast_maximum(x: ArrayLike, y: ArrayLike) -> Array:
    """The elementwise maximum in one instruction, where `jnp.maximum` takes three. Only a NaN in `y` propagates."""
    return jnp.where(jnp.greater(x, y), x, y)


def fast_minimum(x: ArrayLike, y: ArrayLike) -> Array:
    """The elementwise minimum in one instruction. Only a NaN in `y` propagates."""
    return jnp.where(jnp.less(x, y), x, y)


# XLA's own reduction for each binary operation.
_NATIVE_REDUCTIONS: dict[Callable, Callable] = {
    jnp.add: jnp.sum,
    jnp.maximum: jnp.max,
    fast_maximum: jnp.max,
    jnp.minimum: jnp.min,
    fast_minimum: jnp.min,
    jnp.bitwise_or: jnp.bitwise_or.reduce,
    jnp.bitwise_and: jnp.bitwise_and.reduce,
}


def reduce_leading_axis(
    combine: Callable[[Array, Array], Array], *arrays: Array, term: Callable[..., Array] = lambda x: x
) -> Array:
    """Reduce `term(*rows)` with `combine`, over the rows of `arrays` from first to last.

    Args:
        combine: A binary operation that is a key of `_NATIVE_REDUCTIONS`.
        arrays: Arrays [n, ...] with the same n, which is at least 1.
        term: Maps one row of each array to one term of the reduction.
    """
    term_count = len(arrays[0])
    if term_count > MAX_UNROLLED_TERMS and not lowering.get_config().is_cpu:
        # An accelerator would launch a kernel for each iteration of the loop below.
        return _NATIVE_REDUCTIONS[combine](jax.vmap(term)(*arrays), axis=0)

    def compute_terms(arrays: Sequence[Array], count: int) -> list[Array]:
        return [term(*[lax.index_in_dim(x, index, keepdims=False) for x in arrays]) for index in range(count)]

    if term_count <= MAX_UNROLLED_TERMS:
        return functools.reduce(combine, compute_terms(arrays, term_count))

    # The first terms are reduced before the loop, so that its iterations all have the same length.
    prefix_length = (term_count - 1) % _BLOCK_LENGTH + 1
    prefix_result = functools.reduce(combine, compute_terms(arrays, prefix_length))

    def accumulate_block(block_index: Array, accumulator: Array) -> Array:
        start = prefix_length + block_index * _BLOCK_LENGTH
        blocks = [lax.dynamic_slice_in_dim(x, start, _BLOCK_LENGTH, allow_negative_indices=False) for x in arrays]
        return functools.reduce(combine, compute_terms(blocks, _BLOCK_LENGTH), accumulator)

    block_count = (term_count - prefix_length) // _BLOCK_LENGTH
    return lax.fori_loop(0, block_count, accumulate_block, prefix_result)


def count_prefix_sums_at_most(terms: Sequence[Array] | Array, threshold: Array) -> Array:
    """Return how many of the cumulative sums of `terms` [n, ...] are at most `threshold`."""
    if len(terms) <= MAX_UNROLLED_TERMS:
        flags = [(total <= threshold).astype(jnp.int32) for total in itertools.accumulate(terms)]
        return functools.reduce(jnp.add, flags)
    terms = jnp.asarray(terms)
    if not lowering.get_config().is_cpu:
        return (jnp.cumsum(terms, axis=0) <= threshold).sum(axis=0, dtype=jnp.int32)

    def add_term(state: tuple[Array, Array], term: Array) -> tuple[tuple[Array, Array], None]:
        total = state[0] + term
        return (total, state[1] + (total <= threshold)), None

    shape = jnp.broadcast_shapes(terms.shape[1:], threshold.shape)
    return lax.scan(add_term, (jnp.zeros(shape, terms.dtype), jnp.zeros(shape, jnp.int32)), terms)[0][1]


def sum_in_tree(*arrays: Array, term: Callable[..., Array] = lambda x: x) -> Array:
    """Return `reduce_leading_axis(jnp.add, ...)`, with a rounding error of order log(n), like `jnp.sum`'s."""
    term_count = len(arrays[0])
    if term_count <= 2 * _TREE_RADIX or lowering.get_config().is_unrolled:
        return reduce_leading_axis(jnp.add, *arrays, term=term)
    remainder_start = term_count - term_count % _TREE_RADIX
    blocks = [x[:remainder_start].reshape(_TREE_RADIX, -1, *x.shape[1:]) for x in arrays]
    total = sum_in_tree(reduce_leading_axis(jnp.add, *blocks, term=term))
    if remainder_start == term_count:
        return total
    remainders = [x[remainder_start:] for x in arrays]
    return total + reduce_leading_axis(jnp.add, *remainders, term=term)
