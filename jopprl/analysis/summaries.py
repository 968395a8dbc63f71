"""Tables of mean regret, paired comparisons, and the best point of a grid."""

import warnings
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from numpy.typing import ArrayLike

from jopprl.analysis.columns import INTERVAL_SUFFIXES, PERCENTAGE_COLUMNS, USER_COLUMNS, name_estimates
from jopprl.analysis.grid_axes import has_no_effect
from jopprl.results.schema import LABELS, Results, get_final_values, get_grid_names, to_dataset
from jopprl.utils import validation
from jopprl.utils.intervals import (
    Estimate,
    Statistic,
    compute_interval,
    compute_percentile_interval,
    compute_ratio_interval,
)
from jopprl.utils.names import make_unique_name

# `DataFrame.pivot` drops `attrs`, so in a pivot only its name keeps a metric from being formatted as a percentage.
_RESERVED_METRIC_NAMES = (*LABELS, "seeds", *PERCENTAGE_COLUMNS)


class SeedSplit(NamedTuple):
    """Masks of the finished runs that select a grid point, and of those that evaluate it."""

    is_selection: xr.DataArray
    is_evaluation: xr.DataArray


def summary(
    results: Results, of: str = "regret", *, statistic: str = "mean", bootstrap: bool = False
) -> pd.DataFrame:
    """The mean total `regret` of each cell, with its 95% interval and the number of `seeds`.

    A cell is one agent, problem and process at one grid point.

    Args:
        results: A sweep's results, any selection from them, or a dict of runs.
        of: The name of a metric, whose last value replaces the regret. If it is the name of a built-in column,
            such as `seeds` or `reduction`, the metric's column gets the suffix ` (metric)`.
        statistic: "mean", "median", or "iqm" for the mean of the middle half of the seeds.
        bootstrap: Whether a mean has the bootstrap's interval, as the other statistics do, and not Student's.

    >>> run = jp.simulate(0, jp.OppUCRL2(scale=0.1), jp.envs.river_swim(), jp.variation.Binary())
    >>> list(jp.summary({"mine": run}))
    ['agent', 'regret', 'regret_low', 'regret_high', 'seeds']
    """
    values = get_final_values(results, of)
    (name,) = name_estimates([of], _RESERVED_METRIC_NAMES, "metric")
    columns = make_estimate_columns(name, Statistic(statistic, bootstrap).compute_estimate(values))
    return _build_table(values, columns, user_columns=[] if of == "regret" else [name])


def compare(
    results: Results, agent: str, baseline: str, *, statistic: str = "mean", bootstrap: bool = False
) -> pd.DataFrame:
    """How much less regret `agent` has than `baseline` in each cell, paired by seed.

    `difference` is the agent's regret minus the baseline's, and `reduction` is the fraction of the baseline's
    regret that the agent saves. Each has a 95% interval. `statistic` and `bootstrap` are as for `summary`.

    >>> arguments = jp.envs.river_swim(), jp.variation.Binary()
    >>> runs = {scale: jp.simulate(0, jp.OppUCRL2(float(scale)), *arguments) for scale in ("0.1", "10")}
    >>> bool(jp.compare(runs, "0.1", baseline="10").reduction_low.item() > 0)
    True
    """
    totals = get_final_values(results)
    estimator = Statistic(statistic, bootstrap)
    if "candidate" in totals.dims:
        raise ValueError("Each agent in results has its own grid. Select grid points first: jp.as_ranked(results)")
    labels = np.atleast_1d(totals.agent).tolist()
    for label in (agent, baseline):
        if label not in labels:
            raise validation.make_unknown_name_error("agent", label, labels)

    agent_totals = totals.sel(agent=agent)
    baseline_totals = totals.sel(agent=baseline)
    is_paired = agent_totals.notnull().values & baseline_totals.notnull().values
    agent_totals = agent_totals.where(is_paired)
    baseline_totals = baseline_totals.where(is_paired)
    difference, ratio = _estimate_difference_and_ratio(
        agent_totals.values.astype(float), baseline_totals.values.astype(float), estimator
    )
    statistics = {
        "regret": estimator.compute_value(agent_totals),
        "baseline_regret": estimator.compute_value(baseline_totals),
        **make_estimate_columns("difference", difference),
        **make_estimate_columns("reduction", Estimate(1 - ratio.centre, 1 - ratio.high, 1 - ratio.low)),
    }

    # After `at_best`, each agent has its own value of a grid axis.
    baseline_columns = {}
    for name in totals.coords:
        if name != "agent" and "agent" in totals[name].dims:
            column_name = make_unique_name(f"baseline_{name}", statistics, "grid")
            baseline_columns[column_name] = baseline_totals[name].broadcast_like(baseline_totals.count("seed"))
    columns = {"baseline": baseline, **baseline_columns, **statistics}
    return _build_table(agent_totals, columns, user_columns=list(baseline_columns))


def best(
    results: xr.Dataset, choose_on: Sequence[int] | None = None, *, statistic: str = "mean", bootstrap: bool = False
) -> pd.DataFrame:
    """Each agent's best grid point for each problem and factor, with its regret on seeds that did not select it.

    Args:
        results: A sweep's results. A grid over the parameters of a problem or a process is not searched.
        choose_on: The seeds that select. By default they are the later half of each grid point's seeds.
        statistic, bootstrap: As for `summary`. The statistic also selects the grid point.

    >>> arguments = jp.UCRL2(), jp.envs.river_swim(), jp.variation.Binary()
    >>> results = jp.sweep(0, *arguments, grid={"scale": [0.1, 1]}, episodes=100, seeds=8)
    >>> jp.best(results)[["agent", "scale", "seeds"]].values.tolist()
    [['UCRL2', 0.1, 4]]
    """
    best_runs = at_best(to_dataset(results)[["total_regret"]], choose_on, statistic=statistic)
    return summary(best_runs, statistic=statistic, bootstrap=bootstrap)


def at_best(results: xr.Dataset, choose_on: Sequence[int] | None = None, *, statistic: str = "mean") -> xr.Dataset:
    """The runs that `best` reports, for `compare` and the figures. A hyperparameter with no effect reads NaN."""
    totals = to_dataset(results).total_regret
    is_selection, is_evaluation = split_seeds(totals, choose_on)
    axes = get_grid_names(results, of="agent")
    if not axes:
        raise ValueError("These results have no grid over an agent's hyperparameters to select from")

    is_eligible = is_selection.any("seed") & is_evaluation.any("seed")
    ineligible_count = int((totals.notnull().any("seed") & ~is_eligible).sum())
    if ineligible_count:
        warnings.warn(
            f"{ineligible_count:,} grid points are left out: each needs a selection seed and an evaluation seed",
            stacklevel=2,
        )

    regrets = reduce_seeds(totals.where(is_selection & is_eligible), Statistic(statistic))
    best_indices = regrets.fillna(np.inf).argmin(axes)
    assert isinstance(best_indices, dict)  # since `axes` is a list
    is_reported = (is_evaluation & is_eligible).isel(best_indices).reset_coords(drop=True)
    is_seed_reported = is_reported.any([dim for dim in is_reported.dims if dim != "seed"])
    best_runs = results.isel(best_indices).where(is_reported).isel(seed=is_seed_reported.values)

    for axis in axes:
        is_arbitrary = has_no_effect(totals, axis, keep_dims=set(totals.dims) - {*axes, "seed"})
        if is_arbitrary.any():
            best_runs[axis] = best_runs[axis].where(~is_arbitrary)
    return best_runs


def split_seeds(totals: xr.DataArray, choose_on: Sequence[int] | None = None) -> SeedSplit:
    """Split the finished runs into those that select a grid point and those that evaluate it.

    The selection seeds are `choose_on`, or else those that the leaderboard marks `set_aside`, or else the
    later half.
    """
    seeds = np.atleast_1d(totals.seed).tolist()
    if len(seeds) < 2:
        raise ValueError("results must have at least two seeds: one to select a grid point and one to evaluate it")
    if choose_on is not None and not set() < set(choose_on) < set(seeds):
        raise ValueError(f"choose_on must be some of the {len(seeds)} seeds and not all, got {choose_on!r:.60}")
    is_finished = totals.notnull()
    # Each grid point splits its own seeds, since an extended or unfinished sweep gives some points fewer.
    is_selection = is_finished.cumsum("seed") > (is_finished.sum("seed") + 1) // 2
    if choose_on is not None:
        is_selection = totals.seed.isin(choose_on)
    elif "set_aside" in totals.coords:
        is_selection = xr.where(totals.set_aside.any("seed"), totals.set_aside, is_selection)
    return SeedSplit(is_finished & is_selection, is_finished & ~is_selection)


def reduce_seeds(totals: xr.DataArray, statistic: Statistic) -> xr.DataArray:
    """Return the `statistic` of `totals` along `seed`."""
    return xr.apply_ufunc(statistic.compute_value, totals, input_core_dims=[["seed"]])


def make_estimate_columns(name: str, estimate: Estimate) -> dict[str, ArrayLike]:
    """Return the columns `name`, `name_low` and `name_high`."""
    return {name + suffix: value for suffix, value in zip(INTERVAL_SUFFIXES, estimate, strict=True)}


def _estimate_difference_and_ratio(
    agent_totals: np.ndarray, baseline_totals: np.ndarray, statistic: Statistic
) -> tuple[Estimate, Estimate]:
    """Estimate agent - baseline and agent / baseline from totals [..., seeds] that are paired by seed."""
    if not statistic.bootstrap:
        difference = compute_interval(agent_totals - baseline_totals)
        ratio, ratio_low, ratio_high = compute_ratio_interval(agent_totals, baseline_totals)
        return (
            Estimate(difference.mean, difference.low, difference.high),
            Estimate(ratio, np.maximum(ratio_low, 0), ratio_high),
        )
    estimates = (statistic.compute_value(agent_totals), statistic.compute_value(baseline_totals))
    resamples = (
        statistic.compute_resampled_values(agent_totals),
        statistic.compute_resampled_values(baseline_totals),
    )
    with np.errstate(invalid="ignore", divide="ignore"):
        return (
            compute_percentile_interval(np.subtract(*estimates), np.subtract(*resamples)),
            compute_percentile_interval(np.divide(*estimates), np.divide(*resamples)),
        )


def _build_table(totals: xr.DataArray, columns: Mapping[str, ArrayLike], user_columns: list[str]) -> pd.DataFrame:
    """Return a row for each cell of `totals` that has runs: its labels, then `columns`, then its seed count.

    Args:
        totals: [..., seeds].
        columns: Values that broadcast to the shape of the cells.
        user_columns: Those of `columns` whose names come from the user, as the names of grid axes do.
    """
    seed_counts = totals.count("seed")
    columns = {**columns, "seeds": seed_counts}
    label_columns: dict[str, ArrayLike] = {}
    for name in dict.fromkeys([*LABELS, *seed_counts.dims, *seed_counts.coords]):
        if name in seed_counts.coords and name != "episode":
            column_name = make_unique_name(str(name), [*columns, *label_columns], "grid")
            label_columns[column_name] = seed_counts[name].broadcast_like(seed_counts)
    flat_columns = {
        name: np.broadcast_to(values, seed_counts.shape).ravel()
        for name, values in (label_columns | columns).items()
    }
    table = pd.DataFrame(flat_columns)[flat_columns["seeds"] > 0].reset_index(drop=True)

    built_in_labels = list(LABELS)
    if "candidate" in seed_counts.dims:
        built_in_labels += ["candidate", "setting", "at_edge"]
    table.attrs[USER_COLUMNS] = [name for name in label_columns if name not in built_in_labels] + user_columns
    return table
