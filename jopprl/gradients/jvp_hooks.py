"""Hooks that detect what is being differentiated, so that a meaningless derivative raises an error and is not 0."""

from collections.abc import Callable

import jax
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jaxtyping import PyTree


def get_tangent_mask(tangents: PyTree) -> list[bool]:
    """Return whether each leaf is differentiated, in a JVP rule defined with `symbolic_zeros=True`."""
    return [
        not isinstance(tangent, SymbolicZero) and tangent.dtype != jax.dtypes.float0
        for tangent in jax.tree.leaves(tangents)
    ]


def attach_hook[Tree](tree: Tree, hook: Callable[[list[bool]], None]) -> Tree:
    """Return `tree`. Differentiating the result calls `hook` with the `get_tangent_mask` of its leaves."""

    def call_hook(primals: tuple, tangents: tuple) -> tuple:
        hook(get_tangent_mask(tangents))
        return primals[0], tangents[0]

    identity = jax.custom_jvp(lambda tree: tree)
    identity.defjvp(call_hook, symbolic_zeros=True)
    return identity(tree)


def forbid_derivative[Tree](tree: Tree, message: str, error_type: type[Exception] = TypeError) -> Tree:
    """Return `tree`. Differentiating any leaf of the result raises `error_type(message)`."""

    def reject_tangents(has_tangent: list[bool]) -> None:
        if any(has_tangent):
            raise error_type(message)

    return attach_hook(tree, reject_tangents)


def replace_leaf[Tree](tree: Tree, leaf_index: int, value: Array) -> Tree:
    """Return a copy of `tree` with `value` as its leaf at `leaf_index`."""
    leaves, treedef = jax.tree.flatten(tree)
    leaves[leaf_index] = value
    return jax.tree.unflatten(treedef, leaves)


def has_derivative_path[Tree](function: Callable[[Tree], PyTree], tree: Tree, leaf_index: int) -> bool:
    """Whether a tangent of the leaf at `leaf_index` propagates to `function(tree)`. It only traces `function`."""
    output_has_tangent: list[bool] = []

    def differentiate_function(tree: Tree) -> PyTree:
        def apply_function(leaf: Array) -> PyTree:
            return attach_hook(function(replace_leaf(tree, leaf_index, leaf)), output_has_tangent.extend)

        leaf = jax.tree.leaves(tree)[leaf_index]
        return jax.jvp(apply_function, (leaf,), (leaf,))[0]

    jax.eval_shape(differentiate_function, tree)
    return any(output_has_tangent)
