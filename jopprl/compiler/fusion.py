"""Fused calls: a whole kernel, loops included, compiled into one native function on a CPU.

XLA's CPU runtime dispatches each operation of a program separately, in every iteration of every loop. On a small
MDP the dispatch costs more than the operation. XLA compiles a call with the attribute `xla_cpu_small_call` into a
single function, whose loops are machine loops. This package names that a *fused call*. It is not the same as an XLA
*fusion*, which merges array operations into one pass over memory and contains no control flow.

The attribute is not a stable interface, and XLA aborts the process on a fused call that it cannot compile. So
`call_fused` checks each kernel against a list of supported primitives, and `lowering.IS_JAX_VERSION_TESTED`
disables fusion on an untested JAX.
"""

from collections.abc import Callable

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Jaxpr, subjaxprs
from jaxtyping import PyTree

from jopprl.compiler import in_place_updates, lowering

_ELEMENTWISE_NAMES = (
    "abs add add_any and ceil clamp convert_element_type copy cos div eq erf erf_inv exp exp2 expm1 floor ge gt "
    "integer_pow is_finite le log log1p logistic lt max min mul ne neg not or pow rem rsqrt select_n shift_left "
    "shift_right_arithmetic shift_right_logical sign sin sqrt square stop_gradient sub tanh xor"
)
_DATA_MOVEMENT_AND_CONTROL_FLOW_NAMES = (
    "bitcast_convert_type broadcast_in_dim concatenate cond custom_jvp_call custom_vmap_call device_put "
    "dynamic_slice dynamic_update_slice empty gather iota jit optimization_barrier pad reshape rev scan slice "
    "split squeeze stack tile transpose unstack while xla_metadata_value"
)
ELEMENTWISE_PRIMITIVES = frozenset(_ELEMENTWISE_NAMES.split())
# XLA may implement any other primitive by a library call, and aborts if a fused call contains one.
_FUSIBLE_PRIMITIVES = ELEMENTWISE_PRIMITIVES | frozenset(_DATA_MOVEMENT_AND_CONTROL_FLOW_NAMES.split())


def call_fused(kernel: Callable[..., PyTree], config: lowering.LoweringConfig, *args: PyTree) -> PyTree:
    """Return `kernel(*args)`, compiled as a fused call if `config.use_fusion` is set.

    A kernel that closes over an array, or that uses an unsupported primitive, is compiled as an ordinary call.
    """
    if not config.use_fusion:
        return kernel(*args)

    # XLA cannot compile a fused call with an unused input, or with a single result that it has split among threads.
    # Returning the arguments too prevents both, and the barriers keep them from being pruned or constant-folded.
    @jax.jit
    def call_kernel(*args: PyTree) -> tuple[PyTree, PyTree]:
        return lax.optimization_barrier((kernel(*args), args))

    jaxpr = call_kernel.trace(*args).jaxpr
    if jaxpr.consts or not _is_fusible(jaxpr):
        return call_kernel(*args)[0]
    in_place_updates.register_pass()  # here, since the `jit` that compiles this call may be the user's
    outputs = call_kernel(*lax.optimization_barrier(args))
    outputs = set_xla_metadata(outputs, xla_cpu_small_call="true", inlineable="false")
    return lax.optimization_barrier(outputs)[0]


def _is_fusible(jaxpr: Jaxpr) -> bool:
    """Whether a fused call supports every primitive in `jaxpr` and in the jaxprs nested in it."""
    is_supported = all(equation.primitive.name in _FUSIBLE_PRIMITIVES for equation in jaxpr.eqns)
    return is_supported and all(map(_is_fusible, subjaxprs(jaxpr)))
