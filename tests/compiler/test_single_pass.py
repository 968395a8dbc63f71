"""The accelerator's single pass and its kernels, checked on a CPU."""

import gc
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jopprl as jp
from jopprl.compiler import lowering, recursions, unrolling
from jopprl.operators.ordering import make_greedy_allocation

SEED_COUNT = 11
SMALL = jp.envs.garnet(0, 5, 3, 2, horizon=7)
LARGE = jp.envs.garnet(0, 17, 3, 2, horizon=7)


def mask_some_actions(mdp):
    available = np.ones((mdp.states, mdp.actions), bool)
    available[::2, 0] = False
    return jp.MDP(mdp.transitions, mdp.rewards, horizon=mdp.horizon, available=available)


class Planning(jp.Agent):
    def q_values(self, memory, context, key):
        return context.plan(memory.expectation, 1 / (1 + memory.visits))


class Recursing(jp.Agent):
    def q_values(self, memory, context, key):
        def back_up_step(next_values, step):
            q = context.rewards + 1 / (1 + memory.visits) + memory.expectation(next_values)
            return q.max(axis=1), (q.sum(), q)

        return context.backward(back_up_step)[1]


class Negating(Planning):
    def q_values(self, memory, context, key):
        return -super().q_values(memory, context, key)


def simulate_gaps(agent, mdp, key):
    return jp.simulate(key, agent, mdp, jp.variation.Binary(), episodes=10, seeds=SEED_COUNT).gap


def has_q_table(agent, mdp):
    """Whether the accelerator's program has a float array with an entry for each run, step and pair."""
    with lowering.use_config(lowering.ACCELERATOR):
        program = jax.jit(lambda key: simulate_gaps(agent, mdp, key)).lower(0).as_text()
    sizes = {np.prod(list(map(int, shape.split("x")))) for shape in re.findall(r"tensor<([\dx]+)xf32>", program)}
    return SEED_COUNT * mdp.horizon * mdp.states * mdp.actions in sizes


@pytest.mark.parametrize(
    ("agent", "mdp", "expected"),
    [(Planning(), mask_some_actions(SMALL), False), (Recursing(), LARGE, False), (Negating(), SMALL, True)],
)
def test_q_table_is_stored_only_if_the_agent_changes_it(agent, mdp, expected):
    assert has_q_table(agent, mdp) == expected


@pytest.mark.parametrize(
    ("agent", "mdp"),
    [
        (Planning(), mask_some_actions(SMALL)),
        (Recursing(), mask_some_actions(LARGE)),
        pytest.param(Recursing(), SMALL, marks=pytest.mark.slow),
        pytest.param(Negating(), SMALL, marks=pytest.mark.slow),
        pytest.param(Negating(), jp.envs.garnet(0, 17, 3, 1, horizon=7), marks=pytest.mark.slow),
        pytest.param(Planning(), jp.envs.garnet(0, 3, 40, 2, horizon=3), marks=pytest.mark.slow),
    ],
)
def test_single_pass_gives_the_gaps_of_the_cpu_program(agent, mdp):
    with jax.default_device("cpu"):
        expected = simulate_gaps(agent, mdp, 0)
    with lowering.use_config(lowering.ACCELERATOR):
        actual = jax.jit(lambda key: simulate_gaps(agent, mdp, key))(0)
    assert expected.max() > 0.1
    assert np.isclose(actual, expected, atol=1e-5).all(axis=1).mean() > 0.9  # rounding may break a tie differently


def test_record_of_a_recursion_ends_with_its_table():
    with lowering.use_config(lowering.ACCELERATOR), jax.checking_leaks():
        jax.make_jaxpr(lambda key: simulate_gaps(Planning(), SMALL, key))(0)
    gc.collect()
    assert not recursions._RECURSIONS


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("max_equations", [30, 10**4])
def test_unrolled_scan_matches_lax_scan(reverse, max_equations, monkeypatch):
    weights = jnp.linspace(0.1, 1, 4)

    def step(carry, index):
        values = jnp.sin(carry["values"] * jnp.sqrt(weights) + index) + carry["values"].max()
        return {"values": values, "total": carry["total"] + values.sum()}, (values, 2)

    monkeypatch.setattr(unrolling, "_MAX_UNROLLED_EQUATIONS", max_equations)
    carry = {"values": jnp.arange(4.0), "total": jnp.zeros(())}
    actual = unrolling.scan_unrolled(step, carry, 11, reverse)
    expected = jax.lax.scan(step, carry, jnp.arange(11), reverse=reverse)
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-4), actual, expected)


@pytest.mark.parametrize("state_count", [1, 16, 19])
def test_greedy_allocation_matches_a_float64_loop(state_count):
    rng = np.random.default_rng(state_count)
    capacities = rng.random((state_count, 50)) * (rng.random((state_count, 50)) < 0.6)
    mass = capacities.sum(axis=0) * np.linspace(0, 1.1, 50)
    values = rng.integers(-3, 4, state_count).astype(float)
    expected, remaining_mass = 0, mass
    for state in np.argsort(-values):
        allocation = np.minimum(capacities[state], remaining_mass)
        expected, remaining_mass = expected + allocation * values[state], remaining_mass - allocation
    with lowering.use_config(lowering.ACCELERATOR):
        actual = jax.jit(lambda *args: make_greedy_allocation(*args[:2])(args[2]))(capacities, mass, values)
    np.testing.assert_allclose(actual, expected, atol=1e-5)
