"""A jaxpr interpreter that evaluates a user's code in the batch-last layout.

A built-in kernel is written by hand to accept a trailing batch axis (see `batching`). A user's agent is ordinary
JAX code for one run, and `vmap` would put its batch axis first, with a transpose at every kernel that it calls. So
the code is traced to a jaxpr, JAX's list of primitive operations, and each equation is evaluated again here:

- Every value has its traced shape plus a trailing batch axis, whose length is 1 if all runs share the value.
- Elementwise operations, reshapes and gathers have batch-last rules. Any other primitive uses `vmap` on the last
  axis.
- Reductions and matrix products become elementwise operations on slices (see `reductions`). A fused call can
  contain those, and their rounding does not depend on the batch size.

`call_batch_last` interprets a whole function, such as an agent's planning. `backward_scan` interprets a loop body.
"""

import enum
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import PyTree

from jopprl.compiler import lowering
from jopprl.compiler.batching import materialize, run_kernel
from jopprl.compiler.fusion import ELEMENTWISE_PRIMITIVES
from jopprl.compiler.reductions import MAX_UNROLLED_TERMS, reduce_leading_axis, sum_in_tree
from jopprl.compiler.slicing import add_batch_axis, merge_leading_axes, remove_batch_axis
from jopprl.compiler.unrolling import bind_primitive

#: The value of each variable of a jaxpr that has been evaluated.
type Bindings = dict[Var, Array]
type _AxesOfOperands = tuple[Sequence[int], Sequence[int]]

# The binary operation of each reduction primitive.
_REDUCTION_OPERATORS = {
    "reduce_sum": jnp.add,
    "reduce_max": jnp.maximum,
    "reduce_min": jnp.minimum,
    "argmax": jnp.maximum,
    "argmin": jnp.minimum,
    "reduce_or": jnp.bitwise_or,
    "reduce_and": jnp.bitwise_and,
}


class Mode(enum.Enum):
    """Where the interpreted code runs."""

    SEQUENTIAL = enum.auto()  # inside a kernel for one run, so values have no batch axis
    BATCH_LAST_IN_KERNEL = enum.auto()
    BATCH_LAST_BETWEEN_KERNELS = enum.auto()  # outside any fused call, so a long reduction needs its own


class _Reduction(NamedTuple):
    """A replacement for a reduction primitive, and the number of terms that it combines into each result."""

    function: Callable[..., Array]
    term_count: int


def call_batch_last(function: Callable[[], PyTree]) -> PyTree:
    """Return `function()`, with the axis of an enclosing `vmap` last in all its operations, not only in kernels.

    The inputs of `function` are the arrays that it closes over.
    """
    # The new lambda bypasses JAX's trace cache, which would return the arrays of an earlier call.
    jaxpr, output_types = jax.make_jaxpr(lambda: function(), return_shape=True)()
    if jaxpr.effects or not jaxpr.consts:
        return function()
    config = lowering.get_config()

    def interpret_function(*constants: Array) -> list[Array]:
        with lowering.use_config(config):
            return evaluate_jaxpr(jaxpr, constants, Mode.BATCH_LAST_BETWEEN_KERNELS)

    # The function as a whole is not a fused call. Each kernel inside it is.
    with lowering.use_config(config._replace(use_fusion=False)):
        outputs = run_kernel(interpret_function, *jaxpr.consts, batch_last=True)
    return jax.tree.unflatten(jax.tree.structure(output_types), outputs)


def evaluate_equations(equations: Iterable[JaxprEqn], bindings: Bindings, mode: Mode) -> None:
    """Evaluate `equations` in order, and add their outputs to `bindings`."""
    for equation in equations:
        inputs = [read_variable(variable, bindings, mode) for variable in equation.invars]
        outputs = _evaluate_equation(equation, inputs, mode)
        bindings.update(zip(equation.outvars, outputs, strict=True))


def read_variable(variable: Var | Literal, bindings: Bindings, mode: Mode) -> Array:
    """Return the value of a variable or a literal, in the layout of `mode`."""
    if not isinstance(variable, Literal):
        return bindings[variable]
    return _to_shared_array(np.asarray(variable.val, getattr(variable.aval, "dtype", None)), mode)


def get_array_type(variable: Var | Literal) -> ShapedArray:
    """Return the shape and dtype of `variable` for one run."""
    return cast(ShapedArray, variable.aval)


def _to_shared_array(constant: ArrayLike, mode: Mode) -> Array:
    """Return `constant` as a value that all runs share."""
    array = jnp.asarray(constant)
    return array if mode is Mode.SEQUENTIAL else add_batch_axis(array)


def evaluate_jaxpr(jaxpr: Jaxpr, inputs: Sequence[Array], mode: Mode) -> list[Array]:
    """Return the outputs of `jaxpr`. `inputs` are its constants and then its arguments."""
    bindings = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))
    evaluate_equations(jaxpr.eqns, bindings, mode)
    return [read_variable(variable, bindings, mode) for variable in jaxpr.outvars]


def _inline_call(jaxpr: Jaxpr, args: Sequence[Array], mode: Mode) -> list[Array]:
    constants = [_to_shared_array(constant, mode) for constant in jaxpr.consts]
    return evaluate_jaxpr(jaxpr, [*constants, *args], mode)


def _evaluate_equation(equation: JaxprEqn, inputs: list[Array], mode: Mode) -> Sequence[Array]:
    name = equation.primitive.name
    params = equation.params
    is_batch_last = mode is not Mode.SEQUENTIAL

    if name == "jit":
        return _inline_call(params["jaxpr"], inputs, mode)
    # Batch-last code is never differentiated, so a custom derivative rule can be dropped.
    if name == "custom_jvp_call" and is_batch_last and not _is_kernel(params["call_jaxpr"]):
        return _inline_call(params["call_jaxpr"], inputs, mode)
    if name == "cond" and is_batch_last and inputs[0].shape[-1] > 1:  # runs may take different branches
        branch_index, *operands = inputs
        branch_outputs = [_inline_call(branch, operands, mode) for branch in params["branches"]]
        return [_select_per_run(branch_index, cases) for cases in zip(*branch_outputs, strict=True)]

    reduction = _find_reduction(equation, is_batch_last)
    if reduction is not None and all(x.size for x in inputs):
        dtype = get_array_type(equation.outvars[0]).dtype
        if reduction.term_count <= MAX_UNROLLED_TERMS or mode is not Mode.BATCH_LAST_BETWEEN_KERNELS:
            return [reduction.function(*inputs).astype(dtype)]
        if name != "dot_general":  # XLA's own long matrix products are fast
            return [materialize(reduction.function, *inputs).astype(dtype)]

    return _bind_batch_last(equation, inputs) if is_batch_last else bind_primitive(equation, *inputs)


def _bind_batch_last(equation: JaxprEqn, inputs: list[Array]) -> Sequence[Array]:
    """Apply the primitive of `equation` to `inputs` that have a trailing batch axis."""
    name = equation.primitive.name
    params = equation.params
    bind = functools.partial(bind_primitive, equation)

    batch_size = max((x.shape[-1] for x in inputs), default=1)
    if batch_size == 1:
        return list(map(add_batch_axis, bind(*map(remove_batch_axis, inputs))))

    run_shape = get_array_type(equation.outvars[0]).shape if equation.outvars else ()
    output_shape = (*run_shape, batch_size)
    batch_axis = len(run_shape)
    if name == "select_n":
        return [_select_per_run(inputs[0], inputs[1:])]
    if name in ELEMENTWISE_PRIMITIVES:
        return bind(*(jnp.broadcast_to(x, output_shape) for x in inputs))
    if name == "broadcast_in_dim":
        return [lax.broadcast_in_dim(inputs[0], output_shape, (*params["broadcast_dimensions"], batch_axis))]
    if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        return [inputs[0].reshape(output_shape)]
    if name == "gather" and inputs[1].shape[-1] == 1:  # shared indices: each one copies a vector of runs
        operand, indices = inputs
        dimension_numbers = params["dimension_numbers"]
        offset_dims = (*dimension_numbers.offset_dims, batch_axis)
        batched_params = params | {
            "dimension_numbers": dimension_numbers._replace(offset_dims=offset_dims),
            "slice_sizes": (*params["slice_sizes"], batch_size),
        }
        return [equation.primitive.bind(operand, remove_batch_axis(indices), **batched_params)]

    in_axes = [-1 if x.shape[-1] == batch_size else None for x in inputs]
    args = [remove_batch_axis(x) if axis is None else x for x, axis in zip(inputs, in_axes, strict=True)]
    return jax.vmap(bind, in_axes, out_axes=-1)(*args)


def _is_kernel(jaxpr: Jaxpr) -> bool:
    """Whether `jaxpr` comes from `run_kernel` or `materialize`, and so must keep its own batching rule."""
    return any(equation.primitive.name in ("custom_vmap_call", "optimization_barrier") for equation in jaxpr.eqns)


def _select_per_run(index: Array, cases: Sequence[Array]) -> Array:
    """Return `lax.select_n(index, *cases)`, for batch-last values."""
    if all(case is cases[0] for case in cases):  # this keeps a value such as the successor indices shared
        return cases[0]
    operands = (index, *cases)
    batch_size = max(x.shape[-1] for x in operands)
    shape = (*cases[0].shape[:-1], batch_size)
    return lax.select_n(*(jnp.broadcast_to(x, shape) for x in operands))


def _find_reduction(equation: JaxprEqn, is_batch_last: bool) -> _Reduction | None:
    """Return the replacement for `equation`, or None if it reduces no axis."""
    name = equation.primitive.name
    if name == "dot_general" and is_batch_last:
        contracting_axes, batch_axes = equation.params["dimension_numbers"]
        reduced_axes = contracting_axes[0]
        dtype = get_array_type(equation.outvars[0]).dtype
        function = functools.partial(_compute_dot_general, dtype, contracting_axes, batch_axes)
    elif name in _REDUCTION_OPERATORS:
        reduced_axes = equation.params["axes"]
        function = functools.partial(_reduce_axes, name, reduced_axes)
    else:
        return None
    if not reduced_axes:
        return None
    input_shape = get_array_type(equation.invars[0]).shape
    return _Reduction(function, term_count=math.prod(input_shape[axis] for axis in reduced_axes))


def _reduce_axes(primitive_name: str, axes: Sequence[int], x: Array) -> Array:
    """Apply a primitive of `_REDUCTION_OPERATORS` along `axes` of `x`."""
    terms = merge_leading_axes(jnp.moveaxis(x, axes, range(len(axes))), len(axes))
    if primitive_name == "reduce_sum":
        return sum_in_tree(terms)
    reduced = reduce_leading_axis(_REDUCTION_OPERATORS[primitive_name], terms)
    if primitive_name not in ("argmax", "argmin"):
        return reduced
    # As in JAX, the result is the first index that holds the extremum or a NaN.
    indices = lax.broadcasted_iota(jnp.int32, terms.shape, 0)
    is_extremum = (terms == reduced) | jnp.isnan(terms)
    return reduce_leading_axis(jnp.minimum, jnp.where(is_extremum, indices, len(terms)))


def _compute_dot_general(
    dtype: DTypeLike, contracting_axes: _AxesOfOperands, batch_axes: _AxesOfOperands, left: Array, right: Array
) -> Array:
    """Return `lax.dot_general` of batch-last operands, as a sum of elementwise products.

    `batch_axes` are those of `dot_general`'s dimension numbers. They do not include the trailing axis of runs.
    """
    is_float = jnp.issubdtype(dtype, jnp.floating)
    accumulator_dtype = jnp.promote_types(dtype, jnp.float32) if is_float else dtype

    def arrange_operand(x: Array, contracting: Sequence[int], batch: Sequence[int]) -> Array:
        """Return `x` as [terms, *batch, *free, runs]."""
        leading_axes = (*contracting, *batch)
        x = jnp.moveaxis(x.astype(accumulator_dtype), leading_axes, range(len(leading_axes)))
        return merge_leading_axes(x, len(contracting))

    left = arrange_operand(left, contracting_axes[0], batch_axes[0])
    right = arrange_operand(right, contracting_axes[1], batch_axes[1])

    # Both broadcast to [terms, *batch, *left free, *right free, runs].
    left_free_start = 1 + len(batch_axes[0])
    right_free_start = left.ndim - 1
    right_free_count = right.ndim - 1 - left_free_start
    left = jnp.expand_dims(left, range(right_free_start, right_free_start + right_free_count))
    right = jnp.expand_dims(right, range(left_free_start, right_free_start))
    return sum_in_tree(left, right, term=jnp.multiply)
