"""Compile every agent for a Tesla T4, Colab's GPU. Count its launches, and fail if it would wait for the host."""

import re
import sys
import time

import jax
from jax.experimental import topologies

import jopprl as jp
from jopprl.compiler import lowering
from jopprl.studies.suites import BASELINES

T4_DEVICE_INFO = {
    "core_count": 40,
    "fpus_per_core": 64,
    "clock_rate_ghz": 1.59,
    "device_memory_size": 16 * 10**9,
    "memory_bandwidth": 320 * 10**9,
    "l2_cache_size": 2**22,
    "threads_per_warp": 32,
    "cuda_compute_capability": "{ major: 7 minor: 5 }",
    "shared_memory_per_block": 48 * 2**10,
    **dict.fromkeys(["threads_per_block_limit", "threads_per_core_limit"], 2**10),
    **dict.fromkeys(["shared_memory_per_block_optin", "shared_memory_per_core"], 2**16),
    **dict.fromkeys(["registers_per_block_limit", "registers_per_core_limit"], 2**16),
    **{f"block_dim_limit_{axis}": 2**bits - 1 for axis, bits in zip("xyz", (31, 16, 16), strict=True)},
}
EPISODE_COUNT = 1000
MDPS = {
    "sparse": jp.envs.river_swim(horizon=10),
    "deterministic": jp.envs.garnet(0, 100, 2, 1, horizon=5),
    "dense, unknown rewards": jp.envs.garnet(0, 20, 3, 20, horizon=5).with_unknown_rewards(noise=0.5),
}


def make_t4_device():
    """Return a description of a T4 that XLA can compile for, with no GPU present."""
    fields = " ".join(f"{name}: {value}" for name, value in T4_DEVICE_INFO.items())
    target = f'gpu_device_info {{ {fields} }} platform_name: "CUDA" dnn_version_info {{ major: 9 }}'
    return topologies.get_topology_desc("", "cuda", target_config=target, topology="1x1x1").devices[0]


def compile_simulation(agent, mdp, device):
    """Return the optimised HLO text of a simulation on `device`."""

    def simulate_regret(key):
        with lowering.use_config(lowering.ACCELERATOR):
            return jp.simulate(key, agent, mdp, jp.variation.Beta(), episodes=EPISODE_COUNT, seeds=1024).regret

    sharding = jax.NamedSharding(jax.sharding.Mesh([device], ("gpu",)), jax.P())
    seed = jax.ShapeDtypeStruct((), "int32", sharding=sharding)
    return jax.jit(simulate_regret).lower(seed).compile().as_text()


def has_static_trip_counts(hlo_text):
    """Whether there are loops, all of known length. Any other loop waits for the host in each iteration."""
    loops = re.findall(r" while\(.*", hlo_text)
    return bool(loops) and all("known_trip_count" in loop for loop in loops)


def count_launches(hlo_text, computation_name=None):
    """Return the number of kernels that a computation launches. By default it is the entry computation."""
    header = rf"%{re.escape(computation_name)} " if computation_name else "ENTRY "
    body = re.search(rf"^{header}.*\n((?:  .*\n)+)", hlo_text, re.MULTILINE)[1]
    launch_count = len(re.findall(r" (?:fusion|fusion-start|copy|custom-call)\(", body))
    for name, trip_count in re.findall(r' while\(.*body=%([^\s,]+).*"known_trip_count":\{"n":"(\d+)', body):
        launch_count += int(trip_count) * count_launches(hlo_text, name)
    return launch_count


def main():
    device = make_t4_device()
    failure_count = 0
    for entry in BASELINES:
        label, agent = list(entry.agents.items())[-1]
        for mdp_name, mdp in MDPS.items():
            start_time = time.perf_counter()
            hlo_text = compile_simulation(agent, mdp, device)
            status = f"{count_launches(hlo_text) / EPISODE_COUNT:.0f} launches an episode"
            if not has_static_trip_counts(hlo_text):
                status = "a loop of unknown length"
                failure_count += 1
            print(f"{label}, {mdp_name}: {status}, {time.perf_counter() - start_time:.0f} s", flush=True)
    sys.exit(failure_count > 0)


if __name__ == "__main__":
    main()
