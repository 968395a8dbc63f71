"""Validation of users' arguments. A traced array has no concrete entries, so checks of its entries pass.

The parameter `name` is always the argument's name in the error message.
"""

import difflib
import numbers
from collections.abc import Callable, Iterable
from decimal import Decimal
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

SUM_TOLERANCE = 1e-5  # on the sum of a probability distribution
_TRACER_TYPE = jax.core.Tracer


def is_traced(*trees: PyTree) -> bool:
    """Whether any leaf is a tracer of an enclosing `jit`, `vmap` or `grad`."""
    return any(isinstance(leaf, _TRACER_TYPE) for leaf in jax.tree_util.tree_leaves(trees))


def get_array_module(*trees: PyTree) -> ModuleType:
    """Return `jax.numpy` if any leaf is traced, and otherwise NumPy, which keeps float64 and compiles nothing."""
    return jnp if is_traced(*trees) else np


def to_float_array(name: str, value: object, finite: bool = True, copy: bool = True) -> Any:
    """Return `value` as a new float64 NumPy array, or as a JAX array if it is traced.

    If `finite` is true, NaN and infinite entries are errors. Without `copy`, a float64 array is returned itself.
    """
    if not isinstance(value, np.ndarray) and is_traced(value):
        return jnp.asarray(value, float)
    try:
        array = np.asarray(value)
        has_number_objects = array.dtype == object and all(
            isinstance(entry, numbers.Real | Decimal) for entry in array.flat
        )
        array = array.astype(float, casting="unsafe" if has_number_objects else "same_kind", copy=copy)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"{name} must be a number, or an array where one is allowed, got {value!r:.60}") from None
    if finite:
        check_entries(name, array, np.isfinite(array), "must be finite")
    return array


class InvalidEntryError(ValueError):
    """An entry of an array is invalid. `args` is `(name, index, value, requirement, advice)`."""

    def __str__(self) -> str:
        name, index, value, requirement, advice = self.args
        entry = f"{name}[{', '.join(map(str, index))}]" if index else name
        message = f"{name} {requirement}, but {entry} is {value:.8g}"
        return f"{message}. {advice}" if advice else message


def check_entries(name: str, values: Any, is_valid: Any, requirement: str, advice: str = "") -> None:
    """Raise an `InvalidEntryError` for the first entry of `values` at which `is_valid` is false.

    Args:
        name: The argument's name.
        values: A number or an array.
        is_valid: Booleans with the shape of `values`.
        requirement: The text that follows the name, such as "must be finite".
        advice: A sentence to end the message with.
    """
    if isinstance(is_valid, np.ndarray | np.bool_):  # the common case, which needs no search for tracers
        if is_valid.all():
            return
    elif is_traced(is_valid) or np.all(is_valid):
        return
    index = np.unravel_index(np.argmin(is_valid), np.shape(is_valid))
    raise InvalidEntryError(name, tuple(map(int, index)), np.asarray(values)[index], requirement, advice)


def to_indices(name: str, value: object, size: int, description: str) -> Any:
    """Return `value` as int32 indices in [0, size). `description` is for the error, as in "a state"."""
    array = to_float_array(name, value)
    is_valid = (array >= 0) & (array < size) & (array % 1 == 0)
    check_entries(name, array, is_valid, f"must be {description} from 0 to {size - 1}")
    return array.astype(np.int32)


def to_distributions(name: str, value: object, shape: tuple[int, ...], zero_row_advice: str = "") -> Any:
    """Return `value` as probability distributions along its last axis, renormalized to sum to 1."""
    array = to_float_array(name, value, finite=False, copy=False)
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape} to match the other arrays, got {array.shape}")
    if not is_traced(array) and not 0 <= array.min() <= array.max() < np.inf:
        check_entries(name, array, to_float_array(name, array) >= 0, "must not be negative")
    sums = array.sum(axis=-1)
    check_entries(f"the sum of {name}", sums, sums != 0, "must be 1", zero_row_advice)
    check_entries(f"the sum of {name}", sums, abs(sums - 1) <= SUM_TOLERANCE, "must be 1")
    return array / sums[..., None]


def check_deterministic(name: str, function: Callable[[], PyTree]) -> PyTree:
    """Call `function` twice, and return its result if the concrete numbers in both results are equal.

    A sample from NumPy's generator would become a constant of the compiled program, shared by all seeds.
    """
    first_result = function()
    second_result = function()
    for first, second in zip(jax.tree.leaves(first_result), jax.tree.leaves(second_result), strict=False):
        is_comparable = not is_traced(first, second) and jnp.issubdtype(jnp.result_type(first), jnp.number)
        if is_comparable and not np.array_equal(first, second, equal_nan=True):
            raise ValueError(
                f"{name} gave two results for one key. Draw with jax.random and that key, not with NumPy"
            )
    return first_result


def check_integer(name: str, value: object, minimum: int = 1, maximum: int = 2**63 - 1) -> int:
    """Return `value` as an int in [least, most]. Floats and bools are errors."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, got {value!r}")
    if int(value) > maximum:
        raise ValueError(f"{name} must be at most {maximum:,}, got {value:,}")
    return int(value)


def check_boolean(name: str, value: object) -> bool:
    """Return `value` as a bool. Only bools, 0 and 1 are accepted, since a string such as "no" is truthy."""
    if not (isinstance(value, numbers.Integral | np.bool_) and value in (0, 1)):
        raise ValueError(f"{name} must be True or False, got {value!r:.60}")
    return bool(value)


def make_read_only(value: Any) -> Any:
    """Return a read-only view of a NumPy array, and any other value unchanged.

    An in-place write would be lost, or would leave the values computed from the array stale.
    """
    if isinstance(value, np.ndarray) and value.flags.writeable:
        value = value.view()
        value.flags.writeable = False
    return value


def make_unknown_name_error(category: str, name: str, valid_names: Iterable[str]) -> ValueError:
    """Return the error for a `name` that is not in `valid_names`. It suggests the closest valid name."""
    valid_names = list(valid_names)
    close_matches = difflib.get_close_matches(str(name), valid_names, n=1, cutoff=0.4)
    hint = f" Did you mean {close_matches[0]!r}?" if close_matches else ""
    return ValueError(f"Unknown {category} {name!r}.{hint} Valid names: {', '.join(valid_names) or 'none'}")
