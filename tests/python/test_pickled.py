"""Weights and adapters in .bin files."""

import collections
import json
import os
import pickle
import shutil
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file

from reference import load, make_adapter
from support import weights_of
from trimtab import hub
from trimtab.errors import InputError
from trimtab.hub import pickled, unpickle

pytestmark = pytest.mark.real_children


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TRIMTAB_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "weights"


def same(path, tensors):
    torch.testing.assert_close(load_file(path), tensors, rtol=0, atol=0)


@pytest.mark.parametrize("form", ["one file", "old format", "shards"])
def test_a_run_is_that_of_safetensors(trimtab, children, job, tmp_path, form):
    source = job["model_name_or_path"]
    adapter = make_adapter(source, tmp_path / "adapter")
    expected = weights_of(trimtab.train(job, adapter_name_or_path=adapter))

    model = shutil.copytree(source, tmp_path / "model", ignore=shutil.ignore_patterns("model.*"))
    tensors = load(source).state_dict()  # with the tied head
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(10)
    tensors["model.position_ids"] = torch.arange(9)[None]
    zipped = {"_use_new_zipfile_serialization": form != "old format"}
    if form == "shards":
        shards = {name: f"pytorch_model-{i % 2}.bin" for i, name in enumerate(tensors)}
        (model / hub.PICKLED_INDEX).write_text(json.dumps({"weight_map": shards}))
        for shard in set(shards.values()):
            torch.save({k: v for k, v in tensors.items() if shards[k] == shard}, model / shard)
    else:
        torch.save(tensors, model / "pytorch_model.bin", **zipped)
    factors = load_file(adapter / hub.ADAPTER_WEIGHTS)
    torch.save(factors, adapter / "adapter_model.bin", **zipped)
    (adapter / hub.ADAPTER_WEIGHTS).unlink()
    before = {*model.iterdir(), *adapter.iterdir()}

    job |= {"model_name_or_path": model, "adapter_name_or_path": adapter}
    assert weights_of(trimtab.train(job, output_dir=tmp_path / "of-bin")) == expected
    assert children.count("convert") == 2 + (form == "shards")
    assert {*model.iterdir(), *adapter.iterdir()} == before


@pytest.mark.parametrize("compressed", [False, True])
def test_any_layout_of_tensors(children, monkeypatch, tmp_path, compressed):
    monkeypatch.setattr(unpickle, "_PIECE", 7)
    flat = torch.randn(4000, generator=torch.Generator().manual_seed(0))
    tensors = {
        "transposed": flat[:600].view(20, 30).T,
        "view": flat[100:400:3],
        "cube": flat[:360].view(3, 4, 30).bfloat16(),
        "parameter": torch.nn.Parameter(flat[:6].half()),
        "mask": flat[:9].view(1, 1, 3, 3) > 0,
        "scalar": torch.tensor(-1e4),
        "empty": flat[:0],
    }
    torch.save(tensors | {"step": 3}, path := tmp_path / "a.bin")
    if compressed:
        with zipfile.ZipFile(path) as old:
            entries = {name: old.read(name) for name in old.namelist()}
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
            for name, data in entries.items():
                new.writestr(name, data)
    same(pickled.as_safetensors(path), tensors)


def test_a_conversion_is_made_once_and_never_used_stale(children, cache, tmp_path):
    path, ones, twos = tmp_path / "a.bin", {"a": torch.ones(9)}, {"a": torch.full([9], 2.0)}
    torch.save(ones, path)
    with pytest.raises(InputError):
        pickled.as_safetensors(path, convert=False)
    with ThreadPoolExecutor(3) as ranks:
        (first,) = set(ranks.map(pickled.as_safetensors, [path] * 3))
    assert children == ["convert"]

    status = path.stat()
    while path.stat().st_ctime_ns == status.st_ctime_ns:
        torch.save(twos, path)
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    same(second := pickled.as_safetensors(path), twos)
    same(first, ones)  # which a run still uses
    pickled._in_use.pop(first).close()

    for damage in (lambda: os.truncate(second, 20), (second.parent / "record.json").unlink):
        damage()  # as a crash and a kill leave it
        same(pickled.as_safetensors(path), twos)
    assert {entry.name for entry in cache.iterdir()} == {"lock", second.parent.name}


def test_without_a_cache(children, cache, monkeypatch, tmp_path):
    monkeypatch.setenv("TRIMTAB_CACHE", "off")
    torch.save({"a": torch.ones(9)}, tmp_path / "a.bin")
    same(pickled.as_safetensors(tmp_path / "a.bin"), {"a": torch.ones(9)})
    assert list(tmp_path.iterdir()) == [tmp_path / "a.bin"]


class Calls:
    def __init__(self, *call):
        self._call = call

    def __reduce__(self):
        return self._call


@pytest.mark.parametrize("zipped", [True, False])
def test_a_pickle_runs_no_code(trimtab, children, cache, job, monkeypatch, tmp_path, zipped):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    model = tmp_path / "model"
    shutil.copytree(job["model_name_or_path"], model, ignore=shutil.ignore_patterns("model.*"))
    content = {"a": Calls(os.mkdir, (str(tmp_path / "ran"),))}
    torch.save(content, model / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    job["model_name_or_path"] = model
    trimtab.refuses("train", job, "pytorch_model.bin would run code (posix.mkdir)")
    assert not (tmp_path / "ran").exists()
    assert [entry.name for entry in cache.iterdir()] == ["lock"]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (b"", "cannot be read"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"PK\x03\x04 and no more", "cannot be read"),
        ({"state_dict": {"a": torch.ones(1)}}, "holds no tensors by name"),
        ({"a": torch.ones(1).expand(2**20, 2**20)}, "over the limit of 4 times"),
        ({"a": torch.ones(3).to_sparse()}, "a is not a plain tensor"),
        ({"a": Calls(bytearray, (2**31,))}, r"cannot be read \(MemoryError"),
    ],
    ids=["empty", "pointer", "cut", "nested", "expanding", "sparse", "allocating"],
)
def test_bad_files(children, tmp_path, content, expected):
    path = tmp_path / "a.bin"
    path.write_bytes(content) if isinstance(content, bytes) else torch.save(content, path)
    with pytest.raises(InputError, match=expected):
        pickled.as_safetensors(path)


def test_a_pickle_that_never_ends(tmp_path):
    key = ()
    for _ in range(80):  # whose hash takes 2^80 steps
        key = (key, key)
    content = Calls(collections.OrderedDict, ([(key, 0)],))
    (tmp_path / "a.bin").write_bytes(pickle.dumps(content, protocol=2))
    with pytest.raises(InputError, match="takes more time or memory"):
        pickled.as_safetensors(tmp_path / "a.bin")


GROWTH = """
import sys, torch
from trimtab.hub import unpickle

def peak():
    return next(int(line.split()[1]) for line in open("/proc/self/status") if "VmHWM" in line)

before = peak()
unpickle.convert(*sys.argv[1:])
print((peak() - before) * 1024)
"""


def test_a_conversion_does_not_hold_the_file_in_memory(tmp_path):
    torch.save({"a": torch.zeros(2**15, 2**10)}, tmp_path / "a.bin")
    command = [sys.executable, "-c", GROWTH, tmp_path / "a.bin", tmp_path / "a.safetensors"]
    grown = int(subprocess.run(command, capture_output=True, check=True).stdout)
    print(f"{grown / 2**20:.0f} MiB")
    assert grown < (tmp_path / "a.safetensors").stat().st_size / 2


@pytest.mark.parametrize(
    "name",
    ["../a.safetensors", "/a.safetensors", "manifest.json", "a.bin", "", 3, "a" * 9000],
    ids=lambda name: str(name)[:20],
)
def test_an_index_names_only_its_own_shards(tmp_path, name):
    (tmp_path / hub.MODEL_INDEX).write_text(json.dumps({"weight_map": {"a": name}}))
    with pytest.raises(InputError, match=r"names .{1,40}, which is not a .safetensors file"):
        hub.Repository("model", tmp_path, on_hub=False).weight_files(fetch=True)
