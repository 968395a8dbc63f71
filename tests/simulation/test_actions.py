"""Choosing among few and among many actions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jopprl as jp
from jopprl.compiler import lowering
from jopprl.simulation.actions import choose_greedy_action, draw_action

BITS = np.linspace(0, 2**32, 1200, endpoint=False).astype(np.uint32) + np.uint32(2**20)
CONFIGS = [lowering.LoweringConfig(is_cpu=True, use_fusion=False), lowering.ACCELERATOR]


@pytest.mark.parametrize("config", CONFIGS)
@pytest.mark.parametrize("action_count", [5, 40])
def test_actions_have_their_probabilities_and_nan_gives_the_invalid_action(action_count, config):
    weights = np.zeros((action_count, 1), np.float32)
    weights[[0, 2, -1], 0] = 1, 2, 1

    @jax.jit
    @lowering.use_config(config)
    def choose_actions(weights):
        return draw_action(weights, BITS), choose_greedy_action(jnp.sign(weights), BITS)

    drawn, greedy = (np.bincount(actions, minlength=action_count) for actions in choose_actions(weights))
    np.testing.assert_array_equal(drawn, 300 * weights[:, 0])
    np.testing.assert_array_equal(greedy, 400 * np.sign(weights[:, 0]))
    weights[1] = np.nan
    assert (np.array(choose_actions(weights)) == action_count).all()


@pytest.mark.parametrize("agent", [jp.UCRL2(), jp.EpsilonGreedy()], ids=lambda agent: agent.label)
def test_program_size_does_not_grow_with_the_number_of_actions(agent):
    def count_lines(action_count):
        mdp = jp.envs.garnet(0, 3, action_count, 2, horizon=2)
        simulate = jax.jit(lambda key: jp.simulate(key, agent, mdp, jp.variation.Constant(), episodes=2).gap)
        return simulate.lower(0).as_text().count("\n")

    assert count_lines(1000) < 1.2 * count_lines(104)
