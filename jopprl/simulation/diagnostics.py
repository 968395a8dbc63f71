"""Rejecting undefined results, and finding where and why an agent's policy became invalid."""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from jopprl.agents.base import Agent
from jopprl.agents.context import Context
from jopprl.agents.policies import Greedy, Policy, Softmax, Stochastic
from jopprl.compiler import fingerprints, lowering
from jopprl.compiler.jit import call_jitted, to_arrays
from jopprl.planning import PROBABILITY_SUM_TOLERANCE
from jopprl.simulation import agent_step
from jopprl.simulation.batch import RunBatch, broadcast_agent
from jopprl.simulation.episode_step import LoopState, Simulator
from jopprl.simulation.problems import Problem, make_problem_key
from jopprl.simulation.streams import Stream, make_episode_key
from jopprl.utils import validation

_RANGE_ADVICE = "To keep a hyperparameter within a range, declare it with jp.field"
INVALID_TRACED_MDP = (
    "the MDP was built from traced values, and has a reward out of bounds, a state with no action, or a row with "
    "more next states than its branching"
)


class PlanReport(NamedTuple):
    """The intermediate results of `agent_step.plan_episode`."""

    exploration: Array
    raw_policy: Policy
    restricted_policy: Policy


def check_results(
    factor: Array, regret: Array, explain_nan: Callable[[tuple[int, ...]], str] | None = None
) -> None:
    """Raise ValueError if a concrete factor is negative or not finite, or a concrete regret is not finite.

    Args:
        factor: Factors of any shape.
        regret: Regrets of any shape.
        explain_nan: From the index of the first NaN in `regret` to the error message.
    """
    if validation.is_traced(factor, regret):
        return
    jax.block_until_ready(regret)  # unlike a transfer to the host, this wait ends at Ctrl-C
    # An accelerator checks its results in much less time than it takes to transfer them.
    is_accelerator = not lowering.get_config().is_cpu
    if is_accelerator and _are_results_valid(factor, regret):
        return
    factor, regret = jax.device_get((factor, regret))
    validation.check_entries("factor", factor, (factor >= 0) & (factor < math.inf), "must be finite and at least 0")
    is_nan = np.isnan(np.asarray(regret))
    if is_nan.any():
        if explain_nan is None:
            raise ValueError(
                "The regret is NaN: the agent returned NaN or invalid probabilities, or a traced MDP is invalid. "
                f"jp.simulate on the same agent and MDP names the episode, step and state. {_RANGE_ADVICE}"
            )
        raise ValueError(explain_nan(tuple(map(int, np.unravel_index(is_nan.argmax(), is_nan.shape)))))
    validation.check_entries(
        "regret", regret, regret < math.inf, "overflows unless factors or rewards have larger units"
    )


@jax.jit
def _are_results_valid(factor: Array, regret: Array) -> Array:
    return ((factor >= 0) & (factor < math.inf)).all() & (regret < math.inf).all()


def explain_nan_regret(
    run_key: Array,
    agent: Agent,
    problem: Problem,
    factors: Array,
    seed: int,
    initial_state: LoopState | None = None,
    first_episode: int = 0,
) -> str:
    """Replay one run up to its first NaN regret, and return a message with the location and the cause.

    Args:
        run_key: The run's key.
        agent: The agent, with its thresholds filled in.
        problem: The MDP, with its action gaps.
        factors: [episodes], from `first_episode` up to and including the episode whose regret is NaN.
        seed: The run's seed index.
        initial_state: The state that the run was resumed from, with a leading axis of length 1.
        first_episode: The number of episodes behind `initial_state`.
    """
    location = f"The regret is NaN at seed {seed}, episode {first_episode + len(factors) - 1}"
    if problem.draw is not None:
        try:
            problem.draw(make_problem_key(run_key))
        except ValueError as error:
            return f"{location}: the MDP drawn for this seed is invalid. {error}"
    reports = call_jitted(
        _replay_run,
        run_key[None],
        *to_arrays((agent, problem, factors, initial_state)),
        first_episode=first_episode,
        fingerprint=fingerprints.combine_fingerprints(None),
    )
    report = jax.tree.map(lambda leaf: leaf[0], jax.device_get(reports))
    return location + (describe_invalid_policy(agent, report) or f": {INVALID_TRACED_MDP}")


def report_plan(agent: Agent, memory: PyTree, context: Context, run_key: Array) -> PlanReport:
    """Plan an episode as `agent_step.plan_episode` does, and keep the intermediate results."""
    context = agent_step.make_act_context(agent, memory, context, run_key)
    policy, _ = agent_step.call_act(agent, memory, context)
    return PlanReport(context.exploration, policy, agent_step.restrict_policy(agent, policy, context))


def describe_invalid_policy(agent: Agent, report: PlanReport) -> str | None:
    """Return the end of a message, as in ", step 3, state 1: cause", or None if the concrete policy is valid."""
    policy = report.restricted_policy
    if isinstance(policy, Softmax) and not policy.temperature >= 0:
        return f": {agent.label}.act returned a temperature of {policy.temperature:g}. {_RANGE_ADVICE}"
    table = np.asarray(jax.tree.leaves(policy)[0])
    is_invalid = np.isnan(table).any(axis=-1)
    if isinstance(policy, Stochastic):
        is_invalid |= (table < 0).any(axis=-1) | (abs(table.sum(axis=-1) - 1) > PROBABILITY_SUM_TOLERANCE)
    if not is_invalid.any():
        return None

    # Backward induction spreads a NaN to earlier steps, so it began at the last invalid one.
    step = np.flatnonzero(is_invalid.any(axis=1))[-1]
    state = is_invalid[step].argmax()
    raw_row = np.asarray(jax.tree.leaves(report.raw_policy)[0])[step, state]
    has_q_values = isinstance(policy, Greedy) and type(agent).q_values is not Agent.q_values
    method = f"{agent.label}.{'q_values' if has_q_values else 'act'}"
    if math.isnan(report.exploration):
        cause = f"{agent.label}.exploration returned NaN"
    elif np.isnan(raw_row).any():
        cause = (
            f"{method} returned NaN for action {np.isnan(raw_row).argmax()}. To find the line, call "
            "jp.run_episode under jax.disable_jit() and jax.debug_nans(True)"
        )
    elif not isinstance(policy, Stochastic):
        cause = f"{method} returned values computed from those of unavailable actions. Use context.available"
    elif (raw_row < 0).any():
        cause = f"{method} returned a negative probability, {raw_row.min():g}. {_RANGE_ADVICE}"
    else:
        cause = f"{method} returned probabilities that sum to {raw_row.sum():g}, not 1"
    return f", step {step}, state {state}: {cause}"


def _replay_run(
    keys: Array,
    agent: Agent,
    problem: Problem,
    factors: Array,
    initial_state: LoopState | None,
    *,
    first_episode: int,
) -> PlanReport:
    """Run all episodes but the last, and report the last one's plan, with a leading axis of length 1."""
    episode_index = jnp.int32(first_episode + len(factors) - 1)

    def report_last_plan(agent: Agent, environment: Simulator, key: Array, state: LoopState) -> PlanReport:
        start = environment.sample_start(make_episode_key(key, Stream.ENVIRONMENT, episode_index))
        context = agent_step.make_context(
            environment.task, episode_index, start, factors[-1], reward_statistics=state.reward_statistics
        )
        return report_plan(agent, state.memory, context, key)

    batch = RunBatch(keys, broadcast_agent(1, agent), *problem.make_environment(keys))
    state, _ = batch.run_episodes(factors[None, :-1], initial_state, first_episode)
    return batch.map_state(report_last_plan, state)
