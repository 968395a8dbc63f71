"""The public functional core: one run and one episode, for the caller's own `jit`, `vmap` and `scan`."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jopprl.agents.base import Agent
from jopprl.agents.policies import Policy
from jopprl.compiler import fingerprints, lowering
from jopprl.compiler.jit import call_jitted, remove_weak_types, to_arrays
from jopprl.estimates.episodes import Episode
from jopprl.estimates.rewards import RewardStatistics
from jopprl.kernels import prng
from jopprl.mdp.model import MDP
from jopprl.mdp.task import Task
from jopprl.mdp.transition_matrix import TransitionMatrix
from jopprl.simulation import agent_step, diagnostics
from jopprl.simulation.environment import Environment
from jopprl.simulation.episode_step import LoopState, step_episode
from jopprl.simulation.metrics import init_metric_state
from jopprl.simulation.preparation import check_agent
from jopprl.simulation.problems import Problem
from jopprl.simulation.streams import Stream, make_episode_key
from jopprl.simulation.tracing import fingerprint_agent
from jopprl.utils import memory as memory_limits, validation
from jopprl.utils.pytrees import Record, create_unchecked, field, replace_fields

_BYTES_PER_COUNT = 16  # the int32 count, its updated copy, and the float arrays that a planner derives from it


class _MDPShape(NamedTuple):
    """The properties of an MDP that fix the shapes of a `RunState`."""

    states: int
    actions: int
    horizon: int
    has_rewards_by_step: bool
    has_transitions_by_step: bool
    has_action_mask: bool
    has_unknown_rewards: bool


class RunState(Record):
    """The state of one run between two episodes. It is a pytree, with the same shapes after every episode.

    Attributes:
        memory: The agent's state, as its `init` and `update` return it.
        reward_statistics: The statistics of the rewards observed so far, or None if the rewards are known.
        episode: The number of episodes so far.
        key: The run's key. It never changes: each episode derives its own keys from it and `episode`.
    """

    memory: PyTree
    reward_statistics: RewardStatistics | None
    episode: Array
    key: Array
    _reward_offset: Array  # the first MDP's, since `memory` may hold values relative to it
    _mdp_shape: _MDPShape = field(static=True)


class EpisodeInfo(Record):
    """The result of one episode.

    Attributes:
        gap: The optimal value at the start state, minus the value of `policy`.
        regret: `factor * gap`.
        exploration: The exploration level.
        policy: The policy that the agent committed to: `Greedy`, `Stochastic` or `Softmax`.
        episode: The sampled states, actions and rewards. These rewards are the MDP's own, with no offset.
    """

    gap: Array
    regret: Array
    exploration: Array
    policy: Policy
    episode: Episode


class _DenseCountEnvironment(Environment):
    """An environment, dense or sparse, whose episodes index dense counts."""

    def roll_out(self, policy: Policy, start: Array, key: Array, batch_last: bool) -> tuple[Array, Episode]:
        if lowering.get_config().is_reference:
            # Under `jax.disable_jit` the rollout stays compiled: it has no user code, and NaN is its sentinel.
            with jax.disable_jit(False), jax.debug_nans(False):
                gap, episode = _roll_out_jitted(self, policy, start, key, batch_last)
        else:
            gap, episode = super().roll_out(policy, start, key, batch_last)
        return gap, replace_fields(episode, _slots=episode.states[1:])


_roll_out_jitted = jax.jit(Environment.roll_out, static_argnames="batch_last")


@lowering.use_default_promotion()
def init_state(key: Array | int, agent: Agent, mdp: MDP) -> RunState:
    """Return the state of one run before its first episode.

    Its counts are dense, [S, A, S], so `run_episode` accepts any MDP of the same shape.

    Args:
        key: A JAX key or an integer. Seed `i` of `simulate(key, ...)` has the key `jax.random.fold_in(key, i)`.
        agent: Such as `jp.OppUCRL2(scale=0.1)`. Thresholds that it omits are running quantiles of the observed
            factors. For those of `simulate`, pass `agent.fitted_to(variation)` here and to `run_episode`.
        mdp: The MDP of the first episode.

    >>> state = jp.init_state(0, jp.UCRL2(), jp.envs.river_swim())
    >>> state.memory.visits.shape
    (6, 2)
    """
    mdp_shape = _get_mdp_shape(mdp)
    agent = check_agent(agent).fitted_to(None)
    dense_rows = _make_dense_rows(mdp)
    key = prng.to_key(key)
    agent, task = to_arrays((agent, mdp.task))
    if jax.config.values["jax_disable_jit"]:
        with lowering.use_config(lowering.REFERENCE):
            return _init_state(key, agent, task, step_count=dense_rows.steps, mdp_shape=mdp_shape)
    fingerprint = fingerprints.combine_fingerprints(fingerprint_agent(agent, dense_rows, task))
    return call_jitted(
        _init_state, key, agent, task, step_count=dense_rows.steps, mdp_shape=mdp_shape, fingerprint=fingerprint
    )


@lowering.use_default_promotion()
def run_episode(
    state: RunState, agent: Agent, mdp: MDP, factor: ArrayLike, *, observed_factor: ArrayLike | None = None
) -> tuple[RunState, EpisodeInfo]:
    """Run one episode of one run: plan, sample a trajectory, and update the agent.

    It is a pure function. Under `jax.disable_jit()` the agent's methods get concrete arrays, so `print`, a
    debugger and `jax.debug_nans` work in them.

    Args:
        state: From `init_state` or from the previous call.
        agent: The agent. Its hyperparameter values may change between calls.
        mdp: This episode's MDP. It may change between calls, but must have the shape of the first.
        factor: The variation factor, a scalar of at least 0 that weights this episode's regret.
        observed_factor: The factor that the agent sees, such as a forecast. By default it is `factor`.

    Returns:
        The new state, and the episode's `gap`, `regret`, `exploration`, `policy` and `episode`.

    >>> agent, mdp = jp.OppUCRL2(scale=0.1), jp.envs.river_swim()
    >>> def step(state, factor):
    ...     state, info = jp.run_episode(state, agent, mdp, factor)
    ...     return state, info.regret
    >>> state, regret = jax.lax.scan(step, jp.init_state(0, agent, mdp), jnp.linspace(0, 1, 50))
    >>> int(state.episode), regret.shape
    (50, (50,))
    """
    _check_state(state, _get_mdp_shape(mdp))
    agent = to_arrays(check_agent(agent).fitted_to(None))
    factor = _check_factor("factor", factor)
    observed_factor = factor if observed_factor is None else _check_factor("observed_factor", observed_factor)
    environment = _make_environment(mdp)
    arguments = state, agent, environment, factor, observed_factor

    if jax.config.values["jax_disable_jit"]:
        with lowering.use_config(lowering.REFERENCE):
            new_state, info = _run_episode(*arguments)
    else:
        fingerprint = fingerprint_agent(agent, _make_dense_rows(mdp), environment.task)
        new_state, info = call_jitted(
            _run_episode, *arguments, fingerprint=fingerprints.combine_fingerprints(fingerprint)
        )

    if not validation.is_traced(info.gap) and math.isnan(info.gap):
        fingerprint = fingerprints.combine_fingerprints(None)
        report = call_jitted(_report_plan, state, agent, environment, observed_factor, fingerprint=fingerprint)
        cause = diagnostics.describe_invalid_policy(agent, report) or f": {diagnostics.INVALID_TRACED_MDP}"
        raise ValueError(f"The regret is NaN at episode {state.episode}{cause}")
    return new_state, info


def _init_state(key: Array, agent: Agent, task: Task, *, step_count: int, mdp_shape: _MDPShape) -> RunState:
    weights = jnp.zeros((mdp_shape.states, step_count * mdp_shape.states * mdp_shape.actions))
    dense_rows = TransitionMatrix(weights, None, mdp_shape.states, steps=step_count)
    memory = agent_step.init_memory(agent, dense_rows, task, key)
    reward_statistics = agent_step.init_reward_statistics(task, agent)
    reward_offset = task.offset if task.reward_model is None else task.reward_model.offset
    state = RunState(memory, reward_statistics, jnp.int32(0), key, reward_offset, mdp_shape)
    return remove_weak_types(state)


def _run_episode(
    state: RunState, agent: Agent, environment: Environment, factor: Array, observed_factor: Array
) -> tuple[RunState, EpisodeInfo]:
    environment, loop_state = _align_with_state(state, environment)
    dense_rows_are_batch_last = agent_step.is_planned_batch_last(agent, _make_shape_only_rows(environment.rows))
    loop_state, output = step_episode(
        loop_state,
        agent,
        environment,
        state.key,
        state.episode,
        observed_factor,
        batch_last=dense_rows_are_batch_last,
    )
    new_state = replace_fields(
        state,
        memory=remove_weak_types(loop_state.memory),
        reward_statistics=loop_state.reward_statistics,
        episode=state.episode + 1,
    )
    episode = replace_fields(output.episode, rewards=output.episode.rewards + state._reward_offset)
    info = EpisodeInfo(output.gap, factor * output.gap, output.context.exploration, output.policy, episode)
    return new_state, info


def _report_plan(
    state: RunState, agent: Agent, environment: Environment, observed_factor: Array
) -> diagnostics.PlanReport:
    environment, loop_state = _align_with_state(state, environment)
    start = environment.sample_start(make_episode_key(state.key, Stream.ENVIRONMENT, state.episode))
    context = agent_step.make_context(
        environment.task, state.episode, start, observed_factor, reward_statistics=loop_state.reward_statistics
    )
    memory = agent_step.restore_static_arrays(environment.rows, environment.task, state.memory)
    return diagnostics.report_plan(agent, memory, context, state.key)


def _align_with_state(state: RunState, environment: Environment) -> tuple[Environment, LoopState]:
    """Express this MDP's rewards relative to the first MDP's offset, and give the statistics its reward bounds."""
    task, statistics = environment.task, state.reward_statistics
    if task.reward_model is None or statistics is None:
        shift = task.offset - state._reward_offset
        task = replace_fields(task, centred_rewards=task.centred_rewards + shift, offset=state._reward_offset)
    else:
        model = task.reward_model
        shift = model.offset - state._reward_offset
        low, high = model.low + shift, model.high + shift
        model = replace_fields(model, means=model.means + shift, low=low, high=high, offset=state._reward_offset)
        task = replace_fields(task, reward_model=model)
        statistics = replace_fields(statistics, low=low, high=high)
    loop_state = LoopState(state.memory, statistics, init_metric_state({}, environment.rows.pair_count))
    return replace_fields(environment, task=task), loop_state


def _make_environment(mdp: MDP) -> Environment:
    """Return the environment of `mdp`. That of a concrete MDP is computed now, and not in the caller's loop."""
    if validation.is_traced(mdp):
        return _build_environment(to_arrays(Problem.from_mdp(mdp).attach_action_gaps()))
    with jax.core.eval_context(), jax.disable_jit(False):
        return call_jitted(_build_environment, to_arrays(Problem.from_mdp(mdp).attach_action_gaps()))


def _build_environment(problem: Problem) -> Environment:
    environment = Environment.from_arrays(
        problem.rows, problem.task, problem.action_gaps, problem.initial, problem.fixed_start
    )
    return create_unchecked(_DenseCountEnvironment, **vars(environment))


def _make_dense_rows(mdp: MDP) -> TransitionMatrix:
    """Return the layout of dense counts for `mdp`, or raise ValueError if they cannot fit in memory."""
    rows = _make_shape_only_rows(mdp.rows())
    remedy = "Use jp.simulate, whose counts are sparse"
    size = _BYTES_PER_COUNT * rows.weights.size
    memory_limits.require_bytes(f"Dense counts of {mdp.states:,} states", size, remedy, on_device=True)
    return rows


def _make_shape_only_rows(rows: TransitionMatrix) -> TransitionMatrix:
    """Return a dense matrix of zeros for the same pairs as `rows`. It is a view, and takes no memory."""
    zero = np.zeros((), jax.dtypes.canonicalize_dtype(float))
    weights = np.broadcast_to(zero, (rows.states, rows.weights.shape[1]))
    return replace_fields(rows, weights=weights, successors=None)


def _get_mdp_shape(mdp: object) -> _MDPShape:
    if not isinstance(mdp, MDP):
        advice = ". To use a function of a key, call it first" if callable(mdp) else ""
        raise ValueError(f"mdp must be a jp.MDP, got {mdp!r:.60}{advice}")
    return _MDPShape(
        states=mdp.states,
        actions=mdp.actions,
        horizon=mdp.horizon,
        has_rewards_by_step=len(mdp.task.shape) == 3,
        has_transitions_by_step=mdp.rows().steps > 1,
        has_action_mask=mdp.task.available is not None,
        has_unknown_rewards=mdp.task.reward_model is not None,
    )


def _check_state(state: object, mdp_shape: _MDPShape) -> None:
    if not isinstance(state, RunState):
        raise ValueError(f"state must come from jp.init_state or jp.run_episode, got {state!r:.60}")
    if jnp.ndim(state.episode):
        raise ValueError(f"state holds a batch of runs, of shape {jnp.shape(state.episode)}. Use jax.vmap")
    for name, expected, actual in zip(_MDPShape._fields, state._mdp_shape, mdp_shape, strict=True):
        if actual != expected:
            raise ValueError(f"mdp has {name}={actual}, but state was made for an MDP with {name}={expected}")


def _check_factor(name: str, value: ArrayLike) -> Array:
    factor = validation.to_float_array(name, value)
    if factor.ndim:
        raise ValueError(f"{name} must be one number, got shape {factor.shape}. Use jax.lax.scan or jax.vmap")
    validation.check_entries(name, factor, factor >= 0, "must be at least 0")
    return to_arrays(factor)
