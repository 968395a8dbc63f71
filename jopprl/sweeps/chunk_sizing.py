"""How many runs go in one chunk of a sweep, and how many chunks run at once."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from jopprl.compiler import lowering
from jopprl.simulation import batch_sizing, cost_model, memory_estimate
from jopprl.simulation.agent_step import is_planned_batch_last
from jopprl.sweeps.spec import Group, SweepSpec
from jopprl.utils import devices, memory

# Working bytes times episodes that take a core about a second. It bounds the work that a killed process loses.
_MAX_CPU_WORK = 2**33
_MAX_CPU_CURVE_BYTES = 2**25  # so that the allocator can reuse a chunk's buffers
_TARGET_ACCELERATOR_SECONDS = 30  # on an H100. A small GPU takes ten times as long
_MAX_CHUNK_FILE_BYTES = 2**30
_MIN_BLOCK_SECONDS = 0.02

_ACCELERATOR_THREAD_COUNT = 2  # so that the device has a chunk queued while the host reads the previous one


class ChunkSize(NamedTuple):
    """A chunk has `device_count * runs_per_device` runs, of which one call of a program takes a block.

    On a CPU the block does not depend on the size of the sweep, so that other sweeps can reuse its programs.
    """

    device_count: int
    runs_per_device: int
    block_runs_per_device: int


def choose_thread_count(groups: Iterable[Group]) -> int:
    """Return the number of chunks to run at once."""
    groups = list(groups)
    if any(None in group.fingerprints.values() for group in groups):
        return 1  # host callbacks may not be thread-safe
    if not lowering.get_config().is_cpu:
        return _ACCELERATOR_THREAD_COUNT
    device_count = len(devices.get_devices())
    thread_count = max(1, devices.get_core_count() // device_count)
    for group in groups:
        with group.use_truncation():
            batch_size = batch_sizing.choose_batch_size(group.first_agent, group.problem, group.run_count)
            thread_count = batch_sizing.limit_thread_count(
                group.first_agent, group.problem, batch_size, thread_count
            )
    return thread_count


def choose_chunk_size(
    spec: SweepSpec, group: Group, run_count: int, max_runs: int | None, thread_count: int = 1
) -> ChunkSize:
    """Return the chunk size for `run_count` runs like those of `group`, with at most `max_runs` in a chunk."""
    agent = group.first_agent
    problem = group.problem
    device_count = min(len(devices.get_devices()), run_count, max_runs or run_count)
    is_cpu = lowering.get_config().is_cpu
    min_thread_run_count = 2  # a batch of one is compiled differently, and may round differently
    if is_cpu and is_planned_batch_last(agent, problem.rows):
        # A partial batch takes as long as a full one.
        min_thread_run_count = batch_sizing.get_default_batch_size(agent, problem)
        device_count = min(device_count, _divide_rounding_up(run_count, min_thread_run_count))
    device_run_count = _divide_rounding_up(run_count, device_count)

    thread_count = min(thread_count, _divide_rounding_up(device_run_count, min_thread_run_count)) if is_cpu else 1
    thread_run_count = _divide_rounding_up(device_run_count, thread_count)
    with group.use_truncation():
        batch_size = batch_sizing.choose_batch_size(agent, problem, thread_run_count)
    limit = min(
        _divide_rounding_up(thread_run_count, batch_size) * batch_size,
        _compute_time_limit(spec, group, batch_size),
        _compute_memory_limit(spec, group, device_count, batch_size, thread_count),
    )
    if max_runs is not None:
        limit = min(limit, max_runs // device_count)
    limit = max(1, limit)
    if limit > batch_size:
        limit -= limit % batch_size

    # Equal chunks minimize the padding in the last one.
    chunk_count = _divide_rounding_up(device_run_count, limit)
    runs_per_device = _divide_rounding_up(device_run_count, chunk_count)
    if runs_per_device > batch_size:
        runs_per_device = min(device_run_count, _divide_rounding_up(runs_per_device, batch_size) * batch_size)
    block_size = _choose_cpu_block_size(spec, group, batch_size) if is_cpu else runs_per_device
    return ChunkSize(device_count, runs_per_device, min(block_size, runs_per_device))


def _choose_cpu_block_size(spec: SweepSpec, group: Group, batch_size: int) -> int:
    """Return a power of two times `batch_size`, whose runs take much longer than the calls from Python."""
    with group.use_truncation():
        batch_seconds = cost_model.Job(group.first_agent, group.problem, spec.episodes, batch_size).core_seconds
    return batch_size * 2 ** max(0, math.ceil(math.log2(_MIN_BLOCK_SECONDS / batch_seconds)))


def _compute_time_limit(spec: SweepSpec, group: Group, batch_size: int) -> int:
    """Return the maximum runs per device that keep a chunk short, and on a CPU its buffers reusable."""
    if lowering.get_config().is_cpu:
        with group.use_truncation():
            work_per_run = memory_estimate.estimate_working_bytes(group.first_agent, group.problem) * spec.episodes
        run_bytes = _estimate_run_bytes(spec, spec.episodes)
        return max(batch_size, min(_MAX_CPU_WORK // work_per_run, _MAX_CPU_CURVE_BYTES // run_bytes))
    one_run = cost_model.Job(group.first_agent, group.problem, spec.episodes, runs=1)
    # The kernel launches take the same time for any number of runs, so no chunk is shorter than one run.
    target_seconds = max(_TARGET_ACCELERATOR_SECONDS, one_run.accelerator_seconds)
    return min(batch_size, max(1, int(target_seconds / one_run.saturated_seconds)))


def _compute_memory_limit(
    spec: SweepSpec, group: Group, device_count: int, batch_size: int, thread_count: int
) -> int:
    """Return the maximum runs per device whose curves fit in the device's memory and in one chunk file."""
    # Each thread has two chunks in flight, and CPU devices share one memory.
    sharer_count = device_count * thread_count if lowering.get_config().is_cpu else 1
    available_bytes = memory.get_device_bytes() // 4 // sharer_count
    capacity = available_bytes // _estimate_run_bytes(spec, spec.episodes)
    limit = min(capacity, _MAX_CHUNK_FILE_BYTES // device_count // _estimate_run_bytes(spec, spec.points))
    if capacity < batch_size and any(spec.metric_shapes.values()):
        # The executor may pad a chunk to a full batch, and the padding records its array metrics too.
        with group.use_truncation():
            while limit > 1 and batch_sizing.choose_batch_size(group.first_agent, group.problem, limit) > capacity:
                limit -= 1
    return limit


def _estimate_run_bytes(spec: SweepSpec, episode_count: int) -> int:
    """Return the bytes that `episode_count` episodes of one run's curves and metrics need."""
    return memory_estimate.estimate_curve_bytes(episode_count) + spec.estimate_array_metric_bytes(episode_count)


def _divide_rounding_up(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)
