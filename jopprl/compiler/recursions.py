"""The backward recursion behind a table of Q-values, for a consumer that needs only one step at a time.

An agent returns a whole table [H, S, A]. On an accelerator, writing it and reading it again costs more than
computing it. So the planner records which recursion produced each table. If the agent returns that same array, the
environment runs the recursion itself, in one loop with its own work. Nothing then reads the table, and the compiler
removes it. An array that the agent has changed in any way has no record, and is used as it is.
"""

import abc
import weakref
from collections.abc import Callable

from jax import Array
from jaxtyping import PyTree

from jopprl.compiler import lowering
from jopprl.utils.pytrees import Record

#: Maps the carry and the step index to the previous step's carry and this step's Q-values [A, S].
type RecursionStep = Callable[[PyTree, Array], tuple[PyTree, Array]]


class Recursion(Record, abc.ABC):
    """A backward recursion as a pytree, so that it can be an argument of a kernel."""

    @property
    @abc.abstractmethod
    def is_batch_last(self) -> bool:
        """The batch layout that a kernel must run it in."""

    @abc.abstractmethod
    def make_step(self) -> tuple[PyTree, RecursionStep]:
        """Return the carry after the last step, and the step function. Call it inside a kernel."""


# By the identity of the table. An entry lives as long as its table, so it keeps no tracer alive after its trace.
_RECURSIONS: dict[int, Recursion] = {}


def record_recursion(table: Array, recursion: Recursion | None) -> Array:
    """Return `table` [H, S, A], and on an accelerator record that `recursion` computes it."""
    if recursion is not None and lowering.get_config().is_unrolled:
        _RECURSIONS[id(table)] = recursion
        weakref.finalize(table, _RECURSIONS.pop, id(table), None)
    return table


def find_recursion(table: Array) -> Recursion | None:
    """Return the recursion that was recorded for this very array, or None."""
    return _RECURSIONS.get(id(table))
