"""Ranking agents by the geometric mean of their regret over problems and factors."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import xarray as xr

from jopprl.analysis.columns import USER_COLUMNS, name_estimates
from jopprl.analysis.grid_axes import is_applicable
from jopprl.analysis.grid_points import GridValue, OneOrManyResults, stack_grid_points
from jopprl.analysis.summaries import make_estimate_columns, reduce_seeds, split_seeds
from jopprl.results.schema import get_grid_names
from jopprl.utils.intervals import Estimate, Statistic, compute_interval, compute_percentile_interval

type _Selection = dict[str, GridValue]


def rank(
    results: OneOrManyResults,
    choose_on: Sequence[int] | None = None,
    *,
    statistic: str = "mean",
    bootstrap: bool = False,
) -> pd.DataFrame:
    """A row for each agent, best first, by the geometric mean over problems and factors of its total regret.

    Args:
        results: A sweep's or the leaderboard's results, a dict of runs, or a list of those with the same problems.
        choose_on: The seeds that select each agent's grid point. The other seeds evaluate it. By default the
            later half selects. If no agent has several grid points, all seeds evaluate.
        statistic, bootstrap: As for `summary`.

    Returns:
        The `agent`, and its `regret` with a 95% interval. With a grid, also its best single grid point as
        `setting`, whether that is `at_edge` of the values tried, and its regret when `tuned` for each problem.

    >>> arguments = [jp.UCRL2(), jp.PSRL()], jp.envs.river_swim(), jp.variation.Binary()
    >>> results = jp.sweep(0, *arguments, grid={"UCRL2": {"scale": [0.1, 1]}}, episodes=100, seeds=8)
    >>> jp.rank(results)[["agent", "setting", "at_edge"]].values.tolist()
    [['UCRL2', 'scale=0.1', True], ['PSRL', '', False]]
    """
    data = _RankingData.from_results(results, Statistic(statistic, bootstrap))
    rows = [
        {
            "agent": shared.agent.item(),
            "setting": shared.setting.item(),
            "at_edge": shared.at_edge.item(),
            **make_estimate_columns("regret", data.compute_score(shared)),
            **make_estimate_columns("tuned", data.compute_score(tuned)),
            "seeds": int(shared.total_regret.count("seed").min()),
        }
        for shared, tuned in data.select_grid_points(choose_on)
    ]
    table = pd.DataFrame(rows).sort_values("regret", ignore_index=True, kind="stable")
    if data.runs.sizes["candidate"] == 1 or len(data.list_problems()) == 1:  # `tuned` equals `regret`
        table = table.drop(columns=["tuned", "tuned_low", "tuned_high"])
    if not table.setting.any():
        table = table.drop(columns=["setting", "at_edge"])
    return table


def by_problem(
    results: OneOrManyResults,
    choose_on: Sequence[int] | None = None,
    *,
    statistic: str = "mean",
    bootstrap: bool = False,
) -> pd.DataFrame:
    """Agents by problems, in the order of `rank` and at its grid points. `jp.tables` sets each minimum in bold.

    A cell is the geometric mean over the factors. Its interval is in the columns that end in `_low` and `_high`.
    A problem whose name another column has gets the suffix ` (problem)`.
    """
    data = _RankingData.from_results(results, Statistic(statistic, bootstrap))
    labels, selections = zip(*data.list_problems(), strict=True)
    column_names = name_estimates(labels, ["agent"], "problem")
    agent_runs = [selected.shared for selected in data.select_grid_points(choose_on)]
    rows = []
    for runs in sorted(agent_runs, key=lambda runs: data.compute_score(runs).centre):
        row = {"agent": runs.agent.item()}
        for name, selection in zip(column_names, selections, strict=True):
            row |= make_estimate_columns(name, data.compute_score(runs, selection))
        rows.append(row)
    table = pd.DataFrame(rows)
    table.attrs |= {"bold": "min", "by_problem": True, USER_COLUMNS: column_names}
    return table


def as_ranked(
    results: OneOrManyResults, choose_on: Sequence[int] | None = None, *, statistic: str = "mean"
) -> xr.Dataset:
    """The runs that `rank` evaluates, for `compare` and the figures: each agent at its best single grid point."""
    data = _RankingData.from_results(results, Statistic(statistic), keep_curves=True)
    agent_runs = [
        selected.shared.drop_vars(["at_edge", "set_aside"]) for selected in data.select_grid_points(choose_on)
    ]
    return xr.concat(agent_runs, "agent", coords=["setting"], join="outer")


def estimate_geometric_mean(
    totals: xr.DataArray,
    baseline_totals: xr.DataArray | None = None,
    statistic: Statistic | None = None,
    floor: xr.DataArray | float = 1e-30,
) -> Estimate:
    """Return the geometric mean of the cells' regrets, with an interval that keeps the pairing of runs by seed.

    One cell has the interval of `Statistic.compute_estimate`, as in every other table. For several, Student's
    interval is on each seed's first-order effect on the logarithm.

    Args:
        totals: The total regret of each run. Each index of the dimensions other than `seed` is a cell.
        baseline_totals: If given, the result is the ratio of the two geometric means.
        statistic: What reduces the seeds of a cell. By default the mean.
        floor: The value that replaces a cell's regret if that is 0.
    """
    statistic = statistic or Statistic()
    cells = totals.transpose(..., "seed").values.reshape(-1, totals.sizes["seed"])
    cells = cells[~np.isnan(cells).all(axis=1)]
    if baseline_totals is None and len(cells) == 1:
        return Estimate(*map(float, statistic.compute_estimate(cells[0])))

    log_means = _compute_log_means(totals, statistic, floor)
    if baseline_totals is not None:
        log_means = log_means - _compute_log_means(baseline_totals, statistic, floor)
    log_mean = log_means[0]
    replicates = log_means[1:]
    if statistic.bootstrap:
        return Estimate(*np.exp(compute_percentile_interval(log_mean, replicates)))
    half_width = compute_interval(replicates).half_width
    return Estimate(*np.exp([log_mean, log_mean - half_width, log_mean + half_width]))


def _compute_log_means(totals: xr.DataArray, statistic: Statistic, floor: xr.DataArray | float) -> np.ndarray:
    """Return the logarithm of the geometric mean, followed by one replicate of it for each resample or seed."""
    totals = totals.transpose(..., "seed")
    cell_floors = xr.DataArray(floor).broadcast_like(totals.isel(seed=0, drop=True)).transpose(*totals.dims[:-1])
    values = totals.values.reshape(-1, totals.sizes["seed"]).astype(float)
    is_finished = ~np.isnan(values)
    has_runs = is_finished.any(axis=1)
    floors = cell_floors.values.reshape(-1, 1)[has_runs]
    values = values[has_runs]

    estimates = statistic.compute_value(values)[:, None]
    floored_estimates = np.where(estimates > 0, estimates, floors)
    log_estimates = np.log(floored_estimates)
    if statistic.bootstrap:
        replicates = np.log(
            np.maximum(statistic.compute_resampled_values(values), np.minimum(floors, floored_estimates))
        )
    else:
        finished_fractions = is_finished[has_runs].mean(axis=1, keepdims=True)
        replicates = log_estimates + np.nan_to_num(values - estimates) / floored_estimates / finished_fractions
    return np.hstack([log_estimates, replicates]).mean(axis=0)


class _SelectedRuns(NamedTuple):
    """One agent's evaluation runs at the best grid point `shared` by all problems, and `tuned` for each."""

    shared: xr.Dataset
    tuned: xr.Dataset


class _RankingData(NamedTuple):
    """What a ranking is computed from. A cell is one problem and one process, at one point of their grids.

    Attributes:
        runs: The result of `stack_grid_points`.
        statistic: What reduces the seeds.
        is_distinct: For each cell, whether it is not a broadcast copy of another.
        floor: For each cell, the value that replaces a regret of 0.
    """

    runs: xr.Dataset
    statistic: Statistic
    is_distinct: xr.DataArray
    floor: xr.DataArray

    @classmethod
    def from_results(cls, results: OneOrManyResults, statistic: Statistic, keep_curves: bool = False) -> Self:
        runs = stack_grid_points(results)
        if not keep_curves:
            runs = runs[["total_regret"]]
        totals = runs.total_regret
        regrets = reduce_seeds(totals, statistic)
        # A 0 would make the geometric mean 0, so it counts as half the cell's smallest positive regret.
        floor = (regrets.where(regrets > 0).min(["agent", "candidate"]) / 2).fillna(1.0)
        is_distinct = xr.ones_like(floor, bool)
        for dim in ("problem", "variation"):
            for axis in get_grid_names(runs, of=dim):
                is_first_value = totals[axis] == totals[axis].values[0]
                is_distinct &= is_applicable(totals, axis, [dim]) | is_first_value
        return cls(runs, statistic, is_distinct, floor)

    def select_grid_points(self, choose_on: Sequence[int] | None) -> Iterator[_SelectedRuns]:
        """Yield each agent's evaluation runs at its best grid points."""
        runs = self.runs
        totals = runs.total_regret
        if runs.sizes["candidate"] > 1 or choose_on is not None or runs.set_aside.any():
            is_selection, is_evaluation = split_seeds(totals, choose_on)
        else:
            is_selection = is_evaluation = totals.notnull()
        regrets = reduce_seeds(totals.where(is_selection & is_evaluation.any("seed")), self.statistic)
        log_regrets = xr.apply_ufunc(np.log, xr.apply_ufunc(np.maximum, regrets, self.floor))
        cell_dims = self.is_distinct.dims
        variation_dims = ["variation", *get_grid_names(runs, of="variation")]

        for agent_index, label in enumerate(runs.agent.values):
            scores = log_regrets.isel(agent=agent_index)
            scores = scores.where(scores.notnull().all(cell_dims)).where(self.is_distinct)
            if scores.isnull().all():
                raise ValueError(f"{label} has no setting with enough runs on every problem and factor")
            evaluation_runs = runs.isel(agent=agent_index).where(is_evaluation.isel(agent=agent_index))
            evaluation_runs = evaluation_runs.dropna("seed", how="all", subset=["total_regret"])
            yield _SelectedRuns(
                shared=_select_best_candidate(evaluation_runs, scores.mean(cell_dims)),
                tuned=_select_best_candidate(evaluation_runs, scores.mean(variation_dims)),
            )

    def compute_score(self, agent_runs: xr.Dataset, selection: _Selection | None = None) -> Estimate:
        """Return the geometric mean of one agent's regret over the distinct cells in `selection`, or over all."""
        totals = agent_runs.total_regret.where(self.is_distinct).sel(selection)
        regrets = reduce_seeds(totals, self.statistic)
        if regrets.count() > 1 and not regrets.fillna(0).any():  # no cell has regret, so `floor` is not needed
            return Estimate(0.0, np.nan, np.nan)
        return estimate_geometric_mean(totals, statistic=self.statistic, floor=self.floor.sel(selection))

    def list_problems(self) -> list[tuple[str, _Selection]]:
        """Return the label and the coordinates of each distinct problem."""
        axes = get_grid_names(self.runs, of="problem")
        dims = ["problem", *axes]
        applicability = {axis: is_applicable(self.runs.total_regret, axis, ["problem"]) for axis in axes}
        problems = []
        for point in itertools.product(*(self.runs[dim].values.tolist() for dim in dims)):
            selection = dict(zip(dims, point, strict=True))
            if self.is_distinct.sel(selection).any():
                name = selection["problem"]
                assignments = [
                    f"{axis}={selection[axis]}" for axis in axes if applicability[axis].sel(problem=name)
                ]
                problems.append((", ".join([name, *assignments]), selection))
        return problems


def _select_best_candidate(runs: xr.Dataset, scores: xr.DataArray) -> xr.Dataset:
    return runs.isel(scores.fillna(np.inf).argmin(["candidate"])).drop_vars("candidate")
