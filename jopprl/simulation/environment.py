"""The true MDP, prepared for sampling episodes and for computing each policy's exact suboptimality gap."""

from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import DTypeLike

from jopprl import planning
from jopprl.agents.policies import Greedy, Policy, Softmax, Stochastic, to_action_distribution
from jopprl.compiler import lowering
from jopprl.compiler.batching import materialize, move_batch_axis_last, run_kernel
from jopprl.compiler.recursions import Recursion, find_recursion
from jopprl.estimates.episodes import Episode, compute_pair_indices
from jopprl.kernels import prng
from jopprl.kernels.padding import pad_to_vector_width
from jopprl.mdp.layout import SMALL_STATE_COUNT, flatten_pairs
from jopprl.mdp.task import Task
from jopprl.mdp.transition_matrix import TransitionMatrix
from jopprl.planning import ActionDistribution
from jopprl.simulation import rollout_kernels
from jopprl.simulation.actions import sample_actions
from jopprl.simulation.single_pass import plan_and_evaluate
from jopprl.simulation.streams import RolloutStream
from jopprl.utils.pytrees import Record, replace_fields

# On a CPU, up to this many pairs, sampling an action for every state is faster than sampling along the trajectory.
_MAX_PRESAMPLED_PAIRS = 32


class Environment(Record):
    """The true MDP of a run. Agents never see it.

    The gap of a policy is its expected discounted sum of `action_gaps`, so it is never negative.

    Attributes:
        rows: The transition probabilities.
        task: The rewards, horizon, discount and action mask.
        action_gaps: V* - Q* [H, pairs].
        discounts: The discount of each step [H].
        transition_cdf: The cumulative probabilities of `rows`, flat [B * pairs].
        start_distribution: The start state if it is fixed, and otherwise its cumulative probabilities [S].
        pair_major_rows: On a CPU, large dense `rows` transposed to [pairs, S]. Otherwise None.
    """

    rows: TransitionMatrix
    task: Task
    action_gaps: Array
    discounts: Array
    transition_cdf: Array
    start_distribution: Array
    pair_major_rows: Array | None
    count_type: ClassVar[DTypeLike] = jnp.int32

    @classmethod
    def from_arrays(
        cls, rows: TransitionMatrix, task: Task, action_gaps: Array, initial: Array, fixed_start: bool
    ) -> Self:
        """Precompute the tables, given the start distribution `initial` [S]."""
        start_distribution = jnp.argmax(initial).astype(jnp.int32) if fixed_start else _compute_cdf(initial)
        discounts = task.discount ** jnp.arange(task.horizon)
        is_large_and_dense = rows.successors is None and rows.states > SMALL_STATE_COUNT
        use_pair_major = is_large_and_dense and lowering.get_config().is_cpu
        pair_major_rows = pad_to_vector_width(rows.weights.T) if use_pair_major else None
        return cls(
            rows,
            task,
            action_gaps,
            discounts,
            _compute_cdf(rows.weights).ravel(),
            start_distribution,
            pair_major_rows,
        )

    def sample_start(self, key: Array) -> Array:
        """Return the start state."""
        if self.start_distribution.ndim == 0:
            return self.start_distribution
        uniform = prng.to_uniform(prng.draw_bits(prng.get_hash_seed(key), jnp.int32(0), RolloutStream.START))
        return rollout_kernels.search_cdf(self.start_distribution, self.rows.states, jnp.int32(0), uniform)

    def roll_out(self, policy: Policy, start: Array, key: Array, batch_last: bool) -> tuple[Array, Episode]:
        """Return the gap of `policy` at `start`, and one sampled episode.

        `batch_last` is the batch layout that `policy` was planned in, which saves transposing it.
        """
        is_deterministic = len(self.rows.weights) == 1 and self.rows.successors is not None
        recursion = find_recursion(policy.values) if isinstance(policy, Greedy) else None
        if recursion is not None:
            gap, episode = self._plan_and_sample(recursion, start, key, is_deterministic)
        elif isinstance(policy, Greedy) and is_deterministic:
            is_presampled = lowering.get_config().is_unrolled
            table = sample_actions(policy, key) if is_presampled else policy.values.swapaxes(1, 2)
            gap, episode = self._follow_greedy_path(table, start, prng.get_hash_seed(key), batch_last)
        else:
            gap, episode = self._evaluate_and_sample(policy, start, key, batch_last)
        return gap, replace_fields(episode, rewards=self._sample_rewards(episode, key))

    def _plan_and_sample(
        self, recursion: Recursion, start: Array, key: Array, is_deterministic: bool
    ) -> tuple[Array, Episode]:
        """Run the agent's recursion in a single pass with the tie-breaking and the evaluation."""
        seed = prng.get_hash_seed(key)
        arguments = recursion, self.rows, self.action_gaps, self.task.discount, seed
        actions, gaps = run_kernel(
            plan_and_evaluate, *arguments, batch_last=recursion.is_batch_last, evaluate=not is_deterministic
        )
        if is_deterministic:
            return self._follow_greedy_path(actions, start, seed)
        return gaps[start], self._sample_trajectory(actions, start, seed)

    def _sample_trajectory(self, policy: Array | ActionDistribution, start: Array, seed: Array) -> Episode:
        arguments = policy, self.rows, self.transition_cdf, start, seed
        return run_kernel(rollout_kernels.sample_trajectory, *arguments, batch_last=True)

    def _follow_greedy_path(
        self, policy: Array, start: Array, seed: Array, batch_last: bool = True
    ) -> tuple[Array, Episode]:
        """With one successor per pair, the trajectory gives the gap, and ties matter only along it."""
        arguments = policy, self.rows, self.action_gaps, self.discounts, start, seed
        if batch_last:
            return run_kernel(rollout_kernels.follow_greedy_path, *arguments, batch_last=True)
        return materialize(rollout_kernels.follow_greedy_path, *arguments)

    def _evaluate_and_sample(
        self, policy: Policy, start: Array, key: Array, batch_last: bool
    ) -> tuple[Array, Episode]:
        seed = prng.get_hash_seed(key)
        evaluated, sampled = self._prepare_policy(policy, key, batch_last)
        if self.pair_major_rows is None or isinstance(evaluated, ActionDistribution):
            gap = planning.compute_policy_values(self.rows, self.action_gaps, self.task.discount, evaluated)[
                0, start
            ]
        else:
            arguments = evaluated, self.pair_major_rows, self.action_gaps, self.discounts, start
            gap = run_kernel(rollout_kernels.compute_gap_forward, *arguments, batch_last=False)
        return gap, self._sample_trajectory(sampled, start, seed)

    def _prepare_policy(
        self, policy: Policy, key: Array, batch_last: bool
    ) -> tuple[Array | ActionDistribution, Array | ActionDistribution]:
        """Return the forms of `policy` to evaluate and to sample from: actions [H, S], or a distribution."""
        if isinstance(policy, Greedy):
            actions = sample_actions(policy, key, batch_last)
            batch_last_actions = actions if batch_last else move_batch_axis_last(actions)
            is_evaluated_sequentially = self.pair_major_rows is not None
            return actions if is_evaluated_sequentially else batch_last_actions, batch_last_actions
        if self.rows.pair_count > _MAX_PRESAMPLED_PAIRS and not lowering.get_config().is_unrolled:
            distribution = to_action_distribution(policy)
            return distribution, distribution
        if isinstance(policy, Softmax):
            distribution = to_action_distribution(policy)
            probabilities = run_kernel(ActionDistribution.compute_probabilities, distribution, batch_last=True)
            policy = Stochastic(probabilities.swapaxes(1, 2))
        return to_action_distribution(policy), sample_actions(policy, key, batch_last)

    def _sample_rewards(self, episode: Episode, key: Array) -> Array:
        """Return the reward [H] of each step, minus the offset that the agent's context has."""
        shape = self.task.shape
        if self.task.reward_model is None:
            return flatten_pairs(self.task.centred_rewards, shape)[compute_pair_indices(episode, shape)]
        flat_model = jax.tree.map(
            lambda leaf: flatten_pairs(leaf, leaf.shape) if leaf.ndim else leaf, self.task.reward_model
        )
        seed = prng.get_hash_seed(key)
        return run_kernel(rollout_kernels.sample_rewards, flat_model, episode, seed, batch_last=True, shape=shape)


def _compute_cdf(weights: Array) -> Array:
    """Return cumulative probabilities along the leading axis, such that no draw selects a weight of 0.

    Entries from the last positive weight on are 2, which no uniform draw reaches, whatever the rounding.
    """
    totals = lax.cummax(jnp.where(weights > 0, jnp.cumsum(weights, axis=0), 0), axis=0)
    return jnp.where(totals == totals[-1], 2, totals)
