"""DeepSea (Osband et al. 2019), in its basic form and in bsuite's form."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jopprl.mdp.model import MDP, require_build_memory
from jopprl.utils import validation
from jopprl.utils.pytrees import Range

_TOTAL_MOVE_COST = 0.01  # of an episode in which every move is to the right


def deep_sea(size: int = 10, slip: float = 0.0) -> MDP:
    """DeepSea (Osband et al. 2019): each step descends one row, and only `size` moves to the right earn a reward.

    Moving right (action 1) costs 0.01 / size, and moves left instead with probability `slip`. In the bottom right
    cell it also has reward 1. The horizon is `size`. Agents break ties at random, so the actions are not shuffled.

    >>> round(float(jp.planning.solve(jp.envs.deep_sea(5)).values[0, 0]), 4)
    0.99
    """
    return _build_deep_sea(_check_size(size), Range(0, 1).check_value("slip", slip), slips_left=True)


def bsuite_deep_sea(size: int = 10, stochastic: bool = False, seed: int = 0) -> MDP:
    """bsuite's DeepSea: the rewards are unknown, and the action that moves right differs between cells.

    Args:
        size: The number of rows, and the horizon.
        stochastic: Whether a move right fails with probability 1 / size, and stays in its column. The rewards of
            both bottom corners then have Gaussian noise with a standard deviation of 1.
        seed: The seed of the action mapping, as bsuite's `mapping_seed`.

    >>> jp.envs.bsuite_deep_sea(10, stochastic=True)
    MDP(states=55, actions=2, horizon=10, discount=1, branching=2, unknown rewards)
    """
    size = _check_size(size)
    stochastic = validation.check_boolean("stochastic", stochastic)
    generator = np.random.RandomState(validation.check_integer("seed", seed, minimum=0, maximum=2**32 - 1))
    right_actions = generator.binomial(1, 0.5, (size, size))[np.tril_indices(size)]
    mdp = _build_deep_sea(size, stochastic / size, slips_left=False, right_actions=right_actions)
    noise = np.zeros((mdp.states, 2))
    noise[[-size, -1]] = 1
    return mdp.with_unknown_rewards(noise if stochastic else 0.0)


def left_the_diagonal(sea: MDP) -> Callable[[Any], Array]:
    """Return a metric for `simulate`: whether an episode moved left on the diagonal, bsuite's "bad episode"."""
    row_lengths = np.arange(1, sea.horizon + 1)
    if sea.rewards.shape != (row_lengths.sum(), 2):
        raise ValueError(f"sea must come from jp.envs.bsuite_deep_sea or deep_sea, got {sea}")
    diagonal_states = np.cumsum(row_lengths) - 1
    is_bad = np.zeros((sea.states, 2), bool)
    # Only a move left has zero reward.
    is_bad[diagonal_states] = abs(sea.rewards[diagonal_states]) < _TOTAL_MOVE_COST / sea.horizon / 2
    return lambda played: jnp.asarray(is_bad)[played.episode.states[:-1], played.episode.actions].any()


def deep_sea_solved_at(bad: ArrayLike, stochastic: bool = False) -> np.ndarray:
    """Return the episode, counted from 1, at which each run is solved by bsuite's criterion. NaN if it never is.

    A run is solved once under 90% of its episodes so far are `bad` [..., episodes]. If `stochastic` is true, the
    threshold is 80%, and applies from episode 100.

    >>> sea = jp.envs.bsuite_deep_sea(6)
    >>> metrics = {"bad": jp.envs.left_the_diagonal(sea)}
    >>> run = jp.simulate(0, jp.UCRL2(0.01), sea, jp.variation.Constant(), episodes=200, seeds=2, metrics=metrics)
    >>> (jp.envs.deep_sea_solved_at(run.metrics["bad"]) < 200).tolist()
    [True, True]
    """
    stochastic = validation.check_boolean("stochastic", stochastic)
    threshold_tenths = 8 if stochastic else 9  # an integer, so that the comparison is exact
    first_episode = 100 if stochastic else 1
    bad_counts = np.cumsum(np.atleast_1d(validation.to_float_array("bad", bad)), axis=-1)
    episodes = np.arange(1, bad_counts.shape[-1] + 1)
    is_solved = (10 * bad_counts < threshold_tenths * episodes) & (episodes >= first_episode)
    return np.where(is_solved.any(axis=-1), is_solved.argmax(axis=-1) + 1, np.nan)


def _check_size(size: int) -> int:
    size = validation.check_integer("size", size)
    require_build_memory(size * (size + 1) // 2, 2, 2)
    return size


def _build_deep_sea(size: int, slip: float | Array, slips_left: bool, right_actions: ArrayLike = 1) -> MDP:
    """Build a DeepSea whose states are the reachable cells: the lower triangle, row by row.

    Args:
        size: The number of rows.
        slip: The probability that a move right fails.
        slips_left: Whether a failed move goes left. Otherwise it stays in its column.
        right_actions: The action that moves right, as a scalar or [states].
    """
    rows, columns = np.tril_indices(size)
    states = np.arange(len(rows))
    has_next_row = rows < size - 1
    below = np.where(has_next_row, states + rows + 1, states)
    below_left = below - ((columns > 0) & has_next_row)
    below_right = below + has_next_row

    right_successors = np.stack([below_right, below_left if slips_left else below], axis=-1)  # success, failure
    is_right = np.broadcast_to(right_actions, states.shape)[:, None] == np.arange(2)  # [states, actions]
    successors = np.where(is_right[..., None], right_successors[:, None], below_left[:, None, None])
    is_goal = states == states[-1]
    rewards = np.where(is_right, is_goal[:, None] - _TOTAL_MOVE_COST / size, 0)
    xp = validation.get_array_module(slip)
    probabilities = xp.broadcast_to(xp.stack([1 - slip, slip]), successors.shape)
    return MDP.from_successors(successors, probabilities, rewards, size)
