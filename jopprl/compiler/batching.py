"""The two layouts of a batch of runs, and materialization.

A kernel is written for one run, and a simulation applies `vmap` to it. Plain `vmap` puts the batch axis first:
values [S] become [runs, S]. A CPU vectorises along the last axis, so with few states its vector units are mostly
idle. `run_kernel` replaces `vmap`'s batching rule with one of two layouts:

- **Batch-last**: values [S] become [S, runs], so each SIMD lane holds one run. It suits small or sparse models. The
  kernel is called once, and *every* argument has the trailing batch axis. Its length is 1 for an argument that all
  runs share, and for all arguments outside `vmap`. Nested `vmap`s are merged into that one axis.
- **Sequential**: on a CPU, a loop calls the kernel for one run at a time, with no batch axis. It suits large dense
  models: their rows fill the vector units, and one run's model stays in the cache. An accelerator uses plain
  `vmap` instead, and does so for every model with more than a few states.

A kernel indexes and reduces only the leading axes of its arguments, so the same code works in both layouts. Its
caller sees neither, and gets the results that `vmap` would give. On a CPU the kernel is also a fused call: see
`fusion`.

**Materialization** computes an intermediate array in a loop of its own and writes it to memory. Otherwise XLA
inlines a cheap expression into each of its consumers, which recomputes it, and merges the rest into one loop whose
long dependency chains stall the processor. `materialize` marks where to split such a loop.
"""

import functools
import inspect
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_batching import custom_vmap
from jax.typing import DTypeLike
from jaxtyping import PyTree

from jopprl.compiler import lowering
from jopprl.compiler.fusion import call_fused
from jopprl.compiler.slicing import add_batch_axis, get_row, remove_batch_axis, update_row

type Kernel = Callable[..., PyTree]
#: What a `custom_vmap` rule returns: the outputs, and for each leaf whether it has a leading batch axis.
type BatchedOutputs = tuple[PyTree, PyTree]


def run_kernel(kernel: Kernel, *args: PyTree, batch_last: bool, **static_args: object) -> PyTree:
    """Return `kernel(*args, **static_args)`, with a batch layout for any enclosing `vmap`.

    Args:
        kernel: A function for one run. It must not close over an array.
        args: Pytrees that hold every array that the kernel reads.
        batch_last: Whether to use the batch-last layout, or else the sequential one.
        static_args: Hashable values, such as shapes.
    """
    config = lowering.get_config()
    if config.is_reference:
        return _get_jitted_kernel(kernel, *static_args)(*args, **static_args)
    args = jax.tree.map(jnp.asarray, args)
    batch_last = batch_last and config.allows_batch_last
    if not (batch_last or config.is_cpu):
        return kernel(*args, **static_args)
    is_module_level = inspect.isfunction(kernel) and "<" not in kernel.__qualname__
    wrap = _wrap_shared_kernel if is_module_level else _wrap_kernel
    return wrap(kernel, config, batch_last, **static_args)(*args)


def _wrap_kernel(
    kernel: Kernel, config: lowering.LoweringConfig, batch_last: bool, **static_args: object
) -> Kernel:
    kernel = functools.partial(kernel, **static_args)
    differentiable_kernel = lowering.use_config(config._replace(is_differentiable=True))(kernel)
    fast_kernel = lowering.use_config(config._replace(is_in_fused_call=config.use_fusion))(kernel)
    apply_layout = _make_batch_last if batch_last else _make_sequential
    return override_derivative(differentiable_kernel, apply_layout(fast_kernel, config))


# JAX caches traces by the identity of the function, so the programs of all agents on an MDP share most kernels.
_wrap_shared_kernel = functools.lru_cache(maxsize=256)(_wrap_kernel)


def get_batch_shape(scalar: Array, *args: PyTree) -> tuple[int, ...]:
    """Inside a kernel, return the trailing shape of a result that depends on all `args`: (runs,), or ().

    `scalar` is any argument that is a scalar for one run, so it has an axis only if the layout is batch-last.
    """
    return (max(leaf.shape[-1] for leaf in jax.tree.leaves((scalar, args))),) if scalar.ndim else ()


@functools.lru_cache(maxsize=64)
def _get_jitted_kernel(kernel: Kernel, *static_names: str) -> Kernel:
    """Return `kernel` under `jit`, so that repeated fingerprints reuse its trace."""
    return jax.jit(kernel, static_argnames=static_names)


def materialize(function: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """Return `function(*args)`, computed in a loop of its own and written to memory.

    It is compiled by `call_fused`, so it has this effect only where `use_fusion` is set.
    """
    config = lowering.get_config()
    if not config.use_fusion:
        return function(*args)
    if config.is_in_fused_call:  # no derivative or `vmap` applies there
        return call_fused(function, config, *args)
    function = lowering.use_config(config)(function)

    def call_materialized(*args: PyTree) -> PyTree:
        return jax.tree.map(_force_batch_axis_first, call_fused(function, config, *args))

    return override_derivative(function, call_materialized)(*args)


def allocate_buffer(shape: tuple[int, ...], dtype: DTypeLike = float) -> Array:
    """Return zeros for a loop to write into. They are created flat, since filling short rows is not vectorised."""
    size = math.prod(shape)
    flat_buffer = materialize(lambda zero: jnp.broadcast_to(zero, size), jnp.zeros((), dtype))
    return flat_buffer.reshape(shape)


def move_batch_axis_last(x: Array) -> Array:
    """Return the integer array `x`, transposed in memory so that the axis of an enclosing `vmap` is last.

    The values do not change. The transpose is a fused call, because XLA's own can be far slower.
    """
    config = lowering.get_config()
    if not config.use_fusion:
        return x
    identity = custom_vmap(lambda x: x)

    @identity.def_vmap
    def transpose_batch(batch_size: int, is_batched: Sequence[bool], x: Array) -> tuple[Array, bool]:
        transposed = call_fused(lambda flat: flat.reshape(batch_size, -1).T.ravel(), config, x.ravel())
        transposed = transposed.reshape(*x.shape[1:], batch_size)
        return jnp.moveaxis(transposed, -1, 0), True  # this cancels against the next kernel's transpose

    return identity(x)


def override_derivative(differentiable_function: Kernel, fast_function: Kernel) -> Kernel:
    """Return `fast_function`, with the derivative of the equivalent `differentiable_function`.

    Neither `custom_vmap` nor a fused call supports reverse-mode differentiation.
    """
    function = jax.custom_jvp(lambda *args: fast_function(*args))

    @function.defjvp
    def compute_jvp(primals: PyTree, tangents: PyTree) -> PyTree:
        return jax.tree.map(_force_batch_axis_first, jax.jvp(differentiable_function, primals, tangents))

    return function


def _force_batch_axis_first(x: Array) -> Array:
    """Return `x` with any `vmap` axis in front, where the batching rule of `reshape` moves it.

    JAX assumes that a custom JVP rule has the same batch axes as its function.
    """
    if x.dtype == jax.dtypes.float0:
        return x
    return lax.reshape(lax.reshape(x, (1, x.size)), x.shape)


def _make_batch_last(kernel: Kernel, config: lowering.LoweringConfig) -> Kernel:
    """Return `kernel` as a function of one run, whose `vmap` rule calls it once with a trailing batch axis."""
    batched_kernel = _make_batch_mergeable(kernel, config)

    @custom_vmap
    def call_single_run(*args: PyTree) -> PyTree:
        batch_of_one = jax.tree.map(add_batch_axis, args)
        return jax.tree.map(remove_batch_axis, call_fused(kernel, config, *batch_of_one))

    @call_single_run.def_vmap
    def call_batch(batch_size: int, is_batched: Sequence[PyTree], *args: PyTree) -> BatchedOutputs:
        # This adds only transposes, which cancel against those of the previous and the next kernel.
        def move_axis_last(x: Array, has_batch_axis: bool) -> Array:
            return jnp.moveaxis(x, 0, -1) if has_batch_axis else add_batch_axis(x)

        def move_axis_first(x: Array) -> Array:
            return jnp.moveaxis(_broadcast_last_axis(x, batch_size), -1, 0)

        outputs = batched_kernel(*jax.tree.map(move_axis_last, args, tuple(is_batched)))
        return _mark_all_batched(jax.tree.map(move_axis_first, outputs))

    return call_single_run


def _make_batch_mergeable(kernel: Kernel, config: lowering.LoweringConfig) -> Kernel:
    """Return `kernel` for batch-last arguments, with a rule that merges each outer `vmap` into their batch axis."""
    batched_kernel = custom_vmap(lambda *args: call_fused(kernel, config, *args))

    @batched_kernel.def_vmap
    def call_merged_batch(outer_size: int, is_batched: Sequence[PyTree], *args: PyTree) -> BatchedOutputs:
        inner_size = max(leaf.shape[-1] for leaf in jax.tree.leaves(args))

        def merge_batch_axes(x: Array, has_outer_axis: bool) -> Array:
            """[outer, ..., inner] to [..., outer * inner]. An array that all runs share is unchanged."""
            if not has_outer_axis and x.shape[-1] == 1:
                return x
            x = jnp.moveaxis(x, 0, -2) if has_outer_axis else x[..., None, :]
            run_shape = x.shape[:-2]
            return jnp.broadcast_to(x, (*run_shape, outer_size, inner_size)).reshape(*run_shape, -1)

        def split_batch_axes(x: Array) -> Array:
            """[..., outer * inner] to [outer, ..., inner]."""
            x = _broadcast_last_axis(x, outer_size * inner_size)
            return jnp.moveaxis(x.reshape(*x.shape[:-1], outer_size, inner_size), -2, 0)

        outputs = batched_kernel(*jax.tree.map(merge_batch_axes, args, tuple(is_batched)))
        return _mark_all_batched(jax.tree.map(split_batch_axes, outputs))

    return batched_kernel


def _make_sequential(kernel: Kernel, config: lowering.LoweringConfig) -> Kernel:
    """Return `kernel` with a `vmap` rule that loops over the runs."""
    call_single_run = custom_vmap(lambda *args: call_fused(kernel, config, *args))

    @call_single_run.def_vmap
    def call_batch(batch_size: int, is_batched: Sequence[PyTree], *args: PyTree) -> BatchedOutputs:
        def call_all_runs(*args: PyTree) -> PyTree:
            return _loop_over_runs(kernel, batch_size, tuple(is_batched), args)

        # The loop is a kernel too, so it is one fused call, and an outer `vmap` adds an outer loop.
        return _mark_all_batched(_make_sequential(call_all_runs, config)(*args))

    return call_single_run


def _loop_over_runs(kernel: Kernel, batch_size: int, is_batched: PyTree, args: PyTree) -> PyTree:
    """Return the outputs [runs, ...] of `kernel`. `is_batched` says which leaves of `args` have an axis of runs."""

    @jax.jit  # so that `eval_shape` and the loop share one trace
    def call_run(run_index: Array) -> PyTree:
        def select_run(x: Array, has_batch_axis: bool) -> Array:
            return get_row(x, run_index) if has_batch_axis else x

        return kernel(*jax.tree.map(select_run, args, is_batched))

    def store_run(run_index: Array, buffers: PyTree) -> PyTree:
        outputs = call_run(run_index)
        return jax.tree.map(lambda buffer, x: update_row(buffer, x.ravel(), run_index), buffers, outputs)

    output_types = call_run.eval_shape(jnp.int32(0))
    buffers = jax.tree.map(lambda x: allocate_buffer((batch_size, x.size), x.dtype), output_types)
    buffers = lax.fori_loop(jnp.int32(0), jnp.int32(batch_size), store_run, buffers)
    return jax.tree.map(lambda buffer, x: buffer.reshape(batch_size, *x.shape), buffers, output_types)


def _broadcast_last_axis(x: Array, size: int) -> Array:
    return jnp.broadcast_to(x, (*x.shape[:-1], size))


def _mark_all_batched(outputs: PyTree) -> BatchedOutputs:
    return outputs, jax.tree.map(lambda _: True, outputs)
