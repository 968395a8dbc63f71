"""Loops over the horizon on an accelerator, arranged so that each step is one kernel launch.

A loop launches kernels for its counter and its outputs, so each iteration holds many steps. A barrier after each
step keeps XLA from recomputing it inside the next.

A step often starts by reducing its carry, as in max(V), which would be a second kernel. So such *summaries* move to
the end of the previous step, where XLA computes them in the kernel that writes V.
"""

from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jaxtyping import PyTree

from jopprl.compiler import lowering

# The size of one loop iteration. Compilation time grows with it, and each iteration adds about three launches.
_MAX_UNROLLED_EQUATIONS = 7000
# A step that reads more bytes for each run takes far longer than a launch, so it is unrolled less.
_MAX_SMALL_STEP_BYTES = 2**13
_MAX_UNROLLED_LARGE_STEPS = 5
_REDUCTION_NAMES = "reduce_max", "reduce_min", "reduce_sum"

#: Maps the carry and the step index to the next carry and the step's output.
type ScanStep = Callable[[PyTree, Array], tuple[PyTree, PyTree]]


def scan_unrolled(step: ScanStep, initial_carry: PyTree, length: int, reverse: bool) -> tuple[PyTree, PyTree]:
    """Return `lax.scan(step, initial_carry, arange(length), reverse=reverse)`."""
    # The new lambda bypasses JAX's trace cache, which would return the arrays of an earlier call.
    jaxpr, types = jax.make_jaxpr(lambda *args: step(*args), return_shape=True)(initial_carry, jnp.int32(0))
    carry_leaves = jax.tree.leaves(initial_carry)
    step_indices = jnp.arange(length, dtype=jnp.int32)
    if jax.tree.structure(types[0]) != jax.tree.structure(initial_carry):  # type: ignore[operator]
        return lax.scan(step, initial_carry, step_indices)  # it reports the mismatch
    carry_variables = jaxpr.invars[:-1]
    summary_equations = _find_equations_of_only(jaxpr, carry_variables)
    reductions = [equation for equation in summary_equations if equation.primitive.name in _REDUCTION_NAMES]
    summary_variables = [equation.outvars[0] for equation in reductions]
    # Computed once, since XLA does not move a barrier out of a loop.
    invariant_equations = _find_equations_of_only(jaxpr, jaxpr.constvars)
    moved_ids = set(map(id, [*reductions, *invariant_equations]))
    step_equations = [equation for equation in jaxpr.eqns if id(equation) not in moved_ids]
    invariants = dict(zip(jaxpr.constvars, jaxpr.consts, strict=True))
    _evaluate_equations(invariant_equations, invariants, ())

    def attach_summaries(carry: list[Array]) -> tuple[list[Array], list[Array]]:
        bindings = dict(zip(carry_variables, carry, strict=True))
        return carry, _evaluate_equations(summary_equations, bindings, summary_variables)

    def run_step(state: tuple, step_index: Array) -> tuple[tuple, list[Array]]:
        carry, summaries = state
        bindings = dict(zip([*jaxpr.invars, *summary_variables], [*carry, step_index, *summaries], strict=True))
        results = _evaluate_equations(step_equations, invariants | bindings, jaxpr.outvars)
        summarized, outputs = store_arrays((attach_summaries(results[: len(carry)]), results[len(carry) :]))
        return summarized, outputs

    initial_state = store_arrays(attach_summaries(carry_leaves))
    unroll_factor = _choose_unroll_factor(jaxpr, len(step_equations), length)
    (carry_leaves, _), outputs = lax.scan(
        run_step, initial_state, step_indices, reverse=reverse, unroll=unroll_factor
    )
    return jax.tree.unflatten(jax.tree.structure(types), [*carry_leaves, *outputs])


def _choose_unroll_factor(jaxpr: Jaxpr, equation_count: int, length: int) -> int:
    """Return the number of steps in one iteration. JAX compiles a remainder separately, so it is kept small."""
    max_factor = max(2, _MAX_UNROLLED_EQUATIONS // max(1, equation_count))
    step_bytes = sum(constant.size * constant.dtype.itemsize for constant in jaxpr.consts)
    # Batch-last arrays hold all the runs, but they have few states.
    if step_bytes > _MAX_SMALL_STEP_BYTES and not lowering.get_config().allows_batch_last:
        max_factor = min(max_factor, _MAX_UNROLLED_LARGE_STEPS)
    if length <= max_factor:
        return length
    return min(range(max_factor, max_factor // 2, -1), key=lambda factor: length % factor)


def store_arrays(tree: PyTree) -> PyTree:
    """Return `tree`, with each array written to memory in row-major order before any consumer runs.

    The arrays pass the barrier flat, since XLA could otherwise choose another layout and add transposes.
    """
    flat_tree = lax.optimization_barrier(jax.tree.map(jnp.ravel, tree))
    return jax.tree.map(lambda flat, original: flat.reshape(jnp.shape(original)), flat_tree, tree)


def _find_equations_of_only(jaxpr: Jaxpr, sources: Iterable[Var]) -> list[JaxprEqn]:
    """Return the equations without effects that depend on nothing but `sources` and literals."""
    known_variables = set(sources)
    equations = []
    for equation in jaxpr.eqns:
        is_known = all(isinstance(operand, Literal) or operand in known_variables for operand in equation.invars)
        if is_known and not equation.effects:
            known_variables.update(equation.outvars)
            equations.append(equation)
    return equations


def _evaluate_equations(
    equations: Iterable[JaxprEqn], bindings: dict[Var, Array], outputs: Iterable[Var | Literal]
) -> list[Array]:
    def read_variable(variable: Var | Literal) -> Array:
        return variable.val if isinstance(variable, Literal) else bindings[variable]

    for equation in equations:
        results = bind_primitive(equation, *map(read_variable, equation.invars))
        bindings.update(zip(equation.outvars, results, strict=True))
    return list(map(read_variable, outputs))


def bind_primitive(equation: JaxprEqn, *inputs: Array) -> list[Array]:
    """Apply the primitive of `equation` to `inputs` that have its traced shapes."""
    primitive = equation.primitive
    outputs = primitive.bind(*inputs, **primitive.get_bind_params(equation.params))
    return list(outputs) if primitive.multiple_results else [outputs]
