"""The trajectory of a policy from a start state, computed step by step or for all steps in parallel.

A *transition* here is an integer that the caller defines, such as a flat index into the transition matrix. It
determines the next state.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jopprl.compiler import lowering
from jopprl.compiler.batching import allocate_buffer
from jopprl.compiler.slicing import get_row, merge_leading_axes, update_row
from jopprl.compiler.unrolling import store_arrays
from jopprl.kernels.indexing import gather, make_flat_indices

# The number of dependent gathers in one GPU kernel. The compiler can run out of memory on 50.
_MAX_SEGMENT_LENGTH = 20
_MAX_UNROLLED_SEGMENTS = 4

#: Maps a state and a step index to an action.
type SelectAction = Callable[[Array, Array], Array]
#: Maps an action, a state and a step index to a transition.
type ChooseTransition = Callable[[Array, Array, Array], Array]
#: Maps transitions to their next states, elementwise.
type GetNextState = Callable[[Array], Array]


def compute_trajectory(
    policy: Array | SelectAction,
    choose_transition: ChooseTransition,
    get_next_state: GetNextState,
    start: Array,
    horizon: int,
) -> tuple[Array, Array]:
    """Return the transitions [H] and the states [H + 1] of one episode that begins in the state `start`.

    `policy` is a function, or actions [H, S] of any integer type. An accelerator is fast only with the actions.
    """

    def take_step(state: Array, step: Array) -> Array:
        action = policy(state, step) if callable(policy) else gather(get_row(policy, step), state)
        return choose_transition(action.astype(jnp.int32), state, step)

    batch_shape = jax.eval_shape(lambda: get_next_state(take_step(start, jnp.int32(0)))).shape
    start = jnp.broadcast_to(start, batch_shape)
    if callable(policy) or not lowering.get_config().is_unrolled:
        return _roll_out_into_buffers(take_step, get_next_state, start, horizon)

    steps = jnp.arange(horizon, dtype=jnp.int32)
    all_states = make_flat_indices(policy.shape[1:2], start)
    all_transitions = jax.vmap(choose_transition, (0, None, 0))(policy.astype(jnp.int32), all_states, steps)
    states = _follow_in_parallel(get_next_state(all_transitions), start)
    indices = make_flat_indices((horizon,), start) * len(all_states) + states[:-1]
    actions = gather(merge_leading_axes(policy, 2), indices).astype(jnp.int32)
    return jax.vmap(choose_transition)(actions, states[:-1], steps), states


def _roll_out_into_buffers(
    take_step: Callable[[Array, Array], Array], get_next_state: GetNextState, start: Array, horizon: int
) -> tuple[Array, Array]:
    """Roll out in a loop that reads each result back from its buffer, so that XLA does not recompute it."""

    def run_step(step: Array, buffers: tuple[Array, Array]) -> tuple[Array, Array]:
        transitions, states = buffers
        transition = take_step(get_row(states, step), step)
        transitions = update_row(transitions, transition, step)
        next_state = get_next_state(get_row(transitions, step))
        return transitions, update_row(states, next_state, step + 1)

    states = update_row(allocate_buffer((horizon + 1, *start.shape), jnp.int32), start, jnp.int32(0))
    transitions = allocate_buffer((horizon, *start.shape), jnp.int32)
    return lax.fori_loop(jnp.int32(0), jnp.int32(horizon), run_step, (transitions, states))


def _follow_in_parallel(next_states: Array, start: Array) -> Array:
    """Return the states [H + 1] that `next_states` [H, S] leads through, with one GPU kernel for each segment.

    Each step of a segment has its own thread, which follows the table from the start of the segment to that step.
    """
    horizon, state_count = next_states.shape[:2]
    state_dtype = np.min_scalar_type(state_count - 1)
    # The extra row at index `horizon` maps each state to itself. A thread reads it once it has reached its step.
    identity_row = jnp.broadcast_to(make_flat_indices((1, state_count), start), next_states[:1].shape)
    table = jnp.concatenate([next_states.astype(state_dtype), identity_row.astype(state_dtype)])
    table = store_arrays(merge_leading_axes(table, 2))

    segment_length = min(horizon, _MAX_SEGMENT_LENGTH)
    thread_offsets = make_flat_indices((segment_length,), start)

    def run_segment(first_state: Array, first_step: Array) -> tuple[Array, Array]:
        states = jnp.broadcast_to(first_state, (segment_length, *start.shape))
        for offset in range(segment_length):
            row = jnp.where(offset <= thread_offsets, jnp.minimum(first_step + offset, horizon), horizon)
            states = gather(table, row * state_count + states)
        states = store_arrays(states)
        return states[-1], states

    first_steps = jnp.arange(0, horizon, segment_length, dtype=jnp.int32)
    is_unrolled = len(first_steps) <= _MAX_UNROLLED_SEGMENTS
    _, segment_states = lax.scan(run_segment, start.astype(state_dtype), first_steps, unroll=is_unrolled)
    return jnp.concatenate([start[None], merge_leading_axes(segment_states, 2)[:horizon]])
