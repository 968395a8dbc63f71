"""One backward pass that plans, breaks ties and evaluates the policy, and keeps only the actions.

An accelerator then launches one kernel for each step, and stores no Q-values. See `jopprl.compiler.recursions`.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array
from jaxtyping import PyTree

from jopprl.compiler.batching import get_batch_shape
from jopprl.compiler.recursions import Recursion
from jopprl.compiler.scans import scan_steps
from jopprl.compiler.slicing import get_row
from jopprl.kernels import prng
from jopprl.kernels.indexing import make_flat_indices
from jopprl.mdp.layout import split_by_action
from jopprl.mdp.transition_matrix import TransitionMatrix
from jopprl.planning import select_action_values
from jopprl.simulation.actions import choose_greedy_action
from jopprl.simulation.streams import RolloutStream


def plan_and_evaluate(
    recursion: Recursion,
    rows: TransitionMatrix,
    action_gaps: Array,
    discount: Array,
    seed: Array,
    *,
    evaluate: bool,
) -> tuple[Array, Array | None]:
    """Return the greedy actions [H, S] of `recursion`, and with `evaluate` their gap from each state [S].

    The actions are those that `actions.sample_actions` draws from the whole table with this `seed`.
    """
    horizon, pair_count = action_gaps.shape[:2]
    state_count = rows.states
    action_dtype = np.min_scalar_type(pair_count // state_count)  # A itself marks an invalid action
    states = make_flat_indices((state_count,), discount)
    batch_shape = get_batch_shape(discount, recursion, rows, action_gaps, seed)
    terminal_carry, back_up_step = recursion.make_step()
    expectation = rows.make_stateful_backup()

    def run_step(carries: tuple[PyTree, Array | None], step: Array) -> tuple[tuple[PyTree, Array | None], Array]:
        carry, gaps = carries
        carry, q_values = back_up_step(carry, step)
        random_bits = prng.draw_bits(seed, step * state_count + states, RolloutStream.ACTION)
        actions = choose_greedy_action(q_values, random_bits)
        if gaps is not None:
            pair_gaps = get_row(action_gaps, step) + discount * expectation.apply_backup(gaps, (), step)
            gaps = select_action_values(split_by_action(pair_gaps, state_count), actions)
        return (carry, gaps), actions.astype(action_dtype)

    terminal_gaps = jnp.zeros((state_count, *batch_shape)) if evaluate else None
    (_, gaps), actions = scan_steps(run_step, (terminal_carry, terminal_gaps), horizon, reverse=True)
    return actions, gaps
