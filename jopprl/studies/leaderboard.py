"""Comparing a user's agents with the built-in baselines, over a suite of problems and processes."""

import math
import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import xarray as xr

from jopprl.agents.base import Agent
from jopprl.analysis.grid_points import stack_grid_points
from jopprl.compiler import fingerprints
from jopprl.mdp.model import MDP
from jopprl.results.checksums import ResultStore
from jopprl.simulation.problems import MDPSource
from jopprl.studies import suites
from jopprl.studies.suites import AgentGroup
from jopprl.sweeps.grids import resolve_grid
from jopprl.sweeps.spec import Grid, OneOrMany, SweepSpec
from jopprl.sweeps.sweep import sweep
from jopprl.utils import devices, files, validation
from jopprl.utils.progress import report_progress
from jopprl.utils.serialization import compute_digest, describe_value, has_user_code
from jopprl.variation import Process

_FORMAT_VERSION = 2
_POINT_COUNT = 50  # episodes that are kept of each curve


class _Case(NamedTuple):
    """The runs of one entry. Those on each problem are cached as one file."""

    entry: AgentGroup
    problems: dict[str, MDPSource]
    variations: dict[str, Process]
    episode_count: int
    seed_count: int


def leaderboard(
    agents: OneOrMany[Agent] | None = None,
    problems: OneOrMany[MDPSource] | None = None,
    variations: OneOrMany[Process] | None = None,
    *,
    grid: Mapping[str, Any] | None = None,
    suite: str = "known",
    rivals: Collection[str] | None = None,
    episodes: int = 1000,
    seeds: int = 16,
    out: str | os.PathLike | None = "results/leaderboard",
    progress: bool = True,
) -> xr.Dataset:
    """Run your agents and the built-in baselines, for `rank`, `by_problem` and `as_ranked`.

    Args:
        agents: Your agents: one, a list, or a dict of names. They run unchanged, so wrap any that is to be
            opportunistic.
        problems: The problems to use instead of the suite's.
        variations: The processes to use instead of the binary, Beta and daily ones.
        grid: The settings that your agents try, as for `sweep`. Each baseline tries four or five.
        suite: "known" or "unknown" rewards.
        rivals: The labels of the built-in agents to run. By default all, both base and opportunistic.
        episodes: The number of episodes in each run.
        seeds: The number of seeds that score each agent. Half as many further seeds select its setting.
        out: The directory that caches each agent's runs on each problem. None disables the cache.
        progress: Whether to report progress on standard error.

    >>> river, sizes = jp.envs.river_swim(), {"episodes": 100, "seeds": 4}
    >>> results = jp.leaderboard({"mine": jp.UCRL2(0.1)}, river, jp.variation.Binary(), rivals=["UCRL2"], **sizes)
    >>> jp.rank(results).agent.tolist()
    ['UCRL2', 'mine']
    """
    if suite not in suites.SUITES:
        raise validation.make_unknown_name_error("suite", suite, suites.SUITES)
    seeds = validation.check_integer("seeds", seeds, minimum=2)
    selection_seed_count = math.ceil(seeds / 2)
    seed_count = seeds + selection_seed_count
    problems = suites.SUITES[suite]() if problems is None else problems
    variations = suites.FACTORS if variations is None else variations

    # A spec validates and labels the arguments. It needs an agent, even if the user has none.
    spec_agents = suites.BASELINES[0].agents if agents is None else agents
    spec = SweepSpec(0, spec_agents, problems, variations, None, episodes, seed_count, points=1)
    user_agents = {} if agents is None else spec.agents
    grids = _split_grid_by_agent(grid or {}, user_agents)
    if grids:  # validate the grid's values before anything runs
        SweepSpec(0, user_agents, problems, variations, {"agents": grids}, episodes, seed_count, points=1)
    baseline_labels = _resolve_baseline_labels(rivals, user_agents)

    # Each entry, with the labels of its agents that go into the results.
    entries = [(AgentGroup({label: agent}, grids.get(label, {})), [label]) for label, agent in user_agents.items()]
    for entry in suites.BASELINES:
        labels = [label for label in entry.agents if label in baseline_labels]
        if labels:
            entries.append((entry, labels))
    if not entries:
        raise ValueError("There are no agents and no rivals to run")

    cache_directory = None if out is None else files.expand_path(out) / "runs"
    entry_results = []
    with report_progress(len(entries) * len(spec.problems), "case", enabled=progress) as advance:
        for entry, labels in entries:
            case = _Case(entry, spec.problems, spec.variations, episodes, seed_count)
            entry_results.append(_load_or_run_problems(case, cache_directory).sel(agent=labels))
            advance(len(spec.problems))
    is_selection_seed = np.arange(seed_count) >= seeds
    return stack_grid_points(entry_results).assign_coords(set_aside=("seed", is_selection_seed))


def _split_grid_by_agent(grid: Mapping[str, Any], agents: dict[str, Agent]) -> dict[str, Grid]:
    """Return a grid for each agent's label, so that no name also sets a process that has the same setting."""
    if grid and not agents:
        raise ValueError("grid is for your own agents, and none were given")
    grids: dict[str, Grid] = {}
    for axis in resolve_grid(grid, {"agent": agents}, "setting of your agents"):
        grids.setdefault(axis.target.label, {})[axis.suffix] = axis.values
    return grids


def _resolve_baseline_labels(rivals: Collection[str] | None, user_labels: Collection[str]) -> set[str]:
    """Return the labels of the built-in agents that `rivals` names, ignoring case. None names all of them."""
    if isinstance(rivals, str):
        raise ValueError(f"rivals must be a list of labels, got {rivals!r}")
    labels_by_lowercase = {label.lower(): label for entry in suites.BASELINES for label in entry.agents}
    labels = set()
    for name in labels_by_lowercase if rivals is None else rivals:
        if str(name).lower() not in labels_by_lowercase:
            raise validation.make_unknown_name_error("rival", name, labels_by_lowercase.values())
        labels.add(labels_by_lowercase[name.lower()])
    conflicts = labels.intersection(user_labels)
    if conflicts:
        raise ValueError(f"A rival is called {min(conflicts)} too. Give your agent another name, in a dict")
    return labels


def _load_or_run_problems(case: _Case, cache_directory: Path | None) -> xr.Dataset:
    """Return the runs of `case`. The problems that are not cached run as one sweep, which keeps all cores busy."""
    if cache_directory is None:
        return _run_case(case)
    cache = ResultStore(cache_directory)
    stems = {
        label: _compute_cache_stem(case._replace(problems={label: problem}))
        for label, problem in case.problems.items()
    }
    results_by_problem = {}
    for label, stem in stems.items():
        _, results = next(cache.read_results(cache.find_results(stem)), (None, None)) if stem else (None, None)
        if results is not None:
            results_by_problem[label] = results
    cache.quarantine_damaged_results()

    missing_problems = {
        label: problem for label, problem in case.problems.items() if label not in results_by_problem
    }
    if missing_problems:
        new_results = _run_case(case._replace(problems=missing_problems))
        for label in missing_problems:
            results_by_problem[label] = new_results.sel(problem=[label])
            if stem := stems[label]:
                cache.write_result(stem, results_by_problem[label])
    return xr.concat([results_by_problem[label] for label in case.problems], "problem")


def _run_case(case: _Case) -> xr.Dataset:
    results = sweep(
        0,
        case.entry.agents,
        case.problems,
        case.variations,
        grid=case.entry.labelled_grid,
        episodes=case.episode_count,
        seeds=case.seed_count,
        points=_POINT_COUNT,
        progress=False,
    )
    results = results[["total_regret", "cumulative_regret"]]
    results.attrs = {"format_version": _FORMAT_VERSION}
    return results


def _compute_cache_stem(case: _Case) -> str | None:
    """Return the stem of the file for a `case` with one problem, or None if it cannot be cached.

    The stem has a digest of everything that the runs depend on, so a cached file is never stale.
    """
    code_fingerprint = _fingerprint_user_code(case)
    if code_fingerprint is None:
        return None
    precision = jax.dtypes.canonicalize_dtype(float).name
    platform = devices.get_devices()[0].platform
    digest = compute_digest(
        [
            describe_value((case.entry.agents, case.problems, case.variations), hash_large_arrays=True),
            {name: np.ravel(values).tolist() for name, values in case.entry.grid.items()},
            case.episode_count,
            case.seed_count,
            (fingerprints.SOURCE_DIGEST, jax.__version__, code_fingerprint, precision, platform),
        ]
    )
    agent_label = next(iter(case.entry.agents))
    (problem_label,) = case.problems
    prefix = re.sub(r"\W+", "_", f"{agent_label[:40]} {problem_label[:40]}", flags=re.ASCII)
    return f"{prefix}-{digest}"


def _fingerprint_user_code(case: _Case) -> list | None:
    """Return data that identifies what the user's code computes in `case`, or None if it has no fingerprint."""
    (problem,) = case.problems.values()
    entry = case.entry
    if _is_built_in_problem(problem) and not has_user_code((entry.agents, case.variations)):
        return [getattr(problem, "__name__", "")]
    spec = SweepSpec(
        0, entry.agents, case.problems, case.variations, entry.labelled_grid, case.episode_count, seeds=1, points=1
    )
    group_fingerprints = [fingerprint for group in spec.groups for fingerprint in group.fingerprints.values()]
    if None in group_fingerprints:
        return None
    fitted_leaves = jax.tree.leaves([group.first_agent for group in spec.groups])
    return [group_fingerprints, [np.asarray(leaf).tolist() for leaf in fitted_leaves]]


def _is_built_in_problem(problem: MDPSource) -> bool:
    """Whether `problem` is an MDP, or a function whose code is in this package.

    `stored_names.is_built_in` reads `__module__`, which `functools.wraps` copies to a user's wrapper of a built-in
    function. That wrapper would be cached under the built-in's name. Its `__globals__` remain the user's.
    """
    module_name = getattr(problem, "__globals__", {}).get("__name__", "")
    return isinstance(problem, MDP) or module_name.startswith("jopprl.")
