"""One sample of every transition row from its posterior, Dirichlet(counts + mass / S).

A *dense sample* draws S gamma variates for each row. A sparse row needs far fewer, because the sample factors:

1. Draw Dirichlet(counts, mass), with B + 1 entries: a weight for each slot, and a *prior weight*.
2. Divide the prior weight among all states by a sample of Dirichlet(mass / S, ..., mass / S).

The second sample is a Dirichlet process with a uniform base measure, so stick-breaking generates it (Sethuraman,
1994). Atom k takes a Beta(1, mass) fraction of the weight that the earlier atoms left, and puts it on a uniformly
random state. Each atom leaves the fraction mass / (mass + 1) in expectation, so after

    K = -log(MAX_RESIDUAL_MASS) / log(1 + 1 / mass)

atoms the expected residual is at most `MAX_RESIDUAL_MASS` of the prior weight. The residual is distributed
uniformly. A row is then B slot weights, K atoms and one uniform mass, for any number of states.

The *truncation level* is the static length of the atom arrays. Atoms after the first K have weight 0, so every
sufficient level gives the same sample. `draw_posterior` chooses among three methods:

| Condition                                                               | Method         | Result             |
|-------------------------------------------------------------------------|----------------|--------------------|
| Few states, long rows, a large mass, or a prior given as a base measure | Dense sample   | Dense [S, pairs]   |
| `mass` is known when tracing                                            | Stick-breaking | Sparse, with atoms |
| `mass` is traced                                                        | `lax.switch`   | Dense [S, pairs]   |

In every method, the result is `sample_scale * sample + (1 - sample_scale) * posterior mean`. `mdp.layout` describes
the array layouts.
"""

import contextlib
import contextvars
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jopprl.compiler import lowering
from jopprl.compiler.batching import materialize, override_derivative, run_kernel
from jopprl.compiler.reductions import fast_maximum, reduce_leading_axis
from jopprl.compiler.scans import scan_into_buffer
from jopprl.compiler.slicing import get_row
from jopprl.compiler.unrolling import store_arrays
from jopprl.kernels import fast_math, prng, sampling
from jopprl.kernels.indexing import make_flat_indices
from jopprl.kernels.padding import pad_to_vector_width
from jopprl.mdp.bellman_operator import BackupFunction, BellmanOperator
from jopprl.mdp.layout import SMALL_STATE_COUNT
from jopprl.mdp.transition_matrix import TransitionMatrix
from jopprl.utils import validation
from jopprl.utils.pytrees import replace_fields

#: The maximum expected fraction of the prior weight that is not assigned to an atom.
MAX_RESIDUAL_MASS = 1e-3

# These suffice for masses up to 1, 4 and 13. Each level is a separate program to compile.
_TRUNCATION_LEVELS = (10, 32, 96)
# The PRNG counters reserved for each pair. A fixed stride makes the atoms independent of the truncation level.
_COUNTERS_PER_PAIR = _TRUNCATION_LEVELS[-1] + 1
# A random uint32 and its product with this constant cover the unit square evenly, so one uint32 gives both the
# state and the weight of an atom.
_GOLDEN_RATIO_MULTIPLIER = 0x9E3779B9
# With fewer states for each atom, a dense sample is as fast as stick-breaking.
_MIN_STATES_PER_ATOM = 1.5
# With at most this many states for each slot or atom, a CPU plans faster on dense rows than by gathering values. An
# accelerator is limited by the bytes that it reads, so its number is 1.
_MAX_DENSE_STATES_PER_GATHER = 8

_ASSUMED_TRUNCATION = jax.make_user_context(None)
_AGENT_PRIOR_MASS: contextvars.ContextVar[ArrayLike | None] = contextvars.ContextVar(
    "agent_prior_mass", default=None
)


class Truncation(NamedTuple):
    """What is known about the prior mass when tracing. Each value is a separate program.

    Attributes:
        level: The smallest sufficient truncation level, or 0 for a dense sample.
        is_unit_mass: Whether stick-breaking has the default mass of 1, so that the general samplers are left out.
    """

    level: int
    is_unit_mass: bool = False


class StickBreakingSample(BellmanOperator):
    """The expectation under a truncated stick-breaking sample of each row.

    Attributes:
        rows: The sampled weights of the slots, [B, pairs].
        atoms: The weights and states of the atoms, [truncation level, pairs].
        uniform_mass: The mass that is distributed uniformly over all states, [pairs].
        plan_densely: Whether `make_backup_function` first converts the sample to dense rows.
    """

    rows: TransitionMatrix
    atoms: TransitionMatrix
    uniform_mass: Array
    plan_densely: bool

    @property
    def is_batch_last(self) -> bool:
        return False

    def select_step(self, step: Array) -> Self:
        return replace_fields(
            self,
            rows=self.rows.select_step(step),
            atoms=self.atoms.select_step(step),
            uniform_mass=self.rows.slice_step(self.uniform_mass, step),
        )

    def to_dense(self) -> Array:
        """Return the sampled probabilities [S, pairs]."""
        without_atoms = self.rows.to_dense(self.rows.weights, addend=self.uniform_mass / self.rows.states)
        return self.atoms.to_dense(self.atoms.weights, addend=without_atoms)

    def make_backup_function(self) -> BackupFunction:
        if self.plan_densely:
            padded = jax.tree.map(_pad_pair_axis, self)
            dense_rows = TransitionMatrix(materialize(StickBreakingSample.to_dense, padded), None, self.rows.states)
            compute_expectation = dense_rows.make_backup_function()
            return lambda values: compute_expectation(values)[: len(self.uniform_mass)]
        sum_slots = self.rows.make_mixture_expectation(self.rows.weights, self.uniform_mass)
        sum_atoms = self.atoms.make_backup_function()
        return lambda values: sum_slots(values) + sum_atoms(values)

    def __call__(self, values: Array) -> Array:
        # A single backup does not amortize the conversion to dense rows.
        return BellmanOperator.__call__(replace_fields(self, plan_densely=False), values)


def _pad_pair_axis(array: Array) -> Array:
    """Pad [pairs] or [B, pairs] to the vector width."""
    return pad_to_vector_width(array) if array.ndim > 1 else pad_to_vector_width(array[None])[0]


class _RowWeights(NamedTuple):
    """The result of step 1. The three parts sum to 1 in each row."""

    slot_weights: Array  # [B, pairs], which include the posterior mean's part
    prior_weight: Array  # [pairs], of the sample
    mean_prior_weight: Array  # [pairs], of the posterior mean


class _StickBreakingArrays(NamedTuple):
    """The arrays of a `StickBreakingSample`, as a kernel returns them."""

    slot_weights: Array  # [B, pairs]
    atom_weights: Array  # [truncation level, pairs]
    atom_states: Array  # [truncation level, pairs]
    uniform_mass: Array  # [pairs]

    def to_operator(self, rows: TransitionMatrix, plan_densely: bool = False) -> StickBreakingSample:
        """Return the sample as an operator with the successors of `rows`."""
        return StickBreakingSample(
            rows=replace_fields(rows, weights=self.slot_weights),
            atoms=replace_fields(rows, weights=self.atom_weights, successors=self.atom_states),
            uniform_mass=self.uniform_mass,
            plan_densely=plan_densely,
        )


def draw_posterior(
    rows: TransitionMatrix,
    seed: Array,
    mass: float | Array,
    sample_scale: float | Array,
    base_measure: Array | None,
) -> BellmanOperator:
    """Return the expectation operator under one posterior sample of each row.

    Args:
        rows: The transition counts.
        seed: The result of `prng.get_hash_seed`.
        mass: The prior's concentration is `mass * base_measure`.
        sample_scale: 1 gives the sample itself, and 0 gives the posterior mean.
        base_measure: [S, pairs]. None means 1 / S for every state.
    """
    truncation = get_truncation(rows, mass)
    if truncation is None and mass is _AGENT_PRIOR_MASS.get():
        truncation = get_assumed_truncation()

    # Without this lower bound, the sample of an unvisited row would reveal the true MDP's successors.
    min_base_total = 1.0 if base_measure is None else _replace_zero_totals(base_measure.sum(axis=0)).min()
    mass = jnp.maximum(mass, sampling.MIN_TOTAL_CONCENTRATION / min_base_total)

    args = (rows, seed, mass, sample_scale)
    sampled_rows = replace_fields(rows, has_counts=False)
    if base_measure is not None or truncation == Truncation(0):
        weights = run_kernel(_draw_dense_sample, *args, base_measure, batch_last=rows.states <= SMALL_STATE_COUNT)
    elif truncation is None:
        weights = run_kernel(_draw_with_traced_mass, *args, batch_last=False)
    else:
        arrays = run_kernel(_draw_by_stick_breaking, *args, batch_last=False, truncation=truncation)
        return arrays.to_operator(sampled_rows, plan_densely=is_planned_densely(rows, truncation.level))
    return replace_fields(sampled_rows, weights=weights, successors=None)


def get_truncation(rows: TransitionMatrix, mass: Any) -> Truncation | None:
    """Return the truncation for `mass`, or None to decide at run time."""
    levels = _list_truncation_levels(rows)
    if not levels:
        return Truncation(0)
    if validation.is_traced(mass) or np.ndim(mass) or not float(mass) > 0:
        return None
    atom_count = _compute_atom_count(float(mass))
    if math.isclose(atom_count, levels[-1], rel_tol=1e-4):
        return None  # rounding in compiled code could put `atom_count` on either side of the largest level
    level = next((level for level in levels if atom_count * (1 + 1e-4) <= level), 0)
    return Truncation(level, is_unit_mass=float(mass) == 1)


def is_planned_densely(rows: TransitionMatrix, truncation_level: int) -> bool:
    """Whether the planner uses dense rows for a sample with this `Truncation.level`."""
    if not truncation_level:
        return True
    gather_count = len(rows.weights) + truncation_level
    states_per_gather = 1 if lowering.get_config().is_unrolled else _MAX_DENSE_STATES_PER_GATHER
    return rows.steps == 1 and rows.states <= states_per_gather * gather_count


@contextlib.contextmanager
def assume_truncation(truncation: Truncation | None) -> Iterator[None]:
    """Trace for agents whose `prior_mass` has this `get_truncation`. `jit` keys its cache on it."""
    with _ASSUMED_TRUNCATION(truncation):
        yield


def get_assumed_truncation() -> Truncation | None:
    """Return the argument of the enclosing `assume_truncation`, or None."""
    return _ASSUMED_TRUNCATION.value


@contextlib.contextmanager
def use_agent_prior_mass(mass: ArrayLike | None) -> Iterator[None]:
    """Declare that the argument of `assume_truncation` was computed for `mass`, which may be a tracer.

    `draw_posterior` uses it only if it receives this same object. The samples do not change, only the cost.
    """
    token = _AGENT_PRIOR_MASS.set(mass)
    try:
        yield
    finally:
        _AGENT_PRIOR_MASS.reset(token)


def _compute_atom_count(mass: float | Array) -> Array:
    """Return K, the number of atoms that `mass` requires, without rounding it up."""
    return -math.log(MAX_RESIDUAL_MASS) / validation.get_array_module(mass).log1p(1 / mass)


def _list_truncation_levels(rows: TransitionMatrix) -> list[int]:
    """Return the levels at which stick-breaking is faster than a dense sample of `rows`."""
    if rows.successors is None or rows.states <= max(SMALL_STATE_COUNT, 2 * (len(rows.weights) + 1)):
        return []
    return [level for level in _TRUNCATION_LEVELS if level * _MIN_STATES_PER_ATOM <= rows.states]


def _draw_with_traced_mass(rows: TransitionMatrix, seed: Array, mass: Array, sample_scale: Array) -> Array:
    """Return a sample [S, pairs], with the method of step 2 chosen at run time from `mass`."""
    levels = _list_truncation_levels(rows)
    padded_rows = jax.tree.map(pad_to_vector_width, rows)
    weights = _draw_slot_and_prior_weights(padded_rows, seed, mass, sample_scale, Truncation(levels[0]))

    def divide_at_level(truncation_level: int) -> Array:
        sample = _divide_among_atoms(padded_rows, seed, mass, weights, Truncation(truncation_level)).to_operator(
            padded_rows
        )
        return materialize(StickBreakingSample.to_dense, sample)

    # On an accelerator, a batched `switch` evaluates every branch, so only the largest level is kept.
    levels = sorted({levels[0], levels[-1]}) if lowering.get_config().is_cpu else levels[-1:]
    branches = [functools.partial(divide_at_level, level) for level in levels]
    branches.append(functools.partial(_divide_among_states, padded_rows, seed, mass, weights))
    branch_index = sum((_compute_atom_count(mass) > level).astype(jnp.int32) for level in levels)
    return _remove_padding(lax.switch(branch_index, branches), rows)


def _draw_slot_and_prior_weights(
    rows: TransitionMatrix, seed: Array, mass: Array, sample_scale: Array, truncation: Truncation | None = None
) -> _RowWeights:
    """Step 1: divide each row between its slots and the prior.

    Stick-breaking passes its `truncation`. That allows `_draw_beta_at_unit_mass`, which has the same distribution
    but gives other samples.
    """
    counts = rows.weights.astype(float)
    mean_weight_per_count = (1 - sample_scale) / (rows.compute_totals() + mass)
    draw_weights = _draw_aggregated_dirichlet
    if len(counts) == 1 and rows.has_integer_weights and truncation is not None:
        draw_weights = _specialize_for_unit_mass(_draw_beta_at_unit_mass, _draw_aggregated_dirichlet, truncation)
    sample = draw_weights(seed, mass, counts, sample_scale)
    return _RowWeights(counts * mean_weight_per_count + sample[:-1], sample[-1], mass * mean_weight_per_count)


def _draw_aggregated_dirichlet(seed: Array, mass: Array, counts: Array, sample_scale: Array) -> Array:
    """Return a sample [B + 1, pairs] of Dirichlet(counts, mass), times `sample_scale`."""
    counts, masses = jnp.broadcast_arrays(counts, mass)
    concentration = jnp.concatenate([counts, masses[:1]])
    return sampling.draw_dirichlet(seed, concentration, (len(counts) + 1, counts.shape[1]), sample_scale)


def _draw_beta_at_unit_mass(seed: Array, mass: Array, counts: Array, sample_scale: Array) -> Array:
    """`_draw_aggregated_dirichlet` for B = 1 and a mass of 1. Beta(n, 1) is U ** (1 / n) for a uniform U."""

    def compute_log_weight(uniform: Array, count: Array) -> Array:
        return fast_math.fast_log(uniform) / fast_maximum(count, 1e-30)

    uniform = prng.to_uniform(prng.draw_bits(seed, make_flat_indices(counts.shape[1:], mass)))
    log_weight = materialize(compute_log_weight, uniform, counts[0])
    slot_weight = materialize(fast_math.fast_exp, log_weight)
    # Near 1, `1 - slot_weight` loses its precision, so the Taylor series of -expm1 replaces it.
    series = -log_weight * (1 + log_weight / 2 * (1 + log_weight / 3))
    prior_weight = jnp.where(log_weight > -0.01, series, 1 - slot_weight)
    return sample_scale * jnp.stack([slot_weight, prior_weight])


def _draw_by_stick_breaking(
    rows: TransitionMatrix, seed: Array, mass: Array, sample_scale: Array, *, truncation: Truncation
) -> _StickBreakingArrays:
    """Steps 1 and 2: draw the slot weights, and divide the prior weight among the atoms."""
    weights = _draw_slot_and_prior_weights(rows, seed, mass, sample_scale, truncation)
    return _divide_among_atoms(rows, seed, mass, weights, truncation)


def _divide_among_atoms(
    rows: TransitionMatrix, seed: Array, mass: Array, weights: _RowWeights, truncation: Truncation
) -> _StickBreakingArrays:
    """Step 2, by stick-breaking."""
    slot_weights, prior_weight, mean_prior_weight = weights

    def draw_atom_bits(seed: Array) -> Array:
        first_counters = make_flat_indices((len(prior_weight),), seed[0]) * _COUNTERS_PER_PAIR
        counters = first_counters + make_flat_indices((truncation.level + 1, 1), seed[0])
        return prng.draw_bits(seed, counters, stream=2)

    # These arrays are [truncation level + 1, pairs]. Row k belongs to atom k, and row 0 to no atom.
    random_bits = materialize(draw_atom_bits, seed)
    compute_fractions = _specialize_for_unit_mass(
        functools.partial(_compute_remaining_fractions, is_unit_mass=True), _compute_remaining_fractions, truncation
    )
    fractions = compute_fractions(random_bits, mass)
    if lowering.get_config().is_cpu:
        remaining_weights = scan_into_buffer(
            lambda weight, atom_index: weight * get_row(fractions, atom_index),
            lambda weight: weight,
            prior_weight,
            truncation.level + 1,
        )
    else:
        remaining_weights = prior_weight * jnp.cumprod(fractions, axis=0)

    atom_states = (prng.to_uniform(random_bits[1:]) * rows.states).astype(jnp.int32)
    if lowering.get_config().is_unrolled:
        atom_states = store_arrays(atom_states.astype(np.min_scalar_type(rows.states - 1)))
    return _StickBreakingArrays(
        slot_weights=slot_weights,
        atom_weights=remaining_weights[:-1] - remaining_weights[1:],
        atom_states=atom_states,
        uniform_mass=mean_prior_weight + remaining_weights[-1],
    )


def _compute_remaining_fractions(random_bits: Array, mass: Array, is_unit_mass: bool = False) -> Array:
    """Return the fraction that each atom leaves: U ** (1 / mass), or 1 in row 0 and after the first K atoms."""

    def compute_uniforms(random_bits: Array) -> Array:
        return prng.to_uniform(random_bits * np.uint32(_GOLDEN_RATIO_MULTIPLIER))

    def compute_log_uniforms(random_bits: Array) -> Array:
        return fast_math.fast_log(compute_uniforms(random_bits))

    atom_index = make_flat_indices((len(random_bits), 1), mass)
    if is_unit_mass:
        fractions = compute_uniforms(random_bits)
    else:
        fractions = fast_math.fast_exp(materialize(compute_log_uniforms, random_bits) * (1 / mass))
    is_required = (atom_index > 0) & (atom_index - 1 < _compute_atom_count(mass))
    return jnp.where(is_required, fractions, 1)


def _specialize_for_unit_mass(
    unit_mass_sampler: Callable[..., Array], general_sampler: Callable[..., Array], truncation: Truncation
) -> Callable[..., Array]:
    """Return a sampler of `(random_input, mass, *args)` with a fast path for the default mass of 1.

    Derivatives use `general_sampler`, because the fast path does not depend on the mass.
    """

    def dispatch_on_mass(random_input: Array, mass: Array, *args: Array) -> Array:
        return lax.cond(mass == 1, unit_mass_sampler, general_sampler, random_input, mass, *args)

    return override_derivative(general_sampler, unit_mass_sampler if truncation.is_unit_mass else dispatch_on_mass)


def _draw_dense_sample(
    rows: TransitionMatrix, seed: Array, mass: Array, sample_scale: Array, base_measure: Array | None
) -> Array:
    """Return a sample [S, pairs] without truncation. It is computed with the pair axis padded."""
    padded_rows = jax.tree.map(pad_to_vector_width, rows)
    padded_base_measure = jax.tree.map(pad_to_vector_width, base_measure)
    return _remove_padding(_draw_all_states(padded_rows, seed, mass, sample_scale, padded_base_measure), rows)


def _remove_padding(weights: Array, rows: TransitionMatrix) -> Array:
    """Return the columns of `weights` [S, padded pairs] that belong to `rows`."""
    pair_count = rows.weights.shape[1]
    if weights.shape[1] == pair_count:
        return weights
    return materialize(lambda weights: weights[:, :pair_count], weights)


def _draw_all_states(
    rows: TransitionMatrix, seed: Array, mass: Array, sample_scale: Array, base_measure: Array | None
) -> Array:
    """Return a sample [S, pairs], with one gamma variate for each state."""
    slot_count, pair_count = rows.weights.shape[:2]
    shape = (rows.states, pair_count)
    prior_concentration = mass / rows.states

    if base_measure is None and rows.states > 2 * (slot_count + 1):
        weights = _draw_slot_and_prior_weights(rows, seed, mass, sample_scale)
        return _divide_among_states(rows, seed, mass, weights)

    if base_measure is not None:
        prior_concentration = mass * base_measure
        mass = mass * _replace_zero_totals(reduce_leading_axis(jnp.add, base_measure))

    def add_counts(rows: TransitionMatrix, prior_concentration: Array) -> Array:
        return rows.to_dense(rows.weights.astype(float), addend=prior_concentration)

    concentration = materialize(add_counts, rows, prior_concentration)
    mean_weight_per_count = (1 - sample_scale) / (rows.compute_totals() + mass)
    return concentration * mean_weight_per_count + sampling.draw_dirichlet(seed, concentration, shape, sample_scale)


def _divide_among_states(rows: TransitionMatrix, seed: Array, mass: Array, weights: _RowWeights) -> Array:
    """Step 2, as a sample [S, pairs]. All states have one concentration, which halves the cost of the variates."""
    shape = (rows.states, rows.weights.shape[1])
    prior_sample = sampling.draw_dirichlet(seed, mass / rows.states, shape, weights.prior_weight, stream=1)
    return rows.to_dense(weights.slot_weights, addend=weights.mean_prior_weight / rows.states + prior_sample)


def _replace_zero_totals(totals: Array) -> Array:
    """Return the `totals` [pairs] of a base measure, with 1 for the rows that have no mass, such as padding."""
    return jnp.where(totals > 0, totals, 1)
