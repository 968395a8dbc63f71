"""The executor's route for a top-level call: a Python loop over batches of seeds and segments of episodes.

The programs have fixed shapes, so other numbers of seeds and episodes reuse them. Between segments, Python reports
progress and handles Ctrl-C. On a CPU, each thread takes the next batch when it has finished one.
"""

import contextlib
import functools
import math
import threading
import time
from collections.abc import Callable, Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jopprl.agents.base import Agent
from jopprl.compiler import lowering
from jopprl.compiler.batching import allocate_buffer
from jopprl.compiler.programs import Program, make_call_key, start_compiling
from jopprl.compiler.slicing import get_row, update_row
from jopprl.simulation import cost_model
from jopprl.simulation.batch import Curves, FinalState, RunBatch, broadcast_agent
from jopprl.simulation.batch_sizing import choose_batch_size
from jopprl.simulation.curve_buffers import CurveLayout, DeviceBuffers, HostBuffers
from jopprl.simulation.environment import Environment
from jopprl.simulation.episode_step import LoopState
from jopprl.simulation.factors import make_factor_keys, sample_factors
from jopprl.simulation.metrics import Metrics
from jopprl.simulation.preparation import SimulationConfig
from jopprl.simulation.problems import Problem
from jopprl.simulation.streams import make_run_keys
from jopprl.utils.progress import report_progress
from jopprl.utils.serialization import has_user_code
from jopprl.utils.threads import run_in_threads
from jopprl.variation import Trace

_TARGET_SEGMENT_SECONDS = 0.25  # on a CPU
_CPU_SEGMENT_CAPACITY = 1024  # episodes
_ACCELERATOR_SEGMENT_CAPACITY = 50  # episodes. An accelerator's loop has a fixed length
_MAX_SEGMENT_METRIC_VALUES = 2**22  # over all runs and episodes of a segment, which bounds its output buffers
_MAX_SEGMENT_GROWTH = 8  # over the previous segment's length, since an episode's cost may depend on its factor
_ESTIMATE_SAFETY_FACTOR = 4  # on the cost model's time, until a segment has been timed
_FACTOR_LENGTH_BUCKETS = 2**10, 2**12, 2**14, 2**16
_PROGRESS_DELAY_SECONDS = 5

type _Result = tuple[Array, Curves, FinalState | None]


class _BatchConstants(NamedTuple):
    """The arguments of one batch that are the same in every segment."""

    keys: Array
    agent: Agent
    environment: Environment


def run_from_host(key: Array, agent: Agent, config: SimulationConfig, keep_memory: bool, progress: bool) -> _Result:
    """See `executor.execute_simulation`."""
    job = cost_model.Job(agent, config.problem, config.episodes, config.seeds)
    # Host callbacks may not be thread-safe, and an accelerator would store the array metrics of its padding runs.
    if config.is_opaque or (config.array_metric_size and not lowering.get_config().is_cpu):
        batch_size = min(choose_batch_size(agent, config.problem, config.seeds), config.seeds)
        thread_count = 1
    else:
        program_key = make_call_key(agent, config.problem, fingerprint=config.fingerprint)
        compiled_sizes = _get_compiled_batch_sizes(program_key)
        batch_size, thread_count = cost_model.choose_batch_size_and_thread_count(job, compiled_sizes)
        if batch_size > 1:  # a batch of one may round differently, so other jobs do not get it
            compiled_sizes.add(batch_size)
    if batch_size < config.seeds:  # transferred once for all batches
        agent, config = jax.device_put((agent, config))
    # A host callback would be called for padding runs too, so opaque code gets a smaller last batch instead.
    remainder_count = config.seeds % batch_size if config.is_opaque else 0
    parts = [(range(config.seeds - remainder_count), batch_size)]
    if remainder_count:
        parts.append((range(config.seeds - remainder_count, config.seeds), remainder_count))
    total = config.seeds * config.episodes
    results = []
    with report_progress(total, "episode", enabled=progress, delay_seconds=_PROGRESS_DELAY_SECONDS) as add_progress:
        for seeds, size in parts:
            episode_seconds = job._replace(episodes=1, runs=size).core_seconds
            driver = _Driver(key, agent, config, keep_memory, seeds, size, episode_seconds)
            results.append(driver.run_batches(thread_count, add_progress))
    return results[0] if len(results) == 1 else jax.tree.map(lambda *arrays: jnp.concatenate(arrays), *results)


@functools.lru_cache(maxsize=256)
def _get_compiled_batch_sizes(program_key: Hashable) -> set[int]:
    """Return the mutable set of the batch sizes that this process has used for one kind of agent and problem."""
    return set()


class _Driver:
    """The programs and the outputs of the runs with the indices `seeds`.

    `episode_seconds` estimates one episode of one batch.
    """

    def __init__(
        self,
        key: Array,
        agent: Agent,
        config: SimulationConfig,
        keep_memory: bool,
        seeds: range,
        batch_size: int,
        episode_seconds: float,
    ) -> None:
        self.key = key
        self.agent = agent
        self.config = config
        self.seeds = seeds
        self.batch_size = batch_size
        self.is_cpu = lowering.get_config().is_cpu
        self.is_cancelled = False

        self.segment_capacity = _CPU_SEGMENT_CAPACITY if self.is_cpu else _ACCELERATOR_SEGMENT_CAPACITY
        if config.array_metric_size:
            episode_limit = _MAX_SEGMENT_METRIC_VALUES // (batch_size * config.array_metric_size)
            self.segment_capacity = int(np.clip(episode_limit, 1, self.segment_capacity))
        # The cost model does not apply to a user's code, so its first segment is one episode.
        first_estimate = math.inf if config.fingerprint else _ESTIMATE_SAFETY_FACTOR * episode_seconds
        self.segment_length = self._choose_segment_length(first_estimate)
        self._start_compiling(keep_memory)

    def run_batches(self, thread_count: int, add_progress: Callable[[int], None]) -> _Result:
        """Run every batch through all its episodes, and return the results without the padding runs."""
        progress_lock = threading.Lock()

        def add_progress_locked(count: int) -> None:
            with progress_lock:
                add_progress(count)

        tasks = (
            functools.partial(self._run_batch, first_run, self._get_init_arguments(first_run), add_progress_locked)
            for first_run in range(0, len(self.seeds), self.batch_size)
        )
        results = run_in_threads(tasks, thread_count) if thread_count > 1 else (task() for task in tasks)
        try:
            with contextlib.closing(results):
                final_states = list(results)
        finally:
            self.is_cancelled = True  # after Ctrl-C or an error, each thread stops at the end of its segment
        final_state = jax.tree.map(lambda *parts: jnp.concatenate(parts)[: len(self.seeds)], *final_states)
        return *self.buffers.collect_curves(), final_state

    def _start_compiling(self, keep_memory: bool) -> None:
        """Trace each program while the earlier ones compile."""
        config = self.config
        compile_program = functools.partial(start_compiling, fingerprint=config.fingerprint)
        self.init_batch = compile_program(_init_batch, *self._get_init_arguments(0), metrics=config.metrics)
        constants, state, factor_keys = self.init_batch.output_types
        self.sample_factors = compile_program(
            sample_factors, factor_keys, config.variation, episodes=self._choose_sample_length()
        )
        factors = self.sample_factors.output_types
        segment_factors = jax.ShapeDtypeStruct((self.segment_capacity, self.batch_size), factors.dtype)
        static_arguments: dict = {"metrics": config.metrics, "environment_axis": 0 if config.problem.draw else None}

        def compile_segment(state: LoopState) -> Program:
            arguments = constants, state, segment_factors, np.zeros(2, np.int32)
            mask_padding = keep_memory and not self.is_cpu
            return compile_program(_run_segment, *arguments, mask_padding=mask_padding, **static_arguments)

        self.run_first_segment = self.run_later_segment = compile_segment(state)
        later_state, segment = self.run_first_segment.output_types
        if _list_dtypes(later_state) != _list_dtypes(state):  # such as a Python 0 to which floats are added
            self.run_later_segment = compile_segment(later_state)
        self.export_state = None
        if keep_memory:
            self.export_state = compile_program(
                _export_state, constants, later_state, np.int32(0), **static_arguments
            )
        layout = CurveLayout(len(self.seeds), config.first_episode, config.episodes, self.segment_capacity)
        self.buffers: HostBuffers | DeviceBuffers
        self.buffers = (HostBuffers if self.is_cpu else DeviceBuffers)(layout, factors, segment)

    def _get_init_arguments(self, first_run: int) -> tuple:
        """Return the arguments of `_init_batch`. Padding repeats the last seed."""
        first_seed = self.seeds[first_run]
        seed_indices = np.minimum(np.arange(first_seed, first_seed + self.batch_size), self.seeds[-1])
        resumed_state = jax.tree.map(lambda leaf: leaf[seed_indices], self.config.initial_state)
        return self.key, seed_indices.astype(np.int32), self.agent, self.config.problem, resumed_state

    def _run_batch(
        self, first_run: int, init_arguments: tuple, add_progress: Callable[[int], None]
    ) -> FinalState | None:
        """Run one batch into `buffers`. It traces nothing, so any thread can call it."""
        config = self.config
        runs = slice(first_run, first_run + self.batch_size)
        real_run_count = len(self.seeds[runs])
        constants, state, factor_keys = self.init_batch(*init_arguments)
        self.buffers.store_factors(runs, self.sample_factors(factor_keys, config.variation))

        offset = 0
        while offset < config.episodes and not self.is_cancelled:
            run_segment = self.run_later_segment if offset else self.run_first_segment
            run_segment.wait_until_compiled()
            start_time = time.perf_counter()
            length = min(self.segment_length, config.episodes - offset)
            episode_range = np.array([config.first_episode + offset, length], np.int32)
            state, segment = run_segment(constants, state, self.buffers.read_factors(runs, offset), episode_range)
            self.buffers.store_segment(runs, offset, length, segment)

            measured_length = self._choose_segment_length((time.perf_counter() - start_time) / length)
            self.segment_length = min(measured_length, _MAX_SEGMENT_GROWTH * self.segment_length)
            offset += length
            add_progress(length * real_run_count)
        if self.export_state is None:
            return None
        return self.export_state(constants, state, np.int32(config.first_episode + config.episodes))

    def _choose_sample_length(self) -> int:
        """A longer sample of a built-in process extends a shorter one, so on a CPU one program serves many."""
        variation = self.config.variation
        end_episode = self.config.first_episode + self.config.episodes
        if not self.is_cpu or has_user_code(variation) or isinstance(variation, Trace):
            return end_episode
        return next((bucket for bucket in _FACTOR_LENGTH_BUCKETS if bucket >= end_episode), end_episode)

    def _choose_segment_length(self, episode_seconds: float) -> int:
        if not self.is_cpu:
            return self.segment_capacity
        return int(np.clip(_TARGET_SEGMENT_SECONDS / episode_seconds, 1, self.segment_capacity))


def _list_dtypes(state: LoopState) -> list[np.dtype]:
    return [leaf.dtype for leaf in jax.tree.leaves(state)]


def _make_batch(constants: _BatchConstants, environment_axis: int | None, metrics: Metrics) -> RunBatch:
    keys, agent, environment = constants
    return RunBatch(keys, broadcast_agent(len(keys), agent), environment, environment_axis, metrics)


def _init_batch(
    key: Array,
    seed_indices: Array,
    agent: Agent,
    problem: Problem,
    resumed_state: LoopState | None,
    *,
    metrics: Metrics,
) -> tuple[_BatchConstants, LoopState, Array]:
    """Return a batch's constants, its initial state, and the keys [runs] of its factors."""
    keys = make_run_keys(key, seed_indices)
    environment, environment_axis = problem.make_environment(keys)
    constants = _BatchConstants(keys, agent, environment)
    batch = _make_batch(constants, environment_axis, metrics)
    state = batch.init_state() if resumed_state is None else batch.import_state(resumed_state)
    return constants, state, make_factor_keys(keys)


def _run_segment(
    constants: _BatchConstants,
    state: LoopState,
    factors: Array,
    episode_range: Array,
    *,
    metrics: Metrics,
    environment_axis: int | None,
    mask_padding: bool,
) -> tuple[LoopState, Curves]:
    """Run one segment of a batch, and return its state and its curves [capacity, runs].

    Args:
        constants: The batch's keys, agent and environment.
        state: The state before the segment.
        factors: [capacity, runs].
        episode_range: The index of the first episode, and the number of episodes to run.
        metrics: The functions to evaluate after each episode.
        environment_axis: As for `RunBatch`.
        mask_padding: On an accelerator the loop always runs `capacity` episodes. If this is true, those past
            the range leave the state unchanged.
    """
    step = _make_batch(constants, environment_axis, metrics).make_step()
    first_episode, episode_count = episode_range

    def step_padded_episode(state: LoopState, offset: Array) -> tuple[LoopState, Curves]:
        new_state, outputs = step(state, (first_episode + offset, factors[offset]))
        if mask_padding:
            new_state = jax.tree.map(functools.partial(jnp.where, offset < episode_count), new_state, state)
        return new_state, outputs

    def step_into_buffers(offset: Array, carry: tuple[LoopState, Curves]) -> tuple[LoopState, Curves]:
        state, buffers = carry
        state, outputs = step(state, (first_episode + offset, get_row(factors, offset)))
        return state, jax.tree.map(functools.partial(update_row, index=offset), buffers, outputs)

    if not lowering.get_config().is_cpu:
        return lax.scan(step_padded_episode, state, jnp.arange(len(factors), dtype=jnp.int32))
    zeros = allocate_buffer(factors.shape)
    metric_buffers = {
        name: allocate_buffer((*factors.shape, *value.shape[:-1]))  # the state's batch axis is last
        for name, value in state.metric_state.values.items()
    }
    return lax.fori_loop(0, episode_count, step_into_buffers, (state, Curves(zeros, zeros, metric_buffers)))


def _export_state(
    constants: _BatchConstants,
    state: LoopState,
    episode_count: Array,
    *,
    metrics: Metrics,
    environment_axis: int | None,
) -> FinalState:
    return _make_batch(constants, environment_axis, metrics).export_state(state, episode_count)
