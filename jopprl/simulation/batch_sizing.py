"""How many runs go in one batch, and rejecting a simulation that cannot fit in memory."""

import numpy as np

from jopprl.agents.base import Agent
from jopprl.compiler import lowering
from jopprl.simulation import memory_estimate
from jopprl.simulation.agent_step import is_planned_batch_last
from jopprl.simulation.problems import Problem
from jopprl.utils import memory

_HAS_AVX512 = bool({"X86_V4", "AVX512F"} & {*np.show_config(mode="dicts")["SIMD Extensions"].get("found", ())})
#: A multiple of the vector width, large enough that LLVM vectorizes a loop over the runs and does not unroll it.
SIMD_BATCH_SIZE = 32 if _HAS_AVX512 else 24
_MAX_CPU_BATCH_BYTES = 2**28
_MAX_DOUBLE_BATCH_BYTES = 2**18  # up to here, a batch of twice the size is faster for each run
_MAX_ACCELERATOR_BATCH_BYTES = 2**31  # enough to fill the device, and far below the range of int32 indices
_ACTION_GAP_BYTES = 48  # per step and pair, while they are computed in float64
_FINAL_STATE_COPY_COUNT = 3
_MAX_STEP_COUNT = 2**31 - 1  # counts are int32


def choose_batch_size(agent: Agent, problem: Problem, run_count: int) -> int:
    """Return how many of `run_count` runs go through their episodes together. It may include padding."""

    def balance_batches(max_size: float) -> int:
        """Return the smallest size that needs no more batches than `max_size` does."""
        batch_count = -(-run_count // max(1, int(max_size)))
        return -(-run_count // batch_count)

    run_bytes = memory_estimate.estimate_working_bytes(agent, problem)
    device_bytes = memory.get_device_bytes()
    is_batch_last = is_planned_batch_last(agent, problem.rows)
    if not lowering.get_config().is_cpu:
        size = balance_batches(min(device_bytes // 4, _MAX_ACCELERATOR_BATCH_BYTES) // run_bytes)
    elif run_bytes * SIMD_BATCH_SIZE > _MAX_CPU_BATCH_BYTES:
        size = balance_batches(_MAX_CPU_BATCH_BYTES // run_bytes if is_batch_last else 1)
    elif is_batch_last and run_count > 2:
        is_tiny = 2 * SIMD_BATCH_SIZE * run_bytes <= _MAX_DOUBLE_BATCH_BYTES
        size = 2 * SIMD_BATCH_SIZE if is_tiny and run_count % (2 * SIMD_BATCH_SIZE) == 0 else SIMD_BATCH_SIZE
    else:
        size = balance_batches(SIMD_BATCH_SIZE)

    while size > 1:  # until a batch takes at most half of the device's memory
        excess_ratio = 2 * memory_estimate.estimate_batch_bytes(agent, problem, size) / device_bytes
        if excess_ratio <= 1:
            break
        size = balance_batches(min(size / excess_ratio, size - 1))
    return size


def get_default_batch_size(agent: Agent, problem: Problem) -> int:
    """Return the smallest batch size on a CPU that is efficient for any number of runs."""
    rows = problem.rows
    if is_planned_batch_last(agent, rows):
        return choose_batch_size(agent, problem, SIMD_BATCH_SIZE)
    # With sequential planning, a padding run costs as much as a real one. A full vector of runs is faster only
    # if the gaps are computed batch-last, which they are not for deterministic or dense rows.
    is_evaluated_sequentially = len(rows.weights) == 1 or rows.successors is None
    return choose_batch_size(agent, problem, 4 if is_evaluated_sequentially else 8)


def limit_thread_count(agent: Agent, problem: Problem, batch_size: int, thread_count: int) -> int:
    """Return how many of `thread_count` batches can run at once, in half of the memory."""
    if thread_count == 1:
        return 1
    total_bytes = memory_estimate.estimate_batch_bytes(agent, problem, batch_size, thread_count)
    excess_ratio = 2 * total_bytes / memory.get_device_bytes()
    return max(1, min(thread_count, int(thread_count / excess_ratio)))


def require_memory(agent: Agent, problem: Problem, episodes: int, seeds: int, keep_memory: bool = False) -> None:
    """Raise ValueError if these runs cannot fit in the device's memory, or would overflow their counts."""
    rows, task = problem.rows, problem.task
    curve_bytes = seeds * memory_estimate.estimate_curve_bytes(episodes)
    action_gap_bytes = _ACTION_GAP_BYTES * task.horizon * rows.pair_count

    def require_total_bytes(planning_bytes: float) -> None:
        if curve_bytes > planning_bytes + action_gap_bytes:
            remedy = "Lower episodes or seeds, or use jp.sweep with points=, which works in chunks"
        else:
            remedy = f"Lower the states or the horizon{', or seeds with keep_memory' if keep_memory else ''}"
        memory.require_bytes("This run", curve_bytes + planning_bytes + action_gap_bytes, remedy, on_device=True)

    require_total_bytes(planning_bytes=0)  # first, since the estimates below trace, which a huge horizon makes slow
    if episodes * task.horizon > _MAX_STEP_COUNT:
        raise ValueError(f"episodes times horizon must be at most {_MAX_STEP_COUNT:,}. Lower episodes")
    final_state_bytes = 0
    if keep_memory:
        policy_bytes = memory_estimate.get_float_bytes() * task.horizon * rows.states
        final_state_bytes = memory_estimate.measure_agent(agent, problem).memory_bytes + policy_bytes
    batch_bytes = memory_estimate.estimate_batch_bytes(agent, problem, choose_batch_size(agent, problem, seeds))
    require_total_bytes(batch_bytes + _FINAL_STATE_COPY_COUNT * seeds * final_state_bytes)
