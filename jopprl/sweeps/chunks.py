"""Running a workload in chunks. Each chunk is one or more blocks, which all have one shape, so it compiles once."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
import xarray as xr
from jax import Array
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jopprl.agents.base import Agent
from jopprl.compiler import fingerprints
from jopprl.compiler.jit import to_arrays
from jopprl.compiler.programs import Program
from jopprl.operators import posterior_sampling
from jopprl.results.schema import AVERAGED_CURVES, CURVES, LABELS, get_kept_episodes, get_metric_axis_names
from jopprl.simulation.diagnostics import check_results, explain_nan_regret
from jopprl.simulation.executor import run_in_batches
from jopprl.simulation.factors import draw_factors
from jopprl.simulation.metrics import Metrics
from jopprl.simulation.problems import Problem
from jopprl.simulation.run import Run
from jopprl.simulation.streams import make_run_keys
from jopprl.sweeps import sharding
from jopprl.sweeps.chunk_sizing import ChunkSize
from jopprl.sweeps.run_cache import RunCache
from jopprl.sweeps.spec import Group, SweepSpec
from jopprl.sweeps.workloads import Workload, unwrap_agent
from jopprl.utils.threads import run_in_threads
from jopprl.variation import Process

#: Runs one chunk, and returns a dataset over `run` for each group in it. Any thread can call it.
type ChunkTask = Callable[[], list[xr.Dataset]]


class InvalidRunError(Exception):
    """A run has an invalid regret or factor. `raise_cause` names the cause, and must run in the caller's thread."""

    def __init__(self, raise_cause: Callable[[], None]) -> None:
        self.raise_cause = raise_cause


class ChunkRunner:
    """The three programs of a workload: its factors, its episodes and its thinned curves.

    The constructor traces them, and they compile in the background.
    """

    def __init__(
        self, spec: SweepSpec, workload: Workload, chunk_size: ChunkSize, cache: RunCache | None = None
    ) -> None:
        self.spec = spec
        self.cache = cache
        self.program_key = workload.program_key
        self.parts = workload.parts
        self.runs_per_chunk = chunk_size.device_count * chunk_size.runs_per_device
        self.runs_per_block = chunk_size.device_count * chunk_size.block_runs_per_device
        group = workload.first_group
        grid_points = [point for part in self.parts for point in part.group.grid_points]
        point_agents = [point.agent for point in grid_points]
        self.stacked_agents = to_arrays(jax.tree.map(lambda *leaves: np.stack(leaves), *point_agents))
        self.varying_leaves = _stack_varying_leaves([point.variation for point in grid_points])
        self.problem = to_arrays(group.problem)
        self.factor_constants = spec.key, to_arrays(grid_points[0].variation)

        # For each run: the index of its part, its index in that part's group, and its index in `grid_points`.
        self.part_indices = np.repeat(np.arange(len(self.parts)), [len(part.run_indices) for part in self.parts])
        self.run_indices = np.concatenate([part.run_indices for part in self.parts]).astype(np.int64)
        first_points = np.cumsum([0, *(len(part.group.grid_points) for part in self.parts)])
        self.point_indices = first_points[self.part_indices] + self.run_indices // group.seed_count
        self.seeds = (self.run_indices % group.seed_count).astype(np.int32)

        def compile_program(function: Callable, *args: PyTree, **static: Hashable) -> Program:
            return sharding.start_compiling_sharded(function, chunk_size.device_count, *args, **static)

        seeds, agents, leaves = self._select_inputs(np.arange(1))
        self.draw_factors = compile_program(
            _draw_keys_and_factors,
            (seeds, leaves),
            self.factor_constants,
            episodes=spec.episodes,
            fingerprint=fingerprints.combine_fingerprints(group.fingerprints["variation"]),
        )
        keys, factors = self.draw_factors.output_types
        with group.use_truncation():
            self.run_episodes = compile_program(
                _run_episodes,
                (keys, agents, factors),
                self.problem,
                metrics=spec.metrics,
                truncation=posterior_sampling.get_assumed_truncation(),
                fingerprint=fingerprints.combine_fingerprints(
                    group.fingerprints["agent"], group.fingerprints["problem"]
                ),
            )
        self.thin_curves = compile_program(
            _thin_curves, Run(**self.run_episodes.output_types), (), points=spec.points
        )
        self.is_part_reusable = np.array(
            [cache is not None and cache.is_reusable(self.program_key, part.group) for part in self.parts]
        )

    def list_tasks(self) -> Iterator[ChunkTask]:
        """Yield a task for each chunk."""
        for rows in _split_rows(np.arange(len(self.seeds)), self.runs_per_chunk):
            yield functools.partial(self._run_chunk, rows)

    def _select_inputs(self, rows: np.ndarray) -> tuple[np.ndarray, Agent, dict[int, Array]]:
        """Return the seeds, the agents and the process's varying leaves of a block, padded with its last run."""
        rows = np.pad(rows, (0, self.runs_per_block - len(rows)), "edge")
        select_points = functools.partial(np.take, indices=self.point_indices[rows], axis=0)
        return self.seeds[rows], *jax.tree.map(select_points, (self.stacked_agents, self.varying_leaves))

    def _run_chunk(self, rows: np.ndarray) -> list[xr.Dataset]:
        """Return a dataset for each group among `rows`, which are indices of the workload's runs."""
        blocks = list(map(self._run_block, _split_rows(rows, self.runs_per_block)))
        variables = jax.tree.map(lambda *arrays: np.concatenate(arrays), *blocks) if blocks[1:] else blocks[0]
        part_indices = self.part_indices[rows]
        datasets = []
        for part_index in np.unique(part_indices):
            offsets = slice(*np.searchsorted(part_indices, [part_index, part_index + 1]))
            part_variables = {name: values[offsets] for name, values in variables.items()}
            group = self.parts[part_index].group
            datasets.append(_make_dataset(self.spec, group, self.run_indices[rows[offsets]], part_variables))
        return datasets

    def _run_block(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Return the variables of `_thin_curves`, with any padding at the end."""
        seeds, agents, leaves = self._select_inputs(rows)
        keys, factors = self.draw_factors((seeds, leaves), self.factor_constants)

        def compute_run() -> Run:
            return Run(**self.run_episodes((keys, agents, factors), self.problem))

        if self.cache is not None and self.is_part_reusable[self.part_indices[rows]].all():
            run = self.cache.get_or_compute_run(self.program_key, (seeds, agents), factors, compute_run)
        else:
            run = compute_run()
        variables, is_valid = jax.device_get(self.thin_curves(run, ()))
        invalid_offsets = np.flatnonzero(~is_valid[: len(rows)])
        if invalid_offsets.size:
            offset = int(invalid_offsets[0])
            group = self.parts[self.part_indices[rows[offset]]].group
            run_index = int(self.run_indices[rows[offset]])
            raise InvalidRunError(functools.partial(_raise_invalid_run, self.spec, group, run_index, run, offset))
        return variables


def _split_rows(rows: np.ndarray, length: int) -> list[np.ndarray]:
    return [rows[start : start + length] for start in range(0, len(rows), length)]


def run_chunks(tasks: Iterable[ChunkTask], thread_count: int) -> Iterator[xr.Dataset]:
    """Yield the datasets of `tasks` in order. Raise ValueError at the first run that is invalid."""
    try:
        with contextlib.closing(run_in_threads(tasks, thread_count)) as results:
            for datasets in results:
                yield from datasets
    except InvalidRunError as error:
        error.raise_cause()


def _stack_varying_leaves(variations: list[Process]) -> dict[int, Array]:
    """Stack the leaves that differ between `variations`, by leaf index. A shared long trace is not copied."""
    columns = zip(*map(jax.tree.leaves, variations), strict=True)
    return {
        leaf_index: to_arrays(np.stack(column))
        for leaf_index, column in enumerate(columns)
        if not all(_is_equal(column[0], leaf) for leaf in column)
    }


def _is_equal(first: ArrayLike, second: ArrayLike) -> bool:
    return first is second or np.array_equal(first, second)


def _draw_keys_and_factors(
    batched: tuple[Array, dict[int, Array]], shared: tuple[Array, Process], *, episodes: int
) -> tuple[Array, Array]:
    """Return the keys [runs] and the factors [runs, episodes] of a chunk."""
    seeds, varying_leaves = batched
    sweep_key, first_variation = shared
    shared_leaves, treedef = jax.tree.flatten(first_variation)

    def draw_run_factors(run_key: Array, run_leaves: dict[int, Array]) -> Array:
        leaves = [run_leaves.get(index, leaf) for index, leaf in enumerate(shared_leaves)]
        return draw_factors(run_key[None], jax.tree.unflatten(treedef, leaves), episodes=episodes)[0]

    keys = make_run_keys(sweep_key, seeds)
    return keys, jax.vmap(draw_run_factors)(keys, varying_leaves)


def _run_episodes(
    batched: tuple[Array, Agent, Array],
    problem: Problem,
    *,
    metrics: Metrics,
    truncation: posterior_sampling.Truncation | None,
) -> dict[str, PyTree]:
    """Return the fields of a chunk's `Run`, since a cached program can return only tuples and dicts.

    `truncation` is an argument, so that it is part of the key of the trace on disk.
    """
    keys, agents, factors = batched
    with posterior_sampling.assume_truncation(truncation):
        return run_in_batches(keys, agents, problem, factors, metrics=metrics).__getstate__()


def _thin_curves(run: Run, _: tuple[()], *, points: int) -> tuple[dict[str, Array], Array]:
    """Return the variables that a sweep keeps, and a mask [runs] of the runs with valid regrets and factors.

    `total_regret` is [runs], a curve is [runs, points], and a metric is [runs, points, ...].
    """
    episode_count = run.regret.shape[1]
    kept_indices = slice(None) if points == episode_count else get_kept_episodes(episode_count, points) - 1
    variables = {"total_regret": run.total_regret}
    variables |= {name: getattr(run, name)[:, kept_indices] for name in CURVES}
    if points < episode_count:
        variables |= {name: _average_windows(getattr(run, name), points) for name in AVERAGED_CURVES}
    variables |= {name: curve[:, kept_indices] for name, curve in run.metrics.items()}
    is_valid = (variables["total_regret"] < np.inf) & (run.factor.min(axis=1) >= 0)
    return variables, is_valid


def _average_windows(curve: Array, point_count: int) -> Array:
    """Return the means [runs, points] of `curve` [runs, episodes] over windows that end at the kept episodes."""
    ends = get_kept_episodes(curve.shape[1], point_count)
    lengths = np.diff(ends, prepend=0)
    offsets = jnp.arange(lengths.max())
    windows = jnp.take(curve, (ends - lengths)[:, None] + offsets, axis=1, mode="clip")
    windows = jnp.where(offsets < lengths[:, None], windows, 0)
    # As in `Run.total_regret`: the rounding of a plain sum depends on the batch size.
    return jnp.cumsum(windows, axis=-1)[..., -1] / lengths.astype(curve.dtype)


def _make_dataset(
    spec: SweepSpec, group: Group, run_indices: np.ndarray, variables: dict[str, np.ndarray]
) -> xr.Dataset:
    """Return the `variables` of `_thin_curves`, for these runs of `group`, as a dataset over `run`."""
    run_count = len(run_indices)
    columns = {kind: np.full(run_count, label) for kind, label in zip(LABELS, group.labels, strict=True)}
    columns |= group.get_run_coordinates(run_indices)
    coords = {name: ("run", column) for name, column in columns.items()}
    data_vars = {}
    for name, values in variables.items():
        dimensions = ["run", "episode", *get_metric_axis_names(name, values.shape[2:])]
        data_vars[name] = dimensions[: values.ndim], values
    return xr.Dataset(data_vars, coords | {"episode": get_kept_episodes(spec.episodes, spec.points)})


def _raise_invalid_run(spec: SweepSpec, group: Group, run_index: int, run: Run, row: int) -> None:
    """Raise the error for the run of `group` at `run_index`, which is row `row` of the chunk `run`."""
    point_index, seed = divmod(run_index, group.seed_count)
    grid_point = group.grid_points[point_index]
    agent = unwrap_agent(spec, group, grid_point.agent)

    def explain_nan(index: tuple[int, ...]) -> str:
        run_key = make_run_keys(spec.key, jnp.array([seed]))[0]
        factors = np.asarray(run.factor[row, : index[0] + 1])
        return explain_nan_regret(run_key, agent, group.problem, jnp.asarray(factors), seed)

    coordinates = [f"{name}={value}" for name, value in (grid_point.coordinates | {"seed": seed}).items()]
    try:
        check_results(run.factor[row], run.regret[row], explain_nan)
        check_results(run.factor[row], run.total_regret[row])  # finite regrets may overflow in the sum
    except ValueError as error:
        raise ValueError(f"{error} ({', '.join([*group.labels, *coordinates])})") from None
