"""The program for an accelerator, checked on a CPU. `.ci/gpu` compiles it with XLA's GPU compiler."""

import functools

import jax
import numpy as np
import pytest
from jax import export

import jopprl as jp
from jopprl.compiler import lowering
from jopprl.studies.suites import BASELINES

pytestmark = pytest.mark.slow
AGENTS = [next(iter(entry.agents.values())) for entry in BASELINES[1:]]


def simulate_regret(agent, mdp, key):
    return jp.simulate(key, agent, mdp, jp.variation.Binary(), episodes=20).regret


@pytest.mark.parametrize("agent", [*map(jp.Opportunistic, AGENTS), jp.OppDirected()], ids=lambda agent: agent.label)
def test_simulation_lowers_for_cuda_without_host_callbacks(agent):
    with lowering.use_config(lowering.ACCELERATOR):
        simulate = jax.jit(functools.partial(simulate_regret, agent, jp.envs.frozen_lake(horizon=3, slippery=True)))
        program = export.export(simulate, platforms=["cuda"])(0).mlir_module()
    assert "stablehlo.custom_call" not in program  # a callback lowers to a custom call
    assert "xla_cpu" not in program


@pytest.mark.parametrize(
    ("agent", "mdp"),
    [
        (jp.OppUCRL2(scale=0.05), jp.envs.river_swim(3, 70)),  # more steps than MAX_UNROLLED_STEPS
        (jp.OppPSRL(), jp.envs.river_swim(3, 5)),
        (jp.OppDirected(), jp.envs.garnet(0, 4, 2, 1, 23)),
        (jp.OppPSRL(), jp.envs.garnet(0, 100, 2, 1, 4)),
        *(
            (agent, jp.envs.garnet(0, 19, 2, 19, 4))
            for agent in (jp.OppUCRL2(0.05), jp.BernsteinUCRL2(), jp.PSRL())
        ),
    ],
)
def test_accelerator_config_gives_the_same_regret_as_cpu_config(agent, mdp):
    with jax.default_device("cpu"):
        expected = simulate_regret(agent, mdp, 0)
    with lowering.use_config(lowering.ACCELERATOR):
        actual = simulate_regret(agent, mdp, 0)
    is_run_equal = np.isclose(actual, expected, atol=1e-4).all(axis=-1)
    assert is_run_equal.mean() >= 0.9  # rounding may break a tie differently
