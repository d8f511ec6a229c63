"""Writes the GGUF file, with a piece of one tensor in memory at a time."""

import math
import shutil
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from trimtab.errors import InputError, TrimtabError, writing
from trimtab.gguf_export.layout import Layout
from trimtab.gguf_export.tensors import Array, Shape
from trimtab.host.terminal import size_text

Type = gguf.GGMLQuantizationType

# Matrices that llama.cpp needs in fp32, or that are small and decide much.
_EXACT = ("ffn_gate_inp", "position_embd", "ssm_conv1d", "shortconv.conv")
_TABLES = ("token_embd.weight", "output.weight", "per_layer_token_embd.weight")


def _type_of(name: str, shape: Shape, quantization: str) -> Any:
    if len(shape) < 2 or not name.endswith(".weight") or name[:-7].endswith(_EXACT):
        return Type.F32
    wanted = Type[quantization.upper()]
    block, _ = gguf.GGML_QUANT_SIZES[wanted]
    if shape[-1] % block:
        return Type.F16
    return Type.Q8_0 if block > 1 and name in _TABLES else wanted


def _bytes_of(shape: Shape, kind: Any) -> int:
    block, size = gguf.GGML_QUANT_SIZES[kind]
    return int(math.prod(shape) // block * size)


def _add_key(writer: Any, key: str, value: Any) -> None:
    kind = gguf.GGUFValueType
    writer.add_key_value(key, value, kind.UINT32 if type(value) is int else kind.get_type(value))


def write(path: Path, model: Layout, vocabulary: dict[str, Any], quantization: str) -> None:
    writer = gguf.GGUFWriter(path, model.architecture)
    file_type = "ALL_F32" if quantization == "f32" else f"MOSTLY_{quantization.upper()}"
    writer.add_type(gguf.GGUFType.MODEL)
    writer.add_file_type(gguf.LlamaFileType[file_type])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in model.keys.items():
        _add_key(writer, f"{model.architecture}.{key}", value)
    for key, value in vocabulary.items():
        _add_key(writer, key, value)
    types = {name: _type_of(name, one.shape, quantization) for name, one in model.tensors.items()}
    sizes = {name: _bytes_of(one.shape, types[name]) for name, one in model.tensors.items()}
    for name, tensor in model.tensors.items():
        writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), sizes[name], types[name])
    _require_room(path.parent, sum(sizes.values()))

    with writing(path):
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            (file,) = writer.fout
            for name, tensor in model.tensors.items():
                writer.write_padding(file, file.tell())
                start = file.tell()
                for piece in tensor.pieces():
                    file.write(_encoded(piece, types[name], name, model.source.name))
                assert file.tell() - start == sizes[name], name
            writer.write_padding(file, file.tell())
        finally:
            writer.close()


def _encoded(piece: Array, kind: Any, name: str, owner: str) -> bytes:
    largest = np.abs(piece).max()
    if not np.isfinite(largest):
        raise InputError(f"{owner} has NaN or infinity in {name}; export an earlier checkpoint")
    if kind not in (Type.F32, Type.BF16) and largest > np.finfo(np.float16).max:
        raise InputError(f"{name} of {owner} is too large for fp16; use --quantization bf16")
    return bytes(gguf.quantize(np.ascontiguousarray(piece), kind).tobytes())


def _require_room(folder: Path, size: int) -> None:
    if size > (free := shutil.disk_usage(folder).free):
        raise TrimtabError(
            f"the GGUF file will need {size_text(size)}, but {size_text(free)} is free; "
            "make room or choose another output_dir"
        )
