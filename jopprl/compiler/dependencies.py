"""Finding which of its inputs a function is computed from, by dead code elimination."""

from collections.abc import Callable

import jax
from jax.interpreters import partial_eval
from jaxtyping import PyTree

from jopprl.compiler import lowering
from jopprl.compiler.jit import pause_garbage_collection


def find_used_leaves[Tree](function: Callable[[Tree], PyTree], tree: Tree) -> list[bool]:
    """Return the mask [leaves] of the leaves that `function(tree)` is computed from. It only traces `function`."""
    with lowering.use_config(lowering.REFERENCE), pause_garbage_collection():
        jaxpr = jax.make_jaxpr(function)(tree)
    _, is_used = partial_eval.dce_jaxpr(jaxpr.jaxpr, [True] * len(jaxpr.out_avals))
    return is_used[len(is_used) - len(jax.tree.leaves(tree)) :]
