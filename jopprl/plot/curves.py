"""Curves over the episodes: the regret, and the factor beside the exploration level."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from jopprl.plot import series, style
from jopprl.results.schema import (
    AVERAGED_CURVES,
    Results,
    find_window_starts,
    get_curves,
    get_kept_episodes,
    to_dataset,
)
from jopprl.utils import validation
from jopprl.utils.intervals import Statistic

_MAX_POINT_COUNT = 1000  # of a curve, which is above the resolution of a page
_MAX_BOOTSTRAP_POINT_COUNT = 100
_MARKER_SPACING = 0.2  # as a fraction of the axes' diagonal


def regret(
    results: Results,
    ax: Axes | None = None,
    *,
    log: bool = False,
    of: str = "regret",
    statistic: str = "mean",
    bootstrap: bool = False,
) -> Axes:
    """The mean cumulative regret with its 95% band, with a line for each agent or other label that varies.

    Args:
        results: A sweep's results, any selection from them, a run, or a dict of runs.
        ax: The axes to draw on. By default, those of a new figure.
        log: Whether the y axis is logarithmic.
        of: The name of a metric to draw instead of the regret.
        statistic, bootstrap: As for `jp.summary`.

    >>> run = jp.simulate(0, jp.OppUCRL2(scale=0.1), jp.envs.river_swim(), jp.variation.Binary())
    >>> jp.plot.regret({"OppUCRL2": run}).figure.savefig("regret.png")
    """
    curves = get_curves(results, of)
    estimator = Statistic(statistic, bootstrap)
    ax = style.prepare_axes(ax)
    y_label = series.format_quantity(of, "Cumulative regret")

    episode_count = np.size(curves.episode)
    max_point_count = _MAX_BOOTSTRAP_POINT_COUNT if estimator.bootstrap else _MAX_POINT_COUNT
    window_ends = get_kept_episodes(episode_count, max_point_count)
    if curves.name in AVERAGED_CURVES and episode_count > max_point_count:
        # Evenly spaced samples could all fall on one phase of a periodic factor.
        curves = _average_windows(curves, window_ends)
        y_label += ", mean since the previous point"
    else:
        curves = curves.isel(episode=window_ends - 1)

    for index, (label, line_style, values) in enumerate(series.list_series(curves, "episode")):
        # Markers are staggered, so that lines which coincide are all visible.
        marker_offset = (0.02 + 0.055 * index) % _MARKER_SPACING
        line_style = line_style | {"markevery": (marker_offset, _MARKER_SPACING)}
        style.draw_estimate(ax, values.episode, estimator.compute_estimate(values), label, line_style)
    ax.margins(x=0)
    return style.finish_axes(ax, "Episode", y_label, log)


def exploration(results: Results, ax: Axes | None = None, *, seed: int = 0, episodes: int = 100) -> Axes:
    """The factor of one seed in its first `episodes`, and its exploration level on a second y axis.

    For a sweep with `points`, each step is a mean over the episodes that it spans.

    >>> run = jp.simulate(0, jp.OppUCRL2(scale=0.1), jp.envs.river_swim(), jp.variation.Binary())
    >>> jp.plot.exploration(run, episodes=50).get_ylabel()
    'Factor'
    """
    results = to_dataset(results)
    runs = series.squeeze_to_dimensions(results[["factor", "exploration"]], "episode")
    run = runs.isel(seed=series.find_seed_index(seed, runs.seed))
    episodes = validation.check_integer("episodes", episodes)
    window_starts = find_window_starts(results)
    if window_starts is None:
        run = run.isel(episode=slice(episodes))
        x = run.episode.values
        factor_label = "Factor"
        level_label = "Exploration level"
    else:  # each mean is drawn from the start of its window to the end
        indices = np.flatnonzero(window_starts < window_starts[0] + episodes)
        x = np.column_stack([window_starts - 1, run.episode.values])[indices].ravel()
        run = run.isel(episode=indices.repeat(2))
        factor_label = "Mean factor"
        level_label = "Mean exploration level"

    ax = style.prepare_axes(ax, size=(7.5, 3.2))
    factor_area = ax.fill_between(x, run.factor, step="mid", color="0.78", linewidth=0, label="Factor")
    ax.set(xlabel="Episode", ylabel=factor_label, ylim=(0, 1.05 * float(run.factor.max()) or 1))
    ax.margins(x=0)

    level_ax = ax.twinx()
    (level_line,) = level_ax.step(x, run.exploration, where="mid", color=style.COLOURS[0], label="Exploration")
    level_ax.set(ylabel=level_label, ylim=(0, 1.05))
    level_ax.spines["top"].set_visible(False)
    level_ax.margins(x=0)
    level_line.set_clip_on(False)
    ax.legend(
        handles=[factor_area, level_line], ncols=2, frameon=False, loc="lower right", bbox_to_anchor=(1, 0.98)
    )
    return ax


def _average_windows(curves: xr.DataArray, window_ends: np.ndarray) -> xr.DataArray:
    """Return the means of `curves` over consecutive windows of episodes. `window_ends` are exclusive indices."""
    lengths = np.diff(window_ends, prepend=0)
    curves = curves.transpose(..., "episode")
    sums = np.add.reduceat(curves.values, window_ends - lengths, axis=-1, dtype=float)
    return curves.isel(episode=window_ends - 1).copy(data=sums / lengths)
