"""The time and memory of `sweep`. Each run is 1,000 episodes of OppUCRL2 on River Swim."""

import tempfile

import numpy as np
from harness import Measurement, measure_calls, print_header, print_row, run_in_subprocess
from scaling import measure_simulation

import jopprl as jp

EPISODE_COUNT = 1000
SEED_COUNT = 200
# Each is a label, a run count, a core count and keyword arguments for `measure_sweep`.
CASES = [
    ("Whole curves", 10_000, 1, {}),
    ("Whole curves, `out=`", 10_000, 1, {"should_store": True}),
    ("`points=100`", 10_000, 1, {"point_count": 100}),
    ("`points=100`, `out=`", 10_000, 1, {"point_count": 100, "should_store": True}),
    ("`points=100`", 10_000, 2, {"point_count": 100}),
    ("`points=100`", 100_000, 2, {"point_count": 100}),
]


def measure_sweep(run_count: int, point_count: int | None = None, should_store: bool = False) -> Measurement:
    """Time a sweep over scales, with `SEED_COUNT` seeds each. If `should_store`, it writes its results to disk."""
    agent = jp.OppUCRL2()
    mdp = jp.envs.river_swim()
    variation = jp.variation.Binary()
    grid = {"scale": np.geomspace(0.01, 1, run_count // SEED_COUNT)}

    def run_sweep() -> None:
        with tempfile.TemporaryDirectory() as output_directory:
            jp.sweep(
                0,
                agent,
                mdp,
                variation,
                grid=grid,
                episodes=EPISODE_COUNT,
                seeds=SEED_COUNT,
                points=point_count,
                out=output_directory if should_store else None,
                progress=False,
            )

    return measure_calls(run_sweep, time_budget_seconds=8)


def measure_best_simulate_rate() -> float:
    """Return the highest runs per second of `simulate` on one core, over three seed counts."""
    rates = []
    for seed_count in 128, 512, 2048:
        measurement = run_in_subprocess(measure_simulation, "OppUCRL2", "River Swim", seed_count, EPISODE_COUNT)
        rates.append(seed_count / measurement.warm_seconds)
    return max(rates)


def benchmark_sweeps() -> None:
    simulate_rate = measure_best_simulate_rate()
    rate_column_name = "Of `simulate`'s best rate on one core"
    print_header("Sweep", "Runs", "Cores", rate_column_name, "Warm", "First call", "Peak memory")
    for label, run_count, core_count, options in CASES:
        measurement = run_in_subprocess(measure_sweep, run_count, core_count=core_count, **options)
        relative_rate = run_count / measurement.warm_seconds / simulate_rate
        print_row(label, f"{run_count:,}", core_count, f"{relative_rate:.0%}", *measurement.format_cells())
