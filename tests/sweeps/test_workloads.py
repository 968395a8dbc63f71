"""Merging a sweep's agents into shared programs and chunks."""

import itertools

import jax
import numpy as np
import pytest

import jopprl as jp
from jopprl.compiler import programs
from jopprl.sweeps import chunks
from jopprl.sweeps.spec import SweepSpec
from jopprl.sweeps.workloads import GroupRuns, merge_groups
from jopprl.utils import devices

RIVER, BINARY = jp.envs.river_swim(3, 5), jp.variation.Binary()


class OwnUCRL2(jp.UCRL2):
    def q_values(self, memory, context, key):
        return super().q_values(memory, context, key)


def list_merged_labels(agents, problems=RIVER, variations=BINARY):
    spec = SweepSpec(0, agents, problems, variations, None, 10, 2, None)
    workloads = merge_groups(GroupRuns(group, np.arange(group.run_count)) for group in spec.groups)
    return [[part.group.labels[0] for part in workload.parts] for workload in workloads]


def test_agents_that_differ_only_in_numbers_or_opportunism_are_merged():
    agents = {"a": jp.UCRL2(0.1), "b": jp.PSRL(), "c": jp.OppUCRL2(), "d": jp.UCRL2(0.3), "e": jp.PSRL(0.5)}
    assert list_merged_labels(agents) == [["a", "c", "d"], ["b", "e"]]


def test_other_structures_code_problems_and_processes_are_not_merged():
    own = OwnUCRL2()
    agents = {"a": jp.UCRL2(), "b": jp.UCRL2(published=True), "c": own, "d": jp.Opportunistic(own)}
    assert list_merged_labels(agents) == [["a"], ["b"], ["c"], ["d"]]
    assert len(list_merged_labels(jp.UCRL2(), [RIVER, RIVER], [BINARY, BINARY])) == 4


@pytest.mark.parametrize("chunk", [None, 7])
def test_merged_runs_on_several_threads_equal_those_of_simulate(chunk, monkeypatch, tmp_path):
    monkeypatch.setattr(devices, "get_core_count", lambda: 3)
    agents = {"narrow": jp.UCRL2(0.03), "OppUCRL2": jp.OppUCRL2(), "wide": jp.UCRL2(0.3)}
    sizes = {"episodes": 30, "seeds": 20}
    grid = {"OppUCRL2": {"scale": [0.1, 0.2]}}
    results = jp.sweep(0, agents, RIVER, BINARY, grid=grid, **sizes, chunk=chunk, out=tmp_path, device="cpu")
    assert jp.load(tmp_path).regret.equals(results.regret)
    for label, agent in (agents | {"OppUCRL2": jp.OppUCRL2(0.2)}).items():
        expected = jp.simulate(0, agent, RIVER, BINARY, **sizes, device="cpu")
        actual = results.sel(agent=label, scale=0.2).squeeze()
        np.testing.assert_array_equal(actual.regret, expected.regret)
        np.testing.assert_array_equal(actual.exploration, expected.exploration)


def test_nan_error_names_the_base_agent_and_not_its_wrapper():
    agents = [jp.OppUCRL2(), jp.UCRL2(delta=1e-300)]
    with pytest.raises(ValueError, match=r"NaN.*\(UCRL2, ") as error:
        jp.sweep(0, [agents[0], agents[1].replace(scale=0)], RIVER, BINARY, episodes=30, seeds=20)
    assert "OppUCRL2" not in str(error.value)


class FactorAwareUCRL2(jp.UCRL2):
    def q_values(self, memory, context, key):
        return super().q_values(memory, context.replace(exploration=1 / (1 + context.factor)), key)


PROCESSES = {"binary": BINARY, "daily": jp.variation.Daily()}


def test_agents_with_and_without_catching_up_share_a_program():
    spec = SweepSpec(0, [jp.UCRL2(), jp.OppUCRL2()], RIVER, PROCESSES, None, 10, 2, None)
    workloads = merge_groups(GroupRuns(group, np.arange(group.run_count)) for group in spec.groups)
    assert [len(workload.parts) for workload in workloads] == [2, 2]
    assert len({workload.program_key for workload in workloads}) == 1


@pytest.mark.parametrize(
    ("agents", "expected_block_count"),
    [
        ({"base": jp.UCRL2(0.1), "opportunistic": jp.OppUCRL2(0.1)}, 6),
        ({"directed": jp.OppDirected()}, 4),
        ({"own": OwnUCRL2(0.1)}, 2),
        ({"own": FactorAwareUCRL2(0.1)}, 4),
    ],
    ids=["pair", "directed", "own base", "own factor-aware"],
)
def test_only_runs_that_ignore_the_factor_are_reused_for_other_processes(agents, expected_block_count, monkeypatch):
    computed_runs = []
    monkeypatch.setattr(devices, "get_core_count", lambda: 1)
    monkeypatch.setattr(chunks, "Run", lambda **fields: computed_runs.append(fields) or jp.Run(**fields))
    monkeypatch.setattr(chunks, "run_in_threads", lambda tasks, thread_count: (task() for task in tasks))
    sizes = {"episodes": 30, "seeds": 8, "device": "cpu"}
    results = jp.sweep(0, agents, RIVER, PROCESSES, **sizes, chunk=4)
    assert sum(isinstance(fields["gap"], jax.Array) for fields in computed_runs) == expected_block_count
    for (label, agent), (name, process) in itertools.product(agents.items(), PROCESSES.items()):
        expected = jp.simulate(0, agent, RIVER, process, **sizes)
        actual = results.sel(agent=label, variation=name).squeeze()
        for variable in "regret", "gap", "factor", "exploration", "total_regret":
            np.testing.assert_array_equal(actual[variable], getattr(expected, variable))


def test_sweeps_of_different_sizes_share_their_programs(monkeypatch):
    monkeypatch.setattr(devices, "get_core_count", lambda: 2)
    jp.sweep(0, jp.UCRL2(), jp.envs.river_swim(), BINARY, seeds=200, device="cpu")
    monkeypatch.setattr(programs, "Program", None)
    results = jp.sweep(0, jp.UCRL2(), jp.envs.river_swim(), BINARY, seeds=150, device="cpu")
    assert np.isfinite(results.total_regret).sum() == 150
