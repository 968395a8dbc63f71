"""The fast path: that every built-in agent takes it, and that it computes what plain `vmap` does."""

import functools
import re
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jopprl as jp
from jopprl.compiler import backward_scan, in_place_updates, interpreter, lowering
from jopprl.compiler.batching import run_kernel
from jopprl.compiler.scans import scan_into_buffer
from jopprl.estimates.counts import Counts
from jopprl.kernels.scatter_add import scatter_add
from jopprl.simulation import actions, agent_step
from jopprl.simulation.problems import Problem
from jopprl.studies.suites import BASELINES
from jopprl.utils.pytrees import replace_fields

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="the fast path is only for a CPU")
AGENTS = [jp.OppDirected(), *(next(iter(entry.agents.values())) for entry in BASELINES[1:])]
HORIZON = 13  # no other loop has this length, so it identifies the loops over the horizon
PLAIN_VMAP_CONFIG = lowering.LoweringConfig(is_cpu=False, use_fusion=False, is_reference=True)


def test_installed_jax_version_is_tested():
    assert lowering.IS_JAX_VERSION_TESTED, "The fast path is off on this JAX. See docs/contributing.md"


def test_untested_jax_version_disables_fusion_with_a_warning(monkeypatch):
    monkeypatch.setattr(lowering, "IS_JAX_VERSION_TESTED", False)
    with pytest.warns(UserWarning, match="fast path is untested"):
        assert not lowering.get_config().use_fusion


def find_horizon_loops(hlo_text):
    """Return, for each loop of `HORIZON` iterations, whether it is inside a fused call."""
    bodies = dict(re.findall(r"^(?:ENTRY )?%(\S+) \(.*\{\n((?:  .*\n)+)\}", hlo_text, re.M))

    def visit_computation(name, is_fused):
        for line in bodies[name].splitlines():
            if " while(" in line and f'"n":"{HORIZON}"' in line:
                yield is_fused
            callee = re.search(r" (?:while|call)\(.*(?:body|to_apply)=%([^\s,]+)", line)
            if callee:
                is_fused_call = 'inlineable="false"' in line and "small_call" in line
                yield from visit_computation(callee[1], is_fused or is_fused_call)

    entry_name = re.search(r"^ENTRY %(\S+)", hlo_text, re.M)[1]
    return list(visit_computation(entry_name, is_fused=False))


class BackwardScanAgent(jp.Agent):
    def act(self, memory, context, key):
        def step(next_values, index):
            q = context.rewards + jax.vmap(memory.expectation)(next_values) + index / (1 + memory.visits)
            return jax.nn.logsumexp(q, axis=-1), q.mean(axis=0)

        return jp.Softmax(context.backward(step, jnp.zeros((3, len(context.rewards)))), 0.1), memory


@pytest.mark.slow
@pytest.mark.parametrize("agent", [*AGENTS, BackwardScanAgent()], ids=lambda agent: agent.label)
@pytest.mark.parametrize(
    "mdp", [jp.envs.river_swim(5, HORIZON), jp.envs.frozen_lake(4, HORIZON)], ids=["river", "lake"]
)
def test_every_horizon_loop_is_inside_a_fused_call(agent, mdp):
    def simulate_regret(key):
        return jp.simulate(key, agent, mdp, jp.variation.Binary(), episodes=7, seeds=32).regret

    is_loop_fused = find_horizon_loops(jax.jit(simulate_regret).lower(0).compile().as_text())
    assert is_loop_fused
    assert all(is_loop_fused)


@pytest.mark.parametrize(
    ("states", "branching"), [(9, 1), (9, 3), (19, 19)], ids=["deterministic", "sparse", "dense"]
)
@pytest.mark.parametrize(
    "agent", [jp.UCRL2(0.05), jp.PSRL(), jp.BernsteinUCRL2(), jp.OppDirected(), BackwardScanAgent()], ids=repr
)
def test_batched_kernels_match_plain_vmap_under_nested_vmap(agent, states, branching):
    problem = Problem.from_mdp(jp.envs.garnet(0, states, 2, branching, horizon=4)).attach_action_gaps()
    environment = problem.make_environment(None)[0]
    keys = jax.random.split(jax.random.key(0), (2, 3))
    probabilities = environment.rows.weights
    weights = np.random.default_rng(0).poisson(5 * probabilities, (2, 3, *probabilities.shape))

    def run_episode(environment, weights, key):
        counts = Counts(replace_fields(Counts.empty(environment.rows)._rows, weights=weights))
        memory = agent.init(counts, agent_step.make_context(environment.task, key=key))
        context = agent_step.make_context(environment.task, 3, 0, 1.0)
        policy, _, _ = agent_step.plan_episode(agent, memory, context, key)
        # The values are rounded, so that both layouts break a near tie the same way.
        rounded_policy = jax.tree.map(lambda x: x.round(1), policy)
        gap, episode = environment.roll_out(rounded_policy, jnp.int32(0), key, batch_last=True)
        greedy_actions = actions.sample_actions(jp.Greedy(policy.values.round(1)), key)
        return policy, gap, episode.states, greedy_actions, counts.add(episode)

    def run_batch():
        return jax.jit(jax.vmap(jax.vmap(run_episode, (None, 0, 0)), (None, 0, 0)))(environment, weights, keys)

    actual = run_batch()
    with lowering.use_config(PLAIN_VMAP_CONFIG):
        expected = run_batch()
    chex.assert_trees_all_close(actual, expected, rtol=1e-4, atol=1e-5)


TABLE = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)
STEP_FUNCTIONS = {
    "soft maximum": lambda q, v, h, key: jax.nn.logsumexp(q, axis=1) + jax.nn.softmax(q).var(axis=1),
    "argmax": lambda q, v, h, key: jnp.take_along_axis(q + TABLE, q.argmax(axis=1)[:, None], 1)[:, 0] + q.argmin(),
    "products": lambda q, v, h, key: (q @ q.T) @ v / 9 + jnp.einsum("sa,sa->s", q, TABLE) + TABLE @ q[0],
    "step index": lambda q, v, h, key: q[:, h % 3] + jnp.asarray(TABLE)[h, 0] + jnp.where(h > 1, v, -v),
    "conditions": lambda q, v, h, key: (
        jax.lax.cond((q > 2).any(), lambda: v / 2, lambda: q.min(1)) * (q > -9).all()
    ),
    "shapes": lambda q, v, h, key: (
        jnp.concatenate([q.T.ravel()[::-2], v])[3:8] + jnp.pad(v, 1)[2:] + jnp.tile(v, 2)[1:6]
    ),
    "library calls": lambda q, v, h, key: jnp.sort(q, axis=0)[:, 0] + jnp.cumsum(v) + v.at[q.argmax(0)].add(1),
    "random draws": lambda q, v, h, key: (
        v + jax.random.normal(jax.random.fold_in(key, h), (5,)) + jp.random.normal(key, (5,))
    ),
    "inner loop": lambda q, v, h, key: jax.lax.fori_loop(0, 3, lambda i, x: jnp.tanh(x + q[:, i]), v),
    "functions": lambda q, v, h, key: (
        jax.nn.relu(v) + jax.nn.sigmoid(v) + jnp.sin(v) + abs(v) ** 0.3 + jax.lax.erf(v)
    ),
    "long sums": lambda q, v, h, key: (q[:, :, None] * v).sum() / 50 + jnp.outer(v, v).max() * 0.1 + v,
    "narrow types": lambda q, v, h, key: (
        jnp.einsum("sa,ta->s", q > 0, q > 0.2, preferred_element_type=float)
        + jax.lax.dot(100 * (q > 0).astype(jnp.int8), jnp.ones(3, jnp.int8), preferred_element_type=jnp.int32)
        + jnp.bitwise_or.reduce(1 << q.argmax(axis=1))
    ),
    "unused carry": lambda q, v, h, key: jnp.ones(5),
}


@pytest.mark.parametrize("name", STEP_FUNCTIONS)
@pytest.mark.parametrize("size_limit", [np.inf, 0], ids=["batch-last", "sequential"])
def test_backward_scan_matches_lax_scan_in_value_and_gradient(name, size_limit):
    rewards = np.random.default_rng(1).normal(size=(7, 5, 3))
    keys = jax.random.split(jax.random.key(0), 7)

    def compute_values(scan, rewards, key):
        def step(next_values, index):
            q = rewards + jnp.tanh(next_values)[:, None]
            return STEP_FUNCTIONS[name](q, next_values, index, key), (q, index, 1.0)

        return scan(step, jnp.full(5, 0.1))

    def run_lax_scan(step, carry):
        return jax.lax.scan(step, carry, jnp.arange(4), reverse=True)[1]

    def run_backward_scan(step, carry):
        return backward_scan.scan_backward(step, carry, 4, size_limit)

    def run_reference(step, carry):
        return step(carry, jnp.int32(2))[0], run_lax_scan(step, carry)

    def run_interpreted(step, carry):
        return interpreter.call_batch_last(lambda: (step(carry, jnp.int32(2))[0], run_backward_scan(step, carry)))

    def run_batch(scan):
        return jax.jit(jax.vmap(functools.partial(compute_values, scan)))(rewards, keys)

    def compute_gradient(scan):
        return jax.jit(jax.grad(lambda rewards: compute_values(scan, rewards, keys[0])[0].sum()))(rewards[0])

    assert_close = functools.partial(chex.assert_trees_all_close, rtol=1e-4, atol=1e-5)
    assert_close(run_batch(run_interpreted), run_batch(run_reference))
    assert_close(compute_gradient(run_backward_scan), compute_gradient(run_lax_scan))


@pytest.mark.parametrize("table_size", [5, 100, 2000], ids=["comparison", "scalar loop", "XLA scatter"])
def test_scatter_add_accumulates_repeated_indices_and_drops_out_of_range_index(table_size):
    rng = np.random.default_rng(0)
    tables = rng.random((3, table_size))
    amounts = rng.random((3, 30))
    index = rng.choice([0, 1, table_size - 1, table_size], (3, 30))
    expected = np.pad(tables, ((0, 0), (0, 1)))
    np.add.at(expected, (np.arange(3)[:, None], index), amounts)
    kernel = functools.partial(run_kernel, scatter_add, batch_last=True)
    actual = jax.jit(jax.vmap(kernel))(tables, index, amounts)
    np.testing.assert_allclose(actual, expected[:, :-1], rtol=1e-5)


@pytest.mark.skipif(not in_place_updates.IS_NEEDED, reason="only jaxlib 0.11 needs the compiler pass")
def test_buffer_update_inside_a_fused_call_is_not_an_xla_fusion():
    def fill_buffer(row):
        return scan_into_buffer(lambda carry, step: carry * 2 + step, lambda row: row, row, HORIZON)

    program = jax.jit(lambda row: run_kernel(fill_buffer, row, batch_last=False)).lower(jnp.ones(100)).compile()
    updates = re.findall(r"%\S*dynamic-update-slice\S* = \S+ (fusion|call)\(", program.as_text())
    assert updates == ["call"]
    expected = [2**step * 3 + 2**step - step - 2 for step in range(HORIZON)]
    np.testing.assert_array_equal(program(jnp.ones(100))[:, 0], expected)


@pytest.mark.skipif(not in_place_updates.IS_NEEDED, reason="only jaxlib 0.11 needs the compiler pass")
def test_compiler_pass_is_registered_under_an_explicit_config():
    """The registration lasts for the whole process, so this runs the test above in a new one."""
    program = f"""
import runpy
from jopprl.compiler import lowering
with lowering.use_config(lowering.LoweringConfig(is_cpu=True, use_fusion=True)):
    runpy.run_path({__file__!r})["{test_buffer_update_inside_a_fused_call_is_not_an_xla_fusion.__name__}"]()
"""
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("size", [129, 4097, 300_001])
def test_long_batch_last_sums_have_float32_accuracy(size):
    def sum_batch_last(row):
        return interpreter.call_batch_last(lambda: row.sum())

    rows = np.full((2, size), 0.1, np.float32) * np.float32([[1], [3]])
    expected = rows.astype(float).sum(axis=1)
    np.testing.assert_allclose(jax.jit(jax.vmap(sum_batch_last))(rows), expected, rtol=3e-6)
