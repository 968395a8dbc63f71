"""Gradients of the real agent's regret, from antithetic pairs of runs with common random numbers.

This is Gaussian smoothing, with a least-squares fit in place of the sample mean. Each seed runs at two or three
positions, its variants: plus a perturbation, minus the same perturbation, and optionally unperturbed.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jopprl.agents.base import Agent
from jopprl.compiler.programs import prepare_call
from jopprl.gradients.parameterization import Coordinates
from jopprl.simulation import diagnostics, executor, preparation
from jopprl.simulation.factors import draw_factors
from jopprl.simulation.preparation import SimulationConfig
from jopprl.simulation.problems import MDPSource
from jopprl.simulation.streams import Stream, make_run_keys
from jopprl.utils import validation
from jopprl.utils.pytrees import Range
from jopprl.variation import Process

DEFAULT_SMOOTHING = 0.2
MAX_RUNS_PER_SEED = 3


class GradientEstimate(NamedTuple):
    """Per-seed terms, whose means over the seeds are the estimates.

    Attributes:
        regret: The total regret [seeds].
        gradient: Its gradient [seeds, entries] in the position.
    """

    regret: Array
    gradient: Array


class Case(NamedTuple):
    """Runs on one MDP under one process, at any positions.

    Attributes:
        config: The validated arguments of the runs.
        coordinates: Those of the agent with this process's default thresholds filled in.
        entry_indices: The index in `coordinates` of each entry of a position. Its other entries are 0.
    """

    config: SimulationConfig
    coordinates: Coordinates
    entry_indices: np.ndarray

    @classmethod
    def from_coordinates(cls, config: SimulationConfig, coordinates: Coordinates) -> Self:
        """Return the case whose positions have all the entries of `coordinates`."""
        return cls(config, coordinates, np.arange(len(coordinates.unit)))

    def prepare_runs(self, key: Array, placeholders: Array | np.ndarray) -> Callable[[Any], Array]:
        """Return the map from positions [variants, seeds, entries] like `placeholders` to their total regrets."""
        variant_count, seed_count, _ = placeholders.shape
        seed_indices = np.tile(np.arange(seed_count, dtype=np.int32), variant_count)

        def list_runs(positions: Array | np.ndarray) -> tuple[np.ndarray, Array]:
            xp = validation.get_array_module(positions)
            return seed_indices, xp.asarray(positions).reshape(len(seed_indices), -1)

        shared = key, self.coordinates, self.entry_indices
        run_variants = executor.prepare_runs(
            _run_variants, list_runs(placeholders), shared, self.coordinates.agent, self.config
        )

        def compute_total_regrets(positions: Array | np.ndarray) -> Array:
            factors, total_regrets = run_variants(list_runs(positions))
            total_regrets = total_regrets.reshape(variant_count, seed_count)
            diagnostics.check_results(factors[:seed_count], total_regrets)
            return total_regrets

        return compute_total_regrets


def prepare_perturbed_runs(
    key: Array | int, agent: Agent, mdp: MDPSource, variation: Process, episodes: int, seeds: int
) -> tuple[Array, Agent, SimulationConfig]:
    """Call `prepare_simulation` with a memory estimate that includes each seed's two perturbed runs."""
    return preparation.prepare_simulation(
        key, agent, mdp, variation, episodes, seeds, runs_per_seed=MAX_RUNS_PER_SEED
    )


def check_positive_scalar(name: str, value: float) -> float:
    """Return `value` as a float or a traced scalar. Raise ValueError unless it is one number above 0."""
    value = Range(0, open_low=True).check_value(name, value)
    if jnp.ndim(value):
        raise ValueError(f"{name} must be one number, got shape {jnp.shape(value)}")
    return value


def estimate_gradient(
    key: Array,
    case: Case,
    coordinates: Coordinates,
    position: Array | np.ndarray,
    smoothing: Array | float,
    include_center: bool = True,
) -> GradientEstimate:
    """Estimate the regret and its gradient at `position` [entries], from two or three runs for each seed."""
    # The sampling compiles while the runs are traced.
    sampling_args = key, coordinates, position, smoothing
    shape = (3 if include_center else 2, case.config.seeds)
    sample_positions = prepare_call(_sample_positions, *sampling_args, shape=shape)
    placeholders: Any = np.zeros((*shape, len(position)), position.dtype)
    if validation.is_traced(sampling_args, case):  # so that the runs are traced too
        placeholders = jnp.zeros_like(placeholders)
    compute_total_regrets = case.prepare_runs(key, placeholders)

    positions = sample_positions(*sampling_args)
    return _fit_gradient(positions, compute_total_regrets(positions), coordinates.is_logarithmic)


def _sample_positions(
    key: Array, coordinates: Coordinates, center: Array, smoothing: Array, *, shape: tuple[int, int]
) -> Array:
    """Return positions [variants, seeds, entries] around `center`, with standard deviation `smoothing`."""
    variant_count, seed_count = shape

    def sample_perturbation(run_key: Array) -> Array:
        perturbation_key = jax.random.fold_in(run_key, Stream.PERTURBATION.value)
        return smoothing * jax.random.normal(perturbation_key, center.shape)

    signs = jnp.array([1, -1, 0][:variant_count])[:, None, None]
    perturbations = jax.vmap(sample_perturbation)(make_run_keys(key, jnp.arange(seed_count)))
    # On a bound, one run of each pair is clipped back to `center`, so the difference is one-sided.
    return coordinates.clip_position(center + signs * perturbations)


def _run_variants(
    runs: tuple[Array, Array], shared: tuple[Array, Coordinates, Array], config: SimulationConfig
) -> tuple[Array, Array]:
    """Return the factors [runs, episodes] and the total regrets [runs], given each run's seed index and position.

    A seed's variants share its key and its factors.
    """
    seed_indices, positions = runs
    key, coordinates, entry_indices = shared
    zeros = jnp.zeros((len(positions), len(coordinates.unit)))
    positions = coordinates.clip_position(zeros.at[:, entry_indices].set(positions))
    keys = make_run_keys(key, seed_indices)
    factors = draw_factors(keys, config.variation, episodes=config.episodes)
    agents = jax.vmap(coordinates.make_agent)(positions)
    return factors, executor.run_in_batches(keys, agents, config.problem, factors).total_regret


@jax.default_matmul_precision("highest")
def _fit_gradient(positions: Array, total_regrets: Array, is_logarithmic: Array) -> GradientEstimate:
    """Regress each antithetic pair's difference in regret on its difference in position.

    Args:
        positions: [variants, seeds, entries]. Without an unperturbed variant, the estimated regret is the smoothed
            one: the mean of each pair.
        total_regrets: [variants, seeds].
        is_logarithmic: The mask [entries] of the logarithmic coordinates.
    """
    xp = validation.get_array_module(positions, total_regrets, is_logarithmic)
    positions, total_regrets, is_logarithmic = map(xp.asarray, (positions, total_regrets, is_logarithmic))
    has_center = len(positions) == 3
    if has_center:
        # Regress on the relative change in value. In its logarithm, a one-sided derivative has an error of 15%.
        positions = xp.where(
            is_logarithmic, xp.expm1(xp.where(is_logarithmic, positions - positions[2], 0)), positions
        )
    position_differences = positions[0] - positions[1]
    regret_differences = total_regrets[0] - total_regrets[1]
    seed_count, entry_count = position_differences.shape

    root_mean_square = xp.sqrt(xp.mean(position_differences**2, axis=0))
    is_constant = root_mean_square == 0
    feature_scale = xp.where(is_constant, 1, root_mean_square)
    features = position_differences / feature_scale

    # With enough seeds, a joint fit keeps one entry's large derivative from adding noise to the others.
    if seed_count >= 2 * entry_count:
        gram = features.T @ features / seed_count + xp.diag(is_constant)
        weights = xp.linalg.lstsq(gram, features.T)[0].T
        coefficients = xp.mean(weights * regret_differences[:, None], axis=0)
        residuals = (regret_differences - (features * coefficients).sum(axis=1))[:, None]
    else:
        weights = features
        coefficients = xp.mean(features * regret_differences[:, None], axis=0)
        residuals = regret_differences[:, None] - features * coefficients

    regret = total_regrets[2] if has_center else total_regrets.mean(axis=0)
    return GradientEstimate(regret, (coefficients + weights * residuals) / feature_scale)
