"""Device selection."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest

import jopprl as jp
from jopprl.compiler import lowering
from jopprl.kernels import indexing, scatter_add
from jopprl.results import store
from jopprl.simulation import batch_sizing, cost_model, preparation
from jopprl.simulation.problems import Problem
from jopprl.sweeps import chunk_sizing, provenance, sweep
from jopprl.sweeps.spec import SweepSpec
from jopprl.utils import devices, memory

RIVER_SWIM = jp.envs.river_swim()
BINARY = jp.variation.Binary()


def test_explicit_and_default_devices_override_the_device_of_the_key():
    source = """
import jax
import jopprl as jp
from jopprl.compiler.programs import Program

first, second = jax.devices()
args = jp.UCRL2(0.1), jp.envs.river_swim(3, 4), jp.variation.Binary()
sizes = {"episodes": 5, "seeds": 4}
key = jax.device_put(jax.random.key(0), first)
run = jp.simulate(key, *args, **sizes, device=second)
assert run.regret.devices() == {second}
with jax.default_device(second):
    assert jp.simulate(0, *args, **sizes).regret.devices() == {second}

used_devices = set()
call_program = Program.__call__

def record_devices(*args):
    result = call_program(*args)
    used_devices.update(jax.tree.leaves(result)[0].devices())
    return result

Program.__call__ = record_devices
assert (jp.sweep(key, *args, **sizes, device=second).regret.squeeze() == run.regret).all()
assert used_devices == {second}
assert jp.sweep(key, *args, **sizes, device="cpu").sizes["seed"] == 4
assert used_devices == {first, second}
"""
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    environment.pop("JAX_DEFAULT_DEVICE", None)
    result = subprocess.run([sys.executable, "-c", source], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]


@pytest.mark.parametrize("api_function", [jp.simulate, jp.sweep, jp.tune, jp.sensitivity])
@pytest.mark.parametrize(("device", "message"), [("tpu", "JAX has only"), ("cuda:0", "must be"), (0, "must be")])
def test_unavailable_or_invalid_device_is_rejected(api_function, device, message):
    with pytest.raises(ValueError, match=message):
        api_function(0, jp.UCRL2(), RIVER_SWIM, BINARY, device=device)


def test_device_argument_is_rejected_inside_jit():
    with pytest.raises(ValueError, match="inside your own jit"):
        jax.jit(lambda key: jp.simulate(key, jp.UCRL2(), RIVER_SWIM, BINARY, device="cpu").regret)(0)


@pytest.mark.parametrize(
    ("agent", "mdp", "episodes", "seeds", "is_on_cpu"),
    [
        (jp.UCRL2(), RIVER_SWIM, 1000, 20, True),
        (jp.UCRL2(), RIVER_SWIM, 10**6, 20, True),  # many episodes, but too few seeds to saturate a GPU
        (jp.UCRL2(), RIVER_SWIM, 1000, 10**5, False),
        (jp.PSRL(), jp.envs.cliff_walking(), 1000, 20, True),
        (jp.PSRL(), jp.envs.cliff_walking(), 1000, 4000, False),
    ],
)
def test_small_job_runs_on_cpu_when_device_is_unspecified(agent, mdp, episodes, seeds, is_on_cpu, monkeypatch):
    monkeypatch.setattr(devices, "is_device_unspecified", lambda: True)
    monkeypatch.setattr(devices, "get_core_count", lambda: 2)
    with preparation.select_device(None, agent, [mdp], episodes, seeds):
        assert (jax.config.jax_default_device == "cpu") == is_on_cpu


@pytest.mark.parametrize(
    ("mdp", "runs", "gpu_rate", "core_rate"),
    [(RIVER_SWIM, 131_072, 92.6e6, 1.2e6), (jp.envs.cliff_walking(), 16_384, 10.3e6, 0.084e6)],
)
def test_cost_model_is_within_a_factor_of_two_of_the_documented_rates(mdp, runs, gpu_rate, core_rate):
    job = cost_model.Job(jp.UCRL2(), Problem.from_mdp(mdp), episodes=1, runs=runs)
    assert 0.5 < job.accelerator_seconds * gpu_rate / runs < 2
    assert 0.5 < job.core_seconds * core_rate / runs < 2


def test_accelerator_pads_seeds_to_a_shared_batch_size_unless_that_is_slow(monkeypatch):
    class OwnUCRL2(jp.UCRL2):
        pass

    def choose_size(runs, episodes=1000, agent_type=jp.UCRL2):
        job = cost_model.Job(agent_type(), Problem.from_mdp(RIVER_SWIM), episodes, runs)
        with lowering.use_config(lowering.ACCELERATOR):
            return cost_model.choose_batch_size_and_thread_count(job)[0]

    monkeypatch.setattr(memory, "get_device_bytes", lambda: 10**13)
    assert choose_size(20) == choose_size(5000) >= 5000
    assert choose_size(70_000) == choose_size(131_072) == 131_072
    assert choose_size(70_000, episodes=100_000) == 70_000
    assert choose_size(20, agent_type=OwnUCRL2) == 32


def test_sweep_resumes_on_the_device_kind_in_its_manifest(tmp_path):
    small = SweepSpec(0, jp.UCRL2(), RIVER_SWIM, BINARY, None, 1000, 20, 1)
    large = SweepSpec(0, jp.UCRL2(), RIVER_SWIM, BINARY, None, 1000, 10**6, 1)
    assert [sweep._should_use_accelerator(spec, tmp_path) for spec in (small, large)] == [False, True]
    for device, spec in ("cpu", large), ("NVIDIA T4", small):
        manifest = spec.build_manifest() | provenance.collect_metadata(spec) | {"device": device}
        store.SweepStore(tmp_path / device, store.to_stored_form(manifest)).finalize_directory()
        assert sweep._should_use_accelerator(spec, tmp_path / device) == (device != "cpu")


def test_chunk_on_large_gpu_fits_int32_and_takes_under_two_minutes(monkeypatch):
    monkeypatch.setattr(memory, "get_device_bytes", lambda: 141 * 10**9)
    spec = SweepSpec(0, jp.PSRL(), jp.envs.garnet(0, 500, 6, 1, 50), BINARY, None, 10**5, 4000, 1)
    agent_and_problem = jp.PSRL(), spec.groups[0].problem
    with lowering.use_config(lowering.ACCELERATOR):
        assert batch_sizing.choose_batch_size(*agent_and_problem, 4000) * 500 * 6 * 500 < 2**31
        chunk_size = chunk_sizing.choose_chunk_size(spec, spec.groups[0], 4000, None)[1]
    assert cost_model.Job(*agent_and_problem, 10**5, chunk_size).accelerator_seconds < 120


@pytest.mark.parametrize(
    "kernel",
    [indexing.gather, scatter_add.scatter_add, lambda table, index: indexing.scatter(table, index, table[:3])],
)
def test_table_too_large_for_int32_indices_is_rejected(kernel):
    table = jax.ShapeDtypeStruct((2**20, 2**11), np.float32)
    index = jax.ShapeDtypeStruct((3, 2**11), np.int32)
    with pytest.raises(ValueError, match="Take fewer at a time"):
        jax.eval_shape(kernel, table, index)


def test_use_all_cores_obeys_the_device_count_in_xla_flags(monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_force_host_platform_device_count=3")
    monkeypatch.setattr(jax.config, "update", lambda *args: pytest.fail(f"use_all_cores set {args}"))
    assert jp.use_all_cores() is None
