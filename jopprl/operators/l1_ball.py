"""The optimistic backup over an L1 ball: the inner step of extended value iteration (Jaksch et al. 2010, figure 2).

For a transition row p, a radius r and next values V, it computes

    max { q . V : q is a distribution and |q - p|_1 <= r }.

The maximizer moves the mass m = min(1, r / 2) from the lowest-valued successors of p to the best state, so

    result = m * max(V) + T(p, m).

T(p, t) is the *truncated expectation*: the sum of p[s] V[s] after the mass t has been removed from the
lowest-valued states. The *cutoff* is the value at which the removal stops. No sort is needed, because

    T(p, t) = min over c of  sum_s p[s] max(V[s], c) - t * c.

That function of c is convex and piecewise linear, with breakpoints only at the values of the row's successors. Its
minimum is at the cutoff.

A row with less than one count has a uniform mass u (see `TransitionMatrix.compute_probabilities`). That part gives
up the fraction m evenly, and the slots give up the mass m * (1 - u):

    result = m * max(V) + T(slot probabilities, m * (1 - u)) + u * (1 - m) * mean(V).

The algorithm for T depends on the number of slots B. Probabilities are [B, pairs] and masses are [pairs], as in
`mdp.layout`.

- B = 1: a closed form.
- Short rows (`is_batch_last`): evaluate all B candidate cutoffs, at a cost of B * B for each pair.
- Long rows: sort the states once for all pairs, and search for the cutoffs. See `l1_ball_dense`.
"""

import functools
from typing import NamedTuple, Self

import jax.numpy as jnp
from jax import Array

from jopprl.compiler import lowering
from jopprl.compiler.reductions import fast_maximum, fast_minimum, reduce_leading_axis
from jopprl.compiler.unrolling import store_arrays
from jopprl.kernels.indexing import gather
from jopprl.mdp.bellman_operator import BackupFunction, BellmanOperator, StatefulBackup
from jopprl.mdp.layout import SMALL_STATE_COUNT
from jopprl.mdp.transition_matrix import TransitionMatrix
from jopprl.operators import l1_ball_dense
from jopprl.utils.pytrees import replace_fields


class _MassSplit(NamedTuple):
    """The probability mass of each row, divided into the terms of the module docstring's formula."""

    slot_probabilities: Array  # [B, pairs]
    removed_mass: Array  # [pairs], m * (1 - u)
    moved_mass: Array  # [pairs], m
    uniform_mass: Array  # [pairs], u * (1 - m)

    def compute_future_values(self, rows: TransitionMatrix, truncated_expectation: Array, values: Array) -> Array:
        """Return the backup [pairs], given the truncated expectation [pairs] of `values` [S]."""
        best_state_term = self.moved_mass * rows.compute_maximum(values)
        return truncated_expectation + best_state_term + self.uniform_mass * rows.compute_mean(values)


class L1Ball(BellmanOperator):
    """The maximum expectation over the distributions within an L1 radius of each row.

    Attributes:
        rows: The centres of the balls.
        radius: [pairs], or a scalar if `shrinking`.
        shrinking: Whether a row's radius is `radius / sqrt(max(1, count))`.
    """

    rows: TransitionMatrix
    radius: Array
    shrinking: bool = False

    def select_step(self, step: Array) -> Self:
        radius = self.radius if self.shrinking else self.rows.slice_step(self.radius, step)
        return replace_fields(self, rows=self.rows.select_step(step), radius=radius)

    def make_backup_function(self) -> BackupFunction:
        rows = self.rows
        split = self._split_mass()
        if rows.has_integer_weights and len(rows.weights) == 1 and rows.successors is not None:
            return _make_single_slot_backup(rows, self._compute_moved_mass())

        make_truncated_expectation = (
            _make_short_row_truncated_expectation
            if rows.is_batch_last
            else l1_ball_dense.make_truncated_expectation
        )
        compute_truncated = make_truncated_expectation(rows, split.slot_probabilities, split.removed_mass)

        def apply_backup(values: Array) -> Array:
            truncated = compute_truncated(values)
            if not rows.has_integer_weights:
                truncated = _correct_derivative_at_zero_removal(truncated, rows, split, values)
            return split.compute_future_values(rows, truncated, values)

        return apply_backup

    def make_stateful_backup(self) -> StatefulBackup:
        """Cache the cutoffs between steps, for long step-independent rows on a CPU."""
        if self.is_batch_last or self.rows.steps > 1:
            return super().make_stateful_backup()
        config = lowering.get_config()
        if not config.is_cpu or config.is_differentiable:
            return super().make_stateful_backup()

        split = self._split_mass()
        has_remaining_mass = self._compute_moved_mass() < 1
        truncated = l1_ball_dense.make_cached_truncated_expectation(
            self.rows, split.slot_probabilities, split.removed_mass, has_remaining_mass
        )

        def apply_backup(values: Array, cache: l1_ball_dense.CutoffCache, step: Array) -> Array:
            return split.compute_future_values(self.rows, truncated.apply_backup(values, cache, step), values)

        return truncated._replace(apply_backup=apply_backup)

    def _compute_moved_mass(self) -> Array:
        """Return m = min(1, radius / 2), [pairs]."""
        radius = self.radius
        if self.shrinking:
            radius = radius / jnp.sqrt(jnp.maximum(self.rows.compute_totals(), 1))
        return jnp.minimum(radius / 2, 1)

    def _split_mass(self) -> _MassSplit:
        slot_probabilities, uniform_mass = self.rows.compute_probabilities()
        moved_mass = self._compute_moved_mass()
        # A row that moves all its mass is set to zero, so that all such rows tie without rounding error.
        slot_probabilities = jnp.where(moved_mass < 1, slot_probabilities, 0)
        if self.rows.has_integer_weights and self.is_batch_last and lowering.get_config().is_unrolled:
            # Each step reads only these two arrays, and derives the others. A row of integers is empty or full.
            slot_probabilities, moved_mass = store_arrays((slot_probabilities, moved_mass))
            uniform_mass = jnp.where(reduce_leading_axis(jnp.add, slot_probabilities) > 0, 0.0, 1.0)
        return _MassSplit(
            slot_probabilities=slot_probabilities,
            removed_mass=jnp.where(moved_mass < 1, moved_mass * (1 - uniform_mass), 0),
            moved_mass=moved_mass,
            uniform_mass=uniform_mass * (1 - moved_mass),
        )


def _correct_derivative_at_zero_removal(
    truncated: Array, rows: TransitionMatrix, split: _MassSplit, values: Array
) -> Array:
    """Return the truncated expectation [pairs], with the correct derivative in rows whose removed mass is 0.

    In such a row, empty slots with low values tie as the cutoff. The derivative must use the lowest value that has
    a positive probability.
    """
    supported_values = jnp.where(
        split.slot_probabilities > 0, rows.gather_values(values), rows.compute_maximum(values)
    )
    lowest_value = reduce_leading_axis(jnp.minimum, supported_values)
    is_truncated = split.removed_mass > 0
    expectation = rows.make_weighted_sum(split.slot_probabilities)(values)
    return jnp.where(is_truncated, truncated, expectation - split.removed_mass * lowest_value)


def _make_single_slot_backup(rows: TransitionMatrix, moved_mass: Array) -> BackupFunction:
    """Return the backup for integer counts with B = 1, where a row is either deterministic or unvisited."""
    # One array holds two facts: its magnitude is 1 - m, and it is positive only for visited rows.
    signed_mass = jnp.where(rows.weights[0] > 0, 1 - moved_mass, moved_mass - 1)

    def apply_backup(values: Array) -> Array:
        remaining_mass = abs(signed_mass)
        expectation = jnp.where(signed_mass > 0, rows.gather_values(values)[0], rows.compute_mean(values))
        return remaining_mass * expectation + (1 - remaining_mass) * rows.compute_maximum(values)

    return apply_backup


def _make_short_row_truncated_expectation(
    rows: TransitionMatrix, slot_probabilities: Array, removed_mass: Array
) -> BackupFunction:
    """Return the map from values [S] to T [pairs], which tries each slot's value as the cutoff."""
    slot_count = len(slot_probabilities)
    if slot_count == 1:
        return rows.make_weighted_sum(slot_probabilities - removed_mass)

    def minimize_vectorized(values: Array) -> Array:
        cutoffs = rows.gather_values(values)
        clipped_expectations = reduce_leading_axis(
            jnp.add,
            slot_probabilities,
            cutoffs,
            term=lambda probability, value: probability * fast_maximum(value, cutoffs),
        )
        return reduce_leading_axis(fast_minimum, clipped_expectations - removed_mass * cutoffs)

    def minimize_unrolled(values: Array) -> Array:
        if rows.successors is None:
            slot_values = list(values)
        else:
            slot_values = [gather(values, successors) for successors in rows.successors]

        @functools.cache
        def get_pairwise_maximum(first: int, second: int) -> Array:
            """Return the greater value of two slots. Each unordered pair is traced once."""
            if first > second:
                return get_pairwise_maximum(second, first)
            if first == second:
                return slot_values[first]
            return fast_maximum(slot_values[first], slot_values[second])

        candidates = []
        for cutoff_slot, cutoff in enumerate(slot_values):
            terms = (
                probability * get_pairwise_maximum(cutoff_slot, slot)
                for slot, probability in enumerate(slot_probabilities)
            )
            candidates.append(sum(terms, -removed_mass * cutoff))
        return functools.reduce(fast_minimum, candidates)

    return minimize_vectorized if slot_count > SMALL_STATE_COUNT else minimize_unrolled
