"""`Problem`: one MDP for all runs, or a function that draws one for each run."""

import inspect
from collections.abc import Callable
from typing import Any, Self

import jax
from jax import Array

from jopprl import planning
from jopprl.compiler.jit import to_arrays
from jopprl.kernels import prng
from jopprl.mdp.model import MDP
from jopprl.mdp.task import Task
from jopprl.mdp.transition_matrix import TransitionMatrix
from jopprl.simulation.environment import Environment
from jopprl.simulation.streams import Stream
from jopprl.utils import validation
from jopprl.utils.pytrees import Record, replace_fields
from jopprl.utils.stored_names import is_built_in

type MDPSource = MDP | Callable[[Array], MDP]


class Problem(Record):
    """The arrays of an MDP, in the layout that compiled code takes.

    Attributes:
        rows: The transition probabilities.
        task: The rewards, horizon, discount and action mask.
        initial: The distribution [S] of the start state.
        fixed_start: Whether there is only one start state.
        draw: A function from a key to each run's own MDP. With it, the other fields only give shapes.
        action_gaps: V* - Q* [H, pairs], once `attach_action_gaps` has computed them.
    """

    rows: TransitionMatrix
    task: Task
    initial: Any
    fixed_start: bool
    draw: Callable[[Array], MDP] | None = None
    action_gaps: Any = None

    @classmethod
    def from_mdp(cls, mdp: MDPSource) -> Self:
        """Validate the `mdp` argument of an API function."""
        if isinstance(mdp, MDP):
            return cls(mdp.rows(), mdp.task, mdp.initial, mdp.fixed_start)
        if inspect.isfunction(mdp) and is_built_in(mdp) and "key" not in inspect.signature(mdp).parameters:
            name = mdp.__name__
            raise ValueError(f"mdp is the function {name}, which takes no key: call it, as in {name}()")
        example = None
        if callable(mdp):
            example = validation.check_deterministic("The function mdp", lambda: mdp(prng.to_key(0)))
        if not isinstance(example, MDP):
            raise ValueError(f"mdp must be a jp.MDP or a function from a key to one, got {mdp!r:.60}")
        return replace_fields(cls.from_mdp(example), draw=mdp)

    def attach_action_gaps(self) -> Self:
        """Return the problem with `action_gaps` set. Call it before `to_arrays`, while the arrays are float64."""
        if self.draw:
            return self
        return replace_fields(self, action_gaps=planning.compute_action_gaps(self.rows, self.task))

    def make_environment(self, run_keys: Array) -> tuple[Environment, int | None]:
        """Return the environment of these runs, and its batch axis: 0 if each run has its own, else None."""
        draw = self.draw
        if draw is None:
            return Environment.from_arrays(
                self.rows, self.task, self.action_gaps, self.initial, self.fixed_start
            ), None

        def draw_environment(key: Array) -> Environment:
            problem = to_arrays(Problem.from_mdp(draw(key)).attach_action_gaps())
            return problem.make_environment(key)[0]

        return map_problem_keys(draw_environment, run_keys), 0


def make_problem_key(run_key: Array) -> Array:
    """Return the key from which a run's own MDP is drawn."""
    return jax.random.fold_in(run_key, Stream.PROBLEM.value)


def map_problem_keys[T](function: Callable[[Array], T], run_keys: Array) -> T:
    """`vmap` `function` over the `make_problem_key` of each run."""
    return jax.vmap(lambda run_key: function(make_problem_key(run_key)))(run_keys)
