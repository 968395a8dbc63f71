"""The host driver: batches, segments and threads change no result, and progress and Ctrl-C work."""

import contextlib
import itertools
import signal
import subprocess
import sys
from unittest import mock

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jopprl as jp
from jopprl.compiler import lowering
from jopprl.simulation import cost_model, curve_buffers, host_driver
from jopprl.simulation.problems import Problem
from jopprl.utils import devices, progress

RIVER, BINARY = jp.envs.river_swim(3, 5), jp.variation.Binary()


def draw_garnet(key):
    return jp.envs.garnet(key, 4, 2, 2, horizon=3).with_unknown_rewards(noise=0.5)


@pytest.mark.parametrize(
    ("mdp", "lowering_config"),
    [
        (RIVER, None),
        *(pytest.param(*x, marks=pytest.mark.slow) for x in ((draw_garnet, None), (RIVER, lowering.ACCELERATOR))),
    ],
)
def test_batches_segments_and_threads_match_one_traced_program(mdp, lowering_config, monkeypatch):
    def simulate(key):
        sizes = {"episodes": 75, "seeds": 70, "keep_memory": True, "metrics": jp.metrics.coverage}
        return jp.simulate(key, jp.OppUCRL2(0.1, window=8), mdp, jp.variation.Markov(), **sizes)

    monkeypatch.setattr(host_driver, "_TARGET_SEGMENT_SECONDS", 1e-4)
    monkeypatch.setattr(cost_model, "_MIN_THREADED_SECONDS", 0)
    monkeypatch.setattr(devices, "get_core_count", lambda: 2)
    with lowering.use_config(lowering_config or lowering.get_config()):
        chex.assert_trees_all_close(simulate(0), jax.jit(simulate)(0), atol=1e-5)


def test_threads_keep_the_callers_precision(monkeypatch):
    monkeypatch.setattr(cost_model, "_MIN_THREADED_SECONDS", 0)
    monkeypatch.setattr(devices, "get_core_count", lambda: 2)
    with jax.enable_x64(True):
        run = jp.simulate(0, jp.UCRL2(), RIVER, jp.variation.Constant(0.1), episodes=5, seeds=70)
        assert run.regret.dtype == np.float64
        assert run.factor[-1, -1] == 0.1


@pytest.mark.skipif(
    jax.default_backend() != "cpu", reason="an accelerator's batch size depends on the number of runs"
)
@pytest.mark.parametrize("agent", [jp.OppUCRL2(), jp.PSRL()], ids=lambda agent: agent.label)
def test_other_numbers_of_episodes_and_seeds_do_not_recompile(agent, caplog):
    jp.simulate(0, agent, mdp := jp.envs.frozen_lake(), BINARY, episodes=100, seeds=20)
    with jax.log_compiles():
        for episodes, seeds in (7, 1), (333, 50):
            assert jp.simulate(0, agent, mdp, BINARY, episodes=episodes, seeds=seeds).gap.shape == (seeds, episodes)
    assert not [line for line in caplog.messages if "Finished XLA compilation" in line]


@pytest.mark.parametrize("agent", [jp.UCRL2(), jp.PSRL()], ids=lambda agent: agent.label)
def test_long_job_uses_every_core_without_padding(agent, monkeypatch):
    monkeypatch.setattr(devices, "get_core_count", lambda: 10)
    mdp = jp.envs.garnet(0, 200, 4, 3, horizon=20)
    with jax.default_device("cpu"):
        batch_size, thread_count = cost_model.choose_batch_size_and_thread_count(
            cost_model.Job(agent, Problem.from_mdp(mdp), episodes=10**5, runs=20)
        )
    assert (thread_count, 20 % batch_size) == (10, 0)


def test_code_may_close_over_a_callers_tracer():
    def compute_total_regret(power):
        agent = jp.OppUCRL2(0.1, curve=lambda n: 1 - n**power)
        return jp.simulate(0, agent, RIVER, jp.variation.Daily(), episodes=20, seeds=3).total_regret

    np.testing.assert_allclose(
        jax.vmap(compute_total_regret)(jnp.array([0.5, 2.0]))[1], compute_total_regret(2.0), rtol=1e-5
    )


def test_terminal_shows_a_bar_only_for_a_long_run(capsys, monkeypatch):
    def get_output(**options):
        jp.simulate(0, jp.UCRL2(), RIVER, BINARY, episodes=5000, seeds=2, **options)
        return capsys.readouterr().err

    monkeypatch.setattr(progress, "_is_interactive", lambda: True)
    monkeypatch.setattr(host_driver, "_PROGRESS_DELAY_SECONDS", 1e6)
    assert not get_output()
    monkeypatch.setattr(host_driver, "_PROGRESS_DELAY_SECONDS", 0)
    assert "10.0k/10.0k" in get_output()
    assert not get_output(progress=False)


@pytest.mark.parametrize(("interval_seconds", "line_count"), [(0, 10), (1e6, 0)])
def test_log_file_gets_at_most_ten_plain_lines(interval_seconds, line_count, capsys, monkeypatch):
    monkeypatch.setattr(progress, "_MIN_LOG_INTERVAL_SECONDS", interval_seconds)
    with progress.report_progress(1000, "run") as add_progress:
        for _ in range(1000):
            add_progress(1)
    lines = capsys.readouterr().err.splitlines()
    assert [line.partition(" in ")[0] for line in lines] == [
        f"jopprl: {100 * (index + 1):,} of 1,000 runs" for index in range(line_count)
    ]


class HostBonus(jp.Agent):
    def q_values(self, memory, context, key):
        bonus = jax.pure_callback(np.sqrt, context.factor, context.factor, vmap_method="expand_dims")
        return context.plan(memory.expectation, bonus)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="an accelerator's segments have a fixed length")
@pytest.mark.parametrize("agent", [jp.OppUCRL2(curve=lambda n: 1 - n), HostBonus()], ids=lambda agent: agent.label)
def test_users_code_returns_to_python_after_one_episode_and_then_gradually_less_often(agent, monkeypatch):
    counts = []
    monkeypatch.setattr(host_driver, "report_progress", lambda *_, **__: contextlib.nullcontext(counts.append))
    jp.simulate(0, agent, RIVER, BINARY, episodes=100, seeds=1)
    assert (counts[0], sum(counts)) == (1, 100)
    assert all(later <= 8 * earlier for earlier, later in itertools.pairwise(counts))


def test_short_runs_retain_only_their_own_factors():
    retained_bytes = []
    collect_curves = curve_buffers.HostBuffers.collect_curves

    def record_sizes(self):
        results = collect_curves(self)
        retained_bytes.extend(
            (leaf if leaf.base is None else leaf.base).nbytes for leaf in jax.tree.leaves(results)
        )
        return results

    with mock.patch.object(curve_buffers.HostBuffers, "collect_curves", record_sizes):
        jp.simulate(0, jp.UCRL2(), RIVER, BINARY, episodes=2, seeds=64, device="cpu")
    assert sum(retained_bytes) == 3 * 2 * 64 * 4  # three float32 curves of two episodes


def test_memory_that_starts_as_a_python_integer_may_become_a_float():
    class Summing(jp.UCRL2):
        def init(self, counts, context):
            return counts, 0

        def q_values(self, memory, context, key):
            return super().q_values(memory[0], context, key)

        def update(self, memory, episode, context):
            return memory[0].add(episode), memory[1] + 0.5

    run = jp.simulate(0, Summing(), RIVER, BINARY, episodes=10, seeds=2, keep_memory=True)
    assert run.memory[1].tolist() == [5, 5]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="it has no SIGINT to send")
def test_ctrl_c_ends_a_run_that_would_take_an_hour():
    program = """
import signal, jopprl as jp, jopprl.utils.progress
jopprl.utils.progress._is_interactive = lambda: True
signal.signal(signal.SIGINT, signal.default_int_handler)
jp.simulate(0, jp.PSRL(), jp.envs.garnet(0, 500, 4, 3, 50), jp.variation.Binary(), episodes=200_000)
"""
    with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any("episode/s" in line for line in process.stderr)
            process.send_signal(signal.SIGINT)
            assert "KeyboardInterrupt" in process.communicate(timeout=120)[1]
        finally:
            process.kill()


@pytest.mark.parametrize(("agent", "mdp"), [(jp.UCRL2(), jp.envs.river_swim()), (jp.PSRL(), jp.envs.frozen_lake())])
def test_compiled_batch_size_is_kept_unless_another_saves_more_than_its_compilation(agent, mdp, monkeypatch):
    monkeypatch.setattr(devices, "get_core_count", lambda: 1)

    def choose_batch_size(run_count, compiled_sizes=()):
        job = cost_model.Job(agent, Problem.from_mdp(mdp), 1000, run_count)
        with devices.use_cpu():
            return cost_model.choose_batch_size_and_thread_count(job, compiled_sizes)[0]

    small_size, large_size = choose_batch_size(3), choose_batch_size(192)
    assert small_size < large_size
    assert choose_batch_size(192, {small_size}) == small_size
    assert choose_batch_size(3, {large_size}) == large_size
    assert choose_batch_size(192_000, {small_size}) == large_size
