"""The bonus of `Counts.information` and OppDirected: what a visit could reveal about the optimal policy.

Its terms are heuristics of this library, which docs/directed.md explains. This is kernel code: arrays may have a
trailing batch axis, as `jopprl.compiler.batching` describes.
"""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jopprl.compiler.batching import materialize
from jopprl.compiler.reductions import fast_maximum, reduce_leading_axis
from jopprl.compiler.scans import scan_steps
from jopprl.compiler.slicing import get_row, merge_leading_axes
from jopprl.kernels.fast_math import safe_sqrt
from jopprl.mdp.layout import split_by_action
from jopprl.mdp.transition_matrix import TransitionMatrix
from jopprl.operators.posterior_mean import PosteriorMean

# An action gap of this many standard errors reduces a pair's value uncertainty to a quarter.
_STANDARD_ERROR_COUNT = 3
# The transition bonus is multiplied by this over S: among more states, a new successor is less often the best one.
_REFERENCE_STATE_COUNT = 10
# The pseudo-count of episodes in the visit rate, and of visited pairs in the discovery rate.
_PSEUDO_COUNT = 20
# The unvisited-state bonus halves when this many visited states have a value bound above max(V).
_UNVISITED_DECAY_COUNT = 5
# The weights of two terms, relative to the value uncertainty.
_UNVISITED_STATE_WEIGHT = 0.3
_REWARD_BONUS_WEIGHT = 1.5
_MAX_UNROLLED_STEPS = 64

_sum_leading_axis = functools.partial(reduce_leading_axis, jnp.add)


class RewardEstimate(NamedTuple):
    """Each pair's `mean` reward, its `standard_error`, and the `upside` by which it could plausibly be higher."""

    mean: Array
    standard_error: Array
    upside: Array


class _Lookahead(NamedTuple):
    """Each state's value [S] over the next steps, and an optimistic bound in which the agent stays there."""

    values: Array
    value_bounds: Array


def compute_bonus(
    model: PosteriorMean, rewards: RewardEstimate, discount: Array, episode_count: Array, *, steps: int
) -> Array:
    """Return the bonus [pairs] in reward units, from the values with `steps` remaining after the visit."""
    rows = model.rows
    expectation = model.make_backup_function()

    def back_up_values(values: Array, _: Array) -> tuple[Array, None]:
        return _maximize_over_actions(rows, rewards.mean + discount * expectation(values)), None

    values, _ = scan_steps(back_up_values, _make_zero_lookahead(model, rewards, discount).values, steps)
    discounted_steps = lax.fori_loop(
        0, steps, lambda _, total: 1 + discount * total, 0 * discount, unroll=steps <= _MAX_UNROLLED_STEPS
    )
    value_bounds = discounted_steps * _maximize_over_actions(rows, rewards.mean + rewards.upside)
    # `steps` is about a quarter of an episode, so a bound's excess over max(V) counts for the other three quarters.
    lookahead = _Lookahead(values, 3 * value_bounds - 2 * reduce_leading_axis(fast_maximum, values))
    return _compute_step_bonus(
        model, rewards, discount, episode_count, lookahead, rows.compute_totals(), _compute_discovery_rate(rows)
    )


def compute_bonus_by_step(
    model: PosteriorMean, rewards: RewardEstimate, discount: Array, episode_count: Array
) -> Array:
    """Return the bonus [H, pairs] for rewards [H, pairs]. Each step looks ahead to the end of the episode."""
    rows = model.rows
    horizon = len(rewards.mean)
    visits = rows.compute_totals()
    discovery_rate = _compute_discovery_rate(rows)

    def back_up_step(lookahead: _Lookahead, step: Array) -> tuple[_Lookahead, Array]:
        step_model = model.select_step(step)
        step_rewards = RewardEstimate(*(get_row(table, step) for table in rewards))
        next_visits = rows.slice_step(visits, jnp.minimum(step + 1, horizon - 1))
        bonus = _compute_step_bonus(
            step_model, step_rewards, discount, episode_count, lookahead, next_visits, discovery_rate
        )
        future_values = step_model.make_backup_function()(lookahead.values)
        return _back_up_lookahead(rows, step_rewards, discount, future_values, lookahead), bonus

    first_rewards = RewardEstimate(*(table[0] for table in rewards))
    _, bonuses = scan_steps(
        back_up_step, _make_zero_lookahead(model, first_rewards, discount), horizon, reverse=True
    )
    return bonuses


def _compute_step_bonus(
    model: PosteriorMean,
    rewards: RewardEstimate,
    discount: Array,
    episode_count: Array,
    lookahead: _Lookahead,
    next_visits: Array,
    discovery_rate: Array,
) -> Array:
    """Return one step's bonus [pairs]. `next_visits` [pairs] are the visit counts of the following step."""
    rows = model.rows
    values = lookahead.values
    visits = rows.compute_totals()
    future_values = model.make_backup_function()(values)
    q = rewards.mean + discount * future_values
    action_gaps = _broadcast_over_actions(rows, _maximize_over_actions(rows, q)) - q

    def compute_improvement(successor_values: Array) -> Array:
        """Return by how much each pair would exceed its state's best action, if it led to the best successor."""
        best_value = reduce_leading_axis(fast_maximum, successor_values)
        return fast_maximum(discount * (best_value - future_values) - action_gaps, 0)

    # The uncertainty in Q, to the extent that it could change the greedy action.
    transition_variance = model.compute_variance(values, future_values) / (visits + model.mass + 1)
    q_error = safe_sqrt(transition_variance + rewards.standard_error**2)
    q_margin = _STANDARD_ERROR_COUNT * q_error
    value_uncertainty = q_error * (q_margin / jnp.where(q_margin > 0, q_margin + action_gaps, 1)) ** 2

    # The gain from an unobserved transition to the best state.
    novelty_probability = 2 * model.mass / (2 * model.mass + visits)
    transition_bonus = novelty_probability * compute_improvement(values) * (_REFERENCE_STATE_COUNT / rows.states)

    # The gain from a transition to an unvisited state, valued at its bound. Each visited state whose bound exceeds
    # max(V) is evidence that such bounds are not attained.
    is_unvisited = _maximize_over_actions(rows, next_visits) < 1
    min_value = reduce_leading_axis(jnp.minimum, values)
    max_value = reduce_leading_axis(fast_maximum, values)
    has_loose_bound = ~is_unvisited & (lookahead.value_bounds > max_value + 1e-3 * (max_value - min_value))
    loose_bound_count = _sum_leading_axis(jnp.where(has_loose_bound, 1.0, 0.0))
    unvisited_state_bonus = (
        jnp.sqrt(novelty_probability)
        * compute_improvement(jnp.where(is_unvisited, lookahead.value_bounds, min_value))
        / (1 + loose_bound_count / _UNVISITED_DECAY_COUNT)
    )

    # The gain from a higher reward than the estimate.
    reward_bonus = discovery_rate * fast_maximum(rewards.upside - action_gaps, 0)

    # The first two terms improve one state's action, so they grow with that state's visits per episode. The other
    # two can benefit a policy from any state.
    state_visits = _sum_leading_axis(split_by_action(visits, rows.states))
    visit_rate = (state_visits + _PSEUDO_COUNT) / (episode_count + _PSEUDO_COUNT)
    visit_decay = 1 / jnp.sqrt(visits + 1)
    state_weight = _broadcast_over_actions(rows, jnp.sqrt(visit_rate))
    local_bonus = state_weight * (value_uncertainty * jnp.sqrt(visit_decay) + transition_bonus * visit_decay)
    global_bonus = (
        _UNVISITED_STATE_WEIGHT * unvisited_state_bonus + _REWARD_BONUS_WEIGHT * reward_bonus * visit_decay
    )
    return local_bonus + global_bonus * visit_decay


def _compute_discovery_rate(rows: TransitionMatrix) -> Array:
    """Return a weight that falls as more pairs are visited: the next is less likely to have the highest reward."""
    is_visited = split_by_action(jnp.minimum(rows.compute_totals(), 1), rows.states)
    visited_pair_count = _sum_leading_axis(_sum_leading_axis(is_visited))
    return jnp.sqrt(_PSEUDO_COUNT / (_PSEUDO_COUNT + visited_pair_count))


def _maximize_over_actions(rows: TransitionMatrix, table: Array) -> Array:
    """Reduce [pairs] to [S]."""
    return reduce_leading_axis(fast_maximum, split_by_action(table, rows.states))


def _broadcast_over_actions(rows: TransitionMatrix, state_table: Array) -> Array:
    """Expand [S] to [pairs]."""
    action_count = rows.pair_count // rows.states
    tiled = materialize(lambda table: jnp.broadcast_to(table, (action_count, *table.shape)), state_table)
    return merge_leading_axes(tiled, 2)


def _make_zero_lookahead(model: PosteriorMean, rewards: RewardEstimate, discount: Array) -> _Lookahead:
    reward_batch_shapes = [table.shape[1:] for table in rewards]
    batch_shape = jnp.broadcast_shapes(model.rows.weights.shape[2:], discount.shape, *reward_batch_shapes)
    zeros = jnp.zeros((model.rows.states, *batch_shape))
    return _Lookahead(zeros, zeros)


def _back_up_lookahead(
    rows: TransitionMatrix, rewards: RewardEstimate, discount: Array, future_values: Array, lookahead: _Lookahead
) -> _Lookahead:
    optimistic_rewards = _maximize_over_actions(rows, rewards.mean + rewards.upside)
    return _Lookahead(
        values=_maximize_over_actions(rows, rewards.mean + discount * future_values),
        value_bounds=optimistic_rewards + discount * lookahead.value_bounds,
    )
