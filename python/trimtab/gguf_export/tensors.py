"""Tensors that are read from safetensors files a piece at a time, when they are written."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from trimtab.errors import InputError, reason_of

Array = NDArray[Any]
Shape = tuple[int, ...]

_PIECE = 2**20  # elements
_STORED = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}


@dataclass(frozen=True)
class Tensor:
    shape: Shape
    pieces: Callable[[], Iterator[Array]]  # in fp32 and in order, each of whole rows

    @staticmethod
    def of(values: Array | Sequence[float]) -> "Tensor":
        array = np.asarray(values, np.float32)
        return Tensor(array.shape, lambda: iter([array]))

    def map(self, function: Callable[[Array], Array]) -> "Tensor":
        return Tensor(self.shape, lambda: map(function, self.pieces()))

    def shaped(self, *shape: int) -> "Tensor":
        return Tensor(shape, self.pieces)

    def columns(self, chosen: slice) -> "Tensor":
        width = len(range(self.shape[-1])[chosen])
        return self.map(lambda rows: rows[:, chosen]).shaped(*self.shape[:-1], width)

    def transposed(self) -> "Tensor":
        """A matrix, which this holds whole."""

        def pieces() -> Iterator[Array]:
            whole = np.concatenate(list(self.pieces())).T
            step = max(1, _PIECE // whole.shape[1])
            for first in range(0, len(whole), step):
                yield np.ascontiguousarray(whole[first : first + step])

        return Tensor(self.shape[::-1], pieces)

    def equals(self, other: "Tensor") -> bool:
        return all(map(np.array_equal, self.pieces(), other.pieces()))


def stack(parts: Sequence[Tensor]) -> Tensor:
    shape = (len(parts), *parts[0].shape)
    return Tensor(shape, lambda: (piece for part in parts for piece in part.pieces()))


@dataclass(frozen=True)
class Stored:
    """A tensor in a file. A vector's rows are its elements, and a stack's those of its matrices."""

    path: str
    offset: int
    dtype: str
    shape: Shape

    def whole(self) -> Tensor:
        rows = math.prod(self.shape[:-1]) if len(self.shape) > 1 else self.shape[0]
        return self.rows(range(rows)).shaped(*self.shape)

    def rows(self, indices: Array | range) -> Tensor:
        row = self.shape[1:][-1:]
        return Tensor((len(indices), *row), lambda: self._read(indices, math.prod(row)))

    def _read(self, indices: Array | range, width: int) -> Iterator[Array]:
        dtype, step = np.dtype(_STORED[self.dtype]), max(1, _PIECE // width)
        size = width * dtype.itemsize
        with Path(self.path).open("rb") as file:  # mapped pages would count as resident memory
            for first in range(0, len(indices), step):
                chosen, data = np.asarray(indices[first : first + step]), bytearray()
                for run in np.split(chosen, np.flatnonzero(np.diff(chosen) != 1) + 1):
                    file.seek(self.offset + int(run[0]) * size)
                    data += file.read(len(run) * size)
                values = np.frombuffer(data, dtype).reshape(len(chosen), width)
                if self.dtype == "BF16":
                    yield (values.astype(np.uint32) << 16).view(np.float32)
                else:
                    yield values.astype(np.float32)


def read_headers(paths: Sequence[str]) -> dict[str, Stored]:
    found = {}
    for path in paths:
        try:
            with safe_open(path, "numpy"):  # which checks the header against the file
                pass
        except SafetensorError as error:
            raise InputError(
                f"{path} cannot be read ({reason_of(error)}); download or copy it again"
            ) from None
        with Path(path).open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
        header.pop("__metadata__", None)
        for name, entry in header.items():
            offset = start + entry["data_offsets"][0]
            found[name] = Stored(path, offset, entry["dtype"], tuple(entry["shape"]))
    return found


def is_readable(stored: Stored) -> bool:
    return stored.dtype in _STORED
