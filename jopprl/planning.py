"""Finite-horizon dynamic programming: backward induction, policy evaluation and action gaps.

The public functions use arrays [S, A]. The kernels use the pair layout of `mdp.layout`, or [A, S].
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import Float, Int, PyTree

from jopprl.compiler.backward_scan import scan_backward
from jopprl.compiler.batching import materialize, run_kernel
from jopprl.compiler.jit import call_jitted, to_arrays
from jopprl.compiler.recursions import record_recursion
from jopprl.compiler.reductions import MAX_UNROLLED_TERMS, fast_maximum, fast_minimum, reduce_leading_axis
from jopprl.compiler.scans import scan_into_buffer
from jopprl.compiler.slicing import get_row, merge_leading_axes
from jopprl.kernels import fast_math
from jopprl.kernels.indexing import gather, make_flat_indices
from jopprl.kernels.masking import fill_masked, mask_unavailable
from jopprl.mdp.bellman_operator import BellmanOperator
from jopprl.mdp.layout import SMALL_STATE_COUNT, flatten_pairs, from_pairs, get_step_row, split_by_action, to_pairs
from jopprl.mdp.model import MDP
from jopprl.mdp.task import Task
from jopprl.mdp.transition_matrix import TransitionMatrix
from jopprl.operators.backup import Backup, unwrap_backup
from jopprl.operators.induction import OperatorRecursion
from jopprl.operators.l1_ball import L1Ball
from jopprl.utils import devices, memory, validation

__all__ = ["Solution", "backward_induction", "evaluate", "extended_value_iteration", "solve"]

#: Two actions tie if their values differ by at most this fraction of their state's maximum |Q|.
TIE_TOLERANCE = 1e-6
PROBABILITY_SUM_TOLERANCE = 1e-4
# The relative rounding error of a value that is computed in float64.
_FLOAT64_TOLERANCE = 16 * np.finfo(float).eps


class Solution(NamedTuple):
    """`values` [H + 1, S], a greedy `policy` [H, S] and `q_values` [H, S, A], in the MDP's reward units.

    The Q-value of an unavailable pair is minus infinity.
    """

    values: Array
    policy: Array
    q_values: Array

    def __repr__(self) -> str:
        return f"Solution(values{list(self.values.shape)}, policy, q_values{list(self.q_values.shape)})"


def is_tied(q_values: Array, max_q_values: Array) -> Array:
    """Whether each Q-value equals its state's maximum, within `TIE_TOLERANCE`."""
    return q_values >= max_q_values * jnp.where(max_q_values > 0, 1 - TIE_TOLERANCE, 1 + TIE_TOLERANCE)


def backward_induction(
    backup: Callable[[Array], Array],
    rewards: Any,
    horizon: int,
    discount: Any = 1.0,
    *,
    value: Callable[[Array], Array] | None = None,
    available: Any = None,
) -> Float[Array, "H S A"]:
    """Return Q = rewards + discount * backup(V) for every step, computed backward from V = 0.

    Args:
        backup: Any function from next values [S] to future values [S, A], such as those of `Counts`.
        rewards: [S, A], or [H, S, A] if they depend on the step.
        horizon: The number of steps.
        discount: In (0, 1].
        value: Maps a step's Q [S, A] to its V [S]. By default, the maximum over actions.
        available: Booleans [S, A]. An unavailable pair gets a large negative Q-value.

    >>> jp.planning.backward_induction(lambda v: v[:, None], jnp.array([[0.0, 1.0]]), horizon=2).tolist()
    [[[1.0, 2.0]], [[0.0, 1.0]]]
    """
    if isinstance(backup, Backup):
        backup, backup_mask = unwrap_backup(backup)
        if available is None:
            available = backup_mask
    rewards = mask_unavailable(jnp.asarray(rewards, float), available)
    discount = jnp.asarray(discount, float)
    state_count, action_count = rewards.shape[-2:]
    step_rewards = to_pairs(rewards).reshape(-1, state_count * action_count)
    chex.assert_shape(
        step_rewards, ({1, horizon}, None), custom_message="rewards by step", exception_type=ValueError
    )

    if value is None and isinstance(backup, BellmanOperator):
        recursion = OperatorRecursion(backup, step_rewards, discount)
        q_values = run_kernel(
            OperatorRecursion.compute_q_values, recursion, batch_last=recursion.is_batch_last, horizon=horizon
        )
        return record_recursion(q_values.swapaxes(1, 2), recursion)

    def back_up_step(next_values: Array, step: Array) -> tuple[Array, Array]:
        step_backup = backup.select_step(step) if isinstance(backup, BellmanOperator) else backup
        future_values = step_backup(next_values)
        q_values = from_pairs(get_step_row(step_rewards, step), state_count) + discount * future_values
        values = q_values.max(axis=1) if value is None else value(q_values)
        return values, q_values

    return run_backward_recursion(back_up_step, jnp.zeros(state_count), horizon, (state_count, action_count))


def run_backward_recursion(
    step_function: Callable[[PyTree, Array], tuple[PyTree, PyTree]],
    terminal_carry: PyTree,
    horizon: int,
    shape: tuple[int, ...],
) -> PyTree:
    """Implement `Context.backward`, for a problem of `shape` [S, A]."""
    state_count, action_count = shape
    # With many states, a step that creates a dense model [S, A, S] is faster for one run at a time.
    batch_last_size_limit = state_count**2 * action_count if state_count > SMALL_STATE_COUNT else math.inf
    return scan_backward(step_function, terminal_carry, horizon, batch_last_size_limit)


class ActionDistribution(NamedTuple):
    """A stochastic policy in the kernels' layout.

    Attributes:
        table: [H, A, S]. Probabilities, or the values of a softmax if there is an `inverse_temperature`.
        inverse_temperature: A scalar, or None.
    """

    table: Array
    inverse_temperature: Array | None = None

    def compute_weights(self, entries: Array) -> Array:
        """Return unnormalized probabilities for `entries` [A, ...] of `table`. Invalid probabilities give NaN."""
        if self.inverse_temperature is None:
            is_nonnegative = reduce_leading_axis(fast_minimum, entries) >= 0
            is_normalized = abs(reduce_leading_axis(jnp.add, entries) - 1) <= PROBABILITY_SUM_TOLERANCE
            return jnp.where(is_nonnegative & is_normalized, entries, jnp.nan)
        maximum = reduce_leading_axis(fast_maximum, entries)
        advantages = jnp.where(is_tied(entries, maximum), 0, entries - maximum)
        return fast_math.fast_exp(advantages * self.inverse_temperature)

    def compute_probabilities(self) -> Array:
        """Return the action probabilities [H, A, S]."""

        def compute_all_weights(policy: ActionDistribution) -> Array:
            return policy.compute_weights(policy.table.swapaxes(0, 1)).swapaxes(0, 1)

        weights = materialize(compute_all_weights, self)
        return weights / reduce_leading_axis(jnp.add, weights.swapaxes(0, 1))[:, None]


def compute_policy_values(
    rows: TransitionMatrix, rewards: Array, discount: Array, policy: Array | ActionDistribution
) -> Array:
    """Return the values [H, S] of actions [H, S] or of a distribution, under `rewards` [H, pairs].

    An invalid action or distribution gives NaN.
    """
    return run_kernel(_evaluate_policy, rows, rewards, discount, policy, batch_last=True)


def _evaluate_policy(
    rows: TransitionMatrix, rewards: Array, discount: Array, policy: Array | ActionDistribution
) -> Array:
    backup = rows.make_stateful_backup()

    def back_up_step(next_values: Array, step: Array) -> Array:
        q_values = get_row(rewards, step) + discount * backup.apply_backup(next_values, (), step)
        return _compute_policy_expectation(split_by_action(q_values, rows.states), policy, step)

    terminal_values = jnp.zeros((rows.states, *discount.shape))
    return scan_into_buffer(back_up_step, lambda values: values, terminal_values, len(rewards), reverse=True)


def _compute_policy_expectation(q_values: Array, policy: Array | ActionDistribution, step: Array) -> Array:
    """Return the expectation [S] of `q_values` [A, S] under the policy's actions at `step`."""
    if isinstance(policy, ActionDistribution):
        weights = policy.compute_weights(get_row(policy.table, step))
        return reduce_leading_axis(jnp.add, weights * q_values) / reduce_leading_axis(jnp.add, weights)
    return select_action_values(q_values, get_row(policy, step))


def select_action_values(q_values: Array, actions: Array) -> Array:
    """Return the entries [S] of `q_values` [A, S] at `actions` [S]. An action that is out of range gives NaN."""
    if len(q_values) > MAX_UNROLLED_TERMS:
        state_count = len(actions)
        pairs = fast_minimum(actions, len(q_values) - 1) * state_count + make_flat_indices(
            (state_count,), actions[0]
        )
        return jnp.where(actions < len(q_values), gather(merge_leading_axes(q_values, 2), pairs), jnp.nan)
    values = jnp.full((), jnp.nan)
    for action, action_values in enumerate(q_values):
        values = jnp.where(actions == action, action_values, values)
    return values


def compute_action_gaps(rows: TransitionMatrix, task: Task) -> Float[Any, "H pairs"]:
    """Return the action gaps V* - Q*, with 0 for unavailable pairs.

    A policy's suboptimality gap is an expected sum of these, so it is never negative and can be exactly 0. They
    must resolve differences that an agent's float32 values cannot, so they are computed in float64 unless traced.
    """
    if validation.is_traced(rows, task):
        return _compute_traced_action_gaps(rows, task)
    rewards, future_values, available = compute_exact_q_terms(rows, task)
    q_values = rewards + future_values
    values = fill_masked(q_values, available, -np.inf).max(axis=1, keepdims=True)
    gaps = fill_masked(values - q_values, available, 0)
    gaps[gaps <= _FLOAT64_TOLERANCE * (abs(rewards) + abs(future_values))] = 0
    return gaps.reshape(task.horizon, -1)


def split_rows_by_step(rows: TransitionMatrix, horizon: int) -> tuple[np.ndarray, Any]:
    """Return the float64 weights [H, B, pairs] and the successors, which are None for dense rows.

    Rows that all steps share are broadcast, and not copied.
    """
    slot_count = len(rows.weights)

    def broadcast_over_steps(array: Array | np.ndarray) -> np.ndarray:
        steps_first = array.reshape(slot_count, rows.steps, -1).swapaxes(0, 1)
        return np.broadcast_to(steps_first, (horizon, slot_count, rows.pair_count))

    weights = broadcast_over_steps(np.asarray(rows.weights, float))
    successors = None if rows.successors is None else broadcast_over_steps(rows.successors)
    return weights, successors


def compute_exact_q_terms(rows: TransitionMatrix, task: Task) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Run backward induction in float64.

    Returns:
        The centred rewards [H, A, S] and the discounted future values [H, A, S], whose sum is Q*, and the action
        mask [A, S] or None.
    """
    state_count, action_count = task.shape[-2:]
    weights, successors = split_rows_by_step(rows, task.horizon)
    rewards = np.asarray(task.centred_rewards, float).swapaxes(-1, -2)
    rewards = np.broadcast_to(rewards, (task.horizon, action_count, state_count))
    available = None if task.available is None else np.asarray(task.available).T

    values = np.zeros(state_count)
    future_values = np.empty(rewards.shape)
    for step in reversed(range(task.horizon)):
        if successors is None:
            expectation = values @ weights[step]
        else:
            expectation = (weights[step] * values[successors[step]]).sum(axis=0)
        future_values[step] = float(task.discount) * expectation.reshape(action_count, state_count)
        values = fill_masked(rewards[step] + future_values[step], available, -np.inf).max(axis=0)
    return rewards, future_values, available


def _compute_traced_action_gaps(rows: TransitionMatrix, task: Task) -> Array:
    """`compute_action_gaps` in JAX's float type, with two measures against rounding.

    Each value is an unevaluated sum of two floats, `high + low`. Each Q-value is computed relative to a baseline,
    the maximum expected next value of its state, so that large values cancel before small ones are added.
    """
    rewards = to_pairs(jnp.asarray(task.centred_rewards)).reshape(-1, rows.pair_count)
    discount = task.discount
    state_count = rows.states
    action_count = rows.pair_count // state_count
    available = None if task.available is None else task.available.T

    @jax.checkpoint
    def back_up_step(next_values: tuple[Array, Array], step: Array) -> tuple[tuple[Array, Array], Array]:
        step_rows = rows.select_step(step)

        def gather_values(values: Array) -> Array:
            return values[:, None] if step_rows.successors is None else values[step_rows.successors]

        def compute_expectation(slot_values: Array) -> Array:
            return (step_rows.weights * slot_values).sum(axis=0)

        next_high, next_low = map(gather_values, next_values)
        expected_high = split_by_action(compute_expectation(next_high), state_count)
        baseline = lax.stop_gradient(mask_unavailable(expected_high, available).max(axis=0))

        relative_future = compute_expectation(next_high - jnp.tile(baseline, action_count) + next_low)
        relative_q = split_by_action(get_step_row(rewards, step) + discount * relative_future, state_count)
        relative_q = mask_unavailable(relative_q - (1 - discount) * baseline, available)
        relative_values = reduce_leading_axis(fast_maximum, relative_q)
        return _add_with_error(baseline, relative_values), relative_q

    zeros = jnp.zeros(state_count)
    _, relative_q = lax.scan(back_up_step, (zeros, zeros), jnp.arange(task.horizon), reverse=True)
    gaps = relative_q.max(axis=1, keepdims=True) - relative_q
    return fill_masked(gaps, available, 0).reshape(task.horizon, -1)


def _add_with_error(x: Array, y: Array) -> tuple[Array, Array]:
    """Return the rounded sum and its exact rounding error (Knuth's two-sum)."""
    total = x + y
    rounded_y = total - x
    return total, (x - (total - rounded_y)) + (y - rounded_y)


def solve(mdp: MDP) -> Solution:
    """Return the optimal values and policy. Among equally good actions, the policy takes the lowest index.

    >>> round(float(jp.planning.solve(jp.envs.river_swim()).values[0, 0]), 4)
    3.3973
    """
    _require_planning_memory(mdp)
    gaps = from_pairs(compute_action_gaps(mdp.rows(), mdp.task), mdp.states)
    policy = fill_masked(gaps, mdp.task.available, np.inf).argmin(-1)
    solution = _run_planner(_compute_solution, mdp.rows(), mdp.task)
    return solution._replace(policy=jnp.asarray(policy))


def extended_value_iteration(mdp: MDP, radius: Any) -> Solution:
    """Return the optimal values and policy over all transitions within an L1 `radius` of the MDP's.

    `radius` is a number or an array [S, A].

    >>> round(float(jp.planning.extended_value_iteration(jp.envs.river_swim(), radius=2).values[0, 0]), 3)
    19.005
    """
    radius = validation.to_float_array("radius", radius)
    validation.check_entries("radius", radius, radius >= 0, "must not be negative")
    shape = mdp.rows().shape
    if radius.shape not in ((), shape, shape[-2:]):
        raise ValueError(f"radius must be a number or have shape {shape}, got {radius.shape}")
    _require_planning_memory(mdp)
    ball = L1Ball(mdp.rows(), flatten_pairs(radius, shape))
    return _run_planner(_compute_solution, ball, mdp.task)


def evaluate(mdp: MDP, policy: Int[Any, "H S"] | Float[Any, "H S A"]) -> Float[Array, "steps_and_end S"]:
    """Return the values [H + 1, S] of a policy, given as actions [H, S] or as probabilities [H, S, A].

    >>> mdp = jp.envs.river_swim()
    >>> round(float(jp.planning.evaluate(mdp, np.zeros((20, 6), int))[0, 0]), 4)
    0.1
    """
    kernel_policy = _parse_policy(mdp, policy)
    _require_planning_memory(mdp)
    return _run_planner(_evaluate_on_task, mdp.rows(), mdp.task, kernel_policy)


def _parse_policy(mdp: MDP, policy: Any) -> Array | ActionDistribution:
    """Validate the user's `policy`, and return it in the form that `compute_policy_values` takes."""
    shape = (mdp.horizon, mdp.states, mdp.actions)
    policy = validation.to_float_array("policy", policy)
    if policy.shape not in (shape, shape[:2]):
        raise ValueError(f"policy must have shape {shape[:2]} or {shape}, got {policy.shape}")

    kernel_policy: Array | ActionDistribution
    if policy.shape == shape:
        kernel_policy = ActionDistribution(validation.to_distributions("policy", policy, shape).swapaxes(1, 2))
        is_available = mdp.available | (policy == 0)
    else:
        kernel_policy = validation.to_indices("policy", policy, mdp.actions, "actions")
        xp = validation.get_array_module(kernel_policy, mdp.available)
        is_available = xp.asarray(mdp.available)[np.arange(mdp.states), kernel_policy]
    validation.check_entries("policy", policy, is_available, "must select only available actions")
    return kernel_policy


def _run_planner[T](planner: Callable[..., T], *args: PyTree) -> T:
    """Call the jitted `planner` on the CPU unless `args` are traced. One plan is too small for an accelerator."""
    with devices.use_device(None, lambda: validation.is_traced(args)):
        return call_jitted(planner, *to_arrays(args))


def _require_planning_memory(mdp: MDP) -> None:
    required_bytes = 24 * mdp.horizon * mdp.states * mdp.actions
    memory.require_bytes("Planning", required_bytes, "Lower the horizon", on_device=True)


def _compute_solution(operator: BellmanOperator, task: Task) -> Solution:
    centred_q = backward_induction(
        operator, task.centred_rewards, task.horizon, task.discount, available=task.available
    )
    centred_values = centred_q.max(axis=-1)
    policy = is_tied(centred_q, centred_values[..., None]).argmax(axis=-1)
    q_values = fill_masked(centred_q + _compute_value_offsets(task)[..., None], task.available, -jnp.inf)
    values = _append_terminal_values(centred_values + _compute_value_offsets(task))
    return Solution(values, policy, q_values)


def compute_optimal_values(rows: TransitionMatrix, task: Task) -> Float[Array, " S"]:
    """Return V* at the first step. It is for use inside compiled code."""
    return _compute_solution(rows, task).values[0]


def _evaluate_on_task(rows: TransitionMatrix, task: Task, policy: Array | ActionDistribution) -> Array:
    """Return the values [H + 1, S] of `policy`, in the MDP's reward units."""
    rewards = jnp.broadcast_to(to_pairs(task.centred_rewards), (task.horizon, rows.pair_count))
    centred_values = compute_policy_values(rows, rewards, task.discount, policy)
    return _append_terminal_values(centred_values + _compute_value_offsets(task))


def _compute_value_offsets(task: Task) -> Array:
    """Return the amount [H, 1] by which centring the rewards lowers each step's values."""
    return task.offset * jnp.cumsum(task.discount ** jnp.arange(task.horizon))[::-1, None]


def _append_terminal_values(values: Array) -> Array:
    """Extend `values` [H, S] to [H + 1, S] with zeros."""
    return jnp.pad(values, ((0, 1), (0, 0)))
