"""Recording which code computed a sweep's runs, and verifying that the current code computes the same ones."""

import importlib.metadata
import json
import platform
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

import jax
import numpy as np
import xarray as xr
from jax.typing import ArrayLike

import jopprl
from jopprl.compiler import fingerprints
from jopprl.results.collector import SweepManifest, get_chunk_labels
from jopprl.results.schema import LABELS, Labels
from jopprl.results.store import StaleResultsError
from jopprl.sweeps.chunk_sizing import choose_chunk_size
from jopprl.sweeps.chunks import ChunkRunner, run_chunks
from jopprl.sweeps.grids import GridValue
from jopprl.sweeps.spec import Fingerprints, Group, SweepSpec
from jopprl.sweeps.workloads import GroupRuns, Workload
from jopprl.utils import devices
from jopprl.utils.pytrees import replace_fields
from jopprl.utils.serialization import compute_digest, describe_value

_LIBRARIES = "jax", "jaxlib", "numpy", "scipy", "xarray", "h5netcdf"
# While these two versions are unchanged, one computation always traces to the same jaxpr.
_TRACING_DEPENDENCIES = "jopprl's code", "jax"
_NUMERICAL_DEPENDENCIES = *_TRACING_DEPENDENCIES, "jopprl", "jaxlib", "numpy", "scipy", "jax_threefry_partitionable"
_REPLAY_RUN_COUNT = 8  # for each agent, problem and process


def collect_metadata(spec: SweepSpec) -> dict[str, Any]:
    """Return the entries of a manifest that describe the libraries, the user's code and the device."""
    versions = {name: importlib.metadata.version(name) for name in _LIBRARIES}
    versions |= {
        "jopprl": jopprl.__version__,
        "jopprl's code": fingerprints.SOURCE_DIGEST,
        "python": platform.python_version(),
        "jax_threefry_partitionable": str(jax.config.values.get("jax_threefry_partitionable", True)),
    }
    user_code_digest = compute_digest([group.fingerprints for group in spec.groups])
    return {"versions": versions, "own code": user_code_digest, "device": devices.get_devices()[0].device_kind}


def attach_fingerprints(spec: SweepSpec, chunk: xr.Dataset) -> xr.Dataset:
    """Return `chunk` with the fingerprints of the programs that computed it, in the attribute `programs`."""
    return chunk.assign_attrs(programs=json.dumps(_compute_chunk_fingerprints(spec, chunk)))


def verify_chunks(spec: SweepSpec, manifest: SweepManifest, chunks: Iterable[xr.Dataset]) -> None:
    """Raise `StaleResultsError` unless `spec`, with the versions in `manifest`, computes the stored `chunks`.

    The fingerprints decide if they are comparable. If a numerical dependency has changed, a sample of the runs is
    replayed. If some code has no fingerprint, such as a host callback, every run is replayed.
    """
    samples: dict[tuple[str, Labels, Hashable], list[xr.Dataset]] = defaultdict(list)
    for chunk in chunks:
        labels = get_chunk_labels(chunk)
        current_fingerprints = _compute_chunk_fingerprints(spec, chunk)
        stored_versions = json.loads(chunk.attrs["versions"])
        changed_dependencies = [
            name for name in _NUMERICAL_DEPENDENCIES if stored_versions[name] != manifest["versions"][name]
        ]
        if set(changed_dependencies).isdisjoint(_TRACING_DEPENDENCIES):
            _check_fingerprints(labels, json.loads(chunk.attrs["programs"]), current_fingerprints)
        if None in current_fingerprints.values():
            _replay_runs(spec, chunk, "a value that your code reads from the host may have changed")
        elif changed_dependencies:
            changes = _describe_changes(chunk, manifest, changed_dependencies)
            program_key = current_fingerprints["agent"], current_fingerprints["problem"]
            sampled_chunks = samples[changes, labels, program_key]
            if len(sampled_chunks) < _REPLAY_RUN_COUNT:
                sampled_chunks.append(_sample_runs(chunk))
    for (changes, _, _), sampled_chunks in samples.items():
        sample = _sample_runs(xr.concat(sampled_chunks, "run"))
        _replay_runs(spec, sample, f"its runs were computed with other versions ({changes})")


def _check_fingerprints(labels: Labels, stored: Fingerprints, current: Fingerprints) -> None:
    labels_by_kind = dict(zip(LABELS, labels, strict=True))
    for name, fingerprint in current.items():
        if fingerprint != stored.get(name):
            kind = name if name in LABELS else "agent"  # the "defaults" are the agent's
            raise StaleResultsError(
                f"the {kind} {labels_by_kind[kind]} computes something else than it did: its code has changed, "
                "or a value that the code reads"
            )


def _describe_changes(chunk: xr.Dataset, manifest: SweepManifest, changed_dependencies: list[str]) -> str:
    """Return the stored and the current version of each changed dependency, and the device if it differs."""
    stored_versions = json.loads(chunk.attrs["versions"])
    changes = [f"{name} {stored_versions[name]} -> {manifest['versions'][name]}" for name in changed_dependencies]
    if chunk.attrs["device"] != manifest["device"]:
        changes.append(f"device {chunk.attrs['device']} -> {manifest['device']}")
    return ", ".join(changes)


def _sample_runs(chunk: xr.Dataset) -> xr.Dataset:
    """Return up to `_REPLAY_RUN_COUNT` evenly spaced runs of `chunk`."""
    rows = np.linspace(0, chunk.sizes["run"] - 1, _REPLAY_RUN_COUNT, dtype=int)
    return chunk.isel(run=np.unique(rows))


def _list_grid_values(spec: SweepSpec, chunk: xr.Dataset) -> list[tuple[GridValue, ...]]:
    """Return the grid values of each run of `chunk`, in the order of `SweepSpec.list_grid_names`."""
    columns = [chunk[name].values.tolist() for name in spec.list_grid_names(get_chunk_labels(chunk))]
    return list(zip(*columns, strict=True)) if columns else [()] * chunk.sizes["run"]


def _build_chunk_groups(spec: SweepSpec, chunk: xr.Dataset) -> list[Group]:
    """Return groups that contain the runs of `chunk`, even if those are not on the grid of `spec`."""
    distinct_values = dict.fromkeys(_list_grid_values(spec, chunk))
    seed_count = int(chunk.seed.values.max()) + 1
    return list(spec.build_groups(get_chunk_labels(chunk), distinct_values, seed_count))


def _compute_chunk_fingerprints(spec: SweepSpec, chunk: xr.Dataset) -> Fingerprints:
    """Return the fingerprints of the agent, the problem and the variation of `chunk`.

    With user code, "defaults" is a digest of the fitted agents, whose values are computed outside any trace.
    """
    groups = _build_chunk_groups(spec, chunk)
    first_group = groups[0]
    result = dict(spec.compute_fingerprints(first_group.labels, first_group.grid_points[0], include_built_ins=True))
    if spec.has_problem_grid(first_group.labels[1]) and not first_group.problem.draw:
        # The factory ran outside the program, so only its arrays show a change.
        unsolved_problem = replace_fields(first_group.problem, action_gaps=None)
        result["problem"] = compute_digest(describe_value(unsolved_problem, hash_large_arrays=True))
    has_user_code = any(fingerprint != "" for fingerprint in first_group.fingerprints.values())
    if has_user_code:
        agents = [
            jax.tree.map(_round_leaf, grid_point.agent) for group in groups for grid_point in group.grid_points
        ]
        result["defaults"] = compute_digest([describe_value(agent, hash_large_arrays=True) for agent in agents])
    return result


def _round_leaf(leaf: ArrayLike) -> np.ndarray:
    """Round to about four significant digits, since two machines may compute slightly different thresholds."""
    mantissa, exponent = np.frexp(np.asarray(leaf, float))
    return np.ldexp(np.round(mantissa * 2**13), exponent - 13)


def _replay_runs(spec: SweepSpec, stored: xr.Dataset, cause: str) -> None:
    """Recompute the runs in `stored`. If any variable differs, raise `StaleResultsError` with `cause`."""
    grid_values = _list_grid_values(spec, stored)
    seeds = stored.seed.values
    for group in _build_chunk_groups(spec, stored):
        point_indices = {tuple(point.coordinates.values()): index for index, point in enumerate(group.grid_points)}
        rows = [row for row, values in enumerate(grid_values) if values in point_indices]
        run_indices = np.array([point_indices[grid_values[row]] * group.seed_count + seeds[row] for row in rows])
        chunk_size = choose_chunk_size(spec, group, len(run_indices), None)
        runner = ChunkRunner(spec, Workload([GroupRuns(group, run_indices)], program_key=None), chunk_size)
        replayed = xr.concat(list(run_chunks(runner.list_tasks(), thread_count=1)), "run")
        for name, variable in replayed.data_vars.items():
            if not _is_close(variable.values, stored[name].values[rows]):
                raise StaleResultsError(f"{cause}, and a replay of {', '.join(group.labels)} gives another {name}")


def _is_close(actual: np.ndarray, expected: np.ndarray) -> bool:
    if actual.shape != expected.shape:
        return False
    absolute_tolerance = 1e-6 * np.nan_to_num(abs(expected)).max()
    return np.allclose(actual, expected, rtol=1e-4, atol=absolute_tolerance, equal_nan=True)
