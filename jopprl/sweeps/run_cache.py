"""Reusing the runs of an agent that ignores the factor, for each further process of a sweep."""

from collections.abc import Callable, Hashable

import jax
import numpy as np
from jax import Array
from jaxtyping import PyTree

from jopprl.agents.opportunistic import Opportunistic
from jopprl.compiler.fingerprints import combine_fingerprints
from jopprl.compiler.jit import use_fingerprint
from jopprl.simulation.batch import Curves
from jopprl.simulation.run import Run, make_run
from jopprl.simulation.tracing import is_factor_used
from jopprl.sweeps.spec import Group, SweepSpec
from jopprl.sweeps.workloads import unwrap_agent

_MAX_BYTES = 2**27


class RunCache:
    """The curves of blocks of runs, in the host's memory. Once it is full, it stores no more."""

    def __init__(self, spec: SweepSpec) -> None:
        self._spec = spec
        self._is_reusable: dict[Hashable, bool] = {}
        self._curves: dict[Hashable, Curves] = {}
        self._stored_bytes = 0

    def is_reusable(self, program_key: Hashable, group: Group) -> bool:
        """Whether the gaps of `group` are the same under every process. It traces the agent."""
        agent = unwrap_agent(self._spec, group, group.first_agent)
        if self._spec.metrics or None in group.fingerprints.values() or isinstance(agent, Opportunistic):
            return False
        key = program_key, group.labels[0]
        if key not in self._is_reusable:
            with use_fingerprint(combine_fingerprints(group.fingerprints["agent"])), group.use_truncation():
                self._is_reusable[key] = not is_factor_used(agent, group.problem.rows, group.problem.task)
        return self._is_reusable[key]

    def get_or_compute_run(
        self, program_key: Hashable, inputs: PyTree, factors: Array, compute_run: Callable[[], Run]
    ) -> Run:
        """Return the run under `factors`, whose gaps must depend only on `program_key` and the arrays `inputs`."""
        key = program_key, tuple(leaf.tobytes() for leaf in jax.tree.leaves(inputs))
        if key in self._curves:
            with np.errstate(all="ignore"):  # the caller rejects a regret that is not finite
                return make_run(np.asarray(factors), self._curves[key])  # type: ignore[arg-type]
        run = compute_run()
        if self._stored_bytes + 2 * run.gap.nbytes <= _MAX_BYTES:
            self._stored_bytes += 2 * run.gap.nbytes
            self._curves[key] = jax.device_get(Curves(run.gap, run.exploration, {}))
        return run
