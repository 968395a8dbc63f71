"""`simulate`: the regret curves of many seeds from one call."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jopprl.agents.base import Agent
from jopprl.compiler import lowering
from jopprl.compiler.jit import to_arrays
from jopprl.simulation import diagnostics, executor, memory_estimate
from jopprl.simulation.metrics import MetricsArgument, check_metrics
from jopprl.simulation.preparation import SimulationConfig, prepare_simulation, select_device
from jopprl.simulation.problems import MDPSource
from jopprl.simulation.resume import check_resumable, require_checkpoint
from jopprl.simulation.run import Run, attach_final_state, make_run
from jopprl.simulation.streams import make_run_keys
from jopprl.utils import devices, validation
from jopprl.utils.pytrees import replace_fields
from jopprl.variation import Process

_DEFAULT_SEED_COUNT = 20


@lowering.use_default_promotion()
def simulate(
    key: Array | int,
    agent: Agent,
    mdp: MDPSource,
    variation: Process,
    *,
    episodes: int = 1000,
    seeds: int | None = None,
    keep_memory: bool = False,
    resume: Run | None = None,
    metrics: MetricsArgument = None,
    device: devices.Device | None = None,
    progress: bool = True,
) -> Run:
    """Let an agent learn an MDP, once for each seed, and return the exact regret of every episode.

    It works inside `jax.jit` and `jax.vmap`. For gradients, see `expected_regret` and `relaxed_regret`.

    Args:
        key: A JAX key or an integer. Agents that run with the same key get the same factors.
        agent: Such as `jp.OppUCRL2(scale=0.1)`.
        mdp: An MDP, or a function from a key to one. A function gives each seed its own, for Bayesian regret.
        variation: The process that the factors come from.
        episodes: The number of episodes in each run. A longer run extends a shorter one.
        seeds: The number of runs: by default 20, or that of `resume`. A seed's curve does not depend on it.
        keep_memory: Whether to return the final state: `memory`, `visits`, `policy` and `reward_statistics`.
        resume: An earlier result with `keep_memory`, to continue for `episodes` more episodes. The curves hold
            the new episodes only. `key`, the rewards and the names of `metrics` must be the same as before.
        metrics: Functions from a `jp.Played` to a number or an array, to record for each episode: one, a list
            or a dict.
        device: "cpu", "gpu" or one of `jax.devices()`. By default it is `jax.default_device`'s, or else the GPU
            if there is one and the job is large enough to be faster there.
        progress: Whether to report progress on standard error, once the runs have taken a few seconds.

    >>> run = jp.simulate(0, jp.OppUCRL2(scale=0.1), jp.envs.river_swim(), jp.variation.Binary())
    >>> run.regret.shape
    (20, 1000)
    """
    keep_memory = validation.check_boolean("keep_memory", keep_memory)
    progress = validation.check_boolean("progress", progress)
    checkpoint = None if resume is None else require_checkpoint(resume)
    if seeds is None:
        seeds = _DEFAULT_SEED_COUNT if resume is None else len(resume.regret)

    with select_device(device, agent, [mdp], episodes, seeds):
        key, agent, config = prepare_simulation(
            key,
            agent,
            mdp,
            variation,
            episodes,
            seeds,
            keep_memory=keep_memory,
            metrics=check_metrics(metrics),
            first_episode=0 if checkpoint is None else checkpoint.episode_count,
        )
        if checkpoint is not None:
            check_resumable(checkpoint, key, to_arrays(agent), config)
            config = replace_fields(config, initial_state=jax.tree.map(devices.uncommit_array, checkpoint.state))
        return run_simulation(key, agent, config, keep_memory, progress)


def run_simulation(
    key: Array, agent: Agent, config: SimulationConfig, keep_memory: bool = False, progress: bool = False
) -> Run:
    """`simulate`, on the result of `prepare_simulation`."""
    agent = to_arrays(agent)
    # NumPy must not warn about an overflow or a NaN, which `check_results` rejects.
    with (
        lowering.use_default_promotion(),
        memory_estimate.use_truncation(agent, config.problem.rows),
        np.errstate(all="ignore"),
    ):
        factors, curves, final_state = executor.execute_simulation(key, agent, config, keep_memory, progress)
        run = make_run(factors, curves)

    def explain_nan(index: tuple[int, ...]) -> str:
        seed, episode = index
        return diagnostics.explain_nan_regret(
            make_run_keys(key, jnp.array([seed]))[0],
            agent,
            config.problem,
            factors[seed, : episode + 1],
            seed,
            jax.tree.map(lambda leaf: leaf[seed : seed + 1], config.initial_state),
            config.first_episode,
        )

    diagnostics.check_results(run.factor, run.regret, explain_nan)
    if final_state is not None:
        episode_count = config.first_episode + config.episodes
        run = attach_final_state(run, final_state, jax.random.key_data(key), config.problem.task, episode_count)
    return run if validation.is_traced(run) else jax.device_put(run)
