"""Conversions from other tools' formats: one matrix per action, rewards per state or transition, rounded rows."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from jopprl.utils import validation

_DECIMAL_COUNTS = range(2, 7)  # the numbers of decimal places to which a probability may have been rounded
_MAX_ROUNDING_ERROR = 0.05  # of a row's sum


def is_sparse(matrices: Any) -> bool:
    """Whether `matrices` is a sequence that contains a SciPy sparse matrix."""
    is_sequence = isinstance(matrices, list | tuple) or _is_object_array(matrices)
    return is_sequence and any(hasattr(matrix, "tocoo") for matrix in matrices)


def _is_object_array(value: object) -> bool:
    return getattr(value, "dtype", None) == np.dtype(object)


def stack_matrices(name: str, matrices: Any) -> Any:
    """Return dense `matrices` as one float array. pymdptoolbox may hold them in an array of objects."""
    if _is_object_array(matrices):
        matrices = list(matrices)
    return validation.to_float_array(name, matrices, finite=False)


def index_rewards_by_state(rewards: Any, shape: tuple[int, ...], successors: np.ndarray | None) -> tuple[Any, bool]:
    """Return pymdptoolbox's rewards with the state as the first axis, and whether the action was the first axis.

    Args:
        rewards: In any form that `MDP.from_matrices` accepts.
        shape: The shape of the probabilities, [S, A, S] or [S, A, B].
        successors: The next states [S, A, B], or None if the transitions are dense.
    """
    if successors is not None and is_sparse(rewards):
        return _gather_rewards(rewards, successors), True
    is_tuple_of_arrays = isinstance(rewards, tuple) and all(hasattr(entry, "shape") for entry in rewards)
    rewards = stack_matrices("rewards", rewards)
    if successors is not None and rewards.ndim == 3:
        return _gather_rewards(rewards, successors), True

    state_count, action_count = shape[:2]
    is_action_first = rewards.ndim == 3 or (is_tuple_of_arrays and rewards.shape == (action_count, state_count))
    if is_action_first and rewards.shape == (state_count, action_count):
        raise ValueError(
            f"rewards is a tuple of {state_count} arrays, which could be one for each action or for each state. "
            "Pass np.column_stack(rewards) in the first case, and np.stack(rewards) in the second"
        )
    if is_action_first:
        rewards = rewards.swapaxes(0, 1)
    if rewards.shape not in ((state_count,), (state_count, action_count), shape):
        raise ValueError(
            f"rewards must be [S], [S, A] or [A, S, S], where S is {state_count} and A is {action_count}"
        )
    return rewards, is_action_first


@contextlib.contextmanager
def translate_error_indices(successors: np.ndarray | None, is_reward_action_first: bool) -> Iterator[None]:
    """Rewrite an `InvalidEntryError`'s index [state, action, slot] as the caller's [action, state, next state]."""
    try:
        yield
    except validation.InvalidEntryError as error:
        name, index, *details = error.args
        name = name.replace("probabilities", "transitions")
        if name.endswith("transitions") or (name == "rewards" and is_reward_action_first):
            state, action, *next_state = index
            if next_state and successors is not None:
                next_state = [int(successors[index])]
            error.args = (name, (action, state, *next_state), *details)
        raise


def to_successor_lists(matrices: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the successors [S, A, B] and their probabilities, from one matrix [S, S] for each action."""
    from scipy import sparse

    csr_matrices = [sparse.csr_array(matrix) for matrix in matrices]
    shapes = [matrix.shape for matrix in csr_matrices]
    if len(set(shapes)) > 1 or len(set(shapes[0])) > 1:
        raise ValueError(f"transitions must be a matrix [S, S] for each action, got {shapes}")

    row_lengths = np.stack([np.diff(matrix.indptr) for matrix in csr_matrices], axis=1)
    slot_count = max(1, int(row_lengths.max()))
    successors = np.zeros((*row_lengths.shape, slot_count), int)
    probabilities = np.zeros(successors.shape)
    for action, matrix in enumerate(csr_matrices):
        is_used = np.arange(slot_count) < row_lengths[:, action, None]
        successors[:, action][is_used] = matrix.indices
        probabilities[:, action][is_used] = matrix.data
    return successors, probabilities


def _gather_rewards(matrices: Any, successors: np.ndarray) -> np.ndarray:
    """Return the rewards [S, A, B] of the `successors`, from one matrix [S, S] for each action."""
    from scipy import sparse

    state_count, action_count, slot_count = successors.shape
    csr_matrices = [sparse.csr_array(matrix) for matrix in matrices]
    if [matrix.shape for matrix in csr_matrices] != [(state_count, state_count)] * action_count:
        raise ValueError(
            f"rewards must be [S], [S, A], or a matrix {state_count} by {state_count} "
            f"for each of {action_count} actions"
        )
    states = np.repeat(np.arange(state_count), slot_count)
    rewards = [
        np.reshape(matrix[states, successors[:, action].ravel()], (state_count, slot_count))
        for action, matrix in enumerate(csr_matrices)
    ]
    return np.stack(rewards, axis=1)


def to_pair_rewards(rewards: Any, probabilities: Any) -> Any:
    """Return rewards [S, A], from rewards [S] per state or rewards shaped like `probabilities` [S, A, B].

    Rewards per transition are averaged under `probabilities`. Any other shape is returned for `Task` to validate.
    """
    rewards = validation.to_float_array("rewards", rewards, finite=False)
    if probabilities.ndim != 3:
        return rewards
    xp = validation.get_array_module(rewards, probabilities)
    if rewards.shape == probabilities.shape[:1]:
        return xp.broadcast_to(rewards[:, None], probabilities.shape[:2])
    if rewards.shape == probabilities.shape:
        row_sums = probabilities.sum(axis=-1)
        # A transition of probability 0 may have a non-finite reward.
        rewards = xp.where((probabilities != 0) | xp.isfinite(rewards), rewards, 0)
        return (probabilities * rewards).sum(axis=-1) / xp.where(row_sums > 0, row_sums, 1)
    return rewards


def normalize_rounded_rows(rows: Any) -> Any:
    """Return `rows` with each row normalized whose sum differs from 1 by no more than decimal rounding explains.

    Other rows are left for validation to reject, and traced rows are not changed.
    """
    if validation.is_traced(rows) or rows.ndim == 0:
        return rows
    with np.errstate(invalid="ignore", over="ignore"):
        sum_errors = abs(rows.sum(axis=-1) - 1)
    is_unnormalized = sum_errors > validation.SUM_TOLERANCE
    if not np.isfinite(sum_errors).all() or not is_unnormalized.any():
        return rows

    unnormalized = rows[is_unnormalized]
    row_sums = unnormalized.sum(axis=-1, keepdims=True)
    is_rounded = abs(row_sums - 1) <= _compute_rounding_tolerance(unnormalized)
    rows = rows.copy()
    rows[is_unnormalized] = unnormalized / np.where(is_rounded, row_sums, 1)
    return rows


def _compute_rounding_tolerance(rows: np.ndarray) -> np.ndarray:
    """Return the largest error [N, 1] in the sum of `rows` [N, S] that rounding their entries can cause."""
    decimal_counts = np.full(rows.shape, np.inf)
    for decimal_count in reversed(_DECIMAL_COUNTS):
        decimal_counts[np.isclose(rows, rows.round(decimal_count), rtol=2e-7, atol=0)] = decimal_count
    # In a row with 0.4995, the entry 0.5 was rounded to more than one decimal place, but possibly to only three
    # significant digits.
    row_decimal_counts = np.minimum(decimal_counts.max(axis=-1, keepdims=True, initial=0), 3)
    decimal_counts = np.maximum(decimal_counts, row_decimal_counts)
    entry_errors = 0.5 * 10**-decimal_counts * (rows > 0)
    return np.minimum(entry_errors.sum(axis=-1, keepdims=True), _MAX_ROUNDING_ERROR) + 1e-7
