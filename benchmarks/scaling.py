"""The time and memory of `simulate` for each agent, and for different numbers of seeds, episodes and states."""

from harness import (
    Measurement,
    format_duration,
    measure_calls,
    print_header,
    print_row,
    run_in_subprocess,
    time_call,
)
from problems import make_problem

import jopprl as jp

AGENT_NAMES = [
    "UCRL2",
    "OppUCRL2",
    "PSRL",
    "OppPSRL",
    "OppDirected",
    "UCBVI",
    "BernsteinUCRL2",
    "RLSVI",
    "QLearning",
    "EpsilonGreedy",
    "KLearning",
    "OPSRL",
    "RandQL",
    "MVP",
    "EQO",
    "VAPOR",
]
# Each is an agent, a problem, and a seed count that takes a few seconds.
LATENCY_CASES = [
    ("OppUCRL2", "River Swim", 4096),
    ("OppPSRL", "Frozen Lake", 512),
    ("OppDirected", "Cliff Walking", 256),
]
# Each is an agent, a problem, a seed count and an episode count.
SIZE_CASES = [
    *(("UCRL2", "River Swim", seed_count, 1000) for seed_count in (1, 256, 4096)),
    *(("UCRL2", "River Swim", 20, episode_count) for episode_count in (10_000, 1_000_000)),
    *(("PSRL", "Frozen Lake", seed_count, 1000) for seed_count in (1, 1024)),
    *(("UCRL2", f"Garnet {state_count}/4/3/20", 20, 200) for state_count in (20, 200, 2000)),
    *(("PSRL", f"Garnet {state_count}/4/3/20", 20, 100) for state_count in (20, 200, 2000)),
    ("UCRL2", "Garnet 4/1000/2/5", 20, 200),
    *((agent_name, "Garnet 201/3/201/20", 20, 100) for agent_name in ("UCRL2", "PSRL")),
]


def measure_simulation(agent_name: str, problem_name: str, seed_count: int, episode_count: int) -> Measurement:
    agent = getattr(jp, agent_name)()
    mdp = make_problem(problem_name)
    variation = jp.variation.Binary()

    def run_simulation() -> None:
        run = jp.simulate(0, agent, mdp, variation, seeds=seed_count, episodes=episode_count)
        run.total_regret.block_until_ready()

    return measure_calls(run_simulation)


def time_recompilation(agent_name: str, problem_name: str) -> tuple[float, float, float]:
    """Return the seconds of a first call, and of the compilation that more episodes and more seeds each add.

    The added compilation is the time of the first call at the new size minus that of the second.
    """
    agent = getattr(jp, agent_name)()
    mdp = make_problem(problem_name)
    variation = jp.variation.Binary()

    def time_simulation(**sizes: int) -> float:
        return time_call(lambda: jp.simulate(0, agent, mdp, variation, **sizes).regret.block_until_ready())

    def time_compilation(**sizes: int) -> float:
        cold_seconds = time_simulation(**sizes)
        warm_seconds = time_simulation(**sizes)
        return cold_seconds - warm_seconds

    first_seconds = time_simulation(episodes=1000, seeds=20)
    more_episodes_seconds = time_compilation(episodes=1500, seeds=20)
    more_seeds_seconds = time_compilation(episodes=1000, seeds=50)
    return first_seconds, more_episodes_seconds, more_seeds_seconds


def benchmark_agents() -> None:
    print_header("Agent", "River Swim", "First call", "Cliff Walking", "First call", "Peak memory")
    sizes = {"seed_count": 20, "episode_count": 1000}
    for agent_name in AGENT_NAMES:
        river_swim = run_in_subprocess(measure_simulation, agent_name, "River Swim", **sizes)
        cliff_walking = run_in_subprocess(measure_simulation, agent_name, "Cliff Walking", **sizes)
        print_row(
            agent_name,
            format_duration(river_swim.warm_seconds),
            format_duration(river_swim.first_seconds),
            *cliff_walking.format_cells(),
        )


def benchmark_latency() -> None:
    """Print the time of a first call, the recompilation at new sizes, and the warm time on one and two cores."""
    column_names = "First call", "1,500 episodes", "50 seeds", "Seeds", "One core", "Two cores"
    print_header("Agent", "Problem", *column_names, text_column_count=2)
    for *case, seed_count in LATENCY_CASES:
        first_seconds, *recompilation_seconds = run_in_subprocess(time_recompilation, *case)
        one_core = run_in_subprocess(measure_simulation, *case, seed_count, episode_count=1000, core_count=1)
        two_cores = run_in_subprocess(measure_simulation, *case, seed_count, episode_count=1000, core_count=2)
        print_row(
            *case,
            format_duration(first_seconds),
            *(f"{seconds / first_seconds:z.0%}" for seconds in recompilation_seconds),
            f"{seed_count:,}",
            format_duration(one_core.warm_seconds),
            format_duration(two_cores.warm_seconds),
        )


def benchmark_sizes() -> None:
    column_names = "Seeds", "Episodes", "Per episode", "Warm", "First call", "Peak memory"
    print_header("Agent", "Problem", *column_names, text_column_count=2)
    for agent_name, problem_name, seed_count, episode_count in SIZE_CASES:
        measurement = run_in_subprocess(measure_simulation, agent_name, problem_name, seed_count, episode_count)
        print_row(
            agent_name,
            problem_name,
            f"{seed_count:,}",
            f"{episode_count:,}",
            format_duration(measurement.warm_seconds / seed_count / episode_count),
            *measurement.format_cells(),
        )
