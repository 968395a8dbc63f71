"""A batch of runs: `vmap` of the episode step over runs, inside a `scan` over episodes."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jopprl import planning
from jopprl.agents.base import Agent
from jopprl.agents.policies import Greedy
from jopprl.compiler import interpreter, lowering
from jopprl.estimates.counts import find_counts
from jopprl.mdp.transition_matrix import TransitionMatrix
from jopprl.simulation import agent_step
from jopprl.simulation.actions import sample_actions
from jopprl.simulation.episode_step import LoopState, Simulator, init_loop_state, step_episode
from jopprl.simulation.metrics import Metrics, init_metric_state
from jopprl.simulation.tracing import infer_metric_shapes
from jopprl.utils.pytrees import replace_fields


class Curves(NamedTuple):
    """The recorded outputs: [runs] for one episode, or [runs, episodes]. A metric's own axes follow."""

    gap: Array
    exploration: Array
    metrics: dict[str, Array]


class FinalState(NamedTuple):
    """What `keep_memory` returns. Every leaf has a leading axis of runs."""

    state: LoopState
    visits: Array | None
    policy: Array


type BatchStep = Callable[[LoopState, tuple[Array, Array]], tuple[LoopState, Curves]]


class RunBatch:
    """Runs that go through their episodes together.

    Between episodes, the batch axis of each leaf of the `LoopState` is where its kernels expect it:
    see `state_axes`.

    Args:
        keys: The key [runs] of each run.
        agents: An agent whose leaves have a leading axis of runs.
        environment: The true MDP.
        environment_axis: 0 if each run has its own environment, and None if they share one.
        metrics: The functions to evaluate after each episode.
    """

    def __init__(
        self,
        keys: Array,
        agents: Agent,
        environment: Simulator,
        environment_axis: int | None = None,
        metrics: Metrics = (),
    ) -> None:
        self.keys = keys
        self.agents = agents
        self.environment = environment
        self.environment_axis = environment_axis
        self.metrics = metrics
        self.is_batch_last = agent_step.is_planned_batch_last(agents, environment.rows)
        config = lowering.get_config()
        self.lowering_config = config._replace(allows_batch_last=self.is_batch_last or not config.is_unrolled)
        self.state_axes = self._find_state_axes()

    def init_state(self) -> LoopState:
        """Return the state of all runs before their first episode."""

        def init_one_run(agent: Agent, environment: Simulator, key: Array) -> LoopState:
            metric_shapes = infer_metric_shapes(agent, environment.rows, environment.task, self.metrics)
            metric_state = init_metric_state(metric_shapes, environment.rows.pair_count)
            return init_loop_state(agent, environment, key, metric_state)

        return self._map_runs(init_one_run, out_axes=self.state_axes)

    def import_state(self, state: LoopState) -> LoopState:
        """Move the batch axes of a `FinalState.state` from the front to `state_axes`."""

        def import_one_run(agent: Agent, environment: Simulator, key: Array, state: LoopState) -> LoopState:
            memory = agent_step.restore_static_arrays(environment.rows, environment.task, state.memory)
            return state._replace(memory=memory)

        return self._map_runs(import_one_run, state, in_axes=(0,), out_axes=self.state_axes)

    def make_step(self, is_differentiated: bool = False) -> BatchStep:
        """Return a `scan` body for one episode of all runs. Its input is the episode index and factors [runs]."""
        is_interpreted = self.is_batch_last and lowering.get_config().is_cpu and not is_differentiated
        step_one_run = functools.partial(
            self._step_one_run, interpreter.call_batch_last if is_interpreted else operator.call
        )
        optimal_values = self._compute_optimal_values()

        def step(state: LoopState, inputs: tuple[Array, Array]) -> tuple[LoopState, Curves]:
            episode_index, factors = inputs
            return self._map_runs(
                step_one_run,
                state,
                episode_index,
                factors,
                optimal_values,
                in_axes=(self.state_axes, None, 0, self.environment_axis),
                out_axes=(self.state_axes, 0),
            )

        return step

    def run_episodes(
        self,
        factors: Array,
        initial_state: LoopState | None = None,
        first_episode: int = 0,
        scan: Callable = lax.scan,
    ) -> tuple[LoopState, Curves]:
        """Run one episode for each column of `factors` [runs, episodes].

        Args:
            factors: The factors from `first_episode` on.
            initial_state: A `FinalState.state` to continue from.
            first_episode: The number of episodes behind `initial_state`.
            scan: `lax.scan`, or a replacement that checkpoints for a gradient.
        """
        episode_indices = jnp.arange(first_episode, first_episode + factors.shape[1], dtype=jnp.int32)
        state = self.init_state() if initial_state is None else self.import_state(initial_state)
        step = self.make_step(is_differentiated=scan is not lax.scan)
        state, curves = scan(step, state, (episode_indices, factors.T))
        return state, jax.tree.map(lambda curve: curve.swapaxes(0, 1), curves)

    def export_state(self, state: LoopState, episode_count: ArrayLike) -> FinalState:
        """Return `state` with its batch axes in front, its visit counts, and its policy at exploration level 0."""

        def export_one_run(agent: Agent, environment: Simulator, key: Array, state: LoopState) -> FinalState:
            context = agent_step.make_context(
                environment.task, episode_count, key=key, reward_statistics=state.reward_statistics
            )
            context = context.replace(exploration=jnp.zeros(()))
            policy, _ = agent_step.call_act(agent, state.memory, context)
            action_scores = jax.tree.leaves(agent_step.restrict_policy(agent, policy, context))[0]
            counts = find_counts(state.memory)
            visits = None if counts is None else counts.visits
            return FinalState(state, visits, sample_actions(Greedy(action_scores), key))

        return self.map_state(export_one_run, state)

    def map_state(self, function: Callable[[Agent, Simulator, Array, LoopState], Any], state: LoopState) -> Any:
        """Return `function(agent, environment, key, state)` of each run, with a leading axis of runs."""
        return self._map_runs(function, state, in_axes=(self.state_axes,))

    def _map_runs(self, function: Callable, *args: Any, in_axes: tuple = (), out_axes: Any = 0) -> Any:
        """`vmap` of `function(agent, environment, key, *args)`. `in_axes` are those of `args`."""
        mapped = jax.vmap(function, (0, self.environment_axis, 0, *in_axes), out_axes)
        with lowering.use_config(self.lowering_config):
            return mapped(self.agents, self.environment, self.keys, *args)

    def _find_state_axes(self) -> Any:
        """Return the `vmap` axes of the `LoopState`, as a pytree prefix."""
        memory_axis = -1 if self.is_batch_last else 0

        def init_memory(agent: Agent, environment: Simulator, key: Array) -> Any:
            return agent_step.init_memory(agent, environment.rows, environment.task, key, environment.count_type)

        def get_node_axes(node: Any) -> Any:
            # Successor indices never change. Left unbatched, they let a gather move one vector of runs at a time.
            is_shared = (
                isinstance(node, TransitionMatrix)
                and node.successors is not None
                and node.steps == self.environment.rows.steps
                and self.environment_axis is None
            )
            return replace_fields(node, weights=memory_axis, successors=None) if is_shared else memory_axis

        memory = jax.eval_shape(lambda: self._map_runs(init_memory))
        memory_axes = jax.tree.map(get_node_axes, memory, is_leaf=lambda node: isinstance(node, TransitionMatrix))
        return LoopState(memory_axes, -1 if self.lowering_config.allows_batch_last else 0, -1)  # type: ignore[arg-type]

    def _compute_optimal_values(self) -> Array | None:
        """Return V* [S] at the first step, or [runs, S] for separate environments. Only metrics read it."""
        if not self.metrics:
            return None
        solve: Callable = planning.compute_optimal_values
        if self.environment_axis is not None:
            solve = jax.vmap(solve)
        return solve(self.environment.rows, self.environment.task)

    def _step_one_run(
        self,
        call_agent: Callable,
        agent: Agent,
        environment: Simulator,
        key: Array,
        state: LoopState,
        episode_index: Array,
        factor: Array,
        optimal_values: Array | None,
    ) -> tuple[LoopState, Curves]:
        state, output = step_episode(
            state,
            agent,
            environment,
            key,
            episode_index,
            factor,
            metrics=self.metrics,
            optimal_values=optimal_values,
            batch_last=self.is_batch_last,
            call_agent=call_agent,
        )
        return state, Curves(output.gap, output.context.exploration, state.metric_state.values)


def broadcast_agent(run_count: int, agent: Agent) -> Agent:
    """Return `agent` with a leading axis of length `run_count` on each leaf."""
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (run_count, *jnp.shape(leaf))), agent)
