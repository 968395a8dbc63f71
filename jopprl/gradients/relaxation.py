"""`relaxed_regret`: a differentiable relaxation of a run, which supports backpropagation."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PyTree

from jopprl.agents.base import Agent
from jopprl.agents.policies import Policy
from jopprl.compiler import lowering
from jopprl.compiler.dependencies import find_used_leaves
from jopprl.compiler.jit import call_jitted, to_arrays
from jopprl.gradients import advice, finite_difference, hyperparameters, jvp_hooks
from jopprl.gradients.relaxed_environment import RelaxedEnvironment, SamplesUnavailableError
from jopprl.mdp.model import MDP, get_stored_probabilities
from jopprl.simulation import diagnostics, memory_estimate, preparation
from jopprl.simulation.batch import RunBatch, broadcast_agent
from jopprl.simulation.episode_step import init_loop_state, step_episode
from jopprl.simulation.factors import draw_factors
from jopprl.simulation.metrics import init_metric_state
from jopprl.simulation.preparation import SimulationConfig
from jopprl.simulation.problems import MDPSource, map_problem_keys
from jopprl.simulation.streams import make_run_keys
from jopprl.utils import memory, validation
from jopprl.utils.pytrees import Record, replace_fields
from jopprl.variation import Process

# The number of arrays [S, A, S] that one seed needs, from XLA's memory analysis.
_FORWARD_ARRAY_COUNT = 8
_ARRAYS_PER_CHECKPOINT = 2
_ARRAYS_PER_STEP = 6
_TRANSITION_GRADIENT_MESSAGE = (
    "relaxed_regret learns from expected counts, so its derivative in the transitions can differ from the real "
    "agent's in size and in sign. For the relaxed run's own derivative, pass allow_transition_gradient=True. "
    f"{advice.USE_EXPECTED_REGRET}"
)


@lowering.use_default_promotion()
def relaxed_regret(
    key: Array | int,
    agent: Agent,
    mdp: MDPSource,
    variation: Process,
    *,
    episodes: int = 1000,
    seeds: int = 8,
    temperature: float = 0.01,
    allow_transition_gradient: bool = False,
) -> Array:
    """Return the mean total regret of a smooth run, with exact derivatives in the agent, the MDP and the factor.

    The agent follows a softmax policy and learns from each episode's expected counts. Those have no sampling noise,
    so the result approximates the real agent's only where that explores enough: tune with `tune` or
    `expected_regret`. Backpropagation stores about 2 sqrt(episodes) copies of the agent's state.

    Args:
        key, agent, mdp, variation, episodes, seeds: As for `simulate`. Seeds differ only in their factors and
            in the agent's own random numbers.
        temperature: The softmax temperature, as a fraction of the approximate range of the rewards. A smaller value
            is closer to the real policy, and gives less stable gradients.
        allow_transition_gradient: Whether to allow a derivative in the transitions, which otherwise raises
            ValueError. It is the relaxed run's own, and can differ from the real agent's in size and in sign.

    >>> def regret(high):
    ...     demand = jp.variation.SquareWave(high=high)
    ...     return jp.relaxed_regret(0, jp.UCRL2(0.1), jp.envs.river_swim(), demand, episodes=20, seeds=1)
    >>> value, derivative = jax.value_and_grad(regret)(1.0)
    >>> bool(jnp.isclose(derivative, value))  # a non-opportunistic agent's regret is proportional to the factor
    True
    """
    key, agent, config = preparation.prepare_simulation(
        key, agent, mdp, variation, episodes, seeds, derivatives=True
    )
    _check_memory(config, is_differentiated=False)
    mdp = mdp if isinstance(mdp, MDP) else jax.tree_util.Partial(mdp)
    temperature = finite_difference.check_positive_scalar("temperature", temperature)
    array_agent, mdp, variation, temperature = jvp_hooks.attach_hook(
        to_arrays((agent, mdp, config.variation, temperature)),
        lambda has_tangent: _check_memory(config, is_differentiated=True),
    )
    if not validation.check_boolean("allow_transition_gradient", allow_transition_gradient):
        mdp = _forbid_transition_gradient(mdp)

    # These arrays are tracers if an MDP function closes over one. As arguments, they show `call_jitted` that it is
    # inside a transformation.
    example_arrays = (config.problem.rows.weights, config.problem.task)
    try:
        factors, regret = call_jitted(
            _run_relaxed_simulation,
            key,
            array_agent,
            mdp,
            variation,
            temperature,
            example_arrays,
            episodes=config.episodes,
            seeds=config.seeds,
            fingerprint=config.fingerprint,
        )
    except SamplesUnavailableError:
        reason = "it reads the steps of an episode, and a relaxed run has only counts"
        raise _make_relaxation_error(agent.label, reason) from None
    diagnostics.check_results(factors, regret)
    return regret


def _forbid_transition_gradient(mdp: MDPSource) -> MDPSource:
    """Return the MDP or MDP function, modified to raise ValueError if its transitions are differentiated."""
    if not isinstance(mdp, MDP):
        return jax.tree_util.Partial(_draw_guarded_mdp, mdp)
    probabilities = jvp_hooks.forbid_derivative(
        get_stored_probabilities(mdp), _TRANSITION_GRADIENT_MESSAGE, ValueError
    )
    return replace_fields(mdp, _probabilities=probabilities)


def _draw_guarded_mdp(draw_mdp: Callable[[Array], MDP], key: Array) -> MDPSource:
    return _forbid_transition_gradient(draw_mdp(key))


def _check_memory(config: SimulationConfig, is_differentiated: bool) -> None:
    """Raise ValueError if the run does not fit in the device's memory.

    The transitions are dense and all seeds are in one batch. A gradient also stores the checkpoints and the
    intermediate values of one episode.
    """
    rows = config.problem.rows
    array_count = _FORWARD_ARRAY_COUNT
    if is_differentiated:
        array_count += _ARRAYS_PER_CHECKPOINT * math.isqrt(config.episodes)
        array_count += _ARRAYS_PER_STEP * config.problem.task.horizon // rows.steps
    array_bytes = rows.states * rows.weights.shape[1] * memory_estimate.get_float_bytes()
    subject = "The gradient of this relaxed run" if is_differentiated else "This relaxed run"
    remedy = "Lower the states or seeds, or use jp.expected_regret"
    memory.require_bytes(subject, config.seeds * array_count * array_bytes, remedy, on_device=True)


def _make_relaxation_error(name: str, reason: str) -> ValueError:
    return ValueError(f"relaxed_regret cannot relax {name}: {reason}. {advice.USE_EXPECTED_REGRET}")


def _run_relaxed_simulation(
    key: Array,
    agent: Agent,
    mdp: MDPSource,
    variation: Process,
    temperature: Array,
    _example_arrays: PyTree,
    *,
    episodes: int,
    seeds: int,
) -> tuple[Array, Array]:
    """Return the factors [seeds, episodes] and the mean total regret."""
    keys = make_run_keys(key, jnp.arange(seeds))
    if isinstance(mdp, MDP):
        example_mdp = mdp
        environment = RelaxedEnvironment.from_mdp(mdp, temperature)
        environment_axis = None
    else:
        example_mdp = to_arrays(mdp(key))
        environment = map_problem_keys(
            lambda key: RelaxedEnvironment.from_mdp(to_arrays(mdp(key)), temperature), keys
        )
        environment_axis = 0

    trace_episode = functools.partial(_trace_episode, jax.eval_shape(lambda: example_mdp))
    has_random_start = not example_mdp.fixed_start
    if has_random_start and any(find_used_leaves(functools.partial(trace_episode, agent), jnp.int32(0))):
        reason = "it reads the start state, and a relaxed run averages over a random one"
        raise _make_relaxation_error(agent.label, reason)
    agent = _forbid_nonsmooth_derivatives(agent, trace_episode)
    variation = _forbid_nonsmooth_derivatives(
        variation, lambda process: process.sample(jax.random.key(0), episodes)
    )

    factors = draw_factors(keys, variation, episodes=episodes)
    # The gradient of unrolled loops is slow to compile.
    with lowering.use_config(lowering.get_config()._replace(is_unrolled=False)):
        batch = RunBatch(keys, broadcast_agent(seeds, agent), environment, environment_axis)
        _, curves = batch.run_episodes(factors, scan=_scan_with_checkpoints)
    return factors, jnp.sum(factors * curves.gap) / seeds


def _trace_episode(mdp_shapes: MDP, agent: Agent, start: Array | int = 0) -> tuple[Policy, PyTree]:
    """Return the agent's policy and state from one episode on placeholder arrays, for dependency analysis."""
    environment = RelaxedEnvironment.from_mdp(jax.tree.map(jnp.ones_like, mdp_shapes), jnp.ones(()))
    environment = replace_fields(environment, start=jnp.asarray(start, jnp.int32))
    key = jax.random.key(0)
    state = init_loop_state(agent, environment, key, init_metric_state({}, environment.rows.pair_count))
    state, output = step_episode(state, agent, environment, key, jnp.int32(0), jnp.zeros(()))
    return output.policy, state.memory


def _forbid_nonsmooth_derivatives[T: Record](record: T, compute_outputs: Callable[[T], PyTree]) -> T:
    """Return `record`, modified to raise ValueError if a field that is not smooth is differentiated.

    A field is not smooth if it is declared with `smooth=False`, or has no derivative path to `compute_outputs`.
    """
    is_declared_smooth = [leaf.is_smooth for leaf in hyperparameters.list_leaves(record)]
    names = hyperparameters.list_leaf_names(record)
    shapes = jax.eval_shape(lambda: record)

    def check_smoothness(has_tangent: list[bool]) -> None:
        for index, is_differentiated in enumerate(
            hyperparameters.select_differentiated_leaves(shapes, has_tangent)
        ):
            if not is_differentiated:
                continue
            if not (is_declared_smooth[index] and jvp_hooks.has_derivative_path(compute_outputs, shapes, index)):
                reason = "it acts through a comparison or not at all, so its gradient would be 0"
                raise _make_relaxation_error(names[index], reason)

    return jvp_hooks.attach_hook(record, check_smoothness)


def _scan_with_checkpoints[Carry](
    step: Callable[[Carry, PyTree], tuple[Carry, PyTree]], carry: Carry, inputs: PyTree
) -> tuple[Carry, PyTree]:
    """Run `lax.scan` over n inputs in sqrt(n) segments of sqrt(n) steps, which the backward pass recomputes."""
    length = len(jax.tree.leaves(inputs)[0])
    segment_length = math.isqrt(length - 1) + 1
    padded_length = math.ceil(length / segment_length) * segment_length
    indices = jnp.arange(padded_length).reshape(-1, segment_length)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def run_step(carry: Carry, index: Array) -> tuple[Carry, PyTree]:
        step_inputs = jax.tree.map(lambda leaf: leaf[jnp.minimum(index, length - 1)], inputs)
        new_carry, output = step(carry, step_inputs)
        # The steps that pad the last segment leave the carry unchanged.
        return jax.tree.map(functools.partial(jnp.where, index < length), new_carry, carry), output

    run_segment = jax.checkpoint(functools.partial(lax.scan, run_step), prevent_cse=False)
    carry, outputs = lax.scan(run_segment, carry, indices)
    return carry, jax.tree.map(lambda leaf: leaf.reshape(padded_length, *leaf.shape[2:])[:length], outputs)
