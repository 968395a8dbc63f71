"""The objective of `tune`: the regret of one set of hyperparameters on every pair of an MDP and a process."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jopprl.agents.base import Agent
from jopprl.compiler.dependencies import find_used_leaves
from jopprl.compiler.jit import to_arrays, use_fingerprint
from jopprl.gradients import finite_difference, hyperparameters, opportunistic_fields
from jopprl.gradients.finite_difference import Case, GradientEstimate
from jopprl.gradients.opportunistic_fields import LeafPath
from jopprl.gradients.parameterization import Coordinates, compute_threshold_scale
from jopprl.simulation import executor
from jopprl.simulation.batch import broadcast_agent
from jopprl.simulation.preparation import SimulationConfig
from jopprl.simulation.problems import MDPSource
from jopprl.simulation.streams import make_run_keys
from jopprl.variation import Process

_ZERO_UNIT_MULTIPLIER = 1e-3  # see `Coordinates.from_agent`


class Objective(NamedTuple):
    """The cases on which an agent is tuned.

    Attributes:
        agent: The initial agent. All cases share its hyperparameters.
        coordinates: The coordinates whose origin is `agent`.
        is_free: The mask [entries] of the tuned entries.
        cases: One for each pair of an MDP and a process.
    """

    agent: Agent
    coordinates: Coordinates
    is_free: np.ndarray
    cases: list[Case]

    @property
    def seeds_per_batch(self) -> int:
        return self.cases[0].config.seeds

    @property
    def runs_per_batch(self) -> int:
        """The number of runs in one call of `compare_positions` or `estimate_gradient`."""
        return 2 * self.seeds_per_batch * len(self.cases)

    def compare_positions(self, key: Array, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Return the total regret [2, cases, seeds] at two positions [entries], with common random numbers."""
        positions = np.stack([first, second])[:, None].repeat(self.seeds_per_batch, axis=1)
        total_regrets = [case.prepare_runs(key, positions)(positions) for case in self.cases]
        return np.stack(total_regrets, axis=1).astype(float)

    def estimate_gradient(
        self, key: Array, coordinates: Coordinates, position: Array | np.ndarray, smoothing: Array | float
    ) -> GradientEstimate:
        """Return the smoothed regret [cases, seeds] and its gradient [cases, seeds, entries] at `position`.

        The perturbed positions are clipped to the box of `coordinates`.
        """
        estimates = []
        for case_index, case in enumerate(self.cases):
            case_key = jax.random.fold_in(key, case_index) if case_index else key
            estimates.append(
                finite_difference.estimate_gradient(
                    case_key, case, coordinates, position, smoothing, include_center=False
                )
            )
        return _stack_estimates(estimates)


def make_objective(
    key: Array | int,
    agent: Agent,
    mdps: Sequence[MDPSource],
    variations: Sequence[Process],
    episodes: int,
    seeds: int,
    fields: list[str] | None,
) -> tuple[Array, Objective]:
    """Validate the arguments of `tune`, and return `key` as a PRNG key, and the objective."""
    # Default thresholds are in each factor's own units, so several processes cannot share them.
    shares_thresholds = len(variations) == 1
    if shares_thresholds:
        agent = opportunistic_fields.fill_requested_thresholds(agent, variations[0], fields)
    simulations = [
        finite_difference.prepare_perturbed_runs(key, agent, mdp, variation, episodes, seeds)
        for mdp, variation in itertools.product(mdps, variations)
    ]
    key, first_agent, _ = simulations[0]
    shared_agent = first_agent if shares_thresholds else agent

    is_free = hyperparameters.select_entries(shared_agent, fields)
    threshold_scale = compute_threshold_scale(shared_agent, variations[0])
    if fields is None:
        is_free = is_free & _find_used_entries(shared_agent, simulations)
        if not is_free.any():
            raise ValueError(f"No hyperparameter of {agent.label} affects the regret on this mdp and variation")

    def make_coordinates(agent: Agent, is_free: np.ndarray) -> Coordinates:
        return Coordinates.from_agent(to_arrays(agent), is_free, threshold_scale, _ZERO_UNIT_MULTIPLIER)

    cases = []
    for _, case_agent, config in simulations:
        case_entries = _list_entries(case_agent)
        shared_indices = np.array([case_entries.index(entry) for entry in _list_entries(shared_agent)])
        is_free_in_case = np.isin(np.arange(len(case_entries)), shared_indices[is_free])
        cases.append(Case(config, make_coordinates(case_agent, is_free_in_case), shared_indices))
    return key, Objective(shared_agent, make_coordinates(shared_agent, is_free), is_free, cases)


def to_nonempty_list[Item](name: str, argument: Item | Sequence[Item] | Mapping[str, Item]) -> list[Item]:
    """Convert one item, a list, a tuple or the values of a mapping to a list. `name` is for the error message."""
    items: list
    if isinstance(argument, Mapping):
        items = list(argument.values())
    elif isinstance(argument, list | tuple):
        items = list(argument)
    else:
        items = [argument]
    if not items:
        raise ValueError(f"{name} must be one, a list or a dict, got an empty {type(argument).__name__}")
    return items


@jax.jit
def _stack_estimates(estimates: list[GradientEstimate]) -> GradientEstimate:
    return jax.tree.map(lambda *arrays: jnp.stack(arrays), *estimates)


def _list_entries(agent: Agent) -> list[tuple[LeafPath, int]]:
    """Return each entry's leaf path and flat index in that leaf."""
    leaves = hyperparameters.list_leaves(agent)
    return [(leaf.path, index) for leaf in leaves for index in range(np.size(leaf.value))]


def _find_used_entries(shared_agent: Agent, simulations: list[tuple[Array, Agent, SimulationConfig]]) -> np.ndarray:
    """Return the mask [entries] of the tunable entries that some simulation reads.

    Any other, such as a prior on rewards that are known, would follow a random walk under the optimizer.
    """
    used_paths = set().union(*(_find_used_paths(*simulation) for simulation in simulations))
    leaf_mask = [leaf.is_tunable and leaf.path in used_paths for leaf in hyperparameters.list_leaves(shared_agent)]
    return hyperparameters.expand_leaf_mask(shared_agent, leaf_mask)


def _find_used_paths(key: Array, agent: Agent, config: SimulationConfig) -> set[LeafPath]:
    """Return the paths of the agent's leaves from which the gaps of a run are computed."""

    def compute_gaps(agent: Agent) -> Array:
        keys = make_run_keys(key, jnp.arange(1))
        problem = jax.device_put(config.problem)
        return executor.run_in_batches(keys, broadcast_agent(1, agent), problem, jnp.ones((1, 2))).gap

    with use_fingerprint(config.fingerprint):
        leaf_mask = find_used_leaves(compute_gaps, to_arrays(agent))
    return {leaf.path for leaf in itertools.compress(hyperparameters.list_leaves(agent), leaf_mask)}
