"""A sweep's arguments, validated and expanded to grid points."""

import contextlib
import functools
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jopprl.agents.base import Agent
from jopprl.kernels import prng
from jopprl.results.collector import merge_grid_values, require_result_memory
from jopprl.results.schema import LABELS, RESERVED_NAMES, Labels, get_metric_axis_names
from jopprl.simulation import batch_sizing, factors, memory_estimate, preparation
from jopprl.simulation.metrics import MetricsArgument, MetricShapes, check_metrics
from jopprl.simulation.problems import Problem
from jopprl.simulation.tracing import fingerprint_agent, infer_metric_shapes
from jopprl.sweeps import factories, grids
from jopprl.sweeps.factories import ProblemArgument
from jopprl.sweeps.grids import GridValue
from jopprl.utils import memory, validation
from jopprl.utils.serialization import describe_value
from jopprl.variation import Process
from jopprl.variation.empirical import fingerprint_process

type OneOrMany[T] = T | Sequence[T] | Mapping[str, T]
type Grid = dict[str, list[GridValue]]
type Fingerprints = dict[str, str | None]
type _Coordinate = tuple[str, GridValue]  # a grid name and its value


class GridPoint(NamedTuple):
    """The value of each grid name, with the agent, process and problem that those values give."""

    coordinates: dict[str, GridValue]
    agent: Agent
    variation: Process
    problem: Problem


class Group(NamedTuple):
    """Grid points that share their labels, their problem and a compiled program.

    The index of a run in the group is `grid_point_index * seed_count + seed`.
    """

    labels: Labels
    problem: Problem
    grid_points: list[GridPoint]
    seed_count: int
    fingerprints: Fingerprints

    @property
    def first_agent(self) -> Agent:
        return self.grid_points[0].agent

    @property
    def run_count(self) -> int:
        return len(self.grid_points) * self.seed_count

    def use_truncation(self) -> contextlib.AbstractContextManager:
        """Return the context in which to trace this group's program."""
        return memory_estimate.use_truncation(self.first_agent, self.problem.rows)

    def get_run_coordinates(self, run_indices: np.ndarray) -> dict[str, np.ndarray]:
        """Return the value [runs] of each grid name, and the seed, of the runs at `run_indices`."""
        point_indices, seeds = np.divmod(run_indices, self.seed_count)
        coordinates = {}
        for name in self.grid_points[0].coordinates:
            values = np.array([grid_point.coordinates[name] for grid_point in self.grid_points])
            coordinates[name] = values[point_indices]
        return coordinates | {"seed": seeds}


class SweepSpec:
    """Everything that a sweep runs. The constructor validates the arguments of `sweep`, and runs nothing.

    Attributes:
        agents, problems, variations: Each by its label.
        grid: The values along each grid dimension of the results.
        points: The number of episodes that are kept of each curve.
        groups: All the grid points, grouped by compiled program.
        metric_shapes: The shape of each metric's value in one episode of one run.
    """

    def __init__(
        self,
        key: Array | int,
        agents: OneOrMany[Agent],
        problems: OneOrMany[ProblemArgument],
        variations: OneOrMany[Process],
        grid: Mapping[str, Any] | None,
        episodes: int,
        seeds: int,
        points: int | None,
        metrics: MetricsArgument = None,
    ) -> None:
        self.episodes = validation.check_integer("episodes", episodes)
        self.seeds = validation.check_integer("seeds", seeds)
        self.points = self.episodes
        if points is not None:
            self.points = min(self.episodes, validation.check_integer("points", points))
        self.agents: dict[str, Agent] = _assign_labels("agents", agents, _get_agent_label, allow_duplicates=False)
        self.problems: dict[str, ProblemArgument] = _assign_labels("problems", problems, _get_problem_label)
        self.variations: dict[str, Process] = _assign_labels("variations", variations, _get_process_label)
        self.key = prng.to_key(key)
        self.metrics = check_metrics(metrics)
        self._dtype = np.dtype(jax.dtypes.canonicalize_dtype(float))
        for agent in self.agents.values():
            preparation.check_agent(agent)
        draw_factors = functools.partial(factors.draw_factors, episodes=self.episodes)
        for variation in self.variations.values():
            jax.eval_shape(draw_factors, self.key[None], preparation.check_process(variation))
        self._resolve_grid({} if grid is None else grid)
        self._check_metric_names()

        grids_by_labels = {
            (agent, problem, variation): self._get_grid((agent, problem, variation))
            for agent, variation, problem in itertools.product(self.agents, self.variations, self.problems)
        }
        grids.check_point_count(sum(math.prod(map(len, axes.values())) for axes in grids_by_labels.values()))
        # A lower bound, checked before the grid points are built: the metrics' shapes are inferred from those.
        self._require_result_memory([()] * len(self.metrics))

        self._get_problem = functools.cache(self._build_problem)
        self._get_solved_problem = functools.cache(self._solve_problem)
        # Cached, so that each process computes its thresholds once.
        self._get_process = functools.cache(self._build_process)
        self._get_agent_and_process = functools.cache(self._build_agent_and_process)
        self._fingerprints: dict[Hashable, str | None] = {}
        self.groups: list[Group] = []
        for labels, axes in grids_by_labels.items():
            self.groups += self.build_groups(labels, itertools.product(*axes.values()), self.seeds)

        self.metric_shapes = self._infer_metric_shapes()
        self._check_array_metrics()

    def list_grid_names(self, labels: Labels) -> list[str]:
        """Return the grid names that apply under `labels`. Those of the problem come first."""
        return list(self._get_grid(labels))

    def has_problem_grid(self, problem_label: str) -> bool:
        """Whether the grid sets a parameter of this problem's factory."""
        return bool(self._grids["problem"][problem_label])

    def build_groups(
        self, labels: Labels, value_tuples: Iterable[tuple[GridValue, ...]], seed_count: int
    ) -> Iterator[Group]:
        """Yield the groups for `value_tuples`, which follow `list_grid_names` and need not be on the grid."""
        agent_label, problem_label, variation_label = labels
        names = self.list_grid_names(labels)
        problem_name_count = len(self._grids["problem"][problem_label])
        checked_programs = set()
        points_by_program = defaultdict(list)
        for values in value_tuples:
            coordinates = tuple(zip(names, values, strict=True))
            problem_coordinates = coordinates[:problem_name_count]
            other_coordinates = coordinates[problem_name_count:]
            agent, process, treedef = self._get_agent_and_process(agent_label, variation_label, other_coordinates)
            program_key = treedef, problem_coordinates
            if program_key not in checked_programs:
                # This traces the agent, which must be fitted. It precedes the solve, which may exhaust memory too.
                unsolved_problem = self._get_problem(problem_label, problem_coordinates)
                batch_sizing.require_memory(agent, unsolved_problem, self.episodes, seeds=1)
                checked_programs.add(program_key)
            problem = self._get_solved_problem(problem_label, problem_coordinates)
            truncation = memory_estimate.get_agent_truncation(agent, problem.rows)
            points_by_program[program_key, truncation].append(GridPoint(dict(coordinates), agent, process, problem))
        for grid_points in points_by_program.values():
            fingerprints = self.compute_fingerprints(labels, grid_points[0])
            yield Group(labels, grid_points[0].problem, grid_points, seed_count, fingerprints)

    def compute_fingerprints(
        self, labels: Labels, grid_point: GridPoint, include_built_ins: bool = False
    ) -> Fingerprints:
        """Return `preparation.compute_fingerprints`. Each of the three is traced once for all that share it."""
        _, agent, variation, problem = grid_point
        agent_label, _, variation_label = labels

        def compute_once(cache_key: Hashable, function: Callable[..., str | None], *args: Any) -> str | None:
            cache_key = cache_key, function, include_built_ins
            if cache_key not in self._fingerprints:
                options = {"include_built_ins": include_built_ins, "bypass_trace_cache": True}
                self._fingerprints[cache_key] = function(*args, **options)
            return self._fingerprints[cache_key]

        agent_key = agent_label, id(problem), get_leaf_types(agent)
        variation_key = variation_label, get_leaf_types(variation)
        return {
            "agent": compute_once(agent_key, fingerprint_agent, agent, problem.rows, problem.task, self.metrics),
            "problem": compute_once(id(problem), preparation.fingerprint_problem, problem),
            "variation": compute_once(variation_key, fingerprint_process, variation, self.episodes),
        }

    def estimate_array_metric_bytes(self, episode_count: int) -> int:
        """Return the bytes that one run's array metrics need over `episode_count` episodes, with their copies."""
        return memory_estimate.estimate_array_metric_bytes(self.metric_shapes, episode_count)

    def build_manifest(self) -> dict[str, Any]:
        """Return the sweep's manifest as JSON data. All calls on one directory must share its "experiment"."""
        owners = self._get_owners()
        experiment: dict[str, Any] = {
            "key": jax.random.key_data(self.key).tolist(),
            "episodes": self.episodes,
            "points": self.points,
            "precision": self._dtype.name,
        }
        # The order of the keys is part of the digest in the manifest's file name.
        for kind in LABELS:
            experiment[kind] = {
                label: describe_value(owner, hash_large_arrays=True) for label, owner in owners[kind].items()
            }
        for kind in ("agent", "variation", "problem"):
            experiment[f"{kind} grid"] = {label: sorted(grid) for label, grid in self._grids[kind].items()}
        experiment["metrics"] = [name for name, _ in self.metrics]
        array_shapes = {name: list(shape) for name, shape in self.metric_shapes.items() if shape}
        if array_shapes:
            experiment["metric shapes"] = array_shapes
        return {
            "experiment": experiment,
            **{kind: list(owners[kind]) for kind in LABELS},
            "grid": self.grid,
            "agent values": self._grids["agent"],
            "seeds": self.seeds,
        }

    def _get_owners(self) -> dict[str, Mapping[str, object]]:
        """Return the objects whose settings a grid may name, by kind and then by label."""
        return {"agent": self.agents, "problem": self.problems, "variation": self.variations}

    def _resolve_grid(self, grid: Mapping[str, Any]) -> None:
        """Find the grid of each agent, problem and process, and the values along each dimension."""
        owners = self._get_owners()
        self._grids: dict[str, dict[str, Grid]] = {kind: {label: {} for label in owners[kind]} for kind in LABELS}
        self._setting_paths: dict[tuple[str, str, str], tuple[str, ...]] = {}
        value_lists = defaultdict(list)
        for axis in grids.resolve_grid(grid, owners):
            kind, label, path = axis.target
            self._grids[kind][label][axis.dimension] = axis.values
            self._setting_paths[kind, label, axis.dimension] = path
            value_lists[axis.dimension].append(axis.values)
        self.grid: Grid = {dimension: merge_grid_values(lists) for dimension, lists in value_lists.items()}

    def _get_grid(self, labels: Labels) -> Grid:
        agent, problem, variation = labels
        return self._grids["problem"][problem] | self._grids["variation"][variation] | self._grids["agent"][agent]

    def _select_settings(
        self, kind: str, label: str, coordinates: Iterable[_Coordinate]
    ) -> dict[tuple[str, ...], GridValue]:
        """Return the `coordinates` that set this agent, problem or variation, by the paths of its settings."""
        return {
            self._setting_paths[kind, label, name]: value
            for name, value in coordinates
            if (kind, label, name) in self._setting_paths
        }

    def _build_agent_and_process(
        self, agent_label: str, variation_label: str, coordinates: tuple[_Coordinate, ...]
    ) -> tuple[Agent, Process, Hashable]:
        """Return the fitted agent and the process at `coordinates`, and the treedef of the pair."""
        values = dict(coordinates)
        process_coordinates = tuple((name, values[name]) for name in self._grids["variation"][variation_label])
        process = self._get_process(variation_label, process_coordinates)
        settings = self._select_settings("agent", agent_label, coordinates)
        agent = grids.replace_settings(self.agents[agent_label], settings).fitted_to(process)
        return agent, process, jax.tree.structure((agent, process))

    def _build_process(self, label: str, coordinates: tuple[_Coordinate, ...]) -> Process:
        settings = self._select_settings("variation", label, coordinates)
        return grids.replace_settings(self.variations[label], settings)

    def _build_problem(self, label: str, coordinates: tuple[_Coordinate, ...]) -> Problem:
        settings = self._select_settings("problem", label, coordinates)
        arguments = {path[0]: value for path, value in settings.items()}
        return Problem.from_mdp(factories.bind_arguments(self.problems[label], arguments))

    def _solve_problem(self, label: str, coordinates: tuple[_Coordinate, ...]) -> Problem:
        return self._get_problem(label, coordinates).attach_action_gaps()

    def _require_result_memory(self, metric_shapes: Iterable[tuple[int, ...]]) -> None:
        label_count = len(self.agents) * len(self.problems) * len(self.variations)
        run_count = label_count * math.prod(map(len, self.grid.values())) * self.seeds
        require_result_memory(run_count, self.points, metric_shapes, self._dtype)

    def _check_metric_names(self) -> None:
        for name, _ in self.metrics:
            if name in (*RESERVED_NAMES, *self.grid) or not name.replace(" ", "_").isidentifier():
                raise ValueError(
                    f"A metric cannot be called {name!r}. "
                    "Use an identifier that is not a variable or a dimension of the results"
                )

    def _infer_metric_shapes(self) -> MetricShapes:
        """Return the shape of each metric, or raise ValueError if it differs between two groups."""
        # Groups that differ only in their process have the same shapes, so one of them is traced.
        groups_by_program: dict[Hashable, Group] = {}
        for group in self.groups:
            program_key = group.labels[0], id(group.problem), jax.tree.structure(group.first_agent)
            groups_by_program.setdefault(program_key, group)

        def infer_group_shapes(group: Group) -> MetricShapes:
            return infer_metric_shapes(group.first_agent, group.problem.rows, group.problem.task, self.metrics)

        first_group, *other_groups = groups_by_program.values()
        expected_shapes = infer_group_shapes(first_group)
        for group in other_groups:
            for name, shape in infer_group_shapes(group).items():
                if shape != expected_shapes[name]:
                    raise ValueError(
                        f"The metric {name!r} has shape {expected_shapes[name]} for "
                        f"({_describe_group(first_group)}), and {shape} for ({_describe_group(group)}). "
                        "A sweep needs one shape for each metric: pad or reduce it, or run separate sweeps"
                    )
        return expected_shapes

    def _check_array_metrics(self) -> None:
        """Raise ValueError if an array metric is empty, needs a dimension name that is in use, or is too large."""
        for name, shape in self.metric_shapes.items():
            if 0 in shape:
                raise ValueError(f"The metric {name!r} returns an empty array, of shape {shape}")
            for axis_name in get_metric_axis_names(name, shape):
                if axis_name in self.grid or axis_name in self.metric_shapes:
                    raise ValueError(
                        f"The array metric {name!r} needs the dimension {axis_name!r}, which is also the name of a "
                        "metric or of a grid dimension. Rename the metric"
                    )
        self._require_result_memory(self.metric_shapes.values())
        # The device holds every episode of a run, since `points` thins the curves afterwards.
        device_bytes = self.estimate_array_metric_bytes(self.episodes)
        remedy = "Return a smaller array, or lower episodes"
        memory.require_bytes("The array metrics of one run", device_bytes, remedy, on_device=True)


def _describe_group(group: Group) -> str:
    """Return the labels of `group` and the coordinates of its first grid point, for an error message."""
    coordinates = [f"{name}={value}" for name, value in group.grid_points[0].coordinates.items()]
    return ", ".join([*group.labels, *coordinates])


def _get_agent_label(agent: object) -> str:
    return agent.label if isinstance(agent, Agent) else repr(agent)


def _get_problem_label(problem: object) -> str:
    unwrapped = getattr(problem, "func", problem)  # a functools.partial has no name of its own
    name = getattr(unwrapped, "__name__", "")
    return name if name.isidentifier() else "MDP"


def _get_process_label(process: object) -> str:
    return type(process).__name__


def _assign_labels(
    parameter_name: str, argument: object, get_label: Callable[[object], str], allow_duplicates: bool = True
) -> dict[str, Any]:
    """Convert one item, a list or a dict to a dict by label.

    Items of a list that share a label get their index appended, or raise ValueError without `allow_duplicates`.
    """
    if isinstance(argument, Mapping):
        items_by_label = dict(argument)
    else:
        items = list(argument) if isinstance(argument, list | tuple) else [argument]
        labels = [get_label(item) for item in items]
        duplicates = [label for label, count in Counter(labels).items() if count > 1]
        if duplicates and not allow_duplicates:
            raise ValueError(
                f"Two {parameter_name} have the label {duplicates[0]!r}. Name them in a dict, or use a grid"
            )
        labels = [f"{label} {index}" if label in duplicates else label for index, label in enumerate(labels)]
        items_by_label = dict(zip(labels, items, strict=True))
    if not items_by_label or not all(isinstance(label, str) and label for label in items_by_label):
        raise ValueError(f"{parameter_name} must be one, a list or a dict with string keys, got {argument!r:.60}")
    return items_by_label


def get_leaf_types(tree: object) -> Hashable:
    """Return the structure of `tree`, and the shape and the kind of dtype of each leaf."""
    leaves, treedef = jax.tree.flatten(tree)
    return treedef, tuple((np.shape(leaf), np.result_type(leaf).kind) for leaf in leaves)
