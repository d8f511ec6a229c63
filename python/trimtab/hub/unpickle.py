"""Writes the tensors of a .bin file as safetensors. Runs in a child process."""

import ctypes
import json
import mmap
import pickle
import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from trimtab.errors import InputError, reason_of, writing
from trimtab.host import child
from trimtab.host.bounded import bounded
from trimtab.host.files import sync

_PIECE = 2**20  # elements
_GROWTH = 4  # times its own size that a file's tensors may take, since shared ones are written out
_DTYPES = {
    **{"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "bool": "BOOL"},
    **{"int64": "I64", "int32": "I32", "int16": "I16", "int8": "I8", "uint8": "U8"},
}


def convert(source: str, destination: str) -> None:
    child.unhide_torch()
    import torch

    path = Path(source)
    tensors = _load(path)
    header = _header(path, tensors)
    mappings = _mappings_of(path)
    staging = torch.empty(_PIECE * 8, dtype=torch.uint8)
    with writing(destination), Path(destination).open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for tensor in tensors.values():
            for piece in _pieces(tensor.detach()):
                staged = staging[: piece.numel() * piece.element_size()]
                staged.view(piece.dtype).view(piece.shape).copy_(piece)
                file.write(staged.numpy())
                for start, size in mappings:  # pages that were read would stay resident
                    ctypes.CDLL(None).madvise(start, size, mmap.MADV_DONTNEED)
    sync(Path(destination))


def _load(path: Path) -> dict[str, Any]:
    import torch

    size = path.stat().st_size
    try:
        with bounded(2 + size / 50e6, 2 * size + 2**29), warnings.catch_warnings(action="ignore"):
            content = torch.load(path, "cpu", weights_only=True, mmap=_can_be_mapped(path))
    except PermissionError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except Exception as error:  # a damaged pickle can raise any
        if not isinstance(error, pickle.UnpicklingError):
            reason = reason_of(error).partition(". ")[0]
        elif called := re.search(r"GLOBAL (\S{1,100})", str(error)):
            raise InputError(
                f"{path} would run code ({called[1]}) when it is loaded, so it is not read; use a "
                "file that holds only tensors, as save_pretrained writes it"
            ) from None
        else:
            reason = "it is not in torch.save's usual format; a clone without Git LFS has pointers"
        raise InputError(f"{path} cannot be read ({reason}); download or copy it again") from None
    entries = content.items() if isinstance(content, dict) else ()
    tensors = {k: v for k, v in entries if isinstance(k, str) and isinstance(v, torch.Tensor)}
    if not tensors:
        raise InputError(f"{path} holds no tensors by name; save the model with save_pretrained")
    return tensors


def _can_be_mapped(path: Path) -> bool:
    """Not in the format before torch 1.6, nor where the stored bytes are not the tensors' own."""
    with path.open("rb") as file:
        if file.read(4) != b"PK\x03\x04":
            return False
    with zipfile.ZipFile(path) as archive:
        return all(
            entry.compress_type == zipfile.ZIP_STORED
            and not (entry.filename.endswith("/byteorder") and entry.file_size == len("big"))
            for entry in archive.infolist()
        )


def _header(path: Path, tensors: dict[str, Any]) -> bytes:
    import torch

    entries: dict[str, Any] = {}
    end = 0
    for name, tensor in tensors.items():
        dtype = _DTYPES.get(str(tensor.dtype).removeprefix("torch."))
        if dtype is None or tensor.layout != torch.strided or not tensor.is_cpu:
            raise InputError(
                f"{path}: {name[:200]} is not a plain tensor of numbers; use the original weights"
            )
        start, end = end, end + tensor.numel() * tensor.element_size()
        entries[name] = {"dtype": dtype, "shape": list(tensor.shape), "data_offsets": [start, end]}
    if end > _GROWTH * path.stat().st_size:
        raise InputError(
            f"{path} describes {end:,} bytes of tensors, over the limit of {_GROWTH} times its own "
            "size; download or copy it again"
        )
    return json.dumps(entries).encode()


def _pieces(tensor: Any) -> Iterator[Any]:
    """In the order of its elements, whatever its strides."""
    if tensor.numel() > _PIECE:
        for rows in tensor.split(max(1, _PIECE // tensor[0].numel())):
            yield from _pieces(rows.squeeze(0))
    elif tensor.numel():
        yield tensor


def _mappings_of(path: Path) -> list[tuple[ctypes.c_void_p, ctypes.c_size_t]]:
    name = b" " + bytes(path.resolve())
    lines = Path("/proc/self/maps").read_bytes().splitlines()
    spans = (line.split()[0].split(b"-") for line in lines if line.endswith(name))
    return [
        (ctypes.c_void_p(int(start, 16)), ctypes.c_size_t(int(end, 16) - int(start, 16)))
        for start, end in spans
    ]
