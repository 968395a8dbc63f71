"""Backward induction with a Bellman operator: Q = rewards + discount * backup(V), and V = the maximum of Q."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import PyTree

from jopprl.compiler.batching import get_batch_shape
from jopprl.compiler.recursions import Recursion, RecursionStep
from jopprl.compiler.reductions import fast_maximum, reduce_leading_axis
from jopprl.compiler.scans import scan_into_buffer_with_state
from jopprl.mdp.bellman_operator import BellmanOperator, StatefulBackup
from jopprl.mdp.layout import SMALL_STATE_COUNT, get_step_row, split_by_action
from jopprl.mdp.transition_matrix import TransitionMatrix
from jopprl.utils.pytrees import replace_fields

_MAX_SEPARATE_ACTIONS = 4  # each adds a copy of the backup to the program


class OperatorRecursion(Recursion):
    """The arguments of backward induction. Its methods are kernel code.

    Attributes:
        operator: The backup.
        rewards: [H, pairs], or [1, pairs] if all steps share them.
        discount: A scalar.
    """

    operator: BellmanOperator
    rewards: Array
    discount: Array

    @property
    def is_batch_last(self) -> bool:
        return self.operator.is_batch_last

    def compute_q_values(self, *, horizon: int) -> Array:
        """Return the whole table Q [H, A, S]."""
        backup = self.operator.make_stateful_backup()

        def back_up_step(next_values: Array, step: Array, backup_state: PyTree) -> tuple[Array, PyTree]:
            return self._compute_step(backup, next_values, step, backup_state)

        q_values = scan_into_buffer_with_state(
            back_up_step,
            self._maximize_over_actions,
            self._make_zeros(),
            backup.initial_state,
            horizon,
            reverse=True,
        )
        return q_values.reshape(horizon, -1, self.operator.rows.states, *q_values.shape[2:])

    def make_step(self) -> tuple[PyTree, RecursionStep]:
        state_count, action_count = self.operator.rows.shape[-2:]
        backup = self.operator.make_stateful_backup()

        def back_up_all_actions(carry: tuple[Array, PyTree], step: Array) -> tuple[tuple[Array, PyTree], Array]:
            next_values, backup_state = carry
            q_values, backup_state = self._compute_step(backup, next_values, step, backup_state)
            q_values = split_by_action(q_values, state_count)
            return (reduce_leading_axis(fast_maximum, q_values), backup_state), q_values

        def back_up_each_action(next_values: Array, step: Array) -> tuple[Array, Array]:
            q_values = jnp.stack(
                [self._back_up_action(next_values, step, action) for action in range(action_count)]
            )
            return reduce_leading_axis(fast_maximum, q_values), q_values

        zeros = jnp.zeros((state_count, *get_batch_shape(self.discount, self)))
        if state_count <= SMALL_STATE_COUNT and action_count <= _MAX_SEPARATE_ACTIONS:
            return zeros, back_up_each_action
        return (zeros, backup.initial_state), back_up_all_actions

    def _back_up_action(self, next_values: Array, step: Array, action: int) -> Array:
        """Return Q [S] of one action. XLA would store a table [pairs] before it sliced it, in a second kernel."""
        state_count, action_count = self.operator.rows.shape[-2:]

        def is_matrix(node: object) -> bool:
            return isinstance(node, TransitionMatrix)

        # One step's pair axis holds the actions in turn, as the whole axis holds the steps.
        operator_by_action = jax.tree.map(
            lambda node: replace_fields(node, steps=action_count) if is_matrix(node) else node,
            self.operator.select_step(step),
            is_leaf=is_matrix,
        )
        future_values = operator_by_action.select_step(jnp.int32(action)).make_backup_function()(next_values)
        rewards = split_by_action(get_step_row(self.rewards, step), state_count)[action]
        # This only propagates NaN. It stops XLA from moving a reshape to here, which would end the kernel.
        return jnp.where(jnp.isnan(next_values), next_values, rewards + self.discount * future_values)

    def _compute_step(
        self, backup: StatefulBackup, next_values: Array, step: Array, backup_state: PyTree
    ) -> tuple[Array, PyTree]:
        """Return Q [pairs] at `step`, and the backup's new state."""
        backup_state = backup.update_state(backup_state, next_values)
        future_values = backup.apply_backup(next_values, backup_state, step)
        return get_step_row(self.rewards, step) + self.discount * future_values, backup_state

    def _maximize_over_actions(self, q_values: Array) -> Array:
        """Reduce [pairs] to [S]."""
        state_count = self.operator.rows.states
        values = reduce_leading_axis(fast_maximum, q_values.reshape(len(q_values) // state_count, -1))
        return values.reshape(state_count, *q_values.shape[1:])

    def _make_zeros(self) -> Array:
        """Return the values [S] after the last step."""
        return jnp.zeros((self.operator.rows.states, *self.discount.shape))  # a scalar's shape is the batch shape
