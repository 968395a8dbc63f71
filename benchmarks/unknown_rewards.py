"""Each agent's time with unknown rewards, relative to its time with known rewards."""

import statistics

from harness import print_header, print_row, run_in_subprocess, time_call
from problems import make_problem

import jopprl as jp

AGENTS = [
    jp.UCRL2(0.1),
    jp.PSRL(),
    jp.UCBVI(),
    jp.BernsteinUCRL2(),
    jp.RLSVI(),
    jp.QLearning(),
    jp.EpsilonGreedy(),
    jp.KLearning(),
    jp.OPSRL(),
    jp.RandQL(),
    jp.MVP(),
    jp.EQO(),
    jp.VAPOR(),
    jp.OppDirected(),
]
CASES = [("River Swim", 256)]
WARM_ROUND_COUNT = 5


def measure_time_ratio(agent_index: int, problem_name: str, seed_count: int) -> float:
    """Return the median ratio of the warm time with unknown rewards to that with known rewards.

    The calls are interleaved, so that a change in the machine's load affects both equally.
    """
    agent = AGENTS[agent_index]
    known_reward_mdp = make_problem(problem_name)
    unknown_reward_mdp = known_reward_mdp.with_unknown_rewards(noise=0.5)

    def time_simulation(mdp: jp.MDP) -> float:
        return time_call(lambda: jp.simulate(0, agent, mdp, jp.variation.Binary(), episodes=300, seeds=seed_count))

    for mdp in unknown_reward_mdp, known_reward_mdp:  # the first call compiles
        time_simulation(mdp)
    ratios = []
    for _ in range(WARM_ROUND_COUNT):
        ratios.append(time_simulation(unknown_reward_mdp) / time_simulation(known_reward_mdp))
    return statistics.median(ratios)


def compare_with_known_rewards() -> None:
    print_header("Agent", *(f"{problem_name}, {seed_count} seeds" for problem_name, seed_count in CASES))
    for agent_index, agent in enumerate(AGENTS):
        ratios = [run_in_subprocess(measure_time_ratio, agent_index, *case) for case in CASES]
        print_row(agent.label, *(f"{ratio:.2f}x" for ratio in ratios))
