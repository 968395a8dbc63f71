"""The kernels behind `Environment`: sampling trajectories and rewards, and summing action gaps along them.

Shapes are those of one run. A kernel indexes only leading axes, so each array may have a trailing batch axis.
A row index selects a state-action pair of a `TransitionMatrix`, and an entry index one of that row's B slots:
`entry = slot * row_count + row`.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jopprl.compiler.batching import materialize
from jopprl.compiler.reductions import fast_maximum, fast_minimum, reduce_leading_axis
from jopprl.compiler.scans import scan_into_buffer
from jopprl.compiler.slicing import get_row, merge_leading_axes
from jopprl.estimates.episodes import Episode, compute_pair_indices
from jopprl.kernels import prng, sampling
from jopprl.kernels.indexing import gather, make_flat_indices
from jopprl.kernels.rollout import compute_trajectory
from jopprl.mdp.task import RewardModel
from jopprl.mdp.transition_matrix import TransitionMatrix
from jopprl.planning import ActionDistribution
from jopprl.simulation.actions import choose_greedy_action, draw_action
from jopprl.simulation.streams import RolloutStream

# Up to these counts, each action or slot has a gather of its own, which fuses with the choice among them.
_MAX_UNROLLED_ACTIONS = 8
_MAX_UNROLLED_SLOTS = 4


def search_cdf(cdf: Array, slot_count: int, row: Array, uniform: Array) -> Array:
    """Return the first slot whose entry of the flat `cdf` [B * rows] exceeds `uniform`, by bisection."""
    row_count = len(cdf) // slot_count
    index = jnp.zeros_like(row)
    remaining_count = slot_count
    while remaining_count > 1:
        half = remaining_count // 2
        is_in_upper_half = gather(cdf, (index + half - 1) * row_count + row) <= uniform
        index = index + half * is_in_upper_half.astype(index.dtype)
        remaining_count -= half
    return index


def sample_trajectory(
    policy: Array | ActionDistribution, rows: TransitionMatrix, cdf: Array, start: Array, seed: Array
) -> Episode:
    """Sample the states and actions of one episode of `policy`: actions [H, S], or a distribution [H, A, S]."""
    slot_count, row_count = rows.weights.shape[:2]
    pair_count, state_count = rows.pair_count, rows.states
    horizon = len(jax.tree.leaves(policy)[0])
    uniforms = prng.to_uniform(prng.draw_bits(seed, make_flat_indices((horizon,), start), RolloutStream.TRANSITION))

    def sample_action(distribution: ActionDistribution, state: Array, step: Array) -> Array:
        indices = step * pair_count + make_flat_indices((pair_count // state_count,), start) * state_count + state
        weights = distribution.compute_weights(gather(merge_leading_axes(distribution.table, 3), indices))
        return draw_action(weights, prng.draw_bits(seed, step * state_count + state, RolloutStream.ACTION))

    def sample_entry(action: Array, state: Array, step: Array) -> Array:
        pair = fast_minimum(action * state_count + state, pair_count - 1)
        row = _get_row_index(rows, step, pair)
        if slot_count > _MAX_UNROLLED_SLOTS:
            return search_cdf(cdf, slot_count, row, get_row(uniforms, step)) * row_count + row
        columns = cdf.reshape(slot_count, row_count, *cdf.shape[1:])[:-1]
        is_exceeded = (gather(column, row) <= get_row(uniforms, step) for column in columns)
        return sum(flag.astype(jnp.int32) for flag in is_exceeded) * row_count + row

    get_next_state = functools.partial(_get_next_state, rows)
    actions = functools.partial(sample_action, policy) if isinstance(policy, ActionDistribution) else policy
    entries, states = compute_trajectory(actions, sample_entry, get_next_state, start, horizon)
    return _make_episode(rows, entries, states)


def follow_greedy_path(
    policy: Array, rows: TransitionMatrix, action_gaps: Array, discounts: Array, start: Array, seed: Array
) -> tuple[Array, Episode]:
    """Return the gap and the episode of `policy` in a deterministic MDP: actions [H, S], or Q-values [H, A, S]."""
    horizon, pair_count = action_gaps.shape[:2]
    state_count = rows.states
    action_count = pair_count // state_count
    last_row = rows.weights.shape[1] - 1

    def select_greedy_action(q: Array, state: Array, step: Array) -> Array:
        random_bits = prng.draw_bits(seed, step * state_count + state, RolloutStream.ACTION)
        state_q: Array | list[Array]
        if action_count <= _MAX_UNROLLED_ACTIONS:
            state_q = [
                gather(q, step * pair_count + offset + state) for offset in range(0, pair_count, state_count)
            ]
        else:
            state_q = gather(q, step * pair_count + make_flat_indices((action_count,), start) * state_count + state)
        return choose_greedy_action(state_q, random_bits)

    def choose_row(action: Array, state: Array, step: Array) -> Array:
        return _get_row_index(rows, step, action * state_count + state)

    def get_next_state(row: Array) -> Array:
        return _get_next_state(rows, fast_minimum(row, last_row))

    has_actions = jnp.issubdtype(policy.dtype, jnp.integer)
    actions = policy if has_actions else functools.partial(select_greedy_action, merge_leading_axes(policy, 3))
    chosen_rows, states = compute_trajectory(actions, choose_row, get_next_state, start, horizon)
    steps = make_flat_indices((horizon,), start)
    clamped_rows = fast_minimum(chosen_rows, last_row)
    step_gaps = gather(
        merge_leading_axes(action_gaps, 2), clamped_rows if rows.steps > 1 else steps * pair_count + clamped_rows
    )
    is_valid_action = chosen_rows < _get_row_index(rows, steps, pair_count)
    gap = reduce_leading_axis(jnp.add, jnp.where(is_valid_action, step_gaps * discounts, jnp.nan))
    return gap, _make_episode(rows, clamped_rows, states)


def compute_gap_forward(
    actions: Array, pair_major_rows: Array, action_gaps: Array, discounts: Array, start: Array
) -> Array:
    """Return the gap of `actions` [H, S] from their state occupancy, which reads only the rows that they select.

    It takes one run, with no batch axis. The columns of `pair_major_rows` [rows, S] may be padded.
    """
    horizon, state_count = actions.shape
    pair_count = action_gaps.shape[1]
    steps = make_flat_indices((horizon, 1), start)
    pairs = actions * state_count + make_flat_indices((state_count,), start)
    is_valid_action = pairs < pair_count
    pairs = fast_minimum(pairs, pair_count - 1)
    row_indices = pairs if len(pair_major_rows) == pair_count else steps * pair_count + pairs

    def weight_row(probability: Array, row_index: Array) -> Array:
        return probability * get_row(pair_major_rows, row_index)

    def propagate_occupancy(occupancy: Array, step: Array) -> Array:
        previous_rows = get_row(row_indices, fast_maximum(step - 1, 0))
        next_occupancy = reduce_leading_axis(jnp.add, occupancy[:state_count], previous_rows, term=weight_row)
        return jnp.where(step > 0, next_occupancy, occupancy)

    initial_occupancy = (jnp.arange(pair_major_rows.shape[1]) == start).astype(float)
    occupancies = scan_into_buffer(propagate_occupancy, lambda occupancy: occupancy, initial_occupancy, horizon)
    step_gaps = jnp.where(is_valid_action, gather(action_gaps.ravel(), steps * pair_count + pairs), jnp.nan)
    state_gaps = reduce_leading_axis(
        jnp.add, occupancies[:, :state_count] * step_gaps, discounts, term=jnp.multiply
    )
    return reduce_leading_axis(jnp.add, state_gaps)


def sample_rewards(model: RewardModel, episode: Episode, seed: Array, *, shape: tuple[int, ...]) -> Array:
    """Sample the rewards [H] of `episode`. The tables of `model` have `shape`, flattened to one axis of pairs."""
    pairs = compute_pair_indices(episode, shape)
    steps = make_flat_indices(episode.actions.shape[:1], seed[0])
    means = materialize(gather, model.means, pairs)
    if model.noise is None:  # Bernoulli rewards
        uniforms = prng.to_uniform(prng.draw_bits(seed, steps, RolloutStream.REWARD))
        is_high = uniforms * (model.high - model.low) < means - model.low
        return jnp.where(is_high, model.high, model.low)
    is_noise_per_pair = model.noise.ndim == model.means.ndim
    noise = materialize(gather, model.noise, pairs) if is_noise_per_pair else model.noise
    return means + noise * sampling.draw_student_t(seed, steps, None, RolloutStream.REWARD)


def _get_row_index(rows: TransitionMatrix, step: Array, pair: Array | int) -> Array:
    return pair if rows.steps == 1 else step * rows.pair_count + pair  # type: ignore[return-value]


def _get_next_state(rows: TransitionMatrix, entry: Array) -> Array:
    if rows.successors is None:
        return lax.div(entry, jnp.int32(rows.weights.shape[1]))
    return gather(merge_leading_axes(rows.successors, 2), entry)


def _make_episode(rows: TransitionMatrix, entries: Array, states: Array) -> Episode:
    pair_count = jnp.int32(rows.pair_count)
    row_count = jnp.int32(rows.weights.shape[1])
    actions = lax.div(lax.rem(entries, pair_count), jnp.int32(rows.states))
    return Episode(states, actions, jnp.ones(entries.shape, bool), lax.div(entries, row_count))
