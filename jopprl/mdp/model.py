"""The finite-horizon tabular MDP."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np

from jopprl.kernels.masking import fill_masked
from jopprl.mdp import conversion, successor_lists
from jopprl.mdp.layout import to_pair_rows
from jopprl.mdp.task import BERNOULLI, MASK_ADVICE, Task
from jopprl.mdp.transition_matrix import TransitionMatrix
from jopprl.utils import memory, validation
from jopprl.utils.pytrees import Record, create_unchecked, field, replace_fields

_ACTION_FIRST_ADVICE = "For a matrix [S, S] for each action, use MDP.from_matrices"
_ACTION_LAST_ADVICE = "For [S, S, A], pass np.swapaxes(transitions, 1, 2)"
# Dense rows are faster if the branching exceeds S / 2, or this number plus S / 16.
_BASE_MAX_SPARSE_SLOTS = 20
# The peak memory of building and validating successor lists.
_PEAK_BYTES_PER_SLOT = 80
_PEAK_BYTES_PER_PAIR = 60


class Grid(NamedTuple):
    """The geometry of a grid world: a string of `cells` for each row, and each action's (row, column) offset."""

    cells: tuple[str, ...]
    moves: tuple[tuple[int, int], ...]


class MDP(Record):
    """A tabular MDP with a fixed horizon. Its arrays are read-only: to change one, copy it.

    Args:
        transitions: Probabilities [S, A, S] of the next state. A row whose sum differs from 1 only by decimal
            rounding is normalized.
        rewards: Of any sign and magnitude: [S, A], or [S] per state, or [S, A, S] per transition.
        horizon: The number of steps in an episode.
        initial: The start state, or a distribution [S] over start states.
        discount: In (0, 1].
        branching: The maximum number of next states of any pair. By default it is computed from `transitions`, or
            is S if they are traced. For traced transitions, a smaller value enables the faster sparse code.
        available: Booleans [S, A], false for the actions that are unavailable in a state. No agent selects those
            actions, and their transitions and rewards are ignored.

    >>> stay_or_switch = [[[1, 0], [0.1, 0.9]], [[0, 1], [1, 0]]]
    >>> jp.MDP(transitions=stay_or_switch, rewards=[[0, 0], [1, 0]], horizon=10)
    MDP(states=2, actions=2, horizon=10, discount=1, branching=2)
    """

    _probabilities: Any  # [S, A, S] or [H, S, A, S], or [S, A, B] if there are successor lists
    _successors: Any  # [S, A, B], or None for dense probabilities
    task: Task
    initial: Any  # the start distribution [S]
    branching: int
    fixed_start: bool  # whether `initial` was given as one state
    grid: Grid | None = field(None, static=True)
    state_names: tuple[str, ...] | None = field(None, static=True)
    action_names: tuple[str, ...] | None = field(None, static=True)

    def __init__(
        self,
        transitions: Any,
        rewards: Any,
        horizon: int,
        initial: Any = 0,
        discount: Any = 1.0,
        branching: int | None = None,
        available: Any = None,
    ) -> None:
        if conversion.is_sparse(transitions):
            raise ValueError(f"transitions are sparse matrices. {_ACTION_FIRST_ADVICE}")
        transitions = validation.to_float_array("transitions", transitions, finite=False, copy=False)
        if transitions.ndim == 3 and transitions.shape[0] != transitions.shape[2]:
            advice = _ACTION_LAST_ADVICE if transitions.shape[0] == transitions.shape[1] else _ACTION_FIRST_ADVICE
            raise ValueError(f"transitions must have shape [S, A, S], got {transitions.shape}. {advice}")
        task = Task.from_rewards(conversion.to_pair_rewards(rewards, transitions), horizon, discount, available)
        transition_fields = _make_dense_fields(transitions, (), task, branching)
        self.__setstate__({"task": task} | transition_fields | _make_start_fields(initial, task))

    @classmethod
    def from_matrices(
        cls,
        transitions: Any,
        rewards: Any,
        horizon: int,
        initial: Any = 0,
        discount: Any = 1.0,
        available: Any = None,
    ) -> "MDP":
        """Create an MDP from one matrix for each action, as in pymdptoolbox. Sparse matrices stay sparse.

        Args:
            transitions: [A, S, S], or a list of A matrices [S, S], dense or from `scipy.sparse`.
            rewards: [S, A], or [S] per state, or per transition in the form of `transitions`, or a tuple with
                an array [S] for each action.
            horizon, initial, discount, available: As for `MDP`.

        >>> wait, cut = [[0.1, 0.9, 0], [0.1, 0, 0.9], [0.1, 0, 0.9]], [[1, 0, 0]] * 3
        >>> jp.MDP.from_matrices([wait, cut], rewards=[[0, 0], [0, 1], [4, 2]], horizon=10)
        MDP(states=3, actions=2, horizon=10, discount=1, branching=2)
        """
        if hasattr(rewards, "toarray"):
            rewards = rewards.toarray()
        successors = None
        if conversion.is_sparse(transitions) or conversion.is_sparse(rewards):
            successors, probabilities = conversion.to_successor_lists(transitions)
        else:
            transitions = conversion.stack_matrices("transitions", transitions)
            if transitions.ndim != 3 or transitions.shape[1] != transitions.shape[2]:
                raise ValueError(f"transitions must have shape [A, S, S], got {transitions.shape}")
            probabilities = transitions.swapaxes(0, 1)
        rewards, is_action_first = conversion.index_rewards_by_state(rewards, probabilities.shape, successors)
        with conversion.translate_error_indices(successors, is_action_first):
            if successors is None:
                return cls(probabilities, rewards, horizon, initial, discount, available=available)
            return cls.from_successors(successors, probabilities, rewards, horizon, initial, discount, available)

    @classmethod
    def by_step(
        cls,
        transitions: Any,
        rewards: Any,
        initial: Any = 0,
        discount: Any = 1.0,
        *,
        horizon: int | None = None,
        branching: int | None = None,
        available: Any = None,
    ) -> "MDP":
        """Create an MDP whose transitions [H, S, A, S] and rewards [H, S, A] depend on the step.

        Either array may omit the H axis, and `horizon` is required only if both do. Agents learn each step
        separately, except that transitions without an H axis have one set of counts for all steps.

        >>> jp.MDP.by_step(transitions=np.ones((1, 2, 1)), rewards=[[[0, 1]], [[2, 0]], [[0, 3]]])
        MDP(states=1, actions=2, horizon=3, discount=1, branching=1, by step)
        """
        rewards = validation.to_float_array("rewards", rewards, finite=False)
        transitions = validation.to_float_array("transitions", transitions, finite=False)
        step_shape = transitions.shape[:1] if transitions.ndim == 4 else ()
        horizons = set(step_shape)
        if rewards.ndim == 3:
            horizons.add(len(rewards))
        if horizon is not None:
            horizons.add(horizon)
        if len(horizons) != 1:
            raise ValueError(
                "transitions [H, S, A, S], rewards [H, S, A] and horizon must determine exactly one H, "
                f"got {transitions.shape}, {rewards.shape} and {horizon}"
            )
        horizon = validation.check_integer("horizon", horizons.pop())
        if rewards.ndim == 2:
            rewards = validation.get_array_module(rewards).broadcast_to(rewards, (horizon, *rewards.shape))
        task = Task.from_rewards(rewards, horizon, discount, available, by_step=True)
        transition_fields = _make_dense_fields(transitions, step_shape, task, branching)
        return create_unchecked(cls, task=task, **transition_fields, **_make_start_fields(initial, task))

    @classmethod
    def from_successors(
        cls,
        successors: Any,
        probabilities: Any,
        rewards: Any,
        horizon: int,
        initial: Any = 0,
        discount: Any = 1.0,
        available: Any = None,
    ) -> "MDP":
        """Create an MDP from lists [S, A, B] of next states and their probabilities, without a dense array.

        Pad short lists with any state at probability 0. The probabilities of a state that is listed twice are
        added. Rewards per transition are also [S, A, B].

        >>> jp.MDP.from_successors([[[1]], [[0]]], [[[1.0]], [[1.0]]], rewards=[[0], [1]], horizon=4)
        MDP(states=2, actions=1, horizon=4, discount=1, branching=1)
        """
        probabilities = validation.to_float_array("probabilities", probabilities, finite=False)
        task = Task.from_rewards(conversion.to_pair_rewards(rewards, probabilities), horizon, discount, available)
        state_count, action_count = task.shape
        successors = validation.to_float_array("successors", successors, finite=False)
        if successors.ndim != 3 or successors.shape[:2] != task.shape:
            raise ValueError(
                f"successors must have shape ({state_count}, {action_count}, B), got {successors.shape}"
            )
        successors = _fill_unavailable_rows(successors, task, np.arange(state_count)[:, None, None])
        successors = validation.to_indices("successors", successors, state_count, "states")
        probabilities = _to_transition_rows(
            "probabilities", probabilities, successors.shape, task, self_loop_slot=0
        )
        successors, probabilities = successor_lists.merge_duplicates(successors, probabilities)
        return create_unchecked(
            cls,
            _probabilities=probabilities,
            _successors=successors,
            branching=successors.shape[-1],
            task=task,
            **_make_start_fields(initial, task),
        )

    def with_unknown_rewards(self, noise: Any = 0.0, low: Any = None, high: Any = None) -> "MDP":
        """Return the same MDP, in which agents must learn the rewards from samples. The gap uses the true means.

        Args:
            noise: The standard deviation of Gaussian noise, as one number or one for each reward. With
                "bernoulli", each sampled reward is either `low` or `high`.
            low: A lower bound on the mean rewards, which agents know. By default, the minimum mean reward.
            high: An upper bound, which agents know. By default, the maximum mean reward.

        >>> jp.envs.river_swim().with_unknown_rewards(noise=0.5)
        MDP(states=6, actions=2, horizon=20, discount=1, branching=3, unknown rewards)
        """
        return replace_fields(self, task=self.task.with_unknown_rewards(noise, low, high))

    def with_known_rewards(self) -> "MDP":
        """Return the same MDP, in which agents know the mean rewards."""
        return replace_fields(self, task=replace_fields(self.task, reward_model=None))

    @property
    def states(self) -> int:
        return self._probabilities.shape[-3]

    @property
    def actions(self) -> int:
        return self._probabilities.shape[-2]

    @property
    def horizon(self) -> int:
        return self.task.horizon

    @property
    def discount(self) -> Any:
        return self.task.discount

    @property
    def rewards(self) -> Any:
        """The mean rewards [S, A], or [H, S, A] by step. An unavailable pair has its state's minimum."""
        return self.task.rewards

    @property
    def available(self) -> Any:
        """The action mask [S, A], which is true for the available actions."""
        if self.task.available is None:
            return validation.make_read_only(np.ones((self.states, self.actions), bool))
        return self.task.available

    @property
    def is_by_step(self) -> bool:
        """Whether the MDP was created by `by_step`."""
        return len(self.task.shape) == 3

    @property
    def reward_bounds(self) -> tuple[Any, Any] | None:
        """The bounds `(low, high)` on unknown rewards, or None if agents know the rewards."""
        reward_model = self.task.reward_model
        if reward_model is None:
            return None
        return reward_model.low + reward_model.offset, reward_model.high + reward_model.offset

    @property
    def noise(self) -> Any:
        """The noise of unknown rewards, or None if agents know the rewards."""
        reward_model = self.task.reward_model
        if reward_model is None:
            return None
        return BERNOULLI if reward_model.noise is None else validation.make_read_only(reward_model.noise)

    @property
    def transitions(self) -> Any:
        """The probabilities [S, A, S] or [H, S, A, S]. An unavailable pair is a self-loop.

        For an MDP created from successor lists, each access builds the dense array.
        """
        if self._successors is None:
            return self._probabilities
        memory.require_bytes("The dense transitions", 16 * self.states**2 * self.actions, "Use successor_lists()")
        transitions = successor_lists.sum_by_index(self._probabilities, self._successors, self.states)
        return validation.make_read_only(transitions)

    def successor_lists(self) -> tuple[Any, Any]:
        """Return the next states [S, A, B] of each pair, and their probabilities."""
        if self._successors is not None:
            return self._successors, self._probabilities
        successors, probabilities = successor_lists.compact_rows(self._probabilities, self.branching)
        # Traced rows were not validated against `branching`. A row that exceeds it becomes NaN, and so do results.
        successor_counts = (self._probabilities > 0).sum(axis=-1, keepdims=True, dtype=np.int32)
        xp = validation.get_array_module(probabilities)
        probabilities = xp.where(successor_counts <= self.branching, probabilities, np.nan)
        return validation.make_read_only(successors), validation.make_read_only(probabilities)

    def rows(self, dense: bool = False) -> TransitionMatrix:
        """Return the transitions in the planner's layout. They are sparse if that is faster, unless `dense`."""
        if dense or validation.is_traced(self):
            return self._build_transition_matrix(dense)
        return self._cached_transition_matrix

    @functools.cached_property
    def _cached_transition_matrix(self) -> TransitionMatrix:
        return self._build_transition_matrix(dense=False)

    def _build_transition_matrix(self, dense: bool) -> TransitionMatrix:
        mdp = self if validation.is_traced(self) else jax.tree.map(np.asarray, self)
        step_count = self.horizon if self._probabilities.ndim == 4 else 1
        max_sparse_slots = min(self.states // 2, _BASE_MAX_SPARSE_SLOTS + self.states // 16)
        if dense or self.branching > max_sparse_slots:
            return TransitionMatrix(to_pair_rows(mdp.transitions), None, self.states, steps=step_count)
        successors, probabilities = mdp.successor_lists()
        return TransitionMatrix(
            to_pair_rows(probabilities), to_pair_rows(successors), self.states, steps=step_count
        )

    def __repr__(self) -> str:
        discount = f"{self.discount:g}" if isinstance(self.discount, float) else self.discount
        parts = [
            f"states={self.states}",
            f"actions={self.actions}",
            f"horizon={self.horizon}",
            f"discount={discount}",
            f"branching={self.branching}",
        ]
        if self.grid:
            parts.append(f"grid={len(self.grid.cells)}x{len(self.grid.cells[0])}")
        if self.is_by_step:
            parts.append("by step")
        if self.task.available is not None:
            parts.append("masked")
        if self.task.reward_model is not None:
            parts.append("unknown rewards")
        return f"MDP({', '.join(parts)})"


def _make_dense_fields(
    transitions: Any, step_shape: tuple[int, ...], task: Task, branching: int | None
) -> dict[str, Any]:
    """Validate dense `transitions` [*step_shape, S, A, S], and return the `MDP` fields that describe them."""
    state_count, action_count = task.shape[-2:]
    shape = (*step_shape, state_count, action_count, state_count)
    own_states = np.arange(state_count)[:, None, None]
    transitions = _to_transition_rows("transitions", transitions, shape, task, self_loop_slot=own_states)

    successor_counts = (transitions > 0).sum(axis=-1, dtype=np.int32)
    if branching is None:
        branching = state_count if validation.is_traced(successor_counts) else int(successor_counts.max())
    branching = min(validation.check_integer("branching", branching), state_count)
    validation.check_entries(
        "next states", successor_counts, successor_counts <= branching, f"must be within branching={branching}"
    )
    return {"_probabilities": transitions, "_successors": None, "branching": branching}


def _to_transition_rows(
    name: str, rows: Any, shape: tuple[int, ...], task: Task, self_loop_slot: int | np.ndarray
) -> Any:
    """Validate and normalize probabilities. An unavailable pair gets probability 1 at `self_loop_slot`."""
    if task.available is not None and rows.shape == shape:
        rows = _fill_unavailable_rows(rows, task, np.arange(shape[-1]) == self_loop_slot)
    return validation.to_distributions(name, conversion.normalize_rounded_rows(rows), shape, MASK_ADVICE)


def _fill_unavailable_rows(rows: Any, task: Task, fill_value: np.ndarray) -> Any:
    """Return `rows` [..., S, A, B] with `fill_value` in the rows of the unavailable pairs."""
    if task.available is None:
        return rows
    return fill_masked(rows, task.available[..., None], fill_value)


def _make_start_fields(initial: Any, task: Task) -> dict[str, Any]:
    """Validate a start state or distribution, and return the `MDP` fields that describe it."""
    state_count = task.shape[-2]
    initial = validation.to_float_array("initial", initial)
    if initial.ndim:
        distribution = conversion.normalize_rounded_rows(initial)
        return {
            "initial": validation.to_distributions("initial", distribution, (state_count,)),
            "fixed_start": False,
        }
    start_state = validation.to_indices("initial", initial, state_count, "a distribution or a state")
    return {"initial": (start_state == np.arange(state_count)).astype(float), "fixed_start": True}


def require_build_memory(states: int, actions: int, branching: int) -> None:
    """Raise a ValueError if successor lists of this size would not fit in memory. It allocates nothing."""
    peak_bytes = states * actions * (_PEAK_BYTES_PER_SLOT * branching + _PEAK_BYTES_PER_PAIR)
    memory.require_bytes(f"A problem of {states:,} states and {actions:,} actions", peak_bytes, "Reduce its size")


def get_stored_probabilities(mdp: MDP) -> Any:
    """Return the leaf of `mdp` that holds its transition probabilities, dense or by successor."""
    return mdp._probabilities
