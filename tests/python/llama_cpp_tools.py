"""Runs GGUF files in llama.cpp, which LLAMA_CPP names the folder of, or which is on PATH.

Its library is called in a process of its own, as it brings its own OpenMP and may abort.
"""

import contextlib
import ctypes
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import numpy as np

_OPAQUE = ctypes.c_int32 * 128  # larger than either struct of parameters


def program(name):
    """The path of one of llama.cpp's programs. Without it, the test is skipped."""
    import pytest

    folder = os.environ.get("LLAMA_CPP")
    found = shutil.which(name, path=f"{folder}/bin:{folder}" if folder else None)
    if found is None:
        pytest.skip(f"{name} is absent; see tests/install_llama_cpp.sh, and set LLAMA_CPP")
    return Path(found)


def _library():
    import pytest

    prefix = program("llama-server").resolve().parents[1]
    if not all((prefix / name).is_file() for name in ("lib/libllama.so", "include/llama.h")):
        pytest.skip(f"the llama.cpp in {prefix} lacks its library or header")
    return prefix / "lib/libllama.so"


def _ask(path, **request):
    command = [sys.executable, __file__, _library(), path]
    done = subprocess.run(command, input=json.dumps(request), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    return json.loads(done.stdout)


def logits(path, ids, context=256):
    """For each token, with the cache in fp32."""
    return np.array(_ask(path, ids=ids, context=context), np.float32)


def vocabulary(path, texts):
    """`ids` has each text's tokens as a prompt, `texts` has these decoded, and `stops` the ends."""
    return _ask(path, texts=texts)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextlib.contextmanager
def serving(command, port, ready, environment=None):
    """Gives a function that posts to a server on this machine, once its route `ready` answers."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(route, **body):
        data = json.dumps(body).encode() if body else None
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"http://127.0.0.1:{port}/{route}", data, headers)
        with opener.open(request, timeout=300) as reply:
            return json.load(reply)

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=environment, **quiet) as process:
        try:
            for _ in range(2400):
                assert process.poll() is None, f"{command[0]} ended before it was ready"
                with contextlib.suppress(OSError):
                    post(ready)
                    break
                time.sleep(0.05)
            yield post
        finally:
            process.terminate()


def server(path, *options):
    """A llama-server of the file, as `serving` gives it."""
    port = free_port()
    command = [program("llama-server"), "-m", path, "--host", "127.0.0.1", "--port", str(port)]
    command += ["-t", "1", "-c", "512", "-np", "1", "--no-warmup", "--fit", "off", *options]
    return serving(command, port, "health")


class _Batch(ctypes.Structure):
    _fields_ = [("count", ctypes.c_int32), ("fields", ctypes.c_void_p * 6)]


class _Parameters(ctypes.Structure):
    _fields_ = [("words", _OPAQUE)]


def _offsets(library, struct):
    """Where a struct's fields lie, in 32-bit words, by the installed header."""
    header = (Path(library).parents[1] / "include/llama.h").read_text()
    body = re.sub("//.*", "", header).split(f"struct {struct} {{")[1].split("};")[0]
    found, offset = {}, 0
    for field in filter(str.strip, body.split(";")):
        size = 8 if re.search(r"\*|callback |size_t", field) else 1 if "bool " in field else 4
        offset += -offset % size
        found[field.split()[-1]] = offset // 4
        offset += size
    return found


def _serve(library, path, ids=None, context=None, texts=None):
    llama = ctypes.CDLL(library)

    def call(name, result, *arguments):
        function = getattr(llama, f"llama_{name}")
        function.restype = result
        value = function(*arguments)
        if result is not ctypes.c_void_p:
            return value
        assert value, f"llama_{name} failed"
        return ctypes.c_void_p(value)

    call("backend_init", None)
    parameters = call("model_default_params", _Parameters)
    parameters.words[_offsets(library, "llama_model_params")["n_gpu_layers"]] = 0
    model = call("model_load_from_file", ctypes.c_void_p, path.encode(), parameters)
    words = call("model_get_vocab", ctypes.c_void_p, model)
    size = call("vocab_n_tokens", ctypes.c_int32, words)
    if texts is not None:
        tokens, piece = (ctypes.c_int32 * 2**16)(), ctypes.create_string_buffer(1024)

        def encode(text):
            count = call("tokenize", ctypes.c_int32, words, text, len(text), tokens, 2**16, 1, 1)
            return tokens[:count]

        def decode(token):
            count = call("token_to_piece", ctypes.c_int32, words, token, piece, 1024, 0, 1)
            return piece.raw[:count]

        encoded = [encode(text.encode()) for text in texts]
        return {
            "ids": encoded,
            "texts": [b"".join(map(decode, row)).decode() for row in encoded],
            "stops": [i for i in range(size) if call("vocab_is_eog", ctypes.c_bool, words, i)],
        }

    parameters = call("context_default_params", _Parameters)
    offsets = _offsets(library, "llama_context_params")
    settings = {"n_ctx": context, "n_threads": 1, "n_threads_batch": 1}
    for name, value in (settings | {"flash_attn_type": 0, "type_k": 0, "type_v": 0}).items():
        parameters.words[offsets[name]] = value
    state = call("init_from_model", ctypes.c_void_p, model, parameters)
    tokens, wanted = np.array(ids, np.int32), np.ones(len(ids), np.int8)
    batch = _Batch(len(ids), (tokens.ctypes.data, None, None, None, None, wanted.ctypes.data))
    assert call("decode", ctypes.c_int32, state, batch) == 0
    values = call("get_logits", ctypes.POINTER(ctypes.c_float), state)
    return np.ctypeslib.as_array(values, (len(ids), size)).tolist()


if __name__ == "__main__":
    json.dump(_serve(*sys.argv[1:], **json.load(sys.stdin)), sys.stdout)
