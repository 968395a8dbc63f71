"""The types of policy that an agent can return for an episode."""

import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, PyTree

from jopprl.compiler.recursions import Recursion, RecursionStep, find_recursion, record_recursion
from jopprl.kernels.masking import is_derived_from_masked, mask_unavailable
from jopprl.planning import ActionDistribution
from jopprl.utils.pytrees import Record, replace_fields

_MIN_TEMPERATURE = 1e-18  # the square of its inverse, which a derivative has, is still finite
_MAX_TEMPERATURE = 1e24  # an unavailable action still has probability 0


class Greedy(Record):
    """Take the action of maximum value. Ties are broken uniformly and independently for each step and state.

    Attributes:
        values: [H, S, A].
    """

    values: Float[Array, "H S A"]


class Stochastic(Record):
    """Sample each action. The gap is that of the whole distribution, and so is still exact.

    Attributes:
        probabilities: [H, S, A], summing to 1 over the actions.
    """

    probabilities: Float[Array, "H S A"]


class Softmax(Record):
    """`Stochastic(softmax(values / temperature))`, at less cost. At a temperature of 0 it is greedy.

    Attributes:
        values: [H, S, A].
        temperature: A scalar, at least 0, in the units of the values.
    """

    values: Float[Array, "H S A"]
    temperature: Float[Array, ""]


type Policy = Greedy | Stochastic | Softmax


def restrict_to_available(
    policy: Policy, available: Array | None, detect_masked_dependence: bool = False
) -> Policy:
    """Return `policy` restricted to the `available` actions [S, A]. If those all have probability 0, it is uniform.

    If `detect_masked_dependence` is true, values that were computed from those of unavailable actions become NaN.
    """
    if available is None:
        return policy
    if not isinstance(policy, Stochastic):
        values = _mask_values(policy.values, available, detect_masked_dependence, action_axis=-1)
        if recursion := find_recursion(policy.values):
            record_recursion(values, _MaskedRecursion(recursion, available.T, detect_masked_dependence))
        return replace_fields(policy, values=values)
    weights = jnp.where(available, policy.probabilities, 0)
    weights = jnp.where((weights == 0).all(axis=-1, keepdims=True), available, weights)
    # The sum is preserved, so that one other than 1 is still rejected.
    original_sum = policy.probabilities.sum(axis=-1, keepdims=True)
    restricted_sum = abs(weights).sum(axis=-1, keepdims=True)
    return Stochastic(weights * (original_sum / restricted_sum))


def _mask_values(values: Array, available: Array, detect_masked_dependence: bool, action_axis: int) -> Array:
    masked_values = mask_unavailable(values, available)
    if not detect_masked_dependence:
        return masked_values
    max_values = jnp.where(available, values, -jnp.inf).max(axis=action_axis, keepdims=True)
    return jnp.where(is_derived_from_masked(max_values), jnp.nan, masked_values)


class _MaskedRecursion(Recursion):
    """The recursion of values that `restrict_to_available` has masked. `available` is [A, S]."""

    recursion: Recursion
    available: Array
    detect_masked_dependence: bool

    @property
    def is_batch_last(self) -> bool:
        return self.recursion.is_batch_last

    def make_step(self) -> tuple[PyTree, RecursionStep]:
        terminal_carry, back_up_step = self.recursion.make_step()

        def back_up_and_mask(carry: PyTree, step: Array) -> tuple[PyTree, Array]:
            carry, q_values = back_up_step(carry, step)
            return carry, _mask_values(q_values, self.available, self.detect_masked_dependence, action_axis=0)

        return terminal_carry, back_up_and_mask


def to_action_distribution(policy: Stochastic | Softmax) -> ActionDistribution:
    """Return `policy` in the planner's layout, [H, A, S]. A negative temperature becomes NaN."""
    if isinstance(policy, Stochastic):
        return ActionDistribution(policy.probabilities.swapaxes(1, 2))
    is_valid = policy.temperature >= 0
    temperature = jnp.clip(policy.temperature, _MIN_TEMPERATURE, _MAX_TEMPERATURE)
    inverse_temperature = jnp.where(is_valid, 1 / temperature, jnp.nan)
    return ActionDistribution(policy.values.swapaxes(1, 2), inverse_temperature)
