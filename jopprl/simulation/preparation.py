"""Validating the arguments that the API functions share, and converting them to what compiled code takes."""

import contextlib
from collections.abc import Iterable
from typing import Any

import numpy as np
from jax import Array

from jopprl.agents.base import Agent
from jopprl.compiler import fingerprints
from jopprl.compiler.jit import to_arrays
from jopprl.kernels import prng
from jopprl.simulation import batch_sizing, cost_model, memory_estimate
from jopprl.simulation.environment import Environment
from jopprl.simulation.episode_step import LoopState
from jopprl.simulation.metrics import Metrics
from jopprl.simulation.problems import MDPSource, Problem
from jopprl.simulation.tracing import fingerprint_agent, infer_metric_shapes
from jopprl.utils import devices, memory, validation
from jopprl.utils.pytrees import Record, field
from jopprl.variation import Process
from jopprl.variation.empirical import fingerprint_process


class SimulationConfig(Record):
    """The validated arguments of a simulation, other than the key and the agent.

    Attributes:
        problem: The MDP, with its action gaps.
        variation: The process that the factors come from.
        episodes: The number of episodes to run.
        seeds: The number of runs.
        fingerprint: The cache key of all user code in the agent, the problem, the process and the metrics.
        metrics: The functions to evaluate after each episode.
        is_opaque: Whether some user code has no fingerprint, such as a host callback.
        array_metric_size: The number of values that the non-scalar metrics return in one episode of one run.
        first_episode: The number of episodes behind `initial_state`.
        initial_state: The state to resume from, with a leading axis of seeds.
    """

    problem: Problem
    variation: Process
    episodes: int
    seeds: int
    fingerprint: str
    metrics: Metrics = field((), static=True)
    is_opaque: bool = False
    array_metric_size: int = 0
    first_episode: int = 0
    initial_state: LoopState | None = None


def prepare_simulation(
    key: Array | int,
    agent: Agent,
    mdp: MDPSource,
    variation: Process,
    episodes: int,
    seeds: int,
    *,
    runs_per_seed: int = 1,
    keep_memory: bool = False,
    derivatives: bool = False,
    metrics: Metrics = (),
    first_episode: int = 0,
) -> tuple[Array, Agent, SimulationConfig]:
    """Validate an API function's arguments and its memory use, and fill in the agent's default thresholds.

    Args:
        key, agent, mdp, variation, episodes, seeds, keep_memory, metrics: As for `simulate`.
        runs_per_seed: How many runs each seed makes at once, for the memory estimate.
        derivatives: Whether a user's custom derivative rule is part of the fingerprint.
        first_episode: The number of episodes that a resumed run has already made.
    """
    key = prng.to_key(key)
    problem = Problem.from_mdp(mdp)
    agent = check_agent(agent).fitted_to(check_process(variation))
    episodes = validation.check_integer("episodes", episodes)
    seeds = validation.check_integer("seeds", seeds)
    end_episode = first_episode + episodes
    batch_sizing.require_memory(agent, problem, end_episode, runs_per_seed * seeds, keep_memory)

    metric_shapes = infer_metric_shapes(agent, problem.rows, problem.task, metrics)
    array_metric_size = memory_estimate.count_array_metric_values(metric_shapes)
    metric_bytes = seeds * memory_estimate.estimate_array_metric_bytes(metric_shapes, episodes)
    if metric_bytes:
        remedy = "Return a smaller array, or lower episodes or seeds"
        memory.require_bytes("The array metrics", metric_bytes, remedy, on_device=True)

    problem, variation = to_arrays((problem.attach_action_gaps(), variation))
    parts = compute_fingerprints(agent, problem, variation, end_episode, metrics, derivatives=derivatives).values()
    config = SimulationConfig(
        problem,
        variation,
        episodes,
        seeds,
        fingerprint=fingerprints.combine_fingerprints(*parts),
        metrics=metrics,
        is_opaque=None in parts,
        array_metric_size=array_metric_size,
        first_episode=first_episode,
    )
    return key, agent, config


def select_device(
    device: devices.Device | None, agent: Any, mdps: Iterable[Any], episodes: Any, runs: Any, times: int = 1
) -> contextlib.AbstractContextManager:
    """Return a context that uses `device`, or by default the faster device for the job.

    The job makes `runs` runs of `episodes` episodes on each of the `mdps`, and does so `times` times.
    """

    def is_faster_on_accelerator() -> bool:
        with devices.use_cpu():
            problems = [Problem.from_mdp(mdp) for mdp in mdps]
        if validation.is_traced(agent, problems):  # a caller's `vmap` may make any number of runs
            return True
        episode_count = validation.check_integer("episodes", episodes)
        run_count = validation.check_integer("seeds", runs)
        jobs = [
            cost_model.Job(check_agent(agent), problem, episode_count, run_count, times) for problem in problems
        ]
        return cost_model.is_faster_on_accelerator(jobs)

    return devices.use_device(device, is_faster_on_accelerator)


def check_agent(agent: object) -> Agent:
    """Return `agent`, or raise ValueError if it is not an `Agent`."""
    if not isinstance(agent, Agent):
        raise ValueError(f"agent must be an agent such as jp.UCRL2(), got {agent!r:.60}")
    return agent


def check_process(variation: object) -> Process:
    """Return `variation`, or raise ValueError if it is not a `Process`."""
    if not isinstance(variation, Process):
        raise ValueError(f"variation must be a process such as jp.variation.Binary(), got {variation!r:.60}")
    return variation


def compute_fingerprints(
    agent: Agent, problem: Problem, variation: Process, episodes: int, metrics: Metrics = (), **options: bool
) -> dict[str, str | None]:
    """Return the fingerprints of the "agent" with its metrics, the "problem" and the "variation".

    `options` are those of `fingerprints.compute_fingerprint`.
    """
    return {
        "agent": fingerprint_agent(agent, problem.rows, problem.task, metrics, **options),
        "problem": fingerprint_problem(problem, **options),
        "variation": fingerprint_process(variation, episodes, **options),
    }


def fingerprint_problem(problem: Problem, **options: bool) -> str | None:
    """Return the fingerprint of the function that draws each run's MDP."""

    def draw_environment(problem: Problem, key_data: Array) -> Environment | None:
        return problem.make_environment(prng.to_key(key_data)[None])[0] if problem.draw else None

    return fingerprints.compute_fingerprint(draw_environment, problem, np.zeros(2, np.uint32), **options)
