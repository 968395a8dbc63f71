"""Total regret over a sweep's grid: against one axis, or as a heat map over two."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.colors import LogNorm, Normalize
from matplotlib.patches import Rectangle

from jopprl.plot import series, style
from jopprl.results.schema import get_final_values, get_grid_names
from jopprl.utils import validation
from jopprl.utils.intervals import Statistic, compute_interval

_MAX_TICK_COUNT = 10
_MAX_LINEAR_RATIO = 20  # of the largest value to the smallest


def against(
    results: xr.Dataset,
    name: str,
    ax: Axes | None = None,
    *,
    of: str = "regret",
    statistic: str = "mean",
    bootstrap: bool = False,
) -> Axes:
    """The mean total regret with its 95% band against the grid axis `name`. A wide range gets a logarithmic scale.

    `of`, `statistic` and `bootstrap` are as for `jp.summary`.

    >>> arguments = jp.UCRL2(), jp.envs.river_swim(), jp.variation.Binary()
    >>> results = jp.sweep(0, *arguments, grid={"scale": [0.1, 1]}, episodes=100, seeds=8)
    >>> jp.plot.against(results, "scale").get_xlabel()
    'scale'
    """
    totals = _get_sorted_totals(results, name, of=of)
    estimator = Statistic(statistic, bootstrap)
    ax = style.prepare_axes(ax)
    for label, line_style, values in series.list_series(totals, name):
        values = values.dropna(name, how="all")
        style.draw_estimate(ax, values[name].values, estimator.compute_estimate(values), label, line_style)
    if totals[name].dtype.kind == "i":
        ax.locator_params("x", integer=True)
    if _has_wide_range(totals[name].values):
        ax.set_xscale("log")
    y_label = series.format_quantity(of, "Total regret")
    return style.finish_axes(ax, style.escape_text(name), y_label, _has_wide_range(estimator.compute_value(totals)))


def heat_map(results: xr.Dataset, x: str, y: str, ax: Axes | None = None) -> Axes:
    """The mean total regret of one agent, problem and process over two grid axes. The minimum is outlined.

    >>> arguments = jp.UCRL2(), jp.envs.river_swim(), jp.variation.Binary()
    >>> results = jp.sweep(0, *arguments, grid={"scale": [0.1, 1], "delta": [0.05, 1]}, episodes=100, seeds=4)
    >>> jp.plot.heat_map(results, "scale", "delta").get_ylabel()
    'delta'
    """
    if x == y:
        raise ValueError(f"x and y must be two different grid axes, got {x!r} twice")
    totals = series.squeeze_to_dimensions(_get_sorted_totals(results, x, y), y, x)
    totals = totals.dropna(x, how="all").dropna(y, how="all")
    if not totals.size:
        raise ValueError("These results hold no finished run")
    means = compute_interval(totals).mean

    ax = style.prepare_axes(ax, size=(6.0, 4.4))
    norm = LogNorm() if _has_wide_range(means) else Normalize()
    image = ax.imshow(means, cmap=style.COLOUR_MAP, norm=norm, origin="lower", aspect="auto")
    ax.figure.colorbar(image, ax=ax, label="Total regret")
    _label_axis(ax.xaxis, totals[x])
    _label_axis(ax.yaxis, totals[y])
    if max(means.shape) <= _MAX_TICK_COUNT:
        _annotate_cells(ax, means, norm)
    row, column = np.unravel_index(np.nanargmin(means), means.shape)
    ax.add_patch(Rectangle((column - 0.45, row - 0.45), 0.9, 0.9, fill=False, edgecolor="white", linewidth=2))
    ax.grid(False)
    return ax


def _label_axis(axis: Axis, coordinate: xr.DataArray) -> None:
    stride = -(-coordinate.size // _MAX_TICK_COUNT)
    indices = range(0, coordinate.size, stride)
    labels = [style.escape_text(series.format_grid_value(coordinate.values[index].item())) for index in indices]
    axis.set_ticks(indices, labels)
    axis.set_label_text(style.escape_text(coordinate.name))


def _annotate_cells(ax: Axes, means: np.ndarray, norm: Normalize) -> None:
    for row, column in np.argwhere(~np.isnan(means)):
        mean = means[row, column]
        colour = "white" if norm(mean) < style.DARK_COLOUR_THRESHOLD else "black"
        text = f"{mean:,.0f}" if mean > 100 else f"{mean:.3g}"
        ax.text(int(column), int(row), text, color=colour, ha="center", va="center", fontsize="small")


def _has_wide_range(values: np.ndarray) -> bool:
    """Whether `values` are positive numbers that need a logarithmic scale. NaN is ignored."""
    if values.dtype.kind not in "if":
        return False
    numbers = values[~np.isnan(values)]
    return bool(numbers.size and 0 < _MAX_LINEAR_RATIO * numbers.min() < numbers.max())


def _get_sorted_totals(results: xr.Dataset, *axes: str, of: str = "regret") -> xr.DataArray:
    """Return each run's total regret or last value of the metric `of`, sorted along the grid `axes`."""
    if "candidate" in getattr(results, "dims", ()):
        raise ValueError("The leaderboard's agents share no grid axis to plot. Run jp.sweep over that axis")
    for axis in axes:
        if axis not in get_grid_names(results):
            raise validation.make_unknown_name_error("grid name", axis, get_grid_names(results))
    return get_final_values(results, of).sortby(list(axes))
