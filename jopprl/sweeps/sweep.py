"""`sweep`: agents x problems x factors x a grid x seeds, on every device, resumable."""

import contextlib
import functools
import os
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import xarray as xr
from jax import Array

from jopprl.agents.base import Agent
from jopprl.compiler import lowering
from jopprl.mdp.model import MDP
from jopprl.results import store
from jopprl.results.collector import Collector
from jopprl.simulation import cost_model
from jopprl.simulation.metrics import MetricsArgument
from jopprl.sweeps import provenance, sharding
from jopprl.sweeps.chunk_sizing import choose_chunk_size, choose_thread_count
from jopprl.sweeps.chunks import ChunkRunner, ChunkTask, run_chunks
from jopprl.sweeps.run_cache import RunCache
from jopprl.sweeps.spec import Group, OneOrMany, SweepSpec
from jopprl.sweeps.workloads import GroupRuns, Workload, merge_groups
from jopprl.utils import devices, validation
from jopprl.utils.progress import report_progress
from jopprl.variation import Process

_MAX_PREPARED_WORKLOADS = 4  # that are traced ahead of the running one, so that they compile beside it


@lowering.use_default_promotion()
def sweep(
    key: Array | int,
    agents: OneOrMany[Agent],
    problems: OneOrMany[MDP | Callable[..., MDP]],
    variations: OneOrMany[Process],
    *,
    grid: Mapping[str, Any] | None = None,
    episodes: int = 1000,
    seeds: int = 20,
    points: int | None = None,
    metrics: MetricsArgument = None,
    out: str | os.PathLike | None = None,
    shard: tuple[int, int] | None = None,
    chunk: int | None = None,
    device: devices.Device | None = None,
    progress: bool = True,
) -> xr.Dataset:
    """Run every agent on every problem under every process, at each grid point and seed.

    Each run equals the one that `simulate` computes with the same key.

    Args:
        key: A JAX key or an integer.
        agents: One, a list, or a dict of names. The same goes for `problems` and `variations`.
        problems: MDPs, or functions to one from a key, from names of the grid, or from both.
        variations: The processes that the factors come from.
        grid: Values by name, for each agent, process or problem function that has the setting. Under an agent's
            label, a grid for that agent alone. A name that matches two different settings is rejected: write it as
            in "agents.noise", "variations.noise", "problems.size" or "reward_prior.noise".
        episodes: The number of episodes in each run.
        seeds: The number of runs at each grid point.
        points: The number of evenly spaced episodes to keep of each curve. Totals, cumulative regret and metrics
            stay exact, and `regret`, `gap`, `factor` and `exploration` become means since the previous point.
        metrics: As for `simulate`. Each becomes a variable of the results. An array metric must have the same
            shape for all agents and problems, and gets the dimensions `<metric>_axis_0`, ... after `episode`.
        out: A directory that stores each finished chunk. The same call resumes the sweep, and a call with more
            seeds or grid values extends it.
        shard: (i, n) runs only part i of n, counting from 0. Processes of `jax.distributed` shard automatically.
        chunk: The maximum number of runs in a chunk, to lower the device memory used. It changes no result.
        device: As for `simulate`. A name means all the devices of its kind. By default, a resumed sweep
            stays on the kind of device that wrote `out`.
        progress: Whether to report progress on standard error.

    Returns:
        `total_regret` over `agent`, `problem`, `variation`, the grid's names and `seed`, and over `episode` too
        `cumulative_regret`, `regret`, `gap`, `factor` and `exploration`. A missing run is NaN.

    >>> setting = jp.UCRL2(), jp.envs.river_swim(), jp.variation.Binary()
    >>> results = jp.sweep(0, *setting, grid={"scale": [0.1, 1]}, episodes=100, seeds=8)
    >>> results.total_regret.sel(agent="UCRL2", scale=0.1).sizes
    Frozen({'problem': 1, 'variation': 1, 'seed': 8})
    """
    with devices.use_device(device):
        spec = SweepSpec(key, agents, problems, variations, grid, episodes, seeds, points, metrics)
    process_shard = sharding.get_process_shard(shard)
    max_chunk_runs = None if chunk is None else validation.check_integer("chunk", chunk)
    with devices.use_device(device, functools.partial(_should_use_accelerator, spec, out)):
        results = _run_shard(spec, out, process_shard, max_chunk_runs, progress)
    sharding.wait_for_all_processes()
    return results


def _should_use_accelerator(spec: SweepSpec, output_directory: str | os.PathLike | None) -> bool:
    """Whether to run on the accelerator. It depends on the whole sweep, so that all shards make the same choice."""
    stored_device_kinds = set() if output_directory is None else store.read_device_kinds(output_directory)
    if stored_device_kinds:
        return stored_device_kinds != {"cpu"}
    jobs: dict[Hashable, cost_model.Job] = {}
    for workload in merge_groups(_assign_runs(spec.groups, sharding.Shard(0, 1))):
        group = workload.first_group
        program_key = workload.program_key, workload.run_count
        job = jobs.get(program_key, cost_model.Job(group.first_agent, group.problem, spec.episodes, 0, 0))
        jobs[program_key] = job._replace(runs=workload.run_count, times=job.times + 1)
    return cost_model.is_faster_on_accelerator(jobs.values())


def _run_shard(
    spec: SweepSpec,
    output_directory: str | os.PathLike | None,
    shard: sharding.Shard,
    max_chunk_runs: int | None,
    progress: bool,
) -> xr.Dataset:
    """Compute the runs of `shard` that are not stored, and return them together with the stored ones."""
    manifest = store.to_stored_form(spec.build_manifest() | provenance.collect_metadata(spec))
    collector = Collector(manifest)
    sweep_store = None
    if output_directory is not None:
        verify = functools.partial(provenance.verify_chunks, spec, manifest)
        sweep_store = store.SweepStore(output_directory, manifest, verify)
        # One lazy pass collects and verifies the chunks, so that they are never all in memory.
        sweep_store.verify_chunks(map(collector.add_chunk, sweep_store.read_new_chunks()))

    assigned_runs = _assign_runs(spec.groups, shard)
    missing_runs = []
    for group, run_indices in assigned_runs:
        is_missing = collector.find_missing_runs(group.labels, group.get_run_coordinates(run_indices))
        if is_missing.any():
            missing_runs.append(GroupRuns(group, run_indices[is_missing]))
    assigned_count = sum(len(run_indices) for _, run_indices in assigned_runs)
    stored_count = assigned_count - sum(len(run_indices) for _, run_indices in missing_runs)

    with report_progress(assigned_count, "run", enabled=progress, initial=stored_count) as advance:
        for chunk in _run_workloads(spec, merge_groups(missing_runs), max_chunk_runs):
            if sweep_store is not None:
                sweep_store.write_chunk(provenance.attach_fingerprints(spec, chunk))
            collector.add_chunk(chunk)
            advance(chunk.sizes["run"])
    if sweep_store is not None:
        sweep_store.finalize_directory()
    return collector.build_dataset(store.build_attributes(manifest))


def _assign_runs(groups: Iterable[Group], shard: sharding.Shard) -> list[GroupRuns]:
    """Return the runs of `shard` in each group. Round-robin assignment gives all shards the same mix of work."""
    assigned_runs = []
    offset = 0
    for group in groups:
        first_index = (shard.shard_index - offset) % shard.shard_count
        assigned_runs.append(GroupRuns(group, np.arange(first_index, group.run_count, shard.shard_count)))
        offset += group.run_count
    return assigned_runs


def _run_workloads(spec: SweepSpec, workloads: list[Workload], max_chunk_runs: int | None) -> Iterator[xr.Dataset]:
    """Yield the runs of `workloads`, as one dataset for each group in each chunk."""
    thread_count = choose_thread_count(workload.first_group for workload in workloads)
    lookahead = int(np.clip(devices.get_core_count() // 2, 1, _MAX_PREPARED_WORKLOADS))
    # Workloads that can share a program have one chunk size, so that they do.
    max_run_counts: dict[Hashable, int] = defaultdict(int)
    for workload in workloads:
        max_run_counts[workload.program_key] = max(max_run_counts[workload.program_key], workload.run_count)

    has_repeated_runs = len(max_run_counts) < len(workloads)
    cache = RunCache(spec) if has_repeated_runs and lowering.get_config().is_cpu else None

    @functools.lru_cache(maxsize=lookahead + 1)
    def prepare_runner(index: int) -> ChunkRunner:
        workload = workloads[index]
        run_count = max_run_counts[workload.program_key]
        chunk_size = choose_chunk_size(spec, workload.first_group, run_count, max_chunk_runs, thread_count)
        return ChunkRunner(spec, workload, chunk_size, cache)

    def list_tasks() -> Iterator[ChunkTask]:
        for index in range(len(workloads)):
            runner = prepare_runner(index)
            with contextlib.suppress(Exception):  # it is raised again in its turn, once the earlier runs are stored
                for later_index in range(index + 1, len(workloads))[:lookahead]:
                    prepare_runner(later_index)
            yield from runner.list_tasks()

    return run_chunks(list_tasks(), thread_count)
