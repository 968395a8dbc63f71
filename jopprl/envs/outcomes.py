"""An MDP from a flat list of outcomes, the common form of transition tables and Gymnasium environments."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jopprl.mdp.conversion import normalize_rounded_rows
from jopprl.mdp.model import MDP, require_build_memory
from jopprl.utils import validation


class Outcomes(NamedTuple):
    """Arrays [N], with an entry for each possible result of an action in a state."""

    state: np.ndarray
    action: np.ndarray
    successor: np.ndarray
    probability: np.ndarray
    reward: np.ndarray
    terminated: np.ndarray


def build_mdp(
    outcomes: Outcomes,
    state_labels: Sequence[object],
    action_labels: Sequence[object],
    terminal_states: np.ndarray,
    horizon: int,
    initial: Any,
    discount: float,
    mask_extra_state: bool,
) -> MDP:
    """Build the MDP in which a state has only its listed actions. A state with none is absorbing, with reward 0.

    Args:
        outcomes: The transitions.
        state_labels, action_labels: The name of each state and action in error messages.
        terminal_states: The indices of further states to make absorbing. An outcome that terminates in any other
            state is redirected to an extra absorbing state, the last.
        horizon, initial, discount: As for `MDP`. A distribution `initial` has no entry for the extra state.
        mask_extra_state: Whether the extra state has one available action, like other states with none listed.
            Otherwise all its actions are available.
    """
    state, action, successor, probability, reward, terminated = outcomes
    state_count = len(state_labels)
    action_count = len(action_labels)
    initial = _check_initial(initial, state_count)

    is_from_terminal = np.isin(state, terminal_states)
    absorbing_states = np.union1d(terminal_states, np.setdiff1d(np.arange(state_count), state))
    is_redirected = terminated & ~is_from_terminal & ~np.isin(successor, absorbing_states)
    successor = np.where(is_redirected, state_count, successor)
    successor = np.where(is_from_terminal, state, successor)
    has_extra_state = is_redirected.any()
    if has_extra_state:
        state_count += 1
        if initial.ndim:
            initial = np.append(initial, 0)

    successor_index = _count_earlier_occurrences(state * action_count + action)
    shape = (state_count, action_count, int(successor_index.max()) + 1)
    require_build_memory(*shape)
    successors = np.zeros(shape, int)
    probabilities = np.zeros(shape)
    rewards = np.zeros(shape)
    available = np.zeros(shape[:2], bool)
    successors[state, action, successor_index] = successor
    probabilities[state, action, successor_index] = probability
    rewards[state, action, successor_index] = np.where(is_from_terminal, 0, reward)
    available[state, action] = True

    # Action 0 of a state with no listed action is a self-loop.
    unlisted_states = np.flatnonzero(~available.any(axis=1))
    successors[unlisted_states, 0, 0] = unlisted_states
    probabilities[unlisted_states, 0, 0] = 1
    available[unlisted_states, 0] = True
    if has_extra_state and not mask_extra_state:
        successors[-1] = state_count - 1
        probabilities[-1, :, 0] = 1
        available[-1] = True

    _check_probabilities(probabilities, available, state_labels, action_labels)
    mask = None if available.all() else available
    return MDP.from_successors(successors, probabilities, rewards, horizon, initial, discount, mask)


def _check_initial(initial: object, state_count: int) -> np.ndarray:
    """Return `initial` as a float array: a state [] or a distribution [state_count]."""
    array = validation.to_float_array("initial", initial)
    if array.ndim == 0:
        validation.to_indices("initial", array, state_count, "a distribution or a state")
    elif array.shape != (state_count,):
        raise ValueError(f"initial must be a state or have shape ({state_count},), got {array.shape}")
    return array


def _count_earlier_occurrences(keys: np.ndarray) -> np.ndarray:
    """Return, for each entry of `keys` [N], the number of earlier entries that equal it."""
    order = np.argsort(keys, kind="stable")
    sorted_keys = keys[order]
    counts = np.empty_like(keys)
    counts[order] = np.arange(len(keys)) - np.searchsorted(sorted_keys, sorted_keys)
    return counts


def _check_probabilities(
    probabilities: np.ndarray,
    available: np.ndarray,
    state_labels: Sequence[object],
    action_labels: Sequence[object],
) -> None:
    """Raise a ValueError, with labels, if an available row of `probabilities` [S, A, K] is not a distribution."""
    sums = normalize_rounded_rows(probabilities).sum(axis=-1)
    is_valid = (abs(sums - 1) <= validation.SUM_TOLERANCE) & (probabilities >= 0).all(axis=-1)
    invalid_pairs = np.argwhere(available & ~is_valid).tolist()
    if invalid_pairs:
        state, action = invalid_pairs[0]
        raise ValueError(
            f"The probabilities of action {action_labels[action]!r} in state {state_labels[state]!r} "
            f"must be at least 0 and sum to 1, but sum to {sums[state, action]:.6g}"
        )
