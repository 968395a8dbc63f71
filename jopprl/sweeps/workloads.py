"""Merging the groups whose agents differ only in their numbers, so that they share a program and its chunks."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import NamedTuple

import jax
import numpy as np

from jopprl.agents.base import Agent
from jopprl.agents.opportunistic import Opportunistic
from jopprl.simulation import memory_estimate
from jopprl.sweeps.spec import Group, SweepSpec, get_leaf_types


class GroupRuns(NamedTuple):
    """A subset of the runs of one group."""

    group: Group
    run_indices: np.ndarray


class Workload(NamedTuple):
    """Runs with one problem and one process, in the order in which they fill chunks.

    Attributes:
        parts: The runs. The agents of all the groups have one structure.
        program_key: It is equal for the workloads that differ only in their process, and so can share a program.
    """

    parts: list[GroupRuns]
    program_key: Hashable

    @property
    def first_group(self) -> Group:
        return self.parts[0].group

    @property
    def run_count(self) -> int:
        return sum(len(run_indices) for _, run_indices in self.parts)


def merge_groups(runs: Iterable[GroupRuns]) -> list[Workload]:
    """Return the workloads of `runs`. An agent takes its most general equivalent form that is among them."""
    runs = list(runs)
    program_keys = {_get_program_key(group) for group, _ in runs}
    parts_by_key = defaultdict(list)
    for group, run_indices in runs:
        if group.fingerprints["agent"] == "":  # a user's code might distinguish the forms
            first_point = group._replace(grid_points=group.grid_points[:1])
            for convert in _add_inactive_catch_up, _add_inactive_wrapper:
                if _get_program_key(_convert_agents(convert, first_point)) in program_keys:
                    group = _convert_agents(convert, group)
                    break
        process_key = (
            group.labels[2],
            get_leaf_types(group.grid_points[0].variation),
            group.fingerprints["variation"],
        )
        parts_by_key[_get_program_key(group), process_key].append(GroupRuns(group, run_indices))
    return [Workload(parts, program_key) for (program_key, _), parts in parts_by_key.items()]


def unwrap_agent(spec: SweepSpec, group: Group, agent: Agent) -> Agent:
    """Return an `agent` of a workload's `group` without any wrapper from `merge_groups`."""
    is_wrapped = isinstance(agent, Opportunistic) and agent.label != spec.agents[group.labels[0]].label
    return agent.agent if is_wrapped else agent  # type: ignore[attr-defined]


def _get_program_key(group: Group) -> Hashable:
    agent = group.first_agent
    truncation = memory_estimate.get_agent_truncation(agent, group.problem.rows)
    # Code with no fingerprint may differ between two agents that look the same.
    code_key = group.labels[0] if group.fingerprints["agent"] is None else group.fingerprints["agent"]
    return get_leaf_types(agent), code_key, truncation, group.labels[1], id(group.problem)


def _convert_agents(convert: Callable[[Agent], Agent], group: Group) -> Group:
    return group._replace(grid_points=[point._replace(agent=convert(point.agent)) for point in group.grid_points])


def _add_inactive_wrapper(agent: Agent) -> Opportunistic:
    """Return `agent` in an `Opportunistic` whose exploration level is 1 at every finite factor."""
    return Opportunistic(agent, l_min=_get_max_float(), l_max=_get_max_float())


def _add_inactive_catch_up(agent: Agent) -> Agent:
    """Return `agent` as an `Opportunistic` with a `catch_up_after` that no run reaches, if it has none."""
    wrapped = agent if isinstance(agent, Opportunistic) else _add_inactive_wrapper(agent)
    has_catch_up = wrapped.l_max is None or wrapped.catch_up_after is not None
    return wrapped if has_catch_up else wrapped.replace(catch_up_after=_get_max_float())


def _get_max_float() -> float:
    return float(np.finfo(jax.dtypes.canonicalize_dtype(float)).max)
