"""The field's published benchmarks with unknown rewards. Each also accepts a user-defined agent."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from jaxtyping import PyTree

from jopprl import envs, priors
from jopprl.agents.base import Agent
from jopprl.agents.context import Context
from jopprl.agents.directed import OppDirected
from jopprl.agents.psrl import PSRL
from jopprl.agents.ucbvi import UCBVI
from jopprl.mdp.model import MDP
from jopprl.simulation.metrics import Played
from jopprl.simulation.simulate import simulate
from jopprl.utils import validation
from jopprl.utils.intervals import Statistic
from jopprl.utils.progress import report_progress
from jopprl.variation import Constant

__all__ = ["deep_sea", "duan", "duan_mdp", "osband", "study"]

OSBAND_PSRL = PSRL(reward_prior=priors.NormalGamma(mean=1, count=1, shape=0.5, rate=0.5))
DUAN_PSRL = PSRL(reward_prior=priors.Normal(mean=1, deviation=1, noise=1), transition_prior=priors.Dirichlet(1.0))
DUAN_EPISODES = (10, 25, 50, 75, 100)
_DEEP_SEA_SIZES = range(10, 51, 2)
_OSBAND_REGRET = 68.8
_DUAN_REWARDS = (138.1, 408.8, 904.4, 1417.1, 1939.5)
_BSUITE_SEED = 42
_BENCHMARK_NAMES = ("osband", "duan", "deep_sea", "stochastic_deep_sea")


class _Row(NamedTuple):
    """A row of the table of `study`, without its `benchmark` column."""

    agent: str
    figure: str
    published: float
    ours: float
    ours_low: float = np.nan
    ours_high: float = np.nan


def osband(agent: Agent = OSBAND_PSRL, *, seeds: int = 1024, key: Array | int = 0) -> np.ndarray:
    """Each seed's regret in 500 episodes of River Swim with unknown, noiseless rewards (Osband et al. 2013)."""
    mdp = envs.river_swim().with_unknown_rewards()
    run = simulate(key, agent, mdp, Constant(), episodes=500, seeds=seeds)
    return np.asarray(run.total_regret, float)


def duan_mdp(key: Array) -> MDP:
    """A random MDP of Duan et al. (2016), with its mean rewards clipped to [-2, 4] so that they have bounds."""
    transition_key, reward_key = jax.random.split(key)
    weights = jax.random.exponential(transition_key, (10, 5, 10))
    means = jnp.clip(1 + jax.random.normal(reward_key, (10, 5)), -2, 4)
    mdp = MDP(weights / weights.sum(axis=-1, keepdims=True), means, horizon=10)
    return mdp.with_unknown_rewards(noise=1.0, low=-2.0, high=4.0)


def duan(agent: Agent = DUAN_PSRL, *, seeds: int = 8192, key: Array | int = 0) -> np.ndarray:
    """The total reward [seeds, 5] after 10, 25, 50, 75 and 100 episodes, on a new `duan_mdp` for each seed."""
    metrics = {"episode_reward": _get_total_reward}
    run = simulate(key, agent, duan_mdp, Constant(), episodes=100, seeds=seeds, metrics=metrics)
    cumulative_rewards = np.asarray(run.metrics["episode_reward"], float).cumsum(axis=1)
    return cumulative_rewards[:, np.subtract(DUAN_EPISODES, 1)]


def deep_sea(
    agent: Agent,
    size: int,
    stochastic: bool = False,
    *,
    episodes: int = 10_000,
    seeds: int = 1,
    key: Array | int = 0,
    progress: bool = True,
) -> np.ndarray:
    """The episode at which each seed solves one size of bsuite's DeepSea, or NaN. bsuite runs each size once."""
    mdp = envs.bsuite_deep_sea(size, stochastic, _BSUITE_SEED)
    metrics = {"is_bad_episode": envs.left_the_diagonal(mdp)}
    run = simulate(key, agent, mdp, Constant(), episodes=episodes, seeds=seeds, metrics=metrics, progress=progress)
    return envs.deep_sea_solved_at(run.metrics["is_bad_episode"], stochastic)


def study(
    only: Iterable[str] | None = None, *, agents: Sequence[Agent] | None = None, largest: int = 50, key: int = 0
) -> pd.DataFrame:
    """This library's results, with 95% intervals, beside the published ones.

    Args:
        only: Some of "osband", "duan", "deep_sea" and "stochastic_deep_sea". By default, all.
        agents: The agents for the two DeepSea benchmarks. By default `UCBVI` and `OppDirected`, at their defaults.
        largest: The largest of bsuite's DeepSea sizes to run.
        key: The random key.
    """
    names = [only] if isinstance(only, str) else list(dict.fromkeys(only or _BENCHMARK_NAMES))
    for name in names:
        if name not in _BENCHMARK_NAMES:
            raise validation.make_unknown_name_error("benchmark", name, _BENCHMARK_NAMES)
    max_size = validation.check_integer("largest", largest, minimum=_DEEP_SEA_SIZES[0])
    sizes = [size for size in _DEEP_SEA_SIZES if size <= max_size]

    def run_benchmark(name: str) -> Iterator[_Row]:
        if name == "osband":
            return _run_osband_benchmark(key)
        if name == "duan":
            return _run_duan_benchmark(key)
        is_stochastic = name == "stochastic_deep_sea"
        return _run_deep_sea_benchmark(agents or (UCBVI(), OppDirected()), sizes, is_stochastic, key)

    rows = [(name, *row) for name in names for row in run_benchmark(name)]
    return pd.DataFrame(rows, columns=["benchmark", *_Row._fields])


class _FirstStepPSRL(PSRL):
    """PSRL that follows the policy of the first step for the whole episode."""

    def q_values(self, memory: PyTree, context: Context, key: Array) -> Array:
        q_values = super().q_values(memory, context, key)
        return jnp.broadcast_to(q_values[0], q_values.shape)


def _run_osband_benchmark(key: int) -> Iterator[_Row]:
    agents = {
        "PSRL": OSBAND_PSRL,
        "PSRL, first step's policy": _FirstStepPSRL(reward_prior=OSBAND_PSRL.reward_prior),
    }
    for label, agent in agents.items():
        yield _make_mean_row(label, "regret", _OSBAND_REGRET, osband(agent, key=key))


def _run_duan_benchmark(key: int) -> Iterator[_Row]:
    for episode_count, published_reward, rewards in zip(DUAN_EPISODES, _DUAN_REWARDS, duan(key=key).T, strict=True):
        yield _make_mean_row("PSRL", f"reward in {episode_count} episodes", published_reward, rewards)


def _run_deep_sea_benchmark(
    agents: Sequence[Agent], sizes: list[int], is_stochastic: bool, key: int
) -> Iterator[_Row]:
    for agent in agents:
        solving_episodes = {}
        with report_progress(len(sizes), "size") as advance:
            for size in sizes:
                episode = deep_sea(agent, size, is_stochastic, key=key, progress=False).item()
                if not np.isnan(episode):
                    solving_episodes[size] = episode
                advance(1)
        yield _Row(agent.label, f"sizes solved of {len(sizes)}", published=np.nan, ours=len(solving_episodes))
        if solving_episodes:
            size = max(solving_episodes)
            yield _Row(agent.label, f"episodes to solve size {size}", published=np.nan, ours=solving_episodes[size])


def _get_total_reward(played: Played) -> Array:
    return played.total_reward


def _make_mean_row(label: str, quantity: str, published_value: float, samples: np.ndarray) -> _Row:
    mean, low, high = map(float, Statistic().compute_estimate(samples))
    return _Row(label, quantity, published_value, mean, low, high)
