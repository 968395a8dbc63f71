"""Memory limits and CPU quotas."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jopprl as jp
from jopprl.simulation import batch_sizing, memory_estimate
from jopprl.simulation.problems import Problem
from jopprl.utils import cgroups, devices, memory


@pytest.fixture
def mock_cgroups(tmp_path, monkeypatch):
    """Return a function that mocks `/proc/self/cgroup` and the files under `/sys/fs/cgroup`."""

    def write_cgroup_files(membership, files):
        (tmp_path / "membership").write_text(membership)
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(cgroups, "_CGROUP_ROOT", tmp_path)
        monkeypatch.setattr(cgroups, "_MEMBERSHIP_FILE", tmp_path / "membership")
        clear_caches()

    def clear_caches():
        cgroups.read_memory_limits.cache_clear()
        cgroups.read_cpu_quotas.cache_clear()

    yield write_cgroup_files
    clear_caches()


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/\n", {"memory.max": "500000000\n"}),
        ("0::/slurm/job/step\n", {"slurm/job/step/memory.max": "max\n", "slurm/job/memory.max": "500000000\n"}),
        ("5:cpu:/\n4:memory:/docker/abc\n", {"memory/memory.limit_in_bytes": "500000000\n"}),
    ],
)
def test_cgroup_memory_limit_applies_to_mdp_construction(membership, files, mock_cgroups):
    mock_cgroups(membership, files)
    with pytest.raises(ValueError, match=r"the limit here is 0.5 GB"):
        jp.envs.river_swim(10**6)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="host limits do not apply to an accelerator")
def test_relaxed_gradient_is_rejected_when_only_the_forward_pass_fits(mock_cgroups):
    mock_cgroups("0::/\n", {"memory.max": "2000000"})

    def compute_regret(scale):
        return jp.relaxed_regret(
            0, jp.UCRL2(scale), jp.envs.river_swim(60), jp.variation.Binary(), episodes=4, seeds=2
        )

    assert jax.eval_shape(compute_regret, 0.1).shape == ()
    with pytest.raises(ValueError, match="The gradient of this relaxed run would need"):
        jax.grad(compute_regret)(0.1)


SPARSE_MDP = jp.envs.garnet(0, 300, 4, 3, horizon=30)


def sample_mdp_with_dense_temporary(key):
    successors = jax.random.uniform(key, (300, 4, 300)).argsort()[..., :2]
    return jp.MDP.from_successors(successors, np.full(successors.shape, 0.5), np.eye(300, 4), horizon=3)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="host limits do not apply to an accelerator")
@pytest.mark.parametrize(
    ("agent", "mdp"),
    [
        pytest.param(jp.QLearning(), SPARSE_MDP, id="QLearning"),
        pytest.param(jp.OPSRL(), SPARSE_MDP, id="OPSRL", marks=pytest.mark.slow),
        pytest.param(jp.UCRL2(), sample_mdp_with_dense_temporary, id="sampled MDP", marks=pytest.mark.slow),
    ],
)
def test_estimate_near_the_limit_is_slightly_above_the_compiled_size(agent, mdp):
    problem = Problem.from_mdp(mdp)
    batch_size = batch_sizing.SIMD_BATCH_SIZE

    def compute_regret(key):
        return jp.simulate(key, agent, mdp, jp.variation.Binary(), episodes=5, seeds=batch_size).regret

    compiled_bytes = jax.jit(compute_regret).lower(0).compile().memory_analysis().temp_size_in_bytes
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory, "get_device_bytes", lambda: compiled_bytes)
        assert (
            compiled_bytes
            <= memory_estimate.estimate_batch_bytes(agent, problem, batch_size)
            <= 1.5 * compiled_bytes
        )
        assert batch_sizing.choose_batch_size(agent, problem, 1000) <= batch_size / 2


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/pod\n", {"pod/cpu.max": "max 100000\n", "cpu.max": "250000 100000\n"}, 3),
        ("3:cpu,cpuacct:/\n", {"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
        ("3:cpu,cpuacct:/\n", {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
    ],
)
def test_core_count_obeys_a_cpu_quota(membership, files, expected, mock_cgroups, monkeypatch):
    mock_cgroups(membership, files)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert devices.get_machine_core_count() == expected


def test_windows_reports_its_physical_memory(monkeypatch, mock_cgroups):
    mock_cgroups("", {})
    monkeypatch.setattr(memory.sys, "platform", "win32")
    assert memory.get_host_bytes() == memory.psutil.virtual_memory().total


class LargeMemory(jp.Agent):
    def init(self, counts, context):
        return jnp.zeros(10**9)

    def update(self, memory, episode, context):
        return memory + context.factor

    def q_values(self, memory, context, key):
        return jnp.full((context.horizon, context.states, context.actions), memory[context.episode])


class LargeTemporary(jp.Agent):
    def q_values(self, memory, context, key):
        bonus = jnp.sort(jnp.arange(10**9) * context.factor)[context.episode]
        return context.plan(memory.expectation, bonus)


@pytest.mark.parametrize("agent", [LargeMemory(), LargeTemporary()], ids=lambda agent: agent.label)
def test_arrays_of_a_users_agent_count_toward_the_limit(agent, mock_cgroups):
    mock_cgroups("0::/\n", {"memory.max": "2000000000"})
    with pytest.raises(ValueError, match="would need about"):
        jp.simulate(0, agent, jp.envs.river_swim(), jp.variation.Binary(), seeds=1, device="cpu")


def test_huge_horizon_is_rejected_before_tracing():
    class Untraceable(jp.Agent):
        def q_values(self, memory, context, key):
            raise AssertionError

    with pytest.raises(ValueError, match="Lower the states or the horizon"):
        jp.Online(0, Untraceable(), np.ones((100, 100)), horizon=10**9)


def test_oversized_run_is_rejected_when_the_estimates_compilation_fails(monkeypatch):
    def fail_to_compile(*args):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")

    monkeypatch.setattr(memory, "get_device_bytes", lambda: 64 * 10**9)
    monkeypatch.setattr(memory_estimate, "_get_compiled_bytes", fail_to_compile)
    with pytest.raises(ValueError, match="GB of memory"):
        jp.Online(0, jp.PSRL(prior_mass=50), np.zeros((100_000, 4)), horizon=10)
