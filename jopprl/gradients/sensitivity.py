"""`sensitivity`: the elasticity of the regret in each hyperparameter."""

import warnings
from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy as np
import pandas as pd
from jax import Array
from tqdm import tqdm

from jopprl.agents.base import Agent
from jopprl.compiler import lowering
from jopprl.compiler.jit import to_arrays
from jopprl.gradients import finite_difference, hyperparameters, opportunistic_fields
from jopprl.gradients.finite_difference import GradientEstimate
from jopprl.gradients.parameterization import Coordinates, compute_threshold_scale
from jopprl.simulation.preparation import SimulationConfig, select_device
from jopprl.simulation.problems import MDPSource
from jopprl.utils import devices, validation
from jopprl.utils.intervals import compute_interval
from jopprl.variation import Process

# The distance in position between the points of a curve.
_LOG_SPACING = np.log(2.5)
_LINEAR_SPACING = 0.5
# With `seeds=None`, a row adds batches until its standard error is within the tolerance.
_DEFAULT_SEEDS_PER_BATCH = 128
_MAX_BATCH_COUNT = 64
_ABSOLUTE_TOLERANCE = 0.02
_MIN_SIGNAL_TO_NOISE = 5
_COLUMNS = ["value", "elasticity", "standard_error", "unit", "slope", "seeds"]

_compute_values = jax.jit(Coordinates.compute_values)


class _Point(NamedTuple):
    """The estimates at one value of one entry. The field names are public, as columns and as keys of a curve."""

    value: float
    regret: float
    half_width: float
    elasticity: float
    standard_error: float
    unit: float
    slope: float
    seeds: float

    @property
    def is_noisy(self) -> bool:
        """Whether the standard error exceeds its tolerance. It is false for NaN, which more seeds do not change."""
        return self.standard_error > max(_ABSOLUTE_TOLERANCE, abs(self.elasticity) / _MIN_SIGNAL_TO_NOISE)


@lowering.use_default_promotion()
def sensitivity(
    key: Array | int,
    agent: Agent,
    mdp: MDPSource,
    variation: Process,
    *,
    episodes: int = 1000,
    seeds: int | None = None,
    fields: str | Iterable[str] | None = None,
    smoothing: float = finite_difference.DEFAULT_SMOOTHING,
    neighbours: int = 3,
    device: devices.Device | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """Return a table of how the expected regret responds to each hyperparameter, with the others held fixed.

    Args:
        key, agent, mdp, variation, episodes: As for `simulate`.
        seeds: The number of seeds for each row. By default a row uses from 128 to 8,192, until its standard error
            is under 0.02 or a fifth of its elasticity. A row with a larger standard error causes a warning.
        fields: The names of the hyperparameters to vary. By default all, with the default thresholds.
        smoothing: As for `expected_regret`.
        neighbours: The number of additional values to evaluate on each side, for `jp.plot.sensitivity`. The table
            needs none.
        device: As for `simulate`.
        progress: Whether to show a progress bar.

    Returns:
        A row for each scalar in the agent, with its `value`, the derivative of the regret in it (`slope`), and the
        `elasticity` with its `standard_error`: the percent change in regret when the value rises by 1% of its
        `unit`. The unit is the value itself, except for a value of 0 and for a threshold, whose unit is half the
        distance between the default thresholds. `seeds` is the number of seeds that the row used.
        `attrs["curves"]` holds the points that the plot draws.

    >>> mdp, demand = jp.envs.river_swim(), jp.variation.Binary()
    >>> table = jp.sensitivity(0, jp.UCRL2(0.3), mdp, demand, episodes=100, seeds=512, progress=False)
    >>> table.elasticity.abs().idxmax()
    'scale'
    """
    if seeds is None:
        seeds_per_batch = _DEFAULT_SEEDS_PER_BATCH
        max_batch_count = _MAX_BATCH_COUNT
    else:
        seeds_per_batch = validation.check_integer("seeds", seeds, minimum=2)
        max_batch_count = 1
    smoothing = finite_difference.check_positive_scalar("smoothing", smoothing)
    neighbours = validation.check_integer("neighbours", neighbours, minimum=0, maximum=1000)
    field_names = hyperparameters.normalize_fields(fields)
    agent = opportunistic_fields.fill_requested_thresholds(agent, variation, field_names)

    rows: dict[str, _Point] = {}
    curves = {}
    runs_per_batch = finite_difference.MAX_RUNS_PER_SEED * seeds_per_batch
    with select_device(device, agent, [mdp], episodes, runs_per_batch, times=2 * neighbours + 1):
        key, agent, config = finite_difference.prepare_perturbed_runs(
            key, agent, mdp, variation, episodes, seeds_per_batch
        )
        names = hyperparameters.list_entry_names(agent)
        threshold_scale = compute_threshold_scale(agent, variation)
        entry_indices = np.flatnonzero(hyperparameters.select_entries(agent, field_names))
        for entry_index in tqdm(entry_indices, desc=f"Sensitivity of {agent.label}", disable=not progress):
            is_free = np.arange(len(names)) == entry_index
            coordinates = jax.device_get(Coordinates.from_agent(to_arrays(agent), is_free, threshold_scale))
            offsets = _list_offsets(coordinates, entry_index, neighbours)
            points = []
            for offset in offsets:
                batch_limit = max_batch_count if offset == 0 else 1
                points.append(
                    _estimate_point(key, config, coordinates, entry_index, offset, smoothing, batch_limit)
                )
            rows[names[entry_index]] = points[offsets.index(0)]
            curves[names[entry_index]] = {
                "logarithmic": bool(coordinates.is_logarithmic[entry_index] and points[0].value > 0),
                "points": [point._asdict() for point in points],
            }

    noisy_names = [name for name, row in rows.items() if row.is_noisy]
    if noisy_names:
        message = f"The elasticity of {', '.join(noisy_names)} is mostly noise. Increase seeds or smoothing"
        warnings.warn(message, stacklevel=3)
    table = pd.DataFrame(list(rows.values()), index=list(rows)).rename_axis("hyperparameter")
    table = table[_COLUMNS].astype({"seeds": int})
    table.attrs["curves"] = curves
    return table


def _list_offsets(coordinates: Coordinates, entry_index: int, neighbour_count: int) -> list[float]:
    """Return the distinct positions of one entry at which its curve is evaluated, in ascending order."""
    spacing = _LOG_SPACING if coordinates.is_logarithmic[entry_index] else _LINEAR_SPACING
    offsets = np.arange(-neighbour_count, neighbour_count + 1) * spacing
    offsets = offsets.clip(coordinates.min_position[entry_index], coordinates.max_position[entry_index])
    return np.unique(offsets).tolist()


def _estimate_point(
    key: Array,
    config: SimulationConfig,
    coordinates: Coordinates,
    entry_index: int,
    offset: float,
    smoothing: float,
    max_batch_count: int,
) -> _Point:
    """Estimate the point with one entry at position `offset`. The batch count doubles while the point is noisy."""
    is_varied = np.arange(len(coordinates.unit)) == entry_index
    position = np.where(is_varied, offset, 0).astype(coordinates.unit.dtype)
    case = finite_difference.Case.from_coordinates(config, coordinates)
    estimates = [finite_difference.estimate_gradient(key, case, coordinates, position, smoothing)]
    while True:
        point = _summarize_estimates(estimates, coordinates, entry_index, position)
        batch_count = len(estimates)
        if not point.is_noisy or batch_count >= max_batch_count:
            return point
        for batch_index in range(batch_count, 2 * batch_count):
            batch_key = jax.random.fold_in(key, batch_index)
            estimates.append(finite_difference.estimate_gradient(batch_key, case, coordinates, position, smoothing))


def _summarize_estimates(
    estimates: list[GradientEstimate], coordinates: Coordinates, entry_index: int, position: np.ndarray
) -> _Point:
    """Pool the seeds of all `estimates` into one point."""
    regrets = np.concatenate([estimate.regret for estimate in estimates]).astype(float)
    gradients = np.concatenate([estimate.gradient for estimate in estimates]).astype(float)
    derivatives = gradients[:, entry_index]
    regret = compute_interval(regrets)

    unit = float(coordinates.unit[entry_index])
    if coordinates.is_logarithmic[entry_index]:
        unit = unit * np.exp(position[entry_index])
    mean_regret = regret.mean or np.nan  # a regret of 0 has no percent change
    elasticity = derivatives.mean() / mean_regret
    # The delta method, for a ratio of means.
    standard_error = np.std(derivatives - elasticity * regrets, ddof=1) / mean_regret / np.sqrt(len(regrets))
    return _Point(
        value=float(_compute_values(coordinates, position)[entry_index]),
        regret=float(regret.mean),
        half_width=float(regret.half_width),
        elasticity=float(elasticity),
        standard_error=float(standard_error),
        unit=float(unit),
        slope=float(derivatives.mean() / unit),
        seeds=float(len(regrets)),
    )
