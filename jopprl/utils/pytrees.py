"""Frozen dataclasses that are pytrees, with fields that declare their valid ranges."""

import dataclasses
import enum
import inspect
import math
import os
import sys
import types
import typing
from collections.abc import Iterable
from typing import Any, Self, dataclass_transform

import jax
import numpy as np

from jopprl.utils import validation

# From Python 3.14, an annotation may be a forward reference. 3 is `annotationlib.Format.FORWARDREF`.
_ALLOW_FORWARD_REFERENCES: dict[str, Any] = {"format": 3} if sys.version_info >= (3, 14) else {}
_MAX_REPR_ARRAY_SIZE = 8

#: The name and value of each static field. This is the auxiliary data of a flattened record.
type _StaticItems = tuple[tuple[str, Any], ...]


@dataclasses.dataclass(frozen=True)
class Range:
    """The interval of valid values of a hyperparameter. It excludes `low` if `open_low` is true."""

    low: float = -math.inf
    high: float = math.inf
    open_low: bool = False

    def check_value(self, name: str, value: object) -> Any:
        """Return `value` as a float or a read-only float array. Raise a ValueError if it is out of range."""
        array = validation.to_float_array(name, value)
        satisfies_low = array > self.low if self.open_low else array >= self.low
        validation.check_entries(name, array, satisfies_low & (array <= self.high), f"must be {self}")
        if isinstance(array, np.ndarray) and array.ndim == 0:
            return float(array)
        return validation.make_read_only(array)

    def __str__(self) -> str:
        if self.high == math.inf:
            return f"{'above' if self.open_low else 'at least'} {self.low:g}"
        return f"in {'(' if self.open_low else '['}{self.low:g}, {self.high:g}]"


def field(
    default: Any = dataclasses.MISSING,
    *,
    low: float = -math.inf,
    high: float = math.inf,
    open_low: bool = False,
    static: bool = False,
    smooth: bool = True,
    tunable: bool = True,
) -> Any:
    """Declare a hyperparameter and its valid range, which both validation and tuning use.

    Args:
        default: The default value.
        low: The minimum value.
        high: The maximum value.
        open_low: Whether `low` itself is excluded.
        static: Whether the value is a compile-time constant, and not a pytree leaf. Fields annotated `int`,
            `bool`, `str` or `Literal`, with or without `| None`, are always static.
        smooth: False if the value acts through a comparison, so that backpropagation gives no gradient for it.
        tunable: False to exclude the field from tuning, and from the gradient with respect to a whole agent.

    >>> class MyAgent(jp.UCRL2):
    ...     decay: float = jp.field(0.5, low=0, high=1)
    >>> MyAgent(decay=2)
    Traceback (most recent call last):
    jopprl.utils.validation.InvalidEntryError: decay must be in [0, 1], but decay is 2
    """
    metadata = {"range": Range(low, high, open_low), "static": static, "smooth": smooth, "tunable": tunable}
    return dataclasses.field(default=default, metadata=metadata)


def _resolve_annotation(annotation: object, module_name: str) -> list[Any]:
    """Return the members of a union annotation, or else its one type. An unresolvable annotation gives `[Any]`."""
    owner = types.SimpleNamespace(__annotations__={"field": annotation})
    namespace = vars(typing) | getattr(sys.modules.get(module_name), "__dict__", {})
    try:
        resolved = typing.get_type_hints(owner, namespace)["field"]
    except Exception:  # a postponed annotation is an arbitrary expression
        return [Any]
    is_union = typing.get_origin(resolved) in (typing.Union, types.UnionType)
    return list(typing.get_args(resolved)) if is_union else [resolved]


def _is_discrete(field_type: object) -> bool:
    is_choice = typing.get_origin(field_type) is typing.Literal or isinstance(field_type, enum.EnumType)
    return is_choice or field_type in (int, bool, str, types.NoneType)


def _declare_fields(cls: Any) -> None:
    """Make `cls` a frozen dataclass, and set its `_field_types`.

    A new default for an inherited field needs no annotation, and keeps the field's range.
    """
    own_annotations = inspect.get_annotations(cls, **_ALLOW_FORWARD_REFERENCES)
    inherited_fields: dict[str, dataclasses.Field] = {}
    inherited_types: dict[str, list[Any]] = {}
    for base in reversed(cls.__mro__[1:]):
        if dataclasses.is_dataclass(base):
            inherited_fields |= {base_field.name: base_field for base_field in dataclasses.fields(base)}
            inherited_types |= getattr(base, "_field_types", {})

    overridden_annotations = {}
    for name, inherited_field in inherited_fields.items():
        default = getattr(cls, name, inherited_field.default)
        if default is not inherited_field.default:
            overridden_annotations[name] = inherited_field.type
            if not isinstance(default, dataclasses.Field):
                setattr(cls, name, dataclasses.field(default=default, metadata=inherited_field.metadata))
    cls.__annotations__ = overridden_annotations | own_annotations
    dataclasses.dataclass(cls, frozen=True, eq=False, repr=False, init="__init__" not in vars(cls))

    cls._field_types = {}
    for declared_field in dataclasses.fields(cls):
        name = declared_field.name
        if name in inherited_types and name not in own_annotations:
            cls._field_types[name] = inherited_types[name]
        else:
            cls._field_types[name] = _resolve_annotation(declared_field.type, cls.__module__)


def _register_pytree(cls: "type[Record]") -> None:
    """Register `cls` with JAX. A field is static by its declaration, or if its value is a non-pytree callable."""
    is_declared_static = {}
    for declared_field in dataclasses.fields(cls):
        is_discrete = all(map(_is_discrete, cls._field_types[declared_field.name]))
        is_declared_static[declared_field.name] = declared_field.metadata.get("static") or is_discrete

    def flatten_record(record: Record) -> tuple[list, _StaticItems]:
        children = []
        static_items = []
        for name, is_static in is_declared_static.items():
            value = getattr(record, name)
            if is_static or (callable(value) and jax.tree_util.all_leaves([value])):
                static_items.append((name, value))
            else:
                children.append(value)
        return children, tuple(static_items)

    def flatten_record_with_keys(record: Record) -> tuple[list, _StaticItems]:
        children, static_items = flatten_record(record)
        static_values = dict(static_items)
        keys = [jax.tree_util.GetAttrKey(name) for name in is_declared_static if name not in static_values]
        return list(zip(keys, children, strict=True)), static_items

    def unflatten_record(static_items: _StaticItems, children: Iterable) -> Record:
        values = dict(static_items)
        child_names = [name for name in is_declared_static if name not in values]
        values.update(zip(child_names, children, strict=True))
        return create_unchecked(cls, **values)

    jax.tree_util.register_pytree_with_keys(cls, flatten_record_with_keys, unflatten_record, flatten_record)


@dataclass_transform(frozen_default=True)
class Record:
    """A frozen dataclass and pytree. Floats and arrays are leaves; integers, choices and functions are static."""

    __dataclass_fields__: typing.ClassVar[dict[str, dataclasses.Field]]
    _field_types: typing.ClassVar[dict[str, list[Any]]] = {}  # the types that each field's annotation allows

    def __init_subclass__(cls) -> None:
        _declare_fields(cls)
        _register_pytree(cls)

    def __getstate__(self) -> dict[str, Any]:
        """Return only the fields, so that a copy has no cached values."""
        return {name: getattr(self, name) for name in self._field_types}

    def __setstate__(self, values: dict[str, Any]) -> None:
        vars(self).update({name: validation.make_read_only(value) for name, value in values.items()})


def create_unchecked[T: Record](record_type: type[T], /, **values: Any) -> T:
    """Create a record without its constructor: a gradient or a batch of records need not satisfy the ranges."""
    record = object.__new__(record_type)
    record.__setstate__(values)
    return record


def replace_fields[T: Record](record: T, /, **changes: Any) -> T:
    """Return a copy of `record` with some fields changed, without validation."""
    return create_unchecked(type(record), **record.__getstate__() | changes)


class Settings(Record):
    """A record that users construct. Its fields are validated, and nested fields are accessible by name."""

    def __post_init__(self) -> None:
        for declared_field in dataclasses.fields(self):
            name = declared_field.name
            vars(self)[name] = _check_field(declared_field, getattr(self, name), self._field_types[name])

    def settings(self) -> dict[str, Any]:
        """Return every field by name, with each nested `Settings` replaced by its own fields."""
        nested_values: dict[str, Any] = {}
        own_values = {}
        for name in self._field_types:
            value = getattr(self, name)
            if isinstance(value, Settings):
                nested_values |= value.settings()
            else:
                own_values[name] = value
        return nested_values | own_values

    def _get_replaceable_names(self) -> set[str]:
        """Return the keywords that `replace` accepts: the names of all fields, at any depth."""
        names = set(self._field_types)
        for value in self.__getstate__().values():
            if isinstance(value, Settings):
                names |= value._get_replaceable_names()
        return names

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy with some fields changed. A keyword may name a field of a nested record.

        >>> jp.OppUCRL2().replace(scale=0.1, l_max=80)
        Opportunistic(UCRL2(scale=0.1, delta=0.05), l_max=80)
        """
        new_values = {name: changes.pop(name) for name in self._field_types if name in changes}
        for name in self._field_types:
            value = new_values.get(name, getattr(self, name))
            if isinstance(value, Settings):
                nested_names = changes.keys() & value._get_replaceable_names()
                if nested_names:
                    new_values[name] = value.replace(**{key: changes.pop(key) for key in nested_names})
        if changes:
            raise validation.make_unknown_name_error("setting", next(iter(changes)), self.settings())
        return dataclasses.replace(self, **new_values)

    def __eq__(self, other: object) -> bool:
        leaves, treedef = jax.tree.flatten(self)
        other_leaves, other_treedef = jax.tree.flatten(other)
        return treedef == other_treedef and all(map(np.array_equal, leaves, other_leaves))  # type: ignore[operator]

    def __hash__(self) -> int:
        return hash(jax.tree.structure(self))

    def __repr__(self) -> str:
        arguments = []
        for declared_field in dataclasses.fields(self):
            value = getattr(self, declared_field.name)
            if isinstance(value, Settings) and declared_field.default is dataclasses.MISSING:
                arguments.append(repr(value))
            elif value is not None and value is not False:
                arguments.append(f"{declared_field.name}={_format_value(value)}")
        return f"{type(self).__name__}({', '.join(arguments)})"


def _check_field(declared_field: dataclasses.Field, value: object, field_types: list[Any]) -> Any:
    """Return the validated and converted value of a field whose annotation allows `field_types`."""
    name = declared_field.name
    valid_range = declared_field.metadata.get("range", Range())
    if value is None and (types.NoneType in field_types or declared_field.default is None):
        return None
    if all(map(_is_discrete, field_types)):
        return _check_discrete_value(name, value, field_types, valid_range)
    if declared_field.metadata.get("static") or callable(value) or _holds_records(value):
        return value

    checked_value = valid_range.check_value(name, value)
    is_scalar_field = set(field_types) <= {float, int, types.NoneType}
    if is_scalar_field and np.ndim(checked_value):
        raise ValueError(f"{name} must be one number. To try several, use jp.sweep or jax.vmap")
    return checked_value


def _holds_records(value: object) -> bool:
    """Whether `value` is a record, a dict or a sequence that contains a record, and so is not a numeric array."""
    if isinstance(value, tuple | list):
        return any(map(_holds_records, value))
    return isinstance(value, Record | dict)


def _check_discrete_value(name: str, value: Any, field_types: list[Any], valid_range: Range) -> Any:
    """Return `value` as one of `field_types`, each of which is `int`, `bool`, `str`, None, a literal or an enum."""
    choices: list[Any] = []
    for field_type in field_types:
        choices.extend(field_type if isinstance(field_type, enum.EnumType) else typing.get_args(field_type))

    if str in field_types and isinstance(value, str | os.PathLike):
        return value
    if np.ndim(value) == 0 and value in choices:
        return choices[choices.index(value)]
    if bool in field_types and (int not in field_types or isinstance(value, bool)):
        return validation.check_boolean(name, value)
    if int in field_types:
        number = valid_range.check_value(name, value)
        if not isinstance(number, float) or number % 1:
            raise ValueError(f"{name} must be a whole number, got {value!r:.60}")
        return int(value)
    if choices:
        raise validation.make_unknown_name_error(name, value, map(str, choices))
    raise ValueError(f"{name} must be a string, got {value!r:.60}")


def _format_value(value: object) -> str:
    """Return a short form of a field's value for `repr`."""
    if inspect.isfunction(value):
        return value.__name__
    if not isinstance(value, float | np.number | np.ndarray | jax.Array) or validation.is_traced(value):
        return repr(value)
    if np.size(value) > _MAX_REPR_ARRAY_SIZE:
        return f"<{np.size(value):,} values>"
    entries = ", ".join(f"{number:.4g}" for number in np.ravel(value))
    return f"[{entries}]" if np.ndim(value) else entries
