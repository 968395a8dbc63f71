"""Kernels that visit the states in order of value. The L1 ball and the Bernstein box use them on dense rows.

They are written for one run, without a trailing batch axis.
"""

import math

import jax.numpy as jnp
from jax import Array

from jopprl.compiler.reductions import fast_maximum, fast_minimum, reduce_leading_axis
from jopprl.compiler.unrolling import store_arrays
from jopprl.kernels.indexing import gather
from jopprl.kernels.padding import pad_to_vector_width
from jopprl.mdp.bellman_operator import BackupFunction


def argsort_by_counting(values: Array) -> Array:
    """Return the stable ascending `argsort` of `values` [S].

    The rank of a value is the number of values that precede it. That takes S * S vectorized comparisons, which is
    faster than XLA's sort at these sizes.
    """
    state_count = len(values)
    indices = jnp.arange(state_count, dtype=jnp.int32)
    padded_values = pad_to_vector_width(values[None])[0]
    padded_indices = jnp.arange(len(padded_values), dtype=jnp.int32)

    def is_predecessor(value: Array, index: Array) -> Array:
        is_smaller = value < padded_values
        is_earlier_tie = (value == padded_values) & (index < padded_indices)
        return (is_smaller | is_earlier_tie).astype(jnp.int32)

    def put_index_at_rank(rank: Array, index: Array) -> Array:
        return jnp.where(rank == padded_indices, index, 0)

    ranks = reduce_leading_axis(jnp.add, values, indices, term=is_predecessor)[:state_count]
    return reduce_leading_axis(jnp.add, ranks, indices, term=put_index_at_rank)[:state_count]


def make_greedy_allocation(capacities: Array, mass: Array) -> BackupFunction:
    """Return the map from values [S] to the value [pairs] of a mass that goes to the highest-valued states first.

    It maximizes sum_s x[s] V[s] subject to 0 <= x <= capacities and sum_s x[s] = mass. It is for an accelerator, so
    it has no loop and reads the capacities once: it sums blocks of sqrt(S) sorted states, and then reads again only
    the block in which each pair's mass runs out.

    Args:
        capacities: The maximum mass of each next state, [S, pairs].
        mass: The mass to allocate, [pairs].
    """
    state_count, pair_count = capacities.shape
    block_length = math.isqrt(state_count - 1) + 1
    block_count = -(-state_count // block_length)
    ranks = jnp.arange(block_count * block_length).reshape(block_count, block_length, 1)

    flat_capacities = store_arrays(capacities.ravel())

    def compute_allocated_value(values: Array) -> Array:
        order = argsort_by_counting(-values)

        def read_sorted(ranks: Array) -> tuple[Array, Array]:
            """Return the capacities [..., pairs] and the values of the states at `ranks`. Padding gives 0."""
            states = gather(order, jnp.minimum(ranks, state_count - 1))
            sorted_capacities = gather(flat_capacities, states * pair_count + jnp.arange(pair_count))
            return jnp.where(ranks < state_count, sorted_capacities, 0), gather(values, states)

        sorted_capacities, sorted_values = read_sorted(ranks)
        block_sums = sorted_capacities.sum(axis=1), (sorted_capacities * sorted_values).sum(axis=1)
        block_masses, block_values = store_arrays(block_sums)
        is_full = (jnp.cumsum(block_masses, axis=0) <= mass) & (ranks[:, 0] < ranks[-1, 0])
        remaining_mass = mass - jnp.where(is_full, block_masses, 0).sum(axis=0)

        last_capacities, last_values = read_sorted(is_full.sum(axis=0) * block_length + ranks[0])
        preceding_capacity = jnp.cumsum(last_capacities, axis=0) - last_capacities
        allocation = fast_minimum(last_capacities, fast_maximum(0, remaining_mass - preceding_capacity))
        return jnp.where(is_full, block_values, 0).sum(axis=0) + (allocation * last_values).sum(axis=0)

    return compute_allocated_value
