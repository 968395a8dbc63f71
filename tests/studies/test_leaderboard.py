"""The leaderboard: its scores, its cache and its command."""

import functools
import shlex
from pathlib import Path

import jax
import pandas as pd
import pytest
import xarray as xr

import jopprl as jp
from jopprl.cli import commands as cli
from jopprl.studies import leaderboard, suites

RIVER = jp.envs.river_swim(3, horizon=5)
BETA = jp.variation.Beta()
SIZES = {"episodes": 30, "seeds": 4}
USER_MODULE_SOURCE = """
import jopprl as jp

class Mine(jp.Agent):
    scale: float = jp.field(1.0, low=0)

    def q_values(self, memory, context, key):
        return context.plan(memory.expectation, self.scale / (1 + memory.visits))

short = jp.envs.river_swim(3, horizon=5)
"""


@pytest.fixture
def swept_labels(monkeypatch):
    """The label of the first agent of each sweep that the leaderboard runs."""
    labels = []
    original_sweep = leaderboard.sweep

    def record_sweep(key, agents, *args, **kwargs):
        labels.append(next(iter(agents)))
        return original_sweep(key, agents, *args, **kwargs)

    monkeypatch.setattr(leaderboard, "sweep", record_sweep)
    return labels


def test_baselines_cover_every_agent_and_suites_match_their_reward_type():
    public = [getattr(jp, name) for name in jp.__all__]
    agent_classes = {value for value in public if isinstance(value, type) and issubclass(value, jp.Agent)}
    baseline_classes = {
        type(getattr(agent, "agent", agent)) for entry in suites.BASELINES for agent in entry.agents.values()
    }
    assert agent_classes - baseline_classes == {jp.Agent, jp.Wrapper, jp.Opportunistic, jp.Forgetful}
    for name, problems in suites.SUITES.items():
        mdps = [problem(jax.random.key(0)) if callable(problem) else problem for problem in problems().values()]
        assert {mdp.reward_bounds is None for mdp in mdps} == {name == "known"}


@pytest.mark.slow
def test_scores_match_simulate_and_unchanged_agents_are_cached(tmp_path, swept_labels):
    bonus_scale = 1.0

    class Own(jp.Agent):
        def q_values(self, memory, context, key):
            return context.plan(memory.expectation, bonus_scale / (1 + memory.visits))

    def rank_agents():
        results = jp.leaderboard(Own(), RIVER, BETA, rivals=["UCRL2"], out=tmp_path, **SIZES)
        return jp.rank(results).set_index("agent")

    table = rank_agents()
    baseline = jp.UCRL2(float(table.setting["UCRL2"].removeprefix("scale=")))
    for label, agent in ("Own", Own()), ("UCRL2", baseline):
        expected = float(jp.simulate(0, agent, RIVER, BETA, **SIZES).total_regret.mean())
        assert table.regret[label] == pytest.approx(expected)
    pd.testing.assert_frame_equal(rank_agents(), table)
    bonus_scale = 50.0
    assert rank_agents().regret["Own"] != table.regret["Own"]
    assert swept_labels == ["Own", "UCRL2", "Own"]


@pytest.mark.slow
def test_grid_sets_only_agents_and_a_wrapped_problem_is_fingerprinted(tmp_path):
    class Noisy(jp.UCRL2):
        noise: float = 1.0

        def q_values(self, memory, context, key):
            return context.plan(memory.expectation, self.noise / (1 + memory.visits))

    def rank_agents(horizon):
        wrapper = functools.wraps(jp.envs.garnet)(lambda key: jp.envs.garnet(key, 3, 2, 2, horizon))
        options = {"grid": {"noise": [0.1, 3]}, "rivals": [], "out": tmp_path, **SIZES}
        return jp.rank(jp.leaderboard(Noisy(), wrapper, jp.variation.Daily(), **options))

    short = rank_agents(3)
    long = rank_agents(5)
    assert short.setting.item().startswith("noise=")
    assert short.regret.item() != long.regret.item()


@pytest.mark.parametrize("damage", ["flip", "truncate", "empty"])
def test_damaged_run_is_recomputed_once(damage, tmp_path, swept_labels):
    def run_leaderboard():
        return jp.leaderboard({"mine": jp.UCRL2(0.1)}, RIVER, BETA, rivals=[], out=tmp_path, **SIZES)

    expected = run_leaderboard()
    (path,) = tmp_path.glob("runs/*.nc")
    assert xr.load_dataset(path).attrs["format_version"] == 2
    content = path.read_bytes()
    value = expected.total_regret.values.ravel()[0]
    flipped = content.replace(value.tobytes(), (-value).tobytes())
    path.write_bytes({"flip": flipped, "truncate": content[:500], "empty": b""}[damage])
    assert run_leaderboard().identical(expected)
    assert run_leaderboard().identical(expected)
    assert swept_labels == ["mine", "mine"]
    assert len(list(tmp_path.glob("runs/*.damaged"))) == 1


def test_wrapper_of_a_built_in_problem_counts_as_user_code():
    wrapper = functools.wraps(jp.envs.garnet)(lambda key: jp.envs.garnet(key, horizon=3))
    assert not leaderboard._is_built_in_problem(wrapper)
    assert leaderboard._is_built_in_problem(jp.envs.garnet)
    assert leaderboard._is_built_in_problem(RIVER)


def test_grid_name_that_matches_wrapper_and_inner_agent_is_rejected():
    agent = jp.Forgetful(jp.Forgetful(jp.UCRL2()))
    with pytest.raises(ValueError, match="fits both"):
        jp.leaderboard(agent, RIVER, BETA, grid={"half_life": [5, 50]}, rivals=[], out=None)


def test_command_loads_an_agent_and_a_problem_from_a_user_file(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("idea.py").write_text(USER_MODULE_SOURCE)
    flags = shlex.split("--env idea.py:short --variation beta --rival OppUCRL2 --episodes 30 --seeds 4 --out o")
    assert cli.main(["leaderboard", *flags]) == 0
    assert "untuned" not in capsys.readouterr().out
    assert cli.main(["leaderboard", "--agent", "idea.py:Mine", "--set", "scale=0.1", *flags]) == 0
    advice = capsys.readouterr().out.split("untuned for Mine.")[1]
    assert cli.main(shlex.split(advice.split("  jopprl ")[1].splitlines()[0])) == 0
    assert "untuned" not in capsys.readouterr().out
    assert sorted(pd.read_csv("o/leaderboard.csv").agent) == ["Mine", "OppUCRL2"]
    assert "**" in Path("o/leaderboard-by-problem.md").read_text()
    assert Path("o/leaderboard.png").read_bytes().startswith(b"\x89PNG")
    assert cli.main(["leaderboard", "--agent", "idea.py:Mien", *flags]) == 1
    assert "Did you mean 'Mine'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"agents": jp.UCRL2()}, "A rival is called UCRL2 too"),
        ({"rivals": ["UCRL"]}, "Did you mean 'UCRL2'"),
        ({"suite": "unkown"}, "Did you mean 'unknown'"),
        ({"grid": {"scale": [1]}}, "for your own agents"),
        ({"agents": {"mine": jp.UCRL2()}, "grid": {"a": [1, 2]}}, "Unknown setting of your agents"),
    ],
)
def test_invalid_arguments_are_rejected_before_any_sweep(options, message, swept_labels):
    with pytest.raises(ValueError, match=message):
        jp.leaderboard(problems=RIVER, variations=BETA, **options)
    assert not swept_labels
