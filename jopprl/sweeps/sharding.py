"""Sharding runs over devices and processes."""

import functools
import itertools
import warnings
from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import PyTree

from jopprl.compiler.program_cache import start_compiling_cached
from jopprl.compiler.programs import Program
from jopprl.utils import devices, validation

_BARRIER_IDS = itertools.count()
_BARRIER_TIMEOUT_MILLISECONDS = 10**12  # in effect, no timeout


class Shard(NamedTuple):
    """The part of a sweep that one process runs. `shard_index` counts from 0."""

    shard_index: int
    shard_count: int


def use_all_cores() -> None:
    """Make each CPU core a JAX device, for your own sharded code. Call it before JAX computes anything.

    jopprl uses all cores without it, and it changes no result.
    A device count from `JAX_NUM_CPU_DEVICES` or `XLA_FLAGS` takes precedence.
    """
    if devices.is_device_count_set():
        return
    try:
        jax.config.update("jax_num_cpu_devices", devices.get_machine_core_count())
    except RuntimeError:
        warnings.warn("JAX has started, so its devices are fixed. Call use_all_cores() first", stacklevel=2)


def get_process_shard(shard: tuple[int, int] | None) -> Shard:
    """Validate `shard`, and return this process's part of it among the processes of `jax.distributed`."""
    if shard is not None and np.shape(shard) != (2,):
        raise ValueError(f"shard must be a pair (index, count), got {shard!r:.60}")
    index, count = (0, 1) if shard is None else shard
    index = validation.check_integer("The shard's index", index, minimum=0)
    count = validation.check_integer("The count of shards", count)
    if index >= count:
        raise ValueError(f"Shards count from 0, so the index must be below {count}, got {index}")
    return Shard(index * jax.process_count() + jax.process_index(), count * jax.process_count())


def wait_for_all_processes() -> None:
    """Block until all processes of `jax.distributed` arrive. One that exits early kills the rest after 300 s."""
    from jax._src.distributed import global_state  # the public barrier is a collective, which times out too

    if jax.process_count() > 1 and global_state.client is not None:
        global_state.client.wait_at_barrier(f"jopprl/sweep/{next(_BARRIER_IDS)}", _BARRIER_TIMEOUT_MILLISECONDS)


def start_compiling_sharded(
    function: Callable[..., PyTree], device_count: int, batched: PyTree, shared: PyTree, **static: Hashable
) -> Program:
    """Return the program of `function(batched, shared, **static)` for the first `device_count` devices.

    The leading axis of `batched` and of the result is sharded over the devices, and `shared` is replicated.
    """
    mesh = Mesh(np.array(devices.get_devices()[:device_count]), ("run",))
    sharding = NamedSharding(mesh, PartitionSpec("run"))
    options: dict = {"sharding": sharding, "body": function, "mesh": mesh, **static}
    return start_compiling_cached(_call_on_mesh, batched, shared, **options)


def _call_on_mesh(
    batched: PyTree, shared: PyTree, *, body: Callable[..., PyTree], mesh: Mesh, **static: Hashable
) -> PyTree:
    by_run = PartitionSpec("run")
    sharded_body = jax.shard_map(
        functools.partial(body, **static),
        mesh=mesh,
        in_specs=(by_run, PartitionSpec()),
        out_specs=by_run,
        check_vma=False,
    )
    return sharded_body(batched, shared)
