"""Tracing the episode step without running it, to get its fingerprint and the shapes of its outputs."""

import functools
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jopprl.agents.base import Agent
from jopprl.agents.policies import Greedy, Policy
from jopprl.compiler import fingerprints, lowering
from jopprl.compiler.dependencies import find_used_leaves
from jopprl.compiler.jit import to_arrays
from jopprl.estimates.episodes import Episode
from jopprl.kernels import prng
from jopprl.mdp.task import Task
from jopprl.mdp.transition_matrix import TransitionMatrix
from jopprl.simulation.episode_step import LoopState, StepOutput, init_loop_state, step_episode
from jopprl.simulation.metrics import Metrics, MetricShapes, init_metric_state
from jopprl.utils.pytrees import Record


class _PlaceholderEnvironment(Record):
    """Returns abstract values of the right shapes, so that the rollout, which has no user code, is not traced."""

    rows: TransitionMatrix
    task: Task
    indices: Array  # [H + 1]
    scalar: Array
    count_type: ClassVar[DTypeLike] = jnp.int32

    def sample_start(self, key: Array) -> Array:
        return self.indices[1]

    def roll_out(self, policy: Policy, start: Array, key: Array, batch_last: bool) -> tuple[Array, Episode]:
        actions = self.indices[1:]
        return self.scalar + 1, Episode(self.indices, actions, actions > 0, actions, actions * self.scalar)


class TracedEpisode(NamedTuple):
    """Everything that an agent and its metrics compute. `is_greedy` puts the policy's type in the jaxpr."""

    state: LoopState
    output: StepOutput
    is_greedy: Array


def trace_episode(
    agent: Agent,
    rows: TransitionMatrix,
    task: Task,
    key_data: Array,
    indices: Array,
    factor: Array,
    metrics: Metrics = (),
    observed_factor: Array | None = None,
) -> TracedEpisode:
    """Initialize a run and step it once. It is only traced, on the arguments from `make_placeholders`."""
    run_key = prng.to_key(key_data)
    environment = _PlaceholderEnvironment(rows, task, indices, factor)
    scalar_shapes = {name: () for name, _ in metrics}
    state = init_loop_state(agent, environment, run_key, init_metric_state(scalar_shapes, rows.pair_count))
    # As in a real run, no value is a constant: a constant index would select one entry of a user's table.
    state = lax.optimization_barrier(jax.tree.map(jnp.asarray, state))
    optimal_values = jnp.full(rows.states, factor + 2) if metrics else None
    observed_factor = factor if observed_factor is None else observed_factor
    state, output = step_episode(
        state,
        agent,
        environment,
        run_key,
        indices[0],
        observed_factor,
        metrics=metrics,
        optimal_values=optimal_values,
    )
    return TracedEpisode(state, output, jnp.asarray(isinstance(output.policy, Greedy)))


def make_placeholders(task: Task) -> tuple[np.ndarray, ...]:
    """Return the `key_data`, `indices` and `factor` arguments of `trace_episode`."""
    return np.zeros(2, np.uint32), np.zeros(task.horizon + 1, np.int32), np.zeros(())


def fingerprint_agent(
    agent: Agent, rows: TransitionMatrix, task: Task, metrics: Metrics = (), **options: bool
) -> str | None:
    """Return the fingerprint of all that `agent` and `metrics` compute on an MDP of this shape.

    `options` are those of `fingerprints.compute_fingerprint`.
    """
    if metrics:
        options["include_built_ins"] = True
    function = functools.partial(trace_episode, metrics=metrics)
    return fingerprints.compute_fingerprint(function, agent, rows, task, *make_placeholders(task), **options)


def is_factor_used(agent: Agent, rows: TransitionMatrix, task: Task) -> bool:
    """Whether the policy, the exploration level or the memory of `agent` depends on the factor."""

    def run_agent(inputs: tuple) -> tuple:
        observed_factor, *arguments = inputs
        state, output, _ = trace_episode(*arguments, observed_factor=observed_factor)  # type: ignore[misc]
        return state, output.policy, output.context.exploration

    return find_used_leaves(run_agent, to_arrays((0.0, agent, rows, task, *make_placeholders(task))))[0]


def infer_metric_shapes(agent: Agent, rows: TransitionMatrix, task: Task, metrics: Metrics) -> MetricShapes:
    """Return the shape of each metric's value in one episode of one run."""
    if not metrics:
        return {}
    arguments = to_arrays((agent, rows, task, *make_placeholders(task)))
    with lowering.use_config(lowering.REFERENCE):
        traced = jax.eval_shape(functools.partial(trace_episode, metrics=metrics), *arguments)
    return {name: value.shape for name, value in traced.state.metric_state.values.items()}
