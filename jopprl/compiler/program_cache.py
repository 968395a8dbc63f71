"""Traced and compiled programs on disk, so that a later process need neither trace nor compile.

There are two caches, in one directory. `start_compiling_cached` stores traces, serialized by `jax.export`. JAX's
own compilation cache stores executables, and `enable_compilation_cache` turns that on for the command line.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import scipy
from jax import export
from jax.sharding import Sharding
from jax.tree_util import PyTreeDef
from jaxtyping import PyTree

from jopprl.compiler import fingerprints, in_place_updates, lowering
from jopprl.compiler.jit import get_compiler_options, get_jitted
from jopprl.compiler.programs import Program, start_compiling, start_compiling_jitted
from jopprl.utils.cache_directory import CacheDirectory
from jopprl.utils.serialization import compute_digest

_DIRECTORY_NAME = "jopprl"


def enable_compilation_cache() -> None:
    """Cache everything that this process compiles, in the user's cache directory unless JAX's config names another.

    JAX's own file cache has no checksums and never replaces a truncated entry, so `CacheDirectory` replaces it.
    That takes a private JAX hook, which an untested JAX may have changed. Where the replacement is not possible,
    local caching is disabled. A remote cache is left to JAX.
    """
    if not jax.config.values["jax_compilation_cache_dir"]:
        _set_default_cache_directory()
    if _is_remote(jax.config.values["jax_compilation_cache_dir"]):
        return
    cache = _get_cache()
    can_use_private_hook = lowering.IS_JAX_VERSION_TESTED
    if cache is not None and can_use_private_hook:
        _replace_jax_file_cache(cache)
    else:
        jax.config.update("jax_enable_compilation_cache", False)


def _set_default_cache_directory() -> None:
    import platformdirs

    with contextlib.suppress(RuntimeError):  # the user has no home directory
        path = platformdirs.user_cache_path(_DIRECTORY_NAME, appauthor=False)
        if path.is_absolute():
            jax.config.update("jax_compilation_cache_dir", str(path))


def _replace_jax_file_cache(cache: CacheDirectory) -> None:
    """Make JAX store every executable in `cache`, by patching its private `get_file_cache`."""
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_persistent_cache_enable_xla_caches", "none")  # XLA's own files have no checksums
    private_module: Any = importlib.import_module("jax._src.compilation_cache")
    private_module.get_file_cache = lambda path: (cache, path)


def _is_remote(location: str | None) -> bool:
    return "://" in (location or "")


def _get_cache() -> CacheDirectory | None:
    """Return jopprl's directory inside JAX's compilation cache, or None unless that is enabled and local."""
    location = jax.config.values["jax_compilation_cache_dir"]
    if not location or _is_remote(location) or not jax.config.values["jax_enable_compilation_cache"]:
        return None
    return _open_cache(Path(location))


@functools.cache
def _open_cache(path: Path) -> CacheDirectory | None:
    return CacheDirectory.open(path if path.name == _DIRECTORY_NAME else path / _DIRECTORY_NAME)


def start_compiling_cached(
    function: Callable[..., PyTree],
    *args: PyTree,
    sharding: Sharding | None,
    fingerprint: str = "",
    **static_args: Any,
) -> Program:
    """Return `start_compiling(function, ...)`, with the trace read from the cache if it is there.

    `function` must return only tuples and dicts of arrays, all with this `sharding`. The cache is used only on a
    CPU, and never for a user's code, which is any with a `fingerprint`.
    """
    cache = None if fingerprint else _get_cache()
    config = lowering.get_config()
    if cache is None or not config.is_cpu:
        return start_compiling(function, *args, fingerprint=fingerprint, **static_args)
    leaves, treedef = jax.tree.flatten(args)
    array_types = tuple((leaf.shape, leaf.dtype) for leaf in leaves)
    static_items = tuple(static_args.items())
    jax_config = repr(sorted(jax.config.values.items()))
    program = _load_program(cache, function, config, treedef, array_types, static_items, jax_config, sharding)
    return start_compiling_jitted(program, *args)


@functools.lru_cache(maxsize=256)
def _load_program(
    cache: CacheDirectory,
    function: Callable[..., PyTree],
    config: lowering.LoweringConfig,
    treedef: PyTreeDef,
    array_types: tuple[tuple[tuple[int, ...], np.dtype], ...],
    static_items: tuple[tuple[str, object], ...],
    jax_config: str,
    sharding: Sharding | None,
) -> jax.stages.Wrapped:
    """Return `function` under `jit`, without its static arguments. On a cache miss, store its trace."""
    versions = (fingerprints.SOURCE_DIGEST, jax.__version__, np.__version__, scipy.__version__)
    names = [(name, getattr(value, "__qualname__", value)) for name, value in [("", function), *static_items]]
    key = f"jopprl-{compute_digest((versions, names, config, treedef, array_types, jax_config))}"

    serialized = cache.get(key)
    if serialized is None:
        static_args = dict(static_items)
        jitted = get_jitted(function, config, tuple(static_args))
        flat_function = jax.jit(lambda *leaves: jitted(*treedef.unflatten(leaves), **static_args))
        placeholders = [jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in array_types]
        exported = export.export(flat_function, platforms=["cpu"])(*placeholders)
        serialized = bytes(exported.serialize())
        cache.put(key, serialized)

    # A new trace is deserialized too, so that this process compiles exactly the program that the next will look up.
    program = export.deserialize(bytearray(serialized))
    in_place_updates.register_pass()  # a stored trace contains fused calls that `call_fused` has not seen
    return jax.jit(
        lambda *args: program.call(*jax.tree.leaves(args)),
        out_shardings=sharding,
        compiler_options=get_compiler_options(config),
    )
