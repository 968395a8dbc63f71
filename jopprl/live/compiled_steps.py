"""The pure functions that a live agent compiles: initializing its state, planning an episode, and updating."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.stages import Wrapped
from jax.tree_util import PyTreeDef
from jaxtyping import PyTree

from jopprl.agents.base import Agent
from jopprl.agents.context import Context
from jopprl.compiler import lowering
from jopprl.compiler.jit import remove_weak_types, use_fingerprint
from jopprl.estimates.episodes import Episode, compute_pair_indices
from jopprl.estimates.rewards import RewardStatistics, mark_known_zero
from jopprl.kernels import prng
from jopprl.mdp.layout import flatten_pairs
from jopprl.mdp.task import Task
from jopprl.mdp.transition_matrix import TransitionMatrix
from jopprl.operators import posterior_sampling
from jopprl.simulation import agent_step, diagnostics
from jopprl.simulation.actions import sample_actions
from jopprl.simulation.streams import Stream, make_episode_key
from jopprl.utils.pytrees import replace_fields
from jopprl.variation.thresholds import FactorStatistic

_INT_HEADER_LENGTH = 4
_FLOAT_HEADER_LENGTH = 3


class LearnedState(NamedTuple):
    """What changes with every episode: the agent's memory, and the statistics of unknown rewards."""

    memory: PyTree
    reward_statistics: RewardStatistics | None


class TraceSettings(NamedTuple):
    """The static values that a live agent's programs are traced under."""

    lowering_config: lowering.LoweringConfig
    fingerprint: str
    truncation: posterior_sampling.Truncation | None

    def jit_function(self, function: Callable) -> Wrapped:
        """Return `function` under `jit`, to be traced under these settings."""
        function = posterior_sampling.assume_truncation(self.truncation)(function)
        return jax.jit(lowering.use_config(self.lowering_config)(use_fingerprint(self.fingerprint)(function)))


class StepInputs(NamedTuple):
    """The inputs that seldom change between episodes.

    Attributes:
        agent: The agent, with its defaults filled in.
        task: The task, with the extra state if there is one.
        absorbing: Booleans [S], true for the states whose reward is 0.
        successors: The next state in each slot, [slots, pairs], or None if the counts are dense.
        key_data: The data of the run's key.
    """

    agent: Agent
    task: Task
    absorbing: Array | np.ndarray
    successors: Array | None
    key_data: Array

    @property
    def rows(self) -> TransitionMatrix:
        """A matrix of zeros with the sparsity pattern of the counts."""
        state_count, action_count = self.task.shape[-2:]
        slot_count = state_count if self.successors is None else len(self.successors)
        return TransitionMatrix(jnp.zeros((slot_count, state_count * action_count)), self.successors, state_count)

    @property
    def key(self) -> Array:
        return prng.to_key(self.key_data)

    def make_context(
        self, statistics: RewardStatistics | None, number: Array, start: Array, factor: Array
    ) -> Context:
        """Return the context of an episode, with reward 0 in the absorbing states. A NaN `factor` becomes 0."""
        absorbing = jnp.asarray(self.absorbing)[:, None]
        factor = jnp.nan_to_num(factor)
        if statistics is None:
            # The offset is not recomputed, since a memory may hold values that are relative to it.
            rewards = jnp.where(absorbing, -self.task.offset, self.task.centred_rewards)
            task = replace_fields(self.task, centred_rewards=rewards)
            return agent_step.make_context(task, number, start, factor)
        masked_statistics = mark_known_zero(statistics, absorbing)
        context = agent_step.make_context(self.task, number, start, factor, reward_statistics=masked_statistics)
        # The offset is subtracted afterwards, since a reward of 0 may lie outside the bounds.
        return context.replace(rewards=context.rewards - absorbing * statistics.offset)


class EpisodeRecord(NamedTuple):
    """A reported episode on the host, padded to the horizon.

    Attributes:
        number: The episode's number, from which the agent's random keys are derived.
        planned_start: The start state that it was planned for.
        step_count: The number of steps taken.
        counted_step_count: The number of steps that add to the counts. It includes padding in an absorbing state.
        factor: Its factor. If that is NaN, the agent sees 0, and the statistics of the factors do not change.
        planned_factor: The factor that it was planned for, or NaN.
        exploration: Its exploration level, or NaN to compute that from `factor`.
        states: [H + 1].
        actions: [H].
        rewards: [H], minus the reward model's offset. They are ignored if the rewards are known.
    """

    number: int
    planned_start: int
    step_count: int
    counted_step_count: int
    factor: float
    planned_factor: float
    exploration: float
    states: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray


def pack_plan_args(number: int, start: int, factor: float) -> tuple[np.ndarray, np.float64]:
    """Return the last two arguments of `plan_episode`."""
    return np.array([number, start], np.int32), np.float64(factor)


def pack_update_args(record: EpisodeRecord, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the last two arguments of `update_state`. There are only two, since each transfer takes time.

    Args:
        record: The episode.
        slots: The slot [H] in the counts of each transition.
    """
    int_header = (record.number, record.planned_start, record.step_count, record.counted_step_count)
    float_header = (record.factor, record.planned_factor, record.exploration)
    int_args = np.concatenate([int_header, record.states, record.actions, slots], dtype=np.int32)
    return int_args, np.concatenate([float_header, record.rewards])


def make_dummy_update_args(horizon: int) -> tuple[np.ndarray, np.ndarray]:
    """Return zeros with the shapes and dtypes of `pack_update_args`, for tracing."""
    return np.zeros(_INT_HEADER_LENGTH + 3 * horizon + 1, np.int32), np.zeros(_FLOAT_HEADER_LENGTH + horizon)


def init_state(inputs: StepInputs) -> LearnedState:
    """Return the state before the first episode."""
    memory = agent_step.init_memory(inputs.agent, inputs.rows, inputs.task, inputs.key)
    return remove_weak_types(LearnedState(memory, agent_step.init_reward_statistics(inputs.task, inputs.agent)))


def plan_episode(inputs: StepInputs, state: LearnedState, int_args: Array, factor: Array) -> tuple[Array, Array]:
    """Return the actions [H, S] and the exploration level. Where the policy is invalid, the action is A."""
    number, start = int_args
    context = inputs.make_context(state.reward_statistics, number, start, factor)
    policy, _, context = agent_step.plan_episode(inputs.agent, state.memory, context, inputs.key)
    action_key = make_episode_key(inputs.key, Stream.ENVIRONMENT, number)
    return sample_actions(policy, action_key), context.exploration


def report_plan(inputs: StepInputs, state: LearnedState, int_args: Array, factor: Array) -> diagnostics.PlanReport:
    """Return the intermediate results of `plan_episode`, for an error message."""
    number, start = int_args
    context = inputs.make_context(state.reward_statistics, number, start, factor)
    return diagnostics.report_plan(inputs.agent, state.memory, context, inputs.key)


def update_state(inputs: StepInputs, state: LearnedState, int_args: Array, float_args: Array) -> LearnedState:
    """Return the state after one more episode.

    Args:
        inputs: With the episode's own rewards.
        state: The current state, which may include episodes reported since this one was planned.
        int_args, float_args: From `pack_update_args`.
    """
    agent, task = inputs.agent, inputs.task
    statistics = state.reward_statistics
    number, planned_start, step_count, counted_step_count = int_args[:_INT_HEADER_LENGTH]
    factor, planned_factor, exploration = float_args[:_FLOAT_HEADER_LENGTH]
    states, actions, slots = jnp.split(int_args[_INT_HEADER_LENGTH:], [task.horizon + 1, 2 * task.horizon + 1])
    steps = jnp.arange(task.horizon)
    memory = agent_step.restore_static_arrays(inputs.rows, task, state.memory)

    context = inputs.make_context(statistics, number, states[0], factor)
    _, _, context = agent_step.plan_episode(agent, memory, context, inputs.key)
    context = context.replace(exploration=jnp.where(jnp.isnan(exploration), context.exploration, exploration))
    # Planning discarded the memory that `Agent.act` returned, so it is recomputed with the planned inputs.
    planned_context = inputs.make_context(statistics, number, planned_start, planned_factor)
    _, memory, _ = agent_step.plan_episode(agent, memory, planned_context, inputs.key)

    episode = Episode(states, actions, steps < counted_step_count, slots)
    if statistics is None:
        rewards = flatten_pairs(context.rewards, task.shape)[compute_pair_indices(episode, task.shape)]
    else:
        rewards = float_args[_FLOAT_HEADER_LENGTH:]
    episode = replace_fields(episode, rewards=rewards)

    def revert_if_factor_unknown(new_node: PyTree, old_node: PyTree) -> PyTree:
        if not _is_factor_statistic(new_node):
            return new_node
        return jax.tree.map(functools.partial(jnp.where, jnp.isnan(factor)), old_node, new_node)

    new_memory = agent_step.update_memory(agent, memory, episode, context, inputs.rows, task)
    new_memory = remove_weak_types(agent_step.restore_static_arrays(inputs.rows, task, new_memory))
    new_memory = jax.tree.map(revert_if_factor_unknown, new_memory, memory, is_leaf=_is_factor_statistic)
    unpadded_episode = replace_fields(episode, seen=steps < step_count)
    return LearnedState(new_memory, agent_step.update_reward_statistics(agent, statistics, unpadded_episode))


def _is_factor_statistic(node: PyTree) -> bool:
    return isinstance(node, FactorStatistic)


@functools.lru_cache(maxsize=256)
def jit_on_leaves(
    step: Callable, inputs_treedef: PyTreeDef, state_treedef: PyTreeDef, settings: TraceSettings
) -> Wrapped:
    """Return `plan_episode` or `update_state` under `jit`, from lists of leaves to a list of leaves.

    Flattening records in each call would be slow.
    """

    def run_step(input_leaves: list[Array], state_leaves: list[Array], int_args: Array, float_args: Array) -> list:
        inputs = jax.tree.unflatten(inputs_treedef, input_leaves)
        state = jax.tree.unflatten(state_treedef, state_leaves)
        leaves, treedef = jax.tree.flatten(step(inputs, state, int_args, float_args))
        if step is update_state and treedef != state_treedef:
            raise ValueError(
                f"update must return a memory with the structure that init returns, {state_treedef}, got {treedef}"
            )
        return leaves

    return settings.jit_function(run_step)


@functools.lru_cache(maxsize=256)
def jit_on_trees(step: Callable, settings: TraceSettings) -> Wrapped:
    """Return `init_state` or `report_plan` under `jit`."""
    return settings.jit_function(step)
