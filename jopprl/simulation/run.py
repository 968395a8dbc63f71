"""`Run`: the result of `simulate`."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from jopprl.agents.opportunistic import strip_wrapper_state
from jopprl.estimates.rewards import RewardStatistics
from jopprl.mdp.task import Task
from jopprl.simulation.batch import Curves, FinalState
from jopprl.simulation.episode_step import LoopState
from jopprl.utils import validation
from jopprl.utils.pytrees import Record, replace_fields


class Checkpoint(Record):
    """What `simulate(resume=...)` needs. The leaves of `state` have a leading axis of seeds."""

    state: LoopState
    key_data: Array
    task: Task
    episode_count: int


class Run(Record):
    """The curves of one agent, each [seeds, episodes].

    Attributes:
        regret: `factor * gap`.
        gap: The optimal value at the episode's start state, minus the value of the policy played.
        factor: The raw variation factor.
        exploration: The exploration level.
        memory: With `keep_memory`, the agent's final state, with a leading axis of seeds.
        visits: With `keep_memory`, the visit counts [seeds, S, A], if the agent keeps `Counts`. For transitions
            that change with the step, [seeds, H, S, A].
        policy: With `keep_memory`, the final policy [seeds, H, S] at an exploration level of 0. For a stochastic
            policy, its most probable actions.
        reward_statistics: With `keep_memory`, the statistics of unknown rewards, with a leading axis of seeds.
        metrics: The values [seeds, episodes, ...] of each of the `metrics`, by name.
    """

    regret: Array
    gap: Array
    factor: Array
    exploration: Array
    memory: PyTree = None
    visits: Array | None = None
    policy: Array | None = None
    reward_statistics: RewardStatistics | None = None
    metrics: dict[str, Array] = dataclasses.field(default_factory=dict)
    _checkpoint: Checkpoint | None = None

    @property
    def cumulative_regret(self) -> Array:
        """[seeds, episodes]. It is summed as a tree, which stays accurate over a million episodes."""
        return jnp.cumsum(self.regret, axis=-1)

    @property
    def total_regret(self) -> Array:
        """[seeds]. The last column of `cumulative_regret`: the rounding of `sum` depends on the batch size."""
        return self.cumulative_regret[..., -1]

    def __repr__(self) -> str:
        *_, seed_count, episode_count = self.regret.shape
        total = ""
        if not validation.is_traced(self.regret):  # in NumPy, which compiles nothing
            total = f", mean total regret={np.asarray(self.regret).sum(axis=-1, dtype=float).mean():.4g}"
        return f"Run(seeds={seed_count}, episodes={episode_count}{total})"


def make_run(factors: Array, curves: Curves) -> Run:
    """Return the `Run` with these factors and curves, each [runs, episodes]."""
    return Run(factors * curves.gap, curves.gap, factors, curves.exploration, metrics=curves.metrics)


def attach_final_state(run: Run, final_state: FinalState, key_data: Array, task: Task, episode_count: int) -> Run:
    """Return `run` with the attributes that `keep_memory` adds."""
    return replace_fields(
        run,
        memory=strip_wrapper_state(final_state.state.memory),
        visits=final_state.visits,
        policy=final_state.policy,
        reward_statistics=final_state.state.reward_statistics,
        _checkpoint=Checkpoint(final_state.state, key_data, task, episode_count),
    )


def get_checkpoint(run: Run) -> Checkpoint | None:
    """Return the state from which `run` continues, or None if it was made without `keep_memory`."""
    return run._checkpoint
