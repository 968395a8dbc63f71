"""The lowering config: the static options that say how to compile a program for its target device.

The config is chosen once for each program. Code that is being traced reads it with `get_config`, and `use_config`
overrides it. JAX includes it in the key of its trace caches, so a trace is never reused under another config.
"""

import contextlib
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import get_opaque_trace_state
from jaxtyping import PyTree

from jopprl.utils import validation

#: Whether this package's uses of unstable interfaces have been tested on the installed JAX. There are two: fused
#: calls and the private cache hook in `program_cache`. A new minor release can break either, so an untested one
#: disables both.
IS_JAX_VERSION_TESTED = jax.__version_info__ < (0, 13)
_UNTESTED_VERSION_WARNING = (
    f"jopprl's fast path is untested on jax {jax.__version__}, so it is disabled and runs are slower. "
    "Upgrade jopprl, or install 'jax<0.13'"
)
# Earlier releases abort if a caller's sharding puts a collective operation inside a fused call.
_CAN_SHARD_FUSED_CALLS = jax.__version_info__ >= (0, 12, 2)


class LoweringConfig(NamedTuple):
    """How to compile a program.

    Attributes:
        is_cpu: Whether to optimise for a CPU's caches and vector units, or for an accelerator.
        use_fusion: Whether each kernel is compiled as one fused call. See `fusion`.
        is_unrolled: Whether loops over the horizon are unrolled. An accelerator launches kernels for a loop's
            counter and slices, and can replay an episode with no loop in it as one graph.
        is_reference: Whether to use plain JAX operations, with no batch layout and no fusion. Such a trace is the
            same on every device, which a fingerprint requires.
        is_differentiable: Whether a kernel is being traced for its derivative, which allows no loop of unknown
            length.
        is_in_fused_call: Whether the code is inside a fused call. No outer `vmap` applies there, and a loop over
            scalars is cheap.
        allows_batch_last: If false, every kernel uses the sequential layout. On an accelerator that is plain
            `vmap`, in which XLA can reduce over the states in the kernel that computes their values.
    """

    is_cpu: bool
    use_fusion: bool
    is_unrolled: bool = False
    is_reference: bool = False
    is_differentiable: bool = False
    is_in_fused_call: bool = False
    allows_batch_last: bool = True


ACCELERATOR = LoweringConfig(is_cpu=False, use_fusion=False, is_unrolled=True)
REFERENCE = LoweringConfig(is_cpu=False, use_fusion=False, is_reference=True)
_ACTIVE_CONFIG = jax.make_user_context(None)


def get_config() -> LoweringConfig:
    """Return the config that `use_config` has set, or else the one for JAX's default device."""
    if _ACTIVE_CONFIG.value is not None:
        return _ACTIVE_CONFIG.value
    device = jax.config.jax_default_device or jax.default_backend()  # type: ignore[attr-defined]
    if getattr(device, "platform", device) != "cpu":
        return ACCELERATOR
    if not IS_JAX_VERSION_TESTED:
        warnings.warn(_UNTESTED_VERSION_WARNING, stacklevel=1)
    return LoweringConfig(is_cpu=True, use_fusion=IS_JAX_VERSION_TESTED)


def get_config_for_call(args: PyTree) -> tuple[LoweringConfig, bool]:
    """Return the config for a program that takes `args`, and whether the call is outside any JAX transformation."""
    config = get_config()
    is_top_level = not (validation.is_traced(args) or (is_inside_transformation() and _is_staging()))
    if not (is_top_level or _CAN_SHARD_FUSED_CALLS or jax.device_count() == 1):
        config = config._replace(use_fusion=False)
    return config, is_top_level


def is_inside_transformation() -> bool:
    """Whether a caller's `jit`, `vmap` or `grad` is tracing this call."""
    trace_state = get_opaque_trace_state()
    with jax.core.eval_context():
        return trace_state != get_opaque_trace_state()


def _is_staging() -> bool:
    """Whether a caller's `jit` is tracing this call, in which case even a new array is a tracer."""
    return validation.is_traced(jnp.zeros(()))


@contextlib.contextmanager
def use_default_promotion() -> Iterator[None]:
    """Use JAX's default rules for rank and dtype promotion, even if the caller has set stricter ones."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


@contextlib.contextmanager
def use_config(config: LoweringConfig) -> Iterator[None]:
    """Trace under `config`.

    Use it as a decorator on a function that JAX may trace after the `with` block would have ended, such as a rule
    that a caller's `vmap` invokes.
    """
    with _ACTIVE_CONFIG(config), use_default_promotion():
        yield
