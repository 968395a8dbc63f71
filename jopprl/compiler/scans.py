"""Loops over the steps of a horizon. On a CPU they write into a buffer, and on an accelerator they are unrolled."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jaxtyping import PyTree

from jopprl.compiler import lowering
from jopprl.compiler.batching import allocate_buffer
from jopprl.compiler.slicing import get_row, update_row
from jopprl.compiler.unrolling import ScanStep, scan_unrolled, store_arrays


def materialize_if_unrolled(tree: PyTree) -> PyTree:
    """Return arrays that a loop reads. If loops are unrolled, a barrier stops XLA recomputing them per step."""
    return store_arrays(tree) if lowering.get_config().is_unrolled else tree


def scan_steps(step: ScanStep, initial_carry: PyTree, length: int, reverse: bool = False) -> tuple[PyTree, PyTree]:
    """Return `lax.scan(step, initial_carry, arange(length))`, unrolled if the lowering config says so."""
    if length and lowering.get_config().is_unrolled:
        return scan_unrolled(step, initial_carry, length, reverse)
    return lax.scan(step, initial_carry, jnp.arange(length, dtype=jnp.int32), reverse=reverse)


def scan_into_buffer(
    compute_row: Callable[[Array, Array], Array],
    compute_carry: Callable[[Array], Array],
    initial_carry: Array,
    length: int,
    reverse: bool = False,
) -> Array:
    """Return the rows [length, ...] of a recurrence.

    Each step computes `row = compute_row(carry, step_index)`, and then `carry = compute_carry(row)`. This is a
    `scan` in which the row is read back from the output buffer, so that XLA neither recomputes nor copies it.
    """

    def compute_stateless_row(carry: Array, step_index: Array, state: tuple[()]) -> tuple[Array, tuple[()]]:
        return compute_row(carry, step_index), state

    return scan_into_buffer_with_state(compute_stateless_row, compute_carry, initial_carry, (), length, reverse)


def scan_into_buffer_with_state(
    compute_row: Callable[[Array, Array, PyTree], tuple[Array, PyTree]],
    compute_carry: Callable[[Array], Array],
    initial_carry: Array,
    initial_state: PyTree,
    length: int,
    reverse: bool = False,
) -> Array:
    """`scan_into_buffer` with an auxiliary state: `row, state = compute_row(carry, step_index, state)`."""
    step_indices = jnp.arange(length, dtype=jnp.int32)[:: -1 if reverse else 1]
    row_type, _ = jax.eval_shape(compute_row, initial_carry, step_indices[0], initial_state)
    carry_shape = jax.eval_shape(compute_carry, row_type).shape
    initial_carry = jnp.broadcast_to(initial_carry, carry_shape)

    def run_unrolled_step(loop_state: tuple, step_index: Array) -> tuple[tuple, Array]:
        carry, state = loop_state
        row, state = compute_row(carry, step_index, state)
        return (compute_carry(row), state), row

    def run_buffered_step(loop_state: tuple, step_index: Array) -> tuple[tuple, None]:
        flat_carry, state, buffer = loop_state  # the carry is flat, since a copy of short rows is not vectorised
        row, state = compute_row(flat_carry.reshape(carry_shape), step_index, state)
        buffer = update_row(buffer, row, step_index)
        stored_row = get_row(buffer.reshape(length, -1), step_index).reshape(row_type.shape)
        return (compute_carry(stored_row).ravel(), state, buffer), None

    if lowering.get_config().is_unrolled:
        return materialize_if_unrolled(
            scan_steps(run_unrolled_step, (initial_carry, initial_state), length, reverse)[1]
        )
    flat_carry = initial_carry.ravel()
    buffer = allocate_buffer((length, *row_type.shape), row_type.dtype)
    (_, _, buffer), _ = lax.scan(run_buffered_step, (flat_carry, initial_state, buffer), step_indices)
    return buffer
