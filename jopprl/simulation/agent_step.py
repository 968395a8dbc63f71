"""The agent's part of an episode for one run: initializing its state, planning, and updating."""

from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import PyTree

from jopprl.agents.base import Agent
from jopprl.agents.context import Context, attach_reward_statistics, get_action_mask
from jopprl.agents.policies import Greedy, Policy, Softmax, Stochastic, restrict_to_available
from jopprl.compiler import lowering
from jopprl.estimates.counts import Counts, get_count_mask, get_count_matrix
from jopprl.estimates.episodes import Episode
from jopprl.estimates.rewards import RewardStatistics, create_empty_statistics
from jopprl.mdp.layout import SMALL_STATE_COUNT
from jopprl.mdp.task import Task
from jopprl.mdp.transition_matrix import TransitionMatrix
from jopprl.operators import posterior_sampling
from jopprl.simulation.streams import Stream, make_episode_key
from jopprl.utils.pytrees import replace_fields
from jopprl.utils.serialization import has_user_code


def init_memory(
    agent: Agent, rows: TransitionMatrix, task: Task, run_key: Array, count_dtype: DTypeLike = jnp.int32
) -> PyTree:
    """Return the agent's initial memory. Its counts have the sparsity pattern of `rows`."""
    context = make_context(
        task,
        key=make_episode_key(run_key, Stream.INIT, jnp.int32(0)),
        reward_statistics=init_reward_statistics(task, agent, count_dtype),
    )
    return agent.init(Counts.empty(rows, count_dtype, get_action_mask(context)), context)


def init_reward_statistics(
    task: Task, agent: Agent | None = None, count_dtype: DTypeLike = jnp.int32
) -> RewardStatistics | None:
    """Return empty statistics of unknown rewards, or None if the rewards are known."""
    if task.reward_model is None:
        return None
    is_decayed = agent is not None and agent.retention() is not None
    return create_empty_statistics(task.reward_model, float if is_decayed else count_dtype)


def make_context(
    task: Task,
    episode_index: ArrayLike = 0,
    start: ArrayLike = 0,
    factor: ArrayLike = 0.0,
    key: Any = None,
    reward_statistics: RewardStatistics | None = None,
) -> Context:
    """Return a context with an exploration level of 1. It is all that an agent observes of `task`."""
    are_rewards_known = task.reward_model is None
    factor = jnp.asarray(factor, float)
    context = Context(
        rewards=jnp.asarray(task.centred_rewards if are_rewards_known else 0.0, float),
        horizon=task.horizon,
        discount=jnp.asarray(task.discount, float),
        episode=jnp.asarray(episode_index, jnp.int32),
        start=jnp.asarray(start, jnp.int32),
        factor=factor,
        exploration=jnp.ones_like(factor),
        key=key,
        _offset=jnp.asarray(task.offset if are_rewards_known else 0.0, float),
        _available=None if task.available is None else jnp.asarray(task.available),
    )
    return attach_reward_statistics(context, reward_statistics or init_reward_statistics(task))


def plan_episode(agent: Agent, memory: PyTree, context: Context, run_key: Array) -> tuple[Policy, PyTree, Context]:
    """The first half of an episode: compute the exploration level, then the policy.

    Returns:
        The policy over the available actions, and the memory and the context to pass to `update_memory`.
    """
    context = make_act_context(agent, memory, context, run_key)
    policy, memory = call_act(agent, memory, context)
    update_key = make_episode_key(run_key, Stream.UPDATE, context.episode)
    return restrict_policy(agent, policy, context), memory, context.replace(key=update_key)


def make_act_context(agent: Agent, memory: PyTree, context: Context, run_key: Array) -> Context:
    """Return `context` with the episode's key and the agent's exploration level."""
    context = context.replace(key=make_episode_key(run_key, Stream.AGENT, context.episode))
    return context.replace(exploration=jnp.asarray(agent.exploration(memory, context), float))


def call_act(agent: Agent, memory: PyTree, context: Context) -> tuple[Policy, PyTree]:
    """Call `agent.act`, and check the type and the shapes of its result."""
    with posterior_sampling.use_agent_prior_mass(get_prior_mass(agent)):
        result = agent.act(memory, context, context.key)
    match result:
        case (Greedy() | Stochastic() | Softmax()) as policy, new_memory:
            policy = type(policy)(*(jnp.asarray(value, float) for value in vars(policy).values()))
            _check_policy_shapes(agent, policy, context)
            return policy, new_memory
    raise ValueError(f"{agent.label}.act must return a policy, such as jp.Greedy(values), and then the memory")


def _check_policy_shapes(agent: Agent, policy: Policy, context: Context) -> None:
    method_name = "q_values" if isinstance(policy, Greedy) else "act"
    chex.assert_shape(
        jax.tree.leaves(policy)[0],
        (context.horizon, context.states, context.actions),
        custom_message=f"{agent.label}.{method_name} must return [H, S, A]",
        exception_type=ValueError,
    )
    if isinstance(policy, Softmax):
        chex.assert_shape(
            policy.temperature, (), custom_message="A temperature is one number", exception_type=ValueError
        )


def restrict_policy(agent: Agent, policy: Policy, context: Context) -> Policy:
    """Mask the unavailable actions. A user's values that depend on a masked one become NaN."""
    with jax.debug_nans(False):  # the NaN constant would raise even where it is not selected
        return restrict_to_available(
            policy, get_action_mask(context), detect_masked_dependence=has_user_code(agent)
        )


def update_memory(
    agent: Agent, memory: PyTree, episode: Episode, context: Context, rows: TransitionMatrix, task: Task
) -> PyTree:
    """The second half of an episode: pass the trajectory to `agent.update`."""
    return agent.update(restore_static_arrays(rows, task, memory), episode, context)


def update_reward_statistics(
    agent: Agent, statistics: RewardStatistics | None, episode: Episode
) -> RewardStatistics | None:
    """Add the rewards of `episode`, after any decay. The loop owns these statistics, for every agent."""
    if statistics is None:
        return None
    decay_factor = agent.retention()
    if decay_factor is not None:
        statistics = statistics.faded(decay_factor)
    return statistics.add(episode)


def restore_static_arrays(rows: TransitionMatrix, task: Task, memory: PyTree) -> PyTree:
    """Return `memory` with the successor indices of `rows` and the action mask of `task` in all its counts.

    A `cond` or a `tree.map` in the agent makes those arrays batched, or changes their values.
    """

    def broadcast_like(current: Array, original: Any) -> Array:
        is_stacked = current.shape != original.shape  # as in an ensemble
        return jnp.broadcast_to(original, current.shape) if is_stacked else original

    def restore_node(node: Any) -> Any:
        if isinstance(node, Counts):
            mask = get_count_mask(node)
            mask = None if mask is None else broadcast_like(mask, task.available)
            return Counts(restore_node(get_count_matrix(node)), mask)
        if isinstance(node, TransitionMatrix) and node.successors is not None and node.steps == rows.steps:
            return replace_fields(node, successors=broadcast_like(node.successors, rows.successors))
        return node

    return jax.tree.map(restore_node, memory, is_leaf=lambda node: isinstance(node, TransitionMatrix | Counts))


def get_prior_mass(agent: Agent) -> ArrayLike | None:
    """Return the prior mass of an agent that samples from `Counts.posterior`, or None."""
    mass = getattr(agent, "prior_mass", None) if agent.dense_model else None
    return mass if isinstance(mass, float | np.ndarray | Array) else None


def is_planned_batch_last(agent: Agent, rows: TransitionMatrix) -> bool:
    """Whether the agent's kernels put the batch axis last. Otherwise it is first, or a loop."""
    if agent.dense_model or lowering.get_config().is_unrolled:
        return rows.states <= SMALL_STATE_COUNT
    return rows.is_batch_last
