"""Sweeps with metrics that return arrays, and the analysis of their results."""

import json

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import jopprl as jp
from jopprl.cli import reports
from jopprl.simulation import batch_sizing
from jopprl.sweeps import chunk_sizing
from jopprl.sweeps.spec import SweepSpec
from jopprl.utils import memory

RIVER = jp.envs.river_swim(3, 4)
BINARY = jp.variation.Binary()
AGENTS = {"first": jp.UCRL2(), "second": jp.UCRL2(delta=0.5)}
GRID = {"first": {"scale": [0.01, 1.0]}}  # the runs of "second" are broadcast along scale
METRICS = {
    "visits": lambda played: played.visits,
    "actions": lambda played: played.episode.actions,
    "coverage": jp.metrics.coverage,
}


def run_sweep(agents=AGENTS, problems=RIVER, **options):
    defaults = {"grid": GRID, "episodes": 12, "seeds": 4, "metrics": METRICS, "chunk": 4, "progress": False}
    return jp.sweep(0, agents, problems, BINARY, **defaults | options)


def make_zeros_metric(*shape):
    return {"zeros": lambda played: jnp.zeros(shape)}


@pytest.fixture(scope="module")
def results():
    return run_sweep()


@pytest.fixture(scope="module")
def run():
    return jp.simulate(0, jp.UCRL2(0.01), RIVER, BINARY, episodes=12, seeds=4, metrics=METRICS)


def test_array_metrics_match_simulate_with_their_axes_after_episode(results, run):
    assert results.visits.dims == (*results.regret.dims, "visits_axis_0", "visits_axis_1")
    assert results.actions.dims == (*results.regret.dims, "actions_axis_0")
    assert results.coverage.dims == results.regret.dims
    for name in METRICS:
        np.testing.assert_array_equal(results[name].sel(agent="first", scale=0.01).squeeze(), run.metrics[name])


def test_array_metric_is_broadcast_along_a_grid_name_that_does_not_apply(results):
    visits = results.visits.sel(agent="second").squeeze().values
    np.testing.assert_array_equal(visits[0], visits[1])
    assert (visits.sum(axis=(-2, -1)) == 4 * np.arange(1, 13)).all()


def test_points_keeps_the_array_of_each_kept_episode(results):
    assert run_sweep(points=3).visits.equals(results.visits.sel(episode=[4, 8, 12]))


def test_array_metrics_are_stored_resumed_and_loaded(results, tmp_path):
    run_sweep(out=tmp_path)
    next(tmp_path.glob("pieces/first*.nc")).unlink()
    with pytest.warns(UserWarning, match="lacks 4 runs"):
        partial = jp.load(tmp_path)
    assert (partial.visits.isnull() == partial.total_regret.isnull()).all()
    assert run_sweep(out=tmp_path).identical(results)
    assert jp.load(tmp_path).identical(results)
    chunk = xr.load_dataset(next(tmp_path.glob("pieces/*.nc")))
    assert chunk.visits.dims == ("run", "episode", "visits_axis_0", "visits_axis_1")


def test_array_metrics_are_replayed_after_an_upgrade(results, tmp_path, monkeypatch):
    run_sweep(out=tmp_path)
    monkeypatch.setattr(jp, "__version__", "9.0")
    assert run_sweep(out=tmp_path, seeds=8).isel(seed=slice(4)).equals(results)


@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_resume_is_rejected_after_a_metric_changes_shape(shape, tmp_path):
    run_sweep(out=tmp_path)
    metrics = METRICS | {"visits": lambda played: jnp.zeros(shape)}
    with pytest.raises(ValueError, match=r"another experiment: metric shapes visits is \(3, 2\)"):
        run_sweep(out=tmp_path, metrics=metrics)


def test_manifest_stores_the_shapes_of_array_metrics_only(results):
    assert json.loads(results.attrs["experiment"])["metric shapes"] == {"visits": [3, 2], "actions": [4]}
    spec = SweepSpec(0, jp.UCRL2(), RIVER, BINARY, None, 12, 4, None, jp.metrics.coverage)
    assert "metric shapes" not in spec.build_manifest()["experiment"]


class FixedMemory(jp.Agent):
    size: int = jp.field(2, static=True)

    def init(self, counts, context):
        return jnp.zeros(self.size)

    def update(self, memory, episode, context):
        return memory

    def q_values(self, memory, context, key):
        return jnp.zeros((4, 3, 2))


MEMORY_OPTIONS = {"grid": None, "metrics": {"memory": lambda played: played.memory}}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"problems": {"short": RIVER, "long": jp.envs.river_swim(5, 4)}},
            r"'visits' has shape \(3, 2\) for \(first, short.*\(5, 2\) for \(first, long",
        ),
        (
            {"problems": jp.envs.river_swim, "grid": {"states": [3], "horizon": [4, 5]}},
            r"'actions' has shape \(4,\) for .*horizon=4.*\(5,\) for .*horizon=5",
        ),
        (
            {"agents": {"small": FixedMemory(2), "large": FixedMemory(3)}, **MEMORY_OPTIONS},
            r"'memory' has shape \(2,\) for \(small.*\(3,\) for \(large",
        ),
        ({"metrics": METRICS | {"visits_axis_1": jp.metrics.coverage}}, "needs the dimension 'visits_axis_1'"),
        ({"metrics": make_zeros_metric(2, 0)}, "'zeros' returns an empty array"),
        ({"metrics": make_zeros_metric(1000, 1000), "seeds": 10**5}, "These results would need.*smaller arrays"),
        (
            {"metrics": make_zeros_metric(1000, 1000), "episodes": 10**6, "points": 1},
            "The array metrics of one run would need",
        ),
    ],
)
def test_invalid_array_metric_is_rejected_before_any_run(options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        run_sweep(out=tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("max_run_count", [1, 10, 100])
def test_padded_chunk_of_array_metrics_fits_a_quarter_of_the_device(max_run_count, monkeypatch):
    spec = SweepSpec(0, jp.UCRL2(), RIVER, BINARY, None, 100, 1000, 1, make_zeros_metric(1000))
    (group,) = spec.groups
    run_bytes = spec.estimate_array_metric_bytes(spec.episodes)
    assert run_bytes >= 100 * 1000 * 4
    monkeypatch.setattr(memory, "get_device_bytes", lambda: int(4.1 * max_run_count * run_bytes))
    runs_per_device = chunk_sizing.choose_chunk_size(spec, group, 1000, None).runs_per_device
    batch_size = batch_sizing.choose_batch_size(group.first_agent, group.problem, runs_per_device)
    assert max(runs_per_device, batch_size) <= max_run_count


def test_chunk_file_size_limit_counts_array_metrics(monkeypatch):
    monkeypatch.setattr(chunk_sizing, "_MAX_CHUNK_FILE_BYTES", 10**7)
    spec = SweepSpec(0, jp.UCRL2(), RIVER, BINARY, None, 100, 1000, None, make_zeros_metric(1000))
    device_count, runs_per_device, _ = chunk_sizing.choose_chunk_size(spec, spec.groups[0], 1000, None)
    assert device_count * runs_per_device * 100 * 1000 * 4 <= 10**7


@pytest.mark.parametrize(
    "analyze",
    [
        jp.summary,
        jp.best,
        jp.rank,
        jp.by_problem,
        lambda results: jp.summary(results, "coverage"),
        lambda results: jp.summary(results.sel(episode=6)),
        lambda results: jp.compare(jp.at_best(results), "first", "second"),
        lambda results: jp.compare(jp.as_ranked(results), "first", "second"),
    ],
)
def test_tables_are_unchanged_by_array_metrics(analyze, results):
    pd.testing.assert_frame_equal(analyze(results), analyze(results.drop_vars(["visits", "actions"])))


def test_plots_and_report_accept_results_with_array_metrics(results, tmp_path):
    assert len(jp.plot.regret(results, of="coverage").lines) == 3
    assert len(jp.plot.against(results, "scale").lines) == 2
    assert jp.plot.exploration(results.sel(agent="first", scale=1)).get_ylabel() == "Factor"
    assert len(jp.plot.panels(results).axes) == 1
    assert reports.write_sweep_report(results, tmp_path).keys() == {"summary", "best"}


@pytest.mark.parametrize(
    "analyze",
    [jp.summary, jp.plot.regret, jp.plot.panels, lambda results, of: jp.plot.against(results, "scale", of=of)],
)
def test_of_rejects_an_array_metric(analyze, results):
    with pytest.raises(ValueError, match=r"of='visits' is an array metric of shape \(3, 2\).*'visits_axis_1': 0"):
        analyze(results, of="visits")


def test_of_accepts_one_entry_of_an_array_metric(results, run):
    table = jp.summary(results.isel({"visits_axis_0": 0, "visits_axis_1": 1}), of="visits")
    assert table.visits[0] == pytest.approx(run.metrics["visits"][:, -1, 0, 1].mean())


def test_runs_of_simulate_with_array_metrics_are_summarized(run):
    smaller = jp.Run(run.regret, run.gap, run.factor, run.exploration, metrics={"visits": run.metrics["actions"]})
    assert jp.summary(run, of="coverage").coverage.item() == pytest.approx(run.metrics["coverage"][:, -1].mean())
    assert jp.compare({"a": run, "b": smaller}, "a", "b").difference.item() == 0
    with pytest.raises(ValueError, match="of='visits' is an array metric"):
        jp.summary(run, of="visits")


def test_rank_accepts_results_of_which_only_one_has_an_array_metric(results):
    first, second = results.sel(agent=["first"]), results.sel(agent=["second"])
    actual = jp.rank([first, second.drop_vars(["visits", "actions"])])
    pd.testing.assert_frame_equal(actual, jp.rank(results))
