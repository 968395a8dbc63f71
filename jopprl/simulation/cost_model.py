"""Rough run times, for choosing a device, a thread count, and the sizes of segments and chunks.

The rates are fitted to an H100 and one core of its host: see "On a GPU" in docs/performance.md.
"""

import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

from jopprl.agents.base import Agent
from jopprl.compiler import lowering
from jopprl.simulation import batch_sizing, memory_estimate
from jopprl.simulation.agent_step import is_planned_batch_last
from jopprl.simulation.problems import Problem
from jopprl.utils import devices, memory
from jopprl.utils.serialization import has_user_code

# On one CPU core. A term is one next state in one backup of one pair.
_SECONDS_PER_SPARSE_TERM = 1.1e-9
_SECONDS_PER_DENSE_TERM = 1.5e-10
_SECONDS_PER_DENSE_SAMPLE_TERM = 3e-11
_SECONDS_PER_DRAW = 5e-10
_SECONDS_PER_BATCH_EPISODE = 4e-6
_MAX_AMORTIZED_OVERHEADS = 4  # a run that takes longer than this many gains nothing from a larger batch
_COMPILE_SECONDS = 1
_MIN_THREADED_SECONDS = 0.05  # a shorter job runs on one thread
_MIN_VECTORIZED_BATCH_SIZE = 16
_UNVECTORIZED_SLOWDOWN = 6  # of a run in a smaller batch-last batch

# On an accelerator.
_ACCELERATOR_SECONDS_PER_SLOT = 1.5e-11
_ACCELERATOR_SECONDS_PER_SAMPLE_TERM = 1.7e-12
_LAUNCH_SECONDS_PER_STEP = 1.4e-5
_EXTRA_COMPILE_SECONDS = 8
_MAX_PADDING_SECONDS = 1

_CPU_CONFIG = lowering.LoweringConfig(is_cpu=True, use_fusion=True)


class Job(NamedTuple):
    """`runs` runs of one compiled program, which is called `times` times."""

    agent: Agent
    problem: Problem
    episodes: int
    runs: int
    times: int = 1

    @property
    def core_seconds(self) -> float:
        """The time on one CPU core."""
        rows = self.problem.rows
        slot_count = len(rows.weights)
        sample_term_count = self._count_sample_terms(_CPU_CONFIG)
        slot_seconds = _SECONDS_PER_SPARSE_TERM if rows.is_batch_last else _SECONDS_PER_DENSE_TERM
        is_sample_dense = sample_term_count == rows.states
        sample_seconds = _SECONDS_PER_DENSE_SAMPLE_TERM if is_sample_dense else _SECONDS_PER_SPARSE_TERM
        backup_seconds = slot_count * slot_seconds + sample_term_count * sample_seconds
        draw_seconds = rows.weights.shape[1] * sample_term_count * _SECONDS_PER_DRAW
        return self._backup_count * backup_seconds + self.times * self.runs * self.episodes * draw_seconds

    @property
    def overhead_seconds(self) -> float:
        """The time on one CPU core that each batch adds, whatever its size."""
        return self.times * self.episodes * _SECONDS_PER_BATCH_EPISODE

    @property
    def saturated_seconds(self) -> float:
        """The time on an accelerator that has enough runs to saturate it."""
        slot_seconds = len(self.problem.rows.weights) * _ACCELERATOR_SECONDS_PER_SLOT
        sample_seconds = self._count_sample_terms(lowering.ACCELERATOR) * _ACCELERATOR_SECONDS_PER_SAMPLE_TERM
        return self._backup_count * (slot_seconds + sample_seconds)

    @property
    def accelerator_seconds(self) -> float:
        """The time on an accelerator, which kernel launches bound from below."""
        launch_seconds = self.times * self.episodes * self.problem.task.horizon * _LAUNCH_SECONDS_PER_STEP
        return max(launch_seconds, self.saturated_seconds)

    @property
    def _backup_count(self) -> int:
        return self.times * self.runs * self.episodes * self.problem.task.horizon * self.problem.rows.pair_count

    def _count_sample_terms(self, config: lowering.LoweringConfig) -> int:
        """Return the number of terms that a posterior sample adds to each row's slots."""
        with lowering.use_config(config):
            return memory_estimate.count_row_terms(self.agent, self.problem.rows) - len(self.problem.rows.weights)


def choose_batch_size_and_thread_count(job: Job, compiled_sizes: Collection[int] = ()) -> tuple[int, int]:
    """Return the number of runs in a batch, and the number of batches to run at once.

    On a CPU it is one of the `compiled_sizes`, unless another size saves more time than compiling it takes. If
    there are none, it is the fastest of the sizes that are efficient for other numbers of runs too.
    """
    agent, problem = job.agent, job.problem
    if not lowering.get_config().is_cpu:
        return _choose_accelerator_batch_size(job), 1
    default_size = batch_sizing.get_default_batch_size(agent, problem)
    thread_count = devices.get_core_count() if job.core_seconds > _MIN_THREADED_SECONDS else 1
    thread_count = batch_sizing.limit_thread_count(agent, problem, default_size, thread_count)
    max_size = default_size
    run_seconds = job.core_seconds / job.runs
    if job.runs > default_size and run_seconds < _MAX_AMORTIZED_OVERHEADS * job.overhead_seconds:
        max_size = batch_sizing.choose_batch_size(agent, problem, 2 * batch_sizing.SIMD_BATCH_SIZE)

    is_batch_last = is_planned_batch_last(agent, problem.rows)
    reusable_sizes = compiled_sizes or range(default_size, max_size + 1)

    def estimate_seconds(batch_size: int) -> float:
        round_count = -(-job.runs // (batch_size * thread_count))
        slowdown = _UNVECTORIZED_SLOWDOWN if is_batch_last and batch_size < _MIN_VECTORIZED_BATCH_SIZE else 1
        compile_seconds = 0 if batch_size in reusable_sizes else _COMPILE_SECONDS
        return round_count * (batch_size * run_seconds * slowdown + job.overhead_seconds) + compile_seconds

    sizes = [1, _MIN_VECTORIZED_BATCH_SIZE, default_size, max_size] if is_batch_last else range(1, max_size + 1)
    batch_size = min([*compiled_sizes, *(size for size in sizes if size <= max_size)], key=estimate_seconds)
    thread_count = min(thread_count, -(-job.runs // batch_size))
    if batch_size > default_size:
        thread_count = batch_sizing.limit_thread_count(agent, problem, batch_size, thread_count)
    return batch_size, thread_count


def choose_part_size(job: Job) -> int:
    """Return the number of runs for each thread, when one traced program takes all of a thread's batches."""
    if not lowering.get_config().is_cpu:
        return job.runs
    batch_size, thread_count = choose_batch_size_and_thread_count(job)
    return min(job.runs, batch_size * -(-job.runs // (batch_size * thread_count)))


def _choose_accelerator_batch_size(job: Job) -> int:
    """Return a power of two that other numbers of runs share, unless its padding takes longer than compiling."""
    exact_size = batch_sizing.choose_batch_size(job.agent, job.problem, job.runs)
    if exact_size < job.runs:
        return exact_size
    one_run = job._replace(runs=1)
    free_run_count = one_run.accelerator_seconds / one_run.saturated_seconds  # launches take the time up to here
    if has_user_code(job.agent):  # whose runs may cost far more than the estimate
        free_run_count = 1
    padded_size = 2 ** max(math.ceil(math.log2(job.runs)), math.floor(math.log2(free_run_count)))
    while padded_size > job.runs and not _fits_in_one_batch(job._replace(runs=padded_size)):
        padded_size //= 2
    padded_job = job._replace(runs=max(padded_size, job.runs))
    is_padding_cheap = padded_job.accelerator_seconds - job.accelerator_seconds < _MAX_PADDING_SECONDS
    return padded_job.runs if is_padding_cheap else exact_size


def _fits_in_one_batch(job: Job) -> bool:
    curve_bytes = job.runs * memory_estimate.estimate_curve_bytes(job.episodes)
    has_room = curve_bytes <= memory.get_device_bytes() // 4
    return has_room and batch_sizing.choose_batch_size(job.agent, job.problem, job.runs) == job.runs


def is_faster_on_accelerator(jobs: Iterable[Job]) -> bool:
    """Whether `jobs` fit in the accelerator and end sooner there than on the CPU's cores, compilation included."""
    saved_seconds = 0.0
    for job in jobs:
        if memory_estimate.estimate_table_bytes(job.agent, job.problem) > memory.get_device_bytes() // 2:
            return False
        core_count = min(devices.get_core_count(), -(-job.runs // _MIN_VECTORIZED_BATCH_SIZE))
        saved_seconds += job.core_seconds / core_count - job.accelerator_seconds - _EXTRA_COMPILE_SECONDS
    return saved_seconds > 0
