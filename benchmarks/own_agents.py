"""The time of the user-defined agents in docs/own-agents.md, relative to UCRL2."""

import ast
import re
import statistics
from pathlib import Path

import jax
from harness import format_duration, print_header, print_row, run_in_subprocess, time_call
from problems import make_problem

import jopprl as jp

GUIDE_PATH = Path(__file__).parents[1] / "docs" / "own-agents.md"
AGENT_CLASS_NAMES = "Curious", "Boltzmann", "LazyUCRL2", "Soft", "Bracket"
WARM_ROUND_COUNT = 7
CASES = [
    ("River Swim", 256),
    ("Garnet 23/3/4/25", 64),
    ("Cliff Walking", 64),
]


class ScanContext(jp.Context):
    """A context whose `backward` is a plain `lax.scan`."""

    def backward(self, step, last=None):
        _, outputs = jax.lax.scan(step, last, jax.numpy.arange(self.horizon), reverse=True)
        return outputs


def load_guide_agents() -> dict[str, jp.Agent]:
    """Return the guide's agents by label. Only its `import` statements and class definitions are executed."""
    guide_text = GUIDE_PATH.read_text(encoding="utf-8")
    code_blocks = re.findall(r"^```python\n(.*?)^```", guide_text, re.DOTALL | re.MULTILINE)
    module = ast.parse("\n".join(code_blocks))
    module.body = [node for node in module.body if isinstance(node, ast.Import | ast.ClassDef)]
    namespace = {"__name__": __name__}
    exec(compile(module, GUIDE_PATH, "exec"), namespace)

    class ScanBracket(namespace["Bracket"]):
        def q_values(self, memory, context, key):
            return super().q_values(memory, ScanContext(**vars(context)), key)

    agents = {name: namespace[name]() for name in AGENT_CLASS_NAMES}
    agents["Bracket, by `lax.scan`"] = ScanBracket()
    return agents


def time_agents(problem_name: str, seed_count: int) -> list[float]:
    """Return the median warm seconds of UCRL2, and then of each of the guide's agents.

    The calls are interleaved, so that a change in the machine's load affects all agents equally.
    """
    mdp = make_problem(problem_name)
    variation = jp.variation.Binary()
    agents = [jp.UCRL2(0.1), *load_guide_agents().values()]

    def time_agent(agent: jp.Agent) -> float:
        return time_call(lambda: jp.simulate(0, agent, mdp, variation, seeds=seed_count).regret.block_until_ready())

    for agent in agents:  # the first call compiles
        time_agent(agent)
    rounds = [list(map(time_agent, agents)) for _ in range(WARM_ROUND_COUNT)]
    return [statistics.median(agent_seconds) for agent_seconds in zip(*rounds, strict=True)]


def compare_with_ucrl2() -> None:
    print_header("Problem", "Seeds", "UCRL2", *load_guide_agents())
    for problem_name, seed_count in CASES:
        ucrl2_seconds, *guide_agent_seconds = run_in_subprocess(time_agents, problem_name, seed_count)
        ratios = [f"{seconds / ucrl2_seconds:.2f}x" for seconds in guide_agent_seconds]
        print_row(problem_name, seed_count, format_duration(ucrl2_seconds), *ratios)
