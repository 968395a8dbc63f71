"""Gathering and scattering the elements of a flat table, with or without a trailing batch axis."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap

from jopprl.compiler import lowering
from jopprl.compiler.batching import override_derivative

_MAX_TABLE_SIZE = 2**31 - 1  # indices are int32
_MAX_SELECT_ROWS = 16  # up to this length, comparing each run's index with every row is faster than a gather


class TableSizeError(ValueError):
    """An array has more elements than an int32 can index."""


def flatten_table(table: Array) -> Array:
    """Return `table.ravel()`. Raise a `TableSizeError` if an int32 cannot index it."""
    if table.size >= _MAX_TABLE_SIZE:
        raise TableSizeError(
            f"This batch of runs would index an array of {table.size:,} elements, and the limit is "
            f"{_MAX_TABLE_SIZE:,}. Take fewer at a time: lower seeds, or use jp.sweep with chunk="
        )
    return table.ravel()


def gather(table: Array, index: Array) -> Array:
    """Return `table[index]` for a `table` [n] and indices in [0, n). Either may differ between runs."""
    if table.ndim == 1 and not lowering.get_config().allows_batch_last:
        return override_derivative(_gather, _gather_flat)(table, index)
    return _gather(table, index)


def _gather(table: Array, index: Array) -> Array:
    has_batch_axis = table.ndim > 1
    if has_batch_axis:
        if index.shape[-1] == 1:
            index = index[..., 0]  # all runs share it, so each index copies a vector of runs
        elif len(table) <= _MAX_SELECT_ROWS and lowering.get_config().is_cpu:
            return select_case(index, list(table))
        else:
            batch_size = table.shape[-1]
            table = flatten_table(table)
            index = index * batch_size + jnp.arange(batch_size, dtype=index.dtype)
    dimension_numbers = lax.GatherDimensionNumbers(
        offset_dims=tuple(range(index.ndim, index.ndim + table.ndim - 1)),
        collapsed_slice_dims=(0,),
        start_index_map=(0,),
    )
    unsigned_index = index.astype(jnp.uint32)[..., None]  # XLA clamps every index, but an unsigned one only above
    return lax.gather(table, unsigned_index, dimension_numbers, (1, *table.shape[1:]), mode="promise_in_bounds")


_gather_flat = custom_vmap(_gather)


@_gather_flat.def_vmap
def _gather_from_concatenated_tables(
    batch_size: int, is_batched: Sequence[bool], table: Array, index: Array
) -> tuple[Array, bool]:
    """The rule for `vmap`. If the table and the index both differ between runs, it gathers from one flat array.

    JAX's own rule makes a two-part index. XLA's GPU compiler stores that, and takes exponential time on a chain.
    """
    if not all(is_batched):
        return jax.vmap(_gather, [0 if has_axis else None for has_axis in is_batched])(table, index), True
    first_indices = table.shape[1] * lax.broadcasted_iota(jnp.int32, index.shape, 0)
    return _gather_flat(flatten_table(table), first_indices + index), True


def select_case(index: Array, cases: Sequence[Array]) -> Array:
    """Return `cases[index]` elementwise, by comparisons. An index that is out of range selects the last case."""
    selected = jnp.broadcast_arrays(cases[-1], index)[0]
    for case_index, case in enumerate(cases[:-1]):
        selected = jnp.where(index == case_index, case, selected)
    return selected


def scatter(table: Array, index: Array, values: Array) -> Array:
    """Return `table.at[index].set(values)`, for a `table` [n], and `index` [k] with distinct values in [0, n)."""
    batch_shape = jnp.broadcast_shapes(table.shape[1:], index.shape[1:], values.shape[1:])
    batch_size = math.prod(batch_shape)
    run_indices = jnp.arange(batch_size)
    table = jnp.broadcast_to(table, (len(table), *batch_shape))
    flat_index = index * batch_size + run_indices
    flat_table = flatten_table(table)
    flat_table = flat_table.at[flat_index].set(
        values, mode="promise_in_bounds", unique_indices=True, wrap_negative_indices=False
    )
    return flat_table.reshape(table.shape)


def make_flat_indices(shape: tuple[int, ...], like: Array) -> Array:
    """Return the row-major index of each element of `shape`.

    `like` is any value that is a scalar for one run. If it has a batch axis, the result has one of length 1.
    """
    shared_batch_shape = (1,) * like.ndim
    return jnp.arange(math.prod(shape), dtype=jnp.int32).reshape(*shape, *shared_batch_shape)
