"""Sampling actions from a policy. An invalid policy gives the out-of-range action A, which makes the gap NaN."""

import functools
import math

import jax.numpy as jnp
from jax import Array
from jaxtyping import Int

from jopprl import planning
from jopprl.agents.policies import Greedy, Policy, to_action_distribution
from jopprl.compiler.batching import materialize, run_kernel
from jopprl.compiler.reductions import MAX_UNROLLED_TERMS, count_prefix_sums_at_most, reduce_leading_axis
from jopprl.compiler.scans import materialize_if_unrolled
from jopprl.kernels import prng
from jopprl.kernels.indexing import make_flat_indices
from jopprl.planning import ActionDistribution
from jopprl.simulation.streams import RolloutStream


def choose_greedy_action(q: Array | list[Array], random_bits: Array) -> Array:
    """Return the index of a maximum along the leading axis of `q` [A, ...], uniformly among ties."""
    tie_flags: Array | list[Array]
    if len(q) <= MAX_UNROLLED_TERMS:
        best = functools.reduce(jnp.maximum, q)
        tie_flags = [planning.is_tied(value, best).astype(jnp.int32) for value in q]
        tie_count = functools.reduce(jnp.add, tie_flags)
    else:
        q = jnp.asarray(q)
        tie_flags = planning.is_tied(q, reduce_leading_axis(jnp.maximum, q)).astype(jnp.int32)
        tie_count = reduce_leading_axis(jnp.add, tie_flags)
    tie_rank = (prng.to_uniform(random_bits) * tie_count).astype(jnp.int32)
    return count_prefix_sums_at_most(tie_flags, tie_rank)


def draw_action(weights: Array, random_bits: Array) -> Array:
    """Return an index along the leading axis of `weights` [A, ...], with probability proportional to its weight."""
    total = reduce_leading_axis(jnp.add, weights)
    threshold = prng.to_uniform(random_bits) * total
    action = count_prefix_sums_at_most(weights[:-1], threshold) if len(weights) > 1 else 0
    return jnp.where(total > 0, action, len(weights))


def sample_actions(policy: Policy, key: Array, batch_last: bool = True) -> Int[Array, "H S"]:
    """Return an independent action for every step and state."""
    action_major = policy.values.swapaxes(1, 2) if isinstance(policy, Greedy) else to_action_distribution(policy)
    seed = prng.get_hash_seed(key)
    if batch_last:
        return run_kernel(_sample_all_actions, action_major, seed, batch_last=True)
    return materialize(_sample_all_actions, action_major, seed)


def _sample_all_actions(policy: Array | ActionDistribution, seed: Array) -> Array:
    """The kernel of `sample_actions`, for Q values or a distribution [H, A, S]."""
    table = (policy.table if isinstance(policy, ActionDistribution) else policy).swapaxes(0, 1)
    shape = table.shape[1:3]

    def draw_flat_bits(seed: Array) -> Array:
        """The bits are hashed along one axis, since short rows would end in scalar loops."""
        return prng.draw_bits(seed, make_flat_indices((math.prod(shape),), seed[0]), RolloutStream.ACTION)

    random_bits = materialize(draw_flat_bits, seed).reshape(*shape, *seed.shape[1:])
    if isinstance(policy, ActionDistribution):
        return materialize_if_unrolled(draw_action(policy.compute_weights(table), random_bits))
    return materialize_if_unrolled(choose_greedy_action(table, random_bits))
