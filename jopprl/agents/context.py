"""What an agent observes before an episode, and the planning routines that use it."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import Bool, Float, PyTree

from jopprl import planning
from jopprl.compiler.recursions import find_recursion, record_recursion
from jopprl.compiler.reductions import reduce_leading_axis
from jopprl.estimates.rewards import RewardStatistics
from jopprl.priors import RewardPrior
from jopprl.utils.pytrees import Record, replace_fields


class Context(Record):
    """What an agent observes before an episode.

    Attributes:
        rewards: [S, A], or [H, S, A] if they change with the step, minus a constant that changes no policy. For
            unknown rewards this is the sample mean, and an optimistic value for an unvisited pair.
        horizon: The number of steps in an episode, H.
        discount: In (0, 1].
        episode: The number of earlier episodes.
        start: The start state.
        factor: The raw variation factor.
        exploration: The exploration level, from 0 to 1. It is 1 unless `Agent.exploration` lowers it.
        key: A PRNG key. It differs in `init` and in each episode's `act` and `update`.
    """

    rewards: Array
    horizon: int
    discount: Array
    episode: Array
    start: Array
    factor: Array
    exploration: Array
    key: Array
    _offset: ArrayLike = 0.0
    _available: Array | None = None
    # These two are None for known rewards. `rewards - _estimated_rewards` is the shaping that a wrapper added.
    _reward_statistics: RewardStatistics | None = None
    _estimated_rewards: Array | None = None

    @property
    def states(self) -> int:
        """The number of states, S."""
        return self.rewards.shape[-2]

    @property
    def actions(self) -> int:
        """The number of actions, A."""
        return self.rewards.shape[-1]

    @property
    def available(self) -> Bool[Array, "S A"]:
        """The mask of each state's available actions. `plan`, the backups and the loop all exclude the others."""
        return jnp.ones(self.rewards.shape[-2:], bool) if self._available is None else self._available

    @property
    def rewards_are_known(self) -> bool:
        """Whether `rewards` are the true ones. It is static, so code may branch on it."""
        return self._reward_statistics is None

    @property
    def reward_statistics(self) -> RewardStatistics:
        """The statistics of the rewards observed in earlier episodes."""
        if self._reward_statistics is None:
            return RewardStatistics._from_known_rewards(self.rewards, self._offset)
        return self._reward_statistics

    @property
    def reward_span(self) -> Array:
        """The maximum reward minus the minimum, or the same for their bounds: the unit for a bonus."""
        return jnp.ptp(self.rewards) if self._reward_statistics is None else self._reward_statistics.span

    @property
    def steps(self) -> Array:
        """The number of steps before this episode, but at least 1: the t in a confidence bound."""
        return jnp.maximum(1.0, self.episode * float(self.horizon))

    @property
    def steps_after(self) -> Float[Array, " H"]:
        """The discounted number of steps that follow each step."""
        weights = self.discount ** jnp.arange(self.horizon)
        return (jnp.cumsum(weights) - weights)[::-1]

    def optimistic_rewards(self, margin: ArrayLike) -> Float[Array, "*H S A"]:
        """Return each sample mean plus `margin`, capped at the upper bound. Known rewards are unchanged."""
        if self._reward_statistics is None:
            return self.rewards
        return self._add_shaping(self._reward_statistics.optimistic(margin, self.exploration))

    def doubted_rewards(self, scale: ArrayLike = 0.0) -> Float[Array, "*H S A"]:
        """Return `optimistic_rewards` with a margin of `1 - scale` times the confidence width `doubt`.

        It is for an agent whose bonus, at this `scale`, is too small to cover the reward noise.
        """
        weight = jnp.maximum(1 - scale, 0) * self.exploration
        return self.optimistic_rewards(weight * self.reward_statistics.doubt)

    def sampled_rewards(
        self, key: Array, prior: RewardPrior | None = None, spread: float | Array = 1.0
    ) -> Float[Array, "*H S A"]:
        """Return one sample from each mean reward's posterior. Known rewards are unchanged.

        `spread` interpolates between the posterior mean, at 0, and the sample, at 1.
        """
        if self._reward_statistics is None:
            return self.rewards
        return self._add_shaping(self._reward_statistics.posterior(prior).sample(key, spread))

    def plan(
        self,
        backup: Callable[[Array], Array],
        bonus: ArrayLike = 0.0,
        *,
        rewards: Array | None = None,
        value: Callable[[Array], Array] | None = None,
    ) -> Float[Array, "H S A"]:
        """Return the Q-values from backward induction with `backup`.

        Args:
            backup: A function from next values [S] to future values [S, A].
            bonus: [S, A] or [H, S, A], added to the rewards.
            rewards: The rewards to plan on. By default, the context's.
            value: A function from a step's Q [S, A] to its V [S], such as a soft maximum. By default, the maximum.
        """
        rewards = (self.rewards if rewards is None else rewards) + bonus
        available = self._available
        q = planning.backward_induction(
            backup, rewards, self.horizon, self.discount, value=value, available=available
        )
        if available is None:
            return q
        # An unavailable action gets its state's minimum, so that it changes neither the range nor the maximum.
        minimum = reduce_leading_axis(jnp.minimum, jnp.moveaxis(jnp.where(available, q, jnp.inf), -1, 0))
        # The loop masks the unavailable actions again, so the recursion still gives the same policy.
        return record_recursion(jnp.where(available, q, minimum[..., None]), find_recursion(q))

    def backward(self, step: Callable[[PyTree, Array], tuple[PyTree, PyTree]], last: PyTree = None) -> PyTree:
        """Run any recursion from the last step to the first, compiled as `plan` is.

        Args:
            step: A function from the next step's values and this step's index, to this step's values and output.
            last: The values after the last step: any pytree of arrays. By default, zeros [S].

        Returns:
            The outputs, stacked on a leading axis of length H.
        """
        last = jnp.zeros(self.states) if last is None else last
        return planning.run_backward_recursion(step, last, self.horizon, (self.states, self.actions))

    def at(self, step: ArrayLike) -> Self:
        """Return the context with one step's rewards [S, A], whether or not they change with the step."""
        changes: dict[str, Array | RewardStatistics] = {}
        for name in "rewards", "_estimated_rewards":
            table = getattr(self, name)
            if table is not None and table.ndim == 3:
                changes[name] = table[step]
        if self._reward_statistics is not None:
            changes["_reward_statistics"] = self._reward_statistics.at(step)
        return replace_fields(self, **changes)

    def replace(self, **changes: Any) -> Self:
        """Return a copy with some attributes changed, such as `rewards` or `reward_statistics`."""
        statistics = changes.pop("reward_statistics", self._reward_statistics)
        changed = dataclasses.replace(self, **changes)
        if self.rewards_are_known:
            return changed
        has_new_statistics = statistics is not self._reward_statistics
        is_estimate_stale = has_new_statistics or ("exploration" in changes and "rewards" not in changes)
        return attach_reward_statistics(changed, statistics) if is_estimate_stale else changed

    def _add_shaping(self, rewards: Array) -> Array:
        """Return `rewards` plus whatever a wrapper has added to the context's estimate."""
        if self._estimated_rewards is None or self._estimated_rewards is self.rewards:
            return rewards
        return rewards + (self.rewards - self._estimated_rewards)


def attach_reward_statistics[T: Context](context: T, statistics: RewardStatistics | None) -> T:
    """Return the context with `rewards` estimated from `statistics`. None means that they are known."""
    if statistics is None:
        return context
    estimate = statistics.optimistic(0.0, context.exploration)
    return replace_fields(
        context, rewards=context._add_shaping(estimate), _reward_statistics=statistics, _estimated_rewards=estimate
    )


def get_action_mask(context: Context) -> Array | None:
    """Return the available actions [S, A], or None if the MDP has no mask."""
    return context._available
