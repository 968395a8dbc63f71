"""Programs that compile in the background, and that any thread can call.

Tracing holds Python's global lock and reads JAX's thread-local settings, so it stays in the caller's thread. XLA's
compiler and the compiled code release that lock, so they run beside the tracing of the next program.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any

import jax
from jaxtyping import PyTree

from jopprl.compiler import lowering
from jopprl.compiler.jit import call_jitted, get_jitted, pause_garbage_collection
from jopprl.utils import devices

_TYPE_ATTRIBUTES = "shape", "dtype", "weak_type", "sharding", "committed"


class Program:
    """A function that is being compiled for fixed shapes. A call waits for the compiler, and not for the result.

    Attributes:
        output_types: The shapes and dtypes of its outputs, for compiling the programs that take them.
    """

    def __init__(self, traced: jax.stages.Traced) -> None:
        lowered = traced.lower()
        self.output_types: PyTree = traced.out_info
        self._uses_x64 = jax.config.values["jax_enable_x64"]
        self._executable: Future[jax.stages.Compiled] = Future()
        threading.Thread(target=self._compile, args=(lowered,), name="jopprl-compiler").start()

    def __call__(self, *args: PyTree) -> PyTree:
        with jax.enable_x64(self._uses_x64):  # it decides how NumPy arguments are converted
            return self._executable.result()(*args)

    def wait_until_compiled(self) -> None:
        """Block until the program can run, and raise any error of the compiler."""
        self._executable.result()

    @property
    def has_failed(self) -> bool:
        """Whether the compiler has raised an error."""
        return self._executable.done() and self._executable.exception() is not None

    def _compile(self, lowered: jax.stages.Lowered) -> None:
        try:
            self._executable.set_result(lowered.compile())
        except Exception as error:
            self._executable.set_exception(error)


# By jaxpr, which JAX's trace cache keys on the function, its arguments' types and the settings.
_PROGRAMS: weakref.WeakKeyDictionary[object, dict[Hashable, Program]] = weakref.WeakKeyDictionary()
# The same programs by `make_call_key`, which takes a fifth of the time of a lookup in JAX's trace cache.
_PROGRAMS_BY_CALL: weakref.WeakValueDictionary[Hashable, Program] = weakref.WeakValueDictionary()
_empty_function = jax.jit(lambda: None)


def start_compiling(
    function: Callable[..., PyTree],
    *args: PyTree,
    fingerprint: str = "",
    donated_indices: tuple[int, ...] = (),
    **static_args: Hashable,
) -> Program:
    """Return the program of `function` for the default device. The arguments are those of `jit.call_jitted`.

    Only the types of `args` are used. The program may overwrite its arguments at `donated_indices`.
    """
    jitted = get_jitted(function, lowering.get_config(), tuple(static_args), True, fingerprint, donated_indices)
    return start_compiling_jitted(jitted, *args, **static_args)


def prepare_call(function: Callable[..., PyTree], *args: PyTree, **static_args: Any) -> Callable[..., PyTree]:
    """Return `start_compiling(...)`, or inside a caller's transformation the equivalent `call_jitted`."""
    _, is_top_level = lowering.get_config_for_call(args)
    if is_top_level:
        return start_compiling(function, *args, **static_args)
    return functools.partial(call_jitted, function, **static_args)


def start_compiling_jitted(jitted: jax.stages.Wrapped, *args: PyTree, **static_args: Hashable) -> Program:
    """`start_compiling` for a function that is already under `jit`."""
    device = devices.get_devices()[0]
    with jax.disable_jit(False):
        call_key = weakref.ref(jitted), device, make_call_key(*args, **static_args)
        program = _PROGRAMS_BY_CALL.get(call_key)
        if program is not None and not program.has_failed:
            return program
        with pause_garbage_collection():
            traced = jitted.trace(*args, **static_args)
            programs = _PROGRAMS.setdefault(traced.jaxpr, {})
            if device not in programs or programs[device].has_failed:
                programs[device] = Program(traced)
    _PROGRAMS_BY_CALL[call_key] = programs[device]
    return programs[device]


def make_call_key(*args: PyTree, **static_args: Hashable) -> tuple:
    """Return a value that determines the trace of a function, from the arguments and JAX's current settings."""
    leaves, treedef = jax.tree.flatten(args)
    leaf_types = tuple((type(leaf), *(getattr(leaf, name, None) for name in _TYPE_ATTRIBUTES)) for leaf in leaves)
    settings = _empty_function.trace().jaxpr  # JAX returns the same object as long as the settings are the same
    return treedef, leaf_types, tuple(static_args.items()), settings
