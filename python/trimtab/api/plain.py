"""A script's values as a JSON file would hold them."""

import os
from collections.abc import Mapping
from enum import Enum
from typing import Any

from trimtab.errors import InputError


def plain(value: Any, name: str) -> Any:
    if isinstance(value, Enum):
        return plain(value.value, name)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {str(key): plain(item, f"{name}'s {key}") for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(plain(item, name) for item in value)
    if isinstance(value, list | tuple):
        return [plain(item, name) for item in value]
    if type(value).__name__ == "dtype":  # torch's
        return str(value).removeprefix("torch.")
    if hasattr(value, "tolist"):  # NumPy's numbers
        return value.tolist()
    if hasattr(value, "to_dict"):
        return plain(value.to_dict(), name)
    raise InputError(f"{name} is a {type(value).__name__}; give text, a number, a list or a dict")
