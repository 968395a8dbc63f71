"""The truncated expectation of the L1 ball, for long rows. `l1_ball` defines the terms.

For a row p and a removed mass t, the truncated expectation is

    T(p, t) = sum_s p[s] max(V[s], c) - t * c,

where c is the value of the row's *cutoff state*: in ascending order of V, the first state at which the cumulative
probability reaches t. All rows share that order, so they are stored densely as [S, pairs], and each operation is
vectorized over the pairs. The code is for one run, without a trailing batch axis.

On a CPU, a backup has three passes:

1. Sort the states by value.
2. Scan the states in that order, to find the cutoff state [pairs] of each row.
3. Evaluate T, reading the rows in storage order.

`make_cached_truncated_expectation` saves work across the steps of a backward induction:

- The cutoff states depend on V only through its order, so passes 1 and 2 run only when the order changes.
- T is 0 for a row that is unvisited or moves all its mass. With many states, the other rows, which are called
  *active*, are compacted to the front of the table, and only the blocks that contain them are processed.

On an accelerator, the mass that remains is instead allocated to the best states: see `ordering`.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jopprl.compiler import lowering
from jopprl.compiler.batching import allocate_buffer, materialize
from jopprl.compiler.reductions import MAX_UNROLLED_TERMS, fast_maximum, reduce_leading_axis
from jopprl.compiler.slicing import get_row, update_row
from jopprl.kernels.indexing import gather
from jopprl.kernels.padding import pad_to_vector_width
from jopprl.mdp.bellman_operator import BackupFunction, StatefulBackup
from jopprl.mdp.transition_matrix import TransitionMatrix
from jopprl.operators.ordering import argsort_by_counting, make_greedy_allocation

_BLOCK_SIZE = 48  # pairs
_MIN_STATES_FOR_COMPACTION = 64  # with fewer states, compacting the active rows costs more than it saves

#: Selects columns from an array with one entry for each column of a `_DenseTable`.
type _ColumnSelector = Callable[[Array], Array]


class CutoffCache(NamedTuple):
    """The state that one step of backward induction passes to the next."""

    order: Array  # [S], the states in ascending order of value
    cutoff_states: Array  # [columns]
    is_initialized: Array


class _DenseTable(NamedTuple):
    """Transition rows, stored with one pair in each column.

    Attributes:
        probabilities: [S, columns].
        removed_mass: [columns].
        block_count: How many leading blocks of `_BLOCK_SIZE` columns to process. None means all columns at once.
    """

    probabilities: Array
    removed_mass: Array
    block_count: Array | None = None

    def find_cutoff_states(self, order: Array) -> Array:
        """Return each column's cutoff state, given the states [S] in ascending order of value."""
        probabilities, removed_mass = lax.stop_gradient((self.probabilities, self.removed_mass))

        def search_block(select_columns: _ColumnSelector) -> Array:
            # One float for each column holds the search state. Until the cutoff state is found, it is minus the
            # mass that remains to be removed. Afterwards it is the cutoff state plus 1, which is positive.
            def visit_state(progress: Array, state: Array) -> tuple[Array, None]:
                balance = progress + select_columns(get_row(probabilities, state))
                is_found = progress > 0
                return jnp.where(is_found, progress, jnp.where(balance < 0, balance, state + 1.0)), None

            initial_progress = -select_columns(removed_mass)
            progress, _ = lax.scan(visit_state, initial_progress, order, unroll=MAX_UNROLLED_TERMS // 2)
            # Rounding can leave some mass to remove after the last state.
            return jnp.where(progress > 0, progress.astype(jnp.int32) - 1, order[-1])

        return self._map_blocks(search_block, jnp.int32)

    def compute_truncated_expectation(self, values: Array, cutoff_states: Array) -> Array:
        """Return T [columns] for `values` [S]."""

        def evaluate_block(select_columns: _ColumnSelector) -> Array:
            cutoffs = materialize(gather, values, select_columns(cutoff_states))
            clipped_expectation = reduce_leading_axis(
                jnp.add,
                self.probabilities,
                values,
                term=lambda probabilities, value: select_columns(probabilities) * fast_maximum(value, cutoffs),
            )
            return clipped_expectation - select_columns(self.removed_mass) * cutoffs

        return self._map_blocks(evaluate_block, values.dtype)

    def _map_blocks(self, process_block: Callable[[_ColumnSelector], Array], dtype: DTypeLike) -> Array:
        """Return the concatenated results [columns] of `process_block`. Unprocessed blocks are 0."""
        if self.block_count is None:
            return process_block(lambda columns: columns)

        def write_block(block_index: Array, output: Array) -> Array:
            result = process_block(lambda columns: get_row(columns.reshape(-1, _BLOCK_SIZE), block_index))
            return update_row(output, result, block_index)

        output = allocate_buffer((len(self.removed_mass) // _BLOCK_SIZE, _BLOCK_SIZE), dtype)
        return lax.fori_loop(0, self.block_count, write_block, output).ravel()


def make_truncated_expectation(
    rows: TransitionMatrix, slot_probabilities: Array, removed_mass: Array
) -> BackupFunction:
    """Return the map from values [S] to T [pairs], for probabilities [B, pairs] and `removed_mass` [pairs]."""
    if not lowering.get_config().is_cpu:
        probabilities = rows.to_dense(slot_probabilities)
        remaining_mass = reduce_leading_axis(jnp.add, slot_probabilities) - removed_mass
        return make_greedy_allocation(probabilities, remaining_mass)

    table, restore_pairs = _build_full_table(rows, slot_probabilities, removed_mass)

    def compute_truncated_expectation(values: Array) -> Array:
        cutoff_states = table.find_cutoff_states(argsort_by_counting(values))
        return restore_pairs(table.compute_truncated_expectation(values, cutoff_states))

    return compute_truncated_expectation


def make_cached_truncated_expectation(
    rows: TransitionMatrix, slot_probabilities: Array, removed_mass: Array, has_remaining_mass: Array
) -> StatefulBackup:
    """Return `make_truncated_expectation` as a stateful backup, whose state is a `CutoffCache`.

    `has_remaining_mass` [pairs] is false for the rows that move all their mass.
    """
    if rows.states < _MIN_STATES_FOR_COMPACTION:
        table, restore_pairs = _build_full_table(rows, slot_probabilities, removed_mass)
    else:
        is_active = has_remaining_mass & (rows.compute_totals() > 0)
        table, restore_pairs = _build_compacted_table(rows, removed_mass, is_active)

    def rebuild_cache(values: Array) -> CutoffCache:
        order = argsort_by_counting(values)
        return CutoffCache(order, table.find_cutoff_states(order), is_initialized=jnp.array(True))

    def update_cache(cache: CutoffCache, values: Array) -> CutoffCache:
        permuted_values = gather(values, cache.order)
        is_sorted = reduce_leading_axis(jnp.bitwise_and, permuted_values[:-1] <= permuted_values[1:])
        return lax.cond(cache.is_initialized & is_sorted, lambda _: cache, rebuild_cache, values)

    def compute_truncated_expectation(values: Array, cache: CutoffCache, step: Array) -> Array:
        return restore_pairs(table.compute_truncated_expectation(values, cache.cutoff_states))

    empty_cache = CutoffCache(
        order=jnp.zeros(rows.states, jnp.int32),
        cutoff_states=jnp.zeros(len(table.removed_mass), jnp.int32),
        is_initialized=jnp.array(False),
    )
    return StatefulBackup(empty_cache, update_cache, compute_truncated_expectation)


def _build_full_table(
    rows: TransitionMatrix, slot_probabilities: Array, removed_mass: Array
) -> tuple[_DenseTable, _ColumnSelector]:
    """Return a table of all rows, padded to the vector width, and the map from [columns] back to [pairs]."""
    table = _DenseTable(
        probabilities=pad_to_vector_width(rows.to_dense(slot_probabilities)),
        removed_mass=pad_to_vector_width(removed_mass[None])[0],
    )
    return table, lambda results: results[: len(removed_mass)]


def _build_compacted_table(
    rows: TransitionMatrix, removed_mass: Array, is_active: Array
) -> tuple[_DenseTable, _ColumnSelector]:
    """Return a table that starts with the active rows, and the map from [columns] back to [pairs]."""
    pair_count = len(removed_mass)
    column_count = pair_count + -pair_count % _BLOCK_SIZE
    pair_of_column, column_of_pair, active_count = _compact_indices(is_active, column_count)
    block_count = (active_count + _BLOCK_SIZE - 1) // _BLOCK_SIZE
    inverse_totals = 1 / jnp.maximum(rows.compute_totals(), 1)

    def gather_block(block_index: Array, probabilities: Array) -> Array:
        pairs = get_row(pair_of_column.reshape(-1, _BLOCK_SIZE), block_index)
        flat_indices = jnp.arange(len(rows.weights), dtype=jnp.int32)[:, None] * pair_count + pairs
        block_rows = jax.tree.map(lambda array: materialize(gather, array.ravel(), flat_indices), rows)
        block = block_rows.to_dense(block_rows.weights * materialize(gather, inverse_totals, pairs))
        first_column = block_index * _BLOCK_SIZE
        return lax.dynamic_update_slice_in_dim(probabilities, block, first_column, 1, allow_negative_indices=False)

    def restore_pairs(results: Array) -> Array:
        return jnp.where(is_active, gather(results, column_of_pair), 0)

    probabilities = lax.fori_loop(0, block_count, gather_block, allocate_buffer((rows.states, column_count)))
    return _DenseTable(probabilities, gather(removed_mass, pair_of_column), block_count), restore_pairs


def _compact_indices(mask: Array, size: int) -> tuple[Array, Array, Array]:
    """Stream compaction of a boolean `mask` [N].

    Returns:
        An array [size] that starts with the indices of the true entries, the position [N] of each true entry in
        that array, and the number of true entries.
    """

    def append_index(index: Array, carry: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        # A false entry is written too. It does not advance `count`, so the next entry overwrites it.
        indices, positions, count = carry
        indices = update_row(indices, index, count)
        positions = update_row(positions, count, index)
        return indices, positions, count + get_row(mask, index)

    initial_carry = (jnp.zeros(size, jnp.int32), jnp.zeros(len(mask), jnp.int32), jnp.int32(0))
    return lax.fori_loop(jnp.int32(0), jnp.int32(len(mask)), append_index, initial_carry)
