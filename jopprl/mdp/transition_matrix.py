"""Transition probabilities or counts in the pair layout of `mdp.layout`, and expectations under them."""

import functools
from typing import Any, Self

import jax.numpy as jnp
from jax import Array, lax

from jopprl.compiler import lowering
from jopprl.compiler.batching import materialize
from jopprl.compiler.reductions import MAX_UNROLLED_TERMS, fast_maximum, reduce_leading_axis
from jopprl.kernels.indexing import gather, make_flat_indices
from jopprl.kernels.padding import pad_to_vector_width
from jopprl.kernels.scatter_add import scatter_add_by_column
from jopprl.mdp.bellman_operator import BackupFunction, BellmanOperator
from jopprl.mdp.layout import SMALL_STATE_COUNT
from jopprl.utils.pytrees import replace_fields

# Comparing a slot's successor with this many states costs as much as one scatter-add.
_COMPARISONS_PER_SCATTER = 24


class TransitionMatrix(BellmanOperator):
    """One transition row for each pair. As an operator, it is the expectation under those rows.

    Attributes:
        weights: The probability or count of each slot, [B, pairs].
        successors: The next state of each slot, [B, pairs]. None for dense rows, in which slot s is state s.
        states: S.
        has_counts: Whether `weights` are counts, which the expectation normalizes to empirical probabilities.
        steps: How many steps the pair axis holds: H if the transitions depend on the step, and otherwise 1.
    """

    weights: Array
    successors: Array | None
    states: int
    has_counts: bool = False
    steps: int = 1

    @property
    def rows(self) -> Self:
        return self

    @property
    def pair_count(self) -> int:
        """The number of pairs in one step, S * A."""
        return self.weights.shape[1] // self.steps

    @property
    def shape(self) -> tuple[int, ...]:
        """The public shape of a table with one entry for each row: [S, A] or [H, S, A]."""
        step_shape = (self.states, self.pair_count // self.states)
        return (self.steps, *step_shape) if self.steps > 1 else step_shape

    @property
    def is_batch_last(self) -> bool:
        """True for short rows, where comparing all B * B slots is faster than a scan over the states."""
        return self.states <= SMALL_STATE_COUNT or len(self.weights) ** 2 <= 3 * self.states

    @property
    def has_integer_weights(self) -> bool:
        """Whether the weights are integer counts, which have no derivative."""
        return jnp.issubdtype(self.weights.dtype, jnp.integer)

    def slice_step(self, array: Any, step: Array, axis: int = 0) -> Any:
        """Return the slice for `step` of an array whose `axis` is the pair axis. None is returned unchanged."""
        if array is None or self.steps == 1:
            return array
        return lax.dynamic_slice_in_dim(
            array, step * self.pair_count, self.pair_count, axis, allow_negative_indices=False
        )

    def select_step(self, step: Array) -> Self:
        weights = self.slice_step(self.weights, step, axis=1)
        successors = self.slice_step(self.successors, step, axis=1)
        return replace_fields(self, weights=weights, successors=successors, steps=1)

    def require_one_step(self) -> None:
        """Raise a ValueError if the transitions depend on the step."""
        if self.steps > 1:
            raise ValueError(
                "These transitions depend on the step. Pass the backup to context.plan, "
                "or select one step's counts first, as in memory.at(step).expectation(values)"
            )

    def compute_totals(self) -> Array:
        """Return the sum [pairs] of each row's weights, as floats."""
        return reduce_leading_axis(jnp.add, self.weights).astype(float)

    def compute_probabilities(self) -> tuple[Array, Array]:
        """Return the slot probabilities [B, pairs] and the uniform mass [pairs], which together sum to 1.

        The uniform mass, max(1 - total count, 0), is divided equally among all states. An unvisited row is
        therefore uniform.
        """
        totals = self.compute_totals()
        return self.weights * (1 / jnp.maximum(totals, 1)), jnp.maximum(1 - totals, 0)

    def gather_values(self, values: Array) -> Array:
        """Return the value of each slot's successor, in a shape that broadcasts against [B, pairs]."""
        return values[:, None] if self.successors is None else gather(values, self.successors)

    def compute_mean(self, values: Array) -> Array:
        """Return the mean of `values` [S], in a shape that broadcasts against [pairs]."""
        return compute_mean(self._copy_for_each_pair(values))

    def compute_maximum(self, values: Array) -> Array:
        """Return the maximum of `values` [S], in a shape that broadcasts against [pairs]."""
        return compute_maximum(self._copy_for_each_pair(values))

    def _copy_for_each_pair(self, values: Array) -> Array:
        """On an accelerator, return a few `values` [S] as [S, pairs]. Otherwise return them unchanged.

        Each pair then repeats the reduction over the states, which would otherwise be a kernel launch of its own.
        XLA would see through a broadcast, so this is a gather.
        """
        if self.states > SMALL_STATE_COUNT or not lowering.get_config().is_unrolled:
            return values
        states = make_flat_indices((self.states, 1), values[0])
        return gather(values, jnp.broadcast_to(states, (self.states, self.pair_count, *states.shape[2:])))

    def make_backup_function(self) -> BackupFunction:
        if self.has_counts:
            return self.make_mixture_expectation(*self.compute_probabilities())
        return self.make_weighted_sum(self.weights)

    def make_weighted_sum(self, weights: Array) -> BackupFunction:
        """Return the map from values [S] to the sum over slots of `weights` [B, pairs] times successor values."""
        if self.successors is None:
            return _make_dense_weighted_sum(weights)
        return _make_sparse_weighted_sum(weights, self.successors)

    def make_mixture_expectation(self, slot_probabilities: Array, uniform_mass: Array) -> BackupFunction:
        """Return the expectation under `slot_probabilities` [B, pairs] plus a `uniform_mass` [pairs]."""
        sum_slots = self.make_weighted_sum(slot_probabilities)
        return lambda values: sum_slots(values) + uniform_mass * self.compute_mean(values)

    def compute_variance(self, values: Array) -> Array:
        """Return the variance [pairs] of the next state's value."""
        return self.compute_mixture_variance(
            *self.compute_probabilities(), values, self.make_backup_function()(values)
        )

    def compute_mixture_variance(
        self, slot_probabilities: Array, uniform_mass: Array, values: Array, expectation: Array
    ) -> Array:
        """Return the variance [pairs] under a mixture whose `make_mixture_expectation` gives `expectation` [pairs].

        Deviations are taken from each row's own expectation, which avoids catastrophic cancellation.
        """
        mean_value = compute_mean(values)
        slot_term = reduce_leading_axis(
            jnp.add,
            slot_probabilities,
            self.gather_values(values),
            term=lambda probability, value: probability * (value - expectation) ** 2,
        )
        uniform_term = compute_mean((values - mean_value) ** 2) + (mean_value - expectation) ** 2
        return slot_term + uniform_mass * uniform_term

    def to_dense(self, weights: Array, addend: Array | int = 0) -> Array:
        """Convert `weights` [B, pairs] to [S, pairs], and add `addend`, which must broadcast to that shape."""
        if self.successors is None:
            return weights + addend
        has_batch_axis = weights.ndim != 2
        if lowering.get_config().is_in_fused_call and not has_batch_axis and self.states > _COMPARISONS_PER_SCATTER:
            dense = jnp.broadcast_to(jnp.asarray(addend, weights.dtype), (self.states, weights.shape[1]))
            return scatter_add_by_column(dense, self.successors, weights)
        states = make_flat_indices((self.states, 1), weights[0, 0])
        dense = reduce_leading_axis(
            jnp.add,
            self.successors,
            weights,
            term=lambda successor, weight: jnp.where(successor == states, weight, 0),
        )
        return dense + addend


def _make_sparse_weighted_sum(weights: Array, successors: Array) -> BackupFunction:
    def sum_slots(values: Array) -> Array:
        return reduce_leading_axis(
            jnp.add, weights, successors, term=lambda weight, successor: weight * gather(values, successor)
        )

    return sum_slots


def _make_dense_weighted_sum(weights: Array) -> BackupFunction:
    state_count, pair_count = weights.shape[:2]
    padded_weights = pad_to_vector_width(weights)

    def sum_states(values: Array, states: slice = slice(None)) -> Array:
        return reduce_leading_axis(jnp.add, padded_weights[states], values[states], term=jnp.multiply)[:pair_count]

    def sum_in_halves(values: Array) -> Array:
        middle = state_count // 2
        return sum_states(values, slice(middle)) + sum_states(values, slice(middle, None))

    # One long chain of dependent additions would stall the processor, and two chains run in parallel.
    is_long_chain = MAX_UNROLLED_TERMS // 2 < state_count <= MAX_UNROLLED_TERMS
    return sum_in_halves if is_long_chain else sum_states


def compute_mean(values: Array) -> Array:
    """Return the mean of `values` [S] over the states."""
    if lowering.get_config().is_unrolled and values.ndim == 1:
        return (values / len(values)).sum()  # as one reduction, which `scan_unrolled` can move to the previous step
    return materialize(lambda values: reduce_leading_axis(jnp.add, values) / len(values), values)


def compute_maximum(values: Array) -> Array:
    """Return the maximum of `values` [S] over the states."""
    if lowering.get_config().is_unrolled and values.ndim == 1:
        return values.max()  # as in `compute_mean`
    return materialize(functools.partial(reduce_leading_axis, fast_maximum), values)
