"""Inspection of the direction of differentiation. This module holds the package's use of JAX's autodiff internals.

A `custom_jvp` rule must be linear in its tangents, and in reverse mode it does not see their values.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import source_info_util
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval


def compute_max_gradient(scalar: Array) -> Array | None:
    """Return the largest absolute entry of the gradient of `scalar` in the inputs of the enclosing `jax.grad`.

    The result is None unless reverse mode is the innermost transformation. In `grad(jit(f))`, for example, `f` is
    traced before it is differentiated.
    """
    tangent = getattr(scalar, "tangent", None)
    if isinstance(scalar, ad.JVPTracer) or not isinstance(tangent, partial_eval.DynamicJaxprTracer):
        return None
    trace: Any = tangent._trace
    debug_info = trace.frame.debug_info.with_unknown_names()
    jaxpr, constants = trace.to_jaxpr([tangent], debug_info, source_info_util.current())
    avals = [variable.aval for variable in trace.frame.invars]
    # An integer input has a float0 tangent, which cannot be transposed.
    inputs = [
        None if aval.dtype == jax.dtypes.float0 else jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals
    ]

    def evaluate_tangent(input_tangents: list[Array | None]) -> Array:
        pairs = zip(input_tangents, avals, strict=True)
        arguments = [np.zeros(aval.shape, aval.dtype) if value is None else value for value, aval in pairs]
        return jax.core.eval_jaxpr(jaxpr, constants, *arguments)[0]

    gradients = jax.linear_transpose(evaluate_tangent, inputs)(jnp.ones((), scalar.dtype))
    return jnp.stack([abs(gradient).max(initial=0) for gradient in jax.tree.leaves(gradients)]).max()


def check_tangent(tangent: Array, limit: Array, cotangent_scale: Array, message: str) -> Array:
    """An elementwise check that is allowed in a `custom_jvp` rule. All three arrays have the same shape.

    In forward mode the result is 0 where `abs(tangent) <= limit`. Any other entry raises `ValueError(message)`, or
    is NaN under `jit`. In reverse mode the cotangent is multiplied by `cotangent_scale`.
    """
    return _check_tangent_p.bind(tangent, limit, cotangent_scale, message=message)


def _mark_invalid(tangent: Array, limit: Array, cotangent_scale: Array, *, message: str) -> Array:
    return jnp.where(abs(tangent) > limit, jnp.nan, jnp.zeros_like(tangent))


def _raise_if_invalid(*operands: Array, message: str) -> Array:
    result = _mark_invalid(*operands, message=message)
    if jnp.isnan(result).any():
        raise ValueError(message)
    return result


def _transpose_check(
    cotangent: Array | ad.Zero, tangent: ad.UndefinedPrimal, limit: Array, cotangent_scale: Array, *, message: str
) -> list[Array | None]:
    return [None if isinstance(cotangent, ad.Zero) else cotangent * cotangent_scale, None, None]


def _differentiate_check(tangent: Array, primal: Array, *operands: Array, message: str) -> Array:
    return _check_tangent_p.bind(tangent, *operands, message=message)


def _batch_check(operands: tuple, axes: tuple, *, message: str) -> tuple[Array, int]:
    aligned = [
        operand if axis is None else jnp.moveaxis(operand, axis, 0)
        for operand, axis in zip(operands, axes, strict=True)
    ]
    return _check_tangent_p.bind(*jnp.broadcast_arrays(*aligned), message=message), 0


_check_tangent_p = Primitive("jopprl_check_tangent")
_check_tangent_p.def_impl(_raise_if_invalid)
_check_tangent_p.def_abstract_eval(lambda tangent, limit, cotangent_scale, message: tangent)
mlir.register_lowering(_check_tangent_p, mlir.lower_fun(_mark_invalid, multiple_results=False))
ad.defjvp(_check_tangent_p, _differentiate_check, None, None)
ad.primitive_transposes[_check_tangent_p] = _transpose_check
batching.primitive_batchers[_check_tangent_p] = _batch_check
