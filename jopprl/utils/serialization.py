"""JSON descriptions of agents, problems and processes, and the differences between two descriptions.

A description is `{"class": name, "settings": {...}}` for a built-in record. Any other object has the key `"own"` in
place of `"class"`. Descriptions are stored in users' files, so these keys never change.
"""

import dataclasses
import hashlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jopprl.utils.pytrees import Record
from jopprl.utils.stored_names import get_stored_class_name, get_stored_key, is_built_in

_MAX_INLINE_ARRAY_SIZE = 8  # a hash_large_arrays description has the hash of a larger array


def compute_digest(value: object) -> str:
    """Return a 16-digit hash of an array, or of a value that its `repr` fully determines."""
    if isinstance(value, np.ndarray):
        data_digest = hashlib.sha256(np.ascontiguousarray(value)).hexdigest()[:16]
        value = (str(value.dtype), value.shape, data_digest)
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def has_user_code(value: object) -> bool:
    """Whether `value` contains a function, or a record of a user-defined class."""
    if isinstance(value, Record):
        return not is_built_in(type(value)) or any(
            has_user_code(getattr(value, name)) for name in value.__dataclass_fields__
        )
    if isinstance(value, dict | tuple | list):
        return any(map(has_user_code, value.values() if isinstance(value, dict) else value))
    return callable(value)


def describe_value(value: object, hash_large_arrays: bool = False) -> Any:
    """Return `value` as JSON data. Code is described only by its class name, or as "function".

    If `hash_large_arrays` is true, an array of more than 8 entries is replaced by its hash.
    """
    children = _get_children(value)
    if children is not None:
        class_key = "class" if isinstance(value, Record) and is_built_in(type(value)) else "own"
        settings = {name: describe_value(child, hash_large_arrays) for name, child in children.items()}
        return {class_key: get_stored_class_name(type(value)), "settings": settings}
    if isinstance(value, np.generic | np.ndarray | jax.Array):
        if hash_large_arrays and value.size > _MAX_INLINE_ARRAY_SIZE:
            return f"ndarray #{compute_digest(np.asarray(value))}"
        return value.tolist()
    if value is None or isinstance(value, int | float | str):
        return value

    description: dict[str, Any] = {"own": "function" if callable(value) else type(value).__name__}
    if not jax.tree_util.all_leaves([value]):  # a user-defined pytree
        description["settings"] = describe_value(jax.tree.leaves(value), hash_large_arrays)["settings"]
    return description


def find_differences(stored: Any, current: Any, name: str = "") -> Iterator[str]:
    """Yield a message for each difference between two JSON values. `name` is the path of keys that leads to them.

    A setting that is in only one of two descriptions of a class is not compared.
    """
    stored_value = _get_class_name_or_value(stored)
    current_value = _get_class_name_or_value(current)
    if _is_description(stored) and stored_value == current_value:
        current_settings = current.get("settings", {}) if _is_description(current) else {}
        yield from _compare_shared_keys(stored.get("settings", {}), current_settings, name)
    elif isinstance(stored_value, dict) and isinstance(current_value, dict):
        yield from _compare_shared_keys(stored, current, name)
        if stored.keys() != current.keys():
            yield f"{name or 'it'} has {', '.join(stored)} there, and {', '.join(current)} here"
    elif stored_value != current_value:
        yield f"{name} is {stored_value!r:.60} there, and {current_value!r:.60} here"


def _compare_shared_keys(stored: dict[str, Any], current: dict[str, Any], name: str) -> Iterator[str]:
    for key in stored:
        if key in current:
            yield from find_differences(stored[key], current[key], f"{name} {key}".strip())


def _get_children(value: object) -> dict[str, Any] | None:
    """Return the fields of a record, or the items of a container, by stored key. None for any other value."""
    if isinstance(value, Record):
        names = [field.name for field in dataclasses.fields(value)]
        return {get_stored_key(type(value), name).lstrip("_"): getattr(value, name) for name in names}
    if isinstance(value, dict):
        return {str(key): child for key, child in value.items()}
    if isinstance(value, tuple | list):
        return {str(index): child for index, child in enumerate(value)}
    return None


def _get_class_name_or_value(value: Any) -> Any:
    return value.get("class", value.get("own")) if _is_description(value) else value


def _is_description(value: object) -> bool:
    return isinstance(value, dict) and isinstance(value.get("class", value.get("own")), str)
