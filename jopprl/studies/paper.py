"""The experiment of Wang et al. (2022): four agents on three problems, compared at three choices of scale."""

import pandas as pd
import xarray as xr

from jopprl import envs, variation
from jopprl.agents.base import Agent
from jopprl.agents.opportunistic import Opportunistic
from jopprl.agents.psrl import PSRL
from jopprl.agents.ucrl2 import UCRL2
from jopprl.analysis.labels import get_base_label
from jopprl.analysis.summaries import at_best, compare
from jopprl.sweeps.sweep import sweep
from jopprl.utils import validation

# PSRL's regret changes slowly with its scale, and its runs are the expensive ones, so its grid is coarser.
SCALES = {"UCRL2": (0.003, 0.01, 0.03, 0.1, 0.3, 1.0), "PSRL": (0.01, 0.1, 1.0)}
BASE_AGENTS = {"UCRL2": UCRL2(), "PSRL": PSRL()}
FACTORS = {"binary": variation.Binary(), "square": variation.SquareWave(), "beta": variation.Beta()}

# The reductions that the paper reports under the binary factor, at scales that it does not give.
PUBLISHED_REDUCTIONS = {
    "UCRL2": {"River Swim": 0.127, "Cliff Walking": 0.259, "Frozen Lake": 0.237},
    "PSRL": {"River Swim": 0.291, "Cliff Walking": 0.133, "Frozen Lake": 0.819},
}
_PAPER_EPISODE_COUNT = 1000
_TABLE_COLUMNS = [
    "variation",
    "scales",
    "problem",
    "baseline",
    "baseline_scale",
    "baseline_regret",
    "agent",
    "scale",
    "regret",
    "reduction",
    "reduction_low",
    "reduction_high",
    "paper_reduction",
    "seeds",
]


def make_agent_pair(agent: Agent) -> dict[str, Agent]:
    """Return a base agent and its opportunistic variant, by label."""
    opportunistic_agent = Opportunistic(agent)
    return {agent.label: agent, opportunistic_agent.label: opportunistic_agent}


def run_study(factor: str = "binary", *, episodes: int = 1000, seeds: int = 20, key: int = 0) -> xr.Dataset:
    """Run every agent at every scale, on `seeds` seeds for evaluation and as many again to select the scales."""
    if factor not in FACTORS:
        raise validation.make_unknown_name_error("variation", factor, FACTORS)
    agents: dict[str, Agent] = {}
    for base_agent in BASE_AGENTS.values():
        agents |= make_agent_pair(base_agent)
    problems = {
        "River Swim": envs.river_swim(),
        "Cliff Walking": envs.cliff_walking(),
        "Frozen Lake": envs.frozen_lake(),
    }
    total_seed_count = 2 * validation.check_integer("seeds", seeds, minimum=2)
    variations = {factor: FACTORS[factor]}
    grid = {label: {"scale": SCALES[get_base_label(label)]} for label in agents}
    return sweep(
        key, agents, problems, variations, grid=grid, episodes=episodes, seeds=total_seed_count, points=1000
    )


def select_views(results: xr.Dataset) -> dict[str, xr.Dataset]:
    """Return the evaluation runs at three choices of scale.

    "shared" is the base agent's best scale, "own" is each agent's best, and "default" is the constructor's.
    """
    best_runs = at_best(results)
    best_runs["scale"] = best_runs.scale.fillna(1.0)  # in a very short run, all scales may tie
    base_labels = [get_base_label(label) for label in best_runs.agent.values]
    base_indices = best_runs.indexes["agent"].get_indexer(base_labels)
    shared_scales = xr.DataArray(best_runs.scale.variable[base_indices])
    default_scales = xr.DataArray([BASE_AGENTS[label].settings()["scale"] for label in base_labels], dims="agent")
    evaluation_runs = results.sel(seed=best_runs.seed)
    return {
        "shared": evaluation_runs.sel(scale=shared_scales),
        "own": best_runs,
        "default": evaluation_runs.sel(scale=default_scales),
    }


def build_table(results: xr.Dataset) -> pd.DataFrame:
    """Return both regrets and the reduction for each view, problem and pair of agents.

    `paper_reduction` is filled in for the shared view, if the factor and the episode count are the paper's.
    """
    comparisons = [
        compare(view, Opportunistic(base_agent).label, baseline=base_label).assign(scales=view_name)
        for view_name, view in select_views(results).items()
        for base_label, base_agent in BASE_AGENTS.items()
    ]
    table = pd.concat(comparisons).reset_index(drop=True)
    has_paper_length = results.episode.values[-1] == _PAPER_EPISODE_COUNT
    is_comparable = (table.scales == "shared") & (table.variation == "binary") & has_paper_length
    published_reductions = [PUBLISHED_REDUCTIONS[row.baseline][row.problem] for row in table.itertuples()]
    table["paper_reduction"] = pd.Series(published_reductions).where(is_comparable)
    return table[_TABLE_COLUMNS]
