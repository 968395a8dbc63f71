"""The executor: splits runs into batches that fit the cache or the device, and runs each through its episodes.

`execute_simulation` is the entry point. A top-level call is driven from Python, by `host_driver`. Under a
caller's transformation, and inside the programs of sweeps and gradients, the same batches run in `scan_batches`.
"""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jaxtyping import PyTree

from jopprl.agents.base import Agent
from jopprl.compiler import lowering
from jopprl.compiler.jit import call_jitted
from jopprl.compiler.programs import start_compiling
from jopprl.simulation import cost_model, host_driver
from jopprl.simulation.batch import Curves, FinalState, RunBatch, broadcast_agent
from jopprl.simulation.batch_sizing import choose_batch_size
from jopprl.simulation.episode_step import LoopState
from jopprl.simulation.factors import draw_factors
from jopprl.simulation.metrics import Metrics
from jopprl.simulation.preparation import SimulationConfig
from jopprl.simulation.problems import Problem
from jopprl.simulation.run import Run, make_run
from jopprl.simulation.streams import make_run_keys
from jopprl.utils.threads import run_in_threads


def execute_simulation(
    key: Array, agent: Agent, config: SimulationConfig, keep_memory: bool, progress: bool
) -> tuple[Array, Curves, FinalState | None]:
    """Return the factors and the curves [seeds, episodes] of all runs, and with `keep_memory` their final state."""
    if _is_top_level((key, agent), config):
        return host_driver.run_from_host(key, agent, config, keep_memory, progress)
    return call_jitted(_execute_traced, key, agent, config, keep_memory=keep_memory, fingerprint=config.fingerprint)


def prepare_runs(
    function: Callable[..., PyTree], runs: PyTree, shared: PyTree, agent: Agent, config: SimulationConfig
) -> Callable[[PyTree], PyTree]:
    """Start compiling `function(runs, shared, config)`, and return it as a function of `runs` with these types.

    The leaves of `runs` and of the result have a leading axis of independent runs, which a top-level call divides
    among the CPU's cores. `agent` is a typical one.
    """
    if not _is_top_level((runs, shared), config):
        return lambda runs: call_jitted(function, runs, shared, config, fingerprint=config.fingerprint)
    run_count = part_size = len(jax.tree.leaves(runs)[0])
    if not config.is_opaque:  # host callbacks may not be thread-safe
        part_size = cost_model.choose_part_size(cost_model.Job(agent, config.problem, config.episodes, run_count))

    def select_part(runs: PyTree, first_run: int) -> PyTree:
        run_indices = np.minimum(np.arange(first_run, first_run + part_size), run_count - 1)
        return jax.tree.map(lambda leaf: np.asarray(leaf)[run_indices], runs)

    program = start_compiling(function, select_part(runs, 0), shared, config, fingerprint=config.fingerprint)

    def run_part(part: PyTree) -> PyTree:
        return jax.device_get(program(part, shared, config))

    def run_all_parts(runs: PyTree) -> PyTree:
        parts = [select_part(runs, first_run) for first_run in range(0, run_count, part_size)]
        if len(parts) == 1:
            return program(parts[0], shared, config)
        tasks = (functools.partial(run_part, part) for part in parts)
        return jax.tree.map(lambda *arrays: np.concatenate(arrays)[:run_count], *run_in_threads(tasks, len(parts)))

    return run_all_parts


def run_in_batches(keys: Array, agents: Agent, problem: Problem, factors: Array, *, metrics: Metrics = ()) -> Run:
    """Inside a traced program, make runs that each have their own key, hyperparameters and factors.

    Args:
        keys: [runs].
        agents: An agent whose leaves have a leading axis of runs.
        problem: The MDP, or the function that draws one for each run.
        factors: [runs, episodes].
        metrics: The functions to evaluate after each episode.
    """
    curves, _ = _run_episodes_in_batches(keys, agents, problem, factors, metrics)
    return make_run(factors, curves)


def scan_batches[Carry](
    run_batch: Callable[[Carry, PyTree, Array], tuple[Carry, PyTree]], carry: Carry, inputs: PyTree, batch_size: int
) -> tuple[Carry, PyTree]:
    """`lax.scan` over batches of the leading axis of `inputs`.

    The last batch is padded with copies of the last run, so that all batches share one program.

    Args:
        run_batch: From the carry, one batch of `inputs` and a mask [batch_size] that is false for padding, to the
            new carry and the batch's outputs.
        carry: The initial carry.
        inputs: A pytree whose leaves have a leading axis of runs.
        batch_size: The number of runs in a batch.

    Returns:
        The final carry, and the outputs with a leading axis of runs.
    """
    run_count = len(jax.tree.leaves(inputs)[0])
    if batch_size == run_count:
        return run_batch(carry, inputs, jnp.ones(run_count, bool))

    def run_indexed_batch(carry: Carry, run_indices: Array) -> tuple[Carry, PyTree]:
        clamped_indices = jnp.minimum(run_indices, run_count - 1)
        batch_inputs = jax.tree.map(lambda leaf: leaf[clamped_indices], inputs)
        return run_batch(carry, batch_inputs, run_indices < run_count)

    padded_count = -(-run_count // batch_size) * batch_size
    carry, outputs = lax.scan(run_indexed_batch, carry, jnp.arange(padded_count).reshape(-1, batch_size))
    return carry, jax.tree.map(lambda leaf: leaf.reshape(padded_count, *leaf.shape[2:])[:run_count], outputs)


def _run_episodes_in_batches(
    keys: Array,
    agents: Agent,
    problem: Problem,
    factors: Array,
    metrics: Metrics,
    *,
    keep_memory: bool = False,
    initial_state: LoopState | None = None,
    first_episode: int = 0,
) -> tuple[Curves, FinalState | None]:
    shared_environment = None if problem.draw else problem.make_environment(keys)

    def run_batch(_: None, inputs: tuple, is_real: Array) -> tuple[None, tuple[Curves, FinalState | None]]:
        keys, agents, factors, initial_state = inputs
        environment, environment_axis = shared_environment or problem.make_environment(keys)
        batch = RunBatch(keys, agents, environment, environment_axis, metrics)
        state, curves = batch.run_episodes(factors, initial_state, first_episode)
        final_state = batch.export_state(state, first_episode + factors.shape[1]) if keep_memory else None
        return None, (curves, final_state)

    first_agent = jax.tree.map(lambda leaf: leaf[0], agents)
    batch_size = choose_batch_size(first_agent, problem, len(keys))
    return scan_batches(run_batch, None, (keys, agents, factors, initial_state), batch_size)[1]


def _execute_traced(
    key: Array, agent: Agent, config: SimulationConfig, *, keep_memory: bool
) -> tuple[Array, Curves, FinalState | None]:
    @jax.custom_jvp
    def run_all(key: Array, agent: Agent, config: SimulationConfig) -> tuple[Array, Curves, FinalState | None]:
        keys = make_run_keys(key, jnp.arange(config.seeds))
        factors = draw_factors(keys, config.variation, episodes=config.first_episode + config.episodes)
        factors = factors[:, config.first_episode :]
        curves, final_state = _run_episodes_in_batches(
            keys,
            broadcast_agent(config.seeds, agent),
            config.problem,
            factors,
            config.metrics,
            keep_memory=keep_memory,
            initial_state=config.initial_state,
            first_episode=config.first_episode,
        )
        return factors, curves, final_state

    @run_all.defjvp
    def reject_derivative(primals: Any, tangents: Any) -> NoReturn:
        raise TypeError(
            "simulate has no useful derivative: hyperparameters act through an argmax and integer counts, so it "
            "would be 0. Differentiate jp.expected_regret (the real agent) or jp.relaxed_regret (a smooth run)"
        )

    return run_all(key, agent, config)


def _is_top_level(args: PyTree, config: SimulationConfig) -> bool:
    """Whether a call with these arguments is outside all of a caller's transformations."""
    _, is_top_level = lowering.get_config_for_call((args, config))
    # Code that has no fingerprint may close over a caller's tracer, which no argument shows.
    return is_top_level and not (config.is_opaque and lowering.is_inside_transformation())
