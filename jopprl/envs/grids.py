"""Grid worlds. States are numbered row by row from the top left."""

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from jopprl.mdp.model import MDP, Grid, require_build_memory
from jopprl.utils import validation
from jopprl.utils.pytrees import Range, replace_fields

# (row, column) displacements
UP = (-1, 0)
RIGHT = (0, 1)
DOWN = (1, 0)
LEFT = (0, -1)

_CELL_TYPES = {"S": "start", ".": "floor", "F": "floor", "#": "wall", "G": "goal", "H": "hole", "C": "cliff"}
_GOAL_MODES = "hold", "continue", "restart"
_FROZEN_LAKE_LAYOUTS = {
    4: "SFFF FHFH FFFH HFFG",
    8: "SFFFFFFF FFFFFFFF FFFHFFFF FFFFFHFF FFFHFFFF FHHFFFHF FHFFHFHF FFFHFFFG",
}


def grid_world(
    layout: str | Sequence[str],
    horizon: int = 50,
    *,
    rewards: Mapping[str, float] | None = None,
    step_reward: float = 0.0,
    slip: float = 0.0,
    discount: float = 1.0,
    moves: Sequence[tuple[int, int]] = (UP, RIGHT, DOWN, LEFT),
    goal: Literal["hold", "continue", "restart"] = "hold",
) -> MDP:
    """A grid world defined by a text layout.

    `S` is a start cell; with several, the start is uniformly random. `.` and `F` are floor, and `#` is a wall. `G`
    (goal) and `H` (hole) are absorbing, with reward 0 after the step that enters them. `C` (cliff) moves the agent
    to the first start cell. `rewards`, `step_reward`, `slip` and `discount` may be traced.

    Args:
        layout: Rows of equal length, as a list or separated by whitespace.
        horizon: The number of steps in an episode.
        rewards: The reward for entering each type of cell. By default a goal has reward 1.
        step_reward: The reward for any other step.
        slip: The probability of moving at a right angle instead, split equally between the two sides.
        discount: In (0, 1].
        moves: The (row, column) displacement of each action.
        goal: What follows a goal's reward. With "hold" the goal is absorbing. With "continue" it acts as floor,
            and rewards every step that ends there. With "restart" it moves the agent as a cliff does.

    >>> jp.envs.grid_world("S.# ..G", horizon=10, slip=0.2)
    MDP(states=6, actions=4, horizon=10, discount=1, branching=3, grid=2x3)
    """
    cells = _parse_layout(layout)
    moves = _check_moves(moves)
    require_build_memory(cells.size, len(moves), 3)
    if goal not in _GOAL_MODES:
        raise validation.make_unknown_name_error("goal", goal, _GOAL_MODES)
    slip = Range(0, 1).check_value("slip", slip)
    rewards = {"G": 1.0} if rewards is None else dict(rewards)
    xp = validation.get_array_module(slip, step_reward, rewards)

    cell_types = cells.ravel()
    entry_rewards = xp.full(cells.size, validation.to_float_array("step_reward", step_reward))
    for cell_type, reward in rewards.items():
        if cell_type not in _CELL_TYPES:
            raise validation.make_unknown_name_error("cell", cell_type, _CELL_TYPES)
        checked_reward = validation.to_float_array(f"rewards[{cell_type!r}]", reward)
        entry_rewards = xp.where(cell_types == cell_type, checked_reward, entry_rewards)

    # The axes are [state, action, outcome]. The outcomes are the intended move and the two slips.
    states = np.arange(cells.size)[:, None, None]
    is_absorbing = np.isin(cell_types, list("GH#" if goal == "hold" else "H#"))[states]
    entered_states = _compute_move_targets(cells.shape, moves)
    entered_states = np.where(is_absorbing | (cell_types[entered_states] == "#"), states, entered_states)
    probabilities = xp.broadcast_to(xp.stack([1 - slip, slip / 2, slip / 2]), entered_states.shape)
    expected_rewards = (probabilities * xp.where(is_absorbing, 0, entry_rewards[entered_states])).sum(axis=-1)

    is_start = cell_types == "S"
    first_start = is_start.argmax()
    is_restart = np.isin(cell_types, list("CG" if goal == "restart" else "C"))
    successors = np.where(is_restart[entered_states], first_start, entered_states)
    initial = first_start if is_start.sum() == 1 else is_start / is_start.sum()
    mdp = MDP.from_successors(successors, probabilities, expected_rewards, horizon, initial, discount)
    return replace_fields(mdp, grid=Grid(tuple(map("".join, cells)), moves))


def _parse_layout(layout: str | Sequence[str]) -> np.ndarray:
    """Return the upper-case character of each cell, as [rows, columns]."""
    rows = [row.upper() for row in (layout.split() if isinstance(layout, str) else layout)]
    for row_number, row in enumerate(rows, start=1):
        if len(row) != len(rows[0]):
            raise ValueError(f"Row {row_number} of layout has {len(row)} cells, and row 1 has {len(rows[0])}")
        unknown_types = set(row) - _CELL_TYPES.keys()
        if unknown_types:
            legend = ", ".join(f"{cell_type} ({meaning})" for cell_type, meaning in _CELL_TYPES.items())
            raise ValueError(f"Row {row_number} of layout contains {min(unknown_types)!r}. Valid cells: {legend}")
    if "S" not in "".join(rows):
        raise ValueError("layout needs a start cell, S")
    return np.array([list(row) for row in rows])


def _check_moves(moves: Sequence[tuple[int, int]]) -> tuple[tuple[int, int], ...]:
    displacements = validation.to_float_array("moves", moves)
    if displacements.shape[1:] != (2,) or (displacements % 1).any():
        raise ValueError(f"moves must be (row, column) pairs of integers, got {moves!r:.60}")
    return tuple((int(down), int(right)) for down, right in displacements)


def _compute_move_targets(grid_shape: tuple[int, ...], moves: Sequence[tuple[int, int]]) -> np.ndarray:
    """Return the states [S, A, 3] that each move and its two perpendicular slips reach, clipped to the grid."""
    rows, columns = np.indices(grid_shape).reshape(2, -1, 1, 1)
    displacements = np.array([[(down, right), (right, -down), (-right, down)] for down, right in moves])
    coordinates = (rows + displacements[..., 0], columns + displacements[..., 1])
    return np.ravel_multi_index(coordinates, grid_shape, mode="clip")


def cliff_walking(rows: int = 4, columns: int = 12, horizon: int = 50) -> MDP:
    """Cliff Walking in Gymnasium's layout: a step has reward -1, a fall has -100, and the goal is absorbing.

    >>> float(jp.planning.solve(jp.envs.cliff_walking()).values[0, 36])
    -13.0
    """
    rows = validation.check_integer("rows", rows, minimum=2)
    columns = validation.check_integer("columns", columns, minimum=2)
    require_build_memory(rows * columns, 4, 3)
    layout = ["." * columns] * (rows - 1) + ["S" + "C" * (columns - 2) + "G"]
    return grid_world(layout, horizon, rewards={"C": -100}, step_reward=-1)


def frozen_lake(size: int = 4, horizon: int = 20, discount: float = 0.95, slippery: bool = False) -> MDP:
    """Frozen Lake on Gymnasium's map of `size` 4 or 8. Reaching the goal has reward 1.

    >>> jp.envs.frozen_lake()
    MDP(states=16, actions=4, horizon=20, discount=0.95, branching=1, grid=4x4)
    """
    if size not in _FROZEN_LAKE_LAYOUTS:
        raise ValueError(f"size must be 4 or 8, got {size!r}. For other maps, use jp.envs.grid_world")
    moves = LEFT, DOWN, RIGHT, UP
    slip = 2 / 3 * validation.check_boolean("slippery", slippery)
    return grid_world(_FROZEN_LAKE_LAYOUTS[size], horizon, slip=slip, discount=discount, moves=moves)
