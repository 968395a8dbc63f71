"""`expected_regret`: the real agent's regret, with a derivative that `jax.grad` can use."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jopprl.agents.base import Agent
from jopprl.compiler import lowering
from jopprl.compiler.jit import to_arrays
from jopprl.gradients import (
    advice,
    factor_likelihood,
    finite_difference,
    hyperparameters,
    jvp_hooks,
    opportunistic_fields,
    score_function,
    zero_probabilities,
)
from jopprl.gradients.parameterization import Coordinates, compute_threshold_scale, ravel_as_float
from jopprl.gradients.score_function import ModelArrays
from jopprl.mdp.model import MDP, get_stored_probabilities
from jopprl.simulation import simulate
from jopprl.simulation.preparation import SimulationConfig
from jopprl.simulation.problems import MDPSource
from jopprl.utils.pytrees import replace_fields
from jopprl.variation import Process

_SECOND_DERIVATIVE_MESSAGE = (
    f"expected_regret has no second derivative, since its first is an estimate. Instead, {advice.FINITE_DIFFERENCE}"
    ": (f(x + h) - 2 f(x) + f(x - h)) / h**2"
)
_ZERO_TRANSITION_MESSAGE = (
    "expected_regret has no derivative in a transition probability that is 0 or too small to be sampled, as at "
    "slip=0 or slip=1. Differentiate where it is larger, such as 0.05, or keep it constant, as a softmax over "
    "the positive entries of each row does."
)


@lowering.use_default_promotion()
def expected_regret(
    key: Array | int,
    agent: Agent,
    mdp: MDPSource,
    variation: Process,
    *,
    episodes: int = 1000,
    seeds: int = 128,
    smoothing: float = finite_difference.DEFAULT_SMOOTHING,
) -> Array:
    """Return the mean total regret of `simulate`, differentiable in the agent, the transitions and `p_low`.

    The derivative is an estimate. For the agent, each seed runs twice more, with the hyperparameters perturbed in
    opposite random directions and with common random numbers, and the gradient is fitted to the differences. So it
    is the gradient of the expected regret under Gaussian smoothing.

    The derivative in the transitions, `p_low`, `p_rise` or `p_fall` is a likelihood-ratio estimate, which is
    unbiased but can need thousands of seeds. A derivative that changes a probability of 0 raises ValueError; under
    `jit` or `vmap` it is NaN or about 1e25. Any other derivative raises TypeError.

    Args:
        key, agent, mdp, variation, episodes, seeds: As for `simulate`.
        smoothing: The standard deviation of a perturbation: 0.2 is about 20% of a scale. A smaller value gives less
            bias and more variance. It affects only the derivative.

    >>> mdp, demand = jp.envs.river_swim(), jp.variation.Binary()
    >>> def regret(scale):
    ...     return jp.expected_regret(0, jp.UCRL2(scale=scale), mdp, demand, episodes=100, seeds=32)
    >>> bool(jax.grad(regret)(0.3) > 0)  # it explores too much
    True
    """
    key, agent, config = finite_difference.prepare_perturbed_runs(key, agent, mdp, variation, episodes, seeds)
    smoothing = finite_difference.check_positive_scalar("smoothing", smoothing)
    threshold_scale = lax.stop_gradient(compute_threshold_scale(agent, variation))

    # Move the differentiable arrays out of `config`, and reject a derivative in all that remains.
    config, factor_probabilities, guard = factor_likelihood.separate_probabilities(key, config)
    config, model = _separate_model(config)
    constants = (config, to_arrays(smoothing), to_arrays(threshold_scale))
    config, smoothing, threshold_scale = jvp_hooks.forbid_derivative(constants, advice.UNSUPPORTED_PARAMETER)

    if isinstance(mdp, MDP):
        # `model` omits the entries beyond the MDP's branching, so the check reads all of the MDP's probabilities.
        step_count = config.seeds * config.episodes * mdp.horizon
        guard += zero_probabilities.guard_derivative(
            get_stored_probabilities(mdp), step_count, _ZERO_TRANSITION_MESSAGE
        )
    agent = to_arrays(opportunistic_fields.convert_curve_closures(agent))
    return _compute_mean_regret(key, agent, model, factor_probabilities, config, smoothing, threshold_scale) + guard


def _separate_model(config: SimulationConfig) -> tuple[SimulationConfig, ModelArrays | None]:
    """Return `config` without its model arrays, and those arrays. They are None if each run draws its own MDP."""
    if config.problem.draw:
        return config, None
    model = ModelArrays(config.problem.rows.weights, config.problem.action_gaps)
    return _replace_model(config, None, None), model


def _restore_model(config: SimulationConfig, model: ModelArrays | None) -> SimulationConfig:
    """The inverse of `_separate_model`."""
    return config if model is None else _replace_model(config, model.weights, model.action_gaps)


def _replace_model(config: SimulationConfig, weights: Array | None, action_gaps: Array | None) -> SimulationConfig:
    rows = replace_fields(config.problem.rows, weights=weights)
    problem = replace_fields(config.problem, rows=rows, action_gaps=action_gaps)
    return replace_fields(config, problem=problem)


@jax.custom_jvp
def _compute_mean_regret(
    key: Array,
    agent: Agent,
    model: ModelArrays | None,
    factor_probabilities: Array | None,
    config: SimulationConfig,
    smoothing: Array | float,
    threshold_scale: Array | float,
) -> Array:
    """Return the value of `expected_regret`.

    Only the JVP rule reads `smoothing`, `threshold_scale` and `factor_probabilities` [seeds, episodes], which are
    those of the sampled factors.
    """
    return simulate.run_simulation(key, agent, _restore_model(config, model)).total_regret.mean()


@lowering.use_default_promotion()
def _differentiate_mean_regret(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """The JVP rule: likelihood ratios for the model and the factors, and finite differences for the agent."""
    constants = jvp_hooks.forbid_derivative(primals, _SECOND_DERIVATIVE_MESSAGE)
    key, agent, model, factor_probabilities, config, smoothing, threshold_scale = constants
    _, agent_tangent, model_tangent, factor_tangent, *_ = tangents
    config = _restore_model(config, model)
    regret_tangent = jnp.zeros(())

    model_mask = jvp_hooks.get_tangent_mask(model_tangent)
    factor_mask = jvp_hooks.get_tangent_mask(factor_tangent)
    if any(model_mask) or any(factor_mask):
        run = simulate.run_simulation(key, agent, config)
        if any(model_mask):
            model_gradient = score_function.estimate_gradient(key, agent, config, run)
            terms = zip(model_gradient, model_tangent, model_mask, strict=True)
            regret_tangent += sum(
                jnp.sum(gradient * tangent) for gradient, tangent, has_tangent in terms if has_tangent
            )
        if any(factor_mask):
            factor_gradient = factor_likelihood.estimate_gradient(run, factor_probabilities)
            regret_tangent += jnp.sum(factor_gradient * factor_tangent)

    # Perturb only the differentiated leaves. Any other would add variance and smoothing bias.
    leaf_mask = hyperparameters.select_differentiated_leaves(agent, jvp_hooks.get_tangent_mask(agent_tangent))
    if not any(leaf_mask):
        return _compute_mean_regret(*primals), regret_tangent
    coordinates = Coordinates.from_agent(agent, hyperparameters.expand_leaf_mask(agent, leaf_mask), threshold_scale)
    origin = np.zeros(coordinates.unit.shape, coordinates.unit.dtype)
    case = finite_difference.Case.from_coordinates(config, coordinates)
    estimate = finite_difference.estimate_gradient(key, case, coordinates, origin, smoothing)
    regret, agent_gradient = _average_estimate(estimate, coordinates)
    leaf_tangents = [
        tangent if is_differentiated else jnp.zeros(tangent.shape)
        for tangent, is_differentiated in zip(jax.tree.leaves(agent_tangent), leaf_mask, strict=True)
    ]
    entry_tangents, _ = ravel_as_float(leaf_tangents)
    return regret, regret_tangent + jnp.sum(agent_gradient * entry_tangents)


@jax.jit
def _average_estimate(
    estimate: finite_difference.GradientEstimate, coordinates: Coordinates
) -> tuple[Array, Array]:
    """Return the mean regret, and its gradient [entries] in the hyperparameter values."""
    return estimate.regret.mean(), coordinates.to_value_gradient(estimate.gradient.mean(axis=0))


_compute_mean_regret.defjvp(_differentiate_mean_regret, symbolic_zeros=True)
