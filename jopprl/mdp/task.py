"""The part of an MDP other than its dynamics: rewards, horizon, discount, action mask and reward noise.

Array fields hold float64 NumPy arrays, or JAX arrays if the MDP is traced.
"""

import math
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from jopprl.kernels.masking import fill_masked, get_max_float
from jopprl.utils import memory, validation
from jopprl.utils.pytrees import Range, Record, replace_fields

BERNOULLI = "bernoulli"
MASK_ADVICE = "If the action is unavailable in that state, mark it False in available=, an array [S, A]"


class RewardModel(Record):
    """The distribution of rewards that the agent must learn.

    Attributes:
        means: The true mean rewards, [S, A] or [H, S, A], minus `offset`.
        low: The lower bound on the means, minus `offset`.
        high: The upper bound on the means, minus `offset`.
        offset: The number within the bounds that is nearest to 0. It reveals nothing about the means.
        noise: The standard deviation of Gaussian noise. None means that a reward is either `low` or `high`.
    """

    means: Any
    low: Any
    high: Any
    offset: Any
    noise: Any

    @property
    def variances(self) -> Any:
        """The variance of a sampled reward."""
        if self.noise is None:
            return (self.means - self.low) * (self.high - self.means)
        return self.noise**2


class Task(Record):
    """The objective of an MDP.

    Attributes:
        centred_rewards: The mean rewards, [S, A] or [H, S, A], minus `offset`. An unavailable pair has the minimum
            reward of its state, so that it changes no bound.
        offset: The median over states of the maximum reward. Subtracting it in float64 changes no policy and no
            gap, and preserves small reward differences in float32.
        discount: In (0, 1].
        horizon: The number of steps in an episode.
        available: The action mask [S, A], or None if every action is available.
        reward_model: None if the agent knows the rewards.
    """

    centred_rewards: Any
    offset: Any
    discount: Any
    horizon: int
    available: Any = None
    reward_model: RewardModel | None = None

    @classmethod
    def from_rewards(
        cls, rewards: Any, horizon: int, discount: Any, available: Any = None, by_step: bool = False
    ) -> Self:
        """Validate the arguments and create a task. `rewards` is [H, S, A] if `by_step`, and otherwise [S, A]."""
        rewards = validation.to_float_array("rewards", rewards, finite=False)
        horizon = validation.check_integer("horizon", horizon)
        _check_reward_shape(rewards.shape, horizon, by_step)
        if np.ndim(discount) != 0:
            raise ValueError(f"discount must be one number, got shape {np.shape(discount)}")
        available = _to_action_mask(available, rewards.shape[-2:])

        xp = validation.get_array_module(rewards, available)
        is_finite = xp.isfinite(fill_masked(rewards, available, 0))
        validation.check_entries("rewards", rewards, is_finite, "must be finite", MASK_ADVICE)
        if available is not None:
            min_rewards = fill_masked(rewards, available, np.inf).min(axis=-1, keepdims=True)
            rewards = fill_masked(rewards, available, min_rewards)
            rewards = _set_nan_if_invalid(rewards, is_valid=available.any(axis=1))

        # The lower median is itself a reward, so rewards that equal it become exactly 0.
        max_rewards = xp.sort(rewards.max(axis=-1).ravel())
        offset = max_rewards[(len(max_rewards) - 1) // 2]
        limit = get_max_float() ** 0.5 / horizon
        is_within_limit = abs(rewards - offset) < limit
        validation.check_entries("rewards", rewards, is_within_limit, f"must lie within {limit:.0e} of 0")
        discount = Range(0, 1, open_low=True).check_value("discount", discount)
        return cls(
            centred_rewards=validation.make_read_only(rewards - offset),
            offset=offset,
            discount=discount,
            horizon=horizon,
            available=validation.make_read_only(available),
        )

    @classmethod
    def from_reward_bounds(
        cls, states: Any, actions: Any, low: Any, high: Any, horizon: int, discount: Any, available: Any
    ) -> Self:
        """Create a task with unknown rewards between `low` and `high`. Its means are placeholders."""
        shape = (validation.check_integer("states", states), validation.check_integer("actions", actions))
        memory.require_bytes("The rewards", 64 * math.prod(shape), "Reduce states or actions")
        low = _to_scalar("low", low)
        high = _to_scalar("high", high)
        task = cls.from_rewards(np.full(shape, low), horizon, discount, available)
        return task.with_unknown_rewards(0.0, low, high)

    @property
    def rewards(self) -> Any:
        """The mean rewards in the MDP's units."""
        return validation.make_read_only(self.centred_rewards + self.offset)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the rewards, [S, A] or [H, S, A]."""
        return self.centred_rewards.shape

    def with_rewards(self, rewards: Any) -> Self:
        """Return a task with these known `rewards`, and the same horizon, discount and action mask."""
        return self.from_rewards(rewards, self.horizon, self.discount, self.available, by_step=len(self.shape) == 3)

    def with_unknown_rewards(self, noise: Any, low: Any, high: Any) -> Self:
        """Return the task with a `RewardModel`. `MDP.with_unknown_rewards` describes the arguments."""
        rewards = self.rewards
        low = rewards.min() if low is None else _to_scalar("low", low)
        high = rewards.max() if high is None else _to_scalar("high", high)
        xp = validation.get_array_module(rewards, low, high)
        validation.check_entries("low", low, low <= high, f"must not be above high={high}")

        # Centring, and float32 inputs, can move a reward that equals a bound to just outside it.
        tolerance = 4 * np.finfo(rewards.dtype).eps * (abs(rewards) + abs(self.offset))
        tolerance += xp.minimum(1e-7 * abs(rewards), 1e-5 * (high - low))
        is_above_low = rewards + tolerance >= low
        is_below_high = rewards - tolerance <= high
        validation.check_entries(
            "rewards", rewards, fill_masked(is_above_low, self.available, True), f"must not be below low={low}"
        )
        validation.check_entries(
            "rewards", rewards, fill_masked(is_below_high, self.available, True), f"must not be above high={high}"
        )
        _check_reward_span(high - low)

        offset = xp.clip(0.0, low, high)
        reward_model = RewardModel(
            means=xp.clip(rewards, low, high) - offset,
            low=low - offset,
            high=high - offset,
            offset=offset,
            noise=self._parse_noise(noise),
        )
        centred_rewards = _set_nan_if_invalid(self.centred_rewards, is_valid=is_above_low & is_below_high)
        return replace_fields(self, reward_model=reward_model, centred_rewards=centred_rewards)

    def _parse_noise(self, noise: Any) -> Any:
        """Validate the user's `noise`, and return it as `RewardModel.noise`."""
        if isinstance(noise, str):
            if noise.lower() != BERNOULLI:
                raise ValueError(f"noise must be a standard deviation or {BERNOULLI!r}, got {noise!r:.60}")
            return None
        noise = validation.to_float_array("noise", noise, finite=False)
        if noise.shape not in ((), self.shape, self.shape[-2:]):
            raise ValueError(f"noise must be one number or have shape {self.shape}, got {noise.shape}")
        if noise.ndim:
            noise = validation.get_array_module(noise).broadcast_to(noise, self.shape)
            noise = fill_masked(noise, self.available, 0)
        noise = Range(0).check_value("noise", noise)
        max_scale = _get_max_reward_scale()
        validation.check_entries("noise", noise, noise < max_scale, f"must be below {max_scale:.0e}")
        return noise


def _get_max_reward_scale() -> float:
    """Return the limit on the reward span and the noise, below which sums of their squares do not overflow."""
    return get_max_float() ** 0.39


def _check_reward_span(span: Any) -> None:
    max_span = _get_max_reward_scale()
    min_span = 1 / max_span
    is_valid = (span == 0) | ((span > min_span) & (span < max_span))
    requirement = f"must be from {min_span:.0e} to {max_span:.0e}, in other units"
    validation.check_entries("high - low", span, is_valid, requirement)


def _check_reward_shape(shape: tuple[int, ...], horizon: int, by_step: bool) -> None:
    has_valid_axes = (len(shape) == 3 and shape[0] == horizon) if by_step else len(shape) == 2
    if has_valid_axes and 0 not in shape:
        return
    expected = f"[{horizon} steps, states, actions]" if by_step else "[states, actions]"
    message = f"rewards must have shape {expected}, got {shape}"
    if len(shape) == 3 and not by_step:
        message += ". For rewards that depend on the step, use MDP.by_step"
    raise ValueError(message)


def _set_nan_if_invalid(rewards: Any, is_valid: Any) -> Any:
    """Return `rewards`, or all NaN if a traced condition fails. Traced values cannot raise an error."""
    return jnp.where(is_valid.all(), rewards, jnp.nan) if validation.is_traced(is_valid) else rewards


def _to_action_mask(available: Any, shape: tuple[int, ...]) -> Any:
    """Validate the user's `available`, and return it as booleans [S, A] or None."""
    if available is None:
        return None
    flags = validation.to_float_array("available", available)
    if flags.shape != shape:
        raise ValueError(f"available must have shape {shape}, a flag for each state and action, got {flags.shape}")
    validation.check_entries("available", flags, (flags == 0) | (flags == 1), "must be True or False")
    if not validation.is_traced(flags):
        has_action = flags.any(axis=1)
        if not has_action.all():
            raise ValueError(
                f"State {has_action.argmin()} has no available action. If it is terminal, give it a self-loop"
            )
    return flags > 0


def _to_scalar(name: str, value: Any) -> Any:
    array = validation.to_float_array(name, value)
    if array.ndim:
        raise ValueError(f"{name} must be one number, got shape {array.shape}")
    return array[()]
