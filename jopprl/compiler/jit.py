"""`jax.jit` with a lowering config, compiler options, and as few recompilations as possible."""

import contextlib
import functools
import gc
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import PyTree

from jopprl.compiler import lowering
from jopprl.utils import devices, validation

# At optimisation level 3, LLVM unrolls more of the loops over the batch axis, and then never vectorises them.
_CPU_OPTIONS = {"xla_cpu_prefer_vector_width": 512, "xla_backend_optimization_level": 2}
# A whole loop is then one CUDA graph, and the host does not launch each of its kernels.
_CUDA_OPTIONS = {"xla_gpu_enable_command_buffer": "FUSION,WHILE,CONDITIONAL"}
_FINGERPRINT = jax.make_user_context("")


@contextlib.contextmanager
def use_fingerprint(fingerprint: str) -> Iterator[None]:
    """Add `fingerprint` to the key of JAX's trace caches, so that no trace of other user code is reused."""
    with _FINGERPRINT(fingerprint):
        yield


@contextlib.contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Suspend Python's cycle collector, which takes a sixth of the time of tracing and frees almost nothing."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def get_compiler_options(config: lowering.LoweringConfig) -> dict[str, Any]:
    """Return the compiler options for `config`, except those that the user has set in `XLA_FLAGS`."""
    options: dict[str, Any] = _CPU_OPTIONS
    if not config.is_cpu:
        options = _CUDA_OPTIONS if devices.has_backend("cuda") else {}
    user_flags = os.environ.get("XLA_FLAGS", "")
    return {name: value for name, value in options.items() if name not in user_flags}


def to_arrays(tree: PyTree) -> PyTree:
    """Return `tree` with strongly typed arrays as leaves, so that a Python float and an array share one program."""

    def convert_leaf(leaf: ArrayLike | jax.ShapeDtypeStruct) -> ArrayLike | jax.ShapeDtypeStruct:
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf
        dtype = jax.dtypes.canonicalize_dtype(jnp.result_type(leaf))
        leaf = devices.uncommit_array(leaf)
        return validation.get_array_module(leaf).asarray(leaf, dtype)

    return jax.tree.map(convert_leaf, tree)


def call_jitted(
    function: Callable[..., PyTree], *args: PyTree, fingerprint: str = "", **static_args: object
) -> PyTree:
    """Return `function(*args, **static_args)`, compiled for the default device.

    Args:
        function: The function to compile. Its programs are cached by its identity.
        args: The traced arguments.
        fingerprint: The `fingerprints.combine_fingerprints` of the user's code in `args`. A program is reused only
            under the same fingerprint.
        static_args: Hashable values. Each new one compiles a new program.
    """
    config, is_top_level = lowering.get_config_for_call(args)
    if not is_top_level:
        args = jax.tree.map(_prevent_constant_folding, args)
    jitted = get_jitted(function, config, tuple(static_args), is_top_level, fingerprint)
    return jitted(*args, **static_args)


@functools.lru_cache(maxsize=256)
def get_jitted(
    function: Callable,
    config: lowering.LoweringConfig,
    static_names: tuple[str, ...] = (),
    is_top_level: bool = False,
    fingerprint: str = "",
    donated_indices: tuple[int, ...] = (),
) -> Any:
    """Return `function` under `jit`, to be traced under `config` and `fingerprint`."""
    options = get_compiler_options(config) if is_top_level else None  # JAX accepts them only on the outermost `jit`
    function = lowering.use_config(config)(use_fingerprint(fingerprint)(function))
    return jax.jit(function, static_argnames=static_names, donate_argnums=donated_indices, compiler_options=options)


def _prevent_constant_folding(leaf: ArrayLike) -> ArrayLike:
    """Put a concrete array behind a barrier. XLA can spend minutes folding one that an outer `jit` captures."""
    if validation.is_traced(leaf) or jnp.ndim(leaf) == 0:
        return leaf
    return lax.optimization_barrier(leaf)


def remove_weak_types(tree: PyTree) -> PyTree:
    """Return `tree` with strongly typed leaves, so that initial, updated and loaded states share one trace."""
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.asarray(leaf).dtype), tree)
