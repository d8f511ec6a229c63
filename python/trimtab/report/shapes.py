"""Holds parsed JSON against a dataclass's annotations, so that damage is found where it is read."""

import dataclasses
import functools
import json
import types
import typing
from typing import Any, TypeVar, cast

T = TypeVar("T")

_WANTED = {
    bool: "true or false",
    int: "a whole number, 0 or more",
    float: "a number, 0 or more",
    str: "text",
    list: "a list",
    dict: "an object",
}


class ShapeError(ValueError):
    """Its message names the place within the document."""


def shaped(kind: type[T], value: Any) -> T:
    """Keys that `kind` does not know are passed over."""
    return cast(T, _shaped(kind, value, ""))


def mismatch(place: str, value: Any, wanted: str) -> ShapeError:
    shown = _WANTED[type(value)] if isinstance(value, list | dict) else json.dumps(value)[:40]
    return ShapeError(f"{place} is {shown}, but should be {wanted}")


def _shaped(kind: Any, value: Any, place: str) -> Any:
    if kind is Any:
        return value
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return None if value is None else _shaped(arguments[0], value, place)
    basic = origin or (kind if kind in _WANTED else dict)
    if basic is int and type(value) is float and value.is_integer():
        value = int(value)
    if type(value) not in ((int, float) if basic is float else (basic,)) or (
        basic in (int, float) and not 0 <= value < 2**63
    ):
        raise mismatch(place, value, _WANTED[basic])
    if origin is list:
        return [_shaped(arguments[0], item, f"{place}[{i}]") for i, item in enumerate(value)]
    if origin is dict:
        return {key: _shaped(arguments[1], item, f"{place}.{key}") for key, item in value.items()}
    return value if kind in _WANTED else _record(kind, value, place and f"{place}.")


@functools.cache
def _fields(kind: Any) -> list[tuple[str, Any, bool]]:
    """Each one's name and type, and whether it is required."""
    return [
        (field.name, field.type, field.default is field.default_factory is dataclasses.MISSING)
        for field in dataclasses.fields(kind)
    ]


def _record(kind: Any, values: dict[str, Any], prefix: str) -> Any:
    found = {}
    for name, field_kind, required in _fields(kind):
        if name in values and (required or values[name] is not None):
            found[name] = _shaped(field_kind, values[name], prefix + name)
        elif required:
            raise ShapeError(f"{prefix}{name} is missing")
    try:
        return kind(**found)
    except ShapeError as error:
        raise ShapeError(f"{prefix}{error}") from None
