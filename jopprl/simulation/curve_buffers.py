"""Where the host driver keeps a batch's factors and curves between segments: in NumPy, or on an accelerator."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jopprl.compiler.programs import start_compiling
from jopprl.simulation.batch import Curves


class CurveLayout(NamedTuple):
    """The sizes of a simulation's outputs.

    Attributes:
        seed_count: The number of runs, without padding.
        first_episode: The index of the first episode to run.
        episode_count: The number of episodes to run.
        segment_capacity: The maximum number of episodes in a segment.
    """

    seed_count: int
    first_episode: int
    episode_count: int
    segment_capacity: int


class HostBuffers:
    """NumPy arrays for all runs, into which each thread copies its own batch's rows. A CPU uses them."""

    def __init__(self, layout: CurveLayout, factor_type: Array, segment_types: Curves) -> None:
        self.layout = layout

        def allocate_curve(segment_type: Array) -> np.ndarray:
            shape = (layout.seed_count, layout.episode_count, *segment_type.shape[2:])
            return np.empty(shape, segment_type.dtype)

        self.factors = np.empty((layout.seed_count, layout.episode_count), factor_type.dtype)
        self.curves = jax.tree.map(allocate_curve, segment_types)

    def store_factors(self, seeds: slice, factors: Array) -> None:
        """Keep the factors [runs, at least the last episode] of the batch whose real runs are `seeds`."""
        rows = self.factors[seeds]
        first_episode = self.layout.first_episode
        rows[:] = np.asarray(factors)[: len(rows), first_episode : first_episode + self.layout.episode_count]

    def read_factors(self, seeds: slice, offset: int) -> np.ndarray:
        """Return the factors [segment_capacity, runs] from episode `offset` on. Padding runs repeat the last."""
        factors = self.factors[seeds, offset : offset + self.layout.segment_capacity].T
        segment = np.zeros((self.layout.segment_capacity, seeds.stop - seeds.start), factors.dtype)
        length, run_count = factors.shape
        segment[:length, :run_count] = factors
        segment[:length, run_count:] = factors[:, -1:]
        return segment

    def store_segment(self, seeds: slice, offset: int, length: int, segment: Curves) -> None:
        """Keep the first `length` episodes of `segment` [segment_capacity, runs, ...]. It waits for them."""
        for curve, values in zip(jax.tree.leaves(self.curves), jax.tree.leaves(segment), strict=True):
            rows = curve[seeds, offset : offset + length]
            rows[:] = np.asarray(values)[:length, : len(rows)].swapaxes(0, 1)

    def collect_curves(self) -> tuple[np.ndarray, Curves]:
        """Return the factors and the curves [seeds, episodes]."""
        return self.factors, self.curves


class DeviceBuffers:
    """Arrays on an accelerator, with the methods of `HostBuffers`. Its few programs compile side by side."""

    def __init__(self, layout: CurveLayout, factor_type: Array, segment_types: Curves) -> None:
        self.layout = layout
        self.factors: dict[int, Array] = {}  # by the first seed of each batch
        self.curves: dict[int, Curves] = {}
        self.previous_segment: Curves | None = None
        offset = np.int32(0)
        self._read = start_compiling(_read_segment, factor_type, offset, layout=layout)
        self._allocate = start_compiling(_allocate_curves, segment_types, layout=layout)
        curve_types = self._allocate.output_types
        self._write = start_compiling(_write_segment, curve_types, segment_types, offset, donated_indices=(0,))
        batch_count = -(-layout.seed_count // factor_type.shape[0])
        self._join = start_compiling(_join_batches, [(factor_type, curve_types)] * batch_count, layout=layout)

    def store_factors(self, seeds: slice, factors: Array) -> None:
        self.factors[seeds.start] = factors

    def read_factors(self, seeds: slice, offset: int) -> Array:
        return self._read(self.factors[seeds.start], np.int32(offset))

    def store_segment(self, seeds: slice, offset: int, length: int, segment: Curves) -> None:
        curves = self.curves.pop(seeds.start) if offset else self._allocate(segment)
        self.curves[seeds.start] = self._write(curves, segment, np.int32(offset))
        # Waiting for the previous segment only, so that the device always has one queued.
        jax.block_until_ready(self.previous_segment)
        self.previous_segment = segment

    def collect_curves(self) -> tuple[Array, Curves]:
        return self._join([(self.factors[first_seed], curves) for first_seed, curves in self.curves.items()])


def _read_segment(factors: Array, offset: Array, *, layout: CurveLayout) -> Array:
    episodes = layout.first_episode + offset + jnp.arange(layout.segment_capacity)
    return jnp.take(factors, episodes, axis=1, mode="clip").T


def _allocate_curves(segment: Curves, *, layout: CurveLayout) -> Curves:
    """Return zeros [episodes, runs, ...], with the episodes padded to whole segments."""
    padded_count = layout.episode_count + -layout.episode_count % layout.segment_capacity
    return jax.tree.map(lambda values: jnp.zeros((padded_count, *values.shape[1:]), values.dtype), segment)


def _write_segment(curves: Curves, segment: Curves, offset: Array) -> Curves:
    write_rows = functools.partial(lax.dynamic_update_slice_in_dim, start_index=offset, axis=0)
    return jax.tree.map(write_rows, curves, segment)


def _join_batches(batches: list[tuple[Array, Curves]], *, layout: CurveLayout) -> tuple[Array, Curves]:
    def join_curve(*parts: Array) -> Array:
        return jnp.concatenate(parts, axis=1)[: layout.episode_count, : layout.seed_count].swapaxes(0, 1)

    factors, curves = zip(*batches, strict=True)
    return jnp.concatenate(factors)[: layout.seed_count, layout.first_episode :], jax.tree.map(join_curve, *curves)
