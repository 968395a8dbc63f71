"""Estimates of the device memory that runs need, in bytes."""

import contextlib
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, subjaxprs
from jax.tree_util import PyTreeDef
from jaxtyping import PyTree

from jopprl.agents.base import Agent
from jopprl.compiler import lowering
from jopprl.compiler.jit import get_jitted, to_arrays
from jopprl.kernels import prng
from jopprl.kernels.indexing import TableSizeError
from jopprl.mdp.transition_matrix import TransitionMatrix
from jopprl.operators import posterior_sampling
from jopprl.priors import Dirichlet
from jopprl.simulation.agent_step import get_prior_mass
from jopprl.simulation.batch import Curves, RunBatch, broadcast_agent
from jopprl.simulation.metrics import MetricShapes
from jopprl.simulation.problems import Problem
from jopprl.simulation.streams import make_run_keys
from jopprl.simulation.tracing import make_placeholders, trace_episode
from jopprl.utils import devices, memory, validation
from jopprl.utils.pytrees import replace_fields
from jopprl.utils.serialization import has_user_code

_MAX_UNDERESTIMATE_FACTOR = 16  # bounds actual bytes / `estimate_working_bytes`. The built-in agents reach 5
_COMPILER_ESTIMATE_MARGIN = 1.15  # the program that runs differs slightly from the one that is analyzed
_METRIC_COPY_COUNT = 3  # an array metric's values, and two copies while they are concatenated or thinned
_CURVE_ARRAY_COUNT = 12  # the curves of a run, their copies, and the keys of its factors


class AgentSizes(NamedTuple):
    """The bytes of one run's memory, and of the largest array that its agent computes."""

    memory_bytes: int
    largest_array_bytes: int


def get_float_bytes() -> int:
    """Return the size of JAX's default float."""
    return _get_float_dtype().itemsize


def get_agent_truncation(agent: Agent, rows: TransitionMatrix) -> posterior_sampling.Truncation | None:
    """Return the stick-breaking truncation for the agent's prior mass, or None if it is not known."""
    mass = get_prior_mass(agent)
    return None if mass is None else posterior_sampling.get_truncation(rows, mass)


def use_truncation(agent: Agent, rows: TransitionMatrix) -> contextlib.AbstractContextManager:
    """Return a context in which traced programs serve only agents with this agent's truncation."""
    return posterior_sampling.assume_truncation(get_agent_truncation(agent, rows))


def count_row_terms(agent: Agent, rows: TransitionMatrix) -> int:
    """Return the number of terms in one backup of one state-action pair, in the agent's model."""
    successor_count = len(rows.weights)
    if not agent.dense_model:
        return successor_count
    truncation = _resolve_truncation(agent, rows)
    has_uniform_prior = not (has_user_code(agent) or _has_transition_prior(agent))
    if truncation and has_uniform_prior and not posterior_sampling.is_planned_densely(rows, truncation.level):
        return successor_count + truncation.level
    return successor_count + rows.states


def estimate_table_bytes(agent: Agent, problem: Problem) -> int:
    """Estimate the planner's tables for one run. The agent is not traced, so it need not be fitted."""
    rows, task = problem.rows, problem.task
    q_size = 2 * task.horizon * rows.pair_count
    model_size = 4 * rows.weights.shape[1] * count_row_terms(agent, rows)
    statistics_size = 0 if task.reward_model is None else 8 * math.prod(task.shape)
    return get_float_bytes() * (q_size + model_size + statistics_size)


def estimate_working_bytes(agent: Agent, problem: Problem) -> int:
    """Estimate what one run needs while it plans an episode."""
    user_memory_bytes = 2 * measure_agent(agent, problem).memory_bytes if has_user_code(agent) else 0
    return max(estimate_table_bytes(agent, problem), user_memory_bytes)


def estimate_curve_bytes(episode_count: int) -> int:
    """Estimate what one run's curves need."""
    return _CURVE_ARRAY_COUNT * get_float_bytes() * episode_count


def estimate_array_metric_bytes(metric_shapes: MetricShapes, episode_count: int) -> int:
    """Estimate what one run's array metrics need."""
    return _METRIC_COPY_COUNT * get_float_bytes() * episode_count * count_array_metric_values(metric_shapes)


def count_array_metric_values(metric_shapes: MetricShapes) -> int:
    """Return the number of values that the non-scalar metrics return in one episode of one run."""
    return sum(math.prod(shape) for shape in metric_shapes.values() if shape)


def estimate_batch_bytes(agent: Agent, problem: Problem, batch_size: int, batch_count: int = 1) -> float:
    """Estimate what `batch_count` concurrent batches need. Near the device's limit, it asks the compiler."""
    rows = problem.rows
    run_count = batch_count * batch_size
    rough_bytes = run_count * estimate_working_bytes(agent, problem)
    # A drawn MDP may be dense while it is built, and fusion may remove a user's large temporary array.
    # So these two only decide whether to ask the compiler.
    dense_mdp_bytes = get_float_bytes() * rows.weights.shape[1] * rows.states if problem.draw else 0
    temporary_bytes = measure_agent(agent, problem).largest_array_bytes if has_user_code(agent) else 0
    upper_bound = _MAX_UNDERESTIMATE_FACTOR * (rough_bytes + run_count * (dense_mdp_bytes + temporary_bytes))
    limit = memory.get_device_bytes()
    if upper_bound < limit or rough_bytes > _MAX_UNDERESTIMATE_FACTOR**2 * limit:
        return rough_bytes

    if not problem.draw:
        action_gaps = jax.ShapeDtypeStruct((problem.task.horizon, rows.pair_count), _get_float_dtype())
        problem = replace_fields(problem, action_gaps=action_gaps)
    treedef, array_types = _flatten_array_types((agent, problem))
    truncation = _resolve_truncation(agent, rows)
    try:
        compiled_bytes = _get_compiled_bytes(
            treedef, array_types, batch_size, truncation, lowering.get_config(), devices.get_devices()[0]
        )
    except (jax.errors.JaxRuntimeError, TableSizeError):
        if rough_bytes <= limit:
            raise
        return rough_bytes  # a GPU's compiler rejects a program that is far too large
    return _COMPILER_ESTIMATE_MARGIN * batch_count * compiled_bytes


def measure_agent(agent: Agent, problem: Problem) -> AgentSizes:
    """Trace one episode of one run, and return the sizes of its arrays."""
    return _trace_sizes(*_flatten_array_types((agent, problem.rows, problem.task)))


def _has_transition_prior(agent: Agent) -> bool:
    nodes = jax.tree.leaves(agent, is_leaf=lambda node: isinstance(node, Dirichlet))
    return any(isinstance(node, Dirichlet) for node in nodes)


def _get_float_dtype() -> np.dtype:
    return np.dtype(jax.dtypes.canonicalize_dtype(float))


def _resolve_truncation(agent: Agent, rows: TransitionMatrix) -> posterior_sampling.Truncation | None:
    if validation.is_traced(agent):
        return posterior_sampling.get_assumed_truncation()
    return get_agent_truncation(agent, rows)


@functools.lru_cache(maxsize=64)
def _trace_sizes(treedef: PyTreeDef, array_types: tuple) -> AgentSizes:
    agent, rows, task = treedef.unflatten(array_types)
    placeholders = to_arrays(make_placeholders(task))
    with lowering.use_config(lowering.REFERENCE):
        jaxpr, traced = jax.make_jaxpr(trace_episode, return_shape=True)(agent, rows, task, *placeholders)
    memory_bytes = sum(map(_count_bytes, jax.tree.leaves(traced.state.memory)))
    return AgentSizes(memory_bytes, _find_largest_array_bytes(jaxpr))


def _find_largest_array_bytes(jaxpr: Jaxpr) -> int:
    sizes = [_count_bytes(variable.aval) for equation in jaxpr.eqns for variable in equation.outvars]
    return max([0, *sizes, *map(_find_largest_array_bytes, subjaxprs(jaxpr))])


def _count_bytes(array_type: Any) -> int:
    return array_type.size * array_type.dtype.itemsize if hasattr(array_type, "dtype") else 0


def _flatten_array_types(tree: PyTree) -> tuple[PyTreeDef, tuple[jax.ShapeDtypeStruct, ...]]:
    """Return the structure of `tree` and the types of its leaves, which make a cache key."""

    def get_array_type(leaf: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(np.shape(leaf), jax.dtypes.canonicalize_dtype(jnp.result_type(leaf)))

    leaves, treedef = jax.tree.flatten(tree)
    return treedef, tuple(map(get_array_type, leaves))


@functools.lru_cache(maxsize=64)
def _get_compiled_bytes(
    treedef: PyTreeDef,
    array_types: tuple,
    batch_size: int,
    truncation: posterior_sampling.Truncation | None,
    config: lowering.LoweringConfig,
    device: devices.Device,
) -> int:
    """Compile two episodes of one batch, and return XLA's memory analysis. `device` is only a cache key."""
    agent, problem = treedef.unflatten(array_types)
    factors = jax.ShapeDtypeStruct((batch_size, 2), _get_float_dtype())
    with jax.core.eval_context(), posterior_sampling.assume_truncation(truncation):
        analysis = get_jitted(_run_batch, config).lower(agent, problem, factors).compile().memory_analysis()
    return analysis.temp_size_in_bytes + analysis.argument_size_in_bytes + analysis.output_size_in_bytes


def _run_batch(agent: Agent, problem: Problem, factors: Array) -> Curves:
    keys = make_run_keys(prng.to_key(0), jnp.arange(len(factors)))
    batch = RunBatch(keys, broadcast_agent(len(factors), agent), *problem.make_environment(keys))
    return batch.run_episodes(factors)[1]
