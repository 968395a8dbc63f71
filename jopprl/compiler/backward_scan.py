"""A user's backward recursion, compiled as a kernel. It implements `Context.backward`.

The user's step function is traced to a jaxpr once. `interpreter` then evaluates that jaxpr inside a kernel's loop,
so the recursion gets a batch layout and a fused call, as the built-in planner does. Equations that depend on
neither the carry nor the step index are hoisted out of the loop.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jopprl.compiler import lowering
from jopprl.compiler.batching import allocate_buffer, get_batch_shape, run_kernel
from jopprl.compiler.interpreter import (
    Bindings,
    Mode,
    evaluate_equations,
    evaluate_jaxpr,
    get_array_type,
    read_variable,
)
from jopprl.compiler.recursions import Recursion, RecursionStep, record_recursion
from jopprl.compiler.scans import scan_steps
from jopprl.compiler.slicing import get_row, update_row
from jopprl.compiler.unrolling import ScanStep
from jopprl.utils.pytrees import field

#: The leaves of the user's carry, and one buffer for each leaf of the outputs.
type _LoopState = tuple[list[Array], list[Array]]


def scan_backward(step: ScanStep, initial_carry: PyTree, length: int, batch_last_size_limit: float) -> PyTree:
    """Return the stacked outputs [length, ...] of `lax.scan(step, initial_carry, arange(length), reverse=True)`.

    The layout is batch-last, unless `step` computes from its carry an array of at least
    `batch_last_size_limit` elements.
    """
    initial_carry = jax.tree.map(_to_strongly_typed, initial_carry)
    config = lowering.get_config()

    def trace_step(step_config: lowering.LoweringConfig) -> tuple[Jaxpr, PyTree]:
        # The new lambda bypasses JAX's trace cache, which would return the arrays of an earlier call.
        with lowering.use_config(step_config):
            return jax.make_jaxpr(lambda *args: step(*args), return_shape=True)(initial_carry, jnp.int32(0))

    def run_plain_scan() -> PyTree:
        return scan_steps(step, initial_carry, length, reverse=True)[1]

    if config.is_unrolled:
        return _record_recursions(run_plain_scan(), trace_step(config)[0], initial_carry, batch_last_size_limit)
    if not config.is_cpu:
        return run_plain_scan()
    jaxpr, (carry_types, output_types) = trace_step(config._replace(is_cpu=False, use_fusion=False))
    if jaxpr.effects or _get_tree_types(carry_types) != _get_tree_types(initial_carry):
        return run_plain_scan()  # `lax.scan` supports effects, and reports a carry whose type changes

    is_batch_last = _get_max_carry_dependent_size(jaxpr) < batch_last_size_limit
    if not is_batch_last:
        if any(equation.primitive.name == "dot_general" for equation in jaxpr.eqns):
            return run_plain_scan()  # XLA's own matrix product is fast at this size
        jaxpr, _ = trace_step(config._replace(use_fusion=False))

    kernel = functools.partial(_interpret_scan, jaxpr, length)
    carry_leaves = jax.tree.leaves(initial_carry)
    buffers = run_kernel(kernel, jnp.zeros(()), jaxpr.consts, carry_leaves, batch_last=is_batch_last)
    outputs = [jnp.moveaxis(buffer.T, -1, 0) for buffer in buffers]  # undoes `transpose_run_axes`
    return jax.tree.unflatten(jax.tree.structure(output_types), outputs)


class _TracedRecursion(Recursion):
    """A user's step, whose output at `output_index` is taken to be Q [S, A]. The fields are `_interpret_scan`'s."""

    output_index: int
    has_small_arrays: bool
    layout_probe: Array
    constants: list[Array]
    initial_carry: list[Array]
    jaxpr: Jaxpr = field(static=True)

    @property
    def is_batch_last(self) -> bool:
        return self.has_small_arrays

    def make_step(self) -> tuple[PyTree, RecursionStep]:
        jaxpr = self.jaxpr
        mode = Mode.BATCH_LAST_IN_KERNEL if self.layout_probe.ndim else Mode.SEQUENTIAL
        batch_shape = get_batch_shape(self.layout_probe, self)

        def back_up_step(carry: list[Array], step_index: Array) -> tuple[list[Array], Array]:
            inputs = [*self.constants, *carry, step_index.reshape(self.layout_probe.shape)]
            outputs = evaluate_jaxpr(jaxpr, inputs, mode)
            q_values = outputs[len(carry) + self.output_index]
            return _broadcast_carry(jaxpr, outputs[: len(carry)], batch_shape), q_values.swapaxes(0, 1)

        return _broadcast_carry(jaxpr, self.initial_carry, batch_shape), back_up_step


def _record_recursions(
    outputs: PyTree, jaxpr: Jaxpr, initial_carry: PyTree, batch_last_size_limit: float
) -> PyTree:
    """Return the `outputs` of a scan of `jaxpr`, and record the recursion of each that could be Q [H, S, A]."""
    has_small_arrays = _get_max_carry_dependent_size(jaxpr) < batch_last_size_limit
    arrays = jnp.zeros(()), list(jaxpr.consts), jax.tree.leaves(initial_carry)
    for output_index, output in enumerate(jax.tree.leaves(outputs)):
        if output.ndim == 3 and not jaxpr.effects:
            record_recursion(output, _TracedRecursion(output_index, has_small_arrays, *arrays, jaxpr))
    return outputs


def _broadcast_carry(jaxpr: Jaxpr, carry: list[Array], batch_shape: tuple[int, ...]) -> list[Array]:
    """Give each leaf of the carry the whole batch axis, so that its shape is the same in every step."""
    shapes = [(*get_array_type(variable).shape, *batch_shape) for variable in jaxpr.invars[:-1]]
    return [jnp.broadcast_to(leaf, shape) for leaf, shape in zip(carry, shapes, strict=True)]


def _to_strongly_typed(x: ArrayLike) -> Array:
    return jnp.asarray(x, jnp.asarray(x).dtype)


def _get_tree_types(tree: PyTree) -> tuple:
    """Return the structure of `tree`, and the shape and dtype of each leaf."""
    return jax.tree.structure(tree), [(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(tree)]


def _get_max_carry_dependent_size(jaxpr: Jaxpr) -> int:
    """Return the number of elements in the largest array that a step computes from its carry."""
    equations = _find_dependent_equations(jaxpr, jaxpr.invars[:-1])  # the last argument is the step index
    shapes = [get_array_type(variable).shape for equation in equations for variable in equation.outvars]
    return max(map(math.prod, shapes), default=0)


def _find_dependent_equations(jaxpr: Jaxpr, sources: Sequence[Var]) -> list[JaxprEqn]:
    """Return the equations that depend on any of `sources`, directly or not."""
    dependent_variables = set(sources)
    dependent_equations = []
    for equation in jaxpr.eqns:
        if any(not isinstance(operand, Literal) and operand in dependent_variables for operand in equation.invars):
            dependent_variables.update(equation.outvars)
            dependent_equations.append(equation)
    return dependent_equations


def _split_loop_invariants(jaxpr: Jaxpr) -> tuple[list[JaxprEqn], list[JaxprEqn]]:
    """Return the equations to evaluate once before the loop, and those to evaluate in each iteration."""
    dependent_ids = set(map(id, _find_dependent_equations(jaxpr, jaxpr.invars)))
    invariant_equations = [equation for equation in jaxpr.eqns if id(equation) not in dependent_ids]
    # A broadcast is cheaper to repeat than to store.
    loop_equations = [
        equation
        for equation in jaxpr.eqns
        if id(equation) in dependent_ids or equation.primitive.name == "broadcast_in_dim"
    ]
    return invariant_equations, loop_equations


def _interpret_scan(
    jaxpr: Jaxpr, length: int, layout_probe: Array, constants: list[Array], initial_carry: list[Array]
) -> list[Array]:
    """The kernel of `scan_backward`. Return a buffer [length, *reversed shape] for each leaf of the outputs.

    Args:
        jaxpr: The step, from the carry's leaves and the step index to the next carry's leaves and the outputs.
        length: The number of steps.
        layout_probe: A scalar, so it has an axis here only if the layout is batch-last.
        constants: The values of `jaxpr.constvars`.
        initial_carry: The leaves of the carry.
    """
    mode = Mode.BATCH_LAST_IN_KERNEL if layout_probe.ndim else Mode.SEQUENTIAL
    batch_shape = get_batch_shape(layout_probe, constants, initial_carry)
    carry_variables = jaxpr.outvars[: len(initial_carry)]
    output_variables = jaxpr.outvars[len(initial_carry) :]

    invariant_equations, loop_equations = _split_loop_invariants(jaxpr)
    invariant_bindings: Bindings = dict(zip(jaxpr.constvars, constants, strict=True))
    evaluate_equations(invariant_equations, invariant_bindings, mode)

    def transpose_run_axes(x: Array) -> Array:
        """Reverse all axes but the batch axis. A buffer holds [A, S] for [S, A], as the built-in planner's does."""
        run_ndim = x.ndim - len(batch_shape)
        return x.transpose(*reversed(range(run_ndim)), *range(run_ndim, x.ndim))

    def run_step(state: _LoopState, step_index: Array) -> tuple[_LoopState, None]:
        carry, buffers = state
        buffers = list(buffers)
        args = [*carry, step_index.reshape(layout_probe.shape)]
        bindings = invariant_bindings | dict(zip(jaxpr.invars, args, strict=True))
        pending_outputs = dict(enumerate(output_variables))

        def store_ready_outputs(read_back: bool) -> None:
            for output_index, variable in list(pending_outputs.items()):
                if not isinstance(variable, Literal) and variable not in bindings:
                    continue
                del pending_outputs[output_index]
                row = transpose_run_axes(read_variable(variable, bindings, mode))
                row = jnp.broadcast_to(row, buffers[output_index].shape[1:])
                buffers[output_index] = update_row(buffers[output_index], row, step_index)
                if read_back and not isinstance(variable, Literal):
                    bindings[variable] = transpose_run_axes(get_row(buffers[output_index], step_index))

        # As in `scan_into_buffer`, later equations read an output back from its buffer, so that XLA neither
        # recomputes nor copies it.
        store_ready_outputs(read_back=False)
        for equation in loop_equations:
            evaluate_equations([equation], bindings, mode)
            store_ready_outputs(read_back=True)
        next_carry = [read_variable(variable, bindings, mode) for variable in carry_variables]
        return (_broadcast_carry(jaxpr, next_carry, batch_shape), buffers), None

    output_types = map(get_array_type, output_variables)
    buffers = [
        allocate_buffer((length, *output.shape[::-1], *batch_shape), output.dtype) for output in output_types
    ]
    initial_state = (_broadcast_carry(jaxpr, initial_carry, batch_shape), buffers)
    (_, buffers), _ = lax.scan(run_step, initial_state, jnp.arange(length, dtype=jnp.int32)[::-1])
    return buffers
